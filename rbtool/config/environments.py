"""Deciding a job's environment, from its config and from what a file records."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from rbtool.config.building import allow_import_from_here
from rbtool.config.schemas import EnvConfig
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.envs.recipes import unvetted_part
from rbtool.errors import InputError

logger = logging.getLogger(__name__)

# D4RL's returns of a random and of an expert policy.
_D4RL_SCORES = {
    "HalfCheetah": [-280.178953, 12135.0],
    "Hopper": [-20.272305, 3234.3],
    "Walker2d": [1.629008, 4592.3],
}


def choose_env(wanted: EnvConfig, recorded: EnvRecipe | None, owner: str) -> EnvRecipe | None:
    """What `owner` records holds wherever the id is the same and the config says nothing else."""
    if wanted.id is None:
        return None
    is_auto = wanted.id == "auto"
    if recorded is None or not (is_auto or recorded.id == wanted.id):
        if not is_auto:
            return allow_imports(
                EnvRecipe(wanted.id, wanted.kwargs, wanted.wrappers, wanted.vector)
            )
        _require_no_options(wanted)
        return None
    inherited = replace(recorded, wrappers=[]) if wanted.wrappers else recorded
    if part := unvetted_part(inherited, id_is_given=not is_auto):
        key = "env.id" if part == recorded.id else "env.wrappers"
        message = (
            f"{owner.capitalize()} comes from {part}, and code that a file names is never "
            f"imported unasked. If you trust it, pass it in {key}."
        )
        if not is_auto:
            raise InputError(message)
        logger.warning(f"{message} Going on without an environment.")
        _require_no_options(wanted)
        return None
    kwargs, wrappers = recorded.kwargs | wanted.kwargs, wanted.wrappers or recorded.wrappers
    return allow_imports(EnvRecipe(recorded.id, kwargs, wrappers, wanted.vector or recorded.vector))


def published_scores(recipe: EnvRecipe) -> list[float] | None:
    """Another reward or time limit would make them meaningless."""
    is_stock = not (recipe.kwargs or recipe.wrappers)
    return _D4RL_SCORES.get(recipe.id.rpartition("-v")[0]) if is_stock else None


def reference_scores(
    wanted: EnvConfig, recipe: EnvRecipe, recorded: list[float] | None
) -> list[float] | None:
    """The returns that normalise to 0 and to 100."""
    if wanted.ref_min_score is not None and wanted.ref_max_score is not None:
        return [wanted.ref_min_score, wanted.ref_max_score]
    return recorded or published_scores(recipe)


def collected_scores(metadata: Metadata) -> list[float] | None:
    """The reference scores that some data records, itself or in the config that collected it."""
    if metadata.reference_scores:
        return metadata.reference_scores
    for run in reversed(metadata.provenance):
        match run:
            case {
                "config": {
                    "env": {
                        "ref_min_score": int() | float() as low,
                        "ref_max_score": int() | float() as high,
                    }
                }
            } if low < high:
                return [low, high]
    return None


def allow_imports(recipe: EnvRecipe) -> EnvRecipe:
    """Let a recipe that the user vouches for find its modules in the working folder."""
    for wrapper in recipe.wrappers:
        allow_import_from_here(str(wrapper.get("_target_")))
    if ":" in recipe.id:
        allow_import_from_here(recipe.id.partition(":")[0])
    return recipe


def env_node(node: Mapping[str, Any], recipe: EnvRecipe | None) -> dict[str, Any]:
    """The config's `env`, with all that was left to a file filled in."""
    return {**node, **(asdict(recipe) if recipe else {"id": None})}


def _require_no_options(wanted: EnvConfig) -> None:
    for key in ("kwargs", "wrappers", "vector"):
        if getattr(wanted, key):
            raise InputError(f"env.{key} needs an environment, and there is none. Pass env.id=ID.")
