"""CQL updates per second. contenders/update_work.py fixes the networks and the batch."""

from scripts.benchmarks.measure import contender, medians
from scripts.benchmarks.report import table

PEERS = ("d3rlpy", "torchrl")
# Each row: the kind of actions, then rbtool's precision and penalty gradient.
ROWS = {
    "Continuous, default path": ("continuous", "auto", "sampled"),
    "Continuous, float32": ("continuous", "float32", "sampled"),
    "Continuous, exact gradient": ("continuous", "auto", "exact"),
    "Continuous, exact gradient, float32": ("continuous", "float32", "exact"),
    "Discrete, default path": ("discrete", "auto"),
    "Discrete, float32": ("discrete", "float32"),
}


def run(rounds: int) -> str:
    measurements = {}
    for kind in ("continuous", "discrete"):
        for peer in PEERS:
            measurements[f"{peer} {kind}"] = contender(peer, f"cql_{peer}", kind)
        for row, arguments in ROWS.items():
            if arguments[0] == kind:
                measurements[row] = contender("rbtool", "cql_rbtool", *arguments)
    rates = medians(measurements, rounds)

    rows = []
    for row, (kind, *_) in ROWS.items():
        peers = [rates[f"{peer} {kind}"] for peer in PEERS]
        figures = [f"{rate:.1f}" if rate < 100 else f"{rate:,.0f}" for rate in (rates[row], *peers)]
        rows.append([row, *figures, f"{rates[row] / max(peers):.1f}"])
    return table(["CQL updates/s", "rbtool", "d3rlpy", "TorchRL", "Times the faster peer"], rows)
