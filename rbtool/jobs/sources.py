"""Opening and reading whatever a user gives as data. Paths need no torch."""

import copy
import glob
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.analysis.inspection import summarize
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset, Fingerprint
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import CONFIG_FILE, REPLAY_FOLDER, RUN_FILE
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError
from rbtool.formats.detection import open_dataset
from rbtool.jobs.progress import Progress
from rbtool.logs.arrays import InMemory, from_columns, may_hold_episodes
from rbtool.logs.schema import apply_schema, load_schema

_BARE_STEPS = {"observation", "action", "action_mask", "collector"}


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def open_source(
    source: Any, schema: Any = None, *, allow_pickle: bool = False, table_schema: Any = None
) -> Dataset:
    """A path, a `ReplayBuffer`, a DataFrame, a TensorDict or a dict of arrays.

    Args:
        schema: A schema file, or its content as a dict.
        table_schema: Stands in for `schema` if the source turns out to be a table.
    """
    rules = None if schema is None else load_schema(schema)
    table_rules = rules if schema is not None or table_schema is None else load_schema(table_schema)
    if is_path(source):
        _refuse_own_folders(Path(source).expanduser())
        return open_dataset(source, rules, table_rules, allow_pickle=allow_pickle)
    if _is_table(source) or may_hold_episodes(source):
        from rbtool.logs.opening import open_frame

        return open_frame(source, table_rules)
    dataset = _steps_in_memory(source)
    return dataset if rules is None else apply_schema(dataset, rules)


def summarize_with_progress(dataset: Dataset, *, checksums: bool) -> Summary:
    with Progress("Reading", None, "steps") as progress:
        return summarize(
            dataset,
            checksums=checksums,
            on_chunk=lambda chunk: progress.update(chunk.first_row + len(chunk)),
        )


def source_name(path: Path) -> str:
    """As it can be opened again from any folder. A Minari id is no path, and stays as it is."""
    is_path = path.exists() or glob.escape(str(path)) != str(path)
    return str(path.absolute()) if is_path else path.as_posix()


def schema_content(schema: Path | dict[str, Any]) -> dict[str, Any]:
    """So that a run keeps the schema that it was trained with."""
    from rbtool.logs.yaml_files import read_schema_file

    return schema if isinstance(schema, dict) else read_schema_file(schema)


def first_release_schema(
    sources: Sequence[Any], schema: dict[str, Any], fingerprints: list[str]
) -> dict[str, Any] | None:
    """Find a schema under which logs give the steps that a run of release 0.1.0 was trained on.

    That release took each row as a step, took a point for the decimal mark, and recognised fewer
    columns. Returns None if the sources are not logs, or if no such keys give those steps.
    """
    time = schema.get("time") or {}
    by_row = {"every": "row", **(time if isinstance(time, dict) else {"column": time})}
    for keys in _subsets([("time", by_row), ("decimal", schema.get("decimal", "."))]):
        stated = schema | dict(keys)
        if not (logs := _open_logs(sources, stated)):
            continue
        guessed = dict.fromkeys(
            tuple(_as_list(columns))
            for log in logs
            for role, columns in (log.inferred_schema() or {}).items()
            if role in ("step", "next_observation", "episode") and role not in schema
        )
        for groups in _subsets(list(guessed)):
            ignored = [*_as_list(schema.get("ignore") or []), *itertools.chain(*groups)]
            candidate = stated | {"ignore": ignored} if groups else stated
            reread = _open_logs(sources, candidate) if groups else logs
            if list(map(_fingerprint, reread)) == fingerprints:
                return candidate
    return None


