"""The order in which a log's rows happened.

The clock gives it first. Files that cover the same times are then checked, and their copied rows
dropped. Last, a step counter overrules both the clock and the files where it shows a better order.
"""

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.chunks import rows_differ
from rbtool.logs.clocks import DAY, HOUR, ZONE_FIX, is_repeated_hour, pass_midnights, settle_times
from rbtool.logs.episodes import Timeline
from rbtool.logs.records import SAMPLE_ROWS, Records
from rbtool.logs.row_arrays import (
    Spool,
    blocks,
    build,
    fingerprints,
    group_rows,
    map_rows,
    run_ends,
    shifted,
    stable_order,
    take,
)
from rbtool.logs.schema import SourceSchema
from rbtool.wording import counted, quoted_list, shown

_SEAM_ROWS = 5
"""How many rows may stray across each of the two seams of a file."""
_APART_FIX = (
    "If they are of different machines, add a column that names the machine and list it under "
    "`episode` in a schema, or give `rbtool convert` a folder or a quoted pattern for each."
)


def order_rows(records: Records) -> None:
    """Set the records' `seconds` and `order`, and leave out the rows that several files share."""
    schema = records.columns.schema
    if records.columns.roles.time:
        _order_by_time(records)
        # Resampling takes the latest value, so a copy of a reading matters only to a sum.
        if records.times.is_dated and (
            not schema.holds_readings or schema.time_keys.rewards == "sum"
        ):
            _drop_copies(records)
    _order_by_counter(records)


def _order_by_time(records: Records) -> None:
    schema, times = records.columns.schema, records.times
    records.seconds = seconds = settle_times(records)
    is_time_of_day = times.is_time_of_day and seconds.max() <= DAY
    if is_time_of_day:
        pass_midnights(records, seconds)
    back = seconds[1:] < seconds[:-1]
    if not back.any() or (not times.is_dated and _restarts_with_episodes(records, seconds)):
        return

    name = quoted_list(records.columns.roles.time)
    if is_time_of_day and (far_back := seconds[:-1] - seconds[1:] > HOUR).any():
        where = records.place(int(far_back.argmax()) + 1)
        doubt = f"{name} has no dates and goes back at {where}, perhaps to another day"
        fix = (
            "Add the dates as a column, and name both in a schema: `time: {column: [date, time]}`."
        )
        if schema.time or schema.long or schema.join:
            raise InputError(f"{doubt}, so the rows cannot be ordered by it. {fix}")
        _drop_time(
            records,
            f"{doubt}, so it was not taken as the time, and the rows keep their order. {fix}",
        )
    elif not (schema.time or schema.long or schema.join or times.is_dated):
        if times.keys.unit:  # A number that restarts, or only falls, may still count steps.
            records.counters[records.columns.roles.time[0]] = seconds
        _drop_time(
            records,
            f"{name} goes back at {records.place(int(back.argmax()) + 1)}, so it was not taken as "
            "the time. To sort the rows by it, name it as `time` in a schema. If it starts again "
            "with each episode, name it as `step`.",
        )
    else:
        _sort_by_time(records, seconds, back)


def _drop_time(records: Records, message: str) -> None:
    """Go on without a column that was only named like a time."""
    records.seconds, records.columns.roles.time = None, []
    del records.arrays["without_time"]
    records.notes = [Problem("time_not_used", "info", message)]


def _restarts_with_episodes(records: Records, seconds: Array) -> bool:
    """Tell whether the clock goes back only between episodes."""
    timeline = Timeline(len(records), records.ids)
    ends = timeline.last
    for counts in records.counters.values():
        restarts = before_restarts(counts := take(counts, timeline.rows))
        if records.columns.schema.step or counts_steps(counts, restarts, np.zeros_like(ends)):
            ends |= restarts
    ends |= timeline.by_position(records.flagged())
    seconds = take(seconds, timeline.rows)
    return not ((seconds[1:] < seconds[:-1]) & ~ends[:-1]).any()


