"""Minari's metadata.json, to and from rbtool's metadata."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rbtool.data import values
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.expecting import cause_of
from rbtool.data.metadata import NAMES
from rbtool.data.spaces import leaf_spaces
from rbtool.errors import InputError
from rbtool.formats.minari.env_specs import read_env_spec, write_env_spec
from rbtool.formats.minari.spaces import may_be_jpeg, read_space, write_space
from rbtool.formats.writing import Export

_CREDITS = ("author", "author_email", "algorithm_name", "description", "code_permalink")
_ORIGIN = ("dataset_id", "minari_version", "requirements", "combined_datasets", *_CREDITS)
_SCORES = ("ref_min_score", "ref_max_score")
_OURS = "rbtool"
"""The key for what Minari has no place for. Minari ignores it."""
_MALFORMED = (AssertionError, AttributeError, LookupError, OverflowError, TypeError, ValueError)


def read_metadata(dataset: Dataset, entries: dict[str, Any]) -> int | None:
    """Fill the dataset's metadata, and give the time limit that its environment declares."""
    metadata, limit = dataset.metadata, None
    for name in ("observation_space", "action_space"):
        if entries.get(name) is not None:
            with _optional(dataset, name):
                setattr(metadata, name, read_space(_unpacked(entries[name]), dataset.path))
    if entries.get("env_spec") is not None:
        with _optional(dataset, "env_spec"):
            spec = _unpacked(entries["env_spec"])
            metadata.env = read_env_spec(spec)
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
    metadata.provenance.append({"format": "minari", **origin})
    return limit if limit and limit > 0 else None


def write_metadata(export: Export) -> tuple[dict[str, Any], list[str]]:
    """The entries of metadata.json, and a sentence on each thing that they lack."""
    metadata, losses = export.data.metadata, list[str]()
    both = {"observation_space": export.observation_space, "action_space": export.action_space}
    leaves = (leaf for space in both.values() for leaf in leaf_spaces(space).values())
    entries: dict[str, Any] = {
        "dataset_id": _dataset_id(export.name),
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
    if metadata.env:
        spec, lacking = write_env_spec(metadata.env)
        entries |= {"env_spec": spec} if spec else {}
        losses += lacking
    return entries, losses


def _dataset_id(name: str) -> str:
    name = re.sub(r"[^-\w]+", "-", name).strip("-") or "dataset"
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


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
