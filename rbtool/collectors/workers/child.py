"""The main function of a worker process."""

import faulthandler
import json
import os
import queue
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import torch

from rbtool.collectors.workers.channel import Receiver, Sender, WeightBoard
from rbtool.collectors.workers.messages import Begin, Cut, NewWeights, Order, Reset, Start, Stop
from rbtool.collectors.workers.serving import Server, describe_failure

_SECONDS_TO_CLOSE = 3.0
_SECONDS_BETWEEN_PULSES = 0.1


class Child:
    """The main thread works. One more listens, and one watches both it and the parent."""

    def __init__(self, inward: int, outward: int, settings: dict[str, Any]) -> None:
        self._receiver = Receiver(os.fdopen(inward, "rb"))
        self._sender = Sender(os.fdopen(outward, "wb"), settings["slabs"])
        self._board = None if settings["board"] is None else WeightBoard(settings["board"])
        self._parent = settings["parent"]
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._server: Server | None = None
        self._weights: list[bytes] = []
        self._last_cut = -1

    def run(self) -> None:
        for target in (self._listen, self._watch):
            threading.Thread(target=target, daemon=True).start()
        try:
            while not isinstance(message := self._inbox.get(), Stop):
                if self._stopping.is_set() or not self._handle(message):
                    break
        except BaseException as error:
            with suppress(OSError):
                self._sender.send(describe_failure(error))
        finally:
            self._stopping.set()
            if self._server is not None:
                self._server.rollout.simulator.close()

    def _handle(self, message: Any) -> bool:
        """False once the worker has failed."""
        if isinstance(message, BaseException):
            raise message
        if isinstance(message, Start):
            self._server = Server(message)
            self._sender.send(self._server.source)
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
            reply = server.fulfil(message)
            self._sender.send(reply, through_slab=True)
            return reply.failure is None
        return True

    def _new_weights(self) -> Any:
        if self._board is not None:
            return self._board.news()
        return self._weights.pop() if self._weights else None

    def _listen(self) -> None:
        try:
            while not isinstance(message := self._receiver.receive(), Stop):
                if isinstance(message, Cut):
                    self._cut(message.last_order)
                elif isinstance(message, NewWeights):
                    self._weights[:] = [message.pickled]
                else:
                    self._inbox.put(message)
        except EOFError:
            pass
        except BaseException as error:  # The message could not be unpickled.
            self._inbox.put(error)
            return
        self._stop()

    def _watch(self) -> None:
        """Tell the parent of any progress, and make sure that stopping ends the process."""
        reported = 0
        while not self._stopping.wait(_SECONDS_BETWEEN_PULSES):
            if os.name == "posix" and os.getppid() != self._parent:
                self._stop()  # A fork of the parent may be keeping the pipe open.
            elif self._server is not None and self._server.rollout.steps_begun != reported:
                reported = self._server.rollout.steps_begun
                with suppress(OSError):
                    self._sender.send(None)
        time.sleep(_SECONDS_TO_CLOSE)
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)

    def _cut(self, last_order: int) -> None:
        self._last_cut = last_order
        if self._server is not None:
            self._server.cut(last_order)

    def _stop(self) -> None:
        self._stopping.set()
        self._cut(sys.maxsize)
        self._inbox.put(Stop())


def main(inward: int, outward: int) -> None:
    settings = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    if settings["stack"] is not None:
        faulthandler.enable(settings["stack"], all_threads=False)
        faulthandler.register(signal.SIGUSR1, settings["stack"], all_threads=True)
    Child(inward, outward, settings).run()
