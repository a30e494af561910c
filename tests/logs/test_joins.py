"""Several sources that are joined by time, and the drafts of their schemas."""

import re
from datetime import datetime

import numpy as np
import pandas as pd
import pytest
import yaml

import rbtool
from rbtool import InputError
from tests.logs.support import Read, csv, workbook

START = pd.Timestamp("2025-05-20")
HOURS = "ts,obs,act / " + " / ".join(f"2025-05-20 0{hour}:00,{hour},0" for hour in range(8))
LAB = "time,purity / 2025-05-20 01:00,91 / 2025-05-20 03:30,92 / 2025-05-20 06:00:01,93"


def joined(folder, lab=LAB, log=HOURS, top=None, **entry):
    csv(folder, log), csv(folder, lab, "lab.csv")
    schema = {"inputs": "purity", "join": {"lab": {"file": "lab.csv"} | entry}}
    return Read(folder, schema | (top or {}))


def purities(read):
    return dict(zip(read["observation"], read["inputs.purity"], strict=True))


@pytest.mark.usefixtures("any_chunk_size")
def test_each_step_gets_the_latest_value_that_was_known(tmp_path):
    read = joined(tmp_path)
    assert purities(read) == {1: 91, 2: 91, 3: 91, 4: 92, 5: 92, 6: 92, 7: 93}
    assert "1 of 8 steps" in read.notes["no_reading_yet"].message
    assert "held for up to 2.5h" in read.notes["joined_source"].message
    read.assert_equals(Read(tmp_path / "log.csv", read.data.inferred_schema()))


def test_a_value_waits_for_its_delay_and_expires_with_its_age(tmp_path):
    assert purities(joined(tmp_path, delay="1h")) == {2: 91, 3: 91, 4: 91, 5: 92, 6: 92, 7: 92}
    read = joined(tmp_path, time={"max_age": "1h"})
    assert (purities(read), read["ids"]) == ({1: 91, 2: 91, 4: 92, 7: 93}, [0, 0, 1, 2])


def test_a_source_that_has_ended_is_not_held_for_ever(tmp_path):
    lab = "time,purity / 2025-05-20 00:00,91 / 2025-05-20 02:00,92"
    read = joined(tmp_path, lab)
    assert read["observation"] == [0, 1, 2, 3, 4]
    assert re.search("lab.csv ends.* 3 of 8 steps", read.notes["old_readings"].message)
    assert len(joined(tmp_path, lab, time={"max_age": "1d"})["ids"]) == 8


def test_a_days_value_is_not_taken_to_be_known_at_midnight(tmp_path):
    lab = "date,purity / 2025-05-19,91 / 2025-05-20,92"
    with pytest.raises(InputError, match=r"dates without times.*`delay: 1d`.*`delay: 0s`"):
        joined(tmp_path, lab)
    assert set(joined(tmp_path, lab, delay="1d")["inputs.purity"]) == {91}
    read = joined(tmp_path, lab, delay="0s")
    assert set(read["inputs.purity"]) == {92}
    read.assert_equals(Read(tmp_path, read.data.inferred_schema()))


@pytest.mark.usefixtures("any_chunk_size")
def test_a_source_with_the_logs_ids_is_joined_within_each(tmp_path):
    log = "time,env,obs,act / " + " / ".join(
        f"{hour},{env},{10 * env + hour},0" for hour in range(3) for env in (1, 2, 3)
    )
    read = joined(tmp_path, "time,env,purity / 1,2,92 / 0,1,90 / 2,1,91 / 0,4,99", log)
    assert purities(read) == {10: 90, 11: 90, 12: 91, 21: 92, 22: 92}
    assert "unused_columns" not in read.notes


def test_a_sources_filter_picks_its_rows(tmp_path):
    rows = (
        f"2025-05-20 0{hour}:00,{at},{hour + n},{quality}"
        for hour, quality in [(0, "Good"), (3, "Bad"), (5, "Good")]
        for at, n in [("outlet", 90), ("inlet", 50)]
    )
    lab = "time,point,purity,quality / " + " / ".join(rows)
    assert "repeated_times" in joined(tmp_path, lab).notes
    read = joined(tmp_path, lab, where='point == "outlet" and quality == "Good"')
    assert purities(read) == {0: 90, 1: 90, 2: 90, 5: 95, 6: 95, 7: 95}
    assert not {"repeated_times", "unused_columns"} & read.notes.keys()


def test_a_joined_column_may_be_the_action_and_be_filtered_on(tmp_path):
    events = [("00:00", "pump", "OFF"), ("00:00", "mode", "AUTO"), ("02:30", "pump", "ON")]
    events += [("04:10", "mode", "MAN"), ("04:20", "mode", "AUTO"), ("06:30", "mode", "MAN")]
    lab = "time,tag,value / " + " / ".join(f"2025-05-20 {','.join(row)}" for row in events)
    top = {"inputs": None, "action": "pump", "where": 'mode == "AUTO"', "ignore": "act"}
    read = joined(tmp_path, lab, top=top, long={"name": "tag", "value": "value"})
    assert (read["action"], read["ids"]) == ([0, 0, 0, 1, 1, 1, 1], [0] * 5 + [1] * 2)


