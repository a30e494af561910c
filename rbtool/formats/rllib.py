"""RLlib's offline data: JSON Lines or Parquet, in shards that may cut through episodes.

This file goes from the dataset down to its bytes. `Rllib` turns batches into steps, a batch is
gathered from a shard's records, and a record's columns may be packed pickles.
"""

import base64
import itertools
import json
import math
import pickle
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.data import limits
from rbtool.data.dataset import Dataset, Problem, rows_per_chunk
from rbtool.data.episodes import EpisodeTracker
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import (
    ACTION,
    DONE,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    Layout,
    Steps,
    dotted,
)
from rbtool.errors import InputError, one_line
from rbtool.formats.chunks import (
    RESERVED_NAMES,
    complete_flags,
    even_chunks,
    paired_chunks,
    rows_differ,
)
from rbtool.formats.columns import as_flags, as_rewards, equal_length, one_per_step
from rbtool.formats.files import DataFiles, damaged, first_bytes, in_number_order
from rbtool.formats.notes import ends_not_told_apart, origin, skipped_fields
from rbtool.formats.parquet import ParquetReader, batch_arrays, import_pyarrow, is_parquet
from rbtool.formats.pickles import NotPlainPickleError, load_plain
from rbtool.wording import argument, quoted_list

_RllibBatch: TypeAlias = dict[Key, Array | None]
"""A batch of steps under RLlib's own names. A column is None where its rows make no array."""

_POLICY: Key = ("policy_batches",)
"""The column that names the policy whose batch a row is from."""
_LABELS: tuple[Key, ...] = (("eps_id",), ("agent_index",), ("agent_id",), _POLICY)
"""The columns that together tell one agent's episode from all others."""
_FIELDS = {"obs": OBSERVATION, "new_obs": NEXT_OBSERVATION, "actions": ACTION, "rewards": REWARD}
_FLAGS = {"dones": DONE, "terminateds": TERMINATED, "truncateds": TRUNCATED}
_ESSENTIAL = {*_FIELDS, *_FLAGS, "eps_id"}
_NOT_FIELDS = {*_LABELS, ("module_id",), ("type",)}
_BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
_LZ4_MARK_IN_BASE64 = "BCJNG"

MOST_UNPACKED_BYTES = 2 << 30
_MOST_LINE_BYTES = 1 << 30
_MOST_STACKED_STEPS = 256
_FILES_TRIED = 8
_FOLDER_DEPTH = 3
_ROUNDING = 1e-5
_MOST_N_STEP, _FEWEST_N_STEP_ROWS = 10, 10

_UNKNOWN_BOUNDS = Problem(
    "unknown_action_units",
    "error",
    "RLlib stores continuous actions scaled to [-1, 1], and does not record their bounds. Give "
    "the environment's bounds in a schema, as in `action: {low: -2, high: 2}`, or train with "
    "env.id=ID. If the actions are in the environment's units already, put "
    "`normalized_actions: false` in a schema.",
    field=dotted(ACTION),
)
_RESCALED = Problem(
    "rescaled_actions",
    "info",
    "RLlib stores actions scaled to [-1, 1], so they were scaled back to the action space's "
    "bounds and clipped, as RLlib does.",
    field=dotted(ACTION),
)


def open_rllib(files: DataFiles) -> Dataset | None:
    """Open shards, or folders of them."""
    if not any(map(_is_shard, itertools.islice(_walk(files.paths), _FILES_TRIED))):
        return None
    return Rllib(files.name, list(_walk(files.paths)), files.allow_pickle)


