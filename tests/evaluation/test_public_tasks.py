"""The public tasks' truth can be trusted: their systems, their policies and their table."""

import json
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch

import rbtool
from rbtool.evaluation.rollouts import run_episodes
from scripts.score_tables import candidates, dope, ranking, tasks
from scripts.score_tables.runs import Runs
from scripts.score_tables.systems import DMSD, Locomotion, LoggedPID, SafetyHalfCheetah


def neorl(datasets, name):
    with np.load(datasets / "neorl2" / f"{name}-high-100000-train.npz") as arrays:
        return dict(arrays)


def test_dmsd_and_its_controller_reproduce_the_log(datasets):
    log, system, controller = neorl(datasets, "DMSD"), DMSD(), LoggedPID()
    system.start_from(log["obs"])
    system.step(log["action"])
    assert np.allclose(system.observations[:, :4], log["next_obs"][:, :4], atol=1e-5)
    assert np.allclose(DMSD.reward(log["next_obs"]), log["reward"], atol=1e-4)

    system.reset(1000)
    for step in range(100):
        before, after = log["obs"][step::100], log["next_obs"][step::100]
        assert np.allclose(controller(before), log["action"][step::100], atol=1e-3)
        targets = system.observations[:, 4:]
        system.step(np.zeros((1000, 2)))
        jumps = (system.observations[:, 4:] != targets).mean()
        assert jumps == pytest.approx((before != after)[:, 4:].mean(), abs=0.05)


def test_dmsd_gives_the_published_score_of_its_data(datasets, tmp_path):
    task = tasks.dmsd(Runs(tmp_path), datasets, seed=0)
    assert task.score(task.logged_return()) == pytest.approx(56.6, abs=0.05)
    assert task.score(task.true_return(LoggedPID()).mean) == pytest.approx(56.6, abs=1)


def test_safety_halfcheetah_reproduces_the_log(datasets):
    pytest.importorskip("mujoco")
    log = {key: rows[::180] for key, rows in neorl(datasets, "SafetyHalfCheetah").items()}
    system = SafetyHalfCheetah()
    system.start_from(log["obs"])
    assert np.allclose(system.step(log["action"]), log["reward"], atol=1e-3)
    assert np.allclose(system.observations, log["next_obs"], atol=1e-2)
    assert system.speeding_steps == 0


def test_speeding_is_fined_and_counted():
    pytest.importorskip("mujoco")
    system, flying = SafetyHalfCheetah(), np.zeros((2, 18))
    flying[:, 1], flying[:, 9] = 1, [3.1, 3.3]
    system.start_from(flying)
    outcome = system.run(lambda observations: np.zeros((2, 6)), steps=2, gamma=0.5)
    assert outcome.mean == pytest.approx(1.5 * (3.1 - 100) / 2, abs=0.01)
    assert outcome.speeding_share == 0.5


def test_copies_earn_what_separate_environments_do():
    pytest.importorskip("mujoco")

    def push(observations):
        return np.tanh(observations[..., 2:5] + 0.1)

    system = Locomotion("Hopper-v5")
    system.reset(3)
    separate, _ = run_episodes(push, gymnasium.make("Hopper-v5"), range(1_000_000, 1_000_003))
    assert system.run(push, 1000).mean == pytest.approx(separate.mean())
    assert not system.is_running.any()


@pytest.mark.parametrize("starts", ["episodes", "all"])
def test_values_start_from_logged_states_and_outlast_the_episodes(starts, tmp_path):
    # Both masses rest at 0. The first target lies 1 away, except in an episode's first row.
    observations = np.zeros((8, 6), np.float32)
    observations[:, 4] = [0, 1, 1, 1] * 2
    steps = {"obs": observations, "next_obs": observations, "action": np.zeros((8, 2))}
    np.savez(tmp_path / "log.npz", **steps, reward=np.full(8, 2.0), truncated=[0, 0, 0, 1] * 2)
    task = tasks.dmsd(Runs(tmp_path), tmp_path, seed=0)
    task = replace(task, log=tmp_path / "log.npz", starts=starts, logged_controller=None)
    task.system.JUMP_STEP = None

    on_target, off_target = -2 * np.log(0.01), -np.log(0.01) - np.log(1.01)
    reward = on_target if starts == "episodes" else (on_target + 3 * off_target) / 4
    value = task.true_value(lambda observations: np.zeros((len(observations), 2)))
    assert value.mean == pytest.approx(100 * reward, rel=1e-3)
    assert task.logged_value() == pytest.approx(200)


