"""What happens to finished steps in the process that owns the collector."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from rbtool.buffers.leaves import to_host
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.trees import CPU
from rbtool.collectors import batches
from rbtool.collectors.altered import changed_roots, forget_spaces
from rbtool.data.steps import Key, Steps, count_rows, take_rows


@dataclass
class Delivery:
    buffer: ReplayBuffer | None
    postproc: Callable[[Any], Any] | None
    split_trajs: bool
    device: torch.device
    stacks_parts: bool = False
    _is_first: bool = field(default=True, init=False)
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
            return self._finished(steps, parts)
        ragged = batches.ragged_keys(steps)
        if ragged and not buffer.storage.holds_items:
            batches.require_fixed_shapes(steps)
        is_changed = self.postproc is not None or buffer.transform.has_inverse
        # The functions that change steps may do so in place.
        last = take_rows(steps, np.array([-1])) if self._is_first and is_changed else None
        batch = self._finished(steps, parts) if self.postproc else self._placed(steps)
        is_lazy = isinstance(batch, LazyStackedTensorDict)
        with self._writing:
            if self._is_closed:
                raise RuntimeError("The collector has been shut down.")
            slots = to_host(buffer.extend(batches.as_items(batch) if is_lazy else batch))
        if last is not None and not ragged and len(slots) == count_rows(steps) and slots[-1] >= 0:
            altered = altered | changed_roots(last, partial(buffer.storage.field, slots=slots[-1:]))
        forget_spaces(buffer.metadata, altered)
        self._is_first = False
        return None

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
