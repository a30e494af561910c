"""A short cut to small, plain HDF5 arrays, straight from the file's bytes.

The library takes longer to open an array than to read a thousand steps from it, and a dataset has
five or more for each episode. This handles what h5py writes by default, as the HDF5 File Format
Specification describes it: version 1 object headers, and uncompressed numbers that are contiguous
or under one B-tree node. It declines anything else, damage included, and the library takes over.
"""

import itertools
import math
import struct
from functools import cache, lru_cache
from typing import Any, BinaryIO

import numpy as np

from rbtool.data.steps import Array
from rbtool.formats.common.stored_columns import Content

_MOST_BYTES = 4 << 20
_MOST_HEADER_BYTES = 4096
_MOST_CHUNKS = 64
_HEADER = struct.Struct("<B7xI4x")  # Version, size of the messages.
_MESSAGE = struct.Struct("<HHB3x")  # Type, size, flags.
_NODE = struct.Struct("<6sH16x")  # Signature with type and level, number of entries.
_CHUNK_LEAF = b"TREE\x01\x00"
_SPACE, _TYPE, _LAYOUT = 0x01, 0x03, 0x08
_IRRELEVANT = (0x00, 0x04, 0x05, 0x0C, 0x12)  # Padding, fill values, attributes, a timestamp.
_IS_SHARED = 0x02
_CONTIGUOUS, _CHUNKED = b"\x03\x01", b"\x03\x02"  # The layout's version and class.
_DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"

Shape = tuple[int, ...]


class SmallArray:
    """A `Column` whose values lie in equal tiles at known places in the file."""

    content: Content = "numbers"

    def __init__(
        self,
        file: BinaryIO,
        name: str,
        dtype: np.dtype[Any],
        shape: Shape,
        tile: Shape,
        addresses: list[int],
    ) -> None:
        self.source: object = file.name
        self.name, self.dtype, self.shape = name, dtype, shape
        self._file, self._tile, self._addresses = file, tile, addresses

    def read(self, start: int, stop: int) -> Array:
        tiles = np.empty((len(self._addresses), *self._tile), self.dtype)
        for position, address in enumerate(self._addresses):
            self._file.seek(address)
            tile = tiles[position]
            if self._file.readinto(tile) != tile.nbytes:  # type: ignore[attr-defined]
                raise OSError(f"'{self.name}' lies past the end of the file")
        if self._tile[1:] == self.shape[1:]:
            return tiles.reshape(-1, *self.shape[1:])[start : min(stop, self.shape[0])]
        grid, rank = _grid(self.shape, self._tile), len(self.shape)
        interleaved = [axis + side for axis in range(rank) for side in (0, rank)]
        whole = tiles.reshape(grid + self._tile).transpose(interleaved)
        whole = whole.reshape([count * size for count, size in zip(grid, self._tile, strict=True)])
        return whole[tuple(map(slice, self.shape))][start:stop]


def small_array(file: BinaryIO, name: str, address: int) -> SmallArray | None:
    """The array whose header is at this address, if it is one of those handled here."""
    try:
        messages = _messages(file, address)
        dtype, shape = _dtypes()[messages[_TYPE].rstrip(b"\0")], _shape(messages[_SPACE])
        if not (shape and 0 < math.prod(shape) * dtype.itemsize <= _MOST_BYTES):
            return None
        tile, addresses = _tiles(file, messages[_LAYOUT], shape, dtype.itemsize)
    except (KeyError, OSError, OverflowError, ValueError, struct.error):
        return None
    return SmallArray(file, name, dtype, shape, tile, addresses)


def _messages(file: BinaryIO, address: int) -> dict[int, bytes]:
    file.seek(address)
    version, size = _HEADER.unpack(file.read(_HEADER.size))
    _expect(version == 1 and size <= _MOST_HEADER_BYTES)
    header, messages, position = file.read(size), {}, 0
    while position < size:
        kind, length, flags = _MESSAGE.unpack_from(header, position)
        position += _MESSAGE.size + length
        if kind not in _IRRELEVANT:
            # Filters, external files and the header's continuation are all messages too.
            _expect(kind in (_SPACE, _TYPE, _LAYOUT) and not flags & _IS_SHARED)
            messages[kind] = header[position - length : position]
    return messages


def _shape(message: bytes) -> Shape:
    version, rank = message[:2]
    _expect(version == 1)
    return struct.unpack_from(f"<{rank}Q", message, 8)


def _tiles(file: BinaryIO, layout: bytes, shape: Shape, itemsize: int) -> tuple[Shape, list[int]]:
    """The shape of a tile, and the address of each in row-major order."""
    if layout.startswith(_CONTIGUOUS):
        address, size = struct.unpack_from("<QQ", layout, 2)
        _expect(size == math.prod(shape) * itemsize and address < 1 << 63)  # Else never written.
        return shape, [address]
    _expect(layout.startswith(_CHUNKED))
    rank = len(shape)
    dimensions, address, *sizes = struct.unpack_from(f"<BQ{rank}I", layout, 2)
    tile = tuple(sizes)
    _expect(dimensions == rank + 1)
    expected = _tree_keys(shape, tile, itemsize)
    file.seek(address)
    _expect(_NODE.unpack(file.read(_NODE.size)) == (_CHUNK_LEAF, len(expected)))
    entry = f"<{len(expected[0])}sQ"
    node = file.read(len(expected) * struct.calcsize(entry))
    keys, addresses = zip(*struct.iter_unpack(entry, node), strict=True)
    _expect(keys == expected)
    return tile, list(addresses)


@lru_cache(maxsize=1024)
def _tree_keys(shape: Shape, tile: Shape, itemsize: int) -> tuple[bytes, ...]:
    """Where every chunk was written unfiltered: each one's size, filter mask and offsets."""
    _expect(all(tile))
    count, size = math.prod(_grid(shape, tile)), math.prod(tile) * itemsize
    _expect(count <= _MOST_CHUNKS and count * size <= 2 * _MOST_BYTES)
    corners = itertools.product(*(range(0, *pair) for pair in zip(shape, tile, strict=True)))
    return tuple(struct.pack(f"<II{len(shape)}QQ", size, 0, *corner, 0) for corner in corners)


def _grid(shape: Shape, tile: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, tile, strict=True))


@cache
def _dtypes() -> dict[bytes, np.dtype[Any]]:
    """By their messages, which the library's encoding of a type holds after two bytes."""
    import h5py

    types = {name: h5py.h5t.py_create(np.dtype(name), logical=True) for name in _DTYPES.split()}
    return {one.encode()[2:].rstrip(b"\0"): np.dtype(name) for name, one in types.items()}


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("The library must read this array.")
