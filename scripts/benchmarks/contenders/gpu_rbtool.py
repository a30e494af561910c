"""rbtool's agents on a GPU, with and without CUDA graphs, and whole runs of CQL."""

import json
import tempfile
import time
from itertools import cycle
from typing import Any

import torch

import rbtool
from scripts.benchmarks.contenders import update_work as work
from scripts.benchmarks.contenders.gpu_work import AGENTS, RUNS, VARIANTS, updates_per_second

RUN_UPDATES = 1100
logged_at: dict[int, float] = {}


class Stopwatch:
    def log(self, step: int, metrics: object) -> None:
        logged_at[step] = time.perf_counter()


def update_rate(
    name: str, discrete: bool, mode: str, precision: str = "auto", **options: Any
) -> float:
    agent_class = type(name, (getattr(rbtool, name),), {"cuda_graphs": mode == "graphs"})
    task = work.rbtool_task(discrete, precision, "cuda")
    agent = agent_class(task, **work.rbtool_options(name, discrete), **options)
    batches = cycle(work.tensordict_batches(discrete))
    return updates_per_second(lambda: agent.update(next(batches)))


def run_rate(discrete: bool, *overrides: str) -> float:
    """From the first logged row to the last, so with sampling and logging but not start-up."""
    options = {
        **{f"agent.{key}": one for key, one in work.rbtool_options("CQL", discrete).items()},
        "train.steps": RUN_UPDATES,
        "logger._target_": f"{__name__}.Stopwatch",
    }
    data = torch.cat(work.tensordict_batches(discrete))
    with tempfile.TemporaryDirectory() as out:
        rbtool.train("device=cuda", options, *overrides, data=data, out=out)
    first = min(logged_at)
    return (RUN_UPDATES - first) / (logged_at[RUN_UPDATES] - logged_at[first])


def main() -> None:
    rates = {}
    for mode in ("graphs", "eager"):
        for row, agent in AGENTS.items():
            rates[f"{mode} {row}"] = update_rate(*agent, mode)
        for row, (precision, gradient) in VARIANTS.items():
            rate = update_rate("CQL", False, mode, precision, penalty_gradient=gradient)
            rates[f"{mode} {row}"] = rate
    for row, overrides in RUNS.items():
        for kind in ("continuous", "discrete"):
            rates[f"{row} {kind}"] = run_rate(kind == "discrete", *overrides)
    print(json.dumps(rates))


if __name__ == "__main__":
    main()
