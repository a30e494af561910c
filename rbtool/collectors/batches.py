"""From flat steps to the batches that a collector gives: joined, padded and named."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from rbtool.buffers.rows import describe_difference, layout_of, stack_items
from rbtool.buffers.trees import Tree
from rbtool.collectors.block import is_private
from rbtool.data.steps import (
    DONE,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    Array,
    Key,
    Steps,
    concatenate,
    count_rows,
    dotted,
    take_rows,
)
from rbtool.errors import InputError
from rbtool.transforms.batch import COLLECTOR_MASK


def joined(parts: Sequence[Steps]) -> Steps:
    """The parts one after another. Observations held as cells are stacked where they can be."""
    parts = [part for part in parts if part]
    for part in parts[1:]:
        if difference := describe_difference(layout_of(part), layout_of(parts[0]), "another's"):
            raise InputError(
                f"A worker's steps do not fit the batch: {difference}. Make them alike."
            )
    steps = concatenate(parts)
    for key in ragged_keys(steps):
        if len({cell.shape for cell in steps[key]}) == 1:
            steps = {**steps, key: np.stack(list(steps[key]))}
    return steps


def ragged_keys(steps: Steps) -> list[Key]:
    return [
        key
        for key, rows in steps.items()
        if rows.dtype.hasobject
        and (key[:1] == OBSERVATION or key[:2] == NEXT_OBSERVATION)
        and isinstance(rows.flat[0], np.ndarray)
    ]


def require_fixed_shapes(steps: Steps) -> None:
    if ragged := ragged_keys(steps):
        raise InputError(
            f"'{dotted(ragged[0])}' changes its shape, which only a list storage can hold. "
            "Use ListStorage, or storage=list."
        )


def up_to_episode(parts: Sequence[Steps], episodes: int) -> list[Steps]:
    """The parts, cut off after the row that finishes this many episodes."""
    kept = []
    for part in parts:
        ends = np.flatnonzero(part[DONE]) if part else ()
        if episodes <= 0:
            part = {}
        elif len(ends) >= episodes:
            part = take_rows(part, slice(ends[episodes - 1] + 1))
        kept.append(part)
        episodes -= len(ends)
    return kept


def by_episode(steps: Steps) -> list[Array]:
    order = np.argsort(steps[EPISODE_ID], kind="stable")
    return np.split(order, np.flatnonzero(np.diff(steps[EPISODE_ID][order])) + 1)


def by_part(parts: Sequence[Steps]) -> list[Array]:
    ends = np.cumsum([count_rows(part) for part in parts])
    return np.split(np.arange(ends[-1]), ends[:-1])


def as_batch(steps: Steps, groups: Sequence[Array] | None = None) -> TensorDictBase:
    """Flat, or with one padded row for each group of steps. Ragged steps give a lazy stack."""
    ragged, shape = ragged_keys(steps), tuple[int, ...]([count_rows(steps)])
    if groups is not None:
        shape = (len(groups), max(map(len, groups)))
        steps = _padded(steps, groups, shape[1], ragged)
    if ragged:
        batch = stack_items(_one_by_one(steps, ragged), shape)
    else:
        tree = Tree.of_steps({key: rows.dtype for key, rows in steps.items()})
        shaped = {key: rows.reshape(shape + rows.shape[1:]) for key, rows in steps.items()}
        batch = tree.build(shaped, shape)
    return batch


def named(batch: TensorDictBase) -> TensorDictBase:
    batch.names = [None] * (batch.ndim - 1) + ["time"]
    return batch


def without_private(batch: TensorDictBase) -> TensorDictBase:
    keys = [key if isinstance(key, tuple) else (key,) for key in batch.keys(True)]
    private = [key for key in keys if is_private(key) and not is_private(key[:-1])]
    return batch.exclude(*private) if private else batch


def as_items(batch: Any) -> list[Any]:
    """The real steps of a lazy stack."""
    steps = [step for row in batch.unbind(0) for step in (as_items(row) if row.ndim else [row])]
    return [step.exclude(COLLECTOR_MASK) for step in steps if step.get(COLLECTOR_MASK, True)]


def _padded(steps: Steps, groups: Sequence[Array], length: int, ragged: list[Key]) -> Steps:
    mask = (np.arange(length) < np.array([len(group) for group in groups])[:, None]).ravel()
    rows = np.zeros(len(mask), np.int64)
    rows[mask] = np.concatenate(groups)
    padded = take_rows(steps, rows)
    for key, column in padded.items():
        if key in ragged:
            for row in np.flatnonzero(~mask):
                column[row] = np.zeros_like(column[row])
        else:
            column[~mask] = None if column.dtype.hasobject else -1 if key == EPISODE_ID else 0
    return padded | {COLLECTOR_MASK: mask}


def _one_by_one(steps: Steps, ragged: list[Key]) -> list[Any]:
    dtypes = {key: (rows[0] if key in ragged else rows).dtype for key, rows in steps.items()}
    tree = Tree.of_steps(dtypes)
    return [
        tree.build({k: v[row].copy() if k in ragged else v[row, ...] for k, v in steps.items()}, ())
        for row in range(count_rows(steps))
    ]
