"""Whether observations run on inside an episode."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rbtool.analysis.checks.base import Check, Rows, Skipped, episodes_in, rows_with_any
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import Chunk, Recall
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    Array,
    Key,
    Steps,
    fields_under,
)


class Successors(Check):
    name = "successors"

    def __init__(self, dataset: Dataset) -> None:
        super().__init__(dataset)
        self._rows = Rows()
        self._recalls: dict[Key, Recall] = defaultdict(Recall)

    def update(self, chunk: Chunk) -> None:
        pairs, links = _observation_pairs(chunk.steps), chunk.links
        if links is None or not pairs:
            return
        known = links.has_previous & ~self._recalls[MISSING].previous(links, chunk.flags(MISSING))
        broken = np.zeros(len(chunk), bool)
        for key, (observations, successors) in pairs.items():
            broken[_differing(self._recalls[key].previous(links, successors), observations)] = True
        self._rows.add(links.numbers[links.previous[broken & known]])

    def problems(self, summary: Summary) -> Iterator[Problem]:
        episodes_in(summary)
        if not summary.fields_under(NEXT_OBSERVATION):
            raise Skipped("the data has no 'next.observation'")
        if self._rows:
            message = (
                "The successor disagrees with the following observation, and no end is flagged, "
                f"in {self._rows}. An end flag may be missing there, rows may be lost, or episodes "
                "may be interleaved without ids. Correct that, and export the data again."
            )
            yield Problem("successor_mismatch", "warning", message, self._rows.first)


def _observation_pairs(steps: Steps) -> dict[Key, tuple[Array, Array]]:
    now, after = fields_under(steps, OBSERVATION), fields_under(steps, NEXT_OBSERVATION)
    return {
        key: (as_numbers(rows), as_numbers(after[key]))
        for key, rows in now.items()
        if key in after and after[key].shape == rows.shape and not rows.dtype.hasobject
    }


def _differing(first: Array, second: Array) -> Array:
    """The rows that differ by more than rounding."""
    rows = rows_with_any(first != second)
    if "f" in (first.dtype.kind, second.dtype.kind):
        one, other = first[rows], second[rows]
        rows = rows[rows_with_any(np.abs(one - other) > 1e-6 * np.abs(one) + 1e-12)]
    return rows
