"""`RemoteReplayBuffer`, whose rows are in Ray actors, and the view of those as one storage."""

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.base import BaseBuffer, Draw, Rewind, part_or_default
from rbtool.buffers.registry import buffer_options, construct, storage_like
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.samplers.base import RandomSampler, Sampler
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler, flat_update, read_update
from rbtool.buffers.saving import prepare_dump, require_role, saved_parts
from rbtool.buffers.snapshots import Parts, Snapshot, all_or_nothing, restore
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.ring import as_key, as_slots, require_slot_for_each
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.tensors import draw_seed, to_host
from rbtool.buffers.trees import Tree
from rbtool.buffers.writers.base import RoundRobinWriter, Writer
from rbtool.data.damage import blaming
from rbtool.data.disk.manifest import Manifest
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.locks import give_lock
from rbtool.data.steps import Array, Key, Steps, dotted, to_dotted_key
from rbtool.distributed.actors import ShardActors
from rbtool.distributed.cluster import RemoteConfigs
from rbtool.distributed.sampler import ShardedSampler
from rbtool.distributed.saving import CommitMark, ShardDrain, ShardedLoad, ShardedSave
from rbtool.distributed.shard import (
    INDEX_SPAN,
    ShardRecipe,
    ShardStatus,
    by_shard,
    from_index,
    interleave,
    to_index,
)
from rbtool.distributed.writer import WriteHandle
from rbtool.errors import InputError, nearest
from rbtool.options import Count, CountOrZero, checked
from rbtool.transforms.compose import Compose, Function

Result = TypeVar("Result")


