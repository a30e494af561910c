"""Messages over a pipe, with their large arrays and the policy's weights in shared memory.

The memory is files without a name, so nothing is left behind however a process ends, and the size
of /dev/shm is no limit. They are read and written by system calls: running out is then an error,
where a mapping would crash.
"""

import os
import pickle
import struct
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any

import cloudpickle
import numpy as np

_COUNTS = struct.Struct("<2q")
_ENVELOPE = struct.Struct("<4q")
"""The pickle's length, and the number, slab and offset of the arrays that lie outside it."""
_SMALLEST_SHARED_BYTES = 4096


def nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rbtool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class Sender:
    """Fills its slabs in turn, so no more turns than that may wait in them unread."""

    def __init__(self, pipe: IO[bytes], slabs: Sequence[int] = ()) -> None:
        self._pipe, self._slabs = pipe, slabs
        self._slab = self._offset = 0
        self._lock = threading.Lock()

    def end_turn(self) -> None:
        if self._offset:
            self._slab, self._offset = (self._slab + 1) % len(self._slabs), 0

    def send(self, message: Any, *, through_slab: bool = False) -> None:
        """Only one thread at a time may send through the slabs."""
        large: list[memoryview] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if not (through_slab and self._slabs) or view.nbytes < _SMALLEST_SHARED_BYTES:
                return True
            large.append(view)
            return False

        body = cloudpickle.dumps(message, protocol=5, buffer_callback=stays_in_pickle)
        start = self._offset
        for view in large:
            _write(self._slabs[self._slab], view, self._offset)
            self._offset += view.nbytes
        self.send_pickled(body, [view.nbytes for view in large], start)

    def send_pickled(self, body: bytes, shared_sizes: Sequence[int] = (), offset: int = 0) -> None:
        envelope = _ENVELOPE.pack(len(body), len(shared_sizes), self._slab, offset)
        with self._lock:
            self._pipe.write(envelope + struct.pack(f"<{len(shared_sizes)}q", *shared_sizes))
            self._pipe.write(body)
            self._pipe.flush()


class Receiver:
    def __init__(self, pipe: IO[bytes], slabs: Sequence[int] = ()) -> None:
        self._pipe, self._slabs = pipe, slabs

    def receive(self) -> Any:
        """Raises EOFError once the other side has gone."""
        length, count, slab, offset = _ENVELOPE.unpack(self._read(_ENVELOPE.size))
        sizes = struct.unpack(f"<{count}q", self._read(8 * count))
        body, buffers = self._read(length), []
        for size in sizes:
            buffers.append(_read(self._slabs[slab], size, offset))
            offset += size
        return pickle.loads(body, buffers=buffers)

    def _read(self, size: int) -> bytes:
        data = self._pipe.read(size)
        if len(data) < size:
            raise EOFError
        return data


class WeightBoard:
    """One process posts, and any number read, with no lock that a killed one could keep.

    The version is odd during a write. A reader that sees it change reads again.
    """

    def __init__(self, file: int) -> None:
        self.file, self._version = file, 0

    def post(self, pickled: bytes) -> None:
        _write(self.file, memoryview(_COUNTS.pack(self._version + 1, 0)), 0)
        _write(self.file, memoryview(pickled), _COUNTS.size)
        self._version += 2
        _write(self.file, memoryview(_COUNTS.pack(self._version, len(pickled))), 0)

    def news(self) -> Any:
        """What has been posted since the last call, or None."""
        while (header := self._header())[0] != self._version:
            version, size = header
            if version % 2:
                os.sched_yield()
                continue
            pickled = _read(self.file, size, _COUNTS.size)
            if self._header() == header:
                self._version = version
                return pickled
        return None

    def _header(self) -> tuple[int, ...]:
        return _COUNTS.unpack(os.pread(self.file, _COUNTS.size, 0).ljust(_COUNTS.size, b"\0"))


def _write(file: int, view: memoryview, offset: int) -> None:
    while view:
        written = os.pwrite(file, view, offset)
        view, offset = view[written:], offset + written


def _read(file: int, size: int, offset: int) -> Any:
    data = np.empty(size, np.uint8)
    view = data.data
    while view:
        count = os.preadv(file, [view], offset)
        if not count:
            raise EOFError
        view, offset = view[count:], offset + count
    return data
