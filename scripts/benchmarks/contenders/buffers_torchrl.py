"""TorchRL's buffers on the same work, with the slice sampler's cache on."""

import itertools
import json

import torch
from tensordict import TensorDict
from torchrl import data

from rbtool.buffers import workload as work


def steps(start, count):
    fields = {key: torch.from_numpy(rows) for key, rows in work.make_steps(start, count).items()}
    return TensorDict(fields, [count])


def filled(storage=data.LazyTensorStorage, sampler=None):
    buffer = data.TensorDictReplayBuffer(
        storage=storage(work.ROWS), sampler=sampler, batch_size=work.BATCH_SIZE
    )
    for span in work.fill_ranges(work.ROWS):
        buffer.extend(steps(*span))
    return buffer


def uniform():
    buffer, batch = filled(), steps(0, work.LARGE_WRITE)
    step = batch[0].clone()
    return {
        "uniform": buffer.sample,
        "add": lambda: buffer.add(step),
        "extend": lambda: buffer.extend(batch),
    }


def memmap():
    return {"memmap": filled(data.LazyMemmapStorage).sample}


def prioritized():
    buffer = filled(sampler=data.PrioritizedSampler(work.ROWS, work.ALPHA, work.BETA))
    errors = torch.from_numpy(work.make_errors())

    def sample_and_update():
        batch = buffer.sample()
        batch["td_error"] = errors
        buffer.update_tensordict_priority(batch)

    return {"prioritized": sample_and_update}


def slices():
    key = ("collector", "traj_ids")
    sampler = data.SliceSampler(slice_len=work.SLICE_LENGTH, traj_key=key, cache_values=True)
    buffer = filled(sampler=sampler)
    writes = itertools.cycle([steps(*span) for span in work.small_write_ranges(work.ROWS)])
    return {
        "slices": buffer.sample,
        "slices_and_write": lambda: (buffer.extend(next(writes)), buffer.sample()),
    }


torch.set_num_threads(1)
times = {}
for prepare in (uniform, memmap, prioritized, slices):
    times |= work.time_all(prepare())
print(json.dumps(times))
