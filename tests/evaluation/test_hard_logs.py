"""Verdicts on logs with hidden causes, stray cells, odd units and rare disasters."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool.errors import InputError
from rbtool.evaluation.judge.effects import Effects
from rbtool.evaluation.judge.logged_controller import LoggedController
from rbtool.models.heads import action_head
from rbtool.models.policy_file import save_policy
from tests.evaluation.support import GAMMA, always, as_steps, drift_log, linear_policy
from tests.jobs.support import SMALL

hasty = pytest.mark.usefixtures("hasty_judging")
accurate = pytest.mark.usefixtures("each_effort")
methods = pytest.mark.parametrize("method", ["model", "fqe"])
SCHEMA = {"observation": ["warmth"], "action": "vent", "reward": "-abs(next.warmth)"}
COOLING = {"effects": {"vent": {"warmth": "down"}}}


def greenhouse(persistence=0.0, attention=1.0):
    """The vent cools. It is opened for unlogged sunshine, but never far enough."""
    random, warmth, sun, rows = np.random.default_rng(0), 0.0, 0.0, []
    for _ in range(2000):
        vent = attention * sun + 0.3 * warmth + random.normal(0, 0.3)
        rows.append((0, warmth, vent))
        warmth = 0.8 * warmth + 0.7 * sun - 0.5 * vent + random.normal(0, 0.05)
        sun = persistence * sun + random.normal(0, np.sqrt(1 - persistence**2))
    return pd.DataFrame(rows, columns=["episode", "warmth", "vent"])


def long_duct():
    """A PI controller holds the warmth against an unlogged load. Its vent acts five steps late."""
    random, warmth, load, integral, rows = np.random.default_rng(0), 0.0, 0.0, 0.0, []
    duct = [0.0] * 5
    for _ in range(3000):
        reading = warmth + random.normal(0, 0.02)
        integral += 0.1 * reading
        duct.append(integral + 1.5 * reading)
        rows.append((0, reading, duct[-1]))
        warmth += 0.05 * (load - duct.pop(0) - warmth)
        load = 0.99 * load + random.normal(0, 0.14)
    return pd.DataFrame(rows, columns=["episode", "warmth", "vent"])


@pytest.fixture
def policy(tmp_path):
    return linear_policy(tmp_path / "policy", [-1.0], [0.0])


@pytest.fixture
def train(cli, tmp_path):
    def train(table, options=""):
        table.to_csv(tmp_path / "log.csv", index=False)
        (tmp_path / "s.yaml").write_text(json.dumps(SCHEMA))
        options += " train.steps=2 agent.gamma=0.5"
        cli.ok(f"train data=log.csv schema=s.yaml {SMALL} {options} out=r")
        return tmp_path / "r"

    return train


@hasty
def test_a_cause_that_the_previous_row_reveals_gives_no_verdict(cli, train):
    train(greenhouse(persistence=0.9))
    estimate = cli.json("evaluate r --data log.csv --method fqe")["estimate"]
    problems = cli.json("inspect-buffer log.csv --schema s.yaml")["problems"]
    (message,) = (one["message"] for one in problems if one["kind"] == "unobserved_cause")
    assert estimate["verdict"] == "cannot tell" and "'vent'" in message
    assert estimate["warnings"][estimate["warning_kinds"].index("unobserved_cause")] == message


@accurate
@pytest.mark.parametrize(
    ("log", "kind", "cause"),
    [
        (long_duct(), "determined_actions", "for a given past"),
        (greenhouse(persistence=0.9), "unobserved_cause", "When 'vent' departs"),
    ],
    ids=["dead time", "hidden cause"],
)
def test_a_misleading_log_gives_no_verdict_although_the_fit_converges(log, kind, cause, train):
    estimate = rbtool.evaluate(train(log), data=log)["estimate"]
    assert (estimate["verdict"], estimate["converged"]) == ("cannot tell", True)
    assert cause in estimate["warnings"][estimate["warning_kinds"].index(kind)]


def switched_vent(decide):
    """The vent is open or shut, and the sunshine that warms the house drifts and is not logged."""
    random, warmth, sun, rows = np.random.default_rng(0), 0.0, 0.0, [(0, 0.0, 0)]
    for step in range(6000):
        vent = int(decide(random, step, rows[-1][2], sun))
        rows.append((0, warmth, vent))
        warmth = 0.8 * warmth + 0.2 * sun - 0.5 * vent + random.normal(0, 0.05)
        sun = 0.95 * sun + random.normal(0, 0.31)
    return pd.DataFrame(rows[1:], columns=["episode", "warmth", "vent"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decide", "is_doubted"),
    [
        (lambda random, step, last, sun: last != (random.random() < 0.1), False),
        (lambda random, step, last, sun: last if step % 5 else random.integers(2), False),
        (lambda random, step, last, sun: sun > 0, True),
        (lambda random, step, last, sun: sun > random.normal(0, 1), True),
    ],
    ids=["spells", "step test", "follows the sun", "follows it loosely"],
)
def test_a_switch_that_only_stays_put_is_no_sign_of_a_hidden_cause(decide, is_doubted, train):
    log = switched_vent(decide)
    estimate = rbtool.evaluate(train(log), data=log)["estimate"]
    assert estimate["method"] == "model"
    assert ("unobserved_cause" in estimate["warning_kinds"]) == is_doubted


@pytest.mark.parametrize(("spell", "is_held"), [(1, False), (5, True)])
def test_a_choice_among_many_is_held_only_if_all_of_it_stays(spell, is_held):
    choices = torch.randint(6, (200,), generator=torch.Generator().manual_seed(0))
    steps = SimpleNamespace(action=torch.eye(6)[choices.repeat_interleave(spell)])
    controller = SimpleNamespace(_steps=steps, _head=action_head(spaces.Discrete(6)))
    assert LoggedController._are_held(controller, torch.arange(200)).tolist() == [is_held] * 6


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({"heat": {"temp": "up"}, "pump=run": {"temp": "down"}}, True),
        ({"heat": {"temp": "up"}}, False),
        ({"heat": {"level": "up"}, "pump=run": {"temp": "down"}}, False),
        ({"heat": {"temp": "down"}, "pump=run": {"temp": "down"}}, False),
    ],
)
def test_known_effects_are_borne_out_only_if_each_column_clearly_has_one(known, expected):
    learned = {"heat": {"temp": "up"}, "pump=idle": {"temp": "up"}, "pump=run": {"temp": "down"}}
    effects = Effects(learned, [], {"heat": 0, "pump=idle": 1, "pump=run": 1})
    assert effects.bear_out(known) == expected


@hasty
def test_the_verdict_says_what_it_learned_and_on_what_condition(cli, train):
    train(greenhouse())
    estimate = cli.json("evaluate r --data log.csv")["estimate"]
    assert estimate["effects"] == {"vent": {"warmth": "up"}}
    assert estimate["learned"] == ["More vent raises warmth."]
    assert "nothing that the log leaves out" in estimate["condition"]
    assert "More vent raises warmth." in cli.ok("evaluate r --data log.csv").out


@hasty
@pytest.mark.parametrize(("attention", "is_contradicted"), [(1.0, True), (0.0, False)])
def test_a_log_that_contradicts_a_known_effect_gives_no_verdict(attention, is_contradicted, train):
    log = greenhouse(attention=attention)
    estimate = rbtool.evaluate(train(log), data=log, schema=SCHEMA | COOLING)["estimate"]
    assert ("contradicted_effects" in estimate["warning_kinds"]) == is_contradicted
    assert ("more vent raises warmth" in " ".join(estimate["warnings"])) == is_contradicted


@pytest.mark.parametrize(
    ("effects", "advice"),
    [({"vnt": {"warmth": "up"}}, "mean 'vent'"), ({"vent": {"warm": "up"}}, "mean 'warmth'")],
)
def test_an_effect_on_an_unknown_name_is_refused(effects, advice, train):
    log = greenhouse()
    with pytest.raises(InputError, match=advice):
        rbtool.evaluate(train(log), data=log, schema=SCHEMA | {"effects": effects})


@hasty
@pytest.mark.parametrize(
    ("choices", "learned"),
    [
        ([0, 1], ["More vent lowers warmth."]),
        (["shut", "open"], ["Choosing open lowers warmth.", "Choosing shut raises warmth."]),
    ],
)
def test_discrete_actions_have_effects(choices, learned, train):
    log = greenhouse(attention=0.0)
    log["vent"] = np.array(choices)[(log["vent"] > 0.3 * log["warmth"]).astype(int)]
    assert sorted(rbtool.evaluate(train(log), data=log)["estimate"]["learned"]) == learned


@hasty
def test_an_action_that_does_nothing_has_no_effect(tmp_path):
    log = drift_log()
    log["action"] = np.random.default_rng(1).integers(2, size=2000)
    estimate = rbtool.evaluate(always(tmp_path / "p", 1), data=log)["estimate"]
    assert estimate["effects"] == {"action": {}}


def figures(estimate):
    return np.array([estimate["improvement"][name] for name in ("value", "low", "high")])


@hasty
@methods
@pytest.mark.parametrize(("factor", "offset"), [(1e-9, 0.0), (1e3, 1e10)])
def test_an_estimate_does_not_depend_on_the_rewards_units(method, factor, offset, policy):
    log = drift_log()
    plain = rbtool.evaluate(policy, data=log, method=method)["estimate"]
    log["next"]["reward"] = log["next"]["reward"].astype(np.float64) * factor + offset
    other = rbtool.evaluate(policy, data=log, method=method)["estimate"]
    assert figures(other) / factor == approx(figures(plain), abs=0.01)
    assert other["warning_kinds"] == plain["warning_kinds"]


@hasty
@methods
def test_an_estimate_does_not_depend_on_the_observations_units(method, policy, tmp_path):
    log, (factor, offset) = drift_log(), (1e-4, 1e3)
    plain = rbtool.evaluate(policy, data=log, method=method)["estimate"]
    for steps in (log, log["next"]):
        steps["observation"] = steps["observation"].astype(np.float64) * factor + offset
    original, space = rbtool.load_policy(policy), spaces.Box(-np.inf, np.inf, (1,), np.float64)
    scaled = rbtool.Policy(space, original.action_space, [1], {(): ([offset], [factor])})
    scaled.load_layers([(layer.weight, layer.bias) for layer in original.layers])
    save_policy(scaled, tmp_path / "scaled", {"gamma": GAMMA})
    other = rbtool.evaluate(tmp_path / "scaled", data=log, method=method)["estimate"]
    assert figures(other) == approx(figures(plain), abs=0.01)


@accurate
def test_a_large_constant_in_the_rewards_leaves_a_verdict(policy):
    log = drift_log()
    log["next"]["reward"] = log["next"]["reward"].astype(np.float64) + 1e7
    assert rbtool.evaluate(policy, data=log)["estimate"]["verdict"] == "better"


@accurate
@pytest.mark.parametrize(
    ("method", "schema"),
    [
        ("fqe", {"reward": "-abs(next.observation)"}),
        pytest.param("model", None, marks=pytest.mark.campaign),
    ],
)
def test_stray_cells_leave_an_estimate_as_it_was(method, schema, policy):
    log = drift_log()
    clean = rbtool.evaluate(policy, data=log, method=method)["estimate"]
    log["observation"][505] = log["next"]["observation"][504] = log["action"][900] = -9999
    spoiled = rbtool.evaluate(policy, data=log, schema=schema, method=method)["estimate"]
    assert figures(spoiled) == approx(figures(clean), abs=0.2)
    assert spoiled["warning_kinds"] == clean["warning_kinds"] == []
    assert spoiled["verdict"] == clean["verdict"] == "better"


@accurate
@pytest.mark.parametrize(("method", "is_thrown"), [("model", True), ("fqe", False)])
def test_a_rare_crash_keeps_its_weight(method, is_thrown, tmp_path):
    random = np.random.default_rng(0)
    seen = random.normal(size=(2, 6000, 1)).astype(np.float32)
    is_fast, never = random.random((6000, 1)) < 0.5, np.zeros((6000, 1), bool)
    crashes = is_fast & (random.random((6000, 1)) < 0.01)
    rewards = (is_fast - 1000.0 * crashes + 0.1 * seen[0]).astype(np.float32)
    seen[1][crashes & is_thrown] = 500
    ends = (np.arange(6000) % 20 == 19)[:, None]
    log = as_steps(seen[0], is_fast[:, 0].astype(int), rewards, seen[1], never, ends)
    estimate = rbtool.evaluate(always(tmp_path / "p", 1), data=log, method=method)["estimate"]
    assert estimate["value"] == approx(rewards[is_fast].mean() / (1 - GAMMA), rel=0.25)
    assert estimate["verdict"] != "better"
