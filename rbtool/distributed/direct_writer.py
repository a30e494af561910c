"""A worker that writes its steps to a remote buffer itself, and reports only their count."""

import time
from dataclasses import replace

from rbtool.collectors.delivery import join_parts, require_fixed_shapes
from rbtool.collectors.episodes import IdExchange, StepTally
from rbtool.collectors.workers.worker import Reply
from rbtool.data.steps import EPISODE_ID
from rbtool.distributed.actors import SECONDS_TO_ANSWER
from rbtool.distributed.writing import WriteHandle

_IDS_AT_ONCE = 61
"""A prime, since an id picks the shard: workers then start on different ones."""
_SECONDS_TO_NOTICE_A_LOST_SHARD = SECONDS_TO_ANSWER + 30


class DirectWriter:
    def __init__(self, handle: WriteHandle) -> None:
        self._handle, self._ids = handle, IdExchange(self._reserve)
        self._spare_ids = range(0)
        self._written = StepTally()
        self._writing_since: float | None = None

    def write(self, reply: Reply) -> Reply:
        """The reply, once its steps are committed, with a count in their place."""
        if reply.steps:
            self._writing_since = time.monotonic()
            try:
                steps = join_parts([reply.steps])
                require_fixed_shapes(steps)
                ids = self._ids.exchange(steps[EPISODE_ID], reply.open_episodes)
                self._handle.write({**steps, EPISODE_ID: ids})
            finally:
                self._writing_since = None
            self._written += StepTally.of(steps)
        return replace(reply, steps={}, written=self._written)

    def is_waiting_for_buffer(self) -> bool:
        """For a while, that is no sign of a hung worker."""
        since = self._writing_since
        return since is not None and time.monotonic() - since < _SECONDS_TO_NOTICE_A_LOST_SHARD

    def _reserve(self, count: int) -> int:
        if count > len(self._spare_ids):
            first = self._handle.reserve_episode_ids(count + _IDS_AT_ONCE - 1)
            self._spare_ids = range(first, first + count + _IDS_AT_ONCE - 1)
        first, self._spare_ids = self._spare_ids.start, self._spare_ids[count:]
        return first
