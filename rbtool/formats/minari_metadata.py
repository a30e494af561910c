"""What a Minari dataset says about itself, to and from rbtool's metadata.

This file has the entries of metadata.json, then the spaces and the environment specs among them,
and last the ids that say where Minari keeps a dataset. Nothing that a spec names is imported.
"""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rbtool.data import limits, values
from rbtool.data.damage import DECODING_ERRORS, cause_of
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.metadata import NAMES, EnvRecipe, Metadata
from rbtool.data.spaces import Space, leaf_spaces, space_from_json, space_to_json
from rbtool.errors import InputError
from rbtool.formats.export import Export

DATA_FOLDER = "data"
METADATA_FILE = "metadata.json"
_NAMESPACE_FILE = "namespace_metadata.json"
_DATASET_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")

_LIMIT = "max_episode_steps"
_NO_LIMIT = -1
_WRAPPERS = "gymnasium.wrappers"
_CREDITS = ("author", "author_email", "algorithm_name", "description", "code_permalink")
_ORIGIN = ("dataset_id", "minari_version", "requirements", "combined_datasets", *_CREDITS)
_SCORES = ("ref_min_score", "ref_max_score")
_ENV_SPECS = ("env_spec", "eval_env_spec")
_OURS = "rbtool"
"""The key for what Minari has no place for. Minari ignores it."""


