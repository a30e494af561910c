"""The other agents' updates per second, and what the training loop adds to CQL's."""

from scripts.benchmarks.measure import contender, medians
from scripts.benchmarks.report import table

AGENTS = {"IQL": "IQL", "TD3BC": "TD3+BC", "SAC": "SAC"}


def run(rounds: int) -> str:
    measurements = {"loop": contender("rbtool", "training_loop")}
    for agent in AGENTS:
        for library in ("rbtool", "d3rlpy"):
            measurements[f"{library} {agent}"] = contender(library, f"baselines_{library}", agent)
    found = medians(measurements, rounds)
    rows = []
    for agent, label in AGENTS.items():
        own, peer = found[f"rbtool {agent}"], found[f"d3rlpy {agent}"]
        rows.append([label, f"{own:.0f}", f"{peer:.0f}", f"{own / peer:.1f}"])
    rates = table(["Updates/s", "rbtool", "d3rlpy", "Times d3rlpy"], rows)
    return f"{rates}\n\nOutside the update: {found['loop']:.1%} of an offline continuous CQL run."
