"""Drawing samples ahead of need, in a thread."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple


class Draw(NamedTuple):
    batch: Any
    info: dict[Any, Any]
    ends_pass: bool


Rewind = Callable[[], None]


class Prefetcher:
    """Keeps `depth` samples under way, in order, and never reaches into the next pass."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._thread = ThreadPoolExecutor(1, "rbtool-prefetch")
        self._queue: deque[Future[Draw | None]] = deque()
        self._rewinds: deque[Rewind] = deque()  # One for each draw that is begun and not delivered.
        self._halted = False
        self._contents: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self.depth,)

    def take(
        self, draw: Callable[[], Draw], bookmark: Callable[[], Rewind], contents: object
    ) -> Draw:
        """The next sample. Those drawn while `contents` was another value are dropped."""
        with self._own_lock():
            if contents != self._contents:
                self._drain()
                self._contents = contents
            while len(self._queue) <= self.depth:
                self._queue.append(self._thread.submit(self._draw, draw, bookmark))
            try:
                result = self._queue[0].result()
            except BaseException:
                self._drain()
                raise
            assert result is not None
            self._queue.popleft()
            self._rewinds.popleft()
            if result.ends_pass:
                self._drain()
            return result

    @contextmanager
    def paused(self, contents: object) -> Iterator[None]:
        """Take back the samples that were not delivered, and draw none meanwhile."""
        with self._own_lock():
            rewind = self._drain()
            if rewind is not None and contents == self._contents:
                rewind()
            yield

    def _own_lock(self) -> threading.RLock:
        if self._pid != os.getpid():
            self.__init__(self.depth)  # type: ignore[misc]  # A forked child has no thread.
        return self._lock

    def _draw(self, draw: Callable[[], Draw], bookmark: Callable[[], Rewind]) -> Draw | None:
        if self._halted:
            return None
        self._halted = True  # And it stays so, should the draw fail.
        self._rewinds.append(bookmark())
        result = draw()
        self._halted = result.ends_pass
        return result

    def _drain(self) -> Rewind | None:
        """Drop what is queued. Returns the way back to before it was drawn."""
        wait([future for future in reversed(self._queue) if not future.cancel()])
        rewind = self._rewinds[0] if self._rewinds else None
        self._queue.clear()
        self._rewinds.clear()
        self._halted = False
        return rewind
