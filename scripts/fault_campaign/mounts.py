"""Small disks, mounted where no other process can see them."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_OUTSIDE = "RBTOOL_FAULTS_OUTSIDE"
"""The mount namespace that this process was started from."""
_NAMESPACE = Path("/proc/self/ns/mnt")


def can_mount() -> bool:
    if not (_NAMESPACE.exists() and shutil.which("unshare") and shutil.which("mount")):
        return False
    trial = [*_unshare(), "mount", "-t", "tmpfs", "rbtool", tempfile.gettempdir()]
    return subprocess.run(trial, capture_output=True).returncode == 0


def is_private() -> bool:
    return _OUTSIDE in os.environ and os.environ[_OUTSIDE] != str(_NAMESPACE.readlink())


def restart_privately() -> None:
    """Run this command again in a mount namespace of its own, where that is allowed."""
    if not is_private() and can_mount():
        command = [*_unshare(), sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, os.environ | {_OUTSIDE: str(_NAMESPACE.readlink())})


@contextmanager
def small_disk(size: int, folder: Path | None = None) -> Iterator[Path]:
    """Mount an empty disk of this many bytes, by default on a new folder."""
    with tempfile.TemporaryDirectory(prefix="rbtool-faults-") as new:
        folder = folder or Path(new).resolve()
        _run("mount", "-t", "tmpfs", "-o", f"size={size}", "rbtool", str(folder))
        try:
            yield folder
        finally:
            _run("umount", "--lazy", str(folder))


def set_read_only(disk: Path, is_read_only: bool) -> None:
    """Remount a disk. Unlike a folder's permissions, this holds for root too."""
    _run("mount", "-o", f"remount,bind,{'ro' if is_read_only else 'rw'}", str(disk))


def fill(disk: Path, leave: int = 0) -> Path:
    """Take the free room, as another program might, and return the file that holds it."""
    ballast = disk / "ballast"
    descriptor = os.open(ballast, os.O_CREAT | os.O_WRONLY)
    with suppress(OSError):  # It has less than that left already.
        os.posix_fallocate(descriptor, 0, shutil.disk_usage(disk).free - leave)
    os.close(descriptor)
    return ballast


def _unshare() -> list[str]:
    return ["unshare", "-m" if os.getuid() == 0 else "-rm", "--propagation", "private"]


def _run(*command: str) -> None:
    if not is_private():
        raise RuntimeError("Disks are mounted only in the campaign's own mount namespace.")
    subprocess.run(command, check=True)
