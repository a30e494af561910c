"""Episodes that are written under the same id stay apart."""

import copy
import pickle

import pytest
import torch

import rbtool
from rbtool import (
    Collector,
    LazyTensorStorage,
    ListStorage,
    RemoteReplayBuffer,
    ReplayBuffer,
    SliceSampler,
)
from rbtool.transforms import VecNorm
from tests.helpers import Counter, steps_of

IDS = ("collector", "traj_ids")
FORMS = {
    "as yielded": lambda batch: batch,
    "copied": lambda batch: batch.reshape(-1).clone(),
    "pickled": lambda batch: pickle.loads(pickle.dumps(batch)),
    "dict": lambda batch: batch.to_dict(),
    "on the cpu": lambda batch: batch.cpu(),
}


def batches(seed, frames=20, size=10, env="Pendulum-v1", **options):
    with Collector(env, frames_per_batch=size, total_frames=frames, seed=seed, **options) as source:
        return list(source)


def filled(*writes, storage=LazyTensorStorage, **options):
    buffer = ReplayBuffer(storage=storage(1000), seed=0, **options)
    for rows in writes:
        buffer.extend(rows)
    return buffer


def ids(buffer):
    return buffer.storage[IDS].tolist()


def test_no_slice_or_window_crosses_to_a_second_collector():
    writes = batches(0, 10) + batches(1, 10)
    slices = filled(*writes, sampler=SliceSampler(slice_len=4)).sample(4000)
    assert torch.equal(slices["next", "observation"][:, :-1], slices["observation"][:, 1:])
    windows = filled(*writes, n_step=3).sample(2000)
    assert windows["next", "steps"][windows["index"] == 9].unique().tolist() == [1]
    assert writes[1][IDS].unique().tolist() == [0]  # The user's batch is left alone.


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("storage", "second_seed"), [(LazyTensorStorage, 0), (ListStorage, 1)])
def test_two_collectors_in_turn_or_interleaved(form, storage, second_seed):
    (a, b), (c, d) = (map(form, batches(seed)) for seed in (0, second_seed))
    assert ids(filled(a, b, c, d, storage=storage)) == [0] * 20 + [1] * 20
    assert ids(filled(a, c, b, d, storage=storage)) == ([0] * 10 + [1] * 10) * 2


def test_collectors_stay_apart_where_their_observations_cannot_tell():
    writes = [batch for seed in (0, 1) for batch in batches(seed, 3, 1)]
    for batch in writes:
        batch["observation"].zero_(), batch["next", "observation"].zero_()
    assert ids(filled(*(writes[n] for n in (0, 3, 4, 1, 2, 5)))) == [0, 1, 1, 0, 0, 1]


def test_extend_goes_on_from_steps_that_were_added():
    (a, b), (c, _) = batches(0), batches(1)
    buffer = filled()
    for step in a:
        buffer.add(step)
    buffer.extend(c.clone()), buffer.extend(b.clone())
    assert ids(buffer) == [0] * 10 + [1] * 10 + [0] * 10


def test_dropped_rows_cut_no_episode():
    steps = torch.cat(batches(0, 600, 200))
    steps = steps[torch.arange(600) % 10 > 0]
    assert ids(filled(steps)) == steps[IDS].tolist()
    assert rbtool.load_dataset(steps)[IDS].tolist() == steps[IDS].tolist()


@pytest.mark.parametrize(("form", "size"), [("as yielded", 10), ("copied", 250)])
def test_one_collector_keeps_its_ids_though_each_batch_is_normalised(form, size):
    writes = [FORMS[form](batch) for batch in batches(0, 750, size)]
    for batch in writes:
        mean = batch["observation"].mean(0)
        batch["observation"] -= mean
        batch["next", "observation"] -= mean
    assert ids(filled(*writes)) == torch.cat(writes)[IDS].tolist()


def test_copied_batches_that_take_turns_stay_apart_in_later_episodes():
    first, second = batches(0, 400, 100), batches(1, 400, 100)
    writes = [batch.clone() for pair in zip(first, second, strict=True) for batch in pair]
    assert ids(filled(*writes))[::100] == [0, 1, 0, 1, 2, 3, 2, 3]


@pytest.mark.parametrize("form", ["as yielded", "copied"])
def test_a_loaded_buffer_tells_a_new_collector_from_the_one_that_goes_on(tmp_path, form):
    (a, b), (c, d) = (map(FORMS[form], batches(seed)) for seed in (0, 1))
    filled(a).dumps(tmp_path)
    for buffer in (ReplayBuffer.load(tmp_path), copy.deepcopy(filled(a))):
        for rows in (c, b, d):
            buffer.extend(rows)
        assert ids(buffer) == ([0] * 10 + [1] * 10) * 2


@pytest.mark.parametrize("form", ["as yielded", "copied"])
def test_each_episode_of_several_environments_has_one_id(form):
    options = {"env": Counter, "num_envs": 2, "frames": 16, "size": 4}
    buffer = filled()
    with Collector(Counter, frames_per_batch=4, total_frames=4, replay_buffer=buffer) as direct:
        direct.next()
    for batch in batches(0, **options) + batches(1, **options):
        buffer.extend(FORMS[form](batch))
    rows = buffer[:]
    seen = [rows["observation"][rows[IDS] == one, 0].tolist() for one in rows[IDS].unique()]
    assert sorted(seen) == [[0]] + [[0, 1]] * 4 + [[0, 1, 2]] * 9


@pytest.mark.usefixtures("pretend_ray")
@pytest.mark.parametrize("form", ["as yielded", "copied"])
def test_the_handles_of_a_remote_buffer_keep_their_collectors_apart(form):
    (a, b), (c, d) = (map(FORMS[form], batches(seed)) for seed in (0, 1))
    with RemoteReplayBuffer(num_shards=2) as buffer:
        handle = pickle.loads(pickle.dumps(buffer))
        for writer, rows in ((buffer, a), (handle, c), (buffer, b), (handle, d)):
            writer.extend(rows)
        assert buffer[:][IDS].tolist() == [0] * 20 + [1] * 20


def test_the_rows_of_two_buffers_are_merged():
    first, second = filled(*batches(0)), filled(*batches(1))
    first.extend(second[:])
    assert ids(first) == [0] * 20 + [1] * 20


def test_a_write_transform_cuts_no_episode():
    a, b = batches(0)
    normalize = VecNorm(in_keys=["observation"])
    assert ids(filled(a.clone(), b.clone(), write_transform=normalize)) == [0] * 20


def test_a_refused_write_leaves_the_episode_open():
    a, b = batches(0)
    buffer = filled(a)
    with pytest.raises(ValueError, match="refused"):
        buffer.extend(b.exclude("action"))
    buffer.extend(b)
    assert ids(buffer) == [0] * 20


def test_ids_that_clash_with_none_are_kept():
    writes = [batches(seed, 10)[0].clone() for seed in range(3)]
    for batch, own in zip(writes, (7, 3, 5), strict=True):
        batch[IDS] += own
    assert ids(filled(*writes))[::10] == [7, 3, 5]
    assert ids(filled(steps_of([4, 4, 4]), steps_of([4, 4], start=9))) == [4] * 5
