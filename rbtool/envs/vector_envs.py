"""Gymnasium's vector environments behind the `Environments` interface, EnvPool's included.

Their three autoreset modes differ in what follows the end of an episode:

- In next-step mode the following step only resets, so these environments idle after an end.
- In same-step mode the step resets at once, and the true successor is in its info.
- With autoreset disabled, `VectorEnvs` makes the reset itself.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from rbtool.data.steps import Array
from rbtool.envs.base import (
    Environments,
    Info,
    ResetError,
    Seeds,
    StepResult,
    as_space_array,
    empty_leaves,
    leaves_of,
)
from rbtool.envs.gymnasium_envs import Env, Wrapper, refuse_old_step, reward_refusal
from rbtool.errors import InputError

Vector = VectorEnv[Any, Any, Any]


class VectorEnvs:
    """A vector environment in any of its autoreset modes."""

    def __init__(self, env: Vector) -> None:
        self.env = env
        inner: Any = env.unwrapped
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.batch_shape: tuple[int, ...] = (env.num_envs,)
        stepped = (
            inner.config["batch_size"] if _is_envpool(inner) else getattr(inner, "batch_size", None)
        )
        if (stepped or inner.num_envs) != env.num_envs:
            raise InputError(f"{env} steps only some environments at once. Leave batch_size out.")
        # Native vector environments ignore a reset's mask, or answer it in a form of their own.
        self._takes_mask = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        # Some environments share one metadata dict, so the attribute is the more reliable.
        mode = getattr(inner, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.idles_after_end = self._mode is AutoresetMode.NEXT_STEP
        if self._mode is AutoresetMode.SAME_STEP and isinstance(inner, SyncVectorEnv):
            inner.envs = [_CopyFinalStep(member) for member in inner.envs]
        self._successors = as_space_array(
            self.observation_space, empty_leaves(self.observation_space, self.batch_shape)
        )
        self._info: Info = {}
        self._resets: list[tuple[Array, Info]] = []
        """The mask and the info of each reset since the last step."""
        self._pending_resets: Array | None = None
        """Which environments were cut short in next-step mode, and are reset after a step."""

    def reset(self, seeds: Seeds | None) -> Any:
        seed: Any = seeds[0] if seeds else None
        if seeds and self._takes_mask:
            seed = list(seeds)
        elif seeds and _is_envpool(self.env.unwrapped):
            self.env, seed = _reseeded_envpool(self.env, seed), None
        self._observations, self._info = self.env.reset(seed=seed)
        self._resets, self._pending_resets = [], None
        return self._observations

    def step(self, action: Any) -> StepResult:
        try:
            observations, rewards, terminated, truncated, self._info = self.env.step(action)
        except ValueError as error:
            refuse_old_step(self.env, error)
            raise
        if len(getattr(rewards, "shape", ())) > 1:
            raise reward_refusal(self.env, rewards[0])
        self._observations, self._resets = observations, []
        pending, self._pending_resets = self._pending_resets, None
        if self.idles_after_end and pending is None:
            return observations, rewards, terminated, truncated, observations
        ended = terminated | truncated
        if pending is None and not ended.any():
            return observations, rewards, terminated, truncated, observations
        # Copy the step, since a reset may overwrite its arrays.
        self._successors[:] = observations
        rewards, terminated, truncated = rewards.copy(), terminated.copy(), truncated.copy()
        if pending is not None:
            terminated[pending] = truncated[pending] = False
        if pending is None and self._mode is AutoresetMode.SAME_STEP:
            for number in np.flatnonzero(ended):
                self._successors[number] = self._info["final_obs"][number]
        else:
            try:
                self._reset_some(ended if pending is None else pending)
            except BaseException as error:
                result = self._successors[:], rewards, terminated, truncated, self._successors[:]
                raise ResetError(error, result) from error
        return self._successors[:], rewards, terminated, truncated, self._observations

    def reset_where(self, mask: Array) -> Any:
        self.require_early_resets()
        if self.idles_after_end:  # The next step serves as their idle one, and a reset undoes it.
            pending = self._pending_resets
            self._pending_resets = mask.copy() if pending is None else pending | mask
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


class OneOfVector(Env):
    """Presents a batch of one environment as a plain Gymnasium one, to evaluate in."""

    def __init__(self, envs: Environments) -> None:
        self._envs = envs
        self.observation_space = envs.observation_space
        self.action_space = envs.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        seeds = None
        if seed is not None:  # Some environments take no more than 31 bits.
            seeds = [np.random.SeedSequence(seed).generate_state(1).item() >> 2]
        return self._only(self._envs.reset(seeds)), {}

    def step(self, action: Any) -> Any:
        leaves = leaves_of(self.action_space, action, ())
        actions = as_space_array(self.action_space, {key: v[None] for key, v in leaves.items()})
        successor, reward, terminated, truncated, _ = self._envs.step(actions[:])
        return self._only(successor), float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}

    def close(self) -> None:
        self._envs.close()

    def _only(self, observations: Any) -> Any:
        space = batch_space(self.observation_space, 1)
        return copy.deepcopy(next(iterate(space, observations)))


class _CopyFinalStep(Wrapper):
    """Keeps a same-step reset from overwriting the final values, where arrays are reused."""

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation, info = copy.deepcopy(observation), dict(info)
        return observation, reward, terminated, truncated, info


def member_info(info: Info, number: int) -> Info:
    """Return one environment's share of a batch's info, in which "_key" masks "key"."""
    return {
        name: member_info(values, number) if isinstance(values, dict) else values[number]
        for name, values in info.items()
        if not (name.startswith("_") and name[1:] in info)
        and (f"_{name}" not in info or info[f"_{name}"][number])
    }


def keep_info_values(env: Any) -> None:
    """Stop Gymnasium casting each member's info to the first's dtype, which turns 1.5 into 1."""
    inner: Any = env.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and hasattr(inner, "_add_info"):
        vars(inner)["_add_info"] = partial(_add_to_wider_arrays, inner._add_info)


def _add_to_wider_arrays(add: Any, arrays: dict[str, Any], info: Info, number: int) -> Any:
    for name, value in info.items():
        array = arrays.get(name)
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            continue
        if isinstance(value, int | float | np.number | np.bool_ | np.ndarray):
            dtype = np.result_type(array.dtype, np.asarray(value).dtype)
            arrays[name] = array.astype(dtype, copy=False)
        elif array.ndim == 1:
            arrays[name] = array.astype(object)
    return add(arrays, info, number)


def _is_envpool(env: Any) -> bool:
    return any(base.__module__.startswith("envpool.") for base in type(env).__mro__)


def _reseeded_envpool(env: Any, seed: int) -> Vector:
    """Make an EnvPool again, since it takes a seed only when it is made."""
    if env is not env.unwrapped:
        env.env = _reseeded_envpool(env.env, seed)
        return env
    spec = type(env.spec)(env.spec.config._replace(seed=seed, env_seed=[]))
    env.close()
    return type(env)(spec)
