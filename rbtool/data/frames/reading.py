"""Frames by their numbers, and the columns that are made of such numbers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from rbtool.data.frames.compression import Zstd
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError, one_line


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
