"""Making a simulator from ids, recipes, environments and factories."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import gymnasium
import torch
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from rbtool.buffers.tensors import CPU
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.base import BatchedEnv, Environments
from rbtool.envs.gymnasium_envs import EnvList, InfoTap, SingleEnv
from rbtool.envs.ragged import Ragged, has_sequence
from rbtool.envs.recipes import Env, make_brax, make_env, make_vector
from rbtool.envs.vector_envs import Vector, VectorEnvs
from rbtool.envs.vector_infos import keep_info_values
from rbtool.errors import InputError

EnvSource: TypeAlias = str | EnvRecipe | Env | Vector | BatchedEnv | Callable[..., Any]

_ENV_TYPES = (gymnasium.Env, VectorEnv, BatchedEnv)


def with_kwargs(source: EnvSource, kwargs: Mapping[str, Any] | None) -> EnvSource:
    """The source with these arguments bound. An id becomes a recipe."""
    source = EnvRecipe(source) if isinstance(source, str) else source
    if not (callable(source) or isinstance(source, (EnvRecipe, *_ENV_TYPES))):
        raise _no_environment(source)
    if not kwargs:
        return source
    if isinstance(source, EnvRecipe):
        return replace(source, kwargs={**source.kwargs, **kwargs})
    if not callable(source):
        raise InputError("create_env_kwargs needs an id or a function, not a finished environment.")
    return partial(source, **kwargs)


def make_simulator(
    source: EnvSource,
    num_envs: int = 1,
    *,
    step_limit: int | None = None,
    info_names: Sequence[str] = (),
    boxes_vary: bool = False,
    device: torch.device = CPU,
) -> Environments:
    """Gymnasium's vector environments take neither `step_limit` nor `boxes_vary`.

    Args:
        info_names: The keys that `infos` must keep intact.
        boxes_vary: Whether observations may have other shapes than their Box declares.
        device: Where a recipe of Brax runs.
    """
    if isinstance(source, EnvRecipe) and source.vector == "brax":
        return make_brax(source, num_envs, device, step_limit).compiled()
    if isinstance(source, EnvRecipe) and source.vector:
        return VectorEnvs(make_vector(source, num_envs))
    with ExitStack() as on_error:
        envs: list[Any] = []
        for _ in range(num_envs):
            env = _make(source)
            if isinstance(env, BatchedEnv):
                if num_envs > 1:
                    raise InputError("A BraxEnv has its own batch_size. Leave num_envs out.")
                return env._simulator(step_limit)
            envs.append(copy.deepcopy(env) if any(env is made for made in envs) else env)
            on_error.callback(envs[-1].close)
        simulator: Environments
        if isinstance(env, VectorEnv):
            if num_envs > 1:
                raise InputError("A vector environment has its own num_envs. Leave that one out.")
            if has_sequence(env.single_observation_space):
                raise InputError("A Sequence space needs a plain environment. Use num_envs.")
            if info_names:
                keep_info_values(env)
            simulator = VectorEnvs(env)
        else:
            envs = [_adapted(env, step_limit, info_names, boxes_vary) for env in envs]
            simulator = EnvList(envs) if num_envs > 1 else SingleEnv(envs[0])
        on_error.pop_all()
    return simulator


def _adapted(env: Env, step_limit: int | None, info_names: Sequence[str], boxes_vary: bool) -> Env:
    if step_limit is not None:
        env = TimeLimit(env, step_limit)
    if boxes_vary or has_sequence(env.observation_space):
        env = Ragged(env, boxes_vary)
    return InfoTap(env, info_names) if info_names else env


def _make(source: EnvSource) -> Any:
    if isinstance(source, str | EnvRecipe):
        return make_env(EnvRecipe(source) if isinstance(source, str) else source)
    env = source() if callable(source) else source
    if not isinstance(env, _ENV_TYPES):
        raise _no_environment(env)
    return env


def _no_environment(given: object) -> InputError:
    return InputError(
        f"{given!r} is not an environment. Give a Gymnasium id, environment or vector "
        "environment, a BraxEnv, or a function that returns one."
    )
