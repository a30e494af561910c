"""Collecting in a thread, no further ahead of the learner than it allows."""

import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Annotated

from rbtool.buffers.base import BatchSource
from rbtool.errors import one_line
from rbtool.options import Range, check

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 0.002


class BackgroundThread:
    """Calls `advance` whenever `may_advance`, until it returns False or the thread is stopped."""

    def __init__(self, advance: Callable[[], bool], may_advance: Callable[[], bool]) -> None:
        self._advance, self._may_advance = advance, may_advance
        self._stopping = threading.Event()
        self._error: BaseException | None = None
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="rbtool-collector", daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stopping.set()

    def abandon(self) -> None:
        """Report no error from now on, however the thread ends."""
        self._is_abandoned = True

    def join(self, timeout: float | None) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout)

    def raise_any_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self) -> None:
        try:
            while not self._stopping.is_set():
                if not self._may_advance():
                    self._stopping.wait(_SECONDS_BETWEEN_LOOKS)
                elif not self._advance():
                    return
        except BaseException as error:
            if self._is_abandoned:
                return
            self._error = error
            # The learner may be waiting for rows, and not call the collector again.
            logger.error(f"Collecting in the background has stopped: {one_line(error)}")


class LeadLimit:
    """How far ahead of a buffer's samples its collector may be, counted from now.

    Args:
        frames: How many frames have been collected so far.
        max_lead, frames_per_sample: As for a collector's `start`.
    """

    def __init__(
        self,
        buffer: BatchSource,
        frames: int,
        frames_per_batch: int,
        max_lead: int | None,
        frames_per_sample: float | None,
    ) -> None:
        if max_lead is not None or frames_per_sample is not None:
            max_lead = check("max_lead", max_lead, Annotated[int, Range(frames_per_batch)])
        self._buffer, self._rate = buffer, 1.0 if frames_per_sample is None else frames_per_sample
        self._at_no_samples = frames + (max_lead or math.inf) - self._rate * buffer.sample_count

    def most_frames(self) -> float:
        """Return the count of frames that the samples so far allow."""
        return self._at_no_samples + self._rate * self._buffer.sample_count


class FairLock:
    """A re-entrant lock that threads get in turn.

    With a plain lock, the background thread would take it again ahead of a waiting caller.
    """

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
