"""Logs with misplaced ends: the advice must be the one that repairs them."""

import re
from functools import cache

import gymnasium
import numpy as np
import pytest

import rbtool
from rbtool.data.steps import DONE, EPISODE_ID, NEXT_OBSERVATION, OBSERVATION, TERMINATED, TRUNCATED
from tests.analysis.support import ENDS, rows_of, walks
from tests.helpers import TAXI

pytest.importorskip("pyarrow")

LAYOUTS = pytest.mark.parametrize(
    ("envs", "ids"), [(1, None), (1, "episode"), (3, "env")], ids=["no ids", "episodes", "envs"]
)
SUCCESSORS = pytest.mark.parametrize("successors", [False, True])


@cache
def vector_log(env_id, envs):
    """As a plain loop over a vector environment writes it, with the reset rows marked."""
    env, rows = gymnasium.make_vec(env_id, envs, "sync", max_episode_steps=40), []
    observations, ended, episodes = env.reset(seed=0)[0], np.zeros(envs, bool), np.arange(envs)
    env.action_space.seed(0)
    for _ in range(41 * 12):
        actions = env.action_space.sample()
        successors, rewards, terminated, truncated, _ = env.step(actions)
        rows.append(
            {"obs": observations, "action": actions, "next_obs": successors, "reward": rewards}
            | {"terminated": terminated, "truncated": truncated, "is_reset": ended}
            | {"env": np.arange(envs), "episode": episodes}
        )
        observations, ended = successors, terminated | truncated
        episodes = episodes + envs * ended
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def table(env_id, envs, ids, successors, *, shift=0, reset_rows=False):
    columns = vector_log(env_id, envs)
    columns = {name: rows[reset_rows | ~columns["is_reset"]] for name, rows in columns.items()}
    for env in range(envs):
        own = columns["env"] == env
        for name in ("terminated", "truncated"):
            padded = np.pad(columns[name][own], 2)
            columns[name][own] = padded[2 - shift :][: own.sum()]
    unused = {"is_reset", "env", "episode", *["next_obs"] * (not successors)} - {ids}
    return {name: rows for name, rows in columns.items() if name not in unused}


def warnings_of(report):
    return {one["kind"]: one for one in report["problems"] if one["severity"] != "info"}


def only_advice(columns, kind):
    found = warnings_of(rbtool.inspect_buffer(columns))
    assert list(found) == [kind]
    return dict(re.findall(r"`(\w+): (\S+)`", found[kind]["message"]))


@LAYOUTS
@SUCCESSORS
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", TAXI, "FrozenLake-v1"])
def test_a_true_log_has_no_misplaced_ends(env_id, envs, ids, successors):
    found = warnings_of(rbtool.inspect_buffer(table(env_id, envs, ids, successors)))
    assert set(found) <= {"unflagged_ends"}


@LAYOUTS
@SUCCESSORS
@pytest.mark.parametrize("shift", [-1, 1])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1"])
def test_shifted_flags_get_the_one_advice_that_repairs_them(env_id, envs, ids, successors, shift):
    columns = table(env_id, envs, ids, successors, shift=shift)
    advice = only_advice(columns, "misplaced_end_flags")
    assert advice == {"shift_flags": str(-shift)}
    repaired = rbtool.inspect_buffer(columns, schema=advice)
    true = rbtool.inspect_buffer(table(env_id, envs, ids, successors))
    assert set(warnings_of(repaired)) <= {"unflagged_ends"}
    assert repaired["return"] == true["return"]


def test_a_shift_the_wrong_way_is_told_what_to_add():
    columns = table("CartPole-v1", 1, None, True, shift=1)
    found = warnings_of(rbtool.inspect_buffer(columns, schema={"shift_flags": 1}))
    assert "Add -2 to" in found["misplaced_end_flags"]["message"]


@SUCCESSORS
def test_flags_on_two_rows_are_not_to_be_shifted(successors):
    columns = table("CartPole-v1", 1, None, successors)
    columns["terminated"] |= table("CartPole-v1", 1, None, successors, shift=-1)["terminated"]
    assert only_advice(columns, "misplaced_end_flags") == {}


@LAYOUTS
@SUCCESSORS
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", TAXI])
def test_reset_rows_get_the_one_advice_that_repairs_them(env_id, envs, ids, successors):
    columns = table(env_id, envs, ids, successors, reset_rows=True)
    assert only_advice(columns, "reset_rows") == {"reset_rows": "drop"}
    rows = warnings_of(rbtool.inspect_buffer(columns))["reset_rows"]["rows"]
    assert rows == np.flatnonzero(vector_log(env_id, envs)["is_reset"])[:5].tolist()
    repaired = rbtool.inspect_buffer(columns, schema={"reset_rows": "drop"})
    assert set(warnings_of(repaired)) <= {"unflagged_ends"}
    assert repaired["steps"] == (~vector_log(env_id, envs)["is_reset"]).sum()


@SUCCESSORS
def test_reset_rows_may_have_the_id_of_the_episode_that_ended(successors):
    columns = table("CartPole-v1", 1, "episode", successors, reset_rows=True)
    columns["episode"] = np.append(0, columns["episode"][:-1])
    assert only_advice(columns, "reset_rows") == {"reset_rows": "drop"}


def test_reset_rows_that_lead_to_the_one_start_need_no_rewards():
    columns = table("FrozenLake-v1", 3, "env", True, reset_rows=True)
    assert only_advice(columns, "reset_rows") == {"reset_rows": "drop"}


def test_with_no_rewards_or_successors_both_causes_are_named():
    columns = table("CartPole-v1", 1, None, False, reset_rows=True)
    del columns["reward"]
    assert only_advice(columns, "misplaced_end_flags") == {"shift_flags": "1", "reset_rows": "drop"}


@pytest.mark.slow
def test_a_stale_reading_after_each_new_goal_is_no_reset(datasets):
    found = warnings_of(rbtool.inspect_buffer(datasets / "d4rl/maze2d-umaze-v1-sparse.hdf5"))
    assert "terminal_without_reset" in found
    assert "misplaced_end_flags" not in found


@pytest.mark.parametrize("has_ids", [False, True])
@pytest.mark.parametrize(("shift", "advice"), [(1, "shift_flags: -1"), (-1, "shift_flags: 1")])
def test_shifted_flags_name_the_true_ends(found, has_ids, shift, advice):
    steps = walks()
    steps[TERMINATED] = steps[DONE] = np.roll(steps[DONE], shift)
    if not has_ids:
        del steps[EPISODE_ID]
    problem = found(steps)["misplaced_end_flags"]
    assert problem.rows == ENDS[:5].tolist()
    assert advice in problem.message


def test_terminals_without_a_reset(found):
    steps = walks([400])
    del steps[EPISODE_ID]
    steps[TERMINATED][[30, 100, 220, 390]] = steps[DONE][[30, 100, 220, 390]] = True
    assert rows_of(found(steps)) == {"terminal_without_reset": [30, 100, 220, 390]}


def test_a_reset_stored_as_the_successor(found):
    steps = walks()
    steps[TERMINATED], steps[TRUNCATED] = steps[TRUNCATED], steps[TERMINATED]
    steps[NEXT_OBSERVATION][ENDS[:-1]] = steps[OBSERVATION][ENDS[:-1] + 1]
    (problem,) = found(steps).values()
    assert (problem.kind, problem.rows[:2]) == ("reset_as_successor", [49, 110])
