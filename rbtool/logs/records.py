"""A log's records: the rows of all its files, parsed once, as an array for each role."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.actions import Labels
from rbtool.logs.cells import (
    NO_ID,
    are_faults,
    are_filled,
    encode_labels,
    equals_label,
    holds_labels,
    parse_ids,
    parse_numbers,
)
from rbtool.logs.columns import LogColumns, mentions_steps
from rbtool.logs.episodes import Timeline
from rbtool.logs.filters import Judgement
from rbtool.logs.formula import Term
from rbtool.logs.row_arrays import Spool, are_finite, are_nonzero, blocks, fingerprints
from rbtool.logs.schema import CHANCE_KEYS
from rbtool.logs.table import Table, TableBatch, TableColumn
from rbtool.logs.times import TimeReader
from rbtool.logs.words import GuessedCategory, WordsFound, holds_only_words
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
_INPUT_FIX = "Correct the cell. An input is a number, unless it is in the `observation` too."
_OBSERVATION_FIX = (
    "Correct the cell, or leave the column out in a schema. If it is a category, list its labels "
    "under `categories`."
)
_WORDS_FIX = 'In a formula, compare a column of words with one of them, as in == "idle".'
_PROPENSITY_FIX = "Write a propensity as a number above 0 and at most 1, such as 0.25."


class Slot(NamedTuple):
    """Where a column's values lie in the flat rows of one of the records' arrays."""

    column: str
    array: str
    span: slice

    def of(self, arrays: Mapping[str, Array]) -> Array:
        """Return a [rows, values] view of them."""
        return arrays[self.array].reshape(len(arrays[self.array]), -1)[:, self.span]


@dataclass
class Records:
    """A log's rows in the order of its files, and what the pipeline has learned of them so far.

    `arrays` has an entry for each role that has columns, but for the time and the step:

    - Vectors and rewards are floats, with NaN for an empty cell. Labels are their numbers. Where
      rows are readings, a bad one is infinity. The columns of other sources are 0.
    - Flags are 1, 0 or `EMPTY_FLAG`. `not_done` is inverted, so each end flag is 1 at an end.
    - "episode" holds a hash of the id, and "without_id" marks the rows whose cell was empty.
    - "without_time" marks the rows whose time was empty.
    - "bare" marks the rows that have an observation, but no action and no reward.
    - "input:<column>" holds an outside input that is not observed.
    - "terms" holds what the reward formula reads, and "kept:<column>" a column that is kept.
    - "conditions" holds what the filter on steps reads. "left_out" marks rows that were not read.
    - "failures" counts how often the filter has failed so far, also between resampled steps.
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
    labels: dict[tuple[str, str], Labels] = field(default_factory=dict)
    """The labels of each column of the action, or kept one, that holds words, by array and name."""
    words: dict[str, Labels] = field(default_factory=dict)
    """The labels of each of the observation's columns that holds words. Successors share them."""

    seconds: Array | None = None
    """Each row's time, if the log has a column that turned out to be one."""
    order: Array | None = None
    """The rows, oldest first."""
    ordered_by: str | None = None
    """The step counter that `order` follows, where it overruled the clock or the file."""
    origins: "tuple[Records, Array] | None" = None
    """After resampling: the records of the files, and the latest of them for each new row."""
    unusable: list[tuple[Problem, Array]] = field(default_factory=list)
    """The marks of steps that lack a good and recent value of some column, each with its cause."""
    doubts: list[tuple[Problem, Array]] = field(default_factory=list)
    """Warnings about the marked steps, which are given only if one of those is kept."""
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

    def slots(self) -> list[Slot]:
        """Return every place in the arrays that holds a column's values."""
        columns, slots = self.columns, []
        for array, names in _value_groups(columns).items():
            ends = np.cumsum([math.prod(self.shapes.get(name, ())) for name in names]).tolist()
            spans = map(slice, [0, *ends], ends)
            slots += [Slot(name, array, span) for name, span in zip(names, spans, strict=True)]
        for array, terms in _term_groups(columns).items():
            slots += [Slot(term.column, array, slice(n, n + 1)) for n, term in enumerate(terms)]
        return slots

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


Source = tuple[Sequence[Table], LogColumns]


