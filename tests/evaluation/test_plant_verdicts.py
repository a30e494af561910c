"""Verdicts on a small plant with a memory, outside inputs, a drift or a trip, beside the truth."""

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from pytest import approx

import rbtool
from rbtool.evaluation.judge.support import Support
from rbtool.models.policy_file import save_policy
from tests.agents.support import LINE
from tests.evaluation.support import always
from tests.jobs.support import SMALL

hasty = pytest.mark.usefixtures("hasty_judging")
accurate = pytest.mark.usefixtures("each_effort")
GAMMA, ROWS = 0.9, 4000
SCHEMA = {
    "observation": ["temp"],
    "action": {"heat": {"low": -1, "high": 1}},
    "reward": "-abs(next.temp)",
}


def run(copies, steps, control=None, switch=0, delay=0, integral=0.0, load=0.0, reaction=0.0):
    """Returns [steps, columns, copies] of temp, load and heat. `control` takes over at `switch`."""
    random, rows = np.random.default_rng(copies), []
    temp, memory, cold = np.zeros((3, copies))
    pipe, last = [temp] * delay, temp
    for step in range(steps):
        memory = memory - integral * temp
        heat = memory - 0.1 * temp + 0.1 + reaction * cold + random.normal(0, 0.3, copies)
        heat = (control(temp, last) if control and step >= switch else heat).clip(-1, 1)
        rows.append((temp, cold, heat))
        pipe.append(heat)
        last, temp = temp, 0.8 * temp + 0.3 * (pipe.pop(0) - cold) + random.normal(0, 0.03, copies)
        cold = 0.95 * cold + random.normal(0, 0.31 * load, copies)
    return np.array(rows)


def log_of(**plant):
    return pd.DataFrame(run(1, ROWS, **plant)[..., 0], columns=["temp", "cold", "heat"])


def true_value(control, **plant):
    temps = run(3000, 200, control, switch=120, **plant)[121:, 0]
    return -(GAMMA ** np.arange(len(temps))) @ np.abs(temps).mean(axis=1)


def controller(path, *gains):
    """Saves tanh(gains @ temps), where several gains read a stack with the oldest first."""
    stack = len(gains) if len(gains) > 1 else None
    space = spaces.Box(-np.inf, np.inf, (stack, 1) if stack else (1,))
    policy = rbtool.Policy(space, spaces.Box(-1, 1, (1,)), [1])
    policy.load_layers(
        [(torch.tensor([gains]), torch.tensor([20.0])), (torch.ones(1, 1), torch.tensor([-20.0]))]
    )
    save_policy(policy, path, {"observation_names": ["temp"], "frame_stack": stack})
    return path


def judge(policies, log, method=None, **schema):
    report = rbtool.evaluate(policies, data=log, schema=SCHEMA | schema, gamma=GAMMA, method=method)
    return [one["estimate"] for one in report["runs"]] if "runs" in report else report["estimate"]


def holds(interval, truth):
    return interval["low"] <= truth <= interval["high"]


@accurate
def test_a_gain_that_dead_time_makes_ring_is_not_called_better(tmp_path):
    plant, gains = {"delay": 5, "load": 0.15}, (-0.4, -2.0)
    mild, stiff = judge([controller(tmp_path / str(k), k) for k in gains], log_of(**plant))
    assert (mild["verdict"], mild["simulator"]["reward"]) == ("better", "formula")
    assert holds(mild, true_value(lambda temp, _: np.tanh(-0.4 * temp), **plant))
    assert stiff["verdict"] != "better" and mild["simulator"]["memory"] >= 6
    assert mild["learned"] == ["More heat raises temp within 6 steps."]


@hasty
@pytest.mark.slow
@pytest.mark.parametrize("load", [0, 0.3])
def test_critics_read_a_history_that_covers_the_dead_time(load, tmp_path):
    files = [tmp_path / "3", tmp_path / "8"]
    for file in files:
        policy = rbtool.Policy(LINE, spaces.Box(-1, 1, (1,)), [1], history=int(file.name))
        save_policy(policy, file, {"observation_names": ["temp"]})
    found = judge(files, log_of(delay=5, load=load), method="fqe")
    assert ["needs_memory" in one["warning_kinds"] for one in found] == [True, False]


@hasty
def test_a_table_reads_a_history_that_covers_the_dead_time(tmp_path):
    actions = np.random.default_rng(0).integers(2, size=ROWS)
    log = pd.DataFrame({"obs": np.roll(actions, 2), "act": actions}).eval("reward = obs")
    files = [tmp_path / "1", tmp_path / "2"]
    for file in files:
        save_policy(rbtool.Policy(LINE, spaces.Discrete(2), [1], history=int(file.name)), file, {})
    save_policy(rbtool.Policy(LINE, spaces.Discrete(2), [1]), none := tmp_path / "none", {})
    report = rbtool.evaluate(none, *files, data=log, method="dr", gamma=GAMMA)
    found = [one["estimate"] for one in report["runs"]]
    assert ["needs_memory" in one["warning_kinds"] for one in found] == [True, False, False]
    assert found[2]["value"] == approx(0.5 + 0.5 * GAMMA, abs=0.1)  # It always takes action 0.


