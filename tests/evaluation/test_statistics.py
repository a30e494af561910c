import numpy as np
import pytest
from pytest import approx

from rbtool.evaluation.statistics import mean_interval
from rbtool.jobs.sweep import group_by_config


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
