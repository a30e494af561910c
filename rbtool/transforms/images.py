"""Transforms of images. After ToTensorImage, those are [..., channels, height, width]."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.errors import InputError, require_count
from rbtool.transforms.arguments import as_dtype, require_choice
from rbtool.transforms.base import Transform
from rbtool.transforms.batch import Keys

Interpolation = Literal["bilinear", "bicubic", "nearest", "nearest-exact"]


class ToTensorImage(Transform):
    """Moves the channels from last to third from last, and scales whole numbers by 1/255.

    `from_int` forces or prevents the scaling. `unsqueeze` gives a single image a batch dimension.
    With `shape_tolerant`, the channels move only where the last dimension has size 3.
    """

    default_keys = ("pixels",)
    fallback_key = "observation"

    def __init__(
        self,
        from_int: bool | None = None,
        unsqueeze: bool = False,
        dtype: torch.dtype | str | None = None,
        *,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        shape_tolerant: bool = False,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.from_int, self.unsqueeze, self.shape_tolerant = from_int, unsqueeze, shape_tolerant
        self.dtype = torch.get_default_dtype() if dtype is None else as_dtype(dtype)

    def _apply_transform(self, value: Tensor) -> Tensor:
        if not self.shape_tolerant or value.shape[-1] == 3:
            if value.ndim < 3:
                raise InputError("an image must be [..., height, width, channels].")
            value = value.movedim(-1, -3)
        if self.from_int or (self.from_int is None and not value.is_floating_point()):
            value = value / 255
        value = value.to(self.dtype)
        return value.unsqueeze(0) if self.unsqueeze and value.ndim == 3 else value


class GrayScale(Transform):
    """Turns three colour channels into one of brightness, in the same dtype."""

    default_keys = ("pixels",)
    fallback_key = "observation"

    def __init__(self, in_keys: Keys | None = None, out_keys: Keys | None = None) -> None:
        super().__init__(in_keys, out_keys)

    def _apply_transform(self, value: Tensor) -> Tensor:
        if value.ndim < 3 or value.shape[-3] != 3:
            raise InputError("an image must be [..., 3, height, width]. Run ToTensorImage first.")
        red, green, blue = value.split(1, dim=-3)
        brightness: Tensor = 0.2989 * red + 0.587 * green + 0.114 * blue
        return brightness.to(value.dtype)


class Resize(Transform):
    """Resamples the last two dimensions to [w, h], with antialiasing where it applies."""

    default_keys = ("pixels",)
    fallback_key = "observation"

    def __init__(
        self,
        w: int | Sequence[int],
        h: int | None = None,
        interpolation: Interpolation = "bilinear",
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        if isinstance(w, Sequence):
            if len(w) != 2 or h is not None:
                raise InputError(f"w must be one size, or two with h left out, not {w!r}.")
            w, h = w
        require_choice("interpolation", interpolation, get_args(Interpolation))
        self.w, self.h = _size(w, h)
        self.interpolation = interpolation

    def _apply_transform(self, value: Tensor) -> Tensor:
        size = (self.w, self.h)
        if _image_size(value) == size:
            return value
        smooth = not self.interpolation.startswith("nearest")
        planes = value.reshape(-1, 1, *value.shape[-2:])
        planes = planes.to(torch.promote_types(value.dtype, torch.float32))
        resized: Tensor = functional.interpolate(
            planes, size, mode=self.interpolation, antialias=smooth
        )
        if not value.is_floating_point():
            resized = resized.round()
            if value.dtype != torch.bool:  # Bicubic weights overshoot, and the cast would wrap.
                limits = torch.iinfo(value.dtype)
                resized = resized.clamp(limits.min, limits.max)
        return resized.to(value.dtype).reshape(*value.shape[:-2], *size)


class CenterCrop(Transform):
    """Keeps the middle [w, h] of the last two dimensions, and pads a smaller image with zeros."""

    default_keys = ("pixels",)
    fallback_key = "observation"

    def __init__(
        self,
        w: int,
        h: int | None = None,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.w, self.h = _size(w, h)

    def _apply_transform(self, value: Tensor) -> Tensor:
        rows, columns = _image_size(value)
        return functional.pad(value, (*_margins(columns, self.h), *_margins(rows, self.w)))


def _size(w: int, h: int | None) -> tuple[int, int]:
    h = w if h is None else h
    require_count("w", w)
    require_count("h", h)
    return w, h


def _image_size(image: Tensor) -> tuple[int, int]:
    if image.ndim < 2:
        raise InputError("an image must be [..., height, width].")
    return image.shape[-2], image.shape[-1]


def _margins(size: int, wanted: int) -> tuple[int, int]:
    """What to add before and after. A negative margin crops."""
    change = wanted - size
    before = change // 2 if change > 0 else round(change / 2)
    return before, change - before
