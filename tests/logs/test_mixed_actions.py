"""Actions of several columns with a choice among them, in tables and in other data."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from rbtool.analysis.checks.determinism import are_parts_determined
from rbtool.analysis.inspection import summarize
from rbtool.analysis.summary import infer_action_space
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError
from rbtool.sources import open_source
from tests.logs.support import Read, csv

ROWS = "obs,setpoint,pump,fan,reward / 1,70,run,on,0 / 2,80,Idle,off,0 / 3,75,run,off,0"
PUMP, SETPOINT = {"labels": ["run", "idle", "flush"]}, {"low": 60, "high": 90}
ACTION = {"setpoint": SETPOINT, "pump": PUMP}


def test_each_column_becomes_a_part_of_a_dict(tmp_path, any_chunk_size):
    reward = "(pump == 'run') + (prev.pump == 'idle') * 10"
    read = Read(csv(tmp_path, ROWS), {"action": ACTION, "reward": reward})
    assert (read["action.setpoint"], read["action.pump"]) == ([70, 80, 75], [0, 1, 0])
    assert read["reward"] == [1, 0, 11]
    metadata = read.data.metadata
    assert list(metadata.action_space.items()) == [("setpoint", Box(60, 90)), ("pump", Discrete(3))]
    assert metadata.action_labels == {"pump": ["run", "idle", "flush"]}
    assert Metadata.from_json(metadata.to_json()) == metadata


def test_a_list_of_words_and_numbers_is_read_without_more_said(tmp_path, any_chunk_size):
    read = Read(path := csv(tmp_path, ROWS), {"action": ["pump", "setpoint", "fan"]})
    assert (read["action.pump"], read["action.fan"]) == ([1, 0, 1], [1, 0, 0])
    assert "'pump': 'Idle', 'run'; 'fan'" in read.notes["inferred_action_labels"].message
    space = infer_action_space(summarize(read.data))
    assert list(space.values()) == [Discrete(2), Box(70, 80), Discrete(2)]
    written = read.data.inferred_schema()
    assert written["action"] == {
        "pump": {"labels": ["Idle", "run"]},
        "setpoint": {},
        "fan": {"labels": ["off", "on"]},
    }
    Read(path, written).assert_equals(read)


def test_one_entry_labels_every_column_that_it_matches(tmp_path):
    path = csv(tmp_path, "obs,v1,v2 / 1,open,0 / 2,shut,open")
    read = Read(path, {"action": {"v*": {"labels": ["shut", "open"]}}})
    assert (read["action.v1"], read["action.v2"]) == ([1, 0], [0, 1])
    assert read.data.metadata.action_space == Dict(v1=Discrete(2), v2=Discrete(2))


def test_numbers_and_bounded_words_stay_amounts(tmp_path):
    read = Read(
        csv(tmp_path, ROWS), {"action": {"fan": {"low": 0, "high": 1}, "setpoint": SETPOINT}}
    )
    assert read["action"] == [[1, 70], [0, 80], [0, 75]]
    read = Read(csv(tmp_path, "obs,a,b / 1,0,0.5 / 2,1,0.7"), {"action": ["a", "b"]})
    assert "only 0 and 1 in 'a'" in read.notes["inferred_continuous_actions"].message


def test_a_long_table_holds_a_choice_between_its_readings(tmp_path):
    rows = "time,tag,value / 0,temp,1 / 0,pump,run / 0,setpoint,70 / 60,temp,2 / 60,setpoint,80"
    schema = {"long": {"name": "tag", "value": "value"}, "observation": "temp", "action": ACTION}
    read = Read(csv(tmp_path, f"{rows} / 120,pump,idle"), schema)
    assert (read["action.pump"], read["action.setpoint"]) == ([0, 0, 1], [70, 80, 80])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"action": {"setpoint": SETPOINT, "obs": None}}, "Give low and high for 'obs' too"),
        ({"action": {"pump": SETPOINT, "setpoint": SETPOINT}}, "column 'pump'.*list them"),
        ({"action": ACTION | {"fan": {"labels": ["on", "of"]}}}, "'off' is not among"),
        ({"action": ACTION, "reward": "obs", "propensity": "reward"}, "one discrete choice"),
        ({"action": ACTION, "reward": "obs", "planned_action": "reward"}, "amounts alone"),
        ({"action": ACTION, "action_mask": "fan"}, "has several parts"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, schema, message):
    with pytest.raises(InputError, match=message):
        Read(csv(tmp_path, ROWS), schema | {"observation": "obs"})


def steps(action):
    rows = len(next(iter(action.values())) if isinstance(action, dict) else action)
    zeros, flags = np.zeros((rows, 1), np.float32), np.zeros((rows, 1), bool)
    outcome = {"observation": zeros, "reward": zeros, "terminated": flags, "truncated": flags}
    return {"observation": zeros, "action": action, "next": outcome}


@pytest.mark.parametrize(
    "action",
    [
        np.array([[70.0, 1], [80, 0]]),
        {"pump": np.array([1, 0]), "setpoint": np.array([[70.0], [80]])},
    ],
)
def test_a_schema_describes_the_parts_of_data_that_is_no_table(action):
    read = Read(steps(action), {"action": ACTION, "reward": "setpoint * (pump == 'idle')"})
    assert (read["action.pump"], read["reward"]) == ([1, 0], [70, 0])
    assert read.data.metadata.action_space["setpoint"] == Box(60, 90, dtype=np.float64)
    assert read.data.metadata.action_labels == {"pump": PUMP["labels"]}
    with pytest.raises(InputError, match="row 0: the schema has no label for the action '1"):
        Read(steps(action), {"action": ACTION | {"pump": {"labels": ["run"]}}})


def problems(source, schema=None, space=None):
    data = open_source(source, schema)
    data.metadata.action_space = space or data.metadata.action_space
    return {(one.kind, one.field): one.message for one in summarize(data).problems}


def test_each_part_is_checked_by_its_name(tmp_path):
    rows = "".join(
        f" / {n % 7},{90 - 10 * (n % 2)},{'run' if n % 3 else 'idle'}" for n in range(200)
    )
    action = {"setpoint": SETPOINT | {"max_change": 2}, "pump": PUMP}
    found = problems(csv(tmp_path, f"obs,setpoint,pump{rows}"), {"action": action})
    assert "never takes the action pump=flush," in found["unseen_actions", "action"]
    assert "limit of 'setpoint' in up to 50%" in found["saturated_actions", "action.setpoint"]
    assert "199 rows" in found["fast_actions", "action"]


@pytest.mark.parametrize(
    ("space", "unseen"),
    [
        (MultiDiscrete([2, 3]), "actions action[1]=1, action[1]=2,"),
        (MultiBinary(2), "action[1]=1,"),
    ],
)
def test_each_cell_of_an_array_of_choices_is_a_choice(space, unseen):
    found = problems(steps(np.array([[0, 0], [1, 0]] * 60)), space=space)
    assert unseen in found["unseen_actions", "action"]
    assert not [kind for kind, _ in found if kind == "saturated_actions"]


def test_actions_are_determined_only_if_every_part_is():
    random = np.random.default_rng(0)
    states, rows = random.normal(size=(1000, 1)), np.arange(1000)
    ruled = np.column_stack([states > 0, 2 * states])
    assert are_parts_determined(states, ruled, rows, [True, False])
    for column, noise in enumerate([random.integers(2, size=1000), random.normal(size=1000)]):
        varied = ruled.copy()
        varied[:, column] = noise
        assert not are_parts_determined(states, varied, rows, [True, False])
