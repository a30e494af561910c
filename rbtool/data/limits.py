"""Sizes that no real dataset comes near. A file that declares more is refused unread."""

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
"""A 4K colour image."""


def require_depth(source: object, depth: int) -> None:
    if depth > MOST_DEPTH:
        _refuse(source, f"nests its fields more than {MOST_DEPTH} deep")


def require_field_count(source: object, count: int) -> None:
    if count > MOST_FIELDS:
        _refuse(source, f"has more than {MOST_FIELDS:,} fields")


def require_size(source: object, name: str, shape: Sequence[int], itemsize: int) -> None:
    """`shape` starts with the number of rows."""
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise InputError(f"{source} declares the shape {shape} for '{name}'. Export it again.")
    if shape and shape[0] > MOST_ROWS:
        _refuse(source, f"declares {shape[0]:,} rows for '{name}', more than {MOST_ROWS:,}")
    if itemsize * math.prod(shape[1:]) > MOST_ROW_BYTES:
        _refuse(
            source,
            f"declares rows of shape {list(shape[1:])} for '{name}', each more than "
            f"{MOST_ROW_BYTES >> 20} MiB",
        )


def _refuse(source: object, cause: str) -> None:
    raise InputError(f"{source} {cause}, which is rbtool's limit. Check that the file is whole.")


# Where a cap is stated, where its use is, and that use's unit: cgroups 2 and 1, and `ulimit -d`.
_CAPS = (
    (("/sys/fs/cgroup/memory.max", ""), ("/sys/fs/cgroup/memory.stat", "anon "), 1),
    (
        ("/sys/fs/cgroup/memory/memory.limit_in_bytes", ""),
        ("/sys/fs/cgroup/memory/memory.stat", "total_rss "),
        1,
    ),
    (("/proc/self/limits", "Max data size"), ("/proc/self/status", "VmData:"), 1024),
)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def require_memory(needed: int, way_out: str) -> None:
    free = free_memory()
    if free is not None:
        _require(needed, free, "of memory", way_out)


def require_disk(folder: Path, needed: int, way_out: str) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    _require(needed, shutil.disk_usage(existing).free, f"in {folder}", way_out)


def free_memory() -> int | None:
    """Bytes that can be had without swapping, within any cap that is set. None outside Linux."""
    available = _read_number("/proc/meminfo", "MemAvailable:")
    if available is None:
        return None
    free = available * 1024
    for cap, used, unit in _CAPS:
        if (most := _read_number(*cap)) is not None:
            free = min(free, most - (_read_number(*used) or 0) * unit)
    return free


def _require(needed: int, free: int, where: str, way_out: str) -> None:
    if needed > free:
        raise InputError(
            f"The buffer needs {needed:,} bytes ({format_bytes(needed)}) {where}, and "
            f"{free:,} bytes ({format_bytes(free)}) are free. {way_out}"
        )


def _read_number(file: str, label: str = "") -> int | None:
    try:
        line = next(line for line in Path(file).read_text().splitlines() if line.startswith(label))
        return int(line.removeprefix(label).split()[0])
    except (OSError, StopIteration, ValueError):
        return None


_UNCHECKED_BYTES = 64 << 20  # Finding out what is free takes longer than a small array does.


def capacity_for(size: int, max_size: int | None) -> int:
    """All that a bounded storage can hold, or else `size` with room to spare."""
    return max_size or size + size // 4


def require_slots(capacity: int, bytes_each: int) -> None:
    """A mapped storage's rows take no memory, so its own check does not cover these arrays."""
    if capacity * bytes_each > _UNCHECKED_BYTES:
        require_memory(capacity * bytes_each, "Lower max_size, or use fewer rows.")


def grown(array: Array, size: int, max_size: int | None, fill: Any = 0) -> Array:
    """The array itself if it has `size` entries, and else a larger copy."""
    if len(array) >= size:
        return array
    capacity = capacity_for(size, max_size)
    require_slots(capacity, array.itemsize)
    larger = np.full(capacity, fill, array.dtype)
    larger[: len(array)] = array
    return larger
