"""Transforms of images. After `ToTensorImage`, an image is [..., channels, height, width]."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.errors import InputError
from rbtool.options import Count, checked, wrong_value
from rbtool.transforms.base import Keys, Transform


class ImageTransform(Transform):
    """Reads "pixels" by default, or "observation" in data that has no pixels."""

    default_keys = ("pixels",)
    fallback_key = "observation"

    def __init__(self, in_keys: Keys | None = None, out_keys: Keys | None = None) -> None:
        super().__init__(in_keys, out_keys)


class ToTensorImage(ImageTransform):
    """Moves the channels from last to third from last, and scales whole numbers by 1/255.

    `from_int` forces or prevents the scaling. `unsqueeze` gives a single image a batch dimension.
    With `shape_tolerant`, the channels move only where the last dimension has size 3.
    """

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
        self.dtype = torch.get_default_dtype() if dtype is None else _torch_dtype(dtype)

    def _apply_transform(self, value: Tensor) -> Tensor:
        if not self.shape_tolerant or value.shape[-1] == 3:
            if value.ndim < 3:
                raise InputError("an image must be [..., height, width, channels].")
            value = value.movedim(-1, -3)
        if self.from_int or (self.from_int is None and not value.is_floating_point()):
            value = value / 255
        value = value.to(self.dtype)
        return value.unsqueeze(0) if self.unsqueeze and value.ndim == 3 else value


class GrayScale(ImageTransform):
    """Turns three colour channels into one of brightness, in the same dtype."""

    def _apply_transform(self, value: Tensor) -> Tensor:
        if value.ndim < 3 or value.shape[-3] != 3:
            raise InputError("an image must be [..., 3, height, width]. Run ToTensorImage first.")
        red, green, blue = value.split(1, dim=-3)
        brightness: Tensor = 0.2989 * red + 0.587 * green + 0.114 * blue
        return brightness.to(value.dtype)


class Resize(ImageTransform):
    """Resamples the last two dimensions to [w, h], with antialiasing where it applies."""

    @checked
    def __init__(
        self,
        w: Count | tuple[Count, Count],
        h: Count | None = None,
        interpolation: Literal["bilinear", "bicubic", "nearest", "nearest-exact"] = "bilinear",
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        if isinstance(w, tuple):
            if h is not None:
                raise InputError(f"w must be one size, or two with h left out, not {w!r}.")
            w, h = w
        self.w, self.h = w, h or w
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


class CenterCrop(ImageTransform):
    """Keeps the middle [w, h] of the last two dimensions, and pads a smaller image with zeros."""

    @checked
    def __init__(
        self,
        w: Count,
        h: Count | None = None,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.w, self.h = w, h or w

    def _apply_transform(self, value: Tensor) -> Tensor:
        rows, columns = _image_size(value)
        return functional.pad(value, (*_margins(columns, self.h), *_margins(rows, self.w)))


def _torch_dtype(dtype: torch.dtype | str) -> torch.dtype:
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise wrong_value("dtype", dtype, "a torch dtype or a name like 'float32'")
    return found


def _image_size(image: Tensor) -> tuple[int, int]:
    if image.ndim < 2:
        raise InputError("an image must be [..., height, width].")
    return image.shape[-2], image.shape[-1]


def _margins(size: int, wanted: int) -> tuple[int, int]:
    """Return how much to pad before and after the image. A negative margin crops it."""
    change = wanted - size
    before = change // 2 if change > 0 else round(change / 2)
    return before, change - before
