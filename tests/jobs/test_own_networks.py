"""Training an agent whose policy is a plain torch module, and all that is then done with it."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
import yaml
from torch import nn

import rbtool
from rbtool.errors import InputError
from rbtool.training.checkpoint import Checkpoint
from tests.evaluation.support import drift_log
from tests.helpers import ROOT
from tests.jobs.test_auto import decisions
from tests.own_networks import Function, Tally, branching, tallies

pytestmark = pytest.mark.slow
QUICK = {"train.batch_size": 16, "train.eval_episodes": 1}


class Cloning:
    needs = ()

    def __init__(self, task, lr: float = 0.01):
        encoder, scaler = task.observation_encoder(), task.action_scaler()
        hidden = nn.Linear(encoder.size, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.ReLU()
        self.policy = nn.Sequential(encoder, *hidden, nn.Linear(8, scaler.size), nn.Tanh(), scaler)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), lr)
        self.updates = 0

    def update(self, batch):
        assert self.policy.training
        loss = (self.policy(batch["observation"]) - batch["action"]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.updates += 1
        return {"loss": loss.detach(), "updates": self.updates}


def test_a_sequential_trains_resumes_evaluates_collects_and_exports(tmp_path):
    data = rbtool.collect({"collector.total_frames": 600}, env="pendulum", out=tmp_path / "data")
    keys = QUICK | {"train.holdout": 0.3, "train.log_every": 1}
    common = {"agent": Cloning, "data": data.out}
    whole = rbtool.train(keys, "train.steps=6", "train.eval_every=0", out=tmp_path / "a", **common)
    rbtool.train(keys, "train.steps=3", out=tmp_path / "b", **common)
    resumed = rbtool.train("train.steps=6", resume=tmp_path / "b", agent=Cloning)
    # Neither the evaluations nor the pause have changed what dropout drew.
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict())
    assert resumed.metrics["updates"] == 6 and 0 < resumed.metrics["holdout_action_gap"] < 1

    loaded, observations = rbtool.load_policy(resumed), np.float32([[1, 0, 0.5], [0, 1, -3]])
    assert isinstance(loaded, rbtool.Policy)
    assert loaded(observations) == pytest.approx(whole.policy(observations), abs=1e-5)
    assert loaded.familiar([[1, 0, 0], [9, 0, 0]]).tolist() == [True, False]
    assert rbtool.evaluate(resumed, episodes=1)["return"]["mean"] < 0
    more = rbtool.collect(
        "collector.total_frames=5", env="auto", policy=resumed, out=tmp_path / "more"
    )
    steps = rbtool.ReplayBuffer.load(more.out)[:]
    torch.testing.assert_close(steps["action"], loaded(steps["observation"]))
    program = torch.export.load(rbtool.export(resumed, tmp_path / "p.pt2")["path"]).module()
    assert program(torch.tensor(observations)).numpy() == pytest.approx(loaded(observations))


class Clock(nn.Module):
    """Counts the steps of its episode, and scores action 1 on every third if it is `odd`."""

    memory_size = 1

    def __init__(self, task):
        super().__init__()
        self.encoder = task.observation_encoder()
        self.odd = nn.Parameter(torch.zeros(()))

    def forward(self, observation, memory):
        is_third = (memory % 3 == 2) * self.odd
        return torch.cat([0.5 + 0 * self.encoder(observation)[:, :1], is_third], dim=1), memory + 1


class Switching(nn.Module):
    """An agent that is a module itself, and whose first update changes how its policy acts."""

    needs = ("reward", "sequences")

    def __init__(self, task):
        super().__init__()
        self.policy = Clock(task)
        self.targets = [copy.deepcopy(self.policy)]
        self.optimizer = torch.optim.SGD(self.policy.parameters(), 0.1)

    def explorer(self):
        return self.policy

    def update(self, batch):
        nn.init.ones_(self.policy.odd)
        return {"spread": self.targets[0].encoder(batch["observation"]).std()}


@pytest.mark.parametrize("collector", [[], ["collector=sync", "collector.num_workers=1"]])
def test_a_recurrent_policy_collects_online_with_its_latest_weights(collector, tmp_path):
    keys = {"collector.total_frames": 400, "collector.init_random_frames": 200}
    quiet = {"_target_": "rbtool.EpsilonGreedy", "eps_init": 0.0}
    keys |= {"collector.frames_per_batch": 20, "collector.exploration": quiet}
    run = rbtool.train(
        collector, QUICK | keys, mode="online", env="cartpole", agent=Switching, out=tmp_path / "r"
    )
    steps = rbtool.ReplayBuffer.load(run.out / "replay")[:]
    ids = steps["collector", "traj_ids"]
    position = torch.tensor([(ids[:row] == ids[row]).sum() for row in range(400)])
    assert steps["action"][300:].tolist() == (position[300:] % 3 == 2).tolist()
    assert 0.7 < run.metrics["spread"] < 2  # The target's scaling was measured too.
    assert {"optimizer", "targets"} <= Checkpoint.load(run.out).state["agent"].keys()


class Fixed:
    needs = ()

    def __init__(self, task, network):
        self.policy = network

    def update(self, batch):
        return {}


def test_held_out_scores_replay_each_episode_from_its_start(tmp_path):
    log = drift_log(episodes=10, length=6)
    log["observation"] /= 10
    log["next"]["observation"] /= 10
    for rows in np.split(np.arange(60), 10):
        for row in rows:
            steps = log["observation"], log["action"], log["next"]["reward"]
            log["action"][row] = tallies(*(one[rows[0] : row + 1, 0] for one in steps))[-1]
    agent, schema = {"_target_": Fixed, "network": Tally()}, {"action": {"low": -1, "high": 1}}
    keys = {"train.steps": 1, "train.holdout": 0.3}
    run = rbtool.train(keys, agent=agent, data=log, schema=schema, out=tmp_path / "r")
    assert run.metrics["holdout_action_gap"] == pytest.approx(0, abs=1e-6)


class Untraceable(Fixed):
    def __init__(self, task):
        self.policy = branching()


def test_a_network_that_branches_trains_and_then_needs_trust(cli, caplog):
    cli.ok("collect env=cartpole collector.total_frames=100 out=d")
    run = rbtool.train(QUICK, "train.steps=1", agent=Untraceable, data="d", out="r")
    assert "cannot be traced" in caplog.text and run.final_return > 100
    rbtool.train("train.steps=2", resume="r", agent=Untraceable)
    assert "pass --trust" in cli.refused("evaluate r")
    assert cli.json("evaluate r --trust --episodes 1")["return"]["mean"] > 100
    assert "cannot be exported, since its network cannot be traced" in cli.refused("export r p.pt2")
    collect = "collect policy=checkpoint policy.path=r collector.total_frames=50 out=e"
    assert "trust" in cli.refused(collect)
    cli.ok(f"{collect} policy.trust=true")


@pytest.mark.parametrize(
    ("network", "offset", "message"),
    [
        (lambda x: x, 0, "is not an agent"),
        (nn.Linear(1, 2), 0, "must return the amounts"),
        (Function(torch.tanh), 1e9, "varies too little for its size"),
    ],
)
def test_a_policy_that_cannot_work_is_refused_before_training(network, offset, message, tmp_path):
    log = drift_log(episodes=5)
    for steps in (log, log["next"]):
        steps["observation"] = steps["observation"].astype(np.float64) + offset
    with pytest.raises(InputError, match=message):
        rbtool.train(agent={"_target_": Fixed, "network": network}, data=log, out=tmp_path / "r")
    assert not (tmp_path / "r" / "run.json").exists()


class Following(nn.Module):
    """Chooses the action that its observation names, and counts its episode's steps."""

    memory_size = 1

    def forward(self, observation, memory):
        return torch.cat([0.5 - observation, observation - 0.5], dim=1), memory + 1


