"""Columns in memory-mapped files, for one process or for several.

A memmap storage keeps its rows in a file of its own. `share_memory` moves a storage to a
`SharedFile`, whose ring and lock stay sound whichever process is killed, and whenever.
"""

import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from rbtool.buffers.storages.ring import Ring
from rbtool.data.files import make_folder
from rbtool.data.limits import free_memory, require_disk
from rbtool.data.steps import Array, Key, Layout
from rbtool.errors import InputError

_LARGE_FILE = 32 << 20
_CACHE_LINE = 64
_MEMORY_FOLDER = Path("/dev/shm")


def private_columns(folder: Path, capacity: int, layout: Layout, way_out: str) -> dict[Key, Array]:
    """Return columns in a file without a name, which goes with the process however that ends."""
    size = _offsets(capacity, layout)[-1]
    require_disk(folder, size, way_out)
    make_folder(folder)
    with tempfile.TemporaryFile(dir=folder) as file:
        reserve(file.fileno(), folder, size, way_out)
        return _columns(_map(file), capacity, layout)


def reserve(descriptor: int, folder: Path, size: int, way_out: str) -> None:
    """Grow a file and claim its blocks, since a sparse file on a full disk ends in SIGBUS."""
    require_disk(folder, size - os.fstat(descriptor).st_size, way_out)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def _map(file: IO[bytes]) -> mmap.mmap:
    """Map a file, with huge pages if it is large and fits in memory.

    In 4 kB pages, nearly every sampled field of a large file misses the TLB. For a file that does
    not fit in memory, huge pages would make each miss read 2 MB from the disk.
    """
    mapped = mmap.mmap(file.fileno(), 0)
    if hasattr(mmap, "MADV_HUGEPAGE") and _LARGE_FILE <= len(mapped) <= (free_memory() or 0) // 2:
        with suppress(OSError):  # The kernel may have none.
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return mapped


def _columns(mapped: mmap.mmap, capacity: int, layout: Layout) -> dict[Key, Array]:
    starts = _offsets(capacity, layout)
    return {
        key: np.ndarray((capacity, *shape), dtype, mapped, start)
        for (key, (dtype, shape)), start in zip(layout.items(), starts, strict=False)
    }


def _offsets(capacity: int, layout: Layout) -> list[int]:
    """Return where each column starts, on a cache line, and then the file's size."""
    offsets = [_CACHE_LINE]  # The first line is for a shared ring's counters.
    for dtype, shape in layout.values():
        lines = -(-capacity * dtype.itemsize * math.prod(shape) // _CACHE_LINE)
        offsets.append(offsets[-1] + lines * _CACHE_LINE)
    return offsets


class SharedFile:
    """A process's hold on the file that has a shared storage's rows and counters.

    Pickling it gives a hold on the same file.
    """

    def __init__(self, path: Path, capacity: int, layout: Layout, is_owner: bool = False) -> None:
        self.path, self.capacity, self.layout = path, capacity, layout
        try:
            self.lock = ProcessLock(path)
            with path.open("r+b") as file:
                mapped = _map(file)
        except FileNotFoundError:
            raise RuntimeError(
                "The shared buffer is gone. Keep it alive in the process that shared it."
            ) from None
        if is_owner:
            weakref.finalize(mapped, _delete, path, os.getpid())
        self.ring = SharedRing(capacity, np.ndarray(_CACHE_LINE // 8, np.int64, mapped))
        self.arrays: dict[Key, Any] = _columns(mapped, capacity, layout)

    @classmethod
    def create(cls, folder: Path | None, capacity: int, layout: Layout) -> Self:
        """Make the file, in memory by default. It is deleted once this process has let go of it."""
        if os.name != "posix":
            raise InputError("share_memory() needs the file locks of Linux or macOS.")
        if folder is None:
            folder = _MEMORY_FOLDER if _MEMORY_FOLDER.is_dir() else Path(tempfile.gettempdir())
        folder, size = folder.absolute(), _offsets(capacity, layout)[-1]
        way_out = "Lower max_size, or use a LazyMemmapStorage whose scratch_dir has more room."
        require_disk(folder, size, way_out)
        make_folder(folder)
        descriptor, name = tempfile.mkstemp(".scratch", "rbtool-", folder)
        try:
            reserve(descriptor, folder, size, way_out)
            return cls(Path(name), capacity, layout, is_owner=True)
        except BaseException:
            _delete(Path(name), os.getpid())
            raise
        finally:
            os.close(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self.path, self.capacity, self.layout)


def _delete(path: Path, owner_pid: int) -> None:
    if owner_pid == os.getpid():  # A forked child inherits the finalizer, but not the file.
        with suppress(OSError):
            path.unlink()


def _counter(position: int) -> Any:
    """Return a property that is kept at this position among a ring's shared counters."""

    def write(ring: "SharedRing", value: int) -> None:
        ring.counters[position] = value

    return property(lambda ring: ring.counters.item(position), write)


class SharedRing(Ring):
    """A ring whose counters are in a shared file. Each step of a write changes only one.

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
        """Return a number that no other process gets, to seed a random stream of its own."""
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
        """Give a forked child its own descriptor, or it would hold the lock with its parent."""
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
