"""Long tables, and logs whose rows are not evenly spaced in time."""

import re

import numpy as np
import pandas as pd
import pytest

from rbtool import InputError
from tests.logs.support import Read

START = pd.Timestamp("2025-05-20")
LONG = {"long": {"name": "tag", "value": "value"}, "action": "pump", "time": {"every": "1min"}}
READINGS = [
    (10, "temp", "70.5", "Good"),
    (20, "pump", "OFF", "Good"),
    (30, "mode", "AUTO", "Good"),
    (61, "temp", "71.5", "Good"),
    (120, "pump", "ON", "Good"),
    (130, "temp", "0", "Bad"),
    (200, "temp", "72.5", "Good"),
    (230, "temp", "73.5", "Good"),
    (310, "temp", "74.5", "Good"),
]


def at(seconds):
    return START + pd.to_timedelta(seconds, "s")


def log(seconds, **columns):
    """The observation is the time."""
    return pd.DataFrame({"ts": at(seconds), "obs": seconds, "act": 0} | columns)


def readings():
    frame = pd.DataFrame(READINGS, columns=["ts", "tag", "value", "quality"])
    return frame.assign(ts=at(frame.ts))


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize("form", ["by time", "by tag", "newest first", "a file for each", "opc"])
def test_a_long_table_gives_the_latest_good_reading_at_each_step(tmp_path, form):
    frame = readings()
    parts = {
        "by time": [frame],
        "by tag": [frame.sort_values("tag", kind="stable")],
        "newest first": [frame[::-1]],
        "a file for each": [part for _, part in frame.groupby("tag")],
        "opc": [frame.assign(quality=np.where(frame.quality == "Good", 192, 24))],
    }
    for number, part in enumerate(parts[form]):
        part.to_csv(tmp_path / f"{number}.csv", index=False)
    read = Read(tmp_path, LONG)
    assert read["observation"] == [70.5, 71.5, 73.5, 73.5]
    assert (read["action"], read["ids"]) == ([0, 1, 1, 1], [0, 0, 1, 1])
    assert (np.array(read["timestamp"]) - START.timestamp()).tolist() == [60, 120, 240, 300]
    assert read["missing"] == [0, 1, 0, 1]
    assert re.search("'temp' had 1 bad reading.* 1 of 5 steps", read.notes["bad_readings"].message)
    read.assert_equals(Read(tmp_path, read.data.inferred_schema()))


def with_time(**keys):
    return LONG | {"time": LONG["time"] | keys}


@pytest.mark.parametrize(("outage", "count"), [("49s", 4), ("50s", 5)])
def test_a_good_value_stands_in_for_a_bad_one_only_as_long_as_the_schema_says(outage, count):
    observations = Read(readings(), with_time(max_outage=outage))["observation"]
    assert observations == [70.5, *[71.5] * (count - 3), 73.5, 73.5]
    assert len(Read(readings(), LONG | {"missing": "hold"})["ids"]) == 4


@pytest.mark.parametrize("value", ["I/O Timeout", "Shutdown", "#VALUE!", "inf"])
def test_a_fault_in_place_of_a_value_is_a_bad_reading(value):
    frame = readings().drop(columns="quality").replace({"value": {"0": value}})
    assert Read(frame, LONG)["observation"] == [70.5, 71.5, 73.5, 73.5]


def test_a_fault_is_no_label_and_a_bad_reading_needs_no_value():
    frame = readings()
    frame.loc[5, "value"] = None
    frame.loc[len(frame)] = [at(250), "pump", "Comm Fail", "Good"]
    read = Read(frame, LONG)
    assert read["observation"] == [70.5, 71.5, 73.5]
    assert read.data.metadata.action_labels == ["OFF", "ON"]


def test_a_reading_counts_only_up_to_its_age():
    schema = with_time(max_age={"temp": "60s"}) | {"ignore": "quality"}
    read = Read(readings(), schema)
    assert read["observation"] == [70.5, 71.5, 0, 73.5]
    assert "1 of 5 steps" in read.notes["old_readings"].message
    read.assert_equals(Read(readings(), read.data.inferred_schema()))
    with pytest.raises(InputError, match=r"no column 'tmp'.*time\.max_age.*'temp'"):
        Read(readings(), with_time(max_age={"tmp": "1h"}))


def test_a_signal_that_falls_silent_gets_a_warning():
    frame = log(60.0 * np.arange(99), act=np.arange(99) % 2)
    frame.loc[20:, "obs"] = np.nan
    note = Read(frame, {"time": {"every": "1min"}}).notes["held_too_long"]
    assert note.severity == "warning"
    assert re.search("'obs' is usually read every 60s.*held for 79min", note.message)
    assert note.rows[0] == 30


