"""Environments that a job is given as objects: an instance, or a factory that makes them.

What a factory makes is rbtool's to close. An instance stays its owner's.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import gymnasium

from rbtool.data.given import Given, stand_in
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.gymnasium_envs import Env, Wrapper
from rbtool.errors import InputError, is_from_torchrl, one_line
from rbtool.options import wrong_value


def as_env_id(env: Any) -> str:
    """Return the id by which a recipe makes this id, environment or factory."""
    if isinstance(env, str):
        return env
    if isinstance(env, gymnasium.Env):
        return Given.of(stand_in(env.unwrapped), _Instance(env))
    _refuse_torchrl(env)
    if callable(env):
        return Given.of(stand_in(env), _Factory(env))
    raise wrong_value("env", env, "a name, one Gymnasium environment, or a function that makes one")


def _refuse_torchrl(env: Any) -> None:
    if is_from_torchrl(env) and not isinstance(env, type):
        raise InputError(
            f"env is TorchRL's {type(env).__name__}, and rbtool steps Gymnasium's environments. "
            "Pass an id, or what gymnasium.make gives."
        )


def make_given(recipe: EnvRecipe, render_mode: str | None = None) -> Env:
    """Make the environment of a recipe whose id came from `as_env_id`, before any wrappers."""
    assert isinstance(recipe.id, Given)
    env: Env = recipe.id.target(copy.deepcopy(recipe.kwargs), render_mode)
    if render_mode not in (None, env.render_mode):
        env.close()
        raise InputError(f"env draws no pictures. Make it with render_mode='{render_mode}'.")
    return env


def is_instance(recipe: EnvRecipe) -> bool:
    """Return whether all that the recipe makes is one and the same environment."""
    return isinstance(recipe.id, Given) and isinstance(recipe.id.target, _Instance)


def copy_of(env: Env, purpose: str) -> Env:
    """Copy an environment, so that two users of it do not step each other's episodes."""
    try:
        return copy.deepcopy(env)
    except Exception as error:  # A class's own way of copying may raise anything.
        raise InputError(
            f"{purpose} needs a copy of the environment, which cannot be copied: "
            f"{one_line(error).rstrip('.')}. Pass a function that makes a new one."
        ) from error


class Borrowed(Wrapper):
    """Leaves an environment open for its owner."""

    def close(self) -> None:
        pass


class _Instance:
    def __init__(self, env: Env) -> None:
        self._env = env

    def __call__(self, kwargs: dict[str, Any], render_mode: str | None) -> Env:
        if kwargs:
            raise InputError(
                "env.kwargs needs an id, a class or a function, not a finished environment."
            )
        return Borrowed(self._env)


class _Factory:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._made = WeakValueDictionary[int, Env]()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Factory, (self._function,)

    def __call__(self, kwargs: dict[str, Any], render_mode: str | None) -> Env:
        try:
            signature = inspect.signature(self._function)
            signature.bind(**kwargs)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"env cannot be called with env.kwargs: {one_line(error)}. Give its arguments "
                "there, or pass a function that takes none."
            ) from None
        if render_mode and "render_mode" in signature.parameters:
            kwargs["render_mode"] = render_mode
        env = self._function(**kwargs)
        _refuse_torchrl(env)
        if not isinstance(env, gymnasium.Env):
            raise InputError(
                f"env must make one Gymnasium environment, and it gave a {type(env).__name__}. "
                "To step several at once, set env.num_envs."
            )
        if id(env.unwrapped) in self._made:
            raise InputError(
                "env gives the same environment each time. Make a new one in each call, or pass "
                "the environment itself."
            )
        self._made[id(env.unwrapped)] = env.unwrapped
        return env
