"""What runs in each actor: an ordinary buffer, and the requests that it serves."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rbtool.buffers.rows import Layout, Rows, matches, reconcile
from rbtool.buffers.samplers.base import Mass
from rbtool.buffers.storages.columns import row_bytes
from rbtool.buffers.storages.ring import Ring, as_slots
from rbtool.buffers.trees import Tree
from rbtool.data.episodes import id_after
from rbtool.data.limits import grown
from rbtool.data.steps import EPISODE_ID, Array, Key, Steps, concatenate, is_under
from rbtool.distributed.export import Contents, Export
from rbtool.distributed.pieces import Piece
from rbtool.distributed.receipts import Receipt, Receipts
from rbtool.distributed.recipe import Recipe
from rbtool.errors import InputError

_IDS_APART = 2**32
"""Room for the episode ids that a lost shard may have handed out."""
_CALLERS_REMEMBERED = 10_000
_ONLY_READ = ("status", "mass", "draw", "candidates", "draw_lined_up", "read")


class RowFormat(NamedTuple):
    """What the first write fixes for all shards."""

    tree: Tree
    layout: Layout


class Status(NamedTuple):
    length: int
    written: int
    row_bytes: int
    """As it is held, which may be compressed."""
    plain_row_bytes: int
    next_episode_id: int


class DrawRequest(NamedTuple):
    """The learner's sampler as it now stands, and the size of the draw."""

    settings: Mapping[str, Any]
    steps_each: int
    seed: int = 0


class Table:
    """A shard's rows, each with the stamp that orders it among the other shards' rows."""

    def __init__(self, recipe: Recipe, number: int) -> None:
        self.buffer = recipe.build(number)
        self.storage = self.buffer.storage
        self.sampler: Any = self.buffer.sampler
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
        self.fit(form, rows)
        slots = self.buffer.writer.write(self.storage, rows)
        self.stamps = grown(self.stamps, len(self.storage), self.storage.max_size)
        self.stamps[slots[slots >= 0]] = stamps[slots >= 0]
        self.written += rows.count
        self.next_episode_id = max(self.next_episode_id, id_after(rows.columns.get(EPISODE_ID)))
        return slots

    def fit(self, form: RowFormat, rows: Rows) -> None:
        self.form = self.form or form
        rows.tree = self.form.tree
        if not matches(rows.columns, self.form.layout):
            reconcile(rows, self.form.layout, self.sampler.optional_fields())

    def stamps_by_age(self) -> Array:
        return self.stamps[self.storage.ring.slots_by_age()]


