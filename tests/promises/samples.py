"""Tiny saves of every kind. `python -m tests.promises.samples` writes those of this version.

A release's folder is never changed afterwards, and neither is what the functions here return.
"""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import torch

import rbtool
from rbtool.data.folder_lock import LOCK_FILE
from rbtool.training.curves import CURVES_FILE
from tests.helpers import episodes_of

SAMPLES = Path(__file__).with_name("saved")
ACTIONS_FILE = "actions.json"
CAPACITY, WRITTEN = 8, 11
PRIORITIES = torch.arange(1.0, CAPACITY + 1)

_PENDULUM, _CARTPOLE = "data=data/pendulum", "data=data/cartpole"
RUNS = {
    **{name: f"agent={name} {_PENDULUM}" for name in ("calql", "iql", "td3_bc", "rebrac", "bc")},
    "cql": f"agent=cql agent.lagrange_threshold=5 sampler=prioritized {_PENDULUM}",
    "cql-discrete": f"agent=cql buffer.frame_stack=2 train.holdout=0.3 {_CARTPOLE}",
    "dqn": f"agent=dqn sampler=without_replacement {_CARTPOLE}",
    "sac-online": "agent=sac mode=online env=pendulum collector.init_random_frames=8 "
    "collector.frames_per_batch=4",
}
_TINY = "agent.hidden_sizes=[4] train.batch_size=4 train.steps=4 train.eval_episodes=1 device=cpu"


def steps():
    rows = episodes_of(4, 4, 3)
    number = rows["n"]
    pixels = (number[:, None] * 7 + torch.arange(64)).to(torch.uint8).view(-1, 8, 8)
    return rows.update(
        {"pixels": pixels, "half": number.bfloat16(), "next": {"pixels": pixels + 7}}
    )


def items():
    return [
        {"text": "naïve", "pair": (1, 2.5), "array": np.arange(2), "raw": b"\x00\xff"},
        {"text": "", "other": [float("inf"), None]},
    ]


def buffers():
    """The parts of each sample of `steps`."""
    return {
        "plain": {
            "storage": rbtool.LazyTensorStorage(CAPACITY),
            "sampler": rbtool.PrioritizedSampler(alpha=0.5, beta=0.25),
            "n_step": 2,
            "gamma": 0.5,
        },
        "frames": {
            "storage": rbtool.LazyMemmapStorage(CAPACITY, store_once=True),
            "sampler": rbtool.SliceSampler(slice_len=2),
        },
        "zstd": {
            "storage": rbtool.CompressedStorage(CAPACITY),
            "sampler": rbtool.SamplerWithoutReplacement(),
        },
        "ranked": {
            "storage": rbtool.LazyTensorStorage(CAPACITY),
            "writer": rbtool.MaxValueWriter("n"),
        },
    }


def observations(policy):
    shape = (3, *policy.observation_space.shape)
    return np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)


def _write_buffers():
    for name, parts in buffers().items():
        buffer = rbtool.ReplayBuffer(**parts, batch_size=4, seed=0)
        for rows in steps().split(6):  # The second commit appends, and wraps the ring.
            buffer.extend(rows)
            buffer.dumps(f"buffers/{name}")
        buffer.update_priority(torch.arange(CAPACITY), PRIORITIES)
        buffer.sample()
        buffer.dumps(f"buffers/{name}")
    listed = rbtool.ReplayBuffer(seed=0)
    listed.extend(items())
    listed.dumps("buffers/items")
    members = [rbtool.ReplayBuffer(storage=rbtool.LazyTensorStorage(), seed=0) for _ in range(2)]
    for member, rows in zip(members, steps().select("n").split(6), strict=True):
        member.extend(rows)
    rbtool.ReplayBufferEnsemble(*members, p=[3, 1], batch_size=4, seed=0).dumps("buffers/ensemble")


def _write_runs():
    for env in ("pendulum", "cartpole"):
        lengths = {"collector.total_frames": 32, "collector.max_frames_per_traj": 8}
        rbtool.collect(lengths, env=env, out=f"data/{env}")
    actions = {}
    for name, overrides in RUNS.items():
        run = rbtool.train(*overrides.split(), *_TINY.split(), out=f"runs/{name}")
        actions[name] = run.policy(observations(run.policy)).tolist()
        config = run.out / "config.yaml"
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    Path(ACTIONS_FILE).write_text(json.dumps(actions) + "\n")


if __name__ == "__main__":
    folder = SAMPLES / rbtool.__version__
    folder.mkdir(parents=True)
    try:
        with contextlib.chdir(folder):
            _write_buffers()
            _write_runs()
    except BaseException:
        shutil.rmtree(folder)
        raise
    for path in (*folder.rglob(LOCK_FILE), *folder.rglob(CURVES_FILE)):
        path.unlink()
