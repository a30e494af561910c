"""A worker as a Ray actor.

Torch and the user's code are imported only once the actor has adopted its surroundings.
"""

import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import cloudpickle

from rbtool.distributed.surroundings import Surroundings

if TYPE_CHECKING:
    from rbtool.distributed.direct_writer import DirectWriter
    from rbtool.distributed.writing import WriteHandle

THREADS = 3
"""One waits in `hear`, one is for `tell`, and one for `stack`."""

_SMALLEST_SHARED_BYTES = 1 << 16

Packed = tuple[bytes, list[Any]]


def pack(message: Any) -> Packed:
    """Large arrays stay outside the pickle, so that Ray copies them once, into its store."""
    import numpy as np

    large = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes < _SMALLEST_SHARED_BYTES:
            return True
        large.append(np.frombuffer(view, np.uint8))
        return False

    return cloudpickle.dumps(message, protocol=5, buffer_callback=stays_in_pickle), large


def unpack(packed: Packed) -> Any:
    """With copies, since arrays in Ray's store are read-only and would keep it full."""
    body, large = packed
    return pickle.loads(body, buffers=[array.copy() for array in large])


class RolloutWorker:
    """The runner has a thread of its own, since Ray keeps the main one."""

    def __init__(
        self,
        surroundings: Surroundings,
        variables_to_keep: Collection[str],
        seconds_between_reports: float,
    ) -> None:
        os.dup2(2, 1)
        surroundings.adopt(variables_to_keep)
        from rbtool.collectors.workers.worker import WorkerLoop

        self._seconds_between_reports = seconds_between_reports
        self._runner = WorkerLoop(self._send, seconds_between_reports)
        self._writer: DirectWriter | None = None
        self._outbox: queue.SimpleQueue[Packed] = queue.SimpleQueue()
        self._early: dict[int, tuple[bytes, bytes | None]] = {}
        self._due, self._reading = 0, threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self._send(None)

    def tell(
        self, number: int, pickled: bytes, weights: bytes | None, handle: "WriteHandle | None"
    ) -> None:
        """Take a message. They are numbered, since Ray runs these calls in any order.

        Args:
            weights: New ones, to act with from this message on.
            handle: From now on, steps go straight to its buffer.
        """
        from rbtool.collectors.workers.worker import NewWeights
        from rbtool.distributed.direct_writer import DirectWriter

        with self._reading:
            if handle is not None:
                self._writer = DirectWriter(handle)
            self._early[number] = pickled, weights
            while self._due in self._early:
                pickled, weights = self._early.pop(self._due)
                self._due += 1
                if weights is not None:
                    self._runner.accept(NewWeights(weights))
                try:
                    self._runner.accept(pickle.loads(pickled))
                except BaseException as error:
                    self._runner.accept(error)

    def hear(self) -> list[Packed]:
        """Waits for messages, and gives all that there are. The last of all is an `EOFError`."""
        heard: list[Packed] = []
        while not heard or not self._outbox.empty():
            try:
                heard.append(self._outbox.get(timeout=self._seconds_between_reports))
            except queue.Empty:
                if self._writer is not None and self._writer.is_waiting_for_buffer():
                    self._send(None)
        return heard

    def stack(self) -> str:
        frame = sys._current_frames().get(self._thread.ident or 0)
        lines = traceback.format_stack(frame) if frame else []
        return "".join(["Traceback (most recent call last):\n", *lines]) if lines else ""

    def _run(self) -> None:
        import torch

        torch.set_num_threads(1)
        try:
            self._runner.run()
        finally:
            self._send(EOFError())

    def _send(self, message: Any) -> None:
        from rbtool.collectors.workers.worker import Reply

        if self._writer is not None and isinstance(message, Reply):
            message = self._writer.write(message)
        self._outbox.put(pack(message))
