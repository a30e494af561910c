"""From an environment's observations to one standardised float32 vector each."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.agents.vision import Image, Vision
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import OBSERVATION, Array, Key, dotted
from rbtool.errors import InputError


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
    """Joins the leaves of a space in order, then computes (features - mean) / scale.

    That is done in float64 where a Box holds values that float32 would round, such as timestamps.
    Images are only divided by 255, and `vision` says where they lie.
    """

    mean: Tensor
    scale: Tensor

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

    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        """[B, size] features from one [B, ...] tensor per leaf, in the order of `shapes`."""
        mean = self.mean
        pairs = zip(self.leaf_encoders, leaves, strict=True)
        parts = [encode(leaf).to(mean.dtype) for encode, leaf in pairs]
        features = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        return (features - mean).div_(self.scale).float()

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
