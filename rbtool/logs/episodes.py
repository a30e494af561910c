"""Cutting rows into episodes: the schema's rules for flags, gaps and missing values.

`cut_episodes` is the one engine that applies them, to a table's records and to the steps of any
other format alike. It sees either as `UncutRows`, and works on a `Timeline` of their flags. The
rules follow those two classes, in the order in which they are applied.
"""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.episodes import EpisodeTracker
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.row_arrays import build, group_rows, inverse, run_ends, shifted, take
from rbtool.logs.schema import Schema
from rbtool.wording import counted

TIME_ROUNDING = 1e-6
"""Float64 rounds today's dates to a quarter of a microsecond, so times this close are equal."""
_REPORTED_ROWS, _SAMPLED_STEPS = 5, 2000


def cut_episodes(rows: "UncutRows", schema: Schema, *, reads_next: bool) -> "Timeline":
    """Apply the schema's rules to the rows' timeline, and return it.

    Args:
        reads_next: Whether the reward needs a successor, so that a row without one is no step.
    """
    timeline = rows.timeline
    if schema.shift_flags:
        _shift_flags(rows, schema.shift_flags)
    if schema.reset_rows:
        _drop_reset_rows(rows)
    rows.mark_ends()
    if schema.time_keys.max_gap:
        _truncate_at_gaps(rows, schema.time_keys.max_gap)
    _flag_other_ends(rows, schema)
    if schema.terminated is False:
        _clear_terminals(rows)
    elif schema.time_limit:
        _apply_time_limit(timeline, schema.time_limit, reads_next)
    rows.drop_unwanted()
    if schema.allows_empty_cells:
        _handle_missing_values(rows, holds=schema.missing == "hold")
    timeline.lost = timeline.without_successor()
    if reads_next:
        _drop_final_rows(timeline)
    if not timeline.kept.any():
        causes = " ".join(problem.message for problem in timeline.problems())
        raise InputError(f"No step of {rows.source} is left. {causes} Change the schema.")
    return timeline


