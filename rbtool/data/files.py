"""Writing files and folders so that a failure leaves nothing half done."""

import ctypes
import errno
import glob
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from rbtool.errors import InputError, JobError

CONFIG_FILE = "config.yaml"
RUN_FILE = "run.json"
REPLAY_FOLDER = "replay"
SWEEP_FILE = "sweep.json"
JOBS_FILE = "jobs.txt"
"""In a sweep's folder: the numbers of its jobs, one to a line."""
PARTIAL_SUFFIX = ".partial"
REPLACEMENT_FOLDER = f"new{PARTIAL_SUFFIX}"
"""In a buffer's or a run's folder: the one that will replace it, until that is whole."""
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
        link_or_copy(source, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # Renaming a link onto its own file leaves both names.


def link_or_copy(source: Path, path: Path) -> None:
    """Give a file's content a second name, which must be unused."""
    try:
        os.link(source, path)
    except OSError:  # Not every file system has links.
        shutil.copyfile(source, path)
    sync_file(path)


def exchange(first: Path, second: Path) -> bool:
    """Swap two names in one step. False if nothing was done: only Linux can, on most disks."""
    if sys.platform != "linux":
        return False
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


def require_apart(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is one of the inputs, holds one, or lies among them.

    An input is a file, a folder or a glob pattern. Links count as what they lead to.
    """
    # Writing may replace a link itself, or what it leads to.
    places = {_real(output), *([_real(output.parent) / output.name] * output.is_symlink())}
    for given in inputs:
        is_pattern = not given.exists() and glob.escape(str(given)) != str(given)
        found = glob.glob(str(given), recursive=True) if is_pattern else [str(given)]  # noqa: PTH207
        for path in (path for match in found for path in _reached_through(Path(match))):
            if any(place.is_relative_to(path) or path.is_relative_to(place) for place in places):
                raise InputError(
                    f"{output} and {given} overlap, so writing the first would change the second. "
                    "Write the output somewhere else."
                )
        if is_pattern and any(_would_match(place, given) for place in places):
            raise InputError(
                f"{output} matches {given}, so it would be read as one of its own inputs the next "
                "time. Write the output somewhere else."
            )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, it takes a loop of links.


def _reached_through(path: Path) -> Iterator[Path]:
    """Where a path really is, and where each link under it leads."""
    yield _real(path)
    for parent, folders, files in os.walk(path):
        entries = (Path(parent, name) for name in (*folders, *files))
        yield from (_real(entry) for entry in entries if entry.is_symlink())


def _would_match(place: Path, pattern: Path) -> bool:
    """Whether the pattern would find a new file at this place."""
    folders = glob.glob(str(pattern.parent), recursive=True)  # noqa: PTH207
    is_searched = any(_real(Path(folder)) == place.parent for folder in folders)
    return is_searched and fnmatch(place.name, pattern.name)


def require_inside(folder: Path, path: Path) -> Path:
    """The folder itself may be a link, since the user named it."""
    if path.parent == folder and not path.is_symlink():
        return path
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InputError(
            f"{path} is a link that leads outside {folder}, which rbtool does not follow. Put "
            "what it leads to in its place, as `cp -rL` does."
        )
    return path


def require_all_inside(folder: Path, subfolder: Path) -> None:
    """For `subfolder`, and all that is under it."""
    for parent, folders, files in os.walk(require_inside(folder, subfolder)):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink():
                require_inside(folder, path)
