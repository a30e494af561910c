"""Checks on episodes: how their steps follow each other, how they end, and whether they repeat.

Whether the end flags are in the right rows at all is the subject of resets.py.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import gymnasium
import numpy as np

from rbtool.analysis.checks.base import (
    Check,
    CheckSkipped,
    FaultyRows,
    require_episodes,
    require_field,
    rows_with_any,
    warning_unless_collected,
)
from rbtool.analysis.episodes import Chunk, Episodes, Lookback
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    DONE,
    END_KEYS,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    TERMINATED,
    TIMESTAMP,
    TRUNCATED,
    Array,
    Key,
    fields_under,
)
from rbtool.wording import argument, counted

_BINS_PER_DOUBLING = 8
_EVEN_SHARE = 0.75
"""A clock is even if this share of its pauses is within two bins of the usual one."""
_LENGTHS_JUST_SHORT = 5
"""A time limit ends more episodes than end at this many lengths below it, taken together."""


class MissingSuccessors(Check):
    name = "missing successors"

    def update(self, chunk: Chunk) -> None:
        self.faulty.mark(chunk, ~chunk.are_transitions)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        require_field(summary, NEXT_OBSERVATION)
        if self.faulty:
            message = (
                f"A step that is not terminal has no stored successor in {self.faulty}. Such steps "
                "count toward returns, and value updates leave them out. To use them, record final "
                "observations."
            )
            yield Problem("missing_successors", "info", message, self.faulty.first)


class MismatchedSuccessors(Check):
    """Finds steps whose stored successor is not the next observation of their episode."""

    name = "successors"
    needs_true_ends = True

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._missing = Lookback()
        self._successors: dict[Key, Lookback] = defaultdict(Lookback)

    def update(self, chunk: Chunk) -> None:
        if (links := chunk.links) is None:
            return
        differs = np.zeros(len(chunk), bool)
        for key, observations in fields_under(chunk.steps, OBSERVATION).items():
            successors = chunk.steps.get(NEXT_OBSERVATION + key)
            if successors is None or successors.shape != observations.shape:
                continue
            if not observations.dtype.hasobject:
                expected = self._successors[key].previous(links, as_numbers(successors))
                differs[_rows_that_differ(expected, as_numbers(observations))] = True
        is_known = links.has_previous & ~self._missing.previous(links, chunk.flags(MISSING))
        self.faulty.add(links.window[links.previous[differs & is_known]])

    def problems(self, summary: Summary) -> Iterator[Problem]:
        require_episodes(summary)
        require_field(summary, NEXT_OBSERVATION)
        if self.faulty:
            message = (
                "The successor disagrees with the following observation, and no end is flagged, "
                f"in {self.faulty}. An end flag may be missing there, rows may be lost, or "
                "episodes may be interleaved without ids. Correct that, and export the data again."
            )
            yield Problem("successor_mismatch", "warning", message, self.faulty.first)


def _rows_that_differ(first: Array, second: Array) -> Array:
    rows = rows_with_any(first != second)
    if "f" in (first.dtype.kind, second.dtype.kind):
        rows = rows[rows_with_any(differ_beyond_rounding(first[rows], second[rows]))]
    return rows


def differ_beyond_rounding(first: Array, second: Array) -> Array:
    """Return whether each pair of values differs by more than storing one as float32 explains."""
    return np.abs(first - second) > 1e-6 * np.abs(first) + 1e-12


class UnevenTimestamps(Check):
    """Finds time that stands still, runs backwards or jumps inside an episode.

    The usual pause between steps is known only at the end. So the pauses are counted in bins on a
    logarithmic scale, and each bin remembers its first rows.
    """

    name = "timestamps"
    needs_true_ends = True

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._times = Lookback()
        self._rows_in_bin: dict[int, FaultyRows] = defaultdict(FaultyRows)
        self._first_pause_in_bin: dict[int, float] = {}

    def update(self, chunk: Chunk) -> None:
        times, links = chunk.timestamps(), chunk.links
        if links is None or times is None:
            return
        pauses = times - self._times.previous(links, times)
        self.faulty.mark(chunk, links.has_previous & (pauses <= 0))
        rows = np.flatnonzero((pauses > 0) & np.isfinite(pauses))
        bins = np.round(_BINS_PER_DOUBLING * np.log2(pauses[rows])).astype(np.int64)
        for number in np.unique(bins).tolist():
            own = rows[bins == number]
            self._rows_in_bin[number].add(chunk.first_row + own)
            self._first_pause_in_bin.setdefault(number, float(pauses[own[0]]))

    def problems(self, summary: Summary) -> Iterator[Problem]:
        require_episodes(summary)
        if TIMESTAMP not in summary.fields:
            raise CheckSkipped("the data has none")
        if any(note.kind in ("ordered_by_step", "steps_by_row") for note in self.dataset.notes):
            raise CheckSkipped("the steps do not follow the clock")
        if self.faulty:
            message = (
                f"Time repeats or runs backwards inside an episode in {self.faulty}. Remove "
                "doubled rows, name the column that tells systems apart as `episode`, or give the "
                "time zone in a schema."
            )
            yield Problem("timestamp_repeats", "warning", message, self.faulty.first)
        if self._rows_in_bin:
            yield from self._jumps()

    def _jumps(self) -> Iterator[Problem]:
        bins = np.array(sorted(self._rows_in_bin))
        counts = np.array([self._rows_in_bin[number].count for number in bins])
        median = bins[np.searchsorted(counts.cumsum(), counts.sum() / 2)]
        is_even = counts[np.abs(bins - median) <= 2].sum() >= _EVEN_SHARE * counts.sum()
        # Both are multiples of the usual pause. On an even clock, one lost row makes a jump.
        shortest_jump, advised_gap = (1.75, 1.5) if is_even else (20, 15)
        long = bins[bins - median > _BINS_PER_DOUBLING * np.log2(shortest_jump)].tolist()
        if long:
            rows = FaultyRows.of(np.concatenate([self._rows_in_bin[one].first for one in long]))
            rows.count = sum(self._rows_in_bin[one].count for one in long)
            usual, longest = self._first_pause_in_bin[median], self._first_pause_in_bin[long[-1]]
            message = (
                f"Steps are usually {usual:.4g} s apart, but time jumps by up to about "
                f"{longest:.4g} s inside an episode in {rows}. Cut episodes there with "
                f"`max_gap: {advised_gap * usual:.4g}s` under `time` in a schema."
            )
            yield Problem("timestamp_jumps", "warning", message, rows.first)


class InconsistentFlags(Check):
    name = "end flags"

    def update(self, chunk: Chunk) -> None:
        if all(key in chunk.steps for key in END_KEYS):
            either = chunk.flags(TERMINATED) | chunk.flags(TRUNCATED)
            self.faulty.mark(chunk, chunk.flags(DONE) != either)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        if self.faulty:
            message = (
                "'next.done' disagrees with 'next.terminated' and 'next.truncated' in "
                f"{self.faulty}. Any of them ends an episode. Set it where either of those is set."
            )
            yield Problem("inconsistent_flags", "warning", message, self.faulty.first)


class StepsAfterEnd(Check):
    """Finds episodes that have the id of an earlier one."""

    name = "steps after a terminal"
    needs_true_ends = True

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = require_episodes(summary)
        by_id = np.argsort(episodes.ids, kind="stable")
        continuations = by_id[1:][np.diff(episodes.ids[by_id]) == 0]
        if rows := FaultyRows.of(episodes.first_rows[continuations]):
            message = (
                f"An episode's id goes on after its end flag in {rows}. What follows was read as a "
                "new episode. Remove those steps or the flag, or give each episode its own id."
            )
            yield Problem("steps_after_terminal", "warning", message, rows.first)


class TimeLimitsAsTerminals(Check):
    """Finds terminals that pile up at the greatest length, or fall at the environment's limit."""

    name = "time limits"
    needs_true_ends = True

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = require_episodes(summary)
        limit, finished = int(episodes.lengths.max()), int(episodes.finished.sum())
        at_limit = episodes.finished & (episodes.lengths == limit)
        count = int(at_limit.sum())
        are_terminals = (episodes.terminated & ~episodes.truncated)[at_limit].all()
        if limit < 2 or not count or not are_terminals:
            return
        is_close = episodes.finished & (episodes.lengths >= limit - _LENGTHS_JUST_SHORT)
        fewest_in_a_pile = 3 if finished >= 3 else 2
        is_pile = count >= fewest_in_a_pile and count > (is_close & ~at_limit).sum()
        is_known = limit == _limit_of_environment(summary)
        if is_pile or is_known:
            rows = FaultyRows.of(episodes.last_rows[at_limit]).first
            message = (
                f"A terminal comes at exactly {limit:,} steps in {count:,} of "
                f"{counted(finished, 'episode')}, first at row {rows[0]}, and no episode is "
                "longer. If that is a time limit, values stop short there: put "
                f"`time_limit: {limit}` in a schema."
            )
            severity = "warning" if is_known else warning_unless_collected(summary)
            yield Problem("time_limit_as_terminal", severity, message, rows)


