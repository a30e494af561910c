import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool import (
    Collector,
    InputError,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSliceSampler,
    ReplayBuffer,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rbtool.data.episode_index import EpisodeIndex
from tests.helpers import Counter, assert_drawn_as, episodes_of, numbered, steps_of

slice_samplers = pytest.mark.parametrize(
    "sampler", [SliceSampler, SliceSamplerWithoutReplacement, PrioritizedSliceSampler]
)


def holding(rows, sampler=None, capacity=200, storage=LazyTensorStorage, **options):
    buffer = ReplayBuffer(storage=storage(capacity), sampler=sampler, seed=0, **options)
    if rows is not None:
        buffer.extend(rows)
    return buffer


def slices(buffer, steps, rounds=1):
    return {tuple(row) for _ in range(rounds) for row in buffer.sample(steps)["n"].tolist()}


@slice_samplers
@pytest.mark.parametrize("with_ids", [True, False])
def test_slices_across_the_seam_skip_short_remnants(sampler, with_ids):
    buffer, rows = holding(None, sampler(slice_len=4), capacity=10), episodes_of(7, 7, 7)
    rows = rows if with_ids else rows.exclude("collector")
    for last in range(21):
        buffer.add(rows[last])
        starts = [n for n in range(max(0, last - 9), last - 2) if n % 7 <= 3]
        if starts:
            assert slices(
                buffer, 400, rounds=30 if sampler is SliceSamplerWithoutReplacement else 1
            ) == {tuple(range(n, n + 4)) for n in starts}


@slice_samplers
def test_min_length_lets_a_slice_run_past_the_end_of_a_growing_episode(sampler):
    buffer = holding(steps_of([0, 0, 0, 1]), sampler(slice_len=3, min_length=2))
    assert slices(buffer, 30, rounds=30) == {(0, 1, 2), (1, 2, 2)}
    buffer.extend(steps_of([1, 0], start=4))
    assert slices(buffer, 30, rounds=30) == {(0, 1, 2), (1, 2, 5), (2, 5, 5), (3, 4, 4)}


@slice_samplers
def test_interleaved_environments_need_no_reshaping(sampler):
    buffer = holding(None, sampler(slice_len=8))
    for t in range(12):
        buffer.extend(steps_of([0, 1, 2, 3], start=4 * t))
        if t >= 7:
            sample = buffer.sample(32)
            assert sample.shape == (4, 8)
            assert sample.names == sample["next"].names == [None, "time"]
            assert (sample["n"].diff(dim=1) == 4).all()


def test_no_slice_crosses_the_join_of_two_collections():
    buffer = holding(None, SliceSampler(slice_len=2))
    for _ in range(2):
        list(Collector(Counter(length=9), frames_per_batch=3, total_frames=3, replay_buffer=buffer))
    assert {tuple(row) for row in buffer.sample(200)["index"].tolist()} == {
        (0, 1),
        (1, 2),
        (3, 4),
        (4, 5),
    }


def test_every_possible_slice_is_equally_likely():
    buffer = holding(episodes_of(5, 2, 7), SliceSampler(num_slices=20_000))
    assert_drawn_as(buffer.sample(80_000)["n"][:, 0], [1, 1, 0, 0, 0, 0, 0, 1, 1, 1, 1, 0, 0, 0])


def test_prioritized_slices_go_by_their_first_step():
    buffer = holding(episodes_of(2, 1, 3, 3), PrioritizedSliceSampler(alpha=1, beta=1, slice_len=3))
    buffer.update_priority([1, 2, 5, 8], 1e6)
    buffer.update_priority(6, 3)
    sample = buffer.sample(30_000)
    assert {tuple(row) for row in sample["n"].tolist()} == {(3, 4, 5), (6, 7, 8)}
    assert_drawn_as(sample["n"][:, 0], [0, 0, 0, 1, 0, 0, 3])
    torch.testing.assert_close(sample["priority_weight"], torch.where(sample["n"] < 6, 1, 1 / 3))


def test_an_update_leaves_the_padding_out():
    buffer = holding(episodes_of(2), PrioritizedSliceSampler(slice_len=4, strict_length=False))
    buffer.update_priority(buffer.sample(4), torch.tensor([[5.0, 6, 99, 99]]))
    assert buffer.sampler.priorities.tolist() == [5, 6]


def test_a_pass_visits_each_episode_once_at_a_uniform_place():
    sampler = SliceSamplerWithoutReplacement(slice_len=3)
    buffer, starts = holding(episodes_of(5, 2, 3, 4), sampler, batch_size=6), []
    for _ in range(250):
        batches = list(buffer)
        assert [len(batch) for batch in batches] == [2, 1]
        first_steps = torch.cat(batches)[:, 0]
        assert sorted(first_steps["collector", "traj_ids"].tolist()) == [0, 2, 3]
        starts += first_steps["n"].tolist()
    assert_drawn_as(starts, [2, 2, 2, 0, 0, 0, 0, 6, 0, 0, 3, 3])


@slice_samplers
@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_a_short_episode_is_padded_or_flat_and_its_end_is_marked(sampler, storage):
    rows = steps_of([0, 0])
    padded = holding(rows, sampler(slice_len=3, strict_length=False), storage=storage)
    sample = padded.sample(3)
    assert sample["mask"].tolist() == [[True, True, False]]
    for flag in ("truncated", "done"):
        assert sample["next", flag].flatten().tolist() == [False, True, True]
        assert not padded["next", flag].any()
    assert not sample["next", "terminated"].any()
    flat = holding(rows, sampler(slice_len=3, strict_length=False, flatten=True), storage=storage)
    sample = flat.sample(3)
    assert (sample["n"].tolist(), sample["next", "truncated"].tolist()) == (
        [0, 1],
        [[False], [True]],
    )


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"episode": torch.tensor([5, 5, 9, 9])}, {}),
        ({"a": {"b": torch.tensor([[5], [5], [9], [9]])}}, {"traj_key": ("a", "b")}),
        ({"a": {"b": torch.tensor([0.0, 1, 0, 0])}}, {"end_key": ["a", "b"]}),
        ({"next": {"done": torch.tensor([False, True, False, False])}}, {"traj_key": "absent"}),
    ],
)
def test_episodes_come_from_ids_or_flags(fields, options):
    rows = TensorDict({"n": torch.arange(4), **fields}, [4])
    buffer = holding(rows, SliceSampler(slice_len=2, **options))
    assert slices(buffer, 100) == {(0, 1), (2, 3)}
    assert buffer.sample(2)["next", "truncated"].flatten().tolist() == [False, True]


