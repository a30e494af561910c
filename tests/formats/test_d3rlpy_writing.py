import h5py
import numpy as np
import pytest
from gymnasium import spaces

from rbtool import InputError
from rbtool.data.metadata import Metadata
from rbtool.data.steps import ACTION, NEXT_OBSERVATION, OBSERVATION
from rbtool.formats.d3rlpy.reading import open_d3rlpy
from rbtool.formats.d3rlpy.writing import write_d3rlpy
from tests.formats.support import (
    any_chunk_size,
    first_values,
    make_export,
    make_steps,
    read_all,
    set_chunk_bytes,
)


def written(tmp_path, steps, metadata=None):
    losses = write_d3rlpy(make_export(steps, metadata), tmp_path / "out")
    return read_all(open_d3rlpy(tmp_path / "out")), " ".join(losses)


@any_chunk_size
def test_a_truncated_episode_keeps_its_final_observation(tmp_path, monkeypatch, chunk_bytes):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    found, losses = written(tmp_path, make_steps())
    assert first_values(found, "observation") == [0, 1, 2, 10, 11, 12]
    assert first_values(found, "next", "reward") == [1, 2, 3, 4, 5, 0]
    assert first_values(found, "next", "terminated") == [0, 0, 1, 0, 0, 0]
    assert "1 truncated episode got one more row" in losses
    assert "1 terminated episode lost the final observation" in losses
    assert "following observation" not in losses


def test_no_row_is_added_for_an_unknown_final_observation(tmp_path):
    steps = make_steps()
    del steps[NEXT_OBSERVATION]
    found, losses = written(tmp_path, steps)
    assert first_values(found, "observation") == [0, 1, 2, 10, 11]
    assert losses.startswith("In 1 truncated episode the final observation is unknown")


@any_chunk_size
def test_replaced_successors_are_counted(tmp_path, monkeypatch, chunk_bytes):
    set_chunk_bytes(monkeypatch, chunk_bytes)
    steps = make_steps()
    steps[NEXT_OBSERVATION][[0, 3]] = 99
    assert "In 2 steps the successor is unknown" in written(tmp_path, steps)[1]


def test_discrete_actions_are_a_column_counted_from_zero(tmp_path):
    steps = make_steps() | {ACTION: np.array([-1, 0, 1, 1, -1])}
    metadata = Metadata(action_space=spaces.Discrete(3, start=-1), action_labels=list("abc"))
    _, losses = written(tmp_path, steps, metadata)
    with h5py.File(tmp_path / "out") as file:
        assert file["actions_0"][()].tolist() == [[0], [1], [2]]
    assert "action -1 became 0" in losses
    assert "action labels" in losses


def test_continuous_actions_that_look_discrete_are_reported(tmp_path):
    steps = make_steps() | {ACTION: np.float32([[1], [0], [1], [0.5], [0.5]])}
    assert "take them for discrete" in written(tmp_path, steps)[1]


def test_a_dict_observation_becomes_a_tuple(tmp_path):
    steps = make_steps()
    for root in (OBSERVATION, NEXT_OBSERVATION):
        steps[*root, "pos"], steps[*root, "gear"] = steps.pop(root), np.ones(5, int)
    found, losses = written(tmp_path, steps)
    assert [found["observation", part].shape for part in "01"] == [(6, 2), (6, 1)]
    assert "'observation.pos', 'observation.gear'" in losses


def test_nested_actions_are_refused(tmp_path):
    steps = make_steps()
    steps["action", "arm"] = steps.pop(ACTION)
    with pytest.raises(InputError, match="one array of actions"):
        written(tmp_path, steps)
