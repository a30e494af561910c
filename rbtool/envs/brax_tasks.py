"""From a name or a Brax environment to one environment that has a time limit and never resets."""

import re
import warnings
from collections.abc import Hashable, Mapping
from functools import lru_cache
from importlib import import_module
from typing import Any

import jax
import mujoco
import torch
from brax import envs
from brax.envs.wrappers import training

from rbtool.envs.brax_dynamics import Dynamics, jax_device
from rbtool.envs.brax_loading import broken_install
from rbtool.errors import InputError, nearest, one_line, require_count

_EPISODE_DEFAULTS = {"episode_length": 1000, "action_repeat": 1}  # Those of `envs.create`.
_BACKENDS_IN_ERROR = re.compile(r"backend should be in dict_keys\((.*)\)")  # Brax's only list.
_REPLACED = (training.AutoResetWrapper, training.VmapWrapper)


def resolve_task(task: Any) -> Any:
    """A name becomes its class, which a worker can make without knowing the name."""
    if isinstance(task, envs.Env):
        return task
    if not isinstance(task, str):
        raise InputError(f"{task!r} is no Brax environment. Give one, or a name such as 'ant'.")
    module, colon, name = task.rpartition(":")
    if colon:
        try:
            import_module(module)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot make {task}: {one_line(error)}") from error
    if name not in envs._envs:  # Brax has no public list.
        raise InputError(f"Brax has no environment '{name}'. {nearest(name, envs._envs)}")
    return envs._envs[name]


def dynamics_of(task: Any, kwargs: Mapping[str, Any], device: torch.device | str) -> Dynamics:
    """`task` is what `resolve_task` gave."""
    device = torch.device(device)
    if isinstance(task, envs.Env):
        return Dynamics(_adopted(task, kwargs), device)
    is_plain = all(isinstance(value, str | int | float | None) for value in kwargs.values())
    return (_made_once if is_plain else _made)(task, device, **kwargs)


def _made(make: Any, device: torch.device, /, **kwargs: Hashable) -> Dynamics:
    episode = {name: kwargs.pop(name) for name in _EPISODE_DEFAULTS if name in kwargs}
    with jax.default_device(jax_device(device)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System")  # A notice, at every model's loading.
        try:
            env = make(**kwargs)
        except AttributeError as error:
            if mujoco.__version__.startswith("3."):
                raise
            raise broken_install(error) from error  # A newer one imports, and loads no model.
        except (TypeError, ValueError) as error:
            if not kwargs:
                raise
            if backends := _BACKENDS_IN_ERROR.search(str(error)):
                asked, known = str(kwargs.get("backend")), re.findall(r"\w+", backends[1])
                raise InputError(
                    f"Brax has no backend '{asked}'. {nearest(asked, known)}"
                ) from error
            raise InputError(
                f"Brax cannot make its environment with {kwargs}: {one_line(error).rstrip('.')}. "
                "Pass backend, episode_length, action_repeat or the task's own arguments."
            ) from error
    return Dynamics(_adopted(env, episode), device)


# Compiling takes seconds, and a sweep or an evaluation makes the same task many times.
_made_once = lru_cache(maxsize=8, typed=True)(_made)


def _adopted(env: Any, options: Mapping[str, Any]) -> Any:
    """Brax's auto-reset overwrites the final observation, and always returns to the same start."""
    if unknown := [name for name in options if name not in _EPISODE_DEFAULTS]:
        raise InputError(f"{unknown[0]} needs a task's name, not a finished Brax environment.")
    limit = None
    while type(env) in _REPLACED or (type(env) is training.EpisodeWrapper and limit is None):
        if type(env) is training.EpisodeWrapper:
            limit = {name: getattr(env, name) for name in _EPISODE_DEFAULTS}
        env = env.env
    inner = _wrappers(env)
    for wrapper in inner:
        if isinstance(wrapper, (*_REPLACED, training.DomainRandomizationVmapWrapper)):
            raise InputError(
                f"BraxEnv batches and resets by itself, and cannot take {type(wrapper).__name__} "
                f"off this {type(env).__name__}. Give the environment without it."
            )
    has_inner_limit = any(isinstance(wrapper, training.EpisodeWrapper) for wrapper in inner)
    if options and (limit or has_inner_limit):
        raise InputError(
            f"The Brax environment has an EpisodeWrapper already. Leave {next(iter(options))} out."
        )
    if has_inner_limit and limit is None:
        return env
    limit = limit or {**_EPISODE_DEFAULTS, **options}
    for name, count in limit.items():
        require_count(name, count)
    if limit["episode_length"] >= 2**24:  # Brax counts steps in a float32.
        raise InputError(
            f"episode_length must be below {2**24:,}, not {limit['episode_length']:,}."
        )
    return training.EpisodeWrapper(env, **limit)


def _wrappers(env: Any) -> list[Any]:
    return [env, *_wrappers(env.env)] if isinstance(env, envs.Wrapper) else []
