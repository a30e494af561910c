"""The check that the observations start anew where the end flags say, and if they do not, why.

A *seam* is the place between an episode's last row and the row that its environment wrote next.
A reset shows there as a *break*: the stored successor is not the following observation, or the
observations leap much further than in an ordinary step. Flags without breaks, and breaks without
flags, then tell which mistake was made in logging.

The check and its diagnoses come first. `Seams`, further down, is the evidence that they read.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rbtool.analysis.checks.base import Check, CheckSkipped, FaultyRows, require_episodes
from rbtool.analysis.checks.episodes import differ_beyond_rounding
from rbtool.analysis.episodes import Chunk, Episodes
from rbtool.analysis.sample import MOST_BYTES, as_vectors, row_hashes
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.episodes import NO_ROW, EpisodeLinks, Pieces
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    Steps,
    fields_under,
    one_per_row,
)
from rbtool.formats.notes import inferred_ends
from rbtool.wording import counted

_REACH = 2
"""How many rows from an end flag a break is looked for."""
_SHIFTS = (1, -1, 2, -2)
"""The distances within that reach, in the order in which they are tried."""
_MOST_EPISODES = 2000
"""How many episodes are examined. The first ones are enough to tell a pattern from chance."""
_FEWEST_ENDS = 3
"""The fewest episode ends that can show a pattern."""
_CHANCE = 0.01
"""A pattern counts as real if chance alone would give it with less than this probability."""
_ORDINARY_STEPS = 2000
_FEWEST_ORDINARY_STEPS = 20
_LARGEST_ORDINARY_QUANTILE = 0.99
_MOST_SMOOTH_STEP = 0.7
"""A column is smooth if its typical step is at most this share of its standard deviation."""
_LEAP_OVER_NEIGHBOURS = 2
"""A leap is over this many times as large as the steps before and after it."""
_LEAP_OVER_SPREAD = 0.5
"""It also crosses more than this share of some column's standard deviation."""


class MisplacedResets(Check):
    name = "resets"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._parts: list[SeamRows] = []
        self._bytes = 0

    def update(self, chunk: Chunk) -> None:
        if self._bytes <= MOST_BYTES and (part := _read_seam_rows(chunk)) is not None:
            self._parts.append(part)
            self._bytes += sum(column.nbytes for column in part)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes = require_episodes(summary)
        if not self._parts:
            raise CheckSkipped("the data has no 'observation'")
        seams = Seams(self._parts, episodes)
        if not len(seams.ends):
            return
        if cause := _find_reset_rows(seams) or _find_misplaced_flags(seams, self.dataset):
            yield cause
        elif seams.is_smooth:
            yield from _find_ends_that_run_on(seams)
        elif seams.kept.lacks_successor[seams.ends].all():
            raise CheckSkipped(
                "no final observation is stored, and a reset looks like any other step"
            )


def _find_reset_rows(seams: "Seams") -> Problem | None:
    """Find the extra row after each end, which a vector environment's next-step autoreset writes.

    Such a row pays nothing, and leads from the final observation to a new start. Nearly every end
    must be followed by a row that fits, and something must show that those are no true steps.
    """
    ends = seams.ends[~seams.is_first[seams.ends]]  # A reset row may be an episode of its own.
    extra = seams.shifted(ends, 1)
    fits = (extra != NO_ROW) & ~seams.mismatches[ends] & ~seams.mismatches[extra]
    fits &= ~seams.pays[extra]
    if not _holds_for(fits, share=0.9) or not _are_no_true_steps(seams, ends[fits], extra[fits]):
        return None
    rows = seams.first_rows(extra[fits])
    message = (
        f"The row after each episode's end, first at row {rows[0]}, looks like no real step: it "
        "leads from the final observation to a reset, for no reward. A vector environment with "
        "next-step autoreset writes such rows. Remove them with `reset_rows: drop` in a schema."
    )
    return Problem("reset_rows", "warning", message, rows)