def _sort_by_time(records: Records, seconds: Array, back: Array) -> None:
    """Sort the rows, unless that would shuffle several series together.

    Args:
        back: Marks each row whose following row has an earlier time.
    """
    if back.sum() > (seconds[1:] > seconds[:-1]).sum():  # Newest first, also among equal times.
        order = stable_order(map_rows(np.negative, seconds))[::-1]
        records.order = order = build(len(order), order.__getitem__)
    else:
        records.order = order = stable_order(seconds)
    if records.columns.schema.long or isinstance(records.columns.schema, SourceSchema):
        return  # Each signal has its own times, and may have its own file.
    _check_overlaps(records, seconds, order)
    is_counted = any(np.mean(np.abs(np.diff(c)) == 1) > 0.5 for c in records.counters.values())
    if records.ids is None and not is_counted and 2 * _count_ties(seconds, order) >= len(seconds):
        raise InputError(
            f"{records.place(int(back.argmax()) + 1)}: the time goes back, and most times occur "
            "more than once, so the log holds several series. Name the column that tells them "
            "apart as `episode` in a schema, or remove the rows that are copies."
        )
    back[[start - 1 for start in records.starts if 0 < start < len(seconds)]] = False
    if back.any():
        records.note(
            "rows_sorted",
            f"The rows were sorted by time, which goes back {counted(int(back.sum()), 'time')}, "
            f"first at {records.place(int(back.argmax()) + 1)}.",
        )


def _count_ties(seconds: Array, order: Array) -> int:
    parts = (seconds[order[block.start : block.stop + 1]] for block in blocks(len(order)))
    return sum(int(np.count_nonzero(part[1:] == part[:-1])) for part in parts)


def _check_overlaps(records: Records, seconds: Array, order: Array) -> None:
    """Refuse files that take turns within an episode, and warn of a few rows at a seam."""
    lows, highs = _sorted_spans(records, seconds)
    if (lows[1:] >= highs[:-1]).all():
        return
    ids = records.ids
    firsts, lengths = _runs_of_one_file(records, seconds, Timeline(len(order), ids, order).rows)
    files = records.file_of(firsts)
    series = 0 if ids is None else np.cumsum(shifted(run_ends(ids[firsts]), 1))
    # A part is what one file has of one series. Each later run of a part resumes it.
    _, openings, parts = np.unique(
        series * len(records.starts) + files, return_index=True, return_inverse=True
    )
    resumes = np.ones(len(firsts), bool)
    resumes[openings] = False
    turns, rows = np.bincount(parts) - 1, np.bincount(parts, lengths)
    # One long run inside another file fills a gap in it.
    resumes &= (turns[parts] > 1) | (np.roll(lengths, 1) <= _SEAM_ROWS)
    if not resumes.any():
        return

    is_mixed = (turns > 2 * _SEAM_ROWS) | ((turns > 1) & (2 * turns > rows))
    mixed = resumes & is_mixed[parts]
    run = int((mixed if mixed.any() else resumes).argmax())
    one, other = (records.tables[file].source for file in sorted(files[run - 1 : run + 1]))
    cause = (
        f"{one} and {other} overlap in time{'' if ids is None else ' under the same id'}, as at "
        f"{records.place(int(firsts[run]))}"
    )
    lacks_zone = records.times.has_local and not records.times.keys.zone
    if lacks_zone and np.ptp(seconds) > 2 * HOUR and is_repeated_hour(seconds[firsts[resumes]]):
        raise InputError(f"{cause}, as when clocks change. {ZONE_FIX}.")
    if (
        mixed.any() and not records.columns.schema.episode
    ):  # An id that the schema names is trusted.
        raise InputError(
            f"{cause}, so sorting would shuffle their rows into one episode. {_APART_FIX} If they "
            "are one series, join them in one file."
        )
    message = f"{cause}, and were sorted into each other there. {_APART_FIX}"
    records.notes.append(Problem("overlapping_files", "warning", message))


def _sorted_spans(records: Records, seconds: Array) -> Array:
    """Return the earliest time of each file, sorted, and the latest time of each, sorted."""
    parts = [part for part in np.split(seconds, records.starts[1:]) if len(part)]
    return np.sort([[part.min() for part in parts], [part.max() for part in parts]])


