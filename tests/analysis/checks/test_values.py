"""Values that are outside their space, constant, frozen or stray."""

import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool.data.metadata import Metadata
from rbtool.data.steps import (
    ACTION,
    NEXT_OBSERVATION,
    OBSERVATION,
)
from tests.analysis.support import interleaved, recorded, rows_of, walks


def test_values_outside_their_space_and_spaces_that_do_not_fit(found):
    steps = walks()
    steps[ACTION][[8, 300]] = 1.5
    assert rows_of(found(steps)) == {"outside_space": [8, 300]}
    wrong = Metadata(spaces.Box(-50, 50, (4,)))
    assert list(found(steps, wrong)) == ["metadata_mismatch"]


@pytest.mark.parametrize(("arrange", "row"), [(dict, 120), (interleaved, 56)])
def test_constant_and_frozen_signals_go_by_their_names(found, arrange, row):
    steps, metadata = walks(), recorded()
    metadata.observation_names = ["flow", "temp", "level"]
    steps[OBSERVATION][:, 0] = steps[NEXT_OBSERVATION][:, 0] = 4
    steps[OBSERVATION][120:150, 1] = steps[NEXT_OBSERVATION][119:149, 1] = 0.5
    problems = found(arrange(steps), metadata)
    assert rows_of(problems) == {"constant_dimensions": [0], "frozen_signal": [row]}
    assert "'flow'" in problems["constant_dimensions"].message
    assert "up to 30 steps in 'temp'," in problems["frozen_signal"].message


TIME = np.arange(3000)
NOISE = np.random.default_rng(0).normal(size=len(TIME))
SIGNALS = {  # Each with whether it is called frozen as it is, and when it is named as an input.
    "jumps": (NOISE[TIME // 50], False, False),
    "jumps as an episode ends": (NOISE[(TIME + 1) // 100], False, False),
    "ramps and holds": (np.cumsum(TIME % 100 // 30 == 1), False, False),
    "one long ramp": (TIME.clip(1000, 1300), True, False),
    "sunshine": (np.sin(TIME * np.pi / 50 + 1).clip(-0.3), True, False),
    "stuck once": (np.where(abs(TIME - 750) < 30, 0, NOISE), True, True),
    "stuck thrice": (np.where((TIME < 900) & (TIME % 300 > 250), 0, NOISE), True, True),
    "stuck for good": (NOISE[TIME.clip(max=400)], True, False),
    "stuck for good, but late": (NOISE[TIME.clip(max=2000)], True, True),
    "failing": (np.where((TIME > 900) & (TIME % 100 > 5), 0, NOISE), True, False),
}


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_setpoint_is_no_stuck_sensor(found, signal):
    values, is_frozen, is_frozen_input = SIGNALS[signal]
    steps = walks([100] * 30)
    steps[OBSERVATION][:, 1] = values
    assert ("frozen_signal" in found(steps)) == is_frozen
    problems = rbtool.inspect_buffer(steps, schema={"inputs": "observation[1]"})["problems"]
    assert ("frozen_signal" in [one["kind"] for one in problems]) == is_frozen_input


def strays_in(log):
    problems = rbtool.inspect_buffer(log)["problems"]
    return [one for one in problems if one["kind"] == "stray_values"]


@pytest.mark.parametrize("rows", [2000, 50_000])
def test_a_stray_cell_is_reported_once_by_row_and_column(rows):
    first, second, third = np.random.default_rng(1).normal(size=(3, rows))
    log = {"obs_0": first, "obs_1": second, "action": (third > 0) * 1, "reward": first.copy()}
    log["reward"][5] = -9999
    assert strays_in(log) == []
    second[700] = -9999
    (problem,) = strays_in(log)
    assert (problem["severity"], problem["rows"]) == ("warning", [700])
    assert "-9999 in row 700 of 'obs_1'" in problem["message"]


def test_a_ladder_of_codes_does_not_hide_the_larger_ones():
    column = np.append(np.linspace(-1, 1, 2000), [-9, -99, -999, -9999])
    (problem,) = strays_in({"obs_0": column, "action": np.arange(len(column)) % 2})
    assert problem["rows"] == [2001, 2002, 2003]
