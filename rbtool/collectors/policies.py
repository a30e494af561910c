"""Policies as the rollout loop calls them: arrays in, arrays out."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rbtool.buffers.leaves import to_host
from rbtool.buffers.trees import Tree
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import (
    ACTION,
    OBSERVATION,
    Array,
    Key,
    Steps,
    concatenate,
    count_rows,
    dotted,
    take_rows,
)
from rbtool.envs.base import Simulator, leaves_of
from rbtool.errors import InputError

_ACTION_VALUES_AT_ONCE = 1 << 15


class RandomPolicy:
    """Uniformly random actions. In a collector, the collector's seed decides them."""

    def __init__(self, action_space: Space) -> None:
        self.action_space = action_space

    def __call__(self, observation: Any = None) -> Any:
        return self.action_space.sample()


class RandomActions:
    """A stream of random actions, drawn many at a time, and the same however it is cut up."""

    def __init__(self, space: Space, seeds: np.random.SeedSequence) -> None:
        leaves = leaf_spaces(space).values()
        size = sum(256 if leaf.shape is None else math.prod(leaf.shape) for leaf in leaves)
        self._space, self._count = space, max(1, _ACTION_VALUES_AT_ONCE // size)
        self._batched = batch_space(space, self._count)
        self._batched.seed(int(seeds.generate_state(1)[0]))
        self._drawn = self._draw()

    def take(self, shape: tuple[int, ...]) -> dict[Key, Array]:
        count, chunks = math.prod(shape), [self._drawn]
        while count_rows(self._drawn) + (len(chunks) - 1) * self._count < count:
            chunks.append(self._draw())
        drawn = concatenate(chunks)
        self._drawn = take_rows(drawn, slice(count, None))
        return {key: rows[:count].reshape(shape + rows.shape[1:]) for key, rows in drawn.items()}

    def _draw(self) -> Steps:
        return leaves_of(self._space, self._batched.sample(), (self._count,))


class Actor:
    """Calls a user's policy on tensors, and checks its actions against the space.

    Args:
        check_range: False where a transform still maps the action into the space.
    """

    def __init__(
        self,
        policy: Callable[..., Any],
        simulator: Simulator,
        device: torch.device | None,
        check_range: bool,
    ) -> None:
        if not callable(policy):
            raise InputError(f"The policy must be callable or None, not {policy!r}.")
        weights = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
        self.device = device or (torch.device("cpu") if weights is None else weights.device)
        if isinstance(policy, nn.Module) and weights is not None and weights.device != self.device:
            policy = copy.deepcopy(policy).to(self.device)  # The user's own stays where it is.
        self.policy, self._simulator, self._check_range = policy, simulator, check_range
        self._action_leaves = leaf_spaces(simulator.action_space)
        self._observation_keys = leaf_spaces(simulator.observation_space, OBSERVATION).keys()

    def __call__(self, fields: Steps) -> dict[Key, Array]:
        """The action's leaves, from a step's fields, which the policy may keep or change."""
        if isinstance(self.policy, TensorDictModuleBase):
            output = self.policy(self._as_tensordict(fields))
            if ACTION[0] not in output:
                raise InputError("The policy wrote no 'action'. Add it to the policy's out_keys.")
            action = output[ACTION]
        else:
            action = self.policy(self._observation(fields))
            if isinstance(action, TensorDictBase) and ACTION[0] in action:
                action = action[ACTION]
        return {key: self._checked(key, leaf_value(action, key)) for key in self._action_leaves}

    def _as_tensordict(self, fields: Steps) -> Any:
        tree = Tree.of_steps({key: leaf.dtype for key, leaf in fields.items()})
        return tree.build(fields, self._simulator.batch_shape, self.device)

    def _observation(self, fields: Steps) -> Any:
        keys = [key for key in fields if key[:1] == OBSERVATION]
        if keys != [OBSERVATION] and self._observation_keys != set(keys):  # A transform's doing.
            root = self._as_tensordict(fields)
            return root.get(OBSERVATION[0], root)
        leaves = {key: self._to_input(fields[key]) for key in keys}
        if keys == [OBSERVATION]:
            return leaves[OBSERVATION]
        return nest_value(self._simulator.observation_space, leaves, OBSERVATION)

    def _to_input(self, leaf: Array) -> Any:
        return leaf.tolist() if leaf.dtype.hasobject else torch.from_numpy(leaf).to(self.device)

    def _checked(self, key: Key, value: Any) -> Array:
        action, space = to_host(value), self._action_leaves[key]
        shape = self._simulator.batch_shape + (space.shape or ())
        if action.shape != shape:
            if [size for size in action.shape if size != 1] != [
                size for size in shape if size != 1
            ]:
                raise InputError(
                    f"The policy's '{dotted(ACTION + key)}' has shape {list(action.shape)}, and "
                    f"{space} needs {list(shape)}. Return one action for each environment."
                )
            action = action.reshape(shape)
        whole = space.dtype is not None and space.dtype.kind in "iu"
        wrong = whole and action.dtype.kind == "f" and (action != np.floor(action)).any()
        if self._check_range and isinstance(space, spaces.Discrete):
            chosen = action.reshape(-1).tolist()
            wrong = wrong or min(chosen) < space.start or max(chosen) >= space.start + space.n
        if wrong:
            raise InputError(
                f"The policy's '{dotted(ACTION + key)}' is {action}, and {space} needs whole "
                "numbers in its range. Return the chosen action, not its scores."
            )
        return action