def test_a_name_that_is_taken_gets_the_sources_before_it(tmp_path):
    top = {"inputs": None, "observation": ["obs", "lab.obs"], "reward": "next.lab.obs - obs"}
    read = joined(tmp_path, LAB.replace("purity", "obs"), top=top)
    assert (read["observation"][2], read["reward"][2]) == ([3, 91], 92 - 3)


def test_a_joined_reward_is_repeated_only_if_the_schema_says_so(tmp_path):
    top = {"inputs": None, "reward": "purity"}
    with pytest.raises(InputError, match="`rewards: hold`"):
        joined(tmp_path, top=top)
    assert joined(tmp_path, top=top | {"time": {"rewards": "hold"}})["reward"][2:4] == [91, 92]


def test_two_sheets_of_one_workbook_and_a_frame_beside_a_file(tmp_path, monkeypatch):
    expected = joined(tmp_path)
    line, lab = ([row.split(",") for row in text.split(" / ")] for text in (HOURS, LAB))
    path = workbook(tmp_path / "plant.xlsx", Lab=lab, Line=line)
    Read(path, {"inputs": "purity", "join": {"lab": {"sheet": "Lab"}}}).assert_equals(expected)
    monkeypatch.chdir(tmp_path)
    frame = pd.read_csv("log.csv")
    Read(frame, {"inputs": "purity", "join": {"lab": {"file": "lab.csv"}}}).assert_equals(expected)


def test_a_source_of_no_use_gets_a_warning(tmp_path):
    read = joined(tmp_path, top={"inputs": None})
    assert "No column of `join.lab` is used" in read.notes["unused_schema_key"].message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"file": "labs.csv"}, "not in the data's folder.*Did you mean 'lab.csv'"),
        ({"file": "../lab.csv"}, "must be a file inside the data's folder"),
        ({"file": "*.csv"}, "names every file"),
        ({"file": None}, "must have a `file`"),
        ({"time": {"every": "1h"}}, "belongs under the schema's own `time`"),
        ({"time": {"zone": "UTC"}}, "log.csv have no zone.*under `time`"),
        ({"top": {"time": {"zone": "UTC"}}}, r"lab.csv have no zone.*under `join\.lab\.time`"),
        ({"lab": LAB.replace("time,", "taken,")}, r"named like the time.*under `join\.lab`"),
        ({"lab": LAB.replace("2025", "2026")}, "steps run from 2025-05-20 00:00:00.* from 2026"),
        ({"lab": LAB.replace("2025", "2024")}, "steps run from 2025-05-20 00:00:00.* from 2024"),
        ({"lab": "time,purity / 5,91 / 9,92"}, "cannot be joined"),
        ({"lab": LAB.replace("92", "high")}, "lab.csv, row 3, column 'purity'"),
        ({"top": {"inputs": None, "terminated": "purity"}}, "needs a column of the log's own"),
    ],
)
def test_a_join_that_cannot_work_is_refused(tmp_path, keys, cause):
    with pytest.raises(InputError, match=cause):
        joined(tmp_path, **keys)


@pytest.fixture
def plant(tmp_path):
    """A historian in Berlin's time, a lab's workbook, the weather in UTC, and a list of tags.

    Every value is the minute at which it was read.
    """
    folder, random = tmp_path / "plant", np.random.default_rng(0)
    folder.mkdir()
    rows = [(60 * m - random.integers(1, 20), "TI.PV", m, "Good") for m in range(1, 700)]
    rows += [(60 * m - 5, "TIC.SP", m + 0.5, "Good") for m in range(1, 700, 7)]
    rows += [(1, "TIC.MODE", "AUTO", "Good"), (60 * 99 + 1, "TI.PV", 0, "Bad")]
    rows[99] = (60 * 100 - 1, "TI.PV", 0, "Bad")
    rows += [(60 * 199 + 1, "TIC.MODE", "MAN", "Good"), (60 * 209 + 1, "TIC.MODE", "AUTO", "Good")]
    long = pd.DataFrame(rows, columns=["Timestamp", "Tag Name", "Value", "Quality"])
    long = long.assign(Timestamp=START + pd.to_timedelta(long.Timestamp, "s")).sort_values(
        "Timestamp"
    )
    long[:400].to_csv(folder / "historian_1.csv", index=False)
    long[400:].to_csv(folder / "historian_2.csv", index=False)
    samples = [[datetime(2025, 5, 20, hour), 60 * hour] for hour in range(12)]
    results = [["Tank 101"], [], ["Sampled", "Purity"], [None, "%"], *samples]
    workbook(folder / "lab.xlsx", Notes=[["Ask Jo"]], Results=results)
    minutes = np.arange(0, 720, 30)
    times = (START + pd.to_timedelta(minutes - 120, "min")).tz_localize("UTC")
    weather = pd.DataFrame({"time": times, "outside": minutes + 0.25})
    weather.to_csv(folder / "weather.csv", sep=";", decimal=",", index=False)
    csv(folder, "tag,unit,low / TI.PV,C,0", "tags.csv")
    return folder


