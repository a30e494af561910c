"""Setting steps aside for validation.

A split is an array of cuts: for each episode, how many of its first steps are for training. The
episodes of several datasets are counted through, and those that are not `kept` play no part.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from rbtool.analysis.episodes import Episodes
from rbtool.analysis.walking import Chunk, walk
from rbtool.data.dataset import Dataset
from rbtool.data.steps import TIMESTAMP, Array, Key, dotted, one_per_row
from rbtool.errors import InputError

_CLOCK_SAMPLES = 100_000


def split_by_episode(episodes: Episodes, kept: Array, fraction: float, seed: int) -> Array:
    groups = np.arange(len(kept))
    return _hold_groups(episodes, groups, _draw(groups[kept], fraction, seed, "episode"))


def split_by_field(
    datasets: Sequence[Dataset],
    episodes: Episodes,
    kept: Array,
    key: Key,
    choice: str | float,
    seed: int,
) -> Array:
    """`choice` is the value to hold out, or the share of the values, drawn at random."""
    codes: dict[object, int] = {}
    groups = np.full(len(kept), -1)
    for chunk, numbers in _numbered(datasets):
        if (values := one_per_row(chunk.steps, key)) is None:
            raise InputError(f"'{dotted(key)}' has several values a step. Split by another field.")
        distinct, inverse = np.unique(
            values.astype(str) if values.dtype.hasobject else values, return_inverse=True
        )
        own = np.array([codes.setdefault(one, len(codes)) for one in distinct.tolist()])[inverse]
        groups[numbers] = np.where(groups[numbers] < 0, own, groups[numbers])
        for row in np.flatnonzero((groups[numbers] != own) & kept[numbers])[:1]:
            raise InputError(
                f"'{dotted(key)}' changes inside episode {numbers[row]}, and episodes are kept "
                "whole. Split by a field that is fixed for each, or by time."
            )
    if not isinstance(choice, str):
        held = _draw(np.unique(groups[kept]), choice, seed, f"value of '{dotted(key)}'")
        return _hold_groups(episodes, groups, held)
    matching = [code for value, code in codes.items() if _spells(choice, value)]
    if not matching:
        known = ", ".join(map(str, list(codes)[:10]))
        raise InputError(f"'{dotted(key)}' is never {choice}. Its values include: {known}.")
    return _hold_groups(episodes, groups, np.array(matching))


def split_by_time(
    datasets: Sequence[Dataset], episodes: Episodes, kept: Array, fraction: float
) -> Array:
    """Holds out the latest steps: by their timestamps where those share a clock, else by row."""
    total = int(episodes.lengths[kept].sum())
    stride, samples, starts = total // _CLOCK_SAMPLES + 1, [], set[float]()
    for times, rows, chunk, numbers in _clocks(datasets):
        samples.append(np.stack([times, rows])[:, kept[numbers]][:, ::stride].copy())
        assert chunk.links is not None
        starts.update(times[chunk.links.positions == 0][:2].tolist() if len(starts) < 2 else ())
    sample = np.concatenate(samples, axis=1)
    # Some formats count each episode's time from 0.
    has_times = np.isfinite(sample[0]).all() and (len(starts) > 1 or min(starts) != 0)
    clock = np.sort(sample[0 if has_times else 1])
    border = clock[min(len(clock) - 1, max(1, round((1 - fraction) * len(clock))))]

    cuts = np.zeros(len(kept), np.int64)
    for times, rows, _, numbers in _clocks(datasets):
        np.add.at(cuts, numbers[(times if has_times else rows) < border], 1)
    lengths = episodes.lengths
    is_short = lengths <= 0.25 * fraction * total  # Better whole than exactly on time.
    return np.where(is_short, lengths * (2 * cuts >= lengths), cuts)


def _numbered(datasets: Sequence[Dataset]) -> Iterator[tuple[Chunk, Array]]:
    """Each chunk, with its rows' episodes."""
    known = 0
    for dataset in datasets:
        first = known
        for chunk in walk(dataset):
            assert chunk.links is not None
            numbers = first + chunk.links.episodes
            known = max(known, int(numbers.max()) + 1)
            yield chunk, numbers


def _clocks(datasets: Sequence[Dataset]) -> Iterator[tuple[Array, Array, Chunk, Array]]:
    first = 0
    for chunk, numbers in _numbered(datasets):
        times = one_per_row(chunk.steps, TIMESTAMP)
        if times is None or times.dtype.kind not in "iuf":
            times = np.full(len(chunk), np.nan)
        yield (
            times.astype(np.float64),
            np.arange(first, first := first + len(chunk)),
            chunk,
            numbers,
        )


def _draw(groups: Array, fraction: float, seed: int, noun: str) -> Array:
    if len(groups) < 2:
        raise InputError(f"There is only one {noun}, so none can be held out. Split by time.")
    count = min(len(groups) - 1, max(1, round(fraction * len(groups))))
    return np.random.default_rng(seed).permutation(groups)[:count]


def _hold_groups(episodes: Episodes, groups: Array, held: Array) -> Array:
    return np.where(np.isin(groups, held), 0, episodes.lengths)


def _spells(text: str, value: object) -> bool:
    if isinstance(value, bool):
        return text.lower() in (str(value).lower(), str(int(value)))
    try:
        return str(value) == text or (not isinstance(value, str) and float(text) == value)
    except ValueError:
        return False
