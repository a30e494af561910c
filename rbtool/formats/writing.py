"""What the writer of a foreign format is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.spaces import Space
from rbtool.data.steps import Array, Key, Steps, count_rows, take_rows


class Piece(NamedTuple):
    """Consecutive steps of one episode."""

    episode: int
    start: int
    """The number of its first step in the episode."""
    steps: Steps
    is_last: bool


@dataclass(frozen=True)
class Export:
    """Steps with an observation and an action, episode after episode, with ids counted from 0.

    Any other field may be absent. An unfinished episode's last step has no end flag.
    """

    data: Dataset
    name: str
    """Of the file or folder that the user asked for, which is in the folder of `data.path`."""
    fields: dict[Key, tuple[np.dtype[np.generic], tuple[int, ...]]]
    """Each one's dtype, and the shape of a row."""
    lengths: Array
    """Of each episode."""
    observation_space: Space
    """Inferred from the values where `data.metadata` has none. Likewise `action_space`."""
    action_space: Space

    def pieces(self) -> Iterator[Piece]:
        """An episode comes whole unless it runs over the end of a chunk."""
        episode = start = 0
        for chunk in self.data.chunks():
            row, rows = 0, count_rows(chunk)
            while row < rows:
                left = int(self.lengths[episode]) - start
                count = min(left, rows - row)
                yield Piece(
                    episode, start, take_rows(chunk, slice(row, row + count)), count == left
                )
                row += count
                episode, start = (episode + 1, 0) if count == left else (episode, start + count)


Write: TypeAlias = Callable[[Export, Path], list[str]]
"""Creates the file or folder at a scratch path, and gives a sentence on each thing it left out."""
