"""What an agent is told about the problem before it sees a batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

from rbtool.data.spaces import Space
from rbtool.data.steps import Array, Key


@dataclass(frozen=True, kw_only=True)
class Task:
    observation_space: Space
    action_space: Space
    observation_stats: Mapping[Key, tuple[Array, Array]]
    """The data's (mean, std) for each Box leaf. A leaf that is absent stays unscaled."""
    device: torch.device
    precision: Literal["auto", "float32", "bfloat16"]
    """Of the hidden layers during training. Weights, outputs and losses are always float32."""
    seed: int
    takes_mask: bool = False
    """Whether steps carry `action_mask` beside the observation, which the policy then needs too."""
    return_range: float | None = None
    """The data's best return minus its worst."""
    from_scratch: bool = False
    """Whether all the data will come from the agent's own collecting."""