@pytest.mark.parametrize(
    "network", [Following(), Function(lambda x: torch.eye(2)[[int(row > 0.5) for row in x]])]
)
def test_a_module_wins_as_a_candidate_traced_or_not(network, cli, monkeypatch):
    monkeypatch.setattr("rbtool.jobs.auto.usable_cores", lambda: 1)
    others = set(yaml.safe_load((ROOT / "conf/agent/auto.yaml").read_text())["candidates"])
    keys = {f"agent.candidates.{name}": None for name in others - {"clone"}}
    keys["agent.candidates.clone.updates"] = 2
    keys["+agent.candidates.mine"] = {"agent": partial(Fixed, network=network), "updates": 2}
    schema = {"observation": ["state"], "action": "choice", "reward": "reward"}
    run = rbtool.train(keys, agent="auto", data=decisions(), schema=schema, out="r")
    assert run.selection["winner"] == "mine"
    act = rbtool.load_policy("r", trust=not isinstance(network, Following)).start()
    assert act([[0.0], [1.0]]).tolist() == [0, 1]


class Drifting:
    """Its weight adds up its rate times a draw from each global generator."""

    needs = ()

    def __init__(self, problem, lr: float = 1.0):
        self.policy = nn.Linear(3, 1)
        self.optimizer = torch.optim.SGD(self.policy.parameters(), lr)

    def update(self, batch):
        assert batch["observation"].dtype == batch["next", "observation"].dtype == torch.float32
        self.optimizer.zero_grad()
        loss = self.policy.bias * np.random.rand()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss, "rate": self.optimizer.param_groups[0]["lr"]}


