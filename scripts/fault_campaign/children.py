"""Running work in a fork, which starts with all that this process has imported and compiled."""

import json
import os
import signal
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

Tell = Callable[..., None]
"""Sends the parent an event: a name, and any plain values."""

_MOST_SECONDS = 180


@dataclass(frozen=True)
class Ending:
    code: int
    """The exit code, or the negative number of the signal that ended it."""
    output: str


class Child:
    """Runs `work` in `folder`, and exits with what it returns. SIGALRM ends one that hangs."""

    def __init__(self, folder: Path, work: Callable[[Tell], int | None]) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        reading, writing = os.pipe()
        sys.stdout.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if not self.pid:
            self._run(folder, work, writing)
        os.close(writing)
        self._events = os.fdopen(reading)

    def events(self) -> Iterator[list[Any]]:
        """Yield what the child tells, as it happens, until the child ends."""
        return map(json.loads, self._events)

    def wait(self) -> Ending:
        with self._events, self._output:
            self._events.read()
            code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self._output.seek(0)
            return Ending(code, self._output.read().decode(errors="replace"))

    def _run(self, folder: Path, work: Callable[[Tell], int | None], pipe: int) -> NoReturn:
        def tell(*event: Any) -> None:
            os.write(pipe, f"{json.dumps(event)}\n".encode())

        code = 1
        try:
            for descriptor in (1, 2):
                os.dup2(self._output.fileno(), descriptor)
            sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_MOST_SECONDS)
            os.chdir(folder)
            code = work(tell) or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)
