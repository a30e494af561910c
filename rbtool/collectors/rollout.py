"""The one rollout loop: it steps a simulator and emits flat, valid steps."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rbtool.collectors.block import Block
from rbtool.collectors.policies import Actor, RandomActions, RandomPolicy
from rbtool.data.steps import (
    EPISODE_ID,
    Array,
    Steps,
    concatenate,
    count_rows,
    take_rows,
)
from rbtool.envs.base import Simulator


class Rollout:
    """Steps wait here, oldest first, until they are taken.

    Args:
        new_episode_ids: Reserves a number of consecutive episode ids, and returns the first.
    """

    def __init__(
        self,
        simulator: Simulator,
        policy: Actor | RandomPolicy,
        seeds: np.random.SeedSequence,
        new_episode_ids: Callable[[int], int],
    ) -> None:
        self.simulator = simulator
        self.waiting = 0
        self._new_episode_ids = new_episode_ids
        env_seeds, action_seeds = seeds.spawn(2)
        self._env_seeds: np.random.SeedSequence | None = env_seeds
        self.policy = (
            policy
            if isinstance(policy, Actor)
            else RandomActions(policy.action_space, action_seeds)
        )
        self._steps_per_second = 0.0
        self._width = math.prod(simulator.batch_shape)
        self._blocks: list[Steps] = []
        self._observation: Any = None

    def fill(self, frames: int, seconds: float | None = None) -> None:
        """Step until `frames` are waiting, or some are and about `seconds` have passed.

        On an error, the steps made so far are still waiting.
        """
        started = now = time.perf_counter()
        while self.waiting < frames:
            length = -(-(frames - self.waiting) // self._width)
            if seconds is not None:
                if self.waiting and now - started >= seconds:
                    return
                length = min(length, int(seconds * self._steps_per_second) + 1)
            self._run(length)
            before, now = now, time.perf_counter()
            self._steps_per_second = length / max(now - before, 1e-9)

    def take(self, frames: int) -> Steps:
        """The oldest waiting steps, in arrays that are never written to again."""
        steps = concatenate(self._blocks)
        self.waiting -= frames
        self._blocks = [take_rows(steps, slice(frames, None))] if self.waiting else []
        return take_rows(steps, slice(frames)) if self.waiting else steps

    def _run(self, length: int) -> None:
        simulator, policy = self.simulator, self.policy
        block = Block(simulator, length)
        observations, successors = block.observations, block.successors
        rewards, terminated, truncated = block.rewards, block.terminated, block.truncated
        if self._observation is None:
            self._reset()
        observations[0], self._observation = self._observation, None

        if isinstance(policy, RandomActions):
            block.actions = policy.take((length, *simulator.batch_shape))
            act = block.copy_of_actions().__getitem__
        else:

            def act(t: int) -> Any:
                return block.act(policy, t)

        step, t = simulator.step, 0
        try:
            with torch.no_grad():
                for t in range(length):
                    successors[t], rewards[t], terminated[t], truncated[t], observations[t + 1] = (
                        step(act(t))
                    )
            t = length
            # After an error this stays None, so that the next call starts new episodes.
            self._observation = block.observation(length)
        finally:
            if t:
                self._emit(block, t)

    def _reset(self) -> None:
        self._observation = self.simulator.reset(self._env_seeds)
        self._env_seeds = None  # Seeding again would repeat the same episodes.
        self._episode_ids = np.full(self._width, -1)
        self._starts = np.ones(self._width, bool)
        self._idle = np.zeros(self._width, bool)

    def _emit(self, block: Block, length: int) -> None:
        steps = block.steps(length)
        ended = (block.terminated[:length] | block.truncated[:length]).reshape(length, -1)
        valid = None
        if self.simulator.idles_after_end:
            idle, self._idle = _delayed(ended, self._idle)
            valid, ended = ~idle.ravel(), idle  # A new episode starts after the idle step.
        starts, self._starts = _delayed(ended, self._starts)

        ids = np.zeros(starts.shape, np.int64)
        ids[0] = self._episode_ids
        count = np.count_nonzero(starts)
        ids[starts] = self._new_episode_ids(int(count)) + np.arange(count)
        # Later episodes have higher ids, so this carries each id on to its episode's end.
        np.maximum.accumulate(ids, axis=0, out=ids)
        self._episode_ids = ids[-1].copy()
        steps[EPISODE_ID] = ids.ravel()

        if valid is not None and not valid.all():
            kept = np.flatnonzero(valid)
            steps = {key: rows.take(kept, 0) for key, rows in steps.items()}
        self._blocks.append(steps)
        self.waiting += count_rows(steps)


def _delayed(flags: Array, before: Array) -> tuple[Array, Array]:
    """Flags moved one step later in time, and the last ones, which wait for the next block."""
    return np.concatenate([before[None], flags[:-1]]), flags[-1].copy()
