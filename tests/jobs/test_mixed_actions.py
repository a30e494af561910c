"""Mixed actions through every command: from an environment, and from a plant's log."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import rbtool
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.data.steps import concatenate
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.reward_formula import simulated_formula
from rbtool.sources import open_source
from tests.jobs.test_auto import here, plan, selection  # noqa: F401

SPACES = {
    "dict": Dict([("setpoint", Box(60, 90)), ("pump", Discrete(2))]),
    "choices": MultiDiscrete([2, 3], start=[0, 1]),
    "nested": Tuple([Box(0.1, 0.3, (2,), np.float64), Dict(valves=MultiBinary(2))]),
}
SCHEMA = {
    "observation": ["temp", "demand"],
    "action": {"setpoint": {"low": 60, "high": 90}, "pump": {"labels": ["idle", "run"]}},
    "reward": "-abs(next.temp - 72) - 3 * abs((pump == 'run') - (demand > 0))",
    "episode": "day",
}
TINY = "agent.hidden_sizes=[8] train.batch_size=16"

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_curves")]


class Rig(gymnasium.Env):
    """Insists on actions of its own space."""

    observation_space = Box(-1, 1, (2,))

    def __init__(self, kind):
        self.action_space = SPACES[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32), {}

    def step(self, action):
        assert action in self.action_space, action
        observation, _ = self.reset()
        return observation, float(observation[0]), False, False, {}


gymnasium.register("MixedRig-v0", Rig, max_episode_steps=10)


def rig(kind):
    return f"env.id=MixedRig-v0 +env.kwargs.kind={kind}"


def write_plant(schema=SCHEMA, days=60):
    """The temperature follows the setpoint, and a running pump cools it. The log acts at random."""
    random, rows = np.random.default_rng(0), []
    for day in range(days):
        temp = random.uniform(65, 85)
        for _ in range(40):
            demand, setpoint, runs = random.normal(), random.uniform(60, 90), random.random() < 0.5
            rows.append((day, temp, demand, setpoint, "run" if runs else "idle"))
            temp += 0.5 * (setpoint - temp) - 2 * runs + 0.1 * random.normal()
    pd.DataFrame(rows, columns=["day", "temp", "demand", "setpoint", "pump"]).to_csv("log.csv")
    Path("s.yaml").write_text(yaml.safe_dump(schema, sort_keys=False))
    return "data=log.csv schema=s.yaml"


def actions_in(path):
    steps = concatenate(list(open_source(path).chunks()))
    return steps, {key[1:]: rows for key, rows in steps.items() if key[0] == "action"}


@pytest.mark.parametrize(("kind", "agent"), [("dict", "cql"), ("choices", "iql"), ("nested", "bc")])
def test_from_an_environment_to_an_export(cli, hasty_judging, kind, agent):
    space = SPACES[kind]
    cli.ok(f"collect {rig(kind)} collector.total_frames=600 out=d")
    cli.ok("inspect-buffer d --html d.html")
    line = f"train data=d agent={agent} {TINY} train.eval_episodes=1 train.holdout=0.2"
    cli.ok(f"{line} train.steps=6 out=whole")
    cli.ok(f"{line} train.steps=3 out=r")
    cli.ok("train --resume r train.steps=6")
    policy = rbtool.load_policy("r")
    torch.testing.assert_close(policy.state_dict(), rbtool.load_policy("whole").state_dict())
    assert policy([0.5, 0.5]) in space
    cli.ok("evaluate r --episodes 1")
    assert "Verdict" in cli.ok("evaluate r --data d --method fqe --html r.html").out

    workers = f"env.id={__name__}:MixedRig-v0 collector=sync collector.num_workers=1" * (
        kind == "dict"
    )
    saved = "policy=checkpoint policy.path=r collector.total_frames=20"
    cli.ok(f"collect {rig(kind)} {saved} {workers} out=e")
    steps, taken = actions_in("e")
    chosen = policy(observations := steps["observation",])
    cli.ok("export r r.onnx")
    session = onnxruntime.InferenceSession("r.onnx")
    names = [".".join(("action", *key)) for key in leaf_spaces(space)]
    assert [one.name for one in session.get_outputs()] == [*names, "familiar"]
    exported = session.run(names, {"observation": observations})
    for key, from_onnx in zip(leaf_spaces(space), exported, strict=True):
        np.testing.assert_allclose(taken[key], leaf_value(chosen, key), rtol=1e-5)
        np.testing.assert_allclose(from_onnx, leaf_value(chosen, key), rtol=1e-5)
    if kind == "nested":
        cli.ok("export r r.pt2")
        _, parts = torch.export.load("r.pt2").module()(torch.tensor(observations))
        assert parts["valves"].tolist() == chosen[1]["valves"].tolist()


@pytest.mark.parametrize(("kind", "agent"), [("choices", "cql"), ("dict", "cql"), ("dict", "iql")])
def test_online_training_explores_every_part_and_is_fine_tuned(cli, kind, agent):
    frames = "collector.total_frames=60 train.updates_per_frame=0.1 train.eval_episodes=1"
    cli.ok(
        f"train mode=online {rig(kind)} agent={agent} {TINY} agent.history=2 {frames} "
        "collector.init_random_frames=20 out=r"
    )
    for rows in actions_in("r/replay")[1].values():
        assert np.ptp(rows[20:], axis=0).all()
    cli.ok(f"train mode=finetune init_from=r {frames} --trust out=f")
    assert rbtool.load_policy("f").start()([0.0, 0.0]) in SPACES[kind]


def test_other_agents_refuse_them(cli):
    refusal = cli.refused(f"train {write_plant(days=3)} agent=td3_bc out=r")
    assert "TD3BC cannot act in Dict(setpoint: " in refusal and "Use agent=cql, iql" in refusal


def test_auto_leaves_out_the_agents_that_cannot_act(cli, here):  # noqa: F811
    agents = {
        name: {"agent": name, "updates": 8, "hidden_sizes": [8]} for name in ("iql", "rebrac")
    }
    cli.ok(f"train {plan(**agents)} {write_plant(days=20)} out=r")
    candidates = selection("r")["candidates"]
    assert candidates["rebrac"]["status"] == "left out" and candidates["iql"]["updates"] > 0
    assert rbtool.load_policy("r")([70.0, 0.0]) in SPACES["dict"]


def test_logs_are_merged_with_their_labels_and_read_in_a_policys_order(cli, hasty_judging):
    write_plant(SCHEMA | {"action": ["pump", "setpoint"]}, days=20)
    assert "pump (idle, run)" in cli.ok("inspect-buffer log.csv --schema s.yaml").out
    cli.ok("convert log.csv one --schema s.yaml")
    cli.ok("convert log.csv other --schema s.yaml")
    cli.ok("convert one other d")
    cli.ok("convert d d.parquet")
    assert open_source("d.parquet").metadata.action_labels == {"pump": ["idle", "run"]}
    cli.ok(f"train data=d.parquet agent=bc {TINY} train.steps=2 out=r")
    setpoints = actions_in("d")[1]["setpoint",]
    bounds = Box(setpoints.min(), setpoints.max())
    assert rbtool.load_policy("r").action_space == Dict(pump=Discrete(2), setpoint=bounds)

    swapped = SCHEMA | {"action": {"setpoint": None, "pump": {"labels": ["run", "idle"]}}}
    first, second = (
        rbtool.evaluate("r", data="log.csv", schema=one, method="fqe")
        for one in ("s.yaml", swapped)
    )
    assert first["estimate"] == second["estimate"]


def test_a_memory_and_a_limit_hold_in_python_and_in_an_export(cli, hasty_judging, monkeypatch):
    monkeypatch.setattr("rbtool.agents.model_based.CLONING_STEPS", 50)
    action = SCHEMA["action"] | {"setpoint": {"low": 60, "high": 90, "max_change": 2}}
    reward = "-abs(next.temp - 72) - (pump != prev.pump)"
    data = write_plant(SCHEMA | {"action": action, "reward": reward}, days=20)
    brief = "agent.simulator_updates=500 agent.run_steps=4 train.steps=2"
    cli.ok(f"train {data} agent=model_based agent.history=2 {TINY} {brief} out=r")
    policy = rbtool.load_policy("r")
    assert policy.max_change == [2, None]
    act = policy.start(action={"setpoint": 60, "pump": 0})
    assert [act([75.0, 1.0])["setpoint"].item() for _ in range(2)] == pytest.approx([62, 64], 1e-4)

    assert "Verdict" in cli.ok("evaluate r --data log.csv --method model").out
    log = LoggedSteps([open_source("log.csv", "s.yaml")], policy.signature, gamma=0.9)
    assert simulated_formula(reward, log), "The formula does not give the logged rewards."
    summary = cli.ok("export r r.onnx").out
    assert all(one in summary for one in ("pump (idle, run)", "setpoint: 2", "2 steps; pass zeros"))
    session, act = onnxruntime.InferenceSession("r.onnx"), policy.start()
    described = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert described["action_names"] == ["setpoint", "pump"]
    assert described["action_labels"] == {"pump": ["idle", "run"]}
    assert described["action_high"] == {"setpoint": [90]}
    memory = np.zeros((1, *described["inputs"]["memory"]["shape"]), np.float32)
    for seen in np.float32([[[70, 1]], [[85, -1]], [[65, 0]]]):
        setpoint, pump, _, memory = session.run(None, {"observation": seen, "memory": memory})
        own = act(seen)
        assert (setpoint.item(), pump) == (pytest.approx(own["setpoint"].item()), own["pump"])


def test_the_model_based_agent_learns_the_plant_and_the_judge_sees_it(cli, monkeypatch):
    monkeypatch.setattr("rbtool.evaluation.judge.model_based.STAGES", (200, 200, 400))
    data = write_plant(SCHEMA | {"effects": {"pump=run": {"temp": "down"}}})
    brief = "agent.simulator_updates=500 agent.run_steps=16 agent.gamma=0.8 train.steps=40"
    cli.ok(f"train {data} agent=model_based agent.hidden_sizes=[32,32] {brief} out=r")
    action = rbtool.load_policy("r")([[72, -1], [72, 1], [76, -1], [76, 1]])
    assert action["pump"].tolist() == [0, 1, 0, 1]
    assert action["setpoint"].ravel().tolist() == pytest.approx([72, 76, 68, 72], abs=2)

    printed = " ".join(cli.ok("evaluate r --data log.csv --html r.html").out.split())
    assert "the policy is better" in printed
    assert "Choosing pump=run lowers temp" in printed and "More setpoint raises temp" in printed
    page = Path("r.html").read_text()
    assert "Switches in 100 steps" in page and "Largest move" in page
