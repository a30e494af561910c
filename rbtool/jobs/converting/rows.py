"""The rows that `convert` writes: stretches of the sources' episodes, one after another."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.metadata import Metadata
from rbtool.data.steps import EPISODE_ID, Array, Steps, count_rows
from rbtool.jobs.converting.fields import Fields
from rbtool.jobs.converting.sources import Source
from rbtool.jobs.progress import Progress


class Arranged(Dataset):
    """Steps `starts` up to `stops` of each episode, with new ids. Episodes are counted through."""

    format = "memory"

    def __init__(
        self,
        path: Path,
        metadata: Metadata,
        sources: Sequence[Source],
        fields: Fields,
        starts: Array,
        stops: Array,
    ) -> None:
        super().__init__(path, metadata)
        self._sources, self._fields, self._starts = sources, fields, starts
        self._counts = stops - starts
        self.lengths = self._counts[self._counts > 0]
        self.episodic = all(source.summary.episodic for source in sources)
        self.compression_level = max(one.rows.manifest.compression_level or 0 for one in sources)
        self.layout = {key: (one.dtype, one.shape) for key, one in fields.statistics.items()}
        if all(source.has_episodes for source in sources):
            self.layout[EPISODE_ID] = np.dtype(np.int64), ()

    def chunks(self) -> Iterator[Steps]:
        with Progress(f"Writing {self.path.name}", int(self.lengths.sum()), "steps") as progress:
            yield from progress.follow(self._gather(), count_rows)

    def _gather(self) -> Iterator[Steps]:
        row_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.layout.values())
        size, first, next_id = rows_per_chunk(row_bytes), 0, 0
        for source in self._sources:
            lengths = source.lengths
            own = slice(first, first := first + len(lengths))
            used = self._counts[own] > 0
            counts = self._counts[own][used]
            ends = np.cumsum(counts)
            # From a step's number among those written to its position in the source.
            shifts = (np.cumsum(lengths) - lengths + self._starts[own])[used] - (ends - counts)
            for start in range(0, int(counts.sum()), size):
                numbers = np.arange(start, min(start + size, ends[-1]))
                episodes = np.searchsorted(ends, numbers, side="right")
                steps = self._fields.convert(source.take(numbers + shifts[episodes]))
                yield (steps | {EPISODE_ID: next_id + episodes}) if source.has_episodes else steps
            next_id += len(counts)
