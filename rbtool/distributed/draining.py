"""Moving rows out of the shards, for a save that grows while they stay small."""

from collections.abc import Callable

import numpy as np

from rbtool.data.steps import DONE, EPISODE_ID, Array, Steps, concatenate, take_rows
from rbtool.distributed.actors import Shards
from rbtool.distributed.saving import merged_order

_SCATTER = 0x2545F4914F6CDD1D


class Drain:
    """The rows must have a collector's episode ids."""

    def __init__(self, shards: Shards, reserve_ids: Callable[[int], int]) -> None:
        self._shards, self._reserve_ids = shards, reserve_ids
        self._new_ids: dict[tuple[int, int], int] = {}
        self._last_marks: dict[int, Array] = {}

    def waiting_bytes(self) -> int:
        """What `take` would now bring into this process."""
        statuses = self._shards.ask_all("status").values()
        return sum(status.length * status.plain_row_bytes for status in statuses)

    def take(self) -> Steps:
        """All rows, oldest first."""
        drained = {k: reply for k, reply in self._shards.ask_all("drain").items() if reply}
        if not drained:
            return {}
        marks = {k: stamps + steps[EPISODE_ID] * _SCATTER for k, (steps, stamps) in drained.items()}
        self._last_marks |= marks
        pieces = [
            self._without_repeats_or_gaps(k, steps, stamps, marks[k])
            for k, (steps, stamps) in drained.items()
        ]
        order = merged_order([stamps for _, stamps in pieces])
        return take_rows(concatenate([steps for steps, _ in pieces]), order)

    def _without_repeats_or_gaps(
        self, shard: int, steps: Steps, stamps: Array, marks: Array
    ) -> tuple[Steps, Array]:
        """Allow for the episodes that have come to this shard from a lost one."""
        has_moved = steps[EPISODE_ID] % len(self._shards) != shard
        if not has_moved.any():
            return steps, stamps
        # That shard may have given up a write, and died before it could tell the writer.
        elsewhere = [one for k, one in self._last_marks.items() if k != shard]
        is_new = ~(has_moved & np.isin(marks, np.concatenate([marks[:0], *elsewhere])))
        steps, has_moved = take_rows(steps, is_new), has_moved[is_new]
        # Steps between an episode's saved start and these may be gone, so they start another.
        old_ids, places = np.unique(steps[EPISODE_ID][has_moved], return_inverse=True)
        names = [(shard, old) for old in old_ids.tolist()]
        unseen = [name for name in names if name not in self._new_ids]
        first = self._reserve_ids(len(unseen))
        self._new_ids |= {name: first + number for number, name in enumerate(unseen)}
        steps[EPISODE_ID][has_moved] = np.array([self._new_ids[name] for name in names])[places]
        for ended in np.unique(places[steps[DONE].reshape(-1)[has_moved]]):
            del self._new_ids[names[ended]]
        return steps, stamps[is_new]
