"""Refusing up front what would not fit in memory or on disk."""

import shutil
from pathlib import Path

from rbtool.errors import InputError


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
    """Bytes that can be had without swapping, within a container's cap. None outside Linux."""
    available = _read_number("/proc/meminfo", "MemAvailable:")
    if available is None:
        return None
    cap = _read_number("/sys/fs/cgroup/memory.max")
    if cap is None:
        return available * 1024
    return min(available * 1024, cap - (_read_number("/sys/fs/cgroup/memory.stat", "anon ") or 0))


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
