"""The schema's `limits`: what they may read, and how often a log breaks them."""

import numpy as np
import pytest

import rbtool
from rbtool import InputError
from rbtool.analysis.inspection import summarize
from rbtool.logs.formula import Formula
from rbtool.logs.limits import as_typed
from rbtool.logs.names import Header
from rbtool.sources import open_source
from tests.logs.support import Read, csv

ROWS = (
    "ep,temp,outside,flow,pump,heat / 0,80,5,1,idle,0.5 / 0,86,6,1,run,20.5 / 0,84,7,1,run,21 / "
    "1,90,8,1,idle,50 / 1,70,9,1,idle,0"
)
SCHEMA = {"observation": "temp", "action": ["pump", "heat"], "inputs": "outside", "reward": "flow"}
BROKEN_ROWS = {
    "temp <= 85": [1, 3],
    "next.temp <= 83": [0, 1],
    "abs(heat - prev.heat) <= 10": [1, 4],
    'pump == "run" or heat == 0': [0, 3],
    "pump == prev.pump": [1],
    "0 < outside < 10": [],
}


def logged_limits(source, schema):
    problems = summarize(open_source(source, schema)).problems
    return [problem for problem in problems if problem.kind == "logged_limit"]


@pytest.mark.usefixtures("any_chunk_size")
def test_inspecting_finds_the_steps_that_break_each_limit(tmp_path):
    log, limits = csv(tmp_path, ROWS), {"limits": list(BROKEN_ROWS)}
    rbtool.convert(log, tmp_path / "saved", schema=SCHEMA)
    for found in (logged_limits(log, SCHEMA | limits), logged_limits(tmp_path / "saved", limits)):
        assert [list(problem.rows) for problem in found] == list(BROKEN_ROWS.values())
        assert "'temp <= 85' in 40% of its steps" in found[0].message


def test_a_limit_changes_no_step_and_is_written_out(tmp_path):
    read = Read(csv(tmp_path, ROWS), SCHEMA | {"limits": "temp <= 85"})
    read.assert_equals(Read(tmp_path / "log.csv", SCHEMA))
    assert read.data.inferred_schema()["limits"] == "temp <= 85"


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("temp <=", "neither a column nor arithmetic"),
        ("temp - 85", "no condition"),
        ("1 < 2", "no condition"),
        ("flow < 2", "reads only the columns of `observation`"),
        ("tmp < 2", "Did you mean 'temp'"),
        ("next.heat < 2", "only an observation has one"),
        ("pump < 1", "Compare it with a word"),
        ('temp == "hot"', "it holds numbers"),
        ('pump != "runs"', "never holds. Did you mean 'run'"),
    ],
)
def test_a_wrong_limit_is_refused_as_the_log_is_read(tmp_path, limit, message):
    with pytest.raises(InputError, match=message):
        open_source(csv(tmp_path, ROWS), SCHEMA | {"limits": [limit]})


def test_a_signal_that_saturates_at_its_limit_does_not_break_it(tmp_path):
    log = csv(tmp_path, ROWS.replace("86", "85.3").replace("90", "85.3"))
    found = logged_limits(log, SCHEMA | {"limits": "temp <= 85.3"})
    assert [list(problem.rows) for problem in found] in ([], [[]])


@pytest.mark.parametrize(
    ("value", "width", "typed"),
    [
        (np.float32(85.3), 0, 85.3),
        (np.float32(85.3), 30, 85.3),
        (np.float32(85.30002), 0, 85.30002),
        (np.float32(3e-9), 0, 3e-9),
        (3e-9, 1, 0),  # This is what scaling leaves of a 0.
        (1e9 + 0.25, 2, 1e9 + 0.25),
        (np.inf, 1, np.inf),
    ],
)
def test_a_value_is_rounded_to_what_was_typed(value, width, typed):
    assert as_typed(np.array([value]), width).tolist() == [typed]


def test_the_plain_bounds_of_a_condition_are_found():
    text = "-5 < temp <= 85 and 3 > next.flow and abs(flow) < 2 and temp < flow and flow == '1'"
    bounds = Formula(text, Header("log", ["temp", "flow"])).bounds()
    assert [(term.column, one) for term, one in bounds] == [("temp", -5), ("temp", 85), ("flow", 3)]
