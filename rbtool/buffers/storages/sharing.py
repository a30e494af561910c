"""One ring and one lock for several processes, either of which may be killed at any moment."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from rbtool.buffers.rows import Layout
from rbtool.buffers.storages.ring import Ring
from rbtool.buffers.storages.scratch import ScratchFile
from rbtool.data.steps import Array, Key, dotted
from rbtool.errors import InputError

if TYPE_CHECKING:
    from rbtool.buffers.storages.base import Storage

_MEMORY_FOLDER = Path("/dev/shm")


def require_shareable(storage: "Storage", parts: Iterable[Any]) -> None:
    """Refuse a storage, or parts of a buffer, that would not work across processes."""
    unfit = [part for part in parts if not getattr(part, "shareable", False)]
    objects = [key for key, (dtype, _) in storage.columns.layout.items() if dtype.hasobject]
    if storage.holds_items:
        cause = "a ListStorage holds Python objects. Use a tensor or memmap storage"
    elif storage.framing.store_once:
        cause = (
            "its frames are this process's own. Use a tensor or memmap storage without store_once"
        )
    elif unfit:
        cause = (
            f"a {type(unfit[0]).__name__} would not hear of other processes' writes. "
            "Use RoundRobinWriter and RandomSampler"
        )
    elif storage.tree is None:
        cause = "it has never been written to, so its fields are unknown. Write to it first"
    elif storage.max_size is None:
        cause = "it cannot grow once shared. Give the storage a max_size"
    elif objects:
        cause = f"'{dotted(objects[0])}' holds Python objects. Store numbers alone"
    elif any(isinstance(rows, Tensor) for rows in storage.columns.arrays.values()):
        cause = f"its rows are on {storage.device}. Keep them on the CPU"
    else:
        return
    raise InputError(f"The buffer cannot be shared: {cause}.")


def share(storage: "Storage") -> None:
    """Move the rows and the ring to a file that other processes can map."""
    require_shareable(storage, storage.listeners())
    assert storage.max_size is not None
    shared = SharedFile.create(storage.shared_folder(), storage.max_size, storage.columns.layout)
    ring = SharedRing(storage.max_size, shared.counters)
    storage.columns = storage.columns.moved(shared.allocate, storage.max_size, len(storage), {})
    ring.take_over(storage.ring)
    storage._shared, storage.ring, storage.lock = shared, ring, shared.lock
    storage.episodes.clear()


class SharedFile:
    """A process's hold on the file with a shared storage's rows and counters."""

    def __init__(self, scratch: ScratchFile) -> None:
        self.scratch = scratch
        try:
            self.lock = ProcessLock(scratch.path)
            self.counters, self.arrays = scratch.map()
        except FileNotFoundError:
            raise RuntimeError(
                "The shared buffer is gone. Keep it alive in the process that shared it."
            ) from None

    @classmethod
    def create(cls, folder: Path | None, capacity: int, layout: Layout) -> "SharedFile":
        if os.name != "posix":
            raise InputError("share_memory() needs the file locks of Linux or macOS.")
        folder = folder or (_MEMORY_FOLDER if _MEMORY_FOLDER.is_dir() else None)
        way_out = "Lower max_size, or use a LazyMemmapStorage whose scratch_dir has more room."
        return cls(ScratchFile.create(folder, capacity, layout, way_out))

    def allocate(self, capacity: int, layout: Layout) -> dict[Key, Any]:
        return self.arrays

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self.scratch,)


def _counter(position: int) -> Any:
    def write(ring: "SharedRing", value: int) -> None:
        ring.counters[position] = value

    return property(lambda ring: ring.counters.item(position), write)


class SharedRing(Ring):
    """Each step of a write is one store to a counter, so it is done or not, never half done.

    A write retires the rows that it will replace, copies, and only then makes the new rows live.
    After a kill in between, the ring is short of those rows until the next write fills their slots.
    """

    max_size: int
    appended, _first, revision, next_episode_id, _streams = map(_counter, range(5))

    def __init__(self, max_size: int, counters: Array) -> None:
        self.max_size, self.counters = max_size, counters
        self._id_offset, self._ids = 0, None

    def take_over(self, ring: Ring) -> None:
        self.appended, self._first = ring.appended, ring.appended - ring.length
        self.revision, self.next_episode_id = ring.revision + 1, ring.next_episode_id

    @property
    def length(self) -> int:  # type: ignore[override]
        return max(0, min(self.appended - self._first, self.max_size))

    def locate(self, index: Array) -> Array:
        is_short = self._first and self.length != self.max_size
        return self.slots(index + self._first) if is_short else index

    def retire(self, count: int) -> None:
        appended = self.appended
        self._first = max(appended - self.length, min(appended, appended + count - self.max_size))

    def advance(self, count: int) -> None:
        self.appended += count

    def clear(self) -> None:
        self.revision += 1
        self.appended = 0
        self._first = 0

    def new_stream(self) -> int:
        """A number that no other process gets, for a random stream of its own."""
        self._streams += 1
        return self._streams


class ProcessLock:
    """A re-entrant lock over threads and processes, which the system frees when its holder dies.

    filelock polls and reopens its file at each use, which would take longer than a sample does.
    """

    _close: Callable[[], None]

    def __init__(self, path: Path) -> None:
        import fcntl

        self._path, self._fcntl = path, fcntl
        self._open()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._threads.acquire()
        try:
            if not self._depth:
                self._fcntl.flock(self._descriptor, self._fcntl.LOCK_EX)
            self._depth += 1
        except BaseException:
            self._release()
            raise

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._release()

    def reopen(self) -> None:
        """A forked child must not keep its parent's descriptor: they would hold the lock as one."""
        self._close()
        self._descriptor = -1
        if self._path.exists():
            self._open()

    def _open(self) -> None:
        self._threads, self._depth = threading.RLock(), 0
        self._descriptor = os.open(self._path, os.O_RDONLY)
        self._close = weakref.finalize(self, os.close, self._descriptor)

    def _release(self) -> None:
        if not self._depth and self._descriptor >= 0:
            self._fcntl.flock(self._descriptor, self._fcntl.LOCK_UN)
        self._threads.release()


_LOCKS: "weakref.WeakSet[ProcessLock]" = weakref.WeakSet()


def _reopen_locks() -> None:
    for lock in _LOCKS:
        lock.reopen()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reopen_locks)
