"""Microseconds a call. rbtool/buffers/workload.py fixes the data and the stopwatch."""

from rbtool.buffers.workload import ROWS, WORK
from scripts.benchmarks.measure import contender, medians
from scripts.benchmarks.report import table

PEERS = {"TorchRL": "torchrl-buffers", "cpprb": "cpprb", "SB3": "sb3"}


def run(rounds: int) -> str:
    measurements = {
        "rbtool": contender("rbtool", "buffers_rbtool", str(ROWS)),
        **{name: contender(peer, f"buffers_{name.lower()}") for name, peer in PEERS.items()},
        "large": contender("rbtool", "buffers_rbtool", str(10 * ROWS)),
    }
    times = medians(measurements, rounds)
    rows = []
    for name, label in WORK.items():
        own, cells = times[f"rbtool {name}"], []
        for column in (*PEERS, "large"):
            time = times.get(f"{column} {name}")
            cells.append("" if time is None else f"{time:,.0f} ({time / own:.1f}x)")
        rows.append([label, f"{own:,.0f}", *cells])
    return table(["Microseconds (times rbtool's)", "rbtool", *PEERS, "rbtool, 10M rows"], rows)
