"""Where rows go, how they come back, and what is refused."""

import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rbtool
from rbtool import InputError, JobError, RemoteReplayBuffer
from rbtool.buffers.rows import batch_rows
from rbtool.collectors.episodes import StepTally
from rbtool.compat import RemoteTensorDictReplayBuffer
from rbtool.distributed.writer import shard_of
from tests.helpers import assert_drawn_as, assert_same, episodes_of, numbered, steps_of

pytestmark = pytest.mark.usefixtures("pretend_ray")


def arrays(*arguments, **options):
    return batch_rows(steps_of(*arguments, **options), {}).columns


def test_indices_last_as_shards_grow_and_positions_count_shard_after_shard():
    buffer = RemoteReplayBuffer(num_shards=2)
    first = buffer.extend(steps_of([1, 0, 1]))
    last = buffer.add(steps_of([0], start=3)[0])
    assert (len(buffer), buffer.shard_lengths, buffer.write_count) == (4, [2, 2], 4)
    assert buffer[first]["n"].tolist() == [0, 1, 2] and buffer[last]["n"] == 3
    assert buffer["n"].tolist() == [buffer[n]["n"] for n in range(4)] == [1, 3, 0, 2]
    assert buffer[[[-1, last]]]["n"].tolist() == [[2, 3]]
    assert buffer.storage[last]["n"] == 3 and buffer.storage["n"].tolist() == [1, 3, 0, 2]
    assert buffer[1:3]["n"].tolist() == [3, 0] and len(buffer[:0]) == 0
    buffer[first[:2]] = steps_of([1, 0], start=8)
    assert buffer["next", "observation"].flatten().tolist() == [9.5, 3.5, 8.5, 2.5]
    for wrong in (4, last + 1, 9 * 10**12):
        with pytest.raises(IndexError):
            buffer[wrong]
    with pytest.raises(KeyError, match="Did you mean 'observation'"):
        buffer["observations"]


def test_max_size_is_shared_out():
    buffer = RemoteReplayBuffer(num_shards=3, storage=rbtool.LazyMemmapStorage(8))
    buffer.extend(numbered(0, 30))
    assert buffer.shard_lengths == [3, 3, 2]
    assert sorted(buffer["n"].tolist()) == [21, 22, *range(24, 30)]


def test_without_ids_the_end_flags_keep_an_episode_on_one_shard():
    buffer = RemoteReplayBuffer(num_shards=2)
    steps = episodes_of(3, 2, 4).exclude("collector")
    for start in range(0, 9, 2):
        buffer.extend(steps[start : start + 2])
    assert buffer["n"].tolist() == [0, 1, 2, 5, 6, 7, 8, 3, 4]


