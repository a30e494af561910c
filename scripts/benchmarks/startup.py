"""How long the commands take to start, beside importing torch."""

import sys
import tempfile
from pathlib import Path

from scripts.benchmarks.measure import medians, output_of, wall_time
from scripts.benchmarks.report import table

IMPORT_TORCH = "`import torch`"
EXIT = "scripts.benchmarks.contenders.first_update.Exit"


def run(rounds: int) -> str:
    rbtool = Path(sys.executable).with_name("rbtool")
    with tempfile.TemporaryDirectory() as scratch:
        data, small = Path(scratch) / "cartpole", Path(scratch) / "small"
        print("Collecting a million steps", file=sys.stderr)
        for out, frames in ((data, 1_000_000), (small, 50_000)):
            output_of(
                [
                    rbtool,
                    "collect",
                    "env=cartpole",
                    f"collector.total_frames={frames}",
                    f"out={out}",
                ]
            )
        commands: dict[str, list[str | Path]] = {
            IMPORT_TORCH: [sys.executable, "-c", "import os, torch; os._exit(0)"],
            "`rbtool --help`": [rbtool, "--help"],
            "`rbtool inspect-buffer`, a million steps": [rbtool, "inspect-buffer", data],
            "`import tensordict`": [sys.executable, "-c", "import os, tensordict; os._exit(0)"],
            "`rbtool train` to its first update, on 50,000 steps": [
                *(rbtool, "train", f"data={small}", f"out={scratch}/run", "overwrite=true"),
                *("train.log_every=1", f"logger._target_={EXIT}"),
            ],
        }
        seconds = medians({name: wall_time(command) for name, command in commands.items()}, rounds)
    rows = [
        [name, f"{time:.2f}", f"{time / seconds[IMPORT_TORCH]:.0%}"]
        for name, time in seconds.items()
    ]
    return table(["Command", "Seconds", f"Share of {IMPORT_TORCH}"], rows)
