import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbtool import (
    InputError,
    LazyTensorStorage,
    MaxValueWriter,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    ReplayBufferEnsemble,
    RoundRobinWriter,
    SamplerEnsemble,
    SamplerWithoutReplacement,
    SliceSampler,
    StorageEnsemble,
    TensorStorage,
    WriterEnsemble,
)
from rbtool.transforms import RenameTransform, Resize
from tests.helpers import assert_drawn_as, assert_same, episodes_of, numbered


def members(*samplers):
    """Member i holds the numbers from 100 * i."""
    buffers = []
    for position, sampler in enumerate(samplers or [None] * 3):
        buffers.append(ReplayBuffer(storage=LazyTensorStorage(9), sampler=sampler, seed=position))
        buffers[-1].extend(episodes_of(5, start=100 * position))
    return buffers


def test_a_sample_says_where_each_row_came_from():
    sample = ReplayBufferEnsemble(*members(), batch_size=12, seed=0).sample()
    assert sample.shape == (3, 4)
    assert torch.equal(sample["n"], 100 * sample["index", "buffer_ids"] + sample["index", "index"])
    everyone = ReplayBufferEnsemble(*members(), sample_from_all=True).sample(6)
    assert everyone["index", "buffer_ids"].tolist() == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("p", [None, [1, 0, 3]])
def test_members_are_drawn_by_p(p):
    ensemble = ReplayBufferEnsemble(*members(), p=p, num_buffer_sampled=1500, seed=0)
    assert_drawn_as(ensemble.sample(1500)["index", "buffer_ids"][:, 0], p or [1, 1, 1])


def test_members_may_differ_until_their_transforms_run():
    small = TensorStorage(TensorDict(pixels=torch.zeros(4, 3, 8, 8), batch_size=[4]))
    large = TensorStorage(TensorDict(image=torch.ones(4, 3, 20, 20), batch_size=[4]))
    fit = [RenameTransform(["image"], ["pixels"]), Resize(8)]
    ensemble = ReplayBufferEnsemble(
        storages=StorageEnsemble(small, large, transforms=[None, fit]),
        samplers=SamplerEnsemble(RandomSampler(), RandomSampler(), sample_from_all=True),
        writers=WriterEnsemble(RoundRobinWriter(), RoundRobinWriter()),
        collate_fns=[None, lambda rows: rows.apply(lambda leaf: leaf * 2)],
        transform=lambda batch: batch.set("pixels", batch["pixels"] + 1),
    )
    for batch in (ensemble.sample(6), ensemble[:2, :3]):
        assert batch["pixels"].shape == (2, 3, 3, 8, 8)
        assert batch["pixels"].flatten(1).mean(1).tolist() == pytest.approx([1, 3])
    unfit = ReplayBufferEnsemble(storages=[small, large], sample_from_all=True).sample(4)
    assert unfit[1]["image"].shape == (2, 3, 20, 20)


def test_indexing_picks_members_and_then_rows():
    buffers = members()
    ensemble = ReplayBufferEnsemble(*buffers, p=[1, 2, 3])
    assert (ensemble[1], ensemble[np.int64(-1)], ensemble[:]) == (buffers[1], buffers[2], ensemble)
    assert len(ensemble) == 15
    for index in ([0, 2], np.array([0, 2]), torch.tensor([0, 2]), slice(None, None, 2)):
        assert (ensemble[index].members, ensemble[index].sampler.p) == (buffers[::2], [1, 3])
        for role in ("storage", "sampler", "writer"):
            assert list(getattr(ensemble, role)[index]) == [
                getattr(one, role) for one in buffers[::2]
            ]
    assert ensemble[:2, :3]["n"].tolist() == [[0, 1, 2], [100, 101, 102]]
    assert ensemble[1, 2]["n"] == ensemble.storage[1, 2]["n"] == 102
    assert [rows["n"].tolist() for rows in ensemble.storage[1:, :1]] == [[100], [200]]
    for index in (3, 0.5, [[0]]):
        with pytest.raises(IndexError):
            ensemble[index]


def test_priorities_reach_the_right_member():
    buffers = members(PrioritizedSampler(), None, PrioritizedSampler())
    ensemble = ReplayBufferEnsemble(*buffers, sample_from_all=True)
    sample = ensemble.sample(300)
    assert (sample["priority_weight"] == 1).all()
    ensemble.update_tensordict_priority(sample.set("td_error", sample["n"] + 1.0))
    assert buffers[0].sampler.priorities.tolist() == [1, 2, 3, 4, 5]
    assert buffers[2].sampler.priorities.tolist() == [201, 202, 203, 204, 205]
    ensemble.update_priority(sample["index"], 7.0)
    assert buffers[2].sampler.priorities.tolist() == [7] * 5


def test_members_may_sample_slices_or_passes():
    sliced = ReplayBufferEnsemble(*members(SliceSampler(slice_len=2), SliceSampler(slice_len=2)))
    sample = sliced.sample(12)
    assert (sample.shape, sample.names[-1]) == ((2, 3, 2), "time")
    passes = ReplayBufferEnsemble(*members(SamplerWithoutReplacement()))
    numbers = torch.cat([passes.sample(2)["n"][0] for _ in range(5)])
    assert sorted(numbers.tolist()) == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]


def test_members_of_plain_tensors():
    ensemble = ReplayBufferEnsemble(storages=[TensorStorage(torch.full((3,), n)) for n in range(2)])
    batch, info = ensemble.sample(8, return_info=True)
    assert torch.equal(batch, info["index"]["buffer_ids"])


