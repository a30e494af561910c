"""Tiny saves of every kind. `python -m tests.promises.samples` writes those of this version.

A release's folder is never changed afterwards, and neither is what the functions here return.
"""

import contextlib
import json
import shutil
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict

import rbtool
from rbtool.data.locks import LOCK_FILE
from rbtool.models.networks import Network, run_layers
from rbtool.models.policy_file import save_policy
from rbtool.models.state import Stateful
from rbtool.training.checkpoint import Checkpoint
from rbtool.training.loggers import CURVES_FILE
from rbtool.transforms import VecNorm
from tests.helpers import episodes_of
from tests.promises import later_samples

SAMPLES = Path(__file__).with_name("saved")
OUTPUTS_FILE = "outputs.json"
CAPACITY, WRITTEN = 8, 11
PRIORITIES = torch.arange(1.0, CAPACITY + 1)

_PENDULUM, _CARTPOLE = "data=data/pendulum", "data=data/cartpole"
RUNS = {
    **{name: f"agent={name} {_PENDULUM}" for name in ("calql", "iql", "td3_bc", "rebrac")},
    "bc": "agent=bc data=[data/pendulum,data/converted]",
    "cql": f"agent=cql agent.lagrange_threshold=5 sampler=prioritized {_PENDULUM}",
    "cql-discrete": f"agent=cql buffer.frame_stack=2 train.holdout=0.3 {_CARTPOLE}",
    "dqn": f"agent=dqn sampler=without_replacement {_CARTPOLE}",
    "sac-online": "agent=sac mode=online env=pendulum collector.init_random_frames=8 "
    "collector.frames_per_batch=4",
}
_TINY = "agent.hidden_sizes=[4] train.batch_size=4 train.steps=4 train.eval_episodes=1 device=cpu"


class Pair(NamedTuple):
    left: object
    right: object


class OwnSampler(rbtool.PrioritizedSampler):
    pass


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
    """The options of each sample of `steps`, as functions, since some need an extra."""
    return {
        "plain": lambda: {
            "storage": rbtool.LazyTensorStorage(CAPACITY),
            "sampler": rbtool.PrioritizedSampler(alpha=0.5, beta=0.25),
            "n_step": 2,
            "gamma": 0.5,
        },
        "frames": lambda: {
            "storage": rbtool.LazyMemmapStorage(CAPACITY, store_once=True),
            "sampler": rbtool.SliceSampler(slice_len=2),
        },
        "zstd": lambda: {
            "storage": rbtool.CompressedStorage(CAPACITY),
            "sampler": rbtool.SamplerWithoutReplacement(),
        },
        "ranked": lambda: {
            "storage": rbtool.LazyTensorStorage(CAPACITY),
            "writer": rbtool.MaxValueWriter("n"),
        },
        "listed": lambda: {
            "storage": rbtool.ListStorage(CAPACITY),
            "sampler": rbtool.SliceSamplerWithoutReplacement(slice_len=2),
        },
        "wrapped": lambda: {
            "storage": rbtool.TensorStorage(TensorDict({}, [CAPACITY])),
            "sampler": rbtool.PrioritizedSliceSampler(slice_len=2),
        },
    }


def own_code():
    """What the sample `own` must be given again, with `Pair`, to load."""
    return {"sampler": OwnSampler(), "write_transform": VecNorm(["x"])}


def observations(policy):
    shape = (3, *policy.observation_space.shape)
    return np.linspace(-1, 1, np.prod(shape), dtype=np.float32).reshape(shape)


def mixed_observations():
    """For the sample policy that has every kind of input. Returns them, and an action mask."""
    ramp = np.arange(2 * 3 * 36 * 36) % 251
    observation = {
        "large": ramp.astype(np.uint8).reshape(2, 36, 36, 3),
        "small": ramp[: 2 * 144].astype(np.uint8).reshape(2, 12, 12),
        "choices": np.array([[0, 2], [1, 0]]),
        "clock": 1e9 + np.array([[0.5], [-2.0]]),
    }
    return observation, np.array([[1, 0, 1], [0, 1, 1]], bool)


