"""Refusing what is too large, before any room is made for it.

There are two kinds of limit. The constants are sizes that no real dataset comes near, so a file
that declares more is refused unread. The others are the memory and the disk space that are free.
`grown`, at the end, enlarges an array within those.
"""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.steps import Array
from rbtool.errors import InputError

MOST_DEPTH = 16
MOST_FIELDS = 10_000
MOST_ROW_BYTES = 256 << 20
MOST_ROWS = 10**10
MOST_SPACE_VALUES = 25_000_000
"""The most values that a space may have, which is about those of one 4K colour image."""

_UNCHECKED_BYTES = 64 << 20  # Finding out what is free takes longer than making a small array.
_CGROUPS = "/sys/fs/cgroup"
_MEMORY_CAPS = (
    # Each row has the file and label of a cap, those of its use, and the bytes in a unit of use.
    # They are the caps of cgroups 2, of cgroups 1 and of `ulimit -d`.
    ((f"{_CGROUPS}/memory.max", ""), (f"{_CGROUPS}/memory.stat", "anon "), 1),
    (
        (f"{_CGROUPS}/memory/memory.limit_in_bytes", ""),
        (f"{_CGROUPS}/memory/memory.stat", "total_rss "),
        1,
    ),
    (("/proc/self/limits", "Max data size"), ("/proc/self/status", "VmData:"), 1024),
)


def require_depth(source: object, depth: int) -> None:
    if depth > MOST_DEPTH:
        _refuse_declared(source, f"nests its fields more than {MOST_DEPTH} deep")


def require_field_count(source: object, count: int) -> None:
    if count > MOST_FIELDS:
        _refuse_declared(source, f"has more than {MOST_FIELDS:,} fields")


def require_size(source: object, name: str, shape: Sequence[int], itemsize: int) -> None:
    """Refuse a field with too many or too large rows. `shape` starts with the number of rows."""
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise InputError(f"{source} declares the shape {shape} for '{name}'. Export it again.")
    if shape and shape[0] > MOST_ROWS:
        _refuse_declared(
            source, f"declares {shape[0]:,} rows for '{name}', more than {MOST_ROWS:,}"
        )
    if itemsize * math.prod(shape[1:]) > MOST_ROW_BYTES:
        _refuse_declared(
            source,
            f"declares rows of shape {list(shape[1:])} for '{name}', each more than "
            f"{MOST_ROW_BYTES >> 20} MiB",
        )


def require_memory(needed: int, way_out: str) -> None:
    """Refuse a buffer that would not fit in memory. `way_out` tells the user what to do."""
    free = free_memory()
    if free is not None:
        _require_room(needed, free, "of memory", way_out)


def require_disk(folder: Path, needed: int, way_out: str) -> None:
    """Refuse a buffer that would not fit on the disk of a folder, which need not exist yet."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    _require_room(needed, shutil.disk_usage(existing).free, f"in {folder}", way_out)


def require_slots(capacity: int, bytes_each: int) -> None:
    """Refuse an array with an entry for each slot of a storage, if it would not fit in memory.

    A mapped storage keeps its rows on disk, so its own check does not cover such arrays.
    """
    if capacity * bytes_each > _UNCHECKED_BYTES:
        require_memory(capacity * bytes_each, "Lower max_size, or use fewer rows.")


def free_memory() -> int | None:
    """Return the bytes that can be had without swapping, within any cap, or None outside Linux."""
    available = _read_number("/proc/meminfo", "MemAvailable:")
    if available is None:
        return None
    free = available * 1024
    for cap, used, unit in _MEMORY_CAPS:
        if (most := _read_number(*cap)) is not None:
            free = min(free, most - (_read_number(*used) or 0) * unit)
    return free


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def grown(array: Array, size: int, max_size: int | None, fill: Any = 0) -> Array:
    """Return the array itself if it has `size` entries, and else a larger copy."""
    if len(array) >= size:
        return array
    capacity = capacity_for(size, max_size)
    require_slots(capacity, array.itemsize)
    larger = np.full(capacity, fill, array.dtype)
    larger[: len(array)] = array
    return larger


def capacity_for(size: int, max_size: int | None) -> int:
    """Return all that a bounded storage can hold, or else `size` with room to spare."""
    return max_size or size + size // 4


def _refuse_declared(source: object, cause: str) -> None:
    raise InputError(f"{source} {cause}, which is rbtool's limit. Check that the file is whole.")


def _require_room(needed: int, free: int, where: str, way_out: str) -> None:
    if needed > free:
        raise InputError(
            f"The buffer needs {needed:,} bytes ({format_bytes(needed)}) {where}, and "
            f"{free:,} bytes ({format_bytes(free)}) are free. {way_out}"
        )


def _read_number(file: str, label: str = "") -> int | None:
    """Return the number after a label at the start of one of a file's lines, or None."""
    try:
        line = next(line for line in Path(file).read_text().splitlines() if line.startswith(label))
        return int(line.removeprefix(label).split()[0])
    except (OSError, StopIteration, ValueError):
        return None
