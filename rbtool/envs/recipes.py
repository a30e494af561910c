"""Making environments, from a recipe or from whatever else a collector is given.

`make_environments` gives the `Environments` that a collector steps, and `make_env` gives one plain
Gymnasium environment. After those come the questions that jobs ask of a recipe, and the helpers
that build one and explain its failures.
"""

import copy
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

from rbtool.data.given import Given
from rbtool.data.metadata import EnvRecipe
from rbtool.envs.base import BatchedEnv, Environments
from rbtool.envs.given_envs import copy_of, make_given
from rbtool.envs.gymnasium_envs import (
    Env,
    EnvList,
    KeepInfo,
    RaggedObservations,
    SingleEnv,
    has_sequence,
)
from rbtool.envs.vector_envs import OneOfVector, Vector, VectorEnvs, keep_info_values
from rbtool.errors import InputError, missing_extra, nearest, one_line
from rbtool.options import wrong_value

EnvSource: TypeAlias = str | EnvRecipe | Env | Vector | BatchedEnv | Callable[..., Any]

_ENV_TYPES = (gymnasium.Env, VectorEnv, BatchedEnv)
# Gymnasium's wrappers that take plain values, and touch nothing but the environment.
_HARMLESS_WRAPPERS = {
    f"gymnasium.wrappers.{name}"
    for name in """
        AtariPreprocessing ClipAction ClipReward DelayObservation DiscretizeAction
        DiscretizeObservation DtypeObservation FilterObservation FlattenObservation
        FrameStackObservation GrayscaleObservation MaxAndSkipObservation NormalizeObservation
        NormalizeReward RecordEpisodeStatistics RepeatAction RescaleAction RescaleObservation
        ReshapeObservation ResizeObservation StickyAction TimeAwareObservation TimeLimit
    """.split()  # noqa: SIM905
}


def with_kwargs(source: EnvSource, kwargs: Mapping[str, Any] | None) -> EnvSource:
    """Return the source with these arguments bound. An id becomes a recipe."""
    source = EnvRecipe(source) if isinstance(source, str) else source
    if not (callable(source) or isinstance(source, (EnvRecipe, *_ENV_TYPES))):
        raise _no_environment(source)
    if not kwargs:
        return source
    if not isinstance(kwargs, Mapping):
        raise wrong_value("create_env_kwargs", kwargs, "a dict")
    if isinstance(source, EnvRecipe):
        return replace(source, kwargs={**source.kwargs, **kwargs})
    if not callable(source):
        raise InputError("create_env_kwargs needs an id or a function, not a finished environment.")
    return partial(source, **kwargs)


def make_environments(
    source: EnvSource,
    num_envs: int = 1,
    *,
    step_limit: int | None = None,
    info_names: Sequence[str] = (),
    boxes_vary: bool = False,
    device: str = "cpu",
) -> Environments:
    """Make `num_envs` environments, or the one batch of them that the source stands for.

    Args:
        step_limit: Truncates episodes. Gymnasium's vector environments ignore it.
        info_names: The keys that `infos` must keep intact.
        boxes_vary: Whether a plain environment's observations may differ in shape from their Box.
        device: Where a recipe of Brax runs.
    """
    if isinstance(source, EnvRecipe) and source.vector == "brax":
        return _make_brax(source, num_envs, device, step_limit).compiled()
    if isinstance(source, EnvRecipe) and source.vector:
        return VectorEnvs(_make_vector(source, num_envs))
    first = _make_one(source)
    if isinstance(first, BatchedEnv):
        if num_envs > 1:
            raise InputError("A BraxEnv has its own batch_size. Leave num_envs out.")
        return first.environments(step_limit)

    def adapted(env: Env) -> Env:
        if step_limit is not None:
            env = TimeLimit(env, step_limit)
        if boxes_vary or has_sequence(env.observation_space):
            env = RaggedObservations(env, boxes_vary)
        return KeepInfo(env, info_names) if info_names else env

    envs: Environments
    with ExitStack() as on_error:
        on_error.callback(first.close)
        if isinstance(first, VectorEnv):
            if num_envs > 1:
                raise InputError("A vector environment has its own num_envs. Leave that one out.")
            if has_sequence(first.single_observation_space):
                raise InputError("A Sequence space needs a plain environment. Use num_envs.")
            if info_names:
                keep_info_values(first)
            envs = VectorEnvs(first)
        else:
            made = [first]
            while len(made) < num_envs:
                env = _make_one(source)
                is_taken = any(env.unwrapped is one.unwrapped for one in made)
                made.append(copy_of(env, "num_envs") if is_taken else env)
                on_error.callback(made[-1].close)
            envs = EnvList(list(map(adapted, made))) if num_envs > 1 else SingleEnv(adapted(first))
        on_error.pop_all()
    return envs


