"""The replay buffer whose rows are in Ray actors."""

import copy
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.base import BaseBuffer, Draw, Rewind, part_or_default
from rbtool.buffers.registry import buffer_options, construct, storage_like
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.rows import Rows
from rbtool.buffers.samplers.base import RandomSampler, Sampler
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler, flat_update, read_update
from rbtool.buffers.saving import prepare_dump, require_role, saved_parts
from rbtool.buffers.snapshots import Snapshot, all_or_nothing, restore
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.ring import require_slot_for_each
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.tensors import draw_seed, to_host
from rbtool.buffers.writers.base import RoundRobinWriter, Writer
from rbtool.data.damage import blaming
from rbtool.data.disk.manifest import Manifest
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.locks import give_lock
from rbtool.data.steps import Array, to_dotted_key
from rbtool.distributed.actors import Shards
from rbtool.distributed.draining import Drain
from rbtool.distributed.drawing import Drawer
from rbtool.distributed.indices import by_shard
from rbtool.distributed.loading import Dealing, Loaded, learner_parts
from rbtool.distributed.recipe import Recipe
from rbtool.distributed.remote_configs import RemoteConfigs
from rbtool.distributed.saving import CommitMark, gather
from rbtool.distributed.view import StorageView
from rbtool.distributed.writing import WriteHandle, router_for
from rbtool.errors import InputError, require_count
from rbtool.transforms.compose import Compose, Function


