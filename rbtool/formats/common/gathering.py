"""Even chunks from data that is stored episode by episode."""

from collections.abc import Iterable, Iterator

import numpy as np

from rbtool.data.dataset import Dataset, Problem, rows_per_chunk
from rbtool.data.steps import EPISODE_ID, Array, Key, Steps, count_rows, dotted, take_rows
from rbtool.errors import InputError
from rbtool.formats.common.stored_columns import row_bytes


def gathered(dataset: Dataset, pieces: Iterable[tuple[int, Steps]]) -> Iterator[Steps]:
    """`pieces` are each an episode's id and some of its steps. The first sets the dtypes."""
    chunk: Steps = {}
    size = filled = 0
    for episode, steps in pieces:
        if not chunk:
            size = rows_per_chunk(sum(row_bytes(rows.dtype, rows.shape) for rows in steps.values()))
            chunk = _empty_like(steps, size)
        steps = _conformed(dataset, episode, steps, chunk)
        while count := min(count_rows(steps), size - filled):
            for key, rows in steps.items():
                chunk[key][filled : filled + count] = rows[:count]
            chunk[EPISODE_ID][filled : filled + count] = episode
            filled += count
            if filled < size:
                break
            yield dict(chunk)
            steps = take_rows(steps, slice(count, None))
            chunk, filled = _empty_like(steps, size), 0
    if filled:
        yield take_rows(chunk, slice(filled))


def _empty_like(steps: Steps, size: int) -> Steps:
    chunk = {key: np.empty((size, *rows.shape[1:]), rows.dtype) for key, rows in steps.items()}
    return chunk | {EPISODE_ID: np.empty(size, np.int64)}


def _conformed(dataset: Dataset, episode: int, steps: Steps, chunk: Steps) -> Steps:
    if differing := (steps.keys() ^ chunk.keys()) - {EPISODE_ID}:
        key = min(differing)
        has = "has" if key in steps else "lacks"
        raise _unlike_the_first(dataset, episode, f"it {has} '{dotted(key)}'")
    for key, rows in steps.items():
        first = chunk[key]
        if rows.shape[1:] != first.shape[1:]:
            shapes = f"{list(rows.shape[1:])}, not {list(first.shape[1:])}"
            raise _unlike_the_first(dataset, episode, f"'{dotted(key)}' has the shape {shapes}")
        if rows.dtype != first.dtype:
            steps = steps | {key: _cast(dataset, episode, key, rows, first)}
    return steps


def _cast(dataset: Dataset, episode: int, key: Key, rows: Array, first: Array) -> Array:
    difference = f"'{dotted(key)}' is {rows.dtype}, not {first.dtype}"
    if rows.dtype.hasobject or first.dtype.hasobject:
        raise _unlike_the_first(dataset, episode, difference)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = rows.astype(first.dtype)
    if not np.array_equal(cast, rows, equal_nan=True):
        if first.dtype.kind != "f":
            raise _unlike_the_first(dataset, episode, difference)
        message = (
            f"'{dotted(key)}' is {first.dtype} in the first episode and {rows.dtype} in later "
            "ones, whose values were rounded. Export every episode with the same dtype."
        )
        dataset.note(Problem("narrowed_dtype", "warning", message, field=dotted(key)))
    return cast


def _unlike_the_first(dataset: Dataset, episode: int, difference: str) -> InputError:
    return InputError(
        f"Episode {episode} of {dataset.path} differs from the first: {difference}. Export "
        "episodes of one kind to each dataset."
    )
