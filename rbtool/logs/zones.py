"""Local times as UTC, across the hours that clock changes repeat and skip."""

from collections.abc import Callable
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.clocks import DAY, HOUR
from rbtool.logs.dates import seconds_of
from rbtool.logs.row_arrays import blocks


def localize(
    seconds: Array, local: Array, ids: Array | None, zone: str, place: Callable[[int], str]
) -> int:
    """Changes the `local` rows in place. Gives how many were in an hour that was repeated."""
    import pandas as pd

    # A log may be saved newest first.
    known = seconds[:100_000][local[:100_000]]
    direction = -1 if np.sign(np.diff(known)).sum() < 0 else 1
    nights: dict[tuple[int, int], list[tuple[int, float]]] = {}
    for block in blocks(len(seconds), 128):
        rows = block.start + np.flatnonzero(local[block])
        whole = np.floor(seconds[rows])
        stamps = pd.DatetimeIndex(whole.astype("datetime64[s]"))
        early, late = np.sort(
            [
                seconds_of(pa.array(stamps.tz_localize(zone, np.full(len(rows), summer), "NaT")))
                for summer in (True, False)
            ],
            axis=0,
        )
        if (skipped := np.isnan(early)).any():
            row = int(rows[skipped.argmax()])
            raise InputError(
                f"{place(row)}: {_wall(seconds[row])} never happened in {zone}, where the clocks "
                "went forward then. Correct time.zone: a clock that never changes needs UTC."
            )
        seconds[rows] += early - whole
        for row, delay in zip(rows[early != late], (late - early)[early != late], strict=True):
            night = 0 if ids is None else int(ids[row]), int(seconds[row] // (30 * DAY))
            nights.setdefault(night, []).append((int(row), float(delay)))
    for entries in nights.values():
        rows, delays = map(np.array, zip(*entries[::direction], strict=True))
        seconds[rows] += delays * _are_second_pass(seconds[rows])
    return sum(map(len, nights.values()))


def _are_second_pass(times: Array) -> Array:
    """The second pass starts where time goes back. In a sorted log, each time comes twice."""
    steps = np.diff(times, prepend=-np.inf)
    return np.cumsum(steps < 0) > 0 if (steps < 0).any() else steps == 0


def refuse_clock_change(
    seconds: Array, file_starts: Array, ids: Array | None, place: Callable[[int], str]
) -> None:
    """Sorting would shuffle the two passes of a repeated hour together."""
    back = np.flatnonzero(seconds[1:] < seconds[:-1]) + 1
    if 4 * len(back) > len(seconds):  # The rows are in no order, so one jump means nothing.
        return
    usual = np.nanmedian(np.abs(np.diff(seconds[:1000]))) if len(back) else 0
    for row in back[~np.isin(back, file_starts)].tolist():
        jump = seconds[row - 1] - seconds[row]
        is_an_hour = jump <= HOUR and jump + 2 * usual >= 0.9 * HOUR
        at_night = (seconds[row] + HOUR) % DAY < 5 * HOUR
        if is_an_hour and at_night and (ids is None or ids[row] in ids[max(0, row - 999) : row]):
            raise InputError(
                f"{place(row)}: the time goes back to {_wall(seconds[row])}, as when clocks "
                "change. In a schema, put the log's time zone under `time`, such as "
                "`zone: Europe/Berlin`, or `zone: UTC` if its clock never changes."
            )


def _wall(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}"