class Rllib(Dataset):
    """RLlib's shards, with their continuous actions restored to what the environment was given.

    RLlib records the policy's own output. With `normalize_actions=True`, its default, it then
    maps [-1, 1] to the action space's bounds and clips. Otherwise the output is in the
    environment's units. A file holds neither that setting nor the bounds.
    """

    format = "rllib"

    def __init__(self, source: Path, files: list[Path], allow_pickle: bool) -> None:
        self._shards, self._allow_pickle = list(filter(_is_shard, files)), allow_pickle
        entry = origin(self.format, source, files=len(self._shards))
        super().__init__(source, Metadata(provenance=[entry]))
        self._action_spaces: dict[Key, Space] | None = None
        self._normalized: bool | None = None
        self._largest_actions: dict[Key, float] = {}
        """The magnitude that each part of the action reaches, found with the layout."""
        if others := sorted(set(files) - set(self._shards)):
            message = f"Skipped {quoted_list(file.name for file in others)}: not RLlib data."
            suffixes = {shard.suffix for shard in self._shards}
            may_be_damaged = any(file.suffix in suffixes for file in others)
            self.note(Problem("skipped_files", "warning" if may_be_damaged else "info", message))

    def use_action_space(self, space: Space) -> None:
        self._action_spaces = leaf_spaces(space, ACTION)

    def declare_normalized_actions(self, normalized: bool) -> None:
        self._normalized = normalized

    def chunks(self) -> Iterator[Steps]:
        chunks = even_chunks(self._steps())
        has_successors = any(key[0] == "new_obs" for key in self._layout)
        return chunks if has_successors else paired_chunks(chunks)

    def _steps(self) -> Iterator[Steps]:
        episodes, row, boxes = EpisodeTracker(), 0, self._action_boxes()
        for shard, batch in self._batches():
            columns = {key: rows for key, rows in batch.items() if rows is not None}
            steps = {
                _FIELDS.get(key[0], key[:1]) + key[1:]: columns[key].astype(dtype, copy=False)
                for key, (dtype, _) in self._layout.items()
            }
            for key, box in boxes.items():
                steps[key] = _as_taken(steps[key], box)
            if REWARD in steps:
                steps[REWARD] = as_rewards(shard, "rewards", steps[REWARD])
            flags = {
                key: as_flags(self.path, name, columns[name,], row)
                for name, key in _FLAGS.items()
                if (name,) in columns
            }
            if list(flags) == [DONE]:
                self.note(ends_not_told_apart("dones"))
            steps |= complete_flags(flags)
            pieces = episodes.split(_episode_names(shard, columns), steps[DONE][:, 0])
            steps[EPISODE_ID] = pieces.episode_of_each_row
            row += len(steps[DONE])
            yield steps

    def _action_boxes(self) -> dict[Key, spaces.Box]:
        """Return the spaces to map the continuous actions into, and note if that is impossible."""
        self.notes = [note for note in self.notes if note.field != dotted(ACTION)]
        continuous = {
            ACTION + key[1:]: (math.prod(shape), self._largest_actions[key])
            for key, (dtype, shape) in self._layout.items()
            if key[0] == "actions" and dtype.kind == "f"
        }
        if self._action_spaces is None:
            if continuous and self._normalized is not False:
                self.note(_UNKNOWN_BOUNDS)
            return {}
        boxes = {}
        for key, (size, largest) in continuous.items():
            box = self._action_spaces.get(key)
            # Whoever gave a space that does not fit the actions reports that.
            if not (isinstance(box, spaces.Box) and box.low.size == size):
                continue
            if self._normalized is False or not box.is_bounded():
                continue
            is_scaled = ((box.low != -1) | (box.high != 1)).any()
            if is_scaled and self._normalized is None and largest > 1 + _ROUNDING:
                self.note(_unknown_units(largest))
                return {}
            if is_scaled:
                self.note(_RESCALED)
            boxes[key] = box
        return boxes

    def _batches(self) -> Iterator[tuple[Path, _RllibBatch]]:
        for shard in self._shards:
            for batch in _read_shard(shard, self._allow_pickle):
                yield shard, batch

    @cached_property
    def _layout(self) -> Layout:
        """The columns that every batch has. JSON declares none, so this reads all shards once."""
        shared: Layout | None = None
        seen: dict[Key, None] = {}
        for shard, batch in self._batches():
            layout = _fields_of(shard, batch)
            for key, rows in batch.items():
                if key[0] == "actions" and rows is not None:
                    before = self._largest_actions.get(key, 0.0)
                    magnitudes = np.abs(rows, dtype=float)
                    self._largest_actions[key] = np.nanmax(magnitudes, initial=before)
            if shared is None and (n_step := _n_step_of(batch)) > 1:
                self.note(_rewritten_steps(n_step))
            seen |= dict.fromkeys(key for key in batch if key[0] not in _ESSENTIAL)
            limits.require_field_count(self.path, len(seen))
            shared = layout if shared is None else _common_fields(shard, shared, layout)
        shared = shared or {}
        if skipped := [dotted(key) for key in seen if key not in shared and key not in _NOT_FIELDS]:
            self.note(skipped_fields(skipped, "not numbers of one shape in every step"))
        return shared


def _unknown_units(largest: float) -> Problem:
    message = (
        f"RLlib stores continuous actions scaled to [-1, 1], but these reach {largest:.3g}, and "
        "the file does not say why. If they are unclipped samples, as PPO records by default, put "
        "`normalized_actions: true` in a schema. If they are in the environment's units, because "
        "they were written by hand or with normalize_actions=False, put "
        "`normalized_actions: false`."
    )
    return Problem("unknown_action_units", "error", message, field=dotted(ACTION))


