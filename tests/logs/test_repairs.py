"""The schema file, and the repairs that it makes to data that is not a table."""

import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool import InputError
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.steps import concatenate, dotted
from rbtool.formats.memory import from_columns
from rbtool.formats.notes import ENDS_NOT_RECORDED
from rbtool.logs.repairs import RepairedDataset
from rbtool.logs.schema import ActionSchema, TimeSchema, load_schema
from rbtool.sources import open_source
from tests.formats.support import make_steps
from tests.helpers import write_d3rlpy_v1
from tests.logs.support import Read

pytestmark = pytest.mark.usefixtures("any_chunk_size")


def test_a_file(tmp_path):
    (tmp_path / "schema.yaml").write_text(
        "observation: [temp, 007]\n"
        "action: {mode: {labels: [off, on, 1.0]}}\n"
        "time: {column: ts, max_gap: 1h30min, day_first: true}\n"
        "time_limit: 200\nterminated:\nmissing: Split\n"
    )
    schema = load_schema(tmp_path / "schema.yaml")
    assert schema.observation == ("temp", "007")
    assert schema.action == {"mode": ActionSchema(labels=("off", "on", "1.0"))}
    assert schema.time == TimeSchema(column=("ts",), max_gap=5400, day_first=True)
    assert (schema.time_limit, schema.missing) == (200, "split")
    assert load_schema(schema) is schema


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("obsevation: [a]", "obsevation is not a known key. Did you mean 'observation'"),
        ("time: {colum: ts}", "time.colum is not a known key. Did you mean 'column'"),
        ("missing: splt", "missing must be error, split or hold"),
        ("time: {max_gap: 15 parsecs}", "time.max_gap must be a duration.*'15 parsecs'"),
        ("time: {zone: Europe/Berln}", "Did you mean 'Europe/Berlin'"),
        ("time_limit: 0", "at least 1"),
        ("shift_flags: 1.5", "whole number"),
        ("action: {u: {low: 1}}", "both low and high"),
        ("action: {u: {low: 1, high: 1}}", "below high"),
        ("action: {u: {labels: [a, A]}}", "each label once"),
        ("terminated: true", "terminated must be a column, a list or false"),
        ("terminated: false\nends: terminal", "nothing to do"),
        ("ends: terminal\nends: truncated", "line 2: 'ends' is given twice"),
        ("reward: !!python/name:os.getcwd", "not valid YAML"),
        ("[a, b]", "must be a set of keys"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, text, message):
    (tmp_path / "schema.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_schema(tmp_path / "schema.yaml")


def steps(ids, terminals=(), **changes):
    """The observation is the row's number, and its successor half a step on."""
    numbers = np.arange(len(ids), dtype=np.float32)[:, None]
    terminated = np.isin(numbers, terminals)
    fields = {
        "observation": numbers,
        "action": np.arange(len(ids)) % 2,
        "next.observation": numbers + 0.5,
        "next.reward": np.ones_like(numbers),
        "next.terminated": terminated,
        "next.truncated": np.zeros_like(terminated),
        "next.done": terminated,
        "collector.traj_ids": np.array(ids),
    }
    return from_columns({tuple(name.split(".")): rows for name, rows in (fields | changes).items()})


def repaired(source, **schema):
    data = RepairedDataset(source, load_schema(schema))
    first, notes = concatenate(list(data.chunks())), list(data.notes)
    again = concatenate(list(data.chunks()))
    assert data.notes == notes
    assert all(np.array_equal(first[key], again[key]) for key in first)
    return data, {
        dotted(key[-1:] if key[0] != "next" else key): rows.reshape(-1).tolist()
        for key, rows in first.items()
    }


def test_time_limits_and_ends_of_interleaved_episodes():
    source = steps([7, 8, 7, 8, 8, 9], terminals=[2, 4])
    data, got = repaired(source, time_limit=3, ends="terminal")
    assert got["next.terminated"] == [0, 0, 1, 0, 0, 1]
    assert got["next.truncated"] == [0, 0, 0, 0, 1, 0]
    assert got["next.done"] == [0, 0, 1, 0, 1, 1]
    assert got["traj_ids"] == [7, 8, 7, 8, 8, 9]
    assert {note.kind: note.rows for note in data.notes} == {
        "unflagged_ends": [5],
        "time_limit_applied": [4],
    }
    _, got = repaired(source, terminated=False)
    assert (sum(got["next.terminated"]), got["next.truncated"]) == (0, [0, 0, 1, 0, 1, 0])


def test_ends_that_only_the_reader_flagged_can_be_terminal():
    source = steps([0, 1], **{"next.truncated": np.ones((2, 1), bool)})
    assert repaired(source, ends="terminal")[1]["next.terminated"] == [0, 0]
    source.note(ENDS_NOT_RECORDED)
    assert repaired(source, ends="terminal")[1]["next.terminated"] == [1, 1]


@pytest.mark.parametrize("ids", [[0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 2, 2]])
def test_shifted_flags_number_episodes_anew_whether_ids_followed_them_or_not(ids):
    _, got = repaired(steps(ids, terminals=[2, 4]), shift_flags=-1)
    assert (got["next.terminated"], got["traj_ids"]) == ([0, 1, 0, 1, 0, 0], [0, 0, 1, 1, 2, 2])


def test_flags_of_interleaved_episodes_move_within_their_own():
    _, got = repaired(steps([0, 1, 0, 1], terminals=[0, 1]), shift_flags=1)
    assert (got["next.terminated"], got["traj_ids"]) == ([0, 0, 1, 1], [0, 1, 0, 1])


def test_shifted_flags_pair_lost_successors_anew(tmp_path):
    path = write_d3rlpy_v1(
        tmp_path / "a.h5", observations=np.float32([[0], [1], [2], [3], [4], [5]])
    )
    read = Read(path, {"shift_flags": 1})
    assert read.data.format == "d3rlpy-v1"
    assert read["next.observation"] == [1, 2, 3, 3, 5, 5]
    assert read["missing"] == [0, 0, 0, 1, 0, 1]


def test_split_and_hold():
    observations = np.float32([[0], [np.nan], [np.inf], [3], [4], [5]])
    successors = np.float32([[np.nan], [3], [4], [5], [6], [7]])
    source = steps([0, 1, 0, 1, 0, 1], observation=observations)
    _, got = repaired(source, missing="split")
    assert (got["observation"], got["traj_ids"]) == ([0, 3, 4, 5], [0, 1, 2, 1])
    assert got["next.truncated"] == [1, 0, 0, 0]
    source = steps([0, 1, 0, 1, 0, 1], observation=observations, **{"next.observation": successors})
    data, got = repaired(source, missing="hold")
    assert (got["observation"], got["next.observation"]) == ([0, 0, 3, 4, 5], [0, 4, 5, 6, 7])
    assert "in 2 rows" in data.notes[0].message
    assert "dropped 1 row" in data.notes[1].message
    assert np.isnan(observations[1])
    with pytest.raises(InputError, match="row 1: 'observation' holds NaN"):
        repaired(steps([0] * 6, observation=observations), missing="error")


def test_gaps():
    _, got = repaired(steps([0] * 3, timestamp=np.array([0.0, 1, 9])), time={"max_gap": "2s"})
    assert (got["traj_ids"], got["next.missing"]) == ([0, 0, 1], [0, 1, 0])
    assert got["next.observation"] == [0.5, 1, 2.5]


def test_actions():
    data, _ = repaired(steps([0, 0]), action={"valve": {"low": 0, "high": 5}})
    assert data.metadata.action_space == spaces.Box(0, 5, (1,))
    assert (data.metadata.action_names, next(data.chunks())["action",].dtype) == (["valve"], "f4")
    data, got = repaired(steps([0, 0]), action={"labels": ["a", "b"]}, reward="action == 'b'")
    assert (data.metadata.action_labels, got["next.reward"]) == (["a", "b"], [0, 1])


def test_computed_rewards(tmp_path):
    source = steps([0, 0, 0])
    source.metadata.observation_names = ["temp"]
    _, got = repaired(source, reward="10 * reward + next.temp - observation[0] + action")
    assert got["next.reward"] == [10.5, 11.5, 10.5]
    path = write_d3rlpy_v1(
        tmp_path / "a.h5", observations=np.float32([[0], [1], [2], [3], [4], [5]])
    )
    read = Read(path, {"reward": "next.observation[0]"})
    assert (read["reward"], read["terminated"]) == ([1, 2, 4, 5], [0, 1, 0, 0])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"observation": ["a"]}, "`observation` is about a table's columns"),
        ({"terminated": "done"}, "`terminated` is about a table's columns"),
        ({"time": {"max_gap": 3}}, "only where the steps have a 'timestamp'"),
        ({"action": ["a"]}, "cannot pick columns"),
        ({"action": {"labels": ["only"]}}, "row 1: the schema has no label for the action '1'"),
        ({"action": {"low": [0, 0], "high": 1}}, "gives 2 bounds"),
        ({"reward": "next.action"}, "has no such numbers"),
        ({"shift_flags": 1}, "no end flags to move"),
    ],
)
def test_keys_that_cannot_apply_are_refused(schema, message):
    with pytest.raises(InputError, match=message):
        repaired(steps([0, 0]), **schema)


def test_rows_that_form_no_episodes_take_no_episode_rules():
    source = steps([0, 0], terminals=[0])
    source.episodic = False
    with pytest.raises(InputError, match="form no episodes"):
        repaired(source, time_limit=1)
    assert repaired(source, terminated=False)[1]["next.truncated"] == [1, 0]


def test_each_key_that_does_nothing_is_reported():
    data, _ = repaired(steps([0, 0], terminals=[1]), time_limit=5, ends="terminal")
    assert [(note.kind, note.severity) for note in data.notes] == [
        ("unused_schema_key", "warning")
    ] * 2


@pytest.mark.filterwarnings("error")
def test_the_read_only_rows_of_a_repaired_save_never_reach_torch(tmp_path):
    rbtool.convert(make_steps(), tmp_path / "saved")
    chunk = next(open_source(tmp_path / "saved", {"ends": "terminal"}).chunks())
    observations = steps_to_tensordict(chunk)["observation"].numpy()
    assert not np.shares_memory(observations, chunk["observation",])