class Shard:
    """It knows nothing of Ray, which calls it from one thread."""

    def __init__(self, recipe: Recipe, number: int) -> None:
        self._recipe, self._number = recipe, number
        self._table = Table(recipe, number)
        self._unreserved: int | None = None
        self._replies: dict[Hashable, tuple[int, Any]] = {}
        self._receipts = Receipts()
        self._exports: dict[str, Export] = {}
        self._loading: dict[str, Table] = {}

    def serve(self, caller: Hashable, call: int, method: str, arguments: tuple[Any, ...]) -> Any:
        """A caller that got no reply asks again, and must not change anything twice."""
        last = self._replies.pop(caller, None)
        reply = last[1] if last and last[0] == call else getattr(self, method)(*arguments)
        if method not in _ONLY_READ:
            self._replies[caller] = call, reply
            if len(self._replies) > _CALLERS_REMEMBERED:
                del self._replies[next(iter(self._replies))]
        return reply

    def status(self) -> Status:
        table, storage = self._table, self._table.storage
        sizes = storage.row_bytes(), row_bytes(storage.columns.layout)
        next_id = max(table.next_episode_id, self._unreserved or 0)
        return Status(len(storage), table.written, *sizes, next_id)

    def on_buffer(self, method: str, *arguments: Any) -> Any:
        """For what a subclass of the buffer adds."""
        return getattr(self._table.buffer, method)(*arguments)

    # Writing

    def reserve(self, count: int, floor: int) -> int:
        floor = max(floor, self._table.next_episode_id)
        if self._unreserved is None:  # Only the first surviving shard is asked.
            self._unreserved = floor + self._number * _IDS_APART
        first = max(self._unreserved, floor)
        self._unreserved = first + count
        return first

    def agree(self, form: RowFormat) -> RowFormat:
        self._table.form = self._table.form or form
        return self._table.form

    def write(
        self, form: RowFormat, rows: Rows, stamps: Array, receipt: Receipt | None
    ) -> tuple[Array, float]:
        """The rows' slots, and any new highest priority."""
        if receipt is not None:
            self._receipts.require_active(receipt)
        if self._recipe.only_appends:
            for export in self._exports.values():
                export.before_append(rows.count)
        else:
            self._before_any_change()
        slots = self._table.write(form, rows, stamps)
        if receipt is not None:
            self._receipts.record(receipt, rows.columns)
        return slots, self._table.new_highest

    def retire(self, writer: str) -> Receipt | None:
        return self._receipts.retire(writer)

    def assign(self, form: RowFormat, rows: Rows, slots: Array) -> float:
        table = self._table
        rows.assigned_to = as_slots(slots.copy(), len(table.storage))
        table.fit(form, rows)
        self._before_any_change()
        table.storage.replace(rows.assigned_to, rows)
        return table.new_highest

    def update_priority(self, slots: Array, priorities: Array, ids: Array | None) -> float:
        # Copies, since Numba would compile anew for Ray's read-only arrays.
        self._table.sampler.update_priority(slots.copy(), priorities.copy(), ids)
        return self._table.new_highest

    def raise_highest(self, priority: float) -> None:
        table = self._table
        table.sampler.highest = max(table.highest, priority)
        table.shared_highest = max(table.shared_highest, priority)

    def empty(self) -> None:
        self._before_any_change()
        table = self._table
        table.storage.empty()
        table.form, table.written, table.shared_highest = None, 0, 0.0

    def drain(self) -> tuple[Steps, Array] | None:
        """Give up the rows, oldest first, with their stamps."""
        storage = self._table.storage
        if not len(storage):
            return None
        self._before_any_change()
        drained = concatenate(list(storage.chunks())), self._table.stamps_by_age()
        storage.empty()
        return drained

    # Reading

    def read(self, slots: Array, root: Key) -> tuple[Tree, Steps]:
        """The fields under `root`."""
        storage = self._table.storage
        slots = as_slots(slots.copy(), len(storage))
        tree, leaves = storage.leaves(slots[:1] if root else slots)
        if root:
            leaves = {key: storage.take(key, slots) for key in leaves if is_under(key, root)}
        return tree, leaves  # type: ignore[return-value]

    def mass(self, request: DrawRequest) -> Mass:
        storage = self._table.storage
        if not len(storage):
            return Mass(0, np.inf)
        return self._sampler(request).mass(storage, request.steps_each)

    def draw(self, request: DrawRequest, count: int, insist: bool) -> tuple[Piece, Mass] | None:
        """With nothing to draw, None, or with `insist` the sampler's own error."""
        mass = self.mass(request)
        return (self._piece(request, count), mass) if mass.total or insist else None

    def candidates(self, request: DrawRequest) -> tuple[Array, Array, int]:
        """What a pass covers here, the stamps of those rows, and how many have been appended."""
        table, slots = self._table, np.zeros(0, np.int64)
        if len(table.storage):
            slots = self._sampler(request).candidates(table.storage, request.steps_each)
        return slots, table.stamps[slots], table.storage.ring.appended

    def draw_lined_up(
        self, request: DrawRequest, slots: Array, began: int
    ) -> tuple[Piece, Array] | None:
        """The next of a pass, and which of them could still be drawn. None if none could."""
        storage = self._table.storage
        if not len(storage):
            return None
        usable = self._sampler(request).line_up(storage, slots.copy(), request.steps_each, began)
        return (self._piece(request, int(usable.sum())), usable) if usable.any() else None

    # Saving

    def begin_export(self, name: str) -> Contents:
        table, storage = self._table, self._table.storage
        self._exports[name] = Export(storage, table.stamps_by_age())
        priorities = None
        if table.buffer.is_prioritized:
            priorities = table.sampler.priorities.numpy()[storage.ring.slots_by_age()]
        status = self.status()
        return Contents(
            ring=storage.ring.copy(),
            tree=storage.tree,
            row_bytes=status.plain_row_bytes,
            episodic=storage.episodic,
            needs_ids=storage.needs_ids,
            next_episode_id=status.next_episode_id,
            priorities=priorities,
            highest=table.highest,
        )

    def export_last(self, name: str, count: int) -> Array:
        return self._exports[name].keep_last(count)

    def export_chunk(self, name: str) -> Steps:
        return self._exports[name].take_chunk()

    def forget(self, name: str) -> None:
        """End an export, or give up a load."""
        self._exports.pop(name, None)
        self._loading.pop(name, None)

    # Loading

    def begin_load(self, name: str) -> None:
        self._loading[name] = Table(self._recipe, self._number)

    def load_rows(
        self, name: str, form: RowFormat, rows: Rows, stamps: Array, priorities: Array | None
    ) -> tuple[Array, float]:
        table = self._loading[name]
        slots = table.write(form, rows, stamps)
        if priorities is not None:
            table.sampler.update_priority(slots[slots >= 0], priorities[slots >= 0])
        return slots, table.highest

    def finish_load(
        self,
        name: str,
        form: RowFormat | None,
        next_episode_id: int,
        highest: float,
        episodic: bool,
        needs_ids: bool,
    ) -> Ring:
        """Only now do the old rows go."""
        old, new = self._table, self._loading.pop(name)
        if new.buffer.is_prioritized:
            new.sampler.highest = new.shared_highest = highest
        new.form, new.storage.needs_ids = form, needs_ids
        new.storage.episodic &= episodic
        new.next_episode_id = max(new.next_episode_id, old.next_episode_id, next_episode_id)
        _continue_ring(new.storage.ring, old.storage.ring)
        self._table = new
        return new.storage.ring.copy()

    def _before_any_change(self) -> None:
        for export in self._exports.values():
            export.before_any_change()

    def _sampler(self, request: DrawRequest) -> Any:
        table = self._table
        for name, value in request.settings.items():
            # Setting an option throws away what was worked out from it.
            if name not in table.settings or table.settings[name] != value:
                setattr(table.sampler, name, value)
        table.settings = request.settings
        return table.sampler

    def _piece(self, request: DrawRequest, count: int) -> Piece:
        table = self._table
        table.sampler.set_seed(request.seed)
        draw = table.buffer.draw(count * request.steps_each)
        has_objects = any(dtype.hasobject for dtype, _ in table.storage.columns.layout.values())
        if has_objects and "mask" in draw.info and table.storage.tree.kind != "tensordict":  # type: ignore[union-attr]
            raise InputError(
                "Slices of strings or other objects can leave a shard only in a TensorDict. "
                "Write TensorDicts, or set flatten to true."
            )
        return Piece.of(draw)


def _continue_ring(new: Ring, old: Ring) -> None:
    """Late priority updates must miss the loaded rows, and no earlier save may be added to."""
    state, earlier = new.state(), old.state()
    unused_id = earlier["id_offset"] + earlier["appended"]
    state["id_offset"] += unused_id
    if "write_ids" in state:
        state["write_ids"] += unused_id
    new.restore(state, new.length)
    new.revision += old.revision
