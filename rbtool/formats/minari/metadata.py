"""Minari's metadata.json, to and from rbtool's metadata."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rbtool.data import values
from rbtool.data.damage import cause_of
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.metadata import NAMES, EnvRecipe, Metadata
from rbtool.data.spaces import leaf_spaces
from rbtool.errors import InputError
from rbtool.formats.minari.env_specs import read_env_spec, write_env_spec
from rbtool.formats.minari.spaces import may_be_jpeg, read_space, write_space
from rbtool.formats.writing import Export

_CREDITS = ("author", "author_email", "algorithm_name", "description", "code_permalink")
_ORIGIN = ("dataset_id", "minari_version", "requirements", "combined_datasets", *_CREDITS)
_SCORES = ("ref_min_score", "ref_max_score")
_ENV_SPECS = ("env_spec", "eval_env_spec")
_OURS = "rbtool"
"""The key for what Minari has no place for. Minari ignores it."""
_MALFORMED = (AssertionError, AttributeError, LookupError, OverflowError, TypeError, ValueError)


def read_metadata(dataset: Dataset, entries: dict[str, Any]) -> int | None:
    """Fill the dataset's metadata, and give the time limit that its environment declares.

    The environment is the one to evaluate in, as from `recover_environment(eval_env=True)`.
    """
    metadata, limit = dataset.metadata, None
    for name in ("observation_space", "action_space"):
        if entries.get(name) is not None:
            with _optional(dataset, name):
                setattr(metadata, name, read_space(_unpacked(entries[name]), dataset.path))
    recipes = {}
    for name in _ENV_SPECS:
        if entries.get(name) is not None:
            # The collecting environment never stands in for a malformed evaluation environment.
            metadata.env = limit = None
            with _optional(dataset, name):
                spec = _unpacked(entries[name])
                metadata.env = recipes[name] = read_env_spec(spec)
                limit = int(spec.get("max_episode_steps") or 0)
    if all(entries.get(name) is not None for name in _SCORES):
        with _optional(dataset, "ref_min_score"):
            low, high = (float(entries[name]) for name in _SCORES)
            if not -math.inf < low < high < math.inf:
                raise ValueError("it is not a number below 'ref_max_score'")
            metadata.reference_scores = [low, high]
    with _optional(dataset, _OURS):
        ours = entries.get(_OURS, {})
        for name in NAMES:
            if ours.get(name) is not None:
                setattr(metadata, name, [str(entry) for entry in ours[name]])
        metadata.provenance += [dict(run) for run in values.from_json(ours.get("provenance", []))]
    origin = {name: entries[name] for name in _ORIGIN if entries.get(name)}
    if recipes.get("env_spec") not in (None, metadata.env) and metadata.env:
        origin |= {name: recipe.to_json() for name, recipe in recipes.items()}
        message = (
            f"The data was collected in {recipes['env_spec']}. Policies are evaluated in "
            f"{metadata.env}, which the dataset names for that."
        )
        dataset.note(Problem("evaluation_env", "info", message))
    metadata.provenance.append({"format": "minari", **origin})
    return limit if limit and limit > 0 else None


def write_metadata(export: Export, dataset_id: str) -> tuple[dict[str, Any], list[str]]:
    """The entries of metadata.json, and a sentence on each thing that they lack."""
    metadata, losses = export.data.metadata, list[str]()
    both = {"observation_space": export.observation_space, "action_space": export.action_space}
    leaves = (leaf for space in both.values() for leaf in leaf_spaces(space).values())
    entries: dict[str, Any] = {
        "dataset_id": dataset_id,
        "total_episodes": len(export.lengths),
        "total_steps": int(export.lengths.sum()),
        "data_format": "hdf5",
        # A Minari reads only the versions that it knows. 0.5.3 takes every image for a JPEG.
        "minari_version": "0.5.4" if any(map(may_be_jpeg, leaves)) else "0.5.0",
        "jpeg_encoding": False,
        **{name: json.dumps(write_space(space)) for name, space in both.items()},
        **_credits(metadata.provenance),
        _OURS: metadata.names() | {"provenance": values.to_json(metadata.provenance)},
    }
    for name in both:
        if getattr(metadata, name) is None:
            losses.append(
                f"The data records no {name.replace('_', ' ')}, and Minari needs one, so it was "
                "inferred from the values."
            )
    if metadata.reference_scores:
        entries |= dict(zip(_SCORES, metadata.reference_scores, strict=True))
    for name, recipe in _environments(metadata).items():
        spec, lacking = write_env_spec(recipe)
        entries |= {name: spec} if spec else {}
        losses += lacking
    return entries, list(dict.fromkeys(losses))


def _environments(metadata: Metadata) -> dict[str, EnvRecipe]:
    """Data that came from Minari with two environments goes back with both."""
    if metadata.env is None:
        return {}
    evaluated = metadata.env.to_json()
    for run in metadata.provenance:
        if run.get("format") == "minari" and run.get("eval_env_spec") == evaluated:
            return {name: EnvRecipe.from_json(run.get(name)) for name in _ENV_SPECS}
    return {"env_spec": metadata.env}


def _credits(provenance: list[dict[str, Any]]) -> dict[str, Any]:
    """Those of the Minari datasets that the data came from."""
    entries: dict[str, Any] = {}
    origins = [run for run in provenance if run.get("format") == "minari"]
    for name in (*_CREDITS, "requirements"):
        given = [run[name] for run in origins if name in run]
        texts = (text for one in given for text in (one if isinstance(one, list) else [one]))
        if unique := list(dict.fromkeys(map(str, texts))):
            is_list = name in ("author", "author_email", "requirements")
            entries[name] = unique if is_list else "\n".join(unique)
    return entries


def _unpacked(entry: Any) -> Any:
    """Spaces and specs are JSON inside the JSON, with bare `Infinity`, which Python accepts."""
    return json.loads(entry) if isinstance(entry, str) else entry


@contextmanager
def _optional(dataset: Dataset, name: str) -> Iterator[None]:
    """The steps can be read without any one entry."""
    try:
        yield
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(
            f"'{name}' in the metadata of {dataset.path} nests too deep. Correct that entry."
        ) from error
    except _MALFORMED as error:
        cause = cause_of(error).rstrip(".")
        message = f"The metadata's '{name}' was skipped: {cause}. Correct that entry."
        dataset.note(Problem("skipped_metadata", "warning", message, field=name))
