"""The schema's `inputs`, `propensity` and `planned_action`, for tables and for other data."""

import numpy as np
import pytest
import yaml

import rbtool
from rbtool.errors import InputError
from rbtool.logs.causes import observed_inputs
from rbtool.training.data import prepare_data
from tests.logs.support import Read, csv

pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

ROWS = "temp,Outside (°C),price,p,action,reward,done / 1,5,30,0.5,0,1,0 / 2,6,31,0.25,1,0,0"
ROWS += " / 3,7,32,1,0,1,1"
BOTH = {"observation": ["temp", "outside"], "inputs": ["OUTSIDE", "pri*"], "propensity": "p"}


def steps(**fields):
    outcomes = {"reward": np.ones((3, 1)), "terminated": np.arange(3)[:, None] == 2}
    seen = np.arange(6.0).reshape(3, 2)
    own = {"observation": seen, "action": np.array([0, 1, 0]), "action_prob": np.full(3, 0.5)}
    return own | {"next": {"observation": seen + 2, **outcomes}} | fields


def test_only_an_input_that_is_not_observed_becomes_a_field(tmp_path, any_chunk_size):
    read = Read(csv(tmp_path, ROWS), BOTH)
    assert (read["inputs.price"], read["propensity"]) == ([30, 31, 32], [0.5, 0.25, 1])
    read.assert_equals(Read(tmp_path, read.data.inferred_schema()))
    for name in ("inputs.price", "propensity"):
        rows = read.arrays.pop(name)
        assert (rows.shape, rows.dtype) == ((3, 1), np.float32)
    read.assert_equals(Read(tmp_path, {"observation": BOTH["observation"]}))


def test_a_guessed_observation_leaves_them_out(tmp_path):
    read = Read(csv(tmp_path, ROWS.replace("price", "d")), {"inputs": "d", "propensity": "p"})
    assert read.data.metadata.observation_names == ["temp", "Outside (°C)"]
    assert read["inputs.d"] == [30, 31, 32]


def test_vectors_are_named_whole_or_by_their_values():
    table = {"obs": np.eye(3), "wind": np.eye(3)[:, :2], "action": np.arange(3)}
    read = Read(table, {"inputs": ["obs[2]", "wind"]})
    assert [name for name in read.arrays if "inputs" in name] == [
        "inputs.wind[0]",
        "inputs.wind[1]",
    ]
    with pytest.raises(InputError, match=r"no column 'obs\[3\]', which the schema gives as inputs"):
        Read(table, {"inputs": "obs[3]"})
    names = ["Temp (°C)", "obs[0]", "obs[1]", "set_a", "set_b"]
    assert observed_inputs(["temp", "obs[1]", "price"], names) == [0, 2]
    assert observed_inputs(["set*", "obs"], names) == [1, 2, 3, 4]


def test_an_input_is_resampled_from_a_long_table(tmp_path):
    rows = "ts,tag,value / 0,temp,1 / 0,valve,0.5 / 0,price,30 / 70,price,40 / 120,temp,2"
    schema = {"long": {"name": "tag", "value": "value"}, "time": {"every": "1min"}}
    schema |= {"action": "valve", "inputs": "price"}
    read = Read(csv(tmp_path, rows), schema)
    assert (read["observation"], read["inputs.price"]) == ([1, 1, 2], [30, 30, 40])
    with pytest.raises(InputError, match="`propensity` is for rows that are steps"):
        Read(tmp_path, schema | {"propensity": "temp"})


