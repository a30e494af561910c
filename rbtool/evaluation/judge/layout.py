"""How a log's rows form episodes, and the blocks that are resampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rbtool.analysis.episodes import walk
from rbtool.data.dataset import Dataset
from rbtool.data.steps import Array

FEWEST_BLOCKS = 40


@dataclass(frozen=True)
class Layout:
    """For each row of some datasets, counted through: its episode, and its neighbours in it."""

    episode: Array
    position: Array
    previous: Array
    """Itself at an episode's start. Likewise `following`, at its end."""
    following: Array

    @classmethod
    def of(cls, datasets: Sequence[Dataset]) -> Self:
        episodes, positions, known = [], [], 0
        for dataset in datasets:
            first = known
            for chunk in walk(dataset):
                assert chunk.links is not None
                episodes.append(first + chunk.links.episodes)
                positions.append(chunk.links.positions)
                known = max(known, int(episodes[-1].max()) + 1)
        episode, position = np.concatenate(episodes), np.concatenate(positions)
        order = np.argsort(episode, kind="stable")
        earlier, later = (rows[position[order[1:]] > 0] for rows in (order[:-1], order[1:]))
        previous, following = np.arange(len(order)), np.arange(len(order))
        previous[later], following[earlier] = earlier, later
        return cls(episode, position, previous, following)

    def blocks(self, horizon: float) -> Array:
        """What is resampled as one: an episode, or a stretch of one where they are few and long."""
        length = max(horizon, len(self.episode) / (2 * FEWEST_BLOCKS))
        pieces = np.maximum(1, np.bincount(self.episode) // length).astype(np.int64)
        if len(pieces) >= FEWEST_BLOCKS and pieces.max() <= 4:
            return self.episode
        shares = self.position / np.bincount(self.episode)[self.episode]
        firsts = np.cumsum(pieces) - pieces
        return firsts[self.episode] + (shares * pieces[self.episode]).astype(np.int64)
