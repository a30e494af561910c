"""TorchRL's CQL on a GPU, eager and as a CUDA graph."""

import json
from itertools import cycle

from tensordict.nn import CudaGraphModule

from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.gpu_work import AGENTS, updates_per_second
from scripts.benchmarks.contenders.updates_torchrl import make_update


def update_rate(discrete: bool, graphs: bool) -> float:
    update = make_update(discrete, "cuda", capturable=graphs)
    if graphs:
        update = CudaGraphModule(update, warmup=10, in_keys=[], out_keys=[])
    batches = cycle(work.tensordict_batches(discrete))
    return updates_per_second(lambda: update(next(batches).to("cuda")))


if __name__ == "__main__":
    rates = {
        f"{mode} {row}": update_rate(discrete, graphs=mode == "graphs")
        for mode in ("eager", "graphs")
        for row, (name, discrete) in AGENTS.items()
        if name == "CQL"
    }
    print(json.dumps(rates))
