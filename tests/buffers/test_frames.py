"""Observations that are stored once, or compressed, against the plain storage."""

import contextlib
import copy
import io
import json
import pickle
import sys
import tracemalloc
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

import rbtool
from rbtool import CompressedStorage, InputError, LazyMemmapStorage, LazyTensorStorage, ReplayBuffer
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.frames import Framing
from rbtool.data.metadata import Metadata
from tests.buffers.combinations import SAMPLERS

zstandard = pytest.importorskip("zstandard")

plain = partial(LazyTensorStorage, store_once=False)
COMPACT = {"tensor": LazyTensorStorage, "memmap": LazyMemmapStorage, "zstd": CompressedStorage}
compact = pytest.mark.parametrize("storage", COMPACT.values(), ids=COMPACT)
FRAME = 64 * 64


def picture(episode, time):
    frame = np.zeros((64, 64), np.uint8)
    frame[0, :16] = np.array([episode, time]).view(np.uint8)
    return frame


def play(count, start=0, envs=3, length=7):
    """Interleaved environments, whose episodes end in turn by termination and truncation."""
    rows = np.arange(start, start + count)
    turn, env = np.divmod(rows, envs)
    episode, time = turn // length * envs + env, turn % length
    done = torch.tensor(time == length - 1)[:, None]
    terminated = done & torch.tensor(episode % 2 == 0)[:, None]
    return TensorDict(
        {
            "observation": np.stack([*map(picture, episode, time)]),
            "n": rows,
            "collector": {"traj_ids": episode},
            "next": {
                "observation": np.stack([*map(picture, episode, time + 1)]),
                "reward": torch.tensor(rows, dtype=torch.float32)[:, None],
                "terminated": terminated,
                "truncated": done & ~terminated,
                "done": done,
            },
        },
        [count],
    )


def assert_same(found, expected):
    assert set(found.keys(True, True)) == set(expected.keys(True, True))
    for key, rows in expected.items(True, True):
        assert found[key].dtype == rows.dtype and torch.equal(found[key], rows), key


def frames_in(folder):
    frames = SavedBuffer(folder).manifest.columns[0].frames
    return (frames.ends or frames.data).rows


