"""A worker's main loop, whatever carries its messages."""

import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rbtool.collectors.workers.messages import (
    Begin,
    Cut,
    Failure,
    NewWeights,
    Order,
    Reset,
    Start,
    Stop,
)
from rbtool.collectors.workers.serving import Server


class Runner:
    """One thread calls `run`, and another `accept`. A third reports the progress.

    Args:
        send: Takes a message for the collector, or None as a sign of life.
        posted_weights: Gives any new weights, where they do not come as messages.
    """

    def __init__(
        self,
        send: Callable[[Any], None],
        seconds_between_reports: float,
        posted_weights: Callable[[], Any] | None = None,
    ) -> None:
        self._send, self._seconds_between_reports = send, seconds_between_reports
        self._new_weights = posted_weights or self._sent_weights
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._server: Server | None = None
        self._weights: list[bytes] = []
        self._last_cut = -1

    def accept(self, message: Any) -> None:
        """An exception stands for a message that could not be read."""
        if isinstance(message, Stop):
            self._stopping.set()
            self._cut(sys.maxsize)
        if isinstance(message, Cut):
            self._cut(message.last_order)
        elif isinstance(message, NewWeights):
            self._weights[:] = [message.pickled]
        else:
            self._inbox.put(message)

    def run(self) -> None:
        reporter = threading.Thread(target=self._report, daemon=True)
        reporter.start()
        try:
            while not isinstance(message := self._inbox.get(), Stop):
                if self._stopping.is_set() or not self._handle(message):
                    break
        except BaseException as error:
            with suppress(OSError):
                self._send(Failure.of(error))
        finally:
            self._stopping.set()
            if self._server is not None:
                self._server.rollout.simulator.close()
            # What a daemon thread holds is never freed, and ale-py reports that as a leak at exit.
            self._server = None
            reporter.join(self._seconds_between_reports)

    def _handle(self, message: Any) -> bool:
        """False once the worker has failed."""
        if isinstance(message, BaseException):
            raise message
        if isinstance(message, Start):
            self._server = Server(message, self._send)
            self._send(self._server.source)
        server = self._server
        assert server is not None
        if isinstance(message, Begin):
            server.begin(message)
        elif isinstance(message, Reset):
            server.rollout.reset()
        elif isinstance(message, Order):
            if (news := self._new_weights()) is not None:
                server.load(news)
            server.cut(self._last_cut)
            return server.fulfil(message)
        return True

    def _sent_weights(self) -> bytes | None:
        return self._weights.pop() if self._weights else None

    def _report(self) -> None:
        """Hand over the steps made so far, and give a sign of life if there has been a step."""
        reported = 0
        while not self._stopping.wait(self._seconds_between_reports):
            if (server := self._server) is not None:
                server.hand_over()
                if server.rollout.steps_begun != reported:
                    reported = server.rollout.steps_begun
                    with suppress(OSError):
                        self._send(None)

    def _cut(self, last_order: int) -> None:
        self._last_cut = last_order
        if (server := self._server) is not None:
            server.cut(last_order)