def test_they_survive_converting_and_holding_out_and_do_not_change_training(tmp_path):
    random = np.random.default_rng(0)
    table = {name: random.random(200) for name in ("obs", "price", "p", "reward")}
    table |= {"action": random.integers(2, size=200), "done": np.arange(200) % 5 == 4}
    schema = {"inputs": "price", "propensity": "p"}
    rbtool.convert(table, tmp_path / "saved", schema=schema)
    Read(tmp_path / "saved", {"inputs": "price"}).assert_equals(Read(table, schema))

    (held_out,) = prepare_data([Read(table, schema).data], holdout=0.2).held_out
    chunk = next(held_out.chunks())
    rows = np.isin(table["obs"], chunk["observation",])
    assert chunk["inputs", "price"].ravel().tolist() == table["price"][rows].tolist() != []
    keys = {"train.steps": 3, "agent.hidden_sizes": [4], "train.holdout": 0.2}
    runs = [
        rbtool.train("agent=cql", keys, data=table, schema=own, out=tmp_path / str(number)).out
        for number, own in enumerate((schema, {"ignore": ["price", "p"]}))
    ]
    first, second = (rbtool.load_policy(run).state_dict() for run in runs)
    assert all(first[name].equal(second[name]) for name in first)


@pytest.mark.parametrize(
    ("keys", "cell", "message"),
    [
        ({"inputs": "action"}, "1", "names 'action', which is the action"),
        ({"inputs": "re*"}, "1", "names 'reward', which is the reward"),
        ({"inputs": "reward", "reward": "2 * reward"}, "1", "which is the reward"),
        ({"inputs": "done"}, "1", "which is the end flag"),
        ({"inputs": "prize"}, "1", "Did you mean 'price'"),
        ({"inputs": "p"}, "high", "row 3, column 'p'.*An input is a number"),
        ({"propensity": "p"}, "25", "row 3, column 'p': the propensity 25 .* percentage"),
        ({"propensity": "p"}, "-1.4", "row 3.* log-probability"),
        ({"propensity": "p"}, "0", "row 3.* had some chance"),
        ({"propensity": "p"}, "", "row 3.* empty"),
        ({"propensity": "p*"}, "1", "Name one column"),
        ({"propensity": "reward", "reward": "reward"}, "1", "Give it one role"),
        ({"propensity": "p", "action": {"low": 0, "high": 1}}, "1", "are continuous"),
    ],
)
def test_a_table_is_refused_with_the_cause(tmp_path, keys, cell, message):
    with pytest.raises(InputError, match=message):
        Read(csv(tmp_path, ROWS.replace("0.25", cell)), {"observation": "temp"} | keys)


def test_a_propensity_stays_with_its_action(tmp_path):
    opening = csv(tmp_path, "obs,action,p,reward,done / 1,,0,,0 / 2,1,0.25,1,0 / 3,0,0.75,0,1")
    read = Read(opening, {"propensity": "p"})
    assert (read["action"], read["propensity"]) == ([1, 0], [0.25, 0.75])
    held = Read(csv(tmp_path, ROWS.replace("0.25", "")), BOTH | {"missing": "hold"})
    assert held["propensity"] == [0.5, 1]


def test_other_data_names_fields_and_observations():
    data = steps(infos={"price": np.array([3, 4, 5])})
    Read(data, {"inputs": "observation[1]"}).assert_equals(Read(data))
    read = Read(data, {"inputs": ["observation", "infos.*"], "propensity": "action_prob"})
    assert read.arrays["inputs.infos.price"].tolist() == [[3], [4], [5]]
    assert read.arrays["inputs.infos.price"].dtype.kind == "f"
    assert read.arrays["propensity"].tolist() == [[0.5]] * 3
    gap = steps(price=np.array([3, np.nan, 5]))
    assert Read(gap, {"inputs": "price", "missing": "hold"})["inputs.price"] == [3, 3, 5]


@pytest.mark.parametrize(
    ("fields", "schema", "message"),
    [
        ({}, {"inputs": "observation[2]"}, "no column"),
        ({}, {"inputs": "reward"}, "which is the reward"),
        ({"day": np.array(list("abc"))}, {"inputs": "day"}, "is not a number"),
        ({"price": np.array([3, np.nan, 5])}, {"inputs": "price"}, "row 1: 'price' holds NaN"),
        ({}, {"propensity": "action"}, "Name a field of its own"),
        ({"logp": np.array([0, -1.0, 0])}, {"propensity": "logp"}, "row 1.* log-probability"),
        ({"action": np.full((3, 1), 0.3)}, {"propensity": "action_prob"}, "are continuous"),
    ],
)
def test_other_data_is_refused_with_the_cause(fields, schema, message):
    with pytest.raises(InputError, match=message):
        Read(steps(**fields), schema)


