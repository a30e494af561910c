"""Training that collects."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rbtool
from rbtool.training.checkpoint import Checkpoint
from tests.helpers import Counter
from tests.jobs.support import SMALL, WATCHED, collected, metrics, weights

ONLINE = f"train mode=online {SMALL} train.eval_every=0 collector.init_random_frames=20"


def replay(run):
    return rbtool.ReplayBuffer.load(f"{run}/replay")


@pytest.mark.parametrize(
    "options",
    [
        "env=cartpole sampler=prioritized buffer.n_step=3 env.num_envs=3",
        "env=cartpole agent=dqn buffer.frame_stack=2 storage=memmap",
        "env=pendulum agent=sac buffer.frame_stack=2 buffer.prefetch=1",
        "env.id=Blackjack-v1 agent=dqn",
        "env=cartpole agent=sac",
        pytest.param("env=pendulum agent=awac", marks=pytest.mark.slow),
        pytest.param("env=pendulum agent=edac", marks=pytest.mark.slow),
        pytest.param("env=pendulum agent=calql", marks=pytest.mark.slow),
        pytest.param("env=pendulum agent=rebrac", marks=pytest.mark.slow),
        pytest.param("env=pendulum collector=async", marks=pytest.mark.slow),
        pytest.param("env=cartpole collector=sync", marks=pytest.mark.campaign),
    ],
)
def test_the_replay_buffer_is_an_ordinary_dataset(cli, options):
    pace = "collector.total_frames=60 collector.frames_per_batch=10 train.updates_per_frame=0.25"
    cli.ok(f"{ONLINE} {pace} {options} out=r")
    assert (metrics("r")[-1]["step"], metrics("r")[-1]["frames"]) == ("10", "60")
    assert cli.json("inspect-buffer r/replay --strict")["steps"] == 60
    cli.ok(f"train data=r/replay agent=bc {SMALL} train.steps=1")
    cli.ok("evaluate r --episodes 1")


def test_updates_keep_pace_with_frames_and_weights_are_pushed(cli, batches, monkeypatch):
    pushed = []
    monkeypatch.setattr(
        rbtool.Collector, "update_policy_weights_", lambda *_: pushed.append(len(batches))
    )
    pace = "collector.frames_per_batch=5 train.updates_per_frame=2 train.push_every=15"
    cli.ok(f"{ONLINE} env=cartpole {WATCHED} {pace} train.steps=50 train.log_every=10 out=r")
    assert [row["frames"] for row in metrics("r")] == ["25", "30", "35", "40", "45"]
    assert pushed == [20, 40]


def test_resuming_keeps_the_rows_and_warms_up_only_once(cli):
    acting = "env=pendulum collector.exploration_type=deterministic agent.actor_lr=1e-12"
    cli.ok(f"{ONLINE} {acting} collector.total_frames=30 out=r")
    first = replay("r")[:]
    cli.ok("train --resume r --trust collector.total_frames=45")
    rows = replay("r")[:]
    assert len(rows) == 45 and (rows[:30] == first).all()
    assert rows["collector", "traj_ids"].unique().tolist() == [0, 1]
    torch.testing.assert_close(
        rows["action"][30:], rbtool.load_policy("r")(rows["observation"][30:])
    )
    assert metrics("r")[-1]["step"] == "25"


def test_finetuning_starts_with_the_loaded_policy_and_mixes_at_the_ratio(cli, batches):
    collected("env=pendulum collector.total_frames=50")
    cli.ok(f"train data=d out=a {SMALL} {WATCHED} train.steps=5 agent.bc_warmup_steps=5")
    batches.clear()
    acting = "collector.exploration_type=deterministic collector.frames_per_batch=10"
    mixing = "train.offline_ratio=0.25 train.batch_size=16 train.eval_episodes=1"
    cli.ok(f"train mode=finetune init_from=a {WATCHED} {acting} {mixing} train.steps=20 out=b")
    rows = replay("b")[:]
    assert len(rows) == 20
    torch.testing.assert_close(
        rows["action"][:10], rbtool.load_policy("a")(rows["observation"][:10])
    )
    for batch in batches:
        assert torch.isin(batch["action"], rows["action"]).sum() == 12
    assert Checkpoint.load(Path("b")).state["agent"]["updates"] == 25
    assert not torch.equal(weights("a"), weights("b"))


@pytest.mark.parametrize(("fault", "code"), [("fail_at", 1), ("interrupt_at", 130), ("length", 0)])
def test_every_way_out_closes_the_environments_and_keeps_the_steps(cli, monkeypatch, fault, code):
    made, build = [], Counter.__init__
    monkeypatch.setattr(Counter, "__init__", lambda env, **k: made.append(env) or build(env, **k))
    pace = "collector.total_frames=40 collector.frames_per_batch=10"
    outcome = cli.run(f"{ONLINE} env.id=Counter-v0 env.kwargs.{fault}=35 {pace} out=r")
    assert outcome.code == code, outcome.err
    assert made and all(env.closed for env in made)
    assert len(replay("r")) == (35 if code else 40)
    cli.ok("train --resume r")
    assert len(replay("r")) == 40


def test_masks_from_an_environments_info_hold_throughout(cli):
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    masked = f"env.id={taxi} collector.info_keys=[action_mask]"
    cli.ok(f"{ONLINE} {masked} collector.total_frames=60 collector.frames_per_batch=10 out=r")
    cli.ok(f"train data=r/replay agent=bc {SMALL} train.steps=2 out=bc")
    noisy = "policy=checkpoint policy.path=bc policy.noise=0.5"
    cli.ok(f"collect env=auto {noisy} collector.total_frames=60 out=d")
    for rows in (replay("r")[:], rbtool.load_dataset("d")[:]):
        assert rows["action_mask"].gather(1, rows["action"][:, None]).all()
    # Only a forbidden pick-up or drop-off costs more than 1.
    assert cli.json("evaluate bc --episodes 2")["return"]["min"] >= -200


class Broken(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.nan, *rest


def test_a_nan_reward_is_blamed_on_the_environment(cli):
    gymnasium.register("Broken-v0", Broken, disable_env_checker=True)
    outcome = cli.run(f"{ONLINE} env.id=Broken-v0 train.steps=5")
    assert "NaN" in outcome.err and "diverged" not in outcome.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mode=online", "needs an environment"),
        ("mode=online env=cartpole data=d", "reads no data"),
        ("mode=online env=cartpole agent=bc", "reads no rewards"),
        ("mode=online env=cartpole collector.total_frames=500", "leave no update"),
        ("mode=online env=cartpole train.offline_ratio=0.5", "is for mode=finetune"),
        ("mode=online env=cartpole collector.total_episodes=5", "total_frames"),
        ("mode=online env=cartpole agent=edac", "cannot act in"),
        ("mode=finetune data=d", "init_from"),
        ("data=d collector=async", "collects nothing"),
        ("data=d collector.total_frames=5", "collects nothing"),
        ("data=d train.updates_per_frame=2", "is for mode=online"),
    ],
)
def test_what_makes_no_sense_is_refused(cli, line, message):
    assert message in cli.refused(f"train {line}")
