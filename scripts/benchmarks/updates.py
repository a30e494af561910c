"""Updates per second, beside their floor and peers. contenders/update_work.py fixes the work."""

from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.measure import contender, medians
from scripts.benchmarks.report import table

PEERS = {"d3rlpy": "d3rlpy", "TorchRL": "torchrl eager", "TorchRL, compiled": "torchrl compiled"}
OTHER_PATHS = {"bfloat16": "in bfloat16", "exact": "with the exact gradient"}


def run(rounds: int) -> str:
    measurements = {
        name: contender(name, f"updates_{name}") for name in ("rbtool", "d3rlpy", "torchrl")
    }
    rates = medians(measurements | {"loop": contender("rbtool", "training_loop")}, rounds)

    def beside_peers(own: float, work_name: str) -> list[str]:
        peers = [rates.get(f"{peer} {work_name}") for peer in PEERS.values()]
        return [f"{_rate(peer)} ({own / peer:.1f}x)" if peer else "" for peer in peers]

    wide, narrow = [], []
    for name in work.ROWS:
        own, floor = rates[f"rbtool {name} {work.WIDE}"], rates[f"rbtool {name} floor"]
        share = f"{_rate(floor)} ({own / floor:.0%})"
        wide.append([name, _rate(own), share, *beside_peers(own, f"{name} {work.WIDE}")])
    for path, label in OTHER_PATHS.items():
        if other := rates.get(f"rbtool {path}"):
            peers = beside_peers(other, f"{work.CONTINUOUS_CQL} {work.WIDE}")
            wide.append([f"{work.CONTINUOUS_CQL} {label}", _rate(other), "", *peers])
    for name in work.AGAINST_D3RLPY:
        own = rates[f"rbtool {name} {work.NARROW}"]
        narrow.append([name, _rate(own), beside_peers(own, f"{name} {work.NARROW}")[0]])
    return "\n\n".join(
        [
            table([f"Updates/s, {work.WIDE} wide", "rbtool", "Floor (share)", *PEERS], wide),
            table([f"Updates/s, {work.NARROW} wide", "rbtool", "d3rlpy"], narrow),
            f"Outside the update: {rates['loop']:.1%} of an offline continuous CQL run.",
        ]
    )


def _rate(rate: float) -> str:
    return f"{rate:.1f}" if rate < 100 else f"{rate:,.0f}"
