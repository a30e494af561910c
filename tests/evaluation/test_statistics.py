import numpy as np
import pytest
from pytest import approx

from rbtool.evaluation.comparison import group_by_config
from rbtool.evaluation.statistics import (
    interquartile_band,
    interquartile_mean,
    mean_interval,
    probability_of_improvement,
)


@pytest.mark.parametrize(
    ("count", "quantile"), [(2, 12.706), (3, 4.303), (10, 2.262), (121, 1.980)]
)
def test_the_interval_is_students(count, quantile):
    values = np.arange(count, dtype=float)
    found = mean_interval(values)
    error = values.std(ddof=1) / count**0.5
    assert (found["high"] - found["mean"]) / error == approx(quantile, abs=1e-3)


def test_one_run_has_no_interval():
    assert mean_interval([3.0]) == {"n": 1, "mean": 3, "low": None, "high": None}


def test_groups_are_named_by_what_sets_them_apart():
    agents = [{"_target_": "A", "w": 1}, {"_target_": "A", "w": 2}, {"_target_": "B", "lr": 3}]
    configs = [{"agent": one} for one in agents for _ in (0, 1)]
    assert group_by_config(configs) == [
        ({"agent._target_": "A", "agent.w": 1}, [0, 1]),
        ({"agent._target_": "A", "agent.w": 2}, [2, 3]),
        ({"agent._target_": "B"}, [4, 5]),
    ]


def figures(value, low=None, high=None):
    return approx({"value": value, "low": low, "high": high})


@pytest.mark.parametrize(
    ("tasks", "value"),
    [
        ([[1, 2, 9]], 4),  # A quarter of three runs rounds down to none.
        ([[100, 1, 3, -50]], 2),
        ([[1, 2, 4, 9, 100]], 5),
        ([[0, 1, 2, 3], [10, 20, 30, 1000]], (2 + 3 + 10 + 20) / 4),
        ([[0, 0], [6, 6, 6, 6, 6, 6]], 3),  # Pooled as they are, these would give 6.
        # The shares are 1/4, 1/4, 1/6, 1/6 and 1/6, and 1/5 is cut from each end.
        ([[1, 2], [3, 4, 5]], (1 / 20 + 2 / 4 + 3 / 6 + 4 * 2 / 15) / (3 / 5)),
    ],
)
def test_the_interquartile_mean_weighs_each_task_alike(tasks, value):
    assert interquartile_mean(tasks)["value"] == approx(value)


def test_runs_are_resampled_within_their_task():
    assert interquartile_mean([[0, 0, 0], [10, 10, 10]]) == figures(5, 5, 5)
    # Each end has a chance of 1/4.
    assert interquartile_mean([[0, 10]]) == figures(5, 0, 10)
    # The middle two of four are both 8 with a chance of 5%, and both 0 with one of 74%.
    assert interquartile_mean([[0, 0, 0, 8]]) == figures(0, 0, 8)
    # The middle three of five are all 9 with a chance of 0.7%, and two of them with one of 5%.
    assert interquartile_mean([[0, 0, 0, 0, 9]]) == figures(0, 0, 6)
    assert interquartile_mean([[500.0] * 7]) == {"value": 500, "low": 500, "high": 500}


def test_the_probability_of_improvement_counts_pairs_within_tasks():
    # The first task has 2 wins and a tie in 6 pairs, and the second, on another scale, no win.
    own, rival = [[1, 3, 5], [-900, -800]], [[2, 5], [-700, -600, -500]]
    assert probability_of_improvement(own[:1], rival[:1])["value"] == approx(2.5 / 6)
    assert probability_of_improvement([[1, 3, 5]], [[2, 3]])["value"] == approx(3.5 / 6)
    # Both ends of the first task's range, 0 and 1, have a chance above 2.5%.
    assert probability_of_improvement(own, rival) == figures(2.5 / 12, 0, 0.5)
    assert probability_of_improvement([[4, 5, 6]], [[1, 2, 3]]) == {"value": 1, "low": 1, "high": 1}


def test_a_task_with_one_run_leaves_no_interval():
    assert interquartile_mean([[1, 3], [8]]) == figures(5)
    assert probability_of_improvement([[1, 3]], [[2]]) == figures(0.5)
    assert interquartile_band(np.array([[1.0, 2.0]]))[1:] == (None, None)


def test_the_order_of_runs_and_tasks_changes_nothing():
    own, rival = np.random.default_rng(0).normal(size=(2, 3, 5))
    assert interquartile_mean(own) == interquartile_mean(own[::-1, ::-1])
    assert probability_of_improvement(own, rival) == probability_of_improvement(
        own[::-1, ::-1], rival[::-1]
    )


def test_a_band_is_the_interquartile_mean_at_each_step():
    curves = np.random.default_rng(0).normal(size=(6, 3))
    for step, found in enumerate(zip(*interquartile_band(curves), strict=True)):
        assert interquartile_mean([curves[:, step]]) == figures(*found)
