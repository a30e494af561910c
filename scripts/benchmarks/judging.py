"""Seconds to judge one policy on 100,000 steps, beside d3rlpy's fitted Q evaluation."""

import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from scripts.benchmarks.measure import contender, medians, output_of
from scripts.benchmarks.report import table

METHODS = {"model": "Learned simulators, the default", "fqe": "`--method fqe`"}


def run(rounds: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        log, policy = Path(scratch, "log"), Path(scratch, "run")
        print("Collecting a log, and training a policy on it", file=sys.stderr)
        _rbtool("collect", "env=pendulum", "collector.total_frames=100000", f"out={log}")
        _rbtool("train", "agent=iql", f"data={log}", "train.steps=2000", f"out={policy}")
        _rbtool("convert", log, peer_log := Path(scratch, "log.h5"), "--to", "d3rlpy")
        measurements = {name: partial(_seconds, policy, log, name) for name in METHODS}
        measurements["d3rlpy"] = contender("d3rlpy", "judging_d3rlpy", str(peer_log))
        seconds = medians(measurements, rounds)
    rows = [
        [label, f"{seconds[name]:.0f}", f"{seconds[name] / seconds['d3rlpy']:.0%}"]
        for name, label in (METHODS | {"d3rlpy": "d3rlpy's FQE, 460 backups"}).items()
    ]
    return table(["Estimator", "Seconds", "Share of d3rlpy's"], rows)


def _seconds(policy: Path, log: Path, method: str) -> float:
    start = time.perf_counter()
    report = json.loads(_rbtool("evaluate", policy, "--data", log, "--method", method, "--json"))
    if not report["estimate"]["converged"]:
        sys.exit(f"The estimate by {method} did not converge.")
    return time.perf_counter() - start


def _rbtool(*arguments: str | Path) -> str:
    return output_of([sys.executable, "-m", "rbtool", *arguments])