def test_slices_of_a_plain_dict():
    rows = {"n": np.arange(3), "next": {"done": np.zeros(3, bool)}}
    batch, info = holding(rows, SliceSampler(slice_len=3)).sample(3, return_info=True)
    assert (batch["n"].tolist(), batch["next"]["done"].tolist()) == (
        [[0, 1, 2]],
        [[False, False, True]],
    )
    assert info["mask"].all()


@pytest.mark.parametrize(
    ("rows", "options", "steps", "message"),
    [
        (
            numbered(0, 4),
            {},
            2,
            r"no episode id 'collector\.traj_ids' and no end flag 'next\.done'",
        ),
        (episodes_of(4), {"end_key": "over"}, 2, "no end flag 'over'"),
        (numbered(0, 4), {"end_key": ("next", "x")}, 2, r"'next\.x' has 2 values"),
        (episodes_of(1, 1), {}, 2, "No episode in the buffer has 2 steps"),
        (episodes_of(4), {}, 3, "multiple of slice_len"),
    ],
)
@slice_samplers
def test_what_cannot_be_sliced_is_named(sampler, rows, options, steps, message):
    with pytest.raises(InputError, match=message):
        holding(rows, sampler(slice_len=2, **options)).sample(steps)


def test_writing_and_sampling_never_rebuild_the_index(monkeypatch):
    linked, append = [], EpisodeIndex.append
    monkeypatch.setattr(
        EpisodeIndex,
        "append",
        lambda self, ids, ends: linked.append(len(ends)) or append(self, ids, ends),
    )
    buffer = holding(episodes_of(*[10] * 10), SliceSampler(slice_len=4), capacity=100, n_step=2)
    for start in range(100, 130, 10):
        buffer.sample(8)
        buffer.extend(episodes_of(10, start=start))
        buffer[3] = buffer[3]
    assert linked == [100, 10, 10, 10]
