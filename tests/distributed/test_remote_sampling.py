"""Shards, however uneven, are sampled as one buffer."""

import pickle

import numpy as np
import pytest
import torch
from pytest import approx

import rbtool
from rbtool import InputError, RemoteReplayBuffer
from tests.helpers import assert_drawn_as, assert_same, episodes_of, steps_of

pytestmark = pytest.mark.usefixtures("pretend_ray")

LENGTHS = (9, 2, 4, 5, 1, 3)
"""On three shards: 14 rows, 3 and 7. Four shards leave them 10, 5, 4 and 5."""
STEPS_LEFT = np.concatenate([np.arange(length, 0, -1) for length in LENGTHS])


def filled(sampler, num_shards=3, **options):
    buffer = RemoteReplayBuffer(num_shards=num_shards, sampler=sampler, seed=0, **options)
    return buffer, buffer.extend(episodes_of(*LENGTHS))


@pytest.mark.parametrize("num_shards", [1, 3, 8])
def test_every_row_is_as_likely_as_any_other_at_every_place_in_a_batch(num_shards):
    buffer, _ = filled(rbtool.RandomSampler(), num_shards)
    batch = buffer.sample(40_000)
    assert_drawn_as(batch["n"], np.ones(24))
    assert_drawn_as(batch["n"][:4000], np.ones(24))
    assert_same(buffer[batch["index"]], batch.exclude("index"))


def test_priorities_and_weights_are_those_of_the_whole():
    buffer, index = filled(rbtool.PrioritizedSampler(alpha=0.5, beta=0.7, eps=0))
    priorities = np.random.default_rng(0).uniform(0.1, 9, 24)
    buffer.update_priority(index, priorities)
    batch, info = buffer.sample(60_000, return_info=True)
    assert_drawn_as(batch["n"], priorities**0.5)
    weights = (priorities.min() / priorities[batch["n"]]) ** 0.35
    assert batch["priority_weight"].numpy() == approx(weights, rel=1e-5)
    assert torch.equal(info["priority_weight"], batch["priority_weight"])


def test_weights_allow_for_a_shard_that_was_not_drawn_and_beta_moves_once_a_sample():
    sampler = rbtool.PrioritizedSampler(alpha=1, beta=0, eps=0, beta_end=1, beta_steps=2)
    buffer = RemoteReplayBuffer(num_shards=3, sampler=sampler, seed=0)
    buffer.extend(steps_of([0, 1, 2]).set("td_error", torch.tensor([1e8, 1, 1e8])))
    weights = [buffer.sample(8)["priority_weight"].unique().item() for _ in range(4)]
    assert weights == approx([1, 1e-4, 1e-8, 1e-8])
    buffer.sampler.alpha = 0.5
    assert buffer.sample(1)["priority_weight"].item() == approx(1e-4)


def test_a_new_row_starts_at_the_highest_priority_of_any_shard():
    buffer = RemoteReplayBuffer(num_shards=2, sampler=rbtool.PrioritizedSampler(), seed=0)
    buffer.update_priority(buffer.extend(steps_of([0])), 7.0)
    buffer.extend(steps_of([1], start=1))
    buffer.write_handle(0).write(
        {
            key if isinstance(key, tuple) else (key,): rows.numpy()
            for key, rows in steps_of([0], start=2).items(True, True)
        }
        | {("td_error",): np.array([9.0])}
    )
    buffer.extend(steps_of([1], start=3))
    assert buffer.state_dict()["sampler"]["state"]["rows.priority"].tolist() == [7, 7, 9, 9]


def test_the_highest_priority_starts_anew_when_another_handle_empties_the_buffer():
    buffer = RemoteReplayBuffer(num_shards=2, sampler=rbtool.PrioritizedSampler())
    buffer.update_priority(buffer.extend(steps_of([0, 1])), 9.0)
    pickle.loads(pickle.dumps(buffer)).empty()
    buffer.update_priority(buffer.extend(steps_of([0])), 5.0)
    buffer.extend(steps_of([1]))
    assert buffer.state_dict()["sampler"]["state"]["rows.priority"].tolist() == [5, 5]


@pytest.mark.parametrize("kind", [RemoteReplayBuffer, rbtool.ReplayBuffer])
def test_a_mask_is_not_taken_for_the_indices_of_an_update(kind):
    buffer = kind(sampler=rbtool.PrioritizedSampler())
    buffer.extend(steps_of([0, 1]))
    with pytest.raises(InputError, match="not by mask"):
        buffer.update_priority(torch.tensor([False, True]), torch.tensor([2.0, 3.0]))


def test_late_and_bad_updates_change_nothing():
    parts = {"storage": rbtool.LazyTensorStorage(4), "sampler": rbtool.PrioritizedSampler()}
    buffer = RemoteReplayBuffer(num_shards=2, **parts, seed=0)
    buffer.extend(steps_of([0, 0, 1, 1]))
    old = buffer.sample(64)
    index = buffer.extend(steps_of([0, 0], start=4))
    buffer.update_tensordict_priority(old.set("td_error", torch.full([64], 5.0)))
    with pytest.raises(InputError, match="NaN"):
        buffer.update_priority([index[0].item(), 3], [2.0, np.nan])
    with pytest.raises(InputError, match="td_error"):
        buffer.extend(steps_of([0, 1]).set("td_error", torch.tensor([1.0, -1])))
    assert buffer.state_dict()["sampler"]["state"]["rows.priority"].tolist() == [5, 5, 1, 1]


