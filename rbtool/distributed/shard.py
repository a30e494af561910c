"""A shard: an ordinary buffer that holds some of a remote buffer's episodes, and serves requests.

Nothing here knows of Ray. The sections cover what a shard is made of, what it is sent and sends
back, and the shard itself.
"""

import copy
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rbtool.buffers.replay_buffer import ReplayBuffer, require_storage
from rbtool.buffers.rows import Rows, batch_rows, matches, reconcile
from rbtool.buffers.samplers.base import Mass
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.snapshots import describe_parts, is_built_in
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.columns import row_bytes
from rbtool.buffers.storages.ring import Ring, as_slots
from rbtool.buffers.tensors import CPU, to_host
from rbtool.buffers.trees import Tree, describe
from rbtool.buffers.writers.base import RoundRobinWriter
from rbtool.collectors.episodes import StepTally
from rbtool.data.episodes import id_after
from rbtool.data.limits import grown
from rbtool.data.steps import (
    EPISODE_ID,
    Array,
    Key,
    Layout,
    Steps,
    concatenate,
    count_rows,
    is_under,
    take_rows,
)
from rbtool.errors import InputError, JobError

INDEX_SPAN = 10**12
"""With several shards, slot n of shard s has the index (s + 1) * INDEX_SPAN + n."""

_IDS_APART = 2**32
"""The room that is left for the episode ids that a lost shard may have handed out."""
_CALLERS_REMEMBERED = 10_000
_ONLY_READ = ("status", "mass", "draw", "candidates", "draw_lined_up", "read")


@dataclass(frozen=True)
class ShardRecipe:
    """What each shard's buffer is made of. The parts stay empty, and each shard copies them."""

    make: Callable[..., ReplayBuffer]
    parts: dict[str, Any]
    options: dict[str, Any]
    num_shards: int

    @property
    def only_appends(self) -> bool:
        return type(self.parts["writer"]) is RoundRobinWriter

    def build(self, shard: int) -> ReplayBuffer:
        """Return an empty buffer with that shard's share of `max_size`."""
        parts = copy.deepcopy(self.parts)
        if (storage := parts["storage"]).max_size is not None:
            share = len(range(shard, storage.max_size, self.num_shards))
            storage.max_size = storage.ring.max_size = share
        return self.make(**parts, **self.options, seed=0)

    def require_shardable(self) -> None:
        storage = self.parts["storage"]
        _require_shardable_storage(storage, self.num_shards)
        for role in ("writer", "sampler"):
            part = self.parts[role]
            if not is_built_in(type(part)) or part.role != role:  # type: ignore[arg-type]
                raise InputError(
                    f"The {role} {type(part).__name__} cannot be sharded, since only the built-in "
                    "ones say how to divide their work. Use one of those, or a local buffer."
                )
            if part.storage is not None:
                raise InputError(
                    f"This {type(part).__name__} already serves a storage. Make a new one."
                )
        sampler = self.parts["sampler"]
        if not (hasattr(sampler, "mass") or isinstance(sampler, PassSampler)):
            raise InputError(
                f"{type(sampler).__name__} cannot be sharded, since it has no `mass` by which to "
                "divide a sample. Use another sampler, or a local buffer."
            )
        capacity = getattr(sampler, "max_capacity", None)
        if capacity and capacity < (storage.max_size or 0):
            raise InputError(
                f"max_capacity is {capacity:,}, which is less than the shards may hold. Leave it "
                "out."
            )
        if self.num_shards > 1 and not self.only_appends:
            raise InputError(
                f"{type(self.parts['writer']).__name__} would keep each shard's top rows, not the "
                "top rows overall. Use one shard, or the round-robin writer."
            )


