"""The replay buffer: a storage, a writer and a sampler, working as one."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from torch import Tensor

from rbtool.buffers.combinations import check_combination
from rbtool.buffers.leaves import to_host
from rbtool.buffers.neighbours import Neighbours
from rbtool.buffers.prefetching import Draw
from rbtool.buffers.registry import rebuild
from rbtool.buffers.samplers.base import Sampler, draw_seed
from rbtool.buffers.samplers.random import RandomSampler
from rbtool.buffers.samples import annotate, name_time, priority_update
from rbtool.buffers.sampling import Function, Sampling
from rbtool.buffers.saving import dump_parts, open_saved, restore_saved, saved_parts
from rbtool.buffers.snapshots import Snapshot, restore
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.indexing import as_key, as_slots, read_index
from rbtool.buffers.storages.list import ListStorage
from rbtool.buffers.storages.sharing import SharedRing, require_shareable
from rbtool.buffers.writers.base import Writer
from rbtool.buffers.writers.round_robin import RoundRobinWriter
from rbtool.data import values
from rbtool.data.disk.reader import SavedBuffer
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, to_key
from rbtool.errors import InputError, require_count


class ReplayBuffer(Sampling):
    """Stores items and samples batches of them. Writes are copies, and so are samples.

    Args:
        storage: Holds the rows; by default a `ListStorage` with no size limit.
        writer: Picks where a row goes; by default over the oldest.
        sampler: Picks which rows come out; by default uniformly.
        batch_size: The size of a sample, where `sample` is given none.
        transform: A transform, any callable, or a list of them, to run on each sample.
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
        collate_fn: Function | None = None,
        prefetch: int | None = None,
        pin_memory: bool = False,
        priority_key: str | Sequence[str] = "td_error",
        n_step: int | None = None,
        gamma: float | None = None,
        frame_stack: int | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, transform, prefetch, pin_memory)
        self.storage = ListStorage() if storage is None else storage
        self.writer = RoundRobinWriter() if writer is None else writer
        self.sampler = RandomSampler() if sampler is None else sampler
        self.collate_fn, self.priority_key = collate_fn, to_key("priority_key", priority_key)
        self._neighbours = Neighbours.from_options(n_step, gamma, frame_stack, self.sampler)
        check_combination(self, self._neighbours)
        self.metadata = Metadata()
        """The spaces, the environment and the configs that made the rows; saved with them."""
        self._stream_pid: int | None = os.getpid()
        self.writer.register_storage(self.storage)
        if hasattr(self.sampler, "register_storage"):
            self.sampler.register_storage(self.storage)
        if hasattr(self.sampler, "priority_key"):
            self.sampler.priority_key = self.priority_key
        self.set_seed(draw_seed() if seed is None else seed)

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

    def add(self, item: Any) -> int:
        """Write one item. Returns its index, or -1 if the writer did not keep it."""
        return self._own_writer().add(self._to_store(item, batched=False))

    def extend(self, batch: Any) -> Tensor:
        """Write a list of items, or a batch along its first dimension. Returns their indices."""
        return self._own_writer().extend(self._to_store(batch, batched=True))

    def __getitem__(self, index: Any) -> Any:
        """Filled rows, or one field of them all, after the transforms."""
        with self.storage.lock:
            if (key := as_key(index)) is not None and len(self.transform):
                rows = self[:]
                for name in key:
                    rows = rows[name]
                return rows
            return read_index(self.storage, index, lambda slots: self.transform(self._read(slots)))

    def __setitem__(self, index: Any, data: Any) -> None:
        """Replace filled rows. The length and the cursor stay as they are."""
        if as_key(index) is not None:
            raise InputError("Whole rows are assigned, not fields: use buffer[index] = rows.")
        with self.storage.lock:
            slots = as_slots(index, len(self))
            self.storage[slots] = self._to_store(data, batched=slots.ndim > 0)

    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None:
        """Set the priorities of rows, given by index or as a sample that holds `priority_key`.

        With `write_id`, which a sample carries, rows that have been replaced since are left alone.
        """
        if not hasattr(self.sampler, "update_priority"):
            return  # So that one training loop serves uniform and prioritized buffers.
        self.sampler.update_priority(*priority_update(index, priority, write_id, self.priority_key))

    def update_tensordict_priority(self, sample: Any) -> None:
        self.update_priority(sample)

    def empty(self) -> None:
        """Drop all rows, and reset every part."""
        self._forget_prefetched()
        self.storage.empty()

    def set_seed(self, seed: int) -> None:
        require_count("seed", seed, minimum=0)
        self._forget_prefetched()
        if hasattr(self.sampler, "set_seed"):
            self.sampler.set_seed(int(seed))

    def share_memory(self) -> Self:
        """Let other processes that are handed this buffer write and sample it too."""
        require_shareable(self.storage, (self.writer, self.sampler))
        if self._neighbours is not None:
            raise InputError(
                "The buffer cannot be shared: n_step and frame_stack would not hear of other "
                "processes' writes. Leave them out."
            )
        self._forget_prefetched()
        self.storage.share_memory()
        return self

    @property
    def parts(self) -> dict[str, Any]:
        parts = {"storage": self.storage, "writer": self.writer, "sampler": self.sampler}
        return parts | ({"transform": self.transform} if len(self.transform) else {})

    def options(self) -> dict[str, Any]:
        """The constructor's arguments that are saved with the buffer."""
        options = {"batch_size": self.batch_size, "priority_key": self.priority_key}
        return options | (self._neighbours.options() if self._neighbours else {})

    def state_dict(self) -> dict[str, Any]:
        """A copy of the rows and of every part's state."""
        return Snapshot.take(self.parts).to_state_dict() | {"metadata": self.metadata.to_json()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._forget_prefetched()
        restore(self.parts, Snapshot.from_state_dict(state))
        if "metadata" in state:
            self.metadata = Metadata.from_json(state["metadata"])

    def dumps(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Save to a folder. A save that fails or is killed leaves the previous one whole."""
        dump_parts(
            self.parts,
            path,
            metadata=self.metadata,
            buffer_options=self.options(),
            allow_pickle=allow_pickle,
        )

    def loads(
        self,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        """Replace the rows and state with a save's. The parts may differ from those saved.

        Args:
            types: The tensorclasses and named tuples that the rows come back as.
            allow_pickle: Load pickled objects, which can run any code.
        """
        self._load_saved(open_saved(path, allow_pickle), types)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        **options: Any,
    ) -> "ReplayBuffer":
        """Open a save with the parts and options it had, except for those given in `options`."""
        saved = open_saved(path, allow_pickle)
        parts = saved_parts(saved)
        recorded = values.from_json(saved.manifest.buffer.get("options", {}))
        if "n_step" in options:
            recorded["gamma"] = options["n_step"] and recorded.get("gamma")
        options = {name: recorded[name] for name in _SAVED_OPTIONS if name in recorded} | options
        for role in ("storage", "writer", "sampler"):
            if role in parts and options.get(role) is None:
                options[role] = rebuild(role, parts[role])
        if "transform" in parts and "transform" not in options:
            warnings.warn(
                f"{saved.path} was saved with transforms, which are code and so not in the save. "
                "Pass them as transform=..., or transform=None to go without.",
                stacklevel=2,
            )
        buffer = ReplayBuffer(**options)
        buffer._load_saved(saved, types)
        if options.get("seed") is not None:
            buffer.set_seed(options["seed"])
        return buffer

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_stream_pid": None}

    def _load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None:
        self._forget_prefetched()
        restore_saved(self.parts, saved, types)
        self.metadata = copy.deepcopy(saved.metadata)

    def _own_writer(self) -> Writer:
        if getattr(self.writer, "storage", self.storage) is not self.storage:
            self.writer.register_storage(self.storage)  # Another buffer has been using it too.
        return self.writer

    def _to_store(self, data: Any, batched: bool) -> Any:
        if not (self.transform.transforms and self.transform.has_inverse):
            return data
        if batched and isinstance(data, list):
            return [self.transform.inv(item) for item in data]
        return self.transform.inv(data)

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
            if isinstance(storage.ring, SharedRing) and self._stream_pid != os.getpid():
                self._stream_pid = os.getpid()
                seeds = [int(sampler.rng.integers(2**62)), storage.ring.new_stream()]
                sampler.rng = np.random.default_rng(seeds)
            index, info = sampler.sample(storage, batch_size)
            info = {"index": index, **info}
            if self._neighbours is None:
                batch = self._read(index)
            else:
                slots: Array = as_slots(to_host(index), len(storage))
                batch, added = self._neighbours.gather(storage, slots)
                batch = batch if self.collate_fn is None else self.collate_fn(batch)
                info |= added
            ends_pass = getattr(sampler, "ran_out", False)
        annotate(batch, info)
        if "mask" in info:
            name_time(batch)
        return Draw(batch, info, ends_pass)

    def _resets(self) -> object:
        return self.storage.resets


_SAVED_OPTIONS = ("batch_size", "priority_key", "n_step", "gamma", "frame_stack")
