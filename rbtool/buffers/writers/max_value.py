"""The writer that keeps the best rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from rbtool.buffers.rows import Reduction, Rows, reduce_rows
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.writers.base import Writer
from rbtool.data.steps import REWARD, Array, dotted, to_dotted_key
from rbtool.errors import InputError
from rbtool.options import checked

if TYPE_CHECKING:
    from rbtool.buffers.kernels import RankTree


class MaxValueWriter(Writer):
    """Keeps the top rows by `rank_key`. On a tie, the row that is already there stays.

    Args:
        rank_key: The field to rank by, which is `next.reward` by default.
        reduction: Makes one rank of a row's several values, such as a trajectory's rewards.
    """

    keeps_episodes = False
    _derived = ("_ranks",)

    @checked
    def __init__(
        self, rank_key: str | Sequence[str] | None = None, reduction: Reduction = "sum"
    ) -> None:
        self.rank_key = REWARD if rank_key is None else to_dotted_key("rank_key", rank_key)
        self.reduction = reduction
        self._ranks: RankTree | None = None  # It follows from the rows, so it is never saved.

    def register_storage(self, storage: Storage) -> None:
        if storage.max_size is None:
            raise InputError(
                "The max-value writer keeps a set number of rows. Set the storage's max_size."
            )
        super().register_storage(storage)

    def write(self, storage: Storage, rows: Rows) -> Array:
        ranks = self._rank(storage.field_of(rows, self.rank_key))
        # The tree runs ahead of the storage here, so it is kept only if the write succeeds.
        tree, self._ranks = self._rank_tree(storage), None
        slots = tree.admit(ranks, len(storage))
        # A later row of the batch may have displaced an earlier one.
        _, last = np.unique(slots[::-1], return_index=True)
        kept = len(slots) - 1 - last
        kept = kept[slots[kept] >= 0]
        if len(kept):
            storage.replace(slots[kept], rows.take(kept))
        storage.episodic, self._ranks = False, tree
        placed = np.full(len(slots), -1)
        placed[kept] = slots[kept]
        return placed

    def check_write(self, rows: Rows) -> None:
        assert self.storage is not None
        self._rank(self.storage.field_of(rows, self.rank_key))

    def on_write(self, slots: Array, rows: Rows) -> None:
        if self._ranks is not None and self.storage is not None:
            self._ranks.set(slots, self._rank(self.storage.field_of(rows, self.rank_key)))

    def on_reset(self) -> None:
        self._ranks = None

    def _rank_tree(self, storage: Storage) -> "RankTree":
        from rbtool.buffers.kernels import RankTree

        if self._ranks is not None:
            return self._ranks
        assert storage.max_size is not None
        filled = np.arange(len(storage))
        ranks = self._rank(storage.field(self.rank_key, filled)) if len(filled) else np.zeros(0)
        return RankTree(ranks, storage.max_size)

    def _rank(self, values: Array | None) -> Array:
        name = dotted(self.rank_key)
        if values is None:
            raise InputError(
                f"The max-value writer ranks rows by '{name}', which these lack. Set rank_key."
            )
        ranks = reduce_rows(values, self.reduction)
        if np.isnan(ranks).any():
            raise InputError(
                f"'{name}' is NaN or absent in row {np.isnan(ranks).argmax()}, which therefore "
                "has no rank. Correct or remove that row."
            )
        return ranks
