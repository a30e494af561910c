"""Making environments from ids, recipes and factories."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv

from rbtool.data.metadata import EnvRecipe
from rbtool.envs.base import Simulator
from rbtool.envs.gymnasium_envs import EnvList, SingleEnv, VectorEnvs
from rbtool.errors import InputError, nearest, one_line, require_count

Env: TypeAlias = gymnasium.Env[Any, Any]
EnvSource: TypeAlias = str | EnvRecipe | Env | VectorEnv[Any, Any, Any] | Callable[[], Any]


def is_registered(env_id: str) -> bool:
    """Whether making this id imports only what the user's own installation registered."""
    return env_id in gymnasium.registry


def make_env(recipe: EnvRecipe) -> Env:
    try:
        return gymnasium.make(recipe.id, **copy.deepcopy(recipe.kwargs))
    except gymnasium.error.UnregisteredEnv as error:
        advice = nearest(
            recipe.id, gymnasium.registry, "For one that a package registers, write module:Id."
        )
        raise InputError(f"Gymnasium has no environment '{recipe.id}'. {advice}") from error
    except (gymnasium.error.Error, ImportError) as error:
        needs_mujoco = "mujoco" in str(
            getattr(gymnasium.registry.get(recipe.id), "entry_point", "")
        )
        if needs_mujoco and isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled):
            raise InputError(
                f'{recipe.id} needs the mujoco extra. In a clone, run: pip install ".[mujoco]"'
            ) from error
        raise InputError(f"Cannot make {recipe.id}: {one_line(error)}") from error
    except (TypeError, ValueError, AssertionError) as error:
        if not recipe.kwargs:
            raise
        cause = one_line(error).partition(" was raised from the environment creator")[0]
        raise InputError(f"Cannot make {recipe}: {cause}. Check env.kwargs.") from error


def versioned(recipe: EnvRecipe, env: Env) -> EnvRecipe:
    """The recipe with the id that Gymnasium took it for, such as CartPole-v1 for CartPole."""
    module, colon, name = recipe.id.rpartition(":")
    return EnvRecipe(module + colon + (env.spec.id if env.spec else name), recipe.kwargs)


def make_simulator(source: EnvSource, num_envs: int = 1) -> Simulator:
    require_count("num_envs", num_envs)
    with ExitStack() as on_error:
        envs: list[Any] = []
        for _ in range(num_envs):
            env = _make(source)
            on_error.callback(env.close)
            envs.append(copy.deepcopy(env) if any(env is made for made in envs) else env)
        if num_envs == 1:
            simulator: Simulator = VectorEnvs(env) if isinstance(env, VectorEnv) else SingleEnv(env)
        elif isinstance(env, VectorEnv):
            raise InputError("A vector environment has its own num_envs. Leave that argument out.")
        else:
            simulator = EnvList(envs)
        on_error.pop_all()
    return simulator


def _make(source: EnvSource) -> Any:
    if isinstance(source, str | EnvRecipe):
        return make_env(EnvRecipe(source) if isinstance(source, str) else source)
    env = source() if callable(source) else source
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise InputError(
            f"{env!r} is not an environment. Give a Gymnasium id, environment or vector "
            "environment, or a function that returns one."
        )
    return env
