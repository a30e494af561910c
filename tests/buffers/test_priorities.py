import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool import (
    InputError,
    LazyTensorStorage,
    ListStorage,
    PrioritizedSampler,
    ReplayBuffer,
)
from rbtool.compat import PrioritizedReplayBuffer
from tests.helpers import assert_drawn_as, numbered


def prioritized(capacity, rows=0, storage=LazyTensorStorage, **options):
    buffer = ReplayBuffer(storage=storage(capacity), sampler=PrioritizedSampler(**options), seed=0)
    if rows:
        buffer.extend(numbered(0, rows))
    return buffer


def priorities(buffer):
    return buffer.sampler.priorities.tolist()


@pytest.mark.parametrize("capacity", [70, 5000, None])
def test_draws_and_weights_follow_the_priorities(capacity):
    buffer, values = prioritized(capacity, 70, alpha=0.5, beta=2, eps=0), np.arange(70.0)
    buffer.sample(1)
    buffer.update_priority(range(70), values)
    sample = buffer.sample(100_000)
    assert_drawn_as(sample["index"], values**0.5)
    torch.testing.assert_close(sample["priority_weight"], 1 / sample["index"].float())


def test_updates_of_any_size_leave_no_drift():
    buffer, rng = prioritized(500, 100, alpha=1, eps=0), np.random.default_rng(0)
    for _ in range(100):
        buffer.update_priority(rng.integers(100, size=1000), 10 ** rng.uniform(-8, 8, 1000))
        sample = buffer.sample(16)
        assert sample["index"].max() < 100
        assert ((sample["priority_weight"] > 0) & (sample["priority_weight"] <= 1)).all()
    buffer.update_priority(range(100), 2.0**-20)
    assert buffer.sampler._tree.total == 100 * 2.0**-20


@pytest.mark.parametrize("change", ["overwrite", "assign", "empty"])
def test_late_updates_are_dropped(change):
    buffer = prioritized(4, 4)
    sample = buffer.sample(16).set("td_error", torch.full((16,), 9.0))
    if change == "assign":
        buffer[:] = numbered(4, 8)
    else:
        if change == "empty":
            buffer.empty()
        buffer.extend(numbered(4, 8))
    buffer.update_tensordict_priority(sample)
    assert priorities(buffer) == [1, 1, 1, 1]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
def test_a_bad_priority_changes_nothing(bad):
    buffer = prioritized(4, 3)
    with pytest.raises(InputError, match="finite and not negative"):
        buffer.update_priority([0, 1], [5, bad])
    with pytest.raises(InputError, match="'td_error' is"):
        buffer.extend(numbered(3, 5).set("td_error", torch.tensor([5, bad])))
    with pytest.raises(IndexError):
        buffer.update_priority([0, 3], [5, 5])
    with pytest.raises(InputError, match="shape"):
        buffer.update_priority([0, 1], [5, 5, 5])
    assert (priorities(buffer), buffer["n"].tolist()) == ([1, 1, 1], [0, 1, 2])


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
@pytest.mark.parametrize("key_first", [True, False])
def test_rows_start_at_their_own_priority_or_the_highest(storage, key_first):
    buffer = prioritized(9, 0 if key_first else 1, storage)
    buffer.extend(numbered(0, 2).set("td_error", torch.tensor([0.5, 4])))
    buffer.update_priority(len(buffer) - 1, 2)
    buffer.add(numbered(2, 3)[0])
    assert priorities(buffer)[-3:] == [0.5, 2, 4]


@pytest.mark.parametrize(
    ("reduction", "expected"), [("max", 9), ("min", 1), ("mean", 4), ("median", 2), ("sum", 12)]
)
def test_a_trajectorys_errors_are_reduced(reduction, expected):
    buffer, errors = prioritized(2, reduction=reduction), torch.tensor([[1.0, 2, 9]])
    buffer.extend(TensorDict(td_error=errors, batch_size=[1, 3]))
    assert priorities(buffer) == [expected]
    sample = buffer.sample(2)
    sample["td_error"] = 2 * sample["td_error"][..., None]
    buffer.update_tensordict_priority(sample)
    assert priorities(buffer) == [2 * expected]


def test_beta_anneals_past_one_and_alpha_can_change():
    buffer = prioritized(2, 2, alpha=1, beta=0, beta_end=2, beta_steps=2, eps=0)
    buffer.update_priority([0, 1], [1, 4])
    assert [buffer.sample(50)["priority_weight"].min() for _ in range(4)] == [
        1,
        1 / 4,
        1 / 16,
        1 / 16,
    ]
    buffer.sampler.alpha = 0.5
    assert buffer.sample(50)["priority_weight"].min() == 1 / 4


def test_other_data_is_updated_through_the_info():
    buffer = PrioritizedReplayBuffer(alpha=1, beta=1, batch_size=1)
    buffer.extend(["a", "b"])
    batch, info = buffer.sample(return_info=True)
    buffer.update_priority(info["index"], 1e9, info["write_id"])
    assert buffer.sample(20) == batch * 20


def test_priorities_follow_their_rows_into_another_capacity(tmp_path):
    buffer = prioritized(4, 6)
    buffer.update_priority(range(4), buffer["n"])
    buffer.dumps(tmp_path)
    larger, smaller = prioritized(9), prioritized(3)
    larger.loads(tmp_path)
    with pytest.warns(UserWarning, match="3 of the 4"):
        smaller.loads(tmp_path)
    for loaded in (larger, smaller):
        assert priorities(loaded) == loaded["n"].tolist()


def test_a_sampler_works_and_is_saved_alone(tmp_path):
    storage, sampler = LazyTensorStorage(4), PrioritizedSampler(4, 1.0, 1.0)
    storage.set(range(3), torch.arange(3))
    sampler.sample(storage, 1)
    sampler.update_priority(1, 5)
    sampler.dumps(tmp_path)
    loaded = PrioritizedSampler(4, 1.0, 1.0)
    loaded.loads(tmp_path)
    assert torch.equal(loaded.sample(storage, 30)[0], sampler.sample(storage, 30)[0])
    with pytest.raises(InputError, match="already serves"):
        ReplayBuffer(sampler=sampler)
    with pytest.raises(InputError, match="max_capacity"):
        ReplayBuffer(storage=LazyTensorStorage(5), sampler=PrioritizedSampler(4))


@pytest.mark.filterwarnings("ignore:overflow")
def test_weights_that_overflow_are_refused():
    buffer = ReplayBuffer(sampler=PrioritizedSampler(alpha=2, eps=1e200))
    buffer.extend(torch.arange(4))
    with pytest.raises(InputError, match="Lower alpha or eps"):
        buffer.sample(2)
