"""A log's clock as one steady time, across time zones, clock changes and midnights."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.records import Records
from rbtool.logs.row_arrays import blocks, hold_values
from rbtool.logs.times import seconds_of
from rbtool.wording import counted, quoted_list

HOUR, DAY = 3600, 86400
ZONE_FIX = "In a schema, put the log's time zone under `time`, such as `zone: Europe/Berlin`"
_SPREADSHEET_DAYS = 30_000, 60_000
"""Spreadsheets count days since 1900, so these are the years from 1982 to 2064."""


def settle_times(records: Records) -> Array:
    """Return each record's time in seconds, in UTC where it has a date and a known zone."""
    times, schema = records.times, records.columns.schema
    seconds, is_local = times.finish()
    without_time, name = records.arrays["without_time"], quoted_list(records.columns.roles.time)
    if without_time.all():
        raise InputError(f"Every cell of {name} is empty. `ignore` it in a schema.")
    if (zone := times.keys.zone) and not (times.has_local or (schema.clock and times.is_dated)):
        raise InputError(
            f"time.zone is for dates with no offset from UTC, and {name} in {records.source} has "
            "none. Remove it from the schema."
        )
    if zone and times.has_local:
        _localize(records, seconds, is_local, zone)
    elif times.has_local and times.has_absolute:
        raise InputError(
            f"{records.place(int(is_local.argmax()))}: this time has no offset from UTC, and "
            f"others do. {ZONE_FIX}."
        )
    elif times.has_local:
        _refuse_clock_change(records, seconds)

    first = seconds[without_time.argmin()]
    records.notes.append(_describe(records, seconds, first))
    if schema.time_keys.every == "row" and not schema.long:
        records.note("steps_by_row", "`every: row` makes each row one step, however long it took.")
    if without_time.any():  # Such a row stays beside the one before it, until it is dropped.
        seconds[0] = first
        hold_values(seconds, np.zeros(len(seconds), bool))
    return seconds


def pass_midnights(records: Records, seconds: Array) -> None:
    """Add a day to times of day, in place, wherever they fall by over half of one."""
    previous, days = seconds[0], 0
    for block in blocks(len(seconds)):
        steps, previous = np.diff(seconds[block], prepend=previous), seconds[block.stop - 1]
        # A leap of nearly a day is a row from just before midnight that was written after it.
        passed = days + np.cumsum((steps < -DAY / 2).astype(int) - (steps >= DAY - HOUR))
        seconds[block] += DAY * passed
        days = int(passed[-1])
    if days:
        records.note(
            "midnight_passed",
            f"{quoted_list(records.columns.roles.time)} has no dates, and was taken to pass "
            f"midnight {counted(abs(days), 'time')}: wherever it falls by over 12 hours from one "
            "row to the next.",
        )


def is_repeated_hour(times: Array) -> bool:
    """Tell whether these local times could all lie in the hour that a clock change repeats.

    Clocks go back on a weekend night, in the autumn of either hemisphere.
    """
    if np.ptp(times) > HOUR:
        return False
    night = datetime.fromtimestamp(times.min() + HOUR, UTC)
    return night.hour < 5 and night.weekday() >= 5 and night.month in (3, 4, 10, 11)


