"""What happens to finished steps in the process that owns the collector."""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from rbtool.buffers.episode_ids import FINAL_IDS, Origin, marked
from rbtool.buffers.leaves import to_host
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.trees import CPU
from rbtool.collectors import batches
from rbtool.collectors.altered import changed_roots, forget_spaces
from rbtool.data.episodes import id_after
from rbtool.data.steps import EPISODE_ID, Array, Key, Steps, count_rows, take_rows

_COMPARED_ROWS = 1000


@dataclass
class Delivery:
    buffer: ReplayBuffer | None
    postproc: Callable[[Any], Any] | None
    split_trajs: bool
    device: torch.device
    stacks_parts: bool = False
    _next_episode_id: int = field(default=0, init=False)
    _name: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)
    _rows_written: int = field(default=0, init=False)
    _is_closed: bool = field(default=False, init=False)
    _writing: Any = field(default_factory=threading.RLock, init=False)

    def close(self) -> None:
        """Nothing reaches the buffer once this returns."""
        with self._writing:
            self._is_closed = True

    def __call__(self, parts: Sequence[Steps], altered: set[Key]) -> TensorDictBase | None:
        """The batch that these parts make, or None once it is in the buffer.

        Args:
            altered: The roots whose values are no longer the environment's own.
        """
        steps, buffer = batches.joined(parts), self.buffer
        if buffer is None:
            origin = Origin(self._name, self._next_episode_id)
            self._next_episode_id = max(self._next_episode_id, id_after(steps[EPISODE_ID]))
            batch: TensorDictBase = marked(self._finished(steps, parts), origin)
            return batch
        ragged = batches.ragged_keys(steps)
        if ragged and not buffer.storage.holds_items:
            batches.require_fixed_shapes(steps)
        is_changed = self.postproc is not None or buffer.transform.has_inverse
        is_compared = is_changed and self._rows_written < _COMPARED_ROWS
        # The functions that change steps may do so in place.
        raw = take_rows(steps, self._compared(steps)) if is_compared else None
        batch = self._finished(steps, parts) if self.postproc else self._placed(steps)
        is_lazy = isinstance(batch, LazyStackedTensorDict)
        with self._writing:
            if self._is_closed:
                raise RuntimeError("The collector has been shut down.")
            rows = batches.as_items(batch) if is_lazy else marked(batch, FINAL_IDS)
            slots = to_host(buffer.extend(rows))
        if raw is not None and not ragged and len(slots) == count_rows(steps):
            altered = altered | _changed_in_writing(raw, buffer, slots[-count_rows(raw) :])
        forget_spaces(buffer.metadata, altered)
        self._rows_written += count_rows(steps)
        return None

    def _compared(self, steps: Steps) -> Array:
        """The rows to compare with what is stored. `split_trajs` moves all but the last."""
        return np.arange(count_rows(steps))[-1 if self.split_trajs else -_COMPARED_ROWS :]

    def _placed(self, steps: Steps, groups: Any = None) -> TensorDictBase:
        batch = batches.as_batch(steps, groups)
        return batch if self.device == CPU else batch.to(self.device)

    def _finished(self, steps: Steps, parts: Sequence[Steps]) -> Any:
        groups = None
        if self.split_trajs:
            groups = batches.by_episode(steps)
        elif self.stacks_parts:
            groups = batches.by_part(parts)
        batch = batches.named(self._placed(steps, groups))
        if self.postproc is None:
            return batch
        shape = batch.batch_size
        result = self.postproc(batch)
        result = batch if result is None else result
        if not isinstance(result, TensorDictBase):
            return result
        result = batches.without_private(result)
        return batches.named(result) if result.batch_size == shape else result


def _changed_in_writing(raw: Steps, buffer: ReplayBuffer, slots: Array) -> set[Key]:
    """Return which of observations and actions the buffer holds in a changed form."""
    kept, from_end = np.unique(slots[::-1], return_index=True)
    rows, kept = (len(slots) - 1 - from_end)[kept >= 0], kept[kept >= 0]
    if not len(kept):
        return set()
    return changed_roots(take_rows(raw, rows), partial(buffer.storage.field, slots=kept))