def make_env(recipe: EnvRecipe, **options: Any) -> Env:
    """Make one Gymnasium environment. `options` go to `gymnasium.make`."""
    recipe.require_variables_read()
    recipe.require_given("The config")
    if isinstance(recipe.id, Given) and recipe.vector:
        raise InputError("env.vector needs an environment's id. Remove it, or pass env.id=ID.")
    if recipe.vector == "brax":
        envs = _make_brax(recipe, 1, "cpu")  # A GPU is slower at one environment.
        one = OneOfVector(envs)
        name = recipe.id.rpartition(":")[2]
        one.spec = EnvSpec(name, max_episode_steps=envs.episode_length)
        return one
    if recipe.vector:
        return OneOfVector(VectorEnvs(_make_vector(recipe, 1)))
    if isinstance(recipe.id, Given):
        env = make_given(recipe, **options)
    else:
        with _explained(recipe):
            env = gymnasium.make(recipe.id, **_arguments(recipe) | options)
    with ExitStack() as on_error:
        on_error.callback(env.close)
        for number, wrapper in enumerate(recipe.wrappers):
            env = _wrapped(env, wrapper, f"env.wrappers.{number}")
        on_error.pop_all()
    return env


def unvetted_part(recipe: EnvRecipe, id_is_given: bool = False) -> str | None:
    """Return the id or wrapper in a recipe that could run unknown code, if there is one.

    A recipe from a file is safe to make if its id is installed, or is the one that the user gave,
    and its wrappers are harmless.
    """
    if recipe.id.startswith("ALE/"):
        with suppress(ImportError):
            import_module("ale_py")
    is_looked_up = recipe.vector == "envpool" or (recipe.vector == "brax" and ":" not in recipe.id)
    if not (id_is_given or is_looked_up or recipe.id in gymnasium.registry):
        return recipe.id
    targets = (str(wrapper.get("_target_")) for wrapper in recipe.wrappers)
    return next((target for target in targets if target not in _HARMLESS_WRAPPERS), None)


def versioned(recipe: EnvRecipe, env: Env) -> EnvRecipe:
    """Return the recipe as it was made, with rbtool's defaults and a full id like CartPole-v1."""
    if isinstance(recipe.id, Given):
        return recipe
    module, colon, name = recipe.id.rpartition(":")
    spec = env.unwrapped.spec
    full_id = module + colon + (spec.id if spec else name)
    return replace(recipe, id=full_id, kwargs=_arguments(recipe))


def as_resumed(recipe: EnvRecipe) -> EnvRecipe:
    """Keep clipping Atari's rewards in a saved run that does not record `reward_clipping`."""
    if _is_atari(recipe) and recipe.vector == "native":
        return replace(recipe, kwargs={"reward_clipping": True} | recipe.kwargs)
    return recipe


def _make_one(source: EnvSource) -> Any:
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


def _make_vector(recipe: EnvRecipe, num_envs: int) -> Vector:
    recipe.require_variables_read()
    _require_no_wrappers(recipe)
    kwargs = _arguments(recipe)
    if recipe.vector == "envpool":
        return _make_envpool(recipe, num_envs, kwargs)
    with _explained(recipe):
        module, colon, name = recipe.id.rpartition(":")
        if colon:
            import_module(module)
        if name in gymnasium.registry and not gymnasium.registry[name].vector_entry_point:
            raise InputError(f"{recipe.id} has no native vector environment. Remove env.vector.")
        return gymnasium.make_vec(recipe.id, num_envs, "vector_entry_point", **kwargs)


def _make_envpool(recipe: EnvRecipe, num_envs: int, kwargs: dict[str, Any]) -> Vector:
    try:
        envpool = import_module("envpool")
    except ImportError as error:
        raise missing_extra("env.vector=envpool", "envpool") from error
    if recipe.id not in (known := envpool.list_all_envs()):
        advice = nearest(recipe.id, known, "See envpool.list_all_envs().")
        raise InputError(f"EnvPool has no environment '{recipe.id}'. {advice}")
    with _explained(recipe):
        return envpool.make_gymnasium(recipe.id, num_envs=num_envs, **kwargs)


