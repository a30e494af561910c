"""The latest observations, for a policy that was trained on a buffer's frame stacks."""

from typing import Any

import torch
from tensordict import TensorDictBase

from rbtool.transforms.base import Transform

HISTORY = "_history"


class History(Transform):
    """Keeps them under a private key, so that each observation is still stored only once."""

    def __init__(self, frames: int) -> None:
        super().__init__()
        self.frames = frames

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        return root.set(HISTORY, _leafwise(self._repeated, root["observation"]))

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        return next.set(HISTORY, _leafwise(_pushed, root[HISTORY], next["observation"]))

    def _repeated(self, frame: torch.Tensor) -> torch.Tensor:
        return torch.stack([frame] * self.frames, dim=1)


def _pushed(history: torch.Tensor, frame: torch.Tensor) -> torch.Tensor:
    return torch.cat([history[:, 1:], frame[:, None]], dim=1)


def _leafwise(function: Any, first: Any, *others: Any) -> Any:
    if isinstance(first, TensorDictBase):
        return first.apply(function, *others)
    return function(first, *others)