def _runs_of_one_file(records: Records, seconds: Array, order: Array | None) -> tuple[Array, Array]:
    """Return the first row and the length of each run of one file and id, without copied rows."""
    assert order is not None
    arrays, firsts, places = records.arrays, Spool(), Spool()
    ids = [] if records.ids is None else [records.ids]
    count, previous = 0, order[:0]
    for block in blocks(len(order), 64 + 2 * arrays["observation"][0].nbytes):
        rows = order[block]
        rows = np.append(previous, rows[~arrays["without_time"][rows]])
        copies = np.flatnonzero(seconds[rows[1:]] == seconds[rows[:-1]]) + 1
        for values in (*ids, arrays["observation"], arrays["action"]):
            copies = copies[~rows_differ(values[rows[copies]], values[rows[copies - 1]])]
        rows = np.delete(rows, copies)
        starts = np.arange(len(rows)) == 0
        for labels in (records.file_of(rows), *(one[rows] for one in ids)):
            starts[1:] |= labels[1:] != labels[:-1]
        new = slice(len(previous), None)
        firsts.append(rows[new][starts[new]])
        places.append(count + np.flatnonzero(starts[new]))
        count, previous = count + len(rows[new]), rows[-1:]
    return firsts.finish(), np.diff(places.finish(), append=count)


def _drop_copies(records: Records) -> None:
    """Leave out the rows that an earlier file has too, as where two exports overlap."""
    assert records.seconds is not None
    if not (copies := _find_copies(records, records.seconds)).any():
        return
    records.note(
        "copied_rows",
        f"Left out {counted(int(copies.sum()), 'row')} that an earlier file has too, first at "
        f"{records.place(int(copies.argmax()))}.",
    )
    kept = np.flatnonzero(~copies)
    if records.order is not None:
        records.order = np.searchsorted(kept, records.order[~copies[records.order]])
    records.arrays = {name: take(values, kept) for name, values in records.arrays.items()}
    records.counters = {name: take(values, kept) for name, values in records.counters.items()}
    records.starts = np.searchsorted(kept, records.starts).tolist()
    records.seconds = take(records.seconds, kept)


def _find_copies(records: Records, seconds: Array) -> Array:
    """Mark the rows whose time, id, observation and action an earlier file has too."""
    arrays, copies = records.arrays, np.zeros(len(records), bool)
    lows, highs = _sorted_spans(records, seconds)
    if (lows[1:] > highs[:-1]).all():
        return copies
    covering_files = np.searchsorted(lows, seconds, "right") - np.searchsorted(highs, seconds)
    if not len(rows := np.flatnonzero((covering_files > 1) & ~arrays["without_time"])):
        return copies

    def fingerprints_of(values: Array) -> Array:
        return build(
            len(rows), lambda block: fingerprints(values[rows[block]]), 16 * values[0].size
        )

    keys = [seconds[rows], *([] if records.ids is None else [records.ids[rows]])]
    compared = ["observation", "action"]
    if records.columns.schema.holds_readings:  # A reading may be of neither.
        compared += sorted(arrays.keys() & {"reward", "terms"})
    keys += [fingerprints_of(arrays[role]) for role in compared]
    order = np.lexsort(keys)
    repeats = np.append(False, np.all([key[order[1:]] == key[order[:-1]] for key in keys], axis=0))
    files = records.file_of(rows[order])
    originals = np.maximum.accumulate(np.where(repeats, 0, np.arange(len(rows))))
    copies[rows[order]] = files != files[originals]
    return copies


def _order_by_counter(records: Records) -> None:
    """Let a step counter overrule the clock and the files, where it shows a better order."""
    counters = records.counters
    if records.order is None and any(_counts_up(one, records.ids) for one in counters.values()):
        return
    for name, counts in counters.items():
        if (order := _counted_order(records, counts)) is not None:
            other = "the log's own order" if records.order is None else "the order of their times"
            records.order, records.ordered_by = order, name
            records.notes = [note for note in records.notes if note.kind != "rows_sorted"]
            message = f"The rows follow the step counter {shown(name)}, and not {other}."
            records.note("ordered_by_step", message)
            return


