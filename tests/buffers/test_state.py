"""No state is lost on the way through a copy, a fork, a save or a load that fails."""

import copy
import inspect
import multiprocessing
import pickle
import threading
import time

import pytest
import torch

import rbtool
from rbtool import InputError, LazyTensorStorage, PrioritizedSampler, ReplayBuffer
from rbtool.buffers.registry import built_in_parts
from rbtool.compat import TensorDictPrioritizedReplayBuffer
from rbtool.transforms import RewardClipping, VecNorm
from tests.buffers.combinations import STORAGES
from tests.helpers import assert_same, episodes_of


def filled(rows=20, storage=None, **options):
    storage = LazyTensorStorage(20) if storage is None else storage
    buffer = ReplayBuffer(storage=storage, batch_size=4, seed=0, **options)
    buffer.extend(episodes_of(rows))
    return buffer


def test_load_fills_an_instance_and_builds_a_class(tmp_path):
    filled(sampler=PrioritizedSampler(20)).save(tmp_path)
    buffer = ReplayBuffer()
    with pytest.warns(UserWarning, match="priorities were not loaded"):
        buffer.load(tmp_path)
    assert len(buffer) == 20
    with pytest.raises(InputError, match="cannot take batch_size"):
        buffer.load(tmp_path, batch_size=3)
    for cls in (type("Mine", (ReplayBuffer,), {}), TensorDictPrioritizedReplayBuffer):
        loaded = cls.load(tmp_path, storage=LazyTensorStorage(99))
        assert (type(loaded), len(loaded), loaded.is_prioritized) == (cls, 20, True)


