"""Stepping in ahead of each change that this process makes to the files in its working folder.

Nothing here can be undone, so it is for a forked child. pyarrow and HDF5 write past these hooks,
and are reached only by timed kills and full disks.
"""

import builtins
import io
import mmap
import os
import sys
from collections.abc import Callable
from typing import Any

OnStep = Callable[[str], None]
"""Is called before each step, such as "rename out/manifest.json.partial", and may raise instead."""

_AUDITED = ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link")


def watch_files(on_step: OnStep) -> None:
    root = os.getcwd() + os.sep  # noqa: PTH109
    real_open, real_fsync = io.open, os.fsync

    def own_name(path: Any) -> str | None:
        if not isinstance(path, str | os.PathLike):
            return None
        name = os.fspath(path).removeprefix(root)
        return None if name.startswith(os.sep) or name == os.curdir else name

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        opens_to_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens_to_write or event in _AUDITED) and (name := own_name(arguments[0])):
            on_step(f"{event.removeprefix('os.')} {name}")

    class WatchedFile(io.FileIO):
        def write(self, data: Any) -> int:
            """A large write is cut short, as the system may do, so a fault can leave it torn."""
            on_step(f"write {own_name(self.name)}")
            view = memoryview(data).cast("B")
            return super().write(view[: max(len(view) // 2, 8 * mmap.PAGESIZE)])

        def truncate(self, size: int | None = None) -> int:
            on_step(f"truncate {own_name(self.name)}")
            return super().truncate(size)

    def open_watched(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if not (own_name(file) and set(mode) & set("wxa+")) or "opener" in options:
            return real_open(file, mode, *arguments, **options)
        raw = WatchedFile(file, mode.replace("t", ""))
        buffered = io.BufferedRandom(raw) if "+" in mode else io.BufferedWriter(raw)
        if "b" in mode:
            return buffered
        return io.TextIOWrapper(buffered, *arguments[1:], **options)

    def fsync(descriptor: int) -> None:
        on_step("fsync")
        real_fsync(descriptor)

    sys.addaudithook(audit)
    builtins.open = io.open = open_watched
    os.fsync = fsync
