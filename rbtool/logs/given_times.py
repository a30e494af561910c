"""Reading the times that a caller gives to a policy with a clock, as its log's were read."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from rbtool.data.metadata import Clock
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.array_tables import FrameTable
from rbtool.logs.clock_columns import on_local_clock
from rbtool.logs.schema import TimeSchema
from rbtool.logs.table import TableColumn, cells_from_objects
from rbtool.logs.times import TimeReader


def local_times(columns: Mapping[str, Any], clock: Clock) -> Array:
    """Return seconds since 1970 on the log's local clock, and NaN for an empty cell.

    Args:
        columns: The time, or the date and the time of day. Each is one value, or a batch.
    """
    if clock["format"] or clock["day_first"] is not None:
        with suppress(InputError):  # They may also be datetimes, or ISO 8601.
            as_logged = TimeSchema(format=clock["format"], day_first=clock["day_first"])
            return _read(columns, as_logged, clock)
    return _read(columns, TimeSchema(), clock)


def _read(columns: Mapping[str, Any], keys: TimeSchema, clock: Clock) -> Array:
    table, reader, cells = FrameTable({}, "The observation"), TimeReader(keys, None), []
    shapes = {np.shape(values) for values in columns.values()}
    if len(shapes) > 1 or len(shape := shapes.pop()) > 1:
        raise InputError(f"Give one value of {' and '.join(columns)} for each observation.")
    for name, values in columns.items():
        batch: Any = values if shape else np.atleast_1d(values)
        own = cells_from_objects(batch)
        cells.append(TableColumn(table, name, own, np.arange(len(own))))
    if reader.read(cells).all():
        return np.full(shape, np.nan)
    seconds, is_local = reader.finish()
    if reader.is_time_of_day and clock["parts"] == ["hour"]:
        return seconds.reshape(shape)
    if not reader.is_dated:
        raise InputError(
            f"The observation's time, {reader.example}, is no date. Give one such as "
            "2025-03-14 08:30."
        )
    if reader.has_absolute and clock["zone"] is None:
        raise InputError(
            f"The observation's time, {reader.example}, is in UTC or has an offset from it, and "
            "the log's time zone is unknown. Give the local time with no zone, or train with "
            "`time.zone` in the schema."
        )
    if reader.has_absolute:
        seconds = np.where(is_local, seconds, on_local_clock(seconds, clock["zone"]))
    return seconds.reshape(shape)
