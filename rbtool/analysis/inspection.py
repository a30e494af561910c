"""Inspecting a dataset: the one pass over its chunks that summarises it and runs every check."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rbtool.analysis.checks.actions import ActionCoverage, FastActions, MaskedActions
from rbtool.analysis.checks.base import Check, CheckSkipped
from rbtool.analysis.checks.determinism import DeterminedActions
from rbtool.analysis.checks.episodes import (
    DuplicateEpisodes,
    InconsistentFlags,
    MismatchedSuccessors,
    MissingSuccessors,
    StepsAfterEnd,
    TimeLimitsAsTerminals,
    UnevenTimestamps,
)
from rbtool.analysis.checks.limits import BrokenLimits
from rbtool.analysis.checks.resets import MisplacedResets
from rbtool.analysis.checks.values import (
    ConstantDimensions,
    FrozenSignals,
    LabelCounts,
    NonFiniteValues,
    StrayValues,
    ValuesOutsideSpaces,
)
from rbtool.analysis.episodes import Chunk, EpisodeTally, walk
from rbtool.analysis.sample import Reservoir
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.statistics import FieldStatistics, spread
from rbtool.data.steps import ACTION, OBSERVATION, REWARD, TIMESTAMP, Key, is_under, take_rows
from rbtool.progress import Progress
from rbtool.wording import argument

CHECKS: tuple[type[Check], ...] = (
    NonFiniteValues,
    LabelCounts,
    StrayValues,
    ValuesOutsideSpaces,
    MissingSuccessors,
    MisplacedResets,  # It must come before each check that sets `needs_true_ends`.
    MismatchedSuccessors,
    InconsistentFlags,
    StepsAfterEnd,
    TimeLimitsAsTerminals,
    ConstantDimensions,
    FrozenSignals,
    UnevenTimestamps,
    ActionCoverage,
    MaskedActions,
    FastActions,
    BrokenLimits,
    DuplicateEpisodes,
    DeterminedActions,
)
"""Every check, in the order in which problems of equal severity are reported."""

_SEVERITIES = ("error", "warning", "info")
_SAMPLED_FIELDS = (OBSERVATION, ACTION, REWARD, TIMESTAMP)
_WRONG_ENDS = ("misplaced_end_flags", "reset_rows")
_NOTES_THAT_NEED_TRUE_ENDS = ("unflagged_ends", "no_timeouts", "steps_after_terminal")


def summarize(
    dataset: Dataset,
    *,
    checksums: bool = False,
    thorough: bool = True,
    on_chunk: Callable[[Chunk], None] = lambda chunk: None,
) -> Summary:
    """Read a dataset, and return its statistics and problems.

    Args:
        checksums: Also verify a saved buffer's checksums, which takes a pass of its own.
        thorough: Also run the costly checks, which training leaves out.
        on_chunk: A function to call with each chunk, such as one that shows progress.
    """
    checks = [check(dataset) for check in CHECKS if thorough or not check.is_costly]
    fields: dict[Key, FieldStatistics] = {}
    tally, reservoir = EpisodeTally(digests=thorough), Reservoir()
    steps = transitions = 0
    for chunk in walk(dataset):
        with np.errstate(all="ignore"):  # NaN and infinity have a check of their own.
            _update_fields(fields, chunk)
            _update_sample(reservoir, chunk)
            tally.update(chunk)
            for check in checks:
                check.update(chunk)
        on_chunk(chunk)
        steps += len(chunk)
        transitions += int(chunk.are_transitions.sum())

    summary = Summary(
        source=str(dataset.path),
        format=dataset.format,
        metadata=dataset.metadata,
        episodic=dataset.episodic,
        steps=steps,
        transitions=transitions,
        episodes=tally.episodes(),
        fields=fields,
        sample=reservoir.sample(),
        parts=_describe_parts(dataset),
        label_counts=next(one.counts for one in checks if isinstance(one, LabelCounts)),
    )
    _report_damage(summary, dataset, checksums)
    _report_problems(summary, checks if steps else [], dataset.notes)
    return summary


def summarize_with_progress(dataset: Dataset, *, checksums: bool) -> Summary:
    with Progress("Reading", None, "steps") as progress:
        return summarize(
            dataset,
            checksums=checksums,
            on_chunk=lambda chunk: progress.update(chunk.first_row + len(chunk)),
        )


def _update_fields(fields: dict[Key, FieldStatistics], chunk: Chunk) -> None:
    for key, rows in chunk.steps.items():
        if key not in fields:
            fields[key] = FieldStatistics(rows.dtype, rows.shape[1:])
        fields[key].update(rows)


def _update_sample(reservoir: Reservoir, chunk: Chunk) -> None:
    steps = {
        key: rows
        for key, rows in chunk.steps.items()
        if any(is_under(key, root) for root in _SAMPLED_FIELDS)
    }
    picked = reservoir.candidates(chunk.first_row + np.arange(len(chunk)))
    row_bytes = sum(rows[:1].nbytes for rows in steps.values())
    reservoir.add(chunk.first_row + picked, take_rows(steps, picked), row_bytes)


def _describe_parts(dataset: Dataset) -> dict[str, Any] | None:
    """Return the type and options of a saved buffer's parts, and the spread of its priorities."""
    if not isinstance(dataset, SavedBuffer):
        return None
    parts = {
        role: {"type": part.get("type"), "options": part.get("options", {})}
        for role, part in dataset.manifest.buffer.get("parts", {}).items()
    }
    priorities = dataset.arrays.get("sampler.rows.priority")
    if priorities is not None and "sampler" in parts:
        parts["sampler"]["priorities"] = spread(priorities[: len(dataset)])
    return parts or None


def _report_damage(summary: Summary, dataset: Dataset, checksums: bool) -> None:
    # Only a saved buffer's checksums take a pass of their own. Reading verifies the others.
    if not checksums and (dataset.format == "rbtool" or isinstance(dataset, SavedBuffer)):
        summary.skipped_checks.append(f"checksums: pass {argument('strict', True)} to verify them")
    elif (damage := dataset.damage()) is not None:
        summary.problems += [Problem("damaged_file", "error", message) for message in damage]
    elif dataset.format == "parquet":
        summary.skipped_checks.append("checksums: a file was written without them")
    else:
        reason = "the data has none, beyond any that were verified as it was read"
        summary.skipped_checks.append(f"checksums: {reason}")


@np.errstate(all="ignore")
def _report_problems(summary: Summary, checks: list[Check], notes: list[Problem]) -> None:
    """Add the checks' problems and the reader's notes, the gravest first.

    If the episodes turn out to be cut in the wrong places, advice that rests on them is withheld.
    """
    are_ends_wrong = False
    for check in checks:
        try:
            if are_ends_wrong and check.needs_true_ends:
                raise CheckSkipped("the episodes' ends must be repaired first")
            for problem in check.problems(summary):
                summary.problems.append(problem)
                are_ends_wrong |= problem.kind in _WRONG_ENDS
        except CheckSkipped as reason:
            summary.skipped_checks.append(f"{check.name}: {reason}")
    withheld = _NOTES_THAT_NEED_TRUE_ENDS if are_ends_wrong else ()
    summary.problems += [note for note in notes if note.kind not in withheld]
    summary.problems.sort(key=lambda problem: _SEVERITIES.index(problem.severity))