class RemoteReplayBuffer(BaseBuffer):
    """A replay buffer spread over Ray actors, and sampled as if it were one.

    Each episode stays on one shard. Pickling gives a handle to the same rows, for other Ray tasks.
    The options that are not listed here are those of `ReplayBuffer`.

    Args:
        num_shards: How many actors hold the rows.
        address: The Ray cluster to join. By default the one that this process is connected to,
            or else a new local instance.
        remote_configs: Ray's actor options for all shards, or a list with those of each.
        storage: Each shard gets an empty copy, with an equal share of its `max_size`. By default
            a `LazyTensorStorage` with no size limit.
    """

    collate_fn = None
    _drawing: Any
    _mark: CommitMark | None

    def __init__(
        self,
        *,
        num_shards: int = 1,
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
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, transform, write_transform, prefetch, pin_memory)
        require_count("num_shards", num_shards)
        require_count("seed", 0 if seed is None else seed, minimum=0)
        self.num_shards = int(num_shards)
        self.priority_key = to_dotted_key("priority_key", priority_key)
        self.writer: Writer = part_or_default(writer, RoundRobinWriter)
        self.sampler: Sampler = part_or_default(sampler, RandomSampler)
        storage = part_or_default(storage, LazyTensorStorage)
        options: dict[str, Any] = {"batch_size": batch_size, "priority_key": self.priority_key}
        options |= {"n_step": n_step, "gamma": gamma, "frame_stack": frame_stack}
        self._recipe = Recipe(
            self._shard_class(), storage, self.writer, self.sampler, options, self.num_shards
        )
        self._recipe.check()
        self._options = self._recipe.build(0).options()  # Refuses bad ones before Ray starts.
        if isinstance(self.sampler, PrioritizedSampler):
            self.sampler.use_priority_key(self.priority_key)
        self.sampler.set_seed(draw_seed() if seed is None else int(seed))
        self._reset_count = 0
        self._attach(Shards.start(self._recipe, address, remote_configs))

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
        """End the shards, and with them the rows. Closing a pickled handle ends only that."""
        with self.paused():
            self._shards.close()

    @property
    def shard_lengths(self) -> list[int | None]:
        """How many rows each shard holds, or None for one that is lost."""
        lengths = {shard: status.length for shard, status in self.storage.statuses().items()}
        return [lengths.get(shard) for shard in range(self.num_shards)]

    @property
    def write_count(self) -> int:
        """How many rows the surviving shards have been given since they were emptied or loaded."""
        return sum(status.written for status in self.storage.statuses().values())

    @property
    def is_prioritized(self) -> bool:
        """Whether priority updates have any effect."""
        return isinstance(self.sampler, PrioritizedSampler)

    @property
    def parts(self) -> dict[str, Any]:
        """The storage among them is the empty one that the shards have copies of."""
        return self._recipe.parts | self._transform_part()

    def options(self) -> dict[str, Any]:
        """The constructor's arguments that are saved with the buffer."""
        return self._options | {"batch_size": self.batch_size}

    # Writing

    def add(self, data: Any) -> int:
        """Write one item. Returns its index, or -1 if the writer did not keep it."""
        return int(self._writing.append(self._encode(data, batched=False))[0])

    def extend(self, data: Any) -> Tensor:
        """Write a list of items, or a batch along its first dimension. Returns their indices."""
        data = list(data) if type(data) is range else data
        with self._episode_ids.renumbered(data, self) as batch:
            return torch.from_numpy(self._transform_and_write(batch, True, self._send))

    def reserve_episode_ids(self, count: int) -> int:
        """Reserve `count` consecutive episode ids that no row has, and return the first."""
        self._writing.avoid_ids_below(self._unused_episode_id())
        return self._writing.reserve_episode_ids(count)

    def write_handle(self, number: int) -> WriteHandle:
        """A new writer, for a collector's worker to reach the shards without this process."""
        require_count("number", number, minimum=0)
        if self.transform.has_inverse:
            raise InputError(
                "The buffer has write transforms, whose state must be in one process. Write "
                "through extend, or give the collector those transforms."
            )
        shards = self._shards.silent_copy()
        handle = WriteHandle.for_worker(shards, self.sampler, number, self._unused_episode_id())
        self._handles.add(handle)
        return handle

    def insert_transform(self, index: int, transform: Function, *, invert: bool = False) -> Self:
        is_bypassed = not all(handle.is_retired for handle in self._handles)
        if is_bypassed and (invert or Compose(transform).has_inverse):
            raise InputError(
                "A collector's workers write straight to the shards, and would skip this write "
                "transform. Add it before making the collector."
            )
        return super().insert_transform(index, transform, invert=invert)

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
        is_one = self.num_shards == 1
        owners, slots = (np.zeros(len(index), int), index) if is_one else self.storage.locate(index)
        arguments = {
            shard: (slots[own], values[own], None if ids is None else ids[own])
            for shard, own in by_shard(owners).items()
        }
        self._writing.spread_highest(self._shards.ask("update_priority", arguments).values())

    def empty(self) -> None:
        """Drop all rows, and reset every part."""
        with self.paused(), self._drawing:
            self._shards.ask_all("empty")
            self._reset_count += 1
            self._writing.restart(router_for(self.sampler))
            self.sampler.on_reset()
            self.transform.forget()

    # Sampling

    def draw(self, batch_size: int) -> Draw:
        with self._drawing:
            return self._drawer.draw(batch_size)

    def set_seed(self, seed: int) -> None:
        require_count("seed", seed, minimum=0)
        with self.paused():
            self.sampler.set_seed(int(seed))

    # Saving

    def dumps(
        self, path: str | os.PathLike[str], *, allow_pickle: bool = False, overwrite: bool = False
    ) -> None:
        """Save to a folder of this machine, as one ordinary buffer. Writes may go on meanwhile."""
        with FolderWriter(Path(path).expanduser()) as folder:
            notes = prepare_dump(self.parts, folder, self.metadata, overwrite)
            self.commit(folder, self.parts, self._notes() | notes, allow_pickle)

    save = dump = dumps

    # For rbtool's own jobs

    def commit(
        self,
        folder: FolderWriter,
        parts: Mapping[str, Any],
        notes: Mapping[str, Any],
        allow_pickle: bool = False,
    ) -> Manifest:
        """As `dumps`, to a folder that is already held."""
        details: dict[str, Any] = {
            "metadata": self.metadata,
            "buffer_options": self.options(),
            "notes": {**notes, "num_shards": self.num_shards},
            "allow_pickle": allow_pickle,
        }
        with self.paused(), self._drawing:
            state = self._mark, parts, self._drawer.pass_began
            manifest, self._mark = gather(
                self._shards, self._recipe, lambda it: it.commit(folder, *state, **details)
            )
        return manifest

    def drain(self, next_episode_id: int) -> Drain:
        """A way to move a collector's rows to a save whose ids are below `next_episode_id`."""
        self._writing.avoid_ids_below(next_episode_id)
        self.reserve_episode_ids(0)
        return Drain(self._shards, self.reserve_episode_ids)

    def __getstate__(self) -> dict[str, Any]:
        own = ("storage", "_writing", "_drawer", "_drawing", "_mark", "_handles")
        state = {name: value for name, value in super().__getstate__().items() if name not in own}
        return state | {"turn": self._writing.turn}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(self._shards, vars(self).pop("turn"))
        # Or every task that is handed the buffer would draw the same samples.
        self.sampler.rng = np.random.default_rng()
        if isinstance(self.sampler, PassSampler):
            self.sampler.on_reset()

    def _shard_class(self) -> Callable[..., ReplayBuffer]:
        return ReplayBuffer

    def _attach(self, shards: Shards, turn: int = 0) -> None:
        self._shards = shards
        self.storage = StorageView(shards, self._recipe.storage.max_size)
        self._writing = WriteHandle(shards, self.sampler, turn)
        self._handles = weakref.WeakSet[WriteHandle]()
        self._drawer = Drawer(shards, self.sampler)
        self._mark = None
        give_lock(self, "_drawing")

    def _unused_episode_id(self) -> int:
        return max(status.next_episode_id for status in self.storage.statuses().values())

    def _send(self, batch: Any) -> Array:
        return self._writing.append(self._writing.encode(batch, batched=True))

    def _encode(self, data: Any, batched: bool) -> Rows:
        rows: Rows = self._transform_and_write(
            data, batched, lambda one: self._writing.encode(one, batched)
        )
        return rows

    def _get(self, index: Any) -> Any:
        return self.storage.read_index(index, self.transform)

    def _set(self, index: Any, data: Any) -> None:
        owners, slots = self.storage.locate(index)
        rows = self._encode(data, batched=slots.ndim > 0)
        require_slot_for_each(slots, rows.count)
        self._writing.assign(rows, owners.reshape(-1), slots.reshape(-1))
        self.storage.require_surviving(owners)

    def _snapshot(self) -> Snapshot:
        with self.paused(), self._drawing:
            began = self._drawer.pass_began
            return gather(self._shards, self._recipe, lambda it: it.snapshot(self.parts, began))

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

    def _load_saved(self, saved: SavedBuffer, types: Iterable[type]) -> None:
        require_role(saved, "storage")
        manifest = saved.manifest
        snapshot = Snapshot(saved_parts(saved), saved.columns, saved.verify)
        with blaming(saved.path):
            loaded = self._load_snapshot(
                snapshot, types, manifest.episodic, manifest.next_episode_id
            )
        self.metadata = copy.deepcopy(saved.metadata)
        if self._recipe.only_appends:
            self._mark = CommitMark(manifest.commit, loaded.owners, loaded.rings)

    def _load_snapshot(
        self,
        snapshot: Snapshot,
        types: Iterable[type] = (),
        episodic: bool = True,
        next_id: int = 0,
    ) -> Loaded:
        dealing = Dealing(self._shards, self._recipe, snapshot, types)
        here = {"sampler": self.sampler} | self._transform_part()
        with self.paused(), self._drawing, all_or_nothing(here):
            self.sampler.on_reset()
            restore(here, Snapshot(learner_parts(snapshot.parts)))
            loaded = dealing.run(episodic, next_id)
            self._reset_count += 1
            self._writing.restart(loaded.router)
            self._drawer.pass_began = {k: ring.appended for k, ring in loaded.rings.items()}
            if isinstance(self.sampler, PassSampler) and loaded.pending is not None:
                self.sampler.pending = loaded.pending
        return loaded

    @property
    def resets(self) -> object:
        return self._reset_count

    def bookmark(self) -> Rewind:
        with self._drawing:
            return self._drawer.bookmark()
