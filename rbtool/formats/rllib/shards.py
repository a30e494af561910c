"""RLlib's JSON Lines and Parquet files as batches of arrays, under RLlib's own names."""

import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rbtool.data import limits
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key, dotted
from rbtool.errors import InputError, one_line
from rbtool.formats.common.columns import require_equal_lengths
from rbtool.formats.files import damaged, first_bytes
from rbtool.formats.parquet import ParquetReader, batch_arrays, is_parquet
from rbtool.formats.rllib.packing import is_packed, unpack

Batch: TypeAlias = dict[Key, Array | None]
"""A column is None where its rows make no array."""

POLICY: Key = ("policy_batches",)
"""The name of the policy whose batch a row is from."""
END_FLAGS = ("dones", "terminateds", "truncateds")
ESSENTIAL = {"obs", "new_obs", "actions", "rewards", "eps_id", *END_FLAGS}
_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
_MOST_LINE_BYTES = 1 << 30
_MOST_STACKED_STEPS = 256


class _Record(NamedTuple):
    """A line or a row: one step, or a batch of them."""

    place: str
    content: dict[str, Any]
    size: int


def is_shard(path: Path) -> bool:
    if is_parquet(path):
        schema = ParquetReader(path).schema
        if schema.names == ["item"] and str(schema.types[0]).endswith("binary"):
            raise InputError(
                f"{path} holds serialised objects, such as RLlib's episodes, and no columns. "
                "Record the data again with output_write_episodes=False."
            )
        return _has_own_columns(schema.names)
    start = first_bytes(path, 256).lstrip()
    if not start.startswith(b"{"):
        return False
    if any(f'"{name}"'.encode() in start for name in _BATCH_TYPES):
        return True
    try:
        record = next(_json_records(path)).content
    except InputError:
        return False
    return record.get("type") in _BATCH_TYPES or _has_own_columns(record)


def read_shard(path: Path, allow_pickle: bool) -> Iterator[Batch]:
    if not is_parquet(path):
        yield from _join(_json_records(path), allow_pickle)
        return
    if is_parquet(path):
        row = 0
        for batch in ParquetReader(path).batches():
            first = batch.slice(0, 1).to_pylist()[0]
            if _is_batch(first) or any(map(is_packed, first.values())):
                size = batch.nbytes // len(batch)
                rows = enumerate(batch.to_pylist(), row)
                records = (_Record(f"row {number} of {path}", one, size) for number, one in rows)
                yield from _join(records, allow_pickle)
            else:
                yield batch_arrays(path, batch)
            row += len(batch)


def _has_own_columns(names: Collection[str]) -> bool:
    """A person's log may have the same names, but hardly `eps_id` with `new_obs`."""
    has_steps = all(name in names for name in ("obs", "new_obs", "actions", "rewards", "eps_id"))
    return has_steps and any(name in names for name in END_FLAGS)


def _json_records(path: Path) -> Iterator[_Record]:
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(_MOST_LINE_BYTES), b""), 1):
            if line.isspace():
                continue
            place = f"line {number} of {path}"
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", None) or one_line(error)
                raise damaged(path, f"line {number} is not JSON ({cause})") from error
            if not isinstance(record, dict):
                raise damaged(path, f"line {number} is not a JSON object")
            yield _Record(place, record, len(line))


def _join(records: Iterable[_Record], allow_pickle: bool) -> Iterator[Batch]:
    """Gather records that have the same columns."""
    held: dict[Key, list[Any] | None] = {}
    held_bytes = 0
    for place, record, size in _as_batches(records):
        for part in _by_policy(place, record):
            columns = _columns(place, part, allow_pickle)
            # Python's objects take several times the room of their text.
            if held and (columns.keys() != held.keys() or rows_per_chunk(2 * held_bytes) == 1):
                yield {key: _to_array(rows) for key, rows in held.items()}
                held, held_bytes = {}, 0
            for key, rows in columns.items():
                before = held.setdefault(key, [])
                if rows is None or before is None:
                    held[key] = None
                elif len(rows):
                    before.extend(rows)
                    held_bytes += len(rows) * getattr(rows[0], "nbytes", 0)
        held_bytes += size
    if held:
        yield {key: _to_array(rows) for key, rows in held.items()}


