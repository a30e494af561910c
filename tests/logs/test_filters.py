"""`where`, in each shape of table."""

import re

import numpy as np
import pandas as pd
import pytest

from rbtool import InputError
from tests.logs.support import Read, csv

pytestmark = pytest.mark.usefixtures("any_chunk_size")

WIDE = (
    "obs,act,quality,mode / 0,low,Good,auto / 1,high,Good,auto / ERR,???,Bad,auto / "
    "3,low,good,cascade / 4,low,Good,auto / 5,,Good,Manual / 6,high,Good,auto / 7,low,Good,auto"
)
BOTH = 'quality == "Good" and mode != "manual"'
LONG = {
    "long": {"name": "tag", "value": "value"},
    "time": {"every": "1min"},
    "observation": "TI.PV",
    "action": "TIC.SP",
}


def long_table(*extra):
    """The temperature is the minute, read at its start. The setpoint is set only once."""
    rows = [(60 * minute, "TI.PV", str(minute), "OK") for minute in range(8)]
    rows += [(0, "TIC.SP", "60.5", "OK"), (0, "TIC.MODE", "AUTO", "OK"), *extra]
    frame = pd.DataFrame(rows, columns=["ts", "tag", "value", "status"])
    return frame.assign(ts=pd.Timestamp("2025-05-20") + pd.to_timedelta(frame.ts, "s"))


@pytest.mark.parametrize(
    "where",
    [
        BOTH,
        'mode in ("auto", "cascade") and "Bad" != quality',
        'obs >= 0 and quality not in ["Bad"] and not mode == "manual"',
    ],
)
def test_dropped_rows_cut_the_episode_and_are_not_read(tmp_path, where):
    read = Read(csv(tmp_path, WIDE), {"where": where})
    assert (read["observation"], read["ids"]) == ([0, 1, 3, 4, 6, 7], [0, 0, 1, 1, 2, 2])
    assert read["truncated"] == read["missing"] == [0, 1] * 3
    assert read.data.metadata.action_labels == ["high", "low"]
    assert re.search(
        r"2 of 8 steps \(25.0%\).*row 4.* 2 episodes", read.notes["rows_filtered"].message
    )
    assert "unused_columns" not in read.notes
    read.assert_equals(Read(tmp_path, read.data.inferred_schema()))


def test_no_reward_reaches_across_a_dropped_row(tmp_path):
    read = Read(csv(tmp_path, WIDE), {"where": BOTH, "reward": "10 * next.obs + prev.obs"})
    assert read["reward"] == [10, 43, 76]


def test_the_flag_of_a_dropped_row_still_counts():
    table = {"obs": range(6), "act": [0] * 6, "done": [0, 0, 0, 1, 0, 1], "ok": [1, 1, 1, 0, 1, 1]}
    read = Read(pd.DataFrame(table), {"where": "ok", "shift_flags": -1})
    assert (read["observation"], read["terminated"]) == ([0, 1, 2, 4, 5], [0, 0, 1, 1, 0])


def test_images_keep_their_dtype():
    frames = np.arange(4 * 36, dtype=np.uint8).reshape(4, 6, 6)
    table = {"obs": frames, "act": [0, 1, 0, 1], "ok": [1, 0, 1, 1]}
    read = Read(table, {"where": "ok == 1", "axes": "steps"})
    np.testing.assert_array_equal(read.arrays["observation"], frames[[0, 2, 3]], strict=True)


@pytest.mark.parametrize(
    ("schema", "kept"),
    [
        ({"where": 'mode != "manual"'}, [0, 1, 3, 4, 5]),
        ({"where": 'mode == "auto"'}, [0, 4]),
        ({"where": 'mode == ""'}, [1, 3, 5]),
        ({"where": 'mode != "manual"', "missing": "hold"}, [0, 1, 4, 5]),
    ],
)
def test_an_empty_word_is_held_only_if_the_schema_says_so(tmp_path, schema, kept):
    path = csv(tmp_path, "obs,act,mode / 0,0,auto / 1,0, / 2,0,manual / 3,0, / 4,0,auto / 5,0,")
    assert Read(path, schema)["observation"] == kept


def test_no_value_is_held_across_a_dropped_row(tmp_path):
    path = csv(tmp_path, "obs,act,ok / 0,0,1 / 1,0,1 / 2,0,0 / ,0,1 / 4,0,1 / ,0,1")
    assert Read(path, {"where": "ok", "missing": "hold"})["observation"] == [0, 1, 4, 4]


