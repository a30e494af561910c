"""How much each worker has written, which the worker itself may die before it can say."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rbtool.data.steps import DONE, Steps, count_rows
from rbtool.errors import JobError

Totals = tuple[int, int]
"""Steps, and finished episodes."""


class Receipt(NamedTuple):
    writer: str
    before: Totals
    """What the writer had committed ahead of this write, on all shards."""
    taken: Totals = (0, 0)
    """What one shard has of this write."""


class Receipts:
    """A shard's record of each writer's latest write."""

    def __init__(self) -> None:
        self._latest: dict[str, Receipt] = {}
        self._retired: set[str] = set()

    def require_active(self, receipt: Receipt) -> None:
        if receipt.writer in self._retired:
            raise JobError("This writer has been retired, and the buffer takes no more from it.")

    def record(self, receipt: Receipt, steps: Steps) -> None:
        latest = self._latest.get(receipt.writer)
        # A second piece of one write comes when another shard has been lost.
        earlier = latest.taken if latest and latest.before == receipt.before else (0, 0)
        self._latest[receipt.writer] = receipt._replace(taken=added(earlier, totals_of(steps)))

    def retire(self, writer: str) -> Receipt | None:
        self._retired.add(writer)
        return self._latest.get(writer)


def totals_of(steps: Steps) -> Totals:
    return count_rows(steps), int(np.count_nonzero(steps.get(DONE, ())))


def added(*totals: Totals) -> Totals:
    return sum(steps for steps, _ in totals), sum(episodes for _, episodes in totals)


def committed(receipts: Iterable[Receipt | None]) -> Totals:
    """From each shard's last receipt of one writer."""
    known = [receipt for receipt in receipts if receipt is not None]
    before = max((receipt.before for receipt in known), default=(0, 0))
    return added(before, *(receipt.taken for receipt in known if receipt.before == before))