def test_a_run_goes_on_with_numpys_stream_and_with_a_new_rate(tmp_path):
    def wide_pendulum():
        env, space = gymnasium.make("Pendulum-v1"), gymnasium.spaces.Box(-8, 8, (3,), np.float64)
        return gymnasium.wrappers.TransformObservation(env, np.float64, space)

    data = rbtool.collect("collector.total_frames=50", env=wide_pendulum, out=tmp_path / "data")
    keys = QUICK | {"train.log_every": 1, "agent": Drifting, "data": data.out, "env": "none"}
    whole = rbtool.train(keys, "train.steps=4", out=tmp_path / "a")
    rbtool.train(keys, "train.steps=2", out=tmp_path / "b")
    resumed = rbtool.train("train.steps=4", resume=tmp_path / "b", agent=Drifting)
    assert resumed.metrics["loss"] == whole.metrics["loss"]
    slower = rbtool.train("train.steps=5", "agent.lr=0.25", resume=resumed, agent=Drifting)
    assert slower.metrics["rate"] == 0.25


def test_needs_that_come_too_late_are_refused(tmp_path):
    class Late(Cloning):
        def __init__(self, task):
            super().__init__(task)
            self.needs = "sequences"

    data = rbtool.collect("collector.total_frames=50", env="pendulum", out=tmp_path / "data")
    with pytest.raises(InputError, match="Late shows its `needs` only once it is made"):
        rbtool.train(QUICK, agent=Late, data=data.out, out=tmp_path / "run")


def test_an_explorer_that_would_not_explore_as_meant_is_warned_of(tmp_path, caplog):
    class Decaying:
        def __init__(self, task):
            self.policy = nn.Linear(3, 1)
            self.noisy = nn.Sequential(nn.Dropout(), self.policy)
            self.noisy.epsilon = 1.0

        def explorer(self):
            return self.noisy

        def update(self, batch):
            self.noisy.epsilon *= 0.5
            return {}

    frames = {"total_frames": 50, "init_random_frames": 20, "frames_per_batch": 10}
    keys = QUICK | {f"collector.{name}": value for name, value in frames.items()}
    rbtool.train(keys, mode="online", agent=Decaying, env="pendulum", out=tmp_path / "run")
    assert caplog.text.count("Sequential draws random numbers only in training mode") == 1
    assert caplog.text.count("Sequential.epsilon has changed") == 1
