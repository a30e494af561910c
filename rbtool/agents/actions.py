"""Between an environment's actions and the form that networks work in."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import Space
from rbtool.errors import InputError


class DiscreteActions(nn.Module):
    """Networks count actions from 0, and give a score for each."""

    def __init__(self, space: "spaces.Discrete[Any]") -> None:
        super().__init__()
        self.space = space
        self.size = int(space.n)
        self.start = int(space.start)
        self.dtype = _torch_dtype(space)

    def encode(self, actions: Tensor) -> Tensor:
        return actions.reshape(-1).long() - self.start

    def forward(self, scores: Tensor) -> Tensor:
        return (scores.argmax(dim=1) + self.start).to(self.dtype)


class BoxActions(nn.Module):
    """Networks see flat actions in [-1, 1], and give values that tanh brings into that range."""

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        if not space.is_bounded() or space.low.size == 0:
            raise InputError(
                f"Actions need finite bounds, but the action space is {space}. "
                "Give it a finite low and high."
            )
        self.space = space
        self.size = space.low.size
        self.dtype = _torch_dtype(space)
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        # float32 could round another dtype's bounds outward.
        exact = torch.float32 if self.dtype == torch.float32 else torch.float64
        centre, radius = high / 2 + low / 2, high / 2 - low / 2
        for name, values in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, torch.tensor(values, dtype=exact), persistent=False)

    def encode(self, actions: Tensor) -> Tensor:
        unit = (actions.reshape(-1, self.size) - self.centre) / self.radius
        return unit.where(self.radius > 0, 0.0).clamp(-1, 1).float()

    def forward(self, outputs: Tensor) -> Tensor:
        actions = (self.centre + self.radius * outputs.tanh()).clamp(self.low, self.high)
        if not self.dtype.is_floating_point:
            actions = actions.round()
        return actions.to(self.dtype).reshape(-1, *self.space.shape)


def action_codec(space: Space) -> DiscreteActions | BoxActions:
    if isinstance(space, spaces.Discrete):
        return DiscreteActions(space)
    if isinstance(space, spaces.Box):
        return BoxActions(space)
    raise InputError(
        f"An agent cannot act in a {type(space).__name__} space. Wrap the environment so that its "
        "action space is Discrete or Box."
    )


def _torch_dtype(space: Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, space.dtype)).dtype
