"""d3rlpy's agents on a GPU. Its `compile_graph` is torch.compile inside CUDA graphs."""

import json
from itertools import cycle

from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.gpu_work import AGENTS, updates_per_second
from scripts.benchmarks.contenders.updates_d3rlpy import make_algorithm, mini_batch


def update_rate(name: str, discrete: bool, compiled: bool) -> float:
    algorithm = make_algorithm(work.Row(name, discrete), work.WIDE, "cuda:0", compiled)
    batches = cycle([mini_batch(batch) for batch in work.array_batches(discrete)])
    return updates_per_second(lambda: algorithm.update(next(batches)))


if __name__ == "__main__":
    rates = {
        f"{mode} {row}": update_rate(*agent, compiled=mode == "graphs")
        for mode in ("eager", "graphs")
        for row, agent in AGENTS.items()
        if mode == "eager" or agent[0] == "CQL"  # Compiling takes far longer than the timing.
    }
    print(json.dumps(rates))
