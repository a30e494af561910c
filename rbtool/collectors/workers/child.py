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
from rbtool.collectors.workers.messages import (
    Begin,
    CommandLine,
    Cut,
    Failure,
    NewWeights,
    Order,
    Reply,
    Reset,
    Start,
    Stop,
)
from rbtool.collectors.workers.serving import Server

_SECONDS_FOR_AN_ORPHAN_TO_CLOSE = 3.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_REPORTS = 0.1


class Child:
    """The main thread works. One more listens, one reports its progress, one watches the parent."""

    def __init__(self, inward: int, outward: int, settings: dict[str, Any]) -> None:
        self._receiver = Receiver(os.fdopen(inward, "rb"))
        self._sender = Sender(os.fdopen(outward, "wb"), settings["slabs"])
        self._board = None if settings["board"] is None else WeightBoard(settings["board"])
        self._parent = settings["parent"]
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stopping, self._orphaned = threading.Event(), threading.Event()
        self._server: Server | None = None
        self._weights: list[bytes] = []
        self._last_cut = -1

    def run(self) -> None:
        for target in (self._listen, self._report, self._watch):
            threading.Thread(target=target, daemon=True).start()
        try:
            while not isinstance(message := self._inbox.get(), Stop):
                if self._stopping.is_set() or not self._handle(message):
                    break
        except BaseException as error:
            with suppress(OSError):
                self._sender.send(Failure.of(error))
        finally:
            self._stopping.set()
            if self._server is not None:
                self._server.rollout.simulator.close()

    def _handle(self, message: Any) -> bool:
        """False once the worker has failed."""
        if isinstance(message, BaseException):
            raise message
        if isinstance(message, Start):
            self._server = Server(message, self._send_reply)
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
            return server.fulfil(message)
        return True

    def _send_reply(self, reply: Reply) -> None:
        self._sender.send(reply, through_slab=True)
        if reply.is_last:
            self._sender.end_turn()

    def _new_weights(self) -> Any:
        if self._board is not None:
            return self._board.news()
        return self._weights.pop() if self._weights else None

    def _listen(self) -> None:
        try:
            while not isinstance(message := self._receiver.receive(), Stop):
                if isinstance(message, Cut):
                    self._cut(message.last_order)
                elif isinstance(message, CommandLine):
                    sys.argv[:] = message.argv
                elif isinstance(message, NewWeights):
                    self._weights[:] = [message.pickled]
                else:
                    self._inbox.put(message)
        except EOFError:
            self._orphaned.set()
        except BaseException as error:  # The message could not be unpickled.
            self._inbox.put(error)
            return
        self._stop()

    def _report(self) -> None:
        """Hand over the steps made so far, and give a sign of life if there has been a step."""
        reported = 0
        while not self._stopping.wait(_SECONDS_BETWEEN_REPORTS):
            if (server := self._server) is not None:
                server.hand_over()
                if server.rollout.steps_begun != reported:
                    reported = server.rollout.steps_begun
                    with suppress(OSError):
                        self._sender.send(None)

    def _watch(self) -> None:
        """End the process once the parent, which would otherwise see to that, has gone."""
        while not self._orphaned.wait(_SECONDS_BETWEEN_LOOKS):
            # A fork of the parent may be keeping the pipe open.
            if os.name == "posix" and os.getppid() != self._parent:
                break
        self._stop()
        time.sleep(_SECONDS_FOR_AN_ORPHAN_TO_CLOSE)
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
