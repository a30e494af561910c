"""The model-based agent, on small systems whose best policy is known."""

import numpy as np
import pandas as pd
import pytest
import torch

import rbtool
from rbtool.agents.model_based import clipped_gain, lambda_returns
from rbtool.training.run import Run

ROWS = 2000
QUICK = {"agent.hidden_sizes": [16], "agent.run_steps": 16, "train.batch_size": 64}
HEAT = {"heat": {"low": -1, "high": 1}}


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr("rbtool.agents.model_based.CLONING_STEPS", 50)
    monkeypatch.setattr("rbtool.agents.practice.STAGES", (30, 30))
    monkeypatch.setattr("rbtool.models.bootstrap._POOL_ROWS", 1 << 14)


def room(heat):
    """Each step takes the temperature a fifth of the way to 20 + 10 * heat."""
    noise, temps = np.random.default_rng(1).normal(0, 0.05, ROWS), [20.0]
    for row in range(ROWS - 1):
        temps.append(temps[-1] + 0.2 * (20 + 10 * heat[row] - temps[-1]) + noise[row])
    return pd.DataFrame({"temp": temps, "heat": heat})


def train(log, schema, out, steps, **keys):
    keys = QUICK | {"train.steps": steps} | {k.replace("__", "."): v for k, v in keys.items()}
    schema = {"observation": ["temp"], "action": HEAT} | schema
    return rbtool.train("agent=model_based", keys, data=log, schema=schema, out=out)


def settled(policy):
    temp = 20.0
    for _ in range(60):
        temp += 0.2 * (20 + 10 * policy([temp]).item() - temp)
    return temp


def random_heat(reach=1.0):
    return np.random.default_rng(0).uniform(-reach, reach, ROWS)


def test_lambda_returns_blend_rewards_and_values_and_stop_at_an_end():
    rewards, discounts = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0.5, 0.0, 0.5])
    returns = lambda_returns(rewards, discounts, torch.tensor([9.0, 4.0, 7.0, 10.0]), 0.75)
    assert returns.tolist() == [1 + 0.5 * (0.25 * 4 + 0.75 * 2), 2, 3 + 0.5 * 10]


def test_a_large_change_of_an_actions_chance_gains_nothing_more_but_loses_in_full():
    gain = clipped_gain(torch.tensor([2.0, 2.0, 0.5, 0.5]), torch.tensor([1.0, -1.0, 1.0, -1.0]))
    assert gain.tolist() == pytest.approx([1.2, -2.0, 0.5, -0.8])


@pytest.mark.slow
def test_it_learns_to_hold_a_setpoint_from_random_heat(tmp_path):
    run = train(room(random_heat()), {"reward": "-abs(next.temp - 22)"}, tmp_path, 40)
    assert settled(rbtool.load_policy(run)) == pytest.approx(22, abs=0.4)


@pytest.mark.slow
def test_noise_that_no_simulator_could_predict_does_not_tie_it_to_the_log(tmp_path):
    random, temps, heats = np.random.default_rng(0), [20.0], []
    for _ in range(ROWS):  # This controller pushes the wrong way, with little jitter.
        heats.append(np.clip(0.08 * (temps[-1] - 20) + random.normal(0, 0.1), -1, 1))
        temps.append(temps[-1] + 0.2 * (20 + 10 * heats[-1] - temps[-1]) + random.normal(0, 0.5))
    log = pd.DataFrame({"temp": temps[:-1], "heat": heats})
    policy = train(log, {"reward": "-abs(next.temp - 20)"}, tmp_path, 40).policy
    assert policy([18.0]).item() > 0 > policy([22.0]).item()


@pytest.mark.slow
def test_caution_keeps_it_from_where_the_log_never_was(tmp_path):
    log, schema = room(random_heat(0.5)), {"reward": "next.temp"}
    careful, bold = (
        settled(train(log, schema, tmp_path / str(caution), 25, agent__caution=caution).policy)
        for caution in (1, 0)
    )
    assert 20.3 < careful < log["temp"].max() < bold


def test_it_learns_discrete_actions_that_avoid_a_terminal(tmp_path):
    random, rows, temp = np.random.default_rng(0), [], 0.0
    for switch in random.integers(2, size=ROWS):
        after = temp + switch - 0.5 + random.normal(0, 0.05)
        rows.append((temp, switch, 1.0, abs(after) > 2))
        temp = random.uniform(-1, 1) if abs(after) > 2 else after
    log = pd.DataFrame(rows, columns=["temp", "switch", "reward", "terminated"])
    policy = train(log, {"action": "switch", "reward": "reward"}, tmp_path, 20).policy
    assert policy([[-1.7], [-1.0], [1.0], [1.7]]).tolist() == [1, 1, 0, 0]


def test_a_resumed_run_ends_as_an_unbroken_one_and_a_new_one_starts_at_its_policy(tmp_path):
    log, schema = tmp_path / "log.csv", {"reward": "-abs(next.temp - 22)"}
    room(random_heat()).to_csv(log, index=False)
    keys = {"buffer__frame_stack": 2, "train__holdout": 0.2}
    whole = train(log, schema, tmp_path / "whole", 4, **keys)
    part = train(log, schema, tmp_path / "part", 2, **keys)
    resumed = rbtool.train("train.steps=4", resume=part)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict())
    assert [row["step"] for row in Run(resumed.out).metrics()][-1] == "4"

    later = rbtool.train({"init_from": whole.out, "train.steps": 1}, out=tmp_path / "later")
    stacks = np.linspace(17, 23, 10).reshape(5, 2, 1)
    assert later.policy(stacks) == pytest.approx(whole.policy(stacks), abs=0.1)


@pytest.mark.parametrize(
    ("rows", "keys", "cause"),
    [
        (300, {}, "only 299 transitions; a simulator needs 500. Use agent=cql"),
        (ROWS, {"buffer__n_step": 3}, "takes no buffer.n_step"),
        (ROWS, {"sampler": "prioritized"}, "takes no sampler"),
    ],
)
def test_what_it_cannot_use_is_refused(rows, keys, cause, tmp_path):
    with pytest.raises(rbtool.InputError, match=cause):
        train(room(random_heat())[:rows], {"reward": "next.temp"}, tmp_path / "run", 1, **keys)
    assert not (tmp_path / "run").exists()


def test_a_buffer_with_transforms_is_refused(tmp_path):
    schema = {"observation": ["temp"], "action": HEAT, "reward": "next.temp"}
    buffer = rbtool.load_dataset(room(random_heat()), schema=schema)
    buffer.append_transform(lambda batch: batch)
    with pytest.raises(rbtool.InputError, match="takes no buffer with transforms"):
        rbtool.train("agent=model_based", data=buffer, out=tmp_path / "run")


def test_it_does_not_collect(tmp_path):
    with pytest.raises(rbtool.InputError, match="learns from a log alone"):
        rbtool.train("agent=model_based", "mode=online", "env=cartpole", out=tmp_path)


def test_one_step_decisions_keep_to_the_actions_that_were_tried(tmp_path):
    heat = random_heat(0.2)
    log = pd.DataFrame({"temp": heat[::-1], "heat": heat, "reward": heat, "terminated": True})
    policy = train(log, {"reward": "reward"}, tmp_path, 15).policy
    assert 0.05 < policy([0.0]).item() < 0.25
