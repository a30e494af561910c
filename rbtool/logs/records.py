"""A log's records: the rows of all its files, parsed once, as an array for each role."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.actions import Labels
from rbtool.logs.cells import (
    NO_ID,
    encode_labels,
    equals_label,
    holds_labels,
    parse_ids,
    parse_numbers,
)
from rbtool.logs.columns import LogColumns, mentions_steps
from rbtool.logs.episodes import Timeline
from rbtool.logs.formula import Term
from rbtool.logs.row_arrays import Spool, are_finite, are_nonzero, blocks, fingerprints
from rbtool.logs.schema import CHANCE_KEYS
from rbtool.logs.table import Table, TableColumn
from rbtool.logs.times import TimeReader
from rbtool.wording import counted, quoted_list, shown

VECTOR_ROLES = ("observation", "next_observation", "action", "action_mask", "next_action_mask")
END_ROLES = ("terminated", "truncated", "done", "not_done")
FLAG_ROLES = (*END_ROLES, "next_missing")
EMPTY_FLAG = -1
EMPTY_CELL = (
    "the cell is empty or NaN. Fill it, or put `missing: split` (drop the row and truncate the "
    "episode) or `missing: hold` (repeat the last value) in a schema."
)
SAMPLE_ROWS = 1000
_LABELS_FIX = "Correct the cell. If the actions are labels, list them in a schema."
_INPUT_FIX = "Correct the cell. An input is a number, so give each category a column of 0 and 1."
_PROPENSITY_FIX = "Write a propensity as a number above 0 and at most 1, such as 0.25."


@dataclass
class Records:
    """A log's rows in the order of its files, and what the pipeline has learned of them so far.

    `arrays` has an entry for each role that has columns, but for the time and the step:

    - Vectors and rewards are floats, with NaN for an empty cell. Labels are their numbers.
    - Flags are 1, 0 or `EMPTY_FLAG`. `not_done` is inverted, so each end flag is 1 at an end.
    - "episode" holds a hash of the id, and "without_id" marks the rows whose cell was empty.
    - "without_time" marks the rows whose time was empty.
    - "bare" marks the rows that have an observation, but no action and no reward.
    - "input:<column>" holds an outside input that is not observed.
    - "terms" holds what the reward formula reads, and "kept:<column>" a column that is kept.
    - "row" holds the number by which messages refer to the row in its file.
    """

    tables: Sequence[Table]
    columns: LogColumns
    times: TimeReader
    arrays: dict[str, Array] = field(default_factory=dict)
    counters: dict[str, Array] = field(default_factory=dict)
    """The values of each column that may count an episode's steps."""
    possible_ids: dict[str, Array] = field(default_factory=dict)
    """The values of each column that may tell episodes apart, though its name is no usual one."""
    starts: list[int] = field(default_factory=list)
    """The first row of each table."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The shape of each column's cells."""
    typed: set[str] = field(default_factory=set)
    """The columns that came with a numeric dtype, and so were not parsed from text."""
    labels: dict[str, Labels] = field(default_factory=dict)
    """The labels of the action and of the kept columns, where they hold words."""

    seconds: Array | None = None
    """Each row's time, if the log has a column that turned out to be one."""
    order: Array | None = None
    """The rows, oldest first."""
    ordered_by: str | None = None
    """The step counter that `order` follows, where it overruled the clock or the file."""
    origins: "tuple[Records, Array] | None" = None
    """After resampling: the records of the files, and the latest of them for each new row."""
    notes: list[Problem] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.arrays["row"])

    @property
    def source(self) -> object:
        return self.tables[0].source

    @property
    def ids(self) -> Array | None:
        return self.arrays.get("episode")

    def place(self, row: int) -> str:
        """Say in which file and row a record is."""
        if self.origins is not None:
            return self.origins[0].place(int(self.origins[1][row]))
        return self.tables[int(self.file_of(row))].place(int(self.arrays["row"][row]))

    def file_of(self, rows: Array | int) -> Array:
        """Return the index in `tables` of each row's file."""
        return np.searchsorted(self.starts, np.asarray(rows), "right") - 1

    def flagged(self) -> Array:
        """Mark the rows that have an end flag of any kind."""
        flagged = np.zeros(len(self), bool)
        for role in self.arrays.keys() & END_ROLES:
            flagged |= self.arrays[role] > 0
        return flagged

    def float_arrays(self) -> list[Array]:
        return [values for values in self.arrays.values() if values.dtype.kind == "f"]

    def lack_values(self) -> Array:
        """Mark the rows that have no time, or a number that is empty or infinite."""
        empty = np.array(self.arrays.get("without_time", np.zeros(len(self), bool)))
        for values in self.float_arrays():
            for block in blocks(len(values), values[0].nbytes):
                empty[block] |= ~are_finite(values[block])
        return empty

    def note(self, kind: str, message: str) -> None:
        self.notes.append(Problem(kind, "info", message))


