"""Large fields, such as images, as numbers that refer to frames which are each kept once.

A step's observation is usually the successor of the step before, so this nearly halves the room
that images take. `Framing` says which fields are kept so, and `Zstd` can compress them.
`FrameNumbering` gives frames their numbers as they are written, and a `FrameStore` returns frames
by number. Storages in memory and saved buffers both use these.
"""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import REWARD, Array, Key
from rbtool.errors import InputError, missing_extra, one_line
from rbtool.options import check

IMAGE_BYTES = 4096
"""Fields of this size or more are stored once by default, as it is worth the slower write."""
SMALLEST_FRAME = 64
"""Smaller fields are never kept as frames, as numbers and headers would take what is saved."""

DEFAULT_LEVEL = 3
"""The level of zstd that compressed storages and saves use unless they are told another."""
MOST_REMEMBERED = 4096
"""How many successors wait for a later write, and so how many environments may run side by side."""
_MOST_REMEMBERED_BYTES = 64 << 20

StoreCells: TypeAlias = Callable[[list[bytes]], Sequence[int]]
"""Keeps new frames and returns their numbers. A cell is the bytes of a frame, compressed or not."""


@dataclass(frozen=True)
class Framing:
    """The choice of which fields are kept as frames, and how they are compressed."""

    store_once: bool | None = None
    """Whether a field shares frames with its namesake under "next". With None, large ones do."""
    level: int | None = None
    """The level of zstd compression, or None for no compression."""

    def __post_init__(self) -> None:
        check("store_once", self.store_once, bool | None, exact=True)

    def groups(
        self, layout: Mapping[Key, tuple[np.dtype[Any], tuple[int, ...]]]
    ) -> list[tuple[Key, ...]]:
        """Return the keys that share each set of frames: a field and its successor, or one."""
        if self.store_once is False:
            return []
        smallest = SMALLEST_FRAME if self.store_once else IMAGE_BYTES
        large = {
            key: (dtype, shape)
            for key, (dtype, shape) in layout.items()
            if dtype.itemsize * math.prod(shape) >= smallest
            and dtype.isnative
            and not (dtype.hasobject or key == REWARD)
        }
        groups: list[tuple[Key, ...]] = []
        for key, field in large.items():
            if any(key in keys for keys in groups):
                continue
            partner = key[1:] if key[:1] == ("next",) else ("next", *key)
            if large.get(partner) == field and not any(partner in keys for keys in groups):
                groups.append(tuple(sorted((key, partner), key=len)))
            elif self.level is not None:
                groups.append((key,))
        return groups


class Zstd:
    """Compresses each frame by itself, without loss, so that any frame can be read alone.

    Args:
        sample: The bytes of a typical frame. As the dictionary, it makes frames like it smaller and
            quicker to read.
    """

    def __init__(self, sample: bytes = b"") -> None:
        self.sample, self._zstd = sample, require_zstd("Compressed data")
        raw = self._zstd.DICT_TYPE_RAWCONTENT
        self._dictionary = self._zstd.ZstdCompressionDict(sample, dict_type=raw) if sample else None

    def encoder(self, level: int) -> Callable[[bytes], bytes]:
        compress = self._zstd.ZstdCompressor(
            level=level,
            dict_data=self._dictionary,
            write_checksum=not self.sample,  # Damage to a dictionary would spoil every frame.
        ).compress
        # What it returns keeps the memory of the worst case, so only a copy is small.
        return lambda frame: bytes(memoryview(compress(frame)))

    def decode(self, cells: Iterable[Any], frames: Array) -> None:
        """Fill `frames` from the cells, or raise ValueError. Nothing is expanded beyond that."""
        target = frames.reshape(-1).view(np.uint8)
        # A decompressor serves one thread, and costs little beside the dictionary.
        decompressor = self._zstd.ZstdDecompressor(dict_data=self._dictionary)
        reader = decompressor.stream_reader(b"".join(cells), read_across_frames=True)
        try:
            is_exact = reader.readinto(target) == len(target) and not reader.read(1)
        except self._zstd.ZstdError as error:
            raise ValueError(str(error)) from error
        if not is_exact:
            raise ValueError("a frame has the wrong size")

    def __reduce__(self) -> tuple[Any, ...]:
        return Zstd, (self.sample,)


