"""Policies as the rollout loop calls them: arrays in, arrays out."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector.utils import batch_space
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rbtool.buffers.leaves import to_host
from rbtool.buffers.trees import Tree
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, dotted
from rbtool.envs.base import Simulator, empty_leaves
from rbtool.errors import InputError


class RandomPolicy:
    """Uniformly random actions. In a collector, the collector's seed decides them."""

    def __init__(self, action_space: Space) -> None:
        self.action_space = action_space
        self._batched: dict[int, Space] = {}

    def __call__(self, observation: Any = None) -> Any:
        return self.action_space.sample()

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> dict[Key, Array]:
        """Many actions at once, which is far faster than one by one."""
        count = int(np.prod(shape))
        if count not in self._batched:
            self._batched = {count: batch_space(self.action_space, count)}
        self._batched[count].seed(int(rng.integers(2**31)))
        drawn = self._batched[count].sample()
        leaves = empty_leaves(self.action_space, (count,))
        for key, rows in leaves.items():
            rows[:] = leaf_value(drawn, key)
        return {key: rows.reshape(shape + rows.shape[1:]) for key, rows in leaves.items()}


class Actor:
    """Calls a user's policy on tensors, and checks its actions against the space."""

    def __init__(
        self, policy: Callable[..., Any], simulator: Simulator, device: torch.device | None
    ) -> None:
        if not callable(policy):
            raise InputError(f"The policy must be callable or None, not {policy!r}.")
        weights = next(policy.parameters(), None) if isinstance(policy, nn.Module) else None
        self.device = device or (torch.device("cpu") if weights is None else weights.device)
        if isinstance(policy, nn.Module) and weights is not None and weights.device != self.device:
            policy = copy.deepcopy(policy).to(self.device)  # The user's own stays where it is.
        self.policy, self._simulator = policy, simulator
        self._action_leaves = leaf_spaces(simulator.action_space)

    def __call__(self, observations: dict[Key, Array]) -> dict[Key, Array]:
        """The action's leaves, from those of an observation that the policy may keep or change."""
        simulator = self._simulator
        if isinstance(self.policy, TensorDictModuleBase):
            fields = {OBSERVATION + key: leaf for key, leaf in observations.items()}
            tree = Tree.of_steps({key: leaf.dtype for key, leaf in fields.items()})
            output = self.policy(tree.build(fields, simulator.batch_shape, self.device))
            if ACTION[0] not in output:
                raise InputError("The policy wrote no 'action'. Add it to the policy's out_keys.")
            action = output[ACTION]
        else:
            leaves = {key: self._to_input(leaf) for key, leaf in observations.items()}
            action = self.policy(nest_value(simulator.observation_space, leaves))
            if isinstance(action, TensorDictBase) and ACTION[0] in action:
                action = action[ACTION]
        return {key: self._checked(key, leaf_value(action, key)) for key in self._action_leaves}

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
        if whole and action.dtype.kind == "f" and (action != np.floor(action)).any():
            raise InputError(
                f"The policy's '{dotted(ACTION + key)}' is {action}, and {space} needs whole "
                "numbers. Return the chosen action, not its scores."
            )
        return action
