import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rbtool import InputError
from rbtool.logs.schema import Schema
from rbtool.sources import open_source
from tests.formats.support import (
    any_chunk_size,
    first_values,
    notes_of,
    open_foreign,
    read_all,
)


class Buffer:
    """Is pickled under a module that does not exist, like a class that is not installed."""


def write_buffer(folder, **changes):
    """Three of four slots are written, for two environments: e observes 10 e + t at time t."""
    seen = np.float32(np.arange(4)[:, None] + [0, 10])[..., None]
    state = {
        "buffer_size": 4,
        "observation_space": spaces.Box(0, 100, (1,)),
        "action_space": spaces.Discrete(3),
        "pos": 3,
        "full": False,
        "device": torch.device("cpu"),
        "n_envs": 2,
        "optimize_memory_usage": False,
        "observations": seen,
        "next_observations": seen + 0.5,
        "actions": np.float32(np.arange(8).reshape(4, 2, 1) % 3),
        "rewards": np.float32(np.arange(8).reshape(4, 2)),
        "dones": np.float32([[0, 1], [1, 0], [0, 1], [0, 0]]),
        "handle_timeout_termination": True,
        "timeouts": np.float32([[0, 0], [1, 0], [0, 0], [0, 0]]),
    } | changes
    buffer = Buffer()
    vars(buffer).update({name: value for name, value in state.items() if value is not None})
    state["action_space"].seed(0)
    content = pickle.dumps(buffer, 3).replace(__name__.encode(), b"not_installed.buffers")
    (folder / "buffer.pkl").write_bytes(content)
    return folder / "buffer.pkl"


def test_a_pickle_needs_allow_pickle(cli, tmp_path):
    path = write_buffer(tmp_path)
    assert "--allow-pickle" in cli.refused(f"inspect-buffer {path}")
    report = cli.json(f"inspect-buffer {path} --allow-pickle")
    names = ("format", "steps", "terminated", "truncated", "unfinished_episodes")
    assert [report[name] for name in names] == ["sb3", 6, 2, 1, 1]


@any_chunk_size
def test_each_environment_is_its_own_stream(tmp_path):
    data = open_foreign(write_buffer(tmp_path), True)
    steps = read_all(data)
    assert first_values(steps, "observation") == [0, 10, 1, 11, 2, 12]
    assert first_values(steps, "next", "observation") == [0.5, 10.5, 1.5, 11.5, 2.5, 12.5]
    np.testing.assert_array_equal(steps["action",], np.array([0, 1, 2, 0, 1, 2]), strict=True)
    assert steps["collector", "traj_ids"].tolist() == [0, 1, 0, 2, 3, 2]
    assert first_values(steps, "next", "terminated") == [0, 1, 0, 0, 0, 1]
    assert first_values(steps, "next", "truncated") == [0, 0, 1, 0, 0, 0]
    assert data.metadata.action_space == spaces.Discrete(3)
    assert not data.notes


def test_a_full_ring_starts_at_its_position(tmp_path):
    data = open_foreign(write_buffer(tmp_path, full=True), True)
    assert first_values(read_all(data), "observation") == [3, 13, 0, 10, 1, 11, 2, 12]
    assert set(notes_of(data)) == {"wrapped_ring"}


@pytest.mark.parametrize("handled", [False, None])
def test_without_timeouts_ends_are_not_told_apart(tmp_path, handled):
    data = open_foreign(
        write_buffer(tmp_path, handle_timeout_termination=handled, timeouts=None), True
    )
    assert first_values(read_all(data), "next", "terminated") == [0, 1, 1, 0, 0, 1]
    assert set(notes_of(data)) == {"ends_not_told_apart"}


@pytest.mark.parametrize(
    ("stored", "expected", "kind"),
    [([-1, 0.5], [[0], [3]], "rescaled_actions"), ([0, 3], [[0], [3]], "unscaled_actions")],
)
def test_box_actions_return_to_their_bounds_and_shape(tmp_path, stored, expected, kind):
    actions = np.tile(np.float32(stored), (4, 2, 1))
    path = write_buffer(tmp_path, action_space=spaces.Box(0, 4, (2, 1)), actions=actions)
    data = open_foreign(path, True)
    assert read_all(data)["action",].tolist() == [expected] * 6
    assert set(notes_of(data)) == {kind}


@pytest.mark.parametrize(("stored", "normalized", "expected"), [(0.5, False, 0.5), (1.5, True, 4)])
def test_a_schema_says_whether_actions_are_scaled(tmp_path, stored, normalized, expected):
    actions = np.full((4, 2, 1), stored, np.float32)
    path = write_buffer(tmp_path, action_space=spaces.Box(0, 4), actions=actions)
    data = open_source(path, Schema(normalized_actions=normalized), allow_pickle=True)
    assert first_values(read_all(data), "action") == [expected] * 6


@any_chunk_size
@pytest.mark.parametrize(
    ("full", "seen", "successors", "missing"),
    [
        (False, [0, 10, 1, 11, 2, 12], [1, 10, 1, 12, 3, 13], [0, 1, 1, 0, 0, 0]),
        (True, [2, 12, 3, 13, 0, 10], [3, 12, 0, 10, 1, 11], [0, 1, 0, 0, 0, 0]),
    ],
)
def test_shared_observations(tmp_path, full, seen, successors, missing):
    changes = {"next_observations": None, "full": full, "pos": 1 if full else 3}
    steps = read_all(
        open_foreign(write_buffer(tmp_path, optimize_memory_usage=True, **changes), True)
    )
    assert first_values(steps, "observation") == seen
    assert first_values(steps, "next", "observation") == successors
    assert first_values(steps, "next", "missing") == missing


def test_dict_observations_nest_and_discrete_ones_lose_their_axis(tmp_path):
    space = spaces.Dict(cell=spaces.Discrete(9), lights=spaces.MultiBinary(3))
    seen = {"cell": np.arange(8).reshape(4, 2, 1), "lights": np.ones((4, 2, 3), np.int8)}
    changes = {"observation_space": space, "observations": seen, "next_observations": seen}
    data = open_foreign(write_buffer(tmp_path, **changes), True)
    steps = read_all(data)
    assert steps["observation", "cell"].tolist() == [0, 1, 2, 3, 4, 5]
    assert steps["next", "observation", "lights"].shape == (6, 3)
    assert data.metadata.observation_space == space


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rewards": np.zeros((3, 2))}, "'rewards' .* has 3 rows, and 'observations' has 4"),
        ({"actions": np.zeros((4, 2, 5))}, r"'actions' has the shape \[4, 2, 5\]"),
        ({"next_observations": None}, "'next_observations' is not an array"),
        ({"pos": 9}, "position is 9"),
        ({"dones": None}, "not a replay buffer"),
        ({"observation_space": spaces.Text(3)}, "Text space"),
    ],
)
def test_bad_buffers_are_refused(tmp_path, changes, words):
    with pytest.raises(InputError, match=words):
        open_foreign(write_buffer(tmp_path, **changes), True)


def test_a_cut_pickle_is_damaged_and_other_pickles_are_not_claimed(tmp_path):
    path = write_buffer(tmp_path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="damaged"):
        open_foreign(path, True)
    path.write_bytes(pickle.dumps([1, 2]))
    assert open_foreign(path, True) is None
