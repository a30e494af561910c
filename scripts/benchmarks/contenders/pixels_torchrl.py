"""Stored stacks, which TorchRL samples fastest. What is held counts only the tensors' bytes."""

import sys

import numpy as np
import torch
import zstandard
from tensordict import TensorDict
from torchrl import data

from scripts.benchmarks.contenders import pixel_work as work

compressor, decompressor = zstandard.ZstdCompressor(), zstandard.ZstdDecompressor()
compressed_sizes = []


def compress(tensor):
    content = bytearray(compressor.compress(tensor.numpy().tobytes()))
    compressed_sizes.append(len(content))
    return torch.frombuffer(content, dtype=torch.uint8)


def decompress(content, form):
    raw = bytearray(decompressor.decompress(content.numpy()))
    return torch.frombuffer(raw, dtype=form["dtype"]).reshape(form["shape"])


def stacked(steps, rows):
    """Keys are flat, because the compressed storage leaves nested fields as they are."""
    ids = steps["collector", "traj_ids"]
    history = np.maximum(
        rows[:, None] + np.arange(1 - work.STACK, 1), ids.searchsorted(ids[rows])[:, None]
    )
    fields = {"_".join(key): column[rows] for key, column in steps.items()}
    fields["observation"] = stack = steps["observation",][history]
    fields["next_observation"] = np.hstack([stack[:, 1:], fields["next_observation"][:, None]])
    return TensorDict(fields, [len(rows)])


torch.set_num_threads(1)
if sys.argv[2] == "LazyMemmapStorage":
    storage = data.LazyMemmapStorage(work.STEPS)
else:  # Before Python 3.14 its default is zlib, which is slower than the zstd given here.
    storage = data.CompressedListStorage(
        work.STEPS, compression_fn=compress, decompression_fn=decompress
    )
buffer, steps = data.ReplayBuffer(storage=storage), work.read_steps(sys.argv[1])
for rows in np.arange(work.STEPS).reshape(-1, work.WRITE):
    buffer.extend(batch := stacked(steps, rows))
held = sum(compressed_sizes) or batch.bytes() * work.STEPS / work.WRITE
# Saving the compressed storage maps a file for each field of each row, and runs out of memory.
work.report(buffer, held, can_save=not compressed_sizes)
