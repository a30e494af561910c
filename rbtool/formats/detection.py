"""Opening data of any supported format, which is told from its content."""

import os
from collections.abc import Callable
from pathlib import Path

from rbtool.data.dataset import Dataset
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.disk.reader import SavedBuffer
from rbtool.errors import InputError, nearest
from rbtool.formats.d3rlpy import open_d3rlpy


def _open_saved_buffer(path: Path) -> Dataset | None:
    return SavedBuffer(path) if (path / MANIFEST_FILE).is_file() else None


# Each reader returns None for content that is not its own.
READERS: dict[str, Callable[[Path], Dataset | None]] = {
    f"a saved buffer (a folder with {MANIFEST_FILE})": _open_saved_buffer,
    "a d3rlpy HDF5 file": open_d3rlpy,
}


def open_dataset(source: str | os.PathLike[str]) -> Dataset:
    path = Path(source).expanduser()
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist. {_suggest(path)}")
        for reader in READERS.values():
            if (dataset := reader(path)) is not None:
                return dataset
    except OSError as error:
        raise InputError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the path and its "
            "permissions."
        ) from error
    raise InputError(f"{path} is not data that rbtool reads. Give {' or '.join(READERS)}.")


def _suggest(path: Path) -> str:
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    return nearest(path.name, siblings, otherwise="Check the path.")
