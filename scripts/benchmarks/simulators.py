"""Brax's frames a second into a buffer. contenders/simulator_work.py fixes the work."""

import json
import tempfile

from scripts.benchmarks.measure import Measurement, medians, output_of
from scripts.benchmarks.peers import ROOT
from scripts.benchmarks.report import table

ROWS = {
    "pendulums": "256 inverted pendulums, spring, random actions",
    "hoppers": "256 hoppers, spring, random actions",
    "cheetahs": "64 half cheetahs, generalized, random actions",
    "ants_policy": "256 ants, spring, a 256x256 policy",
}


def run(rounds: int) -> str:
    output_of(["bash", "-ec", "source scripts/setup brax,dev"])
    # Only the first round then compiles, which takes far longer than the timing.
    with tempfile.TemporaryDirectory(prefix="rbtool-") as cache:
        measurements = {
            f"{who} {work}": _rate(f"simulator_{who}", work, cache)
            for work in ROWS
            for who in ("bare", "rbtool")
        }
        found = medians(measurements, rounds)

    rows = []
    for work, label in ROWS.items():
        own, bare = found[f"rbtool {work}"], found[f"bare {work}"]
        rows.append([label, f"{own:,.0f}", f"{bare:,.0f} ({own / bare:.0%})"])
    return table(["Frames/s", "rbtool", "Bare jitted loop (rbtool's share)"], rows)


def _rate(module: str, work: str, cache: str) -> Measurement:
    python = ["env", f"JAX_COMPILATION_CACHE_DIR={cache}", ROOT / ".venv-brax/bin/python"]
    command = [*python, "-m", f"scripts.benchmarks.contenders.{module}", work]
    return lambda: json.loads(output_of(command).splitlines()[-1])["rate"]
