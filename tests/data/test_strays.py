"""Telling stray cells from long tails and rare events."""

import numpy as np
import pytest
from pytest import approx

from rbtool.data.strays import robust_moments, usual_range

RANDOM = np.random.default_rng(0)
ROWS = 2000
SOUND = {
    "normal": RANDOM.normal(20, 5, ROWS),
    "long tail": np.exp(2 * RANDOM.normal(size=ROWS)),
    "flag": RANDOM.random(ROWS) < 0.1,
    "rain": RANDOM.exponential(5, ROWS) * (RANDOM.random(ROWS) < 0.03),
    "contact": RANDOM.normal(0, 0.01, ROWS)
    + RANDOM.uniform(99, 101, ROWS) * (np.arange(ROWS) < 60),
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("codes", [[], [-9999], [-9999] * 200, [1e30, -9999, -99999]])
def test_codes_are_left_out_and_sound_values_are_not(name, codes):
    sound = SOUND[name].astype(float)
    column = np.append(sound, codes)[:, None]
    assert np.ravel(usual_range(column)).tolist() == [sound.min(), sound.max()]
    assert np.ravel(robust_moments(column)) == approx([sound.mean(), sound.std()])


def test_a_ladder_of_codes_does_not_bridge_the_gap():
    column = np.append(np.linspace(-1, 1, ROWS), [-9, -99, -999, -9999])
    assert np.ravel(usual_range(column[:, None])).tolist() == [-9, 1]


def test_a_rare_event_in_a_constant_column_is_sound():
    assert np.ravel(usual_range(np.eye(ROWS, 1) * 500)).tolist() == [0, 500]