class FrameNumbering:
    """Numbers frames as they are written, so that an observation reuses the successor before it.

    A number is reused only for equal bytes, so no order of rows and no end flag can mislead it.

    Args:
        level: The level of zstd compression, or None for no compression.
        codec: The codec of the frames that are stored already, if those are compressed.
    """

    def __init__(self, level: int | None, codec: Zstd | None = None) -> None:
        self._level, self._codec, self._lacks_sample = level, codec, codec is None
        self._recent: OrderedDict[bytes, int] = OrderedDict()
        self._recent_bytes = 0
        self._encode: Callable[[bytes], bytes] | None = None

    def number(self, fields: Sequence[Array], store: StoreCells) -> Array:
        """Store the new frames of a field and its successor, or of one field alone.

        Returns the numbers of all their frames, as [field, row].
        """
        numbers = np.empty((len(fields), len(fields[0])), np.int64)
        if not numbers.size:
            return numbers
        encode = self._encoder(fields[-1], store)
        size = rows_per_chunk(fields[0][:1].nbytes)
        for start in range(0, numbers.shape[1], size):
            rows = slice(start, start + size)
            numbers[:, rows] = self._number_chunk([field[rows] for field in fields], encode, store)
        return numbers

    def remember(self, cell: bytes, number: int) -> None:
        """Note a stored frame that a later write may begin with, and forget the oldest ones."""
        self._claim(cell)
        self._recent[cell] = number
        self._recent_bytes += len(cell)
        while len(self._recent) > MOST_REMEMBERED or self._recent_bytes > _MOST_REMEMBERED_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[0])

    def keep_only(self, is_live: Array) -> None:
        """Forget the numbers that are about to be given to other frames."""
        self._recent = OrderedDict(
            (cell, number) for cell, number in self._recent.items() if is_live[number]
        )
        self._recent_bytes = sum(map(len, self._recent))

    def _claim(self, cell: bytes) -> int:
        """Forget a remembered frame and return its number, or return -1 for any other frame."""
        number = self._recent.pop(cell, -1)
        if number >= 0:
            self._recent_bytes -= len(cell)
        return number

    def _encoder(self, field: Array, store: StoreCells) -> Callable[[bytes], bytes]:
        """Return the function from a frame to its cell. A new codec first stores its sample."""
        if self._level is None:
            return bytes
        if self._encode is None:
            # An episode's first frame is often unlike the rest, so the sample is a later one.
            self._codec = self._codec or Zstd(field[-1].tobytes())
            if self._lacks_sample:
                store([Zstd().encoder(self._level)(self._codec.sample)])
            self._encode = self._codec.encoder(self._level)
        return self._encode

    def _number_chunk(
        self, fields: list[Array], encode: Callable[[bytes], bytes], store: StoreCells
    ) -> Array:
        # Each distinct frame gets a place, and `places` has those of the fields as [field, row].
        distinct: dict[bytes, int] = {}
        by_row = [
            [distinct.setdefault(frame.tobytes(), len(distinct)) for frame in row]
            for row in zip(*fields, strict=True)
        ]
        places = np.array(by_row).T
        cells = [encode(frame) for frame in distinct]
        numbers = np.array([self._claim(cell) for cell in cells])
        new = np.flatnonzero(numbers < 0)
        numbers[new] = store([cells[place] for place in new])

        # A later write may begin with any successor that no later row here began with.
        last_as_first, last_as_successor = np.full((2, len(cells)), -1)
        last_as_first[places[0]] = last_as_successor[places[-1]] = np.arange(places.shape[1])
        for place in np.flatnonzero(last_as_successor >= last_as_first).tolist():
            self.remember(cells[place], numbers.item(place))
        return numbers[places]


class FrameStore(ABC):
    """Numbered frames, which are arrays of one dtype and shape."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape

    @abstractmethod
    def read(self, *numbers: Array) -> list[Array]:
        """Return copies of the frames, as one array for each array of numbers."""

    def subset(self, numbers: Array) -> "FrameStore":
        """Return a copy of just these frames, as compact as here. Number 0 must come first."""
        return ArrayFrames(self.read(numbers)[0])


class ArrayFrames(FrameStore):
    """Frames that are the rows of one array."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.dtype, array.shape[1:])
        self.array = array

    def read(self, *numbers: Array) -> list[Array]:
        return [self.array.take(_not_negative(some), 0) for some in numbers]


