"""Stopping a run and going on with it."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from pytest import approx

import rbtool
from rbtool.interrupts import stop_on_signals
from tests.helpers import child_environment
from tests.jobs.support import SMALL, WATCHED, collected, metrics, weights


@pytest.fixture
def data(cli):
    collected("env=pendulum collector.total_frames=210")


@pytest.mark.slow
def test_6_updates_on_defaults_equal_3_resumed_to_6(cli, data):
    cli.ok("train data=d out=whole train.steps=6 train.eval_every=0")
    cli.ok("train data=d out=halves train.steps=3 train.eval_every=0")
    cli.ok("train --resume halves train.steps=6")
    assert torch.equal(weights("whole"), weights("halves"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "agent=calql sampler=prioritized sampler.beta_steps=9 sampler.beta_end=1",
        "agent.lagrange_threshold=1 agent.bc_warmup_steps=8",
        "agent=iql agent.actor_decay_steps=20 sampler=without_replacement",
        "agent=rebrac buffer.n_step=2 sampler=prioritized_slice",
        "agent=td3_bc sampler=slice_without_replacement buffer.frame_stack=2",
        "agent=awac buffer.n_step=2 sampler=prioritized",
        "agent=edac buffer.n_step=2 sampler=prioritized",
        "agent=bc data=[d,d] buffer.prefetch=2",
        "train.holdout=0.2 buffer.transforms=[{_target_:tests.jobs.test_preprocessing.Jitter}]",
    ],
)
def test_every_kind_of_state_is_resumed(cli, data, options):
    line = f"train data=d {SMALL} train.eval_every=0 {options}"
    cli.ok(f"{line} out=whole train.steps=16")
    cli.ok(f"{line} out=halves train.steps=5")
    cli.ok("train --resume halves --trust train.steps=16")
    assert torch.equal(weights("whole"), weights("halves"))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGINT", "SIGTERM"])
def test_a_signal_saves_between_updates(cli, data, monkeypatch, fault):
    line = f"train data=d {SMALL} {WATCHED} train.steps=6 train.log_every=2 train.eval_every=6"
    cli.ok(f"{line} out=whole")
    monkeypatch.setenv("FAULT", f"{fault}@3")
    with stop_on_signals():
        outcome = cli.run(f"{line} out=r")
    assert (outcome.code, "--resume r --trust" in outcome.out) == (130, True)
    assert rbtool.load_policy("r").metadata["updates"] == 3
    cli.ok("train --resume r --trust")
    assert torch.equal(weights("whole"), weights("r"))
    for ours, theirs in zip(metrics("r"), metrics("whole"), strict=True):
        assert float(ours["q"]) == approx(float(theirs["q"]), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("every", [pytest.param(4, marks=pytest.mark.campaign), 0])
def test_a_killed_run_goes_on_from_its_last_checkpoint(cli, data, every):
    line = f"train data=d {SMALL} {WATCHED} train.steps=9 train.log_every=1"
    command = [sys.executable, "-m", "rbtool", *line.split(), f"train.checkpoint_every={every}"]
    killed = subprocess.run([*command, "out=r"], env=child_environment() | {"FAULT": "SIGKILL@7"})
    assert killed.returncode == -9
    cli.ok("train --resume r --trust")
    cli.ok(f"{line} out=whole")
    assert torch.equal(weights("whole"), weights("r"))
    assert metrics("r") == metrics("whole")


def test_divergence_keeps_the_last_good_checkpoint(cli, data, monkeypatch):
    monkeypatch.setenv("FAULT", "nan@4")
    outcome = cli.run(
        f"train data=d out=r {SMALL} {WATCHED} train.steps=9 train.checkpoint_every=2"
    )
    assert outcome.code == 1
    assert "Lower the agent's learning rates" in outcome.err and "from update 2" in outcome.err
    assert json.loads(Path("r/run.json").read_text())["status"] == "failed"
    assert weights("r").isfinite().all()
    config = Path("r/config.yaml").read_text()
    assert cli.run("train --resume r --trust agent.critic_lr=1e30").code == 1
    assert Path("r/config.yaml").read_text() == config
    monkeypatch.delenv("FAULT")
    cli.ok("train --resume r --trust agent.critic_lr=1e-5")


def test_a_warning_once_q_passes_what_the_rewards_allow(cli):
    collected("collector.total_frames=100")
    line = f"train data=d {SMALL} train.steps=30 train.log_every=1 env=none"
    assert "rewards allow" not in cli.ok(line).err
    assert cli.ok(f"{line} agent.critic_lr=30").err.count("allow only 0 to 100") == 1


def test_what_cannot_be_resumed(cli, data):
    cli.ok(f"train data=d out=r {SMALL} train.steps=4 train.eval_every=0")
    before = weights("r")
    assert "cannot change seed" in cli.refused("train --resume r seed=1")
    assert "already made 4" in cli.refused("train --resume r train.steps=2")
    assert "does not fit" in cli.refused("train --resume r agent.hidden_sizes=[9]")
    assert "not a training run" in cli.refused("train --resume d")
    assert "not a run" in cli.refused("train --resume nowhere")
    assert "all its 4 updates" in cli.ok("train --resume r device=cpu").err

    Path("d").rename("moved")
    cli.ok("train --resume r data=moved train.steps=5")
    before = weights("r")
    cli.ok("collect env=pendulum collector.total_frames=5 out=moved append=true")
    assert "init_from" in cli.refused("train --resume r train.steps=9")
    assert torch.equal(weights("r"), before)

    file = Path("r/checkpoint.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    assert "checkpoint.safetensors is damaged" in cli.refused("train --resume r")

    cli.ok(
        "train data=moved out=s agent._target_=tests.jobs.support.Stateless train.steps=1 env=none"
    )
    assert "state_dict" in cli.refused("train --resume s --trust train.steps=2")


def test_init_from_takes_the_agent_and_its_scaling_to_new_data(cli, data):
    cli.ok(f"train data=d out=a agent=iql agent.expectile=0.9 {SMALL} train.steps=4")
    cli.ok("collect env=pendulum collector.total_frames=50 seed=1 out=new")
    cli.ok(
        "train init_from=a data=new out=b agent.actor_lr=1e-12 train.steps=1 train.eval_episodes=1"
    )
    torch.testing.assert_close(weights("b"), weights("a"))
    assert "expectile: 0.9" in Path("b/config.yaml").read_text()
    assert metrics("b")[0]["eval_return"] == metrics("a")[-1]["eval_return"]
    assert "does not fit this BC" in cli.refused("train init_from=a agent=bc")
    cli.ok("collect collector.total_frames=50 out=other")
    assert "does not fit" in cli.refused("train init_from=a data=other")


@pytest.mark.slow
def test_what_a_new_run_inherits(cli, data):
    def config(run):
        return yaml.safe_load(Path(run, "config.yaml").read_text())

    scaled = "buffer.transforms=[{_target_:rbtool.transforms.RewardScaling,loc:0,scale:9}]"
    own = f"agent.gamma=0.5 agent.actor_lr=0.01 sampler=prioritized {scaled}"
    cli.ok(f"train data=d out=a {SMALL} {own} train.steps=1 env=none")
    Path("tuned.yaml").write_text(
        "defaults: [train, _self_]\ninit_from: a\nagent: {actor_lr: 0.02, lagrange_threshold: 1}\n"
    )
    cli.ok("train --config-dir . --config-name tuned out=b train.steps=1 env=none")
    a, b = config("a"), config("b")
    assert b["agent"] == a["agent"] | {"actor_lr": 0.02, "lagrange_threshold": 1}
    assert all(a[key] == b[key] for key in ("buffer", "sampler", "data"))

    cli.ok("train init_from=a out=c agent.gamma=0.99 train.steps=1 env=none")
    cli.ok("train --config-dir c --config-name config out=again")
    assert config("again")["agent"]["gamma"] == 0.99
    cli.ok("train init_from=a agent._target_=tests.jobs.support.MeanGap train.steps=1 env=none")
    assert "sum of buffer.n_step" in cli.refused("train init_from=a buffer.n_step=2")


def test_a_finished_decay_is_not_carried_into_a_run_that_could_not_learn(cli, data):
    cli.ok(f"train data=d out=a agent=iql agent.actor_decay_steps=2 {SMALL} train.steps=2 env=none")
    assert "actor_decay_steps" in cli.refused("train --resume a train.steps=3")
    cli.ok("train init_from=a out=b train.steps=1 env=none")
    assert not torch.equal(weights("a"), weights("b"))


def test_a_logger_that_fails_costs_no_training(cli, data):
    outcome = cli.run(
        f"train data=d out=r {SMALL} train.log_every=2 logger._target_=tests.jobs.support.Down"
    )
    assert (outcome.code, "logger Down failed" in outcome.err) == (1, True)
    cli.ok("train --resume r logger=csv train.steps=3")
    assert [row["step"] for row in metrics("r")] == ["2", "3"]


def test_the_best_policy_is_kept_and_named(cli):
    collected("collector.total_frames=300")
    line = f"train data=d out=r {SMALL} agent.polyak_rate=1 agent.critic_lr=0.05 train.eval_every=1"
    cli.ok(f"{line} train.steps=6")
    assert "Best policy's return" in cli.ok("train --resume r train.steps=12").out
    best = max((float(row["eval_return"]), int(row["step"])) for row in metrics("r"))
    report = cli.json("evaluate r --checkpoint best --episodes 1")
    assert (report["checkpoint"], report["updates"]) == ("best", best[1])
    assert "Best policy" in cli.ok("evaluate r/policy-best.safetensors --episodes 1").out
    cli.ok(f"{line} train.steps=1 train.eval_every=0 overwrite=true")
    assert "no best policy" in cli.refused("evaluate r --checkpoint best")
