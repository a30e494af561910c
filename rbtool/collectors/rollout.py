"""The one rollout loop: it steps a simulator and emits flat, valid steps."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rbtool.collectors.policies import Actor, RandomPolicy
from rbtool.data.spaces import nest_value
from rbtool.data.steps import (
    ACTION,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    Array,
    Key,
    Steps,
    concatenate,
    count_rows,
    outcome_fields,
    take_rows,
)
from rbtool.envs.base import Simulator, as_space_array, empty_leaves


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
        self.simulator, self.policy = simulator, policy
        self.waiting = 0
        self._new_episode_ids = new_episode_ids
        env_seeds, action_seeds = seeds.spawn(2)
        self._env_seeds: np.random.SeedSequence | None = env_seeds
        self._rng = np.random.default_rng(action_seeds)
        self._width = math.prod(simulator.batch_shape)
        self._blocks: list[Steps] = []
        self._observation: Any = None

    def fill(self, frames: int) -> None:
        """Step until `frames` are waiting. On an error, the steps made so far still are."""
        while self.waiting < frames:
            self._run(-(-(frames - self.waiting) // self._width))

    def take(self, frames: int) -> Steps:
        """The oldest waiting steps, in arrays that are never written to again."""
        steps = concatenate(self._blocks)
        self.waiting -= frames
        self._blocks = [take_rows(steps, slice(frames, None))] if self.waiting else []
        return take_rows(steps, slice(frames)) if self.waiting else steps

    def _run(self, length: int) -> None:
        simulator, policy = self.simulator, self.policy
        block = _Block(simulator, length)
        observations = as_space_array(simulator.observation_space, block.observations)
        successors = as_space_array(simulator.observation_space, block.successors)
        rewards, terminated, truncated = block.rewards, block.terminated, block.truncated
        if self._observation is None:
            self._reset()
        observations[0], self._observation = self._observation, None

        if isinstance(policy, RandomPolicy):
            block.actions = policy.draw((length, *simulator.batch_shape), self._rng)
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
            self._observation = block.observation(length, as_input=False)
        finally:
            if t:
                self._emit(block, t)

    def _reset(self) -> None:
        self._observation = self.simulator.reset(self._env_seeds)
        self._env_seeds = None  # Seeding again would repeat the same episodes.
        self._episode_ids = np.full(self._width, -1)
        self._starts = np.ones(self._width, bool)
        self._idle = np.zeros(self._width, bool)

    def _emit(self, block: "_Block", length: int) -> None:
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


class _Block:
    """Arrays for a number of steps of every environment, with time first."""

    def __init__(self, simulator: Simulator, length: int) -> None:
        self.simulator = simulator
        shape = (length, *simulator.batch_shape)
        self.observations = empty_leaves(simulator.observation_space, (length + 1, *shape[1:]))
        self.successors = empty_leaves(simulator.observation_space, shape)
        self.actions = empty_leaves(simulator.action_space, shape)
        self.rewards = np.empty(shape, np.float32)
        self.terminated, self.truncated = np.empty(shape, bool), np.empty(shape, bool)

    def observation(self, t: int, as_input: bool = True) -> Any:
        leaves = {key: rows[t, ...].copy() for key, rows in self.observations.items()}
        if as_input:
            return leaves
        plain = {key: leaf[()] for key, leaf in leaves.items()}
        return nest_value(self.simulator.observation_space, plain)

    def act(self, policy: Actor, t: int) -> Any:
        """Record the policy's action, and return a copy in the space's dtype for the simulator."""
        leaves = policy(self.observation(t))
        for key, rows in self.actions.items():
            rows[t, ...] = leaves[key]
            leaves[key] = rows[t, ...].copy()[()]
        return nest_value(self.simulator.action_space, leaves)

    def copy_of_actions(self) -> Any:
        """For the simulator, since some environments change an action in place."""
        copies = {key: rows.copy() for key, rows in self.actions.items()}
        actions = as_space_array(self.simulator.action_space, copies)
        return (
            actions.tolist() if isinstance(actions, np.ndarray) and actions.ndim == 1 else actions
        )

    def steps(self, length: int) -> Steps:
        leading = 1 + len(self.simulator.batch_shape)

        def flat(prefix: Key, leaves: dict[Key, Array]) -> Steps:
            return {
                prefix + key: rows[:length].reshape(-1, *rows.shape[leading:])
                for key, rows in leaves.items()
            }

        return {
            **flat(OBSERVATION, self.observations),
            **flat(ACTION, self.actions),
            **flat(NEXT_OBSERVATION, self.successors),
            **outcome_fields(
                self.rewards[:length], self.terminated[:length], self.truncated[:length]
            ),
        }


def _delayed(flags: Array, before: Array) -> tuple[Array, Array]:
    """Flags moved one step later in time, and the last ones, which wait for the next block."""
    return np.concatenate([before[None], flags[:-1]]), flags[-1].copy()
