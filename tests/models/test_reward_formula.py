"""The schema's formula in a learned simulator."""

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool.models.bootstrap import Folds
from rbtool.models.identification import learn_simulator
from rbtool.models.logged_steps import LoggedSteps
from rbtool.sources import open_source

ROWS, EPISODE = 600, 100


def learn(heat, space, action, reward):
    """The simulator of a room that the heat warms, and the log that it was learned from."""
    temp = pd.Series(heat).shift(1, fill_value=0).ewm(alpha=0.3).mean()
    table = pd.DataFrame({"episode": np.arange(ROWS) // EPISODE, "temp": temp, "heat": heat})
    data = open_source(table, {"observation": "temp", "action": {"heat": action}, "reward": reward})
    signature = rbtool.Policy(spaces.Box(-np.inf, np.inf, (1,)), space, [1]).signature
    log, generator = LoggedSteps([data], signature, gamma=0.9), torch.Generator().manual_seed(0)
    folds = Folds.draw(torch.arange(ROWS) // 50, 4, generator)
    return learn_simulator(log, data.schema, folds, generator, 6, lambda *_: None), log, table


@pytest.mark.parametrize("is_discrete", [False, True])
def test_moves_are_charged_exactly(is_discrete):
    heat = np.random.default_rng(0).uniform(0, 3, ROWS)
    space, action = spaces.Box(0, 3, (1,)), {"low": 0, "high": 3}
    if is_discrete:
        heat, space, action = heat.astype(int), spaces.Discrete(3), {}
    simulator, log, table = learn(heat, space, action, "10 * prev.temp - abs(heat - prev.heat)")
    # One run begins with an episode, and the other inside one.
    now, generator = simulator.start(torch.tensor([[EPISODE, 7]] * 4)), torch.Generator()
    temps, last = table.temp[[EPISODE, 6]].to_numpy(), np.array([2, heat[6]])
    for chosen in (2, 0, 1):
        step = simulator.step(
            now, log.action_features(torch.full((8, 1), chosen)).view(4, 2, -1), generator
        )
        assert step.reward[0].numpy() == approx(10 * temps - abs(chosen - last), abs=1e-4)
        temps, last, now = now.state[0, :, 0].numpy(), chosen, step.situation


def test_a_value_may_depend_on_the_last_action():
    heat = np.random.default_rng(0).uniform(0, 3, ROWS)
    simulator, _, _ = learn(heat, spaces.Box(0, 3, (1,)), {}, "-abs(heat - prev.heat)")
    rows = torch.tensor([[7]])
    features = simulator.features(simulator.start(rows), simulator.steps.action[rows])
    assert features[0, 0, -1] == 2 * simulator.steps.action[6, 0]
