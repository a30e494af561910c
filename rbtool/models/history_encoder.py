"""The encoder of a policy with `agent.history`, which reads its last observations and actions.

Copies of a slow signal from a few steps apart are nearly equal, and what matters in them, such as
a velocity, is their small difference. A network would take long to find that. So it is given the
newest observation, and each earlier one as its difference from that, scaled to a usual size.

Actions are only standardised. A new policy may move them far faster than the logged controller did,
and would then ring if it saw its own moves magnified.
"""

from collections.abc import Sequence
from typing import Annotated, TypeAlias

import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.data.spaces import Space
from rbtool.models.encoder import (
    ImageLayout,
    ObservationEncoder,
    ObservationStats,
    Vision,
    is_image,
)
from rbtool.models.one_hot import CategoryCodes
from rbtool.options import Range

HistoryLength: TypeAlias = Annotated[int, Range(1, 1000)]

_LEAST_CHANGE_SCALE, _LEAST_ACTION_SCALE = 0.02, 0.05
_LARGEST_FEATURE = 10
"""A rare jump, as of a setpoint, is scaled to no more than this."""


class HistoryEncoder(ObservationEncoder):
    """Encodes [B, length, ...] stacks of each leaf, and then [B, length, size] action vectors.

    `shapes`, `mean`, `scale` and the limits are those of a single observation. The features are
    each leaf's frames in turn, oldest first, and then the actions.
    """

    change_scale: Tensor
    action_mean: Tensor
    """This also stands in for the actions before an episode, whose features are therefore 0."""
    action_scale: Tensor

    def __init__(
        self,
        space: Space,
        stats: ObservationStats,
        length: int,
        action_size: int,
        categories: CategoryCodes | None = None,
    ) -> None:
        super().__init__(space, stats, categories)
        # Where each leaf lies among a frame's features. One with categories is the only leaf.
        self._features = dict.fromkeys(self._columns, slice(None)) if categories else self._columns
        self.length, self._frame_size = length, self.size
        self._measured = [
            key
            for key, leaf in self._leaves.items()
            if isinstance(leaf, spaces.Box) and not is_image(leaf) and length > 1
        ]
        self.size = length * (self._frame_size + action_size)
        images = (ImageLayout(length * i.start, (length, *i.shape)) for i in self.vision.images)
        self.vision = Vision(tuple(images), self.size)
        ones = torch.ones(length, self._frame_size, dtype=torch.float32)
        self.register_buffer("change_scale", ones)
        self.register_buffer("action_mean", ones.new_zeros(action_size))
        self.register_buffer("action_scale", ones.new_ones(action_size))

    def forward(self, leaves: Sequence[Tensor]) -> Tensor:
        frames, parts = self._frames(leaves), []
        for key, columns in self._features.items():
            part = frames[..., columns]
            if key in self._measured:
                changes = (part[:, :-1] - part[:, -1:]) / self.change_scale[:-1, columns]
                part = torch.cat([changes, part[:, -1:]], dim=1)
            parts.append(part.flatten(1))
        actions = (leaves[len(self.shapes)] - self.action_mean) / self.action_scale
        return torch.cat([*parts, actions.flatten(1)], dim=1)

    def measure(self, leaves: Sequence[Tensor], actions: Tensor) -> None:
        """Take the usual sizes from a sample of stacks, and of [B, size] action vectors."""
        frames = self._frames(leaves)
        for columns in (self._features[key] for key in self._measured):
            changes = frames[:, :-1, columns] - frames[:, -1:, columns]
            self.change_scale[:-1, columns] = _usual_size(changes, _LEAST_CHANGE_SCALE)
        self.action_mean.copy_(actions.mean(dim=0))
        is_one_hot = ((actions == 0) | (actions == 1)).all(dim=0)
        spread = _usual_size(actions - self.action_mean, _LEAST_ACTION_SCALE)
        self.action_scale.copy_(spread.masked_fill(is_one_hot, 1))

    def _frames(self, leaves: Sequence[Tensor]) -> Tensor:
        """Return each observation's own features, as [B, length, features]."""
        singles = [stack.flatten(0, 1) for stack in leaves[: len(self.shapes)]]
        return super().forward(singles).reshape(-1, self.length, self._frame_size)


def _usual_size(values: Tensor, least: float) -> Tensor:
    """Return the root mean square over the rows, or 1 where the values are always 0."""
    largest = values.abs().amax(dim=0)
    size = values.square().mean(dim=0).sqrt().maximum(largest / _LARGEST_FEATURE)
    return size.clamp(min=least).where(largest > 1e-6, 1)
