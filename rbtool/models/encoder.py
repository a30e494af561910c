"""The observation encoder, which turns an observation into one standardised float32 vector.

`ObservationEncoder` is fixed by the data and has no learned weights. Images pass through it as
pixels. `Vision`, further down, then turns those into features, with the weights of whichever
network is reading them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import OBSERVATION, Array, Key, dotted
from rbtool.data.strays import UsualCells
from rbtool.errors import InputError
from rbtool.models.one_hot import CategoryCodes, OneHot

ObservationStats: TypeAlias = Mapping[Key, tuple[Array, Array]]
"""The mean and the standard deviation of each Box in an observation, by its key."""

# How far a feature may go beyond the data's usual range, in standard deviations.
_MARGIN, _MARGIN_AT_STRAYS = 100.0, 2.0
# A feature that has outgrown its limits is rescaled, so that its range ends this far from 0.
_WIDENED_REACH = 10.0
_UNLIMITED = torch.finfo(torch.float32).max
# The most that rounding to float32 may move a value, as a share of its spread.
_MOST_BLUR = 0.005

_IMAGE_FEATURES = 256
_SMALLEST_SIDE = 12
# Each convolution's channels, kernel and stride. DQN's need at least 36 pixels a side.
_DQN_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL_CONVOLUTIONS = ((32, 4, 2), (64, 3, 2))


class ObservationEncoder(nn.Module):
    """Joins the leaves of a space in order, and clamps (features - mean) / scale to [low, high].

    A leaf is one array of a nested space. The encoder works in float64 if a Box holds values that
    float32 would round, such as timestamps. Images are only divided by 255. The codes of
    `categories` are not scaled, and become flags at the end.
    """

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(
        self, space: Space, stats: ObservationStats, categories: CategoryCodes | None = None
    ) -> None:
        super().__init__()
        self._leaves = leaf_spaces(space)
        self.shapes = {key: tuple(leaf.shape or ()) for key, leaf in self._leaves.items()}
        self.leaf_encoders = nn.ModuleList()
        self._columns: dict[Key, slice] = {}
        self.size, images = 0, []
        for key, leaf in self._leaves.items():
            leaf_encoder = _leaf_encoder(key, leaf)
            self.leaf_encoders.append(leaf_encoder)
            self._columns[key] = slice(self.size, self.size + leaf_encoder.size)
            if is_image(leaf):
                images.append(ImageLayout(self.size, self.shapes[key]))
            self.size += leaf_encoder.size
        if self.size == 0:
            raise InputError(f"The observation space {space} is empty. Give it at least one value.")

        dtype = torch.float64 if any(map(_is_wide, self._leaves.values())) else torch.float32
        self.register_buffer("mean", torch.empty(self.size, dtype=dtype))
        self.register_buffer("scale", torch.empty(self.size, dtype=dtype))
        self.register_buffer("low", torch.full((self.size,), -_UNLIMITED, dtype=torch.float32))
        self.register_buffer("high", torch.full((self.size,), _UNLIMITED, dtype=torch.float32))
        self.register_load_state_dict_pre_hook(_migrate_version_1)
        self.one_hot = OneHot(categories) if categories else None
        if self.one_hot is not None:
            if not isinstance(space, spaces.Box) or images or len(categories or ()) != self.size:
                raise InputError(f"categories needs a Box, and an entry for each value of {space}.")
            self.size = self.one_hot.size
        self.vision = Vision(tuple(images), self.size)
        self.rescale(stats)

    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        """Return [B, size] features, from leaves that begin with a batch of each in `shapes`."""
        mean = self.mean
        pairs = zip(self.leaf_encoders, leaves[: len(self.shapes)], strict=True)
        parts = [encode(leaf).to(mean.dtype) for encode, leaf in pairs]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        features = (features - mean).div_(self.scale).float().clamp(self.low, self.high)
        return features if self.one_hot is None else self.one_hot(features)

    def require_valid(self, key: Key, values: Array) -> None:
        """Refuse values with no encoding. Environments exceed a Box's bounds, so those pass."""
        space = self._leaves[key]
        if isinstance(space, spaces.Box):
            largest = np.finfo(np.float64 if _is_wide(space) else np.float32).max
            valid = np.abs(values) <= largest
        else:
            start = getattr(space, "start", 0)
            count = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
            valid = (values >= start) & (values <= start + (count - 1))
            if values.dtype.kind == "f":
                valid &= values == np.floor(values)
        if not valid.all():
            expected = "finite numbers" if isinstance(space, spaces.Box) else f"values from {space}"
            raise InputError(
                f"'{dotted(OBSERVATION + key)}' holds {values[~valid][0]}, but the policy takes "
                f"only {expected} there."
            )

    def leaf_scalings(self) -> dict[Key, tuple[Array, Array]]:
        """Return the mean and the scale of each leaf's features, as flat float64 arrays."""
        mean, scale = (one.cpu().double().numpy() for one in (self.mean, self.scale))
        return {key: (mean[columns], scale[columns]) for key, columns in self._columns.items()}

    def rescale(self, stats: ObservationStats) -> None:
        """Standardise by these statistics from now on. A leaf that has none stays unscaled."""
        for key, columns in self._columns.items():
            size = columns.stop - columns.start
            mean, scale = _mean_and_scale(key, self._leaves[key], size, stats.get(key))
            self.mean[columns] = torch.tensor(mean)
            self.scale[columns] = torch.tensor(scale)
        self._keep_codes()

    def limit(self, usual: Mapping[Key, UsualCells]) -> None:
        """Bound the features, so that a stray cell cannot throw the networks off.

        The bound is close on a side where the data has such cells, and otherwise far out.
        """
        for columns, cells in self._measured_columns(usual):
            below = np.where(cells.has_strays_below, _MARGIN_AT_STRAYS, _MARGIN)
            above = np.where(cells.has_strays_above, _MARGIN_AT_STRAYS, _MARGIN)
            low, high = self._standardised_range(columns, cells)
            self.low[columns] = torch.from_numpy(low - below).to(self.low)
            self.high[columns] = torch.from_numpy(high + above).to(self.high)
        self._keep_codes()

    def widen(self, usual: Mapping[Key, UsualCells]) -> None:
        """Make room for the features whose usual values have outgrown their bounds."""
        for columns, cells in self._measured_columns(usual):
            ends = self._standardised_range(columns, cells)
            low, high = (torch.from_numpy(end).to(self.scale) for end in ends)
            is_outgrown = (low < self.low[columns]) | (high > self.high[columns])
            growth = (torch.maximum(-low, high) / _WIDENED_REACH).clamp(min=1)
            self.scale[columns] *= growth.where(is_outgrown, 1)
            self.low[columns].masked_fill_(is_outgrown, -_MARGIN)
            self.high[columns].masked_fill_(is_outgrown, _MARGIN)

    def _keep_codes(self) -> None:
        """Let each category's code pass through the scaling and the limits as it is."""
        if self.one_hot is not None:
            cells = np.flatnonzero(self.one_hot.is_category).tolist()
            self.mean[cells], self.scale[cells] = 0, 1
            self.low[cells], self.high[cells] = -_UNLIMITED, _UNLIMITED

    def _measured_columns(
        self, usual: Mapping[Key, UsualCells]
    ) -> Iterator[tuple[slice, UsualCells]]:
        """Yield each measured leaf's columns, with its figures repeated for a stack of frames."""
        for key, columns in self._columns.items():
            if key in usual and not is_image(self._leaves[key]):
                size = columns.stop - columns.start
                yield columns, UsualCells(*(np.resize(figures, size) for figures in usual[key]))

    def _standardised_range(self, columns: slice, cells: UsualCells) -> tuple[Array, Array]:
        mean, scale = (one[columns].numpy(force=True) for one in (self.mean, self.scale))
        return (cells.low - mean) / scale, (cells.high - mean) / scale


