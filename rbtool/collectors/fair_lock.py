"""A lock that threads get in turn."""

import threading
import time


class FairLock:
    """Re-entrant. A thread that releases it cannot take it again ahead of one that waits."""

    def __init__(self) -> None:
        self._lock, self._turnstile = threading.Lock(), threading.Lock()
        self._holder: int | None = None
        self._depth = 0

    def acquire(self, timeout: float | None = None) -> bool:
        if self._holder != threading.get_ident():
            deadline = None if timeout is None else time.monotonic() + timeout
            if not self._turnstile.acquire(timeout=_seconds_until(deadline)):
                return False
            try:
                if not self._lock.acquire(timeout=_seconds_until(deadline)):
                    return False
            finally:
                self._turnstile.release()
            self._holder = threading.get_ident()
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._holder = None
            self._lock.release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


def _seconds_until(deadline: float | None) -> float:
    return -1 if deadline is None else max(0, deadline - time.monotonic())
