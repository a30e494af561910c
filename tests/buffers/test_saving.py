import json
import os
import pickle
import shutil

import numpy as np
import pytest

from rbtool import InputError, LazyMemmapStorage, LazyTensorStorage, RandomSampler, ReplayBuffer
from rbtool.buffers.storages.columns import Columns
from tests.fuzzing.test_refusals import forge
from tests.helpers import assert_same, numbered


def filled(max_size, count, **options):
    buffer = ReplayBuffer(storage=LazyTensorStorage(max_size), batch_size=8, seed=0, **options)
    buffer.extend(numbered(0, count))
    return buffer


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def test_a_wrapped_ring_saves_only_its_new_rows(tmp_path):
    buffer = filled(10, 14)
    history = []
    for start in (14, 20, 26, 32):
        buffer.dumps(tmp_path)
        assert_same(ReplayBuffer.load(tmp_path)[:], buffer[:])
        history.append((manifest(tmp_path)["generation"], manifest(tmp_path)["live"]))
        buffer.extend(numbered(start, start + 6))
    # The third save would have left more dead rows than live ones.
    assert history == [(1, [0, 10]), (1, [6, 16]), (2, [0, 10]), (2, [6, 16])]


def test_a_loaded_buffer_adds_to_its_own_save(tmp_path):
    filled(None, 5).dumps(tmp_path)
    loaded = ReplayBuffer.load(tmp_path)
    loaded.extend(numbered(5, 9))
    assert len(ReplayBuffer.load(tmp_path)) == 5
    loaded.dumps(tmp_path)
    assert manifest(tmp_path)["generation"] == 1
    assert ReplayBuffer.load(tmp_path)["n"].tolist() == list(range(9))


@pytest.mark.parametrize("change", ["assign", "empty", "another buffer's save"])
def test_any_other_change_writes_a_new_generation(tmp_path, change):
    buffer = filled(10, 5)
    buffer.dumps(tmp_path)
    if change == "assign":
        buffer[1] = numbered(50, 51)[0]
    elif change == "empty":
        buffer.empty()
    else:
        filled(10, 3).dumps(tmp_path)
    buffer.extend(numbered(5, 7))
    buffer.dumps(tmp_path)
    assert_same(ReplayBuffer.load(tmp_path)[:], buffer[:])


def test_loading_maps_the_save_and_changes_nothing_in_it(tmp_path):
    filled(10, 14).dumps(tmp_path)
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.iterdir()}
    loaded = ReplayBuffer.load(tmp_path)
    assert not any(rows.flags.writeable for rows in loaded.storage.columns.arrays.values())
    loaded.sample()["n"].zero_()
    loaded.add(numbered(14, 15)[0])
    assert sorted(loaded["n"].tolist()) == list(range(5, 15))
    assert {p: (p.read_bytes(), p.stat().st_mtime_ns) for p in tmp_path.iterdir()} == before


def test_rows_load_into_another_capacity_oldest_first(tmp_path):
    filled(4, 6).dumps(tmp_path)
    larger = ReplayBuffer(storage=LazyMemmapStorage(5))
    larger.loads(tmp_path)
    larger.extend(numbered(6, 8))
    assert sorted(larger["n"].tolist()) == [3, 4, 5, 6, 7]
    smaller = ReplayBuffer(storage=LazyTensorStorage(3))
    with pytest.warns(UserWarning, match="3 of the 4"):
        smaller.loads(tmp_path)
    assert sorted(smaller["n"].tolist()) == [3, 4, 5]


def test_an_empty_buffer_saves_and_loads(tmp_path):
    ReplayBuffer(storage=LazyTensorStorage(4)).dumps(tmp_path)
    loaded = ReplayBuffer.load(tmp_path)
    assert (len(loaded), loaded.storage.max_size) == (0, 4)


class EverySecond(RandomSampler):
    def sample(self, storage, batch_size):
        return np.arange(batch_size) * 2 % len(storage), {}


