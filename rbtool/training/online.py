"""Collecting in step with training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.agents.base import Agent
from rbtool.collectors.collector import require_raw_postproc
from rbtool.collectors.exploration import EpsilonGreedy, Exploration, GaussianNoise
from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import NEXT_OBSERVATION, REWARD, dotted
from rbtool.errors import InputError, JobError, describe_failure
from rbtool.models.policy import Policy
from rbtool.training.batches import try_sampling
from rbtool.training.buffer import AnyTrainingBuffer
from rbtool.training.health import OutsideError
from rbtool.training.scaling import fit_reward_scaling, usual_observations

_FRAMES_BETWEEN_LOOKS = 1000


@dataclass(frozen=True)
class Pace:
    warm_up: int
    """Random frames, before the first update."""
    updates_per_frame: float
    push_every: int
    """The fewest updates between two pushes of the weights."""

    def updates_after(self, frames: int) -> int:
        return math.floor(round((frames - self.warm_up) * self.updates_per_frame, 6))

    def frames_for(self, updates: int) -> int:
        return self.warm_up + math.ceil(round(updates / self.updates_per_frame, 6))


def acting_policy(agent: Agent) -> Policy:
    return getattr(agent, "explorer", lambda: None)() or agent.policy


def default_noise(agent: Agent, from_scratch: bool) -> Exploration | None:
    if acting_policy(agent) is not agent.policy:
        return None
    if not isinstance(agent.policy.action_space, spaces.Discrete):
        return GaussianNoise(0.1)
    return EpsilonGreedy(1.0, 0.05, 10_000) if from_scratch else EpsilonGreedy(0.05)


class Experience:
    """A collector that fills `buffer` with a copy of the agent's policy."""

    def __init__(
        self,
        collector: Any,
        buffer: AnyTrainingBuffer,
        agent: Agent,
        pace: Pace,
        from_scratch: bool,
    ) -> None:
        self.collector, self.buffer, self._agent, self._pace = collector, buffer, agent, pace
        self._from_scratch = from_scratch
        self._batches = iter(collector)
        self._pushed_at = 0
        self._is_sampled = self._is_resumed = False

    def prepare(self, step: int, buffers: Sequence[AnyTrainingBuffer]) -> None:
        """Collect until one more update is due. `buffers` are all that the agent learns from."""
        before = self.collector.frames
        while step >= self._pace.updates_after(self.collector.frames):
            if step - self._pushed_at >= self._pace.push_every:
                self.collector.update_policy_weights_(acting_policy(self._agent))
                self._pushed_at = step
            self._collect(step)
        if not self._is_sampled:
            try_sampling(self.buffer, resuming=step > 0)
            self._is_sampled = True
            self._start_scaling(step, buffers)
        elif self.collector.frames > before:
            self._keep_scaling(before, buffers)

    def save(self, folder: Path) -> dict[str, Any]:
        """Commit the buffer, and give the collector's state."""
        if len(self.buffer):
            self.buffer.dumps(folder, overwrite=True)
        return {**self.collector.state_dict(), "policy": {}}

    def resume(self, state: dict[str, Any] | None) -> None:
        """The buffer has been loaded, and may be ahead of the checkpoint."""
        state = state or {**self.collector.state_dict(), "policy": {}}
        frames = max(state["frames"], self.buffer.write_count)
        self.collector.load_state_dict(state | {"frames": frames})
        self._is_resumed = True

    def _collect(self, step: int) -> None:
        before = self.collector.frames
        try:
            next(self._batches)
        except (Exception, SystemExit) as error:
            if isinstance(error, InputError) and not step:
                raise
            raise OutsideError(describe_failure(error)) from error
        self._require_finite(self.collector.frames - before)
        if not self._is_resumed:  # A resumed run keeps the postproc that it started with.
            require_raw_postproc(self.collector)

    def _require_finite(self, newest: int) -> None:
        """Or the first sign would be a divergence, with the wrong advice."""
        leaves = leaf_spaces(self.collector.observation_space, NEXT_OBSERVATION)
        if key := self.buffer.first_non_finite([REWARD, *leaves], newest):
            raise JobError(
                f"The environment gave NaN or infinity in '{dotted(key)}', by frame "
                f"{self.collector.frames:,}. Correct it, or add a wrapper that does."
            )

    def _start_scaling(self, step: int, buffers: Sequence[AnyTrainingBuffer]) -> None:
        fit_reward_scaling(self._agent, buffers, self._from_scratch)
        if self._from_scratch and not step:
            policy = self._agent.policy
            usual = usual_observations(self.buffer, self.collector.observation_space)
            frames = policy.frame_stack or 1
            policy.encoder.rescale(
                {k: (np.tile(v.mean, frames), np.tile(v.std, frames)) for k, v in usual.items()}
            )
            policy.encoder.limit(usual)

    def _keep_scaling(self, before: int, buffers: Sequence[AnyTrainingBuffer]) -> None:
        """The first steps cover a corner of the task, and later ones may go far beyond it."""
        frames = self.collector.frames
        fit_reward_scaling(self._agent, buffers, self._from_scratch, newest=frames - before)
        if frames // _FRAMES_BETWEEN_LOOKS > before // _FRAMES_BETWEEN_LOOKS:
            usual = usual_observations(self.buffer, self.collector.observation_space)
            self._agent.policy.encoder.widen(usual)
