"""Columns, episodes and values of a person's own log."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import yaml
from gymnasium import spaces

from rbtool import InputError, load_dataset
from rbtool.jobs.inspect_buffer import inspect_buffer
from rbtool.logs.schema import UnnamedColumnsError
from tests.logs.support import Read, as_npz, csv


def test_the_published_log(datasets):
    path = datasets / "csv" / "cartpole_data.csv"
    report = inspect_buffer(path)
    names = ("format", "steps", "transitions", "episodes", "truncated", "unfinished_episodes")
    assert [report[name] for name in names] == ["csv", 2427, 2427, 100, 100, 0]
    assert report["return"]["mean"] == pytest.approx(24.27)
    (warning,) = (one for one in report["problems"] if one["kind"] == "unflagged_ends")
    assert warning["severity"] == "warning"
    assert "ends: terminal" in warning["message"]
    assert inspect_buffer(path, schema={"ends": "terminal"})["terminated"] == 100


def test_flags_end_episodes_and_the_following_row_is_the_successor(tmp_path, any_chunk_size):
    rows = "obs_1,obs_0,act,reward,done,note / 1,0,0,1,0,a / 3,2,1,2,1,b / 5,4,1,3,0,c / 7,6,0,4,0,"
    read = Read(csv(tmp_path, rows))
    assert read["observation"] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert read["next.observation"] == [[2, 3], [2, 3], [6, 7], [6, 7]]
    assert read["missing"] == [0, 1, 0, 1]
    assert (read["terminated"], read["truncated"]) == ([0, 1, 0, 0], [0, 0, 0, 1])
    assert (read["reward"], read["action"], read["ids"]) == (
        [1, 2, 3, 4],
        [0, 1, 1, 0],
        [0, 0, 1, 1],
    )
    dtypes = [read.arrays[name].dtype for name in ("observation", "action", "collector.traj_ids")]
    assert dtypes == [np.float32, np.int64, np.int64]
    assert read.data.metadata.observation_names == ["obs_0", "obs_1"]
    assert "'note'" in read.notes["unused_columns"].message
    assert list(read.notes["unflagged_ends"].rows) == [3]


def test_interleaved_ids_keep_their_rows_in_place(tmp_path, any_chunk_size):
    rows = (
        "episode,state,action,done / b,0,0,0 / a,10,0,0 / b,1,0,1 / a,11,0,0 / b,2,0,0 / a,12,0,0"
    )
    read = Read(csv(tmp_path, rows))
    assert read["observation"] == [0, 10, 1, 11, 2, 12]
    assert read["next.observation"] == [1, 11, 1, 12, 2, 12]
    assert read["ids"] == [0, 1, 0, 1, 2, 1]
    assert read["truncated"] == [0, 0, 0, 0, 1, 1]
    assert "next.reward" not in read.arrays


def test_breaks_in_continuity_end_episodes(tmp_path, any_chunk_size):
    path = csv(tmp_path, "obs,next_obs,action / 0,1,0 / 1,2,0 / 5,6,0 / 6,7,0 / 7,8,0")
    read = Read(path)
    assert (read["ids"], read["next.observation"]) == ([0, 0, 1, 1, 1], [1, 2, 6, 7, 8])
    assert "next.missing" not in read.arrays
    read = Read(path, {"ends": "terminal", "time_limit": 3})
    assert (read["terminated"], read["truncated"]) == ([0, 1, 0, 0, 0], [0, 0, 0, 0, 1])


@pytest.mark.parametrize(
    ("schema", "terminated", "truncated", "ids"),
    [
        ({"shift_flags": 1}, [0, 0, 1, 0, 1], [0, 0, 0, 0, 0], [0, 0, 0, 1, 1]),
        ({"shift_flags": -1}, [1, 0, 1, 0, 0], [0, 0, 0, 0, 1], [0, 1, 1, 2, 2]),
        ({"terminated": False}, [0, 0, 0, 0, 0], [0, 1, 0, 1, 1], [0, 0, 1, 1, 2]),
        ({"time_limit": 2}, [0, 0, 0, 0, 0], [0, 1, 0, 1, 1], [0, 0, 1, 1, 2]),
    ],
)
def test_flag_repairs(schema, terminated, truncated, ids):
    read = Read({"obs": np.arange(5), "act": np.zeros(5), "done": [0, 1, 0, 1, 0]}, schema)
    assert (read["terminated"], read["truncated"], read["ids"]) == (terminated, truncated, ids)


def test_without_ids_flags_or_times_each_file_is_an_episode(tmp_path):
    csv(tmp_path, "obs,action / 3,0", "run10.csv")
    csv(tmp_path, "action,OBS / 0,1 / 0,2", "run2.csv")
    read = Read(tmp_path)
    assert (read["observation"], read["ids"]) == ([1, 2, 3], [0, 0, 1])


def test_ids_that_start_again_in_each_file_are_new_episodes(tmp_path):
    for name in ("a.csv", "b.csv"):
        csv(tmp_path, "episode,obs,action / 0,1,0 / 0,2,0 / 1,3,0", name)
    assert Read(tmp_path)["ids"] == [0, 0, 1, 2, 2, 3]


def test_labels(tmp_path, any_chunk_size):
    path = csv(tmp_path, "obs,action / 0,low / 1, High / 2,none / 3,LOW.\0")
    read = Read(path)
    assert (read["action"], read.data.metadata.action_labels) == (
        [1, 0, 2, 1],
        ["High", "low", "none"],
    )
    read = Read(path, {"action": {"action": {"labels": ["none", "low", "mid", "high"]}}})
    assert (read["action"], read.data.metadata.action_space) == ([1, 3, 0, 1], spaces.Discrete(4))
    with pytest.raises(InputError, match=r"row 3, column 'action': 'High'.*Did you mean 'hi'"):
        Read(path, {"action": {"labels": ["none", "low", "hi"]}})


def test_whole_numbers_are_discrete_unless_bounded_or_far_from_zero():
    table = {"obs": [0, 1], "a0": [0, 3], "setpoint": [60, 90]}
    assert Read(table).arrays["action"].dtype == np.int64
    assert Read(table, {"action": "setpoint"}).arrays["action"].tolist() == [[60], [90]]
    bounds = {"setpoint": {"low": 50, "high": 95}, "a0": {"low": 0, "high": 5}}
    read = Read(table, {"action": bounds})
    assert read["action"] == [[60, 0], [90, 3]]
    assert read.data.metadata.action_space == spaces.Box(np.float32([50, 0]), np.float32([95, 5]))


def test_masks(tmp_path):
    read = Read(csv(tmp_path, "obs,action,mask_0,mask_1,mask_2 / 0,0,1,0,1 / 1,1,no,yes,no"))
    assert read["action_mask"] == [[1, 0, 1], [0, 1, 0]]
    assert read["next.action_mask"] == [[0, 1, 0], [1, 1, 1]]
    assert read.data.metadata.action_space == spaces.Discrete(3)


def test_observations_are_float64_only_where_float32_would_lose_something(tmp_path):
    def dtype(source):
        return Read(source).arrays["observation"].dtype

    assert dtype(csv(tmp_path, "obs,act / 0.1,0 / 0.7,0")) == np.float32
    assert dtype(csv(tmp_path, "obs,act / 5000000.1,0 / 5000000.7,0")) == np.float64
    assert dtype({"obs": [0.1, 0.7], "act": [0, 0]}) == np.float64
    assert dtype({"obs": np.float32([0.1, 0.7]), "act": [0, 0]}) == np.float32


def test_unnamed_observations_are_the_other_numbers(tmp_path):
    read = Read(csv(tmp_path, "step,x,v,who,action,next_v,next_x / 0,1,2,me,0,4,3"))
    assert (read["observation"], read["next.observation"]) == ([[1, 2]], [[3, 4]])
    assert read.notes["guessed_observation"].severity == "warning"


def test_kept_columns_become_fields(tmp_path, any_chunk_size):
    path = csv(tmp_path, "obs,action,site,fold / 0,0,south,1 / 1,0,north,2")
    read = Read(path, {"keep": ["site", "fold"]})
    assert (read["site"], read["fold"]) == (["south", "north"], [1, 2])


ARRAYS = {
    "observations": np.float32([[0, 0.5], [1, 1.5], [2, 2.5]]),
    "actions": np.float32([[0.25], [0.5], [0.75]]),
    "rewards": np.float32([1, 2, 3]),
    "terminals": np.array([False, True, False]),
    "timeouts": np.array([False, False, True]),
}
FRAME = pd.DataFrame({name: list(rows) for name, rows in ARRAYS.items()})
RECORDS = [{name: rows[i].tolist() for name, rows in ARRAYS.items()} for i in range(3)]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("csv", lambda path: FRAME.to_csv(path)),
        ("csv", lambda path: pd.DataFrame(RECORDS).to_csv(path, sep="\t", compression="gzip")),
        ("parquet", lambda path: FRAME.to_parquet(path)),
        ("jsonl", lambda path: path.write_text("\n\n".join(map(json.dumps, RECORDS)))),
        ("jsonl", lambda path: path.write_text(json.dumps(RECORDS, indent=1))),
        ("npz", lambda path: as_npz(path, **ARRAYS, infos=np.array([{}] * 3))),
        ("npz", lambda path: as_npz(path, **{n: np.asfortranarray(a) for n, a in ARRAYS.items()})),
    ],
)
def test_every_format_gives_the_same_steps(tmp_path, any_chunk_size, name, write):
    write(tmp_path / "log")
    read = Read(tmp_path / "log")
    assert read.data.format == name
    assert (read["terminated"], read["truncated"]) == ([0, 1, 0], [0, 0, 1])
    read.assert_equals(Read(ARRAYS))


def test_frames_and_tensors_give_the_same_steps():
    tensors = {name: torch.tensor(rows) for name, rows in ARRAYS.items()}
    tensors["observations"].requires_grad_()
    for source in (FRAME, pa.Table.from_pylist(RECORDS), tensors):
        Read(source).assert_equals(Read(ARRAYS))
    assert load_dataset(FRAME)["next", "reward"].tolist() == [[1], [2], [3]]


def test_images_keep_their_shape_and_dtype():
    frames = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    read = Read({"obs": frames, "act": [0, 1]})
    np.testing.assert_array_equal(read.arrays["observation"], frames, strict=True)
    np.testing.assert_array_equal(read.arrays["next.observation"], frames[[1, 1]], strict=True)


def test_nested_json_gives_dotted_columns(tmp_path):
    path = csv(tmp_path, '# Made by hand / {"state": {"x": 1, "v": [2, 3]}, "action": "left"}')
    assert Read(path).data.metadata.observation_names == ["state.x", "state.v[0]", "state.v[1]"]


def test_the_inferred_schema_gives_the_same_steps(tmp_path):
    rows = "Time,env,Obs 1,Obs 2,Action,r,done / 13/01/2024 10:00,a,1,2,on,1,0"
    path = csv(tmp_path, f"{rows} / 13/01/2024 10:01,a,2,3,off,1,0")
    read = Read(path, {"time": {"max_gap": "1.5min"}})
    schema = read.data.inferred_schema()
    assert schema["time"] == {"column": "Time", "day_first": True, "max_gap": "90s"}
    assert schema["action"] == {"Action": {"labels": ["off", "on"]}}
    (tmp_path / "schema.yaml").write_text(yaml.safe_dump(schema))
    again = Read(tmp_path, tmp_path / "schema.yaml")
    again.assert_equals(read)
    assert "inferred_columns" not in again.notes


def test_a_table_with_no_known_action_gives_a_draft_to_fill_in(tmp_path):
    path = csv(tmp_path, "ts,temp,valve,reward / 0,70,0.5,1 / 1,71,0.25,2")
    with pytest.raises(UnnamedColumnsError) as refusal:
        Read(path, {"missing": "split"})
    draft = refusal.value.draft
    assert '# Columns with no role yet: ["temp", "valve"]' in draft
    (tmp_path / "schema.yaml").write_text(draft.replace("\naction:\n", "\naction: valve\n"))
    read = Read(path, tmp_path / "schema.yaml")
    assert (read["observation"], read["action"], read["reward"]) == ([70, 71], [0.5, 0.25], [1, 2])
    assert "rows_dropped" in read.notes


@pytest.mark.parametrize(
    ("source", "schema", "message"),
    [
        ("x,y / 1,2", None, "named like the action. It has 'x', 'y'"),
        ("temp,act / 1,2", {"observation": ["tmep"]}, "no column 'tmep'.*Did you mean 'temp'"),
        ("obs,act", None, "no rows under its header"),
        ("obs,act,act / 1,2,3", None, "2 columns that could be 'act'"),
        ("obs,act,done / 1,2,0 / 1,2,2", None, "row 3, column 'done': '2' is not a flag"),
        ("obs,act / [1 2],0 / [1 2],0 / [1],0", None, "row 4.*has 1 value, and most have 2"),
        ("obs,act / [1 ... 2],0", None, "printed with '...'"),
        ("obs,next_obs,act / [1 2],1,0", None, "observation has 2 values and the next one"),
        ("obs,act / 1,0", {"shift_flags": 1}, "no end flags to move"),
        ('{"obs": 1, "act": 0} / {"obs": 1', None, "row 2 is not JSON"),
        ({"obs": [1, 2, 3], "act": [0]}, None, "'act' in the table has 1 row, and 'obs' has 3"),
        ({"obs": [1, np.nan], "act": [0, 0]}, None, "row 1, column 'obs'.*missing: split"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, source, schema, message):
    with pytest.raises(InputError, match=message):
        Read(csv(tmp_path, source) if isinstance(source, str) else source, schema)


def test_an_npz_log_is_never_unpickled(tmp_path):
    as_npz(tmp_path / "log", state=np.array([{}, {}]), act=np.zeros(2))
    with pytest.raises(InputError, match="never unpickled"):
        Read(tmp_path / "log")


def test_other_content_is_no_table(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "noise").write_bytes(np.random.default_rng(0).bytes(5000))
    (tmp_path / "prose").write_text("A few words, and no table.\nNone at all, in fact.\n")
    for name in ("empty", "noise", "prose"):
        with pytest.raises(InputError, match="is not data that rbtool reads"):
            Read(tmp_path / name)


def test_schemas_and_repairs_need_no_table_library():
    code = (
        "import sys, rbtool.logs.repairs, rbtool.logs.files\n"
        "from rbtool.logs.schema import load_schema; load_schema({'time_limit': 3})\n"
        "assert not {'pandas', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_max_change_makes_whole_numbers_amounts_and_is_written_out(tmp_path):
    path = csv(tmp_path, "obs,heat / 1,0 / 2,1 / 3,2")
    read = Read(path, {"action": {"heat": {"max_change": "2"}}})
    assert read.data.schema.action["heat"].max_change == (2.0,)
    assert read.arrays["action"].dtype == np.float32
    assert read.data.inferred_schema()["action"] == {"heat": {"max_change": 2.0}}


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"max_change": 0}, "above 0"),
        ({"max_change": 1, "labels": ["a", "b"]}, "cannot go with labels"),
        ({"max_change": [1, 1, 1], "low": [0, 0], "high": 1}, "as many as the bounds"),
    ],
)
def test_a_wrong_max_change_is_refused(tmp_path, entry, cause):
    with pytest.raises(InputError, match=f"max_change.*{cause}"):
        Read(csv(tmp_path, "obs,heat / 1,0 / 2,1"), {"action": {"heat": entry}})


def test_an_action_that_is_observed_too_gets_a_warning():
    table, schema = {"temp": [1, 2], "valve": [0.5, 1.5]}, {"action": "valve"}
    note = Read(table, schema | {"observation": ["temp", "valve"]}).notes["deterministic_actions"]
    assert note.severity == "warning" and "'valve' is both observed" in note.message
    assert "deterministic_actions" not in Read(table, schema).notes