def test_a_silence_in_steps_that_are_dropped_gets_no_warning():
    frame = log(60.0 * np.arange(99), act=np.arange(99) % 2, mode="auto")
    frame.loc[20:60, ["act", "mode"]] = np.nan, "manual"
    schema = {"time": {"every": "1min"}}
    assert "held_too_long" in Read(frame, schema).notes
    assert "held_too_long" not in Read(frame, schema | {"where": 'mode == "auto"'}).notes


@pytest.mark.parametrize("order", ["ts", "tag"])
def test_each_signal_passes_twice_through_a_repeated_hour(order):
    times = pd.date_range("2025-10-25 23:00", periods=12, freq="20min", tz="UTC")
    local = times.tz_convert("Europe/Berlin").tz_localize(None)
    wide = pd.DataFrame({"ts": times, "local": local, "temp": np.arange(12), "pump": np.arange(12)})
    long = wide.melt(["ts", "local"], var_name="tag").sort_values(order, kind="stable")
    schema = with_time(every="20min", column="local", zone="Europe/Berlin")
    read = Read(long.drop(columns="ts"), schema)
    assert read["observation"] == read["action"] == list(range(12))


def test_a_signal_is_not_taken_for_an_id():
    frame = readings().replace({"tag": {"temp": "run"}})
    assert Read(frame, LONG)["observation"] == [70.5, 71.5, 73.5, 73.5]
    with pytest.raises(InputError, match="`episode` names 'mode', which only some rows"):
        Read(frame, LONG | {"episode": "mode"})


def test_quality_may_be_ignored():
    assert Read(readings(), LONG | {"ignore": "quality"})["observation"][2] == 0


def test_a_long_table_with_even_times_needs_no_period():
    wide = log(60.0 * np.arange(20), act=np.arange(20) % 2, reward=1, done=np.arange(20) % 10 == 9)
    long = wide.astype({"done": int}).melt("ts", var_name="tag")
    Read(long, {"long": LONG["long"]}).assert_equals(Read(wide))


@pytest.mark.parametrize("schema", [None, {"action": "pump"}])
def test_a_long_table_is_refused_by_the_key_that_reads_it(schema):
    with pytest.raises(InputError, match=r"`long: {name: tag, value: value}`.*`time: {every: 1min"):
        Read(readings(), schema)


UNEVEN = 60 * np.flatnonzero(np.random.default_rng(0).random(300) < 0.3)


@pytest.mark.parametrize("schema", [None, {"time": {"max_gap": "1h"}}])
@pytest.mark.parametrize("columns", [{}, {"episode": 0}, {"done": 0}])
def test_uneven_rows_are_refused(schema, columns):
    with pytest.raises(InputError, match=r"not evenly spaced.*`time: {every: 2min}`.*every: row"):
        Read(log(UNEVEN, **columns), schema)


def test_no_step_is_filled_from_the_future():
    read = Read(log(UNEVEN + 7), {"time": {"every": "1min"}})
    times = np.array(read["timestamp"]) - START.timestamp()
    assert set(np.diff(times)) == {60}
    assert read["observation"] == [max(UNEVEN[time >= UNEVEN + 7]) + 7 for time in times]


@pytest.mark.parametrize(
    ("frame", "schema"),
    [
        (log(UNEVEN), {"time": {"every": "row"}}),
        (log(UNEVEN, step=range(len(UNEVEN))), None),
        (log(UNEVEN, next_obs=np.roll(UNEVEN, -1)), None),
        (log(UNEVEN / 1e5, episode=0), None),
        (log(60 * np.arange(90) + np.random.default_rng(0).uniform(-15, 15, 90)), None),
    ],
)
def test_rows_that_are_steps_are_read_as_they_are(frame, schema):
    assert Read(frame, schema)["ids"] == [0] * len(frame)


def test_a_gap_in_an_even_log_truncates_the_episode():
    frame = log(60 * np.delete(np.arange(30), [10, 20, 21, 22]))
    read = Read(frame)
    assert read["ids"] == [0] * 10 + [1] * 9 + [2] * 7
    assert np.flatnonzero(read["missing"]).tolist() == [9, 18, 25]
    assert Read(frame, {"time": {"max_gap": "2min"}})["ids"] == [0] * 19 + [1] * 7


def test_nothing_is_held_across_a_gap_or_from_another_id():
    schema = {"time": {"every": "1min", "max_gap": "3min"}}
    read = Read(log(np.array([0, 100, 130, 1000, 1090])), schema)
    assert (read["observation"], read["ids"]) == ([0, 0, 100, 1000, 1000], [0, 0, 0, 1, 1])
    read = Read(
        log(np.array([0, 0, 50, 70, 120]), env=[0, 1, 1, 0, 1], obs=[1, None, 5, 2, 6]), schema
    )
    assert sorted(zip(read["observation"], read["done"], strict=True)) == [
        (1, 0),
        (1, 1),
        (5, 0),
        (6, 1),
    ]


