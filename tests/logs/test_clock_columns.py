"""The hour, the weekday and the season, from a log's times."""

import contextlib

import numpy as np
import pandas as pd
import pytest
import yaml

import rbtool
from rbtool import InputError
from tests.logs.support import Read

CLOCK = {"clock": ["hour", "weekday", "season"]}
BERLIN = {"time": {"column": "ts", "zone": "Europe/Berlin"}}


def log(times, **columns):
    return pd.DataFrame({"ts": times, "obs": 1.5, "action": 0.5, **columns})


def waves(*turns):
    return [wave(2 * np.pi * turn) for turn in turns for wave in (np.sin, np.cos)]


def test_the_parts_follow_the_observation_and_are_saved(tmp_path):
    read = Read(log(["2024-02-04 18:00", "2024-02-05 06:00"]), CLOCK)
    assert read.data.metadata.observation_names[:3] == ["obs", "hour_sin", "hour_cos"]
    sunday, monday = [1.5, *waves(0.75, 6 / 7, 34 / 365.25)], [1.5, *waves(0.25, 0, 35 / 365.25)]
    np.testing.assert_allclose(read["observation"], [sunday, monday], atol=1e-6)
    np.testing.assert_allclose(read["next.observation"][0], monday, atol=1e-6)
    assert read.data.inferred_schema()["clock"] == CLOCK["clock"]
    rbtool.convert(log(["2024-02-04 18:00", "2024-02-05 06:00"]), tmp_path / "saved", schema=CLOCK)
    assert Read(tmp_path / "saved").data.metadata.clock == read.data.metadata.clock


@pytest.mark.parametrize(
    "times",
    [
        ["2024-03-31 01:00", "2024-03-31 03:00"],
        ["2024-03-31T00:00Z", "2024-03-31T01:00Z"],
        [1711843200, 1711846800],
    ],
)
def test_the_hour_is_local_across_a_clock_change(times):
    read = Read(log(times), BERLIN | {"clock": "hour"})
    np.testing.assert_allclose(read["observation"], [[1.5, *waves(h / 24)] for h in (1, 3)], 1e-6)


def test_a_stored_successor_gets_the_next_hour():
    read = Read(log(["05:00", "06:00"], next_obs=1.5), {"clock": "hour"})
    hours = read.arrays["next.observation"][:, 1:]
    np.testing.assert_allclose(hours, [waves(6 / 24), waves(7 / 24)], atol=1e-6)


@pytest.mark.parametrize(
    ("frame", "clock", "message"),
    [
        (log([0, 1]).drop(columns="ts"), "hour", "named like the time"),
        (log([0, 60]), "hour", "are no dates"),
        (log(["05:00", "06:00"]), "weekday", "serves only for `hour`"),
        (log(["2024-03-01", "2024-03-02"]), "hour", "is a midnight"),
        (log(["2024-03-31T00:00+01:00", "2024-03-31T01:00+01:00"]), "hour", "time zone"),
        (log(["05:00", "06:00"], hour_sin=0.1).drop(columns="obs"), "hour", "has already"),
        (log(["05:00", "06:00"]), "month", "hour"),
    ],
)
def test_a_clock_that_is_unknown_is_refused(frame, clock, message):
    with pytest.raises(InputError, match=message):
        Read(frame, {"clock": clock})


@pytest.mark.parametrize("action", ["action", "valve"], ids=["a schema", "a draft"])
@pytest.mark.parametrize(
    ("period", "rows", "parts"),
    [
        ("1h", 20, None),
        ("1h", 72, ["hour"]),
        ("6h", 60, ["hour", "weekday"]),
        ("1D", 20, ["weekday"]),
    ],
)
def test_a_clock_is_suggested_where_the_times_allow_one(tmp_path, action, period, rows, parts):
    frame, file = log(pd.date_range("2025-01-01", periods=rows, freq=period)), tmp_path / "s.yaml"
    with contextlib.suppress(InputError):
        rbtool.inspect_buffer(frame.rename(columns={"action": action}), write_schema=file)
    text = file.read_text()
    assert "clock" not in yaml.safe_load(text) and "prev.heat" in text
    assert yaml.safe_load(text.replace("# clock:", "clock:")).get("clock") == parts
    assert len(Read(frame, {"clock": parts}).data.metadata.observation_names) == 1 + 2 * len(
        parts or ()
    )