class _FlatLeaf(nn.Module):
    """Gives one feature for each entry of a leaf."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.size = math.prod(shape)

    def forward(self, leaf: Tensor) -> Tensor:
        return leaf.reshape(-1, self.size)


class _OneHotLeaf(nn.Module):
    """Gives one feature for each value that each entry of a leaf can have."""

    entries: Tensor
    values: Tensor

    def __init__(self, counts: Array, starts: Array) -> None:
        super().__init__()
        ranges = zip(starts.ravel().tolist(), counts.ravel().tolist(), strict=True)
        values = torch.cat([torch.arange(start, start + count) for start, count in ranges])
        entries = torch.arange(counts.size).repeat_interleave(torch.tensor(counts.ravel().tolist()))
        self.register_buffer("entries", entries, persistent=False)
        self.register_buffer("values", values, persistent=False)
        self.entry_count = counts.size
        self.size = len(values)

    def forward(self, leaf: Tensor) -> Tensor:
        return leaf.reshape(-1, self.entry_count).long()[:, self.entries] == self.values


def _leaf_encoder(key: Key, space: Space) -> _FlatLeaf | _OneHotLeaf:
    match space:
        case spaces.Box() | spaces.MultiBinary():
            return _FlatLeaf(space.shape)
        case spaces.Discrete():
            return _OneHotLeaf(np.asarray(space.n), np.asarray(space.start))
        case spaces.MultiDiscrete():
            return _OneHotLeaf(space.nvec, space.start)
    raise InputError(
        f"An agent cannot read '{dotted(OBSERVATION + key)}', a {type(space).__name__} space. Use "
        "Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


def _mean_and_scale(
    key: Key, leaf: Space, size: int, stats: tuple[Array, Array] | None
) -> tuple[Array, Array]:
    if is_image(leaf):
        return np.zeros(size), np.full(size, 255.0)
    if stats is None:
        return np.zeros(size), np.ones(size)
    mean, std = (np.array(values, np.float64).ravel() for values in stats)
    if not (mean.size == std.size == size and np.isfinite([mean, std]).all()):
        raise InputError(
            f"observation_stats for '{dotted(OBSERVATION + key)}' must be a mean and a standard "
            f"deviation of {size} finite numbers each."
        )
    # A spread as small as the rounding is a constant, and dividing by it would magnify noise.
    rounding = (1e-14 if _is_wide(leaf) else 2e-7) * np.abs(mean) + 1e-12
    return mean, np.where(std > rounding, std, np.maximum(rounding, 1))


def float32_blurs(centre: Array, spread: Array) -> bool:
    """Return whether float32 is too coarse for values that vary this little for their size."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounding = np.spacing(np.abs(centre).astype(np.float32)) / 2
    return not (rounding <= _MOST_BLUR * spread).all()


