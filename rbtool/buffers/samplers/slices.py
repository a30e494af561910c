"""Samplers that draw consecutive steps of one episode."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.reductions import Reduction
from rbtool.buffers.rows import Rows
from rbtool.buffers.samplers.base import Mass, Sampler
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.samplers.slicing import SliceOptions, Slicing
from rbtool.buffers.storages.base import Storage
from rbtool.data.damage import SavedCountOrZero, expect
from rbtool.data.limits import capacity_for
from rbtool.data.steps import Array

if TYPE_CHECKING:
    from rbtool.buffers.sum_tree import SumTree

KeyName = str | Sequence[str] | None


class SliceSampler(SliceOptions, Sampler):
    """Draws slices with replacement, every possible slice with equal probability.

    A sample has shape [slices, slice_len] and a `mask`. `batch_size` counts steps. A slice's last
    step is marked truncated, in the sample alone.

    Args:
        slice_len: The steps in a slice. Give this or `num_slices`; with neither it is 8.
        num_slices: The slices in a sample.
        traj_key: The episode id; by default `collector.traj_ids`, `traj_ids` or `episode`.
            Where the rows have no id, end flags alone divide them.
        end_key: The end flag; by default `next.done`, `next.terminated` or `next.truncated`.
        strict_length: With False, an episode shorter than a slice is drawn whole, and padded
            with its last step, where `mask` is false.
        flatten: Give flat samples without padding, as TorchRL does.
    """

    needs_episodes = True
    _derived = ("_tree",)

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: KeyName = None,
        end_key: KeyName = None,
        strict_length: bool = True,
        flatten: bool = False,
    ) -> None:
        self.slicing = Slicing(slice_len, num_slices, traj_key, end_key, strict_length, flatten)
        self._tree: SumTree | None = None

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        count, length = self.slicing.shape(batch_size)
        tree = self._starts_tree(storage, length)
        if not tree.total:
            raise self.slicing.too_short(length)
        starts, _ = tree.draw(self.rng.random(count))
        return self.slicing.cut(storage, starts, length)

    def mass(self, storage: Storage, batch_size: int) -> Mass:
        return Mass(self._starts_tree(storage, self.slicing.shape(batch_size)[1]).total)

    def on_write(self, slots: Array, rows: Rows) -> None:
        assert self.storage is not None
        changed = self.slicing.update_starts(self.storage, slots)
        if changed is None or self._tree is None or self._tree.capacity < len(self.storage):
            self._tree = None
        else:
            self._tree.set(changed, self.slicing.allowed(changed))

    def options(self) -> dict[str, Any]:
        return self.slicing.options()

    def _starts_tree(self, storage: Storage, length: int) -> "SumTree":
        if self.slicing.find_starts(storage, length) or self._tree is None:
            from rbtool.buffers.sum_tree import SumTree

            weights = self.slicing.allowed(slice(len(storage)))
            self._tree = SumTree(weights, capacity_for(len(storage), storage.max_size))
        return self._tree


class SliceSamplerWithoutReplacement(SliceOptions, PassSampler):
    """Draws one slice, at a random place, from each episode in a pass.

    It takes the arguments of `SliceSampler` and of `SamplerWithoutReplacement`.
    """

    needs_episodes = True
    entry = "slots.pending_episodes"
    _progress = (*PassSampler._progress, "_pass_began")

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: KeyName = None,
        end_key: KeyName = None,
        strict_length: bool = True,
        flatten: bool = False,
        drop_last: bool = False,
        shuffle: bool = True,
    ) -> None:
        super().__init__(drop_last, shuffle)
        self.slicing = Slicing(slice_len, num_slices, traj_key, end_key, strict_length, flatten)
        self._pass_began = 0  # How many rows had been appended by then.

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        count, length = self.slicing.shape(batch_size)
        starts = self._next_starts(storage, count, length)
        if len(starts) < (count if self.drop_last else 1):
            self._begin_pass(storage, batch_size)
            starts = self._next_starts(storage, count, length)
        self.end_batch(count)
        return self.slicing.cut(storage, starts, length)

    def options(self) -> dict[str, Any]:
        return super().options() | self.slicing.options()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pass_began": self._pass_began}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        expect(state_dict.get("pass_began", 0), SavedCountOrZero, "sampler.pass_began")
        super().load_state_dict(state_dict)
        self._pass_began = state_dict.get("pass_began", 0)

    def candidates(self, storage: Storage, batch_size: int) -> Array:
        """An episode is known by its newest row, which is the last to be overwritten."""
        episodes, length = self.slicing.episodes(storage), self.slicing.shape(batch_size)[1]
        newest = episodes.last_rows(len(storage))
        if self.slicing.strict_length:
            newest = newest[episodes.count_back(newest, length) == length]
        return newest[np.argsort(storage.ring.numbers(newest))]

    def line_up(self, storage: Storage, slots: Array, batch_size: int, began: int) -> Array:
        usable = (slots < len(storage)) & (storage.ring.numbers(slots) < began)
        if self.slicing.strict_length:
            episodes, length = self.slicing.episodes(storage), self.slicing.shape(batch_size)[1]
            _, rows = episodes.random_starts(slots[usable], length, np.zeros(usable.sum()))
            usable[np.flatnonzero(usable)[rows < length]] = False
        self.pending, self._pass_began = slots[usable], began
        return usable

    def _begin_pass(self, storage: Storage, batch_size: int) -> None:
        count, length = self.slicing.shape(batch_size)
        if not len(newest := self.candidates(storage, batch_size)):
            raise self.slicing.too_short(length)
        self.start_pass(newest, count)
        self._pass_began = storage.ring.appended

    def _next_starts(self, storage: Storage, count: int, length: int) -> Array:
        """Starts in the next episodes, skipping those that writes have since removed or cut."""
        episodes, starts = self.slicing.episodes(storage), np.zeros(0, np.int64)
        while len(starts) < count and len(slots := self.take(count - len(starts))):
            slots = slots[storage.ring.numbers(slots) < self._pass_began]
            found, rows = episodes.random_starts(slots, length, self.rng.random(len(slots)))
            starts = np.append(
                starts, found[rows >= length] if self.slicing.strict_length else found
            )
        return starts


class PrioritizedSliceSampler(SliceOptions, PrioritizedSampler):
    """Draws slices by the priority of their first step, whose weight all their steps carry.

    It takes the arguments of `PrioritizedSampler` and of `SliceSampler`.
    """

    needs_episodes = True

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        eps: float = 1e-8,
        reduction: Reduction = "max",
        beta_end: float | None = None,
        beta_steps: int | None = None,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: KeyName = None,
        end_key: KeyName = None,
        strict_length: bool = True,
        flatten: bool = False,
    ) -> None:
        annealing: dict[str, Any] = {"beta_end": beta_end, "beta_steps": beta_steps}
        super().__init__(max_capacity, alpha, beta, eps=eps, reduction=reduction, **annealing)
        self.slicing = Slicing(slice_len, num_slices, traj_key, end_key, strict_length, flatten)

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        count, length = self.slicing.shape(batch_size)
        if self.slicing.find_starts(storage, length):
            self._tree = None
        if not (self._tree and self._tree.total) and not self.slicing.allowed(slice(None)).any():
            raise self.slicing.too_short(length)
        starts, weights = self._draw(count)
        index, info = self.slicing.cut(storage, starts, length, {"priority_weight": weights})
        ids = storage.ring.write_ids(index.numpy())
        if "mask" in info:
            ids[~info["mask"].numpy()] = -1  # So that an update leaves the padding out.
        return index, info | {"write_id": torch.from_numpy(ids)}

    def mass(self, storage: Storage, batch_size: int) -> Mass:
        if self.slicing.find_starts(storage, self.slicing.shape(batch_size)[1]):
            self._tree = None
        return super().mass(storage, batch_size)

    def on_write(self, slots: Array, rows: Rows) -> None:
        changed = self.slicing.update_starts(self._registered_storage(), slots)
        if changed is None:
            self._tree = None
        super().on_write(slots, rows)
        if self._tree is not None and changed is not None:
            self._tree.set(changed, self._weights(changed, self._slot_priorities()[changed]))

    def options(self) -> dict[str, Any]:
        return super().options() | self.slicing.options()

    def _weights(self, slots: Array, priorities: Array) -> Array:
        return super()._weights(slots, priorities) * self.slicing.allowed(slots)
