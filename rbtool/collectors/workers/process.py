"""Workers as processes of this machine.

A worker is a new interpreter that is given all it needs by cloudpickle. Unlike a fork it inherits
no threads, locks or CUDA state, and unlike multiprocessing's spawn it does not run the user's
script again. The parent's side comes first, then the child's, and then the channel between them.

Messages go through pipes, with their large arrays and the policy's weights in shared memory. That
memory is files without a name, so nothing is left behind however a process ends, and the size of
/dev/shm is no limit. They are read and written by system calls, so that running out of memory is
an error, where a mapping would crash.
"""

import faulthandler
import json
import os
import pickle
import queue
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

import cloudpickle
import numpy as np
import torch

from rbtool.collectors.episodes import StepTally
from rbtool.collectors.workers import ONE_THREAD
from rbtool.collectors.workers.pool import OnMessage
from rbtool.collectors.workers.worker import (
    MOST_OPEN_ORDERS,
    NewWeights,
    Reply,
    Stop,
    WorkerFailure,
    WorkerLoop,
)

CAN_SHARE_MEMORY = os.name == "posix"

_SECONDS_FOR_AN_ORPHAN_TO_CLOSE = 3.0
_SECONDS_BETWEEN_LOOKS = 0.1
_SECONDS_BETWEEN_REPORTS = 0.1
_SMALLEST_SHARED_BYTES = 4096
_BOARD_HEADER = struct.Struct("<2q")
"""The version and the length of the posted weights."""
_ENVELOPE = struct.Struct("<4q")
"""A pickle's length, and the number, slab and offset of the arrays that lie outside it."""

# The pipes are put aside before any import can print to them.
_BOOTSTRAP = """\
import os, signal
signal.signal(signal.SIGINT, signal.SIG_IGN)
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
from {module} import {name}
{name}(*pipes).run()
"""


