"""The main function of a worker process."""

import faulthandler
import json
import os
import signal
import sys
import threading
import time
from typing import Any

import torch

from rbtool.collectors.workers.channel import Receiver, Sender, WeightBoard
from rbtool.collectors.workers.messages import CommandLine, Reply, Stop
from rbtool.collectors.workers.runner import Runner

_SECONDS_FOR_AN_ORPHAN_TO_CLOSE = 3.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_REPORTS = 0.1


class Child:
    """The main thread works. One more listens, and one watches the parent."""

    def __init__(self, inward: int, outward: int, settings: dict[str, Any]) -> None:
        self._receiver = Receiver(os.fdopen(inward, "rb"))
        self._sender = Sender(os.fdopen(outward, "wb"), settings["slabs"])
        self._parent = settings["parent"]
        self._orphaned = threading.Event()
        news = None if settings["board"] is None else WeightBoard(settings["board"]).news
        self._runner = Runner(self._send, _SECONDS_BETWEEN_REPORTS, news)

    def run(self) -> None:
        for target in (self._listen, self._watch):
            threading.Thread(target=target, daemon=True).start()
        self._runner.run()

    def _send(self, message: Any) -> None:
        is_reply = isinstance(message, Reply)
        self._sender.send(message, through_slab=is_reply)
        if is_reply and message.is_last:
            self._sender.end_turn()

    def _listen(self) -> None:
        try:
            while not isinstance(message := self._receiver.receive(), Stop):
                if isinstance(message, CommandLine):
                    sys.argv[:] = message.argv
                else:
                    self._runner.accept(message)
        except EOFError:
            self._orphaned.set()
        except BaseException as error:  # The message could not be unpickled.
            self._runner.accept(error)
            return
        self._runner.accept(Stop())

    def _watch(self) -> None:
        """End the process once the parent, which would otherwise see to that, has gone."""
        while not self._orphaned.wait(_SECONDS_BETWEEN_LOOKS):
            # A fork of the parent may be keeping the pipe open.
            if os.name == "posix" and os.getppid() != self._parent:
                break
        self._runner.accept(Stop())
        time.sleep(_SECONDS_FOR_AN_ORPHAN_TO_CLOSE)
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


def main(inward: int, outward: int) -> None:
    settings = json.loads(sys.argv[1])
    torch.set_num_threads(1)
    if settings["stack"] is not None:
        faulthandler.enable(settings["stack"], all_threads=False)
        faulthandler.register(signal.SIGUSR1, settings["stack"], all_threads=True)
    Child(inward, outward, settings).run()