def _are_no_true_steps(seams: "Seams", ends: Array, extra: Array) -> bool:
    """Return whether anything tells the `extra` rows, which follow the `ends`, from true steps."""
    kept = seams.kept
    begin_at_final_observation = seams.matches[ends].all()
    reset_comes_before = seams.is_far[ends].mean() > 0.5
    unpaid_share = np.mean(~seams.pays[~seams.is_first & ~seams.is_last])
    zeros_stand_out = unpaid_share ** len(ends) < _CHANCE

    if _holds_for(seams.leaps[extra], share=0.5):
        # Without successors, only the rewards tell this from flags that are a row early.
        rewards_tell = zeros_stand_out or seams.pays[ends].any()
        return bool(begin_at_final_observation or (rewards_tell and not reset_comes_before))

    # No leap shows. But no reset row comes before an environment's first episode, so compare.
    is_opening = seams.is_first & (kept.rows <= kept.rows[ends].min())
    if zeros_stand_out and kept.rewards[is_opening].all() and not reset_comes_before:
        return True
    start = kept.observations[is_opening][:1]
    lead_to_start = (kept.successors[extra] == start).all()
    come_from_elsewhere = (kept.observations[extra] != start).any(axis=1).mean() > 0.5
    return bool(begin_at_final_observation and lead_to_start and come_from_elsewhere)


def _find_misplaced_flags(seams: "Seams", dataset: Dataset) -> Problem | None:
    """Find end flags that sit where nothing breaks, but at one distance from a break."""
    unbroken = seams.ends[~seams.breaks[seams.ends]]
    for shift in _SHIFTS:
        nearby = seams.shifted(unbroken, shift)
        true_ends = nearby[(nearby != NO_ROW) & seams.breaks[nearby]]
        other_flags = np.setdiff1d(seams.ends, true_ends)
        # One stored successor is proof, while a leap may be chance.
        is_enough = len(true_ends) >= _FEWEST_ENDS or seams.mismatches[true_ends].any()
        if is_enough and 2 * len(true_ends) > len(other_flags):
            rows, distance = seams.first_rows(true_ends), counted(abs(shift), "row")
            early, later = ("early", "later") if shift > 0 else ("late", "earlier")
            message = (
                f"End flags look {distance} {early}: the observations run on through them, and "
                f"start anew {distance} {later}, first after row {rows[0]}. "
                + _advise_repair(seams, true_ends, other_flags, shift, dataset)
            )
            return Problem("misplaced_end_flags", "warning", message, rows)
    return None


def _advise_repair(
    seams: "Seams", true_ends: Array, other_flags: Array, shift: int, dataset: Dataset
) -> str:
    """Advise `shift_flags` only where it helps. It moves every flag, and never to another id."""
    rows, notes = seams.kept.rows, dataset.notes
    # The ends that the reader added are not in the file, so they neither move nor can be removed.
    is_inferred = np.isin(rows, inferred_ends(dataset)) & ~seams.is_terminal
    other_flags = other_flags[~is_inferred[other_flags]]
    reader_added_true_ends = any(
        note.kind in ("unflagged_ends", "inferred_episode_ends")
        and np.isin(note.rows, rows[true_ends]).any()
        for note in notes
    )
    if (seams.is_flagged & ~is_inferred)[true_ends].mean() > 0.5 and not reader_added_true_ends:
        return "Those rows are flagged too, so remove the extra flags and export the data again."
    if seams.mismatches[other_flags].sum() > 0.1 * len(other_flags):
        return "Other flags are in place, so move only these and export the data again."
    if seams.is_interleaved and shift < 0 and seams.is_last[true_ends].mean() > 0.5:
        return "They are on the following episode's id, so move them and export the data again."
    if any(note.kind == "flags_shifted" for note in notes):
        return f"Add {shift} to the schema's `shift_flags`, and remove the key if that gives 0."
    advice = f"Move them with `shift_flags: {shift}` in a schema."
    if shift == 1 and not (seams.pays | seams.mismatches)[true_ends].any():
        advice += " If a vector environment's autoreset wrote those rows, use `reset_rows: drop`."
    return advice


def _find_ends_that_run_on(seams: "Seams") -> Iterator[Problem]:
    """Find terminals that no reset follows, and truncations whose stored successor is the reset."""
    is_terminal = seams.is_terminal[seams.ends]
    terminals, truncations = seams.ends[is_terminal], seams.ends[~is_terminal]
    runs_on = (seams.has_next & ~seams.mismatches & ~seams.is_far)[terminals]
    if _holds_for(runs_on, share=0.8):
        rows = seams.first_rows(terminals[runs_on])
        message = (
            f"After {runs_on.mean():.0%} of the terminals, first at row {rows[0]}, the "
            "observations run on as if nothing was reset. If those mark something else, such as a "
            "new goal, put `terminated: false` in a schema."
        )
        yield Problem("terminal_without_reset", "warning", message, rows)
    stores_reset = (seams.matches & seams.is_far)[truncations]
    if _holds_for(stores_reset, share=0.5):
        rows = seams.first_rows(truncations[stores_reset])
        message = (
            f"The successor of most truncated steps, first at row {rows[0]}, is the next "
            "episode's first observation, so values bootstrap from a reset. Record the final "
            "observation, which a vector environment keeps in info['final_obs']."
        )
        yield Problem("reset_as_successor", "warning", message, rows)


