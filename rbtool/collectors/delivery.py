"""What happens to finished steps in the process that owns the collector.

`Delivery` joins the rollouts' flat steps into a batch, runs any postproc, and writes the batch to
the buffer or returns it. The functions below it record the environment, and shape the batch.
"""

import threading
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from rbtool.buffers.altered import SPACE_NAMES, ChangeWatch, forget_spaces
from rbtool.buffers.episode_ids import FINAL_IDS, Origin, marked
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.rows import describe_difference, layout_of, stack_items
from rbtool.buffers.tensors import CPU
from rbtool.buffers.trees import Tree
from rbtool.collectors.rollout import EnvDescription, is_private
from rbtool.data.episodes import id_after
from rbtool.data.spaces import describe_space, space_to_json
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
from rbtool.envs.gymnasium_envs import has_sequence
from rbtool.errors import InputError
from rbtool.transforms.batch import COLLECTOR_MASK


class Delivery:
    """Makes a batch of finished steps. The arguments are the collector's options."""

    def __init__(
        self,
        buffer: ReplayBuffer | None,
        postproc: Callable[[Any], Any] | None,
        split_trajs: bool,
        device: torch.device,
    ) -> None:
        if buffer is not None and not hasattr(buffer, "reserve_episode_ids"):
            raise InputError(
                f"replay_buffer must be one rbtool buffer, not a {type(buffer).__name__}. For any "
                "other, extend it with the batches that the collector yields."
            )
        if buffer is not None and split_trajs:
            raise InputError(
                "split_trajs would put padding into replay_buffer. Leave it out, and draw episodes "
                "with a SliceSampler."
            )
        self.buffer, self.postproc = buffer, postproc
        self._split_trajs, self._device = split_trajs, device
        self.stacks_parts = False
        """Whether each worker's part becomes a padded row of the batch."""
        self._name, self._next_episode_id = uuid.uuid4().hex, 0
        self._watch = ChangeWatch()
        self._writing, self._is_closed = threading.RLock(), False

    def deliver(self, parts: Sequence[Steps], altered: set[Key]) -> TensorDictBase | None:
        """Write the batch that these parts make to the buffer, or return it if there is none.

        Args:
            altered: Which of observations and actions are no longer the environment's own.
        """
        steps, buffer = join_parts(parts), self.buffer
        if buffer is None:
            # The mark lets a buffer that is given the batch keep our episodes apart from others'.
            first_id = self._next_episode_id
            self._next_episode_id = max(first_id, id_after(steps[EPISODE_ID]))
            batch: TensorDictBase = self._finished(steps, parts)
            return marked(batch, Origin(self._name, first_id, (*altered, *self._watch.altered)))
        if not buffer.storage.holds_items:
            require_fixed_shapes(steps)
        batch = self._finished(steps, parts) if self.postproc else self._placed(steps)
        is_lazy = isinstance(batch, LazyStackedTensorDict)
        with self._writing:
            if self._is_closed:
                raise RuntimeError("The collector has been shut down.")
            buffer.extend(_as_items(batch) if is_lazy else marked(batch, FINAL_IDS))
        forget_spaces(buffer.metadata, altered | self._watch.altered)
        return None

    def close(self) -> None:
        """Make sure that nothing more reaches the buffer."""
        with self._writing:
            self._is_closed = True

    def _placed(self, steps: Steps, groups: Sequence[Array] | None = None) -> TensorDictBase:
        batch = as_batch(steps, groups)
        return batch if self._device == CPU else batch.to(self._device)

    def _finished(self, steps: Steps, parts: Sequence[Steps]) -> Any:
        """Return the batch in the shape that the user asked for, after any postproc."""
        groups = None
        if self._split_trajs:
            order = np.argsort(steps[EPISODE_ID], kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(steps[EPISODE_ID][order])) + 1)
        elif self.stacks_parts:
            ends = np.cumsum([count_rows(part) for part in parts])
            groups = np.split(np.arange(ends[-1]), ends[:-1])
        batch = _with_time_named(self._placed(steps, groups))
        if self.postproc is None:
            return batch
        shape = batch.batch_size
        result = self._watch.run(self._postprocessed, batch)
        if not isinstance(result, TensorDictBase):
            return result
        result = _without_private(result)
        return _with_time_named(result) if result.batch_size == shape else result

    def _postprocessed(self, batch: TensorDictBase) -> Any:
        assert self.postproc is not None
        result = self.postproc(batch)
        return batch if result is None else result


