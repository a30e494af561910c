"""Successors that are the observations of dropped rows, for steps that are not a table."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.steps import Array, Key, Steps, count_rows
from rbtool.formats.chunks import paired_chunks
from rbtool.logs.row_arrays import Spool
from rbtool.logs.step_plan import paired_keys
from rbtool.logs.timeline import Timeline


class FinalObservations:
    """Read in a pass of their own, since such a row may be many chunks after its episode's end."""

    def __init__(self, source: Dataset, timeline: Timeline, ends: Array, finals: Array) -> None:
        """`ends` and `finals` are positions, in pairs."""
        ends, finals = timeline.rows_at(ends), timeline.rows_at(finals)
        order, wanted = np.argsort(ends), np.sort(finals)
        self._ends, self._places = ends[order], np.searchsorted(wanted, finals[order])
        spools: defaultdict[Key, Spool] = defaultdict(Spool)
        start = 0
        for steps in filter(count_rows, source.chunks()):
            first, stop = np.searchsorted(wanted, [start, start + count_rows(steps)])
            for key in paired_keys(steps) if first < stop else ():
                spools[key].append(steps[key][wanted[first:stop] - start])
            start += count_rows(steps)
        self._values = {key: spool.finish() for key, spool in spools.items()}

    def fill(self, steps: Steps, numbers: Array) -> None:
        """Changes a chunk, whose rows have these numbers."""
        here = slice(*np.searchsorted(self._ends, [numbers[0], numbers[-1] + 1]))
        for key, values in self._values.items():
            steps["next", *key] = successors = np.array(steps["next", *key])
            successors[self._ends[here] - numbers[0]] = values[self._places[here]]


class Paired(Dataset):
    """Steps that store no successors at all, each with the following row of its episode."""

    def __init__(self, source: Dataset) -> None:
        super().__init__(source.path, source.metadata)
        self.format, self.episodic, self._source = source.format, source.episodic, source

    def chunks(self) -> Iterator[Steps]:
        yield from paired_chunks(self._source.chunks())
        self.metadata, self.notes = self._source.metadata, self._source.notes

    def damage(self) -> list[str] | None:
        return self._source.damage()
