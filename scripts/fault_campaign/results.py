"""What came of each fault, and a table of it all."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from scripts.benchmarks.report import table


@dataclass(frozen=True)
class Trial:
    group: str
    """The row of the table in which the trial is counted."""
    fault: str
    is_in_save: bool
    problem: str | None
    stopped_the_work: bool = True
    """A disk may fill only after the last write, which then shows nothing."""


def report(trials: Iterable[Trial]) -> bool:
    """Print problems as they come and then the table, and return whether there were none."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.group, []).append(trial)
        if trial.problem:
            print(f"FAILED: {trial.fault}\n{trial.problem}\n", file=sys.stderr, flush=True)
    everything = [trial for group in groups.values() for trial in group]
    rows = [[name, *_counts(own)] for name, own in (groups | {"All": everything}).items()]
    print(table(["", "Faults", "Stopped the work", "Inside a save", "Failed"], rows), flush=True)
    return not any(trial.problem for trial in everything)


def _counts(trials: list[Trial]) -> list[str]:
    flags = ((True, one.stopped_the_work, one.is_in_save, bool(one.problem)) for one in trials)
    return [str(sum(column)) for column in zip(*flags, strict=True)]
