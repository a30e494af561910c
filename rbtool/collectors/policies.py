"""Policies as a rollout uses them: called on arrays, checked, and given new weights.

`ActingPolicy` hides the kinds of policy that a collector takes. After it come its two helpers,
which check actions and protect a module's buffers, and then the copying of weights.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rbtool.buffers.tensors import CPU, canonical_device, to_host
from rbtool.buffers.trees import Tree, flatten
from rbtool.collectors.exploration import Perturb
from rbtool.collectors.numpy_layers import with_numpy_layers
from rbtool.collectors.transformed import HAS_LAST_ACTIONS, HISTORY, LAST_ACTIONS, LAST_REWARD, Past
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value, subspaces
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps, dotted, fields_under
from rbtool.envs.base import Environments, dtype_holds
from rbtool.envs.infos import MaskReader
from rbtool.errors import InputError, one_line

Act: TypeAlias = Callable[[Steps], tuple[Steps, Steps]]
"""Gives the action's leaves and the policy's other outputs, from a step's fields."""
Weights: TypeAlias = dict[str, Any] | Callable[..., Any]
"""A module's state dict, or the policy itself if it has no such state."""

_ARRAY_TYPES = frozenset({Tensor, np.ndarray})


class RandomPolicy:
    """Uniformly random actions. In a collector, the collector's seed decides them."""

    def __init__(self, action_space: Space) -> None:
        self.action_space = action_space

    def __call__(self, observation: Any = None) -> Any:
        return self.action_space.sample()


class ActingPolicy:
    """Calls a user's policy on tensors, and checks its actions against the space.

    Args:
        device: Where it acts. By default that is where its weights are.
        check_range: False where a transform still maps the action into the space.
    """

    def __init__(
        self,
        policy: Callable[..., Any],
        envs: Environments,
        device: torch.device | None,
        check_range: bool,
    ) -> None:
        held_on = device_of(policy)
        self.device = canonical_device(device or held_on or CPU)
        self.policy, self.is_users_policy = policy, True
        if held_on not in (None, self.device):
            self.take_copy()
        has_keys = hasattr(policy, "in_keys") and hasattr(policy, "out_keys")
        self._takes_tensordict = has_keys or isinstance(policy, TensorDictModuleBase)
        self._stand_ins = _StandInBuffers()
        self._takes_mask = takes_mask(policy)
        self._remembers = Past.needed_by(policy).actions is not None
        self._memory: Tensor | None = None
        """What a recurrent network gave at the last step, for each environment."""
        self._masks = MaskReader(envs, envs.action_space)
        self._dtype = _input_dtype(policy)
        self._observation_space, self._batch_shape = envs.observation_space, envs.batch_shape
        self._action_space = envs.action_space
        self._observation_keys = leaf_spaces(envs.observation_space, OBSERVATION).keys()
        self._space_has_action_key = ACTION[0] in (subspaces(envs.action_space) or ())
        self._checks = {
            key: _ActionCheck(key, leaf, envs.batch_shape, check_range)
            for key, leaf in leaf_spaces(envs.action_space).items()
        }

    @property
    def may_have_extras(self) -> bool:
        """Whether the policy may give other outputs beside the action."""
        return getattr(self.policy, "out_keys", None) != [ACTION[0]]

    @property
    def is_recurrent(self) -> bool:
        """Whether the policy must be called once at every step, to keep up a memory of its own."""
        policy: Any = self.policy
        return self._remembers and policy.signature.recall.memory_size > 0

    def leaving_policy_unchanged(self) -> AbstractContextManager[None]:
        if self.is_users_policy and isinstance(self.policy, nn.Module):
            return self._stand_ins.in_use(self.policy)
        return nullcontext()

    def for_block(self, example: Steps) -> Act:
        """Return the fastest way to call the policy as it is now, on fields like these."""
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
            self.policy, self.is_users_policy = copy_policy(self.policy).to(self.device), False

    def load(self, update: Weights) -> None:
        if callable(update):
            self.policy = update
        else:
            self.take_copy()
            assert isinstance(self.policy, nn.Module)
            self.policy.load_state_dict(update)

    def __call__(self, fields: Steps) -> tuple[Steps, Steps]:
        """Return the action's leaves and any other outputs. The policy may change the fields."""
        if self._takes_tensordict:
            batch = self._as_tensordict(fields)
            output = batch if (returned := self.policy(batch)) is None else returned
            if ACTION[0] not in output:
                raise InputError("The policy wrote no 'action'. Add it to the policy's out_keys.")
            return self._checked(output, fields)
        masks = [self._to_input(self._masks.flags(fields))] if self._takes_mask else []
        if self._remembers:
            policy: Any = self.policy
            reward = self._to_input(fields[LAST_REWARD,]) if (LAST_REWARD,) in fields else None
            output, self._memory = policy.act_after(
                self._observation(fields), *self._last_actions(fields), self._memory, reward, *masks
            )
        else:
            output = self.policy(self._observation(fields), *masks)
        return self._checked(output, fields)

    def keeping_limits(self, perturb: Perturb, fields_at: Callable[[int], Steps]) -> Perturb:
        """Return the noise, but held to any `max_change` that the policy keeps to."""
        policy: Any = self.policy
        if not self._remembers or policy.max_change is None:
            return perturb

        def limited(t: int, action: Steps) -> Steps:
            last, is_known = self._last_actions(fields_at(t))
            leaves = policy.signature.leaves_of_past(last, torch.atleast_2d(is_known))
            # Noise can widen a dtype, and the limit must allow for the rounding back.
            noisy = {
                key: np.array(one, action[key].dtype) for key, one in perturb(t, action).items()
            }
            held = policy.signature.limited(self._as_action(noisy), leaves)
            return {key: to_host(leaf_value(held, key)) for key in action}

        return limited

    def _last_actions(self, fields: Steps) -> tuple[Any, Tensor]:
        stacks = self._as_action(fields_under(fields, (LAST_ACTIONS,)))
        return stacks, self._to_input(fields[HAS_LAST_ACTIONS,])

    def _as_action(self, leaves: Steps) -> Any:
        inputs = {key: self._to_input(leaf) for key, leaf in leaves.items()}
        return nest_value(self._action_space, inputs)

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
        return is_keyed and (self._takes_tensordict or not self._space_has_action_key)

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
            if _holds_arrays(leaf) and isinstance(value := self._to_input(leaf), Tensor):
                batch.set(key, value)
        return batch

    def _observation(self, fields: Steps) -> Any:
        """Return the observation, or its history, nested as its space is."""
        if len(fields) == 1 and OBSERVATION in fields:
            return self._to_input(fields[OBSERVATION])
        root = HISTORY if any(key[0] == HISTORY for key in fields) else OBSERVATION[0]
        leaves = {OBSERVATION + key[1:]: leaf for key, leaf in fields.items() if key[0] == root}
        if list(leaves) == [OBSERVATION]:
            return self._to_input(leaves[OBSERVATION])
        if leaves.keys() != self._observation_keys:  # A transform has changed the keys.
            batch = self._as_tensordict(fields)
            return batch.get(root, batch)
        inputs = {key: self._to_input(leaf) for key, leaf in leaves.items()}
        return nest_value(self._observation_space, inputs, OBSERVATION)

    def _to_input(self, leaf: Array) -> Any:
        """Return a leaf as a tensor, or as a list if it holds objects or differing shapes."""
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


