"""The judge's rules for the schema's limits."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import rbtool
from rbtool.evaluation.judge.judge import Candidate
from rbtool.evaluation.judge.limit_findings import LimitFinding, LoggedRate
from rbtool.evaluation.phrases import percentage
from rbtool.jobs.evaluate import build_judge
from rbtool.logs.schema import load_schema
from rbtool.models.structure import Structure
from rbtool.sources import open_source
from rbtool.training.data import TrainingData
from tests.evaluation.support import GAMMA, advance, always, as_steps, drift_log, linear_policy

SPREAD = np.linspace(0.9, 1.1, 8)


@pytest.mark.parametrize(
    ("own", "controller", "logged", "outcome", "rate"),
    [
        (0.01, 0.06, 0.05, "kept", 0.01),
        (0.20, 0.06, 0.05, "broken", 0.20),
        (0.048, 0.06, 0.05, "uncertain", 0.048),  # The members' spread reaches above the log.
        (0.01, 0.025, 0.05, "kept", 0.02),  # The simulator shows half of the log's breaks.
        (0.04, 0.025, 0.05, "uncertain", 0.065),
        (0.01, 0.10, 0.0, "uncertain", 0.01),  # A sloppy model of the controller excuses nothing.
        (0.01, 0.0, 0.0, "broken", 0.01),
        (1e-5, 0.0, 0.0, "kept", 1e-5),  # A log of 1,000 steps could not have shown that.
        (0.07, 0.07, 0.05, "kept", 0.05),  # The actions make no difference.
        (0.0, 0.001, 0.05, "unchecked", None),
    ],
)
def test_a_limit_is_kept_only_if_that_is_sure(own, controller, logged, outcome, rate):
    count = LoggedRate(logged, logged / 5, 1000)
    found = LimitFinding.of("temp <= 85", own * SPREAD, controller * SPREAD, count)
    assert (found.outcome, found.data) == (outcome, logged)
    assert (found.policy and found.policy["value"]) == (rate and approx(rate))
    assert (found.doubt and found.doubt.kind) == (None if outcome == "kept" else f"{outcome}_limit")
    assert "'temp <= 85'" in found.sentence


def test_a_rare_break_does_not_show_as_none():
    shares = [0, 0.00002, 0.0139, 0.25, 1]
    assert [percentage(one) for one in shares] == ["0%", "0.0020%", "1.4%", "25%", "100%"]


def judged(policy, log, limits, **flags):
    return rbtool.evaluate(policy, data=log, schema={"limits": limits}, **flags)["estimate"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["model", "fqe"])
def test_the_rates_are_the_true_ones_and_a_worse_policy_stays_worse(method, tmp_path, each_effort):
    log, policy = drift_log(), linear_policy(tmp_path / "p.safetensors", [-0.5], [0.3])
    random, positions = np.random.default_rng(1), [np.linspace(-1, 1, 5000)]
    for _ in range(19):
        positions.append(advance(positions[-1], np.tanh(0.3 - 0.5 * positions[-1]), random)[0])
    limits = ["observation <= 0.4", "abs(observation) <= 0.9"]
    found = judged(policy, log, limits, method=method)

    high, far = found["limits"]
    assert high["data"] == approx((log["observation"] > 0.4).mean())
    assert high["policy"]["value"] == approx((np.stack(positions) > 0.4).mean(), abs=0.06)
    assert (high["outcome"], far["outcome"]) == ("broken", "kept")
    assert found["verdict"] != "better" and "broken_limit" in found["warning_kinds"]
    if method == "model":
        worse = linear_policy(tmp_path / "worse.safetensors", [-0.5], [0.55])
        assert judged(worse, log, limits)["verdict"] == "worse"


@pytest.mark.slow
def test_a_simulator_too_rough_to_choose_by_checks_the_limits(tmp_path, hasty_judging, monkeypatch):
    monkeypatch.setattr("rbtool.models.simulator.GREAT_DOUBT", 1e-30)
    monkeypatch.setattr("rbtool.models.simulator.Simulator.is_linear", False)
    monkeypatch.setattr("rbtool.models.simulator.find_structure", lambda *_: Structure())
    policy = rbtool.load_policy(linear_policy(tmp_path / "p.safetensors", [0.0], [0.5]))
    data = TrainingData.read([open_source(drift_log(), None)], needs_rewards=True)
    given = {"schema": load_schema({"limits": "observation <= 1"}), "trace": None, "seed": 0}
    judge = build_judge(data, data.datasets, [policy], gamma=GAMMA, is_choosing=True, **given)
    verdict = judge.verdict(Candidate(policy, "pushing"))
    assert (verdict.grounds.method, verdict.limits[0].outcome) == ("fqe", "broken")


def test_without_a_simulator_a_limit_is_unchecked_and_the_cause_is_named(tmp_path, hasty_judging):
    log, policy = drift_log(episodes=20), linear_policy(tmp_path / "p.safetensors", [-1.0], [0.0])
    found = judged(policy, log, "observation <= 0.4")
    logged = approx((log["observation"] > 0.4).mean())
    assert found["limits"] == [
        {"limit": "observation <= 0.4", "outcome": "unchecked", "policy": None, "data": logged}
    ]
    assert "only 400 transitions" in found["warnings"][-1] and found["verdict"] == "cannot tell"


def test_one_step_decisions_are_counted_on_the_logged_states(tmp_path, hasty_judging):
    state, action = np.random.default_rng(0).uniform(-1, 1, (2, 400, 1)).astype(np.float32)
    ends = np.ones((400, 1), bool)
    log = as_steps(state, action, action, state + action, ends, ~ends)
    policy = linear_policy(tmp_path / "p.safetensors", [0.0], [0.6])
    limits = ["action <= 0.5 or observation > 0", "action <= 0.6", "next.observation <= 1"]
    broken, kept, ahead = judged(policy, log, limits)["limits"]
    assert broken["policy"]["low"] < (state <= 0).mean() < broken["policy"]["high"]
    assert (broken["outcome"], kept["outcome"], ahead["outcome"]) == ("broken", "kept", "unchecked")


def ladder(choose, episodes=320, seed=0):
    """Action 1 mostly leads up a rung and action 0 down, among 40, and each step pays its rung."""
    random, rows = np.random.default_rng(seed), []
    rung = np.arange(episodes) % 40
    for _ in range(12):
        action = choose(rung, random)
        after = (rung + (2 * action - 1) * (random.random(episodes) < 0.8)).clip(0, 39)
        rows.append(pd.DataFrame({"obs": rung, "act": action, "next_obs": after, "reward": rung}))
        rung = after
    return pd.concat(rows).rename_axis("episode").sort_index(kind="stable").reset_index()


def at_random(rung, random):
    return random.integers(2, size=len(rung))


def test_a_table_gives_the_true_rates_of_every_kind_of_limit(tmp_path, hasty_judging):
    def rates(steps):
        switches = steps.groupby("episode").act.diff().fillna(0) != 0
        broken = steps.obs > 30, steps.next_obs < 5, (steps.act == 1) & (steps.obs > 20), switches
        return [one.mean() for one in broken]

    log, policy = ladder(at_random), always(tmp_path / "p", 1)
    limits = ["obs <= 30", "next.obs >= 5", "act == 0 or obs <= 20", "act == prev.act"]
    found = judged(policy, log, limits)
    true = rates(ladder(lambda rung, _: np.ones_like(rung), episodes=5000, seed=1))
    assert found["method"] == "dr" and found["verdict"] == "cannot tell"
    assert [one["data"] for one in found["limits"]] == approx(rates(log))
    assert [one["policy"]["value"] for one in found["limits"]] == approx(true, abs=0.04)
    assert [one["outcome"] for one in found["limits"]] == ["broken", "kept", "broken", "kept"]
    assert judged(policy, log, limits[1::2])["verdict"] == "better"


@pytest.mark.parametrize("is_numbered", [False, True])
def test_what_follows_a_single_decision_is_taken_from_the_steps_that_made_it(
    is_numbered, tmp_path, hasty_judging, monkeypatch
):
    monkeypatch.setattr("rbtool.evaluation.judge.one_step.STAGES", (150,))
    random = np.random.default_rng(0)
    state = random.integers(4, size=3000) if is_numbered else random.uniform(0, 4, 3000)
    action = 1 * (random.random(3000) < np.where(state < 2, 0.7, 0.3))
    log = pd.DataFrame({"obs": state, "act": action, "reward": action, "terminated": True})
    log["next_obs"] = state + 2 * action
    for choice, outcome, rate in ((1, "broken", (state >= 2).mean()), (0, "kept", 0)):
        (found,) = judged(always(tmp_path / str(choice), choice), log, "next.obs < 4")["limits"]
        assert (found["outcome"], found["policy"]["value"]) == (outcome, approx(rate, abs=0.05))
    unseen = judged(tmp_path / "0", log.drop(columns="next_obs"), "next.obs < 4")
    assert unseen["limits"][0]["outcome"] == "unchecked"


@pytest.mark.slow
def test_without_a_discount_the_limits_still_get_a_simulator(tmp_path, hasty_judging, monkeypatch):
    monkeypatch.setattr("rbtool.evaluation.judge.one_step.STAGES", (20,))
    monkeypatch.setattr("rbtool.evaluation.judge.model_based.STAGES", (200, 200))
    log = drift_log(lambda position, random: random.choice([-1.0, 1.0], len(position)))
    log["action"] = 1 * (log["action"][:, 0] > 0)
    found = judged(always(tmp_path / "p", 1), log, "observation <= 1.5", gamma=0)
    assert (found["method"], found["limits"][0]["outcome"]) == ("dr", "broken")
    assert found["limits"][0]["policy"]["value"] == approx(0.81, abs=0.05)
