"""Dividing a log's rows into episodes, by ids, flags, counters, breaks, gaps and empty cells."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.formats.common.names import listed
from rbtool.logs.empty_cells import handle_empty_cells
from rbtool.logs.endings import before_restarts, counts_steps, report_stray_flags
from rbtool.logs.ordering import Ordering
from rbtool.logs.records import EMPTY_CELL, END_ROLES, FLAG_ROLES, Records
from rbtool.logs.resampling import logged_rewards, uneven_steps, usual_step
from rbtool.logs.reset_rows import Evidence, are_rewarded, drop_reset_rows, fingerprints
from rbtool.logs.roles import Assignment, is_reward
from rbtool.logs.row_arrays import build, gathered
from rbtool.logs.schema import Schema, Time
from rbtool.logs.timeline import Timeline, are_finite, are_interleaved, moved
from rbtool.wording import counted, shown

_FEWEST_PAUSES = 10
"""Fewer do not show how far apart a log's rows usually are."""
_LONGEST_STEP = 1.75
"""In usual steps. That is more than a clock's jitter, and less than a lost row."""
_FASTEST_CLOCK = 1.0
"""In seconds. Episodes with faster steps are a simulator's, whose wall clock means nothing."""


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
        self._are_paired_anew = False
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
        self._cause = self._mark_ends(ordering.counter)
        self._pair_with_rows_before()
        self._drop_bare_rows()
        self._report_stray_flags()
        self._truncate_at_gaps(None if seconds is None else gathered(seconds, self.rows))
        self._flag_other_ends()
        self._finals = self._finals[:, np.argsort(self._finals[0])]
        has_final = timeline.marks(self._finals[0])
        if schema.terminated is False:
            has_final |= timeline.terminals_without_reset(records.arrays["observation"], self.rows)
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

    def _mark_ends(self, ordered_by: str | None) -> str | None:
        """Adds those of a counter or of files. Words where episodes end, unless at breaks."""
        arrays, timeline, roles = self._records.arrays, self.timeline, self._assignment.roles
        known = timeline.flagged | (timeline.last & timeline.kept & self._assignment.names_episodes)
        roles.step = []
        for name, counts in self._records.counters.items():
            restarts = before_restarts(counts := gathered(counts, self.rows))
            if self._schema.step or name == ordered_by or counts_steps(counts, restarts, known):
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

    def _pair_with_rows_before(self) -> None:
        """Moves each action a row earlier, where episodes open with a row that has none.

        Such a log writes the reset's observation alone, and then each action beside the observation
        that followed it. After the move, an episode's last row is only its final observation.
        """
        timeline, arrays = self.timeline, self._records.arrays
        bare = self._by_position(arrays["bare"]) & timeline.kept
        firsts = np.append(True, timeline.last[:-1])
        if "next_observation" in arrays or (bare & firsts).sum() <= (bare & timeline.last).sum():
            return
        is_strict = self._schema.missing in (None, "error")
        stops = timeline.flagged | timeline.last
        has_rewards = any(map(is_reward, self._assignment.columns())) or "reward" in arrays
        if is_strict and not self._says_ends() and has_rewards:
            stops |= moved(bare, -1)
        opening = bare & np.append(True, stops[:-1])
        # One row with no action, in a log that has no rewards, may well be an empty cell.
        is_pattern = has_rewards or opening.sum() > 1
        if not is_pattern or 2 * opening.sum() < max(stops.sum(), bare.sum() + 1):
            return
        if is_strict:
            self._refuse_empty_actions(bare & ~opening)

        openers = self.records_at(np.flatnonzero(opening))
        rows, lasts = (self.records_at(np.flatnonzero(which)) for which in (~stops, stops))
        following = self.records_at(np.flatnonzero(~stops) + 1)
        for values, columns in self._outcomes(openers):
            values[rows[:, None], columns] = values[following[:, None], columns]
            values[lasts[:, None], columns] = np.nan
        arrays["bare"][rows], arrays["bare"][lasts] = arrays["bare"][following], True
        for role in set(FLAG_ROLES) & set(arrays):
            arrays[role][openers] = arrays[role][openers].clip(0)  # An empty flag is no fault here.
        timeline.last |= stops
        self._are_paired_anew = True
        message = (
            f"In {counted(int(opening.sum()), 'episode')} the first row has no action and no "
            "reward. So a row holds the observation that followed its action, and each action was "
            "paired with the observation of the row before."
        )
        timeline.report(opening, lambda _: Problem("opening_rows", "info", message))

    def _outcomes(self, openers: Array) -> Iterator[tuple[Array, Array]]:
        """Each array that has values of a step, as flat rows, and the columns of those values.

        They are the action, the reward, and whatever else the opening rows leave empty.
        """
        for name, values in self._records.arrays.items():
            if values.dtype.kind == "f" and name not in ("observation", "action_mask"):
                flat = values.reshape(len(values), -1)
                is_outcome = np.isnan(flat[openers]).all(axis=0) | (name in ("action", "reward"))
                if name == "terms" and (formula := self._assignment.formula):
                    is_outcome |= np.array([is_reward(term.column) for term in formula.terms])
                yield flat, np.flatnonzero(is_outcome)

    def _says_ends(self) -> bool:
        return bool(
            self._assignment.roles.step or {"episode", *END_ROLES} & set(self._records.arrays)
        )

    def _refuse_empty_actions(self, empty: Array) -> None:
        if not empty.any():
            return
        roles, cause = self._assignment.roles, EMPTY_CELL
        if not roles.episode and (unused := self._assignment.unused()):
            cause = (
                "the cell is empty. If such a row opens or ends an episode, name the column that "
                f"tells episodes apart as `episode` in a schema. It may be {listed(unused)}. "
                f"Otherwise {EMPTY_CELL}"
            )
        place = self._place(int(empty.argmax()))
        raise InputError(f"{place}, column {shown(roles.action[0])}: {cause}")

    def _drop_bare_rows(self) -> None:
        """Where episodes end with a row that has no action, that is the final observation."""
        timeline, arrays = self.timeline, self._records.arrays
        if not (bare := self._by_position(arrays["bare"]) & timeline.kept).any():
            return
        is_strict = self._schema.missing in (None, "error")
        stops = timeline.flagged | timeline.last
        final = bare & (stops | moved(timeline.flagged & ~timeline.last, 1))
        if is_strict and not self._says_ends() and "reward" in arrays and bare[-1]:
            final = bare
        others = stops & timeline.kept & ~final & ~moved(final, -1)
        if final.sum() < others.sum():  # Few episodes end so: these are empty cells.
            final = np.zeros_like(bare)
        if is_strict:
            self._refuse_empty_actions(bare & ~final)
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
        if not self._are_paired_anew:
            timeline.report(timeline.marks(ends), lambda _: Problem("final_rows", "info", message))

    def _truncate_at_gaps(self, seconds: Array | None) -> None:
        """After rows were lost, the following row is no successor. `seconds` is by position."""
        timeline, rules = self.timeline, self._schema.time or Time()
        if seconds is not None and rules.max_gap:
            timeline.truncate_at_gaps(seconds, rules.max_gap)
        if rules.every or "next_observation" in self._records.arrays:
            return
        for name, counts in self._records.counters.items():
            rises = self._rises(counts := gathered(counts, self.rows))
            is_counter = len(rises) and 4 * len(rises) >= 3 * self._inside_episodes().sum()
            if is_counter and (stride := usual_step(rises)):
                self._truncate_at_leaps(
                    counts, stride, f"{shown(name)} usually rises by {stride:g}"
                )
                return
        if seconds is None or len(pauses := self._rises(seconds)) < _FEWEST_PAUSES:
            return
        if self._says_ends() and np.median(pauses) < _FASTEST_CLOCK and not rules.max_gap:
            return
        if (step := usual_step(pauses)) is None:
            has_rewards = bool(logged_rewards(self._records.arrays, self._assignment))
            raise uneven_steps(pauses, self._records.tables[0].source, self._schema, has_rewards)
        if not rules.max_gap:
            self._truncate_at_leaps(seconds, step, f"Rows are usually {step:.4g} s apart")

    def _inside_episodes(self) -> Array:
        """Whether the following row is in the same episode, for each position but the last."""
        return np.asarray(~(self.timeline.flagged | self.timeline.last)[:-1])

    def _rises(self, values: Array) -> Array:
        rises = np.diff(values)[self._inside_episodes()]
        return np.asarray(rises[rises > 0])

    def _truncate_at_leaps(self, values: Array, step: float, usually: str) -> None:
        gaps = self.timeline.truncate_at_leaps(values, _LONGEST_STEP * step)
        message = (
            f"{usually}, so rows were lost at {counted(int(gaps.sum()), 'longer gap')}. An episode "
            "was truncated at each."
        )
        if self._is_timed:
            message += " If no row is lost, put `time: {every: row}` in a schema."
        else:
            message += " If no row is lost, `ignore` that column in a schema."
        problem = Problem("time_gaps", "info", message)
        self.timeline.report(gaps, lambda count: problem if count else None)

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
