"""Lossless compression of frames, each on its own so that any can be read alone."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import missing_extra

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
