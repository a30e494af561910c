"""A dataset in two parts: for training, and held out."""

import copy
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from rbtool.analysis.splitting import split_by_episode, split_by_time
from rbtool.analysis.summary import Summary
from rbtool.analysis.walking import walk
from rbtool.data.dataset import Dataset
from rbtool.data.steps import TIMESTAMP, Array, Steps, take_rows
from rbtool.errors import InputError

By: TypeAlias = Literal["episode", "time"]
FEWEST_EPISODES = 20


class Parts(NamedTuple):
    training: Dataset
    held_out: Dataset


def usual_split(summary: Summary) -> By:
    """A running system drifts, so its latest stretch is the fair test."""
    has_dates = TIMESTAMP in summary.fields and summary.fields[TIMESTAMP].high.max() > 1e8
    return "time" if has_dates or len(summary.episodes.lengths) < FEWEST_EPISODES else "episode"


def hold_out(dataset: Dataset, summary: Summary, fraction: float, by: By) -> Parts:
    """The same steps for any seed, so that the runs of a sweep can be compared on them."""
    episodes = summary.episodes
    if not len(episodes.lengths):
        raise InputError(f"The rows of {dataset.path} form no episodes. Remove train.holdout.")
    every = np.ones(len(episodes.lengths), bool)
    if by == "episode":
        cuts = split_by_episode(episodes, every, fraction, seed=0)
    else:
        cuts = split_by_time([dataset], episodes, every, fraction)
    if not 0 < cuts.sum() < summary.steps:
        raise InputError(f"{dataset.path} is too small to hold out {fraction} of it. Give more.")
    return Parts(_Part(dataset, cuts, is_held_out=False), _Part(dataset, cuts, is_held_out=True))


class _Part(Dataset):
    def __init__(self, whole: Dataset, cuts: Array, is_held_out: bool) -> None:
        super().__init__(whole.path, copy.deepcopy(whole.metadata))
        self.format = whole.format
        self._whole, self._cuts, self._is_held_out = whole, cuts, is_held_out

    def chunks(self) -> Iterator[Steps]:
        for chunk in walk(self._whole):
            assert chunk.links is not None
            is_held_out = chunk.links.positions >= self._cuts[chunk.links.episodes]
            if len(rows := np.flatnonzero(is_held_out == self._is_held_out)):
                yield take_rows(chunk.steps, rows)
