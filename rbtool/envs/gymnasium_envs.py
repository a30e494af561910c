"""Gymnasium's plain environments as simulators, alone or side by side."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from rbtool.data.spaces import Space, describe_space, leaf_spaces, leaf_value
from rbtool.data.steps import Array
from rbtool.envs.base import Info, Seeds, as_space_array, empty_leaves, env_seed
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
        self._shape = self.observation_space.shape

    def reset(self, seeds: Seeds | None) -> Any:
        observation = self.env.reset(seed=env_seed(seeds[0]) if seeds else None)[0]
        self._check(observation, values=True)
        return observation

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        successor, reward, terminated, truncated, _ = self.env.step(action)
        plain = type(successor) is np.ndarray and successor.shape == self._shape
        if not plain:
            self._check(successor)
        if not (terminated or truncated):
            return successor, reward, terminated, truncated, successor
        # Some environments reuse one array, which the reset would overwrite.
        successor = successor.copy() if plain else copy.deepcopy(successor)
        observation = self.env.reset()[0]
        self._check(observation)
        return successor, reward, terminated, truncated, observation

    def reset_where(self, mask: Array) -> Any:
        return self.reset(None)

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        assert isinstance(self.env, InfoTap)
        return [self.env.step_info], [self.env.latest_info]

    def close(self) -> None:
        self.env.close()

    def _check(self, observation: Any, values: bool = False) -> None:
        """Storing an observation would broadcast or wrap some wrong ones without a word."""
        for key, leaf in self._shaped.items():
            value = np.asarray(leaf_value(observation, key))
            if value.shape != leaf.shape or (values and not _holds(leaf, value)):
                varying = ", or if its shape varies, collect into a list storage"
                raise InputError(
                    f"{self.env} gave an observation, {value.dtype} of shape {list(value.shape)}, "
                    f"that {describe_space(leaf)} cannot hold. Correct its observation_space"
                    f"{varying if value.shape != leaf.shape else ''}."
                )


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
        for n, env in enumerate(self.envs):
            successors[n], rewards[n], terminated[n], truncated[n], observations[n] = env.step(
                actions[n]
            )
        return successors[:], rewards, terminated, truncated, observations[:]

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


def _holds(space: Space, value: Array) -> bool:
    with np.errstate(invalid="ignore"):
        return np.dtype(space.dtype).kind == "f" or bool((value.astype(space.dtype) == value).all())
