"""A collector's worker as a Ray actor, and the surroundings that it takes over from the collector.

Torch reads its number of threads when it is imported, so this module imports nothing heavy until
the actor has adopted its surroundings.
"""

import importlib.util
import os
import pickle
import queue
import sys
import threading
import traceback
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, Self, TypeAlias

import cloudpickle

from rbtool.collectors.workers import ONE_THREAD

CONCURRENT_CALLS = 3
"""One call waits in `hear`, which leaves one for `tell` and one for `stack`."""

_SMALLEST_SHARED_BYTES = 1 << 16

Packed: TypeAlias = tuple[bytes, list[Any]]


class RolloutWorker:
    """Runs a `WorkerLoop` in a thread, since Ray keeps the main one, and carries its messages."""

    def __init__(
        self,
        surroundings: "Surroundings",
        variables_to_keep: Collection[str],
        seconds_between_reports: float,
    ) -> None:
        os.dup2(2, 1)
        surroundings.adopt(variables_to_keep)
        from rbtool.collectors.workers.worker import WorkerLoop

        self._seconds_between_reports = seconds_between_reports
        self._loop = WorkerLoop(self._send, seconds_between_reports)
        self._writer: Any = None
        self._outbox: queue.SimpleQueue[Packed] = queue.SimpleQueue()
        self._arrived: dict[int, tuple[bytes, Any]] = {}
        self._next_number, self._reading = 0, threading.Lock()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        self._send(None)

    def tell(self, number: int, pickled: bytes, weights: Any, writer: Any) -> None:
        """Take a message. Messages are numbered, since Ray runs these calls in any order.

        Args:
            weights: `NewWeights` to act with from this message on, or None.
            writer: A `DirectWriter` that takes the steps from now on, or None.
        """
        with self._reading:
            self._writer = writer or self._writer
            self._arrived[number] = pickled, weights
            while self._next_number in self._arrived:
                pickled, weights = self._arrived.pop(self._next_number)
                self._next_number += 1
                if weights is not None:
                    self._loop.accept(weights)
                try:
                    self._loop.accept(pickle.loads(pickled))
                except BaseException as error:
                    self._loop.accept(error)

    def hear(self) -> list[Packed]:
        """Wait for a message, and return all that there are. The very last is an `EOFError`."""
        heard: list[Packed] = []
        while not heard or not self._outbox.empty():
            try:
                heard.append(self._outbox.get(timeout=self._seconds_between_reports))
            except queue.Empty:
                if self._writer is not None and self._writer.is_waiting_for_buffer():
                    self._send(None)
        return heard

    def stack(self) -> str:
        """Return a traceback of where the loop is now."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        lines = traceback.format_stack(frame) if frame else []
        return "".join(["Traceback (most recent call last):\n", *lines]) if lines else ""

    def _run(self) -> None:
        import torch

        torch.set_num_threads(1)
        try:
            self._loop.run()
        finally:
            self._send(EOFError())

    def _send(self, message: Any) -> None:
        self._outbox.put(pack(self._writer.divert(message) if self._writer else message))


def pack(message: Any) -> Packed:
    """Pickle a message, but leave its large arrays outside, so that Ray copies them only once."""
    import numpy as np

    large = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes < _SMALLEST_SHARED_BYTES:
            return True
        large.append(np.frombuffer(view, np.uint8))
        return False

    return cloudpickle.dumps(message, protocol=5, buffer_callback=stays_in_pickle), large


def unpack(packed: Packed) -> Any:
    # Arrays in Ray's object store are read-only, and holding on to them would keep it full.
    body, large = packed
    return pickle.loads(body, buffers=[array.copy() for array in large])


@dataclass(frozen=True)
class Surroundings:
    """What a local worker would inherit from its parent process."""

    argv: list[str]
    folder: str
    import_paths: list[str]
    variables: dict[str, str]
    modules: dict[str, tuple[str, bytes]]
    """The file and source of the user's modules, for machines that lack the working folder."""

    @classmethod
    def of_this_process(cls, with_variables: bool) -> Self:
        variables = {
            name: value
            for name, value in os.environ.items()
            # Ray sets these two kinds for each actor.
            if with_variables and not name.startswith("RAY_") and "VISIBLE_" not in name
        }
        paths = [str(Path(path).absolute()) for path in sys.path]
        return cls(list(sys.argv), str(Path.cwd()), paths, variables, _modules_in(Path.cwd()))

    def adopt(self, variables_to_keep: Collection[str]) -> None:
        sys.argv[:] = self.argv
        for name, value in (self.variables | ONE_THREAD).items():
            if name not in variables_to_keep:
                os.environ[name] = value
        with suppress(OSError):
            os.chdir(self.folder)
        sys.path[:0] = [path for path in self.import_paths if path not in sys.path]
        sys.meta_path.append(_SentModules(self.modules))


class _SentModules(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Imports modules from the sources that were sent along."""

    def __init__(self, modules: Mapping[str, tuple[str, bytes]]) -> None:
        self._modules, self._sources = modules, dict(modules.values())

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_known = fullname in self._modules
        return importlib.util.spec_from_loader(fullname, self) if is_known else None

    def get_filename(self, fullname: str) -> str:
        return self._modules[fullname][0]

    def get_data(self, path: str) -> bytes:
        return self._sources[path]


def _modules_in(folder: Path) -> dict[str, tuple[str, bytes]]:
    """Find the modules imported from the folder itself, and not from an environment inside it."""
    own = {path.name.removesuffix(".py") for path in folder.iterdir()} - {"rbtool", "__main__"}
    modules = {}
    for name in [name for name in list(sys.modules) if name.partition(".")[0] in own]:
        place, module = folder.joinpath(*name.split(".")), sys.modules[name]
        file = getattr(module, "__file__", None)
        if file is None and place.is_dir():  # A package without an __init__.py.
            modules[name] = str(place / "__init__.py"), b""
        elif file and Path(file).absolute() in (place.with_suffix(".py"), place / "__init__.py"):
            with suppress(OSError):
                modules[name] = file, Path(file).read_bytes()
    return modules