def test_saving_and_loading(tmp_path):
    def make():
        return ReplayBufferEnsemble(*members(PrioritizedSampler(), None), p=[1, 2], batch_size=8)

    ensemble = make()
    ensemble[0].extend(episodes_of(6, start=50))
    ensemble.update_priority(ensemble.sample(), 3.0)
    ensemble.dumps(tmp_path)
    twins = [
        ReplayBufferEnsemble.load(tmp_path),
        pickle.loads(pickle.dumps(ensemble)),
        make(),
        make(),
    ]
    twins[2].loads(tmp_path)
    twins[3].load_state_dict(ensemble.state_dict())
    for _ in range(4):
        expected = ensemble.sample()
        for twin in twins:
            assert_same(twin.sample(), expected)
    with pytest.raises(InputError, match=r"ReplayBufferEnsemble\.load"):
        ReplayBuffer.load(tmp_path)
    with pytest.raises(InputError, match="2 members"):
        ReplayBufferEnsemble(*members()).loads(tmp_path)


def test_a_failed_save_or_load_leaves_all_members_as_they_were(tmp_path):
    ensemble = ReplayBufferEnsemble(ReplayBuffer(), ReplayBuffer())
    for _ in range(2):
        for member in ensemble.members:
            member.add(1)
        ensemble.dumps(tmp_path)
    ensemble[0].add(1)
    ensemble[1].add(object())
    with pytest.raises(InputError, match="allow_pickle"):
        ensemble.dumps(tmp_path)
    assert len(list(tmp_path.glob("members-*"))) == 1
    assert [len(member) for member in ReplayBufferEnsemble.load(tmp_path).members] == [2, 2]

    picky = ReplayBuffer(storage=LazyTensorStorage(5), writer=MaxValueWriter())
    with pytest.raises(InputError, match="ranks rows"):
        ReplayBufferEnsemble(ensemble[0], picky).load(tmp_path)
    assert len(ensemble[0]) == 3


def test_a_buffers_folder_is_refused_untouched(tmp_path):
    members()[0].dumps(tmp_path)
    before = set(tmp_path.iterdir())
    with pytest.raises(InputError, match="would delete"):
        ReplayBufferEnsemble(*members()).dumps(tmp_path)
    assert set(tmp_path.iterdir()) == before


def test_load_takes_options_for_the_ensemble_and_for_each_member(tmp_path):
    ensemble = ReplayBufferEnsemble(*members(None, None), p=[1, 2], transform=print)
    ensemble[1].append_transform(print)
    ensemble.dumps(tmp_path)
    with (
        pytest.warns(UserWarning, match=r"transform=\.\.\., or"),
        pytest.warns(UserWarning, match=r"in members\[1\]"),
    ):
        ReplayBufferEnsemble.load(tmp_path)
    own = [None, {"transform": lambda batch: batch.set("n", -batch["n"])}]
    loaded = ReplayBufferEnsemble.load(tmp_path, members=own, transform=None, sample_from_all=True)
    assert (loaded.sample(8)["n"][1] <= -100).all()


def test_its_seed_reaches_the_members_that_have_none():
    def make(seed):
        unseeded = ReplayBuffer(storage=TensorStorage(numbered(0, 999)))
        return ReplayBufferEnsemble(unseeded, batch_size=8, seed=seed)

    reseeded = make(1)
    reseeded.set_seed(0)
    assert make(0).sample()["n"].tolist() == reseeded.sample()["n"].tolist()
    assert make(0).sample()["n"].tolist() == make(0).sample()["n"].tolist()


def test_each_member_has_its_own_priority_key():
    member = ReplayBuffer(sampler=PrioritizedSampler(), priority_key="error")
    member.extend(numbered(0, 1))
    ensemble = ReplayBufferEnsemble(member)
    ensemble.update_priority(ensemble.sample(2).set("error", torch.full((1, 2), 5.0)))
    assert (ensemble.is_prioritized, member.sampler.priorities.tolist()) == (True, [5])


def test_prefetching_loses_no_row_of_a_members_pass():
    ensemble = ReplayBufferEnsemble(*members(SamplerWithoutReplacement()), batch_size=1, prefetch=3)
    seen = []
    for _ in range(5):
        seen.append(ensemble.sample()["n"].item())
        ensemble = pickle.loads(pickle.dumps(ensemble))
    assert sorted(seen) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ReplayBufferEnsemble(), "at least one"),
        (
            lambda: ReplayBufferEnsemble(*members()).append_transform(print, invert=True),
            "never run",
        ),
        (
            lambda: ReplayBufferEnsemble(
                *members(None, SliceSampler(flatten=True, strict_length=False))
            ),
            "Member 1 has flatten",
        ),
        (lambda: ReplayBufferEnsemble(*members(), p=[1, 2]), "one entry for each"),
        (lambda: ReplayBufferEnsemble(*members(), p=[1, -2, 1]), "at least 0"),
        (
            lambda: ReplayBufferEnsemble(*members(), p=[1, 1, 1], sample_from_all=True),
            "leave out p",
        ),
        (lambda: ReplayBufferEnsemble(*members()).sample(4), "multiple of the 3"),
        (lambda: ReplayBufferEnsemble(*members()).extend(numbered(0, 1)), r"ensemble\[i\]"),
        (lambda: ReplayBufferEnsemble(ReplayBuffer()).sample(1), "Member 0 is empty"),
    ],
)
def test_clear_errors(action, message):
    with pytest.raises(InputError, match=message):
        action()
