"""Making an environment from its recipe."""

import copy
import pkgutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec

from rbtool.data.metadata import EnvRecipe
from rbtool.envs.brax_loading import import_brax
from rbtool.envs.vector_envs import OneOfVector, Vector, VectorEnvs
from rbtool.errors import InputError, missing_extra, nearest, one_line

if TYPE_CHECKING:
    import torch

    from rbtool.envs.brax_simulator import BraxEnvironments

Env: TypeAlias = gymnasium.Env[Any, Any]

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


def unvetted_part(recipe: EnvRecipe, id_is_given: bool = False) -> str | None:
    """What making a recipe from a file would import that the user's installation does not offer."""
    if recipe.id.startswith("ALE/"):
        with suppress(ImportError):
            import_module("ale_py")
    is_looked_up = recipe.vector == "envpool" or (recipe.vector == "brax" and ":" not in recipe.id)
    if not (id_is_given or is_looked_up or recipe.id in gymnasium.registry):
        return recipe.id
    targets = (str(wrapper.get("_target_")) for wrapper in recipe.wrappers)
    return next((target for target in targets if target not in _HARMLESS_WRAPPERS), None)


def make_env(recipe: EnvRecipe, **options: Any) -> Env:
    recipe.require_variables_read()
    if recipe.vector == "brax":
        simulator = make_brax(recipe, 1, "cpu")  # A GPU is slower at one environment.
        one = OneOfVector(simulator)
        name = recipe.id.rpartition(":")[2]
        one.spec = EnvSpec(name, max_episode_steps=simulator.episode_length)
        return one
    if recipe.vector:
        return OneOfVector(VectorEnvs(make_vector(recipe, 1)))
    with _explained(recipe):
        env = gymnasium.make(recipe.id, **_arguments(recipe) | options)
    with ExitStack() as on_error:
        on_error.callback(env.close)
        for number, wrapper in enumerate(recipe.wrappers):
            env = _wrapped(env, wrapper, f"env.wrappers.{number}")
        on_error.pop_all()
    return env


def make_vector(recipe: EnvRecipe, num_envs: int) -> Vector:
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


def make_brax(
    recipe: EnvRecipe, num_envs: int, device: "torch.device | str", step_limit: int | None = None
) -> "BraxEnvironments":
    recipe.require_variables_read()
    _require_no_wrappers(recipe)
    import_brax()
    from rbtool.envs.brax_simulator import BraxEnvironments
    from rbtool.envs.brax_tasks import dynamics_of, resolve_task

    dynamics = dynamics_of(resolve_task(recipe.id), recipe.kwargs, device)
    return BraxEnvironments(dynamics, (num_envs,), step_limit)


def versioned(recipe: EnvRecipe, env: Env) -> EnvRecipe:
    """The recipe as it was made: with its full id, such as CartPole-v1, and rbtool's defaults."""
    module, colon, name = recipe.id.rpartition(":")
    spec = env.unwrapped.spec
    full_id = module + colon + (spec.id if spec else name)
    return replace(recipe, id=full_id, kwargs=_arguments(recipe))


def as_resumed(recipe: EnvRecipe) -> EnvRecipe:
    """Keep clipping Atari's rewards in a saved run that does not record `reward_clipping`."""
    if _is_atari(recipe) and recipe.vector == "native":
        return replace(recipe, kwargs={"reward_clipping": True} | recipe.kwargs)
    return recipe


def _is_atari(recipe: EnvRecipe) -> bool:
    return recipe.id.rpartition(":")[2].startswith("ALE/")


def _arguments(recipe: EnvRecipe) -> dict[str, Any]:
    """The recipe's arguments, over defaults that keep an Atari game's score and pace."""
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