class Timeline:
    """The flags of all rows, with each id's rows side by side in the order of time.

    A place on the timeline is a *position*, and its arrays are by position. So an episode's next
    step is at the following position, even where the source interleaves its episodes.

    Args:
        ids: Each row's episode id, or the id of its environment or machine.
        order: The rows in the order of time.
        may_interleave: If False, an id that comes back is another episode.
    """

    def __init__(
        self, count: int, ids: Array | None, order: Array | None = None, may_interleave: bool = True
    ) -> None:
        self._ids = None if ids is None else take(ids, order)
        self._grouping, self.last = group_rows(self._ids if may_interleave else None, count)
        """`last` marks the positions that are known to end an episode, with or without a flag."""
        if self._ids is not None and not may_interleave:
            self.last = run_ends(self._ids)
        self.is_interleaved = self._grouping is not None
        self.rows = self._grouping if order is None else take(order, self._grouping)
        """The source's row at each position."""
        self.terminated, self.truncated = np.zeros(count, bool), np.zeros(count, bool)
        self.kept = np.ones(count, bool)
        """Marks the positions that are steps."""
        self.stores_successors = False
        """Whether each step brings its own successor. If not, that is the following row."""
        self.lost = np.zeros(count, bool)
        """Marks the steps whose own successor is lost, and in the end all that have none."""
        self.has_final = np.zeros(count, bool)
        """Marks the ends whose final observation some other row holds."""
        self._finals = np.zeros((2, 0), np.int64)
        self._reports: list[tuple[Problem, Array, bool]] = []

    @property
    def flagged(self) -> Array:
        return self.terminated | self.truncated

    @property
    def stops(self) -> Array:
        """Marks the positions after which the episode does not go on."""
        return self.terminated | self.truncated | self.last

    @cached_property
    def _positions(self) -> Array | None:
        return None if self._grouping is None else inverse(self._grouping)

    def positions(self, block: slice) -> Array:
        """Return the positions of a block of rows, which are counted in the order of time."""
        return (
            np.arange(block.start, block.stop)
            if self._positions is None
            else self._positions[block]
        )

    def rows_at(self, positions: Array) -> Array:
        return positions if self.rows is None else self.rows[positions]

    def rows_after(self, positions: Array) -> Array:
        """Return the rows that hold these steps' successors. A step with none gets its own row."""
        following, (ends, finals) = positions + ~self.lost[positions], self._finals
        if len(ends):
            nearest = np.minimum(np.searchsorted(ends, positions), len(ends) - 1)
            following = np.where(ends[nearest] == positions, finals[nearest], following)
        return self.rows_at(following)

    def rows_before(self, positions: Array) -> Array:
        """Return the rows of the steps before these. An episode's first step gets its own row."""
        before = np.maximum(positions - 1, 0)
        stops = self.terminated[before] | self.truncated[before] | self.last[before]
        return self.rows_at(np.where(self.kept[before] & ~stops, before, positions))

    def by_position(self, values: Array) -> Array:
        """Rearrange a small array, such as one of flags, that has an entry for each row."""
        return values if self.rows is None else values[self.rows]

    def marks(self, positions: Array) -> Array:
        marked = np.zeros_like(self.kept)
        marked[positions] = True
        return marked

    def without_successor(self) -> Array:
        """Mark the steps that have no successor, as things stand."""
        return (self.lost if self.stores_successors else self.stops) & ~self.has_final

    def truncate_at_leaps(self, values: Array, longest: float) -> Array:
        """Truncate an episode wherever a clock or a counter rises by over `longest`. Mark where."""

        def are_leaps(block: slice) -> Array:
            part = values[block.start : block.stop + 1]
            rises = np.diff(part, append=part[-1])[: block.stop - block.start]
            return rises > longest + TIME_ROUNDING

        gaps = build(len(values), are_leaps) & ~self.stops
        self.truncated |= gaps
        self.lost |= gaps
        return gaps

    def drop(self, dropped: Array) -> Array:
        """Drop the marked steps, truncate the episode before each run of them, and mark where."""
        cut = shifted(dropped, -1) & self.kept & ~dropped & ~self.stops
        self.truncated |= cut
        self.kept &= ~dropped
        return cut

    def set_aside(self, ends: Array, extras: Array) -> None:
        """Stop episodes at the positions `ends`, and take `extras` out of every episode."""
        self.last[ends] = self.last[extras] = self.last[extras[extras > 0] - 1] = True
        self.kept[extras] = False

    def add_final_observations(self, ends: Array, finals: Array) -> None:
        """Let the steps at `ends` take their successors from the positions `finals`."""
        pairs = np.concatenate([self._finals, [ends, finals]], axis=1)
        self._finals = pairs[:, np.argsort(pairs[0])]
        self.has_final[ends] = True

    def hand_back(self, final: Array, heirs: Array) -> None:
        """Drop the rows in `final`, and move their flags and reports to the rows before them.

        Only the rows that `heirs` marks take those over.
        """
        for marked in (self.terminated, self.truncated, *(marks for _, marks, _ in self._reports)):
            marked[:] = (marked & ~final) | (heirs & shifted(marked & final, -1))
        self.kept &= ~final

    def report(self, problem: Problem, marked: Array, *, only_if_any: bool = False) -> None:
        """Record what a rule did to the marked positions."""
        self._reports.append((problem, marked, only_if_any))

    def problems(self) -> list[Problem]:
        """Return the reports, each with the numbers that its first rows have among the steps."""
        problems = []
        for problem, marked, only_if_any in self._reports:
            if marked.any() or not only_if_any:
                steps = take(marked, self._positions)[take(self.kept, self._positions)]
                first = np.flatnonzero(steps)[:_REPORTED_ROWS].tolist()
                problems.append(replace(problem, rows=first))
        return problems

    def number_episodes(self) -> Array:
        """Return the episode of each row in the order of time, counted from 0 as they begin."""
        tracker, ends = EpisodeTracker(), self.stops | shifted(~self.kept, -1)

        def numbers(block: slice) -> Array:
            positions = self.positions(block)
            kept, episodes = self.kept[positions], np.zeros(len(positions), np.int64)
            if kept.any():
                ids = (
                    self._ids[block][kept]
                    if self._ids is not None and self.is_interleaved
                    else None
                )
                episodes[kept] = tracker.split(ids, ends[positions[kept]]).episode_of_each_row
            return episodes

        return build(len(self.kept), numbers)


class ResetSigns(NamedTuple):
    """What tells a reset from a step, for each row. Each is None where the data lacks it."""

    is_rewarded: Array | None
    is_finite: Array | None
    """Marks the rows whose observation could serve as a final one."""
    observations: Array | None
    """The fingerprints of the observations."""
    successors: Array | None
    """The fingerprints of the stored successors."""


