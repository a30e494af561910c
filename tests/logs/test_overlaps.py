"""Files whose times overlap."""

from pathlib import Path

import pandas as pd
import pytest

from rbtool import InputError
from tests.logs.support import Read


def write(path, minutes, start="2024-01-01", offset=0, **columns):
    """The observation is the minute, plus `offset`."""
    times = pd.Timestamp(start) + pd.to_timedelta(list(minutes), "min")
    table = {"ts": times, "obs": [minute + offset for minute in minutes], "act": 0}
    pd.DataFrame(table | columns).to_csv(path, index=False)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (range(0, 60, 2), range(1, 60, 2)),
        (range(30), range(30)),
        (range(60), range(45, 105)),
        (range(0, 6, 2), range(1, 6, 2)),
        (range(200), range(5, 200, 40)),
    ],
)
@pytest.mark.usefixtures("any_chunk_size")
def test_two_machines_are_refused(tmp_path, first, second):
    write(tmp_path / "m1.csv", first)
    write(tmp_path / "m2.csv", second, offset=1000)
    with pytest.raises(InputError, match=r"m1.csv and \S+m2.csv overlap in time.*`episode`"):
        Read(tmp_path)


def test_two_machines_are_kept_apart_only_by_a_pattern_for_each(cli):
    Path("logs").mkdir()
    write("logs/m1.csv", range(0, 60, 2))
    write("logs/m2.csv", range(1, 60, 2), offset=1000)
    for source in ("logs", "logs/m*.csv", "logs/m1.csv logs/m2.csv"):
        assert "m1.csv and logs/m2.csv overlap in time" in cli.refused(f"convert {source} out")
    assert cli.json("convert logs/m1* logs/m2* out")["target"]["episodes"] == 2


@pytest.mark.usefixtures("any_chunk_size")
def test_ids_must_tell_the_machines_apart(tmp_path):
    for number in range(2):
        minutes = range(number, 40, 2)
        write(tmp_path / f"{number}.csv", minutes, episode=[0] * 10 + [1] * 10, machine=number)
    with pytest.raises(InputError, match="overlap in time under the same id"):
        Read(tmp_path)
    assert "overlapping_files" in Read(tmp_path, {"episode": "episode"}).notes
    read = Read(tmp_path, {"episode": ["machine", "episode"]})
    assert read["ids"] == [0, 1] * 10 + [2, 3] * 10
    assert "overlapping_files" not in read.notes


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (range(40), range(37, 80)),
        (range(60), range(40, 100)),
        (range(37, 80), range(40)),
        (range(41), range(40, 80)),
        (range(80), range(70, 80)),
        ([*range(20), *range(40, 60)], range(20, 40)),
    ],
)
@pytest.mark.usefixtures("any_chunk_size")
def test_repeated_rows_and_filled_gaps_are_one_series(tmp_path, first, second):
    write(tmp_path / "a.csv", first)
    write(tmp_path / "b.csv", second)
    read = Read(tmp_path)
    assert (read["observation"], set(read["ids"])) == (sorted({*first, *second}), {0})
    assert "overlapping_files" not in read.notes


@pytest.mark.usefixtures("any_chunk_size")
def test_a_few_other_rows_at_a_seam_get_a_warning(tmp_path):
    write(tmp_path / "a.csv", range(40))
    write(tmp_path / "b.csv", range(37, 80), offset=0.5)
    assert Read(tmp_path).notes["overlapping_files"].severity == "warning"


@pytest.mark.usefixtures("any_chunk_size")
def test_a_seam_in_the_hour_that_a_clock_change_repeats(tmp_path):
    write(tmp_path / "a.csv", range(60, 180, 2), "2024-10-27")
    write(tmp_path / "b.csv", range(120, 240, 2), "2024-10-27", offset=60)
    with pytest.raises(InputError, match=r"as when clocks change.*`zone: Europe/Berlin`"):
        Read(tmp_path)
    read = Read(tmp_path, {"time": {"column": "ts", "zone": "Europe/Berlin"}})
    assert read["observation"] == list(range(60, 300, 2))
    assert "overlapping_files" not in read.notes
