"""Dividing a log's rows into episodes, by ids, flags, breaks, gaps and empty cells."""

import itertools

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import counted
from rbtool.formats.common.scratch import blocks, build, gathered
from rbtool.formats.schema import Schema
from rbtool.formats.schema.timeline import (
    Timeline,
    are_finite,
    are_interleaved,
    hold_values,
    moved,
)
from rbtool.formats.tables.records import EMPTY_FLAG, FLAG_ROLES, Records

_END_ROLES = ("terminated", "truncated", "done")


class Arrangement:
    """The episodes of some records. Arrays here are by position on the timeline."""

    def __init__(
        self,
        records: Records,
        seconds: Array | None,
        order: Array | None,
        schema: Schema,
        *,
        final_rows: bool,
    ) -> None:
        """With `final_rows`, each episode's last row is only an observation."""
        self._records, self._schema, self._is_timed = records, schema, seconds is not None
        self.notes: list[Problem] = []
        ids = records.arrays.get("episode")
        self.timeline = timeline = Timeline(
            len(records),
            None if ids is None else gathered(ids, order),
            may_interleave=self._is_timed or ids is None or self._are_mixed_in_a_file(ids),
        )
        self.rows = timeline.rows if order is None else gathered(order, timeline.rows)
        """The record at each position. None where the two are the same."""

        self._read_flags()
        if schema.shift_flags:
            timeline.shift_flags(schema.shift_flags, records.tables[0].source)
        if seconds is not None and schema.time and schema.time.max_gap:
            timeline.truncate_at_gaps(gathered(seconds, self.rows), schema.time.max_gap)
        self._flag_other_ends()
        timeline.correct_terminals(schema, final_rows=final_rows)
        if schema.missing in ("split", "hold"):
            self._handle_empty_cells()
        self.is_followed = ~timeline.flagged
        """Whether the following position holds the successor."""
        if final_rows:
            timeline.drop_final_rows(timeline.flagged)
        self.notes += timeline.problems()
        self.episodes = timeline.episode_numbers()

    def records_at(self, positions: Array) -> Array:
        return positions if self.rows is None else self.rows[positions]

    def _by_position(self, values: Array) -> Array:
        return values if self.rows is None else values[self.rows]

    def _first(self, marked: Array) -> str:
        return self._records.place(int(self.records_at(np.array(marked.argmax()))))

    def _are_mixed_in_a_file(self, ids: Array) -> bool:
        """If not, an id that comes back in a later file is another episode."""
        spans = itertools.pairwise([*self._records.starts, len(ids)])
        return any(are_interleaved(ids[start:stop]) for start, stop in spans if start < stop)

    def _read_flags(self) -> None:
        arrays, timeline = self._records.arrays, self.timeline
        flags = {role: self._by_position(arrays[role] > 0) for role in _END_ROLES if role in arrays}
        timeline.terminated |= flags.get("terminated", False)
        timeline.truncated |= flags.get("truncated", False)
        if "done" in flags:
            timeline.flag_ends(
                flags["done"] & ~timeline.flagged, terminal="terminated" not in flags
            )
        says_more = self._schema.time_limit or self._schema.terminated is False
        if list(flags) == ["done"] and not says_more:
            message = (
                "The done flags do not say whether an episode failed or ran out of time, and were "
                "taken as terminals. A schema's `time_limit` or `terminated: false` corrects that."
            )
            self.notes.append(Problem("done_as_terminal", "info", message))

    def _flag_other_ends(self) -> None:
        arrays, timeline = self._records.arrays, self.timeline
        ends, cause = timeline.last.copy(), "where their id or the log ends"
        if "episode" in arrays:
            pass
        elif "next_observation" in arrays and not {"truncated", "done"} & set(arrays):
            ends |= self._find_breaks()
            cause = "where the next observation is not the following row's, or the log ends"
        elif not self._is_timed and not set(_END_ROLES) & set(arrays):
            ends[np.array(self._records.starts) - 1] = True
            cause = "with their file"
        else:
            cause = "with the log"
        ends &= ~timeline.flagged
        terminal = self._schema.ends == "terminal"
        timeline.flag_ends(ends, terminal=terminal)
        # A running system's log simply stops.
        is_plain = self._schema.time and not set(_END_ROLES) & set(arrays) and ends.sum() == 1
        is_said = self._schema.ends or self._schema.terminated is False or is_plain

        def describe(count: int) -> Problem | None:
            message = (
                f"No flag says why {counted(count, 'episode')} stopped {cause}. "
                f"Such an end counts as {'terminal' if terminal else 'truncated'}."
            )
            if not is_said:
                message += (
                    " If the task was over there, put `ends: terminal` in a schema, and otherwise "
                    "`ends: truncated`."
                )
            problem = Problem("unflagged_ends", "info" if is_said else "warning", message)
            return problem if count else None

        timeline.report(ends, describe)

    def _find_breaks(self) -> Array:
        observations = self._records.arrays["observation"]
        successors = self._records.arrays["next_observation"]

        def differ(block: slice) -> Array:
            positions = np.arange(block.start, block.stop)
            rows = self.records_at(positions)
            following = self.records_at(np.minimum(positions + 1, len(observations) - 1))
            stored, seen = successors[rows].astype(float), observations[following].astype(float)
            with np.errstate(invalid="ignore"):  # Allows for float32 beside float64.
                apart = np.abs(stored - seen) > 1e-9 + 2e-7 * np.abs(seen)
            return apart.reshape(len(rows), -1).any(axis=1)

        breaks = build(len(observations), differ, 32 * observations[0].size)
        # A break right beside a flag shows a misplaced flag, which is for the checks to report.
        misplaced = self.timeline.flagged & ~breaks & ~self.timeline.last
        return breaks & ~moved(misplaced, 1) & ~moved(misplaced, -1)

    def _handle_empty_cells(self) -> None:
        arrays, timeline = self._records.arrays, self.timeline
        no_id = self._by_position(arrays.get("without_id", np.zeros(len(timeline.kept), bool)))
        if no_id.any() and timeline.rows is not None:
            raise InputError(
                f"{self._first(no_id)} has no episode id, and episodes are interleaved, so it "
                "could belong to any. Fill the cell, or remove the row."
            )
        empty = self._are_empty() | no_id
        for role in FLAG_ROLES:
            if role in arrays:
                empty |= self._by_position(arrays[role] == EMPTY_FLAG)
        if self._schema.missing == "hold":
            starts = moved(timeline.flagged, 1)
            for values in self._float_arrays():
                hold_values(values, starts, self.rows)
            held, empty = empty, self._are_empty()
            held &= ~empty
            where = f", first at {self._first(held)}" if held.any() else ""
            message = f"`missing: hold` filled empty cells in {counted(int(held.sum()), 'row')}"
            timeline.report(held, lambda _: Problem("cells_held", "info", f"{message}{where}."))
            if not empty.any():
                return
        why = "an empty cell" if self._schema.missing == "split" else "no time or nothing to hold"
        dropped = f"`missing: {self._schema.missing}` dropped {counted(int(empty.sum()), 'row')}"
        dropped += f" with {why}" + (f", first at {self._first(empty)}" if empty.any() else "")
        timeline.report(
            timeline.drop(empty),
            lambda count: Problem(
                "rows_dropped", "info", f"{dropped}. That truncated {counted(count, 'episode')}."
            ),
        )

    def _float_arrays(self) -> list[Array]:
        return [values for values in self._records.arrays.values() if values.dtype.kind == "f"]

    def _are_empty(self) -> Array:
        empty = np.array(self._records.arrays.get("unplaced", np.zeros(len(self._records), bool)))
        for values in self._float_arrays():
            for block in blocks(len(values), values[0].nbytes):
                empty[block] |= ~are_finite(values[block])
        return self._by_position(empty)