@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle", "transform", "other_size"])
def test_prefetching_loses_no_row_of_a_pass(way, tmp_path):
    buffer = twin = filled(sampler=rbtool.SamplerWithoutReplacement(), prefetch=3)
    seen = buffer.sample()["n"].tolist()
    time.sleep(0.05)
    if way == "dumps":
        buffer.dumps(tmp_path)
        twin = ReplayBuffer.load(tmp_path)
    elif way == "state_dict":
        twin = filled(sampler=rbtool.SamplerWithoutReplacement())
        twin.load_state_dict(buffer.state_dict())
    elif way == "pickle":
        twin = pickle.loads(pickle.dumps(buffer))
    elif way == "transform":
        buffer.append_transform(lambda batch: batch)
    else:
        seen += buffer.sample(3)["n"].tolist()
    for one in {buffer, twin}:
        assert sorted(seen + [n for batch in one for n in batch["n"].tolist()]) == [*range(20)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_is_of_one_moment(duplicate, monkeypatch):
    buffer = filled(10, sampler=PrioritizedSampler())
    get_state = LazyTensorStorage.__getstate__

    def and_then_write(storage):
        state = get_state(storage)
        buffer.extend(episodes_of(15, start=10).set("td_error", torch.full((15,), 7.0)))
        return state

    monkeypatch.setattr(LazyTensorStorage, "__getstate__", and_then_write)
    twin, storage = duplicate((buffer, buffer.storage))
    assert twin.storage is storage
    assert (twin["n"].tolist(), twin.write_count) == ([*range(10)], 10)
    assert twin.sampler.priorities.tolist() == [1] * 10


def test_a_deep_copy_of_a_shared_buffer_is_private():
    buffer = filled(25).share_memory()
    twin = copy.deepcopy(buffer)
    assert_same(twin[:], buffer[:])
    assert twin.add(episodes_of(1, start=99)[0]) == 5
    assert (twin["n"].max(), buffer["n"].max()) == (99, 24)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_fork_while_another_thread_holds_the_lock():
    buffer, held, done = filled(), threading.Event(), threading.Event()

    def hold():
        with buffer.storage.lock:
            held.set()
            done.wait(30)

    threading.Thread(target=hold).start()
    held.wait()
    child = multiprocessing.get_context("fork").Process(target=buffer.sample, daemon=True)
    child.start()
    done.set()
    child.join(20)
    assert child.exitcode == 0


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("fault", ["writer", "transform"])
def test_a_failed_load_changes_nothing(storage, fault, tmp_path):
    source = filled(transform=VecNorm())
    source.sample()
    source.dumps(tmp_path)

    def make():
        buffer = ReplayBuffer(
            storage=STORAGES[storage](),
            writer=rbtool.MaxValueWriter("score") if fault == "writer" else None,
            sampler=PrioritizedSampler(),
            transform=[RewardClipping(-1, 1), VecNorm()],
            seed=1,
        )
        buffer.extend(episodes_of(7, start=50).set("score", torch.ones(7)))
        buffer.update_priority(2, 9.0)
        return buffer

    buffer, twin = make(), make()
    with pytest.raises(InputError):
        buffer.loads(tmp_path)
    assert_same(buffer.sample(16), twin.sample(16))


class OwnSampler(PrioritizedSampler):
    pass


class OwnStorage(LazyTensorStorage):
    visits = 0

    def state_dict(self):
        return super().state_dict() | {"visits": self.visits}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.visits = state["visits"]


def test_subclasses_keep_their_state(tmp_path):
    buffer = filled(storage=OwnStorage(20), sampler=PrioritizedSampler())
    buffer.update_priority(1, 9.0)
    buffer.storage.visits = 3
    buffer.dumps(tmp_path)
    twin = ReplayBuffer.load(tmp_path, storage=OwnStorage(20), sampler=OwnSampler())
    assert (twin.sampler.priorities[1], twin.storage.visits, len(twin)) == (9, 3, 20)
    with pytest.warns(UserWarning, match="visits"):
        ReplayBuffer(sampler=PrioritizedSampler()).loads(tmp_path)


def test_exponents_that_were_set_are_state():
    buffer, twin = filled(sampler=PrioritizedSampler()), filled(sampler=PrioritizedSampler(beta=1))
    before = buffer.state_dict()
    buffer.sampler.alpha = 0.1
    twin.load_state_dict(buffer.state_dict())
    assert (twin.sampler.alpha, twin.sampler.beta) == (0.1, 1)
    buffer.load_state_dict(before)
    assert buffer.sampler.alpha == 0.6


def test_the_advice_on_transforms_restores_them(tmp_path):
    on_sample, on_write = VecNorm(["observation"]), VecNorm([("next", "reward")])
    buffer = ReplayBuffer(transform=on_sample, collate_fn=torch.stack, batch_size=4)
    buffer.append_transform(on_write, invert=True).extend(episodes_of(9))
    buffer.sample()
    on_sample.freeze()
    buffer.dumps(tmp_path)
    with pytest.warns(UserWarning, match="is code") as caught:
        ReplayBuffer.load(tmp_path)
    for option, warning in zip(("transform", "write_transform", "collate_fn"), caught, strict=True):
        assert f"Pass {option}=" in str(warning.message)
    fresh = {
        "transform": VecNorm(["observation"]),
        "write_transform": VecNorm([("next", "reward")]),
    }
    twin = ReplayBuffer.load(tmp_path, collate_fn=torch.stack, **fresh)
    assert_same(twin.sample(), buffer.sample())
    assert fresh["transform"].frozen
    assert fresh["write_transform"].state_dict()["reward.weight"] == 9
    with pytest.warns(UserWarning, match="write_transform had learned"):
        ReplayBuffer(transform=VecNorm()).loads(tmp_path)


def test_only_samples_train_a_transform_and_emptying_resets_it():
    buffer = filled(transform=(norm := VecNorm()))
    buffer.sample()
    assert len(buffer["observation"]) == 20
    assert buffer[0]["n"] == 0
    assert norm.state_dict()["observation.weight"] == 4
    buffer.empty()
    assert norm.state_dict() == {}


def test_a_pass_over_other_rows_is_refused():
    large, small = (filled(n, sampler=rbtool.SamplerWithoutReplacement()) for n in (20, 2))
    large.sample()
    small.sampler.load_state_dict(large.sampler.state_dict())
    with pytest.raises(InputError, match="rows that this storage lacks"):
        small.sample()


@pytest.mark.parametrize(
    "cls", [*built_in_parts("sampler").values(), *built_in_parts("writer").values()]
)
def test_a_built_in_part_records_every_argument_for_its_save(cls):
    names = inspect.signature(cls).parameters
    part = cls(slice_len=2) if "slice_len" in names else cls()
    assert set(names) <= set(part.options()), "Keep each argument in an attribute of its name."
