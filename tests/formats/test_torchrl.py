import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import NonTensorData, TensorDict

from rbtool import InputError
from rbtool.data.metadata import EnvRecipe, Metadata
from rbtool.data.values import BFLOAT16
from rbtool.formats.torchrl import write_torchrl
from rbtool.jobs.inspect_buffer import inspect_buffer
from tests.formats.support import (
    any_chunk_size,
    assert_same_steps,
    first_values,
    make_export,
    make_steps,
    notes_of,
    open_foreign,
    read_all,
    set_chunk_bytes,
)


def stored_steps(seen, ends=()):
    """TorchRL's keys, in the shape of `seen`. The steps that observe one of `ends` are terminal."""
    seen = torch.tensor(seen, dtype=torch.float32)[..., None]
    done = torch.isin(seen, torch.tensor(ends))
    never = torch.zeros_like(done)
    outcome = {"reward": seen, "done": done, "terminated": done, "truncated": never}
    fields = {"observation": seen, "action": -seen, "done": never}
    return TensorDict(fields | {"next": {"observation": seen + 1, **outcome}}, seen.shape[:-1])


def dump(folder, steps, length=None, **writer):
    steps.memmap(folder / "storage")
    length = steps.numel() if length is None else length
    summary = {"metadata": {}, "is_pytree": False, "len": length}
    (folder / "storage" / "storage_metadata.json").write_text(json.dumps(summary))
    (folder / "writer").mkdir()
    writer = {"cursor": 0, "write_count": length} | writer
    (folder / "writer" / "metadata.json").write_text(json.dumps(writer))
    (folder / "buffer_metadata.json").write_text('{"batch_size": null}')
    return folder


def change_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@any_chunk_size
def test_only_the_written_rows_are_read(tmp_path):
    data = open_foreign(dump(tmp_path, stored_steps([0, 1, 10, 99, 99], [1]), 3, cursor=3))
    steps = read_all(data)
    assert first_values(steps, "observation") == [0, 1, 10]
    assert steps["collector", "traj_ids"].tolist() == [0, 0, 1]
    assert ("done",) not in steps
    assert set(notes_of(data)) == {"skipped_bookkeeping"}


@any_chunk_size
@pytest.mark.parametrize("part", [".", "storage"])
def test_a_wrapped_ring_starts_at_its_cursor(tmp_path, part):
    dump(tmp_path, stored_steps([11, 12, 2, 3, 10], [3, 12]), cursor=2, write_count=7)
    data = open_foreign(tmp_path / part)
    steps = read_all(data)
    assert first_values(steps, "observation") == [2, 3, 10, 11, 12]
    assert steps["collector", "traj_ids"].tolist() == [0, 0, 1, 1, 1]
    assert "lack their beginning" in notes_of(data)["wrapped_ring"]


@any_chunk_size
@pytest.mark.parametrize("length", [6, 3], ids=["ndim=2", "one step of each in a slot"])
def test_environments_side_by_side(tmp_path, length):
    stored = stored_steps([[2, 20], [0, 10], [1, 11]], [11])
    steps = read_all(open_foreign(dump(tmp_path, stored, length, cursor=1, write_count=10)))
    assert first_values(steps, "observation") == [0, 10, 1, 11, 2, 20]
    assert steps["collector", "traj_ids"].tolist() == [0, 1, 0, 1, 0, 2]


def test_a_padded_trajectory_in_each_slot(tmp_path):
    stored = stored_steps([[0, 1, 2], [10, 11, 0]], [11])
    stored["collector", "mask"] = torch.tensor([[1, 1, 1], [1, 1, 0]]).bool()
    steps = read_all(open_foreign(dump(tmp_path, stored, 2)))
    assert first_values(steps, "observation") == [0, 1, 2, 10, 11]
    assert steps["collector", "traj_ids"].tolist() == [0, 0, 0, 1, 1]


@any_chunk_size
def test_absent_successors_come_from_the_same_environment(tmp_path):
    stored = stored_steps([[0, 10], [1, 11], [2, 20]], [11]).exclude(("next", "observation"))
    steps = read_all(open_foreign(dump(tmp_path, stored)))
    assert first_values(steps, "next", "observation") == [1, 2, 2, 11, 11, 20]
    assert first_values(steps, "next", "missing") == [0, 0, 1, 0, 1, 1]


@pytest.mark.parametrize(("last", "is_one_hot"), [([1, 0, 0], True), ([1, 1, 0], False)])
def test_actions_are_one_hot_only_if_every_row_is(tmp_path, monkeypatch, last, is_one_hot):
    set_chunk_bytes(monkeypatch, 1)
    actions = [[0, 1, 0], last]
    data = open_foreign(dump(tmp_path, stored_steps([0, 1]).set("action", torch.tensor(actions))))
    assert read_all(data)["action",].tolist() == ([1, 0] if is_one_hot else actions)
    assert data.metadata.action_space == (spaces.Discrete(3) if is_one_hot else None)
    assert ("one_hot_actions" in notes_of(data)) == is_one_hot