class UnflaggedEnds(NamedTuple):
    """The ends of episodes that are to get a flag, if they have none."""

    marks: Array
    where: str
    """Words for a message, which complete the sentence "The episodes stopped ..."."""
    need_no_reason: bool = False


class UncutRows(ABC):
    """What `cut_episodes` needs to know of some rows. Arrays are by row, unless they are marks."""

    source: object
    timeline: Timeline
    """A timeline with the flags that the rows have."""
    seconds: Array | None
    observations: Array | None
    """The observations, if they are numbers whose distances mean something."""
    empty_value: str
    """What this kind of data calls a missing value."""

    def place(self, position: int) -> str:
        """Say where in the source a position's row is."""
        return f"{self.source}, row {self.timeline.rows_at(np.array(position))}"

    def mark_inferred_ends(self) -> Array:
        """Mark the ends that a reader found in the data itself, and that no flag of it gives."""
        return np.zeros_like(self.timeline.kept)

    def drop_unwanted(self) -> None:  # noqa: B027
        """Drop the steps that a filter leaves out, or that have a bad or an old reading."""

    @abstractmethod
    def reset_signs(self) -> ResetSigns: ...

    @abstractmethod
    def mark_ends(self) -> None:
        """Add to the timeline's `last` the ends that the rows show, once the flags are in place."""

    @abstractmethod
    def find_other_ends(self) -> UnflaggedEnds | None:
        """Return the ends that need a flag, or None if episodes may stay unfinished."""

    @abstractmethod
    def mark_missing_values(self) -> Array: ...

    @abstractmethod
    def hold_values(self, starts: Array) -> Array:
        """Fill each missing value with the latest since one of `starts`, and mark what is left."""


def unused_key(message: str) -> Problem:
    return Problem("unused_schema_key", "warning", message)


def _shift_flags(rows: UncutRows, shift: int) -> None:
    """Move the data's own end flags. The ends that its reader inferred stay where they are."""
    timeline, inferred = rows.timeline, rows.mark_inferred_ends()
    old_ends = timeline.flagged
    timeline.truncated &= ~inferred
    before = timeline.flagged
    if not before.any():
        raise InputError(f"{rows.source} has no end flags to move. Remove shift_flags.")
    if timeline.is_interleaved:  # A flag must not leave the rows of its id.
        series = 1 + np.cumsum(timeline.last, dtype=np.int32) - timeline.last
        stays = shifted(series, -shift) == series
        timeline.terminated &= stays
        timeline.truncated &= stays
    else:  # An id that changes with a flag is as misplaced as the flag.
        timeline.last[:-1] &= ~before[:-1]
    timeline.terminated = shifted(timeline.terminated, shift)
    timeline.truncated = shifted(timeline.truncated, shift)
    if not (count := int(timeline.flagged.sum())):
        raise InputError(
            f"shift_flags: {shift} moves every end flag of {rows.source} past the rows of its id. "
            "Remove it, or move the flags the other way."
        )
    how = f"{counted(abs(shift), 'row')} {'later' if shift > 0 else 'earlier'}"
    if dropped := int(before.sum()) - count:
        how += f", and dropped {dropped:,} that had no row to go to"
    message = f"shift_flags moved {counted(count, 'end flag')} {how}."
    timeline.report(Problem("flags_shifted", "info", message), timeline.flagged)

    timeline.last |= inferred
    if (unflagged := inferred & ~timeline.flagged).any():
        timeline.truncated |= unflagged
        message = (
            f"After shift_flags, {counted(int(unflagged.sum()), 'episode')} ended with no flag. "
            "Such an end counts as truncated."
        )
        timeline.report(Problem("inferred_episode_ends", "info", message), unflagged)
    # Where every end lost its successor, the successors were the following rows. They are again.
    if not timeline.is_interleaved and timeline.lost[old_ends].all():
        timeline.lost = (timeline.lost & ~old_ends) | timeline.stops