class ProcessHost:
    """Starts worker processes. Weights go on a board in shared memory, or through their pipes."""

    def __init__(self, share_memory: bool) -> None:
        self._board = _WeightBoard(_nameless_file()) if share_memory else None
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
    """The parent's handle on a child. Threads send and receive, so neither waits for the other.

    Args:
        board: The file of a `_WeightBoard`. With one, steps come through shared memory too.
        child: The class that the child runs, if it is to do other work than rollouts.
    """

    def __init__(
        self, on_message: OnMessage, board: int | None, child: "type[ChildProcess] | None" = None
    ) -> None:
        child = child or ChildProcess
        bootstrap = _BOOTSTRAP.format(module=child.__module__, name=child.__name__)
        self.last_heard = time.monotonic()
        self._is_over = False
        slabs = [] if board is None else [_nameless_file() for _ in range(MOST_OPEN_ORDERS)]
        # The child writes its stack here when it crashes, or when it is asked where it hangs.
        self._stack = _nameless_file() if CAN_SHARE_MEMORY else None
        self._files = slabs if self._stack is None else [*slabs, self._stack]
        settings = {"parent": os.getpid(), "slabs": slabs, "board": board, "stack": self._stack}
        environment = {
            **os.environ,
            **ONE_THREAD,
            "PYTHONPATH": os.pathsep.join(str(path) or "." for path in sys.path),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", bootstrap, json.dumps(settings)],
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
        self.send(list(sys.argv))

    def send(self, message: Any) -> None:
        self._outbox.put(message if isinstance(message, bytes) else cloudpickle.dumps(message))

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def explain_end(self) -> WorkerFailure:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        code = self._process.returncode
        if code is None or code >= 0:
            return WorkerFailure(f"exited with code {code}", self._read_stack())
        hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
        names = {known.value: known.name for known in signal.Signals}  # Real-time ones have none.
        name = names.get(-code, f"signal {-code}")
        return WorkerFailure(f"was killed by {name}{hint}", self._read_stack())

    def explain_silence(self, seconds: float, is_started: bool) -> WorkerFailure:
        if self._stack is not None and is_started:
            self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        main_thread = self._read_stack().strip().split("\n\n")[-1]
        frames = main_thread.splitlines()[:0:-1]
        stack = "\n".join(["Traceback (most recent call last):", *frames]) if frames else ""
        return WorkerFailure.hang(seconds, stack)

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

    def stop_writing(self) -> StepTally:
        return StepTally()

    def _read_stack(self) -> str:
        stack = b"" if self._stack is None else os.pread(self._stack, 1 << 20, 0)
        return stack.decode(errors="replace")

    def _speak(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError), self._process.stdin as pipe:
            sender = _PipeSender(pipe)
            while (body := self._outbox.get()) is not None:
                sender.send_pickled(body)

    def _listen(self, on_message: OnMessage, slabs: list[int]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            receiver = _PipeReceiver(pipe, list(slabs))
            try:
                while True:
                    message = receiver.receive()
                    self.last_heard = time.monotonic()
                    if message is not None:  # None is only a sign of life.
                        on_message(self, message)
            except EOFError as error:
                on_message(self, error)
            except Exception as error:
                on_message(self, WorkerFailure.of(error))


class ChildProcess:
    """The worker's side. Its main thread works, one more listens, and one watches the parent."""

    def __init__(self, inward: int, outward: int) -> None:
        settings = json.loads(sys.argv[1])
        torch.set_num_threads(1)
        if settings["stack"] is not None:
            faulthandler.enable(settings["stack"], all_threads=False)
            faulthandler.register(signal.SIGUSR1, settings["stack"], all_threads=True)
        self._receiver = _PipeReceiver(os.fdopen(inward, "rb"))
        self._sender = _PipeSender(os.fdopen(outward, "wb"), settings["slabs"])
        self._parent = settings["parent"]
        self._orphaned = threading.Event()
        news = None if settings["board"] is None else _WeightBoard(settings["board"]).news
        self._loop = self.make_loop(news)

    def make_loop(self, posted_weights: Callable[[], Any] | None) -> Any:
        """Return what does the work, with the `accept` and `run` of a `WorkerLoop`."""
        return WorkerLoop(self._send, _SECONDS_BETWEEN_REPORTS, posted_weights)

    def run(self) -> None:
        for target in (self._listen, self._watch):
            threading.Thread(target=target, daemon=True).start()
        self._loop.run()

    def _send(self, message: Any) -> None:
        is_reply = isinstance(message, Reply)
        self._sender.send(message, through_slab=is_reply)
        if is_reply and message.is_last:
            self._sender.end_turn()

    def _listen(self) -> None:
        try:
            # The parent's command line comes first, since unpickling may import what reads it.
            sys.argv[:] = self._receiver.receive()
            while not isinstance(message := self._receiver.receive(), Stop):
                self._loop.accept(message)
        except EOFError:
            self._orphaned.set()
        except BaseException as error:  # The message could not be unpickled.
            self._loop.accept(error)
            return
        self._loop.accept(Stop())

    def _watch(self) -> None:
        """End the process once the parent, which would otherwise see to that, has gone."""
        while not self._orphaned.wait(_SECONDS_BETWEEN_LOOKS):
            # A fork of the parent may be keeping the pipe open.
            if os.name == "posix" and os.getppid() != self._parent:
                break
        self._loop.accept(Stop())
        time.sleep(_SECONDS_FOR_AN_ORPHAN_TO_CLOSE)
        if hasattr(os, "killpg"):
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


class _PipeSender:
    """Sends messages, with their large arrays in slabs of shared memory.

    Each order's replies fill one slab, and the slabs are used in turn. That is safe since a worker
    never has more open orders than slabs.
    """

    def __init__(self, pipe: IO[bytes], slabs: Sequence[int] = ()) -> None:
        self._pipe, self._slabs = pipe, slabs
        self._slab = self._offset = 0
        self._lock = threading.Lock()

    def end_turn(self) -> None:
        if self._offset:
            self._slab, self._offset = (self._slab + 1) % len(self._slabs), 0

    def send(self, message: Any, *, through_slab: bool = False) -> None:
        """Send a message. Only one thread at a time may send through the slabs."""
        large: list[memoryview] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if not (through_slab and self._slabs) or view.nbytes < _SMALLEST_SHARED_BYTES:
                return True
            large.append(view)
            return False

        body = cloudpickle.dumps(message, protocol=5, buffer_callback=stays_in_pickle)
        start = self._offset
        for view in large:
            _write(self._slabs[self._slab], view, self._offset)
            self._offset += view.nbytes
        self.send_pickled(body, [view.nbytes for view in large], start)

    def send_pickled(self, body: bytes, shared_sizes: Sequence[int] = (), offset: int = 0) -> None:
        envelope = _ENVELOPE.pack(len(body), len(shared_sizes), self._slab, offset)
        with self._lock:
            self._pipe.write(envelope + struct.pack(f"<{len(shared_sizes)}q", *shared_sizes))
            self._pipe.write(body)
            self._pipe.flush()


class _PipeReceiver:
    def __init__(self, pipe: IO[bytes], slabs: Sequence[int] = ()) -> None:
        self._pipe, self._slabs = pipe, slabs

    def receive(self) -> Any:
        """Return the next message, or raise EOFError once the other side has gone."""
        length, count, slab, offset = _ENVELOPE.unpack(self._read(_ENVELOPE.size))
        sizes = struct.unpack(f"<{count}q", self._read(8 * count))
        body, buffers = self._read(length), []
        for size in sizes:
            buffers.append(_read(self._slabs[slab], size, offset))
            offset += size
        return pickle.loads(body, buffers=buffers)

    def _read(self, size: int) -> bytes:
        data = self._pipe.read(size)
        if len(data) < size:
            raise EOFError
        return data


class _WeightBoard:
    """Weights that one process posts and many read, with no lock that a killed one could keep.

    The version is odd during a write. A reader that sees it change reads again.
    """

    def __init__(self, file: int) -> None:
        self.file, self._version = file, 0

    def post(self, pickled: bytes) -> None:
        _write(self.file, memoryview(_BOARD_HEADER.pack(self._version + 1, 0)), 0)
        _write(self.file, memoryview(pickled), _BOARD_HEADER.size)
        self._version += 2
        _write(self.file, memoryview(_BOARD_HEADER.pack(self._version, len(pickled))), 0)

    def news(self) -> Any:
        """Return what has been posted since the last call, or None."""
        while (header := self._header())[0] != self._version:
            version, size = header
            if version % 2:
                os.sched_yield()
                continue
            pickled = _read(self.file, size, _BOARD_HEADER.size)
            if self._header() == header:
                self._version = version
                return pickled
        return None

    def _header(self) -> tuple[int, ...]:
        header = os.pread(self.file, _BOARD_HEADER.size, 0)  # It is empty before the first post.
        return _BOARD_HEADER.unpack(header.ljust(_BOARD_HEADER.size, b"\0"))


def _write(file: int, view: memoryview, offset: int) -> None:
    while view:
        written = os.pwrite(file, view, offset)
        view, offset = view[written:], offset + written


def _read(file: int, size: int, offset: int) -> Any:
    data = np.empty(size, np.uint8)
    view = data.data
    while view:
        count = os.preadv(file, [view], offset)
        if not count:
            raise EOFError
        view, offset = view[count:], offset + count
    return data


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("rbtool")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
