"""Agents and loggers that tests plug in by `_target_`, shared data, and ways to read a run."""

import csv
import os
import shlex
import signal
import tempfile
from functools import cache
from pathlib import Path

import torch

import rbtool

SMALL = "agent.hidden_sizes=[8] train.batch_size=16 train.eval_episodes=1"
batches = []
"""What `Watched` agents have been given."""


class Watched(rbtool.CQL):
    """Fails in the way that the environment variable FAULT names, as in SIGTERM@3."""

    def update(self, batch):
        batches.append(batch)
        metrics = super().update(batch)
        fault, _, when = os.environ.get("FAULT", "@0").partition("@")
        if self.updates == int(when):
            if fault == "nan":
                self.core.critic.network.weights.fill_(torch.nan)
            else:
                signal.raise_signal(getattr(signal, fault))
        return metrics


WATCHED = "agent._target_=tests.jobs.support.Watched"


class MeanGap(rbtool.CQL):
    def penalty(self, batch, values):
        return values.candidates.mean(dim=1) - values.data


class Stateless:
    def __init__(self, task):
        self.policy = rbtool.Policy.for_task(task, [4])

    def update(self, batch):
        return {"loss": torch.zeros(())}


class Notes:
    def __init__(self, folder, name: str):
        self.file = Path(folder, name).open("a")  # noqa: SIM115

    def log(self, step, metrics):
        print(step, file=self.file)

    def close(self):
        print("closed", file=self.file)
        self.file.close()


class Down:
    def log(self, step, metrics):
        raise ConnectionError("the tracker is down")


def collected(overrides, out="d"):
    """Make the buffer that `collect` would, but collect each one only once for all tests."""
    Path(out).mkdir()
    for name, content in _collected_files(overrides).items():
        Path(out, name).write_bytes(content)


@cache
def _collected_files(overrides):
    with tempfile.TemporaryDirectory() as folder:
        rbtool.collect(shlex.split(overrides), out=folder)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def metrics(run):
    with Path(run, "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def weights(run):
    tensors = rbtool.load_policy(run).state_dict().values()
    return torch.cat([tensor.flatten() for tensor in tensors])
