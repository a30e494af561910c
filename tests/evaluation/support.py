"""Small systems whose true values can be simulated, and policies that are set by hand."""

import numpy as np
import torch
from gymnasium import spaces

import rbtool
from rbtool.models.policy_file import save_policy
from tests.agents.support import LINE, UNIT, make_task

GAMMA = 0.8


def advance(position, push, random):
    """A drifting point that is paid for staying at 0. Gives its next position and the reward."""
    moved = 0.9 * position + 0.5 * push + random.normal(0, 0.05, position.shape)
    return moved, -np.abs(moved)


def jittery(position, random):
    return random.uniform(-1, 1, position.shape)


def drift_log(control=jittery, episodes=100, length=20):
    random, rows = np.random.default_rng(0), []
    position = random.uniform(-1, 1, episodes)
    for _ in range(length):
        push = control(position, random)
        moved, reward = advance(position, push, random)
        rows.append((position, push, reward, moved))
        position = moved
    columns = np.transpose(rows, (1, 2, 0)).reshape(4, -1, 1).astype(np.float32)
    truncated = (np.arange(episodes * length) % length == length - 1)[:, None]
    return as_steps(*columns, np.zeros_like(truncated), truncated)


def as_steps(observation, action, reward, successor, terminated, truncated):
    flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    return {
        "observation": observation,
        "action": action,
        "next": {"observation": successor, "reward": reward, **flags},
    }


def true_value(control):
    random, total = np.random.default_rng(1), 0.0
    position = random.uniform(-1, 1, 20_000)
    for step in range(60):
        position, reward = advance(position, control(position, random), random)
        total += GAMMA**step * reward.mean()
    return total


def linear_policy(path, slopes, offsets, actions=UNIT):
    """Saves the policy whose outputs are slopes * observation + offsets."""
    policy = rbtool.Policy.for_task(make_task(LINE, actions), [1])
    slopes = torch.tensor(slopes)[:, None]
    hidden = torch.ones(1, 1), torch.tensor([20.0])
    policy.load_layers([hidden, (slopes, torch.tensor(offsets) - 20 * slopes[:, 0])])
    save_policy(policy, path, {"gamma": GAMMA})
    return path


def always(path, action):
    return linear_policy(path, [0.0, 0.0], [1.0 - action, 0.0 + action], spaces.Discrete(2))
