"""Steps that are already in memory, presented as a dataset."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.episodes import EpisodeLinks
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    END_KEYS,
    EPISODE_ID,
    EPISODE_ID_KEYS,
    REWARD,
    Steps,
    count_rows,
    dotted,
    take_rows,
)
from rbtool.errors import InputError
from rbtool.wording import counted


class InMemory(Dataset):
    format = "memory"

    def __init__(
        self, chunks: Callable[[], Iterator[Steps]], metadata: Metadata | None = None
    ) -> None:
        super().__init__(Path("the data in memory"), metadata)
        self._chunks = chunks

    def chunks(self) -> Iterator[Steps]:
        return self._chunks()


def from_columns(columns: Steps) -> InMemory:
    """Return a dataset of one array for each field, whose axes are [step] or [episode, time]."""
    if not columns:
        raise InputError("The data has no fields. Give one array for each.")
    columns = _without_time_axis(columns)
    first = next(iter(columns))
    for key, rows in columns.items():
        if not rows.ndim:
            raise InputError(f"'{dotted(key)}' is one value. Give it a row for each step.")
        if len(rows) != len(columns[first]):
            raise InputError(
                f"'{dotted(key)}' has {counted(len(rows), 'row')}, and '{dotted(first)}' has "
                f"{len(columns[first]):,}. Give every field a row for each step."
            )
    size = rows_per_chunk(sum(rows[:1].nbytes for rows in columns.values()))
    starts = range(0, count_rows(columns), size)
    return InMemory(lambda: (take_rows(columns, slice(start, start + size)) for start in starts))


def may_hold_episodes(source: Any) -> bool:
    """Tell whether a dict of only observations and actions is better read as a log's arrays.

    That is so if it has one more observation than actions, or if both may have an axis for time.
    """
    if not isinstance(source, dict) or source.keys() - {"action_mask"} != {"observation", "action"}:
        return False
    try:
        observed, acted = np.shape(source["observation"]), np.shape(source["action"])
    except ValueError:  # Episodes of different lengths have no shape.
        return True
    if len(observed) > 2 and len(acted) > 1 and acted[1] > 1:
        return observed[1] - acted[1] in (0, 1)
    return bool(observed and acted) and observed[0] == acted[0] + 1


def _without_time_axis(columns: Steps) -> Steps:
    """Put the episodes one after another, if even the flags or rewards are [episodes, time]."""
    outcomes = [columns[key] for key in (*END_KEYS, REWARD) if key in columns]
    axes = {rows.shape[:2] for rows in columns.values()}
    if not outcomes or len(axes) > 1 or outcomes[0].ndim < 2 or outcomes[0].shape[1] < 2:
        return columns
    episodes, steps = outcomes[0].shape[:2]
    flat = {key: rows.reshape(episodes * steps, *rows.shape[2:]) for key, rows in columns.items()}
    flat |= {
        key: flat[key][:, None]
        for key in (*END_KEYS, REWARD)
        if key in flat and flat[key].ndim == 1
    }
    if flat.keys().isdisjoint(EPISODE_ID_KEYS):
        ends = np.arange(1, episodes * steps + 1) % steps == 0
        for key in flat.keys() & END_KEYS:
            ends |= flat[key].any(axis=tuple(range(1, flat[key].ndim)))
        flat[EPISODE_ID] = EpisodeLinks.find(None, ends).episode
    return flat
