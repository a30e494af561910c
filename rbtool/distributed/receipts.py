"""How much each worker has written, which the worker itself may die before it can say."""

from collections.abc import Iterable
from typing import NamedTuple

from rbtool.collectors.episodes import StepTally
from rbtool.data.steps import Steps
from rbtool.errors import JobError


class Receipt(NamedTuple):
    writer: str
    before: StepTally
    """What the writer had committed ahead of this write, on all shards."""
    taken: StepTally = StepTally()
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
        earlier = latest.taken if latest and latest.before == receipt.before else StepTally()
        self._latest[receipt.writer] = receipt._replace(taken=earlier + StepTally.of(steps))

    def retire(self, writer: str) -> Receipt | None:
        self._retired.add(writer)
        return self._latest.get(writer)


def committed(receipts: Iterable[Receipt | None]) -> StepTally:
    """From each shard's last receipt of one writer."""
    known = [receipt for receipt in receipts if receipt is not None]
    before = max((receipt.before for receipt in known), default=StepTally())
    return sum((receipt.taken for receipt in known if receipt.before == before), before)
