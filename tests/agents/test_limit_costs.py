"""Which steps break a limit, and how the model-based agent's costs follow that."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool.agents.limit_costs import LimitCosts
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.simulated_limits import SimulatedLimits
from rbtool.models.simulator import Forecast
from rbtool.sources import open_source

TEMPS = np.concatenate([np.linspace(90, 86, 10), np.linspace(60, 85.3, 82), np.full(8, 88), [70]])
"""A log that begins too hot, and later overheats in 8 of its other 90 steps."""
HEATS = np.resize([0.1, 0.0, 0.3, 0.7], len(TEMPS))


def limits_of(*texts):
    table = pd.DataFrame({"temp": TEMPS, "heat": HEATS})
    schema = {"observation": "temp", "action": {"heat": {"low": 0, "high": 1}}, "reward": "temp"}
    signature = rbtool.Policy(spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(0, 1), [1]).signature
    return SimulatedLimits(texts, LoggedSteps([open_source(table, schema)], signature, gamma=0.9))


def costs_of(text):
    costs, errors = LimitCosts(limits_of(text)), torch.full((2, 5, 1), 2**0.5)
    costs.measure(SimpleNamespace(forecast=lambda steps: Forecast(errors, 0 * errors)))
    return costs


@pytest.mark.parametrize(
    ("text", "broken"),
    [
        ("temp <= 85.3", TEMPS[:-1] > 85.3),
        ("next.temp <= 85.3", TEMPS[1:] > 85.3),
        ("heat <= 0.3", HEATS[:-1] > 0.3),
        ("heat == 0", HEATS[:-1] != 0),
        ("heat == 0.1 or temp < 70", (HEATS != 0.1)[:-1] & (TEMPS >= 70)[:-1]),
        ("heat - prev.heat <= 0.35", HEATS[:-1] == 0.7),
    ],
)
def test_a_step_at_the_limit_keeps_it_despite_rounding(text, broken):
    assert limits_of(text).in_log()[:100, 0].tolist() == broken.tolist()


def test_a_state_that_the_simulator_holds_back_counts_as_where_it_would_be():
    state, held_back = torch.tensor([[90.0], [90.0], [60.0]]), torch.tensor([[0], [0.1], [0.1]])
    now = SimpleNamespace(state=state, held_back=held_back, previous=torch.zeros(3, 2))
    flags = limits_of("temp <= 92", "temp >= 58").in_step(now, torch.zeros(3, 1), now)
    assert flags.tolist() == [[False, False], [True, False], [False, True]]


def test_a_policy_may_break_a_limit_a_quarter_as_often_as_the_log_did_after_its_start():
    near = (TEMPS[10:-1] + 1 > 85.3).mean()
    assert costs_of("temp <= 85.3").allowed[:, 0].tolist() == approx([8 / 90 / 4, near])


@pytest.mark.parametrize(
    ("text", "broken", "factor"),
    [
        ("temp <= 85.3", [0, 0, 0, 0], np.exp(-0.2)),
        ("temp <= 85.3", [1, 1, 0, 0], np.exp(-0.2)),  # The run inherited these from the log.
        ("temp <= 85.3", [0, 0, 0, 1], np.exp(0.2 * (1 - 8 / 90 / 4 / 0.4))),
        ("heat <= 0.9", [1, 0, 0, 0], np.exp(0.2)),
        ("temp <= 95", [0, 0, 0, 0], 1),  # The log never broke it, so its cost never falls.
    ],
)
def test_a_cost_grows_while_the_limit_is_broken_too_often(text, broken, factor):
    costs, flags = costs_of(text), torch.tensor(broken).bool().view(4, 1, 1, 1).expand(4, 1, 2, 1)
    costs.adapt(flags, torch.zeros(4, 1, dtype=torch.bool))
    assert costs.of(torch.tensor([[True], [False]])).item() == approx(factor)
