"""A temporary file that holds columns, for memory-mapped and shared storages."""

import math
import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Self

import numpy as np

from rbtool.buffers.rows import Layout
from rbtool.data.files import make_folder
from rbtool.data.limits import free_memory, require_disk
from rbtool.data.steps import Array, Key

_LARGE_FILE = 32 << 20


@dataclass
class ScratchFile:
    """The process that created the file deletes it once the last of its arrays has gone."""

    path: Path
    capacity: int
    layout: Layout
    _creator: int | None = field(default=None, repr=False)

    @classmethod
    def create(cls, folder: Path | None, capacity: int, layout: Layout, way_out: str) -> Self:
        folder = (folder or Path(tempfile.gettempdir())).absolute()
        size = _offsets(capacity, layout)[-1]
        require_disk(folder, size, way_out)
        make_folder(folder)
        descriptor, name = tempfile.mkstemp(".scratch", "rbtool-", folder)
        try:
            reserve(descriptor, folder, size, way_out)
        except BaseException:
            _delete(Path(name), os.getpid())
            raise
        finally:
            os.close(descriptor)
        return cls(Path(name), capacity, layout, os.getpid())

    def map(self) -> tuple[Array, dict[Key, Array]]:
        """Eight counters that start at 0, and the columns."""
        with self.path.open("r+b") as file:
            mapped = _map(file)
        weakref.finalize(mapped, _delete, self.path, self._creator)
        self._creator = None
        return np.ndarray(8, np.int64, mapped), _columns(mapped, self.capacity, self.layout)


def private_columns(folder: Path, capacity: int, layout: Layout, way_out: str) -> dict[Key, Array]:
    """In a file without a name, which goes with the process however that ends."""
    size = _offsets(capacity, layout)[-1]
    require_disk(folder, size, way_out)
    make_folder(folder)
    with tempfile.TemporaryFile(dir=folder) as file:
        reserve(file.fileno(), folder, size, way_out)
        return _columns(_map(file), capacity, layout)


def reserve(descriptor: int, folder: Path, size: int, way_out: str) -> None:
    """Grow a file. A sparse one on a disk that fills later would kill the process with SIGBUS."""
    require_disk(folder, size - os.fstat(descriptor).st_size, way_out)
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)


def _map(file: IO[bytes]) -> mmap.mmap:
    """With huge pages: in 4 kB pages, nearly every sampled field of a large file misses the TLB.

    A file that does not fit in memory is left alone, since each miss would then read 2 MB.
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
    """Where each column starts, and then the file's size. Columns start on cache lines."""
    offsets = [64]
    for dtype, shape in layout.values():
        offsets.append(offsets[-1] + -(-capacity * dtype.itemsize * math.prod(shape) // 64) * 64)
    return offsets


def _delete(path: Path, creator: int | None) -> None:
    if creator == os.getpid():
        with suppress(OSError):
            path.unlink()
