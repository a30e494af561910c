"""Putting a log's rows in the order in which they happened, by its clock and its step counter."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import listed
from rbtool.logs.clocks import DAY, first_open_day, pass_midnights
from rbtool.logs.endings import before_restarts, counts_steps
from rbtool.logs.overlaps import check_overlaps, find_copies
from rbtool.logs.records import Records
from rbtool.logs.reset_rows import fingerprints
from rbtool.logs.row_arrays import blocks, gathered, stable_order
from rbtool.logs.schema import Schema
from rbtool.logs.timeline import Timeline, changes, hold_values
from rbtool.logs.times import TimeReader
from rbtool.logs.zones import localize, refuse_clock_change
from rbtool.wording import counted, shown

_SPREADSHEET_DAYS = 30_000, 60_000
_SAMPLE_ROWS = 1000


class Ordering(NamedTuple):
    seconds: Array | None
    """None where a column that was only named like a time turned out not to be one."""
    order: Array | None
    """The rows, oldest first. None where they already are."""
    notes: list[Problem]
    counter: str | None = None
    """The step counter that the order follows, where it differs from the clock's or the file's."""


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
    if schema.time and schema.time.every == "row" and not schema.long:
        message = "`every: row` makes each row one step, however long it took."
        notes.append(Problem("steps_by_row", "info", message))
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
    if schema.time is None and not times.is_dated and not schema.long:
        message = (
            f"{listed(columns)} goes back at {where}, so it was not taken as the time. To sort "
            "the rows by it, name it as `time` in a schema. If it starts again with each episode, "
            "name it as `step`."
        )
        if times.rules.unit:  # A number that restarts, or only falls, may still count steps.
            records.counters[columns[0]] = seconds
        return Ordering(None, None, [Problem("time_not_used", "info", message)])
    if back.sum() > (seconds[1:] > seconds[:-1]).sum():  # Newest first, also among equal times.
        order = len(seconds) - 1 - stable_order(seconds[::-1])
    else:
        order = stable_order(seconds)
    if schema.long:  # Each signal has its own times, and may have its own file.
        return Ordering(seconds, order, notes)
    lacks_zone = times.has_local and not zone and not is_time_of_day
    notes += check_overlaps(records, seconds, order, schema, lacks_zone=lacks_zone)
    is_counted = any(np.mean(np.abs(np.diff(c)) == 1) > 0.5 for c in records.counters.values())
    if ids is None and not is_counted and 2 * _count_repeats(seconds, order) >= len(seconds):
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


def drop_copies(records: Records, ordering: Ordering) -> tuple[Records, Ordering]:
    """Leaves out the rows that another file has too, as where two exports overlap."""
    assert ordering.seconds is not None
    if not (copies := find_copies(records, ordering.seconds)).any():
        return records, ordering
    kept, order = np.flatnonzero(~copies), ordering.order
    if order is not None:
        order = np.searchsorted(kept, order[~copies[order]])
    message = (
        f"Left out {counted(int(copies.sum()), 'row')} that an earlier file has too, first at "
        f"{records.place(int(copies.argmax()))}."
    )
    notes = [*ordering.notes, Problem("copied_rows", "info", message)]
    remaining = replace(
        records,
        arrays={name: gathered(values, kept) for name, values in records.arrays.items()},
        counters={name: gathered(values, kept) for name, values in records.counters.items()},
        starts=np.searchsorted(kept, records.starts).tolist(),
    )
    return remaining, Ordering(gathered(ordering.seconds, kept), order, notes)


def order_by_counter(records: Records, ordering: Ordering, *, names_episodes: bool) -> Ordering:
    """Lets a step counter overrule the clock and the file, where it shows a better order.

    Args:
        names_episodes: Whether an id is surely one episode's, and not a machine's with many.
    """
    ids = records.arrays.get("episode")
    if ordering.order is None and any(_counts_up(one, ids) for one in records.counters.values()):
        return ordering
    for name, counts in records.counters.items():
        if (order := _counted_order(records, counts, ordering, names_episodes)) is None:
            continue
        notes = [note for note in ordering.notes if note.kind != "rows_sorted"]
        other = "the log's own order" if ordering.order is None else "the order of their times"
        message = f"The rows follow the step counter {shown(name)}, and not {other}."
        notes.append(Problem("ordered_by_step", "info", message))
        return Ordering(ordering.seconds, order, notes, name)
    return ordering


def _counted_order(
    records: Records, counts: Array, ordering: Ordering, names_episodes: bool
) -> Array | None:
    """The order in which the most rows count up by one step, if that is not the present one."""
    ids = records.arrays.get("episode")
    if not np.isfinite(counts).all():
        return None
    as_written = np.arange(len(records))
    present = as_written if ordering.order is None else ordering.order
    places = as_written if ids is None else stable_order(ids[present])
    by_count = np.empty_like(present)
    by_count[places] = np.lexsort((counts,) if ids is None else (counts, ids))

    def neighbours(order: Array) -> tuple[Array, Array]:
        """Each row that has a following one of the same id, and that row."""
        rows = order if ids is None else order[stable_order(ids[order])]
        inside = slice(None) if ids is None else ~changes(ids[rows])[:-1]
        return rows[:-1][inside], rows[1:][inside]

    def rises(order: Array) -> Array:
        before, after = neighbours(order)
        return np.asarray(counts[after] - counts[before])

    sorted_rises = rises(by_count)
    if not sorted_rises.any():
        return None
    stride = np.median(sorted_rises[sorted_rises > 0])

    def links(order: Array) -> int:
        return int((np.abs(rises(order) - stride) < 0.25 * stride).sum())

    files = np.split(as_written, records.starts[1:])
    newest_first = np.concatenate([rows[::-1] for rows in files]), as_written[::-1]
    best = max((present, as_written, *newest_first), key=links)
    # A log that starts in the middle of an episode gains a link or two from any sorting.
    can_sort = sorted_rises.all() and (ids is not None or not (counts % 1).any())
    if can_sort and links(by_count) >= links(best) + (1 if names_episodes else 3):
        best = by_count
    if best is present or 2 * links(best) <= len(sorted_rises):
        return None
    return None if _counts_down(records, counts, ordering, *neighbours(best)) else best


def _counts_up(counts: Array, ids: Array | None) -> bool:
    """Whether it mostly rises as the rows stand, and only ever falls to its lowest value."""
    timeline = Timeline(len(counts), ids)
    counts, inside = gathered(counts, timeline.rows), ~timeline.last[:-1]
    falls, rises = (counts[1:] < counts[:-1]) & inside, (counts[1:] > counts[:-1]) & inside
    return bool(falls.sum() < rises.sum() and (counts[1:][falls] == counts.min()).all())


def _counts_down(
    records: Records, counts: Array, ordering: Ordering, before: Array, after: Array
) -> bool:
    """Whether the clock, the successors or the flags show that the rows `after` came first."""
    if (seconds := ordering.seconds) is not None and np.ptp(seconds):
        pauses = seconds[after] - seconds[before]
        return bool((pauses < 0).sum() > (pauses > 0).sum())
    if "next_observation" in records.arrays:
        before, after = before[:_SAMPLE_ROWS], after[:_SAMPLE_ROWS]
        now, then = records.arrays["observation"], records.arrays["next_observation"]
        forward = fingerprints(then[before]) == fingerprints(now[after])
        backward = fingerprints(then[after]) == fingerprints(now[before])
        if forward.sum() != backward.sum():
            return bool(backward.sum() > forward.sum())
    at_ends = counts[records.flagged()]
    return 2 * int((at_ends == counts.min()).sum()) > len(at_ends)


def has_true_successors(records: Records) -> bool:
    """Whether the next observation is mostly the following row's, where the observation changes."""
    timeline = Timeline(len(records), records.arrays.get("episode"))
    inside = np.flatnonzero(~(timeline.last | timeline.by_position(records.flagged())))
    before, after = (timeline.rows_at(inside[:_SAMPLE_ROWS] + later) for later in (0, 1))
    now, then = records.arrays["observation"], records.arrays["next_observation"]
    if not len(inside) or now.shape != then.shape:
        return False
    following = fingerprints(now[after])
    agrees = (fingerprints(then[before]) == following)[fingerprints(now[before]) != following]
    return bool(len(agrees) and 3 * agrees.sum() >= 2 * len(agrees))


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
    if schema.time and (schema.time.max_gap or schema.period):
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
    ends |= timeline.by_position(records.flagged())
    seconds = gathered(seconds, timeline.rows)
    return not ((seconds[1:] < seconds[:-1]) & ~ends[:-1]).any()


def _count_repeats(seconds: Array, order: Array) -> int:
    parts = (seconds[order[block.start : block.stop + 1]] for block in blocks(len(order)))
    return sum(int(np.count_nonzero(part[1:] == part[:-1])) for part in parts)
