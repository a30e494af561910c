"""Quick 64-bit hashes of rows, for finding equal ones and for picking some without a pattern."""

import zlib

import numpy as np

from rbtool.data.steps import Array


def scrambled(numbers: Array) -> Array:
    """Each number's bits, mixed by the last steps of SplitMix64."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def row_hashes(*columns: Array) -> Array:
    total, used = np.zeros(len(columns[0]), np.uint64), 0
    for column in columns:
        words = _as_words(column)
        factors = scrambled(np.arange(used, used := used + words.shape[1])) | np.uint64(1)
        total += np.einsum("ij,j->i", words, factors)
    return scrambled(total)


def _as_words(column: Array) -> Array:
    """Words of at most 32 bits. In wider ones, two flipped signs would cancel."""
    if column.dtype.hasobject:
        texts = (ascii(row).encode() for row in column.tolist())
        return np.fromiter(map(zlib.crc32, texts), np.uint32, len(column))[:, None]
    raw = np.ascontiguousarray(column).reshape(len(column), -1).view(np.uint8)
    return raw if raw.shape[1] % 4 else raw.view(np.uint32)