@accurate
@pytest.mark.parametrize("method", ["dr", "fqe"])
def test_a_policy_is_charged_for_its_own_moves_and_not_for_the_logs(method, tmp_path):
    state, action = np.random.default_rng(0).integers(2, size=(2, ROWS))
    log = pd.DataFrame({"episode": np.arange(ROWS) // 20, "obs": state, "act": action})
    schema = {"observation": ["obs"], "action": "act", "reward": "act - 2 * abs(act - prev.act)"}
    given = {"data": log, "schema": schema, "method": method, "gamma": 0.8}
    found = rbtool.evaluate(always(tmp_path / "p", 1), **given)["estimate"]
    assert found["value"] == approx(1 / (1 - 0.8), abs=0.5)  # It never moves.
    assert found["data_value"]["value"] == approx(0.5 - 0.5 * 0.8 / (1 - 0.8), abs=0.4)
    assert found["verdict"] == "better"


@hasty
def test_a_method_without_a_memory_gives_no_verdict_on_dead_time(tmp_path):
    estimate = judge(controller(tmp_path / "p", -0.4), log_of(delay=5), method="fqe")
    assert "needs_memory" in estimate["warning_kinds"]


@accurate
def test_a_controllers_integrator_is_corrected_for(tmp_path):
    plant = {"integral": 0.05, "load": 0.4}
    estimate = judge(controller(tmp_path / "p", -1.5), log_of(**plant))
    assert estimate["simulator"]["controller_memory"] and estimate["verdict"] == "better"
    assert holds(estimate, true_value(lambda temp, _: np.tanh(-1.5 * temp), **plant))
    assert holds(estimate["data_value"], true_value(None, **plant))
    assert estimate["sentence"].endswith(estimate["condition"])


@accurate
@pytest.mark.parametrize("schema", [{"inputs": ["cold"]}, {"observation": ["cold", "temp"]}])
def test_a_logged_cause_that_the_policy_does_not_observe_is_corrected_for(schema, tmp_path):
    plant = {"load": 0.4, "reaction": 0.7}
    estimate = judge(controller(tmp_path / "p", -1.0), log_of(**plant), **schema)
    assert estimate["simulator"]["inputs"] == ["cold"] and not estimate["warnings"]
    assert holds(estimate, true_value(lambda temp, _: np.tanh(-temp), **plant))


@hasty
def test_an_input_that_the_actions_move_gives_no_verdict(tmp_path):
    estimate = judge(controller(tmp_path / "p", -1.0), log_of(), inputs=["temp"])
    assert "contradicted_inputs" in estimate["warning_kinds"]


@hasty
def test_inputs_that_are_added_for_judging_leave_the_held_out_steps_as_they_were(tmp_path):
    log, keys = log_of(load=0.4), ["train.steps=2", "train.holdout=0.2"]
    trained = rbtool.train(*SMALL.split(), *keys, data=log, schema=SCHEMA, out=tmp_path / "r")
    report = rbtool.evaluate(trained, data=log, schema=SCHEMA | {"inputs": ["cold"]}, gamma=0.5)
    assert (report["part"], report["estimate"]["simulator"]["inputs"]) == ("holdout", ["cold"])


@accurate
def test_a_policy_with_a_stack_of_frames_is_simulated(tmp_path):
    estimate = judge(controller(tmp_path / "p", -2.0, 0.5), log_of())
    truth = true_value(lambda temp, last: np.tanh(0.5 * temp - 2 * last))
    assert estimate["method"] == "model" and estimate["value"] == approx(truth, rel=0.1)


@accurate
def test_the_risk_of_a_rare_trip_is_reported(tmp_path):
    random, temp, rows = np.random.default_rng(0), 0.0, []
    for _ in range(ROWS):
        heat = random.uniform(-1, 1)
        moved = 0.5 * temp + 0.3 * heat + random.normal(0, 0.05)
        rows.append((temp, heat, 1 + temp, moved > 0.48))
        temp = 0.0 if moved > 0.48 else moved
    log = pd.DataFrame(rows, columns=["temp", "heat", "reward", "terminated"])
    files = [controller(tmp_path / str(gain), gain) for gain in (-1.0, 8.0)]
    calm, bold = (one["risk"] for one in judge(files, log, reward="reward"))
    lengths = np.diff(np.flatnonzero(log["terminated"]), prepend=-1)
    assert calm["data"]["termination"] == approx((lengths <= calm["steps"]).mean(), abs=0.1)
    assert calm["policy"]["termination"] < 0.01 and bold["policy"]["termination"] > 0.4
    assert calm["policy"]["worst_tenth"] > 9 and bold["policy"]["worst_tenth"] < 5


@hasty
def test_data_that_rbtool_collected_has_no_condition(cli):
    cli.ok("collect env=pendulum collector.total_frames=600 out=d")
    cli.ok(f"train data=d {SMALL} train.steps=2 out=r")
    assert cli.json("evaluate r --data d --gamma 0.5")["estimate"]["condition"] is None


@accurate
def test_a_weak_lasting_cause_under_much_jitter_gives_no_verdict(tmp_path):
    estimate = judge(controller(tmp_path / "p", -1.0), log_of(load=0.4, reaction=0.6))
    assert estimate["warning_kinds"] == ["unobserved_cause"]


@hasty
def test_a_constant_column_does_no_harm(tmp_path):
    schema = {"observation": ["temp", "cold"], "reward": "reward"}
    log = log_of().assign(reward=lambda log: -log["temp"].abs())
    estimate = judge(controller(tmp_path / "p", -1.0), log, method="model", **schema)
    assert estimate["low"] < estimate["value"] < estimate["high"]


@hasty
def test_the_logs_unfinished_last_episode_does_not_set_the_length_of_a_run(tmp_path):
    log = log_of().assign(terminated=np.arange(ROWS) % 21 == 6, reward=1.0)
    risk = judge(controller(tmp_path / "p", -1.0), log, reward="reward")["risk"]
    assert (risk["steps"], risk["data"]["termination"]) == (21, 1.0)


@accurate
@pytest.mark.parametrize(("hazard", "longest"), [(0.1, 20), (0.5, 1000)])
def test_episodes_that_terminate_or_are_cut_off_give_the_datas_value(hazard, longest, tmp_path):
    random, ends = np.random.default_rng(0), []
    while len(ends) < ROWS:
        cut, end = random.integers(2, longest), random.geometric(hazard)
        ends += [""] * (min(cut, end) - 1) + ["terminated" if end <= cut else "truncated"]
    log = log_of().assign(reward=random.normal(1, 1, ROWS))
    for name in ("terminated", "truncated"):
        log[name] = np.array(ends[:ROWS]) == name
    estimate = judge(controller(tmp_path / "p", -1.0), log, reward="reward")
    risk, truth = estimate["risk"], 1 / (1 - GAMMA * (1 - hazard))
    assert estimate["data_value"]["value"] == approx(truth, rel=0.08)
    assert risk["data"]["termination"] == approx(1 - (1 - hazard) ** risk["steps"], abs=0.05)


@hasty
def test_unlike_machines_in_one_log_give_no_verdict(tmp_path):
    log = log_of().assign(episode=np.arange(ROWS) // 400)
    alike = judge(controller(tmp_path / "p", -1.0), log)
    log["temp"] *= 1 + log["episode"]
    unlike = judge(tmp_path / "p", log)
    assert "mixed_systems" in set(unlike["warning_kinds"]) - set(alike["warning_kinds"])
    assert not unlike["simulator"]["drifts"]


@hasty
def test_episodes_that_end_before_an_action_shows_give_no_verdict(tmp_path):
    log = pd.DataFrame(run(600, 40, delay=8)[-6:].transpose(2, 0, 1).reshape(-1, 3))
    log = log.set_axis(["temp", "cold", "heat"], axis=1).assign(episode=log.index // 6)
    assert "short_episodes" in judge(controller(tmp_path / "p", -1.0), log)["warning_kinds"]


@hasty
@pytest.mark.parametrize(("reward", "inputs"), [("next.temp", ["cold"]), ("next.temp - cold", [])])
def test_a_slow_column_is_taken_for_an_input_only_if_it_costs_nothing(reward, inputs, tmp_path):
    schema = {"observation": ["temp", "cold"], "reward": reward}
    estimate = judge(controller(tmp_path / "p", -1.0), log_of(load=0.4), "model", **schema)
    assert estimate["simulator"]["inputs"] == inputs


def test_actuators_that_were_always_moved_together_were_never_tried_apart():
    generator = torch.Generator().manual_seed(0)
    states, noise = torch.randn(2, 1000, 2, generator=generator)
    actions = 0.3 * noise[:, :1] + 0.02 * noise
    support = Support(states, actions, generator, amounts=slice(None))
    together, apart = (torch.tensor([0.15, air]).expand(1000, 2) for air in (0.15, -0.05))
    assert (
        support.untried_share(states, together),
        support.untried_share(states, apart),
    ) == approx((0, 1), abs=0.1)


@accurate
def test_a_pid_controller_that_often_saturates_is_known_to_follow_from_its_past(tmp_path):
    random, temp, last, total, rows = np.random.default_rng(0), 0.0, 0.0, 0.0, []
    for _ in range(ROWS):
        total += temp
        heat = np.clip(-0.3 * total - 2 * temp - (temp - last), -1, 1)
        rows.append((temp, heat))
        last, temp = temp, 0.8 * temp + 0.3 * heat + random.normal(0, 0.3)
    log = pd.DataFrame(rows, columns=["temp", "heat"])
    estimate = judge(controller(tmp_path / "p", -1.0), log, "model")
    assert "for a given past" in " ".join(estimate["warnings"])


def test_a_linear_system_is_not_trusted_beyond_the_logged_range_of_an_action():
    generator = torch.Generator().manual_seed(0)
    states, actions = torch.rand(2, 1000, 1, generator=generator) * 2 - 1
    support = Support(states, actions, generator, amounts=slice(None))
    assert support.untried_share(states, torch.full((1000, 1), 1.3), is_linear=True) > 0.9
