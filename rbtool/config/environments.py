"""Choosing a job's environment, from its config and from what its data or its policy records.

The reference scores that normalise returns belong to the environment, and are at the end.
"""

import logging
import re
from dataclasses import replace
from typing import Any

from rbtool.config.earlier_runs import NEVER_IMPORTED
from rbtool.config.resolved import read_reference
from rbtool.config.schemas import EnvConfig, JobConfig, TrainConfig
from rbtool.config.targets import allow_import_from_here
from rbtool.data.given import Given, is_missing, is_stand_in
from rbtool.data.metadata import EnvRecipe, Metadata, Place, key_at, replaced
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


def choose_env(config: JobConfig, recorded: EnvRecipe | None, owner: str) -> EnvRecipe | None:
    """Return the config's `env`, combined with the recorded one if both name the same task.

    Args:
        owner: What to call the source of `recorded` in messages, such as "the data".
    """
    wanted, variables = config.env, config.resolved.variables
    if wanted.id is None:
        return None
    references: dict[Place, str] = {
        place[1:]: one.reference for place, one in variables.items() if place[0] == "env"
    }
    is_auto = wanted.id == "auto"
    given = config.resolved.values["env"]["id"]
    env_id = given if isinstance(given, Given) else wanted.id
    if is_auto:
        references.pop(("id",), None)
    elif recorded is not None:
        recorded = under_id(recorded, env_id, references.get(("id",)), config.trust)
    if recorded is None and is_auto:
        _require_no_options(wanted)
        return None
    if recorded is None:
        return allow_imports(
            EnvRecipe(env_id, wanted.kwargs, wanted.wrappers, wanted.vector, references)
        )

    # Only what the user has not given again comes from the file, and so needs trust.
    inherited = replace(
        recorded,
        kwargs={name: one for name, one in recorded.kwargs.items() if name not in wanted.kwargs},
        wrappers=[] if wanted.wrappers else recorded.wrappers,
    )
    if is_missing(inherited.id) and not (
        isinstance(config, TrainConfig) and config.mode == "offline"
    ):
        inherited.require_given(owner.capitalize())
    if config.trust and not is_missing(inherited.id):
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
    if is_stand_in(given) or is_stand_in(recorded.id):
        return replace(recorded, id=given) if recorded.id == given else None
    if ("id",) in recorded.unread_references():
        if recorded.id == reference or trust:
            value = (
                given if recorded.id == reference else str(read_reference(recorded.id, "env.id"))
            )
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
    values = {
        place: read_reference(text, key_at(("env", *place))) for place, text in unread.items()
    }
    references = recorded.references | {place: Reference(text) for place, text in unread.items()}
    return EnvRecipe(**replaced(recorded.entries(), values), references=references)


def allow_imports(recipe: EnvRecipe) -> EnvRecipe:
    """Let a recipe that the user vouches for find its modules in the working folder."""
    for wrapper in recipe.wrappers:
        allow_import_from_here(str(wrapper.get("_target_")))
    if ":" in recipe.id:
        allow_import_from_here(recipe.id.partition(":")[0])
    return recipe


def env_node(config: JobConfig, recipe: EnvRecipe | None) -> dict[str, Any]:
    """Return the `env` to save: the config's, with what came from a recorded one filled in."""
    return config.resolved.values["env"] | (recipe.saved_entries() if recipe else {"id": None})


def _versioned(env_id: str) -> tuple[str, str]:
    """Return an id's name and its version suffix: CartPole and -v1 for module:CartPole-v1."""
    without_module = env_id.rpartition(":")[2]
    name = re.sub(r"-v\d+$", "", without_module)
    return name, without_module.removeprefix(name)


def _require_harmless(recorded: EnvRecipe, owner: str, id_is_given: bool) -> None:
    recorded.require_given(owner)
    recorded.require_variables_read(owner)
    if part := unvetted_part(recorded, id_is_given=id_is_given):
        key = "env.id" if part == recorded.id else "env.wrappers"
        raise InputError(
            f"{owner} comes from {part}, and {NEVER_IMPORTED}. If you trust it, pass it in {key}."
        )


def _require_no_options(wanted: EnvConfig) -> None:
    for key in ("kwargs", "wrappers", "vector"):
        if getattr(wanted, key):
            raise InputError(f"env.{key} needs an environment, and there is none. Pass env.id=ID.")


def published_scores(recipe: EnvRecipe) -> list[float] | None:
    """Return D4RL's reference scores for a task, unless arguments or wrappers may change it."""
    is_stock = not (recipe.kwargs or recipe.wrappers)
    return _D4RL_SCORES.get(_versioned(recipe.id)[0]) if is_stock else None


def reference_scores(
    wanted: EnvConfig, recipe: EnvRecipe, recorded: list[float] | None
) -> list[float] | None:
    """Return the returns that normalise to 0 and 100: the config's, the recorded or D4RL's."""
    if wanted.ref_min_score is not None and wanted.ref_max_score is not None:
        return [wanted.ref_min_score, wanted.ref_max_score]
    return recorded or published_scores(recipe)


def collected_scores(metadata: Metadata) -> list[float] | None:
    """Return the reference scores that data records, itself or in the config that collected it."""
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
