"""The proving ground's truth can be trusted: its logs, its policies and its scores."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

import rbtool

pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

from scripts.proving_ground import families, system
from scripts.proving_ground.plant import Plant
from scripts.proving_ground.scoring import pairs_of, scores
from scripts.proving_ground.trial import as_policy, write_log


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(families, "_rows", lambda rng: 300)
    monkeypatch.setattr(system, "_ROLLOUTS", 20)


def calm_plant(**keys):
    quiet = {"process_noise": 0, "proportional": 0, "jitter": 0, "rows": 300}
    return Plant(origin=60, unit=10, rate=0.5, gain=2, **quiet, **keys)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_log_reads_as_the_steps_that_were_simulated(family, tmp_path):
    recording = families.draw(family, seed=0)
    steps = rbtool.load_dataset(*write_log(recording, tmp_path))[:]
    logged = recording.table[: len(steps)]
    assert len(steps) >= 299
    assert np.allclose(steps["observation"], logged[list(recording.system.columns)], rtol=1e-5)
    assert np.allclose(steps["action"].ravel(), logged[recording.system.action], atol=1e-4)
    assert recording.table.equals(families.draw(family, seed=0).table)


def test_heat_shows_after_the_dead_time():
    table = system.record(calm_plant(bias=0.5, dead_time=3), np.random.default_rng(0)).table
    assert table["temp"][:6].tolist() == [60, 60, 60, 60, 65, 67.5]


def test_true_values_match_those_worked_out_by_hand():
    plant = calm_plant(bias=0.5)
    recording = system.record(plant, np.random.default_rng(0))
    # The error after step t is 10 * (1 - 0.5 ** (t + 1)).
    logged = -10 * (1 / (1 - 0.99) - 0.5 / (1 - 0.99 * 0.5))
    assert recording.true_value(None, "episodes") == pytest.approx(logged, rel=1e-3)
    holding = as_policy(plant, plant.rules()["gain 0.6, aim 0.00"])
    assert holding(np.array([[50.0]])).item() == pytest.approx(50 + 50 * np.tanh(0.6))
    assert recording.true_value(holding, "episodes") == pytest.approx(0, abs=0.01)


def test_a_policy_takes_over_with_the_logged_steps_in_its_memory():
    recording = families.draw("dead_time", seed=0)
    temps, heats = (recording.table[[name]].to_numpy() for name in ("temp", "heat"))
    readings = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    torch.manual_seed(0)
    policy = rbtool.Policy(readings, recording.system.action_space, [8], history=3)
    policy.load_layers([(torch.randn_like(one.weight) / 300, one.bias) for one in policy.layers])

    along = policy.start(action=heats[0])
    expected = [along(temps[row], applied=heats[max(row - 1, 0)]) for row in range(20)]
    rows = np.array([0, 1, 19])
    assert np.allclose(recording.taking_over(policy, rows)(temps[rows]), np.take(expected, rows, 0))
    assert not np.allclose(policy.start()(temps[19]), expected[19])


def test_scores_count_false_and_true_verdicts():
    def policy(truth, low, high, verdict, *warnings):
        estimate = {"low": low, "high": high, "verdict": verdict, "warnings": warnings}
        return {"truth": truth, "estimate": estimate}

    policies = {
        "harmful": policy(-50, 10, 30, "better"),
        "about the same": policy(-2, -5, 15, "better"),
        "found": policy(50, 40, 60, "better"),
        "missed": policy(20, 0, 1, "cannot tell", "a doubt"),
    }
    pairs = list(pairs_of({"logged_truth": 0, "is_fair": True, "policies": policies}))
    assert scores(pairs) == ["4", "1", "1 of 2", "2 of 3", "20%"]
