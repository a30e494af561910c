"""Every storage, writer and sampler, for the tests that cover them all."""

from functools import partial

from tensordict import TensorDict

import rbtool
from tests.helpers import episodes_of

CAPACITY = 20
STORAGES = {
    "list": lambda: rbtool.ListStorage(CAPACITY),
    "tensor": lambda: rbtool.LazyTensorStorage(CAPACITY),
    "memmap": lambda: rbtool.LazyMemmapStorage(CAPACITY),
    "wrapped": lambda: rbtool.TensorStorage(TensorDict({}, [CAPACITY])),
}
WRITERS = {"round_robin": rbtool.RoundRobinWriter, "max_value": partial(rbtool.MaxValueWriter, "n")}
SAMPLERS = {
    "random": rbtool.RandomSampler,
    "without_replacement": rbtool.SamplerWithoutReplacement,
    "prioritized": partial(rbtool.PrioritizedSampler, beta_end=1.5, beta_steps=9),
    "slice": partial(rbtool.SliceSampler, slice_len=2),
    "slice_without_replacement": partial(rbtool.SliceSamplerWithoutReplacement, num_slices=2),
    "prioritized_slice": partial(rbtool.PrioritizedSliceSampler, slice_len=2, flatten=True),
}
# Each sampler meets both kinds of storage, and each storage meets both writers.
COMBINATIONS = [
    *((storage, "round_robin", sampler) for storage in ("list", "tensor") for sampler in SAMPLERS),
    ("memmap", "round_robin", "prioritized_slice"),
    ("wrapped", "round_robin", "slice"),
    ("list", "max_value", "random"),
    ("tensor", "max_value", "prioritized"),
    ("memmap", "max_value", "without_replacement"),
    ("wrapped", "max_value", "prioritized"),
]


def build(storage, writer, sampler):
    parts = {
        "storage": STORAGES[storage](),
        "writer": WRITERS[writer](),
        "sampler": SAMPLERS[sampler](),
    }
    return rbtool.ReplayBuffer(**parts, batch_size=4, seed=0)


def use(buffer, start):
    """Write 13 rows, and then sample and update as training would."""
    buffer.extend(episodes_of(3, 5, 1, 4, start=start))
    sample = buffer.sample()
    buffer.update_priority(sample, sample["n"] % 7)
    return sample