def read_records(tables: Sequence[Table], columns: LogColumns) -> Records:
    """Parse the tables. A column such as `s1` is the successor if its values bear that out."""
    roles = columns.roles
    may_guess = not roles.next_observation and not columns.schema.holds_readings
    if may_guess and (successors := columns.possible_successors()):
        roles.next_observation = successors
        with contextlib.suppress(InputError):  # Those columns may hold anything at all.
            records = _RecordParser(tables, columns).parse()
            if _has_true_successors(records):
                columns.recognised.append("next_observation")
                return records
        roles.next_observation = []
    return _RecordParser(tables, columns).parse()


def _has_true_successors(records: Records) -> bool:
    """Tell whether the next observation is mostly the following row's, where that one differs."""
    timeline = Timeline(len(records), records.ids)
    inside = np.flatnonzero(~(timeline.last | timeline.by_position(records.flagged())))
    before, after = (timeline.rows_at(inside[:SAMPLE_ROWS] + later) for later in (0, 1))
    now, then = records.arrays["observation"], records.arrays["next_observation"]
    if not len(inside) or now.shape != then.shape:
        return False
    following = fingerprints(now[after])
    agrees = (fingerprints(then[before]) == following)[fingerprints(now[before]) != following]
    return bool(len(agrees) and 3 * agrees.sum() >= 2 * len(agrees))


