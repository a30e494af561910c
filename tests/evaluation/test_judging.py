"""Estimates and verdicts on small systems whose true values are known."""

import numpy as np
import pytest
from gymnasium import spaces
from pytest import approx

import rbtool
from tests.evaluation.support import (
    GAMMA,
    always,
    as_steps,
    drift_log,
    jittery,
    linear_policy,
    true_value,
)
from tests.helpers import TAXI
from tests.jobs.support import SMALL

hasty = pytest.mark.usefixtures("hasty_judging")
accurate = pytest.mark.usefixtures("each_effort")
methods = pytest.mark.parametrize("method", ["model", "fqe"])


def holds(interval, truth):
    return interval["low"] <= truth <= interval["high"]


@hasty
def test_time_limits_do_not_make_a_policy_look_better(cli):
    env = "env.id=Counter-v0 +env.kwargs.length=99 +env.kwargs.max_episode_steps=20"
    cli.ok(f"collect {env} collector.total_frames=1000 out=d")
    cli.ok(f"train agent=bc data=d {SMALL} train.steps=2 out=r")
    estimate = cli.json("evaluate r --data d --gamma 0.9")["estimate"]
    assert (estimate["value"], estimate["data_value"]["value"]) == approx((10, 10))
    assert (estimate["verdict"], estimate["gamma"]) == ("cannot tell", 0.9)
    assert "this data cannot tell" in cli.ok("evaluate r --data d --gamma 0.9").out


@accurate
def test_fitted_values_and_verdicts_match_the_truth(tmp_path):
    assert_true_values_and_verdicts("fqe", tmp_path)


@pytest.mark.slow
def test_simulated_values_and_verdicts_match_the_truth(tmp_path):
    assert_true_values_and_verdicts("model", tmp_path)


def assert_true_values_and_verdicts(method, tmp_path):
    gains, log = [0.28, -1.0], drift_log(episodes=400, length=10)
    files = [linear_policy(tmp_path / str(gain), [gain], [0.0]) for gain in gains]
    runs = rbtool.evaluate(files, data=log, method=method)["runs"]
    logged = true_value(jittery)
    for gain, run in zip(gains, runs, strict=True):
        estimate, truth = run["estimate"], true_value(lambda x, _, k=gain: np.tanh(k * x))
        assert estimate["value"] == approx(truth, abs=0.25)
        assert holds(estimate["data_value"], logged)
        assert holds(estimate["improvement"], truth - logged)
        assert (estimate["method"], estimate["converged"]) == (method, True)
    assert [run["estimate"]["verdict"] for run in runs] == ["worse", "better"]
    assert [run["rank"] for run in runs] == [2, 1]


@accurate
def test_one_long_episode_is_resampled_in_blocks_of_time(tmp_path):
    policy, log = linear_policy(tmp_path / "p", [-1.0], [0.0]), drift_log(episodes=1, length=2000)
    estimate = rbtool.evaluate(policy, data=log)["estimate"]
    assert (estimate["starts"], estimate["resampled"]) == ("all", "time")
    assert (estimate["method"], estimate["blocks"], estimate["verdict"]) == ("model", 80, "better")
    assert holds(estimate["data_value"], log["next"]["reward"].mean() / (1 - GAMMA))


@hasty
@pytest.mark.parametrize("starts", ["episodes", "all"])
def test_the_start_states_can_be_chosen(starts, tmp_path):
    policy = linear_policy(tmp_path / "p", [-1.0], [0.0])
    report = rbtool.evaluate(policy, data=drift_log(), starts=starts, method="model")
    assert report["estimate"]["starts"] == starts


@pytest.mark.parametrize(
    ("control", "doubt"),
    [
        (lambda x, random: random.uniform(-1, -0.5, x.shape), "leave the data"),
        (lambda x, random: np.tanh(-x), "never vary"),
    ],
)
@hasty
def test_a_log_that_does_not_show_the_policy_cannot_tell(control, doubt, tmp_path):
    policy = linear_policy(tmp_path / "p", [-1.2], [0.0])
    estimate = rbtool.evaluate(policy, data=drift_log(control))["estimate"]
    assert estimate["verdict"] == "cannot tell"
    assert doubt in " ".join(estimate["warnings"])


@hasty
def test_an_estimate_that_is_still_moving_says_so(tmp_path):
    policy = linear_policy(tmp_path / "p", [-1.0], [0.0])
    estimate = rbtool.evaluate(policy, data=drift_log(), method="fqe")["estimate"]
    assert (estimate["converged"], estimate["verdict"]) == (False, "cannot tell")
    assert "not converged" in estimate["warnings"][0]


@accurate
@methods
def test_a_terminal_step_is_worth_its_reward_alone(method, tmp_path):
    random = np.random.default_rng(0)
    context, arm = random.uniform(0, 1, (2000, 1)).astype(np.float32), random.integers(2, size=2000)
    ends = np.ones((2000, 1), bool)
    log = as_steps(context, arm, context + arm[:, None], context, ends, ~ends)
    files = [always(tmp_path / str(arm), arm) for arm in (0, 1)]
    runs = rbtool.evaluate(files, data=log, method=method)["runs"]
    assert [run["estimate"]["value"] for run in runs] == approx([0.5, 1.5], abs=0.05)
    assert runs[0]["estimate"]["data_value"]["value"] == approx(1, abs=0.05)


