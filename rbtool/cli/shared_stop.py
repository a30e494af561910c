"""Stopping the jobs of a sweep, wherever they run, with time to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rbtool.interrupts import on_stop_signals

_SECONDS_BETWEEN_LOOKS = 0.2


@dataclass(frozen=True)
class SharedStop:
    """A file that says stop. A launcher that is itself interrupted would kill its workers."""

    file: Path

    def set(self) -> None:
        self.file.touch()

    def is_set(self) -> bool:
        return self.file.exists()

    @contextmanager
    def passed_on(self) -> Iterator[None]:
        """Around the launcher. A second signal no longer waits for the jobs."""
        signalled = False

        def pass_on(_: int) -> None:
            nonlocal signalled
            if signalled:
                raise KeyboardInterrupt
            signalled = True
            self.set()

        with on_stop_signals(pass_on):
            yield

    @contextmanager
    def obeyed(self) -> Iterator[None]:
        """Around a job, which a signal or the file interrupts, but not both."""
        over = threading.Event()

        def interrupt(_: int) -> None:
            if not over.is_set():
                over.set()
                raise KeyboardInterrupt

        def watch() -> None:
            while not over.wait(_SECONDS_BETWEEN_LOOKS):
                if self.is_set():
                    signal.raise_signal(signal.SIGTERM)

        if threading.current_thread() is not threading.main_thread():
            yield  # Only the main thread can be interrupted.
            return
        watcher = threading.Thread(target=watch, name="rbtool-stop", daemon=True)
        with on_stop_signals(interrupt):
            watcher.start()
            try:
                yield
            finally:
                over.set()
                watcher.join()
