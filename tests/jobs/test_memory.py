"""`agent.history`, `max_change` and `familiar`, from a log through every command."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

import rbtool
from rbtool.analysis.checks.actions import max_changes
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.logs.schema import Schema, load_schema
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.policy_file import save_policy
from rbtool.models.structure import Structure
from rbtool.models.system import Memory
from rbtool.sources import open_source
from rbtool.training.buffers import TrainingBuffer
from rbtool.training.history import needed_history
from scripts.proving_ground import families, trial
from tests.agents.support import LINE, UNIT, make_task
from tests.evaluation.support import GAMMA, drift_log
from tests.jobs.support import SMALL, collected, weights

pytestmark = pytest.mark.usefixtures("no_curves")
TINY = "agent.hidden_sizes=[8] train.batch_size=16"
SCHEMA = """
observation: [temp]
action: {heat: {low: 0, high: 100, max_change: 2}}
reward: -abs(next.temp - 25)
"""


def random_policy(observations, actions, history=3, max_change=None):
    task = make_task(observations, actions, max_change=max_change)
    policy = rbtool.Policy.for_task(task, [8], history).requires_grad_(False)
    if history:
        policy.encoder.action_mean.fill_(0.25)
    return policy


def write_log(rows=700, step=2):
    random, temps, heats = np.random.default_rng(0), [20.0], [30.0]
    for _ in range(rows - 1):
        temps.append(0.8 * temps[-1] + 2 + 0.06 * heats[-1] + random.normal(0, 0.05))
        heats.append(np.clip(heats[-1] + random.uniform(-step, step), 10, 70))
    times = pd.date_range("2024-01-01", periods=rows, freq="30s")
    log = pd.DataFrame({"time": times, "temp": temps, "heat": heats})
    log.to_csv("log.csv", index=False)
    Path("schema.yaml").write_text(SCHEMA)
    return log


@pytest.fixture
def hasty_practice(monkeypatch):
    monkeypatch.setattr("rbtool.agents.model_based.CLONING_STEPS", 20)
    monkeypatch.setattr("rbtool.agents.practice.STAGES", (10, 10))
    monkeypatch.setattr("rbtool.models.bootstrap._POOL_ROWS", 1 << 14)


@pytest.mark.parametrize("n_step", [None, 2])
@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_training_collecting_simulating_and_acting_see_the_same(env, n_step):
    made = gymnasium.make(env)
    policy = random_policy(made.observation_space, made.action_space)
    signature, encoder, seen = policy.signature, policy.encoder, []
    hook = encoder.register_forward_hook(lambda _, leaves, features: seen.append(features))
    options = {"needs": (), "return_gamma": 0, "frame_stack": 3, "past_actions": 3}
    buffer = TrainingBuffer(storage=rbtool.LazyTensorStorage(), n_step=n_step, **options)
    noise = rbtool.EpsilonGreedy(0.5)
    sizes = {"frames_per_batch": 20, "total_frames": 20, "max_frames_per_traj": 5, "num_envs": 2}
    list(rbtool.Collector(env, policy, replay_buffer=buffer, exploration=noise, seed=0, **sizes))
    collecting, steps, rows = torch.cat(seen), buffer[:], np.arange(20)

    seen.clear()
    for first in (0, 10):
        act, applied = policy.start(), None
        for pair in steps[first : first + 10].split(2):
            act(pair["observation"], applied=applied)
            applied = pair["action"]
    hook.remove()
    torch.testing.assert_close(torch.cat(seen), collecting)

    log = LoggedSteps([open_source(torch.cat([steps, renumbered(steps)]))], signature, gamma=0.9)
    leaves = log.observed(signature, rows)
    torch.testing.assert_close(encoder(leaves), collecting)
    successors = encoder(log.observed(signature, rows, successors=True))
    simulated = signature.leaves_after(leaves, steps["action"], steps["next", "observation"])
    torch.testing.assert_close(encoder(simulated), successors)
    torch.testing.assert_close(successors[:8], collecting[2:10])

    batch = buffer.sample(200)
    last = batch["index"] + (2 * (batch["next", "steps"].view(-1) - 1) if n_step else 0)
    torch.testing.assert_close(encoder(signature.leaves_in(batch)), collecting[batch["index"]])
    torch.testing.assert_close(encoder(signature.leaves_in(batch, ("next",))), successors[last])


def renumbered(steps):
    """Return a copy with other episode ids, since a simulator needs more than so few steps."""
    other = steps.clone()
    other["collector", "traj_ids"] += 100
    return other


@pytest.mark.parametrize(
    "keys",
    [
        "agent=bc",
        "agent=cql train.holdout=0.2 buffer.n_step=2",
        "agent=calql",
        "agent=iql sampler=slice sampler.slice_len=4",
        "agent=awac",
        "agent=edac",
        "agent=td3_bc sampler=prioritized",
        "agent=rebrac sampler=without_replacement",
        "agent=model_based agent.run_steps=4",
    ],
)
def test_each_offline_agent_remembers_keeps_the_limit_and_resumes(cli, keys, hasty_practice):
    write_log()
    line = f"train data=log.csv schema=schema.yaml {keys} {TINY} agent.history=3"
    cli.ok(f"{line} train.steps=3 out=whole")
    cli.ok(f"{line} train.steps=1 out=part")
    cli.ok("train --resume part train.steps=3")
    torch.testing.assert_close(weights("part"), weights("whole"))
    policy = rbtool.load_policy("whole")
    assert policy.encoder.change_scale[:2].max() < 0.5
    act = policy.start(action={"heat": 0})
    assert 1.9 < act({"temp": 20}).item() <= 2


def test_a_frame_stack_can_keep_a_limit_too(cli, hasty_practice):
    write_log()
    line = f"train data=log.csv schema=schema.yaml agent=model_based agent.run_steps=4 {TINY}"
    cli.ok(f"{line} buffer.frame_stack=2 train.steps=1 out=r")
    assert 1.9 < rbtool.load_policy("r").start(action=0)([20]).item() <= 2


def test_a_clone_learns_a_controller_that_needs_its_past(cli):
    temps = np.sin(np.arange(3000) / 40) + 0.5 * np.sin(np.arange(3000) / 17)
    heats = 15 * np.diff(temps, prepend=temps[0]) + np.random.default_rng(0).normal(0, 0.2, 3000)
    log = pd.DataFrame({"temp": temps, "action": heats.clip(-1, 1), "reward": temps})
    keys = {"agent.history": 2, "agent.hidden_sizes": [16], "train.steps": 300}
    act = rbtool.train("agent=bc", keys, data=log, out="r").policy.start()
    actions = np.ravel([act([temp]) for temp in temps[:300]])
    assert np.abs(actions[1:] - 15 * np.diff(temps[:300])).mean() < 0.06


@pytest.mark.parametrize("keys", ["env=cartpole agent=dqn", "env=pendulum agent=sac"])
def test_an_online_agent_has_a_history_through_every_command(cli, keys):
    frames = "collector.init_random_frames=100 collector.total_frames=120"
    short = "+env.kwargs.max_episode_steps=15"
    cli.ok(f"train mode=online {keys} {SMALL} {frames} {short} agent.history=2 out=r")
    cli.ok("train --resume r collector.total_frames=140")
    assert "agent.history" in cli.refused("train --resume r agent.history=3")
    cli.ok("train mode=online init_from=r collector.total_frames=20 train.eval_every=0 out=later")
    assert "history" in cli.refused("train mode=online init_from=r agent.history=3 out=other")
    policy = rbtool.load_policy("later")
    assert (policy.history, policy.metadata["logged_ranges"]) == (2, None)
    assert policy.encoder.change_scale.min() < 1

    cli.ok("collect env=auto policy=checkpoint policy.path=later collector.total_frames=8 out=d")
    act, steps = policy.start(), rbtool.load_dataset("d")[:]
    torch.testing.assert_close(torch.stack(list(map(act, steps["observation"]))), steps["action"])

    env = gymnasium.make(policy.metadata["env"]["id"], max_episode_steps=15)
    act, observation, ends, total = policy.start(), env.reset(seed=0)[0], [False], 0
    while not any(ends):
        observation, reward, *ends, _ = env.step(act(observation))
        total += reward
    assert cli.json("evaluate later --episodes 1")["return"]["mean"] == pytest.approx(total)


@pytest.mark.parametrize(
    "keys",
    [
        "policy.noise=0.5",
        "policy.noise=0.5 env.num_envs=2",
        pytest.param("collector=sync collector.num_workers=1", marks=pytest.mark.slow),
    ],
)
def test_collecting_keeps_the_limit_even_with_noise(cli, keys):
    env = gymnasium.make("Pendulum-v1")
    save_policy(random_policy(env.observation_space, env.action_space, 2, [0.01]), "p", {})
    line = "collect env=pendulum policy=checkpoint policy.path=p collector.total_frames=100"
    cli.ok(f"{line} {keys} out=d")
    steps = rbtool.load_dataset("d")[:]
    actions = steps["action"][steps["collector", "traj_ids"] == 0]
    assert 0.009 < actions.diff(dim=0).abs().max() <= 0.01


def test_a_later_run_keeps_the_limit_and_the_ranges(cli):
    collected("env=pendulum collector.total_frames=400")
    Path("schema.yaml").write_text("action: {max_change: 0.1}")
    cli.ok(
        f"train data=d schema=schema.yaml agent=cql {TINY} train.steps=1 train.eval_every=0 out=r"
    )
    cli.ok("train mode=online init_from=r collector.total_frames=30 train.eval_every=0 out=later")
    policy = rbtool.load_policy("later")
    assert policy.max_change == [0.1]
    assert policy.familiar([[1, 0, 0], [1, 0, 20]]).tolist() == [True, False]
    assert rbtool.load_dataset("later/replay")["action"].diff(dim=0).abs().max() <= 0.1


def test_a_history_beside_a_frame_stack_is_refused(cli):
    write_log(50)
    for keys in ("agent.history=2", "agent=auto agent.candidates.iql.history=2"):
        assert "Keep one" in cli.refused(f"train data=log.csv {keys} buffer.frame_stack=2")


def test_stray_cells_are_not_covered_and_the_period_is_known(cli):
    log = write_log()
    log.assign(temp=log["temp"].mask(log.index == 50, -9999)).to_csv("log.csv", index=False)
    cli.ok(f"train data=log.csv schema=schema.yaml agent=bc {TINY} train.steps=1 out=r")
    policy = rbtool.load_policy("r")
    assert policy.familiar(log).all()
    assert not policy.familiar({"temp": [-9999, log["temp"].min() - 2]}).any()
    assert policy.metadata["sample_period"] == 30


@pytest.mark.parametrize(
    ("action", "names", "expected"),
    [
        ({"max_change": 2}, None, [2, 2, 2]),
        ({"max_change": [1, 2, 3]}, None, [1, 2, 3]),
        ({"fan": None, "valve*": {"max_change": 2}}, ["valve 1", "valve 2", "Fan"], [2, 2, None]),
        ({"u": {"max_change": [1, 2]}, "v": None}, ["u[0]", "u[1]", "v"], [1, 2, None]),
        ({"a": None, "b": {"max_change": 2}, "c": None}, None, [None, 2, None]),
        ({"low": 0, "high": 1}, None, None),
    ],
)
def test_each_value_gets_its_own_max_change(action, names, expected):
    assert max_changes(load_schema({"action": action}), names, 3) == expected


@pytest.mark.parametrize(("step", "is_found"), [(2, False), (3, True)])
def test_inspection_finds_a_log_that_breaks_max_change(cli, step, is_found):
    write_log(100, step)
    problems = cli.json("inspect-buffer log.csv --schema schema.yaml")["problems"]
    assert ("fast_actions" in {one["kind"] for one in problems}) == is_found


# The judge


@pytest.mark.parametrize("method", ["fqe", pytest.param("model", marks=pytest.mark.slow)])
def test_unlike_memories_are_judged_together(method, tmp_path, hasty_judging):
    memories = [(None, None), (3, None), (1, [0.1]), (None, [0.1])]
    files = [tmp_path / str(number) for number in range(len(memories))]
    for file, memory in zip(files, memories, strict=True):
        save_policy(random_policy(LINE, UNIT, *memory), file, {"gamma": GAMMA})
    page = tmp_path / "page.html" if method == "model" else None
    report = rbtool.evaluate(files, data=drift_log(episodes=30), method=method, html=page)
    assert [one["estimate"]["method"] for one in report["runs"]] == [method] * 4
    assert len({one["estimate"]["value"] for one in report["runs"]}) == 4


def test_a_table_values_a_policy_by_its_own_last_action(tmp_path):
    """A switch pays 1 for each change, which only a policy with a memory can make every time."""
    actions = np.random.default_rng(0).integers(2, size=(100, 10))
    rewards = np.diff(actions, prepend=0).astype(bool).astype(float)
    columns = {"episode": np.arange(1000) // 10, "state": 0, "action": actions.ravel()}
    log = pd.DataFrame(columns | {"reward": rewards.ravel()})
    flipping = rbtool.Policy(LINE, spaces.Discrete(2), [1], history=1)
    hidden = torch.tensor([[0.0, 0, 1]]), torch.zeros(1)
    flipping.load_layers([hidden, (torch.tensor([[2.0], [0]]), torch.tensor([0.0, 1]))])
    save_policy(flipping, tmp_path / "flipping", {})
    save_policy(rbtool.Policy(LINE, spaces.Discrete(2), [1]), tmp_path / "still", {})
    files = tmp_path / "flipping", tmp_path / "still"
    report = rbtool.evaluate(files, data=log, gamma=0.5, method="dr")
    assert report["runs"][0]["estimate"]["value"] == pytest.approx(2)


@pytest.mark.slow
def test_the_judge_runs_a_policy_with_its_limit_in_the_loop(tmp_path, hasty_judging):
    """Both push against the position, but one is held to the random action before its start."""
    for name, limit in {"free": None, "held": [0.001]}.items():
        policy = rbtool.Policy(LINE, UNIT, [1], max_change=limit)
        hidden = torch.ones(1, 1), torch.tensor([20.0])
        policy.load_layers([hidden, (torch.tensor([[-1.5]]), torch.tensor([30.0]))])
        save_policy(policy, tmp_path / name, {"gamma": GAMMA})
    files, log = [tmp_path / "free", tmp_path / "held"], drift_log(episodes=30)
    report = rbtool.evaluate(files, data=log, method="model", starts="all")
    free, held = (one["estimate"]["improvement"]["value"] for one in report["runs"])
    assert held < 0 < free


def write_delayed_log(delay, rows=3000):
    """Random heat shows in the temperature so many steps late."""
    random, temps = np.random.default_rng(0), [20.0]
    heats = random.uniform(0, 100, rows)
    for late in np.roll(heats, delay)[:-1]:
        temps.append(0.8 * temps[-1] + 2 + 0.06 * late + random.normal(0, 0.05))
    pd.DataFrame({"temp": temps, "heat": heats}).to_csv("log.csv", index=False)
    Path("schema.yaml").write_text(SCHEMA.replace(", max_change: 2", ""))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("delay", "keys", "expected"),
    [
        (4, "", {"clone": 5, "iql": 5, "rebrac": None}),
        (0, "", {"clone": None, "iql": None}),
        (4, "agent.history=null", {"clone": None, "iql": None}),
        (4, "agent.history=2", {"clone": 2, "rebrac": 2}),
        (4, "buffer.frame_stack=2", {"clone": None, "iql": None}),
    ],
)
def test_auto_finds_the_history_that_covers_a_dead_time(cli, monkeypatch, delay, keys, expected):
    def interrupted(*_):
        raise KeyboardInterrupt

    write_delayed_log(delay)
    monkeypatch.setattr("rbtool.jobs.auto.JobPool", interrupted)
    cli.run(f"train agent=auto data=log.csv schema=schema.yaml {keys} out=r")
    monkeypatch.delattr("rbtool.jobs.auto.needed_history")  # A resumed run keeps what it found.
    Path("r/selection.json").unlink()
    cli.run("train --resume r")
    records = json.loads(Path("r/selection.json").read_text())["candidates"]
    assert {one["name"]: one["history"] for one in records if one["name"] in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "clone_remembers"), [("slow_hidden_cause", False), ("pi_controller", True)]
)
def test_the_clone_has_no_history_under_a_hidden_cause(cli, monkeypatch, family, clone_remembers):
    def interrupted(*_):
        raise KeyboardInterrupt

    trial.write_log(families.draw(family, seed=0), Path())
    monkeypatch.setattr("rbtool.jobs.auto.JobPool", interrupted)
    monkeypatch.setattr("rbtool.jobs.auto.needed_history", lambda *_: 4)
    cli.run("train agent=auto data=log.csv schema=schema.yaml out=r")
    clone, model_based, *_ = json.loads(Path("r/selection.json").read_text())["candidates"]
    assert (clone["history"], model_based["history"]) == (4 if clone_remembers else None, 4)


@pytest.mark.slow
def test_a_system_without_noise_gets_no_more_history_than_shows_its_state(monkeypatch):
    random, rows = np.random.default_rng(0), []
    angle = speed = 0.0
    for push in random.uniform(-1, 1, 3000):  # A swing, whose speed is not measured
        rows.append((angle, push, -abs(angle)))
        speed += 0.1 * push - 0.1 * angle - 0.1 * speed
        angle += speed
    log = open_source(pd.DataFrame(rows, columns=["obs", "action", "reward"]), None)
    policy = random_policy(spaces.Box(-9, 9, (1,)), spaces.Box(-1, 1, (1,)), history=None)
    too_long = Structure(Memory(12, (4, 16)))
    monkeypatch.setattr("rbtool.models.simulator.find_structure", lambda *_: too_long)
    assert needed_history(JudgedSteps([log], policy.signature, gamma=0.9), policy, Schema()) == 2


@pytest.mark.slow
def test_the_candidates_of_auto_differ_in_history(cli):
    write_log(450)
    others = ("model_based", "rebrac", "td3_bc_bold", "cql", "cql_bold")
    keys = " ".join(f"agent.candidates.{name}=null" for name in others)
    keys += " agent.candidates.clone.updates=4 agent.candidates.iql.updates=4 agent.gamma=0.5"
    line = f"train agent=auto data=log.csv schema=schema.yaml {keys}"
    cli.ok(f"{line} agent.history=2 agent.candidates.iql.history=4 out=r")
    clone, iql = (rbtool.load_policy(f"r/candidates/{name}") for name in ("clone", "iql"))
    assert (clone.history, iql.history, iql.max_change) == (2, 4, [2])
    selection = json.loads(Path("r/selection.json").read_text())
    assert all(one["improvement"] for one in selection["candidates"])
    assert selection["estimate"] is not None
    kept = rbtool.load_policy("r")
    assert kept.history == kept.metadata["history"] == {"clone": 2, "iql": 4}[selection["winner"]]
