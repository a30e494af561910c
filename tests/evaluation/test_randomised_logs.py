"""Verdicts on logs that record their own randomisation, where a hidden cause drove the actions.

An operator feels cold weather that is not logged, and heats too little against it. So more heat
goes with a falling temperature.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool.errors import InputError
from rbtool.models.policy_file import save_policy
from tests.jobs.support import SMALL

hasty = pytest.mark.usefixtures("hasty_judging")
accurate = pytest.mark.usefixtures("each_effort")
GAMMA, ROWS = 0.8, 4000
NAMES = {"observation_names": ["temp"], "action_names": ["heat"]}
SCHEMA = {
    "observation": ["temp"],
    "action": {"heat": {"low": -1, "high": 1}},
    "reward": "-abs(next.temp)",
}
PLANNED = SCHEMA | {"planned_action": "record"}


def dial(wish, random):
    return wish, (wish + random.normal(0, 0.3, len(wish))).clip(-1, 1)


def switch(wish, random):
    chance = (0.5 + 1.5 * wish).clip(0.1, 0.9)
    is_on = random.random(len(wish)) < chance
    return np.where(is_on, chance, 1 - chance), is_on


def run(copies, steps, operate, lasting, control=None, start=0):
    """Returns [steps, columns, copies] of temp, the plan or propensity, and heat."""
    random, rows = np.random.default_rng(copies), []
    temp, cold = np.zeros((2, copies))
    for step in range(steps):
        record, heat = operate(0.3 * cold - 0.1 * temp, random)
        heat = control(temp) if control and step >= start else heat
        rows.append((temp, record, heat))
        power = 0.6 * heat - 0.3 if operate is switch else heat
        temp = 0.7 * temp + power - 0.8 * cold + random.normal(0, 0.05, copies)
        cold = lasting * cold + random.normal(0, np.sqrt(1 - lasting**2), copies)
    return np.array(rows)


def log_of(operate=dial, lasting=0.0):
    return pd.DataFrame(run(1, ROWS, operate, lasting)[..., 0], columns=["temp", "record", "heat"])


def holds_truth(interval, *plant):
    temps = run(4000, 90, *plant, start=50)[51:, 0]
    truth = -(GAMMA ** np.arange(len(temps))) @ np.abs(temps).mean(axis=1)
    return interval["low"] <= truth <= interval["high"]


def thermostat(path, is_switch=False):
    """Saves tanh(-0.2 * temp), or a switch that is on below 0."""
    actions = spaces.Discrete(2) if is_switch else spaces.Box(-1, 1, (1,))
    policy = rbtool.Policy(spaces.Box(-np.inf, np.inf, (1,)), actions, [1])
    last = torch.tensor([[0.0], [1.0]] if is_switch else [[1.0]])
    policy.load_layers([(torch.tensor([[-0.2]]), torch.tensor([20.0])), (last, -20 * last[:, 0])])
    save_policy(policy, path, NAMES)
    return path


def judge(policy, log, schema, **keys):
    return rbtool.evaluate(policy, data=log, schema=schema, gamma=GAMMA, **keys)["estimate"]


@accurate
@pytest.mark.parametrize("lasting", [0.0, 0.9])
def test_a_logged_plan_undoes_a_hidden_cause(lasting, tmp_path):
    estimate = judge(thermostat(tmp_path / "p"), log_of(dial, lasting), PLANNED)
    assert estimate["learned"] == ["More heat raises temp."] and not estimate["warnings"]
    assert estimate["condition"] is None and "random jitter" in estimate["findings"][0]
    assert holds_truth(estimate, dial, lasting, lambda temp: np.tanh(-0.2 * temp))
    assert holds_truth(estimate["data_value"], dial, lasting)


@hasty
def test_without_its_plan_the_log_misleads_and_the_warning_names_the_key(tmp_path):
    policy, known = thermostat(tmp_path / "p"), {"effects": {"heat": {"temp": "up"}}}
    estimate = judge(policy, log_of(), SCHEMA | known)
    message = estimate["warnings"][estimate["warning_kinds"].index("contradicted_effects")]
    assert "more heat lowers temp" in message and "`planned_action`" in message
    planned = judge(policy, log_of(), PLANNED | known)
    assert planned["effects"] == known["effects"] and planned["condition"] is None


@hasty
def test_a_plan_that_answers_nothing_is_still_not_replayed(tmp_path):
    log = log_of(lambda wish, random: dial(random.normal(0, 0.3, len(wish)), random))
    assert judge(thermostat(tmp_path / "p"), log, PLANNED)["simulator"]["inputs"] == []


@hasty
def test_a_plan_that_the_log_refutes_gives_no_verdict(tmp_path):
    log = log_of().assign(record=lambda log: -0.1 * log["temp"] + 0.5 * log["heat"].shift().bfill())
    estimate = judge(thermostat(tmp_path / "p"), log, PLANNED)
    assert estimate["verdict"] == "cannot tell" and "contradicted_plan" in estimate["warning_kinds"]
    assert estimate["condition"] and not any("jitter" in one for one in estimate["findings"])


@hasty
def test_a_plan_that_is_added_for_judging_leaves_the_held_out_steps_as_they_were(tmp_path):
    log, keys = log_of(), [*SMALL.split(), "train.steps=2", "train.holdout=0.2"]
    runs = [
        rbtool.train(*keys, data=log, schema=schema, out=tmp_path / str(number)).out
        for number, schema in enumerate((SCHEMA, PLANNED))
    ]
    first, second = (rbtool.load_policy(one).state_dict() for one in runs)
    assert all(first[name].equal(second[name]) for name in first)
    report = rbtool.evaluate(runs[0], data=log, schema=PLANNED, gamma=GAMMA)
    assert (report["part"], report["estimate"]["condition"]) == ("holdout", None)


def test_a_field_that_is_only_named_like_a_plan_is_refused(tmp_path):
    log = log_of(switch).rename(columns={"record": "planned_action"})
    schema = SCHEMA | {"action": "heat", "keep": "planned_action"}
    with pytest.raises(InputError, match="`planned_action` is for continuous actions"):
        judge(thermostat(tmp_path / "p", is_switch=True), log, schema)


@accurate
def test_logged_propensities_undo_a_fresh_cause_over_many_steps(tmp_path):
    policy, log = thermostat(tmp_path / "p", is_switch=True), log_of(switch)
    estimate = judge(policy, log, SCHEMA | {"action": "heat", "propensity": "record"})
    assert estimate["learned"] == ["More heat raises temp."] and estimate["condition"] is None
    assert holds_truth(estimate, switch, 0.0, lambda temp: temp < 0)
    assert holds_truth(estimate["data_value"], switch, 0.0)
