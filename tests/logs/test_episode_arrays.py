"""Arrays of whole episodes: by [episodes, time], or with one more observation than actions."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from rbtool import InputError
from tests.logs.support import Read, as_npz

OBSERVATIONS = np.float32(100 * np.arange(3)[:, None] + np.arange(5))[..., None] + np.float32(
    [1, 0]
)
"""Step t of episode e observes 100 e + t in its second value. Each has four steps."""
ACTIONS = np.arange(12).reshape(3, 4) % 3
REWARDS = np.arange(1.0, 13).reshape(3, 4)
IDS = [0] * 4 + [1] * 4 + [2] * 4


@pytest.fixture(params=["npz", "dict", "tensors", "lists", "pandas", "arrow"])
def source(request, tmp_path):
    def make(**arrays):
        cells = {name: rows.tolist() for name, rows in arrays.items()}
        as_npz(tmp_path / "log.npz", **arrays)
        return {
            "npz": lambda: tmp_path / "log.npz",
            "dict": lambda: arrays,
            "tensors": lambda: {name: torch.tensor(rows) for name, rows in arrays.items()},
            "lists": lambda: cells,
            "pandas": lambda: pd.DataFrame({name: list(rows) for name, rows in arrays.items()}),
            "arrow": lambda: pa.table(cells),
        }[request.param]()

    return make


def places(read, name="observation"):
    return [row[1] for row in read[name]]


@pytest.mark.parametrize("observations", [4, 5])
@pytest.mark.parametrize("rewards", [{}, {"rewards": REWARDS}])
@pytest.mark.parametrize("actions", [ACTIONS, ACTIONS[..., None]])
def test_episodes_by_time(source, observations, rewards, actions):
    data = source(obs=OBSERVATIONS[:, :observations], actions=actions, **rewards)
    read = Read(data)
    assert places(read) == OBSERVATIONS[:, :4, 1].ravel().tolist()
    assert (read["action"], read["ids"]) == (ACTIONS.ravel().tolist(), IDS)
    assert read["missing"] == [0, 0, 0, observations == 4] * 3
    assert places(read, "next.observation")[:4] == [1, 2, 3, observations - 1]
    read.assert_equals(Read(data, read.data.inferred_schema()))


def test_the_step_layout_may_have_an_axis_for_time():
    steps = {"observation": OBSERVATIONS[:, :4], "action": ACTIONS}
    assert Read(steps)["ids"] == IDS
    read = Read(steps | {"next": {"observation": OBSERVATIONS[:, 1:], "reward": REWARDS}})
    assert (read["ids"], read["reward"]) == (IDS, REWARDS.ravel().tolist())
    read = Read({"observation": OBSERVATIONS[0], "action": ACTIONS[0]})
    assert places(read, "next.observation") == [1, 2, 3, 4]


def test_episodes_of_different_lengths():
    table = {
        "obs": [OBSERVATIONS[0], OBSERVATIONS[1, :3]],
        "actions": [ACTIONS[0], ACTIONS[1, :2]],
        "rewards": [REWARDS[0], REWARDS[1, :2]],
    }
    for data in (table, pd.DataFrame(table)):
        read = Read(data)
        assert places(read, "next.observation") == [1, 2, 3, 4, 101, 102]
        assert read["ids"] == IDS[:6]


@pytest.mark.parametrize("marker", ["dones", "lengths", "mask", "zeros", "nan"])
def test_padding_is_no_step(marker):
    lengths = np.array([4, 2, 1])
    is_step = np.arange(4) < lengths[:, None]
    table = {
        "obs": np.where(is_step[..., None], OBSERVATIONS[:, :4], np.nan if marker == "nan" else 0),
        "actions": ACTIONS * is_step,
        "rewards": REWARDS * is_step,
    }
    markers = {"dones": np.arange(4) >= lengths[:, None] - 1, "lengths": lengths, "mask": is_step}
    if marker in markers:
        table["obs"][~is_step] = -1
        table[marker] = markers[marker]
    read = Read(table)
    assert (read["reward"], read["ids"]) == ([1, 2, 3, 4, 5, 6, 9], [0, 0, 0, 0, 1, 1, 2])


def test_one_more_observation_in_each_file(tmp_path):
    for number in range(3):
        as_npz(tmp_path / f"{number}.npz", obs=OBSERVATIONS[number], act=ACTIONS[number])
    read = Read(tmp_path)
    assert places(read, "next.observation") == OBSERVATIONS[:, 1:, 1].ravel().tolist()
    assert (read["ids"], read["missing"]) == (IDS, [0] * 12)


def test_one_more_observation_for_each_episode_or_in_all():
    table = {"act": ACTIONS.ravel(), "timeouts": np.tile([0, 0, 0, 1], 3)}
    read = Read(table | {"obs": OBSERVATIONS.reshape(15, 2)})
    assert places(read, "next.observation") == OBSERVATIONS[:, 1:, 1].ravel().tolist()
    read = Read(table | {"obs": np.delete(OBSERVATIONS.reshape(15, 2), [4, 9], axis=0)})
    assert (read["ids"], read["missing"]) == (IDS, [0, 0, 0, 1] * 2 + [0] * 4)


def test_time_may_be_the_first_axis():
    table = {"obs": OBSERVATIONS.swapaxes(0, 1), "actions": ACTIONS.T, "rewards": REWARDS.T}
    assert Read(table)["reward"] == REWARDS.ravel().tolist()
    table["obs"] = table["obs"][:4]
    with pytest.raises(InputError, match=r"which axis is time.*`axes: time_first`"):
        Read(table)
    read = Read(table, {"axes": "time_first"})
    assert (read["reward"], read["ids"]) == (REWARDS.ravel().tolist(), IDS)


@pytest.mark.parametrize(("observation", "action"), [("obs", "act"), ("observation", "action")])
def test_a_matrix_and_a_vector_may_be_one_step(observation, action):
    table = {observation: OBSERVATIONS[:, :4], action: REWARDS / 7}
    with pytest.raises(InputError, match="`axes: steps` if each row is one step"):
        Read(table)
    assert Read(table, {"axes": "episodes_first"})["ids"] == IDS
    for read in (Read(table, {"axes": "steps"}), Read(table | {"rewards": [1, 2, 3]})):
        assert read.arrays["observation"].shape == (3, 4, 2)


def test_an_error_names_the_episode_and_the_step():
    table = {"obs": OBSERVATIONS, "actions": ACTIONS, "rewards": np.where(REWARDS == 7, np.nan, 1)}
    with pytest.raises(InputError, match="episode 1, step 2, column 'rewards'"):
        Read(table)