def read_records(log: Source, joined: Sequence[Source]) -> list[Records]:
    """Parse the log's tables, and then those of each joined source.

    A column such as `s1` is the successor if its values bear that out.
    """
    _, columns = log
    roles = columns.roles
    may_guess = not (roles.next_observation or columns.schema.holds_readings or joined)
    if may_guess and (successors := columns.possible_successors()):
        roles.next_observation = successors
        with contextlib.suppress(InputError):  # Those columns may hold anything at all.
            if _has_true_successors((parsed := _parse([log]))[0]):
                columns.recognised.append("next_observation")
                return parsed
        roles.next_observation = []
    return _parse([log, *joined])


def _parse(sources: Sequence[Source]) -> list[Records]:
    """Parse the sources, and start again for each observed column that turns out to hold words."""
    worded: dict[str, InputError] = {}
    while True:
        guesses = {name: GuessedCategory(name, error) for name, error in worded.items()}
        try:
            parsed = _parse_once(sources, guesses)
        except WordsFound as found:
            worded[found.name] = found.as_numbers
            continue
        for guess in guesses.values():
            guess.confirm(parsed[0].source)
        return parsed


def _parse_once(sources: Sequence[Source], guesses: Mapping[str, GuessedCategory]) -> list[Records]:
    parsers = [_RecordParser(*source, guesses) for source in sources]
    first = parsers[0].records
    for parser in parsers:  # All sources have the same arrays, so each needs the others' shapes.
        own = parser.records
        own.shapes, own.labels, own.typed = first.shapes, first.labels, first.typed
        own.words = first.words
        parser.find_shapes()
    return [parser.parse() for parser in parsers]


def _value_groups(columns: LogColumns) -> dict[str, list[str]]:
    """Return the columns of each array that holds their values as they are."""
    roles = columns.roles
    groups = {role: getattr(roles, role) for role in (*VECTOR_ROLES, "reward", *CHANCE_KEYS)}
    groups |= {f"input:{name}": [name] for name in roles.inputs}
    groups |= {f"kept:{name}": [name] for name in roles.keep}
    return {array: names for array, names in groups.items() if names}


def _term_groups(columns: LogColumns) -> dict[str, list[Term]]:
    """Return the terms of each array that holds what a formula reads."""
    groups = {"terms": columns.formula.terms if columns.formula else []}
    groups["conditions"] = columns.filter.terms
    return {array: terms for array, terms in groups.items() if terms}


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


class _Batch:
    """A batch's columns by the log's names, without the cells that a filter has ruled out."""

    def __init__(
        self, batch: TableBatch, whole: dict[str, TableColumn], judgement: Judgement
    ) -> None:
        self.rows, self.whole = batch.rows, whole
        self.left_out, self.is_bad, self.judged = judgement
        self._usable: dict[str, TableColumn] = {}
        self._bad_cells: dict[str, Array] = {}

    def __getitem__(self, name: str) -> TableColumn:
        if name not in self._usable:
            column = self.whole[name].only(~self.whole[name].pick(self.left_out))
            is_bad = column.pick(self.is_bad)
            # In a long table, it is the row's signal that is bad, and otherwise all that it holds.
            if is_bad.any() and (column.name in column.table.signals or not column.table.signals):
                is_bad = is_bad if column.table.signals else is_bad & are_filled(column)
                self._bad_cells[name] = column.pick(np.arange(len(self.rows)))[is_bad]
                column = column.only(~is_bad)
            self._usable[name] = column
        return self._usable[name]

    def use_whole(self, name: str) -> None:
        self._usable.setdefault(name, self.whole[name])

    def spread(self, name: str, values: Array) -> Array:
        """Return a column's values for every row, given those of its usable cells."""
        values = self[name].spread(values, len(self.rows))
        if len(bad := self._bad_cells.get(name, ())) and values.dtype.kind == "f":
            values[bad] = np.inf
        return values


