"""Small data for the tests of transforms, and the calls that a collector makes."""

import torch
from tensordict import TensorDict

OUTCOME = ("reward", "terminated", "truncated", "done")


def column(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).unsqueeze(-1)


def reset(transform, observation):
    return transform.on_reset(TensorDict(observation=observation, batch_size=len(observation)))


def step(transform, root, observation, reward=1.0):
    count = len(observation)
    flags = {name: torch.zeros(count, 1, dtype=torch.bool) for name in OUTCOME[1:]}
    outcome = {"observation": observation, "reward": torch.full((count, 1), reward), **flags}
    return transform.on_step(root, TensorDict(outcome, [count]))


def following_root(next):
    return next.exclude(*OUTCOME)


def on_pixels(transform, pixels):
    return transform(TensorDict(pixels=pixels))["pixels"]
