"""Gymnasium's plain environments behind the `Environments` interface, alone or side by side.

After those come two wrappers: for infos, and for observations whose shape changes. Last come the
refusals of whatever could not be stored faithfully.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces

from rbtool.data.spaces import Space, describe_space, leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import Array
from rbtool.envs.base import (
    Info,
    ResetError,
    Seeds,
    StepResult,
    as_space_array,
    dtype_holds,
    empty_leaves,
)
from rbtool.errors import InputError

Env: TypeAlias = gymnasium.Env[Any, Any]
Wrapper: TypeAlias = gymnasium.Wrapper[Any, Any, Any, Any]

_NUMBER_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})


class SingleEnv:
    """One environment, whose observations and rewards are checked at every step."""

    batch_shape: tuple[int, ...] = ()
    idles_after_end = False

    def __init__(self, env: Env) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        leaves = leaf_spaces(self.observation_space)
        self._array_leaves = {key: leaf for key, leaf in leaves.items() if leaf.shape is not None}
        self._shape, dtype = self.observation_space.shape, self.observation_space.dtype
        self._whole_dtype = dtype if dtype is not None and dtype.kind != "f" else None

    def reset(self, seeds: Seeds | None) -> Any:
        returned = self.env.reset(seed=seeds[0]) if seeds else self.env.reset()
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise InputError(
                f"{self.env} gave no pair from reset, as in the old Gym. Return observation and "
                "info."
            )
        self._check(returned[0])
        return returned[0]

    def step(self, action: Any) -> StepResult:
        try:
            successor, reward, terminated, truncated, _ = self.env.step(action)
        except ValueError as error:
            refuse_old_step(self.env, error)
            raise
        # These quick tests spare the usual observation the full check.
        plain = type(successor) is np.ndarray and successor.shape == self._shape
        if not plain or (self._whole_dtype is not None and successor.dtype != self._whole_dtype):
            self._check(successor)
        if type(reward) not in _NUMBER_TYPES:
            reward = _as_reward(self.env, reward)
        if not (terminated or truncated):
            return successor, reward, terminated, truncated, successor
        # Some environments reuse one array, which the reset would overwrite.
        successor = successor.copy() if plain else copy.deepcopy(successor)
        try:
            return successor, reward, terminated, truncated, self.reset(None)
        except BaseException as error:
            result = successor, reward, terminated, truncated, successor
            raise ResetError(error, result) from error

    def reset_where(self, mask: Array) -> Any:
        return self.reset(None)

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        assert isinstance(self.env, KeepInfo)
        return [self.env.step_info], [self.env.latest_info]

    def close(self) -> None:
        self.env.close()

    def _check(self, observation: Any) -> None:
        for key, leaf in self._array_leaves.items():
            _require_held(self.env, leaf, np.asarray(leaf_value(observation, key)))


class EnvList:
    """Several environments, stepped one after another."""

    idles_after_end = False

    def __init__(self, envs: Sequence[Env]) -> None:
        self.envs = [SingleEnv(env) for env in envs]
        space = self.observation_space = envs[0].observation_space
        self.action_space = envs[0].action_space
        for env in envs:
            if (env.observation_space, env.action_space) != (space, self.action_space):
                raise InputError(f"{env} and {envs[0]} differ in their spaces. Make them alike.")
        self.batch_shape: tuple[int, ...] = (len(envs),)
        self._successors = as_space_array(space, empty_leaves(space, self.batch_shape))
        self._observations = as_space_array(space, empty_leaves(space, self.batch_shape))
        self._rewards = np.zeros(len(envs))
        self._terminated, self._truncated = np.zeros((2, len(envs)), bool)
        self._action_keys = list(leaf_spaces(self.action_space))

    def reset(self, seeds: Seeds | None) -> Any:
        for number, env in enumerate(self.envs):
            self._observations[number] = env.reset([seeds[number]] if seeds else None)
        return self._observations[:]

    def step(self, action: Any) -> StepResult:
        leaves = {key: leaf_value(action, key) for key in self._action_keys}
        actions = as_space_array(self.action_space, leaves)
        successors, rewards, observations = self._successors, self._rewards, self._observations
        terminated, truncated = self._terminated, self._truncated
        failure = None
        for n, env in enumerate(self.envs):
            try:
                result = env.step(actions[n])
            except ResetError as error:
                result, failure = error.result, failure or error
            successors[n], rewards[n], terminated[n], truncated[n], observations[n] = result
        result = successors[:], rewards, terminated, truncated, observations[:]
        if failure is not None:
            raise ResetError(failure.cause, result)
        return result

    def reset_where(self, mask: Array) -> Any:
        for number in np.flatnonzero(mask):
            self._observations[number] = self.envs[number].reset(None)
        return self._observations[:]

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        pairs = [env.infos() for env in self.envs]
        return [step[0] for step, _ in pairs], [upcoming[0] for _, upcoming in pairs]

    def close(self) -> None:
        for env in self.envs:
            env.close()


class KeepInfo(Wrapper):
    """Keeps the latest infos. It copies the named values, since an environment may reuse them."""

    def __init__(self, env: Env, names: Sequence[str]) -> None:
        super().__init__(env)
        self._names = names
        self.step_info: Info = {}
        self.latest_info: Info = {}

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self.latest_info = self._copied(info)
        return observation, info

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.step_info = self.latest_info = self._copied(result[-1])
        return result

    def _copied(self, info: Info) -> Info:
        return {**info, **{name: copy.deepcopy(info[name]) for name in self._names if name in info}}


class RaggedSpace(spaces.Space[Any]):
    """Stands in for a space whose values have no fixed shape, so that they are held as objects."""

    def __init__(self, declared: Space) -> None:
        super().__init__()
        self.declared = declared

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RaggedSpace) and other.declared == self.declared

    def as_array(self, env: object, value: Any) -> Array:
        is_sequence = isinstance(self.declared, spaces.Sequence)
        features = getattr(self.declared, "feature_space", self.declared)
        _require_held(env, features, np.asarray(value), any_shape=True)
        array = np.array(value, features.dtype)
        return array.reshape(len(value), *features.shape or ()) if is_sequence else array


class RaggedObservations(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Gives each Sequence, and with `boxes_vary` each Box, as a new array of whatever shape."""

    def __init__(self, env: Env, boxes_vary: bool) -> None:
        super().__init__(env)
        self._varying = (spaces.Sequence, spaces.Box) if boxes_vary else (spaces.Sequence,)
        self.observation_space = _map_leaves(env.observation_space, self._stand_in)
        self._leaves = leaf_spaces(self.observation_space)

    def observation(self, observation: Any) -> Any:
        values = {key: leaf_value(observation, key) for key in self._leaves}
        for key, leaf in self._leaves.items():
            if isinstance(leaf, RaggedSpace):
                values[key] = leaf.as_array(self.env, values[key])
        return nest_value(self.observation_space, values)

    def _stand_in(self, leaf: Space) -> Space:
        if isinstance(leaf, spaces.Sequence) and leaf.feature_space.shape is None:
            raise InputError(
                f"A Sequence of {type(leaf.feature_space).__name__} cannot be stored. Wrap the "
                "environment so that it gives a Dict of Sequences of arrays."
            )
        return RaggedSpace(leaf) if isinstance(leaf, self._varying) else leaf


