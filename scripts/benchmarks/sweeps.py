"""How long a sweep of four seeds takes on two cores, beside one seed on one core."""

import os
import sys
import tempfile
from pathlib import Path

from scripts.benchmarks.measure import medians, output_of, wall_time
from scripts.benchmarks.report import table

ONE_SEED = "One seed, on one core"
SEEDS = ["-m", "seed=0,1,2,3"]
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


def run(rounds: int) -> str:
    rbtool, cores = Path(sys.executable).with_name("rbtool"), sorted(os.sched_getaffinity(0))
    one, two = (["taskset", "-c", ",".join(map(str, cores[:count]))] for count in (1, 2))
    with tempfile.TemporaryDirectory() as scratch:
        data = f"{scratch}/pendulum"
        output_of(
            [rbtool, "collect", "env=pendulum", "collector.total_frames=20000", f"out={data}"]
        )
        train = [rbtool, "train", "agent=td3_bc", f"data={data}", "env=none", "overwrite=true"]
        commands = {
            ONE_SEED: [*one, *train],
            "Four seeds, with `hydra/launcher=joblib`": [*two, *train, *SEEDS, *JOBLIB],
            "Four seeds, one after another": [*two, *train, *SEEDS],
        }
        measurements = {
            name: wall_time([*command, f"out={scratch}/{number}"])
            for number, (name, command) in enumerate(commands.items())
        }
        seconds = medians(measurements, rounds)
    rows = [
        [name, f"{time:.1f}", f"{time / seconds[ONE_SEED]:.2f}"] for name, time in seconds.items()
    ]
    return table(["Default runs of `td3_bc`", "Seconds", "Times as long"], rows)
