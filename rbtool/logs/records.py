"""Every file's rows, parsed once, as an array for each role."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import listed
from rbtool.logs.files import Column, Table
from rbtool.logs.formula import pick
from rbtool.logs.labels import NO_ID, Labels, holds_label, holds_labels, parse_ids
from rbtool.logs.reset_rows import are_rewarded
from rbtool.logs.roles import Assignment, mentions_steps
from rbtool.logs.row_arrays import Spool
from rbtool.logs.schema import Schema, Time
from rbtool.logs.timeline import are_finite
from rbtool.logs.times import TimeReader
from rbtool.logs.vectors import parse_numbers
from rbtool.wording import shown

VECTOR_ROLES = ("observation", "next_observation", "action", "action_mask", "next_action_mask")
END_ROLES = ("terminated", "truncated", "done", "not_done")
"""In the records, each is 1 at an end."""
FLAG_ROLES = (*END_ROLES, "lost")
EMPTY_FLAG = -1
EMPTY_CELL = (
    "the cell is empty or NaN. Fill it, or put `missing: split` (drop the row and truncate the "
    "episode) or `missing: hold` (repeat the last value) in a schema."
)
_LABELS_FIX = "Correct the cell. If the actions are labels, list them in a schema."


@dataclass
class Records:
    """Rows in the order of the files. NaN marks an empty cell."""

    tables: Sequence[Table]
    arrays: dict[str, Array] = field(default_factory=dict)
    """By role, and also "terms" of the formula, "kept:<column>", "row", "unplaced" and "bare",
    which marks the rows that have an observation, but no action and no reward."""
    counters: dict[str, Array] = field(default_factory=dict)
    """The columns that may count an episode's steps."""
    possible_ids: dict[str, Array] = field(default_factory=dict)
    """The columns that may tell episodes apart, though none has a usual name for that."""
    starts: list[int] = field(default_factory=list)
    """Each table's first row."""
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of a cell, by column."""
    typed: set[str] = field(default_factory=set)
    """The columns that held numbers with a dtype."""
    labels: dict[str, Labels] = field(default_factory=dict)
    """For the action and the kept columns, where they hold labels."""
    origins: "tuple[Records, Array] | None" = None
    """After resampling: the rows of the files, and the latest of them for each new row."""

    def __len__(self) -> int:
        return len(self.arrays["row"])

    def flagged(self) -> Array:
        """Which rows have an end flag of any kind."""
        flags = [self.arrays[role] > 0 for role in END_ROLES if role in self.arrays]
        return np.asarray(np.any([np.zeros(len(self), bool), *flags], axis=0))

    def place(self, row: int) -> str:
        if self.origins is not None:
            return self.origins[0].place(int(self.origins[1][row]))
        table = self.tables[int(np.searchsorted(self.starts, row, "right")) - 1]
        return table.place(int(self.arrays["row"][row]))


class RecordReader:
    def __init__(self, tables: Sequence[Table], assignment: Assignment, schema: Schema) -> None:
        self._assignment, self._roles, self._schema = assignment, assignment.roles, schema
        self.records = Records(tables)
        self.times = TimeReader(schema.time or Time(), schema.decimal)
        self._spools: dict[str, Spool] = {}
        self._rows, self._last_id = 0, NO_ID
        self._parsed: dict[str, Array] = {}
        self._letters: defaultdict[str, set[str]] = defaultdict(set)
        self._empties: list[tuple[Column, Array]] = []
        if schema.action and (labels := schema.action[0].labels):
            if len(self._roles.action) > 1:
                raise InputError(
                    f"The schema gives labels for an action of several columns, "
                    f"{listed(self._roles.action)}. Name one column."
                )
            self.records.labels["action"] = Labels(labels)

    def read(self) -> Records:
        self._find_shapes()
        for table in self.records.tables:
            self.records.starts.append(self._rows)
            for columns in self._batches(table, self._assignment.columns()):
                self._parsed, self._empties = {}, []
                parsed = dict(self._parse(columns))
                parsed["bare"] = bare = _are_bare(parsed)
                for column, empty in self._empties:  # A bare row may be a final observation.
                    if not self._schema.holds_readings:
                        self._check(column, empty & ~bare)
                for name, rows in parsed.items():
                    self._append(name, rows, table)
                self._rows += len(next(iter(columns.values())).rows)
        if not self._rows:
            source = self.records.tables[0].source
            raise InputError(f"{source} has no rows under its header. Give a log with some steps.")
        self.records.arrays = {name: spool.finish() for name, spool in self._spools.items()}
        self.records.counters = {n: self.records.arrays.pop(f"step:{n}") for n in self._roles.step}
        self.records.possible_ids = {
            name: self.records.arrays.pop(f"id:{name}") for name in self._assignment.possible_ids
        }
        pa.default_memory_pool().release_unused()
        return self.records

    def _batches(self, table: Table, names: list[str]) -> Iterator[dict[str, Column]]:
        own = {name: table.header.find(name) or "" for name in names}
        if absent := [name for name in names if not own[name]]:
            raise InputError(
                f"{table.source} has no column {listed(absent)}, unlike "
                f"{self._assignment.header.source}. Add it, or leave that file out."
            )
        for batch in table.batches(list(dict.fromkeys(own.values()))):
            yield {
                name: Column(table, found, batch.cells[found], batch.rows, self._letters[name])
                for name, found in own.items()
            }

    def _find_shapes(self) -> None:
        """A batch of empty cells does not show whether they would be vectors."""
        vectors = [name for role in VECTOR_ROLES for name in getattr(self._roles, role)]
        unknown = list(dict.fromkeys(vectors + self._roles.keep))
        for table in self.records.tables:
            for columns in self._batches(table, list(unknown)):
                for name in list(unknown):
                    if self._find_shape(name, columns[name]):
                        unknown.remove(name)
                if not unknown:
                    return
        if len(unknown) < len({*vectors, *self._roles.keep}):
            raise InputError(
                f"Every cell of {listed(unknown)} in {self.records.tables[0].source} is empty. "
                "Leave it out with `ignore` in a schema."
            )

    def _find_shape(self, name: str, column: Column) -> bool:
        roles = ["action"] * (self._roles.action == [name])
        roles += [f"kept:{name}"] * (name in self._roles.keep)
        if roles and (roles[0] in self.records.labels or holds_labels(column)):
            for role in roles:
                self.records.labels.setdefault(role, Labels())
            self.records.shapes[name] = ()
            return True
        values = self._numbers_of(name, column)
        if values.ndim == 1 and values.dtype.kind == "f" and np.isnan(values).all():
            return False
        self.records.shapes[name] = values.shape[1:]
        return True

    def _parse(self, columns: dict[str, Column]) -> Iterator[tuple[str, Array]]:
        roles, rows = self._roles, next(iter(columns.values())).rows
        yield "row", rows
        groups = {role: getattr(roles, role) for role in (*VECTOR_ROLES, "reward")}
        for role, names in (groups | {f"kept:{name}": [name] for name in roles.keep}).items():
            if role in self.records.labels:
                codes = self.records.labels[role].encode(columns[names[0]])
                yield role, self._checked(columns[names[0]], codes)[:, None]
            elif names:
                yield role, self._vector(role, names, columns)
        for role in FLAG_ROLES:
            if names := getattr(roles, role):
                flags = np.array([self._flags(name, columns[name]) for name in names])
                if role == "not_done":
                    flags = np.where(flags == EMPTY_FLAG, flags, 1 - flags)
                yield role, np.where(flags.max(axis=0) > 0, 1, flags.min(axis=0)).astype(np.int8)
        if (formula := self._assignment.formula) and formula.terms:
            terms = [
                pick(term, self._numbers(term.column, columns[term.column]))
                if term.equals is None
                else self._checked(one := columns[term.column], holds_label(one, term.equals))
                for term in formula.terms
            ]
            yield "terms", np.stack(terms, axis=1)
        for name in roles.step:
            counts = self._counts(columns[name])
            if not self._schema.step and mentions_steps(name) and (counts != counts.round()).any():
                counts[:] = np.nan  # It is a measure, such as step_size.
            yield f"step:{name}", counts
        for name in self._assignment.possible_ids:
            try:
                yield f"id:{name}", parse_ids([columns[name]])
            except InputError:  # It holds vectors, and so it is no id.
                yield f"id:{name}", np.full(len(rows), NO_ID)
        if roles.time:
            empty = self.times.read([columns[name] for name in roles.time])
            self._check(columns[roles.time[-1]], empty)
            yield "unplaced", empty
        if roles.episode:
            ids = parse_ids([columns[name] for name in roles.episode])
            self._check(columns[roles.episode[-1]], ids == NO_ID)
            yield "without_id", ids == NO_ID
            yield "episode", self._held_ids(ids)

    def _numbers_of(self, name: str, column: Column) -> Array:
        if name in self._roles.action:
            return parse_numbers(column, self._schema.decimal, _LABELS_FIX)
        return parse_numbers(column, self._schema.decimal)

    def _numbers(self, name: str, column: Column) -> Array:
        if name not in self._parsed:
            values = self._numbers_of(name, column)
            shape = self.records.shapes.setdefault(name, values.shape[1:])
            if values.ndim == 1 and shape and np.isnan(values).all():
                values = np.full((len(values), *shape), np.nan)
            if values.size != len(values) * math.prod(shape):
                column.refuse(
                    0,
                    f"the cell has the shape {list(values.shape[1:])}, and earlier ones have "
                    f"{list(shape)}. Give every row the same number of values.",
                )
            is_text = isinstance(column.cells, pa.Array) and pa.types.is_string(column.cells.type)
            if column.table.is_typed and not is_text:
                self.records.typed.add(name)
            self._parsed[name] = self._checked(column, values.reshape(len(values), *shape))
        return self._parsed[name]

    def _vector(self, role: str, names: list[str], columns: dict[str, Column]) -> Array:
        parts = [self._numbers(name, columns[name]) for name in names]
        if role == "reward" and parts[0].size != len(parts[0]):
            columns[names[0]].refuse(
                0,
                f"a reward is one value. Pick one in a schema, such as `reward: {names[0]}[0]`. If "
                "each row is a whole episode, pass the table to `rbtool.convert` as a DataFrame.",
            )
        if len(parts) == 1 and _is_image(parts[0]):
            return parts[0]
        if len(parts) == 1 and parts[0].ndim > 2 and role != "reward":
            return parts[0].astype(np.float64)
        return np.concatenate([one.reshape(len(one), -1) for one in parts], 1, dtype=np.float64)

    def _flags(self, name: str, column: Column) -> Array:
        values = self._numbers(name, column)
        if values.size != len(values):
            column.refuse(0, "a flag is one value. Name another column in a schema.")
        values = values.reshape(-1).astype(np.float64)
        if (wrong := (values != 0) & (values != 1) & ~np.isnan(values)).any():
            row = int(wrong.argmax())
            column.refuse(
                row,
                f"{column.cell(row)} is not a flag. Write 0 or 1, or true or false, or `ignore` "
                "the column in a schema.",
            )
        return np.nan_to_num(values, nan=EMPTY_FLAG)

    def _counts(self, column: Column) -> Array:
        """NaN throughout where a column that is only named like a counter holds something else."""
        try:
            values = parse_numbers(column, self._schema.decimal)
            if values.size != len(values):
                column.refuse(0, "a step count is one value. Name another column in the schema.")
        except InputError:
            if self._schema.step:
                raise
            return np.full(len(column.rows), np.nan)
        return values.reshape(-1).astype(np.float64)

    def _held_ids(self, ids: Array) -> Array:
        """A row without an id stays with the one before it."""
        if (empty := ids == NO_ID).any():
            ids = np.append(self._last_id, ids)
            ids = ids[np.maximum.accumulate(np.where(empty, 0, np.arange(1, len(ids))))]
        self._last_id = int(ids[-1])
        return ids

    def _checked(self, column: Column, values: Array) -> Array:
        if values.dtype.kind == "f":
            self._empties.append((column, np.asarray(_empty_values(values).any(axis=1))))
        return values

    def _check(self, column: Column, empty: Array) -> None:
        if self._schema.missing in (None, "error") and empty.any():
            column.refuse(int(empty.argmax()), EMPTY_CELL)

    def _append(self, name: str, rows: Array, table: Table) -> None:
        spool = self._spools.setdefault(name, Spool())
        if spool.dtype is not None and not np.can_cast(rows.dtype, spool.dtype):
            raise InputError(
                f"The {shown(name)} in {table.source} has empty cells or changes its dtype from "
                f"{spool.dtype} to {rows.dtype}. Save every row with one dtype."
            )
        spool.append(rows)


def _empty_values(rows: Array) -> Array:
    return np.asarray(np.isnan(rows).reshape(len(rows), -1))


def _are_bare(parsed: dict[str, Array]) -> Array:
    bare = np.asarray(_empty_values(parsed["action"]).all(axis=1))
    if bare.any():
        bare &= are_finite(parsed["observation"])
        if "reward" in parsed:
            bare &= ~are_rewarded(parsed["reward"])
    return bare


def _is_image(rows: np.ndarray[Any, Any]) -> bool:
    """Whether it is too large to widen to float64."""
    return rows.ndim > 2 and rows.dtype in (np.uint8, np.float32)
