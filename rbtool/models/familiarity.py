"""Telling whether an observation is like those that a policy learned from.

A reading is *valid* if it is finite, or for a discrete one if it is in its space. It is *familiar*
if it also lies within what the log covered, or for a category if training saw its code. Without a
log, every valid reading is familiar.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import Space, leaf_spaces, value_bounds
from rbtool.data.steps import OBSERVATION, Array, Key, dotted
from rbtool.models.run_facts import LoggedRange
from rbtool.models.signature import Signature

MARGIN = 0.05
"""A measurement may lie this share of its logged range beyond it."""
_ROUNDING = 1e-6
"""A constant may differ from its logged value by this share."""
_OVERFLOWING = 1e15
"""A measurement that is so many deviations from its mean is invalid: a network could overflow."""


class LeafCheck(nn.Module):
    """Checks each cell of one leaf, given as floats whose last dimensions are a single frame's.

    Args:
        scaling: The mean and the deviation of each of a Box's cells, in a frame's shape.
        offset: What has been subtracted from the values and from that mean.
        codes: The familiar codes of each cell that is a category, by its place in a flat frame.
    """

    lowest: Tensor
    highest: Tensor
    low: Tensor
    high: Tensor
    stand_in: Tensor
    """A valid frame to act on in place of an invalid one."""
    seen: Tensor | None
    codes: Tensor
    coded_cells: Tensor

    def __init__(
        self,
        space: Space,
        logged: LoggedRange | None,
        scaling: tuple[Array, Array],
        offset: Array,
        dtype: torch.dtype,
        codes: Mapping[int, Array],
    ) -> None:
        super().__init__()
        self._is_measured = isinstance(space, spaces.Box)
        if self._is_measured:
            stand_in, scale = scaling
            largest = torch.finfo(dtype).max
            reach = _OVERFLOWING * np.minimum(scale, largest / _OVERFLOWING / 4)
            lowest, highest = stand_in - reach, stand_in + reach
        else:
            lowest, highest = (np.broadcast_to(end, offset.shape) for end in value_bounds(space))
            stand_in = lowest
        low, high = lowest, highest
        if logged is not None:
            low, high = np.reshape([logged["low"], logged["high"]], (2, *offset.shape))
            margin = np.where(high > low, MARGIN * (high - low), _ROUNDING * np.abs(high))
            margin = margin * self._is_measured
            low, high = low - margin - offset, high + margin - offset
        self._categories = len(codes)
        if codes:
            cells = np.repeat(list(codes), list(map(len, codes.values())))
            self.register_buffer("coded_cells", torch.tensor(cells))
            self.register_buffer("codes", torch.tensor(np.concatenate(list(codes.values()))))
            low.flat[cells], high.flat[cells] = lowest.flat[cells], highest.flat[cells]
        seen = logged and logged.get("values")
        self.register_buffer("seen", torch.tensor(seen, dtype=dtype) if seen else None)
        ends = {"lowest": lowest, "highest": highest, "low": low, "high": high}
        for name, values in (ends | {"stand_in": stand_in}).items():
            self.register_buffer(name, torch.tensor(np.array(values, np.float64)).to(dtype))

    def forward(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return which cells are valid, and which are familiar. A NaN fails every comparison."""
        is_valid = (values >= self.lowest) & (values <= self.highest)
        if not self._is_measured:
            is_valid = is_valid & (values == values.floor())
        is_familiar = is_valid & (values >= self.low) & (values <= self.high)
        if self.seen is not None:
            is_familiar = is_familiar & (values.unsqueeze(-1) == self.seen).any(dim=-1)
        if self._categories:
            hits = (values.index_select(-1, self.coded_cells).float() == self.codes).float()
            is_familiar = is_familiar & (hits.sum(dim=-1, keepdim=True) == self._categories)
        return is_valid, is_familiar


class Familiarity(nn.Module):
    """Checks the leaves of single observations, or of whole stacks of them.

    Args:
        offsets: What has been subtracted from each leaf that has an entry, and from its mean.
    """

    def __init__(
        self, signature: Signature, dtype: torch.dtype, offsets: Mapping[Key, Array] | None = None
    ) -> None:
        super().__init__()
        ranges = signature.metadata.get("logged_ranges") or {}
        scalings, self._dtype = signature.encoder.leaf_scalings(), dtype
        self.checks = nn.ModuleList()
        for key, space in leaf_spaces(signature.observation_space).items():
            shape = signature.frame_shapes[key]
            if signature.takes_stacks and isinstance(space, spaces.MultiDiscrete):
                space = space[0]
            offset = np.resize((offsets or {}).get(key, 0.0), shape)
            mean, scale = (np.resize(figures, shape) for figures in scalings[key])
            logged = ranges.get(dotted(OBSERVATION + key))
            self.checks.append(
                LeafCheck(space, logged, (mean, scale), offset, dtype, signature.seen_codes)
            )
        self.to(signature.encoder.mean.device)

    def forward(self, leaves: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        """Return the leaves with a stand-in for each invalid cell, and which cells were valid.

        Last comes a [B] flag for whether the whole observation is familiar.
        """
        mended, valid_cells, flags = [], [], []
        for check, leaf in zip(self.checks, leaves, strict=True):
            values = leaf.to(self._dtype)
            is_valid, is_familiar = check(values)
            mended.append(values.where(is_valid, check.get_buffer("stand_in")))
            valid_cells.append(is_valid)
            flags.append(is_familiar.unsqueeze(-1).flatten(1))
        return mended, valid_cells, torch.cat(flags, dim=1).all(dim=1)