@accurate
@methods
def test_familiar_actions_that_lead_beyond_the_log_cannot_tell(method, tmp_path):
    random = np.random.default_rng(0)
    pushes = random.uniform(-1, 1, (100, 20)).astype(np.float32)
    after = 0.1 * pushes.cumsum(axis=1)
    before, pushes, after = (one.reshape(-1, 1) for one in (after - 0.1 * pushes, pushes, after))
    is_last = (np.arange(2000) % 20 == 19)[:, None]
    log = as_steps(before, pushes, after, after, np.zeros_like(is_last), is_last)
    files = [linear_policy(tmp_path / str(push), [0.0], [push]) for push in (1.0, -0.1)]
    runs = rbtool.evaluate(files, data=log, gamma=0.9, method=method)["runs"]
    assert ["unseen_states" in run["estimate"]["warning_kinds"] for run in runs] == [True, False]
    assert runs[0]["estimate"]["value"] > runs[1]["estimate"]["value"]
    assert [run["rank"] for run in runs] == [2, 1]


@accurate
def test_a_flag_that_the_action_switches_is_simulated(tmp_path):
    random = np.random.default_rng(0)
    actions = random.integers(2, size=4000)
    flags = [0]
    for action, luck in zip(actions, random.random(4000), strict=True):
        flags.append(action if luck < 0.3 else flags[-1])
    seen, ends = np.array(flags, np.float32)[:, None], np.zeros((4000, 1), bool)
    log = as_steps(seen[:-1], actions, seen[:-1], seen[1:], ends, ends)
    estimate = rbtool.evaluate(always(tmp_path / "p", 1), data=log, method="model")["estimate"]
    truth = 1 / (1 - GAMMA) - (1 - seen.mean()) / (1 - 0.7 * GAMMA)
    assert (estimate["method"], estimate["verdict"]) == ("model", "better")
    assert estimate["value"] == approx(truth, rel=0.03)


@accurate
def test_short_episodes_that_may_terminate_do_not_lower_the_datas_value(tmp_path):
    random = np.random.default_rng(0)
    ends = random.random((4000, 5)) < 0.1
    is_logged = ends.cumsum(axis=1) - ends == 0
    terminated, truncated = (one[is_logged, None] for one in (ends, ~ends & (np.arange(5) == 4)))
    seen = random.normal(size=(2, len(terminated), 1)).astype(np.float32)
    actions = random.integers(2, size=len(terminated))
    log = as_steps(seen[0], actions, np.ones_like(seen[0]), seen[1], terminated, truncated)
    report = rbtool.evaluate(always(tmp_path / "p", 1), data=log, gamma=0.9, method="fqe")
    assert report["estimate"]["data_value"]["value"] == approx(1 / (1 - 0.9 * 0.9), rel=0.04)
    assert report["estimate"]["verdict"] == "cannot tell"


@accurate
def test_each_policy_acts_in_its_own_bounds(tmp_path):
    bounds = {0.02: -5.0, 4.0: -0.1}
    files = [
        linear_policy(tmp_path / str(limit), [gain], [0.0], spaces.Box(-limit, limit, (1,)))
        for limit, gain in bounds.items()
    ]
    runs = rbtool.evaluate(files, data=drift_log(episodes=400, length=10))["runs"]
    truths = [true_value(lambda x, _, b=b: b * np.tanh(bounds[b] * x)) for b in bounds]
    assert [run["estimate"]["value"] for run in runs] == approx(truths, abs=0.15)


@hasty
@methods
def test_a_seed_repeats_an_estimate(method, tmp_path):
    policy, log = linear_policy(tmp_path / "p", [-1.0], [0.0]), drift_log()
    first, again, other = (
        rbtool.evaluate(policy, data=log, method=method, seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("collecting", "training"),
    [
        ("env.id=Blackjack-v1", ""),
        (f"env.id={TAXI} collector.info_keys=[action_mask]", "agent=bc"),
    ],
)
@hasty
@pytest.mark.slow
def test_observations_that_no_model_simulates_are_fitted(collecting, training, cli):
    cli.ok(f"collect {collecting} collector.total_frames=600 out=d")
    cli.ok(f"train data=d {SMALL} train.steps=2 {training} out=r")
    estimate = cli.json("evaluate r --data d --gamma 0 --method fqe")["estimate"]
    assert estimate["method"] == "fqe" and estimate["low"] <= estimate["value"] <= estimate["high"]
    assert "--method model cannot be used" in cli.run("evaluate r --data d --method model").err


def test_bad_requests_are_refused(cli):
    cli.ok("collect collector.total_frames=200 out=d")
    cli.ok("collect collector.total_frames=9 out=few")
    cli.ok("collect env=pendulum collector.total_frames=200 out=other")
    cli.ok(f"train data=d {SMALL} train.steps=2 out=r")
    for options, cause in {
        "--starts all": "--starts is for judging on data",
        "--data d --gamma 1": "--gamma",
        "--data d --part holdout": "train.holdout",
        "--data d --episodes 0": "--episodes",
        "--data few": "Judging needs 20 steps",
        "--data other": "the policy of r",
        "--data nowhere": "nowhere",
    }.items():
        outcome = cli.run(f"evaluate r {options}")
        assert (outcome.code, cause in outcome.err) == (2, True), outcome.err
