"""Naming fields, and keeping a user's own from being lost or misread."""

import numpy as np
import pytest
import torch

import rbtool
from rbtool import InputError, LazyTensorStorage, ListStorage, ReplayBuffer, SliceSampler
from tests.helpers import episodes_of, steps_of


def holding(rows, storage=LazyTensorStorage, **options):
    buffer = ReplayBuffer(storage=storage(100), batch_size=8, seed=0, **options)
    buffer.extend(rows)
    return buffer


def side_by_side(start):
    """Four steps from each of two environments, with no ids."""
    batch = steps_of([0] * 8, start=start).exclude("collector").reshape(2, 4)
    return batch.refine_names(None, "time")


def test_dots_in_a_key_nest():
    sampler = SliceSampler(slice_len=4, traj_key="collector.traj_ids", end_key="next.done")
    sample = holding(steps_of([0, 1] * 8), sampler=sampler).sample(64)
    assert (sample["n"].diff() == 2).all()
    rows = episodes_of(3).set(("next", "reward"), torch.tensor([[1.0], [3], [2]]))
    best = ReplayBuffer(storage=LazyTensorStorage(1), writer=rbtool.MaxValueWriter("next.reward"))
    best.extend(rows)
    assert best["n"].tolist() == [1]
    buffer = holding(rows, sampler=rbtool.PrioritizedSampler(), priority_key="next.reward")
    assert buffer.sampler.priorities.tolist() == [1, 3, 2]


def test_episode_ids_are_never_passed_over():
    rows = steps_of([0, 1] * 8)
    with pytest.raises(InputError, match=r"'trajs'.*'collector\.traj_ids'"):
        holding(rows, sampler=SliceSampler(traj_key="trajs")).sample()
    rows.rename_key_(("collector", "traj_ids"), "traj_ids")
    assert (holding(rows, sampler=SliceSampler()).sample()["n"].diff() == 2).all()


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_environments_without_ids_are_not_joined(storage, tmp_path):
    marked = side_by_side(0)
    marked["next", "truncated"][:, -1] = True
    buffer = holding(marked, storage, sampler=SliceSampler(slice_len=4))
    assert set(buffer.sample(64)["n"][:, 0].tolist()) == {0, 4}
    buffer.extend(side_by_side(8))
    buffer.dumps(tmp_path)
    for one in (buffer, ReplayBuffer.load(tmp_path), holding(side_by_side(0), storage, n_step=2)):
        with pytest.raises(InputError, match="no episode id"):
            one.sample()
    assert len(ReplayBuffer(storage=buffer.storage).sample(3)) == 3


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("shape", [(), (1,)])
def test_n_step_fields_have_the_rewards_shape(storage, shape):
    rows = episodes_of(9).set(("next", "reward"), torch.ones(9, *shape))
    following = holding(rows, storage, n_step=3).sample()["next"]
    assert {following[key].shape for key in ("reward", "discount", "steps")} == {(8, *shape)}


@pytest.mark.parametrize(
    ("key", "options"),
    [
        (("mask",), lambda: {"sampler": SliceSampler()}),
        (("next", "steps"), lambda: {"n_step": 2}),
        (("priority_weight",), lambda: {"sampler": rbtool.PrioritizedSampler()}),
    ],
)
def test_a_stored_field_is_never_overwritten_or_dropped(key, options):
    rows = episodes_of(9).set(key, torch.zeros(9, dtype=torch.bool))
    with pytest.raises(InputError, match=f"'{'.'.join(key)}'.*overwrite"):
        holding(rows, **options()).sample()
    with pytest.raises(InputError, match=f"it has '{'.'.join(key)}'"):
        holding(episodes_of(9)).extend(rows)


def test_samples_can_be_written_back():
    sample = holding(episodes_of(3, 3), sampler=SliceSampler(strict_length=False)).sample(16)
    buffer = holding(episodes_of(1))
    assert len(buffer.extend(sample)) == 6
    assert len(holding(sample, sampler=SliceSampler(slice_len=2)).sample()) == 4
    sample = holding(episodes_of(9), sampler=rbtool.PrioritizedSampler()).sample()
    assert holding(sample, sampler=rbtool.PrioritizedSampler()).sample()["index"].max() < 8


@pytest.mark.parametrize(
    "kind", [SliceSampler, rbtool.SliceSamplerWithoutReplacement, rbtool.PrioritizedSliceSampler]
)
def test_slice_options_can_be_set(kind):
    buffer = holding(episodes_of(9, 9, 9, 9), sampler=kind())
    assert buffer.sample().shape == (1, 8)
    buffer.sampler.num_slices = 1
    buffer.sampler.slice_len = 4
    buffer.update_priority(0, 2.0)
    assert buffer.sample().shape == (2, 4)
    with pytest.raises(InputError, match="slice_len"):
        buffer.sampler.slice_len = 0


def test_a_sampler_keeps_its_priority_key():
    first = holding(episodes_of(3), sampler=rbtool.PrioritizedSampler())
    with pytest.raises(InputError, match="'td_error', not 'z'"):
        ReplayBuffer(storage=first.storage, sampler=first.sampler, priority_key="z")


def test_minus_one_is_the_last_row_unless_the_writer_picks():
    for writer, expected in ((None, 9), (rbtool.MaxValueWriter("n"), 1)):
        buffer = holding(episodes_of(3), sampler=rbtool.PrioritizedSampler(), writer=writer)
        buffer.update_priority(-1, 9.0)
        assert buffer.sampler.priorities.tolist() == [1, 1, expected]


def test_assigning_a_row_back_keeps_its_learned_priority():
    rows = episodes_of(3).set("td_error", torch.ones(3))
    buffer = holding(rows, sampler=rbtool.PrioritizedSampler())
    buffer.update_priority([0, 1], [50.0, 50.0])
    buffer[:2] = buffer[:2].set("td_error", torch.tensor([1.0, 2.0]))
    assert buffer.sampler.priorities.tolist() == [50, 2, 1]


def test_torchrls_spellings():
    buffer = ReplayBuffer(
        storage=lambda: LazyTensorStorage(1e3), sampler=rbtool.RandomSampler, batch_size=2
    )
    buffer.extend(range(5))
    assert (buffer.storage.max_size, len(buffer.next())) == (1000, 2)
    assert np.array_equal(buffer[:], range(5))
