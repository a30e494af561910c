"""What programs that were written for TorchRL count on."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import rbtool
from rbtool import (
    InputError,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RemoteReplayBuffer,
    ReplayBuffer,
    ReplayBufferEnsemble,
    SliceSampler,
)

SAMPLERS = [
    rbtool.RandomSampler,
    rbtool.SamplerWithoutReplacement,
    PrioritizedSampler,
    SliceSampler,
    rbtool.SliceSamplerWithoutReplacement,
    PrioritizedSliceSampler,
]


class Own(rbtool.Sampler):
    def sample(self, storage, batch_size):
        return torch.from_numpy(self.rng.integers(len(storage), size=batch_size)), {}


def filled(kind=ReplayBuffer, length=50, **options):
    buffer, n = kind(storage=LazyTensorStorage(), batch_size=16, **options), torch.arange(200)
    buffer.extend(TensorDict({"n": n, "episode": n // length}, [200]))
    return buffer


def drawn(buffer, count=3):
    return [buffer.sample()["n"].tolist() for _ in range(count)]


def after_seeding(seed, buffer, other_draws=0):
    torch.manual_seed(seed)
    torch.rand(other_draws)
    return drawn(buffer)


@pytest.mark.parametrize(
    "make",
    [
        *(lambda kind=kind: ReplayBuffer(sampler=kind(), batch_size=8) for kind in SAMPLERS),
        lambda: ReplayBuffer(batch_size=8, prefetch=2),
        lambda: RemoteReplayBuffer(num_shards=2, batch_size=8),
        lambda: ReplayBufferEnsemble(ReplayBuffer(), batch_size=8),
        lambda: filled(length=4, sampler=SliceSampler()),
        lambda: filled(sampler=SliceSampler(slice_len=5)),
        ReplayBuffer,
    ],
)
def test_a_sample_that_cannot_be_drawn_is_also_a_runtime_error(make, pretend_ray):
    buffer = make()
    with pytest.raises(RuntimeError) as caught:
        buffer.sample()
    assert isinstance(caught.value, InputError)


@pytest.mark.parametrize("kind", [ListStorage, LazyTensorStorage])
@pytest.mark.parametrize("cursor", [range(10), list(range(10)), slice(10), slice(None)])
@pytest.mark.parametrize("items", [range(10), tuple(range(10)), set(range(10)), np.arange(10)])
def test_a_storage_takes_any_run_of_items(kind, cursor, items):
    storage = kind(12)
    storage.set(cursor, items)
    storage[8:] = range(20, 23)
    assert [int(item) for item in storage[:]] == [*range(8), 20, 21, 22]


@pytest.mark.parametrize("kind", [ReplayBuffer, RemoteReplayBuffer])
def test_a_range_is_a_batch_wherever_a_list_is(kind, pretend_ray):
    buffer = kind(write_transform=lambda item: item * 2)
    buffer.extend(range(3))
    buffer[range(2)] = range(5, 7)
    assert buffer[:].tolist() == [10, 12, 4]
    local = ReplayBuffer()
    assert local.writer.extend(range(2)).tolist() == local[:].tolist() == [0, 1]


@pytest.mark.parametrize("kind", [ReplayBuffer, RemoteReplayBuffer])
def test_the_default_storage_has_the_samplers_capacity(kind, pretend_ray):
    buffer = kind(sampler=PrioritizedSampler(10, 0.7, 0.9))
    for item in range(25):
        buffer.add(item)
    assert len(buffer) == 10 and set(buffer.sample(300).tolist()) == set(range(15, 25))


def test_a_storage_without_a_limit_outgrows_the_samplers_capacity(tmp_path):
    buffer = ReplayBuffer(storage=ListStorage(), sampler=PrioritizedSampler(4))
    buffer.extend(range(9))
    buffer.dumps(tmp_path)
    assert set(ReplayBuffer.load(tmp_path).sample(300).tolist()) == set(range(9))


@pytest.mark.parametrize(
    "make",
    [
        filled,
        lambda: filled(sampler=PrioritizedSampler()),
        lambda: filled(sampler=SliceSampler()),
        lambda: filled(sampler=Own()),
        lambda: filled(RemoteReplayBuffer, num_shards=2),
        lambda: ReplayBufferEnsemble(filled(), filled(), batch_size=16),
    ],
)
@pytest.mark.parametrize("other_draws", [0, 1000])
def test_seeding_torch_repeats_the_samples_of_a_buffer_with_no_seed(make, other_draws, pretend_ray):
    buffer = make()
    first = after_seeding(0, buffer, other_draws)
    assert first[0] != first[1]
    assert first == after_seeding(0, buffer, other_draws) == after_seeding(0, make(), other_draws)
    assert first != after_seeding(1, buffer, other_draws)


@pytest.mark.parametrize("in_ensemble", [False, True])
def test_seeding_torch_takes_back_prefetched_samples(in_ensemble):
    options = {"batch_size": 16, "prefetch": 2}
    buffer = ReplayBufferEnsemble(filled(), **options) if in_ensemble else filled(prefetch=2)
    first = after_seeding(0, buffer)
    assert first[0] != first[1] and first == after_seeding(0, buffer) != after_seeding(1, buffer)


def test_a_sampler_alone_follows_torch():
    storage, sampler, draws = filled().storage, rbtool.RandomSampler(), []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(sampler.sample(storage, 9)[0].tolist())
    assert draws[0] == draws[1]


@pytest.mark.parametrize("seed", [None, 5])
def test_copies_give_the_same_next_samples_and_follow_torch_only_without_a_seed(seed, tmp_path):
    buffer, built = filled(seed=seed), filled()
    torch.manual_seed(3)
    buffer.dumps(tmp_path)
    state, pickled, twin = buffer.state_dict(), pickle.dumps(buffer), copy.deepcopy(buffer)
    torch.rand(7)
    expected = drawn(buffer)
    assert drawn(twin) == expected
    torch.manual_seed(4)  # As in another program.
    copies = [pickle.loads(pickled), ReplayBuffer.load(tmp_path), built]
    built.load_state_dict(state)
    assert [drawn(one) for one in copies] == [expected] * 3
    for one in (buffer, *copies):
        assert (after_seeding(4, one) == after_seeding(4, one, 0)) == (seed is None)


def test_a_buffer_with_a_seed_leaves_torchs_generator_alone():
    buffer, state = filled(seed=0), torch.get_rng_state()
    buffer.sample(), buffer.state_dict()
    assert torch.equal(state, torch.get_rng_state())
