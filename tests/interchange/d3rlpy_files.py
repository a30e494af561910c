"""Runs in d3rlpy's own environment: lists a file's transitions as d3rlpy trains on them.

Each line of standard input is a JSON list of a file, an npz file for its transitions, and perhaps a
kind of data that d3rlpy first writes to the file. A line with "done" answers each.
"""

import json
import sys

import numpy as np
from d3rlpy.dataset import InfiniteBuffer, MDPDataset, ReplayBuffer

NAMES = ("observation", "action", "reward", "next_observation", "terminal")


def write(path, kind):
    random, rows = np.random.default_rng(0), np.arange(12)
    observations = random.random((12, 3), np.float32)
    if kind == "tuple":
        observations = [observations, random.integers(0, 256, (12, 1, 4, 4), np.uint8)]
    actions = rows % 3 if kind == "discrete" else random.random((12, 2), np.float32)
    rewards = random.random(12, np.float32)
    dataset = MDPDataset(observations, actions, rewards, rows == 4, np.isin(rows, [7, 11]))
    with open(path, "w+b") as file:  # noqa: PTH123
        dataset.dump(file)


def list_transitions(path, output):
    with open(path, "rb") as file:  # noqa: PTH123
        buffer = ReplayBuffer.load(file, InfiniteBuffer())
    buffer.sample_transition_batch(4)
    transitions = [
        buffer.transition_picker(episode, row)
        for episode in buffer.episodes
        for row in range(episode.transition_count)
    ]
    columns = {name: np.stack([flat(getattr(one, name)) for one in transitions]) for name in NAMES}
    np.savez(output, action_space=buffer.dataset_info.action_space.name, **columns)


def flat(value):
    parts = value if isinstance(value, list) else [value]
    return np.concatenate([np.ravel(part) for part in parts])


for line in sys.stdin:
    path, output, kind = json.loads(line)
    if kind:
        write(path, kind)
    list_transitions(path, output)
    print("done", flush=True)
