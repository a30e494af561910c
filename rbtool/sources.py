"""Opening whatever a user gives as data, as a `Dataset` with the schema applied.

A path leads to a saved buffer, to one of the formats in `formats.catalog`, or else to a log. Only
buffers and TensorDicts in memory need torch.
"""

import copy
import glob
import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.files import CONFIG_FILE, REPLAY_FOLDER, RUN_FILE, is_pattern
from rbtool.data.steps import DONE, EPISODE_ID, Array, Key
from rbtool.errors import InputError, nearest
from rbtool.formats.catalog import FORMATS, Format, recognise
from rbtool.formats.files import DataFiles, first_bytes
from rbtool.formats.hdf5 import is_hdf5
from rbtool.formats.memory import InMemory, from_columns, may_hold_episodes
from rbtool.formats.minari_metadata import local_dataset
from rbtool.formats.pickles import is_pickle
from rbtool.logs.repairs import RepairedDataset
from rbtool.logs.schema import Schema, load_schema, read_schema_file
from rbtool.options import Flag, entry_point
from rbtool.wording import counted

if TYPE_CHECKING:
    from rbtool.buffers.replay_buffer import ReplayBuffer
    from rbtool.logs.drafts import Proposal

logger = logging.getLogger(__name__)

_BARE_STEPS = {"observation", "action", "action_mask", "collector"}
_ROUND_LIMIT = 50
"""Only a multiple of this is taken for a time limit, since a task may just take 13 steps."""
_FEWEST_AT_LIMIT = 3
_JUST_SHORT = 5


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def open_source(
    source: Any, schema: Any = None, *, allow_pickle: bool = False, table_schema: Any = None
) -> Dataset:
    """Open a path, a `ReplayBuffer`, a DataFrame, a TensorDict or a dict of arrays.

    Args:
        source: A path may be a file, a folder, a glob pattern or the id of a local Minari dataset.
        schema: A schema file, or its content as a dict.
        table_schema: Stands in for `schema` if the source turns out to be a table.
    """
    rules = None if schema is None else load_schema(schema)
    table_rules = rules if schema is not None or table_schema is None else load_schema(table_schema)
    if is_path(source):
        path = Path(source).expanduser()
        _refuse_own_folders(path)
        with _explaining_os_errors(path):
            return _open_files(DataFiles(path, _matches(path), allow_pickle), rules, table_rules)
    if _is_table(source) or may_hold_episodes(source):
        from rbtool.logs.files import open_frame

        return open_frame(source, table_rules)
    return _repaired(_steps_in_memory(source), rules)


def open_joined(sources: Sequence[Any], schema: Any, *, allow_pickle: bool) -> list[Dataset]:
    """Open each source, but join the files of a log, or a dataset's shards, into one.

    Files that a shell's glob spelled out are then read as the quoted pattern would be.
    """
    groups: dict[object, list[Any]] = {}
    for number, source in enumerate(sources):
        may_be_part = len(sources) > 1 and is_path(source)
        kind = _kind_of_part(Path(source).expanduser()) if may_be_part else None
        groups.setdefault(kind or number, []).append(source)
    return [
        open_source(group[0], schema, allow_pickle=allow_pickle)
        if len(group) == 1
        else _open_parts([Path(one).expanduser() for one in group], schema, allow_pickle)
        for group in groups.values()
    ]


def propose_layout(sources: Sequence[Any], schema: Any) -> "Proposal | None":
    """Propose the keys that a schema lacks for the layout of a log's files, if they hold tables."""
    from rbtool.logs.files import propose_keys

    with suppress(InputError, OSError):  # Opening the log says what is wrong.
        rules = load_schema({} if schema is None else schema)
        if all(map(is_path, sources)):
            given = [Path(one).expanduser() for one in sources]
            files = DataFiles(given[0], [path for one in given for path in _matches(one)])
            _refuse_own_folders(files.name)
            is_log = not (files.path / MANIFEST_FILE).is_file() and not recognise(files)
            return propose_keys(files, rules) if is_log else None
        if _is_table(sources[0]):
            return propose_keys(sources[0], rules)
    return None


