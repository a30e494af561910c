"""Drawing samples ahead of need, in a thread."""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple


class Draw(NamedTuple):
    batch: Any
    info: dict[Any, Any]
    ends_pass: bool


class Prefetcher:
    """Keeps `depth` samples under way, in order, and never reaches into the next pass."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "rbtool-prefetch")
        self._queue: deque[Future[Draw | None]] = deque()
        self._halted = False
        self._contents: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Prefetcher, (self.depth,)

    def take(self, draw: Callable[[], Draw], contents: object) -> Draw:
        """The next sample. Those drawn while `contents` was another value are dropped."""
        if self._pid != os.getpid():
            self.__init__(self.depth)  # type: ignore[misc]  # A forked child has no thread.
        with self._lock:
            if contents != self._contents:
                self._drain()
                self._contents = contents
            while len(self._queue) <= self.depth:
                self._queue.append(self._thread.submit(self._draw, draw))
            try:
                result = self._queue.popleft().result()
            except BaseException:
                self._drain()
                raise
            assert result is not None
            if result.ends_pass:
                self._drain()
            return result

    def clear(self) -> None:
        with self._lock:
            self._drain()

    def _draw(self, draw: Callable[[], Draw]) -> Draw | None:
        if self._halted:
            return None
        self._halted = True  # And it stays so, should the draw fail.
        result = draw()
        self._halted = result.ends_pass
        return result

    def _drain(self) -> None:
        if self._pid == os.getpid():
            wait([future for future in self._queue if not future.cancel()])
        self._queue.clear()
        self._halted = False
