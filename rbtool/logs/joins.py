"""The schema's `join`: further sources, whose latest values are added to each step of a log.

A source has its own files, layout and clock. It is parsed into records with the same arrays as the
log's, in which the other sources' columns are 0, so that its values can be copied straight across.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.cells import numeric_columns
from rbtool.logs.columns import LogColumns, Roles, time_columns
from rbtool.logs.episodes import TIME_ROUNDING
from rbtool.logs.long_tables import pivot
from rbtool.logs.names import Header, name_key
from rbtool.logs.order import order_rows
from rbtool.logs.readings import NO_READING, Readings
from rbtool.logs.records import Records
from rbtool.logs.resample import reward_slots
from rbtool.logs.row_arrays import blocks, build, take
from rbtool.logs.schema import JoinSchema, Schema, SourceSchema, duration_text
from rbtool.logs.table import Table
from rbtool.wording import counted, quoted_list, shown

_HELD_ROLES = ("observation", "action", "action_mask", "reward", "inputs", "keep")
"""The roles that a joined column can have."""
_MANY_TIES = 0.25


class JoinedSource:
    """One entry of `join`, with its tables.

    Args:
        taken: The log's columns so far. One that the source has too is called NAME.column.
    """

    def __init__(
        self,
        name: str,
        tables: Sequence[Table],
        entry: JoinSchema,
        log: Schema,
        taken: Collection[str],
    ) -> None:
        self.name, self._delay, self.schema = name, entry.delay, SourceSchema.of(entry, log)
        self.tables = pivot(tables, entry.long, log.ignore) if entry.long else tables
        first, keys = self.tables[0], set(map(name_key, taken))
        self._own = Header(
            first.source, [one for one in first.header.columns if one not in first.signals]
        )
        self._time = self._own.require("time", self.schema.time_keys.column) or time_columns(
            self._own
        )
        if not self._time:
            raise InputError(
                f"No column of {first.source} is named like the time. It has "
                f"{quoted_list(self._own.columns, 20)}. Name one under `join.{name}`, as in "
                "`time: {column: sampled}`."
            )
        self.names = {
            f"{name}.{own}" if name_key(own) in keys else own: own
            for own in first.header.columns
            if own not in self._time
        }
        """Its columns by their names in the log."""

    def numeric_columns(self) -> set[str]:
        numeric = numeric_columns(self.tables, self._time, is_sparse=True)
        return numeric.intersection(self.names)

    def columns(self, log: LogColumns) -> LogColumns:
        """Return the log's roles as this source's parser needs them."""
        for role, names in log.roles.by_name().items():
            if role not in _HELD_ROLES and (own := self.names.keys() & names):
                raise InputError(
                    f"The schema's `{role}` names {quoted_list(sorted(own))} of "
                    f"{self.tables[0].source}, whose values are held from step to step. That role "
                    "needs a column of the log's own table."
                )
        ids = [self._own.find(name) for name in log.roles.episode]
        if any(ids) and not all(ids):
            raise InputError(
                f"{self.tables[0].source} has only some of the log's ids, "
                f"{quoted_list(log.roles.episode)}. Give it all of them, or none."
            )
        columns = copy.copy(log)
        roles = {role: getattr(log.roles, role) for role in _HELD_ROLES}
        columns.roles = Roles(**roles, time=self._time, episode=[one for one in ids if one])
        columns.schema, columns.header = self.schema, self.tables[0].header
        columns.possible_ids, columns.own_names = [], self.names
        columns.foreign = set(log.header.columns) - self.names.keys()
        columns.filter = log.filter.for_source(self.schema, self.tables[0])
        spent = {*ids, *columns.filter.row_columns}
        log.spent |= {name for name, own in self.names.items() if own in spent}
        return columns

    def add_to(self, steps: Records, records: Records) -> None:
        """Give each step the values that this source's records had by its time."""
        assert steps.seconds is not None
        names = dict.fromkeys(one.column for one in records.slots() if one.column in self.names)
        if not names:
            message = (
                f"No column of `join.{self.name}` is used. It has {quoted_list(self.names)}. Name "
                "some in the schema, as under `observation` or `inputs`."
            )
            steps.notes.append(Problem("unused_schema_key", "warning", message))
            return
        order_rows(records)
        self._require_same_clock(steps, records)
        self._require_held_rewards(steps, records)
        readings, delay = Readings(records), self._delay or 0.0
        times = build(len(steps), lambda block: np.asarray(steps.seconds)[block] - delay)
        until = readings.seconds.max() + _longest_pause(readings.seconds) + TIME_ROUNDING
        lacks = readings.fill(steps.arrays, _picks(readings, steps.ids, times), times, until)
        if lacks.unread.all() or (times.min() > until and lacks.old.all()):
            raise InputError(
                f"No step of {steps.source} has a value of {quoted_list(names)}. The "
                f"steps run {_span(steps)}, and the rows of {records.source} {_span(records)}. "
                "Check the times, and any ids."
            )

        waited = f", {duration_text(delay)} after their times" if delay else ""
        message = (
            f"Each step got the latest values of {quoted_list(names)} from "
            f"{counted(len(readings.rows), 'row')} of {records.source}{waited}."
            f"{readings.describe_ages()}"
        )
        if left_out := int(records.arrays["left_out"].sum()):
            message += f" Its `where` left out {counted(left_out, 'row')}."
        steps.note("joined_source", message)
        steps.notes += [
            replace(one, message=f"In {records.source}: {one.message}") for one in records.notes
        ]
        steps.notes += self._warn_of_ties(readings)
        steps.doubts += readings.doubts()
        if lacks.unread.any():
            message = f"Some steps came before the first reading of {quoted_list(readings.unread)}."
            steps.unusable.append((Problem("no_reading_yet", "info", message), lacks.unread))
        steps.unusable += readings.unusable(lacks)

    def _require_same_clock(self, steps: Records, records: Records) -> None:
        ours, theirs = steps.times, records.times
        if ours.is_dated != theirs.is_dated or ours.is_time_of_day or theirs.is_time_of_day:
            raise InputError(
                f"{steps.source} has times such as {ours.example}, and {records.source} such as "
                f"{theirs.example}, so they cannot be joined. Give both dates, or both the time "
                "since one start. If the numbers are a spreadsheet's days, format them as dates."
            )
        lacks_zone = [one.has_local and not one.keys.zone for one in (ours, theirs)]
        if lacks_zone[0] != lacks_zone[1]:
            local, other = (steps, records) if lacks_zone[0] else (records, steps)
            key = "time" if lacks_zone[0] else f"join.{self.name}.time"
            raise InputError(
                f"The times of {local.source} have no zone, and those of {other.source} have one. "
                f"Put the zone under `{key}`, such as `zone: Europe/Berlin` or `zone: UTC`."
            )
        if theirs.is_dated and ours.has_clock and not theirs.has_clock and self._delay is None:
            raise InputError(
                f"{records.source} has dates without times, so a step could see a value before it "
                f"was known. Under `join.{self.name}`, put `delay: 1d` if a day's value is known "
                "once the day is over, or `delay: 0s` if it is known from its start."
            )

    def _require_held_rewards(self, steps: Records, records: Records) -> None:
        if (slots := reward_slots(records)) and steps.columns.schema.time_keys.rewards != "hold":
            raise InputError(
                f"The reward {shown(slots[0].column)} is in {records.source}, so every step would "
                "repeat its latest value. If it is such a rate, put `rewards: hold` under the "
                "schema's `time`. A reward that is earned once must be in the log's own table."
            )

    def _warn_of_ties(self, readings: Readings) -> list[Problem]:
        ties = len(readings.rows) - len(readings.moments)
        if self.schema.long or ties < _MANY_TIES * len(readings.rows):
            return []
        message = (
            f"{counted(ties, 'row')} of {readings.records.source} have the time of another, and "
            f"the last one counts. If they are of several places, pick one with `where` under "
            f"`join.{self.name}`."
        )
        return [Problem("repeated_times", "warning", message)]


