"""Dividing a log's rows into episodes, by ids, flags, counters, breaks, gaps and empty cells."""

import itertools
from collections.abc import Callable

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import shown
from rbtool.formats.common.scratch import build, gathered
from rbtool.formats.schema import Schema
from rbtool.formats.schema.reset_rows import Evidence, are_rewarded, drop_reset_rows, fingerprints
from rbtool.formats.schema.timeline import Timeline, are_finite, are_interleaved, moved
from rbtool.formats.tables.empty_cells import handle_empty_cells
from rbtool.formats.tables.endings import before_restarts, counts_steps, report_stray_flags
from rbtool.formats.tables.ordering import Ordering
from rbtool.formats.tables.records import EMPTY_CELL, END_ROLES, Records
from rbtool.formats.tables.roles import Assignment
from rbtool.wording import counted


class Arrangement:
    """The episodes of some records. Arrays here are by position on the timeline."""

    def __init__(
        self,
        records: Records,
        assignment: Assignment,
        ordering: Ordering,
        schema: Schema,
        *,
        final_rows: bool,
    ) -> None:
        """With `final_rows`, an episode's last row is no step unless its successor is known."""
        seconds, order, self._assignment = ordering.seconds, ordering.order, assignment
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
        self._finals = np.zeros((2, 0), np.int64)
        """The positions of ends, and of the dropped rows that hold their final observations."""
        if schema.reset_rows:
            self._drop_reset_rows()
        self._cause = self._mark_ends()
        self._drop_bare_rows()
        self._report_stray_flags()
        if seconds is not None and schema.time and schema.time.max_gap:
            timeline.truncate_at_gaps(gathered(seconds, self.rows), schema.time.max_gap)
        self._flag_other_ends()
        self._finals = self._finals[:, np.argsort(self._finals[0])]
        has_final = timeline.marks(self._finals[0])
        timeline.correct_terminals(schema, ~has_final if final_rows else None)
        if schema.missing in ("split", "hold"):
            handle_empty_cells(schema.missing, records, timeline, self.rows, self._place)
        self.is_followed = ~(timeline.flagged | timeline.last) | has_final
        """Whether some row holds the successor."""
        if final_rows:
            timeline.drop_final_rows(~self.is_followed)
        self.notes += timeline.problems()
        self.episodes = timeline.episode_numbers()

    def records_at(self, positions: Array) -> Array:
        return positions if self.rows is None else self.rows[positions]

    def records_after(self, positions: Array) -> Array:
        """Those that hold the successors. A step that has none gets its own record."""
        following, (ends, finals) = positions + self.is_followed[positions], self._finals
        if len(ends):
            nearest = np.minimum(np.searchsorted(ends, positions), len(ends) - 1)
            following = np.where(ends[nearest] == positions, finals[nearest], following)
        return self.records_at(following)

    def _by_position(self, values: Array) -> Array:
        return values if self.rows is None else values[self.rows]

    def _place(self, position: int) -> str:
        return self._records.place(int(self.records_at(np.array(position))))

    def _each_row(self, role: str, compute: Callable[[Array], Array]) -> Array | None:
        if (values := self._records.arrays.get(role)) is None:
            return None
        rows = build(len(values), lambda block: compute(values[block]), 16 * values[0].size)
        return gathered(rows, self.rows)

    def _are_mixed_in_a_file(self, ids: Array) -> bool:
        """If not, an id that comes back in a later file is another episode."""
        spans = itertools.pairwise([*self._records.starts, len(ids)])
        return any(are_interleaved(ids[start:stop]) for start, stop in spans if start < stop)

    def _read_flags(self) -> None:
        arrays, timeline = self._records.arrays, self.timeline
        flags = {role: self._by_position(arrays[role] > 0) for role in END_ROLES if role in arrays}
        if "not_done" in flags:
            flags["done"] = flags.pop("not_done") | flags.get("done", False)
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
            self.notes.append(Problem("ends_not_told_apart", "info", message))

    def _drop_reset_rows(self) -> None:
        evidence = Evidence(
            self._each_row("reward", are_rewarded),
            self._each_row("observation", fingerprints),
            self._each_row("next_observation", fingerprints),
        )
        source = self._records.tables[0].source
        pairs = np.array(drop_reset_rows(self.timeline, evidence, source, self._place))
        is_whole = self._each_row("observation", are_finite)
        assert is_whole is not None
        self._finals = pairs[:, is_whole[pairs[1]]]

    def _mark_ends(self) -> str | None:
        """Adds those of a counter or of files. Words where episodes end, unless at breaks."""
        arrays, timeline, roles = self._records.arrays, self.timeline, self._assignment.roles
        known = timeline.flagged | (timeline.last & timeline.kept & self._assignment.names_episodes)
        roles.step = []
        for name, counts in self._records.counters.items():
            restarts = before_restarts(counts := gathered(counts, self.rows))
            if self._schema.step or counts_steps(counts, restarts, known):
                roles.step = [name]
                timeline.last |= restarts
                return f"where {shown(name)} restarts or the rows end"
        if "episode" in arrays:
            return "where the id or the log ends"
        if "next_observation" in arrays and not {"truncated", "done"} & set(arrays):
            return None
        if not self._is_timed and not set(END_ROLES) & set(arrays):
            timeline.last[np.array(self._records.starts) - 1] = True
            return "with the file"
        return "with the log"

    def _drop_bare_rows(self) -> None:
        """Where episodes end with a row that has no action, that is the final observation."""
        timeline, arrays = self.timeline, self._records.arrays
        if not (bare := self._by_position(arrays["bare"]) & timeline.kept).any():
            return
        is_strict = self._schema.missing in (None, "error")
        stops = timeline.flagged | timeline.last
        final = bare & (stops | moved(timeline.flagged & ~timeline.last, 1))
        says_ends = self._assignment.roles.step or {"episode", *END_ROLES} & set(arrays)
        if is_strict and not says_ends and "reward" in arrays and bare[-1]:
            final = bare
        others = stops & timeline.kept & ~final & ~moved(final, -1)
        if final.sum() < others.sum():  # Few episodes end so: these are empty cells.
            final = np.zeros_like(bare)
        if is_strict and (empty := bare & ~final).any():
            column = shown(self._assignment.roles.action[0])
            raise InputError(f"{self._place(int(empty.argmax()))}, column {column}: {EMPTY_CELL}")
        if not final.any():
            return
        ends = np.flatnonzero(moved(final, -1) & timeline.kept & ~final & ~timeline.last)
        for flags in (timeline.terminated, timeline.truncated):
            flags[ends] |= flags[ends + 1]
            flags &= ~final
        timeline.set_aside(ends, np.flatnonzero(final))
        self._finals = np.concatenate([self._finals, [ends, ends + 1]], axis=1)
        message = (
            f"In {counted(int(final.sum()), 'episode')} the last row has no action and no reward. "
            "It was read as the final observation, the successor of the last step."
        )
        timeline.report(timeline.marks(ends), lambda _: Problem("final_rows", "info", message))

    def _report_stray_flags(self) -> None:
        timeline, roles = self.timeline, self._assignment.roles
        if not roles.episode and not roles.step:
            return
        strays = timeline.flagged & ~timeline.last
        # An id that comes back in another file is another episode.
        found = np.flatnonzero(strays)
        rows = self.records_at(np.array([found, found + 1]))
        files = np.searchsorted(self._records.starts, rows, "right")
        strays[found] = files[0] == files[1]
        report_stray_flags(
            timeline,
            strays,
            lambda: self._each_row("reward", are_rewarded),
            self._place,
            are_episodes=self._assignment.names_episodes or bool(roles.step),
        )

    def _flag_other_ends(self) -> None:
        arrays, timeline = self._records.arrays, self.timeline
        ends, cause = timeline.last.copy(), self._cause
        if cause is None:
            ends |= self._find_breaks()
            cause = "where the next observation is not the following row's, or the log ends"
        ends &= timeline.kept & ~timeline.flagged
        terminal = self._schema.ends == "terminal"
        timeline.flag_ends(ends, terminal=terminal)
        # A running system's log simply stops.
        is_plain = self._schema.time and not set(END_ROLES) & set(arrays) and ends.sum() == 1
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