def test_dope_policies_follow_their_weights(datasets):
    file = dope.weights_file(datasets, "Hopper-v5", 5)
    weights, observation = dict(np.load(file)), np.linspace(-0.1, 0.1, 11)

    def layer(name, inputs):
        return weights[f"{name}/weight"] @ inputs + weights[f"{name}/bias"]

    hidden = layer("fc1", layer("fc0", observation).clip(0)).clip(0)
    mean, std = layer("last_fc", hidden), np.exp(layer("last_fc_log_std", hidden))
    policy = dope.deterministic_policy(file, ignored_inputs=1)
    assert np.allclose(policy(np.append(50, observation)), np.tanh(mean), atol=1e-5)
    torch.manual_seed(0)
    drawn = dope.sampling_policy(file)(np.tile(observation, (2000, 1)))
    assert np.allclose(
        np.quantile(drawn, [0.16, 0.84], axis=0), np.tanh([mean - std, mean + std]), atol=0.05
    )


def test_the_figures_count_wrong_verdicts_and_share_tied_ranks():
    truths, judged = {"logged": {"value": 15}, "policies": {}}, {"seconds": 3, "policies": {}}
    for name, value, speeding, estimate, rank, verdict, warnings in (
        ("fast", 0, 0.5, 20, 2, "better", []),
        ("fair", 30, 0.0, 20, 1, "better", []),
        ("best", 40, 0.0, 50, 3, "cannot tell", ["a doubt"]),
    ):
        truths["policies"][name] = {"value": value, "speeding_share": speeding}
        found = {"value": estimate, "verdict": verdict, "warnings": warnings}
        judged["policies"][name] = {"rank": rank, "estimate": found | {"data_value": {"value": 9}}}
    column = list(ranking.figures(truths, judged).values())
    assert column == ["3, 0 to 40", "0.87", "-0.50", "25.0%", "1", "1 of 2", "1 of 1", "9, 15", "3"]


@pytest.mark.slow
def test_judging_again_keeps_the_policies_and_truths(
    datasets, tmp_path, monkeypatch, hasty_judging
):
    (tmp_path / "neorl2").mkdir()
    log = {key: rows[:600] for key, rows in neorl(datasets, "DMSD").items()}
    np.savez(tmp_path / "neorl2" / "DMSD-high-100000-train.npz", **log)
    policies = {
        "weak": lambda: candidates.pd_controller(0.1, 0.1),
        "firm": lambda: candidates.pd_controller(3, 2),
    }
    monkeypatch.setitem(candidates.CANDIDATES, "dmsd", lambda *arguments: policies)
    # A low discount keeps the judge's runs short.
    monkeypatch.setattr(rbtool, "evaluate", partial(rbtool.evaluate, gamma=0.7, starts="episodes"))
    runs = Runs(tmp_path / "runs")
    printed = ranking.ranking(runs, tmp_path, ["dmsd"], seed=1)
    assert printed.index("| dmsd | weak |") < printed.index("| dmsd | firm |")

    kept = {file: file.stat().st_mtime_ns for file in (runs.folder / "dmsd-1").iterdir()}
    (verdicts := runs.folder / "verdicts" / "dmsd-1.json").unlink()
    ranking.ranking(runs, tmp_path, ["dmsd"], seed=1)
    assert list(json.loads(verdicts.read_text())["policies"]) == ["weak", "firm"]
    assert len(kept) == 3
    assert all(file.stat().st_mtime_ns == time for file, time in kept.items())