@entry_point
def load_dataset(source: Any, schema: Any = None, *, allow_pickle: Flag = False) -> "ReplayBuffer":
    """Load the rows of any data into a buffer that samples them uniformly.

    Args:
        source: A saved buffer, a file or folder of any supported format, or data in memory.
        schema: A schema file, or its content as a dict.
        allow_pickle: Read pickles, which can run any code.
    """
    from rbtool.buffers.datasets import to_buffer

    dataset = open_source(source, schema, allow_pickle=allow_pickle)
    return to_buffer(dataset, allow_pickle=allow_pickle)


def source_name(path: Path) -> str:
    """Return a name that opens the source from any folder. A Minari id stays as it is."""
    return str(path.absolute()) if path.exists() or is_pattern(path) else path.as_posix()


def schema_content(schema: Path | dict[str, Any]) -> dict[str, Any]:
    """Return a schema's keys, so that a run can keep those that it was trained with."""
    return schema if isinstance(schema, dict) else read_schema_file(schema)


def _open_files(files: DataFiles, schema: Schema | None, table_schema: Schema | None) -> Dataset:
    if len(files.paths) == 1 and (files.path / MANIFEST_FILE).is_file():
        return _repaired(SavedBuffer(files.path, allow_pickle=files.allow_pickle), schema)
    if recognised := recognise(files):
        format, dataset = recognised
        if format.may_merge_end_flags:
            schema = _with_time_limit(dataset, schema)
        return _repaired(dataset, schema)

    from rbtool.logs.files import open_tables

    if (log := open_tables(files.name, files.paths, table_schema)) is None:
        if all(path.is_file() and not path.stat().st_size for path in files.paths):
            raise InputError(f"{files.name} is empty. Export or copy it again.")
        raise InputError(
            f"{files.name} is not data that rbtool reads. Give a saved buffer; a log as CSV, "
            f"a workbook, Parquet, JSON Lines or npz; or data in one of these formats: "
            f"{', '.join(FORMATS)}."
        )
    return log


def _repaired(dataset: Dataset, schema: Schema | None) -> Dataset:
    return dataset if schema is None else RepairedDataset(dataset, schema)


def _matches(path: Path) -> list[Path]:
    """Return the files or folders that a path, a Minari id or a glob pattern stands for."""
    if path.exists():
        return [path]
    if (folder := local_dataset(path.as_posix())) is not None:
        return [folder]
    if matches := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207
        return [Path(match) for match in matches]
    if is_pattern(path):
        raise InputError(f"No file matches {path}. Check the pattern.")
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    raise InputError(f"{path} does not exist. {nearest(path.name, siblings, 'Check the path.')}")


@contextmanager
def _explaining_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror or error}. Check the path and "
            "its permissions."
        ) from error


def _kind_of_part(path: Path) -> Format | str | None:
    """Return the format that a file is a shard of, or "log" for a table.

    Returns None for a whole dataset, and for anything that is better refused when opened alone.
    """
    try:
        if not path.is_file() or is_hdf5(path) or is_pickle(path):
            return None
        recognised = recognise(DataFiles.at(path))
    except (InputError, OSError):
        return None
    if recognised is None:
        return "log"
    format, _ = recognised
    return format if format.has_shards else None


def _open_parts(paths: list[Path], schema: Any, allow_pickle: bool) -> Dataset:
    seen: set[Path] = set()
    for path in paths:
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice, and the files form one log. Name it once.")
        seen.add(path.resolve())
    name = Path(f"{paths[0]} and {counted(len(paths) - 1, 'more file')}")
    rules = None if schema is None else load_schema(schema)
    with _explaining_os_errors(name):
        dataset = _open_files(DataFiles(name, paths, allow_pickle), rules, rules)
    logger.info(
        f"{name} are read as one log, so episodes run on from file to file. To keep unrelated "
        "logs apart, give a folder or a quoted pattern for each."
    )
    return dataset


