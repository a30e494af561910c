"""What a dataset holds and what is wrong with it, from one pass over its chunks."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from rbtool.analysis.episodes import Episodes, EpisodeTally, one_per_row
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.metadata import Metadata
from rbtool.data.statistics import FieldStatistics, spread
from rbtool.data.steps import MISSING, TERMINATED, Key, Steps, count_rows, dotted, is_under


@dataclass
class Summary:
    source: str
    format: str
    metadata: Metadata
    steps: int
    transitions: int
    """Steps that a value update can use: they are terminal, or their successor is known."""
    episodes: Episodes
    fields: dict[Key, FieldStatistics]
    problems: list[Problem] = field(default_factory=list)
    skipped_checks: list[str] = field(default_factory=list)

    def fields_under(self, root: Key) -> dict[Key, FieldStatistics]:
        """By what follows `root` in their keys."""
        return {key[len(root) :]: one for key, one in self.fields.items() if is_under(key, root)}

    def to_json(self) -> dict[str, Any]:
        finished, terminated = self.episodes.finished, self.episodes.terminated
        return {
            "source": self.source,
            "format": self.format,
            "steps": self.steps,
            "transitions": self.transitions,
            "episodes": int(finished.sum()),
            "unfinished_episodes": int((~finished).sum()),
            "terminated": int(terminated.sum()),
            "truncated": int((finished & ~terminated).sum()),
            "return": self.episodes.finished_returns(),
            "length": spread(self.episodes.lengths[finished]),
            "fields": {dotted(key): field.to_json() for key, field in self.fields.items()},
            **self.metadata.to_json(),
            "problems": [asdict(problem) for problem in self.problems],
            "skipped_checks": self.skipped_checks,
        }


def summarize(dataset: Dataset, *, checksums: bool = False) -> Summary:
    fields: dict[Key, FieldStatistics] = {}
    tally = EpisodeTally()
    steps = unusable = 0
    for chunk in dataset.chunks():
        for key, rows in chunk.items():
            if key not in fields:
                fields[key] = FieldStatistics(rows.dtype, rows.shape[1:])
            fields[key].update(rows)
        if dataset.episodic:
            tally.update(chunk)
        steps += count_rows(chunk)
        unusable += _count_unusable(chunk)

    summary = Summary(
        str(dataset.path),
        dataset.format,
        dataset.metadata,
        steps,
        steps - unusable,
        tally.episodes(),
        fields,
    )
    damage = dataset.damage() if checksums else None
    if damage is None:
        reason = "the format has none" if checksums else "pass --strict to verify them"
        summary.skipped_checks.append(f"checksums: {reason}")
    if steps and not len(summary.episodes.lengths):
        reason = "the rows have no episode ids or end flags" if dataset.episodic else _PICKED
        summary.skipped_checks.append(f"episodes: {reason}")
    summary.problems += [Problem("damaged_file", "error", message) for message in damage or ()]
    summary.problems += [
        _non_finite(key, stats) for key, stats in fields.items() if stats.non_finite
    ]
    if unusable:
        message = (
            f"{unusable:,} steps are not terminal and their successor was not stored. They count "
            "toward returns, and value updates leave them out."
        )
        summary.problems.append(Problem("missing_successors", "info", message))
    summary.problems += dataset.notes
    return summary


_PICKED = "the writer picked single rows, which form no episodes"


def _count_unusable(steps: Steps) -> int:
    missing, terminated = one_per_row(steps, MISSING), one_per_row(steps, TERMINATED)
    if missing is None:
        return 0
    return int(np.count_nonzero(missing if terminated is None else missing > terminated))


def _non_finite(key: Key, stats: FieldStatistics) -> Problem:
    where = f"row {stats.first_non_finite[0]}"
    if stats.non_finite > 1:
        where = f"{stats.non_finite:,} rows, first at {where}"
    message = f"'{dotted(key)}' holds NaN or infinity in {where}. Correct or remove those steps."
    return Problem("non_finite", "error", message, stats.first_non_finite, dotted(key))
