"""Step counters, final rows and stray flags in a person's own log."""

import pytest

from rbtool import InputError
from tests.logs.support import Read, csv

pytestmark = pytest.mark.usefixtures("any_chunk_size")
IDS = [0, 0, 0, 1, 1, 1, 2, 2, 2]


def log(schema=None, **columns):
    rows = len(next(iter(columns.values())))
    return Read({"obs": list(range(rows)), "act": [0] * rows, "r": [1] * rows} | columns, schema)


def flags(*rows):
    return [int(row in rows) for row in range(9)]


@pytest.mark.parametrize("episodes", [{"episode": IDS}, {"run": IDS}, {"step": [0, 1, 2] * 3}])
def test_a_stray_flag_is_reported(episodes):
    note = log(done=flags(2, 3, 5, 8), **episodes).notes["steps_after_terminal"]
    assert (note.severity, note.rows) == ("warning", [4])
    assert "in 1 row, first at the table, row 4" in note.message
    assert "shift_flags" not in note.message
    assert "steps_after_terminal" not in log(done=flags(2, 5, 8), **episodes).notes


@pytest.mark.parametrize("episodes", [{"episode": IDS}, {"run": IDS}, {"step": [0, 1, 2] * 3}])
@pytest.mark.parametrize(("rows", "shift"), [((1, 4, 7), 1), ((3, 6), -1)])
def test_flags_that_are_off_by_one_get_the_shift_that_mends_them(episodes, rows, shift):
    note = log(done=flags(*rows), **episodes).notes["steps_after_terminal"]
    assert f"`shift_flags: {shift}`" in note.message
    read = log({"shift_flags": shift}, done=flags(*rows), **episodes)
    assert (read["ids"], read["terminated"][:8]) == (IDS, flags(2, 5)[:8])
    assert "steps_after_terminal" not in read.notes


def test_an_environment_may_hold_many_episodes():
    read = log(env=[0, 1] * 4 + [0], done=flags(2, 3, 8))
    assert "steps_after_terminal" not in read.notes


@pytest.mark.parametrize("name", ["step", "t", "Timestep", "episode_step", "frame_index"])
def test_a_counter_that_restarts_starts_an_episode(name):
    read = log(**{name: [1, 2, 3, 1, 1, 2]})
    assert (read["ids"], read["missing"]) == ([0, 0, 0, 1, 2, 2], [0, 0, 1, 1, 0, 1])
    assert f"where '{name}' restarts" in read.notes["unflagged_ends"].message
    assert read.data.inferred_schema()["step"] == name
    assert log({"ignore": name}, **{name: [1, 2, 3, 1, 1, 2]})["ids"] == [0] * 6


def test_counters_beside_environments_clocks_and_other_counters():
    assert log(env=[0, 1] * 3, step=[0, 0, 1, 1, 0, 2])["ids"] == [0, 1, 0, 1, 2, 1]
    read = log({"time": "time"}, time=[0, 0.5] * 2, t=[0, 1, 2, 3], step=[0, 1] * 2)
    assert (read["ids"], read["observation"]) == ([0, 0, 1, 1], [0, 1, 2, 3])
    assert log({"step": "k"}, k=[5, 6, 2, 3, 4, 1])["ids"] == [0, 0, 1, 1, 1, 2]


@pytest.mark.parametrize(
    "column",
    [
        [20.1, 20.3, 20.2, 20.4, 20.0, 20.5, 20.4, 20.6, 20.7],
        [0, 0, 1, 1, 2, 2, 3, 3, 4],
        list("abcabcabc"),
        list(range(9)),
    ],
)
def test_a_column_that_is_only_named_like_a_counter_is_unused(column):
    read = log(t=column)
    assert read["ids"] == [0] * 9
    assert "'t'" in read.notes["unused_columns"].message


def test_a_log_saved_newest_first_is_sorted_before_its_counter_is_read():
    read = log({"time": "time"}, time=[5, 4, 3, 2, 1, 0], step=[2, 1, 0, 2, 1, 0])
    assert (read["observation"], read["ids"]) == ([5, 4, 3, 2, 1, 0], [0, 0, 0, 1, 1, 1])
    assert log({"time": "time"}, time=[2, 1, 0], step=[2, 1, 0])["observation"] == [2, 1, 0]


def test_a_counter_of_batches_ends_no_episode():
    assert log(step=[0, 1, 2, 3, 4, 5, 0, 1, 2], done=flags(2))["ids"] == [0] * 3 + [1] * 6


@pytest.mark.parametrize(
    ("name", "cells", "terminated"),
    [
        ("episode", "a a a b b", [0, 0, 0]),
        ("step", "0 1 2 0 1", [0, 0, 0]),
        ("done", "0 0 1 0 1", [0, 1, 1]),
        ("done", "0 1 NA 1 NA", [0, 1, 1]),
        ("done", "0 1 1 1 1", [0, 1, 1]),
        ("note", "a b c d e", [0, 0, 0]),
    ],
)
def test_a_last_row_without_an_action_is_the_final_observation(tmp_path, name, cells, terminated):
    rows = zip(["0,1,5", "1,0,6", "2,,", "10,1,7", "11,,"], cells.split(), strict=True)
    path = csv(tmp_path, " / ".join([f"obs,action,reward,{name}", *map(",".join, rows)]))
    read = Read(path)
    assert (read["observation"], read["next.observation"]) == ([0, 1, 10], [1, 2, 11])
    assert (read["action"], read["reward"], read["ids"]) == ([1, 0, 1], [5, 6, 7], [0, 0, 1])
    assert (read["terminated"], read["done"], read["missing"]) == (terminated, [0, 1, 1], [0] * 3)
    assert read.notes["final_rows"].rows == [1, 2]
    assert "steps_after_terminal" not in read.notes


def test_final_rows_count_for_a_computed_reward_but_not_for_a_time_limit():
    schema = {"ends": "terminal", "time_limit": 2, "reward": "next.obs"}
    read = log(schema, episode=[0, 0, 0, 1, 1], act=[0, 0, None, 0, None])
    assert (read["reward"], read["terminated"]) == ([1, 2, 4], [0, 0, 1])


@pytest.mark.parametrize("missing", ["error", "split", "hold"])
def test_final_rows_of_interleaved_episodes(missing):
    actions, rewards = ["up", "down", None, "up", None], [1, 2, None, 3, None]
    read = log({"missing": missing}, episode=[0, 1, 0, 1, 1], act=actions, r=rewards)
    assert (read["next.observation"], read["action"]) == ([2, 3, 4], [1, 0, 1])


@pytest.mark.parametrize("row", [1, 2])
def test_any_other_row_without_an_action_is_an_empty_cell(row):
    blank = [None if number == row else 1 for number in range(9)]
    with pytest.raises(InputError, match=f"row {row}, column 'act': the cell is empty"):
        log(episode=IDS, act=blank, r=blank)
