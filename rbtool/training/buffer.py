"""A replay buffer whose samples carry what an agent needs from the rest of their episodes."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from rbtool.buffers.leaves import to_host, to_tensor
from rbtool.buffers.prefetching import Draw
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.data.steps import (
    ACTION,
    HAS_NEXT_ACTION,
    HORIZON,
    NEXT_ACTION,
    RETURN_TO_GO,
    STEPS_TO_NEXT,
    Array,
)

NEEDS = ("reward", "next_action", "return_to_go")


class TrainingBuffer(ReplayBuffer):
    """Takes a `ReplayBuffer`'s options too.

    Args:
        needs: Some of `NEEDS`.
        return_gamma: The discount of returns-to-go.
        is_growing: Whether a collector is still adding to its episodes.
    """

    def __init__(
        self, *, needs: Collection[str], return_gamma: float, is_growing: bool, **options: Any
    ) -> None:
        super().__init__(**options)
        self.needs, self._returns = needs, None
        if "return_to_go" in needs:
            from rbtool.training.returns import ReturnsToGo

            self._returns = ReturnsToGo(self.storage, return_gamma, is_growing)

    def draw(self, batch_size: int) -> Draw:
        with self.storage.lock:
            draw = super().draw(batch_size)
            if "next_action" in self.needs:
                self._add_next_action(draw.batch, to_host(draw.info["index"]))
            if self._returns is not None:
                found = self._returns.at(to_host(draw.info["index"]))
                for key, values in zip((RETURN_TO_GO, HORIZON), found, strict=True):
                    draw.batch.set(key, torch.from_numpy(values))
        return draw

    def sampling_state(self) -> dict[str, Any]:
        """All that decides the next samples, besides the rows."""
        with self._paused():
            return {role: part.state_dict() for role, part in self._sampling_parts().items()}

    def load_sampling_state(self, state: dict[str, Any]) -> None:
        with self._paused():
            for role, part in self._sampling_parts().items():
                part.load_state_dict(state[role])

    def _sampling_parts(self) -> dict[str, Any]:
        parts = {"sampler": self.sampler} | self._transform_part()
        return {role: part for role, part in parts.items() if hasattr(part, "load_state_dict")}

    def _add_next_action(self, batch: Any, slots: Array) -> None:
        """The action taken in `next.observation`, which with n-step returns is further on."""
        spans = batch.get(STEPS_TO_NEXT, None)
        spans = np.ones(slots.size, np.int64) if spans is None else to_host(spans).ravel()
        window, lengths = self.storage.episodes.index().forward(slots.ravel(), spans.max() + 1)
        following = window[np.arange(slots.size), spans].reshape(slots.shape)
        batch.set(NEXT_ACTION, to_tensor(to_host(self.storage.take(ACTION, following))))
        batch.set(HAS_NEXT_ACTION, torch.from_numpy(lengths > spans).view(*slots.shape, 1))
