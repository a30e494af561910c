"""Where episodes end: the schema's rules for flags, for tables and other data alike."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.row_arrays import blocks, build, gathered, inverse, stable_order
from rbtool.logs.schema import Schema
from rbtool.wording import counted

_FIRST_ROWS, _SAMPLED_STEPS = 5, 2000


def unused_key(message: str) -> Problem:
    return Problem("unused_schema_key", "warning", message)


def are_interleaved(ids: Array) -> bool:
    """Whether an id comes back after another one."""
    for some in (ids[:100_000], ids):  # The start usually tells, in little memory.
        runs = np.sort(some[changes(some)])
        if (runs[1:] == runs[:-1]).any():
            return True
    return False


def changes(ids: Array) -> Array:
    """True on the last row of each run of equal ids."""
    return np.append(ids[1:] != ids[:-1], True)


def moved(flags: Array, rows: int) -> Array:
    """The flags that many rows later."""
    result = np.zeros_like(flags)
    if abs(rows) < len(flags):
        if rows > 0:
            result[rows:] = flags[:-rows]
        else:
            result[:rows] = flags[-rows:]
    return result


class Timeline:
    """The flags of all rows, by position: each id's rows are side by side, in their order."""

    def __init__(self, count: int, ids: Array | None, *, may_interleave: bool = True) -> None:
        interleaved = ids is not None and may_interleave and are_interleaved(ids)
        self.rows = stable_order(ids) if ids is not None and interleaved else None
        """The row at each position. None where the two are the same."""
        self.last = np.zeros(count, bool) if ids is None else changes(gathered(ids, self.rows))
        """The following position, if any, is known to start another episode."""
        self.last[-1] = True
        self.terminated, self.truncated = np.zeros(count, bool), np.zeros(count, bool)
        self.kept = np.ones(count, bool)
        self._reports: list[tuple[Array, Callable[[int], Problem | None]]] = []

    @property
    def flagged(self) -> Array:
        return self.terminated | self.truncated

    @cached_property
    def _positions(self) -> Array | None:
        return None if self.rows is None else inverse(self.rows)

    def positions(self, rows: slice) -> Array:
        return (
            np.arange(rows.start, rows.stop) if self._positions is None else self._positions[rows]
        )

    def rows_at(self, positions: Array) -> Array:
        return positions if self.rows is None else self.rows[positions]

    def by_position(self, values: Array) -> Array:
        return values if self.rows is None else values[self.rows]

    def marks(self, positions: Array) -> Array:
        marked = np.zeros_like(self.kept)
        marked[positions] = True
        return marked

    def report(self, marked: Array, problem: Callable[[int], Problem | None]) -> None:
        """`problem` words how many positions a rule applied to."""
        self._reports.append((marked, problem))

    def problems(self) -> list[Problem]:
        """The reports, each with the numbers that its first rows have among those kept."""
        problems = []
        for marked, describe in self._reports:
            if (one := describe(int(marked.sum()))) is not None:
                steps = gathered(marked, self._positions)[gathered(self.kept, self._positions)]
                first = np.flatnonzero(steps)[:_FIRST_ROWS].tolist()
                problems.append(Problem(one.kind, one.severity, one.message, first))
        return problems

    def shift_flags(self, rows: int, source: object) -> None:
        before = self.flagged
        if not before.any():
            raise InputError(f"{source} has no end flags to move. Remove shift_flags.")
        if self.rows is None:
            self.last[:-1] &= ~before[:-1]  # An id that follows a flag is as misplaced as it is.
        else:
            stream = np.cumsum(self.last, dtype=np.int32) - self.last
            stays = moved(stream + 1, -rows) == stream + 1
            self.terminated &= stays
            self.truncated &= stays
        self.terminated, self.truncated = moved(self.terminated, rows), moved(self.truncated, rows)
        if not self.flagged.any():
            raise InputError(
                f"shift_flags: {rows} moves every end flag of {source} past the rows of its id. "
                "Remove it, or move the flags the other way."
            )
        lost = int(before.sum() - self.flagged.sum())
        how = f"{counted(abs(rows), 'row')} {'later' if rows > 0 else 'earlier'}"
        how += f", and dropped {lost:,} that had no row to go to" if lost else ""
        self.report(
            self.flagged,
            lambda count: Problem(
                "flags_shifted", "info", f"shift_flags moved {counted(count, 'end flag')} {how}."
            ),
        )

    def flag_ends(self, unflagged: Array, *, terminal: bool) -> None:
        flags = self.terminated if terminal else self.truncated
        flags |= unflagged

    def truncate_at_gaps(self, seconds: Array, longest: float) -> Array:
        """Applies `time.max_gap` to times by position. Gives the positions that a gap follows."""
        gaps = self.truncate_at_leaps(seconds, longest)
        message = f"time.max_gap truncated an episode at {counted(int(gaps.sum()), 'gap')}"
        problem = Problem("time_gaps", "info", f"{message} of over {longest:g} s.")
        self.report(gaps.copy(), lambda _: problem)
        return gaps

    def truncate_at_leaps(self, values: Array, longest: float) -> Array:
        """Truncates wherever a clock or a counter rises by over `longest`, and gives where."""
        limit = longest + 1e-6  # Float64 rounds today's dates to a quarter of a microsecond.

        def part(block: slice) -> Array:
            times = values[block.start : block.stop + 1]
            return np.diff(times, append=times[-1])[: block.stop - block.start] > limit

        gaps = build(len(values), part) & ~self.flagged & ~self.last
        self.truncated |= gaps
        return gaps

    def terminals_without_reset(self, observations: Array, rows: Array | None) -> Array:
        """Mark the terminals whose following row is only an ordinary step away, as in AntMaze.

        None is marked unless that holds for most, since a reset may land nearby by chance.
        `rows` gives the row of `observations` at each position.
        """

        def at(positions: Array) -> Array:
            chosen = observations[positions if rows is None else rows[positions]]
            return np.nan_to_num(chosen.reshape(len(chosen), -1).astype(float), posinf=0, neginf=0)

        has_next = self.kept & moved(self.kept, -1) & ~self.truncated
        if self.rows is not None:
            has_next &= ~self.last
        ends = np.flatnonzero(has_next & self.terminated)
        ordinary = np.flatnonzero(has_next & ~self.terminated & ~self.last)
        if not len(ends) or not len(ordinary):
            return np.zeros_like(self.kept)
        ordinary = ordinary[:: len(ordinary) // _SAMPLED_STEPS + 1]
        scale = np.sqrt(np.mean((at(ordinary + 1) - at(ordinary)) ** 2, 0))
        moves = scale > 0
        if not (scale <= 0.8 * at(ordinary).std(0))[moves].any():  # A reset looks like any step.
            return np.zeros_like(self.kept)

        def sizes(positions: Array) -> Array:
            return np.asarray(
                (abs(at(positions + 1) - at(positions))[:, moves] / scale[moves]).max(1)
            )

        longest = 2 * np.quantile(sizes(ordinary), 0.99)
        is_near = build(len(ends), lambda block: sizes(ends[block]) <= longest, 64 * len(scale))
        return self.marks(ends[is_near & (is_near.mean() >= 0.75)])

    def correct_terminals(self, schema: Schema, final_rows: Array | None = None) -> None:
        """An episode's last row adds nothing to its length where `final_rows` marks it."""
        if schema.terminated is False:
            wrong, kind, rule = self.terminated.copy(), "terminals_cleared", "terminated: false"
        elif schema.time_limit:
            ends = np.flatnonzero(self.flagged | self.last)
            wrong = np.zeros_like(self.terminated)
            lengths = np.diff(ends, prepend=-1) - (0 if final_rows is None else final_rows[ends])
            wrong[ends[lengths == schema.time_limit]] = True
            wrong &= self.terminated
            kind, rule = "time_limit_applied", f"time_limit: {schema.time_limit}"
        else:
            return
        self.terminated &= ~wrong
        self.truncated |= wrong

        def describe(count: int) -> Problem:
            message = f"`{rule}` marked {counted(count, 'terminal')} as truncated instead."
            if count or schema.terminated is False:
                return Problem(kind, "info", message)
            return unused_key(f"{message} Check the length, or remove the key.")

        self.report(wrong, describe)

    def drop(self, dropped: Array) -> Array:
        """Truncates an episode before each run of these rows, and gives the positions where."""
        cut = moved(dropped, -1) & self.kept & ~dropped & ~self.flagged & ~self.last
        self.truncated |= cut
        self.kept &= ~dropped
        return cut

    def set_aside(self, ends: Array, rows: Array) -> None:
        """These rows are no steps, and belong to no episode. Episodes stop at `ends`."""
        self.last[ends] = self.last[rows] = self.last[rows[rows > 0] - 1] = True
        self.kept[rows] = False

    def drop_final_rows(self, final: Array) -> None:
        """These last rows are only observations. The step before each takes over its ending."""
        final = final & self.kept
        heirs = moved(final, -1) & self.kept & ~self.flagged & ~self.last
        for marked in (self.terminated, self.truncated, *(marks for marks, _ in self._reports)):
            marked[:] = (marked & ~final) | (heirs & moved(marked & final, -1))
        self.kept &= ~final
        if not final.any():
            return
        message = (
            f"The reward reads `next.`, so in {counted(int(final.sum()), 'episode')} the last row "
            "is only the final observation, not a step."
        )
        if lone := int(final.sum() - heirs.sum()):
            message += f" That left {lone:,} of them with no step."
        self.report(heirs, lambda _: Problem("final_observations", "info", message))

    def episode_numbers(self) -> Array:
        """Each kept position's episode, counted from 0 in the order in which they start."""
        starts = np.flatnonzero(self.kept & ~moved(self.kept & ~self.flagged & ~self.last, 1))
        ranks = np.arange(max(1, len(starts)))
        if self.rows is not None and len(starts):
            ranks = np.argsort(np.argsort(self.rows[starts]))

        def numbers(block: slice) -> Array:
            return ranks[np.searchsorted(starts, np.arange(block.start, block.stop), "right") - 1]

        return build(len(self.kept), numbers)


def hold_values(values: Array, starts: Array, rows: Array | None = None) -> None:
    """In place, replaces each value that is not finite by the latest since one of `starts`.

    Args:
        rows: The row of `values` at each position of `starts`.
    """
    flat = values.reshape(len(values), -1)
    for block in blocks(len(starts), 32 * flat.shape[1]):
        # The row before the block is already filled, and carries its values in.
        span = slice(max(0, block.start - 1), block.stop)
        chosen = span if rows is None else rows[span]
        part = flat[chosen]
        if not (known := np.isfinite(part)).all():
            latest = np.where(known | starts[span, None], np.arange(len(part))[:, None], 0)
            flat[chosen] = np.take_along_axis(part, np.maximum.accumulate(latest), axis=0)


def are_finite(rows: Array) -> Array:
    """For each row, whether all of its values are."""
    return np.asarray(np.isfinite(rows).all(axis=tuple(range(1, rows.ndim))))