def _counts_up(counts: Array, ids: Array | None) -> bool:
    """Tell whether a counter mostly rises as the rows stand, and falls only to its lowest value."""
    rows, is_last = group_rows(ids, len(counts))
    counts, inside = take(counts, rows), ~is_last[:-1]
    falls, rises = (counts[1:] < counts[:-1]) & inside, (counts[1:] > counts[:-1]) & inside
    return bool(falls.sum() < rises.sum() and (counts[1:][falls] == counts.min()).all())


def _counted_order(records: Records, counts: Array) -> Array | None:
    """Return the order in which the most rows count up by one step, unless it is the present one.

    The candidates are the order of the files, each file or all of them newest first, and each id's
    rows sorted by the counter.
    """
    if not np.isfinite(counts).all():
        return None
    as_written = np.arange(len(records))
    present = as_written if records.order is None else records.order
    by_count = _sorted_within_ids(records, counts, present)

    def rises(order: Array) -> Array:
        before, after = _neighbours(records, order)
        return counts[after] - counts[before]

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
    margin = 1 if records.columns.names_episodes else 3
    can_sort = sorted_rises.all() and (records.ids is not None or not (counts % 1).any())
    if can_sort and links(by_count) >= links(best) + margin:
        best = by_count
    if best is present or 2 * links(best) <= len(sorted_rises):
        return None
    return None if _counts_down(records, counts, *_neighbours(records, best)) else best


def _sorted_within_ids(records: Records, counts: Array, order: Array) -> Array:
    """Return an order in which each id keeps its places, and fills them by rising count."""
    grouping, is_last = group_rows(None if records.ids is None else records.ids[order], len(order))
    places = slice(None) if grouping is None else grouping
    rows, by_count = order[places], np.empty_like(order)
    by_count[places] = rows[np.lexsort((counts[rows], np.cumsum(shifted(is_last, 1))))]
    return by_count


def _neighbours(records: Records, order: Array) -> tuple[Array, Array]:
    """Return each row that another of its id follows in this order, and that other row."""
    grouping, is_last = group_rows(None if records.ids is None else records.ids[order], len(order))
    rows, inside = order if grouping is None else order[grouping], ~is_last[:-1]
    return rows[:-1][inside], rows[1:][inside]


def _counts_down(records: Records, counts: Array, before: Array, after: Array) -> bool:
    """Tell whether the clock, the successors or the flags show that the rows `after` came first."""
    if (seconds := records.seconds) is not None and np.ptp(seconds):
        pauses = seconds[after] - seconds[before]
        return bool((pauses < 0).sum() > (pauses > 0).sum())
    if "next_observation" in records.arrays:
        before, after = before[:SAMPLE_ROWS], after[:SAMPLE_ROWS]
        now, then = records.arrays["observation"], records.arrays["next_observation"]
        forward = fingerprints(then[before]) == fingerprints(now[after])
        backward = fingerprints(then[after]) == fingerprints(now[before])
        if forward.sum() != backward.sum():
            return bool(backward.sum() > forward.sum())
    at_ends = counts[records.flagged()]
    return 2 * int((at_ends == counts.min()).sum()) > len(at_ends)


def before_restarts(counts: Array) -> Array:
    """Mark the rows after which a counter falls, or is at its lowest value again."""
    lowest = np.fmin.reduce(counts)

    def part(block: slice) -> Array:
        values = counts[block.start : block.stop + 1]
        following = np.append(values[1:], np.nan)
        restarts = (following < values) | ((following == values) & (values == lowest))
        return restarts[: block.stop - block.start]

    return build(len(counts), part)


def counts_steps(counts: Array, restarts: Array, ends: Array) -> bool:
    """Tell whether a column that is only named like a step counter behaves like one.

    Args:
        ends: The ends that flags or ids show. A counter of batches, say, does not restart there.
    """
    restarted = counts[1:][restarts[:-1]]
    if not len(restarted):
        return False
    stalls = np.count_nonzero((counts[1:] == counts[:-1]) & ~restarts[:-1])
    rises = np.count_nonzero(counts[1:] > counts[:-1])
    agrees = (restarts | shifted(restarts, 1) | shifted(restarts, -1))[:-1][ends[:-1]]
    restarts_from_lowest = np.mean(restarted == np.fmin.reduce(counts)) >= 0.8
    return bool(10 * stalls < rises and restarts_from_lowest and 2 * agrees.sum() >= len(agrees))