class _RecordParser:
    """Fills in records from their tables, a batch at a time."""

    def __init__(
        self, tables: Sequence[Table], columns: LogColumns, guesses: Mapping[str, GuessedCategory]
    ) -> None:
        self._columns, self._roles, self._schema = columns, columns.roles, columns.schema
        times = TimeReader(self._schema.time_keys, self._schema.decimal)
        self.records = Records(tables, columns, times)
        self._last_id = NO_ID
        self._letters: defaultdict[str, set[str]] = defaultdict(set)
        self._image_dtypes: dict[str, np.dtype[Any]] = {}
        self._batch: _Batch
        # These three are about that batch.
        self._codes: dict[str, Array] = {}
        self._parsed: dict[str, Array] = {}
        self._empty_cells: list[tuple[TableColumn, Array]] = []
        for name in self._roles.action:
            if labels := columns.action_entry(name).labels:
                self.records.labels["action", name] = Labels(labels)
        self._guesses = guesses
        self.records.words = {name: Labels(own) for name, own in columns.categories.items() if own}
        self.records.words |= {name: Labels() for name in guesses}

    def parse(self) -> Records:
        records, count = self.records, 0
        spools: defaultdict[str, Spool] = defaultdict(Spool)
        conditions = [term.column for term in self._columns.filter.terms]
        for table in records.tables:
            records.starts.append(count)
            for _ in self._read_batches(table, self._columns.used() + conditions):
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
        del self._batch, self._parsed, self._codes, self._empty_cells
        pa.default_memory_pool().release_unused()
        self._check_widths()
        return records

    def _read_batches(self, table: Table, names: list[str]) -> Iterator[None]:
        """Make each of a table's batches the current one, under the log's names."""
        columns, header, roles = self._columns, table.full_header(), self._roles
        placing = roles.time + roles.episode
        names = [name for name in names if name not in columns.foreign or name in placing]
        wanted = {
            name: name if name in placing else columns.own_names.get(name, name) for name in names
        }
        judged = {name: name for name in sorted(columns.filter.row_columns)}
        found = {name: header.find(name) or "" for name in [*wanted.values(), *judged]}
        if absent := [name for name, own in found.items() if not own]:
            raise InputError(
                f"{table.source} has no column {quoted_list(absent)}, unlike "
                f"{columns.header.source}. Add it, or leave that file out. If it is another "
                "source, list it under `join` in a schema."
            )
        for batch in table.batches(list(dict.fromkeys(found.values()))):
            whole = {name: self._column(table, batch, own) for name, own in found.items()}
            judgement = columns.filter.judge(whole, len(batch.rows), self._schema)
            if batch.is_bad is not None:
                judgement.is_bad[:] |= batch.is_bad
            named = {name: whole[own] for name, own in wanted.items()}
            self._batch, self._parsed, self._empty_cells = _Batch(batch, named, judgement), {}, []
            self._codes = {}
            yield

    def _column(self, table: Table, batch: TableBatch, name: str) -> TableColumn:
        places = batch.places.get(name)
        rows = batch.rows if places is None else batch.rows[places]
        return TableColumn(table, name, batch.cells[name], rows, self._letters[name], places)

    def find_shapes(self) -> None:
        """Read on until each column has a filled cell, since an empty one shows no shape."""
        roles, columns = self._roles, self._columns
        vectors = [name for role in VECTOR_ROLES for name in getattr(roles, role)]
        wanted = dict.fromkeys(vectors + roles.planned_action + roles.inputs + roles.keep)
        unknown = own = [name for name in wanted if name not in columns.foreign]
        any_left_out = False
        for table in self.records.tables if own else ():
            for _ in self._read_batches(table, unknown):
                any_left_out |= bool((self._batch.left_out | self._batch.is_bad).any())
                unknown = [name for name in unknown if not self._find_shape(name)]
                if not unknown:
                    return
        if any_left_out:
            hints = " ".join(problem.message for problem in columns.filter.warnings())
            raise InputError(
                f"No value of {quoted_list(unknown)} in {self.records.source} is filled, is good "
                f"and passes `where`. {hints or 'Check the file and the schema.'}"
            )
        if len(unknown) < len(own) or (unknown and columns.own_names):
            raise InputError(
                f"Every cell of {quoted_list(unknown)} in {self.records.source} is empty. Leave "
                "it out with `ignore` in a schema."
            )

    def _find_shape(self, name: str) -> bool:
        """Record a column's shape and whether it holds labels, if this batch shows them."""
        records = self.records
        if not len(self._batch[name].rows):
            return False
        observed = self._columns.observed_as(name)
        if observed and observed in self._columns.categories and holds_labels(self._batch[name]):
            records.words.setdefault(observed, Labels())
        arrays = ["action"] if self._may_be_choice(name) else []
        arrays += [f"kept:{name}"] if name in self._roles.keep else []
        if arrays and ((arrays[0], name) in records.labels or holds_labels(self._batch[name])):
            for array in arrays:
                records.labels.setdefault((array, name), Labels())
            records.shapes[name] = ()
            return True
        if observed in records.words:
            records.shapes[name] = ()
            return True
        values = self._parse_column(name, self._batch[name])
        if _is_all_empty(values):
            return False
        records.shapes[name] = values.shape[1:]
        if values.ndim > 2:
            self._image_dtypes[name] = values.dtype
        return True

    def _may_be_choice(self, name: str) -> bool:
        """Tell whether a column's words are an action's labels. With bounds, on and off are not."""
        is_amount = len(self._roles.action) > 1 and self._columns.action_entry(name).is_amount
        return name in self._roles.action and not is_amount

    def _parse_batch(self) -> dict[str, Array]:
        roles, batch = self._roles, self._batch
        parsed = {"row": batch.rows, "left_out": batch.left_out}
        for role, names in _value_groups(self._columns).items():
            parsed[role] = self._vector(role, names)
        for role in FLAG_ROLES:
            if getattr(roles, role):
                parsed[role] = self._flags(role)
        for array, terms in _term_groups(self._columns).items():
            read = self._term if array == "terms" else self._condition_term
            parsed[array] = np.stack(list(map(read, terms)), axis=1)
        parsed |= {f"step:{name}": self._counts(name) for name in roles.step}
        parsed |= {f"id:{name}": self._possible_ids(name) for name in self._columns.possible_ids}
        if roles.time:
            parsed["without_time"] = self.records.times.read([batch.whole[n] for n in roles.time])
            self._refuse_empty(batch.whole[roles.time[-1]], parsed["without_time"])
        if roles.episode:
            ids = parse_ids([batch.whole[name] for name in roles.episode])
            self._refuse_empty(batch.whole[roles.episode[-1]], ids == NO_ID)
            parsed |= {"without_id": ids == NO_ID, "episode": self._hold_ids(ids)}

        # A bare row may be a final observation. An empty reading is just no reading.
        parsed["bare"] = ~batch.left_out & (not self._schema.holds_readings and _are_bare(parsed))
        for column, empty in self._empty_cells:
            self._refuse_empty(column, empty & ~column.pick(parsed["bare"]))
        return parsed

    def _read(self, name: str, parse: Callable[[TableColumn], Array]) -> Array:
        """Parse a column's usable cells, and return values for every row of the batch."""
        batch, shape = self._batch, self.records.shapes.get(name, ())
        if name in self._columns.foreign:
            return np.zeros((len(batch.rows), *shape))
        column = batch[name]
        values = (
            parse(column)
            if len(column.rows)
            else np.zeros((0, *shape), self._image_dtypes.get(name))
        )
        if values.dtype.kind == "f":
            empty = np.asarray(np.isnan(values).any(axis=tuple(range(1, values.ndim))))
            if not self._schema.holds_readings:
                self._empty_cells.append((column, empty))
            elif (faults := are_faults(column, empty)).any():
                values = np.array(values)
                values[faults] = np.inf
        return batch.spread(name, values)

    def _parse_column(self, name: str, column: TableColumn) -> Array:
        if name not in self._roles.action and (observed := self._columns.observed_as(name)):
            return self._parse_observed(observed, column)
        if ("action", name) in self.records.labels:  # Only a formula reads those as numbers.
            return parse_numbers(column, self._schema.decimal, _WORDS_FIX)
        fixes = {"action": _LABELS_FIX, "inputs": _INPUT_FIX, "propensity": _PROPENSITY_FIX}
        for role, fix in fixes.items():
            if name in getattr(self._roles, role):
                return parse_numbers(column, self._schema.decimal, fix)
        return parse_numbers(column, self._schema.decimal)

    def _parse_observed(self, name: str, column: TableColumn) -> Array:
        """Read cells of the observation's column as numbers, or find that they are words."""
        if name in self.records.words:
            return parse_numbers(column, self._schema.decimal, _WORDS_FIX)
        try:
            return parse_numbers(column, self._schema.decimal, _OBSERVATION_FIX)
        except InputError as error:
            if self._columns.may_guess_category(name) and holds_only_words(column):
                raise WordsFound(name, error) from None
            raise

    def _word_codes(self, name: str, observed: str) -> Array:
        """Return the numbers of the words in a category's column, or in that of its successor."""

        def encode(column: TableColumn) -> Array:
            if guess := self._guesses.get(observed):
                guess.add(column)
            return encode_labels(column, self.records.words[observed])

        if name not in self._codes:
            self._codes[name] = self._read(name, encode)
        return self._codes[name]

    def _numbers(self, name: str) -> Array:
        """Return a column's numbers in its known shape. Several roles may read one column."""
        if name not in self._parsed:
            self._parsed[name] = self._read(name, lambda column: self._shaped(name, column))
        return self._parsed[name]

    def _shaped(self, name: str, column: TableColumn) -> Array:
        values = self._parse_column(name, column)
        shape = self.records.shapes.setdefault(name, values.shape[1:])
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
            self.records.typed.add(name)
        return values.reshape(len(values), *shape)

    def _values(self, role: str, name: str) -> Array:
        """Return a column's numbers, or those of its labels if it has some in this role."""
        if labels := self.records.labels.get((role, name)):
            return self._read(name, partial(encode_labels, labels=labels))
        observed = self._columns.observed_as(name) if role.endswith("observation") else None
        if observed and observed in self.records.words:
            return self._word_codes(name, observed)
        return self._numbers(name)

    def _vector(self, role: str, names: list[str]) -> Array:
        """Join a role's columns into flat rows. A single array of higher rank keeps its shape."""
        first, *others = parts = [self._values(role, name) for name in names]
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
            if not self._schema.holds_readings:  # A row that is left out may still end an episode.
                self._batch.use_whole(name)
            column, values = self._batch[name], self._numbers(name)
            if values.size != len(values):
                column.refuse(0, "a flag is one value. Name another column in a schema.")
            values = values.reshape(-1).astype(np.float64)
            if self._schema.holds_readings:
                values[np.isinf(values)] = np.nan
            column.refuse_any(
                column.pick((values != 0) & (values != 1) & ~np.isnan(values)),
                "is not a flag. Write 0 or 1, or true or false, or `ignore` it in a schema.",
            )
            flags.append(
                np.nan_to_num(1 - values if role == "not_done" else values, nan=EMPTY_FLAG)
            )
        return np.where(np.max(flags, axis=0) > 0, 1, np.min(flags, axis=0)).astype(np.int8)

    def _term(self, term: Term) -> Array:
        name, word = term.column, term.equals
        if name in self._columns.foreign:
            return np.zeros(len(self._batch.rows))
        if not len(self._batch[name].rows):  # Its shape may not be known yet.
            return self._batch.spread(name, np.zeros(0))
        if term.is_matched:
            role = "action" if name in self._roles.action else "observation"
            return term.pick(self._values(role, name))
        if word is None:
            return term.pick(self._numbers(name))
        if (
            word
            and (observed := self._columns.observed_as(name))
            and observed in self.records.words
        ):
            codes = self._word_codes(name, observed)  # A cell may hold its label's position.
            return np.where(
                np.isfinite(codes), codes == self.records.words[observed].code(word), codes
            )
        return self._read(name, lambda column: equals_label(column, word))

    def _condition_term(self, term: Term) -> Array:
        batch, name, schema = self._batch, term.column, self._schema
        if not schema.holds_readings and term in batch.judged:
            self._empty_cells.append((batch.whole[name], np.isnan(batch.judged[term])))
            return batch.judged[term]
        if term.equals is None or name in self._columns.foreign or not len(batch[name].rows):
            return self._term(term)

        def compare(column: TableColumn) -> Array:
            values = self._columns.filter.compare(term, column)
            return values if schema.holds_values else np.nan_to_num(values)

        return self._read(name, compare)

    def _counts(self, name: str) -> Array:
        """Parse a step counter. One that is only named so, and holds other things, becomes NaN."""
        column, is_given = self._batch.whole[name], bool(self._schema.step)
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
            return parse_ids([self._batch.whole[name]])
        except InputError:  # It holds vectors, and so it is no id.
            return np.full(len(self._batch.rows), NO_ID)

    def _hold_ids(self, ids: Array) -> Array:
        """Give each row that has no id that of the row before."""
        if (empty := ids == NO_ID).any():
            ids = np.append(self._last_id, ids)
            ids = ids[np.maximum.accumulate(np.where(empty, 0, np.arange(1, len(ids))))]
        self._last_id = int(ids[-1])
        return ids

    def _refuse_empty(self, column: TableColumn, empty: Array) -> None:
        empty = empty & ~column.pick(self._batch.left_out)
        if not self._schema.allows_empty_cells and empty.any():
            column.refuse(int(empty.argmax()), EMPTY_CELL)

    def _check_widths(self) -> None:
        arrays = self.records.arrays
        for role in ("observation", "action_mask"):
            now, after = arrays.get(role), arrays.get(f"next_{role}")
            if now is not None and after is not None and now[0].size != after[0].size:
                names = quoted_list(getattr(self._roles, f"next_{role}"))
                raise InputError(
                    f"In {self.records.source}, the {role} has {counted(now[0].size, 'value')} "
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
