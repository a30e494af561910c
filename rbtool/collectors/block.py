"""The arrays that the rollout loop fills."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.collectors.actor import Act
from rbtool.collectors.exploration import Perturb
from rbtool.collectors.fields import FieldArray, RootArray
from rbtool.collectors.transformed import Transformed
from rbtool.data.steps import ACTION, OBSERVATION, Key, Steps, outcome_fields
from rbtool.envs.base import Environments, as_space_array, empty_leaves, value_of


class Block:
    """Room for a number of steps of every environment, with time first.

    The loop assigns the simulator's values to `observations[t]`, `successors[t]` and so on.
    """

    def __init__(self, simulator: Environments, length: int) -> None:
        self._simulator, self.length = simulator, length
        shape, space = (length, *simulator.batch_shape), simulator.observation_space
        self.observations: Any
        self.successors: Any
        if isinstance(simulator, Transformed):
            self._prefix: Key = ()
            self.observations = RootArray(length + 1, "transform")
            self.successors = FieldArray(length, "transform")
            self._observations, self._successors = self.observations.leaves, self.successors.leaves
        else:
            self._prefix = OBSERVATION
            self._observations = empty_leaves(space, (length + 1, *simulator.batch_shape))
            self._successors = empty_leaves(space, shape)
            self.observations = as_space_array(space, self._observations)
            self.successors = as_space_array(space, self._successors)
        self._only_observation = self._observations.get(()) if self._prefix else None
        self._is_discrete = isinstance(simulator.action_space, spaces.Discrete)
        self.actions = empty_leaves(simulator.action_space, shape)
        self.extras = FieldArray(length, "policy")
        self.rewards = np.empty(shape, np.float32)
        self.terminated, self.truncated = np.empty(shape, bool), np.empty(shape, bool)

    def observation(self, t: int) -> Any:
        """A copy of what the simulator gave to act on at `t`."""
        if not self._prefix:
            return self.observations[t]
        leaves = {key: rows[t, ...].copy() for key, rows in self._observations.items()}
        return value_of(self._simulator.observation_space, leaves)

    def fields(self, t: int) -> Steps:
        """The same, by key."""
        if self._only_observation is not None:
            return {OBSERVATION: self._only_observation[t, ...].copy()}
        if not self._prefix:
            return self.observations[t]
        return {OBSERVATION + key: rows[t, ...].copy() for key, rows in self._observations.items()}

    def act(self, actor: Act, perturb: Perturb | None, t: int) -> Any:
        """Record what the policy gives, and return the action for the simulator."""
        action, extras = actor(self.fields(t))
        if extras or self.extras.leaves:
            self.extras[t] = extras
        return self.record(t, action if perturb is None else perturb(t, action))

    def record(self, t: int, action: Steps) -> Any:
        """Returns a copy in the space's dtype, for the simulator."""
        if self._is_discrete and (rows := self.actions[()]).ndim == 1:
            rows[t] = action[()]
            return rows.item(t)
        for key, rows in self.actions.items():
            rows[t, ...] = action[key]
            action[key] = rows[t, ...].copy()
        return action[()][()] if () in action else value_of(self._simulator.action_space, action)

    def copy_of_actions(self) -> Any:
        """For the simulator, since some environments change an action in place."""
        copies = {key: rows.copy() for key, rows in self.actions.items()}
        actions = as_space_array(self._simulator.action_space, copies)
        are_scalars = isinstance(actions, np.ndarray) and actions.ndim == 1
        return actions.tolist() if are_scalars else actions

    def blank_extras(self, like: Steps) -> None:
        """Fill the policy's other outputs, in a block where it does not act."""
        for key, value in like.items():
            blank = None if value.dtype.hasobject else 0
            self.extras.leaves[key] = np.full((self.length, *value.shape), blank, value.dtype)

    def steps(self, span: slice) -> Steps:
        """These steps, flat, without private fields."""
        leading = 1 + len(self._simulator.batch_shape)
        count = self.rewards[span].size

        def flat(prefix: Key, leaves: Steps) -> Steps:
            return {
                prefix + key: rows[span].reshape(count, *rows.shape[leading:])
                for key, rows in leaves.items()
                if not is_private(prefix + key)
            }

        return {
            **flat((), self.extras.leaves),
            **flat(self._prefix, self._observations),
            **flat(ACTION, self.actions),
            **flat(("next", *self._prefix), self._successors),
            **outcome_fields(self.rewards[span], self.terminated[span], self.truncated[span]),
        }


def is_private(key: Key) -> bool:
    """The names inside an observation or an action are the environment's, and are all kept."""
    names = key[1:] if key[:1] == ("next",) else key
    return names[:1] not in (OBSERVATION, ACTION) and any(n.startswith("_") for n in names)
