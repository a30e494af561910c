"""A source as `convert` needs it: checked, and with each episode's rows within reach."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from rbtool.analysis.episodes import Episodes, walk
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.steps import Array, Steps, count_rows
from rbtool.errors import InputError
from rbtool.jobs.progress import Progress
from rbtool.jobs.sources import summarize_with_progress
from rbtool.logs.row_arrays import build


@dataclass(frozen=True)
class Source:
    rows: SavedBuffer
    """Foreign data is parsed once, into a scratch buffer."""
    summary: Summary
    order: Array | None
    """The rows, episode after episode. None where they already lie so."""

    @classmethod
    def read(cls, dataset: Dataset, scratch: Path, allow_pickle: bool) -> Self:
        if isinstance(dataset, SavedBuffer):
            rows = dataset
            rows.verify()
            if not allow_pickle and any(column.pickled for column in rows.manifest.columns):
                raise InputError(
                    f"{rows.path} holds pickles. If you trust it, pass --allow-pickle."
                )
        else:
            for damage in dataset.damage() or ():
                raise InputError(damage)
            rows = _spool(dataset, scratch, allow_pickle)
            dataset.require_true_steps()
        if not len(rows):
            raise InputError(f"{dataset.path} holds no steps. Check the path.")
        summary = summarize_with_progress(rows, checksums=False)
        return cls(rows, summary, _order(rows, summary.episodes))

    @property
    def has_episodes(self) -> bool:
        return len(self.summary.episodes.lengths) > 0

    @property
    def lengths(self) -> Array:
        """Rows that form no episodes count as one each."""
        lengths = self.summary.episodes.lengths
        return lengths if self.has_episodes else np.ones(self.summary.steps, np.int64)

    def take(self, positions: Array) -> Steps:
        """By their rising positions in `order`."""
        rows: Array | slice = positions if self.order is None else self.order[positions]
        if self.order is None and positions[-1] - positions[0] == len(positions) - 1:
            rows = slice(positions[0], positions[-1] + 1)
        return {key: column[rows] for key, column in self.rows.columns.items()}


def _spool(dataset: Dataset, folder: Path, allow_pickle: bool) -> SavedBuffer:
    with FolderWriter(folder) as writer, Progress("Copying", None, "steps") as progress:
        chunks = progress.follow(filter(count_rows, dataset.chunks()), count_rows)
        writer.commit(chunks, metadata=dataset.metadata, allow_pickle=allow_pickle)
    copy = SavedBuffer(folder, allow_pickle=allow_pickle)
    for name in ("path", "format", "metadata", "notes", "episodic"):
        setattr(copy, name, getattr(dataset, name))
    return copy


def _order(rows: SavedBuffer, episodes: Episodes) -> Array | None:
    if (episodes.last_rows - episodes.first_rows + 1 == episodes.lengths).all():
        return None
    order = build(len(rows), lambda block: np.zeros(block.stop - block.start, np.int64))
    offsets = np.cumsum(episodes.lengths) - episodes.lengths
    for chunk in walk(rows):
        assert chunk.links is not None
        positions = offsets[chunk.links.episodes] + chunk.links.positions
        order[positions] = np.arange(chunk.first_row, chunk.first_row + len(chunk))
    return order
