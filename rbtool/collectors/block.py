"""The arrays that the rollout loop fills."""

from typing import Any

import numpy as np

from rbtool.collectors.policies import Actor
from rbtool.collectors.transformed import FieldArray, Transformed
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps, outcome_fields
from rbtool.envs.base import Simulator, as_space_array, empty_leaves, value_of


class Block:
    """Room for a number of steps of every environment, with time first.

    The loop assigns the simulator's values to `observations[t]`, `successors[t]` and so on.
    """

    def __init__(self, simulator: Simulator, length: int) -> None:
        self._simulator = simulator
        self._prefix = () if isinstance(simulator, Transformed) else OBSERVATION
        shape = (length, *simulator.batch_shape)
        self._observations, self.observations = self._allocate(length + 1)
        self._successors, self.successors = self._allocate(length)
        self.actions = empty_leaves(simulator.action_space, shape)
        self.rewards = np.empty(shape, np.float32)
        self.terminated, self.truncated = np.empty(shape, bool), np.empty(shape, bool)

    def observation(self, t: int) -> Any:
        """A copy of what the simulator gave to act on at `t`."""
        leaves = {key: rows[t, ...].copy() for key, rows in self._observations.items()}
        return value_of(self._simulator.observation_space, leaves) if self._prefix else leaves

    def act(self, policy: Actor, t: int) -> Any:
        """Record the policy's action, and return a copy in the space's dtype for the simulator."""
        prefix = self._prefix
        leaves = policy({prefix + key: v[t, ...].copy() for key, v in self._observations.items()})
        for key, rows in self.actions.items():
            rows[t, ...] = leaves[key]
            leaves[key] = rows[t, ...].copy()
        return value_of(self._simulator.action_space, leaves)

    def copy_of_actions(self) -> Any:
        """For the simulator, since some environments change an action in place."""
        copies = {key: rows.copy() for key, rows in self.actions.items()}
        actions = as_space_array(self._simulator.action_space, copies)
        return (
            actions.tolist() if isinstance(actions, np.ndarray) and actions.ndim == 1 else actions
        )

    def steps(self, length: int) -> Steps:
        """The first `length` steps, flat, without a transform's private fields."""
        leading = 1 + len(self._simulator.batch_shape)
        count = self.rewards[:length].size

        def flat(prefix: Key, leaves: dict[Key, Array], private: bool = False) -> Steps:
            return {
                prefix + key: rows[:length].reshape(count, *rows.shape[leading:])
                for key, rows in leaves.items()
                if not (private and key[0].startswith("_"))
            }

        return {
            **flat(self._prefix, self._observations, private=not self._prefix),
            **flat(ACTION, self.actions),
            **flat(("next", *self._prefix), self._successors, private=not self._prefix),
            **outcome_fields(
                self.rewards[:length], self.terminated[:length], self.truncated[:length]
            ),
        }

    def _allocate(self, length: int) -> tuple[dict[Key, Array], Any]:
        space = self._simulator.observation_space
        if not self._prefix:
            array = FieldArray(length, {})
            return array.leaves, array
        leaves = empty_leaves(space, (length, *self._simulator.batch_shape))
        return leaves, as_space_array(space, leaves)
