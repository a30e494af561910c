"""Small networks of a user's, whose actions can be worked out by hand."""

import torch
from torch import nn


class Tally(nn.Module):
    """Gives the sum of its episode's observations, applied actions and rewards, weighted apart."""

    memory_size = 1

    def forward(self, observation, memory, last_action, last_reward):
        memory = memory + observation + 0.1 * last_action + 0.01 * last_reward
        return memory, memory


def tallies(observations, actions, rewards):
    """Return what `Tally` gives at each step of an episode."""
    total, last, found = 0.0, 0.0, []
    for observation, action, reward in zip(observations, actions, rewards, strict=True):
        found.append(total := total + float(observation) + last)
        last = 0.1 * float(action) + 0.01 * float(reward)
    return found


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, observation):
        return self.function(observation)


def branching():
    """Return a network that pushes a cart towards its pole, and that cannot be traced."""
    return Function(
        lambda x: torch.stack([torch.eye(2)[1 if row[2] + row[3] > 0 else 0] for row in x])
    )
