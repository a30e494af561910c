"""How long the commands that need no torch take, beside importing torch."""

import sys
import tempfile
from pathlib import Path

from scripts.benchmarks.measure import medians, output_of, wall_time
from scripts.benchmarks.report import table

IMPORT_TORCH = "`import torch`"


def run(rounds: int) -> str:
    rbtool = Path(sys.executable).with_name("rbtool")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "cartpole"
        print("Collecting a million steps", file=sys.stderr)
        output_of(
            [rbtool, "collect", "env=cartpole", "collector.total_frames=1000000", f"out={data}"]
        )
        commands: dict[str, list[str | Path]] = {
            IMPORT_TORCH: [sys.executable, "-c", "import torch"],
            "`rbtool --help`": [rbtool, "--help"],
            "`rbtool inspect-buffer`, a million steps": [rbtool, "inspect-buffer", data],
        }
        seconds = medians({name: wall_time(command) for name, command in commands.items()}, rounds)
    rows = [
        [name, f"{time:.2f}", f"{time / seconds[IMPORT_TORCH]:.0%}"]
        for name, time in seconds.items()
    ]
    return table(["Command", "Seconds", f"Share of {IMPORT_TORCH}"], rows)
