"""The commands on a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from gymnasium import spaces

import rbtool
from rbtool.training.checkpoint import Checkpoint
from tests.helpers import child_environment
from tests.jobs.support import SMALL, metrics, weights
from tests.jobs.test_auto import LEARNER, log, plan, selection

pytestmark = pytest.mark.gpu

CUDA = f"device=cuda {SMALL}"
PACE = "collector.frames_per_batch=10 train.updates_per_frame=1"
AGENTS = [
    *((agent, "continuous") for agent in ("cql", "calql", "iql", "td3_bc", "rebrac", "sac", "bc")),
    *((agent, "continuous") for agent in ("awac", "edac")),
    *((agent, "discrete") for agent in ("cql", "iql", "awac", "sac", "dqn", "bc")),
]
ENVS = {
    ("vector", "continuous"): "env=pendulum",
    ("vector", "discrete"): "env=cartpole",
    ("image", "continuous"): "env.id=Screen-v0",
    ("image", "discrete"): "env.id=Screen-v0 env.kwargs.discrete=true",
}

PLANT = {
    "observation": ["temp", "mode"],
    "action": {"setpoint": {"low": 60, "high": 90, "max_change": 4}},
    "reward": "-abs(next.temp - 72)",
    "episode": "day",
}
PUMP = {"pump": {"labels": ["idle", "run"]}}


class Screen(gymnasium.Env):
    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def __init__(self, discrete=False):
        self.action_space = spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._picture(), {}

    def step(self, action):
        return self._picture(), float(np.sum(action)), False, False, {}

    def _picture(self):
        return self.np_random.integers(256, size=(16, 16, 3), dtype=np.uint8)


if "Screen-v0" not in gymnasium.registry:
    gymnasium.register("Screen-v0", Screen, max_episode_steps=9)


class Impatient(rbtool.CQL):
    cuda_graphs = True

    def penalty(self, batch, values):
        return values.data * batch.reward.mean().item()


class Cloning:
    def __init__(self, task):
        self.policy = rbtool.Policy.for_task(task, hidden_sizes=[8])
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.01)

    def update(self, batch):
        loss = (self.policy.outputs(batch["observation"]) - batch["action"]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.detach(), "on_gpu": batch["action"].is_cuda}


@pytest.fixture
def data(cli):
    cli.ok("collect env=pendulum collector.total_frames=610 out=d")


def plant(has_pump):
    """Write a log with a column of words, in which the temperature follows a wandering setpoint."""
    random, rows = np.random.default_rng(0), []
    for day in range(30):
        temp, setpoint = random.uniform(65, 85, 2)
        for _ in range(40):
            setpoint = np.clip(setpoint + random.uniform(-3, 3), 60, 90)
            mode, pump = random.choice(["day", "night"]), random.choice(["idle", "run"])
            rows.append((day, temp, mode, setpoint, pump))
            temp += 0.5 * (setpoint - temp) - (pump == "run") + (mode == "day")
    pd.DataFrame(rows, columns=["day", "temp", "mode", "setpoint", "pump"]).to_csv("log.csv")
    action = PLANT["action"] | (PUMP if has_pump else {})
    Path("s.yaml").write_text(yaml.safe_dump(PLANT | {"action": action}, sort_keys=False))
    return "data=log.csv schema=s.yaml"


def facts(run):
    return json.loads(Path(run, "run.json").read_text())


@pytest.mark.parametrize(("agent", "actions"), AGENTS)
@pytest.mark.parametrize(
    ("observations", "precision", "options"),
    [
        ("vector", "float32", ""),
        ("vector", "bfloat16", "device.storage=cuda sampler=prioritized buffer.n_step=3"),
        ("image", "float32", "device.storage=cuda buffer.frame_stack=2"),
        ("image", "bfloat16", "sampler=prioritized buffer.n_step=2"),
    ],
)
def test_every_agent_trains_in_every_mode(cli, agent, actions, observations, precision, options):
    env = ENVS[observations, actions]
    if agent == "bc":  # It has neither TD errors nor a discount.
        options = " ".join(o for o in options.split() if "sampler" not in o and "n_step" not in o)
    line = f"train {CUDA} agent={agent} train.precision={precision} {options} train.steps=20"
    line += " train.eval_every=20"
    cli.ok(f"collect {env} collector.total_frames=100 out=d")
    runs = {"offline": "data=d"}
    if agent != "bc":
        runs["online"] = f"mode=online {env} {PACE} collector.init_random_frames=20"
        runs["tuned"] = f"mode=finetune init_from=offline {PACE}"
    for run, mode in runs.items():
        cli.ok(f"{line} {mode} out={run}")
        assert (facts(run)["device"], facts(run)["precision"]) == ("cuda", precision)
        assert np.isfinite([float(value) for value in metrics(run)[-1].values()]).all()
        assert cli.json(f"evaluate {run} --episodes 1")["return"]["mean"] is not None


@pytest.mark.parametrize(
    "options",
    [
        "train.precision=bfloat16",
        "agent.history=3 buffer.n_step=2 device.storage=cuda",
        "agent=calql sampler=prioritized device.storage=cuda",
        "agent.lagrange_threshold=1 agent.bc_warmup_steps=16",
        "agent=iql agent.actor_decay_steps=30 sampler=without_replacement",
        "agent=rebrac buffer.n_step=2 sampler=prioritized_slice device.storage=cuda",
        "agent=td3_bc sampler=slice_without_replacement buffer.frame_stack=2",
        "agent=sac data=[d,d] buffer.prefetch=2 device.storage=cuda",
        "agent=sac data=[d,d] storage=memmap sampler=prioritized",
    ],
)
def test_a_resumed_run_gives_the_same_weights(cli, data, options):
    line = f"train data=d {CUDA} train.eval_every=0 {options}"
    cli.ok(f"{line} out=whole train.steps=30")
    cli.ok(f"{line} out=halves train.steps=11")
    cli.ok("train --resume halves train.steps=30")
    assert torch.equal(weights("whole"), weights("halves"))


@pytest.mark.parametrize(
    "mode", ["data=d", f"mode=online env=pendulum {PACE} collector.init_random_frames=20"]
)
def test_a_run_moves_between_gpu_and_cpu(cli, data, mode):
    cli.ok(f"train {mode} {CUDA} device.storage=cuda train.eval_every=0 train.steps=10 out=r")
    for steps, device in ((20, "cpu"), (30, "cuda")):
        before = weights("r")
        cli.ok(f"train --resume r device={device} train.steps={steps}")
        state = Checkpoint.load(Path("r")).state["agent"]
        assert (facts("r")["device"], state["core"]["actor_optimizer"]["steps"]) == (device, steps)
        assert 0 < (weights("r") - before).abs().max() < 0.02


def test_a_gpus_run_is_used_where_there_is_none(cli, data):
    assert "(cuda" in cli.ok(f"train data=d {SMALL} train.steps=10 out=r").out
    command = [sys.executable, "-m", "rbtool", "train", "--resume", "r", "train.steps=12"]
    hidden = child_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=hidden)
    assert "(cpu" in done.stdout, done.stderr


def test_holding_out_judging_exporting_and_collecting(cli, data, hasty_judging):
    line = f"train data=d {CUDA} train.steps=20 train.holdout=0.3"
    cli.ok(f"{line} train.eval_every=5 out=r")
    cli.ok(f"{line} train.eval_every=0 out=unwatched")
    assert torch.equal(weights("r"), weights("unwatched"))
    assert float(metrics("r")[-1]["holdout_td_error"]) > 0
    for method in ("", "--method fqe"):
        assert cli.json(f"evaluate r --data d --gamma 0.5 {method}")

    cli.ok("export r p.pt2")
    acting = "policy=checkpoint policy.path=r device=cuda device.storage=cuda"
    cli.ok(f"collect env=pendulum {acting} collector.total_frames=20 out=acted")
    steps, program = rbtool.load_dataset("acted")[:], torch.export.load("p.pt2").module()
    torch.testing.assert_close(program(steps["observation"]), steps["action"])


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["cpu", "cuda"])
@pytest.mark.parametrize("agent", ["cql", "iql", "bc", "rebrac", "model_based"])
def test_from_a_plants_log_to_an_export(cli, monkeypatch, hasty_judging, agent, storage):
    monkeypatch.setattr("rbtool.agents.model_based.CLONING_STEPS", 20)
    monkeypatch.setattr("rbtool.agents.practice.STAGES", (10, 10))
    line = f"train {plant(has_pump=agent != 'rebrac')} agent={agent} agent.history=2"
    line += f" agent.hidden_sizes=[8] train.holdout=0.2 device=cuda device.storage={storage}"
    cli.ok(f"{line} train.steps=12 out=whole")
    cli.ok(f"{line} train.steps=5 out=r")
    cli.ok("train --resume r train.steps=12")
    assert torch.equal(weights("r"), weights("whole"))
    assert facts("r")["device"] == ("cpu" if agent == "model_based" else "cuda")
    assert "Verdict" in cli.ok("evaluate r --data log.csv").out
    cli.ok("export r r.pt2")

    acts = [rbtool.load_policy("r").to(device).start() for device in ("cpu", "cuda")]
    for temp in (70, 75, np.nan, 80):
        on_cpu, on_gpu = (act({"temp": temp, "mode": "night"}) for act in acts)
        torch.testing.assert_close(on_gpu, on_cpu)
        assert acts[0].familiar == acts[1].familiar
    cli.ok("train --resume r train.steps=14 device=cpu")


@pytest.mark.slow
def test_the_workers_of_auto_train_on_the_gpu(cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    keys = plan(good=LEARNER, remembering=LEARNER | {"history": 2})
    printed = cli.ok(f"train {keys} {log()} device=cuda agent.gamma=0.9 out=r").out
    assert "Verdict: the policy is better" in printed
    assert facts("r")["device"] == "cuda"
    assert {one["updates"] for one in selection("r")["candidates"].values()} == {40}


@pytest.mark.slow
@pytest.mark.parametrize("collector", ["sync", "async"])
def test_workers_collect_for_a_gpu(cli, collector):
    line = f"train mode=online env=pendulum agent=sac {CUDA} collector={collector} {PACE}"
    cli.ok(f"{line} collector.init_random_frames=20 collector.total_frames=60 out=r")
    assert (metrics("r")[-1]["step"], metrics("r")[-1]["frames"]) == ("40", "60")


def test_an_own_agent_gets_its_batches_on_the_gpu(cli, data):
    own = f"agent=bc agent._target_={__name__}.Cloning ~agent.hidden_sizes ~agent.actor_lr"
    cli.ok(f"train data=d device=cuda {own} env=none train.steps=5 out=r")
    assert float(metrics("r")[-1]["on_gpu"]) == 1


@pytest.mark.slow
def test_a_subclass_that_cannot_be_recorded_is_told_so(cli, data):
    # In a process of its own, since torch does not recover from a failed recording.
    line = f"train data=d {CUDA} agent._target_={__name__}.Impatient train.steps=9 out=r"
    command = [sys.executable, "-m", "rbtool", *line.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=child_environment())
    assert done.returncode == 2, done.stderr
    assert "cuda_graphs = False" in done.stderr.splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_cql_learns_to_swing_up(cli, datasets, precision):
    data = f"data={datasets}/d3rlpy/pendulum_v1.1.0.h5 env=pendulum train.eval_every=0"
    cli.ok(f"train {data} device=cuda train.precision={precision} train.steps=5000 out=r")
    assert cli.json("evaluate r --episodes 20")["return"]["mean"] > -165
