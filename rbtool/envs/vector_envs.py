"""Gymnasium's vector environments as simulators, EnvPool's included."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from rbtool.data.steps import Array
from rbtool.envs.base import (
    Environments,
    Info,
    ResetError,
    Seeds,
    as_space_array,
    empty_leaves,
    leaves_of,
)
from rbtool.envs.checks import refuse_old_step, reward_refusal
from rbtool.envs.vector_infos import member_info
from rbtool.errors import InputError

Vector = VectorEnv[Any, Any, Any]


class VectorEnvs:
    """A vector environment in any of its autoreset modes."""

    def __init__(self, env: Vector) -> None:
        self.env, inner = env, env.unwrapped
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.batch_shape: tuple[int, ...] = (env.num_envs,)
        if _batch_size(inner) != env.num_envs:
            raise InputError(f"{env} steps only some environments at once. Leave batch_size out.")
        # Native vector environments ignore a reset's mask, or answer it in a form of their own.
        self._takes_mask = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        # Some environments share one metadata dict, so the attribute is the more reliable.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.idles_after_end = self._mode is AutoresetMode.NEXT_STEP
        if self._mode is AutoresetMode.SAME_STEP and isinstance(inner, SyncVectorEnv):
            inner.envs = [_CopyFinalStep(member) for member in inner.envs]
        self._final = as_space_array(
            self.observation_space, empty_leaves(self.observation_space, self.batch_shape)
        )
        self._info: Info = {}
        self._resets: list[tuple[Array, Info]] = []  # Since the last step.
        self._overdue: Array | None = None

    def reset(self, seeds: Seeds | None) -> Any:
        seed: Any = seeds[0] if seeds else None
        if seeds and self._takes_mask:
            seed = list(seeds)
        elif seeds and _is_envpool(self.env.unwrapped):
            self.env, seed = _reseeded_envpool(self.env, seed), None
        self._observations, self._info = self.env.reset(seed=seed)
        self._resets, self._overdue = [], None
        return self._observations

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        try:
            observations, rewards, terminated, truncated, self._info = self.env.step(action)
        except ValueError as error:
            refuse_old_step(self.env, error)
            raise
        if len(getattr(rewards, "shape", ())) > 1:
            raise reward_refusal(self.env, rewards[0])
        self._observations, self._resets = observations, []
        overdue, self._overdue = self._overdue, None
        if self.idles_after_end and overdue is None:
            return observations, rewards, terminated, truncated, observations
        ended = terminated | truncated
        if overdue is None and not ended.any():
            return observations, rewards, terminated, truncated, observations
        self._final[:] = observations
        rewards, terminated, truncated = rewards.copy(), terminated.copy(), truncated.copy()
        if overdue is not None:
            terminated[overdue] = truncated[overdue] = False
        if overdue is None and self._mode is AutoresetMode.SAME_STEP:
            for number in np.flatnonzero(ended):
                self._final[number] = self._info["final_obs"][number]
        else:
            try:
                self._reset_some(ended if overdue is None else overdue)
            except BaseException as error:
                outcome = self._final[:], rewards, terminated, truncated, self._final[:]
                raise ResetError(error, outcome) from error
        return self._final[:], rewards, terminated, truncated, self._observations

    def reset_where(self, mask: Array) -> Any:
        self.require_early_resets()
        if self.idles_after_end:  # The idle step is taken, and then undone by the reset.
            self._overdue = mask.copy() if self._overdue is None else self._overdue | mask
        else:
            self._reset_some(mask)
        return self._observations

    def require_early_resets(self) -> None:
        if not self._takes_mask:
            raise InputError(
                f"{type(self.env.unwrapped).__name__} cannot reset some of its environments early. "
                "Give it a time limit of its own, or pass one environment and num_envs."
            )

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        latest = [member_info(self._info, number) for number in range(self.env.num_envs)]
        steps = [info.get("final_info", info) for info in latest]
        for mask, info in self._resets:
            for number in np.flatnonzero(mask).tolist():
                latest[number] = member_info(info, number)
        return steps, latest

    def close(self) -> None:
        self.env.close()

    def _reset_some(self, mask: Array) -> None:
        self._observations, info = self.env.reset(options={"reset_mask": mask.copy()})
        self._resets.append((mask, info))


class OneOfVector(gymnasium.Env[Any, Any]):
    """A simulator with a batch of one as a plain environment, to evaluate in."""

    def __init__(self, simulator: Environments) -> None:
        self._inner = simulator
        self.observation_space = self._inner.observation_space
        self.action_space = self._inner.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        # Some simulators take no more than 31 bits.
        seeds = (
            None if seed is None else [np.random.SeedSequence(seed).generate_state(1).item() >> 2]
        )
        return self._only(self._inner.reset(seeds)), {}

    def step(self, action: Any) -> Any:
        leaves = leaves_of(self.action_space, action, ())
        actions = as_space_array(self.action_space, {key: v[None] for key, v in leaves.items()})
        successor, reward, terminated, truncated, _ = self._inner.step(actions[:])
        return self._only(successor), float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}

    def close(self) -> None:
        self._inner.close()

    def _only(self, observations: Any) -> Any:
        space = gymnasium.vector.utils.batch_space(self.observation_space, 1)
        return copy.deepcopy(next(iterate(space, observations)))


class _CopyFinalStep(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A same-step reset overwrites the final values of an environment that reuses its arrays."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), dict(info)
        return observation, reward, terminated, truncated, info


def _batch_size(env: Any) -> int:
    if _is_envpool(env):
        return env.config["batch_size"]
    return getattr(env, "batch_size", None) or env.num_envs


def _is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


def _reseeded_envpool(env: Any, seed: int) -> Vector:
    """EnvPool takes a seed only when it is made, so it is made again."""
    if env is not env.unwrapped:
        env.env = _reseeded_envpool(env.env, seed)
        return env
    spec = type(env.spec)(env.spec.config._replace(seed=seed, env_seed=[]))
    env.close()
    return type(env)(spec)