def size_of(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize(("storage", "sampler"), list(zip(cycle(COMPACT.values()), SAMPLERS)))
@pytest.mark.parametrize("options", [{}, {"frame_stack": 4, "n_step": 3}], ids=["single", "stacks"])
@pytest.mark.slow
def test_samples_equal_the_plain_storages(storage, sampler, options, tmp_path):
    buffers = [
        ReplayBuffer(storage=kind(50), sampler=SAMPLERS[sampler](), batch_size=4, seed=0, **options)
        for kind in (storage, plain)
    ]
    for start in range(0, 120, 20):
        for buffer in buffers:
            buffer.extend(play(20, start))
        assert_same(*(buffer.sample() for buffer in buffers))
        buffers[0].dumps(tmp_path)
        if start % 60 == 0:
            buffers[0] = ReplayBuffer.load(tmp_path)
        assert_same(*(buffer.sample() for buffer in buffers))
    assert buffers[0].storage.columns.frames and not buffers[1].storage.columns.frames


@compact
def test_a_truncated_episode_keeps_its_final_observation(storage):
    buffer = ReplayBuffer(
        storage=storage(), sampler=rbtool.SamplerWithoutReplacement(shuffle=False)
    )
    buffer.extend(play(4, envs=1, length=2))
    assert np.array_equal(buffer[1]["next", "observation"], picture(0, 2))
    assert np.array_equal(buffer[2]["observation"], picture(1, 0))


@compact
@settings(max_examples=10, deadline=None)
@given(
    size=st.sampled_from([1, 5, None]),
    writes=st.lists(
        st.tuples(st.integers(-9, 4), st.lists(st.integers(0, 30), min_size=2, max_size=12)),
        max_size=30,
    ),
)
def test_any_writes_and_assignments_read_back(storage, size, writes):
    """Frames repeat, and follow no episodes."""
    ours, theirs = ReplayBuffer(storage=storage(size)), ReplayBuffer(storage=plain(size))
    for slot, names in writes:
        frames = torch.tensor(np.stack([picture(name, 0) for name in names]))
        rows = TensorDict({"observation": frames[1:], "next": {"observation": frames[:-1]}})
        rows.batch_size = [len(names) - 1]
        for buffer in (ours, theirs):
            if 0 <= slot < len(buffer):
                buffer[slot] = rows[0]
            else:
                buffer.extend(rows)
        assert_same(ours[:], theirs[:])


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
def test_a_ring_holds_about_one_frame_a_step_however_long_it_runs(storage):
    buffer = ReplayBuffer(storage=storage(600))
    for rows in play(3000, length=100).split(10):
        buffer.extend(rows)
    assert FRAME < buffer.storage.row_bytes() < 1.1 * FRAME


def test_compressed_frames_keep_no_spare_memory():
    buffer, rows = ReplayBuffer(storage=CompressedStorage(2000)), play(2000)
    tracemalloc.start()
    buffer.extend(rows)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2000 * 400


@compact
@pytest.mark.slow
def test_saves_hold_each_frame_once_also_across_commits(storage, tmp_path):
    buffer = ReplayBuffer(storage=storage())
    for start in range(0, 42, 6):
        buffer.extend(play(6, start))
        buffer.dumps(tmp_path)
    assert SavedBuffer(tmp_path).manifest.sequence == 7
    dictionary = storage is CompressedStorage
    assert frames_in(tmp_path) == 42 + 6 + dictionary  # Six episodes, each with a final frame.
    assert SavedBuffer(tmp_path).damage() == []
    assert_same(rbtool.load_dataset(tmp_path)[:], play(42))


def test_numpy_and_zstd_alone_read_a_save(tmp_path):
    for name, storage in (("once", LazyTensorStorage), ("zstd", CompressedStorage)):
        buffer = ReplayBuffer(storage=storage())
        buffer.extend(play(9))
        buffer.dumps(folder := tmp_path / name)
        column = json.loads((folder / "manifest.json").read_text())["columns"][0]
        numbers = np.load(folder / column["data"]["file"])
        frames = np.load(folder / column["frames"]["data"]["file"])
        if name == "zstd":
            first, *_ = cells = np.split(frames, np.load(folder / column["frames"]["ends"]["file"]))
            sample = zstandard.ZstdCompressionDict(zstandard.decompress(first))
            decode = zstandard.ZstdDecompressor(sample).decompress
            frames = np.frombuffer(b"".join(map(decode, cells[:-1])), np.uint8).reshape(-1, 64, 64)
        assert np.array_equal(frames[numbers], play(9)["observation"])


def through_state_dict(buffer):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    twin = ReplayBuffer(storage=plain(60))
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return twin, file.tell()


def through_pickle(buffer):
    return copy.deepcopy(pickle.loads(content := pickle.dumps(buffer))), len(content)


@compact
@pytest.mark.parametrize("through", [through_state_dict, through_pickle])
def test_copies_stay_compact_and_independent(storage, through):
    buffer = ReplayBuffer(storage=storage(60))
    buffer.extend(play(100))
    twin, size = through(buffer)
    assert size < 60 * FRAME * (0.1 if storage is CompressedStorage else 1.3)
    before = buffer[:]
    buffer.extend(play(200, 100))
    assert_same(twin[:], before)
    twin.extend(play(200, 100))
    assert_same(twin[:], buffer[:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_compression_keeps_the_bits_of_any_large_field(dtype, tmp_path):
    values = torch.tensor([0.0, -0.0, torch.nan, 1.5]).repeat(100, 1).T.to(dtype)
    buffer = ReplayBuffer(storage=CompressedStorage(compression_level=9))
    buffer.extend({"depth": values, "name": ["a", "b", "c", "d"]})
    buffer.dumps(tmp_path)
    loaded = ReplayBuffer.load(tmp_path)
    assert loaded.storage.options() == {"max_size": None, "compression_level": 9}
    assert SavedBuffer(tmp_path).manifest.columns[0].encoding == "zstd"
    for one in (buffer, loaded):
        assert torch.equal(one["depth"].view(torch.uint8), values.contiguous().view(torch.uint8))


def test_small_observations_are_stored_once_only_when_asked():
    rows = play(30).apply(lambda rows: rows[:, 0] if rows.ndim == 3 else rows)
    sizes = []
    for store_once in (None, True):
        buffer = ReplayBuffer(storage=LazyTensorStorage(store_once=store_once))
        buffer.extend(rows)
        assert_same(buffer[:], rows)
        sizes.append(buffer.storage.row_bytes())
    assert sizes == [2 * 64 + 23, 36 * 64 // 30 + 16 + 23]


def test_a_save_takes_the_storages_encoding(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    buffer.extend(play(30))
    buffer.dumps(tmp_path)
    for storage, encoding in ((CompressedStorage(), "zstd"), (plain(), "plain")):
        ReplayBuffer.load(tmp_path, storage=storage).dumps(tmp_path)
        assert SavedBuffer(tmp_path).manifest.columns[0].encoding == encoding
        assert_same(ReplayBuffer.load(tmp_path)[:], play(30))


def test_converting_keeps_the_compression(tmp_path):
    buffer = ReplayBuffer(storage=CompressedStorage())
    buffer.extend(play(70, envs=1))
    buffer.dumps(tmp_path / "a")
    rbtool.convert(tmp_path / "a", tmp_path / "b")
    assert size_of(tmp_path / "b") < 7 * FRAME
    for loaded in (rbtool.load_dataset(tmp_path / "b"), ReplayBuffer.load(tmp_path / "b")):
        assert type(loaded.storage) is CompressedStorage and loaded.storage.columns.borrowed
        assert_same(loaded[:], play(70, envs=1))


def test_converting_compresses_when_asked(tmp_path):
    buffer = ReplayBuffer(storage=plain())
    buffer.extend(play(70, envs=1))
    buffer.dumps(tmp_path / "a")
    for compress, storage in ((False, LazyTensorStorage), (True, CompressedStorage)):
        rbtool.convert(tmp_path / "a", tmp_path / "b", compress=compress, overwrite=True)
        assert type(ReplayBuffer.load(tmp_path / "b").storage) is storage
    with pytest.raises(InputError, match="not d4rl"):
        rbtool.convert(tmp_path / "a", tmp_path / "c.hdf5", to="d4rl", compress=True)


@compact
def test_the_other_byte_order_is_saved_by_value(storage, tmp_path):
    frames = np.arange(50_000).reshape(10, 5000)
    for order in "<>":
        buffer = ReplayBuffer(storage=storage())
        typed = frames.astype(f"{order}u2")
        buffer.extend({"observation": typed[:-1], "next": {"observation": typed[1:]}})
        buffer.dumps(tmp_path)
        assert np.array_equal(ReplayBuffer.load(tmp_path)["observation"], frames[:-1])


def test_a_successor_of_another_dtype_is_compressed_apart():
    rows = play(30)
    rows["next", "observation"] = rows["next", "observation"].float()
    buffers = [ReplayBuffer(storage=s(), frame_stack=2, seed=0) for s in (CompressedStorage, plain)]
    for buffer in buffers:
        buffer.extend(rows)
    assert buffers[0].storage.row_bytes() < 400
    assert_same(*(buffer.sample(8) for buffer in buffers))


def test_relabelling_rows_keeps_their_frames_shared():
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    buffer.extend(play(60))
    before = buffer.storage.row_bytes()
    for slot in np.random.default_rng(0).permutation(60):
        buffer[slot] = buffer[slot].set(("next", "reward"), torch.zeros(1))
    assert buffer.storage.row_bytes() == before and not buffer["next", "reward"].any()


def test_no_damage_to_the_dictionary_goes_unnoticed(tmp_path):
    buffer = ReplayBuffer(storage=CompressedStorage())
    buffer.extend(rows := play(3))
    buffer.dumps(tmp_path)
    log = SavedBuffer(tmp_path).manifest.columns[0].frames
    content = (file := tmp_path / log.data.file).read_bytes()
    for place in range(np.load(tmp_path / log.ends.file)[0]):
        damaged = bytearray(content)
        damaged[log.data.offset + place] ^= 4
        file.write_bytes(damaged)
        with contextlib.suppress(InputError):
            assert_same(ReplayBuffer.load(tmp_path)[:], rows)


@pytest.mark.parametrize("file", ["g1-c0.npy", "g1-c0-frames.npy", "g1-c0-frames-ends.npy"])
def test_damaged_frames_are_named(file, tmp_path):
    buffer = ReplayBuffer(storage=CompressedStorage())
    buffer.extend(play(30))
    buffer.dumps(tmp_path)
    content = (tmp_path / file).read_bytes()
    (tmp_path / file).write_bytes(content[:-80] + b"\x7f" * 80)
    assert file in SavedBuffer(tmp_path).damage()[0]
    with pytest.raises(InputError, match="damaged"):
        ReplayBuffer.load(tmp_path)[:]


def test_sharing_spreads_out_frames_unless_they_were_asked_for():
    buffers = [ReplayBuffer(storage=kind(20)) for kind in (LazyTensorStorage, CompressedStorage)]
    for buffer in buffers:
        buffer.extend(play(20))
    assert_same(buffers[0].share_memory()[:], play(20))
    with pytest.raises(InputError, match="cannot be shared: its frames"):
        buffers[1].share_memory()


@pytest.mark.gpu
@compact
def test_frames_come_from_and_go_to_a_gpu(storage, tmp_path):
    options = {"frame_stack": 4, "n_step": 2, "seed": 0, "batch_size": 8}
    ours = ReplayBuffer(storage=storage(50, device="cuda"), **options)
    theirs = ReplayBuffer(storage=plain(50), **options)
    for start in (0, 40):
        ours.extend(play(40, start).cuda())
        theirs.extend(play(40, start))
    ours.dumps(tmp_path)
    ours.loads(tmp_path)
    sample = ours.sample()
    assert sample["observation"].is_cuda
    assert_same(sample.cpu(), theirs.sample())


def test_bad_options_are_refused(monkeypatch):
    for storage in (CompressedStorage(5), LazyTensorStorage(5, store_once=True)):
        with pytest.raises(InputError, match="storing each observation once"):
            ReplayBuffer(storage=storage, writer=rbtool.MaxValueWriter())
    with pytest.raises(InputError, match="compression_level must be a whole number from 1 to 22"):
        CompressedStorage(compression_level=23)
    with pytest.raises(InputError, match="store_once must be"):
        LazyMemmapStorage(store_once="yes")
    with pytest.raises(InputError, match="not on meta"):
        ReplayBuffer(storage=LazyTensorStorage(store_once=True, device="meta")).extend(play(2))
    monkeypatch.setitem(sys.modules, "zstandard", None)
    with pytest.raises(InputError, match=r'pip install "\.\[zstd\]"'):
        CompressedStorage()


def test_a_compressed_save_may_begin_with_an_empty_chunk(tmp_path):
    chunks = [{("observation",): np.ones((count, 99))} for count in (0, 2)]
    with FolderWriter(tmp_path) as folder:
        folder.commit(chunks, metadata=Metadata(), framing=Framing(store_once=True, level=3))
    assert SavedBuffer(tmp_path).columns["observation",][:].tolist() == [[1] * 99] * 2