def _holds_for(flags: Array, share: float) -> bool:
    """Return whether at least this share of the flags is set, and enough to make a pattern."""
    return int(flags.sum()) >= _FEWEST_ENDS and float(flags.mean()) >= share


class SeamRows(NamedTuple):
    """The rows near episodes' starts and ends, and some ordinary steps to compare them with."""

    rows: Array
    episodes: Array
    positions: Array
    observations: Array
    successors: Array
    lacks_successor: Array
    rewards: Array
    """The rows' rewards, which are NaN if the data has none."""


class Seams:
    """What happens between each kept row and the row that its environment wrote next.

    Each array has an entry for each kept row, and an index is a place among those.

    Attributes:
        ends: The indexes of the flagged rows that some episode begins after.
        has_next: Whether the environment's next row is known.
        matches: Whether the stored successor is that row's observation.
        mismatches: Whether it is another one. Without a successor or a next row, neither holds.
        is_far: Whether the next observation is further off than an ordinary step goes.
        leaps: Whether it is as far as a reset, and not a burst of speed or a skipped reading.
        breaks: Whether a mismatch or a leap shows a reset.
        is_smooth: Whether the steps are small enough for a reset to stand out at all.
    """

    def __init__(self, parts: list[SeamRows], episodes: Episodes) -> None:
        joined = SeamRows(*map(np.concatenate, zip(*parts, strict=True)))
        order = np.lexsort((joined.positions, joined.episodes))
        kept = self.kept = SeamRows(*(column[order] for column in joined))

        remaining = episodes.lengths[kept.episodes] - 1 - kept.positions
        self.is_first, self.is_last = kept.positions == 0, remaining == 0
        self.is_flagged = self.is_last & episodes.finished[kept.episodes]
        self.is_terminal = self.is_last & episodes.terminated[kept.episodes]
        self.pays = np.nan_to_num(kept.rewards) != 0
        self.ends = np.flatnonzero(self.is_flagged & (kept.rows < kept.rows[self.is_first].max()))
        spans = episodes.last_rows - episodes.first_rows + 1
        self.is_interleaved = bool((spans > episodes.lengths).any())

        self._next = self._find_next_rows()
        self.has_next = self._next != NO_ROW
        self._previous = np.full(len(order), NO_ROW)
        self._previous[self._next[self.has_next]] = np.flatnonzero(self.has_next)
        following = kept.observations[self._next]

        is_known = self.has_next & ~kept.lacks_successor
        self.mismatches = is_known & differ_beyond_rounding(following, kept.successors).any(axis=1)
        self.matches = is_known & ~self.mismatches

        is_ordinary = self.has_next & (kept.positions >= _REACH) & (remaining > _REACH)
        sizes, over_spread = _measure_steps(kept.observations, following, is_ordinary)
        self.is_smooth = bool(sizes.any())
        sizes[~self.has_next] = 0
        self.is_far = sizes > 1
        padded = np.append(sizes, 0)  # `NO_ROW` reads the 0.
        neighbours = np.maximum(padded[self._previous], padded[self._next])
        stands_out = sizes > _LEAP_OVER_NEIGHBOURS * neighbours
        self.leaps = self.is_far & stands_out & (over_spread > _LEAP_OVER_SPREAD)
        self.breaks = self.mismatches | self.leaps

    def shifted(self, indexes: Array, shift: int) -> Array:
        """Return the rows that each environment wrote `shift` rows later, or `NO_ROW`."""
        neighbours = self._next if shift > 0 else self._previous
        for _ in range(abs(shift)):
            indexes = np.where(indexes == NO_ROW, NO_ROW, neighbours[indexes])
        return indexes

    def first_rows(self, indexes: Array) -> list[int]:
        """Return the first few of these rows' numbers in the dataset, for a problem to name."""
        return FaultyRows.of(self.kept.rows[indexes]).first

    def _find_next_rows(self) -> Array:
        """Return the index of the row that each row's environment wrote next, or `NO_ROW`.

        Ids need not say which episode an environment went on with, so that is inferred.
        """
        kept = self.kept
        following = EpisodeLinks(kept.episodes).following
        is_adjacent = (following != NO_ROW) & (kept.positions[following] == kept.positions + 1)
        following = np.where(is_adjacent, following, NO_ROW)

        # Environments that step together each write every so many rows.
        strides = (kept.rows[following] - kept.rows)[is_adjacent]
        stride = int(np.median(strides)) if len(strides) else 1
        starts = np.flatnonzero(self.is_first).tolist()
        start_at_row = dict(zip(kept.rows[starts].tolist(), starts, strict=True))
        starts_in_state = defaultdict(list)
        if self.is_interleaved:
            for start in starts:
                starts_in_state[kept.observations[start].tobytes()].append(start)
        for last in np.flatnonzero(self.is_last).tolist():
            row = int(kept.rows[last])
            # Where they are out of step, a successor that starts just one episode tells which.
            alike = starts_in_state.get(kept.successors[last].tobytes(), ())
            if len(alike) == 1 and kept.rows[alike[0]] > row and not kept.lacks_successor[last]:
                following[last] = alike[0]
            else:
                following[last] = start_at_row.get(row + stride, NO_ROW)
        return following


