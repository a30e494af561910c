"""The schema's `clock`: the hour, the weekday and the season, as columns of the observation.

Each is a point on a circle, so that 23:59 lies beside 00:00. A log and a policy both compute them
here, from the time on the log's local clock.
"""

from collections.abc import Sequence

import numpy as np

from rbtool.data.metadata import Clock
from rbtool.data.steps import Array

TURNS = {
    "hour": "(seconds since midnight) / 86400",
    "weekday": "(whole days since Monday) / 7",
    "season": "(whole days since 1 January) / 365.25",
}
"""How far each part has gone round its circle."""

_DAY = 86400
_THURSDAY = 3
"""The weekday of 1 January 1970."""


def clock_names(clock: Clock | None) -> list[str]:
    return [f"{part}_{wave}" for part in clock["parts"] for wave in ("sin", "cos")] if clock else []


def clock_formulas(clock: Clock) -> dict[str, str]:
    """Say how each column is computed, for a program that has to do it without rbtool."""
    waves = (f"{wave}(2 pi {TURNS[part]})" for part in clock["parts"] for wave in ("sin", "cos"))
    return dict(zip(clock_names(clock), waves, strict=True))


def clock_values(parts: Sequence[str], local: Array) -> Array:
    """Return the float32 [rows, columns] for these seconds since 1970 on a local clock."""
    is_known = np.isfinite(local)
    days, seconds = np.divmod(np.where(is_known, local, 0), _DAY)
    dates = days.astype(np.int64).astype("datetime64[D]")
    turns = {
        "hour": seconds / _DAY,
        "weekday": (days + _THURSDAY) % 7 / 7,
        "season": (dates - dates.astype("datetime64[Y]")).astype(np.int64) / 365.25,
    }
    columns = [wave(2 * np.pi * turns[part]) for part in parts for wave in (np.sin, np.cos)]
    return np.where(is_known[:, None], np.stack(columns, axis=1), np.nan).astype(np.float32)


def on_local_clock(seconds: Array, zone: str | None) -> Array:
    """Return what the clocks of a zone show at these times in UTC. Without one, they are local."""
    if zone is None:
        return seconds
    import pandas as pd

    whole = np.floor(np.nan_to_num(seconds)).astype(np.int64)
    stamps = pd.DatetimeIndex(whole.astype("datetime64[s]"), tz="UTC")
    shown = stamps.tz_convert(zone).tz_localize(None).to_numpy().astype("datetime64[s]")
    return np.asarray(seconds + (shown.astype(np.int64) - whole))