def test_an_empty_number_is_an_empty_cell(tmp_path):
    path = csv(tmp_path, "obs,act,flow / 0,0,9 / 1,0, / 2,0,9 / 3,0,1")
    with pytest.raises(InputError, match="row 3, column 'flow': the cell is empty"):
        Read(path, {"where": "flow > 5"})
    assert Read(path, {"where": "flow > 5", "missing": "split"})["observation"] == [0, 2]


def test_a_condition_on_a_signal_lasts_until_the_signal_changes():
    manual = [(130, "TIC.MODE", "MAN", "OK"), (200, "TIC.SP", "70.5", "OK")]
    table = long_table(*manual, (290, "TIC.MODE", "AUTO", "OK"))
    schema = LONG | {"where": 'TIC.MODE != "man"'}
    read = Read(table, schema)
    assert (read["observation"], read["ids"]) == ([0, 1, 2, 5, 6, 7], [0, 0, 0, 1, 1, 1])
    assert read["action"] == [60.5] * 3 + [70.5] * 3
    sparse = table.pivot(index="ts", columns="tag", values="value")
    read.assert_equals(Read(sparse, schema | {"long": None}))


def test_manual_mode_between_two_steps_cuts_the_episode():
    table = long_table((130, "TIC.MODE", "MAN", "OK"), (150, "TIC.MODE", "AUTO", "OK"))
    read = Read(table, LONG | {"where": 'TIC.MODE == "AUTO"'})
    assert (read["ids"], np.flatnonzero(read["missing"]).tolist()) == ([0] * 3 + [1] * 5, [2, 7])
    assert "In 1 more place" in read.notes["rows_filtered"].message


@pytest.mark.parametrize(
    "where", ['status == "OK"', "value > -999", 'tag != "TI.PV" or value >= 0']
)
def test_a_reading_that_fails_makes_only_its_own_signal_unknown(where):
    table = long_table((250, "other", "-9999", "Fault"))
    table.loc[3, ["value", "status"]] = "-9999", "Fault"
    read = Read(table, LONG | {"where": f'({where}) and TIC.MODE == "AUTO"'})
    assert (read["observation"], read["ids"]) == ([0, 1, 2, 4, 5, 6, 7], [0] * 3 + [1] * 4)


def test_a_bad_mode_is_not_taken_for_the_last_one():
    table = long_table((130, "TIC.MODE", "AUTO", "Fault"), (290, "TIC.MODE", "AUTO", "OK"))
    read = Read(table, LONG | {"where": 'status == "OK" and TIC.MODE == "AUTO"'})
    assert read["observation"] == [0, 1, 2, 5, 6, 7]


def test_the_quality_of_a_sparse_row_is_that_of_its_values(tmp_path):
    rows = "0,1,0.5,Good / 50,-1,,Bad / 55,,1.5,Good / 110,3,,Good / 180,4,,Good"
    schema = {"time": {"every": "1min"}, "where": 'quality == "Good"'}
    read = Read(csv(tmp_path, f"time,obs,act,quality / {rows}"), schema)
    assert (read["observation"], read["action"]) == ([1, 3, 4], [0.5, 1.5, 1.5])


def test_a_word_that_never_occurs_gets_a_warning():
    table = long_table((130, "TIC.MODE", "MAN", "OK"))
    note = Read(table, LONG | {"where": 'TIC.MODE != "manual"'}).notes["unused_schema_key"]
    assert note.severity == "warning"
    assert re.search("'manual', which it never holds. It has 'AUTO', 'MAN'", note.message)


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ('status == "Good"', "No value of .* passes `where`.*never holds. It has 'OK'"),
        ('TIC.MODE == "A"', "No step .* is left.*never holds. It has 'AUTO'"),
        ("status == OK", 'put it in quotes, as in "OK"'),
        ('status = "OK"', "Compare with == or !="),
        ('(status == "OK") & (value > 0)', "Write `and` or `or`"),
        ('stats == "OK"', "Did you mean 'status'"),
        ('status == "OK" or TIC.MODE == "AUTO"', "both 'status'.* and 'TIC.MODE'"),
        ("TI.PV > prev.TI.PV", "one row at a time"),
        ("TIC.MODE > 1", "'AUTO' is not a number"),
        ("1 > 0", "reads no column"),
    ],
)
def test_a_wrong_filter_is_refused(where, cause):
    with pytest.raises(InputError, match=cause):
        Read(long_table(), LONG | {"where": where})