def draft(source, file, **given):
    with pytest.raises(InputError, match="Wrote a draft"):
        rbtool.inspect_buffer(source, write_schema=file, schema=given or None)
    return yaml.safe_load(file.read_text())


def filled_in(plant):
    schema = draft(plant, plant.parent / "draft.yaml")
    schema["time"]["zone"] = schema["join"]["lab"]["time"]["zone"] = "Europe/Berlin"
    return schema | {
        "observation": ["TI.PV", "Purity", "outside"],
        "action": {"TIC.SP": {"low": 0, "high": 700}},
        "reward": "-abs(TIC.SP - prev.TIC.SP) - abs(next.TI.PV - Purity)",
    }


def test_the_draft_for_a_folder_needs_only_roles_and_zones(plant):
    schema = filled_in(plant)
    assert (schema["file"], schema["time"]["every"]) == ("historian*.csv", "1min")
    assert schema["where"] == 'TIC.MODE != "MAN" and Quality == "Good"'
    assert "Add time.zone" in (plant.parent / "draft.yaml").read_text()
    minutes = [*range(1, 99), *range(101, 199), *range(210, 698)]
    expected = [[m, m // 60 * 60, m // 30 * 30 + 0.25] for m in minutes]
    assert Read(plant, schema)["observation"] == expected


@pytest.mark.slow
def test_a_run_finds_its_sources_again(plant, cli):
    (plant / "plant.yaml").write_text(yaml.safe_dump(filled_in(plant)))
    tiny = "agent=bc agent.hidden_sizes=[8]"
    for line in (
        f"convert {plant} saved --schema {plant}/plant.yaml",
        f"train data={plant} schema={plant}/plant.yaml {tiny} train.steps=2 out=run",
        "train --resume run train.steps=4",
    ):
        assert (outcome := cli.run(line)).code == 0, outcome.err
    Read("saved").assert_equals(Read(plant, plant / "plant.yaml"))
    moved = plant.rename(plant.with_name("moved"))
    assert (
        rbtool.evaluate("run", data=moved, gamma=0.5)["estimate"]["simulator"]["reward"]
        == "formula"
    )


def test_the_draft_for_uneven_rows_reads_them(tmp_path):
    minutes = np.cumsum([1, 1, 2, 1, 5, 1, 3, 4, 1, 2, 7, 1])
    frame = pd.DataFrame({"ts": START + pd.to_timedelta(minutes, "min"), "obs": minutes, "act": 0})
    read = Read(frame, draft(frame, tmp_path / "a.yaml"))
    assert read["observation"] == [max(minutes[minutes <= now]) for now in range(1, 30)]
    keys = draft(frame.assign(reward=1), tmp_path / "b.yaml", missing="hold")
    assert keys == {"missing": "hold", "time": {"every": "1min"}}
    assert "`rewards: sum`" in (tmp_path / "b.yaml").read_text()


def test_the_draft_for_a_workbook_names_its_sheets(tmp_path):
    line, lab = ([row.split(",") for row in text.split(" / ")] for text in (HOURS, LAB))
    path = workbook(tmp_path / "plant.xlsx", Lab=lab, Night=line[:5], Day=[line[0], *line[5:]])
    keys = draft(path, tmp_path / "draft.yaml")
    assert (keys["sheet"], keys["join"]) == (["Night", "Day"], {"lab": {"sheet": "Lab"}})
    assert purities(Read(path, keys | {"inputs": "purity"})) == purities(joined(tmp_path))


def test_a_filter_is_only_suggested_for_a_log_that_reads(tmp_path):
    table = {"obs": [0, 1, 2], "act": [0] * 3, "Op\nMode": ["auto", "Hand", "auto"]}
    rbtool.inspect_buffer(table, write_schema=tmp_path / "schema.yaml")
    Read(table, tmp_path / "schema.yaml").assert_equals(Read(table))
    lines = (tmp_path / "schema.yaml").read_text().splitlines()
    suggested = [line.removeprefix("# ") for line in lines if line.startswith("# where")]
    assert Read(table, yaml.safe_load(suggested[0]))["observation"] == [0, 2]


def test_no_draft_is_written_for_a_fault_that_none_can_mend(tmp_path):
    path = csv(tmp_path, "obs,act,mode / 0,0,auto / x,0,auto / 2,0,man")
    with pytest.raises(InputError, match=r"'x' is not a number[^:]*$"):
        rbtool.inspect_buffer(path, write_schema=tmp_path / "schema.yaml")
    assert not (tmp_path / "schema.yaml").exists()
