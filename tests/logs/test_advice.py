"""Each repair that a message advises gives the right steps, when it is followed to the letter."""

import re

import numpy as np
import pandas as pd
import pytest
import yaml

import rbtool
from rbtool import InputError
from tests.logs.support import Read, csv


def told(source, schema=None, kind=None):
    """The refusal, or else the message of the problem of that kind."""
    if kind is None:
        with pytest.raises(InputError) as refusal:
            rbtool.inspect_buffer(source, schema=schema)
        return str(refusal.value)
    problems = rbtool.inspect_buffer(source, schema=schema)["problems"]
    return next(one["message"] for one in problems if one["kind"] == kind)


@pytest.fixture
def follow(tmp_path):
    """Reads a source with a schema file that holds one of a message's quoted entries."""

    def read(source, message, choice=0, under=None):
        entry = re.findall(r"`(\w+: [^`]+)`", message)[choice]
        (tmp_path / "advice.yaml").write_text(f"{under}:\n  {entry}" if under else entry)
        return Read(source, tmp_path / "advice.yaml")

    return read


def walk(lengths, **columns):
    """Episode e counts up from 100 e, and its last step is done."""
    steps = np.concatenate([np.arange(length) for length in lengths])
    ids = np.repeat(range(len(lengths)), lengths)
    table = {"obs": 100 * ids + steps, "act": steps % 2, "reward": 1}
    return pd.DataFrame(table | {"done": np.append(steps[1:] == 0, True)} | columns)


def times(seconds):
    return pd.Timestamp("2025-05-20") + pd.to_timedelta(seconds, "s")


@pytest.mark.parametrize("row", [",1", "2"])
def test_empty_cells_and_short_rows(tmp_path, follow, row):
    path = csv(tmp_path, f"obs,act / 0,0 / 1,0 / {row} / 3,0 / 4,0")
    read = follow(path, told(path))
    assert (read["observation"], read["ids"]) == ([0, 1, 3, 4], [0, 0, 1, 1])
    assert read["next.observation"][0::2] == [1, 4]
    if row == ",1":
        assert follow(path, told(path), 1)["observation"] == [0, 1, 1, 3, 4]


def test_final_rows_under_an_id_that_nothing_suggests(tmp_path):
    path = csv(tmp_path, "ward,obs,act,r / a,0,1,1 / a,1,,0 / b,5,1,1 / b,6,,0 / c,8,0,1 / d,9,0,1")
    column = re.search(r"as `episode` in a schema\. It may be '(\w+)'", told(path))[1]
    read = Read(path, {"episode": column})
    assert (read["ids"], read["next.observation"][:2]) == ([0, 1, 2, 3], [1, 6])


def test_ids_that_take_turns(follow):
    table = {"Robot ID": [1, 2] * 3, "obs": [0, 10, 1, 11, 2, 12], "act": [0] * 6}
    assert follow(table, told(table))["next.observation"] == [1, 11, 2, 12, 2, 12]
    assert follow(table, told(table), 1)["ids"] == [0] * 6


@pytest.mark.parametrize("mark", ".,")
def test_decimal_marks(tmp_path, follow, mark):
    path = csv(tmp_path, f"obs;act / 1{mark}250;0 / 2{mark}500;1")
    assert follow(path, told(path))["observation"] == [1.25, 2.5]
    assert follow(path, told(path), 1)["observation"] == [1250, 2500]


def test_a_reward_of_several_values(follow):
    table = {"obs": [0, 1], "act": [0, 0], "Rewards": [[1, 2], [3, 4]]}
    assert follow(table, told(table))["reward"] == [1, 3]


def test_the_order_of_day_and_month(follow):
    table = {"date": ["01/02/2025", "01/03/2025"], "obs": [0, 1], "act": [0, 0]}
    for choice, days in enumerate([28, 1]):
        assert np.diff(follow(table, told(table), choice, "time")["timestamp"]) == 86400 * days


def test_the_zone_of_a_repeated_hour(follow):
    clocks = [f"2025-10-26 02:{minute}" for minute in ("00", "30", "00", "30")]
    table = {"ts": clocks, "obs": [0, 1, 2, 3], "act": [0] * 4}
    read = follow(table, told(table), under="time")
    assert (read["observation"], set(np.diff(read["timestamp"]))) == ([0, 1, 2, 3], {1800})


def test_the_unit_of_a_spreadsheets_days(follow):
    table = {"time": [45000.25, 45000.5], "obs": [0, 1], "act": [0, 0]}
    read = follow(table, told(table, kind="time_column"), 1, "time")
    assert np.diff(read["timestamp"]) == 6 * 3600


def test_a_number_that_goes_back_is_the_time_or_the_step():
    table = {"time": [0.1, 1.1, 0.3, 1.3, 0.2, 1.2], "obs": list(range(6)), "act": [0] * 6}
    assert re.search("as `time`.*as `step`", told(table, kind="time_not_used"))
    assert Read(table, {"time": "time"})["observation"] == [0, 4, 2, 1, 5, 3]
    assert Read(table, {"step": "time"})["ids"] == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]])
def test_several_series_in_one_file(order):
    frame = walk([3, 3], ts=times([0, 1, 2] * 2), tank=list("aaabbb")).drop(columns="done")
    frame = frame.iloc[order]
    assert "as `episode`" in told(frame, kind=None if order[1] == 1 else "timestamp_repeats")
    read = Read(frame, {"episode": "tank"})
    assert sorted(read["next.observation"]) == [1, 2, 2, 101, 102, 102]