class _RecordParser:
    """Fills in records from their tables, a batch at a time."""

    def __init__(self, tables: Sequence[Table], columns: LogColumns) -> None:
        self._columns, self._roles, self._schema = columns, columns.roles, columns.schema
        times = TimeReader(self._schema.time_keys, self._schema.decimal)
        self._records = Records(tables, columns, times)
        self._last_id = NO_ID
        self._letters: defaultdict[str, set[str]] = defaultdict(set)
        # These three are about the batch that is being parsed.
        self._batch: dict[str, TableColumn] = {}
        self._parsed: dict[str, Array] = {}
        self._empty_cells: list[tuple[TableColumn, Array]] = []
        if self._schema.labels:
            if len(self._roles.action) > 1:
                raise InputError(
                    f"The schema gives labels for an action of several columns, "
                    f"{quoted_list(self._roles.action)}. Name one column."
                )
            self._records.labels["action"] = Labels(self._schema.labels)

    def parse(self) -> Records:
        records, count = self._records, 0
        spools: defaultdict[str, Spool] = defaultdict(Spool)
        self._find_shapes()
        for table in records.tables:
            records.starts.append(count)
            for _ in self._read_batches(table, self._columns.used()):
                parsed = self._parse_batch()
                for name, rows in parsed.items():
                    _append(spools[name], rows, name, table)
                count += len(parsed["row"])
        if not count:
            raise InputError(
                f"{records.source} has no rows under its header. Give a log with some steps."
            )
        records.arrays = arrays = {name: spool.finish() for name, spool in spools.items()}
        records.counters = {name: arrays.pop(f"step:{name}") for name in self._roles.step}
        records.possible_ids = {n: arrays.pop(f"id:{n}") for n in self._columns.possible_ids}
        self._batch, self._parsed, self._empty_cells = {}, {}, []
        pa.default_memory_pool().release_unused()
        self._check_widths()
        return records

    def _read_batches(self, table: Table, names: list[str]) -> Iterator[None]:
        """Make each of a table's batches the current one, under the first table's names."""
        own = {name: table.header.find(name) or "" for name in names}
        if absent := [name for name in names if not own[name]]:
            raise InputError(
                f"{table.source} has no column {quoted_list(absent)}, unlike "
                f"{self._columns.header.source}. Add it, or leave that file out."
            )
        for batch in table.batches(list(dict.fromkeys(own.values()))):
            self._parsed, self._empty_cells = {}, []
            self._batch = {
                name: TableColumn(table, found, batch.cells[found], batch.rows, self._letters[name])
                for name, found in own.items()
            }
            yield

    def _find_shapes(self) -> None:
        """Read on until each column has a filled cell, since an empty one shows no shape."""
        vectors = [name for role in VECTOR_ROLES for name in getattr(self._roles, role)]
        unknown = wanted = list(dict.fromkeys(vectors + self._roles.inputs + self._roles.keep))
        for table in self._records.tables:
            for _ in self._read_batches(table, unknown):
                unknown = [name for name in unknown if not self._find_shape(name)]
                if not unknown:
                    return
        if len(unknown) < len(wanted):
            raise InputError(
                f"Every cell of {quoted_list(unknown)} in {self._records.source} is empty. Leave "
                "it out with `ignore` in a schema."
            )

    def _find_shape(self, name: str) -> bool:
        """Record a column's shape and whether it holds labels, if this batch shows them."""
        records = self._records
        may_hold_labels = ["action"] if self._roles.action == [name] else []
        may_hold_labels += [f"kept:{name}"] if name in self._roles.keep else []
        if may_hold_labels and (
            may_hold_labels[0] in records.labels or holds_labels(self._batch[name])
        ):
            for role in may_hold_labels:
                records.labels.setdefault(role, Labels())
            records.shapes[name] = ()
            return True
        values = self._parse_column(name)
        if _is_all_empty(values):
            return False
        records.shapes[name] = values.shape[1:]
        return True

    def _parse_batch(self) -> dict[str, Array]:
        roles, formula = self._roles, self._columns.formula
        parsed = {"row": next(iter(self._batch.values())).rows}
        groups = {role: getattr(roles, role) for role in (*VECTOR_ROLES, "reward", *CHANCE_KEYS)}
        groups |= {f"input:{name}": [name] for name in roles.inputs}
        for role, names in (groups | {f"kept:{name}": [name] for name in roles.keep}).items():
            if labels := self._records.labels.get(role):
                codes = encode_labels(self._batch[names[0]], labels)
                parsed[role] = self._noting_empty_cells(names[0], codes)[:, None]
            elif names:
                parsed[role] = self._vector(role, names)
        for role in FLAG_ROLES:
            if getattr(roles, role):
                parsed[role] = self._flags(role)
        if formula and formula.terms:
            parsed["terms"] = np.stack(list(map(self._term, formula.terms)), axis=1)
        parsed |= {f"step:{name}": self._counts(name) for name in roles.step}
        parsed |= {f"id:{name}": self._possible_ids(name) for name in self._columns.possible_ids}
        if roles.time:
            parsed["without_time"] = self._records.times.read([self._batch[n] for n in roles.time])
            self._refuse_empty(self._batch[roles.time[-1]], parsed["without_time"])
        if roles.episode:
            ids = parse_ids([self._batch[name] for name in roles.episode])
            self._refuse_empty(self._batch[roles.episode[-1]], ids == NO_ID)
            parsed |= {"without_id": ids == NO_ID, "episode": self._hold_ids(ids)}

        # A bare row may be a final observation, and an empty reading is just no reading.
        parsed["bare"] = _are_bare(parsed)
        for column, empty in () if self._schema.holds_readings else self._empty_cells:
            self._refuse_empty(column, empty & ~parsed["bare"])
        return parsed

    def _parse_column(self, name: str) -> Array:
        fixes = {"action": _LABELS_FIX, "inputs": _INPUT_FIX, "propensity": _PROPENSITY_FIX}
        for role, fix in fixes.items():
            if name in getattr(self._roles, role):
                return parse_numbers(self._batch[name], self._schema.decimal, fix)
        return parse_numbers(self._batch[name], self._schema.decimal)

    def _numbers(self, name: str) -> Array:
        """Return a column's numbers in its known shape. Several roles may read one column."""
        if name in self._parsed:
            return self._parsed[name]
        column, values = self._batch[name], self._parse_column(name)
        shape = self._records.shapes.setdefault(name, values.shape[1:])
        if shape and _is_all_empty(values):
            values = np.full((len(values), *shape), np.nan)
        if values.size != len(values) * math.prod(shape):
            column.refuse(
                0,
                f"the cell has the shape {list(values.shape[1:])}, and earlier ones have "
                f"{list(shape)}. Give every row the same number of values.",
            )
        is_text = isinstance(column.cells, pa.Array) and pa.types.is_string(column.cells.type)
        if column.table.is_typed and not is_text:
            self._records.typed.add(name)
        self._parsed[name] = self._noting_empty_cells(name, values.reshape(len(values), *shape))
        return self._parsed[name]

    def _vector(self, role: str, names: list[str]) -> Array:
        """Join a role's columns into flat rows. A single array of higher rank keeps its shape."""
        first, *others = parts = [self._numbers(name) for name in names]
        if role == "reward" and first.size != len(first):
            self._batch[names[0]].refuse(
                0,
                f"a reward is one value. Pick one in a schema, such as `reward: {names[0]}[0]`. If "
                "each row is a whole episode, pass the table to `rbtool.convert` as a DataFrame.",
            )
        if role == "propensity" and first.size != len(first):
            self._batch[names[0]].refuse(
                0, "a propensity is one value. Give only that of the action that was taken."
            )
        if not others and first.ndim > 2 and role not in ("reward", "propensity"):
            is_image = first.dtype in (np.uint8, np.float32)  # It is too large to widen.
            return first if is_image else first.astype(np.float64)
        return np.concatenate([one.reshape(len(one), -1) for one in parts], 1, dtype=np.float64)

    def _flags(self, role: str) -> Array:
        """Return 1 where any of a role's flags is set, and else `EMPTY_FLAG` if one is empty."""
        flags = []
        for name in getattr(self._roles, role):
            column, values = self._batch[name], self._numbers(name)
            if values.size != len(values):
                column.refuse(0, "a flag is one value. Name another column in a schema.")
            values = values.reshape(-1).astype(np.float64)
            column.refuse_any(
                (values != 0) & (values != 1) & ~np.isnan(values),
                "is not a flag. Write 0 or 1, or true or false, or `ignore` it in a schema.",
            )
            flags.append(
                np.nan_to_num(1 - values if role == "not_done" else values, nan=EMPTY_FLAG)
            )
        return np.where(np.max(flags, axis=0) > 0, 1, np.min(flags, axis=0)).astype(np.int8)

    def _term(self, term: Term) -> Array:
        if term.equals is None:
            return term.pick(self._numbers(term.column))
        values = equals_label(self._batch[term.column], term.equals)
        return self._noting_empty_cells(term.column, values)

    def _counts(self, name: str) -> Array:
        """Parse a step counter. One that is only named so, and holds other things, becomes NaN."""
        column, is_given = self._batch[name], bool(self._schema.step)
        no_counts = np.full(len(column.rows), np.nan)
        try:
            values = parse_numbers(column, self._schema.decimal)
            if values.size != len(values):
                column.refuse(0, "a step count is one value. Name another column in the schema.")
        except InputError:
            if is_given:
                raise
            return no_counts
        counts = values.reshape(-1).astype(np.float64)
        is_measure = not is_given and mentions_steps(name) and (counts != counts.round()).any()
        return no_counts if is_measure else counts

    def _possible_ids(self, name: str) -> Array:
        try:
            return parse_ids([self._batch[name]])
        except InputError:  # It holds vectors, and so it is no id.
            return np.full(len(self._batch[name].rows), NO_ID)

    def _hold_ids(self, ids: Array) -> Array:
        """Give each row that has no id that of the row before."""
        if (empty := ids == NO_ID).any():
            ids = np.append(self._last_id, ids)
            ids = ids[np.maximum.accumulate(np.where(empty, 0, np.arange(1, len(ids))))]
        self._last_id = int(ids[-1])
        return ids

    def _noting_empty_cells(self, name: str, values: Array) -> Array:
        """Remember where a column is empty, for a check once the batch's bare rows are known."""
        if values.dtype.kind == "f":
            empty = np.isnan(values).reshape(len(values), -1).any(axis=1)
            self._empty_cells.append((self._batch[name], np.asarray(empty)))
        return values

    def _refuse_empty(self, column: TableColumn, empty: Array) -> None:
        if not self._schema.allows_empty_cells and empty.any():
            column.refuse(int(empty.argmax()), EMPTY_CELL)

    def _check_widths(self) -> None:
        arrays = self._records.arrays
        for role in ("observation", "action_mask"):
            now, after = arrays.get(role), arrays.get(f"next_{role}")
            if now is not None and after is not None and now[0].size != after[0].size:
                names = quoted_list(getattr(self._roles, f"next_{role}"))
                raise InputError(
                    f"In {self._records.source}, the {role} has {counted(now[0].size, 'value')} "
                    f"and the next one, in {names}, has {after[0].size}. Name matching columns in "
                    f"a schema, as {role} and next_{role}."
                )


def _append(spool: Spool, rows: Array, name: str, table: Table) -> None:
    if spool.dtype is not None and not np.can_cast(rows.dtype, spool.dtype):
        raise InputError(
            f"The {shown(name)} in {table.source} has empty cells or changes its dtype from "
            f"{spool.dtype} to {rows.dtype}. Save every row with one dtype."
        )
    spool.append(rows)


def _is_all_empty(values: Array) -> bool:
    return values.ndim == 1 and values.dtype.kind == "f" and bool(np.isnan(values).all())


def _are_bare(parsed: dict[str, Array]) -> Array:
    actions = parsed["action"]
    bare = np.asarray(np.isnan(actions).reshape(len(actions), -1).all(axis=1))
    if bare.any():
        bare &= are_finite(parsed["observation"])
        if "reward" in parsed:
            bare &= ~are_nonzero(parsed["reward"])
    return bare
