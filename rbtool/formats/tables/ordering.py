"""Putting a log's rows in time order."""

from typing import NamedTuple

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import listed
from rbtool.formats.common.scratch import blocks, gathered, stable_order
from rbtool.formats.schema import Schema
from rbtool.formats.schema.timeline import Timeline, hold_values
from rbtool.formats.tables.clocks import DAY, first_open_day, pass_midnights
from rbtool.formats.tables.endings import before_restarts, counts_steps
from rbtool.formats.tables.overlaps import check_overlaps
from rbtool.formats.tables.records import END_ROLES, Records
from rbtool.formats.tables.times import TimeReader
from rbtool.formats.tables.zones import localize, refuse_clock_change
from rbtool.wording import counted

_SPREADSHEET_DAYS = 30_000, 60_000


class Ordering(NamedTuple):
    seconds: Array | None
    """None where a column that was only named like a time turned out not to be one."""
    order: Array | None
    """The rows, oldest first. None where they already are."""
    notes: list[Problem]


def order_by_time(
    records: Records, times: TimeReader, columns: list[str], schema: Schema
) -> Ordering:
    seconds, local = times.finish()
    unplaced, ids = records.arrays["unplaced"], records.arrays.get("episode")
    if unplaced.all():
        raise InputError(f"Every cell of {listed(columns)} is empty. `ignore` it in a schema.")
    notes = []
    if zone := times.rules.zone:
        if repeated := localize(seconds, local, ids, zone, records.place):
            message = (
                f"{counted(repeated, 'row')} fell in an hour that a clock change repeated. Their "
                "order in the log told the two passes apart."
            )
            notes.append(Problem("clock_change", "info", message))
    elif times.has_local and times.has_absolute:
        raise InputError(
            f"{records.place(int(local.argmax()))}: this time has no offset from UTC, and others "
            "do. In a schema, put its time zone under `time`, such as `zone: Europe/Berlin`."
        )
    elif times.has_local:
        refuse_clock_change(seconds, np.array(records.starts), ids, records.place)
    notes.append(_describe(times, seconds, columns, schema))
    if unplaced.any():  # Such a row is dropped, beside the one that it was written after.
        seconds[0] = seconds[unplaced.argmin()]
        hold_values(seconds, np.zeros(len(seconds), bool))
    is_time_of_day = times.is_clock and seconds.max() <= DAY
    if is_time_of_day and (days := pass_midnights(seconds)):
        message = (
            f"{listed(columns)} has no dates, and was taken to pass midnight "
            f"{counted(days, 'time')}: wherever it falls by over 12 hours from one row to the next."
        )
        notes.append(Problem("midnight_passed", "info", message))

    back = seconds[1:] < seconds[:-1]
    if not back.any() or (not times.is_dated and _restarts_with_episodes(records, seconds, schema)):
        return Ordering(seconds, None, notes)
    if is_time_of_day and (row := first_open_day(seconds)) is not None:
        return _without_dates(records.place(row), columns, schema)
    where = records.place(int(back.argmax()) + 1)
    if schema.time is None and not times.is_dated:
        message = (
            f"{listed(columns)} goes back at {where}, so it was not taken as the time. To sort "
            "the rows by it, name it as `time` in a schema."
        )
        return Ordering(None, None, [Problem("time_not_used", "info", message)])
    order = stable_order(seconds)
    lacks_zone = times.has_local and not zone and not is_time_of_day
    notes += check_overlaps(records, seconds, order, schema, lacks_zone=lacks_zone)
    if ids is None and 2 * _count_repeats(seconds, order) >= len(seconds):
        raise InputError(
            f"{where}: the time goes back, and most times occur more than once, so the log holds "
            "several series. Name the column that tells them apart as `episode` in a schema, or "
            "remove the rows that are copies."
        )
    back[[start - 1 for start in records.starts if 0 < start < len(seconds)]] = False
    if back.any():
        where = records.place(int(back.argmax()) + 1)
        message = (
            f"The rows were sorted by time, which goes back {counted(int(back.sum()), 'time')}"
        )
        notes.append(Problem("rows_sorted", "info", f"{message}, first at {where}."))
    return Ordering(seconds, order, notes)


def _without_dates(where: str, columns: list[str], schema: Schema) -> Ordering:
    doubt = f"{listed(columns)} has no dates and goes back at {where}, perhaps to another day"
    fix = "Add the dates as a column, and name both in a schema: `time: {column: [date, time]}`."
    if schema.time:
        raise InputError(f"{doubt}, so the rows cannot be ordered by it. {fix}")
    message = f"{doubt}, so it was not taken as the time, and the rows keep their order. {fix}"
    return Ordering(None, None, [Problem("time_not_used", "info", message)])


def _describe(times: TimeReader, seconds: Array, columns: list[str], schema: Schema) -> Problem:
    message = f"{listed(columns)} is the time. It reads {times.describe(seconds)}."
    sample = seconds[:1000][np.isfinite(seconds[:1000])]
    could_be_days = ((sample > _SPREADSHEET_DAYS[0]) & (sample < _SPREADSHEET_DAYS[1])).all()
    is_bare_number = times.rules.unit and not (schema.time and schema.time.unit)
    if not (len(sample) and could_be_days and is_bare_number):
        return Problem("time_column", "info", message)
    doubt = (
        f"The times in {listed(columns)}, such as {times.example}, could be seconds or a "
        "spreadsheet's days. In a schema, put `unit: s` or `unit: d` under `time`."
    )
    if schema.time and schema.time.max_gap:
        raise InputError(doubt)
    return Problem("time_column", "warning", f"{doubt} They were read as seconds.")


def _restarts_with_episodes(records: Records, seconds: Array, schema: Schema) -> bool:
    """Whether the clock only goes back between episodes."""
    timeline = Timeline(len(records), records.arrays.get("episode"))
    ends = timeline.last
    for counts in records.counters.values():
        restarts = before_restarts(counts := gathered(counts, timeline.rows))
        if schema.step or counts_steps(counts, restarts, np.zeros_like(ends)):
            ends |= restarts
    for role in END_ROLES:
        if role in records.arrays:
            ends |= timeline.by_position(records.arrays[role] > 0)
    seconds = gathered(seconds, timeline.rows)
    return not ((seconds[1:] < seconds[:-1]) & ~ends[:-1]).any()


def _count_repeats(seconds: Array, order: Array) -> int:
    parts = (seconds[order[block.start : block.stop + 1]] for block in blocks(len(order)))
    return sum(int(np.count_nonzero(part[1:] == part[:-1])) for part in parts)
