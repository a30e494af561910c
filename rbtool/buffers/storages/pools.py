"""A storage's frames: in memory, compressed in memory, or in a scratch file."""

import math
import mmap
import tempfile
import weakref
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.buffers.storages.scratch import reserve
from rbtool.data.files import make_folder
from rbtool.data.frames import FrameNumbering, Frames, ZstdFrames
from rbtool.data.steps import Array


class Pool(Frames):
    """Frames that rows refer to. Those that none does any more are found now and then, and reused.

    Unlike counting references, that costs a write nothing, and no interruption can upset it.
    """

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], level: int | None = None
    ) -> None:
        super().__init__(dtype, shape)
        self.frame_bytes = dtype.itemsize * math.prod(shape)
        self._numbering = FrameNumbering(level)
        self._free: list[int] = []
        self._size = self._added_since_sweep = 0

    @abstractmethod
    def _put(self, numbers: list[int], cells: list[bytes]) -> None:
        """Numbers past the highest so far follow it directly."""

    def held_bytes(self) -> int:
        return self._size * self.frame_bytes

    def add(self, fields: Sequence[Array], in_use: Sequence[Array]) -> Array:
        """The numbers of the fields' frames. `in_use` has all that rows refer to so far."""
        if self._added_since_sweep > max(16, self._size // 128):
            self._sweep(in_use)
        return self._numbering.number(fields, self._store)

    def replace(self, old: Array, fields: Sequence[Array], in_use: Sequence[Array]) -> Array:
        """As `add`, but unchanged rows go on sharing their frames with their neighbours."""
        changed = [
            row
            for row, own in enumerate(old.T)
            if self.read(own)[0].tobytes() != b"".join(field[row].tobytes() for field in fields)
        ]
        if changed:
            old[:, changed] = self.add([field[changed] for field in fields], in_use)
        return old

    def _store(self, cells: list[bytes]) -> list[int]:
        reused = [self._free.pop() for _ in range(min(len(cells), len(self._free)))]
        size = self._size + len(cells) - len(reused)
        numbers = [*reused, *range(self._size, size)]
        self._put(numbers, cells)
        self._size = size
        self._added_since_sweep += len(cells)
        return numbers

    def _sweep(self, in_use: Sequence[Array]) -> None:
        is_live = np.zeros(self._size, bool)
        is_live[0] = True  # It may be the others' dictionary.
        for numbers in in_use:
            is_live[numbers] = True
        if not is_live.all():
            self._numbering.keep_only(is_live)
        self._free, self._added_since_sweep = np.flatnonzero(~is_live).tolist(), 0


class MemoryPool(Pool):
    """Each frame is a `bytes` of its own, so the pool grows without moving any."""

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], level: int | None = None
    ) -> None:
        super().__init__(dtype, shape, level)
        self._cells: list[bytes] = []

    def cells(self, numbers: Array) -> list[Any]:
        return list(map(self._cells.__getitem__, numbers.ravel().tolist()))

    def read(self, *numbers: Array) -> list[Array]:
        # Joining the bytes would be shorter, but only NumPy asks for huge pages for a large batch.
        found, size = (
            [np.empty((*some.shape, *self.shape), self.dtype) for some in numbers],
            self.frame_bytes,
        )
        for some, frames in zip(numbers, found, strict=True):
            target = frames.reshape(-1).view(np.uint8).data
            for start, cell in zip(range(0, len(target), size), self.cells(some), strict=True):
                target[start : start + size] = cell
        return found

    def _put(self, numbers: list[int], cells: list[bytes]) -> None:
        for number, cell in zip(numbers, cells, strict=True):
            self._cells[number : number + 1] = [cell]


class CompressedPool(MemoryPool, ZstdFrames):
    read = ZstdFrames.read

    def held_bytes(self) -> int:
        some = self._cells[:: len(self._cells) // 256 + 1]
        return sum(map(len, some)) * len(self._cells) // max(1, len(some))


class FilePool(Pool):
    """The file has no name, so it goes with the process however that ends."""

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], folder: Path, way_out: str
    ) -> None:
        super().__init__(dtype, shape)
        make_folder(folder)
        self._folder, self._way_out = folder, way_out
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._array: Array = np.empty((0, *shape), dtype)

    def read(self, *numbers: Array) -> list[Array]:
        return [self._array.take(some, 0) for some in numbers]

    def make_room(self, count: int) -> None:
        size = count * self.frame_bytes
        reserve(self._file.fileno(), self._folder, size, self._way_out)
        mapped = mmap.mmap(self._file.fileno(), size)
        self._array = np.ndarray((count, *self.shape), self.dtype, mapped)

    def _put(self, numbers: list[int], cells: list[bytes]) -> None:
        if (needed := max(numbers, default=0) + 1) > len(self._array):
            self.make_room(needed + needed // 64 + 16)
        frames = np.frombuffer(b"".join(cells), self.dtype)
        self._array[numbers] = frames.reshape(len(cells), *self.shape)
