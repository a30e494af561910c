"""Reading Minari's data beside Minari, and how inspecting and converting scale with the steps."""

import importlib.util
import itertools
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from scripts.benchmarks.measure import Measurement, contender, medians, output_of
from scripts.benchmarks.report import table

STEPS = 1_000_000
EPISODE_LENGTHS = (1000, 200)
RBTOOL = Path(sys.executable).with_name("rbtool")
# Each row: the source, and the format to convert it to, if any.
ROWS = {
    "`inspect-buffer`, a saved buffer": ("buffer", None),
    "`inspect-buffer`, Minari": ("minari-v0", None),
    "`inspect-buffer`, CSV": ("log.csv", None),
    "`convert`, a saved buffer to Minari": ("buffer", "minari"),
    "`convert`, Minari to a saved buffer": ("minari-v0", "rbtool"),
    "`convert`, CSV to a saved buffer": ("log.csv", "rbtool"),
}


def run(rounds: int, steps: int = STEPS) -> str:
    if not all(map(importlib.util.find_spec, ("minari", "pyarrow"))):
        sys.exit("This suite needs Minari. Run: bash scripts/setup interchange,tables")
    with tempfile.TemporaryDirectory() as scratch:
        parts = [
            measure(Path(scratch), rounds, steps) for measure in (_reading, _scaling, long_table)
        ]
    return "\n\n".join(parts)


def _reading(scratch: Path, rounds: int, steps: int) -> str:
    measurements = {}
    for length in EPISODE_LENGTHS:
        folder = scratch / f"walks{length}-v0"
        _make("minari", folder, steps, length)
        for reader in ("rbtool", "minari"):
            arguments = reader, str(folder), str(steps)
            measurements[f"{reader} {length}"] = contender("rbtool", "dataset_reading", *arguments)
    seconds, rows = medians(measurements, rounds), []
    for length in EPISODE_LENGTHS:
        own, peer = seconds[f"rbtool {length}"], seconds[f"minari {length}"]
        label = f"Episodes of {length:,} steps"
        rows.append([label, f"{own:.2f}", f"{peer:.2f}", f"{peer / own:.1f}"])
    return table([f"Seconds to read {steps:,} steps", "rbtool", "Minari", "Times as fast"], rows)


def _scaling(scratch: Path, rounds: int, steps: int) -> str:
    sizes, target = (steps, 10 * steps), scratch / "target-v0"
    for size in sizes:
        folder = scratch / str(size)
        _make("buffer", folder / "buffer", size, EPISODE_LENGTHS[0])
        _make("csv", folder / "log.csv", size, EPISODE_LENGTHS[0])
        output_of([RBTOOL, "convert", folder / "buffer", folder / "minari-v0", "--to", "minari"])
    measurements = {}
    for label, (name, to) in ROWS.items():
        for size in sizes:
            source = scratch / str(size) / name
            words = ["convert", source, target, "--to", to] if to else ["inspect-buffer", source]
            measurements[f"{label} {size}"] = _time_and_memory([RBTOOL, *words], target)
    found, rows = medians(measurements, rounds), []
    for label in ROWS:
        small, large = (found[f"{label} {size} seconds"] for size in sizes)
        peaks = (f"{found[f'{label} {size} MB']:.0f}" for size in sizes)
        rows.append([label, f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}", *peaks])
    seconds, peaks = ([f"{unit}, {size:,} steps" for size in sizes] for unit in ("Seconds", "MB"))
    return table(["Time and peak anonymous memory", *seconds, "Times as long", *peaks], rows)


def long_table(scratch: Path, rounds: int, rows: int) -> str:
    """Inspect a historian's export in the order of time, and one that is sorted by tag."""
    sizes, orders, measurements = (rows, 10 * rows), ("time", "tag"), {}
    for size, order in itertools.product(sizes, orders):
        path = scratch / f"{order}{size}.csv"
        _make(f"long-by-{order}", path, size, min(size, 100_000))
        command = [RBTOOL, "inspect-buffer", path, "--schema", path.with_suffix(".yaml")]
        measurements[f"{order} {size}"] = _time_and_memory(command, scratch / "unused")
    found, lines = medians(measurements, rounds), []
    for order in orders:
        cells = [f"`inspect-buffer`, sorted by {order}"]
        for unit, digits in (("CPU seconds", 1), ("MB", 0)):
            small, large = (found[f"{order} {size} {unit}"] for size in sizes)
            cells += [f"{small:.{digits}f}", f"{large:.{digits}f}", f"{large / small:.1f}"]
        lines.append(cells)
    seconds, peaks = (
        [f"{unit}, {size:,} rows" for size in sizes] for unit in ("CPU seconds", "MB")
    )
    return table(["A long table", *seconds, "Times as long", *peaks, "Times as much"], lines)


def _make(kind: str, path: Path, steps: int, length: int) -> None:
    print(f"Writing {steps:,} steps as {kind}", file=sys.stderr)
    module = "scripts.benchmarks.contenders.dataset_work"
    output_of([sys.executable, "-m", module, kind, path, str(steps), str(length)])


def _time_and_memory(command: Sequence[str | Path], target: Path) -> Measurement:
    """Linux keeps no peak of anonymous memory alone, so it is polled."""

    def measure() -> dict[str, float]:
        with tempfile.TemporaryFile("w+") as output:
            start, cpu_start, peak = time.perf_counter(), _children_cpu_seconds(), 0
            with subprocess.Popen(command, stdout=output, stderr=output) as process:
                while process.poll() is None:
                    peak = max(peak, _anonymous_bytes(process.pid))
                    time.sleep(0.005)
            seconds = time.perf_counter() - start
            if process.returncode != 0:
                output.seek(0)
                sys.exit(f"{' '.join(map(str, command))} failed:\n{output.read()}")
        shutil.rmtree(target, ignore_errors=True)
        return {
            "seconds": seconds,
            "CPU seconds": _children_cpu_seconds() - cpu_start,
            "MB": peak / 1e6,
        }

    return measure


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _anonymous_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))
