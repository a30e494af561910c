"""The episodes in a storage: the index that links their rows, and the ids that are still free."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rbtool.buffers.rows import Rows
from rbtool.buffers.storages.ring import Ring
from rbtool.data.episodes import id_after
from rbtool.data.steps import END_KEYS, EPISODE_ID, EPISODE_ID_KEYS, Array, Key, dotted
from rbtool.errors import InputError

if TYPE_CHECKING:
    from rbtool.data.episode_index import EpisodeIndex

_ROWS_AT_ONCE = 1 << 18


class _Indexable(Protocol):
    """The members of a storage that are used to find its episodes."""

    ring: Ring
    lock: Any
    episodic: bool
    needs_ids: bool

    @property
    def is_shared(self) -> bool: ...

    def field(self, key: Key, slots: Array) -> Array | None: ...

    def field_of(self, rows: Rows, key: Key) -> Array | None: ...


class _KeyedIndex(NamedTuple):
    """An episode index, and the fields that it tells episodes apart by."""

    links: "EpisodeIndex"
    id_key: Key | None
    end_keys: list[Key]


class StorageEpisodes:
    """Keeps one episode index for each choice of id and end flag that has been asked for.

    An index is built at first need and updated with each write. A write that it cannot follow drops
    it, and it is built again when it is next needed.
    """

    def __init__(self, storage: _Indexable) -> None:
        self._storage: _Indexable = weakref.proxy(storage)
        self._entries: dict[tuple[Key | None, Key | None], _KeyedIndex] = {}
        self._ids_seen = (-1, 0)  # The ring's revision, and how many rows had been appended.
        self.was_in_place = False
        """Whether the last write replaced rows in place, rather than appended them."""

    def index(self, traj_key: Key | None = None, end_key: Key | None = None) -> "EpisodeIndex":
        """Return the links between the rows, with episodes told apart by these fields."""
        if not self._storage.episodic:
            raise InputError(
                "A max-value writer picked these rows one by one, so they form no episodes. "
                "Sample them singly."
            )
        entry = self._entries.get((traj_key, end_key))
        if entry is None:
            entry = self._entries[traj_key, end_key] = self._build(traj_key, end_key)
        return entry.links

    def reserve_ids(self, count: int) -> int:
        """Reserve `count` consecutive episode ids that no row has, and return the first."""
        with self._storage.lock:
            ring, (revision, appended) = self._storage.ring, self._ids_seen
            unseen = ring.appended - appended if revision == ring.revision else ring.length
            ids = self._storage.field(EPISODE_ID, ring.slots_by_age(max(0, ring.length - unseen)))
            first = max(ring.next_episode_id, id_after(ids))
            ring.next_episode_id = first + int(count)
            self._ids_seen = ring.revision, ring.appended
            return first

    def was_kept(self, index: "EpisodeIndex") -> bool:
        """Return whether the index has followed every write so far."""
        return any(entry.links is index for entry in self._entries.values())

    def on_append(self, rows: Rows, count: int) -> None:
        """Link the rows that were just stored, which are the last of a write of `count`."""
        self.was_in_place = False
        if rows.needs_ids:
            self._require_ids_from_now_on()
        for name, entry in list(self._entries.items()):
            # If more rows came than fit, or they lack a key, the index is built anew when needed.
            read = partial(self._storage.field_of, rows)
            if count != rows.count or not _try_append(entry, read, count):
                del self._entries[name]

    def before_replace(self, slots: Array, rows: Rows) -> None:
        """Drop each index that the new rows' ids or flags would make wrong."""
        storage, self.was_in_place = self._storage, True
        if rows.needs_ids:
            self._require_ids_from_now_on()
        for name, entry in list(self._entries.items()):
            keys = [*entry.end_keys, *([entry.id_key] if entry.id_key else [])]
            if slots.max() >= storage.ring.length or not all(
                np.array_equal(storage.field(key, slots), storage.field_of(rows, key))  # type: ignore[arg-type]
                for key in keys
            ):
                del self._entries[name]

    def clear(self) -> None:
        self._entries = {}

    def _require_ids_from_now_on(self) -> None:
        self._storage.needs_ids = True
        self._entries = {name: entry for name, entry in self._entries.items() if entry.id_key}

    def _build(self, traj_key: Key | None, end_key: Key | None) -> _KeyedIndex:
        from rbtool.data.episode_index import EpisodeIndex

        storage, ring = self._storage, self._storage.ring
        if storage.is_shared:
            raise InputError("A shared buffer does not know its episodes. Sample its rows singly.")
        index = EpisodeIndex(ring.max_size, ring.appended - ring.length)
        entry = _KeyedIndex(index, *self._choose_keys(traj_key, end_key))
        for start in range(0, ring.length, _ROWS_AT_ONCE):
            slots = ring.slots_by_age(start, start + _ROWS_AT_ONCE)
            if not _try_append(entry, partial(storage.field, slots=slots), len(slots)):
                keys = " or ".join(f"'{dotted(k)}'" for k in (entry.id_key, *entry.end_keys) if k)
                raise InputError(f"Some rows lack one value of {keys}. Give every row its own.")
        return entry

    def _choose_keys(
        self, traj_key: Key | None, end_key: Key | None
    ) -> tuple[Key | None, list[Key]]:
        """Return the episode id and the end flags to go by, among the fields that the rows have."""
        id_keys = [traj_key] if traj_key else list(EPISODE_ID_KEYS)
        end_keys = [end_key] if end_key else list(END_KEYS)
        fields = {
            key: self._storage.field(key, np.arange(1))
            for key in (*id_keys, *EPISODE_ID_KEYS, *end_keys)
        }
        sizes = {key: values.size for key, values in fields.items() if values is not None}
        id_key = next((key for key in id_keys if key in sizes), None)
        if id_key is None:
            self._require_one_stream(id_keys[0], [key for key in EPISODE_ID_KEYS if key in sizes])
        flags = [key for key in end_keys if key in sizes]
        if id_key and not end_key:  # The ids are enough where the flags are, say, one per agent.
            flags = [key for key in flags if sizes[key] == 1]
        for key in (id_key, *flags):
            if key and sizes[key] != 1:
                raise InputError(
                    f"'{dotted(key)}' has {sizes[key]} values in each row, and finding episodes "
                    "needs one. Write one step per row, or name another traj_key or end_key."
                )
        if not flags and (id_key is None or (end_key and not traj_key)):
            lacking = f"no end flag '{dotted(end_keys[0])}'"
            if id_key is None:
                lacking = f"no episode id '{dotted(id_keys[0])}' and {lacking}"
            raise InputError(f"The rows have {lacking}. Add one, or set traj_key or end_key.")
        return id_key, flags

    def _require_one_stream(self, wanted: Key, present: list[Key]) -> None:
        """Refuse to go by end flags alone where they would join different environments' steps."""
        if present:
            raise InputError(
                f"traj_key is '{dotted(wanted)}', which the rows lack, and they have the episode "
                f"id '{dotted(present[0])}'. Set traj_key to that, or leave it out."
            )
        if self._storage.needs_ids:
            raise InputError(
                f"Several environments' steps were written as one batch with no episode id "
                f"'{dotted(wanted)}', so their episodes cannot be told apart. Write them with "
                "ids, or with each environment's last step marked truncated."
            )


def _try_append(entry: _KeyedIndex, read: Callable[[Key], Array | None], count: int) -> bool:
    """Add rows to an index. Return False, and leave it alone, if they lack its fields."""
    ids, ends = None, np.zeros(count, bool)
    if entry.id_key is not None:
        ids = read(entry.id_key)
        if ids is None or ids.size != count or (ids.dtype.hasobject and None in ids.tolist()):
            return False
        ids = ids.reshape(-1)
    for key in entry.end_keys:
        flags = read(key)
        if flags is None or flags.size != count or flags.dtype.hasobject:
            return False
        np.logical_or(ends, flags.reshape(-1), out=ends)
    entry.links.append(ids, ends)
    return True
