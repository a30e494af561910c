"""The Brax tasks that the collector and the bare loop are timed on."""

import torch
from torch import nn

STEPS_PER_BATCH = 32
# The task, its back end, how many, and the policy's hidden width (0 acts at random).
WORK = {
    "pendulums": ("inverted_pendulum", "spring", 256, 0),
    "hoppers": ("hopper", "spring", 256, 0),
    "cheetahs": ("halfcheetah", "generalized", 64, 0),
    "ants_policy": ("ant", "spring", 256, 256),
}


def make_policy(inputs, width, outputs):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Linear(inputs, width), nn.ReLU()),
        *(nn.Linear(width, width), nn.ReLU()),
        *(nn.Linear(width, outputs), nn.Tanh()),
    )
