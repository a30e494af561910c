"""Gymnasium's environments and vector environments as simulators."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from rbtool.data.spaces import Space, describe_space, leaf_spaces, leaf_value
from rbtool.data.steps import Array
from rbtool.envs.base import as_space_array, empty_leaves, env_seed
from rbtool.errors import InputError


class SingleEnv:
    batch_shape: tuple[int, ...] = ()
    idles_after_end = False

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        self.env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, seeds: np.random.SeedSequence | None) -> Any:
        observation = self.env.reset(seed=env_seed(seeds))[0]
        for key, leaf in leaf_spaces(self.observation_space).items():
            # Storing it would broadcast or wrap some wrong values without a word.
            value = np.asarray(leaf_value(observation, key))
            if leaf.shape is not None and not _fits(value, leaf):
                raise InputError(
                    f"{self.env} gave an observation, {value.dtype} of shape {list(value.shape)}, "
                    f"that {describe_space(leaf)} cannot hold. Correct its observation_space."
                )
        return observation

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        successor, reward, terminated, truncated, _ = self.env.step(action)
        if terminated or truncated:
            # Some environments reuse one array, which the reset would overwrite.
            successor = copy.deepcopy(successor)
            return successor, reward, terminated, truncated, self.env.reset()[0]
        return successor, reward, terminated, truncated, successor

    def reset_where(self, mask: Array) -> Any:
        return self.reset(None)

    def close(self) -> None:
        self.env.close()


class EnvList:
    """Environments stepped one after another, each with a random stream of its own."""

    idles_after_end = False

    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]]) -> None:
        self.envs = [SingleEnv(env) for env in envs]
        self.observation_space, self.action_space = envs[0].observation_space, envs[0].action_space
        for env in envs:
            if (env.observation_space, env.action_space) != (
                self.observation_space,
                self.action_space,
            ):
                raise InputError(f"{env} and {envs[0]} differ in their spaces. Make them alike.")
        self.batch_shape: tuple[int, ...] = (len(envs),)
        self._successors, self._observations = (
            as_space_array(
                self.observation_space, empty_leaves(self.observation_space, (len(envs),))
            )
            for _ in range(2)
        )
        self._rewards = np.zeros(len(envs))
        self._terminated, self._truncated = np.zeros((2, len(envs)), bool)
        self._action_keys = list(leaf_spaces(self.action_space))

    def reset(self, seeds: np.random.SeedSequence | None) -> Any:
        streams = seeds.spawn(len(self.envs)) if seeds else [None] * len(self.envs)
        for number, env in enumerate(self.envs):
            self._observations[number] = env.reset(streams[number])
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

    def close(self) -> None:
        for env in self.envs:
            env.close()


class VectorEnvs:
    """A Gymnasium vector environment, in any of its autoreset modes."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.env = env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.batch_shape: tuple[int, ...] = (env.num_envs,)
        # Some environments share one metadata dict, so the attribute is the more reliable.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.idles_after_end = self._mode is AutoresetMode.NEXT_STEP
        if self._mode is AutoresetMode.SAME_STEP:
            _protect_final_observations(env)
        self._final = as_space_array(
            self.observation_space, empty_leaves(self.observation_space, self.batch_shape)
        )

    def reset(self, seeds: np.random.SeedSequence | None) -> Any:
        return self.env.reset(seed=env_seed(seeds))[0]

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        observations, rewards, terminated, truncated, info = self.env.step(action)
        if self.idles_after_end or not (ended := terminated | truncated).any():
            return observations, rewards, terminated, truncated, observations
        self._final[:] = observations
        if self._mode is AutoresetMode.DISABLED:
            rewards, terminated, truncated = rewards.copy(), terminated.copy(), truncated.copy()
            observations = self.env.reset(options={"reset_mask": ended})[0]
        else:
            for number in np.flatnonzero(ended):
                self._final[number] = info["final_obs"][number]
        return self._final[:], rewards, terminated, truncated, observations

    def reset_where(self, mask: Array) -> Any:
        # Native vector environments ignore the mask, and reset every member.
        if self.idles_after_end or not isinstance(
            self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv
        ):
            raise InputError(
                f"{self.env} cannot reset some of its environments early. Give it a time limit of "
                "its own, or pass one environment and num_envs."
            )
        return self.env.reset(options={"reset_mask": mask.copy()})[0]

    def close(self) -> None:
        self.env.close()


def _fits(value: Array, space: Space) -> bool:
    if value.shape != space.shape:
        return False
    with np.errstate(invalid="ignore"):
        return np.dtype(space.dtype).kind == "f" or bool((value.astype(space.dtype) == value).all())


class _CopyFinalObservation(gymnasium.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, info


def _protect_final_observations(env: VectorEnv[Any, Any, Any]) -> None:
    """A same-step reset overwrites the final observation of an environment that reuses an array."""
    inner = env.unwrapped
    if isinstance(inner, SyncVectorEnv):
        inner.envs = [_CopyFinalObservation(member) for member in inner.envs]
