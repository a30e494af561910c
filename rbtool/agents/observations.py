"""From an environment's observations to one standardised float32 vector each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.agents.vision import Image, Vision
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import OBSERVATION, Array, Key, dotted
from rbtool.data.strays import UsualCells
from rbtool.errors import InputError

# In standard deviations: how far a feature may go beyond the data's range, and how far from its
# mean that range ends once it has been widened.
_CLOSE_MARGIN, _FAR_MARGIN, _WIDENED_REACH = 2.0, 100.0, 10.0
_UNLIMITED = torch.finfo(torch.float32).max


class Flatten(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.size = math.prod(shape)

    def forward(self, leaf: Tensor) -> Tensor:
        return leaf.reshape(-1, self.size)


class OneHot(nn.Module):
    """One feature for each value of each entry."""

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


class ObservationEncoder(nn.Module):
    """Joins the leaves of a space in order, and clamps (features - mean) / scale to [low, high].

    That is done in float64 where a Box holds values that float32 would round, such as timestamps.
    Images are only divided by 255, and `vision` says where they lie.
    """

    mean: Tensor
    scale: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: Space, stats: Mapping[Key, tuple[Array, Array]]) -> None:
        super().__init__()
        leaves = leaf_spaces(space)
        encoders = {key: _leaf_encoder(key, leaf) for key, leaf in leaves.items()}
        self.space = space
        self.shapes = {key: tuple(leaf.shape or ()) for key, leaf in leaves.items()}
        self.leaf_encoders = nn.ModuleList(encoders.values())
        self._sizes = [encoder.size for encoder in encoders.values()]
        self.size = sum(self._sizes)
        if self.size == 0:
            raise InputError(f"The observation space {space} is empty. Give it at least one value.")
        starts = accumulate(self._sizes, initial=0)
        self._images = {key: Image.of(leaf, next(starts)) for key, leaf in leaves.items()}
        self.vision = Vision(tuple(filter(None, self._images.values())), self.size)
        self._leaves = leaves
        dtype = torch.float64 if any(map(_is_wide, leaves.values())) else torch.float32
        self.register_buffer("mean", torch.empty(self.size, dtype=dtype))
        self.register_buffer("scale", torch.empty(self.size, dtype=dtype))
        self.register_buffer("low", torch.full((self.size,), -_UNLIMITED, dtype=torch.float32))
        self.register_buffer("high", torch.full((self.size,), _UNLIMITED, dtype=torch.float32))
        self.register_load_state_dict_pre_hook(_unlimited_in_version_1)
        self.rescale(stats)

    def rescale(self, stats: Mapping[Key, tuple[Array, Array]]) -> None:
        """Standardise by each Box leaf's (mean, std) from now on."""
        scalings = [
            np.tile([[0.0], [255.0]], size)
            if self._images[key]
            else _scaling(key, size, stats.get(key), _is_wide(leaf))
            for (key, leaf), size in zip(self._leaves.items(), self._sizes, strict=True)
        ]
        mean, scale = torch.from_numpy(np.concatenate(scalings, axis=1))
        self.mean.copy_(mean)
        self.scale.copy_(scale)

    def limit(self, usual: Mapping[Key, UsualCells]) -> None:
        """Bound the features, so that a stray cell cannot throw the networks off.

        The bound is close on a side where the data has such cells, and otherwise far out.
        """
        for columns, cells in self._columns_of(usual):
            below = _FAR_MARGIN - (_FAR_MARGIN - _CLOSE_MARGIN) * cells.has_strays_below
            above = _FAR_MARGIN - (_FAR_MARGIN - _CLOSE_MARGIN) * cells.has_strays_above
            low, high = self._standardised_range(columns, cells)
            self.low[columns] = torch.from_numpy(low - below).to(self.low)
            self.high[columns] = torch.from_numpy(high + above).to(self.high)

    def widen(self, usual: Mapping[Key, UsualCells]) -> None:
        """Make room for the features whose usual values have outgrown their bounds."""
        for columns, cells in self._columns_of(usual):
            low, high = (
                torch.from_numpy(end).to(self.scale)
                for end in self._standardised_range(columns, cells)
            )
            is_outgrown = (low < self.low[columns]) | (high > self.high[columns])
            growth = (torch.maximum(-low, high) / _WIDENED_REACH).clamp(min=1)
            self.scale[columns] *= growth.where(is_outgrown, 1)
            self.low[columns].masked_fill_(is_outgrown, -_FAR_MARGIN)
            self.high[columns].masked_fill_(is_outgrown, _FAR_MARGIN)

    def _columns_of(self, usual: Mapping[Key, UsualCells]) -> Iterator[tuple[slice, UsualCells]]:
        """Yield each measured leaf's features, with its figures repeated for a stack of frames."""
        edges = pairwise(accumulate(self._sizes, initial=0))
        for key, (start, end) in zip(self._leaves, edges, strict=True):
            if key in usual and not self._images[key]:
                repeated = (np.resize(figures, end - start) for figures in usual[key])
                yield slice(start, end), UsualCells(*repeated)

    def _standardised_range(self, columns: slice, cells: UsualCells) -> tuple[Array, Array]:
        mean, scale = (one[columns].numpy(force=True) for one in (self.mean, self.scale))
        return (cells.low - mean) / scale, (cells.high - mean) / scale

    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        """[B, size] features from one [B, ...] tensor per leaf, in the order of `shapes`."""
        mean = self.mean
        pairs = zip(self.leaf_encoders, leaves, strict=True)
        parts = [encode(leaf).to(mean.dtype) for encode, leaf in pairs]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return (features - mean).div_(self.scale).float().clamp(self.low, self.high)

    def require_valid(self, key: Key, values: Array) -> None:
        """Refuse what has no encoding. Environments exceed a Box's bounds, so those pass."""
        space = self._leaves[key]
        if isinstance(space, spaces.Box):
            largest = np.finfo(np.float64 if _is_wide(space) else np.float32).max
            valid, expected = np.abs(values) <= largest, "finite numbers"
        else:
            start = getattr(space, "start", 0)
            count = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
            valid = (values >= start) & (values <= start + (count - 1))
            if values.dtype.kind == "f":
                valid &= values == np.floor(values)
            expected = ""
        if not valid.all():
            raise InputError(
                f"'{dotted(OBSERVATION + key)}' holds {values[~valid][0]}, but the policy takes "
                f"only {expected or f'values from {space}'} there."
            )


