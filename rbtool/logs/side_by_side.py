"""Refusing a table in which each signal has a time column of its own.

A spreadsheet's add-in exports a historian's tags so. The cells of a row are then from different
times, and reading them as one step would give it values from its future.
"""

from contextlib import suppress
from itertools import pairwise

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.columns import LogColumns
from rbtool.logs.names import name_key
from rbtool.logs.schema import Schema
from rbtool.logs.table import Table, TableBatch, TableColumn
from rbtool.logs.times import TimeReader
from rbtool.wording import shown


def refuse_signals_side_by_side(table: Table, columns: LogColumns) -> None:
    """Refuse a used column that follows another time column, named as the log's own is."""
    names, used = table.header.columns, set(columns.used())
    following = dict(pairwise(names))
    if table.signals or len(columns.roles.time) != 1:
        return
    if (time := columns.roles.time[0]) not in following:
        return
    for other, signal in following.items():
        if (
            signal in used
            and other not in (*used, *columns.ignored)
            and _naming(other, signal) == _naming(time, following[time])
            and _are_far_apart(table, time, other, columns.schema)
        ):
            raise InputError(
                f"In {table.source}, {shown(signal)} has times of its own, in {shown(other)}, and "
                f"they differ from those in {shown(time)}. So a row is not one moment. Export a "
                "long table with a row for each reading, or put each signal on a sheet of its own "
                f"and `join` those. If the rows are right as they are, `ignore` {shown(other)}."
            )


def _naming(time: str, signal: str) -> tuple[set[str], bool]:
    """Return the words of a time's name that its signal's lacks, and whether they share any."""
    own, others = (
        {word for word in name_key(name).split("_") if not word.isdigit()}
        for name in (time, signal)
    )
    return own - others, bool(own & others)


def _are_far_apart(table: Table, time: str, other: str, schema: Schema) -> bool:
    """Tell whether two columns' first times differ anywhere by over half of a usual step."""
    with suppress(InputError, StopIteration):  # One of them holds no times.
        batch = next(table.batches([time, other]))
        own, theirs = (_seconds(table, batch, name, schema) for name in (time, other))
        if len(pauses := np.diff(np.unique(own[np.isfinite(own)]))):
            return bool((np.abs(own - theirs) > np.median(pauses) / 2).any())
    return False


def _seconds(table: Table, batch: TableBatch, name: str, schema: Schema) -> Array:
    reader = TimeReader(schema.time_keys, schema.decimal)
    is_empty = reader.read([TableColumn(table, name, batch.cells[name], batch.rows)])
    return np.full(len(is_empty), np.nan) if is_empty.all() else reader.finish()[0]
