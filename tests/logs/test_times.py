"""A running system's log: timestamps, gaps, empty cells and computed rewards."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest

from rbtool import InputError
from tests.logs.support import Read, csv

START = datetime(2024, 3, 14, 13, 30, tzinfo=UTC).timestamp()
PLANT = {
    "observation": ["temp"],
    "action": {"setpoint": {"low": 60, "high": 90}},
    "reward": "-abs(next.temp - 75) - 0.5 * power",
    "time": {"column": "ts", "max_gap": "15min"},
}


@pytest.fixture
def plant(tmp_path):
    """Two days, whose files are named against their order, with a gap and an empty cell."""
    first = "2024-01-01 23:40,70,61,2 / 2024-01-01 23:50,71,62,4"
    csv(tmp_path, f"ts,temp,setpoint,power / {first}", "b.csv")
    second = [
        "00:00,72,63",
        "00:10,73,64",
        "01:00,74,65",
        "01:10,,66",
        "01:20,76,67",
        "01:30,77,68",
    ]
    rows = " / ".join(f"0,2024-01-02 {row}" for row in second)
    csv(tmp_path, f"Power,TS,Temp,setpoint / {rows}", "a.csv")
    csv(tmp_path, "ts,temp,setpoint,power", "c.csv")
    csv(tmp_path, "ts,temp,setpoint,power / 1,2,3,4", ".a.csv")
    (tmp_path / "notes.txt").write_text("The pump was changed.")
    return tmp_path


@pytest.mark.usefixtures("any_chunk_size")
def test_split(plant):
    read = Read(plant, PLANT | {"missing": "split"})
    assert read["observation"] == [70, 71, 72, 76]
    assert read["next.observation"] == [71, 72, 73, 77]
    assert read["action"] == [61, 62, 63, 67]
    assert read["reward"] == [-5, -5, -2, -2]
    assert (read["ids"], read["truncated"]) == ([0, 0, 0, 1], [0, 0, 1, 1])
    assert np.diff(read["timestamp"]).tolist() == [600, 600, 4800]
    assert "next.missing" not in read.arrays
    assert all(note.severity == "info" for note in read.notes.values())
    assert "at 1 gap of" in read.notes["time_gaps"].message
    assert list(read.notes["time_gaps"].rows) == [2]
    assert "dropped 1 row with an empty cell" in read.notes["rows_dropped"].message
    assert "'notes.txt'" in read.notes["skipped_files"].message


@pytest.mark.usefixtures("any_chunk_size")
def test_hold(plant):
    read = Read(plant / "[abc].csv", PLANT | {"missing": "hold"})
    assert read["observation"] == [70, 71, 72, 74, 74, 76]
    assert read["reward"] == [-5, -5, -2, -1, -1, -2]
    assert read["ids"] == [0, 0, 0, 1, 1, 1]
    assert "in 1 row, first at" in read.notes["cells_held"].message


def test_an_empty_cell_is_an_error_by_default(plant):
    with pytest.raises(InputError, match=r"a\.csv, row 5, column 'Temp'.*missing: hold"):
        Read(plant, PLANT)


def test_a_file_that_lacks_a_column_or_its_header_is_named(plant):
    csv(plant, "ts,temp,setpoint / 2024-01-03 00:00,1,2", "d.csv")
    with pytest.raises(InputError, match=r"d\.csv has no column 'Power'"):
        Read(plant, PLANT | {"missing": "split"})
    csv(plant, "2024-01-03 00:00,1,2,3", "d.csv")
    with pytest.raises(InputError, match=r"d\.csv does not have the header"):
        Read(plant, PLANT | {"missing": "split"})


@pytest.mark.usefixtures("any_chunk_size")
def test_values_are_held_within_their_own_series(tmp_path):
    rows = "t,line,obs,act / 0,a,1,0 / 0,b,,0 / 1,b,20,0 / 1,a,,0 / 2,b,,0 / 9,a,,0 / 10,a,4,0"
    schema = {"time": {"column": "t", "max_gap": 2}, "episode": "line", "missing": "hold"}
    read = Read(csv(tmp_path, rows), schema)
    assert (read["observation"], read["ids"]) == ([1, 20, 1, 20, 4], [0, 1, 0, 1, 2])


def test_rows_without_a_time_or_cut_short_split_their_episode(tmp_path):
    path = csv(tmp_path, "ts,obs,act / 3,3,0 / ,9,0 / 4,4,0 / 1,1,0 / 2,2,0 / 5,5,0 / 6,6")
    read = Read(path, {"time": "ts", "missing": "split"})
    assert (read["observation"], read["ids"]) == ([1, 2, 3, 4, 5], [0, 0, 0, 1, 1])
    assert "rows_sorted" in read.notes


def times(folder, cells, **rules):
    rows = " / ".join(f'"{cell}",{number},0' for number, cell in enumerate(cells))
    return Read(csv(folder, f"ts,obs,act / {rows}"), {"time": {"column": "ts", **rules}})


@pytest.mark.parametrize(
    ("cell", "rules"),
    [
        ("2024-03-14 13:30", {}),
        ("2024-03-14T13:30:00.000Z", {}),
        ("2024-03-14 13:30:00,000", {}),
        ("2024-03-14T19:00:00+05:30", {}),
        ("2024-03-14 09:30:00 -0400", {}),
        ("2024-03-14 14:30:00 CET", {}),
        ("2024/03/14 1:30 PM", {}),
        ("14.03.2024 13:30:00", {}),
        ("3/14/24 1:30 PM", {}),
        ("14/03/2024 14:30 +01:00", {}),
        ("14 Mar 2024 13:30", {}),
        ("14-Mar-24 13:30", {}),
        ("March 14, 2024 1:30 PM", {}),
        ("Thu, 14 Mar 2024 13:30:00 GMT", {}),
        ("20240314133000", {}),
        ("3/14/2024, 1:30:00\u202fPM", {}),
        ("2024-03-14\xa013:30", {}),
        ("2024-03-14 1:30 p.m.", {}),
        ("20240314T1330", {}),
        ("20240314T133000.000Z", {}),
        ("20240314T143000+0100", {}),
        ("20240314-133000", {}),
        ("Mar-14-2024 13:30:0", {}),
        ("14. March 2024 13:30", {}),
        ("14Mar2024 13:30", {}),
        ("2024. 03. 14. 13:30", {}),
        ("140324 13:30", {"format": "%d%m%y %H:%M"}),
        ("1710423000", {}),
        ("1710423000000", {}),
        ("1710423000000000000", {}),
        ("28507050", {"unit": "min"}),
        ("2024-03-14 14:30", {"zone": "Europe/Berlin"}),
        ("2024.074 13h30", {"format": "%Y.%j %Hh%M"}),
    ],
)
def test_spellings(tmp_path, cell, rules):
    assert times(tmp_path, [cell], **rules)["timestamp"] == [START]


def test_short_spellings_in_one_column(tmp_path):
    cells = ["31 Aug 2024 11 PM", "01 Sept 2024 12 a.m."]
    assert times(tmp_path, cells)["timestamp"] == [1725145200, 1725148800]


def test_typed_times_and_separate_dates(tmp_path):
    stamps = pd.DatetimeIndex(["2024-03-14 14:30"], tz="Europe/Berlin")
    assert Read(pd.DataFrame({"obs": [1], "act": [0]}, stamps))["timestamp"] == [START]
    assert Read(csv(tmp_path, "Date,Time,obs,act / 14.03.2024,13:30,1,0"))["timestamp"] == [START]


@pytest.mark.usefixtures("any_chunk_size")
def test_day_and_month_are_settled_by_any_row_or_by_the_schema(tmp_path):
    def days(cells, **rules):
        return (np.diff(times(tmp_path, cells, **rules)["timestamp"]) / 86400).tolist()

    with pytest.raises(InputError, match=r"row 2, column 'ts'.*could be swapped.*day_first: true"):
        days(["01/02/2024", "01/03/2024"])
    assert days(["01/02/2024", "01/03/2024"], day_first=True) == [29]
    assert days(["01/02/2024", "01/03/2024"], day_first=False) == [1]
    assert days(["01/02/2024", "01/03/2024", "01/13/2024"]) == [1, 10]
    with pytest.raises(InputError, match="Write all dates one way"):
        days(["13/02/2024", "01/13/2024"])


@pytest.mark.parametrize(
    "clocks", ["01:30 02:00 02:30 02:00 02:30 03:00", "03:00 02:30 02:00 02:30 02:00 01:30"]
)
@pytest.mark.usefixtures("any_chunk_size")
def test_a_repeated_hour(tmp_path, clocks):
    read = times(tmp_path, [f"2024-10-27 {one}" for one in clocks.split()], zone="Europe/Berlin")
    assert np.diff(read["timestamp"]).tolist() == [1800] * 5
    assert read["observation"] in ([0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0])


def test_a_skipped_hour_is_no_gap(tmp_path):
    cells = ["2024-03-31 01:50", "2024-03-31 03:00"]
    assert times(tmp_path, cells, zone="Europe/Berlin", max_gap="15min")["ids"] == [0, 0]


@pytest.mark.parametrize(
    ("cells", "rules", "message"),
    [
        (["2024-03-31 02:30"], {"zone": "Europe/Berlin"}, "row 2.*never happened"),
        ([f"2024-10-27 02:{m}" for m in ("00", "30", "00", "30")], {}, "row 4.*zone: Europe"),
        (["2024-01-01 00:00Z", "2024-01-01 00:10"], {}, "row 3: this time has no offset"),
        (["2024-01-01 00:00", "2024-13-01 00:00"], {}, "row 3.*is not a time"),
        (["2024-01-01 00:00", "soon"], {}, "row 3.*'soon' is not a time"),
        (["130324 22:00"], {}, "is not a time.*time.format"),
        (["2024-01-01 00:00 IST"], {}, "is not a time"),
        (["1710423000"], {"zone": "UTC"}, "time.zone is for dates with no offset"),
        ([45362.25, 45362.5], {"max_gap": "1.2e+04s"}, "seconds or a spreadsheet's days"),
        ([0, 1, 2, 0, 1, 2], {}, "several series"),
    ],
)
def test_bad_times_name_the_fix(tmp_path, cells, rules, message):
    with pytest.raises(InputError, match=message):
        times(tmp_path, cells, **rules)


@pytest.mark.parametrize(
    ("cells", "rules"),
    [
        (["23:40", "23:50", "00:00", "00:10"], {}),
        (["11:40 PM", "11:50 PM", "12:00 AM", "12:10 am"], {}),
        (["23h40", "23h50", "00h00", "00h10"], {"format": "%Hh%M"}),
    ],
)
@pytest.mark.usefixtures("any_chunk_size")
def test_times_of_day_run_on_past_midnight(tmp_path, cells, rules):
    read = times(tmp_path, cells, max_gap="15min", **rules)
    assert read["timestamp"] == [85200, 85800, 86400, 87000]
    assert (read["observation"], read["ids"]) == ([0, 1, 2, 3], [0] * 4)
    assert "pass midnight 1 time:" in read.notes["midnight_passed"].message
    assert times(tmp_path, cells[::-1], **rules)["observation"] == [3, 2, 1, 0]


def test_times_of_day_that_may_be_of_other_days_are_never_sorted(tmp_path):
    cells = ["08:00", "17:00", "08:10", "17:10"]
    read = Read({"time": cells, "obs": [0, 1, 2, 3], "act": [0] * 4})
    assert read["observation"] == [0, 1, 2, 3]
    assert "Add the dates" in read.notes["time_not_used"].message
    with pytest.raises(InputError, match=r"no dates and goes back at .*row 4.*Add the dates"):
        times(tmp_path, cells)


def test_a_clock_that_restarts_with_each_episode_sorts_nothing():
    table = {"time": [0, 1, 0, 1], "obs": [0, 1, 2, 3], "act": [0] * 4}
    assert Read(table | {"done": [0, 1, 0, 1]})["timestamp"] == [0, 1, 0, 1]
    assert Read(table | {"episode": [5, 5, 2, 2]})["observation"] == [0, 1, 2, 3]
    assert Read(table)["ids"] == [0, 0, 1, 1]
    assert "time_not_used" in Read(table | {"time": [0.3, 0.1, 0.5, 0.2]}).notes


TABLE = {
    "obs": [[1, 2], [3, 4], [5, 6]],
    "action": ["low", "high", "low"],
    "Power (kW)": [2, 4, 6],
    "flow rate": [1, 0, 1],
}


@pytest.mark.parametrize(
    ("reward", "expected"),
    [
        ("Power (kW)", [2, 4, 6]),
        ("-power", [-2, -4, -6]),
        ("-Power (kW) / 2 + flow rate", [0, -2, -2]),
        ("`flow rate` * next.`Power (kW)`", [4, 0]),
        ("next.obs[1] - obs[0] ** 2", [3, -3]),
        ("max(flow_rate, 0.5, obs[-1] - 3) + (2 < power <= 4)", [1, 2, 3]),
        ("-1 if action == 'high' else clip(power, 0, 5)", [2, -1, 5]),
        ("1 \N{EN DASH} power", [-1, -3, -5]),
        (1, [1, 1, 1]),
    ],
)
def test_rewards(reward, expected):
    assert Read(TABLE, {"reward": reward})["reward"] == expected


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("open('x')", "unknown function 'open'"),
        ("power.sum()", "more than arithmetic"),
        ("[power]", "more than arithmetic"),
        ("power ^ 2", r"Write \*\*"),
        ("2 * powr", "reads 'powr'.*Did you mean"),
        ("2 * (power", "neither a column nor arithmetic"),
        ("2 * obs", r"Pick one value, such as obs\[0\]"),
        ("obs[2]", r"has the shape \[2\]"),
        ("1 / flow_rate", "row 1: the reward '1 / flow_rate' is inf"),
        ("9 ** 9 ** 9 ** 9", "is inf"),
    ],
)
def test_bad_rewards(reward, message):
    with pytest.raises(InputError, match=message):
        Read(TABLE, {"reward": reward})


def test_a_final_row_hands_its_flag_to_the_last_step():
    table = {"obs": [0, 1, 2, 5, 6], "act": [0] * 5, "done": [0, 0, 1, 0, 0]}
    read = Read(table, {"reward": "next.obs"})
    assert (read["reward"], read["terminated"], read["truncated"]) == (
        [1, 2, 6],
        [0, 1, 0],
        [0, 0, 1],
    )