def _longest_pause(seconds: Array) -> float:
    parts = (seconds[block.start : block.stop + 1] for block in blocks(len(seconds)))
    return max(float(np.diff(part).max(initial=0)) for part in parts)


def _picks(readings: Readings, ids: Array | None, times: Array) -> Array:
    """Return the last position at or before each step's time, among those of its id."""
    own_ids, known = readings.records.ids, 2 * TIME_ROUNDING
    if own_ids is None or ids is None:
        return build(
            len(times),
            lambda one: np.searchsorted(readings.seconds, times[one] + known, "right") - 1,
        )
    own_ids = take(own_ids, readings.rows)
    series = own_ids[readings.ends_id]
    by_id, lasts = np.argsort(series), np.flatnonzero(readings.ends_id)
    # Complex numbers sort by their real part first, so one search finds both the id and the time.
    keys = build(
        len(own_ids),
        lambda one: (
            np.searchsorted(lasts, np.arange(one.start, one.stop)) + 1j * readings.seconds[one]
        ),
    )

    def part(block: slice) -> Array:
        places = np.minimum(np.searchsorted(series[by_id], ids[block]), len(series) - 1)
        picks = np.searchsorted(keys, by_id[places] + 1j * (times[block] + known), "right") - 1
        return np.where(own_ids[picks] == ids[block], picks, NO_READING)

    return build(len(times), part)


def _span(records: Records) -> str:
    assert records.seconds is not None
    ends = records.seconds.min(), records.seconds.max()
    if not (records.times.is_dated and ends[1] < datetime.max.replace(tzinfo=UTC).timestamp()):
        return f"from {ends[0]:g} s to {ends[1]:g} s"
    first, last = (f"{np.datetime64(int(one), 's')}".replace("T", " ") for one in ends)
    return f"from {first} to {last}"
