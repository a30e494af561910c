"""Noticing that training is going wrong."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rbtool.data.statistics import as_numbers
from rbtool.errors import JobError
from rbtool.training.buffer import AnyTrainingBuffer

logger = logging.getLogger(__name__)

_ADVICE = "Lower the agent's learning rates or its reward_scale"


class DivergenceError(JobError):
    def __init__(self, symptom: str) -> None:
        super().__init__(f"Training diverged: {symptom}. {_ADVICE}.")


class OutsideError(JobError):
    """An environment or a logger has failed. The run cannot go on, but its agent is sound."""


class ValueWatch:
    """Warns once when the mean Q has left what any sequence of the rewards could earn."""

    def __init__(self, settings: Mapping[str, Any], buffers: Sequence[AnyTrainingBuffer]) -> None:
        self._settings, self._buffers = settings, buffers
        self._low = self._high = 0.0
        self._is_on = settings.get("gamma", 1) < 1 and not len(buffers[0].transform)

    def check(self, q: float) -> None:
        if self._is_on and not self._allows(q):
            self._read_rewards()  # Only now, since a growing buffer may have better ones.
            if not self._allows(q):
                self._is_on = False
                logger.warning(
                    f"Q has reached {q:.4g}, and these rewards allow only {self._low:.4g} to "
                    f"{self._high:.4g}, so training may be diverging. {_ADVICE}, or use an agent "
                    "that stays closer to the data."
                )

    def _allows(self, q: float) -> bool:
        # Entropy bonuses and conservative penalties move sound values a little way out.
        slack = 10 + (self._high - self._low) / 4
        return self._low - slack <= q <= self._high + slack

    def _read_rewards(self) -> None:
        settings, earned = self._settings, [0.0]
        for buffer in self._buffers:
            if (rewards := buffer.rewards()) is not None:
                scaled = as_numbers(rewards) * settings.get("reward_scale", 1)
                earned += [
                    end + settings.get("reward_shift", 0) for end in (scaled.min(), scaled.max())
                ]
        self._low, self._high = (end(earned) / (1 - settings["gamma"]) for end in (min, max))
