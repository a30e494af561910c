"""The replay buffer: a storage, a writer and a sampler, working as one."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from torch import Tensor

from rbtool.buffers.base import BaseBuffer, part_or_default
from rbtool.buffers.combinations import check_combination
from rbtool.buffers.leaves import to_host
from rbtool.buffers.loading import buffer_options, construct
from rbtool.buffers.neighbours import Neighbours
from rbtool.buffers.prefetching import Draw, Rewind
from rbtool.buffers.priority_updates import read_update
from rbtool.buffers.registry import NAMES
from rbtool.buffers.samplers.base import Sampler
from rbtool.buffers.samplers.random import RandomSampler
from rbtool.buffers.samples import annotate, name_time
from rbtool.buffers.saving import dump_parts, require_role, restore_saved
from rbtool.buffers.seeds import draw_seed
from rbtool.buffers.snapshots import Snapshot, restore
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.indexing import as_slots, read_index
from rbtool.buffers.storages.list import ListStorage
from rbtool.buffers.storages.sharing import SharedRing, require_shareable
from rbtool.buffers.writers.base import Writer
from rbtool.buffers.writers.round_robin import RoundRobinWriter
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.steps import Array, to_dotted_key
from rbtool.errors import InputError, require_count
from rbtool.transforms.compose import Function


class ReplayBuffer(BaseBuffer):
    """Stores items and samples batches of them. Writes are copies, and so are samples.

    Args:
        storage: Holds the rows; by default a `ListStorage` with no size limit.
        writer: Picks where a row goes; by default over the oldest.
        sampler: Picks which rows come out; by default uniformly.
        batch_size: The size of a sample, where `sample` is given none.
        transform: A transform, any callable, or a list of them, to run on each sample.
        write_transform: Likewise, to run on each write.
        collate_fn: Makes a batch of what the storage gives, in place of stacking.
        prefetch: How many samples to draw ahead, in a thread.
        pin_memory: Put samples in pinned memory, for a faster copy to the GPU.
        priority_key: The field that a prioritized sampler reads priorities from.
        n_step: Give each sampled step the reward and successor of up to this many steps.
        gamma: The discount for `n_step`; by default 0.99.
        frame_stack: Give each sampled observation as a stack of its episode's latest this many.
        seed: Seeds the sampler. With None it is drawn from torch's generator.
    """

    def __init__(
        self,
        *,
        storage: Storage | None = None,
        writer: Writer | None = None,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        transform: Function | Sequence[Function] | None = None,
        write_transform: Function | Sequence[Function] | None = None,
        collate_fn: Function | None = None,
        prefetch: int | None = None,
        pin_memory: bool = False,
        priority_key: str | Sequence[str] = "td_error",
        n_step: int | None = None,
        gamma: float | None = None,
        frame_stack: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, transform, write_transform, prefetch, pin_memory)
        self.storage: Storage = part_or_default(storage, ListStorage)
        self.writer: Writer = part_or_default(writer, RoundRobinWriter)
        self.sampler: Sampler = part_or_default(sampler, RandomSampler)
        self.collate_fn, self.priority_key = collate_fn, to_dotted_key("priority_key", priority_key)
        self._neighbours = Neighbours.from_options(n_step, gamma, frame_stack)
        check_combination(self, self._neighbours)
        self._stream_pid: int | None = os.getpid()
        self.writer.register_storage(self.storage)
        if hasattr(self.sampler, "register_storage"):
            self.sampler.register_storage(self.storage)
        if hasattr(self.sampler, "use_priority_key"):
            self.sampler.use_priority_key(self.priority_key)
        elif hasattr(self.sampler, "priority_key"):
            self.sampler.priority_key = self.priority_key
        self.set_seed(draw_seed() if seed is None else seed)
        self._has_own_seed = seed is not None

    def __len__(self) -> int:
        return len(self.storage)

    def __repr__(self) -> str:
        parts = ", ".join(f"{role}={part!r}" for role, part in self.parts.items())
        return f"{type(self).__name__}({parts}, batch_size={self.batch_size})"

    @property
    def write_count(self) -> int:
        """How many rows have been appended since it was last empty, overwritten ones included."""
        return self.storage.ring.appended

    def reserve_episode_ids(self, count: int) -> int:
        """Reserve `count` consecutive episode ids that no row has, and return the first."""
        return self.storage.episodes.reserve_ids(count)

    def add(self, data: Any) -> int:
        """Write one item. Returns its index, or -1 if the writer did not keep it."""
        index: int = self._store(data, False, self._own_writer().add)
        return index

    def extend(self, data: Any) -> Tensor:
        """Write a list of items, or a batch along its first dimension. Returns their indices."""
        data = list(data) if type(data) is range else data
        indices: Tensor = self._extend(data, self._own_writer().extend)
        return indices

    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None:
        """Set the priorities of rows, given by index or as a sample that holds `priority_key`.

        With `write_id`, which a sample carries, rows that have been replaced since are left alone.
        """
        if not hasattr(self.sampler, "update_priority"):
            return  # So that one training loop serves uniform and prioritized buffers.
        self.sampler.update_priority(*read_update(index, priority, write_id, self.priority_key))

    @property
    def is_prioritized(self) -> bool:
        """Whether priority updates have any effect."""
        return hasattr(self.sampler, "update_priority")

    def empty(self) -> None:
        """Drop all rows, and reset every part."""
        with self._paused():
            self.storage.empty()
            self.transform.forget()

    def set_seed(self, seed: int) -> None:
        require_count("seed", seed, minimum=0)
        with self._paused():
            if hasattr(self.sampler, "set_seed"):
                self.sampler.set_seed(int(seed))
        self._has_own_seed = True

    def share_memory(self) -> Self:
        """Let other processes that are handed this buffer write and sample it too."""
        require_shareable(self.storage, (self.writer, self.sampler))
        if self._neighbours is not None:
            raise InputError(
                "The buffer cannot be shared: n_step and frame_stack would not hear of other "
                "processes' writes. Leave them out."
            )
        with self._paused():
            self.storage.share_memory()
        return self

    @property
    def parts(self) -> dict[str, Any]:
        parts = {"storage": self.storage, "writer": self.writer, "sampler": self.sampler}
        return parts | self._transform_part()

    def options(self) -> dict[str, Any]:
        """The constructor's arguments that are saved with the buffer."""
        options = {"batch_size": self.batch_size, "priority_key": self.priority_key}
        return options | (self._neighbours.options() if self._neighbours else {})

    def dumps(
        self, path: str | os.PathLike[str], *, allow_pickle: bool = False, overwrite: bool = False
    ) -> None:
        """Save to a folder. A save that fails or is killed leaves the previous one whole.

        Args:
            overwrite: Also replace a command's data that this buffer was not loaded from.
        """
        with self._paused():
            dump_parts(
                self.parts,
                path,
                metadata=self.metadata,
                buffer_options=self.options(),
                notes=self._notes(),
                allow_pickle=allow_pickle,
                overwrite=overwrite,
            )

    save = dump = dumps

    @classmethod
    def _from_saved(
        cls, saved: SavedBuffer, types: Iterable[type], given: Mapping[str, Any]
    ) -> Self:
        require_role(saved, "storage")
        buffer = construct(cls, ReplayBuffer, **buffer_options(saved, given))
        buffer._load_saved(saved, types)
        if given.get("seed") is not None:
            buffer.set_seed(given["seed"])
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stream_pid": None}

    def _last_written(self, count: int) -> Any:
        storage = self.storage
        if storage.is_shared:  # It does not know its episodes.
            return None
        with storage.lock:
            slots = storage.ring.slots_by_age(max(0, len(storage) - count))
            return storage.get(slots) if len(slots) else None

    def _get(self, index: Any) -> Any:
        with self.storage.lock:
            return read_index(self.storage, index, lambda slots: self.transform(self._read(slots)))

    def _set(self, index: Any, data: Any) -> None:
        with self.storage.lock:
            slots = as_slots(index, len(self))
            self._store(data, slots.ndim > 0, partial(self.storage.__setitem__, slots))

    def _snapshot(self) -> Snapshot:
        with self._paused():
            return Snapshot.take(self.parts)

    def _load_snapshot(self, snapshot: Snapshot) -> None:
        with self._paused():
            restore(self.parts, snapshot)
        self._has_own_seed = True

    def _load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None:
        with self._paused():
            restore_saved(self.parts, saved, types)
        self.metadata, self._has_own_seed = copy.deepcopy(saved.metadata), True

    def _own_writer(self) -> Writer:
        if getattr(self.writer, "storage", self.storage) is not self.storage:
            self.writer.register_storage(self.storage)  # Another buffer has been using it too.
        return self.writer

    def _read(self, index: Any) -> Any:
        rows = self.storage.get(index)
        if self.collate_fn is not None and np.ndim(index):
            return self.collate_fn(rows)
        return (
            self.storage.collate(rows, tuple(np.shape(index))) if self.storage.holds_items else rows
        )

    def draw(self, batch_size: int) -> Draw:
        storage, sampler = self.storage, self.sampler
        with storage.lock:
            if type(storage.ring) is SharedRing and self._stream_pid != os.getpid():
                self._stream_pid = os.getpid()
                seeds = [int(sampler.rng.integers(2**62)), storage.ring.new_stream()]
                sampler.rng = np.random.default_rng(seeds)
            index, info = sampler.sample(storage, batch_size)
            info = {"index": index, **info}
            if self._neighbours is None:
                # Built-in samplers draw only filled slots, and a subclass may have its own `get`.
                built_in = type(sampler) in NAMES and type(storage) in NAMES
                if built_in and self.collate_fn is None and not storage.holds_items:
                    batch = storage.get_unchecked(index.numpy())
                else:
                    batch = self._read(index)
            else:
                slots: Array = as_slots(to_host(index), len(storage))
                batch, added = self._neighbours.gather(storage, slots, sampler)
                batch = batch if self.collate_fn is None else self.collate_fn(batch)
                info |= added
            ends_pass = getattr(sampler, "ran_out", False)
        annotate(batch, info)
        if "mask" in info:
            name_time(batch)
        return Draw(batch, info, ends_pass)

    def _resets(self) -> object:
        return self.storage.resets

    def _bookmark(self) -> Rewind:
        with self.storage.lock:
            return getattr(self.sampler, "bookmark", lambda: lambda: None)()