def test_uneven_rows(follow):
    minutes = np.cumsum([1, 1, 2, 1, 5, 1, 3, 4, 1, 2, 7, 1])
    frame = pd.DataFrame({"ts": times(60 * minutes), "obs": minutes, "act": 0})
    read = follow(frame, told(frame))
    assert read["observation"] == [max(minutes[minutes <= now]) for now in range(1, 30)]
    assert follow(frame, told(frame), 1)["observation"] == minutes.tolist()


def test_a_gap_where_no_row_is_lost(follow):
    frame = walk([20], ts=times(60 * np.delete(np.arange(22), [7, 8])))
    assert follow(frame, told(frame, kind="time_gaps"))["ids"] == [0] * 20


@pytest.mark.parametrize("pauses", [[60] * 20, [30, 60, 200, 45, 120] * 4])
def test_a_jump_in_the_time_of_saved_steps(tmp_path, follow, pauses):
    frame = walk([41], ts=times(np.cumsum([0, *pauses, 9000, *pauses[1:]])))
    rbtool.convert(frame, tmp_path / "saved", schema={"time": {"every": "row"}})
    read = follow(tmp_path / "saved", told(tmp_path / "saved", kind="timestamp_jumps"), 0, "time")
    assert (read["ids"], read["missing"][20]) == ([0] * 21 + [1] * 20, True)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("layout", ["plain", "final rows", "opening rows"])
def test_a_time_limit(tmp_path, follow, is_saved, layout):
    source = walk([9, 3, 9, 9, 9]).astype({"act": float, "reward": float})
    if layout != "plain":
        source["episode"] = source.obs // 100
        is_bare = source.done if layout == "final rows" else source.obs % 100 == 0
        source.loc[is_bare, ["act", "reward"]] = np.nan
    if is_saved:
        rbtool.convert(source, source := tmp_path / "saved")
    read = follow(source, told(source, kind="time_limit_as_terminal"))
    assert np.array(read["terminated"])[np.array(read["done"])].tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("successors", [False, True])
def test_ends_without_a_flag(follow, successors):
    frame = walk([3, 2]).drop(columns="done")
    frame = frame.assign(**{"next_obs": frame.obs + 1} if successors else {"ep": frame.obs // 100})
    message = told(frame, kind="unflagged_ends")
    assert follow(frame, message)["terminated"] == [0, 0, 1, 0, 1]
    assert follow(frame, message, 1)["truncated"] == [0, 0, 1, 0, 1]


@pytest.mark.parametrize("shift", [-1, 1])
def test_flags_beside_the_ends_of_their_ids(follow, shift):
    frame = walk([4, 5, 3, 4])
    frame["episode"] = frame.obs // 100
    moved = frame.assign(done=frame.done.shift(shift, fill_value=False))
    read = follow(moved, told(moved, kind="steps_after_terminal"))
    assert (read["ids"], read["terminated"][:-1]) == (list(frame.episode), list(frame.done)[:-1])


def test_terminals_that_only_mark_a_goal(follow):
    path = np.random.default_rng(0).normal(size=(200, 2)).cumsum(0).astype(np.float32)
    table = {"obs": path, "act": [0, 1] * 100, "terminal": np.arange(200) % 30 == 29}
    read = follow(table, told(table, kind="terminal_without_reset"))
    assert (sum(read["terminated"]), read["next.observation"][:-1]) == (0, path[1:].tolist())


def test_copies_of_episodes(tmp_path):
    frame = pd.concat([walk([3, 4])] * 2)
    assert "convert and dedupe=True" in told(frame, kind="duplicate_episodes")
    rbtool.convert(frame, tmp_path / "saved", dedupe=True)
    assert Read(tmp_path / "saved")["observation"] == list(frame.obs[:7])


def draft(source, folder):
    with pytest.raises(InputError, match="Wrote a draft"):
        rbtool.inspect_buffer(source, write_schema=folder / "draft.yaml")
    return yaml.safe_load((folder / "draft.yaml").read_text())


def test_a_draft_does_not_make_a_guess_into_the_order_of_the_rows(tmp_path):
    table = {"time": [0.3, 0.1, 0.4, 0.2], "obs": [0, 1, 2, 3], "valve": [0] * 4}
    assert Read(table, draft(table, tmp_path) | {"action": "valve"})["observation"] == [0, 1, 2, 3]


def test_the_draft_for_a_long_table(tmp_path):
    wide = pd.DataFrame({"ts": times([0, 60, 120]), "temp": [70, 71, 72], "valve": [0, 1, 0]})
    long = wide.melt("ts", var_name="Tag Name", value_name="Value")
    read = Read(long, draft(long, tmp_path) | {"action": "valve"})
    read.assert_equals(Read(wide, {"action": "valve"}))


@pytest.mark.parametrize(
    "table",
    [
        walk([3, 4], t=[0, 1, 2, 0, 1, 2, 3])[::-1],
        walk([3, 4], case_id=[5] * 3 + [6] * 4).drop(columns="done"),
        walk([20], ts=times(60 * np.delete(np.arange(22), [7, 8]))),
        walk([3, 4], act=["off", "on", "007", "1e3", "null x", "on", "no"]),
        walk([3, 4], act=[None, 0, 1, None, 1, 0, 1], reward=[0, 1, 2, 0, 3, 4, 5]),
    ],
)
def test_a_written_schema_reads_the_same_steps(tmp_path, table):
    rbtool.inspect_buffer(table, write_schema=tmp_path / "schema.yaml")
    Read(table, tmp_path / "schema.yaml").assert_equals(Read(table))