def test_a_custom_part_is_passed_in_and_never_imported(tmp_path):
    filled(20, 20, sampler=EverySecond()).dumps(tmp_path)
    with pytest.raises(InputError, match=r"EverySecond, which is not built in.*sampler="):
        ReplayBuffer.load(tmp_path)
    assert ReplayBuffer.load(tmp_path, sampler=EverySecond()).sample(3)["n"].tolist() == [0, 2, 4]


@pytest.mark.parametrize("name", ["Sampler", "PassSampler", "LazyTensorStorage", "InputError"])
def test_a_save_can_name_only_a_built_in_part_of_the_right_role(tmp_path, name):
    filled(5, 5).dumps(tmp_path)
    forge(tmp_path, "buffer.parts.sampler.type", name)
    with pytest.raises(InputError, match=f"sampler {name}, which is not built in"):
        ReplayBuffer.load(tmp_path)


def test_saving_one_part_never_deletes_a_whole_buffer(tmp_path):
    buffer = filled(10, 5)
    buffer.dumps(tmp_path)
    for part in (buffer.storage, buffer.writer, buffer.sampler):
        with pytest.raises(InputError, match="would delete"):
            part.dumps(tmp_path)
        part.dumps(tmp_path / part.role)
        part.loads(tmp_path / part.role)
    assert len(ReplayBuffer.load(tmp_path)) == len(buffer) == 5


@pytest.mark.parametrize(
    "copying",
    [
        lambda buffer, folder: buffer.dumps(folder / "copy"),
        lambda buffer, folder: buffer.extend(numbered(0, 1)),
        lambda buffer, folder: buffer.state_dict(),
        lambda buffer, folder: pickle.dumps(buffer),
    ],
)
def test_damaged_rows_are_never_copied_under_fresh_checksums(tmp_path, copying):
    filled(10, 5).dumps(tmp_path)
    column = tmp_path / "g1-c0.npy"
    column.write_bytes(column.read_bytes()[:-1] + b"\x01")
    with pytest.raises(InputError, match=r"g1-c0\.npy is damaged"):
        copying(ReplayBuffer.load(tmp_path), tmp_path)


def test_saving_again_mends_a_lost_file_and_leaves_a_linked_copy_alone(tmp_path):
    buffer, first, linked = filled(10, 5), tmp_path / "first", tmp_path / "linked"
    buffer.dumps(first)
    (first / "g1-c0.npy").unlink()
    buffer.dumps(first)
    shutil.copytree(first, linked, copy_function=os.link)
    before = (linked / "g2-c0.npy").read_bytes()
    buffer.extend(numbered(5, 7))
    buffer.dumps(first)
    assert (len(ReplayBuffer.load(first)), (linked / "g2-c0.npy").read_bytes()) == (7, before)


@pytest.mark.parametrize("write", ["extend", "assign"])
def test_ctrl_c_inside_a_write_tears_no_row(monkeypatch, write):
    buffer, real = filled(4, 4), Columns.write

    def interrupted(columns, slots, rows):
        monkeypatch.setattr(Columns, "write", real)
        columns.arrays["n",][slots] = rows["n",]
        raise KeyboardInterrupt

    monkeypatch.setattr(Columns, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        buffer.extend(numbered(4, 6)) if write == "extend" else buffer.__setitem__(
            [0, 1], numbered(4, 6)
        )
    assert buffer["n"].tolist() == buffer["next", "x"][:, 0].tolist() == [4, 5, 2, 3]


def test_episode_ids_stay_unique_across_buffers_and_saves(tmp_path):
    buffer = filled(10, 1)
    assert buffer.reserve_episode_ids(3) == 0
    buffer.dumps(tmp_path)
    from_state = filled(10, 1)
    from_state.load_state_dict(buffer.state_dict())
    for other in (ReplayBuffer.load(tmp_path), from_state, ReplayBuffer(storage=buffer.storage)):
        assert other.reserve_episode_ids(1) == 3
