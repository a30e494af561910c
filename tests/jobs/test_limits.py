"""Limits from a log to a verdict, on a kiln with a switch beside a setpoint."""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from gymnasium import spaces

import rbtool
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.reward_formula import simulated_formula
from rbtool.sources import open_source
from rbtool.training.checkpoint import Checkpoint
from tests.jobs.test_auto import here  # noqa: F401

LIMIT = "temp <= 80"
QUICK = {"hidden_sizes": [32], "run_steps": 32}
SCHEMA = {
    "observation": ["temp", "load"],
    "action": {"fan": {"labels": ["idle", "run"]}, "setpoint": {"low": 60, "high": 100}},
    "reward": "next.temp / 10 + (fan == 'run') * load",
    "episode": "day",
    "ends": "truncated",
    "limits": [LIMIT],
}

pytestmark = pytest.mark.usefixtures("no_curves", "hasty_judging")


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr("rbtool.agents.model_based.CLONING_STEPS", 100)
    monkeypatch.setattr("rbtool.agents.practice.STAGES", (50, 50))
    monkeypatch.setattr("rbtool.evaluation.judge.model_based.STAGES", (200, 200))


@pytest.fixture
def log(tmp_path):
    kiln(operator).to_csv(path := tmp_path / "kiln.csv", index=False)
    return path


def kiln(control, days=60, seed=0):
    """Heat pays, so the best policy has no use for a limit. The fan heats, and pays under load."""
    random, rows = np.random.default_rng(seed), []
    temp, load = random.uniform(70, 80, days), random.normal(0, 0.5, days)
    for _ in range(50):
        runs, setpoint = control(temp, load, random)
        after = temp + 0.3 * (setpoint - temp) + 1.5 * runs + random.normal(0, 0.3, days)
        step = {"temp": temp, "load": load, "fan": np.where(runs, "run", "idle")}
        rows.append(pd.DataFrame(step | {"setpoint": setpoint, "gain": after / 10 + runs * load}))
        temp, load = after, 0.8 * load + random.normal(0, 0.3, days)
    return pd.concat(rows).rename_axis("day").sort_index(kind="stable").reset_index()


def operator(temp, load, random):
    return random.random(len(temp)) < 0.5, random.uniform(60, 90, len(temp))


def driven_by(policy):
    def control(temp, load, random):
        action = policy(np.stack([temp, load], axis=1))
        return action["fan"] == 1, action["setpoint"].ravel()

    return control


def train(log, out, steps, schema=SCHEMA, **options):
    keys = {f"agent.{name}": value for name, value in (QUICK | options).items()}
    keys |= {"train.steps": steps, "train.batch_size": 64}
    return rbtool.train("agent=model_based", keys, data=log, schema=schema, out=out)


@pytest.mark.slow
@pytest.mark.usefixtures("here")
def test_auto_keeps_a_policy_that_earns_more_than_the_log_and_keeps_its_limit(log, tmp_path, cli):
    free = train(log, tmp_path / "free", 25, SCHEMA | {"limits": None})
    others = ("rebrac", "td3_bc_bold", "iql", "cql", "cql_bold")
    keys = {f"agent.candidates.{name}": None for name in others} | {
        "agent.candidates.clone.updates": 50,
        "agent.candidates.model_based.updates": 90,  # The costs take that long to settle.
        "train.batch_size": 64,
    }
    keys |= {f"+agent.candidates.model_based.{name}": value for name, value in QUICK.items()}
    auto = rbtool.train("agent=auto", keys, data=log, schema=SCHEMA, out=tmp_path / "auto")

    logged, bold, careful = (
        kiln(control, days=500, seed=1)
        for control in (operator, driven_by(free.policy), driven_by(auto.policy))
    )
    rates = [(one.temp > 80).mean() for one in (logged, bold, careful)]
    assert rates[1] > 2 * rates[0] and rates[2] < rates[0] / 2
    assert careful.gain.mean() > logged.gain.mean() + 0.2
    assert (auto.selection["winner"], auto.selection["verdict"]) == ("model_based", "better")
    (found,) = auto.selection["estimate"]["limits"]
    assert found["policy"]["value"] == pytest.approx(rates[2], abs=0.05)

    schema, page = tmp_path / "schema.yaml", tmp_path / "page.html"
    schema.write_text(yaml.safe_dump(SCHEMA, sort_keys=False))
    printed = cli.ok(f"evaluate {free.out} --data {log} --schema {schema} --html {page}").out
    printed = " ".join(printed.split())
    assert f"cannot be called better. It breaks '{LIMIT}' more often than the log." in printed
    assert "25% broken" in printed and "<code>temp &lt;= 80</code>" in page.read_text()


@pytest.mark.slow
def test_a_limit_that_the_log_never_broke_is_never_broken(log, tmp_path):
    assert kiln(operator).temp.max() < 89
    # Without caution, nothing but the limit holds it back from 105.
    run = train(log, tmp_path / "run", 45, SCHEMA | {"limits": ["temp <= 89"]}, caution=0)
    temps = kiln(driven_by(run.policy), days=200, seed=1).temp
    assert temps.mean() > 82 and temps.max() <= 89


