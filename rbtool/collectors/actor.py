"""A policy as the rollout loop calls it: arrays in, arrays out."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from rbtool.buffers.tensors import CPU, canonical_device, to_host
from rbtool.buffers.trees import Tree, flatten
from rbtool.collectors import weights
from rbtool.collectors.actions import ActionCheck
from rbtool.collectors.history import HISTORY
from rbtool.collectors.masks import MaskReader
from rbtool.collectors.numpy_layers import with_numpy_layers
from rbtool.collectors.policies import input_dtype, takes_mask, takes_tensordict
from rbtool.collectors.stand_ins import StandInBuffers
from rbtool.data.spaces import leaf_spaces, nest_value, subspaces
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps, dotted
from rbtool.envs.base import Environments
from rbtool.errors import InputError

Act = Callable[[Steps], tuple[Steps, Steps]]
"""From a step's fields to the action's leaves and any other outputs."""

_ARRAY_TYPES = frozenset({torch.Tensor, np.ndarray})


class Actor:
    """Calls a user's policy on tensors, and checks its actions against the space.

    Args:
        check_range: False where a transform still maps the action into the space.
    """

    def __init__(
        self,
        policy: Callable[..., Any],
        simulator: Environments,
        device: torch.device | None,
        check_range: bool,
    ) -> None:
        held_on = weights.device_of(policy)
        self.device = canonical_device(device or held_on or CPU)
        self.policy, self.is_users_policy = policy, True
        if held_on not in (None, self.device):
            self.take_copy()
        self._takes_tensordict = takes_tensordict(policy)
        self._stand_ins = StandInBuffers()
        self._takes_mask = takes_mask(policy)
        self._masks = MaskReader(simulator, simulator.action_space)
        self._dtype = input_dtype(policy)
        self._simulator, self._batch_shape = simulator, simulator.batch_shape
        self._observation_keys = leaf_spaces(simulator.observation_space, OBSERVATION).keys()
        self._action_has_action = ACTION[0] in (subspaces(simulator.action_space) or ())
        self._checks = {
            key: ActionCheck(key, leaf, simulator.batch_shape, check_range)
            for key, leaf in leaf_spaces(simulator.action_space).items()
        }

    @property
    def may_have_extras(self) -> bool:
        return getattr(self.policy, "out_keys", None) != [ACTION[0]]

    def leaving_policy_unchanged(self) -> AbstractContextManager[None]:
        if self.is_users_policy and isinstance(self.policy, nn.Module):
            return self._stand_ins.in_use(self.policy)
        return nullcontext()

    def for_block(self, example: Steps) -> Act:
        """The fastest way to call the policy as it is now, on fields like these."""
        observation = example.get(OBSERVATION)
        is_special = self._takes_tensordict or self._takes_mask or (HISTORY,) in example
        if is_special or observation is None or self.device is not CPU:
            return self.__call__
        dtype = self._narrowed(observation).dtype if self._dtype else observation.dtype
        forward = with_numpy_layers(self.policy, observation.astype(dtype, copy=False))
        if forward is None:
            return self.__call__
        checked = self._checked
        return lambda fields: checked(
            forward(fields[OBSERVATION].astype(dtype, copy=False)), fields
        )

    def take_copy(self) -> None:
        """Go on with a policy of our own, so that the user's is never moved or changed."""
        if self.is_users_policy and isinstance(self.policy, nn.Module):
            self.policy, self.is_users_policy = weights.copied(self.policy).to(self.device), False

    def load(self, update: weights.Weights) -> None:
        if callable(update):
            self.policy = update
        else:
            self.take_copy()
            assert isinstance(self.policy, nn.Module)
            self.policy.load_state_dict(update)

    def __call__(self, fields: Steps) -> tuple[Steps, Steps]:
        """The action's leaves and any other outputs, from fields that the policy may change."""
        if self._takes_tensordict:
            batch = self._as_tensordict(fields)
            output = batch if (returned := self.policy(batch)) is None else returned
            if ACTION[0] not in output:
                raise InputError("The policy wrote no 'action'. Add it to the policy's out_keys.")
        elif self._takes_mask:
            mask = self._to_input(self._masks.flags(fields))
            output = self.policy(self._observation(fields), mask)
        else:
            output = self.policy(self._observation(fields))
        return self._checked(output, fields)

    def _checked(self, output: Any, fields: Steps) -> tuple[Steps, Steps]:
        action: Steps = {}
        extras: Steps = {}
        if type(output) not in _ARRAY_TYPES and self._holds_action(output):
            extras, output = self._extras(output, fields), output[ACTION[0]]
        for key, check in self._checks.items():
            action[key] = check(output)
        return action, extras

    def _holds_action(self, output: Any) -> bool:
        is_keyed = isinstance(output, Mapping | TensorDictBase) and ACTION[0] in output
        return is_keyed and (self._takes_tensordict or not self._action_has_action)

    def _extras(self, output: Any, given: Steps) -> Steps:
        leaves: dict[Key, Any] = {}
        flatten(output, False, (), leaves)
        extras, shape = {}, self._batch_shape
        for key, leaf in leaves.items():
            if key in given or key[:1] in (ACTION, OBSERVATION):
                continue
            value = _as_array(leaf, shape)
            if value.shape[: len(shape)] != shape:
                raise InputError(
                    f"The policy's '{dotted(key)}' has shape {list(value.shape)}, which does not "
                    f"start with {list(shape)}. Return one for each environment."
                )
            extras[key] = value
        return extras

    def _as_tensordict(self, fields: Steps) -> Any:
        if self._dtype is not None:
            fields = {key: self._narrowed(leaf) for key, leaf in fields.items()}
        tree = Tree.of_steps({key: leaf.dtype for key, leaf in fields.items()})
        batch = tree.build(fields, self._batch_shape, self.device)
        for key, leaf in fields.items():
            if _holds_arrays(leaf) and isinstance(value := self._to_input(leaf), torch.Tensor):
                batch.set(key, value)
        return batch

    def _observation(self, fields: Steps) -> Any:
        if len(fields) == 1 and OBSERVATION in fields:
            return self._to_input(fields[OBSERVATION])
        root = HISTORY if any(key[0] == HISTORY for key in fields) else OBSERVATION[0]
        leaves = {OBSERVATION + key[1:]: leaf for key, leaf in fields.items() if key[0] == root}
        if list(leaves) == [OBSERVATION]:
            return self._to_input(leaves[OBSERVATION])
        if leaves.keys() != self._observation_keys:  # A transform's doing.
            batch = self._as_tensordict(fields)
            return batch.get(root, batch)
        inputs = {key: self._to_input(leaf) for key, leaf in leaves.items()}
        return nest_value(self._simulator.observation_space, inputs, OBSERVATION)

    def _to_input(self, leaf: Array) -> Any:
        if leaf.dtype.hasobject:
            if not _holds_arrays(leaf):
                return leaf.tolist()
            cells = [self._to_input(cell.copy()) for cell in leaf.flat]
            if leaf.ndim and len({cell.shape for cell in cells}) == 1:
                return torch.stack(cells)
            return cells if leaf.ndim else cells[0]
        tensor = torch.from_numpy(leaf if self._dtype is None else self._narrowed(leaf))
        return tensor if self.device is CPU else tensor.to(self.device)

    def _narrowed(self, leaf: Array) -> Array:
        return leaf.astype(self._dtype) if leaf.dtype == np.float64 else leaf


def _holds_arrays(leaf: Array) -> bool:
    return leaf.dtype.hasobject and all(isinstance(cell, np.ndarray) for cell in leaf.flat)


def _as_array(leaf: Any, shape: tuple[int, ...]) -> Array:
    if isinstance(leaf, np.ndarray | torch.Tensor):
        return to_host(leaf)
    if isinstance(leaf, int | float):
        return np.full(shape, leaf)
    cells = np.empty(shape, object)
    cells.fill(leaf)
    return cells