@pytest.mark.parametrize("size", [{"slice_len": 3}, {"num_slices": 10_000}])
def test_every_slice_is_as_likely_as_any_other(size):
    buffer, _ = filled(rbtool.SliceSampler(**size))
    batch = buffer.sample(30_000)
    assert (batch.shape, batch.names) == ((10_000, 3), [None, "time"])
    assert (batch["n"].diff() == 1).all()
    assert_drawn_as(batch["n"][:, 0], STEPS_LEFT >= 3)


def test_short_slices_stay_whole_when_flat_and_shuffled():
    buffer, _ = filled(rbtool.SliceSampler(slice_len=4, strict_length=False, flatten=True))
    batch = buffer.sample(40_000)
    ends = batch["next", "truncated"].flatten()
    assert ends.sum() == 10_000 and (batch["n"].diff()[~ends[:-1]] == 1).all()
    is_first = np.isin(np.arange(24), np.cumsum((0, *LENGTHS)))
    assert_drawn_as(batch["n"][ends.roll(1)][:3000], (STEPS_LEFT >= 4) | is_first)


def test_prioritized_slices_are_weighed_among_the_possible_starts():
    buffer, index = filled(rbtool.PrioritizedSliceSampler(alpha=1, beta=1, eps=0, slice_len=3))
    priorities = np.arange(24.0, 0, -1)  # The lowest that can start a slice is 3.
    buffer.update_priority(index, priorities)
    batch = buffer.sample(60_000)
    assert_drawn_as(batch["n"][:, 0], priorities * (STEPS_LEFT >= 3))
    assert batch["priority_weight"][:, 2].numpy() == approx(3 / priorities[batch["n"][:, 0]])
    buffer.update_priority(batch, torch.ones(20_000, 3))
    assert buffer.sample(300)["priority_weight"].unique().tolist() == [1]


@pytest.mark.parametrize("prefetch", [0, pytest.param(2, marks=pytest.mark.campaign)])
def test_a_pass_has_each_row_once_in_any_order(prefetch):
    buffer, _ = filled(rbtool.SamplerWithoutReplacement(), batch_size=10, prefetch=prefetch)
    passes = [torch.cat([batch["n"] for batch in buffer]) for _ in range(150)]
    assert all(sorted(one.tolist()) == list(range(24)) for one in passes)
    assert_drawn_as([one[0] for one in passes], np.ones(24))
    assert_drawn_as([one[-1] for one in passes], np.ones(24))


def test_an_unshuffled_pass_is_in_the_order_of_writing_and_may_drop_its_last_batch():
    sampler = rbtool.SamplerWithoutReplacement(drop_last=True, shuffle=False)
    buffer, _ = filled(sampler, batch_size=10)
    assert [batch["n"].tolist() for batch in buffer] == [[*range(10)], [*range(10, 20)]]


def test_a_pass_over_episodes_skips_the_short_and_the_overwritten():
    sampler = rbtool.SliceSamplerWithoutReplacement(slice_len=3, shuffle=False)
    buffer, _ = filled(sampler, batch_size=6, storage=rbtool.LazyTensorStorage(42))

    def episodes(batches):
        return [batch["collector", "traj_ids"][:, 0].tolist() for batch in batches]

    assert episodes(buffer) == [[0, 2], [3, 5]]
    assert episodes([buffer.sample()]) == [[0, 2]]
    buffer.extend(steps_of([6] * 12))  # It leaves two steps of episode 3.
    assert episodes(buffer) == [[5]]


def test_windows_and_stacks_are_those_of_one_buffer_though_episodes_interleave():
    options = {"n_step": 3, "gamma": 0.5, "frame_stack": 2, "batch_size": 12}
    buffers = [
        make(sampler=rbtool.SamplerWithoutReplacement(shuffle=False), **options)
        for make in (rbtool.ReplayBuffer, lambda **own: RemoteReplayBuffer(num_shards=2, **own))
    ]
    for buffer in buffers:
        buffer.extend(steps_of([0, 1, 2, 0, 1, 2], terminals=[4]))
        buffer.extend(steps_of([0, 3, 2, 0, 3, 2], ends=[3], start=6))
    local, remote = (buffer.sample().exclude("index") for buffer in buffers)
    assert_same(local, remote)
    assert remote["next", "reward"][:2].flatten().tolist() == [1.75, 1.5]


def test_the_seed_decides_the_samples_with_or_without_prefetching():
    def samples(prefetch):
        buffer, _ = filled(rbtool.PrioritizedSampler(), batch_size=8, prefetch=prefetch)
        first = buffer.sample()["n"].tolist()
        buffer.state_dict()  # It takes back what was drawn ahead.
        with buffer:
            return [first, buffer.sample()["n"].tolist()]

    assert samples(0) == samples(3)


@pytest.mark.parametrize("kind", [rbtool.SliceSampler, rbtool.SliceSamplerWithoutReplacement])
def test_it_says_why_nothing_can_be_drawn(kind):
    buffer = RemoteReplayBuffer(num_shards=3, sampler=kind(slice_len=4))
    with pytest.raises(InputError, match="is empty"):
        buffer.sample(4)
    buffer.extend(steps_of([1, 1, 2]))
    with pytest.raises(InputError, match="No episode in the buffer has 4 steps"):
        buffer.sample(4)
