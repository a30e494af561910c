"""Working with files safely.

The first functions write files and folders so that a failure leaves nothing half done. The later
ones keep a reader inside the folder that it was given, and a writer away from its inputs. The
constants name the files that several commands look for.
"""

import ctypes
import errno
import glob
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from rbtool.errors import InputError, JobError
from rbtool.wording import argument

CONFIG_FILE = "config.yaml"
RUN_FILE = "run.json"
REPLAY_FOLDER = "replay"
SWEEP_FILE = "sweep.json"
JOBS_FILE = "jobs.txt"
"""The file in a sweep's folder that lists the numbers of its jobs, one to a line."""
PARTIAL_SUFFIX = ".partial"
REPLACEMENT_FOLDER = f"new{PARTIAL_SUFFIX}"
"""The subfolder in which a buffer's or a run's replacement grows until it is whole."""
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's constants for renameat2.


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
    """Replace a file that the user named, creating its folders and explaining any failure."""
    make_folder(path.parent)
    try:
        replace_file(path, content)
    except OSError as error:
        is_forbidden = isinstance(error, PermissionError) or error.errno == errno.EROFS
        kind = InputError if is_forbidden else JobError
        raise kind(f"Cannot write {path}: {error.strerror}. Use another folder.") from error


def require_free(file: Path, overwrite: bool) -> None:
    """Refuse the name of a folder, and that of a file unless the user has asked to replace it."""
    if file.is_dir() or (file.exists() and not overwrite):
        fix = "" if file.is_dir() else f", or pass {argument('overwrite', True)}"
        raise InputError(f"{file} already exists. Use another name{fix}.")


def require_replaceable(path: Path, is_own: Callable[[Path], bool], what: str) -> None:
    """Refuse a file that is no earlier output, or that cannot be written, and change nothing."""
    try:
        if os.path.lexists(path) and not (path.is_file() and is_own(path)):
            raise InputError(f"{path} exists, and is not {what} of rbtool's. Use another name.")
        folder = next(one for one in path.absolute().parents if os.path.lexists(one))
        with tempfile.TemporaryDirectory(dir=folder) as trial:
            Path(trial, partial_of(path).name).touch()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Use another path.") from error


def link_into_place(source: Path, path: Path) -> None:
    """Replace a file with another file's content, which is copied only if it cannot be linked."""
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
    """Swap two names in one step, as only Linux can, and return whether that worked."""
    if sys.platform != "linux":
        return False
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    names = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return rename is not None and rename(*names, _RENAME_EXCHANGE) == 0


def partial_of(path: Path) -> Path:
    """Return where a file is written before it takes its name."""
    return path.with_name(path.name + PARTIAL_SUFFIX)


def make_folder(folder: Path) -> list[Path]:
    """Create a folder and its parents, and return those that were new, the innermost first."""
    try:
        missing = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "a file has that name" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot create the folder {folder}: {cause}. Use another.") from error
    return missing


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


def require_inside(folder: Path, path: Path) -> Path:
    """Return the path, unless a link takes it outside the folder.

    The folder itself may be a link, since the user named it.
    """
    if path.parent == folder and not path.is_symlink():
        return path
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise InputError(
            f"{path} is a link that leads outside {folder}, which rbtool does not follow. Put "
            "what it leads to in its place, as `cp -rL` does."
        )
    return path


def require_all_inside(folder: Path, subfolder: Path) -> None:
    """Refuse a subfolder if it, or any link under it, leads outside the folder."""
    for parent, folders, files in os.walk(require_inside(folder, subfolder)):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink():
                require_inside(folder, path)


def is_pattern(path: Path) -> bool:
    """Return whether a path holds any of a glob pattern's special characters."""
    return glob.escape(str(path)) != str(path)


def require_apart(output: Path, inputs: Iterable[Path]) -> None:
    """Refuse an output that is one of the inputs, holds one, or lies among them.

    An input is a file, a folder or a glob pattern. Links count as what they lead to.
    """
    # Writing may replace a link itself, or what it leads to.
    places = {_real(output)}
    if output.is_symlink():
        places.add(_real(output.parent) / output.name)
    for given in inputs:
        is_glob = is_pattern(given) and not given.exists()
        found = glob.glob(str(given), recursive=True) if is_glob else [str(given)]  # noqa: PTH207
        for path in (path for match in found for path in _reached_through(Path(match))):
            if any(place.is_relative_to(path) or path.is_relative_to(place) for place in places):
                raise InputError(
                    f"{output} and {given} overlap, so writing the first would change the second. "
                    "Write the output somewhere else."
                )
        if is_glob and any(_would_match(place, given) for place in places):
            raise InputError(
                f"{output} matches {given}, so it would be read as one of its own inputs the next "
                "time. Write the output somewhere else."
            )


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Unlike `resolve`, it takes a loop of links.


def _reached_through(path: Path) -> Iterator[Path]:
    """Yield where a path really is, and where each link under it leads."""
    yield _real(path)
    for parent, folders, files in os.walk(path):
        entries = (Path(parent, name) for name in (*folders, *files))
        yield from (_real(entry) for entry in entries if entry.is_symlink())


def _would_match(place: Path, pattern: Path) -> bool:
    """Return whether the pattern would find a new file at this place."""
    folders = glob.glob(str(pattern.parent), recursive=True)  # noqa: PTH207
    is_searched = any(_real(Path(folder)) == place.parent for folder in folders)
    return is_searched and fnmatch(place.name, pattern.name)
