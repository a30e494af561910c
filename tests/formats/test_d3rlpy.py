import h5py
import numpy as np
import pytest
from gymnasium import spaces

from rbtool import InputError, load_dataset
from rbtool.data.metadata import Metadata
from rbtool.data.steps import ACTION, NEXT_OBSERVATION, OBSERVATION
from rbtool.formats.d3rlpy import write_d3rlpy
from rbtool.jobs.inspect_buffer import inspect_buffer
from tests.formats.support import (
    any_chunk_size,
    first_values,
    make_export,
    make_steps,
    open_foreign,
    read_all,
)
from tests.helpers import write_d3rlpy_v1, write_hdf5


def column(buffer, *key):
    return buffer[key].reshape(len(buffer), -1)[:, 0].tolist()


@pytest.mark.parametrize(
    ("name", "counts", "mean_return"),
    [
        ("cartpole", [99_866, 99_732, 1582, 1448, 134], 63.1264),
        ("pendulum", [99_500, 99_000, 500, 0, 500], -180.4808),
    ],
)
def test_published_files(datasets, name, counts, mean_return):
    report = inspect_buffer(datasets / "d3rlpy" / f"{name}_v1.1.0.h5")
    names = ("steps", "transitions", "episodes", "terminated", "truncated")
    assert [report[name] for name in names] == counts
    assert report["return"]["mean"] == pytest.approx(mean_return, abs=5e-5)


@any_chunk_size
def test_v1_ends_only_on_an_episodes_last_row(tmp_path):
    path = write_d3rlpy_v1(
        tmp_path / "data.bin",
        observations=np.float32([[0], [1], [2], [10], [11], [12]]),
        terminals=np.float32([0, 1, 1, 0, 0, 0]),
    )
    buffer = load_dataset(path)
    assert column(buffer, "next", "observation") == [1, 2, 2, 11, 12, 12]
    assert column(buffer, "next", "missing") == [0, 0, 1, 0, 0, 1]
    assert column(buffer, "next", "terminated") == [0, 0, 1, 0, 0, 0]
    assert column(buffer, "next", "truncated") == [0, 0, 0, 0, 0, 1]
    assert column(buffer, "collector", "traj_ids") == [0, 0, 0, 1, 1, 1]
    assert [
        p["rows"] for p in inspect_buffer(path)["problems"] if p["kind"] == "terminal_before_end"
    ] == [[1]]


def test_v1_without_episode_terminals_has_an_unfinished_tail(tmp_path):
    report = inspect_buffer(write_d3rlpy_v1(tmp_path / "a.h5", episode_terminals=None))
    assert (report["episodes"], report["unfinished_episodes"], report["transitions"]) == (1, 1, 5)


@any_chunk_size
def test_files_without_a_version_hold_each_outcome_in_the_following_row(tmp_path):
    observations = np.float32([[0], [1], [2], [10], [11], [12]])
    buffer = load_dataset(
        write_d3rlpy_v1(tmp_path / "a.h5", observations=observations, version=None)
    )
    assert column(buffer, "observation") == [0, 1, 10, 11]
    assert column(buffer, "next", "observation") == [1, 2, 11, 12]
    assert column(buffer, "next", "reward") == [2, 3, 5, 6]
    assert column(buffer, "next", "terminated") == [0, 1, 0, 0]
    assert column(buffer, "next", "truncated") == [0, 0, 0, 1]


def write_v2(path, second_actions):
    arrays = {"version": "2.1", "num_episodes": 2, "columns": ["observations", "actions"]}
    for episode, actions in enumerate([[[0], [1]], second_actions]):
        arrays |= {
            f"observations_{episode}_0": np.float32([[0], [1]]) + 10 * episode,
            f"observations_{episode}_1": np.zeros((2, 3), np.float32),
            f"actions_{episode}": np.float32(actions),
            f"rewards_{episode}": np.ones((2, 1), np.float32),
            f"terminated_{episode}": episode == 0,
        }
    return write_hdf5(path, **arrays)


@any_chunk_size
def test_v2_with_tuple_observations(tmp_path):
    buffer = load_dataset(write_v2(tmp_path / "a.h5", [[1], [2]]))
    assert column(buffer, "next", "observation", "0") == [1, 1, 11, 11]
    assert column(buffer, "next", "terminated") == [0, 1, 0, 0]
    assert column(buffer, "next", "truncated") == [0, 0, 0, 1]
    assert buffer["action"].tolist() == [0, 1, 1, 2]


def test_v2_actions_are_continuous_if_any_episodes_are(tmp_path):
    buffer = load_dataset(write_v2(tmp_path / "a.h5", [[1], [0.5]]))
    assert buffer["action"].tolist() == [[0], [1], [1], [0.5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.ones(5)}, "'rewards' in .* has 5 rows, and 'observations' has 6"),
        ({"actions": None}, "no 'actions'"),
        ({"actions": np.float32([0, 0, np.nan, 0, 0, 0])}, "NaN at row 2"),
        ({"terminals": np.float32([0, 0.5, 0, 0, 0, 0])}, "0.5 at row 1"),
        ({"rewards": h5py.ExternalLink("other.h5", "rewards")}, "is a link"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        inspect_buffer(write_d3rlpy_v1(tmp_path / "a.h5", **changes))


def written(tmp_path, steps, metadata=None):
    losses = write_d3rlpy(make_export(steps, metadata), tmp_path / "out")
    return read_all(open_foreign(tmp_path / "out")), " ".join(losses)


@any_chunk_size
def test_a_truncated_episode_keeps_its_final_observation(tmp_path):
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
def test_replaced_successors_are_counted(tmp_path):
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
