"""The replay buffer: a storage, a writer and a sampler, working as one.

A write starts at `extend`. It gives reused episode ids new values and runs the write transforms.
The writer then has the storage `encode` the data as rows, and places those with `Storage.append` or
`Storage.replace`.

A sample starts at `BatchSource.sample`, which calls `draw` and then the transforms. In `draw`, the
sampler picks slots and the storage gathers their rows.
"""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor

from rbtool.buffers.base import BaseBuffer, Draw, Rewind, part_or_default
from rbtool.buffers.registry import buffer_options, construct
from rbtool.buffers.samplers.base import RandomSampler, Sampler
from rbtool.buffers.samplers.prioritized import read_update
from rbtool.buffers.samples import Neighbours, annotate
from rbtool.buffers.saving import dump_parts, require_role, restore_saved
from rbtool.buffers.snapshots import Snapshot, is_built_in, restore
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.list import ListStorage
from rbtool.buffers.storages.mapped import SharedRing
from rbtool.buffers.storages.ring import as_slots
from rbtool.buffers.tensors import draw_seed
from rbtool.buffers.writers.base import RoundRobinWriter, Writer
from rbtool.containers import name_time
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.steps import to_dotted_key
from rbtool.errors import InputError, is_from_torchrl
from rbtool.options import CountOrZero, FunctionOrNone, check, checked
from rbtool.transforms.compose import Function

if TYPE_CHECKING:
    from rbtool.data.episode_index import EpisodeIndex