def _subsets(members: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """Yield every subset, the smallest first."""
    for size in range(len(members) + 1):
        yield from itertools.combinations(members, size)


def _as_list(names: Any) -> list[Any]:
    return list(names) if isinstance(names, list | tuple) else [names]


def _open_logs(sources: Sequence[Any], schema: dict[str, Any]) -> list[Dataset]:
    """Open the sources, or return none if one is refused or none is a log."""
    try:
        datasets = [open_source(source, schema or None) for source in sources]
    except InputError:
        return []
    return datasets if any(one.inferred_schema() for one in datasets) else []


def _fingerprint(dataset: Dataset) -> str:
    fingerprint = Fingerprint()
    summarize(dataset, thorough=False, on_chunk=lambda chunk: fingerprint.update(chunk.steps))
    return str(fingerprint)


def _refuse_own_folders(folder: Path) -> None:
    """A run, or a folder of runs or buffers. Their JSON files would be read as logs."""
    try:
        if (folder / MANIFEST_FILE).exists():
            return
        is_run, has_steps = _is_run(folder), (folder / REPLAY_FOLDER / MANIFEST_FILE).exists()
        inner = sorted(file.parent for file in folder.glob(f"*/{MANIFEST_FILE}") if _is_own(file))
        has_runs = any(_is_run(file.parent) for file in folder.glob(f"*/{RUN_FILE}"))
    except OSError:  # Opening it says what is wrong.
        return
    if is_run:
        fix = f"Give the data that its {CONFIG_FILE} names."
        if has_steps:
            fix = f"The steps that it collected are in {folder / REPLAY_FOLDER}."
        raise InputError(f"{folder} is a training run, not data. {fix}")
    if inner:
        raise InputError(
            f"{folder} holds buffers, and is none itself. Name one, such as {inner[0]}."
        )
    if has_runs:
        raise InputError(f"{folder} holds training runs, not data. Give the data that they name.")


def _is_run(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() and _is_own(folder / RUN_FILE)


def _is_own(file: Path) -> bool:
    """rbtool's JSON files start with their format."""
    if not file.is_file():
        return False
    with file.open("rb") as content:
        return b'"rbtool-' in content.read(100)


def _is_table(source: Any) -> bool:
    """Whether it is a DataFrame, or a dict of a log's columns rather than of the step layout."""
    if not isinstance(source, dict):
        return hasattr(source, "columns") and not hasattr(source, "batch_size")
    roots = {name[0] if isinstance(name, tuple) else str(name).split(".")[0] for name in source}
    is_nested = any(isinstance(value, Mapping) for value in source.values())
    return not is_nested and "next" not in roots and not roots <= _BARE_STEPS


def _steps_in_memory(source: Any) -> Dataset:
    from tensordict import TensorDictBase

    from rbtool.buffers.ensemble import ReplayBufferEnsemble
    from rbtool.buffers.replay_buffer import ReplayBuffer
    from rbtool.buffers.storages.tensor import LazyTensorStorage

    if isinstance(source, TensorDictBase) or (
        isinstance(source, ReplayBuffer) and source.storage.holds_items and len(source)
    ):
        rows, source = source, ReplayBuffer(storage=LazyTensorStorage(), seed=0)
        if isinstance(rows, ReplayBuffer):
            source.load_state_dict(rows.state_dict())
        else:
            source.extend(rows if "time" in rows.names else rows.reshape(-1))
    if isinstance(source, ReplayBuffer):
        dataset = InMemory(source.storage.chunks, copy.deepcopy(source.metadata))
        dataset.episodic = source.storage.episodic
        return dataset
    if isinstance(source, Mapping):
        return from_columns(dict(_columns(source, ())))
    if isinstance(source, ReplayBufferEnsemble):
        raise InputError(
            "An ensemble is not one dataset. Pass its buffers, as in data=ensemble.members. To "
            "train, give their shares of a batch as train.data_weights."
        )
    raise InputError(
        f"Data is a path, a ReplayBuffer, a DataFrame, a TensorDict or a dict of arrays, "
        f"not a {type(source).__name__}."
    )


def _columns(fields: Mapping[Any, Any], prefix: Key) -> Iterator[tuple[Key, Array]]:
    from rbtool.buffers.tensors import to_host

    for name, value in fields.items():
        key = (*prefix, *(name if isinstance(name, tuple) else str(name).split(".")))
        if isinstance(value, Mapping):
            yield from _columns(value, key)
        else:
            rows = to_host(value) if hasattr(value, "detach") else np.asarray(value)
            yield key, rows.astype(object) if rows.dtype.kind in "US" else rows