def _n_step_of(batch: _RllibBatch) -> int:
    """Return how many rows of the same episode each successor is ahead of its observation."""
    seen, successors = batch.get(("obs",)), batch.get(("new_obs",))
    if seen is None or successors is None or seen.shape != successors.shape:
        return 1
    labels = [rows for key in _LABELS if (rows := batch.get(key)) is not None]
    starts = np.zeros(len(seen), bool)
    for rows in labels:
        starts[1:] |= rows_differ(rows[:-1], rows[1:])
    runs = np.cumsum(starts)
    for ahead in range(1, _MOST_N_STEP + 1):
        inside = runs[:-ahead] == runs[ahead:]
        matches = inside & ~rows_differ(successors[:-ahead], seen[ahead:])
        if inside.sum() >= _FEWEST_N_STEP_ROWS and 2 * matches.sum() > inside.sum():
            return ahead
    return 1


def _rewritten_steps(n_step: int) -> Problem:
    message = (
        f"Each 'new_obs' is {n_step} steps ahead, as RLlib records with n_step={n_step}. It also "
        "sums the rewards, so the single steps are lost. Record the data with n_step=1, or train "
        "on this with agent=bc."
    )
    return Problem("multi_step_rows", "error", message, field=dotted(NEXT_OBSERVATION))


def _as_taken(stored: Array, box: spaces.Box) -> Array:
    """Return the actions that the environment was given, as RLlib's `unsquash_action` does."""
    low, high = (bound.astype(float).reshape(stored.shape[1:]) for bound in (box.low, box.high))
    taken = np.clip(low + (stored + 1.0) * (high - low) / 2, low, high)
    return np.asarray(taken, box.dtype if box.low.dtype.kind == "f" else stored.dtype)


def _episode_names(shard: Path, columns: Steps) -> Array | None:
    """Return one text for each row that is made from its labels, or None if it has none."""
    labels = [
        one_per_step(shard, key[0], columns[key]).tolist() for key in _LABELS if key in columns
    ]
    if not labels:
        return None
    return np.array(["\n".join(map(str, parts)) for parts in zip(*labels, strict=True)], object)


def _fields_of(shard: Path, batch: _RllibBatch) -> Layout:
    """Return the columns of a batch that can be fields, and refuse it if it lacks a vital one."""
    names = {key[0] for key in batch}
    for needed in (("obs",), ("actions",), tuple(_FLAGS)):
        if names.isdisjoint(needed):
            raise InputError(f"{shard} has steps without '{needed[0]}'. Record the data again.")
    layout = {}
    for key, rows in batch.items():
        is_numeric = rows is not None and rows.dtype.kind in "biuf"
        if key[0] in _ESSENTIAL and not (is_numeric or (key == ("eps_id",) and rows is not None)):
            raise InputError(
                f"'{dotted(key)}' in {shard} has empty values, text, or rows of several shapes. "
                "Give it numbers of one shape in every step."
            )
        if key in _NOT_FIELDS or key[0] in RESERVED_NAMES or key[0] in _FLAGS:
            continue
        if rows is not None and is_numeric:
            limits.require_size(shard, dotted(key), rows.shape, rows.itemsize)
            layout[key] = rows.dtype.newbyteorder("="), rows.shape[1:]
    return layout


def _common_fields(shard: Path, earlier: Layout, later: Layout) -> Layout:
    """Return the fields that both have with one shape, in a dtype that holds both."""
    common = {}
    for key in earlier | later:
        before, now = (one[key][1] if key in one else None for one in (earlier, later))
        if before == now:
            common[key] = np.result_type(earlier[key][0], later[key][0]), later[key][1]
        elif key[0] in _ESSENTIAL:
            was, is_now = ("absent" if s is None else f"of shape {list(s)}" for s in (before, now))
            raise InputError(
                f"'{dotted(key)}' is {is_now} in {shard}, and {was} in earlier steps. Give data "
                "from one environment at a time."
            )
    return common


def _walk(paths: list[Path], depth: int = 0) -> Iterator[Path]:
    """Yield the files in order, lazily, so that a large folder of something else costs little."""
    for path in sorted(paths, key=in_number_order):
        if depth and path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and depth <= _FOLDER_DEPTH:
            yield from _walk(list(path.iterdir()), depth + 1)


class _RllibRecord(NamedTuple):
    """A line of JSON or a row of Parquet, which holds one step or a batch of them."""

    place: str
    content: dict[str, Any]
    size: int


def _is_shard(path: Path) -> bool:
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


def _read_shard(path: Path, allow_pickle: bool) -> Iterator[_RllibBatch]:
    if not is_parquet(path):
        yield from _join(_json_records(path), allow_pickle)
        return
    row = 0
    for batch in ParquetReader(path).batches():
        first = batch.slice(0, 1).to_pylist()[0]
        if _is_batch(first) or any(map(_is_packed, first.values())):
            size = batch.nbytes // len(batch)
            rows = enumerate(batch.to_pylist(), row)
            records = (_RllibRecord(f"row {number} of {path}", one, size) for number, one in rows)
            yield from _join(records, allow_pickle)
        else:
            yield batch_arrays(path, batch)
        row += len(batch)


