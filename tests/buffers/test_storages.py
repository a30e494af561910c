import pytest
import torch

from rbtool import (
    InputError,
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
)
from tests.helpers import numbered

lazy_storages = pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])


@lazy_storages
def test_round_robin_keeps_the_newest(storage):
    buffer = ReplayBuffer(storage=storage(4))
    assert buffer.extend(numbered(0, 10)).tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 0, 1]
    assert buffer["n"].tolist() == [8, 9, 6, 7]
    assert buffer.add(numbered(10, 11)[0]) == 2
    assert buffer["n"].tolist() == [8, 9, 10, 7]


@lazy_storages
def test_without_max_size_nothing_is_dropped(storage):
    buffer = ReplayBuffer(storage=storage())
    for start in range(0, 300, 3):
        buffer.extend(numbered(start, start + 3))
    assert buffer["n"].tolist() == list(range(300))


@lazy_storages
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.exclude("n"), "lacks 'n'"),
        (lambda rows: rows.set("extra", rows["n"]), "has 'extra'"),
        (lambda rows: rows.set(("next", "x"), torch.zeros(2, 1)), r"'next.x' has shape \[1\]"),
        (lambda rows: rows.set("n", rows["n"].float()), "'n' has dtype float32"),
    ],
)
def test_a_write_that_differs_is_refused_whole(storage, change, message):
    buffer = ReplayBuffer(storage=storage(3))
    buffer.extend(numbered(0, 3))
    with pytest.raises(InputError, match=message):
        buffer.extend(change(numbered(7, 9)))
    assert buffer["n"].tolist() == buffer["next", "x"][:, 0].tolist() == [0, 1, 2]
    assert buffer.add(numbered(3, 4)[0]) == 0


@lazy_storages
def test_what_cannot_fit_is_refused_with_the_way_out(storage):
    buffer = ReplayBuffer(storage=storage(10**15))
    with pytest.raises(InputError, match=r"needs 16,000,.* bytes .* are free\. Lower max_size"):
        buffer.extend(numbered(0, 1))
    assert len(buffer) == 0


def test_a_scratch_folder_is_shared_safely_and_holds_nothing_that_a_kill_would_leave(tmp_path):
    first, second = (ReplayBuffer(storage=LazyMemmapStorage(9, scratch_dir=tmp_path)) for _ in "ab")
    first.extend(numbered(0, 9))
    second.extend(numbered(20, 22))
    assert (first["n"].tolist(), second["n"].tolist()) == (list(range(9)), [20, 21])
    assert list(tmp_path.iterdir()) == []


@lazy_storages
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_rows_come_back_on_the_storages_device(storage, device):
    buffer = ReplayBuffer(storage=storage(5, device=device))
    buffer.extend(numbered(0, 3))
    buffer.extend(numbered(3, 7))
    sample = buffer.sample(4)
    assert {leaf.device for leaf in sample.values(True, True)} == {torch.device(device)}


@pytest.mark.parametrize("sampler", [RandomSampler, PrioritizedSampler])
@pytest.mark.gpu
def test_a_sample_from_a_gpu_does_not_wait_for_it(sampler):
    buffer = ReplayBuffer(storage=LazyTensorStorage(5, device="cuda"), sampler=sampler())
    buffer.extend(numbered(0, 5))
    torch.cuda.set_sync_debug_mode("error")
    try:
        sample = buffer.sample(4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(sample["index"], sample["n"])
