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
