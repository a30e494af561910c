"""Which steps a stray cell takes out of training and of judging, where a reward reads it."""

import numpy as np
import pytest
from gymnasium import spaces

import rbtool
from rbtool.data.steps import MISSING, concatenate
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.sources import open_source
from rbtool.training.data import TrainingData, spoils_next_reward


@pytest.mark.parametrize(
    ("reward", "stray", "left_out"),
    [
        ("-abs(temp - 60)", "temp", [70]),
        ("-abs(temp - 60) * Flow rate", "temp", [70]),
        ("-abs(prev.temp - 60) * Flow", "temp", [70, 71]),
        ("-abs(prev.temp - 60) * Flow rate", "temp", [70, 71]),
        ("-abs(prev.temp - 60)", "next_temp", [70]),
        ("-abs(heat - prev.heat)", "temp", [70]),  # A column has that name.
    ],
)
def test_training_and_the_judge_leave_out_the_same_steps(reward, stray, left_out):
    names = "temp", "next_temp", "heat", "Flow", "Flow rate", "prev.heat", "next_prev.heat"
    table = dict(zip(names, np.random.default_rng(0).uniform(50, 70, (7, 500)), strict=True))
    table[stray][70], table["episode"] = -9999, np.zeros(500)
    schema = {"observation": ["temp", "prev.heat"], "action": "heat", "reward": reward}
    data = TrainingData.read([open_source(table, schema)], needs_rewards=True)

    trained = concatenate(list(data.without_spoiled_rewards(reward).datasets[0].chunks()))
    assert np.flatnonzero(trained[MISSING]).tolist() == left_out
    policy = rbtool.Policy(spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(50, 70), [1])
    flags = {"computes_reward": True, "reads_previous": spoils_next_reward(reward, data.summary)}
    judged = JudgedSteps(data.datasets, policy.signature, gamma=0.9, **flags)
    assert np.setdiff1d(np.arange(500), judged.rows).tolist() == left_out
