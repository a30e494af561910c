"""`reset_rows: drop` on logs of a real vector environment with next-step autoreset."""

import gymnasium
import numpy as np
import pandas as pd
import pytest

from rbtool import InputError
from rbtool.formats.memory import from_columns
from rbtool.jobs.convert import convert
from rbtool.logs.repairs import RepairedDataset
from rbtool.logs.schema import load_schema
from tests.formats.support import read_all
from tests.logs.support import Read

pytestmark = pytest.mark.usefixtures("any_chunk_size")
DROP = {"reset_rows": "drop"}
COLUMNS = ["obs", "action", "reward", "terminated", "truncated"]


@pytest.fixture(scope="module")
def frame():
    """A row for each environment and call of step. `new` and `old` are ways to number episodes."""
    envs = gymnasium.make_vec("CartPole-v1", 3, "sync", max_episode_steps=14)
    observations, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    rows, ended, old, new = [], np.zeros(3, bool), np.arange(3), np.arange(3)
    for _ in range(50):
        actions = envs.action_space.sample()
        successors, rewards, terminated, truncated, _ = envs.step(actions)
        columns = observations, actions, rewards, terminated, truncated, successors
        rows += zip(*columns, range(3), old, new, ended, strict=True)
        observations, ended, old = successors, terminated | truncated, new
        new = np.where(ended, new + 3, new)
    frame = pd.DataFrame(rows, columns=[*COLUMNS, "next_obs", "env", "old", "new", "is_reset"])
    assert frame.terminated.any()
    assert frame.truncated.any()
    return frame


def assert_are_the_steps(read, frame):
    steps = frame[~frame.is_reset]
    assert read["observation"] == np.stack(steps.obs).tolist()
    assert (read["reward"], read["terminated"]) == (list(steps.reward), list(steps.terminated))
    assert read["ids"] == pd.factorize(steps.new)[0].tolist()
    known = ~read.arrays.get("next.missing", np.zeros((len(steps), 1), bool))[:, 0]
    assert known[steps.terminated | steps.truncated].all()
    np.testing.assert_array_equal(
        read.arrays["next.observation"][known], np.stack(steps.next_obs)[known]
    )
    assert f"dropped {frame.is_reset.sum()} rows" in read.notes["reset_rows_dropped"].message


@pytest.mark.parametrize("successors", [[], ["next_obs"]])
@pytest.mark.parametrize("episode", ["env", "old", "new"])
@pytest.mark.parametrize("by_env", [False, True])
def test_tables(frame, successors, episode, by_env):
    frame = frame.sort_values("env", kind="stable") if by_env else frame
    read = Read(frame[[*COLUMNS, *successors, episode]], DROP | {"episode": episode})
    assert_are_the_steps(read, frame)
    assert "steps_after_terminal" not in read.notes


@pytest.mark.parametrize("successors", [[], ["next_obs"]])
@pytest.mark.parametrize(("format_name", "name"), [("rbtool", "a"), ("d4rl", "a.h5")])
def test_other_formats(frame, tmp_path, successors, format_name, name):
    frame = frame[frame.env == 0]
    convert(frame[[*COLUMNS, *successors]], tmp_path / name, to=format_name)
    assert_are_the_steps(Read(tmp_path / name, DROP), frame)


def test_interleaved_steps_get_their_own_final_observations(frame):
    steps = read_all(Read(frame[[*COLUMNS, "env"]]).data)
    read = Read(steps, DROP)
    assert_are_the_steps(read, frame)


def test_steps_that_store_no_successors():
    done = np.array([[False], [True], [False], [False]])
    source = from_columns({("observation",): np.arange(4.0), ("next", "done"): done})
    steps = read_all(RepairedDataset(source, load_schema(DROP)))
    assert steps["next", "observation"].tolist() == [1, 2, 3]
    assert steps["next", "missing"][:, 0].tolist() == [0, 0, 1]


def test_episodes_out_of_their_order_get_no_final_observation(frame, tmp_path):
    convert(frame[[*COLUMNS, "env"]], tmp_path / "a")
    read = Read(tmp_path / "a", DROP)
    assert read["reward"] == [1] * (~frame.is_reset).sum()
    assert read["missing"] == read["done"]


def test_time_limits_do_not_count_the_dropped_row(frame):
    table = frame[["obs", "action", "reward", "env"]].assign(
        done=frame.terminated | frame.truncated
    )
    read = Read(table, DROP | {"time_limit": 14})
    assert read["terminated"] == list((frame.terminated & ~frame.truncated)[~frame.is_reset])


def test_a_reset_under_the_old_id_is_not_mistaken_for_an_early_flag(frame):
    read = Read(frame[[*COLUMNS, "old"]], {"episode": "old"})
    assert "`reset_rows: drop`" in read.notes["steps_after_terminal"].message


def test_real_steps_are_never_dropped(frame):
    clean = frame[~frame.is_reset]
    for columns in ([*COLUMNS, "env"], ["obs", "next_obs", "action", "terminated", "env"]):
        with pytest.raises(InputError, match="follows an end but is no reset"):
            Read(clean[columns], DROP)
    with pytest.raises(InputError, match=r"No row of .* follows an end flag"):
        Read(frame[["obs", "action"]], DROP)