def _as_batches(records: Iterable[_Record]) -> Iterator[_Record]:
    """Stack runs of single steps, which would be slow to take apart one by one."""
    for names, run in itertools.groupby(records, _names_of_step):
        if names is None:
            yield from run
            continue
        for first in run:
            count = min(rows_per_chunk(2 * first.size), _MOST_STACKED_STEPS)
            steps = [first, *itertools.islice(run, count - 1)]  # noqa: B031
            columns = {name: [step.content[name] for step in steps] for name in names}
            size = sum(step.size for step in steps)
            yield _Record(f"the run of steps from {first.place}", columns, size)


def _names_of_step(record: _Record) -> list[str] | None:
    return None if _is_batch(record.content) else list(record.content)


def _by_policy(place: str, record: dict[str, Any]) -> list[dict[str, Any]]:
    batches = record.get(POLICY[0])
    if batches is None:
        return [record]
    if not isinstance(batches, dict) or not all(isinstance(b, dict) for b in batches.values()):
        raise damaged(f"The batch at {place}", f"'{POLICY[0]}' holds no batches")
    return [batch | {POLICY[0]: name} for name, batch in batches.items()]


def _is_batch(record: dict[str, Any]) -> bool:
    marker = record.get("eps_id", record.get("rewards"))
    return isinstance(marker, list) or is_packed(marker) or POLICY[0] in record


def _columns(place: str, record: dict[str, Any], allow_pickle: bool) -> dict[Key, Any]:
    """Each column's rows, or None for one that does not have a row for each step."""
    columns: dict[Key, Any] = {}

    def add(key: Key, rows: Any) -> None:
        limits.require_depth(place, len(key))
        if is_packed(rows):
            rows = unpack(place, rows, allow_pickle)
        elif isinstance(rows, list) and rows and is_packed(rows[0]):
            rows = [unpack(place, row, allow_pickle) if is_packed(row) else row for row in rows]
        rows = _as_lists(rows)
        if isinstance(rows, list) and rows and isinstance(rows[0], np.ndarray):
            rows = list(map(_as_lists, rows))
        if isinstance(rows, list) and rows and all(isinstance(row, dict) for row in rows):
            names = dict.fromkeys(name for row in rows for name in row)
            limits.require_field_count(place, len(columns) + len(names))
            rows = {name: [row.get(name) for row in rows] for name in names}
        if isinstance(rows, dict):
            for name, member in rows.items():
                add((*key, str(name)), member)
        else:
            columns[key] = rows if isinstance(rows, list) or np.ndim(rows) else None

    for name, value in record.items():
        if name not in ("type", *POLICY):
            add((name,), value)
    limits.require_field_count(place, len(columns))

    essential = [key for key in columns if key[0] in ESSENTIAL]
    lengths = {dotted(key): 0 if columns[key] is None else len(columns[key]) for key in essential}
    if not lengths:
        raise damaged(f"The batch at {place}", "it has no steps")
    require_equal_lengths(place, lengths)
    count = max(lengths.values())
    if POLICY[0] in record:
        columns[POLICY] = [record[POLICY[0]]] * count
    if not count:
        return {}
    return {
        key: None if rows is None or len(rows) != count else rows for key, rows in columns.items()
    }


def _as_lists(value: Any) -> Any:
    """An array of objects may hold numbers or dicts, which are read as JSON's are."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.hasobject else value


def _to_array(rows: list[Any] | None) -> Array | None:
    try:
        return None if rows is None else np.array(rows)
    except ValueError:
        return None