class RemoteReplayBuffer(BaseBuffer):
    """A replay buffer that is spread over Ray actors, and sampled as if it were one.

    Each episode stays on one shard. Pickling gives a handle to the same rows, for other Ray tasks.
    The options that are not listed here are those of `ReplayBuffer`.

    Args:
        num_shards: How many actors hold the rows.
        address: The Ray cluster to join. The default is the one that this process is connected
            to, or else a new local instance.
        remote_configs: Ray's actor options for all shards, or a list with those of each.
        storage: Each shard gets an empty copy, with an equal share of its `max_size`. The default
            is a `LazyTensorStorage` with no size limit, unless the sampler has a `max_capacity`.
    """

    collate_fn = None
    _drawing: Any

    @checked
    def __init__(
        self,
        *,
        num_shards: Count = 1,
        address: str | None = None,
        remote_configs: RemoteConfigs = None,
        storage: Storage | None = None,
        writer: Writer | None = None,
        sampler: Sampler | None = None,
        batch_size: int | None = None,
        transform: Function | Sequence[Function] | None = None,
        write_transform: Function | Sequence[Function] | None = None,
        prefetch: int | None = None,
        pin_memory: bool = False,
        priority_key: str | Sequence[str] = "td_error",
        n_step: int | None = None,
        gamma: float | None = None,
        frame_stack: int | None = None,
        hindsight: Any = None,
        hindsight_share: float | None = None,
        seed: CountOrZero | None = None,
    ) -> None:
        super().__init__(batch_size, transform, write_transform, prefetch, pin_memory)
        self.num_shards, self.priority_key = num_shards, to_dotted_key("priority_key", priority_key)
        self.writer: Writer = part_or_default(writer, RoundRobinWriter)
        self.sampler: Sampler = part_or_default(sampler, RandomSampler)
        capacity = getattr(self.sampler, "max_capacity", None)
        storage = part_or_default(storage, partial(LazyTensorStorage, capacity))
        parts = {"storage": storage, "writer": self.writer, "sampler": self.sampler}
        options: dict[str, Any] = {"batch_size": batch_size, "priority_key": self.priority_key}
        options |= {"n_step": n_step, "gamma": gamma, "frame_stack": frame_stack}
        options |= {"hindsight": hindsight, "hindsight_share": hindsight_share}
        self.hindsight = hindsight
        self._recipe = ShardRecipe(self._shard_class(), parts, options, num_shards)
        self._recipe.require_shardable()
        self._options = self._recipe.build(0).options()  # This refuses bad ones before Ray starts.
        if isinstance(self.sampler, PrioritizedSampler):
            self.sampler.use_priority_key(self.priority_key)
        self.sampler.set_seed(draw_seed() if seed is None else seed)
        self._resets = 0
        self._shards = ShardActors.start(self._recipe, address, remote_configs)
        self._attach(turn=0)
        if seed is None:
            self.sampler.drop_seed()

    def _shard_class(self) -> Callable[..., ReplayBuffer]:
        """Return what makes each shard's buffer. A subclass may give its shards more to do."""
        return ReplayBuffer

    def _attach(self, turn: int) -> None:
        """Make the members that each process has for itself, and that a pickle leaves out."""
        self.storage = ShardedStorage(self._shards, self._recipe.parts["storage"].max_size)
        self._writing = WriteHandle(self._shards, self.sampler, turn)
        self._sampling = ShardedSampler(self._shards, self.sampler)
        self._worker_handles = weakref.WeakSet[WriteHandle]()
        self._mark: CommitMark | None = None
        give_lock(self, "_drawing")

    def __len__(self) -> int:
        return len(self.storage)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(num_shards={self.num_shards}, "
            f"max_size={self.storage.max_size}, sampler={self.sampler!r}, "
            f"batch_size={self.batch_size})"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the shards, and with them the rows. Closing a pickled handle ends only the handle."""
        with self.paused():
            self._shards.close()

    @property
    def shard_lengths(self) -> list[int | None]:
        """How many rows each shard holds, or None for one that is lost."""
        lengths = {shard: status.length for shard, status in self.storage.statuses().items()}
        return [lengths.get(shard) for shard in range(self.num_shards)]

    # Writing

    def add(self, data: Any) -> int:
        """Write one item. Return its index, or -1 if the writer did not keep it."""
        return int(self._transform_and_write(data, False, partial(self._append, False))[0])

    def extend(self, data: Any) -> Tensor:
        """Write a list of items, or a batch along its first dimension. Return their indices."""
        with self._episode_ids.renumbered(data, self) as batch:
            index = self._transform_and_write(batch, True, partial(self._append, True))
        return torch.from_numpy(index)

    def empty(self) -> None:
        """Drop all rows, and reset every part."""
        with self.paused(), self._drawing:
            self._shards.ask_all("empty")
            self._resets += 1
            self._writing.restart()
            self.sampler.on_reset()
            self.transform.forget()

    @property
    def write_count(self) -> int:
        """How many rows the surviving shards have been given since they were emptied or loaded."""
        return sum(status.written for status in self.storage.statuses().values())

    @property
    def resets(self) -> object:
        return self._resets

    def reserve_episode_ids(self, count: int) -> int:
        """Reserve `count` consecutive episode ids that no row has, and return the first."""
        return self._writing.reserve_episode_ids(count)

    @checked
    def write_handle(self, number: CountOrZero) -> WriteHandle:
        """Return a new writer, with which a collector's worker reaches the shards directly."""
        if self.transform.has_inverse:
            raise InputError(
                "The buffer has write transforms, whose state must be in one process. Write "
                "through extend, or give the collector those transforms."
            )
        handle = WriteHandle.for_worker(self._shards, self.sampler, number)
        self._worker_handles.add(handle)
        return handle

    def insert_transform(self, index: int, transform: Function, *, invert: bool = False) -> Self:
        is_bypassed = not all(handle.is_retired for handle in self._worker_handles)
        if is_bypassed and (invert or Compose(transform).has_inverse):
            raise InputError(
                "A collector's workers write straight to the shards, and would skip this write "
                "transform. Add it before making the collector."
            )
        return super().insert_transform(index, transform, invert=invert)

    def _append(self, batched: bool, data: Any) -> Array:
        return self._writing.append(self._writing.encode(data, batched))

    def _set(self, index: Any, data: Any) -> None:
        owners, slots = self.storage.locate(index)

        def assign(transformed: Any) -> None:
            rows = self._writing.encode(transformed, batched=slots.ndim > 0)
            require_slot_for_each(slots, rows.count)
            self._writing.assign(rows, owners.reshape(-1), slots.reshape(-1))

        self._transform_and_write(data, slots.ndim > 0, assign)
        self.storage.require_surviving(owners)

    # Sampling and reading

    def draw(self, batch_size: int) -> Draw:
        with self._drawing:
            return self._sampling.draw(batch_size)

    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None:
        """Set the priorities of rows, given by index or as a sample that holds `priority_key`.

        Rows of a lost shard are left alone, and with `write_id` so are those replaced since.
        """
        if not isinstance(sampler := self.sampler, PrioritizedSampler):
            return
        index, priority, ids = read_update(index, priority, write_id, self.priority_key)
        ids = None if ids is None else to_host(ids)
        index, values, ids = flat_update(
            to_host(index), to_host(priority), ids, sampler.reduction, sampler.needs_episodes
        )
        if ids is not None:  # A slice's padding has the id -1.
            index, values, ids = index[ids >= 0], values[ids >= 0], ids[ids >= 0]
        if not len(index):
            return
        sampler.require_usable(values, "A priority")
        # A single shard reads the index itself, which saves a round trip.
        is_one = self.num_shards == 1
        owners, slots = (np.zeros(len(index), int), index) if is_one else self.storage.locate(index)
        arguments = {
            shard: (slots[own], values[own], None if ids is None else ids[own])
            for shard, own in by_shard(owners).items()
        }
        self._writing.spread_highest(self._shards.ask("update_priority", arguments).values())

    @property
    def is_prioritized(self) -> bool:
        """Whether priority updates have any effect."""
        return isinstance(self.sampler, PrioritizedSampler)

    @checked
    def set_seed(self, seed: CountOrZero) -> None:
        with self.paused():
            self.sampler.set_seed(seed)

    def bookmark(self) -> Rewind:
        with self._drawing:
            return self._sampling.bookmark()

    def _get(self, index: Any) -> Any:
        return self.storage.read_index(index, self.transform)

    # Other processes

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"turn": self._writing.router.turn}
        for name in ("storage", "_writing", "_sampling", "_worker_handles", "_mark", "_drawing"):
            del state[name]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(vars(self).pop("turn"))
        # Otherwise every task that is handed the buffer would draw the same samples.
        self.sampler.rng = np.random.default_rng()
        if isinstance(self.sampler, PassSampler):
            self.sampler.on_reset()

    # Saving and loading

    @property
    def parts(self) -> dict[str, Any]:
        """The parts by role. The storage is the empty one that the shards have copies of."""
        return self._recipe.parts | self._transform_part()

    def options(self) -> dict[str, Any]:
        """Return the constructor's arguments that are saved with the buffer."""
        return self._options | {"batch_size": self.batch_size}

    def dumps(
        self, path: str | os.PathLike[str], *, allow_pickle: bool = False, overwrite: bool = False
    ) -> None:
        """Save to a folder of this machine, as one ordinary buffer. Writes may go on meanwhile."""
        with FolderWriter(Path(path).expanduser()) as folder:
            notes = prepare_dump(self.parts, folder, self.metadata, overwrite)
            self.commit(folder, self.parts, self._notes() | notes, allow_pickle)

    save = dump = dumps

    def commit(
        self,
        folder: FolderWriter,
        parts: Parts,
        notes: Mapping[str, Any],
        allow_pickle: bool = False,
    ) -> Manifest:
        """Save these parts and the rows to a folder that the caller already holds."""

        def commit(save: ShardedSave) -> Manifest:
            options = {"metadata": self.metadata, "allow_pickle": allow_pickle}
            manifest, self._mark = save.commit(folder, self._mark, self.options(), notes, **options)
            return manifest

        return self._run_save(parts, commit)

    def drain(self, next_episode_id: int) -> ShardDrain:
        """Return a way to move a collector's rows to a save whose ids are below this one."""
        self._shards.ask_all("avoid_ids_below", next_episode_id)
        return ShardDrain(self._shards, self.reserve_episode_ids)

    @classmethod
    def from_saved(
        cls, saved: SavedBuffer, types: Iterable[type], given: Mapping[str, Any]
    ) -> Self:
        require_role(saved, "storage")
        options = {"num_shards": saved.manifest.buffer.get("num_shards", 1)}
        options |= buffer_options(saved, given)
        if given.get("storage") is None and options["storage"].holds_items:
            options["storage"] = storage_like(saved, options["storage"].max_size)
        buffer = construct(cls, RemoteReplayBuffer, **options)
        try:
            buffer._load_saved(saved, types)
        except BaseException:
            buffer.close()
            raise
        if given.get("seed") is not None:
            buffer.set_seed(given["seed"])
        return buffer

    def _snapshot(self) -> Snapshot:
        return self._run_save(self.parts, ShardedSave.snapshot)

    def _run_save(self, parts: Parts, use: Callable[[ShardedSave], Result]) -> Result:
        with self.paused(), self._drawing:
            shards, began = self._shards, self._sampling.pass_began
            return shards.run_transfer(lambda name: use(ShardedSave(shards, name, parts, began)))

    def _load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None:
        require_role(saved, "storage")
        snapshot = Snapshot(saved_parts(saved), saved.columns, saved.verify)
        saved.verify(rows=False)
        with blaming(saved.path):
            self._load_snapshot(snapshot, types, saved.manifest)
        self.metadata = copy.deepcopy(saved.metadata)

    def _load_snapshot(
        self, snapshot: Snapshot, types: Iterable[type] = (), manifest: Manifest | None = None
    ) -> None:
        load = ShardedLoad(self._shards, self.sampler, snapshot, types)
        local_parts = {"sampler": self.sampler} | self._transform_part()
        with self.paused(), self._drawing, all_or_nothing(local_parts):
            self.sampler.on_reset()
            restore(local_parts, _without_state_of_rows(snapshot))
            load.run(manifest)
            self._resets += 1
            self._writing.restart(load.router.turn)
            self._sampling.pass_began = {k: ring.appended for k, ring in load.rings.items()}
            if manifest is not None and self._recipe.only_appends:
                self._mark = CommitMark(manifest.commit, load.owners, load.rings)