def _make_brax(recipe: EnvRecipe, num_envs: int, device: str, step_limit: int | None = None) -> Any:
    # Importing this sets JAX's environment variables, so it waits until Brax is wanted.
    from rbtool.envs.brax_env import brax_environments

    recipe.require_variables_read()
    _require_no_wrappers(recipe)
    return brax_environments(recipe, num_envs, device, step_limit)


def _is_atari(recipe: EnvRecipe) -> bool:
    return recipe.id.rpartition(":")[2].startswith("ALE/")


def _arguments(recipe: EnvRecipe) -> dict[str, Any]:
    """Return the recipe's arguments, over defaults that keep an Atari game's score and pace."""
    defaults: dict[str, Any] = {}
    if _is_atari(recipe):
        if recipe.vector == "native":
            defaults["reward_clipping"] = False
        elif any(map(_skips_frames, recipe.wrappers)):
            defaults["frameskip"] = 1
    return defaults | copy.deepcopy(recipe.kwargs)


def _skips_frames(wrapper: dict[str, Any]) -> bool:
    is_preprocessing = str(wrapper.get("_target_")).endswith("AtariPreprocessing")
    return is_preprocessing and wrapper.get("frame_skip") != 1


def _require_no_wrappers(recipe: EnvRecipe) -> None:
    if "frameskip" in recipe.kwargs and any(map(_skips_frames, recipe.wrappers)):
        raise InputError(
            f"env.vector={recipe.vector} takes no wrappers, and skips frames itself. Pass "
            "env.wrappers=[], and remove env.kwargs.frameskip."
        )
    if recipe.wrappers:
        raise InputError(
            f"env.vector={recipe.vector} takes no wrappers. Pass env.wrappers=[], and set its own "
            "preprocessing in env.kwargs."
        )


def _wrapped(env: Env, wrapper: dict[str, Any], path: str) -> Env:
    arguments = copy.deepcopy(wrapper)
    target = arguments.pop("_target_", None)
    if not isinstance(target, str):
        raise InputError(f"{path} has no _target_. Name the wrapper's class with it.")
    if any(isinstance(value, dict) and "_target_" in value for value in arguments.values()):
        raise InputError(f"{path} takes plain values only. Write a wrapper that builds the rest.")
    try:
        wrapped = pkgutil.resolve_name(target)(env, **arguments)
    except gymnasium.error.DependencyNotInstalled as error:
        if "opencv" in str(error):
            raise missing_extra(target, "atari") from error
        raise InputError(f"Cannot build {path}, {target}: {one_line(error)}") from error
    except (ImportError, AttributeError, TypeError, ValueError, AssertionError) as error:
        raise InputError(
            f"Cannot build {path}, {target}: {one_line(error).rstrip('.')}. "
            "Check its name and arguments."
        ) from error
    if not isinstance(wrapped, gymnasium.Env):
        raise InputError(f"{path}, {target}, gave no environment. Name a Gymnasium wrapper.")
    return wrapped


@contextmanager
def _explained(recipe: EnvRecipe) -> Iterator[None]:
    """Turn a failure to make the recipe into an `InputError` that names the fix."""
    if recipe.id.startswith("ALE/"):
        try:
            ale = import_module("ale_py")  # Registers the games.
        except ImportError as error:
            raise missing_extra(recipe.id, "atari") from error
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    try:
        yield
    except InputError:
        raise
    except gymnasium.error.UnregisteredEnv as error:
        advice = nearest(
            recipe.id, gymnasium.registry, "For one that a package registers, write module:Id."
        )
        raise InputError(f"Gymnasium has no environment '{recipe.id}'. {advice}") from error
    except (gymnasium.error.Error, ImportError) as error:
        entry_point = getattr(gymnasium.registry.get(recipe.id), "entry_point", "")
        is_missing = isinstance(error, ImportError | gymnasium.error.DependencyNotInstalled)
        if is_missing and "mujoco" in str(entry_point):
            raise missing_extra(recipe.id, "mujoco") from error
        raise InputError(f"Cannot make {recipe.id}: {one_line(error)}") from error
    except (TypeError, ValueError, AssertionError) as error:
        if not recipe.kwargs:
            raise
        cause = one_line(error).partition(" was raised from the environment creator")[0]
        raise InputError(f"Cannot make {recipe}: {cause}. Check env.kwargs.") from error
