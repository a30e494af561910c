"""The statistics that compare agents, against the library of Agarwal et al. (2021)."""

import sys
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
from pytest import approx

from rbtool.evaluation.statistics import interquartile_mean, probability_of_improvement

pytestmark = [
    pytest.mark.slow,
    pytest.mark.interchange,
    pytest.mark.skipif(not find_spec("rliable"), reason="needs the interchange extra"),
]


@pytest.fixture(scope="module")
def rliable():
    """Its `library` and its `metrics`, drawing from a seeded generator."""
    import_module("statsmodels.api")
    with pytest.MonkeyPatch.context() as patch:
        # rliable needs an arch that calls this decorator, for its plots, as pandas 2 had it.
        patch.setattr("pandas.util._decorators.deprecate_kwarg", lambda *_, **__: lambda one: one)
        # It imports absl, which keeps the stderr that it finds, and closes any but the real one.
        patch.setattr("sys.stderr", sys.__stderr__)
        modules = import_module("rliable.library"), import_module("rliable.metrics")
    state = np.random.get_state()
    np.random.seed(0)
    yield modules
    np.random.set_state(state)


def scores_of(runs, tasks, seed):
    """Return skewed [run, task] scores with ties, whose tasks differ more than their runs do."""
    noise = np.random.default_rng(seed).gamma(2, 6, size=(runs, tasks))
    return (noise + 30 * np.arange(tasks)).round()


def assert_agrees(found, library, scores, statistic, resamples):
    """The value is the same, and the interval's ends differ only as two bootstraps do."""
    values, intervals = library.get_interval_estimates(
        {"": scores}, lambda *own: np.array([statistic(*own)]), reps=resamples
    )
    low, high = intervals[""].ravel()
    assert found["value"] == approx(values[""].item(), rel=1e-9)
    assert (found["low"], found["high"]) == approx((low, high), abs=0.06 * (high - low))


@pytest.mark.parametrize(("runs", "tasks"), [(10, 1), (5, 3), (3, 7)])
def test_the_interquartile_mean_is_rliables(rliable, runs, tasks):
    library, metrics = rliable
    scores = scores_of(runs, tasks, seed=runs)
    assert_agrees(interquartile_mean(scores.T), library, scores, metrics.aggregate_iqm, 4000)


def test_the_probability_of_improvement_is_rliables(rliable):
    library, metrics = rliable
    own, rival = scores_of(7, 2, seed=0) + 2, scores_of(5, 2, seed=1)
    found = probability_of_improvement(own.T, rival.T)
    assert_agrees(found, library, (own, rival), metrics.probability_of_improvement, 2000)