def _limit_of_environment(summary: Summary) -> int | None:
    if (env := summary.metadata.env) is None:
        return None
    spec = gymnasium.registry.get(env.id.rpartition(":")[2])  # The id may name its module.
    return env.kwargs.get("max_episode_steps", getattr(spec, "max_episode_steps", None))


class DuplicateEpisodes(Check):
    name = "duplicate episodes"
    is_costly = True
    needs_true_ends = True

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = require_episodes(summary)
        require_field(summary, OBSERVATION)
        if rows := FaultyRows.of(episodes.first_rows[episodes.copies() & episodes.finished]):
            # With few states or one start, chance and a fixed policy repeat episodes too.
            has_few_states = all(one.whole for one in summary.fields_under(OBSERVATION).values())
            is_natural = has_few_states or (summary.is_collected and _share_starts(episodes))
            message = (
                f"An earlier episode is repeated step for step in {rows.count:,} of "
                f"{len(episodes.lengths):,} episodes, first at row {rows.first[0]}. If it was "
                f"stored twice, remove the copies with convert and {argument('dedupe', True)}."
            )
            severity: Literal["info", "warning"] = "info" if is_natural else "warning"
            yield Problem("duplicate_episodes", severity, message, rows.first)


def _share_starts(episodes: Episodes) -> bool:
    """Return whether different episodes begin alike, or there are too few of them to tell."""
    starts = episodes.start_digests[~episodes.copies()]
    return len(starts) < 3 or len(np.unique(starts)) < len(starts)