def _has_own_columns(names: Collection[str]) -> bool:
    """Tell whether the names are RLlib's. A person's log hardly has `eps_id` with `new_obs`."""
    has_steps = all(name in names for name in ("obs", "new_obs", "actions", "rewards", "eps_id"))
    return has_steps and any(name in names for name in _FLAGS)


def _json_records(path: Path) -> Iterator[_RllibRecord]:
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
            yield _RllibRecord(place, record, len(line))


def _join(records: Iterable[_RllibRecord], allow_pickle: bool) -> Iterator[_RllibBatch]:
    """Gather runs of records that have the same columns into batches of about a chunk's size."""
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


def _as_batches(records: Iterable[_RllibRecord]) -> Iterator[_RllibRecord]:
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
            yield _RllibRecord(f"the run of steps from {first.place}", columns, size)


def _names_of_step(record: _RllibRecord) -> list[str] | None:
    return None if _is_batch(record.content) else list(record.content)


def _by_policy(place: str, record: dict[str, Any]) -> list[dict[str, Any]]:
    batches = record.get(_POLICY[0])
    if batches is None:
        return [record]
    if not isinstance(batches, dict) or not all(isinstance(b, dict) for b in batches.values()):
        raise damaged(f"The batch at {place}", f"'{_POLICY[0]}' holds no batches")
    return [batch | {_POLICY[0]: name} for name, batch in batches.items()]


def _is_batch(record: dict[str, Any]) -> bool:
    marker = record.get("eps_id", record.get("rewards"))
    return isinstance(marker, list) or _is_packed(marker) or _POLICY[0] in record


def _columns(place: str, record: dict[str, Any], allow_pickle: bool) -> dict[Key, Any]:
    """Return each column's rows, or None for one that does not have a row for each step."""
    columns: dict[Key, Any] = {}

    def add(key: Key, rows: Any) -> None:
        limits.require_depth(place, len(key))
        if _is_packed(rows):
            rows = _unpack(place, rows, allow_pickle)
        elif isinstance(rows, list) and rows and _is_packed(rows[0]):
            rows = [_unpack(place, row, allow_pickle) if _is_packed(row) else row for row in rows]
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
        if name not in ("type", *_POLICY):
            add((name,), value)
    limits.require_field_count(place, len(columns))

    essential = [key for key in columns if key[0] in _ESSENTIAL]
    lengths = {dotted(key): 0 if columns[key] is None else len(columns[key]) for key in essential}
    if not lengths:
        raise damaged(f"The batch at {place}", "it has no steps")
    count = equal_length(place, lengths)
    if _POLICY[0] in record:
        columns[_POLICY] = [record[_POLICY[0]]] * count
    if not count:
        return {}
    return {
        key: None if rows is None or len(rows) != count else rows for key, rows in columns.items()
    }


def _as_lists(value: Any) -> Any:
    """Turn an array of objects into lists, so that its numbers and dicts are read like JSON's."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.hasobject else value


def _to_array(rows: list[Any] | None) -> Array | None:
    try:
        return None if rows is None else np.array(rows)
    except ValueError:
        return None


def _is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_LZ4_MARK_IN_BASE64)


def _unpack(source: object, text: str, allow_pickle: bool) -> Any:
    """Decode a packed column: a pickle, compressed as an LZ4 frame, in base64.

    Arrays and plain containers are read safely. Anything else needs `allow_pickle`.
    """
    try:
        content = _decompress(source, base64.b64decode(text))
        return load_plain(content)
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise damaged(source, f"a packed column cannot be read ({one_line(error)})") from error
    except NotPlainPickleError as error:
        if not allow_pickle:
            raise InputError(
                f"{source} holds a pickle of {one_line(error)}, which can run any code. If you "
                f"trust it, pass {argument('allow_pickle', True)}."
            ) from None
    try:
        return pickle.loads(content)
    except Exception as error:  # A pickle can raise anything.
        raise InputError(
            f"A pickle in {source} cannot be loaded: {one_line(error)}. Install what it needs, or "
            "record the data again with output_compress_columns=[]."
        ) from error


def _decompress(source: object, frame: bytes) -> bytes:
    pa = import_pyarrow(f"Reading the compressed columns in {source}")
    content = bytearray()
    with pa.CompressedInputStream(pa.BufferReader(frame), "lz4") as stream:
        while part := stream.read(1 << 16):
            content += part
            if len(content) > MOST_UNPACKED_BYTES:
                raise ValueError(
                    f"it is larger than rbtool's limit of {MOST_UNPACKED_BYTES:,} bytes"
                )
    return bytes(content)