def _require_shardable_storage(storage: Storage, num_shards: int) -> None:
    require_storage(storage)
    name = type(storage).__name__
    if storage.holds_items or not storage.sees_all_changes:
        raise InputError(
            f"A {name} cannot be sharded: each shard allocates its own array for each field. "
            "Use a lazy tensor, memmap or compressed storage."
        )
    if len(storage) or storage.is_shared:
        raise InputError(
            f"This {name} holds rows, and each shard starts with an empty copy. Make a new one, "
            "and write the rows to the remote buffer."
        )
    if storage.device not in (None, CPU):
        raise InputError(
            f"Shards keep their rows on the CPU, not on {storage.device}. Use a storage on the "
            "CPU, and move the samples."
        )
    state = describe_parts({"storage": storage})["storage"]["state"]
    if any(entry.startswith("extra.") for entry in state):
        raise InputError(
            f"{name} has a state_dict of its own, which a save could not join across shards. "
            "Use another storage, or a local buffer."
        )
    if (storage.max_size or num_shards) < num_shards:
        raise InputError(
            f"max_size is {storage.max_size}, which leaves some of the {num_shards} shards no "
            "row. Raise it, or use fewer shards."
        )


# What a shard is sent, and sends back


class RowFormat(NamedTuple):
    """The structure and the fields of a row, which the first write fixes for all shards."""

    tree: Tree
    layout: Layout


class Receipt(NamedTuple):
    """How much a worker has written. Shards keep it, since the worker may die before it reports."""

    writer: str
    before: StepTally = StepTally()
    """What the worker had written to all shards before this write."""
    taken: StepTally = StepTally()
    """What one shard has taken of this write."""


class ShardStatus(NamedTuple):
    length: int
    written: int
    held_row_bytes: int
    """The size of a row as the shard holds it, which may be compressed."""
    row_bytes: int
    next_episode_id: int


class DrawRequest(NamedTuple):
    settings: Mapping[str, Any]
    """The options of the learner's sampler, as they are now."""
    steps_each: int
    """The length of a slice, or 1 for single rows."""
    seed: int = 0


class SamplePart(NamedTuple):
    """One shard's part of a sample, as plain arrays."""

    tree: Tree
    leaves: Steps
    info: dict[Any, Array]


class ShardContents(NamedTuple):
    """All that a save needs of a shard, except for its rows."""

    status: ShardStatus
    ring: Ring
    tree: Tree | None
    episodic: bool
    needs_ids: bool
    priorities: Array | None
    """Each row's priority, oldest first."""
    highest: float


def to_index(shard: int | Array, slots: Array, num_shards: int) -> Array:
    """Return indices that name a shard and a slot, and so stay valid as the shards grow."""
    return slots if num_shards == 1 else slots + (np.asarray(shard, np.int64) + 1) * INDEX_SPAN


def from_index(index: Array, num_shards: int) -> tuple[Array, Array]:
    """Return the shard and the slot that each index names."""
    if num_shards == 1:
        return np.zeros_like(index), index
    shards, slots = np.divmod(index, INDEX_SPAN)
    if (wrong := (shards < 1) | (shards > num_shards)).any():
        raise IndexError(f"Row {index[wrong][0]} is on none of the {num_shards} shards.")
    return shards - 1, slots


def by_shard(shards: Array) -> dict[int, Array]:
    """Return the positions at which each shard occurs, from the lowest shard up."""
    order = np.argsort(shards, kind="stable")
    names, starts = np.unique(shards[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, starts[1:]), strict=False))


def interleave(parts: list[Steps], places: Array) -> Steps:
    """Copy the parts' rows into new arrays, with the nth of all those rows at `places[n]`."""
    joined = {key: np.empty((len(places), *v.shape[1:]), v.dtype) for key, v in parts[0].items()}
    for part in parts:
        own, places = places[: count_rows(part)], places[count_rows(part) :]
        for key, rows in joined.items():
            rows[own] = part[key]
    return joined


# The shard


class _StampedRows:
    """A shard's buffer, with a stamp for each row that orders it among other shards' rows."""

    def __init__(self, buffer: ReplayBuffer) -> None:
        self.buffer, self.storage = buffer, buffer.storage
        self.sampler: Any = buffer.sampler
        self.form: RowFormat | None = None
        self.settings: Mapping[str, Any] = {}
        self.stamps: Array = np.zeros(0, np.int64)
        self.written = self.next_episode_id = 0
        self.shared_highest = 0.0
        """The highest priority that all shards have been told of."""

    @property
    def highest(self) -> float:
        return getattr(self.sampler, "highest", 0.0)

    @property
    def new_highest(self) -> float:
        """The highest priority if the other shards have yet to hear of it, and otherwise 0."""
        return self.highest if self.highest > self.shared_highest else 0.0

    def write(self, form: RowFormat, rows: Rows, stamps: Array) -> Array:
        self.conform(form, rows)
        slots = self.buffer.writer.write(self.storage, rows)
        self.stamps = grown(self.stamps, len(self.storage), self.storage.max_size)
        self.stamps[slots[slots >= 0]] = stamps[slots >= 0]
        self.written += rows.count
        self.next_episode_id = max(self.next_episode_id, id_after(rows.columns.get(EPISODE_ID)))
        return slots

    def conform(self, form: RowFormat, rows: Rows) -> None:
        self.form = self.form or form
        rows.tree = self.form.tree
        if not matches(rows.columns, self.form.layout):
            reconcile(rows, self.form.layout, self.sampler.optional_fields())

    def stamps_by_age(self) -> Array:
        return self.stamps[self.storage.ring.slots_by_age()]