def _without_state_of_rows(snapshot: Snapshot) -> Snapshot:
    """Return the parts' state, less the sampler's entries that follow the rows to their shards."""
    parts = dict(snapshot.parts)
    if sampler := parts.get("sampler"):
        state = {k: v for k, v in sampler["state"].items() if not k.startswith(("rows.", "slots."))}
        parts["sampler"] = sampler | {"state": state}
    return Snapshot(parts)


class ShardedStorage:
    """Reads the shards' rows as those of one storage.

    It takes the indices that writes and samples give, and positions counted shard after shard.
    """

    holds_items = False

    def __init__(self, shards: ShardActors, max_size: int | None) -> None:
        self._shards, self.max_size = shards, max_size

    def __len__(self) -> int:
        return sum(status.length for status in self.statuses().values())

    def __repr__(self) -> str:
        return f"ShardedStorage({len(self._shards)} shards, max_size={self.max_size})"

    def __getitem__(self, index: Any) -> Any:
        return self.read_index(index, lambda rows: rows)

    def statuses(self) -> dict[int, ShardStatus]:
        return self._shards.ask_all("status")

    def row_bytes(self) -> int:
        return max(status.held_row_bytes for status in self.statuses().values())

    def get(self, index: Any) -> Any:
        """Return copies of filled rows, of the kind that was written, in the index's shape."""
        tree, leaves, shape = self._read(index, ())
        return tree.build(leaves, shape)

    def read_index(self, index: Any, change: Callable[[Any], Any]) -> Any:
        """Return the field or the rows that an index means, with rows passed through `change`."""
        if (key := as_key(index)) is not None:
            tree, leaves, shape = self._read(slice(None), key)
            if (part := tree.find(key)) is None:
                known = map(dotted, self._read(slice(1), ())[1])
                raise KeyError(f"The rows have no '{dotted(key)}'. {nearest(dotted(key), known)}")
            return part.build(leaves, shape)
        index, *inner = index if isinstance(index, tuple) else (index,)
        tree, leaves, shape = self._read(index, ())
        rows = change(tree.build(leaves, shape))
        return rows[(slice(None),) * len(shape) + tuple(inner)] if inner else rows

    def locate(self, index: Any) -> tuple[Array, Array]:
        """Return the shard and the slot of each row, in the index's shape."""
        count, given = len(self._shards), to_host(index)
        names_shard = np.zeros(given.shape, bool)
        if given.dtype.kind in "iu" and count > 1:
            names_shard = given.astype(np.int64) >= INDEX_SPAN
            if names_shard.all():
                return from_index(given.astype(np.int64), count)
        lengths = np.zeros(count, np.int64)
        for shard, status in self.statuses().items():
            lengths[shard] = status.length
        ends, is_mixed = np.cumsum(lengths), names_shard.any()
        positions = as_slots(np.where(names_shard, 0, given) if is_mixed else index, int(ends[-1]))
        owners = np.searchsorted(ends, positions, side="right")
        found = to_index(owners, positions - (ends - lengths)[owners], count)
        found = np.where(names_shard, given, found) if is_mixed else np.asarray(found)
        return from_index(found, count)

    def require_surviving(self, owners: Array) -> None:
        if lost := self._shards.lost.intersection(np.unique(owners).tolist()):
            raise IndexError(f"Some of those rows were on shard {min(lost)}, which is lost.")

    def _read(self, index: Any, root: Key) -> tuple[Tree, Steps, tuple[int, ...]]:
        """Return the rows' structure, their fields under `root`, and the index's shape."""
        while True:
            lost, (owners, slots) = self._shards.lost, self.locate(index)
            self.require_surviving(owners)
            places = by_shard(owners.reshape(-1)) or {self._filled_shard(): slots.reshape(-1)}
            arguments = {k: (slots.reshape(-1)[own], root) for k, own in places.items()}
            replies = list(self._shards.ask("read", arguments).values())
            if lost == self._shards.lost:  # A loss shifts the positions.
                break
        leaves = interleave([part for _, part in replies], np.concatenate(list(places.values())))
        shaped = {key: v.reshape((*slots.shape, *v.shape[1:])) for key, v in leaves.items()}
        return replies[0][0], shaped, slots.shape

    def _filled_shard(self) -> int:
        for shard, status in self.statuses().items():
            if status.length:
                return shard
        raise IndexError("The storage has no rows yet.")
