"""Opening HDF5 files and their arrays, with errors that name the file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rbtool.errors import InputError, one_line

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def is_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_SIGNATURE)) == _SIGNATURE


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    import h5py  # Slow to import, and most commands never need it.

    try:
        with h5py.File(path, "r", locking="best-effort") as file:
            yield file
    except InputError:
        raise
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is a damaged HDF5 file: {one_line(error)}. Copy or download it again."
        ) from error


def get_array(file: Any, name: str) -> Any:
    """An array whose data is in this very file, unread."""
    import h5py

    link = file.get(name, getlink=True)
    if link is None:
        raise InputError(f"{file.filename} has no '{name}' array. Export the dataset again.")
    array = file[name] if isinstance(link, h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.external or array.is_virtual:
        raise InputError(
            f"'{name}' in {file.filename} is a link or a group, not an array stored in the file. "
            "Export the dataset again as one file."
        )
    return array


def get_rows(file: Any, names: list[str]) -> dict[str, Any]:
    """Numeric arrays that have one row per step, unread."""
    arrays = {name: get_array(file, name) for name in names}
    for name, array in arrays.items():
        if not array.shape or array.dtype.kind not in "biuf":
            raise InputError(
                f"'{name}' in {file.filename} is not an array of numbers with one row per step. "
                "Export the dataset again."
            )
        if len(array) != len(arrays[names[0]]):
            raise InputError(
                f"'{name}' in {file.filename} has {len(array):,} rows, and '{names[0]}' has "
                f"{len(arrays[names[0]]):,}. Export the dataset again with one row per step."
            )
    return arrays