PLANNED = "temp,wish_b,wish_a,a,b,reward / 1,4,1,1.5,4.5,1 / 2,5,2,2.5,5.5,0 / 3,6,3,3.5,6.5,1"
PLAN = {"action": ["a", "b"], "planned_action": ["wish_a", "wish_b"]}


def test_a_plan_is_a_field_in_the_actions_order_that_survives_converting(tmp_path):
    log = csv(tmp_path, PLANNED)
    read = Read(log, PLAN)
    assert read.data.metadata.observation_names == ["temp"]
    assert read.arrays["planned_action"].tolist() == [[1, 4], [2, 5], [3, 6]]
    read.assert_equals(Read(log, read.data.inferred_schema()))
    rbtool.convert(log, tmp_path / "saved", schema=PLAN)
    Read(tmp_path / "saved").assert_equals(read)


def test_a_plan_stays_with_its_action(tmp_path):
    schema = {"planned_action": "wish"}
    rows = "obs,action,wish,reward,done / 1,,0,,0 / 2,1.5,1,1,0 / 3,2.5,2,0,1"
    assert Read(csv(tmp_path, rows), schema)["planned_action"] == [1, 2]
    held = Read(csv(tmp_path, PLANNED.replace("2,5,2", "2,5,")), PLAN | {"missing": "hold"})
    assert held.arrays["planned_action"].tolist() == [[1, 4], [3, 6]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"planned_action": "wish_a"}, "has 1 value in each step .* the action has 2"),
        ({"action": "reward", "planned_action": "wish_a"}, "are discrete. Give their `propensity`"),
        ({"planned_action": ["a", "b"]}, "'a' is both the `planned_action` and the `action`"),
        ({"observation": ["temp", "wish_a"]}, "Give it one role"),
        ({"inputs": "wish_b"}, "which is the planned action"),
        ({"time": {"every": "1min"}}, "`planned_action` is for rows that are steps"),
    ],
)
def test_a_plan_is_refused_with_the_cause(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        Read(csv(tmp_path, PLANNED), PLAN | keys)


def test_other_data_names_the_fields_of_its_plan():
    data = steps(action=np.full((3, 2), 0.5), x=np.arange(3), y=np.array([3, np.nan, 5]))
    read = Read(data, {"planned_action": ["y", "x"], "missing": "split"})
    assert read.arrays["planned_action"].tolist() == [[3, 0], [5, 2]]
    for given, keys, message in [
        (data, {"planned_action": ["y", "x"]}, "row 1: the planned action holds NaN"),
        (data, {"planned_action": "x"}, "the action has 2"),
        (data, {"planned_action": "observation"}, "Name a field of its own"),
        (data, {"planned_action": ["x", "y"], "inputs": "x"}, "which is the planned action"),
        (steps(), {"planned_action": "action_prob"}, "are discrete"),
    ]:
        with pytest.raises(InputError, match=message):
            Read(given, keys)


def test_a_written_schema_has_blanks_where_the_keys_may_help(tmp_path):
    log, written = csv(tmp_path, ROWS.replace(",p,", ",action_prob,")), tmp_path / "schema.yaml"
    report = rbtool.inspect_buffer(log, schema={"observation": "temp"}, write_schema=written)
    assert any("'action_prob' is the chance" in one["message"] for one in report["problems"])
    assert yaml.safe_load(written.read_text()).items() >= {("inputs", None), ("propensity", None)}
    assert Read(log, written)["observation"] == [1, 2, 3]
