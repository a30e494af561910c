"""Giving frames their numbers, so that a step's observation has that of the successor before it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.frames.compression import Zstd
from rbtool.data.steps import Array

MOST_REMEMBERED = 4096
"""Successors that a later write may begin with; so also the most environments side by side."""
_MOST_REMEMBERED_BYTES = 64 << 20

Store = Callable[[list[bytes]], Sequence[int]]
"""Keeps new frames, as their possibly compressed bytes, and gives their numbers."""


class Numbering:
    """A number is reused only for equal bytes, so no order of rows and no flag can mislead it.

    Args:
        level: Of zstd, or None for no compression.
        codec: That of the frames stored so far, if they are compressed.
    """

    def __init__(self, level: int | None, codec: Zstd | None = None) -> None:
        self._level, self._codec, self._lacks_sample = level, codec, codec is None
        self._recent: OrderedDict[bytes, int] = OrderedDict()
        self._recent_bytes = 0
        self._encode: Callable[[bytes], bytes] | None = None

    def number(self, fields: Sequence[Array], store: Store) -> Array:
        """The numbers of a field and its successor, or of one field, as [field, row]."""
        numbers = np.empty((len(fields), len(fields[0])), np.int64)
        if not numbers.size:
            return numbers
        encode, size = self._encoder(fields[-1], store), rows_per_chunk(fields[0][:1].nbytes)
        for start in range(0, numbers.shape[1], size):
            rows = slice(start, start + size)
            numbers[:, rows] = self._number([field[rows] for field in fields], encode, store)
        return numbers

    def remember(self, cell: bytes, number: int) -> None:
        self._claim(cell)
        self._recent[cell] = number
        self._recent_bytes += len(cell)
        while len(self._recent) > MOST_REMEMBERED or self._recent_bytes > _MOST_REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[0])

    def keep_only(self, is_live: Array) -> None:
        """Forget the numbers that are about to be given to other frames."""
        self._recent = OrderedDict((c, n) for c, n in self._recent.items() if is_live[n])
        self._recent_bytes = sum(map(len, self._recent))

    def _claim(self, cell: bytes) -> int:
        """The number that it is remembered by, once. Otherwise -1."""
        number = self._recent.pop(cell, -1)
        self._recent_bytes -= len(cell) * (number >= 0)
        return number

    def _encoder(self, field: Array, store: Store) -> Callable[[bytes], bytes]:
        if self._level is None:
            return bytes
        if self._encode is None:
            # An episode's first frame is often unlike the rest, so the sample is a later one.
            self._codec = self._codec or Zstd(field[-1].tobytes())
            if self._lacks_sample:
                store([Zstd().encoder(self._level)(self._codec.sample)])
            self._encode = self._codec.encoder(self._level)
        return self._encode

    def _number(self, fields: list[Array], encode: Callable[[bytes], bytes], store: Store) -> Array:
        places: dict[bytes, int] = {}
        rows = zip(*fields, strict=True)
        found = np.array(
            [[places.setdefault(f.tobytes(), len(places)) for f in row] for row in rows]
        ).T
        cells = [encode(frame) for frame in places]
        numbers = np.array([self._claim(cell) for cell in cells])
        new = np.flatnonzero(numbers < 0)
        numbers[new] = store([cells[place] for place in new])
        latest = np.full((2, len(cells)), -1)
        latest[0, found[0]] = latest[1, found[-1]] = np.arange(found.shape[1])
        for place in np.flatnonzero(latest[1] >= latest[0]).tolist():  # No later row began with it.
            self.remember(cells[place], numbers.item(place))
        return numbers[found]
