"""Moving single arrays between torch and NumPy, without copies where both share memory."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.data.values import BFLOAT16
from rbtool.errors import InputError

Leaf: TypeAlias = Array | Tensor
"""An array on the host, or a tensor on any other device."""


def to_leaf(tensor: Tensor) -> Leaf:
    return to_host(tensor) if tensor.is_cpu else tensor.detach()


def to_host(value: Any) -> Array:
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


def leaf_dtype(leaf: Leaf) -> np.dtype[Any]:
    return _host_dtype(leaf.dtype) if isinstance(leaf, Tensor) else leaf.dtype


def resolve_device(device: str | torch.device) -> torch.device:
    """The device that a name stands for, once it is known to exist. "auto" prefers CUDA."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda or cuda:N.") from error
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device '{device}' was asked for, but torch {torch.__version__} finds "
            f"{torch.cuda.device_count() or 'no'} CUDA GPU here. Use device=cpu."
        )
    return resolved


@cache
def _host_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return to_host(torch.empty(0, dtype=dtype, device="cpu")).dtype
