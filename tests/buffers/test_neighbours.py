"""Samples that reach into neighbouring rows: n-step returns and frame stacks."""

import pytest
import torch
from gymnasium.wrappers import FrameStackObservation

from rbtool import (
    Collector,
    LazyTensorStorage,
    ListStorage,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from tests.helpers import Counter, episodes_of, steps_of


def holding(rows, sampler=None, capacity=200, storage=LazyTensorStorage, **options):
    buffer = ReplayBuffer(storage=storage(capacity), sampler=sampler, seed=0, **options)
    if rows is not None:
        buffer.extend(rows)
    return buffer


def in_order(rows, **options):
    return holding(rows, SamplerWithoutReplacement(shuffle=False), **options).sample(len(rows))


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_n_step_stops_at_truncations_terminals_and_the_cursor(storage):
    rows = steps_of([0] * 4 + [1] * 2 + [2] * 2, ends=[3], terminals=[5])
    following = in_order(rows, n_step=3, gamma=0.5, storage=storage)["next"].apply(torch.flatten)
    assert following["reward"].tolist() == [1.75, 1.75, 1.5, 1, 1.5, 1, 1.5, 1]
    assert following["discount"].tolist() == [0.125, 0.125, 0.25, 0.5, 0, 0, 0.25, 0.5]
    assert following["steps"].tolist() == [3, 3, 2, 1, 2, 1, 2, 1]
    assert following["observation"].tolist() == [2.5, 3.5, 3.5, 3.5, 5.5, 5.5, 7.5, 7.5]
    assert following["terminated"].tolist() == [0, 0, 0, 0, 1, 1, 0, 0]
    assert following["truncated"].tolist() == [0, 1, 1, 1, 0, 0, 0, 0]


def test_n_step_stops_before_a_lost_successor_unless_it_is_terminal():
    rows = steps_of([0, 0, 0, 1, 1], ends=[2], terminals=[4])
    rows["next", "missing"] = rows["next", "done"]
    following = in_order(rows, n_step=3, gamma=1)["next"].apply(torch.flatten)
    assert following["reward"].tolist() == [2, 1, 1, 2, 1]
    assert following["missing"].tolist() == [0, 0, 1, 1, 1]


def test_time_limits_still_bootstrap():
    buffer = holding(None, SamplerWithoutReplacement(), capacity=400, n_step=1, gamma=0.9)
    list(Collector("Pendulum-v1", frames_per_batch=400, total_frames=400, replay_buffer=buffer))
    torch.testing.assert_close(
        buffer.sample(400)["next", "discount"] * 10, torch.full((400, 1), 9.0)
    )


def test_frame_stacks_equal_gymnasiums():
    def collect(env):
        return next(iter(Collector(env, frames_per_batch=24, num_envs=2, seed=0)))

    stacked = collect(lambda: FrameStackObservation(Counter(length=5), 3))
    sample = in_order(collect(lambda: Counter(length=5)), frame_stack=3)
    for key in ("observation", ("next", "observation")):
        assert torch.equal(sample[key], stacked[key])


def test_frame_stacks_with_n_step_and_slices():
    rows = episodes_of(4)
    rows["next", "observation"] += 0.5
    sample = holding(rows, SliceSampler(slice_len=4), n_step=2, frame_stack=2).sample(4)
    assert sample["observation"][0, :, :, 0].tolist() == [[0, 0], [0, 1], [1, 2], [2, 3]]
    assert sample["next", "observation"][0, :, :, 0].tolist() == [[1, 2], [2, 3], [3, 4], [3, 4]]
