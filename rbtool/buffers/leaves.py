"""Moving single arrays between torch and NumPy, without copies where both share memory."""

from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.data.values import BFLOAT16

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


@cache
def _host_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return to_host(torch.empty(0, dtype=dtype, device="cpu")).dtype
