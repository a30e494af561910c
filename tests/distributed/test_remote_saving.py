"""The shards save as one ordinary buffer."""

import numpy as np
import pytest
import torch

import rbtool
from rbtool import InputError, RemoteReplayBuffer, ReplayBuffer
from rbtool.data.disk.manifest import read_manifest
from tests.helpers import assert_same, episodes_of, numbered, steps_of

pytestmark = pytest.mark.usefixtures("pretend_ray")

SAMPLERS = {
    "random": rbtool.RandomSampler,
    "passes": rbtool.SamplerWithoutReplacement,
    "prioritized": lambda: rbtool.PrioritizedSampler(beta_end=1, beta_steps=9),
    "slices": lambda: rbtool.SliceSampler(slice_len=2),
    "slice passes": lambda: rbtool.SliceSamplerWithoutReplacement(slice_len=2),
    "prioritized slices": lambda: rbtool.PrioritizedSliceSampler(slice_len=2),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr("rbtool.data.dataset.CHUNK_BYTES", 100)


def saved_numbers(path):
    return rbtool.load_dataset(path)["n"].tolist()


def priorities_by_number(buffer):
    state = buffer.state_dict()
    pairs = state["rows"]["n",].tolist(), state["sampler"]["state"]["rows.priority"].tolist()
    return dict(zip(*pairs, strict=True))


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
def test_a_loaded_buffer_gives_the_same_next_samples(tmp_path, sampler):
    buffer = RemoteReplayBuffer(num_shards=3, sampler=sampler(), batch_size=4, n_step=2, seed=0)
    steps = episodes_of(5, 3, 4, 2, 6, 3, 3)
    buffer.update_priority(buffer.extend(steps), steps["n"] + 1.0)
    buffer.sample()
    buffer.dumps(tmp_path)
    assert_same(ReplayBuffer.load(tmp_path)[:], steps)
    twins = RemoteReplayBuffer.load(tmp_path), RemoteReplayBuffer.load(tmp_path, seed=5)
    twins[1].load_state_dict(buffer.state_dict())
    for _ in range(8):
        batch = buffer.sample().exclude("write_id")
        for twin in twins:
            assert_same(twin.sample().exclude("write_id"), batch)


def test_priorities_follow_their_rows_between_wrapped_local_and_sharded_buffers(tmp_path):
    parts = {"storage": rbtool.LazyTensorStorage(6), "sampler": rbtool.PrioritizedSampler()}
    local = ReplayBuffer(**parts)
    local.extend(steps_of(np.arange(8) % 2).set("td_error", torch.arange(8.0)))
    local.dumps(tmp_path / "local")
    remote = RemoteReplayBuffer.load(tmp_path / "local", num_shards=2)
    late = remote.sample(30)
    remote.loads(tmp_path / "local")
    remote.update_priority(late, torch.full([30], 99.0))
    remote.extend(steps_of([1], start=8))
    assert priorities_by_number(remote) == {2: 2, 4: 4, 5: 5, 6: 6, 7: 7, 8: 7}
    remote.dumps(tmp_path / "remote")
    assert priorities_by_number(ReplayBuffer.load(tmp_path / "remote")) == (
        priorities_by_number(remote)
    )


def test_a_pass_goes_on_in_a_local_buffer_and_back(tmp_path):
    parts = {"storage": rbtool.LazyTensorStorage(9), "sampler": SAMPLERS["passes"]()}
    buffer = RemoteReplayBuffer(num_shards=3, **parts, batch_size=3, seed=0)
    buffer.extend(numbered(0, 14))
    seen = []
    for kind in (ReplayBuffer, RemoteReplayBuffer, ReplayBuffer):
        seen += buffer.sample()["n"].tolist()
        buffer.dumps(tmp_path)
        buffer = kind.load(tmp_path)
    assert sorted(seen) == list(range(5, 14))


def test_saving_again_adds_the_new_rows_while_the_live_ones_are_one_range(tmp_path):
    def save(ids, start):
        buffer.extend(steps_of(ids, start=start))
        buffer.dumps(tmp_path)
        manifest = read_manifest(tmp_path)
        return manifest.generation, manifest.live, saved_numbers(tmp_path)

    buffer = RemoteReplayBuffer(num_shards=2, storage=rbtool.LazyTensorStorage(6))
    assert save([0, 1, 1], 0) == (1, range(3), [0, 1, 2])
    assert save([1, 0], 3) == (1, range(5), [0, 1, 2, 3, 4])
    buffer = RemoteReplayBuffer.load(tmp_path)
    assert save([0, 0, 1], 5) == (1, range(2, 8), [2, 3, 4, 5, 6, 7])
    assert save([0], 8) == (2, range(6), [2, 3, 5, 6, 7, 8])
    buffer[0] = steps_of([0], start=20)[0]
    assert save([1], 9) == (3, range(6), [3, 5, 20, 7, 8, 9])


@pytest.mark.parametrize("moment", ["begin_save", "save_rows"])
def test_a_save_is_of_one_moment_though_writers_overwrite_its_rows(tmp_path, pretend_ray, moment):
    buffer = RemoteReplayBuffer(storage=rbtool.LazyTensorStorage(20))
    buffer.extend(numbered(0, 20))
    for start in (20, 60):
        buffer.dumps(tmp_path)
        buffer.extend(numbered(start, start + 10))
        later = numbered(start + 10, start + 40)
        pretend_ray.after[moment] = lambda _, later=later: buffer.extend(later)
        buffer.dumps(tmp_path)
        assert saved_numbers(tmp_path) == list(range(start - 10, start + 10))


@pytest.mark.filterwarnings("ignore:Shard")
def test_a_shard_lost_in_a_save_or_a_load_leaves_whole_results(tmp_path, pretend_ray):
    buffer = RemoteReplayBuffer(num_shards=3)
    buffer.extend(numbered(0, 30))
    pretend_ray.after["save_rows"] = pretend_ray.kill
    buffer.dumps(tmp_path)
    survivors = [number for number in range(30) if number % 3]
    assert saved_numbers(tmp_path) == survivors
    pretend_ray.after["load_rows"] = pretend_ray.kill
    buffer.loads(tmp_path)
    assert buffer["n"].tolist() == survivors


def test_a_failed_save_or_load_leaves_what_was_there(tmp_path, pretend_ray):
    def fail(actor):
        raise OSError("No space left")

    buffer = RemoteReplayBuffer(num_shards=2, seed=0)
    buffer.extend(numbered(0, 10))
    buffer.dumps(tmp_path)
    buffer.extend(numbered(10, 20))
    for request, call in {"save_rows": buffer.dumps, "load_rows": buffer.loads}.items():
        pretend_ray.after[request] = fail
        with pytest.raises(OSError):
            call(tmp_path)
        assert saved_numbers(tmp_path) == list(range(10)) and len(buffer) == 20
    buffer.dumps(tmp_path)
    assert saved_numbers(tmp_path) == list(range(20))


def test_episodes_without_ids_stay_apart_in_a_save(tmp_path):
    buffer, steps = RemoteReplayBuffer(num_shards=2), episodes_of(3, 2, 4).exclude("collector")
    for rows in (steps[:7], steps[7:]):
        buffer.extend(rows)
        buffer.dumps(tmp_path)
        buffer.loads(tmp_path)
    assert_same(ReplayBuffer.load(tmp_path)[:], steps)
    assert buffer.shard_lengths == [7, 2]


def test_compressed_shards_save_compressed_frames(tmp_path):
    pytest.importorskip("zstandard")
    steps = episodes_of(4, 3)
    for key in ("observation", ("next", "observation")):
        steps[key] = (steps[key] * 2).to(torch.uint8).expand(-1, 10_000)
    buffer = RemoteReplayBuffer(num_shards=2, storage=rbtool.CompressedStorage(10))
    assert_same(buffer[buffer.extend(steps)], steps)
    buffer.dumps(tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 20_000
    assert_same(RemoteReplayBuffer.load(tmp_path)[:], steps)


def test_an_empty_save_loads_and_one_that_does_not_fit_warns_or_is_refused(tmp_path):
    buffer = RemoteReplayBuffer(num_shards=2, storage=rbtool.LazyTensorStorage(4))
    buffer.dumps(tmp_path)
    assert len(RemoteReplayBuffer.load(tmp_path)) == len(ReplayBuffer.load(tmp_path)) == 0
    local = ReplayBuffer()
    local.extend(steps_of([0, 0, 0, 1]))
    local.dumps(tmp_path)
    assert_same(RemoteReplayBuffer.load(tmp_path)[:], steps_of([0, 0, 0, 1]))
    with pytest.warns(UserWarning, match="hold 3 of the 4 rows"):
        buffer.loads(tmp_path)
    assert buffer.reserve_episode_ids(1) == 2
    local.add(numbered(0, 1)[0])
    local.dumps(tmp_path)
    with pytest.raises(InputError, match="differ in shape"):
        buffer.loads(tmp_path)


def test_priorities_that_the_sampler_cannot_keep_get_a_warning(tmp_path):
    source = ReplayBuffer(storage=rbtool.LazyTensorStorage(), sampler=rbtool.PrioritizedSampler())
    source.extend(numbered(0, 4))
    source.dumps(tmp_path)
    with pytest.warns(UserWarning, match="priorities were not loaded, since a RandomSampler"):
        assert len(RemoteReplayBuffer.load(tmp_path, sampler=rbtool.RandomSampler())) == 4


def test_a_commands_data_is_replaced_only_by_its_own_buffer_or_when_asked(cli):
    cli.ok("collect collector.total_frames=10 out=d")
    RemoteReplayBuffer.load("d", num_shards=2).dumps("d")
    other = RemoteReplayBuffer(num_shards=2)
    other.extend(numbered(0, 4))
    with pytest.raises(InputError, match="overwrite=True"):
        other.dumps("d")
    assert len(rbtool.load_dataset("d")) == 10
    other.dumps("d", overwrite=True)
    assert saved_numbers("d") == [0, 1, 2, 3]


def test_a_damaged_save_is_named(tmp_path):
    source = ReplayBuffer(storage=rbtool.LazyTensorStorage(), seed=0)
    source.extend(numbered(0, 4))
    source.sampler.state_dict = lambda: {"rng": "no state"}
    source.dumps(tmp_path / "broken")
    with pytest.raises(InputError, match=r"broken is damaged: .*random state"):
        RemoteReplayBuffer.load(tmp_path / "broken")
