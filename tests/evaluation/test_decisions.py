"""The doubly robust estimate, on one-step and tabular logs whose true values are known."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool.errors import InputError
from rbtool.evaluation.judge import one_step
from rbtool.evaluation.judge.doubly_robust import DoublyRobustEstimator, prefers_doubly_robust
from rbtool.evaluation.judge.estimator import Valuation
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.judge.tabular import is_tabular
from rbtool.evaluation.judge.verdict import Interval
from rbtool.sources import open_source
from tests.evaluation.support import always, as_steps, drift_log, linear_policy

pytestmark = pytest.mark.usefixtures("hasty_judging")


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(one_step, "STAGES", (150,))


def policy_of(observations, weight, takes_mask=False):
    """Returns the policy that scores each action by weight @ features."""
    weight = torch.tensor(weight, dtype=torch.float32)
    actions, eye = len(weight), torch.eye(len(weight))
    policy = rbtool.Policy(observations, spaces.Discrete(actions), [actions], takes_mask=takes_mask)
    policy.load_layers([(weight, torch.full((actions,), 100.0)), (eye, torch.zeros(actions))])
    return policy


def linear(weight, **keys):
    return policy_of(spaces.Box(-np.inf, np.inf, np.shape(weight)[1:]), weight, **keys)


def lookup(actions, count=2):
    return policy_of(spaces.Discrete(len(actions)), np.eye(count)[actions].T)


def log_of(state, action, reward, successor=None, terminated=None, truncated=None, **fields):
    """Returns steps that are all terminal, unless they have successors."""
    terminated = np.full(len(state), successor is None) if terminated is None else terminated
    truncated = np.zeros(len(state), bool) if truncated is None else truncated
    successor = state if successor is None else successor
    flags = terminated[:, None], truncated[:, None]
    return as_steps(state, action, np.float64(reward)[:, None], successor, *flags) | fields


def steps_of(log, policy, gamma=0.9, **keys):
    return JudgedSteps([open_source(log)], policy.signature, gamma=gamma, **keys)


def estimator_of(log, policy, **keys):
    return DoublyRobustEstimator(steps_of(log, policy, **keys), lambda *progress: None)


def estimate(log, policy, **keys):
    return estimator_of(log, policy, **keys).estimate(policy, "it")


def improvement(found):
    gains = found.policy.refits - found.data.refits
    return Interval.of(Valuation(gains, found.policy.shared_error))


def holds(valuation, truth, width=np.inf):
    _, low, high = Interval.of(valuation)
    return low <= truth <= high and high - low < width


def test_a_controller_that_favours_good_customers_does_not_flatter_its_action():
    random = np.random.default_rng(0)
    seen = np.float32(random.normal(size=(6000, 1)))
    taken = (random.logistic(size=6000) < seen[:, 0]).astype(int)
    rewards = seen[:, 0] - 0.3 * taken + random.normal(0, 0.5, 6000)
    estimator = estimator_of(log_of(seen, taken, rewards), linear([[0], [1]]))
    found = estimator.estimate(linear([[0], [1]]), "positive")
    assert holds(found.policy, -0.15, width=0.1) and holds(found.data, -0.15, width=0.1)
    assert found.data.refits.mean() == approx(rewards.mean())
    never = estimator.estimate(linear([[0], [0]]), "never")
    assert improvement(never).low > 0.1 and never.unsupported_share < 0.02


@pytest.mark.parametrize("policy", [linear([[0], [0]]), lookup([0])], ids=["one step", "table"])
def test_logged_propensities_undo_a_cause_that_is_not_observed(policy):
    random = np.random.default_rng(0)
    is_keen = random.random(4000) < 0.5
    chance = np.where(is_keen, 0.8, 0.2)
    taken = (random.random(4000) > chance).astype(int)
    logged = np.where(taken, 1 - chance, chance)[:, None]
    is_table = isinstance(policy.observation_space, spaces.Discrete)
    seen = np.zeros(4000, int) if is_table else np.float32(random.normal(size=(4000, 1)))
    ends = random.random(4000) < (0.5 if is_table else 1)
    truth = 0.5 / (1 - 0.9 * 0.5 * is_table)
    log = log_of(seen, taken, is_keen, seen, ends)
    assert estimate(log, policy).policy.refits.mean() > 1.4 * truth
    assert estimate(log | {"propensity": logged}, policy).policy.refits.mean() == approx(truth, 0.1)
    with pytest.raises(InputError, match="propensity 80 is not above 0"):
        estimate(log | {"propensity": 100 * logged}, policy)


@pytest.mark.parametrize("is_logged", [False, True])
def test_an_action_that_had_no_chance_is_unsupported(is_logged):
    random = np.random.default_rng(0)
    seen = np.float32(random.normal(size=(4000, 1)))
    taken = (random.random(4000) < 0.5) * (seen[:, 0] < 0.5)
    logged = {"propensity": np.where(seen < 0.5, 0.5, 1)} if is_logged else {}
    log = log_of(seen, taken.astype(int), random.normal(size=4000), **logged)
    assert estimate(log, linear([[0], [1]])).unsupported_share == approx(0.31, abs=0.12)


def test_a_masked_policy_is_valued_where_its_actions_are_allowed():
    random = np.random.default_rng(0)
    seen, is_offered = np.float32(random.uniform(1, 2, (4000, 1))), random.random(4000) < 0.3
    masks = np.column_stack([np.ones(4000, bool), is_offered])
    taken = is_offered * random.integers(2, size=4000)
    log = log_of(seen, taken, taken + is_offered + random.normal(0, 0.3, 4000), action_mask=masks)
    found = estimate(log, linear([[0], [1]], takes_mask=True))
    assert holds(found.policy, 2 * is_offered.mean(), width=0.2) and found.unsupported_share < 0.02


def test_one_step_risk_and_start_states():
    random = np.random.default_rng(0)
    is_first, taken = np.arange(4000) % 4 == 0, random.integers(2, size=4000)
    seen = np.float32(is_first + random.normal(0, 0.1, 4000))[:, None]
    rewards = is_first - 10 * (random.random(4000) < 0.05) * taken
    log = log_of(seen, taken, rewards, seen, truncated=np.roll(is_first, -1))
    firsts = estimate(log, linear([[0], [0]]), gamma=0)
    assert holds(firsts.policy, 1) and firsts.risk == approx((0, 1))
    everywhere = estimate(log_of(seen, taken, rewards), policy := linear([[0], [0]]))
    assert holds(everywhere.policy, 0.25) and everywhere.risk == approx((1, 0))
    risky = estimate(log_of(seen, 1 - taken, rewards), policy)
    assert risky.risk.worst_tenth == approx(-4.75, abs=0.8)


def ward(seed, length=5, episodes=800):
    """Action 1 earns 1, and ends the episode a tenth of the time. Each is cut off at `length`."""
    random = np.random.default_rng(seed)
    taken = random.integers(2, size=(episodes, length))
    ends = taken * random.random(taken.shape) > 0.9
    states = random.integers(3, size=(episodes, length + 1))
    cuts = ~ends & (np.arange(length) == length - 1)
    is_logged = ends.cumsum(axis=1) - ends == 0
    columns = states[:, :-1], taken, taken, states[:, 1:], ends, cuts
    return log_of(*(column[is_logged] for column in columns))


@pytest.mark.parametrize("loses_successors", [False, True])
def test_a_table_runs_on_through_time_limits(loses_successors):
    log = ward(0, length=2, episodes=6000)
    if loses_successors:
        log["next"]["missing"] = log["next"]["truncated"]
    found = estimate(log, lookup([1, 1, 1]))
    assert holds(found.policy, 1 / (1 - 0.9 * 0.9), width=0.6)
    assert holds(found.data, 0.5 / (1 - 0.9 * 0.95), width=0.4)
    assert found.risk == approx((1 - 0.9**2, 1), abs=0.06)
    assert (found.unsupported_share, found.outside_share) == (0, 0)


def test_a_tables_intervals_hold_the_truth_and_are_tight():
    policy = lookup([1, 1, 1])
    found = [estimate(ward(seed, episodes=200), policy).policy for seed in range(40)]
    assert sum(holds(one, 1 / (1 - 0.9 * 0.9)) for one in found) >= 36
    scatter = np.std([one.refits.mean() for one in found])
    assert np.mean([one.refits.std() for one in found]) == approx(scatter, rel=0.3)


def test_a_table_counts_what_the_log_lacks():
    taken = np.arange(400) // 2 % 2
    states = np.arange(400) % 2
    log = log_of(states, taken * (states == 0), 1 + taken * (states == 0), 1 - states)
    found = estimate(log, lookup([1, 1]), starts="all")
    assert found.unsupported_share == approx(0.5)
    assert found.policy.refits.mean() == approx(1.5 / (1 - 0.9))

    leaves = np.arange(400) % 20 == 19
    log = log_of(0 * states, 1 * leaves, np.ones(400), 1 * leaves, truncated=leaves)
    assert estimate(log, lookup([1, 0])).outside_share > 0.5
    assert estimate(log, lookup([0, 0])).outside_share == 0


def lottery(seed, harm, states=60, actions=10, rows=6000):
    """Returns a log in which all but the usual action cost `harm`, and its luckiest actions."""
    random = np.random.default_rng(seed)
    seen = random.integers(states, size=rows + 1)
    taken = (random.random(rows) < 0.4) * random.integers(1, actions, size=rows)
    rewards = random.normal(size=rows) - harm * (taken > 0)
    sums, tries = np.zeros((2, states, actions))
    np.add.at(sums, (seen[:-1], taken), rewards)
    np.add.at(tries, (seen[:-1], taken), 1)
    luckiest = np.where(tries > 0, sums / tries.clip(1), -np.inf).argmax(axis=1)
    return log_of(seen[:-1], taken, rewards, seen[1:], random.random(rows) < 0.3), luckiest


@pytest.mark.parametrize("harm", [0, 0.2, 0.6])
def test_a_policy_that_fitted_a_tables_noise_is_not_called_better(harm):
    log, luckiest = lottery(0, harm)
    policy = lookup(luckiest, 10)
    estimator = estimator_of(log, policy)
    assert improvement(estimator.estimate(policy, "it")).value > 0.5
    gain = improvement(estimator.estimate(policy, "it", was_trained_on=True))
    assert gain.low < harm * (0.4 - (luckiest > 0).mean()) / (1 - 0.9 * 0.7) <= 0 < gain.high


def test_a_trained_policy_that_is_truly_better_is_still_found():
    log, luckiest = lottery(0, harm=-2, states=20, actions=3)
    policy = lookup(luckiest, 3)
    assert improvement(estimator_of(log, policy).estimate(policy, "it", True)).low > 0


@pytest.mark.parametrize("harm", [0, 0.1])
def test_a_policy_that_fitted_the_noise_of_single_steps_is_not_called_better(harm):
    random = np.random.default_rng(0)
    seen = np.float32(random.normal(size=(3000, 60)))
    taken = (random.random(3000) < 0.25).astype(int)
    rewards = random.normal(size=3000) - harm * taken
    fits = [np.linalg.lstsq(seen[taken == one], rewards[taken == one])[0] for one in (0, 1)]
    policy = linear(np.stack(fits))
    estimator = estimator_of(log_of(seen, taken, rewards), policy)
    assert improvement(estimator.estimate(policy, "it")).value > 0.08
    assert improvement(estimator.estimate(policy, "it", was_trained_on=True)).low < -0.25 * harm


@pytest.mark.parametrize(
    ("scale", "columns", "tabular", "is_default"),
    [(1, 1, True, True), (0.3, 1, True, False), (1, 2, True, False), (None, 1, False, False)],
)
def test_a_box_is_a_table_by_default_only_as_one_whole_number(scale, columns, tabular, is_default):
    random = np.random.default_rng(0)
    seen = np.float32((scale or 1) * random.integers(5 if scale else 999, size=(501, columns)))
    policy = linear(np.zeros((2, columns)))
    steps = steps_of(log_of(seen[:-1], np.arange(500) % 2, np.ones(500), seen[1:]), policy)
    assert is_tabular(steps, policy) == tabular
    assert prefers_doubly_robust(steps, [policy]) == is_default


def test_the_command_uses_it_where_it_applies(cli, tmp_path):
    log = ward(0)
    for steps in (log, log["next"]):
        steps["observation"] = np.float32(steps["observation"])[:, None]
    rbtool.convert(log, tmp_path / "d")
    policy = always(tmp_path / "p", 1)
    out = cli.ok(f"evaluate {policy} --data {tmp_path / 'd'} --method dr").out
    assert "a doubly robust estimate" in out
    found = rbtool.evaluate(policy, data=log)["estimate"]
    assert (found["method"], found["verdict"]) == ("dr", "better")

    log = drift_log()
    with pytest.raises(InputError, match="since the actions are not discrete"):
        rbtool.evaluate(linear_policy(tmp_path / "q", [1.0], [0.0]), data=log, method="dr")
    log["action"] = np.random.default_rng(0).integers(2, size=2000)
    with pytest.raises(InputError, match="the observations make no table"):
        rbtool.evaluate(policy, data=log, method="dr")
    assert rbtool.evaluate(policy, data=log, gamma=0)["estimate"]["method"] == "dr"


def test_a_season_that_moves_both_choices_and_rewards_does_not_flatter_an_action(tmp_path):
    random, season = np.random.default_rng(0), np.linspace(0, 1, 4000)
    taken = (random.random(4000) < 0.1 + 0.8 * season).astype(int)
    reward = 3 * season - 0.3 * taken + random.normal(0, 0.3, 4000)
    log = log_of(
        np.float32(random.normal(size=(4000, 1))), taken, reward, timestamp=season[:, None]
    )
    found = rbtool.evaluate(always(tmp_path / "p", 1), data=log)["estimate"]
    assert (found["verdict"], found["learned"]) == ("worse", ["More action lowers reward."])
    assert found["value"] == approx(1.2, abs=0.06)