@pytest.mark.parametrize(
    ("names", "keys"), [(["pixels"], [()]), (["arm", "goal"], [("arm",), ("goal",)])]
)
def test_what_is_repeated_under_next_is_the_observation(tmp_path, names, keys):
    stored = stored_steps([0, 1])
    for part in (stored, stored["next"]):
        part.update(dict.fromkeys([*names, "step_count"], part.pop("observation")))
    steps = read_all(open_foreign(dump(tmp_path, stored)))
    assert [key[1:] for key in steps if key[0] == "observation"] == keys
    assert first_values(steps, "next", "observation", *keys[0]) == [1, 2]


def test_odd_keys_bfloat16_and_python_objects(tmp_path):
    stored = stored_steps([0, 1])
    stored["a/b c", "50%"] = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    stored["label"] = NonTensorData({1, 2}, batch_size=[2])
    data = open_foreign(dump(tmp_path, stored))
    rows = read_all(data)["a/b c", "50%"]
    assert (rows.dtype, rows.view(np.uint16).tolist()) == (BFLOAT16, [0x3F80, 0xC000])
    assert "'label'" in notes_of(data)["skipped_fields"]


def test_done_alone_counts_as_terminal(tmp_path):
    stored = stored_steps([0, 1], [1]).exclude(("next", "terminated"), ("next", "truncated"))
    data = open_foreign(dump(tmp_path, stored))
    assert first_values(read_all(data), "next", "terminated") == [0, 1]
    assert "ends_not_told_apart" in notes_of(data)


def test_a_max_value_writer_leaves_no_episodes(tmp_path):
    data = open_foreign(dump(tmp_path, stored_steps([5, 3, 9]), cursor=1, rank_key="score"))
    assert first_values(read_all(data), "observation") == [5, 3, 9]
    assert not data.episodic


def tensor(*shape):
    return {"dtype": "torch.float32", "shape": list(shape)}


@pytest.mark.parametrize(
    ("file", "changes", "words"),
    [
        ("meta.json", {"action": tensor(2, 1)}, "'action' .* 2 rows, and 'observation' has 3"),
        ("meta.json", {"action": tensor(3, 3)}, "'action' has 1 row of the 3 declared"),
        ("meta.json", {"action": tensor(3, 10**12)}, "limit"),
        ("meta.json", {"action": tensor(3, -1)}, "declares the shape"),
        ("meta.json", {"../outside": tensor(3)}, r"\.\.%2Foutside"),
        ("meta.json", {"is_full": {}, "shift": {}}, "flat or nested checkpointer"),
        ("storage_metadata.json", {"len": 4}, "length of 4"),
        ("storage_metadata.json", {"len": 0}, "empty"),
        ("storage_metadata.json", {"len": "all"}, "not a count"),
        (
            "storage_metadata.json",
            {"is_pytree": True, "metadata": {"../outside": tensor(3)}},
            "no file for",
        ),
    ],
)
def test_bad_dumps_are_refused(tmp_path, file, changes, words):
    dump(tmp_path, stored_steps([0, 1, 2]))
    (tmp_path / "outside.memmap").write_bytes(bytes(12))
    change_json(tmp_path / "storage" / file, **changes)
    with pytest.raises(InputError, match=words):
        inspect_buffer(tmp_path)


def test_deep_nesting_is_refused(tmp_path):
    with pytest.raises(InputError, match="nests its fields"):
        open_foreign(dump(tmp_path, stored_steps([0]).set(("a",) * 20, torch.zeros(1))))


@any_chunk_size
def test_what_is_written_reads_back_with_its_metadata(tmp_path):
    steps = make_steps() | {("action",): np.eye(5, dtype=np.int8), ("..", "a/b"): np.arange(5)}
    steps["half",] = np.arange(5, dtype=np.uint16).view(BFLOAT16)
    metadata = Metadata(action_space=spaces.MultiBinary(5), env=EnvRecipe("Lights-v0"))
    (capacity,) = write_torchrl(make_export(steps, metadata), tmp_path / "dump")
    assert "LazyMemmapStorage(5)" in capacity
    assert [path.name for path in tmp_path.iterdir()] == ["dump"]
    data = open_foreign(tmp_path / "dump")
    assert_same_steps(read_all(data), steps)
    assert (data.metadata.action_space, data.metadata.env) == (metadata.action_space, metadata.env)
    assert not data.notes


def test_the_writer_says_what_torchrl_cannot_hold(tmp_path):
    steps = make_steps() | {
        ("action",): np.array([0, 1, 0, 1, 0]),
        ("label",): np.array(list("abcde"), object),
        ("shape",): np.arange(5),
        ("next", "missing"): np.bool_([[0], [0], [1], [0], [1]]),
    }
    _, text, reserved, lost, integers = write_torchrl(make_export(steps), tmp_path / "dump")
    assert "'label'" in text
    assert "'shape'" in reserved
    assert "in 1 step." in lost
    assert "categorical" in integers
    assert set(read_all(open_foreign(tmp_path / "dump"))) == set(steps) - {("label",), ("shape",)}