def _is_wide(space: Space) -> bool:
    """Return whether the space has values that float32 would round."""
    return isinstance(space, spaces.Box) and not np.can_cast(space.dtype, np.float32)


def _migrate_version_1(
    encoder: ObservationEncoder, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Complete the state of a file of format version 1, which has no limits on observations."""
    state.setdefault(f"{prefix}low", torch.full_like(encoder.low, -_UNLIMITED))
    state.setdefault(f"{prefix}high", torch.full_like(encoder.high, _UNLIMITED))


def is_image(space: Space) -> bool:
    """Return whether a leaf is a uint8 Box that is large enough for convolutions."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) < 2:
        return False
    return min(ImageLayout(0, space.shape).sides) >= _SMALLEST_SIDE


@dataclass(frozen=True)
class ImageLayout:
    """Where an image lies among an observation's features, and the convolutions that read it."""

    start: int
    shape: tuple[int, ...]
    """[..., height, width], or [..., height, width, channels] with up to four channels."""

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def channels_last(self) -> bool:
        return len(self.shape) > 2 and self.shape[-1] <= 4

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def convolutions(self) -> tuple[tuple[int, int, int], ...]:
        return _DQN_CONVOLUTIONS if min(self.sides) >= 36 else _SMALL_CONVOLUTIONS

    def weight_shapes(self) -> list[tuple[int, ...]]:
        """Return the shapes of the convolutions' weights, and of the linear layer after them."""
        shapes: list[tuple[int, ...]] = []
        sides, inputs = self.sides, math.prod(self.shape) // math.prod(self.sides)
        for channels, kernel, stride in self.convolutions:
            shapes.append((channels, inputs, kernel, kernel))
            inputs, sides = channels, tuple((side - kernel) // stride + 1 for side in sides)
        return [*shapes, (_IMAGE_FEATURES, inputs * math.prod(sides))]

    def embed(self, features: Tensor, layers: Iterator[tuple[Tensor, ...]]) -> Tensor:
        """Return this image's features, using as many of the next `layers` as it needs."""
        values = features[:, self.start : self.stop].unflatten(1, self.shape)
        values = values.movedim(-1, -3) if self.channels_last else values
        values = values.reshape(values.shape[0], -1, *self.sides)
        for _, _, stride in self.convolutions:
            weight, bias = next(layers)
            values = functional.conv2d(values, weight, bias, stride=stride).relu()
        return functional.linear(values.flatten(1), *next(layers)).relu()

    def to_json(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "shape": list(self.shape),
            "channels_last": self.channels_last,
            "convolutions": [list(one) for one in self.convolutions],
        }


@dataclass(frozen=True)
class Vision:
    """Replaces the pixels of each image by learned features, and passes the rest through."""

    images: tuple[ImageLayout, ...]
    inputs: int
    """The number of features that the encoder gives, pixels included."""

    @property
    def size(self) -> int:
        """The number of features that `embed` gives."""
        return self.inputs + sum(_IMAGE_FEATURES - math.prod(image.shape) for image in self.images)

    def weight_shapes(self) -> list[tuple[int, ...]]:
        return [shape for image in self.images for shape in image.weight_shapes()]

    def layer_shapes(self) -> list[list[tuple[int, ...]]]:
        """Return the shapes of each layer's weight and bias."""
        return [[shape, shape[:1]] for shape in self.weight_shapes()]

    def embed(self, features: Tensor, layers: Sequence[tuple[Tensor, ...]]) -> Tensor:
        """Return [B, size] features, given a weight and a bias for each of `weight_shapes`."""
        if not self.images:
            return features
        parts, position, remaining = [], 0, iter(layers)
        for image in self.images:
            parts += [features[:, position : image.start], image.embed(features, remaining)]
            position = image.stop
        return torch.cat([*parts, features[:, position:]], dim=1)
