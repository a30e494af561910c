"""Microseconds for a sample with hindsight, against a plain one from the same rows."""

from scripts.benchmarks.measure import contender, medians
from scripts.benchmarks.report import table

SIZES = (100_000, 1_000_000)
WORK = {
    "short": "Episodes of 20",
    "long": "Episodes of 1,000, from 16 environments in random turns",
    "written": "The same, with a write of 16 before each sample",
}


def run(rounds: int) -> str:
    measurements = {str(size): contender("rbtool", "hindsight_rbtool", str(size)) for size in SIZES}
    times, rows = medians(measurements, rounds), []
    for name, label in WORK.items():
        for size in SIZES:
            plain, own = (times[f"{size} {name} {kind}"] for kind in ("plain", "hindsight"))
            rows.append([label, f"{size:,}", f"{plain:,.0f}", f"{own:,.0f} ({own / plain:.1f}x)"])
    return table(["Microseconds for 256 steps", "Rows", "Plain", "Hindsight"], rows)