def test_an_end_flag_is_neither_lost_nor_repeated():
    read = Read(log(np.array([0, 70, 300, 360]), done=[0, 1, 0, 0]), {"time": {"every": "1min"}})
    assert (read["observation"], read["terminated"]) == ([0, 0, 70, 300, 360], [0, 0, 1, 0, 0])


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"time": {"every": "1ms"}}, "would make 1,000,001 steps"),
        ({"time": {"every": "5min", "max_gap": "1min"}}, "each step is a gap"),
        ({"time": {"every": "1min"}, "shift_flags": 1}, "`shift_flags` is for rows that are steps"),
        ({"long": {"name": "obs"}}, "long.value is required"),
    ],
)
def test_bad_schemas_name_the_cause(schema, message):
    with pytest.raises(InputError, match=message):
        Read(log(np.array([0, 1000])), schema)


EVENTS = log(np.array([0, 70, 80, 300, 310, 400, 470]), reward=[1, 2, 4, 0, 8, 16, 32])


@pytest.mark.usefixtures("any_chunk_size")
@pytest.mark.parametrize(("formula", "factor"), [({}, 1), ({"reward": "2 * reward"}, 2)])
def test_the_advice_for_uneven_rows_keeps_each_reward_once(formula, factor):
    frame = log(UNEVEN, reward=1.0 * (np.arange(len(UNEVEN)) % 10 == 3))
    with pytest.raises(InputError, match=r"`time: {every: 2min, rewards: sum}`"):
        Read(frame, formula)
    read = Read(frame, {"time": {"every": "2min", "rewards": "sum"}} | formula)
    assert sum(read["reward"]) == factor * frame.reward.sum()


@pytest.mark.parametrize(
    ("rule", "rewards"),
    [("sum", [1, 0, 6, 0, 0, 0, 8, 48]), ("hold", [1, 1, 4, 4, 4, 0, 8, 16])],
)
def test_the_schema_says_whether_rewards_are_summed_or_held(rule, rewards):
    with pytest.raises(InputError, match=r"`rewards: sum`.*`rewards: hold`"):
        Read(EVENTS, {"time": {"every": "1min"}})
    assert Read(EVENTS, {"time": {"every": "1min", "rewards": rule}})["reward"] == rewards


def test_a_summed_reward_stays_in_its_episode():
    read = Read(
        EVENTS.assign(episode=[0, 0, 0, 1, 1, 1, 1]), {"time": {"every": "1min", "rewards": "sum"}}
    )
    assert (read["ids"], read["reward"]) == ([0, 0, 1, 1, 1], [1, 6, 0, 8, 48])


def test_a_reward_that_two_long_files_share_is_summed_once(tmp_path):
    frame = readings()
    frame.loc[len(frame)] = [at(170), "reward", "5", "Good"]
    frame = frame.sort_values("ts")
    frame[:8].to_csv(tmp_path / "a.csv", index=False)
    frame[5:].to_csv(tmp_path / "b.csv", index=False)
    read = Read(tmp_path, with_time(rewards="sum", max_outage="1min"))
    assert read["reward"] == [0, 0, 5, 0, 0]


@pytest.mark.parametrize(
    ("frame", "every", "message"),
    [(EVENTS, "row", "needs `long` or a period"), (log(UNEVEN), "1min", "no reward column")],
)
def test_a_rule_for_rewards_that_cannot_apply_is_refused(frame, every, message):
    with pytest.raises(InputError, match=message):
        Read(frame, {"time": {"every": every, "rewards": "sum"}})


@pytest.mark.parametrize("times", [("TI1 Time", "SP1 Time"), ("Timestamp", "Timestamp.1")])
def test_signals_side_by_side_with_times_of_their_own_are_refused(times):
    def table(seconds):
        temps, setpoints = (at(60 * np.arange(4)), [70, 71, 72, 73]), (at(seconds), [0.5, 1, 2, 3])
        names = times[0], "TI1 Value", times[1], "SP1 Value"
        return pd.DataFrame(dict(zip(names, (*temps, *setpoints), strict=True)))

    schema = {"time": {"column": times[0]}, "observation": "TI1 Value", "action": "SP1 Value"}
    with pytest.raises(InputError, match="'SP1 Value' has times of its own"):
        Read(table([0, 600, 1200, 1800]), schema)
    assert Read(table([1, 61, 121, 181]), schema)["action"] == [0.5, 1, 2, 3]
    assert len(Read(table([0, 600, 1200, 1800]), schema | {"ignore": times[1]})["action"]) == 4


def test_a_held_result_may_say_when_it_was_sampled():
    frame = log(60.0 * np.arange(3), lab_time=at([-900] * 3), lab_value=5).rename(
        columns={"ts": "time"}
    )
    assert Read(frame, {"observation": "lab_value"})["observation"] == [5, 5, 5]