def _drop_reset_rows(rows: UncutRows) -> None:
    """Drop the row that a vector environment's next-step autoreset leaves after each end."""
    timeline, signs = rows.timeline, rows.reset_signs()
    ends, resets = _rows_after_ends(timeline)
    if not len(resets):
        raise InputError(f"No row of {rows.source} follows an end flag. Remove reset_rows.")
    fits = ~timeline.flagged[resets]
    if signs.is_rewarded is not None:
        fits &= ~signs.is_rewarded[timeline.rows_at(resets)]
    knows_finals = not timeline.lost[timeline.flagged].any()
    if signs.observations is not None and signs.successors is not None and knows_finals:
        finals = signs.successors[timeline.rows_at(ends)]
        fits &= np.isin(signs.observations[timeline.rows_at(resets)], finals)
    steps = resets[~fits]
    if 2 * len(steps) > len(resets):
        raise InputError(
            f"{rows.place(int(steps[0]))} follows an end but is no reset, like most such rows: it "
            "has a reward, a flag, or an observation other than the final one. Remove reset_rows, "
            "or if environments take turns, name the column that tells them apart as `episode`."
        )

    message = f"`reset_rows: drop` dropped {counted(int(fits.sum()), 'row')} after an end."
    if len(steps):
        message += (
            f" It kept {len(steps):,} with a reward, a flag or a new observation, first at "
            f"{rows.place(int(steps[0]))}."
        )
    # Regrouped by episode, a log starts with each environment's first, which follows no reset.
    is_regrouped = not fits[0] and timeline.last[ends[0]]
    ends, resets = ends[fits], resets[fits]
    timeline.set_aside(ends, resets)
    if is_regrouped:
        message += " Episodes seem out of their logged order, so none got its final observation."
    else:
        is_useful = timeline.without_successor()[ends]
        if signs.is_finite is not None:
            is_useful &= signs.is_finite[timeline.rows_at(resets)]
        timeline.add_final_observations(ends[is_useful], resets[is_useful])
    timeline.report(Problem("reset_rows_dropped", "info", message), timeline.marks(ends))


def _rows_after_ends(timeline: Timeline) -> tuple[Array, Array]:
    """Return the position of each end, and that of its environment's following row."""
    flagged, last = timeline.flagged, timeline.last
    within = np.flatnonzero(flagged & ~last)
    if 2 * len(within) >= flagged.sum():  # That row has the id of the episode that ended.
        return within, within + 1
    if not timeline.is_interleaved:
        ends = np.flatnonzero(flagged[:-1])
        return ends, ends + 1
    # Environments take turns, so new ids appear in the order in which old ones ended.
    starts = np.append(True, last[:-1])
    in_time = timeline.positions(slice(0, len(last)))
    waiting: deque[int] = deque()
    pairs = []
    for position in in_time[(starts | last)[in_time]].tolist():
        if starts[position] and waiting:
            pairs.append((waiting.popleft(), position))
        if last[position]:
            waiting.append(position)
    ends, resets = np.array(pairs, np.int64).reshape(-1, 2).T
    return ends, resets


def _truncate_at_gaps(rows: UncutRows, longest: float) -> None:
    assert rows.seconds is not None
    timeline = rows.timeline
    gaps = timeline.truncate_at_leaps(take(rows.seconds, timeline.rows), longest)
    where = f"{counted(int(gaps.sum()), 'gap')} of over {longest:g} s"
    message = f"time.max_gap truncated an episode at {where}."
    timeline.report(Problem("time_gaps", "info", message), gaps)


def _flag_other_ends(rows: UncutRows, schema: Schema) -> None:
    if (found := rows.find_other_ends()) is None:
        return
    timeline = rows.timeline
    ends = found.marks & timeline.kept & ~timeline.flagged
    flags = timeline.terminated if schema.ends == "terminal" else timeline.truncated
    flags |= ends
    count = int(ends.sum())
    message = (
        f"No flag says why {counted(count, 'episode')} stopped {found.where}. Such an end counts "
        f"as {schema.ends or 'truncated'}."
    )
    if schema.ends or schema.terminated is False or (found.need_no_reason and count == 1):
        problem = Problem("unflagged_ends", "info", message)
    else:
        message += (
            " If the task was over there, put `ends: terminal` in a schema, and otherwise "
            "`ends: truncated`."
        )
        problem = Problem("unflagged_ends", "warning", message)
    timeline.report(problem, ends, only_if_any=True)


def _clear_terminals(rows: UncutRows) -> None:
    """Make every terminal a truncation, which keeps the following row if no reset came between."""
    timeline = rows.timeline
    terminals = timeline.terminated.copy()
    if rows.observations is not None and timeline.without_successor()[terminals].any():
        timeline.has_final[_terminals_without_reset(timeline, rows.observations)] = True
    message = _truncate_terminals(timeline, terminals, "terminated: false")
    timeline.report(Problem("terminals_cleared", "info", message), terminals)