def network_outputs(run):
    """Of each network that resuming restores. They show that its weights mean what they did."""
    restore = Checkpoint.restore
    with mock.patch.object(Checkpoint, "restore", autospec=True, side_effect=restore) as spy:
        rbtool.train(resume=run)
    return [_plain_outputs(network) for network in _networks(spy.call_args.args[1])]


def _plain_outputs(network):
    """Return each member's outputs for one fixed input, without any layer norm."""
    inputs = torch.linspace(-1, 1, network.sizes[0]).expand(network.members, 1, -1)
    return run_layers(network.layers, inputs)[-1].flatten().tolist()


def _networks(part):
    if isinstance(part, Network):
        yield part
    elif isinstance(part, Stateful):
        for name in sorted(part.state_dict()):
            yield from _networks(getattr(part, name))


def _write_buffers():
    for name, options in buffers().items():
        buffer = rbtool.ReplayBuffer(**options(), batch_size=4, seed=0)
        for rows in steps().split(6):  # The second commit appends, and wraps the ring.
            buffer.extend(rows)
            buffer.dumps(f"buffers/{name}")
        buffer.update_priority(torch.arange(CAPACITY), PRIORITIES)
        buffer.sample()
        buffer.dumps(f"buffers/{name}")
    own = rbtool.ReplayBuffer(**own_code(), seed=0)
    own.extend([{"x": torch.tensor([x]), "pair": Pair(x, Fraction(1, 3))} for x in (1.0, 3.0)])
    own.update_priority(torch.arange(2), PRIORITIES[:2])
    own.dumps("buffers/own", allow_pickle=True)
    listed = rbtool.ReplayBuffer(seed=0)
    listed.extend(items())
    listed.dumps("buffers/items")
    members = [rbtool.ReplayBuffer(storage=rbtool.LazyTensorStorage(), seed=0) for _ in range(2)]
    for member, rows in zip(members, steps().select("n").split(6), strict=True):
        member.extend(rows)
    rbtool.ReplayBufferEnsemble(*members, p=[3, 1], batch_size=4, seed=0).dumps("buffers/ensemble")


def _write_runs():
    for env, frames, longest in (("pendulum", 32, 8), ("cartpole", 128, 500)):
        lengths = {"collector.total_frames": frames, "collector.max_frames_per_traj": longest}
        rbtool.collect(lengths, env=env, out=f"data/{env}")
    rbtool.convert("data/pendulum", "data/converted", top=0.5)
    outputs = {}
    for name, overrides in RUNS.items():
        run = rbtool.train(*overrides.split(), *_TINY.split(), out=f"runs/{name}")
        actions = run.policy(observations(run.policy)).tolist()
        outputs[name] = {"actions": actions, "networks": network_outputs(run)}
    return outputs


def _write_mixed_policy():
    members = {
        "large": spaces.Box(0, 255, (36, 36, 3), np.uint8),
        "small": spaces.Box(0, 255, (12, 12), np.uint8),
        "choices": spaces.MultiDiscrete([2, 3]),
        "clock": spaces.Box(0, np.inf, (1,), np.float64),
    }
    stats = {("clock",): (np.array([1e9]), np.array([2.0]))}
    actions = spaces.Discrete(3, start=1)
    policy = rbtool.Policy(spaces.Dict(members), actions, [4], stats, takes_mask=True)
    for weights in policy.parameters():  # A pattern, which takes git little room.
        pattern = (torch.arange(weights.numel()) * 7 % 13 - 5.5) / weights.shape[-1]
        weights.copy_(pattern.view_as(weights))
    save_policy(policy, "mixed.safetensors", {})
    observation, mask = mixed_observations()
    scores = policy.outputs(observation).tolist()
    return {"mixed": {"actions": policy(observation, mask).tolist(), "scores": scores}}


if __name__ == "__main__":
    folder = SAMPLES / rbtool.__version__
    folder.mkdir(parents=True)
    try:
        with contextlib.chdir(folder):
            _write_buffers()
            outputs = _write_runs() | _write_mixed_policy() | later_samples.write()
            for config in Path().rglob("config.yaml"):
                config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
            Path(OUTPUTS_FILE).write_text(json.dumps(outputs) + "\n")
    except BaseException:
        shutil.rmtree(folder)
        raise
    for path in (*folder.rglob(LOCK_FILE), *folder.rglob(CURVES_FILE)):
        path.unlink()
