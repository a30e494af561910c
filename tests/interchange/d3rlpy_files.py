"""Runs in d3rlpy's own environment: lists a file's transitions as d3rlpy trains on them.

Usage: d3rlpy_files.py FILE TRANSITIONS.npz [KIND], where KIND first has d3rlpy write the file.
"""

import sys

import numpy as np
from d3rlpy.dataset import InfiniteBuffer, MDPDataset, ReplayBuffer

path, output, *kind = sys.argv[1:]
if kind:
    random, rows = np.random.default_rng(0), np.arange(12)
    observations = random.random((12, 3), np.float32)
    if kind == ["tuple"]:
        observations = [observations, random.integers(0, 256, (12, 1, 4, 4), np.uint8)]
    actions = rows % 3 if kind == ["discrete"] else random.random((12, 2), np.float32)
    rewards = random.random(12, np.float32)
    dataset = MDPDataset(observations, actions, rewards, rows == 4, np.isin(rows, [7, 11]))
    with open(path, "w+b") as file:  # noqa: PTH123
        dataset.dump(file)

with open(path, "rb") as file:  # noqa: PTH123
    buffer = ReplayBuffer.load(file, InfiniteBuffer())
buffer.sample_transition_batch(4)
transitions = [
    buffer.transition_picker(episode, row)
    for episode in buffer.episodes
    for row in range(episode.transition_count)
]


def flat(value):
    parts = value if isinstance(value, list) else [value]
    return np.concatenate([np.ravel(part) for part in parts])


names = ("observation", "action", "reward", "next_observation", "terminal")
columns = {name: np.stack([flat(getattr(one, name)) for one in transitions]) for name in names}
np.savez(output, action_space=buffer.dataset_info.action_space.name, **columns)
