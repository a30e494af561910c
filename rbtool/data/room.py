"""Refusing up front what would not fit in memory or on disk."""

import shutil
from pathlib import Path

from rbtool.errors import InputError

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