def _with_time_limit(dataset: Dataset, schema: Schema | None) -> Schema | None:
    """Add `time_limit` to the schema if episodes pile up at a round length that none exceeds.

    This is for data in which one flag covers both terminals and time limits.
    """
    rules = schema or Schema()
    is_settled = rules.time_limit or rules.terminated is False
    moves_ends = rules.shift_flags or rules.reset_rows
    if is_settled or moves_ends or not dataset.episodic:
        return schema
    lengths, finished = Counter[int](), set[int]()
    for steps in dataset.chunks():
        has_one_flag = any(note.kind == "ends_not_told_apart" for note in dataset.notes)
        if not has_one_flag or EPISODE_ID not in steps or steps[EPISODE_ID].ndim > 1:
            return schema
        lengths.update(steps[EPISODE_ID].tolist())
        finished.update(steps[EPISODE_ID][steps[DONE][:, 0]].tolist())

    limit = max(lengths.values(), default=0)
    counts = Counter(lengths[episode] for episode in finished)
    just_short = sum(counts[length] for length in range(limit - _JUST_SHORT, limit))
    if limit % _ROUND_LIMIT or counts[limit] < _FEWEST_AT_LIMIT or counts[limit] <= just_short:
        return schema
    if rules.ends == "terminal":
        # The key has kept those ends terminal. It has more to do only if an episode is unfinished.
        return rules if len(finished) < len(lengths) else replace(rules, ends=None)
    message = (
        f"One flag covers terminals and time limits. Since {counted(counts[limit], 'episode')} "
        f"ended at exactly {limit:,} steps and none is longer, that was taken as a time limit. If "
        "the task itself ends there, put `ends: terminal` in a schema."
    )
    dataset.note(Problem("inferred_time_limit", "info", message))
    return replace(rules, time_limit=limit)


def _refuse_own_folders(folder: Path) -> None:
    """Refuse a run, or a folder of runs or buffers, whose JSON files would be read as logs."""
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
    """Tell whether a JSON file is rbtool's, which start with the name of their format."""
    return b'"rbtool-' in first_bytes(file, 100)


def _is_table(source: Any) -> bool:
    """Tell whether it is a DataFrame, or a dict of a log's columns rather than of steps."""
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

    # Both of these are copied into a buffer of tensors, which can give its rows in chunks.
    if isinstance(source, TensorDictBase):
        rows, source = source, ReplayBuffer(storage=LazyTensorStorage(), seed=0)
        source.extend(rows if "time" in rows.names else rows.reshape(-1))
    elif isinstance(source, ReplayBuffer) and source.storage.holds_items and len(source):
        state, source = source.state_dict(), ReplayBuffer(storage=LazyTensorStorage(), seed=0)
        source.load_state_dict(state)
    if isinstance(source, ReplayBuffer):
        dataset = InMemory(source.storage.chunks, copy.deepcopy(source.metadata))
        dataset.episodic = source.storage.episodic
        return dataset
    if isinstance(source, Mapping):
        return from_columns(dict(_flattened(source, ())))
    if isinstance(source, ReplayBufferEnsemble):
        raise InputError(
            "An ensemble is not one dataset. Pass its buffers, as in data=ensemble.members. To "
            "train, give their shares of a batch as train.data_weights."
        )
    raise InputError(
        f"Data is a path, a ReplayBuffer, a DataFrame, a TensorDict or a dict of arrays, "
        f"not a {type(source).__name__}."
    )


def _flattened(fields: Mapping[Any, Any], prefix: Key) -> Iterator[tuple[Key, Array]]:
    from rbtool.buffers.tensors import to_host

    for name, value in fields.items():
        key = (*prefix, *(name if isinstance(name, tuple) else str(name).split(".")))
        if isinstance(value, Mapping):
            yield from _flattened(value, key)
        else:
            rows = to_host(value) if hasattr(value, "detach") else np.asarray(value)
            yield key, rows.astype(object) if rows.dtype.kind in "US" else rows
