"""What child processes run. A spawned one can import only a module, not a test."""

import torch

from tests.helpers import numbered


def report(results, function, buffer, number):
    try:
        results.put(function(buffer, number))
    except Exception as error:
        results.put(error)


def write_and_sample(buffer, number):
    whole = True
    for start in range(1000 * (number + 1), 1000 * (number + 1) + 300, 3):
        buffer.extend(numbered(start, start + 3))
        sample = buffer.sample(32)
        whole &= torch.equal(sample["n"].float(), sample["next", "x"][:, 1])
    return whole


def write_to_each(buffers, number):
    return [write_and_sample(buffer, number) for buffer in buffers]


def draw(buffer, number):
    return buffer.sample(20)["n"].tolist()
