"""What happens to finished steps in the process that owns the collector."""

import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase

from rbtool.buffers.altered import ChangeWatch, forget_spaces
from rbtool.buffers.episode_ids import FINAL_IDS, Origin, marked
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.tensors import CPU
from rbtool.collectors import batches
from rbtool.data.episodes import id_after
from rbtool.data.steps import EPISODE_ID, Key, Steps


@dataclass
class Delivery:
    buffer: ReplayBuffer | None
    postproc: Callable[[Any], Any] | None
    split_trajs: bool
    device: torch.device
    stacks_parts: bool = False
    _next_episode_id: int = field(default=0, init=False)
    _name: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)
    _watch: ChangeWatch = field(default_factory=ChangeWatch, init=False)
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
            first_id = self._next_episode_id
            self._next_episode_id = max(first_id, id_after(steps[EPISODE_ID]))
            batch: TensorDictBase = self._finished(steps, parts)
            return marked(batch, Origin(self._name, first_id, (*altered, *self._watch.altered)))
        if not buffer.storage.holds_items:
            batches.require_fixed_shapes(steps)
        batch = self._finished(steps, parts) if self.postproc else self._placed(steps)
        is_lazy = isinstance(batch, LazyStackedTensorDict)
        with self._writing:
            if self._is_closed:
                raise RuntimeError("The collector has been shut down.")
            rows = batches.as_items(batch) if is_lazy else marked(batch, FINAL_IDS)
            buffer.extend(rows)
        forget_spaces(buffer.metadata, altered | self._watch.altered)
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
        result = self._watch.run(self._postprocessed, batch)
        if not isinstance(result, TensorDictBase):
            return result
        result = batches.without_private(result)
        return batches.named(result) if result.batch_size == shape else result

    def _postprocessed(self, batch: TensorDictBase) -> Any:
        assert self.postproc is not None
        result = self.postproc(batch)
        return batch if result is None else result
