"""What a pool needs of the place where its workers run: local processes, or Ray actors."""

from collections.abc import Callable
from typing import Any, Protocol

from rbtool.buffers.tally import Tally
from rbtool.collectors.workers.messages import Failure


class Worker(Protocol):
    """The collector's handle on one worker."""

    last_heard: float

    def send(self, message: Any) -> None:
        """Returns at once. Bytes are taken to be a pickled message."""

    def has_ended(self) -> bool: ...

    def explain_end(self) -> Failure: ...

    def explain_silence(self, seconds: float, is_started: bool) -> Failure:
        """This takes a moment."""

    def ask_to_stop(self) -> None: ...

    def end(self, seconds: float) -> None:
        """Wait this long for it to stop, and then kill it."""

    def stop_writing(self) -> Tally:
        """All that it has written to a buffer itself. It can write no more afterwards."""


OnMessage = Callable[[Worker, Any], None]
"""Is given a worker and each of its messages, and an `EOFError` after the last."""


class Host(Protocol):
    def launch(self, number: int, on_message: OnMessage) -> Worker:
        """Start the worker of this number, or its replacement. It gets the latest weights."""

    def push(self, pickled_weights: bytes) -> None:
        """They hold for every order that is sent afterwards. Any thread may call this."""

    def close(self) -> None:
        """Once the workers have ended."""
