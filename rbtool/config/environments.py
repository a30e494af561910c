"""Deciding a job's environment, from its config and from what a file records."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rbtool.config.building import allow_import_from_here
from rbtool.config.schemas import EnvConfig
from rbtool.config.variables import read
from rbtool.data.metadata import EnvRecipe, Metadata, key_at, replaced
from rbtool.data.values import Reference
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
    """Combine the config's `env` with the recorded one, if both name the same task."""
    if wanted.id is None:
        return None
    is_auto = wanted.id == "auto"
    if recorded is None and is_auto:
        _require_no_options(wanted)
        return None
    references = {place: text for place, text in wanted.references.items() if place != ("id",)}
    references = references if is_auto else wanted.references
    if recorded is not None and not is_auto:
        recorded = under_id(recorded, wanted.id, wanted.references.get(("id",)), wanted.trust)
    if recorded is None:
        return allow_imports(
            EnvRecipe(wanted.id, wanted.kwargs, wanted.wrappers, wanted.vector, references)
        )
    inherited = replace(
        recorded,
        kwargs={name: one for name, one in recorded.kwargs.items() if name not in wanted.kwargs},
        wrappers=[] if wanted.wrappers else recorded.wrappers,
    )
    if wanted.trust:
        inherited = with_variables_read(inherited)
    else:
        try:
            _require_harmless(inherited, owner.capitalize(), id_is_given=not is_auto)
        except InputError as error:
            if not is_auto:
                raise
            logger.warning(f"{error} Going on without an environment.")
            _require_no_options(wanted)
            return None
    recipe = replace(
        inherited,
        kwargs=recorded.kwargs | inherited.kwargs | wanted.kwargs,
        wrappers=wanted.wrappers or inherited.wrappers,
        vector=wanted.vector or inherited.vector,
        references=inherited.references | references,
    )
    return allow_imports(recipe)


def under_id(
    recorded: EnvRecipe, given: str, reference: str | None = None, trust: bool = False
) -> EnvRecipe | None:
    """Return the recorded recipe with the user's id, or None if that id names another task.

    Either id may have a `module:` prefix, and either may leave its version out.

    Args:
        reference: The environment variable that gave the id, if one did.
    """
    if ("id",) in recorded.unread_references():
        if recorded.id == reference or trust:
            value = given if recorded.id == reference else str(read(recorded.id, "env.id"))
            recorded = replace(recorded, id=value, references={("id",): Reference(recorded.id)})
        elif recorded.kwargs or recorded.wrappers:
            recorded.require_variables_read()
    if recorded.id == given or recorded.vector == "brax":  # There, the module defines the task.
        return recorded if recorded.id == given else None
    (name, version), (their_name, their_version) = _versioned(given), _versioned(recorded.id)
    if name != their_name or (version and their_version and version != their_version):
        return None
    module = given.rpartition(":")[0] or (recorded.id.rpartition(":")[0] if trust else "")
    return replace(recorded, id=f"{module}:{name}{version or their_version}".removeprefix(":"))


def with_variables_read(recorded: EnvRecipe) -> EnvRecipe:
    """Fill in the references of a recipe from a file that the user trusts."""
    unread = recorded.unread_references()
    values = {place: read(text, key_at(("env", *place))) for place, text in unread.items()}
    references = recorded.references | {place: Reference(text) for place, text in unread.items()}
    return EnvRecipe(**replaced(recorded.entries(), values), references=references)


def _versioned(env_id: str) -> tuple[str, str]:
    """An id's name and its version suffix: CartPole and -v1 for module:CartPole-v1."""
    name = re.sub(r"-v\d+$", "", _name(env_id))
    return name, _name(env_id).removeprefix(name)


def _name(env_id: str) -> str:
    return env_id.rpartition(":")[2]


def _require_harmless(recorded: EnvRecipe, owner: str, id_is_given: bool) -> None:
    recorded.require_variables_read(owner)
    if part := unvetted_part(recorded, id_is_given=id_is_given):
        key = "env.id" if part == recorded.id else "env.wrappers"
        raise InputError(
            f"{owner} comes from {part}, and code that a file names is never imported unasked. "
            f"If you trust it, pass it in {key}."
        )


def published_scores(recipe: EnvRecipe) -> list[float] | None:
    """Another reward or time limit would make them meaningless."""
    is_stock = not (recipe.kwargs or recipe.wrappers)
    return _D4RL_SCORES.get(_versioned(recipe.id)[0]) if is_stock else None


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
    return {**node, **(recipe.saved_entries() if recipe else {"id": None})}


def _require_no_options(wanted: EnvConfig) -> None:
    for key in ("kwargs", "wrappers", "vector"):
        if getattr(wanted, key):
            raise InputError(f"env.{key} needs an environment, and there is none. Pass env.id=ID.")
