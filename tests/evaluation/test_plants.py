"""The truth of the suite `plants` can be trusted: its systems, its files and its references."""

import json
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest

import rbtool

pytest.importorskip("pandas")
pytest.importorskip("pyarrow")

from scripts.score_tables import auto
from scripts.score_tables.plants import (
    CASES,
    dead_time,
    heater_lab,
    industrial_benchmark,
    sepsis,
    suite,
    switch_and_setpoint,
)
from scripts.score_tables.plants.case import LOGGING, tuned
from scripts.score_tables.runs import Runs

PACKAGES = {
    "tclab": "tclab",
    "industrial_benchmark": "industrial_benchmark_python",
    "icu_sepsis": "icu_sepsis",
}


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for module in (dead_time, switch_and_setpoint, heater_lab):
        monkeypatch.setattr(module, "ROWS", 300)
        monkeypatch.setattr(module, "STEPS", 300)
    monkeypatch.setattr(industrial_benchmark, "STEPS", 100)
    monkeypatch.setattr(industrial_benchmark, "RUNS", 2)
    monkeypatch.setattr(industrial_benchmark, "LOGGED_RUNS", 2)
    monkeypatch.setattr(sepsis, "PATIENTS", 300)


def case_of(name):
    if name in PACKAGES and not find_spec(PACKAGES[name]):
        pytest.skip("needs the plants extra")
    return CASES[name](seed=0)


def logged_steps(case, folder):
    return rbtool.load_dataset(*case.write(folder))[:]


def test_tuning_finds_a_peak_and_stops_on_an_endless_slope():
    found = tuned(lambda x, y: -1 - np.log(x / 7) ** 2 - y, {"x": 1, "y": 1})
    assert found["x"] == pytest.approx(7, rel=0.08)
    assert 0 < found["y"] < 1e-3


def test_the_smith_predictor_acts_as_if_there_were_no_dead_time():
    def temperatures(delay):
        calm = {"load": 0, "process_noise": 0, "sensor_noise": 0, "dead_time": delay}
        plant, rng = replace(case_of("dead_time").plant, **calm), np.random.default_rng(0)
        act, state = dead_time.SmithPredictor(plant, 3, 0.3, 1), plant.reset(rng)
        for _ in range(100):
            state["setpoint"] = np.array([0.5])
            plant.step(state, act(plant.observe(state)), rng)
            yield state["temp"].item()

    late, prompt = list(temperatures(7)), list(temperatures(0))
    assert late == pytest.approx([0] * 7 + prompt[:-7])
    assert late[-1] == pytest.approx(0.5, abs=1e-3)


def test_the_reference_gains_far_more_than_dropping_the_jitter():
    figures = suite.known_figures(case_of("dead_time"))
    assert figures["reference"]["gain"] > 5 * figures["reference"]["noise"]
    assert 0 < figures["log without jitter"]["share"] < 0.25


def test_the_best_policy_without_the_limit_breaks_it():
    log, reference, free = suite.known_figures(case_of("switch_and_setpoint")).values()
    assert log["score"] < reference["score"] < free["score"]
    assert reference["breaks"] <= log["breaks"] < 0.1
    assert free["breaks"] > 0.9


def test_the_historians_file_reads_as_the_steps_that_were_simulated(tmp_path):
    case = case_of("tclab")
    steps, rows = logged_steps(case, tmp_path), case._steps(None, LOGGING, runs=1)
    rows = np.vstack([next(rows) for _ in range(300)])
    assert (tmp_path / "historian.csv").read_text().count("\n") < 0.6 * rows.size
    assert np.allclose(np.hstack([steps["observation"], steps["action"]]), rows[:-1], atol=0.006)


def test_the_lab_settles_where_its_heat_balance_says():
    rows = case_of("tclab")._steps(lambda observations: np.array([[50.0, 0.0]]), LOGGING, runs=1)
    last = [next(rows) for _ in range(200)][-1]
    # The heaters pass a fifth as much to each other as to the room, which is at 21 degrees.
    rise = 20 * 200 * 50 / 5720 * np.array([6, 1]) / 7
    assert last[0, :2] == pytest.approx(21 + rise - 0.16, abs=0.3)