class ZstdFrames(FrameStore):
    """Compressed frames. Frame 0 is compressed alone, and is the dictionary of all the others."""

    @abstractmethod
    def cells(self, numbers: Array) -> list[Any]:
        """Return the compressed bytes of each frame."""

    @cached_property
    def codec(self) -> Zstd:
        sample = np.empty(self.shape, self.dtype)
        Zstd().decode(self.cells(np.zeros(1, np.int64)), sample)
        return Zstd(sample.tobytes())

    def read(self, *numbers: Array) -> list[Array]:
        # Stacks and slices ask for most frames twice, and copying is quicker than decoding.
        distinct = np.unique(np.concatenate([some.ravel() for some in numbers]))
        codec = self.codec  # This checks the size of one frame, before room is made for many.
        frames = np.empty((len(distinct), *self.shape), self.dtype)
        codec.decode(self.cells(distinct), frames)
        return [frames.take(distinct.searchsorted(some), 0) for some in numbers]

    def subset(self, numbers: Array) -> FrameStore:
        cells = self.cells(numbers)
        content = np.frombuffer(bytearray().join(cells), np.uint8)
        return PackedFrames(self.dtype, self.shape, content, np.cumsum([len(one) for one in cells]))


class PackedFrames(ZstdFrames):
    """Compressed frames one after another in `content`, each up to its entry in `ends`."""

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[int, ...], content: Array, ends: Array
    ) -> None:
        super().__init__(dtype, shape)
        self.content, self.ends = content, ends

    def cells(self, numbers: Array) -> list[Any]:
        stops = self.ends[_not_negative(numbers)]
        starts = np.where(numbers, self.ends[numbers - 1], 0)
        if not ((starts >= 0) & (starts < stops) & (stops <= len(self.content))).all():
            raise ValueError("a frame lies outside its file")
        content = self.content.data
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        return [content[start:stop] for start, stop in spans]


class FrameColumn:
    """A column of frame numbers that reads like an array of the frames themselves."""

    def __init__(self, numbers: Array, frames: FrameStore) -> None:
        self.numbers, self.frames = numbers, frames
        self.dtype, self.shape = frames.dtype, (len(numbers), *frames.shape)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Array | slice) -> Array:
        return read_frames({(): self.numbers[index]}, {(): self.frames})[()]


def read_frames(fields: Mapping[Key, Any], frames: Mapping[Key, FrameStore]) -> dict[Key, Any]:
    """Return the fields, with frames in place of the numbers in those that `frames` lists."""
    found = dict(fields)
    for source, keys in _by_source(frames, fields).items():
        with reading_saved_frames():
            found.update(zip(keys, source.read(*(fields[key] for key in keys)), strict=True))
    return found


def copy_frames(fields: Mapping[Key, Any], frames: Mapping[Key, FrameStore]) -> dict[Key, Any]:
    """Return the fields, with those that `frames` lists as `FrameColumn`s over compact copies."""
    found = dict(fields)
    for source, keys in _by_source(frames, fields).items():
        kept = np.unique(np.concatenate([[0], *(fields[key] for key in keys)]))
        with reading_saved_frames():
            copy = source.subset(kept)
        found |= {key: FrameColumn(kept.searchsorted(fields[key]), copy) for key in keys}
    return found


@contextmanager
def reading_saved_frames() -> Iterator[None]:
    """Report a failure to read frames as damage, since opening a save verifies nothing."""
    try:
        yield
    except InputError:
        raise
    except (IndexError, ValueError) as error:
        raise InputError(
            f"The saved frames are damaged: {one_line(error)}. Restore them from a copy."
        ) from error


def require_zstd(what: str) -> Any:
    """Return the zstandard module, or refuse `what` with the advice to install it."""
    try:
        import zstandard
    except ImportError as error:
        raise missing_extra(what, "zstd") from error
    return zstandard


def _not_negative(numbers: Array) -> Array:
    """Refuse negative numbers, which NumPy would count from the end."""
    if numbers.min(initial=0) < 0:
        raise IndexError("a frame's number is negative")
    return numbers


def _by_source(
    frames: Mapping[Key, FrameStore], keys: Iterable[Key]
) -> dict[FrameStore, list[Key]]:
    grouped: dict[FrameStore, list[Key]] = {}
    for key in keys:
        if key in frames:
            grouped.setdefault(frames[key], []).append(key)
    return grouped