@pytest.mark.slow
def test_the_costs_are_resumed_and_a_new_run_may_have_other_limits(log, tmp_path):
    def costs(run):
        return Checkpoint.load(run.out).state["agent"]["limit_costs"]["costs"]

    whole, part = (train(log, tmp_path / str(steps), steps) for steps in (4, 2))
    resumed = rbtool.train("train.steps=4", resume=part)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict())
    torch.testing.assert_close(costs(resumed), costs(whole))
    assert (costs(whole)[LIMIT] != 1).all() and 0 <= whole.metrics["limit_breaks"] < 1

    schema = SCHEMA | {"limits": [LIMIT, "setpoint >= 65"]}
    keys = {"init_from": whole.out, "train.steps": 1}
    later = rbtool.train(keys, data=log, schema=schema, out=tmp_path / "later")
    assert list(costs(later)) == schema["limits"]


def slow_kiln(control, days=80, seed=0):
    """The setpoint acts three steps late. Tiles run hotter, and must not have the fan."""
    random, rows = np.random.default_rng(seed), []
    temp, is_tiles = random.uniform(72, 78, days), random.random(days) < 0.5
    pipe = [np.full(days, 75.0)] * 3
    for _ in range(50):
        seen = pd.DataFrame({"temp": temp, "load": np.where(is_tiles, "tiles", "bricks")})
        runs, setpoint = control(seen, random)
        rows.append(seen.assign(fan=np.where(runs, "run", "idle"), setpoint=setpoint))
        pipe.append(setpoint)
        temp = temp + 0.3 * (pipe.pop(0) - temp) + runs + is_tiles + random.normal(0, 0.3, days)
        is_tiles ^= random.random(days) < 0.03
    return pd.concat(rows).rename_axis("day").sort_index(kind="stable").reset_index()


@pytest.mark.slow
def test_limits_hold_with_a_history_dead_time_words_and_a_mixed_action(tmp_path):
    def careful_operator(seen, random):
        runs, setpoint = operator(seen.temp, None, random)
        return runs & (seen.load == "bricks"), setpoint

    def control(seen, random):
        action = act(seen)
        return action["fan"] == 1, action["setpoint"].ravel()

    log, limits = slow_kiln(careful_operator), ["temp <= 91", "load != 'tiles' or fan == 'idle'"]
    assert log.temp.max() < 91
    schema = SCHEMA | {"reward": "next.temp / 10 + (fan == 'run')", "limits": limits}
    # Without caution, nothing but the limits holds it back from 107, and from the fan.
    run = train(log, tmp_path / "run", 45, schema, history=4, gamma=0.9, caution=0)
    act = run.policy.start()
    true = slow_kiln(control, days=300, seed=1)
    fan = (true.fan == "run").groupby(true.load).mean()
    assert true.temp.mean() > 82 and (true.temp > 91).mean() < 0.01, true.temp.describe()
    assert fan["bricks"] > 0.5 and fan["tiles"] < 0.01, fan

    def rates(steps):
        switches = (steps.fan == "run").astype(int).groupby(steps.day).diff().fillna(0) != 0
        is_hot, is_aired = steps.temp > 80, (steps.load == "bricks") & (steps.fan == "run")
        return [is_hot.mean(), is_aired.mean(), switches.mean()]

    others = [LIMIT, "load == 'tiles' or fan == 'idle'", "(fan == 'run') == (prev.fan == 'run')"]
    found = rbtool.evaluate(run, data=log, schema=schema | {"limits": others})["estimate"]
    assert found["simulator"]["memory"] >= 3
    assert [one["data"] for one in found["limits"]] == pytest.approx(rates(log), abs=0.01)
    own = [one["policy"]["value"] for one in found["limits"]]
    assert own == pytest.approx(rates(true), abs=0.06)
    assert [one["outcome"] for one in found["limits"][:2]] == ["broken", "broken"]


def test_another_agent_warns_once_that_it_cannot_keep_limits(log, tmp_path, caplog):
    keys = "agent=bc", "train.steps=1", "agent.hidden_sizes=[4]"
    rbtool.train(*keys, data=log, schema=SCHEMA, out=tmp_path / "run")
    assert caplog.text.count("BC cannot keep the schema's limits") == 1


@pytest.mark.slow
def test_a_limit_holds_where_episodes_terminate_and_its_breaker_ranks_last(tmp_path, cli):
    random, rows, temp = np.random.default_rng(0), [], 0.0
    for switch in random.integers(2, size=3000):
        after = temp + 0.6 * switch - 0.3 + random.normal(0, 0.05)
        rows.append((temp, switch, abs(after) > 2))
        temp = random.uniform(-0.5, 0.5) if abs(after) > 2 else after
    log, free, careful = (tmp_path / name for name in ("log.csv", "free", "careful"))
    pd.DataFrame(rows, columns=["temp", "switch", "terminated"]).to_csv(log, index=False)
    schema = {"observation": "temp", "action": "switch", "reward": "3 + temp"}
    train(log, free, 15, schema)
    schema["limits"] = "temp <= 0.6"
    train(log, careful, 30, schema)

    (path := tmp_path / "schema.yaml").write_text(yaml.safe_dump(schema))
    printed = cli.ok(f"evaluate {free} {careful} --data {log} --schema {path}").out
    table = [line.split() for line in printed.splitlines() if "temp <= 0.6  " in line]
    assert [(row[0], row[-1]) for row in table] == [("1", "kept"), ("2", "broken")], printed
    assert printed.index(str(careful)) < printed.index(str(free))


def test_an_agent_reads_a_labelled_action_before_its_policy_has_the_labels(log):
    dataset = open_source(log, SCHEMA)
    observations = spaces.Box(-np.inf, np.inf, (2,))
    signature = rbtool.Policy(observations, dataset.metadata.action_space, [1]).signature
    steps = LoggedSteps([dataset], signature, gamma=0.9)
    assert simulated_formula("next.temp / 10 + (fan != 'idle') * load", steps) is not None
