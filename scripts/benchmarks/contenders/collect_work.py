"""The environments, policies and stopwatch that every collector is timed with."""

import json
import time

import gymnasium
import torch
from torch import nn

CARTPOLE, CHEETAH = "CartPole-v1", "HalfCheetah-v5"
SECONDS = 2.0
BUFFER_ROWS = 200_000
# The environment, how many, the policy's hidden width (0 acts at random), and the batch.
WORK = {
    "cartpole": (CARTPOLE, 1, 0, 1000),
    "cheetah": (CHEETAH, 1, 0, 1000),
    "cartpole_policy": (CARTPOLE, 1, 64, 1000),
    "cheetahs_policy": (CHEETAH, 16, 256, 1024),
    "native": (CARTPOLE, 256, 0, 256 * 64),
}


class Argmax(nn.Module):
    def forward(self, scores):
        return scores.argmax(-1)


def make_policy(env_id, width):
    torch.manual_seed(0)
    env = gymnasium.make(env_id)
    discrete = not env.action_space.shape
    outputs = env.action_space.n if discrete else env.action_space.shape[0]
    return nn.Sequential(
        *(nn.Linear(env.observation_space.shape[0], width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        *(nn.Linear(width, outputs), Argmax() if discrete else nn.Tanh()),
    )


def frames_per_second(batches, frames_per_batch, warm_up=2):
    for _ in range(warm_up):
        next(batches)
    count, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS:
        next(batches)
        count += 1
    return count * frames_per_batch / elapsed


def report(start_collector, frames_per_batch, warm_up=2):
    """Start-up runs from making the collector to its first batch."""
    torch.set_num_threads(1)
    started = time.perf_counter()
    collector = start_collector()
    batches = iter(collector)
    next(batches)
    start_up = time.perf_counter() - started
    rate = frames_per_second(batches, frames_per_batch, warm_up)
    getattr(collector, "shutdown", lambda: None)()
    print(json.dumps({"rate": rate, "start-up": start_up}))
