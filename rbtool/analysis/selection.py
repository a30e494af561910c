"""Choosing among episodes: filtering them, and splitting off a part that is held out.

A split is an array of *cuts*, which say for each episode how many of its first steps are for
training. The episodes of several datasets are numbered through, and those that a filter has not
`kept` play no part. `hold_out` turns a split into two datasets.
"""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import numpy as np

from rbtool.analysis.episodes import Chunk, Episodes, walk
from rbtool.analysis.summary import Summary
from rbtool.data.dataset import Dataset
from rbtool.data.steps import TIMESTAMP, Array, Key, Steps, dotted, one_per_row, take_rows
from rbtool.errors import InputError
from rbtool.options import Count, Finite, OptionError, Options, Range
from rbtool.wording import argument

By: TypeAlias = Literal["episode", "time"]

_REASONS_IN_WORDS = {
    "dedupe": "repeated",
    "min_length": "too short",
    "max_length": "too long",
    "no_return": "without a final return",
    "min_return": "with too low a return",
    "max_return": "with too high a return",
    "top": "below the top",
}
_FEWEST_EPISODES_TO_DRAW_FROM = 20
_EARLIEST_DATE = 1e8
"""Timestamps above this many seconds, which is in 1973, are taken for dates."""
_CLOCK_SAMPLES = 100_000


@dataclass(frozen=True, kw_only=True)
class Filters(Options):
    """Which episodes `rbtool convert` keeps."""

    min_return: Finite | None = None
    max_return: Finite | None = None
    min_length: Count | None = None
    max_length: Count | None = None
    top: Annotated[float, Range(0, 1, excludes_low=True)] | None = None
    """The share of episodes to keep, the highest returns first, once the other filters are done."""
    dedupe: bool = False

    def __post_init__(self) -> None:
        try:
            super().__post_init__()
        except OptionError as error:
            raise OptionError(argument(error.name), error.complaint) from None

    def select(self, episodes: Episodes) -> tuple[Array, dict[str, int]]:
        """Return whether each episode is kept, and how many were dropped for each reason."""
        returns, lengths = episodes.returns, episodes.lengths
        by_return = any(one is not None for one in (self.min_return, self.max_return, self.top))
        if by_return and not np.isfinite(returns).any():
            raise InputError("The data has no rewards, so there is no return to filter by.")
        reasons = {
            "dedupe": self.dedupe and episodes.copies(),
            "min_length": self.min_length is not None and lengths < self.min_length,
            "max_length": self.max_length is not None and lengths > self.max_length,
            "no_return": by_return and ~(episodes.finished & np.isfinite(returns)),
            "min_return": self.min_return is not None and returns < self.min_return,
            "max_return": self.max_return is not None and returns > self.max_return,
        }
        kept, dropped = np.ones(len(lengths), bool), {}
        for reason, applies in reasons.items():
            dropped[reason] = int((kept & applies).sum())
            kept &= np.logical_not(applies)
        if self.top is not None:
            ranked = np.flatnonzero(kept)[np.argsort(-returns[kept], kind="stable")]
            wanted = math.ceil(round(self.top * len(ranked), 9))  # 0.07 * 100 is just over 7.
            kept[ranked[wanted:]] = False
            dropped["top"] = len(ranked) - wanted
        return kept, {reason: count for reason, count in dropped.items() if count}


def describe_dropped(dropped: Mapping[str, int]) -> str:
    """Put the counts from `Filters.select` into words."""
    return ", ".join(f"{count:,} {_REASONS_IN_WORDS[reason]}" for reason, count in dropped.items())


def usual_split(summary: Summary) -> By:
    """Choose how to split. A running system drifts, so its latest stretch is the fair test."""
    times = summary.fields.get(TIMESTAMP)
    has_dates = times is not None and times.high.max() > _EARLIEST_DATE
    has_few_episodes = len(summary.episodes.lengths) < _FEWEST_EPISODES_TO_DRAW_FROM
    return "time" if has_dates or has_few_episodes else "episode"


def hold_out(
    dataset: Dataset, summary: Summary, fraction: float, by: By
) -> tuple[Dataset, Dataset]:
    """Return the part of a dataset to train on, and the part that is held out.

    The parts do not depend on a run's seed, so that the runs of a sweep can be compared on them.
    """
    episodes = summary.episodes
    if not len(episodes.lengths):
        raise InputError(f"The rows of {dataset.path} form no episodes. Remove train.holdout.")
    kept = np.ones(len(episodes.lengths), bool)
    if by == "episode":
        cuts = split_by_episode(episodes, kept, fraction, seed=0)
        # A policy can seek or avoid an end only if training has seen one.
        if not cuts[episodes.terminated].any() and not cuts[~episodes.terminated].all():
            cuts[episodes.terminated] = episodes.lengths[episodes.terminated]
    else:
        cuts = split_by_time([dataset], episodes, kept, fraction)
    if not 0 < cuts.sum() < summary.steps:
        raise InputError(f"{dataset.path} is too small to hold out {fraction} of it. Give more.")
    return _SplitSide(dataset, cuts, is_held_out=False), _SplitSide(dataset, cuts, is_held_out=True)


class _SplitSide(Dataset):
    """The steps of a dataset that lie on one side of the cuts."""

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