def _localize(records: Records, seconds: Array, is_local: Array, zone: str) -> None:
    """Convert the local times to UTC in place. The rows' order settles a repeated hour."""
    nights: dict[tuple[int, int], list[tuple[int, float]]] = {}
    is_newest_first = np.sign(np.diff(seconds[:100_000][is_local[:100_000]])).sum() < 0
    for block in blocks(len(seconds), 128):
        rows = block.start + np.flatnonzero(is_local[block])
        whole = np.floor(seconds[rows])
        early, late = _utc_readings(whole, zone)
        if (skipped := np.isnan(early)).any():
            row = int(rows[skipped.argmax()])
            raise InputError(
                f"{records.place(row)}: {_wall_time(seconds[row])} never happened in {zone}, where "
                "the clocks went forward then. Correct time.zone: a clock that never changes needs "
                "UTC."
            )
        seconds[rows] += early - whole
        for row, delay in zip(rows[early != late], (late - early)[early != late], strict=True):
            series = 0 if records.ids is None else int(records.ids[row])
            month = int(seconds[row] // (30 * DAY))
            nights.setdefault((series, month), []).append((int(row), float(delay)))
    ambiguous = np.sort([row for night in nights.values() for row, _ in night])
    for night in nights.values():
        rows, delays = map(np.array, zip(*(night[::-1] if is_newest_first else night), strict=True))
        if records.columns.schema.holds_readings:
            runs = np.split(np.arange(len(rows)), np.flatnonzero(~_adjoin(rows, ambiguous)) + 1)
            is_second = np.concatenate([_may_be_second_pass(seconds[rows[one]]) for one in runs])
        else:
            is_second = _are_second_pass(seconds[rows])
        seconds[rows] += delays * is_second
    if repeated := sum(map(len, nights.values())):
        records.note(
            "clock_change",
            f"{counted(repeated, 'row')} fell in an hour that a clock change repeated. Their order "
            "in the log told the two passes apart.",
        )


def _utc_readings(local: Array, zone: str) -> Array:
    """Return the earlier and the later time in UTC that each local one may be, or NaN if none."""
    import pandas as pd

    stamps = pd.DatetimeIndex(local.astype("datetime64[s]"))
    readings = [
        seconds_of(pa.array(stamps.tz_localize(zone, np.full(len(local), is_summer), "NaT")))
        for is_summer in (True, False)
    ]
    return np.sort(readings, axis=0)


def _are_second_pass(times: Array) -> Array:
    """Mark the rows from where time goes back. In a sorted log, each time comes twice instead."""
    steps = np.diff(times, prepend=-np.inf)
    return np.cumsum(steps < 0) > 0 if (steps < 0).any() else steps == 0


def _may_be_second_pass(times: Array) -> Array:
    """Mark the readings from where time goes back, or else all, so that none is known too soon."""
    goes_back = np.diff(times, prepend=-np.inf) < 0
    return np.cumsum(goes_back) >= min(1, goes_back.sum())


def _adjoin(rows: Array, ambiguous: Array) -> Array:
    """Mark each row that only ambiguous ones part from the next, unlike two signals' rows."""
    return np.diff(rows) == np.diff(np.searchsorted(ambiguous, rows))


def _refuse_clock_change(records: Records, seconds: Array) -> None:
    """Refuse local times that go back an hour at night, since sorting would shuffle that hour."""
    back, ids = np.flatnonzero(seconds[1:] < seconds[:-1]) + 1, records.ids
    if not len(back) or 4 * len(back) > len(seconds):  # In rows of no order, a jump means nothing.
        return
    usual = np.nanmedian(np.abs(np.diff(seconds[:1000])))
    for row in back[~np.isin(back, records.starts)].tolist():
        jump = seconds[row - 1] - seconds[row]
        is_an_hour = jump <= HOUR and jump + 2 * usual >= 0.9 * HOUR
        at_night = (seconds[row] + HOUR) % DAY < 5 * HOUR
        if is_an_hour and at_night and (ids is None or ids[row] in ids[max(0, row - 999) : row]):
            raise InputError(
                f"{records.place(row)}: the time goes back to {_wall_time(seconds[row])}, as when "
                f"clocks change. {ZONE_FIX}, or `zone: UTC` if its clock never changes."
            )


def _describe(records: Records, seconds: Array, first: float) -> Problem:
    """Say how the times were read. Numbers that could be a spreadsheet's days are in doubt."""
    times, given = records.times, records.columns.schema.time_keys
    name = quoted_list(records.columns.roles.time)
    sample = seconds[:1000][np.isfinite(seconds[:1000])]
    could_be_days = ((sample > _SPREADSHEET_DAYS[0]) & (sample < _SPREADSHEET_DAYS[1])).all()
    if not (len(sample) and could_be_days and times.keys.unit and not given.unit):
        message = f"{name} is the time. It reads {times.describe(float(first))}."
        return Problem("time_column", "info", message)
    doubt = (
        f"The times in {name}, such as {times.example}, could be seconds or a spreadsheet's days. "
        "In a schema, put `unit: s` or `unit: d` under `time`."
    )
    if given.max_gap or given.period:
        raise InputError(doubt)
    return Problem("time_column", "warning", f"{doubt} They were read as seconds.")


def _wall_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
