"""Whether the observations start anew where the end flags say, and if not, why."""

from collections.abc import Iterator

import numpy as np

from rbtool.analysis.checks.base import Check, Rows, Skipped, episodes_in
from rbtool.analysis.seams import REACH, Seams, SeamSampling
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import Chunk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import Array
from rbtool.formats.common.inferred_ends import inferred_ends
from rbtool.wording import counted

MISPLACED_FLAGS, RESET_ROWS = "misplaced_end_flags", "reset_rows"
_FEWEST_ENDS = 3


class Resets(Check):
    name = "resets"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._dataset, self._sampling = dataset, SeamSampling()

    def update(self, chunk: Chunk) -> None:
        self._sampling.update(chunk)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        seams = self._sampling.seams(episodes_in(summary))
        if seams is None:
            raise Skipped("the data has no 'observation'")
        if not len(seams.ends):
            return
        if cause := _reset_rows(seams) or _misplaced_flags(seams, self._dataset):
            yield cause
        elif seams.is_smooth:
            yield from _ends_that_run_on(seams)
        elif seams.samples.lost[seams.ends].all():
            raise Skipped("no final observation is stored, and a reset looks like any other step")


def _reset_rows(seams: Seams) -> Problem | None:
    """Next-step autoreset: an end's following row leads from the final observation to a new one."""
    samples = seams.samples
    ends = seams.ends[~seams.is_first[seams.ends]]  # A reset row may be an episode of its own.
    extra = seams.beside(ends, 1)
    fits = (extra >= 0) & ~seams.mismatches[ends] & ~seams.mismatches[extra]
    fits &= np.nan_to_num(samples.rewards[extra]) == 0
    if not _most(fits, 0.9):
        return None
    ends, extra = ends[fits], extra[fits]
    is_stored, ends_leap = seams.matches[ends].all(), seams.is_far[ends].mean() > 0.5
    zero_share = np.mean(np.nan_to_num(samples.rewards[~seams.is_first & ~seams.is_last]) == 0)
    zeros_stand_out = zero_share ** len(ends) < 0.01
    if _most(seams.leaps[extra], 0.5):
        # Without successors, only the rewards tell this from flags that are a row early.
        pays_at_end = (np.nan_to_num(samples.rewards[ends]) != 0).any()
        is_shown = is_stored or (not ends_leap and (zeros_stand_out or pays_at_end))
    else:
        # No reset row comes before an environment's first episode.
        opening = seams.is_first & (samples.rows <= samples.rows[ends].min())
        is_shown = zeros_stand_out and samples.rewards[opening].all() and not ends_leap
        is_shown |= is_stored and _lead_to_one_start(seams, extra, opening)
    if not is_shown:
        return None
    rows = Rows.of(samples.rows[extra]).first
    message = (
        f"The row after each episode's end, first at row {rows[0]}, looks like no real step: it "
        "leads from the final observation to a reset, for no reward. A vector environment with "
        "next-step autoreset writes such rows. Remove them with `reset_rows: drop` in a schema."
    )
    return Problem(RESET_ROWS, "warning", message, rows)


def _lead_to_one_start(seams: Seams, extra: Array, opening: Array) -> bool:
    before, after = seams.samples.observations[extra], seams.samples.successors[extra]
    start = seams.samples.observations[opening][:1]
    return bool((after == start).all() and (before != start).any(1).mean() > 0.5)


def _misplaced_flags(seams: Seams, dataset: Dataset) -> Problem | None:
    """Most flags sit where nothing breaks, at one distance from a break."""
    stray = seams.ends[~seams.breaks[seams.ends]]
    for shift in (sign * rows for rows in range(1, REACH + 1) for sign in (1, -1)):
        true_ends = seams.beside(stray, shift)
        true_ends = true_ends[(true_ends >= 0) & seams.breaks[true_ends]]
        others = np.setdiff1d(seams.ends, true_ends)
        # A stored successor is proof. A leap may be chance.
        is_enough = len(true_ends) >= _FEWEST_ENDS or seams.mismatches[true_ends].any()
        if is_enough and 2 * len(true_ends) > len(others):
            break
    else:
        return None
    rows, distance = Rows.of(seams.samples.rows[true_ends]).first, counted(abs(shift), "row")
    message = (
        f"End flags look {distance} {'early' if shift > 0 else 'late'}: the observations run on "
        f"through them, and start anew {distance} {'later' if shift > 0 else 'earlier'}, first "
        f"after row {rows[0]}. {_repair(seams, true_ends, others, shift, dataset)}"
    )
    return Problem(MISPLACED_FLAGS, "warning", message, rows)


def _repair(seams: Seams, true_ends: Array, others: Array, shift: int, dataset: Dataset) -> str:
    """`shift_flags` moves every flag in the file, and only within its id if ids are interleaved."""
    rows, notes = seams.samples.rows, dataset.notes
    is_inferred = np.isin(rows, inferred_ends(dataset)) & ~seams.is_terminal
    others = others[~is_inferred[others]]
    noted = {note.kind for note in notes if np.isin(note.rows, rows[true_ends]).any()}
    is_readers = not noted.isdisjoint(("unflagged_ends", "inferred_episode_ends"))
    if (seams.is_flagged & ~is_inferred)[true_ends].mean() > 0.5 and not is_readers:
        return "Those rows are flagged too, so remove the extra flags and export the data again."
    if seams.mismatches[others].sum() > 0.1 * len(others):
        return "Other flags are in place, so move only these and export the data again."
    if seams.is_interleaved and shift < 0 and seams.is_last[true_ends].mean() > 0.5:
        return "They are on the following episode's id, so move them and export the data again."
    if any(note.kind == "flags_shifted" for note in notes):
        return f"Add {shift} to the schema's `shift_flags`, and remove the key if that gives 0."
    advice = f"Move them with `shift_flags: {shift}` in a schema."
    could_be_resets = not np.nan_to_num(seams.samples.rewards[true_ends]).any()
    if shift == 1 and could_be_resets and not seams.mismatches[true_ends].any():
        advice += " If a vector environment's autoreset wrote those rows, use `reset_rows: drop`."
    return advice


def _ends_that_run_on(seams: Seams) -> Iterator[Problem]:
    is_terminal = seams.is_terminal[seams.ends]
    terminals, truncations = seams.ends[is_terminal], seams.ends[~is_terminal]
    runs_on = seams.is_linked & ~seams.mismatches & ~seams.is_far
    if _most(goes_on := runs_on[terminals], 0.8):
        rows = Rows.of(seams.samples.rows[terminals[goes_on]]).first
        message = (
            f"After {goes_on.mean():.0%} of the terminals, first at row {rows[0]}, the "
            "observations run on as if nothing was reset. If those mark something else, such as a "
            "new goal, put `terminated: false` in a schema."
        )
        yield Problem("terminal_without_reset", "warning", message, rows)
    if _most(is_reset := (seams.matches & seams.is_far)[truncations], 0.5):
        rows = Rows.of(seams.samples.rows[truncations[is_reset]]).first
        message = (
            f"The successor of most truncated steps, first at row {rows[0]}, is the next "
            "episode's first observation, so values bootstrap from a reset. Record the final "
            "observation, which a vector environment keeps in info['final_obs']."
        )
        yield Problem("reset_as_successor", "warning", message, rows)


def _most(flags: Array, share: float) -> bool:
    return int(flags.sum()) >= _FEWEST_ENDS and float(flags.mean()) >= share