def takes_mask(policy: Any) -> bool:
    """Return whether the policy is called with an action mask beside the observation."""
    return bool(getattr(policy, "takes_mask", False))


def _input_dtype(policy: Any) -> type | None:
    """Return float32 for a float32 network, which gets float64 observations narrowed to that."""
    if not isinstance(policy, nn.Module) or getattr(policy, "takes_any_dtype", False):
        return None
    return np.float32 if {p.dtype for p in policy.parameters()} == {torch.float32} else None


def _holds_arrays(leaf: Array) -> bool:
    return leaf.dtype.hasobject and all(isinstance(cell, np.ndarray) for cell in leaf.flat)


def _as_array(leaf: Any, shape: tuple[int, ...]) -> Array:
    if isinstance(leaf, np.ndarray | Tensor):
        return to_host(leaf)
    if isinstance(leaf, int | float):
        return np.full(shape, leaf)
    cells = np.empty(shape, object)
    cells.fill(leaf)
    return cells


class _ActionCheck:
    """Takes one leaf of the action from a policy's output, and refuses it unless it fits."""

    def __init__(self, key: Key, space: Space, batch: tuple[int, ...], check_range: bool) -> None:
        self._key, self._space, self._shape = key, space, batch + (space.shape or ())
        self._whole = space.dtype is not None and space.dtype.kind in "biu"
        self._range: range | None = None
        if check_range and isinstance(space, spaces.Discrete):
            self._range = range(space.start, space.start + space.n)

    def __call__(self, output: Any) -> Array:
        try:
            action = to_host(leaf_value(output, self._key) if self._key else output)
        except (LookupError, TypeError, ValueError) as error:
            raise self._refusal(f"is missing from {output!r}", "Return it.") from error
        if action.shape != self._shape:
            if _squeezed(action.shape) != _squeezed(self._shape):
                raise self._refusal(
                    f"has shape {list(action.shape)}, and {self._space} needs {list(self._shape)}",
                    "Return one action for each environment.",
                )
            action = action.reshape(self._shape)
        kind = action.dtype.kind
        if kind not in "biuf":
            if self._space.shape is not None:
                raise self._refusal(f"is {action}", "Return numbers.")
        elif kind == "f" and np.count_nonzero(np.isnan(action)):
            raise self._refusal("holds NaN", "Check the policy's weights and its observations.")
        elif self._whole and not self._is_whole_and_in_range(action):
            raise self._refusal(
                f"is {action}, and {self._space} needs whole numbers in its range",
                "Return the chosen action, not its scores.",
            )
        return action

    def _is_whole_and_in_range(self, action: Array) -> bool:
        allowed = self._range
        if allowed is None:
            return dtype_holds(self._space, action)
        if not action.ndim:
            return action.item() in allowed
        return all(map(allowed.__contains__, action.ravel().tolist()))

    def _refusal(self, fault: str, fix: str) -> InputError:
        return InputError(f"The policy's '{dotted(ACTION + self._key)}' {fault}. {fix}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class _StandInBuffers:
    """Swaps a module's buffers for copies while it acts, so that BatchNorm's stay as they are.

    A copy keeps its own changes from batch to batch, until the user changes the original.
    """

    def __init__(self) -> None:
        self._originals: dict[int, Tensor] = {}  # By a buffer's id, its values when it was copied.
        self._copies: dict[int, Tensor] = {}

    @contextmanager
    def in_use(self, policy: nn.Module) -> Iterator[None]:
        places = [
            (module, name, buffer)
            for module in policy.modules()
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
            if not (is_lazy(buffer) or buffer.is_meta) and buffer.layout is torch.strided
        ]
        self._refresh({id(buffer): buffer for _, _, buffer in places})
        try:
            for module, name, buffer in places:
                setattr(module, name, self._copies[id(buffer)])
            yield
        finally:
            for module, name, buffer in places:
                if (latest := getattr(module, name)) is not None:  # It may be a new tensor.
                    self._copies[id(buffer)] = latest
                setattr(module, name, buffer)

    def _refresh(self, buffers: dict[int, Tensor]) -> None:
        for gone in self._copies.keys() - buffers.keys():
            del self._originals[gone], self._copies[gone]
        for key, buffer in buffers.items():
            if key not in self._originals or not _same(self._originals[key], buffer):
                self._originals[key] = buffer.detach().clone()
                self._copies[key] = buffer.detach().clone()


def _same(first: Tensor, second: Tensor) -> bool:
    is_alike = (first.dtype, first.device) == (second.dtype, second.device)
    return is_alike and torch.equal(first, second)


def copy_weights(source: Any, policy: Any, device: torch.device | None = None) -> Weights:
    """Copy the weights of a policy, a state dict or a TensorDict, provided they fit `policy`."""
    own = policy.state_dict() if isinstance(policy, nn.Module) else {}
    if not own:
        if not callable(source):
            raise InputError("The policy has no weights to load these into. Pass a new policy.")
        return source
    if isinstance(source, TensorDictBase):
        unsaved = {name for name, _ in policy.named_buffers()} - own.keys()
        given = source.flatten_keys(".").items()
        state = {**own, **{name: value for name, value in given if name not in unsaved}}
    elif isinstance(source, nn.Module | Mapping):
        state = dict(source.state_dict() if isinstance(source, nn.Module) else source)
    else:
        raise InputError(f"Weights come as a module, state dict or TensorDict, not {source!r}.")
    for name in own.keys() | state.keys():
        ours, theirs = (getattr(side.get(name), "shape", None) for side in (own, state))
        if (name in own) != (name in state) or ours != theirs:
            raise InputError(
                f"The weights do not fit the collector's policy: '{name}' differs. Pass those of "
                "a policy of the same build."
            )
    return {
        name: value.detach().to(device, copy=True)
        if isinstance(value, Tensor)
        else copy.deepcopy(value)
        for name, value in state.items()
    }


def copy_policy(policy: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(policy)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"The policy cannot be copied: {one_line(error)}") from error


def device_of(policy: Any) -> torch.device | None:
    if not isinstance(policy, nn.Module):
        return None
    tensor = next(itertools.chain(policy.parameters(), policy.buffers()), None)
    return None if tensor is None else canonical_device(tensor.device)
