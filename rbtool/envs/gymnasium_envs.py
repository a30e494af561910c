"""Gymnasium's plain environments as simulators, alone or side by side."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from rbtool.data.spaces import Space, leaf_spaces, leaf_value
from rbtool.data.steps import Array
from rbtool.envs.base import Info, ResetError, Seeds, as_space_array, empty_leaves
from rbtool.envs.checks import NUMBER_TYPES, as_reward, refuse_old_step, require_held
from rbtool.errors import InputError


class InfoTap(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps copies of some info keys, since an environment may reuse one dict."""

    def __init__(self, env: gymnasium.Env[Any, Any], names: Sequence[str]) -> None:
        super().__init__(env)
        self._names = names
        self.step_info: Info = {}
        self.latest_info: Info = {}

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        self.latest_info = self._copied(info)
        return observation, info

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.step_info = self.latest_info = self._copied(outcome[-1])
        return outcome

    def _copied(self, info: Info) -> Info:
        return {**info, **{name: copy.deepcopy(info[name]) for name in self._names if name in info}}


class SingleEnv:
    batch_shape: tuple[int, ...] = ()
    idles_after_end = False

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        leaves = leaf_spaces(self.observation_space)
        self._shaped = {key: leaf for key, leaf in leaves.items() if leaf.shape is not None}
        self._shape, dtype = self.observation_space.shape, self.observation_space.dtype
        self._whole_dtype = dtype if dtype is not None and dtype.kind != "f" else None

    def reset(self, seeds: Seeds | None) -> Any:
        return self._observed(self.env.reset(seed=seeds[0] if seeds else None))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        try:
            successor, reward, terminated, truncated, _ = self.env.step(action)
        except ValueError as error:
            refuse_old_step(self.env, error)
            raise
        plain = type(successor) is np.ndarray and successor.shape == self._shape
        if not plain or (self._whole_dtype is not None and successor.dtype != self._whole_dtype):
            self._check(successor)
        if type(reward) not in NUMBER_TYPES:
            reward = as_reward(self.env, reward)
        if not (terminated or truncated):
            return successor, reward, terminated, truncated, successor
        # Some environments reuse one array, which the reset would overwrite.
        successor = successor.copy() if plain else copy.deepcopy(successor)
        try:
            return successor, reward, terminated, truncated, self._observed(self.env.reset())
        except BaseException as error:
            outcome = successor, reward, terminated, truncated, successor
            raise ResetError(error, outcome) from error

    def reset_where(self, mask: Array) -> Any:
        return self.reset(None)

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        assert isinstance(self.env, InfoTap)
        return [self.env.step_info], [self.env.latest_info]

    def close(self) -> None:
        self.env.close()

    def _observed(self, from_reset: Any) -> Any:
        if not (isinstance(from_reset, tuple | list) and len(from_reset) == 2):
            raise InputError(
                f"{self.env} gave no pair from reset, as in the old Gym. Return observation and "
                "info."
            )
        self._check(from_reset[0])
        return from_reset[0]

    def _check(self, observation: Any) -> None:
        for key, leaf in self._shaped.items():
            require_held(self.env, leaf, np.asarray(leaf_value(observation, key)))


class EnvList:
    """Environments stepped one after another, each with a random stream of its own."""

    idles_after_end = False

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.envs = [SingleEnv(env) for env in envs]
        spaces = self.observation_space, self.action_space = _spaces_of(envs[0])
        for env in envs:
            if _spaces_of(env) != spaces:
                raise InputError(f"{env} and {envs[0]} differ in their spaces. Make them alike.")
        self.batch_shape: tuple[int, ...] = (len(envs),)
        self._successors, self._observations = (
            as_space_array(spaces[0], empty_leaves(spaces[0], self.batch_shape)) for _ in range(2)
        )
        self._rewards = np.zeros(len(envs))
        self._terminated, self._truncated = np.zeros((2, len(envs)), bool)
        self._action_keys = list(leaf_spaces(self.action_space))

    def reset(self, seeds: Seeds | None) -> Any:
        for number, env in enumerate(self.envs):
            self._observations[number] = env.reset(seeds and [seeds[number]])
        return self._observations[:]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        leaves = {key: leaf_value(action, key) for key in self._action_keys}
        actions = as_space_array(self.action_space, leaves)
        successors, rewards, observations = self._successors, self._rewards, self._observations
        terminated, truncated = self._terminated, self._truncated
        failure = None
        outcome: Any
        for n, env in enumerate(self.envs):
            try:
                outcome = env.step(actions[n])
            except ResetError as error:
                outcome, failure = error.outcome, failure or error
            successors[n], rewards[n], terminated[n], truncated[n], observations[n] = outcome
        outcome = successors[:], rewards, terminated, truncated, observations[:]
        if failure is not None:
            raise ResetError(failure.cause, outcome)
        return outcome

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


def _spaces_of(env: gymnasium.Env[Any, Any]) -> tuple[Space, Space]:
    return env.observation_space, env.action_space