def has_sequence(space: Space) -> bool:
    return any(isinstance(leaf, spaces.Sequence) for leaf in leaf_spaces(space).values())


def declared_space(space: Space) -> Space:
    """Return the environment's own space, from one that has `RaggedSpace` stand-ins."""
    return _map_leaves(space, lambda leaf: leaf.declared if isinstance(leaf, RaggedSpace) else leaf)


def _map_leaves(space: Space, function: Callable[[Space], Space]) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _map_leaves(part, function)) for name, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_map_leaves(part, function) for part in space])
    return function(space)


def refuse_old_step(env: object, error: ValueError) -> None:
    """Raise an `InputError` if this error came from unpacking a step of the old Gym."""
    # The unpacking that fails may be a wrapper's, so only the message tells.
    if "(expected 5, got 4)" in str(error):
        raise InputError(
            f"{env} gave 4 values from step, as in the old Gym. Return observation, reward, "
            "terminated, truncated and info."
        ) from error


def reward_refusal(env: object, reward: Any) -> InputError:
    return InputError(
        f"{env} gave the reward {reward!r}, and a step's reward must be one number. Make it one "
        "in a wrapper. Its parts can go into info, and be stored with info_keys."
    )


def _as_reward(env: object, reward: Any) -> float:
    value = np.asarray(reward)
    if reward is not None and value.size == 1 and value.dtype.kind in "biufO":
        with suppress(TypeError, ValueError):
            return float(value.item())
    raise reward_refusal(env, reward)


def _require_held(env: object, space: Space, value: Array, any_shape: bool = False) -> None:
    fits = any_shape or value.shape == space.shape
    if fits and dtype_holds(space, value):
        return
    varying = (
        " If its shape varies, collect into a list storage, and where there is a transform also "
        "declare the space a Sequence."
    )
    raise InputError(
        f"{env} gave an observation, {value.dtype} of shape {list(value.shape)}, that "
        f"{describe_space(space)} cannot hold. Correct its observation_space."
        f"{'' if fits else varying}"
    )
