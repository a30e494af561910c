"""Opening HDF5 files, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rbtool.errors import InputError, one_line
from rbtool.formats.hdf5.groups import Group

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_METADATA_CACHE_BYTES = 1 << 20


def is_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def open_hdf5(path: Path) -> Iterator[Group]:
    import h5py  # Slow to import, and most commands never need it.

    try:
        with h5py.File(path, "r", locking="best-effort") as file, path.open("rb") as raw:
            limit_metadata_cache(file)
            is_usual = file.id.get_create_plist().get_sizes() == (8, 8) and not file.userblock_size
            yield Group(path, "", h5py.h5g.open(file.id, b"/"), raw if is_usual else None)
    except (InputError, PermissionError):
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is a damaged HDF5 file: {one_line(error)}. Copy or download it again."
        ) from error


def limit_metadata_cache(file: Any) -> None:
    """HDF5 counts its cache in bytes on disk, and each takes about twenty in memory."""
    config = file.id.get_mdc_config()
    config.set_initial_size = True
    config.initial_size = config.min_size = config.max_size = _METADATA_CACHE_BYTES
    file.id.set_mdc_config(config)