class ReplayBuffer(BaseBuffer):
    """Stores items and samples batches of them. Writes are copies, and so are samples.

    Args:
        storage: Holds the rows. The default is a `ListStorage`, with no size limit unless the
            sampler has a `max_capacity`.
        writer: Picks where a row goes. The default overwrites the oldest.
        sampler: Picks which rows come out. The default draws uniformly.
        batch_size: The size of a sample, where `sample` is given none.
        transform: A transform, any callable, or a list of them, to run on each sample.
        write_transform: The same, to run on each write.
        collate_fn: Makes a batch of what the storage gives, in place of stacking.
        prefetch: How many samples to draw ahead, in a thread.
        pin_memory: Put samples in pinned memory, for a faster copy to the GPU.
        priority_key: The field that a prioritized sampler reads priorities from.
        n_step: Give each sampled step the reward and successor of up to this many steps.
        gamma: The discount for `n_step`, which is 0.99 by default.
        frame_stack: Give each sampled observation as a stack of this many, ending with itself.
        hindsight: A goal environment. Sampled steps get a goal that their episode went on to
            achieve, with the reward that its `compute_reward` gives.
        hindsight_share: The share of the sampled steps that do, which is 0.8 by default.
        seed: Seeds the sampler. With None, samples follow torch's generator.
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
        hindsight: Any = None,
        hindsight_share: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, transform, write_transform, prefetch, pin_memory)
        self.writer: Writer = part_or_default(writer, RoundRobinWriter)
        self.sampler: Sampler = part_or_default(sampler, RandomSampler)
        capacity = getattr(self.sampler, "max_capacity", None)
        self.storage: Storage = part_or_default(storage, partial(ListStorage, capacity))
        self.collate_fn = check("collate_fn", collate_fn, FunctionOrNone)
        self.priority_key = to_dotted_key("priority_key", priority_key)
        self._neighbours = Neighbours.from_options(
            n_step, gamma, frame_stack, hindsight, hindsight_share
        )
        self.hindsight = hindsight
        self._check_combination()
        self._stream_pid: int | None = os.getpid()
        self.writer.register_storage(self.storage)
        if hasattr(self.sampler, "register_storage"):
            self.sampler.register_storage(self.storage)
        if hasattr(self.sampler, "use_priority_key"):
            self.sampler.use_priority_key(self.priority_key)
        elif hasattr(self.sampler, "priority_key"):
            self.sampler.priority_key = self.priority_key
        self.set_seed(draw_seed() if seed is None else seed)
        if seed is None and isinstance(self.sampler, Sampler):
            self.sampler.drop_seed()
        self.has_own_seed = seed is not None
        """Whether it was seeded or loaded. If so, an ensemble's `seed` leaves it alone."""

    def __len__(self) -> int:
        return len(self.storage)

    def __repr__(self) -> str:
        parts = ", ".join(f"{role}={part!r}" for role, part in self.parts.items())
        return f"{type(self).__name__}({parts}, batch_size={self.batch_size})"

    # Writing

    def add(self, data: Any) -> int:
        """Write one item. Return its index, or -1 if the writer did not keep it."""
        return self._transform_and_write(data, False, self._own_writer().add)

    def extend(self, data: Any) -> Tensor:
        """Write a list of items, or a batch along its first dimension. Return their indices."""
        with self._episode_ids.renumbered(data, self) as batch:
            return self._transform_and_write(batch, True, self._own_writer().extend)

    def empty(self) -> None:
        """Drop all rows, and reset every part."""
        with self.paused():
            self.storage.empty()
            self.transform.forget()

    @property
    def write_count(self) -> int:
        """How many rows have been appended since it was last empty, overwritten ones included."""
        return self.storage.ring.appended

    def reserve_episode_ids(self, count: int) -> int:
        """Reserve `count` consecutive episode ids that no row has, and return the first."""
        return self.storage.episodes.reserve_ids(count)

    def last_written(self, count: int) -> Any:
        storage = self.storage
        if storage.is_shared:  # Other processes' rows lie in between.
            return None
        with storage.lock:
            slots = storage.ring.slots_by_age(max(0, len(storage) - count))
            return storage.get(slots) if len(slots) else None

    @property
    def resets(self) -> object:
        return self.storage.resets

    def _set(self, index: Any, data: Any) -> None:
        with self.storage.lock:
            slots = as_slots(index, len(self))
            self._transform_and_write(
                data, slots.ndim > 0, partial(self.storage.__setitem__, slots)
            )

    def _own_writer(self) -> Writer:
        if getattr(self.writer, "storage", self.storage) is not self.storage:
            self.writer.register_storage(self.storage)  # Another buffer has been using it too.
        return self.writer

    # Sampling and reading

    def draw(self, batch_size: int) -> Draw:
        """Let the sampler pick slots, read their rows, and add what it says about them."""
        storage, sampler = self.storage, self.sampler
        with storage.lock:
            if type(storage.ring) is SharedRing and self._stream_pid != os.getpid():
                self._start_random_stream(storage.ring)
            if not is_built_in(type(sampler)) and isinstance(sampler, Sampler):
                sampler.follow_torch()  # It may never call `begin`.
            index, info = sampler.sample(storage, batch_size)
            info = {"index": index, **info}
            if self._neighbours is not None:
                batch = self._read_with_neighbours(self._neighbours, index, info)
            elif (
                is_built_in(type(sampler))  # It draws only filled slots.
                and is_built_in(type(storage))  # It has no `get` of its own.
                and self.collate_fn is None
                and not storage.holds_items
            ):
                batch = storage.get_unchecked(index.numpy())
            else:
                batch = self._read(index)
            ends_pass = getattr(sampler, "ran_out", False)
        annotate(batch, info)
        if "mask" in info:
            name_time(batch)
        return Draw(batch, info, ends_pass)

    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None:
        """Set the priorities of rows, given by index or as a sample that holds `priority_key`.

        With `write_id`, which a sample carries, rows that have been replaced since are left alone.
        """
        if not hasattr(self.sampler, "update_priority"):
            return  # This lets one training loop serve uniform and prioritized buffers.
        self.sampler.update_priority(*read_update(index, priority, write_id, self.priority_key))

    @property
    def is_prioritized(self) -> bool:
        """Whether priority updates have any effect."""
        return hasattr(self.sampler, "update_priority")

    @checked
    def set_seed(self, seed: CountOrZero) -> None:
        with self.paused():
            if hasattr(self.sampler, "set_seed"):
                self.sampler.set_seed(seed)
        self.has_own_seed = True

    def bookmark(self) -> Rewind:
        if not hasattr(self.sampler, "bookmark"):
            return lambda: None
        with self.storage.lock:
            return self.sampler.bookmark()

    def _get(self, index: Any) -> Any:
        return self.storage.read_index(index, lambda slots: self.transform(self._read(slots)))

    def _read(self, index: Any) -> Any:
        rows = self.storage.get(index)
        if self.collate_fn is not None and np.ndim(index):
            return self.collate_fn(rows)
        return self.storage.collate(rows, tuple(np.shape(index)))

    def _read_with_neighbours(
        self, neighbours: Neighbours, index: Any, info: dict[Any, Any]
    ) -> Any:
        """Return rows with what the rest of their episodes adds. New fields go in `info`."""
        slots = as_slots(index, self.storage.ring.length)
        if neighbours.hindsight and slots.ndim > 1:
            raise _no_hindsight_in_slices()
        batch, added = neighbours.gather(self.storage, self._episode_index(), slots, self.sampler)
        info |= added
        return batch if self.collate_fn is None else self.collate_fn(batch)

    def _episode_index(self) -> "EpisodeIndex":
        # A slice sampler may name the fields that tell episodes apart.
        slicing = getattr(self.sampler, "slicing", None)
        return slicing.episodes(self.storage) if slicing else self.storage.episodes.index()

    # Other processes

    def share_memory(self) -> Self:
        """Let other processes that are handed this buffer write and sample it too."""
        self.storage.require_shareable([self.writer, self.sampler])
        if self._neighbours is not None:
            raise InputError(
                "The buffer cannot be shared: n_step and frame_stack, like hindsight, would not "
                "hear of other processes' writes. Leave them out."
            )
        with self.paused():
            self.storage.share_memory()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stream_pid": None}

    def _start_random_stream(self, ring: SharedRing) -> None:
        """Reseed the sampler in a process that was handed the buffer, or all would draw alike."""
        self._stream_pid = os.getpid()
        seeds = [int(self.sampler.rng.integers(2**62)), ring.new_stream()]
        self.sampler.rng = np.random.default_rng(seeds)

    # Saving and loading

    @property
    def parts(self) -> dict[str, Any]:
        parts = {"storage": self.storage, "writer": self.writer, "sampler": self.sampler}
        return parts | self._transform_part()

    def options(self) -> dict[str, Any]:
        """Return the constructor's arguments that are saved with the buffer."""
        options = {"batch_size": self.batch_size, "priority_key": self.priority_key}
        return options | (self._neighbours.options() if self._neighbours else {})

    def dumps(
        self, path: str | os.PathLike[str], *, allow_pickle: bool = False, overwrite: bool = False
    ) -> None:
        """Save to a folder. A save that fails or is killed leaves the previous one whole.

        Args:
            overwrite: Also replace a command's data that this buffer was not loaded from.
        """
        with self.paused():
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
    def from_saved(
        cls, saved: SavedBuffer, types: Iterable[type], given: Mapping[str, Any]
    ) -> Self:
        """Build and fill the buffer that an open save describes, but for the `given` options."""
        require_role(saved, "storage")
        buffer = construct(cls, ReplayBuffer, **buffer_options(saved, given))
        buffer._load_saved(saved, types)
        if given.get("seed") is not None:
            buffer.set_seed(given["seed"])
        return buffer

    def _snapshot(self) -> Snapshot:
        with self.paused():
            return Snapshot.take(self.parts)

    def _load_snapshot(self, snapshot: Snapshot) -> None:
        with self.paused():
            restore(self.parts, snapshot)
        self.has_own_seed = True

    def _load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None:
        with self.paused():
            restore_saved(self.parts, saved, types)
        self.metadata, self.has_own_seed = copy.deepcopy(saved.metadata), True

    def _check_combination(self) -> None:
        """Refuse parts and options that make no sense together."""
        storage, writer, sampler = self.storage, self.writer, self.sampler
        for role, part in self.parts.items():
            if is_from_torchrl(part):
                raise InputError(
                    f"The {role} {type(part).__name__} is TorchRL's, and works only in its "
                    "buffers. Import it from rbtool; docs/porting.md has the names."
                )
        require_storage(storage)
        _require_methods("writer", writer, ("register_storage", "add", "extend"))
        _require_methods("sampler", sampler, ("sample",))
        if getattr(sampler, "drop_last", False) and self.batch_size is None:
            raise InputError("drop_last needs to know what a short batch is. Pass batch_size too.")
        if self.hindsight is not None:
            if getattr(sampler, "needs_episodes", False):
                raise _no_hindsight_in_slices()
            if not hasattr(sampler, "rng"):
                raise InputError("hindsight draws from the sampler's rng. Subclass rbtool.Sampler.")

        if self._neighbours is not None:
            needs_episodes = str(self._neighbours)
        elif getattr(sampler, "needs_episodes", False):
            needs_episodes = type(sampler).__name__
        elif storage.framing.store_once:
            needs_episodes = "storing each observation once"
        else:
            return
        if not getattr(writer, "keeps_episodes", True):
            raise InputError(
                f"{type(writer).__name__} picks single rows out of their episodes, which "
                f"{needs_episodes} needs whole. Use the round-robin writer, or rank whole "
                "trajectories as items and sample those singly."
            )


def _no_hindsight_in_slices() -> InputError:
    return InputError(
        "hindsight gives each step a goal of its own, so the steps of a slice would not follow "
        "from one another. Sample single steps, with n_step or frame_stack if you need more."
    )


def require_storage(storage: object) -> None:
    if not isinstance(storage, Storage):
        raise InputError(
            f"storage must be an instance of a subclass of rbtool.Storage, not {storage!r}."
        )


def _require_methods(role: str, part: object, methods: Sequence[str]) -> None:
    if isinstance(part, type) or not all(hasattr(part, method) for method in methods):
        raise InputError(f"{role} must be an object with {', '.join(methods)}, not {part!r}.")
