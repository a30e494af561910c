"""Times of day with no date, as seconds since the midnight before the first row."""

import numpy as np

from rbtool.data.steps import Array
from rbtool.logs.row_arrays import blocks

HOUR, DAY = 3600, 86400


def pass_midnights(seconds: Array) -> int:
    """Adds a day, in place, wherever the clock falls by over half of one. Gives how many."""
    previous, days = seconds[0], 0
    for block in blocks(len(seconds)):
        steps, previous = np.diff(seconds[block], prepend=previous), seconds[block.stop - 1]
        # A leap of nearly a day is a row from just before midnight that was written after it.
        passed = days + np.cumsum((steps < -DAY / 2).astype(int) - (steps >= DAY - HOUR))
        seconds[block] += DAY * passed
        days = int(passed[-1])
    return abs(days)


def first_open_day(seconds: Array) -> int | None:
    """The first row that goes back so far that it may be of another day."""
    falls = np.flatnonzero(seconds[1:] < seconds[:-1]) + 1
    far = falls[seconds[falls - 1] - seconds[falls] > HOUR]
    return int(far[0]) if len(far) else None
