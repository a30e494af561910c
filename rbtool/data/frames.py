"""Which fields are kept as frames."""

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import REWARD, Array, Key
from rbtool.errors import InputError, missing_extra, one_line

IMAGE_BYTES = 4096
"""From this size on, the saving is worth a slower write unasked."""
SMALLEST_FRAME = 64
"""Below this size, numbers and headers would take what was saved."""


@dataclass(frozen=True)
class Framing:
    store_once: bool | None = None
    """Whether a field shares frames with its namesake under "next". None is for large fields."""
    level: int | None = None
    """Of zstd. None leaves the frames as they are."""

    def __post_init__(self) -> None:
        if not (self.store_once is None or isinstance(self.store_once, bool)):
            raise InputError(f"store_once must be true, false or None, not {self.store_once!r}.")

    def groups(
        self, layout: Mapping[Key, tuple[np.dtype[Any], tuple[int, ...]]]
    ) -> list[tuple[Key, ...]]:
        """The fields that share one set of frames: a field and its successor, or one alone."""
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


DEFAULT_LEVEL = 3


def require_zstd(what: str) -> Any:
    try:
        import zstandard
    except ImportError as error:
        raise missing_extra(what, "zstd") from error
    return zstandard


class Zstd:
    """A sample frame is the dictionary, which makes frames like it smaller and quicker to read.

    Args:
        sample: Its bytes. With none, frames are compressed alone.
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
        """Fill the array, or raise ValueError. A cell that holds more is never expanded further."""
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


class Frames(ABC):
    """Numbered arrays of one dtype and shape."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> None:
        self.dtype, self.shape = dtype, shape

    @abstractmethod
    def read(self, *numbers: Array) -> list[Array]:
        """For each array of numbers, copies of those frames."""

    def subset(self, numbers: Array) -> "Frames":
        """A copy of just these frames, as compact as they are here. Number 0 must come first."""
        return ArrayFrames(self.read(numbers)[0])


class ArrayFrames(Frames):
    def __init__(self, array: Array) -> None:
        super().__init__(array.dtype, array.shape[1:])
        self.array = array

    def read(self, *numbers: Array) -> list[Array]:
        return [self.array.take(_not_negative(some), 0) for some in numbers]


class ZstdFrames(Frames):
    """Frame 0 is compressed alone, and is the dictionary of all the others."""

    @abstractmethod
    def cells(self, numbers: Array) -> list[Any]:
        """The compressed bytes of each frame."""

    @cached_property
    def codec(self) -> Zstd:
        sample = np.empty(self.shape, self.dtype)
        Zstd().decode(self.cells(np.zeros(1, np.int64)), sample)
        return Zstd(sample.tobytes())

    def read(self, *numbers: Array) -> list[Array]:
        # Stacks and slices ask for most frames twice, and copying is quicker than decoding.
        distinct = np.unique(np.concatenate([some.ravel() for some in numbers]))
        codec = self.codec  # It checks the size of a frame, before there is room made for many.
        frames = np.empty((len(distinct), *self.shape), self.dtype)
        codec.decode(self.cells(distinct), frames)
        return [frames.take(distinct.searchsorted(some), 0) for some in numbers]

    def subset(self, numbers: Array) -> Frames:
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
        return [content[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]


class FrameColumn:
    """Reads like an array, and fetches only the rows that are asked for."""

    def __init__(self, numbers: Array, frames: Frames) -> None:
        self.numbers, self.frames = numbers, frames
        self.dtype, self.shape = frames.dtype, (len(numbers), *frames.shape)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: Array | slice) -> Array:
        return read_frames({(): self.numbers[index]}, {(): self.frames})[()]


def read_frames(fields: Mapping[Key, Any], frames: Mapping[Key, Frames]) -> dict[Key, Any]:
    """The fields, with frames in place of the numbers of those that `frames` lists."""
    found = dict(fields)
    for source, keys in _by_source(frames, fields).items():
        with reading_saved_frames():
            found.update(zip(keys, source.read(*(fields[key] for key in keys)), strict=True))
    return found


def copy_frames(fields: Mapping[Key, Any], frames: Mapping[Key, Frames]) -> dict[Key, Any]:
    """As `read_frames`, but those fields become `FrameColumn`s over compact copies."""
    found = dict(fields)
    for source, keys in _by_source(frames, fields).items():
        kept = np.unique(np.concatenate([[0], *(fields[key] for key in keys)]))
        with reading_saved_frames():
            copy = source.subset(kept)
        found |= {key: FrameColumn(kept.searchsorted(fields[key]), copy) for key in keys}
    return found


@contextmanager
def reading_saved_frames() -> Iterator[None]:
    """Opening a save verifies nothing, so that it takes constant time."""
    try:
        yield
    except InputError:
        raise
    except (IndexError, ValueError) as error:
        raise InputError(
            f"The saved frames are damaged: {one_line(error)}. Restore them from a copy."
        ) from error


def _not_negative(numbers: Array) -> Array:
    """NumPy would count those from the end."""
    if numbers.min(initial=0) < 0:
        raise IndexError("a frame's number is negative")
    return numbers


def _by_source(frames: Mapping[Key, Frames], keys: Iterable[Key]) -> dict[Frames, list[Key]]:
    grouped: dict[Frames, list[Key]] = {}
    for key in keys:
        if key in frames:
            grouped.setdefault(frames[key], []).append(key)
    return grouped


MOST_REMEMBERED = 4096
"""Successors that a later write may begin with; so also the most environments side by side."""
_MOST_REMEMBERED_BYTES = 64 << 20

Store = Callable[[list[bytes]], Sequence[int]]
"""Keeps new frames, as their possibly compressed bytes, and gives their numbers."""


class FrameNumbering:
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
