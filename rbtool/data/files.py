"""Writing files and folders so that a failure leaves nothing half done."""

import errno
import os
import shutil
import sys
from pathlib import Path

from rbtool.errors import InputError, JobError

CONFIG_FILE = "config.yaml"
RUN_FILE = "run.json"
REPLAY_FOLDER = "replay"
SWEEP_FILE = "jobs.txt"
"""In a sweep's folder: the numbers of its jobs, one to a line."""
PARTIAL_SUFFIX = ".partial"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's, for renameat2.


def partial_of(path: Path) -> Path:
    """Where a file is written before it takes its name."""
    return path.with_name(path.name + PARTIAL_SUFFIX)


def replace_file(path: Path, content: bytes) -> None:
    """Write a file so that a crash leaves either the old content or the new."""
    partial = partial_of(path)
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    sync_folder(path.parent)


def write_output(path: Path, content: bytes) -> None:
    """`replace_file` for a file that the user named, with any folders that it needs."""
    make_folder(path.parent)
    try:
        replace_file(path, content)
    except OSError as error:
        is_forbidden = isinstance(error, PermissionError) or error.errno == errno.EROFS
        kind = InputError if is_forbidden else JobError
        raise kind(f"Cannot write {path}: {error.strerror}. Use another folder.") from error


def link_into_place(source: Path, path: Path) -> None:
    """Like `replace_file`, with another file's content, which is copied only if it must be."""
    partial = partial_of(path)
    partial.unlink(missing_ok=True)
    try:
        try:
            os.link(source, partial)
        except OSError:  # Not every file system has links.
            shutil.copyfile(source, partial)
        sync_file(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # Renaming a link onto its own file leaves both names.


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. False if nothing was done: only Linux can, on most disks."""
    if sys.platform != "linux":
        return False
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    names = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def sync_file(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the names in a folder durable. Windows has no such call."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def make_folder(folder: Path) -> list[Path]:
    """Create a folder and its parents. Returns those that were new, innermost first."""
    try:
        missing = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot create the folder {folder}: {cause}. Use another.") from error
    return missing
