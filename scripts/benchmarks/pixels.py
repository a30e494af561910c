"""Bytes a step, and microseconds a sample, on Pong frames in stacks of four."""

import sys
import tempfile
from pathlib import Path

from scripts.benchmarks.contenders.pixel_work import STEPS
from scripts.benchmarks.measure import contender, medians, output_of
from scripts.benchmarks.report import table

STORAGES = {
    "rbtool, stored once": ("rbtool", "LazyTensorStorage"),
    "rbtool, stored once in a memmap": ("rbtool", "LazyMemmapStorage"),
    "rbtool, compressed": ("rbtool", "CompressedStorage"),
    "TorchRL, memmap": ("torchrl", "LazyMemmapStorage"),
    "TorchRL, compressed": ("torchrl", "CompressedListStorage"),
}


def run(rounds: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        data = str(Path(scratch) / "pong")
        overrides = ["env=pong", f"collector.total_frames={STEPS}", "storage.store_once=false"]
        output_of([sys.executable, "-m", "rbtool", "collect", *overrides, "--out", data])
        figures = medians(
            {
                name: contender(library, f"pixels_{library}", data, storage)
                for name, (library, storage) in STORAGES.items()
            },
            rounds,
        )
    rows = []
    for name in STORAGES:
        cells = (figures.get(f"{name} {part}") for part in ("held", "saved", "32", "256"))
        rows.append([name, *("" if cell is None else f"{cell:,.0f}" for cell in cells)])
    header = ["Storage", "Bytes a step, held", "Saved", "Microseconds for 32 steps", "For 256"]
    return table(header, rows)
