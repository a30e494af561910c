"""Summarising and checking a dataset in one pass over its chunks."""

from collections.abc import Callable

import numpy as np

from rbtool.analysis.checks.actions import ActionCoverage, DeterminedActions, MaskedActions
from rbtool.analysis.checks.base import Check, Skipped
from rbtool.analysis.checks.continuity import Successors
from rbtool.analysis.checks.endings import Duplicates, EndFlags, StepsAfterEnd, TimeLimits
from rbtool.analysis.checks.resets import MISPLACED_FLAGS, RESET_ROWS, Resets
from rbtool.analysis.checks.signals import Constants, FrozenSignals, Timestamps
from rbtool.analysis.checks.values import MissingSuccessors, NonFinite, Spaces, StrayValues
from rbtool.analysis.episodes import EpisodeTally
from rbtool.analysis.parts import describe_parts
from rbtool.analysis.sample import Sampling
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import Chunk, walk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.statistics import FieldStatistics
from rbtool.data.steps import Key

CHEAP_CHECKS: tuple[type[Check], ...] = (
    *(NonFinite, StrayValues, Spaces, MissingSuccessors),
    *(Resets, Successors, EndFlags, StepsAfterEnd),
    *(TimeLimits, Constants, FrozenSignals, Timestamps),
    *(ActionCoverage, MaskedActions),
)
COSTLY_CHECKS: tuple[type[Check], ...] = (Duplicates, DeterminedActions)
# Where `Resets` finds episodes cut in the wrong places, these would give wrong advice.
_NEED_TRUE_ENDS = (Successors, StepsAfterEnd, TimeLimits, Timestamps, Duplicates)
_NOTES_ON_ENDS = ("unflagged_ends", "no_timeouts", "steps_after_terminal")
_SEVERITIES = ("error", "warning", "info")


def summarize(
    dataset: Dataset,
    *,
    checksums: bool = False,
    thorough: bool = True,
    on_chunk: Callable[[Chunk], None] = lambda chunk: None,
) -> Summary:
    """Without `thorough`, the costly checks are left out."""
    fields: dict[Key, FieldStatistics] = {}
    tally, sampling = EpisodeTally(digests=thorough), Sampling()
    checks = [check(dataset) for check in (*CHEAP_CHECKS, *COSTLY_CHECKS * thorough)]
    steps = usable = 0
    for chunk in walk(dataset):
        with np.errstate(all="ignore"):  # NaN has a check of its own.
            for key, rows in chunk.steps.items():
                if key not in fields:
                    fields[key] = FieldStatistics(rows.dtype, rows.shape[1:])
                fields[key].update(rows)
            for update in (tally.update, sampling.update, *(one.update for one in checks)):
                update(chunk)
        on_chunk(chunk)
        steps += len(chunk)
        usable += int(chunk.are_transitions.sum())

    summary = Summary(
        source=str(dataset.path),
        format=dataset.format,
        metadata=dataset.metadata,
        episodic=dataset.episodic,
        steps=steps,
        transitions=usable,
        episodes=tally.episodes(),
        fields=fields,
        sample=sampling.sample(),
        parts=describe_parts(dataset),
    )
    _verify(dataset, summary, checksums)
    _conclude(summary, checks if steps else [], dataset.notes)
    summary.problems.sort(key=lambda problem: _SEVERITIES.index(problem.severity))
    return summary


def _conclude(summary: Summary, checks: list[Check], notes: list[Problem]) -> None:
    are_ends_wrong = False
    for check in checks:
        try:
            if are_ends_wrong and isinstance(check, _NEED_TRUE_ENDS):
                raise Skipped("the episodes' ends must be repaired first")
            with np.errstate(all="ignore"):
                summary.problems.extend(check.problems(summary))
        except Skipped as reason:
            summary.skipped_checks.append(f"{check.name}: {reason}")
        are_ends_wrong = any(one.kind in (MISPLACED_FLAGS, RESET_ROWS) for one in summary.problems)
    summary.problems += [
        one for one in notes if not (are_ends_wrong and one.kind in _NOTES_ON_ENDS)
    ]


def _verify(dataset: Dataset, summary: Summary, checksums: bool) -> None:
    # Only a saved buffer's take a pass of their own. Reading verifies the others.
    if not checksums and (dataset.format == "rbtool" or isinstance(dataset, SavedBuffer)):
        summary.skipped_checks.append("checksums: pass --strict to verify them")
        return
    if (damage := dataset.damage()) is None:
        reason = "the data has none, beyond any that were verified as it was read"
        if dataset.format == "parquet":
            reason = "a file was written without them"
        summary.skipped_checks.append(f"checksums: {reason}")
    summary.problems += [Problem("damaged_file", "error", message) for message in damage or ()]