def test_a_pickled_buffer_goes_on_with_an_open_episode_that_has_no_id():
    buffer, steps = RemoteReplayBuffer(num_shards=2), episodes_of(3, 3, 3).exclude("collector")
    buffer.extend(steps[:4])
    pickle.loads(pickle.dumps(buffer)).extend(steps[4:])
    assert buffer["n"].tolist() == [0, 1, 2, 6, 7, 8, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:Shard")
def test_a_lost_shards_rows_do_not_land_inside_an_open_episode_that_has_no_id(pretend_ray):
    buffer, steps = RemoteReplayBuffer(num_shards=2), episodes_of(2, 3, 4).exclude("collector")
    buffer.extend(steps[:2])
    pretend_ray.kill(pretend_ray.actors[1])
    buffer.extend(steps[2:7])
    buffer.extend(steps[7:])
    assert buffer["n"].tolist() == list(range(9))


def test_the_samplers_own_ids_decide_even_as_text():
    sampler = rbtool.SliceSampler(slice_len=2, traj_key="line")
    buffer = RemoteReplayBuffer(num_shards=3, sampler=sampler, seed=0)
    for start in (0, 4):
        rows = numbered(start, start + 4)
        rows["line"] = ["a", "b", "c", "d"]
        buffer.extend(rows)
    assert buffer.sample(200)["n"].diff().unique().tolist() == [4]


@pytest.mark.parametrize(
    "batch",
    [
        torch.arange(6.0),
        np.arange(12).reshape(6, 2),
        (torch.arange(6), {"name": list("abcdef")}),
        torch.ones(6, dtype=torch.bfloat16),
    ],
)
def test_samples_are_of_the_kind_that_was_written(batch):
    sampler = rbtool.SamplerWithoutReplacement(shuffle=False)
    buffer = RemoteReplayBuffer(num_shards=4, sampler=sampler)
    buffer.extend(batch)
    assert repr(buffer.sample(6)) == repr(batch)


def test_the_first_write_fixes_the_fields_of_every_shard_until_it_is_emptied():
    buffer = RemoteReplayBuffer(num_shards=2)
    other = pickle.loads(pickle.dumps(buffer))
    buffer.extend(steps_of([0]))
    with pytest.raises(InputError, match="lacks 'n'"):
        other.extend(steps_of([1]).exclude("n"))
    assert buffer.shard_lengths == [1, 0]
    other.empty()
    buffer.extend(numbered(0, 2))
    assert sorted(other["n"].tolist()) == [0, 1]


def test_transforms_run_here_and_write_transforms_rule_out_handles():
    buffer = RemoteReplayBuffer(
        num_shards=2, write_transform=lambda rows: rows + 1, transform=lambda rows: rows * 2
    )
    buffer.extend(torch.tensor([3, 3]))
    assert buffer.sample(2).tolist() == buffer[:].tolist() == [8, 8]
    with pytest.raises(InputError, match="write transforms"):
        buffer.write_handle(0)


def test_a_write_transform_is_refused_while_workers_would_skip_it():
    buffer = RemoteReplayBuffer()
    handle = buffer.write_handle(0)
    buffer.append_transform(lambda rows: rows * 2)
    with pytest.raises(InputError, match="would skip"):
        buffer.append_transform(lambda rows: rows + 1, invert=True)
    handle.retire()
    buffer.append_transform(lambda rows: rows + 1, invert=True)
    assert buffer[buffer.extend(torch.tensor([3]))].tolist() == [8]


def test_a_pickled_buffer_has_the_same_rows_and_its_own_random_stream(pretend_ray):
    with RemoteTensorDictReplayBuffer(num_shards=2, generator=torch.Generator()) as buffer:
        first, second = (pickle.loads(pickle.dumps(buffer)) for _ in range(2))
        first.extend(numbered(0, 100))
        assert first.sample(20)["n"].tolist() != second.sample(20)["n"].tolist()
        first.close()
        assert_same(buffer[:], second[:])
    assert not pretend_ray.living
    with pytest.raises(RuntimeError, match="closed"):
        len(buffer)
    with pytest.raises(JobError, match="Every shard"):
        len(second)


def test_episode_ids_rise_and_are_unique_even_past_a_lost_shard(pretend_ray):
    buffer = RemoteReplayBuffer(num_shards=2)
    buffer.extend(steps_of([41]))
    first, second = buffer.write_handle(0), buffer.write_handle(1)
    reserved = [one.reserve_episode_ids(5) for one in (first, second, buffer)]
    assert reserved == [42, 47, 52]
    pretend_ray.kill(pretend_ray.actors[0])
    after = first.reserve_episode_ids(5)
    assert after >= 57 and second.reserve_episode_ids(1) == after + 5


def test_a_worker_avoids_the_ids_that_were_written_after_it_started():
    buffer = RemoteReplayBuffer(num_shards=2)
    worker = buffer.write_handle(0)
    buffer.extend(steps_of([0, 1]))
    assert worker.reserve_episode_ids(1) == 2


def test_a_write_whose_reply_is_lost_is_made_once(pretend_ray):
    buffer = RemoteReplayBuffer(num_shards=2)
    pretend_ray.after["write"] = pretend_ray.drop_reply
    index = buffer.extend(steps_of([0, 1, 0]))
    assert len(buffer) == 3 and buffer[index]["n"].tolist() == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:Shard")
@pytest.mark.parametrize(("timeouts", "lengths"), [(1, [0, 0]), (30, [None, 0])])
def test_a_silent_shard_is_lost_but_not_for_a_pause_of_the_caller(
    pretend_ray, monkeypatch, timeouts, lengths
):
    buffer, get = RemoteReplayBuffer(num_shards=2), pretend_ray.get
    calls, hours = itertools.count(), itertools.count(step=3600)

    def slow_get(pending, timeout):
        if next(calls) < timeouts:
            raise pretend_ray.exceptions.GetTimeoutError
        return get(pending)

    monkeypatch.setattr(pretend_ray, "get", slow_get)
    clock = SimpleNamespace(monotonic=hours.__next__)
    monkeypatch.setattr("rbtool.distributed.actors.time", clock)
    assert buffer.shard_lengths == lengths


def test_a_lost_shard_costs_its_rows_and_one_warning(pretend_ray):
    buffer = RemoteReplayBuffer(num_shards=3, sampler=rbtool.PrioritizedSampler(), seed=0)
    index, worker = buffer.extend(steps_of([0, 1, 2, 2])), buffer.write_handle(0)
    pretend_ray.after["write"] = pretend_ray.die_unheard
    worker.write(arrays([0, 1], ends=[1], start=4))
    with pytest.warns(UserWarning, match="Shard 0 .* lost") as warned:
        buffer.update_priority(index, 1.0)
        buffer.extend(steps_of([0], start=6))
        assert_drawn_as(buffer.sample(6000)["n"], [0, 1, 1, 1, 1, 1, 1])
    assert len(warned) == 1
    assert (buffer.shard_lengths, worker.retire()) == ([None, 4, 2], StepTally(2, 1))
    with pytest.raises(IndexError, match="shard 0, which is lost"):
        buffer[index]


@pytest.mark.filterwarnings("ignore:Shard")
def test_a_pass_goes_on_without_a_lost_shard(pretend_ray):
    sampler = rbtool.SamplerWithoutReplacement(shuffle=False)
    buffer = RemoteReplayBuffer(num_shards=2, sampler=sampler, batch_size=2)
    buffer.extend(numbered(0, 10))
    assert buffer.sample()["n"].tolist() == [0, 1]
    pretend_ray.kill(pretend_ray.actors[1])
    assert [batch["n"].tolist() for batch in buffer] == [[2, 4], [6, 8]]


@pytest.mark.filterwarnings("ignore:Shard")
def test_a_write_that_was_drained_before_its_shard_died_is_not_drained_again(pretend_ray):
    buffer, taken = RemoteReplayBuffer(num_shards=2), []
    drain, worker = buffer.drain(next_episode_id=5), buffer.write_handle(0)

    def drain_and_die(actor):
        taken.append(drain.take())
        pretend_ray.die_unheard(actor)

    pretend_ray.after["write"] = drain_and_die
    worker.write(arrays([6, 6]))
    worker.write(arrays([6, 7], ends=[0], start=2))
    assert [steps["n",].tolist() for steps in (*taken, drain.take())] == [[0, 1], [2, 3]]


def test_an_episode_moves_only_when_its_shard_is_lost_and_survivors_share_the_load():
    episodes = np.arange(600)
    before, lost = shard_of(episodes, 4, ()), set()
    for shard, loads in ((2, [200, 200, 0, 200]), (0, None), (3, [0, 600])):
        lost.add(shard)
        after = shard_of(episodes, 4, lost)
        assert ((after != before) == (before == shard)).all() and not lost & set(after)
        assert loads in (None, np.bincount(after).tolist())
        before = after


def test_a_retired_writer_is_counted_and_refused():
    buffer = RemoteReplayBuffer(num_shards=3)
    handle = buffer.write_handle(0)
    worker = pickle.loads(pickle.dumps(handle))
    worker.write(arrays([0, 1, 2], ends=[0]))
    worker.write(arrays([1, 1, 3], ends=[1]))
    assert handle.retire() == StepTally(6, 2)
    with pytest.raises(JobError, match="retired"):
        worker.write(arrays([2]))
    assert len(buffer) == 6 and buffer.write_handle(0).retire() == StepTally(0, 0)


def test_one_shard_may_keep_the_top_rows(tmp_path):
    parts = {"storage": rbtool.LazyTensorStorage(3), "writer": rbtool.MaxValueWriter("n")}
    buffer = RemoteReplayBuffer(**parts)
    buffer.extend(numbered(0, 6)[[1, 5, 3]])
    buffer.dumps(tmp_path)
    buffer = RemoteReplayBuffer.load(tmp_path)
    assert [buffer.add(numbered(n, n + 1)[0]) for n in (2, 0)] == [0, -1]
    assert sorted(buffer["n"].tolist()) == [2, 3, 5]


class OwnSampler(rbtool.RandomSampler):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"storage": rbtool.ListStorage()}, "ListStorage cannot be sharded"),
        (lambda: {"storage": rbtool.TensorStorage(torch.ones(4))}, "TensorStorage cannot"),
        (lambda: {"storage": rbtool.LazyTensorStorage(1)}, "max_size is 1"),
        (lambda: {"sampler": OwnSampler()}, "OwnSampler cannot be sharded"),
        (lambda: {"sampler": rbtool.ReplayBuffer().sampler}, "already serves"),
        (lambda: {"writer": rbtool.MaxValueWriter()}, "top rows overall"),
        (
            lambda: {
                "sampler": rbtool.PrioritizedSampler(5),
                "storage": rbtool.LazyTensorStorage(6),
            },
            "max_capacity is 5",
        ),
        (lambda: {"gamma": 0.9}, "n_step"),
        (lambda: {"num_shards": 0}, "num_shards"),
        (lambda: {"remote_configs": [{}]}, "lists 1 for 2 shards"),
        (lambda: {"remote_configs": {"num_cpus": "one"}}, "remote_configs.num_cpus must be"),
        (lambda: {"remote_configs": {"max_restarts": 1}}, "max_restarts"),
    ],
)
def test_what_cannot_work_is_refused_before_ray_starts(pretend_ray, options, reason):
    with pytest.raises(InputError, match=reason):
        RemoteReplayBuffer(**{"num_shards": 2} | options())
    assert not pretend_ray.addresses


def test_shards_that_fit_this_machine_only_one_at_a_time_are_refused(pretend_ray, monkeypatch):
    monkeypatch.setattr("rbtool.distributed.cluster.is_own_instance", lambda ray: True)
    pretend_ray.cluster_resources = lambda: {"CPU": 2}
    with pytest.raises(InputError, match="3 CPU over all shards, and this machine has 2"):
        RemoteReplayBuffer(num_shards=3, remote_configs={"num_cpus": 1})
    assert not pretend_ray.actors


def test_a_sampler_that_cannot_divide_a_sample_is_refused(monkeypatch):
    monkeypatch.delattr(rbtool.RandomSampler, "mass")
    with pytest.raises(InputError, match="has no `mass`"):
        RemoteReplayBuffer(num_shards=2)
