"""Updates per second on a CUDA GPU. contenders/gpu_work.py names the work."""

import sys

from scripts.benchmarks.contenders.gpu_work import AGENTS, RUNS, VARIANTS
from scripts.benchmarks.measure import contender, medians, output_of
from scripts.benchmarks.report import table

# Each column: the library, and whether it uses CUDA graphs.
COLUMNS = {
    "rbtool, CUDA graphs": ("rbtool", "graphs"),
    "rbtool, eager": ("rbtool", "eager"),
    "d3rlpy": ("d3rlpy", "eager"),
    "d3rlpy, compiled": ("d3rlpy", "graphs"),
    "TorchRL": ("torchrl", "eager"),
    "TorchRL, CUDA graphs": ("torchrl", "graphs"),
}
CARD = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"


def run(rounds: int) -> str:
    card = output_of([sys.executable, "-c", CARD]).strip()
    if not card:
        return "torch finds no CUDA GPU."
    libraries = dict.fromkeys(library for library, _ in COLUMNS.values())
    rates = medians({name: contender(name, f"gpu_{name}") for name in libraries}, rounds)

    def cell(*name: str) -> str:
        rate = rates.get(" ".join(name))
        return "" if rate is None else f"{rate:,.0f}"

    updates = [
        [row, *(cell(*column, row) for column in COLUMNS.values())] for row in (*AGENTS, *VARIANTS)
    ]
    runs = [
        [row, *(cell("rbtool", row, kind) for kind in ("continuous", "discrete"))] for row in RUNS
    ]
    return "\n\n".join(
        [
            f"On one {card}.",
            table(["Updates/s", *COLUMNS], updates),
            table(["CQL updates/s in a run", "Continuous", "Discrete"], runs),
        ]
    )