def _terminals_without_reset(timeline: Timeline, observations: Array) -> Array:
    """Return the terminals whose following row is only an ordinary step away, as in AntMaze.

    There are none unless that holds for most, since a reset may land nearby by chance.
    """

    def at(positions: Array) -> Array:
        chosen = observations[timeline.rows_at(positions)]
        return np.nan_to_num(chosen.reshape(len(chosen), -1).astype(float), posinf=0, neginf=0)

    has_next = timeline.kept & shifted(timeline.kept, -1) & ~timeline.truncated
    if timeline.is_interleaved:
        has_next &= ~timeline.last
    ends = np.flatnonzero(has_next & timeline.terminated)
    ordinary = np.flatnonzero(has_next & ~timeline.terminated & ~timeline.last)
    if not len(ends) or not len(ordinary):
        return ends[:0]
    ordinary = ordinary[:: len(ordinary) // _SAMPLED_STEPS + 1]
    scale = np.sqrt(np.mean((at(ordinary + 1) - at(ordinary)) ** 2, 0))
    moves = scale > 0
    if not (scale <= 0.8 * at(ordinary).std(0))[moves].any():  # A reset would look like any step.
        return ends[:0]

    def step_sizes(positions: Array) -> Array:
        return (abs(at(positions + 1) - at(positions))[:, moves] / scale[moves]).max(1)

    longest = 2 * np.quantile(step_sizes(ordinary), 0.99)
    is_near = build(len(ends), lambda block: step_sizes(ends[block]) <= longest, 64 * len(scale))
    return ends[is_near] if is_near.mean() >= 0.75 else ends[:0]


def _apply_time_limit(timeline: Timeline, limit: int, reads_next: bool) -> None:
    ends = np.flatnonzero(timeline.stops)
    lengths = np.diff(ends, prepend=-1)
    if reads_next and not timeline.stores_successors:  # Such a last row is not a step.
        lengths -= timeline.without_successor()[ends]
    at_limit = timeline.marks(ends[lengths == limit]) & timeline.terminated
    message = _truncate_terminals(timeline, at_limit, f"time_limit: {limit}")
    if at_limit.any():
        timeline.report(Problem("time_limit_applied", "info", message), at_limit)
    else:
        timeline.report(unused_key(f"{message} Check the length, or remove the key."), at_limit)


def _truncate_terminals(timeline: Timeline, terminals: Array, rule: str) -> str:
    """Turn the marked terminals into truncations, and return a sentence that says so."""
    timeline.terminated &= ~terminals
    timeline.truncated |= terminals
    return f"`{rule}` marked {counted(int(terminals.sum()), 'terminal')} as truncated instead."


def _handle_missing_values(rows: UncutRows, *, holds: bool) -> None:
    """Apply `missing: hold`, or else `missing: split`. Both drop the rows that stay incomplete."""

    def rows_in_words(marked: Array, what: str = "") -> str:
        first = f", first at {rows.place(int(marked.argmax()))}" if marked.any() else ""
        return f"{counted(int(marked.sum()), 'row')}{what}{first}"

    timeline = rows.timeline
    empty = rows.mark_missing_values() & timeline.kept
    if holds:
        unfilled = rows.hold_values(shifted(timeline.stops | ~timeline.kept, 1)) & timeline.kept
        held, empty = empty & ~unfilled, unfilled
        message = f"`missing: hold` filled {rows.empty_value} in {rows_in_words(held)}."
        timeline.report(Problem("cells_held", "info", message), held)
        if not empty.any():
            return
    rule, why = ("hold", "no time or nothing to hold") if holds else ("split", rows.empty_value)
    cut = timeline.drop(empty)
    message = (
        f"`missing: {rule}` dropped {rows_in_words(empty, f' with {why}')}. That truncated "
        f"{counted(int(cut.sum()), 'episode')}."
    )
    timeline.report(Problem("rows_dropped", "info", message), cut)


def _drop_final_rows(timeline: Timeline) -> None:
    """Drop the steps without a successor. At an episode's end, such a row is its final one."""
    timeline.drop(timeline.lost & ~timeline.stops)
    if not (final := timeline.lost & timeline.kept).any():
        return
    heirs = shifted(final, -1) & timeline.kept & ~timeline.stops
    timeline.hand_back(final, heirs)
    message = (
        f"The reward reads `next.`, so in {counted(int(final.sum()), 'episode')} the last row is "
        "only the final observation, not a step."
    )
    if lone := int(final.sum() - heirs.sum()):
        message += f" That left {lone:,} of them with no step."
    timeline.report(Problem("final_observations", "info", message), heirs)