def read_metadata(dataset: Dataset, entries: dict[str, Any]) -> int | None:
    """Fill the dataset's metadata, and return the time limit that its environment declares.

    The environment is the one to evaluate in, as from `recover_environment(eval_env=True)`.
    """
    metadata, limit = dataset.metadata, None
    for name in ("observation_space", "action_space"):
        if entries.get(name) is not None:
            with _skipped_if_malformed(dataset, name):
                setattr(metadata, name, _read_space(_decode_entry(entries[name]), dataset.path))
    recipes = {}
    for name in _ENV_SPECS:
        if entries.get(name) is not None:
            # The collecting environment never stands in for a malformed evaluation environment.
            metadata.env = limit = None
            with _skipped_if_malformed(dataset, name):
                spec = _decode_entry(entries[name])
                metadata.env = recipes[name] = _read_env_spec(spec)
                limit = int(spec.get("max_episode_steps") or 0)
    if all(entries.get(name) is not None for name in _SCORES):
        with _skipped_if_malformed(dataset, "ref_min_score"):
            low, high = (float(entries[name]) for name in _SCORES)
            if not -math.inf < low < high < math.inf:
                raise ValueError("it is not a number below 'ref_max_score'")
            metadata.reference_scores = [low, high]
    with _skipped_if_malformed(dataset, _OURS):
        ours = entries.get(_OURS, {})
        named = Metadata.of_names(ours)
        named.to_json()  # This refuses names and labels of the wrong types.
        for name in (*NAMES, "clock"):
            setattr(metadata, name, getattr(named, name))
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
    """Return the entries of metadata.json, and a sentence on each thing that they lack."""
    metadata, losses = export.data.metadata, list[str]()
    both = {"observation_space": export.observation_space, "action_space": export.action_space}
    leaves = (leaf for space in both.values() for leaf in leaf_spaces(space).values())
    entries: dict[str, Any] = {
        "dataset_id": dataset_id,
        "total_episodes": len(export.lengths),
        "total_steps": int(export.lengths.sum()),
        "data_format": "hdf5",
        # Minari reads only the versions that it knows, and 0.5.3 takes every image for a JPEG.
        "minari_version": "0.5.4" if any(map(may_be_jpeg, leaves)) else "0.5.0",
        "jpeg_encoding": False,
        **{name: json.dumps(_write_space(space)) for name, space in both.items()},
        **_credits(metadata.provenance),
        _OURS: metadata.names()
        | {"clock": metadata.clock, "provenance": values.to_json(metadata.provenance)},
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
        spec, lacking = _write_env_spec(recipe)
        entries |= {name: spec} if spec else {}
        losses += lacking
    return entries, list(dict.fromkeys(losses))


def _environments(metadata: Metadata) -> dict[str, EnvRecipe]:
    """Return the environments to record. Data that came from Minari with two keeps both."""
    if metadata.env is None:
        return {}
    evaluated = metadata.env.to_json()
    for run in metadata.provenance:
        if run.get("format") == "minari" and run.get("eval_env_spec") == evaluated:
            return {name: EnvRecipe.from_json(run.get(name)) for name in _ENV_SPECS}
    return {"env_spec": metadata.env}


def _credits(provenance: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the authors and other credits of the Minari datasets that the data came from."""
    entries: dict[str, Any] = {}
    origins = [run for run in provenance if run.get("format") == "minari"]
    for name in (*_CREDITS, "requirements"):
        given = [run[name] for run in origins if name in run]
        texts = (text for one in given for text in (one if isinstance(one, list) else [one]))
        if unique := list(dict.fromkeys(map(str, texts))):
            is_list = name in ("author", "author_email", "requirements")
            entries[name] = unique if is_list else "\n".join(unique)
    return entries


def _decode_entry(entry: Any) -> Any:
    """Decode a space or a spec, which is stored as JSON text inside the JSON."""
    return json.loads(entry) if isinstance(entry, str) else entry


@contextmanager
def _skipped_if_malformed(dataset: Dataset, name: str) -> Iterator[None]:
    """Turn a malformed entry into a note, since the steps can be read without it."""
    try:
        yield
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(
            f"'{name}' in the metadata of {dataset.path} nests too deep. Correct that entry."
        ) from error
    except DECODING_ERRORS as error:
        cause = cause_of(error).rstrip(".")
        message = f"The metadata's '{name}' was skipped: {cause}. Correct that entry."
        dataset.note(Problem("skipped_metadata", "warning", message, field=name))


def _read_space(entry: Any, source: object) -> Space:
    """Return the space that an entry describes, or raise one of `DECODING_ERRORS`."""
    count = 0

    def read(entry: Any, depth: int) -> Space:
        nonlocal count
        limits.require_depth(source, depth)
        limits.require_field_count(source, count := count + 1)
        match entry["type"]:
            case "Dict":
                # Pairs keep the file's order, which is the environment's.
                members = dict(entry["subspaces"]).items()
                return spaces.Dict([(name, read(member, depth + 1)) for name, member in members])
            case "Tuple":
                return spaces.Tuple([read(member, depth + 1) for member in entry["subspaces"]])
            case "Box":
                return _read_box(entry, source)
            case "Discrete":
                return space_from_json({"dtype": "int64", "start": 0} | entry)
            case "MultiDiscrete":
                return space_from_json({"dtype": "int64", "start": None} | entry)
            case "MultiBinary" | "Text":
                return space_from_json(entry)
        raise ValueError(f"Minari has no space of type {entry['type']!r}")

    return read(entry, 0)


def _write_space(space: Space) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            members = {name: _write_space(member) for name, member in space.spaces.items()}
            return {"type": "Dict", "subspaces": members}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [_write_space(member) for member in space]}
        case spaces.Box():
            return space_to_json(space) | {"low": space.low.tolist(), "high": space.high.tolist()}
        case spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary() | spaces.Text():
            return space_to_json(space)
    raise InputError(
        f"Minari cannot hold a {type(space).__name__} space. Drop that field, or convert to an "
        "rbtool buffer."
    )


def may_be_jpeg(space: Space | None) -> bool:
    """Tell whether Minari stores a space's values as JPEG, unless the metadata says not to."""
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and len(space.shape) in (2, 3)
        and min(space.shape[:2]) >= 32
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def _read_box(entry: Any, source: object) -> Space:
    shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
    limits.require_size(source, "a Box space", (1, *shape), dtype.itemsize)
    low, high = (np.broadcast_to(np.array(entry[end], dtype), shape) for end in ("low", "high"))
    return spaces.Box(low.copy(), high.copy(), shape, dtype.type)


def _read_env_spec(spec: Any) -> EnvRecipe:
    """Return a recipe with only what differs from the registered environment's defaults."""
    known = gymnasium.registry.get(spec["id"])
    defaults = json.loads(json.dumps(known.kwargs, default=repr)) if known else {}
    kwargs = {
        name: value
        for name, value in dict(spec.get("kwargs") or {}).items()
        if name != "render_mode" or value == "rgb_array"
        if name not in defaults or value != defaults[name]
    }
    if _LIMIT in spec and spec[_LIMIT] != (known.max_episode_steps if known else None):
        kwargs[_LIMIT] = _NO_LIMIT if spec[_LIMIT] is None else int(spec[_LIMIT])
    wrappers = [
        dict(wrapper["kwargs"] or {}) | {"_target_": _wrapper_target(str(wrapper["entry_point"]))}
        for wrapper in spec.get("additional_wrappers") or ()
    ]
    return EnvRecipe(str(spec["id"]), kwargs, wrappers)


def _write_env_spec(recipe: EnvRecipe) -> tuple[str | None, list[str]]:
    """Return the spec's JSON, if there can be one, and a sentence on each thing that it lacks."""
    if recipe.vector:
        return None, [f"Minari cannot name a vector environment, so {recipe} was left out."]
    name = recipe.id.rpartition(":")[2]
    known = gymnasium.registry.get(name)
    entry_point = known.entry_point if known and isinstance(known.entry_point, str) else None
    kwargs = (known.kwargs if known else {}) | recipe.kwargs
    limit = kwargs.pop(_LIMIT, known.max_episode_steps if known else None)
    spec = {
        "id": name,
        "entry_point": entry_point,
        _LIMIT: None if limit == _NO_LIMIT else limit,
        "kwargs": kwargs,
        "additional_wrappers": [_wrapper_spec(wrapper) for wrapper in recipe.wrappers],
    }
    try:
        gymnasium.envs.registration.parse_env_id(name)
        text = json.dumps(spec)
    except (TypeError, gymnasium.error.Error):
        return None, [f"The environment {recipe.id} has no spec in plain JSON, and was left out."]
    if entry_point is None:
        return text, [
            f"Gymnasium knows no entry point for {name}, so Minari records its id and arguments "
            "but cannot recover the environment."
        ]
    return text, []


def _wrapper_target(entry_point: str) -> str:
    """Return a wrapper's `_target_`. Gymnasium's own wrappers go by their public names."""
    module, _, name = entry_point.partition(":")
    is_own = module == _WRAPPERS or module.startswith(f"{_WRAPPERS}.")
    return f"{_WRAPPERS}.{name}" if is_own else entry_point


def _wrapper_spec(wrapper: dict[str, Any]) -> dict[str, Any]:
    target = str(wrapper.get("_target_"))
    module, _, name = target.rpartition(":" if ":" in target else ".")
    kwargs = {key: value for key, value in wrapper.items() if key != "_target_"}
    return {"name": name, "entry_point": f"{module}:{name}", "kwargs": kwargs}


def local_dataset(dataset_id: str) -> Path | None:
    """Return the folder in which Minari would find the dataset, if it is there."""
    if not _DATASET_ID.fullmatch(dataset_id):
        return None
    folder = _datasets_root() / dataset_id
    return folder if (folder / DATA_FOLDER).is_dir() else None


def dataset_id_at(folder: Path) -> str:
    """Return the id for a new dataset. Under Minari's root, the id must be the path from there.

    A single folder whose path is no id makes Minari fail to list any dataset, so it is refused.
    """
    name = _as_id_part(folder.name)
    name = name if _DATASET_ID.fullmatch(name) else f"{name}-v0"
    place = _place_under_root(folder)
    if place is None:
        return name
    # Minari takes a folder that holds "data" for a dataset, and wants two letters in a namespace.
    parts = ["datasets" if part == DATA_FOLDER else _as_id_part(part) for part in place.parts[:-1]]
    if len("/".join(parts)) == 1:
        parts[0] += "_"
    dataset_id = "/".join([*parts, name])
    if dataset_id != place.as_posix():
        raise InputError(
            f"{folder} is among Minari's datasets, where a folder's path is its id, and Minari "
            f"cannot list '{place.as_posix()}'. Write to {_datasets_root() / dataset_id} instead."
        )
    return dataset_id


def create_namespaces(dataset_id: str) -> None:
    """Mark the folders above a dataset as Minari does, so that it lists them as namespaces."""
    for namespace in Path(dataset_id).parents[:-1]:
        if not (marker := _datasets_root() / namespace / _NAMESPACE_FILE).exists():
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text("{}", encoding="utf-8")


def _datasets_root() -> Path:
    root = os.environ.get("MINARI_DATASETS_PATH")
    return Path(root) if root else Path.home() / ".minari" / "datasets"


def _place_under_root(folder: Path) -> Path | None:
    """Return the path from Minari's root, if any. The root or a namespace may be a link."""
    for spelled in (os.path.abspath, os.path.realpath):
        root, path = Path(spelled(_datasets_root())), Path(spelled(folder))
        if path.is_relative_to(root):
            return path.relative_to(root)
    return None


def _as_id_part(name: str) -> str:
    return "-".join(re.findall(r"[-\w]+", name)) or "dataset"
