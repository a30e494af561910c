"""Which objects count as one and the same thing."""

import os
import subprocess
import sys
import threading
from argparse import Namespace
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import ClipReward
from omegaconf import OmegaConf
from torch import nn

import rbtool
from rbtool.config.digests import digest_of


def frozen(value):
    layer = nn.Linear(2, 2, bias=False).requires_grad_(False)
    layer.weight.fill_(value)
    return layer


def local_class(value):
    class Agent(rbtool.BC):
        @property
        def factor(self):
            return [value * one for one in super().factors]

    return Agent


def stepped(env, seed):
    env.reset(seed=seed)
    env.step(env.action_space.sample())
    return env


def reading(args):
    return lambda: nn.Linear(4, args.width)


def with_globals(**variables):
    return eval("lambda x: [config['width'] * one + seed for one in x]", variables)


class Noise:
    def __init__(self, scale, seed):
        self.scale, self.seed, self.random = np.full(2, scale), seed, np.random.default_rng(seed)
        self.lock, self.itself = threading.Lock(), self


MAKERS = {
    "code": lambda n, seed: [lambda x: x + 1, lambda x: x - 1][n - 1],
    "closure": lambda n, seed: lambda x: n * x + seed,
    "default": lambda n, seed: lambda x, n=n: n * x,
    "default seed": lambda n, seed: lambda x, n=n, seed=seed: n * x + seed,
    "globals": lambda n, seed: with_globals(config={"width": n, "out": seed}, seed=seed),
    "argparse": lambda n, seed: reading(Namespace(width=n, out=f"runs/{seed}")),
    "hydra": lambda n, seed: reading(OmegaConf.create({"width": n, "out": f"runs/{seed}"})),
    "partial": lambda n, seed: partial(Noise, n, seed=seed),
    "instance": Noise,
    "class": lambda n, seed: local_class(n),
    "width": lambda n, seed: nn.Sequential(nn.LazyLinear(n), nn.BatchNorm1d(4), nn.LSTM(2, 2)),
    "activation": lambda n, seed: nn.Sequential(nn.Linear(2, 2), [nn.ReLU, nn.Tanh][n - 1]()),
    "frozen weights": lambda n, seed: frozen(n),
    "tensor": lambda n, seed: partial(torch.mul, torch.tensor(n, dtype=torch.bfloat16)),
    "env": lambda n, seed: stepped(gymnasium.make("FrozenLake-v1", is_slippery=n == 1), seed),
    "wrapper": lambda n, seed: stepped(gymnasium.make("CartPole-v1", max_episode_steps=n), seed),
    "clipping": lambda n, seed: stepped(ClipReward(gymnasium.make("CartPole-v1"), -n, 0), seed),
    "sampler": lambda n, seed: rbtool.PrioritizedSampler(alpha=1 / n),
    "transform": lambda n, seed: rbtool.transforms.RewardScaling(0, n),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_digest_follows_the_setting_and_not_the_seed(make):
    objects = make(1, seed=0), make(1, seed=1), make(2, seed=0)
    first, again, other = (digest_of(one, is_trained=True) for one in objects)
    assert first == again != other


def test_weights_count_where_the_run_does_not_train_them():
    reward_model = nn.Linear(2, 1)
    assert digest_of(reward_model) == digest_of(deepcopy(reward_model))
    assert digest_of(reward_model) != digest_of(nn.Linear(2, 1))


SCRIPT = """
import logging, sys
from torch import nn
from rbtool.config.digests import digest_of

log = logging.getLogger(__name__)
logging.getLogger(sys.argv[1])

class Encoder(nn.Linear):
    def forward(self, x, kind="a"):
        log.info(kind in {"a", "b", "c", "d"})
        return super().forward(x)

print(digest_of(Encoder(2, 2), is_trained=True), digest_of(lambda: Encoder(2, 2)))
"""


@pytest.mark.slow
def test_another_process_finds_the_same_digests():
    def printed(seed):
        command = [sys.executable, "-c", "\n" * int(seed) + SCRIPT, seed]
        return subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed})

    assert printed("1") == printed("2") != b""
