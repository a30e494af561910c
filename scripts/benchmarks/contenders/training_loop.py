"""The share of a run that passes between updates, from the first update to the last."""

import tempfile
import time

import torch

import rbtool
from scripts.benchmarks.contenders import update_work as work

spans = []


class Timed(rbtool.CQL):
    cuda_graphs = True

    def update(self, batch):
        started = time.perf_counter()
        metrics = super().update(batch)
        spans.append((started, time.perf_counter()))
        return metrics


data = torch.cat(work.tensordict_batches(discrete=False))
options = {f"agent.{key}": one for key, one in work.rbtool_options("CQL").items()}
with tempfile.TemporaryDirectory() as out:
    rbtool.train(
        "agent._target_=__main__.Timed",
        "train.steps=201",
        options,
        data=data,
        out=out,
        device="cpu",
    )
print(1 - sum(end - start for start, end in spans) / (spans[-1][1] - spans[0][0]))
