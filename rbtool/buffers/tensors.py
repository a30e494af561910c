"""Where NumPy meets torch: converting arrays, naming devices and drawing seeds.

Buffers keep their rows in NumPy arrays, which are faster to index, and give tensors to the user. No
conversion here copies an array that is on the CPU.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array, Key
from rbtool.data.values import BFLOAT16
from rbtool.errors import InputError

CPU = torch.device("cpu")
"""The one object for the CPU, which the fast paths know by identity."""

Leaf: TypeAlias = Array | Tensor
"""One field's values: a NumPy array on the host, or a tensor on any other device."""


def to_leaf(tensor: Tensor) -> Leaf:
    """Return a CPU tensor as a NumPy array, and any other without its gradient."""
    return to_host(tensor) if tensor.is_cpu else tensor.detach()


def to_host(value: Any) -> Array:
    """Return a tensor on any device, or anything array-like, as a NumPy array."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    try:
        return value.numpy()
    except (TypeError, RuntimeError):
        if value.dtype == torch.bfloat16:
            return value.detach().view(torch.uint16).numpy(force=True).view(BFLOAT16)
        return value.numpy(force=True)


def to_tensor(leaf: Leaf) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    if leaf.dtype == BFLOAT16:
        return torch.from_numpy(leaf.view(np.uint16)).view(torch.bfloat16)
    return torch.from_numpy(leaf)


def send(tensor: Tensor, device: torch.device | None) -> Tensor:
    """Move a tensor that nothing else will write to, without waiting for a GPU's queued work."""
    return tensor.to(device, non_blocking=device is not None and device.type == "cuda")


def leaf_dtype(leaf: Leaf) -> np.dtype[Any]:
    """Return a leaf's NumPy dtype, also where it is a tensor on a GPU."""
    return _host_dtype(leaf.dtype) if isinstance(leaf, Tensor) else leaf.dtype


@cache
def _host_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return to_host(torch.empty(0, dtype=dtype, device="cpu")).dtype


def device_of(leaves: Mapping[Key, Any]) -> torch.device:
    """Return the device of the first leaf that is not on the host, or else the CPU."""
    return next((leaf.device for leaf in leaves.values() if isinstance(leaf, Tensor)), CPU)


def resolve_device(device: str | torch.device) -> torch.device:
    """Return the device that a name stands for, if it exists. "auto" prefers CUDA."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda or cuda:N.") from error
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device '{device}' was asked for, but torch {torch.__version__} finds "
            f"{torch.cuda.device_count() or 'no'} CUDA GPU here. Use device=cpu."
        )
    if resolved.type not in ("cpu", "cuda", "meta"):
        raise InputError(
            f"rbtool runs on the CPU and on CUDA GPUs, and not on '{device}'. Use cpu, or cuda "
            "with an NVIDIA GPU."
        )
    return resolved


def canonical_device(device: torch.device) -> torch.device:
    """Return one spelling for each device, so that "cuda" and "cuda:0" compare equal."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return CPU if device.type == "cpu" else device


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Draw a seed from torch, so that `torch.manual_seed` also governs what was given no seed."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))