def _unlimited_in_version_1(
    encoder: ObservationEncoder, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Policies and checkpoints of format version 1 have no limits, and act without any."""
    state.setdefault(f"{prefix}low", torch.full_like(encoder.low, -_UNLIMITED))
    state.setdefault(f"{prefix}high", torch.full_like(encoder.high, _UNLIMITED))


def _is_wide(space: Space) -> bool:
    return isinstance(space, spaces.Box) and not np.can_cast(space.dtype, np.float32)


def _leaf_encoder(key: Key, space: Space) -> Flatten | OneHot:
    match space:
        case spaces.Box() | spaces.MultiBinary():
            return Flatten(space.shape)
        case spaces.Discrete():
            return OneHot(np.asarray(space.n), np.asarray(space.start))
        case spaces.MultiDiscrete():
            return OneHot(space.nvec, space.start)
    raise InputError(
        f"An agent cannot read '{dotted(OBSERVATION + key)}', a {type(space).__name__} space. Use "
        "Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
    )


def _scaling(key: Key, size: int, stats: tuple[Array, Array] | None, wide: bool) -> Array:
    """A leaf's mean and scale, as two rows."""
    if stats is None:
        return np.stack([np.zeros(size), np.ones(size)])
    mean, std = (np.asarray(values, np.float64).ravel() for values in stats)
    if not (mean.size == std.size == size and np.isfinite([mean, std]).all()):
        raise InputError(
            f"observation_stats for '{dotted(OBSERVATION + key)}' must be a mean and a standard "
            f"deviation of {size} finite numbers each."
        )
    # A spread as small as the rounding is a constant; dividing by it would magnify noise.
    rounding = (1e-14 if wide else 2e-7) * np.abs(mean) + 1e-12
    return np.stack([mean, np.where(std > rounding, std, np.maximum(rounding, 1))])