class _FrozenRows:
    """A storage's rows as they were when a save began, by the numbers that its ring gave them.

    A row is copied only when the save reads it, or just before a write would replace it.
    """

    def __init__(self, storage: Storage, stamps: Array) -> None:
        self._storage, self.stamps = storage, stamps
        self._stop = storage.ring.appended
        self._uncopied = self._stop - len(storage)
        self._copies: dict[range, Steps] = {}

    def read(self, start: int, stop: int) -> Steps:
        """Return a range of rows. No row before `stop` can be read afterwards."""
        self._uncopied = max(self._uncopied, start)
        self.copy_up_to(stop)
        found = [
            take_rows(rows, slice(max(0, start - span.start), stop - span.start))
            for span, rows in self._copies.items()
            if span.start < stop and start < span.stop
        ]
        self._copies = {span: rows for span, rows in self._copies.items() if span.stop > stop}
        return concatenate(found)

    def copy_up_to(self, stop: float) -> None:
        ring = self._storage.ring
        while (start := self._uncopied) < min(stop, self._stop):
            chunk = next(self._storage.chunks(start - (ring.appended - ring.length)))
            self._uncopied = min(start + count_rows(chunk), self._stop)
            self._copies[range(start, self._uncopied)] = chunk


class Shard:
    """What runs in each actor. Ray calls it from one thread, and gives it read-only arrays."""

    def __init__(self, recipe: ShardRecipe, number: int) -> None:
        self._recipe, self._number = recipe, number
        self._rows = _StampedRows(recipe.build(number))
        self._unreserved_id: int | None = None
        self._last_replies: dict[Hashable, tuple[int, Any]] = {}
        self._receipts: dict[str, Receipt] = {}
        self._retired: set[str] = set()
        self._saving: dict[str, _FrozenRows] = {}
        self._loading: dict[str, _StampedRows] = {}

    def serve(self, caller: Hashable, call: int, method: str, arguments: tuple[Any, ...]) -> Any:
        """Run a method. A caller that got no reply asks again, and must change nothing twice."""
        last = self._last_replies.pop(caller, None)
        reply = last[1] if last and last[0] == call else getattr(self, method)(*arguments)
        if method not in _ONLY_READ:
            self._last_replies[caller] = call, reply
            if len(self._last_replies) > _CALLERS_REMEMBERED:
                del self._last_replies[next(iter(self._last_replies))]
        return reply

    def status(self) -> ShardStatus:
        storage = self._rows.storage
        sizes = storage.row_bytes(), row_bytes(storage.columns.layout)
        next_id = max(self._rows.next_episode_id, self._unreserved_id or 0)
        return ShardStatus(len(storage), self._rows.written, *sizes, next_id)

    def on_buffer(self, method: str, *arguments: Any) -> Any:
        """Call a method of the buffer, such as one that a subclass adds."""
        return getattr(self._rows.buffer, method)(*arguments)

    # Writing. A change also returns the highest priority, if the other shards must hear of it.

    def reserve(self, count: int, lowest: int) -> int:
        """Reserve episode ids, and return the first. Only the first surviving shard is asked."""
        if self._unreserved_id is None:
            self._unreserved_id = lowest + self._number * _IDS_APART
        first = max(self._unreserved_id, lowest)
        self._unreserved_id = first + count
        return first

    def avoid_ids_below(self, lowest: int) -> None:
        self._rows.next_episode_id = max(self._rows.next_episode_id, lowest)

    def agree(self, form: RowFormat) -> RowFormat:
        """Return the rows' format, which is the one offered if there is none yet."""
        self._rows.form = self._rows.form or form
        return self._rows.form

    def write(
        self, form: RowFormat, rows: Rows, stamps: Array, receipt: Receipt | None
    ) -> tuple[Array, float]:
        if receipt is not None and receipt.writer in self._retired:
            raise JobError("This writer has been retired, and the buffer takes no more from it.")
        ring = self._rows.storage.ring
        if not self._recipe.only_appends:
            self._protect_saves()
        elif ring.max_size is not None:
            self._protect_saves(up_to=ring.appended + rows.count - ring.max_size)
        slots = self._rows.write(form, rows, stamps)
        if receipt is not None:
            last = self._receipts.get(receipt.writer)
            # A second part of the same write comes here if another shard has been lost.
            earlier = last.taken if last and last.before == receipt.before else StepTally()
            taken = earlier + StepTally.of(rows.columns)
            self._receipts[receipt.writer] = receipt._replace(taken=taken)
        return self._index(slots), self._rows.new_highest

    def retire(self, writer: str) -> Receipt:
        """Refuse a writer from now on, and return its last receipt."""
        self._retired.add(writer)
        return self._receipts.get(writer, Receipt(writer))

    def assign(self, form: RowFormat, rows: Rows, slots: Array) -> float:
        rows.assigned_to = as_slots(slots.copy(), len(self._rows.storage))
        self._rows.conform(form, rows)
        self._protect_saves()
        self._rows.storage.replace(rows.assigned_to, rows)
        return self._rows.new_highest

    def update_priority(self, slots: Array, priorities: Array, ids: Array | None) -> float:
        # Numba would compile its kernels again for read-only arrays.
        self._rows.sampler.update_priority(slots.copy(), priorities.copy(), ids)
        return self._rows.new_highest

    def raise_highest(self, priority: float) -> None:
        self._rows.sampler.highest = max(self._rows.highest, priority)
        self._rows.shared_highest = max(self._rows.shared_highest, priority)

    def empty(self) -> None:
        self._protect_saves()
        self._rows.storage.empty()
        self._rows.form, self._rows.written, self._rows.shared_highest = None, 0, 0.0

    def drain(self) -> tuple[Steps, Array] | None:
        """Give up the rows, and return them oldest first with their stamps."""
        storage = self._rows.storage
        if not len(storage):
            return None
        self._protect_saves()
        drained = concatenate(list(storage.chunks())), self._rows.stamps_by_age()
        storage.empty()
        return drained

    # Reading and sampling

    def read(self, slots: Array, root: Key) -> tuple[Tree, Mapping[Key, Any]]:
        """Return the rows' structure, and their fields under `root`."""
        storage = self._rows.storage
        slots = as_slots(slots.copy(), len(storage))
        tree, leaves = storage.leaves(slots[:1] if root else slots)
        if root:
            leaves = {key: storage.take(key, slots) for key in leaves if is_under(key, root)}
        return tree, leaves

    def mass(self, request: DrawRequest) -> Mass:
        storage = self._rows.storage
        if not len(storage):
            return Mass(0, np.inf)
        return self._sampler_for(request).mass(storage, request.steps_each)

    def draw(self, request: DrawRequest, count: int, must: bool) -> tuple[SamplePart, Mass] | None:
        """Draw with replacement. If nothing can be drawn, return None, or with `must` raise."""
        mass = self.mass(request)
        return (self._sample(request, count), mass) if mass.total or must else None

    def candidates(self, request: DrawRequest) -> tuple[Array, Array, int]:
        """Return the indices that a pass covers here, their stamps, and the rows ever appended."""
        storage, slots = self._rows.storage, np.zeros(0, np.int64)
        if len(storage):
            slots = self._sampler_for(request).candidates(storage, request.steps_each)
        return self._index(slots), self._rows.stamps[slots], storage.ring.appended

    def draw_lined_up(
        self, request: DrawRequest, slots: Array, began: int
    ) -> tuple[SamplePart, Array] | None:
        """Draw a pass's next slots, and say which of them are still usable. None means none is."""
        storage = self._rows.storage
        if not len(storage):
            return None
        sampler = self._sampler_for(request)
        usable = sampler.line_up(storage, slots.copy(), request.steps_each, began)
        return (self._sample(request, int(usable.sum())), usable) if usable.any() else None

    # Saving and loading. Each transfer has a name, since several may be under way.

    def begin_save(self, name: str) -> ShardContents:
        rows, storage = self._rows, self._rows.storage
        self._saving[name] = _FrozenRows(storage, rows.stamps_by_age())
        priorities = None
        if rows.buffer.is_prioritized:
            priorities = rows.sampler.priorities.numpy()[storage.ring.slots_by_age()]
        flags = storage.episodic, storage.needs_ids
        ring = storage.ring.copy()
        return ShardContents(self.status(), ring, storage.tree, *flags, priorities, rows.highest)

    def newest_stamps(self, name: str, count: int) -> Array:
        stamps = self._saving[name].stamps
        return stamps[len(stamps) - count :]

    def save_rows(self, name: str, start: int, stop: int) -> Steps:
        return self._saving[name].read(start, stop)

    def begin_load(self, name: str) -> None:
        self._loading[name] = _StampedRows(self._recipe.build(self._number))

    def load_rows(
        self, name: str, form: RowFormat, rows: Rows, stamps: Array, priorities: Array | None
    ) -> tuple[Array, float]:
        loading = self._loading[name]
        slots = loading.write(form, rows, stamps)
        if priorities is not None:
            loading.sampler.update_priority(slots[slots >= 0], priorities[slots >= 0])
        return self._index(slots), loading.highest

    def finish_load(
        self, name: str, form: RowFormat | None, highest: float, saved: Mapping[str, Any]
    ) -> Ring:
        """Replace the old rows with the loaded ones. `saved` is the saved storage's state."""
        old, new = self._rows, self._loading.pop(name)
        if new.buffer.is_prioritized:
            new.sampler.highest = new.shared_highest = highest
        new.form, new.storage.needs_ids = form, saved.get("needs_ids", False)
        new.storage.episodic &= saved.get("episodic", True)
        next_id = saved.get("next_episode_id", 0)
        new.next_episode_id = max(new.next_episode_id, old.next_episode_id, next_id)
        # Late priority updates must miss the new rows, and no earlier save may be added to.
        ring, earlier = new.storage.ring, old.storage.ring.state()
        unused_write_id = earlier["id_offset"] + earlier["appended"]
        state = ring.state()
        for entry in state.keys() & {"id_offset", "write_ids"}:
            state[entry] += unused_write_id
        ring.restore(state, ring.length)
        ring.revision += old.storage.ring.revision
        self._rows = new
        return ring.copy()

    def forget(self, name: str) -> None:
        """Drop what the shard keeps for the save or the load of this name."""
        self._saving.pop(name, None)
        self._loading.pop(name, None)

    def _protect_saves(self, up_to: float = math.inf) -> None:
        """Copy the rows below this number for the saves under way, before they are replaced."""
        for frozen in self._saving.values():
            frozen.copy_up_to(up_to)

    def _index(self, slots: Array) -> Array:
        return to_index(self._number, slots, self._recipe.num_shards)

    def _sampler_for(self, request: DrawRequest) -> Any:
        rows = self._rows
        for name, value in request.settings.items():
            # Setting an option throws away what the sampler has worked out from it.
            if name not in rows.settings or rows.settings[name] != value:
                setattr(rows.sampler, name, value)
        rows.settings = request.settings
        return rows.sampler

    def _sample(self, request: DrawRequest, count: int) -> SamplePart:
        self._rows.sampler.set_seed(request.seed)
        batch, info, _ = self._rows.buffer.draw(count * request.steps_each)
        storage = self._rows.storage
        has_objects = any(dtype.hasobject for dtype, _ in storage.columns.layout.values())
        if has_objects and "mask" in info and storage.tree and storage.tree.kind != "tensordict":
            raise InputError(
                "Slices of strings or other objects can leave a shard only in a TensorDict. "
                "Write TensorDicts, or set flatten to true."
            )
        arrays = {key: to_host(values) for key, values in info.items()}
        arrays["index"] = self._index(arrays["index"])
        return SamplePart(describe(batch, batched=True), batch_rows(batch, {}).columns, arrays)