def record_environments(buffer: ReplayBuffer, envs: Sequence[EnvDescription]) -> None:
    """Record the spaces and the recipe in the buffer, unless its rows are of another kind.

    What the workers disagree on, such as bounds, is left unrecorded.
    """
    if has_sequence(envs[0].observation_space) and not buffer.storage.holds_items:
        raise InputError(
            "A Sequence space changes its shape, which only a list storage can hold. "
            "Use ListStorage, or storage=list."
        )
    metadata, agreed = buffer.metadata, {}
    for name in SPACE_NAMES.values():
        recorded, spaces = getattr(metadata, name), [getattr(env, name) for env in envs]
        for space in spaces:
            if space_to_json(space) != space_to_json(space if recorded is None else recorded):
                raise InputError(
                    f"The environment's {name} is {describe_space(space)}, and the buffer's is "
                    f"{describe_space(recorded)}. Collect into a buffer of its own."
                )
        agreed[name] = spaces[0] if all(space == spaces[0] for space in spaces[1:]) else None
    for name, space in agreed.items():
        setattr(metadata, name, space)
    if metadata.env is None and all(env.recipe == envs[0].recipe for env in envs):
        metadata.env = envs[0].recipe


def join_parts(parts: Sequence[Steps]) -> Steps:
    """Concatenate the parts. Observations held as objects are stacked if their shapes agree."""
    parts = [part for part in parts if part]
    for part in parts[1:]:
        if difference := describe_difference(layout_of(part), layout_of(parts[0]), "another's"):
            raise InputError(
                f"A worker's steps do not fit the batch: {difference}. Make them alike."
            )
    steps = concatenate(parts)
    for key in _ragged_keys(steps):
        if len({cell.shape for cell in steps[key]}) == 1:
            steps = {**steps, key: np.stack(list(steps[key]))}
    return steps


def require_fixed_shapes(steps: Steps) -> None:
    if ragged := _ragged_keys(steps):
        raise InputError(
            f"'{dotted(ragged[0])}' changes its shape, which only a list storage can hold. "
            "Use ListStorage, or storage=list."
        )


def up_to_episode(parts: Sequence[Steps], episodes: int) -> list[Steps]:
    """Return the parts, cut off after the row that finishes this many episodes."""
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


def as_batch(steps: Steps, groups: Sequence[Array] | None = None) -> TensorDictBase:
    """Build a flat batch, or one padded row for each group. Ragged steps give a lazy stack."""
    ragged = _ragged_keys(steps)
    shape: tuple[int, ...] = (count_rows(steps),)
    if groups is not None:
        shape = (len(groups), max(map(len, groups)))
        steps = _padded(steps, groups, shape[1], ragged)
    if ragged:
        return stack_items(_one_by_one(steps, ragged), shape)
    tree = Tree.of_steps({key: rows.dtype for key, rows in steps.items()})
    shaped = {key: rows.reshape(shape + rows.shape[1:]) for key, rows in steps.items()}
    return tree.build(shaped, shape)


def _with_time_named(batch: TensorDictBase) -> TensorDictBase:
    batch.names = [None] * (batch.ndim - 1) + ["time"]
    return batch


def _without_private(batch: TensorDictBase) -> TensorDictBase:
    keys = [key if isinstance(key, tuple) else (key,) for key in batch.keys(True)]
    private = [key for key in keys if is_private(key) and not is_private(key[:-1])]
    return batch.exclude(*private) if private else batch


def _as_items(batch: Any) -> list[Any]:
    """Return the steps of a lazy stack one by one, without its padding."""
    steps = [step for row in batch.unbind(0) for step in (_as_items(row) if row.ndim else [row])]
    return [step.exclude(COLLECTOR_MASK) for step in steps if step.get(COLLECTOR_MASK, True)]


def _ragged_keys(steps: Steps) -> list[Key]:
    """Return the keys of the observations that are held as one array in each row."""
    return [
        key
        for key, rows in steps.items()
        if rows.dtype.hasobject
        and (key[:1] == OBSERVATION or key[:2] == NEXT_OBSERVATION)
        and isinstance(rows.flat[0], np.ndarray)
    ]


def _padded(steps: Steps, groups: Sequence[Array], length: int, ragged: list[Key]) -> Steps:
    mask = (np.arange(length) < np.array([len(group) for group in groups])[:, None]).ravel()
    rows = np.zeros(len(mask), np.int64)
    rows[mask] = np.concatenate(groups)
    padded = take_rows(steps, rows)
    for key, column in padded.items():
        if key in ragged:
            for row in np.flatnonzero(~mask):
                column[row] = np.zeros_like(column[row])
        elif column.dtype.hasobject:
            column[~mask] = None
        else:
            column[~mask] = -1 if key == EPISODE_ID else 0
    return padded | {COLLECTOR_MASK: mask}


def _one_by_one(steps: Steps, ragged: list[Key]) -> list[Any]:
    dtypes = {key: (rows[0] if key in ragged else rows).dtype for key, rows in steps.items()}
    tree = Tree.of_steps(dtypes)
    return [
        tree.build({k: v[row].copy() if k in ragged else v[row, ...] for k, v in steps.items()}, ())
        for row in range(count_rows(steps))
    ]
