"""Ray's workers against local ones, and what follows from their costs for many more."""

import json

from scripts.benchmarks.measure import Measurement, contender, medians, output_of
from scripts.benchmarks.peers import ROOT, python_for
from scripts.benchmarks.report import table

ROUTES = {
    "local": "Local async workers",
    "ray": "Ray workers",
    "remote": "Ray workers, writing to one shard",
}
FRAMES_PER_BATCH = 1000


def run(rounds: int) -> str:
    measurements = {route: _offline(route) for route in ROUTES}
    found = medians({**measurements, "orders": contender("rbtool", "cluster_orders")}, rounds)
    return f"{_measured(found)}\n\n{_projected(found)}"


def _offline(route: str) -> Measurement:
    module = "scripts.benchmarks.contenders.cluster_rbtool"
    command = [ROOT / "scripts/offline", python_for("rbtool"), "-m", module, route]
    return lambda: json.loads(output_of(command).splitlines()[-1])


def _measured(found: dict[str, float]) -> str:
    rows = []
    for route, label in ROUTES.items():
        rate = found[f"{route} rate"]
        costs = [found[f"{route} {kind} ms"] for kind in ("worker", "driver", "shard")]
        rows.append(
            [
                label,
                f"{rate:,.0f} ({rate / found['local rate']:.0%})",
                *(f"{cost:.2f}" if cost else "" for cost in costs),
                f"{found[f'{route} start-up']:.1f}",
            ]
        )
    header = ["Frames/s", "Worker, ms", "Driver, ms", "Shard, ms", "Start-up, s"]
    return table(["Two workers, HalfCheetah", *header], rows)


def _projected(found: dict[str, float]) -> str:
    """Each worker has a core of its own, and so have the driver and each shard."""
    step_bytes, worker_ms = found["ray bytes"], found["ray worker ms"]
    columns = []
    for workers in (100, 1000):
        offered = workers * 1000 / worker_ms * FRAMES_PER_BATCH
        tracking = found[f"orders {workers}"] - found["orders 2"]
        through, direct = (found[f"{route} driver ms"] + tracking for route in ("ray", "remote"))
        columns.append(
            [
                f"{offered:,.0f}",
                f"{tracking:.2f}",
                *(f"{1000 / ms * FRAMES_PER_BATCH:,.0f}" for ms in (through, direct)),
                f"{1000 / found['remote shard ms'] * FRAMES_PER_BATCH:,.0f}",
                f"{offered * step_bytes * 8 / 1e9:.1f}",
                f"{offered * direct / 1000:,.0f}",
            ]
        )
    labels = [
        "The workers could make, frames/s",
        "The driver's extra ms a batch, to keep track of them",
        "The driver can take into its own buffer, frames/s",
        "The driver can keep up with, where workers write to shards, frames/s",
        "One shard can take, frames/s",
        f"All their steps at {step_bytes:.0f} bytes, Gbit/s",
        "The `frames_per_batch` at which the driver keeps up with all, with shards",
    ]
    rows = [list(row) for row in zip(labels, *columns, strict=True)]
    return table(["Projection", "100 workers", "1,000 workers"], rows)