def test_the_benchmarks_log_has_the_packages_own_rewards(tmp_path, monkeypatch):
    case = case_of("industrial_benchmark")
    from industrial_benchmark_python.IDS import IDS

    rewards, update = [], IDS.updateCost
    monkeypatch.setattr(
        IDS, "updateCost", lambda self: (update(self), rewards.append(self.state["reward"]))
    )
    logged = logged_steps(case, tmp_path)["next", "reward"].reshape(2, 100)
    assert np.allclose(logged, np.reshape(rewards, (-1, 2))[1:-1].T, atol=0.01)
    assert not hasattr(np, "float")


def test_the_benchmark_gives_each_actor_the_same_disturbances():
    case, hold = case_of("industrial_benchmark"), industrial_benchmark.holding(30, 60, 70)
    rows = case._rows(hold, LOGGING, runs=1, steps=25)
    assert rows[0, -1, :4] == pytest.approx([70, 30, 60, 70])
    assert np.array_equal(rows, case._rows(hold, LOGGING, runs=1, steps=25))


@pytest.mark.slow
def test_sepsis_has_its_published_survival_rates(tmp_path):
    case = case_of("icu_sepsis")
    best = case.survival(np.eye(25)[case.best_treatments])
    rates = case.survival(np.full((713, 25), 1 / 25)), case.logged.scores.mean(), best
    assert rates == pytest.approx([0.78, 0.78, 0.88], abs=0.0051)
    simulated = case.figures(case.reference)
    assert simulated["score"] == pytest.approx(best, abs=simulated["noise"])

    steps = logged_steps(case, tmp_path)["next"]
    assert steps["terminated"].sum() == 300
    assert steps["reward"].sum() / 300 == pytest.approx(0.78, abs=0.07)


@pytest.mark.parametrize(
    ("gain", "breaks", "wrong"), [(1, 0.01, "worse"), (-1, 0.01, "better"), (1, 0.03, "better")]
)
def test_a_verdict_contradicts_the_true_gain_or_the_limit(gain, breaks, wrong):
    is_wrong = partial(
        suite.contradicts, judged={"gain": gain, "breaks": breaks}, log={"breaks": 0.02}
    )
    assert list(filter(is_wrong, ("better", "worse", "cannot tell"))) == [wrong]


@pytest.mark.slow
def test_cartpole_is_logged_without_its_velocities(tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "RANDOM_STEPS", 200)
    whole, hidden = (
        auto.TASKS[name].open_log(Runs(tmp_path), tmp_path, 0)
        for name in ("cartpole", "cartpole_positions")
    )
    full, positions = (rbtool.load_dataset(log.path)[:] for log in (whole, hidden))
    assert np.array_equal(positions["observation"], full["observation"][:, [0, 2]])
    assert np.array_equal(positions["next", "terminated"], full["next", "terminated"])
    keys = "agent=bc", "agent.history=2", "train.steps=1"
    assert 8 < hidden.score(rbtool.train(*keys, data=hidden.path, out=tmp_path / "bc").policy) < 100


@pytest.mark.slow
def test_an_export_with_a_memory_scores_as_its_policy_does(tmp_path):
    pytest.importorskip("onnxruntime")
    # The clone is done long before the clock stops it, so it is the same on every machine.
    keys = ["agent.history=2", "train.budget=1s", "agent.candidates.clone.updates=30"]
    printed = suite.plants(Runs(tmp_path), ["switch_and_setpoint"], [0], keys, cores=1)
    result = json.loads(next(tmp_path.glob("*.txt")).read_text())
    assert result["export"] == pytest.approx(result["truths"][result["winner"]], abs=1e-3)
    assert result["export"]["history"] == 2
    assert "| 2 | clone | cannot tell | no |" in printed
