"""Files that cover the same times, whose rows sorting would shuffle together."""

from datetime import UTC, datetime

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.chunks import rows_differ
from rbtool.logs.clocks import HOUR
from rbtool.logs.records import Records
from rbtool.logs.reset_rows import fingerprints
from rbtool.logs.row_arrays import Spool, blocks, build, gathered, stable_order
from rbtool.logs.schema import Schema

_SEAM_ROWS = 5
"""How many rows may stray across each of a file's two seams."""
_APART = (
    "If they are of different machines, add a column that names the machine and list it under "
    "`episode` in a schema, or give `rbtool convert` a folder or a quoted pattern for each."
)
_ZONE = "In a schema, put the log's time zone under `time`, such as `zone: Europe/Berlin`."


def check_overlaps(
    records: Records, seconds: Array, order: Array, schema: Schema, *, lacks_zone: bool
) -> list[Problem]:
    """Refuses files that take turns within an episode, unless a seam explains it."""
    if not _spans_overlap(records, seconds):
        return []
    ids = records.arrays.get("episode")
    if ids is not None:
        order = gathered(order, stable_order(gathered(ids, order)))
    firsts, lengths = _runs(records, seconds, order)
    files = np.searchsorted(records.starts, firsts, "right") - 1
    series = 0 if ids is None else np.cumsum(np.diff(ids[firsts], prepend=ids[firsts[0]]) != 0)
    _, openings, parts = np.unique(
        series * len(records.starts) + files, return_index=True, return_inverse=True
    )
    resumes = np.ones(len(firsts), bool)
    resumes[openings] = False
    turns, rows = np.bincount(parts) - 1, np.bincount(parts, lengths)
    # One long run inside another file fills a gap in it.
    resumes &= (turns[parts] > 1) | (np.roll(lengths, 1) <= _SEAM_ROWS)
    if not resumes.any():
        return []

    is_mixed = (turns > 2 * _SEAM_ROWS) | ((turns > 1) & (2 * turns > rows))
    mixed = resumes & is_mixed[parts]
    run = int((mixed if mixed.any() else resumes).argmax())
    one, other = (records.tables[file].source for file in sorted(files[run - 1 : run + 1]))
    cause = (
        f"{one} and {other} overlap in time{'' if ids is None else ' under the same id'}, as at "
        f"{records.place(int(firsts[run]))}"
    )
    if lacks_zone and _is_repeated_hour(seconds[firsts[resumes]], seconds):
        raise InputError(f"{cause}, as when clocks change. {_ZONE}")
    if mixed.any() and not schema.episode:  # An id that the schema names is taken at its word.
        raise InputError(
            f"{cause}, so sorting would shuffle their rows into one episode. {_APART} If they are "
            "one series, join them in one file."
        )
    message = f"{cause}, and were sorted into each other there. {_APART}"
    return [Problem("overlapping_files", "warning", message)]


def find_copies(records: Records, seconds: Array) -> Array:
    """Marks the rows whose time, id, observation and action an earlier file has too."""
    arrays, copies = records.arrays, np.zeros(len(records), bool)
    spans = np.array(
        [(part.min(), part.max()) for part in np.split(seconds, records.starts[1:]) if len(part)]
    )
    lows, highs = np.sort(spans, axis=0).T
    if (lows[1:] > highs[:-1]).all():
        return copies
    covers = np.searchsorted(lows, seconds, "right") - np.searchsorted(highs, seconds)
    if not len(rows := np.flatnonzero((covers > 1) & ~arrays["unplaced"])):
        return copies
    keys = [seconds[rows], *([arrays["episode"][rows]] if "episode" in arrays else [])]
    keys += [_fingerprints_at(arrays[role], rows) for role in ("observation", "action")]
    order = np.lexsort(keys)
    repeats = np.append(False, np.all([key[order[1:]] == key[order[:-1]] for key in keys], axis=0))
    files = np.searchsorted(records.starts, rows[order], "right")
    originals = np.maximum.accumulate(np.where(repeats, 0, np.arange(len(rows))))
    copies[rows[order]] = files != files[originals]
    return copies


def _fingerprints_at(values: Array, rows: Array) -> Array:
    return build(len(rows), lambda block: fingerprints(values[rows[block]]), 16 * values[0].size)


def _spans_overlap(records: Records, seconds: Array) -> bool:
    parts = (part for part in np.split(seconds, records.starts[1:]) if len(part))
    spans = np.array(sorted((part.min(), part.max()) for part in parts))
    return bool((spans[1:, 0] < spans[:-1, 1]).any())


def _runs(records: Records, seconds: Array, order: Array) -> tuple[Array, Array]:
    """The first row and the length of each run of one file and id. Copies count for nothing."""
    arrays, firsts, places = records.arrays, Spool(), Spool()
    ids = [arrays["episode"]] if "episode" in arrays else []
    count, previous = 0, order[:0]
    for block in blocks(len(order), 64 + 2 * arrays["observation"][0].nbytes):
        rows = order[block]
        rows = np.append(previous, rows[~arrays["unplaced"][rows]])
        copies = np.flatnonzero(seconds[rows[1:]] == seconds[rows[:-1]]) + 1
        for values in (*ids, arrays["observation"], arrays["action"]):
            copies = copies[~rows_differ(values[rows[copies]], values[rows[copies - 1]])]
        rows = np.delete(rows, copies)
        starts = np.arange(len(rows)) == 0
        for labels in (np.searchsorted(records.starts, rows, "right"), *(one[rows] for one in ids)):
            starts[1:] |= labels[1:] != labels[:-1]
        new = slice(len(previous), None)
        firsts.append(rows[new][starts[new]])
        places.append(count + np.flatnonzero(starts[new]))
        count, previous = count + len(rows[new]), rows[-1:]
    return firsts.finish(), np.diff(places.finish(), append=count)


def _is_repeated_hour(times: Array, seconds: Array) -> bool:
    """Clocks go back for an hour, on a weekend night in the autumn of either hemisphere."""
    if np.ptp(times) > HOUR or np.ptp(seconds) <= 2 * HOUR:
        return False
    night = datetime.fromtimestamp(times.min() + HOUR, UTC)
    return night.hour < 5 and night.weekday() >= 5 and night.month in (3, 4, 10, 11)
