"""Looking up what was known of each column at some times, from rows that are readings.

A column's value is its latest reading at or before a time, so nothing comes from the future. An
empty cell is no reading, and has NaN. A bad reading has infinity, and lasts until the next one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.episodes import TIME_ROUNDING
from rbtool.logs.filters import columns_of
from rbtool.logs.names import Header
from rbtool.logs.records import Records, Slot
from rbtool.logs.row_arrays import (
    are_empty,
    are_finite,
    blocks,
    build,
    find_rows,
    group_rows,
    run_ends,
    take,
)
from rbtool.logs.schema import SECONDS, duration_text
from rbtool.wording import counted, quoted_list, shown

NO_READING = -1
_SAMPLED_READINGS, _FEWEST_READINGS = 100_000, 10
_SUSPECT_AGE = 10
"""A value that is held for so many of its column's longer pauses may be a dead sensor's."""


class Lacks(NamedTuple):
    """Marks the steps that cannot use the latest value of some column."""

    unread: Array
    """The column has had no reading yet."""
    bad: Array
    old: Array


class Readings:
    """A source's rows, id after id in the order of time. A place among them is a *position*."""

    def __init__(self, records: Records) -> None:
        assert records.seconds is not None
        self.records, self._schema = records, records.columns.schema
        self.rows, self.ends_id = _rows_by_id(records)
        self.seconds = take(records.seconds, self.rows)
        self.moments = find_rows(len(self.rows), self._end_moment)
        """The last position of each time, by which all of that time's readings are known."""
        self._firsts = np.append(0, np.flatnonzero(self.ends_id[:-1]) + 1)
        self._slots = [one for one in records.slots() if one.column not in records.columns.foreign]
        self._max_ages = self._find_max_ages()
        # What `fill` has found in each column.
        self._bad_readings: dict[str, Array] = {}
        self._oldest: dict[str, float] = {}
        self._suspect: dict[str, tuple[float, Array]] = {}
        self._too_old: dict[str, None] = {}
        self.unread: dict[str, None] = {}
        """The columns whose first reading some step came before."""

    def fill(
        self, arrays: dict[str, Array], picks: Array, times: Array, until: float = np.inf
    ) -> Lacks:
        """Write each column's latest values into the arrays of some steps.

        Args:
            picks: For each step, the last position that is known by then, or `NO_READING`.
            until: The time after which every value is too old, unless it has a `max_age`.
        """
        lacks = Lacks(*np.zeros((3, len(picks)), bool))
        for slot in self._slots:
            self._fill_slot(slot, slot.of(arrays), picks, times, until, lacks)
        if (failures := self._find_failures()) is not None:
            earlier = arrays.get("failures", np.broadcast_to(0, len(picks)))
            arrays["failures"] = build(
                len(picks),
                lambda one: earlier[one] + np.searchsorted(failures, picks[one], "right"),
            )
        return lacks

    def unusable(self, lacks: Lacks) -> Iterator[tuple[Problem, Array]]:
        """Yield each reason why filled steps cannot be used, with those steps."""
        source, outage = self.records.source, self._schema.time_keys.max_outage
        if bad := self._bad_readings:
            first = self.records.place(int(min(self.rows[one[0]] for one in bad.values())))
            message = (
                f"{quoted_list(bad)} had {counted(sum(map(len, bad.values())), 'bad reading')}, "
                f"first at {first}. "
            )
            if outage:
                message += f"The last good value stood in for up to {duration_text(outage)}."
            else:
                message += "A step needs a good one, unless `time.max_outage` bridges the wait."
            yield Problem("bad_readings", "info", message), lacks.bad
        if self._too_old:
            why = "older than `time.max_age`" if self._max_ages else f"needed after {source} ends"
            if self._max_ages and not self._too_old.keys() <= self._max_ages.keys():
                why += f", or needed after {source} ends"
            message = f"The latest reading of {quoted_list(self._too_old)} was at times {why}."
            yield Problem("old_readings", "info", message), lacks.old

    def describe_ages(self) -> str:
        """Say how long the filled values were held."""
        column = max(self._oldest, key=self._oldest.__getitem__, default=None)
        if column is None or self._oldest[column] <= TIME_ROUNDING:
            return ""
        return f" A value was held for up to {_rounded(self._oldest[column])}, in {shown(column)}."

    def doubts(self) -> Iterator[tuple[Problem, Array]]:
        """Yield a warning for each column that fell silent, with the steps that it concerns."""
        for column, (pause, overdue) in self._suspect.items():
            message = (
                f"{shown(column)} is usually read every {_rounded(pause)} or sooner, and one value "
                f"was held for {_rounded(self._oldest[column])}. If it was out of date by then, "
                f"give `max_age` under the `time` of {self.records.source}."
            )
            yield Problem("held_too_long", "warning", message, field=column), overdue

    def _fill_slot(
        self, slot: Slot, target: Array, picks: Array, times: Array, until: float, lacks: Lacks
    ) -> None:
        values, name = slot.of(self.records.arrays), slot.column
        read = self._read_positions(values)
        is_bad = build(max(1, len(read)), lambda one: _are_bad(values[self.rows[read[one]]]))
        if is_bad.any():
            self._bad_readings[name] = read[is_bad]
        good = read[~is_bad] if self._schema.time_keys.max_outage and is_bad.any() else None
        oldest, max_age = 0.0, self._max_ages.get(name)
        pauses = np.diff(self.seconds[read[:_SAMPLED_READINGS]])
        is_watched = max_age is None and (pauses > 0).sum() >= _FEWEST_READINGS
        longer = float(np.quantile(pauses[pauses > 0], 0.9)) if is_watched else np.inf
        overdue = np.zeros(len(picks), bool)
        blank = np.nan if target.dtype.kind == "f" else 0
        for block in blocks(len(picks), 64 + values[0].nbytes):
            found, now = self._latest(read, picks[block]), times[block]
            if good is not None:
                found = self._bridged(found, self._latest(good, picks[block]), read, now)
            is_read, latest = found != NO_READING, values[self.rows[found]]
            target[block] = np.where(is_read[:, None], latest, blank)
            ages = np.where(is_read & are_finite(latest), now - self.seconds[found], 0)
            is_old = now > until if max_age is None else ages > max_age + TIME_ROUNDING
            lacks.unread[block] |= ~is_read
            lacks.bad[block] |= is_read & _are_bad(latest)
            lacks.old[block] |= is_old
            overdue[block] = ~is_old & (ages > _SUSPECT_AGE * longer)
            oldest = max(oldest, ages[~is_old].max(initial=0))
            if not is_read.all():
                self.unread[name] = None
            if is_old.any():
                self._too_old[name] = None
        self._oldest[name] = oldest
        if overdue.any():
            self._suspect[name] = longer, overdue

    def _read_positions(self, values: Array) -> Array:
        """Return the positions that have a reading. Unless values are held, that is all of them."""
        is_any = not self._schema.holds_values
        return find_rows(
            len(self.rows), lambda block: is_any | ~are_empty(values[self.rows[block]])
        )

    def _latest(self, positions: Array, picks: Array) -> Array:
        """Return the last of these positions up to each pick, among those of its id."""
        if not len(positions):
            return np.full(len(picks), NO_READING)
        places = np.searchsorted(positions, picks, "right") - 1
        firsts = self._firsts[np.searchsorted(self._firsts, picks, "right") - 1]
        return np.where(
            (places >= 0) & (positions[places] >= firsts), positions[places], NO_READING
        )

    def _bridged(self, found: Array, good: Array, read: Array, now: Array) -> Array:
        """Take the last good reading in place of a bad one, while the outage is still short."""
        began = read[np.minimum(np.searchsorted(read, good, "right"), len(read) - 1)]
        longest = (self._schema.time_keys.max_outage or 0) + TIME_ROUNDING
        return np.where((good != NO_READING) & (now - self.seconds[began] <= longest), good, found)

    def _find_failures(self) -> Array | None:
        """Return the moments at which this source fails a condition, also between two steps."""
        columns, row_filter = self.records.columns, self.records.columns.filter
        own = [one for one in row_filter.of_steps if not columns_of([one]) & columns.foreign]
        if not own:
            return None
        terms = self.records.arrays["conditions"]
        reads = [self._read_positions(column) for column in np.hsplit(terms, terms.shape[1])]

        def failing(block: slice) -> Array:
            found = np.stack([self._latest(read, self.moments[block]) for read in reads], axis=1)
            values = np.where(
                found == NO_READING, np.nan, terms[self.rows[found], range(len(reads))]
            )
            return self.moments[block][row_filter.fails(values, own)]

        return build(len(self.moments), failing, 64 * len(reads))

    def _find_max_ages(self) -> dict[str, float]:
        names, given = [slot.column for slot in self._slots], self._schema.time_keys.max_age
        if not isinstance(given, dict):
            return dict.fromkeys(names, given) if given else {}
        used = Header(f"What is read of {self.records.source}", list(dict.fromkeys(names)))
        return {
            name: age for key, age in given.items() for name in used.require("time.max_age", [key])
        }

    def _end_moment(self, block: slice) -> Array:
        ends = run_ends(self.seconds[block.start : block.stop + 1])
        return ends[: block.stop - block.start] | self.ends_id[block]


def _rows_by_id(records: Records) -> tuple[Array, Array]:
    """Return the rows that count, id after id in the order of time, and mark each id's last."""
    arrays, order = records.arrays, records.order
    is_lacking = arrays["without_time"] | arrays["left_out"] | arrays.get("without_id", False)
    if is_lacking.all():
        hints = " ".join(problem.message for problem in records.columns.filter.warnings())
        raise InputError(
            f"No row of {records.source} has a time and any id, and passes any filter. "
            f"{hints or 'Fill them in.'}"
        )

    def counting(block: slice) -> Array:
        rows = np.arange(block.start, block.stop) if order is None else order[block]
        return rows[~is_lacking[rows]]

    rows = build(len(records), counting)
    grouping, is_last = group_rows(
        None if records.ids is None else take(records.ids, rows), len(rows)
    )
    return take(rows, grouping), is_last


def _are_bad(values: Array) -> Array:
    return np.asarray(np.isinf(values).any(axis=1))


def _rounded(seconds: float) -> str:
    """Spell a duration roughly, in the largest unit of which it has two or more."""
    unit = next((unit for unit in ("d", "h", "min") if seconds >= 2 * SECONDS[unit]), "s")
    return f"{seconds / SECONDS[unit]:.3g}{unit}"
