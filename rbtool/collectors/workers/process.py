"""Workers as processes of this machine.

A worker is a new interpreter that is given all it needs by cloudpickle. Unlike a fork it inherits
no threads, locks or CUDA state, and unlike multiprocessing's spawn it does not run the user's
script again.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import cloudpickle

from rbtool.buffers.tally import Tally
from rbtool.collectors.workers.channel import Receiver, Sender, WeightBoard, nameless_file
from rbtool.collectors.workers.hosting import OnMessage
from rbtool.collectors.workers.messages import CommandLine, Failure, NewWeights, Stop
from rbtool.distributed.surroundings import ONE_THREAD

MOST_OPEN_ORDERS = 2
CAN_SHARE_MEMORY = os.name == "posix"

# The pipes are put aside before any import can print to them.
_BOOTSTRAP = """\
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
from rbtool.collectors.workers.child import main
main(*pipes)
"""


class ProcessHost:
    """Weights go on a board in shared memory, or else through each worker's pipe."""

    def __init__(self, share_memory: bool) -> None:
        self._board = WeightBoard(nameless_file()) if share_memory else None
        self._weights: bytes | None = None
        self._processes: dict[int, WorkerProcess] = {}
        self._lock = threading.Lock()

    def launch(self, number: int, on_message: OnMessage) -> "WorkerProcess":
        with self._lock:
            process = WorkerProcess(on_message, self._board.file if self._board else None)
            self._processes[number] = process
            if self._weights is not None:
                process.send(NewWeights(self._weights))
        return process

    def push(self, pickled_weights: bytes) -> None:
        with self._lock:
            if self._board is not None:
                self._board.post(pickled_weights)
                return
            self._weights = pickled_weights
            for process in self._processes.values():
                process.send(NewWeights(pickled_weights))

    def close(self) -> None:
        with self._lock:
            if self._board is not None:
                os.close(self._board.file)
                self._board = None


class WorkerProcess:
    """Threads send and receive, so that neither side ever waits for the other to read.

    Args:
        board: The file of a `WeightBoard`. With one, steps come through shared memory too.
    """

    def __init__(self, on_message: OnMessage, board: int | None) -> None:
        self.last_heard = time.monotonic()
        self._is_over = False
        slabs = [] if board is None else [nameless_file() for _ in range(MOST_OPEN_ORDERS)]
        self._stack = nameless_file() if CAN_SHARE_MEMORY else None
        self._files = slabs if self._stack is None else [*slabs, self._stack]
        settings = {"parent": os.getpid(), "slabs": slabs, "board": board, "stack": self._stack}
        environment = {
            **os.environ,
            **ONE_THREAD,
            "PYTHONPATH": os.pathsep.join(str(path) or "." for path in sys.path),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _BOOTSTRAP, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=self._files + ([] if board is None else [board]),
            env=environment,
            start_new_session=True,  # Ctrl-C is for the parent, which then ends its workers.
        )
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._speak, daemon=True).start()
        self._listener = threading.Thread(
            target=self._listen, args=(on_message, slabs), daemon=True
        )
        self._listener.start()
        self.send(CommandLine(list(sys.argv)))

    def send(self, message: Any) -> None:
        self._outbox.put(message if isinstance(message, bytes) else cloudpickle.dumps(message))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def explain_end(self) -> Failure:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode
        if code is None or code >= 0:
            return Failure(f"exited with code {code}", self._read_stack())
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        names = {known.value: known.name for known in signal.Signals}  # Real-time ones have none.
        name = names.get(-code, f"signal {-code}")
        return Failure(f"was killed by {name}{hint}", self._read_stack())

    def explain_silence(self, seconds: float, is_started: bool) -> Failure:
        if self._stack is not None and is_started:
            self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        main_thread = self._read_stack().strip().split("\n\n")[-1]
        frames = main_thread.splitlines()[:0:-1]
        stack = "\n".join(["Traceback (most recent call last):", *frames]) if frames else ""
        return Failure.hang(seconds, stack)

    def ask_to_stop(self) -> None:
        self.send(Stop())
        self._outbox.put(None)

    def end(self, seconds: float) -> None:
        """Wait this long for it to exit, and then kill it and whatever it started."""
        if self._is_over:
            return
        self._is_over = True
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, seconds))
        if hasattr(os, "killpg"):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        if threading.current_thread() is not self._listener:
            self._listener.join(1)
        while self._files:
            os.close(self._files.pop())
        self._stack = None

    def stop_writing(self) -> Tally:
        return Tally()

    def _read_stack(self) -> str:
        stack = b"" if self._stack is None else os.pread(self._stack, 1 << 20, 0)
        return stack.decode(errors="replace")

    def _speak(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            sender = Sender(pipe)
            while (body := self._outbox.get()) is not None:
                sender.send_pickled(body)

    def _listen(self, on_message: OnMessage, slabs: list[int]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            receiver = Receiver(pipe, list(slabs))
            try:
                while True:
                    message = receiver.receive()
                    self.last_heard = time.monotonic()
                    if message is not None:  # That is only a sign of life.
                        on_message(self, message)
            except EOFError as error:
                on_message(self, error)
            except Exception as error:
                on_message(self, Failure.of(error))
