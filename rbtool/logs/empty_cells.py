"""What `missing: split` and `missing: hold` do to a log's rows."""

from collections.abc import Callable

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.records import EMPTY_FLAG, FLAG_ROLES, Records
from rbtool.logs.row_arrays import blocks
from rbtool.logs.timeline import Timeline, are_finite, hold_values, moved
from rbtool.wording import counted


def handle_empty_cells(
    rule: str, records: Records, timeline: Timeline, rows: Array | None, place: Callable[[int], str]
) -> None:
    """`rows` is the record at each position, and `place` words where a position is."""

    def among_steps(marked: Array) -> Array:
        return np.asarray((marked if rows is None else marked[rows]) & timeline.kept)

    def first(marked: Array) -> str:
        return f", first at {place(int(marked.argmax()))}" if marked.any() else ""

    arrays = records.arrays
    no_id = among_steps(arrays.get("without_id", np.zeros(len(records), bool)))
    if no_id.any() and timeline.rows is not None:
        raise InputError(
            f"{place(int(no_id.argmax()))} has no episode id, and episodes are interleaved, so it "
            "could belong to any. Fill the cell, or remove the row."
        )
    empty = among_steps(are_empty(records)) | no_id
    for role in FLAG_ROLES:
        if role in arrays:
            empty |= among_steps(arrays[role] == EMPTY_FLAG)
    if rule == "hold":
        starts = moved(timeline.flagged | timeline.last, 1)
        for values in float_arrays(records):
            hold_values(values, starts, rows)
        held, empty = empty, among_steps(are_empty(records))
        held &= ~empty
        message = f"`missing: hold` filled empty cells in {counted(int(held.sum()), 'row')}"
        timeline.report(held, lambda _: Problem("cells_held", "info", f"{message}{first(held)}."))
        if not empty.any():
            return
    why = "an empty cell" if rule == "split" else "no time or nothing to hold"
    dropped = f"`missing: {rule}` dropped {counted(int(empty.sum()), 'row')} with {why}"
    timeline.report(
        timeline.drop(empty),
        lambda count: Problem(
            "rows_dropped",
            "info",
            f"{dropped}{first(empty)}. That truncated {counted(count, 'episode')}.",
        ),
    )


def float_arrays(records: Records) -> list[Array]:
    return [values for values in records.arrays.values() if values.dtype.kind == "f"]


def are_empty(records: Records) -> Array:
    empty = np.array(records.arrays.get("unplaced", np.zeros(len(records), bool)))
    for values in float_arrays(records):
        for block in blocks(len(values), values[0].nbytes):
            empty[block] |= ~are_finite(values[block])
    return empty