def split_by_episode(episodes: Episodes, kept: Array, fraction: float, seed: int) -> Array:
    """Return cuts that hold out a share of the episodes, drawn at random."""
    cuts = episodes.lengths.copy()
    cuts[_draw(np.flatnonzero(kept), fraction, seed, "episode")] = 0
    return cuts


def split_by_field(
    datasets: Sequence[Dataset],
    episodes: Episodes,
    kept: Array,
    key: Key,
    choice: str | float,
    seed: int,
) -> Array:
    """Return cuts that hold out whole episodes by a field that is fixed in each, such as a site.

    `choice` is the value to hold out, as text, or the share of the values to draw at random.
    """
    groups, codes = _group_by_field(datasets, kept, key)
    if isinstance(choice, str):
        held = np.array([code for value, code in codes.items() if _spells(choice, value)])
        if not len(held):
            known = ", ".join(map(str, list(codes)[:10]))
            raise InputError(f"'{dotted(key)}' is never {choice}. Its values include: {known}.")
    else:
        held = _draw(np.unique(groups[kept]), choice, seed, f"value of '{dotted(key)}'")
    return np.where(np.isin(groups, held), 0, episodes.lengths)


def split_by_time(
    datasets: Sequence[Dataset], episodes: Episodes, kept: Array, fraction: float
) -> Array:
    """Return cuts that hold out the latest steps: by timestamp if there is a clock, else by row.

    One pass finds the border from a thinned list of the times, and a second counts the steps of
    each episode that lie before it.
    """
    lengths = episodes.lengths
    total = int(lengths[kept].sum())
    stride = total // _CLOCK_SAMPLES + 1
    samples, start_times = [], set[float]()
    for chunk, numbers, rows in _walk_all(datasets):
        assert chunk.links is not None
        times = _timestamps(chunk)
        samples.append(np.stack([times, rows])[:, kept[numbers]][:, ::stride].copy())
        if len(start_times) < 2:
            start_times.update(times[chunk.links.positions == 0][:2].tolist())
    sampled_times, sampled_rows = np.concatenate(samples, axis=1)
    # Some formats count each episode's time from 0, which says nothing of their order.
    has_clock = np.isfinite(sampled_times).all() and start_times != {0}
    moments = np.sort(sampled_times if has_clock else sampled_rows)
    border = moments[min(len(moments) - 1, max(1, round((1 - fraction) * len(moments))))]

    cuts = np.zeros(len(kept), np.int64)
    for chunk, numbers, rows in _walk_all(datasets):
        is_early = (_timestamps(chunk) if has_clock else rows) < border
        np.add.at(cuts, numbers[is_early], 1)
    # An episode that is short beside the held-out part goes whole to the side with most of it.
    is_short = lengths <= 0.25 * fraction * total
    return np.where(is_short, np.where(2 * cuts >= lengths, lengths, 0), cuts)


def _group_by_field(
    datasets: Sequence[Dataset], kept: Array, key: Key
) -> tuple[Array, dict[object, int]]:
    """Number the values of a field, and return each episode's number and that of each value."""
    codes: dict[object, int] = {}
    groups = np.full(len(kept), -1)
    for chunk, numbers, _ in _walk_all(datasets):
        if (values := one_per_row(chunk.steps, key)) is None:
            raise InputError(f"'{dotted(key)}' has several values a step. Split by another field.")
        if values.dtype.hasobject:
            values = values.astype(str)
        distinct, which = np.unique(values, return_inverse=True)
        own = np.array([codes.setdefault(one, len(codes)) for one in distinct.tolist()])[which]
        groups[numbers] = np.where(groups[numbers] < 0, own, groups[numbers])
        mixed = numbers[(groups[numbers] != own) & kept[numbers]]
        if len(mixed):
            raise InputError(
                f"'{dotted(key)}' changes inside episode {mixed[0]}, and episodes are kept whole. "
                "Split by a field that is fixed for each, or by time."
            )
    return groups, codes


def _walk_all(datasets: Sequence[Dataset]) -> Iterator[tuple[Chunk, Array, Array]]:
    """Yield each chunk with its rows' episode numbers and row numbers, counted through."""
    episodes_seen = rows_seen = 0
    for dataset in datasets:
        first_episode = episodes_seen
        for chunk in walk(dataset):
            assert chunk.links is not None
            numbers = first_episode + chunk.links.episodes
            yield chunk, numbers, rows_seen + np.arange(len(chunk))
            episodes_seen = max(episodes_seen, int(numbers.max()) + 1)
            rows_seen += len(chunk)


def _timestamps(chunk: Chunk) -> Array:
    times = chunk.timestamps()
    return np.full(len(chunk), np.nan) if times is None else times


def _draw(groups: Array, fraction: float, seed: int, noun: str) -> Array:
    """Draw a share of the groups, but at least one and never all."""
    if len(groups) < 2:
        raise InputError(f"There is only one {noun}, so none can be held out. Split by time.")
    count = min(len(groups) - 1, max(1, round(fraction * len(groups))))
    return np.random.default_rng(seed).permutation(groups)[:count]


def _spells(text: str, value: object) -> bool:
    """Return whether text from the command line names a value, as "3" does 3.0."""
    if isinstance(value, bool):
        return text.lower() in (str(value).lower(), str(int(value)))
    try:
        return str(value) == text or (not isinstance(value, str) and float(text) == value)
    except ValueError:
        return False
