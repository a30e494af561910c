"""Collecting steps while an agent trains, at a fixed number of updates for each frame."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium import spaces

from rbtool.agents.base import Agent
from rbtool.collectors.collector import require_raw_postproc
from rbtool.collectors.exploration import EpsilonGreedy, Exploration, GaussianNoise
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import NEXT_OBSERVATION, REWARD, dotted
from rbtool.errors import InputError, JobError, OutsideError, describe_failure
from rbtool.models.policy import Policy
from rbtool.training.batches import try_sampling
from rbtool.training.buffers import AnyTrainingBuffer
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.module_agent import encoders_of
from rbtool.training.scaling import fit_reward_scaling, measure_history, recent_observations
from rbtool.training.task import stacked_stats

_FRAMES_BETWEEN_MEASUREMENTS = 1000


@dataclass(frozen=True)
class Pace:
    """How updates and collected frames keep step."""

    warm_up: int
    """How many random frames come before the first update."""
    updates_per_frame: float
    push_every: int
    """The fewest updates between two pushes of the weights to the collector."""

    def updates_after(self, frames: int) -> int:
        return math.floor(round((frames - self.warm_up) * self.updates_per_frame, 6))

    def frames_for(self, updates: int) -> int:
        return self.warm_up + math.ceil(round(updates / self.updates_per_frame, 6))


def acting_policy(agent: Agent) -> Policy:
    """Return the policy to collect with, which is the agent's explorer if it has one."""
    return getattr(agent, "explorer", lambda: None)() or agent.policy


def default_noise(agent: Agent, from_scratch: bool) -> Exploration | None:
    """Choose the noise with which an agent explores, unless it has an explorer of its own."""
    if acting_policy(agent) is not agent.policy:
        return None
    if isinstance(agent.policy.action_space, spaces.Box):
        return GaussianNoise(0.1)
    return EpsilonGreedy(1.0, 0.05, 10_000) if from_scratch else EpsilonGreedy(0.05)


class PacedCollector:
    """Drives a collector that fills `buffer`, as far as the agent's updates need it.

    Args:
        from_scratch: Whether the agent starts untrained, and learns only from these steps.
    """

    def __init__(
        self,
        collector: Any,
        buffer: AnyTrainingBuffer,
        agent: Agent,
        pace: Pace,
        from_scratch: bool,
    ) -> None:
        self.collector, self.buffer = collector, buffer
        self._agent, self._pace, self._from_scratch = agent, pace, from_scratch
        self._batches = iter(collector)
        self._pushed_at = 0
        self._has_started = self._is_resumed = False

    def collect_for(self, step: int, buffers: Sequence[AnyTrainingBuffer]) -> None:
        """Collect until one more update is due. `buffers` are all that the agent learns from."""
        before = self.collector.frames
        while step >= self._pace.updates_after(self.collector.frames):
            if step - self._pushed_at >= self._pace.push_every:
                self.collector.update_policy_weights_(acting_policy(self._agent))
                self._pushed_at = step
            self._collect_batch(step)
        if not self._has_started:
            try_sampling(self.buffer, resuming=step > 0)
            self._has_started = True
            self._start_scaling(step, buffers)
        elif self.collector.frames > before:
            self._adjust_scaling(before, buffers)

    def save_steps(self, folder: Path) -> None:
        if len(self.buffer):
            self.buffer.dumps(folder, overwrite=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the collector's state, without the weights, which are the agent's."""
        return {**self.collector.state_dict(), "policy": {}}

    def resume(self, checkpoint: Checkpoint | None, folder: Path) -> None:
        """Load the steps that are saved in `folder`, which may be ahead of the checkpoint."""
        if (folder / MANIFEST_FILE).exists() or (checkpoint and checkpoint.step):
            provenance = self.buffer.metadata.provenance
            self.buffer.loads(folder)
            self.buffer.metadata.provenance += provenance
        state = (checkpoint.state["collector"] if checkpoint else None) or self.state_dict()
        frames = max(state["frames"], self.buffer.write_count)
        self.collector.load_state_dict(state | {"frames": frames})
        self._is_resumed = True

    def _collect_batch(self, step: int) -> None:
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
        """Blame NaN on the environment, before it shows as a divergence with the wrong advice."""
        leaves = leaf_spaces(self.collector.observation_space, NEXT_OBSERVATION)
        if key := self.buffer.first_non_finite([REWARD, *leaves], newest):
            raise JobError(
                f"The environment gave NaN or infinity in '{dotted(key)}', by frame "
                f"{self.collector.frames:,}. Correct it, or add a wrapper that does."
            )

    def _start_scaling(self, step: int, buffers: Sequence[AnyTrainingBuffer]) -> None:
        """Measure the rewards, and for an untrained agent the observations of the warm-up."""
        fit_reward_scaling(self._agent, buffers, self._from_scratch)
        if self._from_scratch and not step:
            policy = self._agent.policy
            usual = recent_observations(self.buffer, self.collector.observation_space)
            stats = {key: (cells.mean, cells.std) for key, cells in usual.items()}
            for encoder in encoders_of(self._agent):
                encoder.rescale(stacked_stats(stats, policy.frame_stack))
                encoder.limit(usual)
            measure_history(policy, buffers)

    def _adjust_scaling(self, before: int, buffers: Sequence[AnyTrainingBuffer]) -> None:
        """Measure again, since later steps may go far beyond what the first ones covered."""
        frames = self.collector.frames
        fit_reward_scaling(self._agent, buffers, self._from_scratch, newest=frames - before)
        if frames // _FRAMES_BETWEEN_MEASUREMENTS > before // _FRAMES_BETWEEN_MEASUREMENTS:
            usual = recent_observations(self.buffer, self.collector.observation_space)
            for encoder in encoders_of(self._agent):
                encoder.widen(usual)
