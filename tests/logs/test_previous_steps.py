"""`prev.` in a reward, for tables and for other data."""

import numpy as np
import pandas as pd
import pytest

from rbtool import InputError
from rbtool.data.steps import REWARD, concatenate
from rbtool.logs.repairs import RepairedDataset
from rbtool.logs.schema import load_schema
from tests.logs.support import Read

pytestmark = pytest.mark.usefixtures("any_chunk_size")

MOVES = {"observation": "temp", "action": "heat", "reward": "-abs(heat - prev.heat)"}
TWO_TANKS = pd.DataFrame(
    {
        "env": [0, 1, 0, 1, 0, 1, 0, 1],
        "temp": [1.0, 2, 3, 4, 5, 6, 7, 8],
        "heat": [0.5, 10.5, 1.5, 30.5, 4.5, 60.5, 9.5, 20.5],
        "done": [0, 0, 1, 0, 0, 0, 0, 0],
    }
)


def test_a_first_step_has_made_no_move():
    assert Read(TWO_TANKS, MOVES)["reward"] == [0, 0, -1, -20, 0, -30, -5, -40]


def test_no_move_is_measured_across_a_dropped_row():
    table = {"temp": [1, 2, np.nan, 4, 5], "heat": [0.5, 1.5, 3.5, 7.5, 15.5]}
    assert Read(table, MOVES | {"missing": "split"})["reward"] == [0, -1, 0, -8]


def test_a_reward_may_look_both_ways():
    table = {"TI.PV": [1, 2, 4, 8], "act": ["off", "low", "low", "off"]}
    reward = 'next.TI.PV - prev.TI.PV + 100 * (prev.act == "off")'
    assert Read(table, {"observation": "TI.PV", "reward": reward})["reward"] == [101, 103, 6]


@pytest.mark.parametrize("pump", [{}, {"labels": ["run", "idle"]}])
def test_words_are_told_apart_from_those_of_another_step(pump):
    table = {"grade": list("ABBBA"), "pump": ["idle", "Idle", "run", "run", "idle"], "heat": 0.5}
    schema = {"observation": "grade", "action": {"pump": pump, "heat": {}}}
    reward = {"reward": "(pump != prev.pump) + 10 * (next.grade == grade)"}
    assert Read(pd.DataFrame(table), schema | reward)["reward"] == [0, 10, 11, 0]
    steps = Read(pd.DataFrame(table), schema | {"reward": "0"}).data
    repaired = concatenate(list(RepairedDataset(steps, load_schema(reward)).chunks()))
    assert repaired[REWARD][:, 0].tolist() == [0, 10, 11, 0]
    with pytest.raises(InputError, match=r"'idle' is not a number\. In a formula, compare"):
        Read(pd.DataFrame(table), schema | {"reward": "pump - prev.pump"})


def test_a_column_that_is_named_so_is_read_as_it_is():
    table = {"temp": [1, 2], "heat": [0.5, 1.5], "prev.heat": [4.5, 0.5]}
    assert Read(table, MOVES)["reward"] == [-4, -1]


@pytest.mark.parametrize("reward", [MOVES["reward"], "prev.observation[0] - temp"])
def test_other_data_gets_the_rewards_of_its_table(reward):
    steps = Read(TWO_TANKS, MOVES | {"reward": "0"}).data
    repaired = RepairedDataset(steps, load_schema({"reward": reward}))
    expected = Read(TWO_TANKS, MOVES | {"reward": reward.replace("observation[0]", "temp")})
    for _ in range(2):  # Each pass starts anew.
        assert concatenate(list(repaired.chunks()))[REWARD][:, 0].tolist() == expected["reward"]


def test_an_unknown_column_is_named():
    with pytest.raises(InputError, match=r"reads 'prev\.heet'"):
        Read(TWO_TANKS, MOVES | {"reward": "prev.heet"})
