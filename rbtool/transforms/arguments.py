"""Checks of the arguments that several transforms take."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor

from rbtool.errors import InputError

Numbers: TypeAlias = float | Sequence[Any] | Tensor


def number_tensor(name: str, value: Numbers, *, finite: bool = True) -> Tensor:
    """A float64 copy, which `like` casts to suit the data."""
    try:
        numbers = torch.as_tensor(value, dtype=torch.float64).detach().clone()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a number or an array of them, not {value!r}.") from None
    if numbers.isnan().any() or (finite and numbers.isinf().any()):
        raise InputError(f"{name} must be finite, not {value!r}.")
    return numbers


def as_scale(value: Numbers, floor: float) -> Tensor:
    scale = number_tensor("scale", value)
    if (scale < 0).any():
        raise InputError(f"scale must not be negative, but is {value!r}.")
    return scale.clamp_min(floor)


def like(numbers: Tensor, value: Tensor) -> Tensor:
    """`numbers` on the value's device, in its dtype or, for whole numbers, the default one."""
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    return numbers.to(value.device, dtype)


def as_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise InputError(f"dtype must be a torch dtype or a name like 'float32', not {dtype!r}.")
    return found


def require_dim(name: str, dim: object, allow_positive: bool, advice: str = "") -> None:
    if isinstance(dim, bool) or not isinstance(dim, Integral):
        raise InputError(f"{name} must be a whole number, not {dim!r}.")
    if int(dim) >= 0 and not allow_positive:
        raise InputError(
            f"{name} must be negative, so that it suits any batch shape, not {dim}.{advice}"
        )


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
