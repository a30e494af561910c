"""Summarising and checking a dataset in one pass over its chunks."""

from collections.abc import Callable

import numpy as np

from rbtool.analysis.checks.actions import ActionCoverage, DeterminedActions, MaskedActions
from rbtool.analysis.checks.base import Check, Skipped
from rbtool.analysis.checks.continuity import EndsWithoutReset, Successors
from rbtool.analysis.checks.endings import Duplicates, EndFlags, StepsAfterEnd, TimeLimits
from rbtool.analysis.checks.signals import Constants, FrozenSignals, Timestamps
from rbtool.analysis.checks.values import MissingSuccessors, NonFinite, Spaces
from rbtool.analysis.episodes import EpisodeTally
from rbtool.analysis.parts import describe_parts
from rbtool.analysis.sample import Sampling
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import Chunk, walk
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.statistics import FieldStatistics
from rbtool.data.steps import Key

CHEAP_CHECKS: tuple[type[Check], ...] = (
    *(NonFinite, Spaces, MissingSuccessors, Successors, EndFlags, StepsAfterEnd),
    *(EndsWithoutReset, TimeLimits, Constants, FrozenSignals, Timestamps),
    *(ActionCoverage, MaskedActions),
)
COSTLY_CHECKS: tuple[type[Check], ...] = (Duplicates, DeterminedActions)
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
        for key, rows in chunk.steps.items():
            if key not in fields:
                fields[key] = FieldStatistics(rows.dtype, rows.shape[1:])
            fields[key].update(rows)
        with np.errstate(all="ignore"):  # NaN has a check of its own.
            for update in (tally.update, sampling.update, *(one.update for one in checks)):
                update(chunk)
        on_chunk(chunk)
        steps += len(chunk)
        usable += len(chunk) - int(MissingSuccessors.unusable(chunk).sum())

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
    for check in checks if steps else ():
        try:
            with np.errstate(all="ignore"):
                summary.problems.extend(check.problems(summary))
        except Skipped as reason:
            summary.skipped_checks.append(f"{check.name}: {reason}")
    summary.problems += dataset.notes
    summary.problems.sort(key=lambda problem: _SEVERITIES.index(problem.severity))
    return summary


def _verify(dataset: Dataset, summary: Summary, checksums: bool) -> None:
    damage = dataset.damage() if checksums else None
    if damage is None:
        has_some = dataset.format == "rbtool"
        reason = "pass --strict to verify them" if has_some else "the format has none"
        summary.skipped_checks.append(f"checksums: {reason}")
    summary.problems += [Problem("damaged_file", "error", message) for message in damage or ()]
