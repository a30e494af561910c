"""Indices that name a shard and a slot, and so stay the same as the shards grow."""

import numpy as np

from rbtool.data.steps import Array

SPAN = 10**12
"""Shard s's slot n is (s + 1) * SPAN + n. Lower numbers are positions among all rows."""


def to_index(shard: int | Array, slots: Array, num_shards: int) -> Array:
    """With one shard, slots and positions are the same thing."""
    return slots if num_shards == 1 else slots + (np.asarray(shard, np.int64) + 1) * SPAN


def from_index(index: Array, num_shards: int) -> tuple[Array, Array]:
    """The shard and the slot of each."""
    if num_shards == 1:
        return np.zeros_like(index), index
    shards, slots = np.divmod(index, SPAN)
    if (wrong := (shards < 1) | (shards > num_shards)).any():
        raise IndexError(f"Row {index[wrong][0]} is on none of the {num_shards} shards.")
    return shards - 1, slots


def from_positions(positions: Array, lengths: Array) -> Array:
    """The indices of rows that are counted shard after shard."""
    ends = np.cumsum(lengths)
    shards = np.searchsorted(ends, positions, side="right")
    return to_index(shards, positions - (ends - lengths)[shards], len(lengths))


def by_shard(shards: Array) -> dict[int, Array]:
    """For each shard that is named, where it is. The lowest comes first."""
    order = np.argsort(shards, kind="stable")
    names, starts = np.unique(shards[order], return_index=True)
    return dict(zip(names.tolist(), np.split(order, starts[1:]), strict=False))


def in_places(pieces: list[Array], places: Array) -> Array:
    """The pieces' rows in one new array, where the nth of them goes to `places[n]`."""
    joined = np.empty((len(places), *pieces[0].shape[1:]), pieces[0].dtype)
    start = 0
    for piece in pieces:
        joined[places[start : start + len(piece)]] = piece
        start += len(piece)
    return joined
