"""Frames a second into a buffer. contenders/collect_work.py fixes the work."""

from scripts.benchmarks.measure import contender, medians
from scripts.benchmarks.report import table

ROWS = {
    "cartpole": "One CartPole, random actions",
    "cheetah": "One HalfCheetah, random actions",
    "cartpole_policy": "One CartPole, a 64x64 policy",
    "cheetahs_policy": "16 HalfCheetahs, a 256x256 policy",
    "native": "256 native vector CartPoles",
}


def run(rounds: int) -> str:
    measurements = {}
    for work in ROWS:
        measurements[f"bare {work}"] = contender("rbtool", "collect_bare", work)
        measurements[f"rbtool {work}"] = contender("rbtool", "collect_rbtool", work)
        if work == "cheetah":
            measurements["async"] = contender("rbtool", "collect_rbtool", work, "2")
        if work != "native":
            measurements[f"torchrl {work}"] = contender("torchrl", "collect_torchrl", work)
    found = medians(measurements, rounds)

    rows = []
    for work, label in ROWS.items():
        own, bare, peer = (found.get(f"{who} {work} rate") for who in ("rbtool", "bare", "torchrl"))
        cells = [f"{own:,.0f}", f"{bare:,.0f} ({own / bare:.0%})"]
        cells.append(f"{peer:,.0f} ({own / peer:.1f}x)" if peer else "")
        rows.append([label, *cells, f"{found[f'rbtool {work} start-up']:.2f}"])
    rate, alone = found["async rate"], found["rbtool cheetah rate"]
    cell = f"{rate:,.0f} ({rate / alone:.2f}x one process)"
    rows.append(["Two async workers, HalfCheetah", cell, "", "", f"{found['async start-up']:.2f}"])
    header = ["rbtool", "Bare loop (rbtool's share)", "TorchRL (rbtool's lead)", "Start-up, s"]
    return table(["Frames/s", *header], rows)
