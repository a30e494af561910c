"""A sample's way from several shards to the learner: as plain arrays, joined and wrapped once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from rbtool.buffers.base import Draw
from rbtool.buffers.rows import batch_rows
from rbtool.buffers.samples import name_time
from rbtool.buffers.tensors import to_host
from rbtool.buffers.trees import Tree, describe
from rbtool.data.steps import TRUNCATED, Array, Steps
from rbtool.distributed.indices import in_places, to_index


@dataclass
class Piece:
    """One shard's part of a sample."""

    tree: Tree
    leaves: Steps
    info: dict[Any, Array]

    @classmethod
    def of(cls, draw: Draw) -> Self:
        info = {key: to_host(values) for key, values in draw.info.items()}
        return cls(describe(draw.batch, batched=True), batch_rows(draw.batch, {}).columns, info)

    def name_shard(self, shard: int, num_shards: int) -> None:
        self._change("index", lambda slots: to_index(shard, slots, num_shards))

    def scale_weights(self, factor: float) -> None:
        self._change("priority_weight", lambda weights: weights * np.float32(factor))

    def _change(self, name: str, function: Any) -> None:
        self.info[name] = function(self.info[name])
        if self.tree.kind == "tensordict":  # Only these carry the sampler's values.
            self.leaves[name,] = function(self.leaves[name,])


def join_sample(
    pieces: list[Piece], places: Array, is_flat_slices: bool
) -> tuple[Any, dict[Any, Any]]:
    """The batch and its info. `places` says where each drawn row or slice goes."""
    if is_flat_slices:
        ends = np.concatenate([piece.info[TRUNCATED].reshape(-1) for piece in pieces])
        order = np.argsort(places[np.cumsum(ends) - ends], kind="stable")
        places = np.argsort(order)
    leaves = join_fields([piece.leaves for piece in pieces], places)
    info = join_fields([piece.info for piece in pieces], places)
    batch = pieces[0].tree.build(leaves, (len(places),))
    if "mask" in info:
        name_time(batch)
    return batch, {key: torch.from_numpy(values) for key, values in info.items()}


def join_fields(pieces: list[Any], places: Array) -> dict[Any, Array]:
    """Always copies: what comes from Ray's object store is read-only."""
    first: Mapping[Any, Array] = pieces[0]
    return {key: in_places([piece[key] for piece in pieces], places) for key in first}
