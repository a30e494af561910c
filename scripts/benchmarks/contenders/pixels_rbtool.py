"""Single frames, stacked as they are sampled. What is held includes the episode index."""

import sys
import tracemalloc

import torch
from tensordict import TensorDict

import rbtool
from scripts.benchmarks.contenders import pixel_work as work


def filled(rows):
    storage = getattr(rbtool, sys.argv[2])(len(rows))
    buffer = rbtool.ReplayBuffer(storage=storage, frame_stack=work.STACK)
    for batch in rows.split(work.WRITE):
        buffer.extend(batch)
    buffer.sample(1)
    return buffer


torch.set_num_threads(1)
steps = TensorDict(work.read_steps(sys.argv[1]), [work.STEPS])
filled(steps[:10])  # Imports and compiles, which is no part of the buffer's memory.
tracemalloc.start()
buffer = filled(steps)
held, _ = tracemalloc.get_traced_memory()
tracemalloc.stop()
in_files = isinstance(buffer.storage, rbtool.LazyMemmapStorage) * buffer.storage.row_bytes()
work.report(buffer, held + in_files * work.STEPS)
