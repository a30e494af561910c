"""The `benchmark` command, which times the replay buffer on this machine."""

import itertools
from typing import Annotated

import torch

from rbtool.buffers import workload as work
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.samplers.base import Sampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.samplers.slices import SliceSampler
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.memmap import LazyMemmapStorage
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.buffers.workload import Calls
from rbtool.config.build import one_torch_thread
from rbtool.options import Range, check
from rbtool.progress import Progress


def benchmark(rows: int = work.ROWS, seconds: float = 0.5) -> dict[str, float]:
    """Return the microseconds that each kind of `WORK` takes on one thread, over `seconds` each."""
    rows = check("--rows", rows, Annotated[int, Range(work.LARGE_WRITE)])
    times = dict[str, float]()
    with one_torch_thread(), Progress("Timing", len(work.WORK), "kinds of work") as progress:
        for prepare in (_uniform, _memmap, _prioritized, _slices):
            times |= work.time_all(prepare(rows), seconds)
            progress.update(len(times))
    return {name: times[name] for name in work.WORK}


def _uniform(rows: int) -> Calls:
    buffer = _filled(LazyTensorStorage(rows), rows)
    batch = steps_to_tensordict(work.make_steps(0, work.LARGE_WRITE))
    step = batch[0].clone()
    return {
        "uniform": buffer.sample,
        "add": lambda: buffer.add(step),
        "extend": lambda: buffer.extend(batch),
    }


def _memmap(rows: int) -> Calls:
    return {"memmap": _filled(LazyMemmapStorage(rows), rows).sample}


def _prioritized(rows: int) -> Calls:
    sampler = PrioritizedSampler(alpha=work.ALPHA, beta=work.BETA)
    buffer = _filled(LazyTensorStorage(rows), rows, sampler)
    errors = torch.from_numpy(work.make_errors())

    def sample_and_update() -> None:
        batch = buffer.sample()
        batch["td_error"] = errors
        buffer.update_tensordict_priority(batch)

    return {"prioritized": sample_and_update}


def _slices(rows: int) -> Calls:
    buffer = _filled(LazyTensorStorage(rows), rows, SliceSampler(slice_len=work.SLICE_LENGTH))
    writes = itertools.cycle(
        [steps_to_tensordict(work.make_steps(*span)) for span in work.small_write_ranges(rows)]
    )
    return {
        "slices": buffer.sample,
        "slices_and_write": lambda: (buffer.extend(next(writes)), buffer.sample()),
    }


def _filled(storage: Storage, rows: int, sampler: Sampler | None = None) -> ReplayBuffer:
    buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=work.BATCH_SIZE, seed=0)
    for span in work.fill_ranges(rows):
        buffer.extend(steps_to_tensordict(work.make_steps(*span)))
    return buffer