def _measure_steps(
    observations: Array, following: Array, is_ordinary: Array
) -> tuple[Array, Array]:
    """Return each step's size in two units: the largest ordinary step, and the standard deviation.

    A step is as large as it is in the column where it stands out most. All sizes are 0 if no column
    is smooth, since a reset then looks like any other step.
    """
    unknown = np.zeros(len(observations)), np.zeros(len(observations))
    if is_ordinary.sum() < _FEWEST_ORDINARY_STEPS:
        return unknown
    changes = np.abs(_finite_or_zero(following - observations))
    typical = np.sqrt(np.mean(changes[is_ordinary] ** 2, axis=0))
    spread = _finite_or_zero(observations).std(axis=0)
    moves = (typical > 0) & (spread > 0) & np.isfinite(typical)
    if not (typical <= _MOST_SMOOTH_STEP * spread)[moves].any():
        return unknown
    over_typical = (changes[:, moves] / typical[moves]).max(axis=1)
    over_spread = (changes[:, moves] / spread[moves]).max(axis=1)
    largest_ordinary = max(1, np.quantile(over_typical[is_ordinary], _LARGEST_ORDINARY_QUANTILE))
    return over_typical / largest_ordinary, over_spread


def _finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def _read_seam_rows(chunk: Chunk) -> SeamRows | None:
    """Return the rows of a chunk that are worth keeping, if it has any with an observation."""
    if (links := chunk.links) is None:
        return None
    rows = _pick_rows(links.pieces, with_ordinary=chunk.first_row < 2 * _ORDINARY_STEPS)
    if not len(rows) or (observations := _comparable(chunk.steps, OBSERVATION, rows)) is None:
        return None
    successors = _comparable(chunk.steps, NEXT_OBSERVATION, rows)
    lacks_successor = chunk.flags(MISSING)[rows]
    if successors is None or successors.shape != observations.shape:
        successors, lacks_successor = observations, np.ones(len(rows), bool)
    rewards = one_per_row(chunk.steps, REWARD)
    return SeamRows(
        rows=chunk.first_row + rows,
        episodes=links.episodes[rows],
        positions=links.positions[rows],
        observations=observations,
        successors=successors,
        lacks_successor=lacks_successor,
        rewards=np.full(len(rows), np.nan) if rewards is None else as_numbers(rewards[rows]),
    )


def _pick_rows(pieces: Pieces, *, with_ordinary: bool) -> Array:
    """Pick the rows within reach of the early episodes' edges, and evenly spread pairs of rows."""
    count, is_early = len(pieces.rows), pieces.episodes < _MOST_EPISODES
    starts, lasts = pieces.starts[is_early], (pieces.starts + pieces.lengths - 1)[is_early]
    reach = np.arange(_REACH + 1)
    picks = [starts[:, None] + reach, lasts[:, None] - reach]
    if with_ordinary:
        evenly = np.arange(0, count, count // _ORDINARY_STEPS + 1)
        picks += [evenly, evenly + 1]
    places = np.unique(np.concatenate(picks, axis=None).clip(0, count - 1))
    piece_of_place = np.searchsorted(pieces.starts, places, side="right") - 1
    return pieces.rows[places[is_early[piece_of_place]]]


def _comparable(steps: Steps, root: Key, rows: Array) -> Array | None:
    """Return observations as vectors. If they are only pictures and text, a hash stands in."""
    vectors, fields = as_vectors(steps, root, rows), fields_under(steps, root)
    if vectors is not None or not fields:
        return vectors
    hashes = row_hashes(*(fields[key][rows] for key in sorted(fields)))
    return hashes[:, None].astype(np.float64)
