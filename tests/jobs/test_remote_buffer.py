"""Collecting and training with `buffer.num_shards`."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch

import rbtool
from rbtool.data.disk.manifest import read_manifest
from tests.helpers import Counter, assert_same
from tests.jobs.support import SMALL, WATCHED, metrics

pytestmark = pytest.mark.usefixtures("pretend_ray")

COLLECT = "collect env.num_envs=3 collector.frames_per_batch=30 commit_seconds=0"
ONLINE = (
    f"train mode=online {SMALL} train.eval_every=0 collector.init_random_frames=40 "
    "collector.frames_per_batch=10 train.updates_per_frame=0.25 buffer.num_shards=2"
)


def rows(path):
    return rbtool.load_dataset(path)[:]


@pytest.mark.parametrize("options", ["", "storage.max_size=600 sampler=prioritized"])
def test_collecting_and_appending_save_what_a_local_buffer_would(cli, pretend_ray, options):
    for out in ("out=local", "out=remote buffer.num_shards=3"):
        for _ in range(2):
            cli.ok(f"{COLLECT} collector.total_frames=120 {options} {out} append=true")
    assert_same(rows("remote"), rows("local"))
    assert read_manifest(Path("remote")).generation == 1
    assert cli.json("inspect-buffer remote --strict")["steps"] == 240
    assert len(pretend_ray.actors) == 6 and not pretend_ray.living


def test_write_transforms_run_once(cli):
    scale = "buffer.write_transforms=[{_target_:rbtool.transforms.RewardScaling,loc:0,scale:3}]"
    cli.ok(f"{COLLECT} collector.total_frames=30 buffer.num_shards=2 {scale} out=d")
    assert rows("d")["next", "reward"].unique().tolist() == [3]


def test_a_lost_shard_leaves_no_hole_inside_a_saved_episode(cli, pretend_ray):
    pretend_ray.after["drain"] = lambda _: pretend_ray.after.update(write=pretend_ray.kill)
    line = "collect env=pendulum collector.frames_per_batch=10 commit_seconds=0"
    outcome = cli.ok(f"{line} collector.total_frames=40 buffer.num_shards=2 out=d")
    assert outcome.err.count("Shard 0 of the replay buffer was lost") == 1
    saved = rows("d")
    ids = saved["collector", "traj_ids"]
    assert ids.unique(return_counts=True)[1].tolist() == [10, 20]
    continues = ids[1:] == ids[:-1]
    assert (saved["observation"][1:] == saved["next", "observation"][:-1])[continues].all()


def test_losing_every_shard_fails_and_says_what_is_saved(cli, pretend_ray):
    pretend_ray.after["drain"] = pretend_ray.kill
    outcome = cli.run(f"{COLLECT} collector.total_frames=90 buffer.num_shards=1 out=d")
    assert outcome.code == 1 and "first 30 steps are saved" in outcome.err
    assert len(rows("d")) == 30


@pytest.mark.parametrize(
    "options",
    [
        "env=cartpole sampler=prioritized env.num_envs=3 storage=memmap",
        "env=pendulum agent=calql sampler=prioritized_slice",
        "env=cartpole agent=dqn agent.history=2",
        pytest.param(
            "env=cartpole agent=dqn sampler=without_replacement buffer.frame_stack=2",
            marks=pytest.mark.campaign,
        ),
        pytest.param("env=pendulum agent=rebrac buffer.prefetch=0", marks=pytest.mark.campaign),
    ],
)
def test_an_online_run_resumes_with_every_step(cli, pretend_ray, options):
    cli.ok(f"{ONLINE} {options} collector.total_frames=60 train.checkpoint_every=2 out=r")
    first = rows("r/replay")
    cli.ok("train --resume r collector.total_frames=80 buffer.num_shards=3")
    assert (metrics("r")[-1]["step"], metrics("r")[-1]["frames"]) == ("10", "80")
    assert_same(rows("r/replay")[:60], first)
    assert read_manifest(Path("r/replay")).generation == 1
    assert cli.json("inspect-buffer r/replay --strict")["steps"] == 80
    assert len(pretend_ray.actors) == 5 and not pretend_ray.living


def test_training_outlives_one_shard_and_resumes_after_losing_all(cli, pretend_ray):
    line = f"{ONLINE} env=cartpole sampler=prioritized collector.total_frames=80"
    pretend_ray.after["update_priority"] = pretend_ray.kill
    assert cli.ok(f"{line} out=one").err.count("of the replay buffer was lost") == 1
    assert 40 <= cli.json("inspect-buffer one/replay --strict")["steps"] < 80

    def kill_all(actor):
        for one in pretend_ray.living:
            pretend_ray.kill(one)

    pretend_ray.after["forget"] = kill_all  # As the first checkpoint's rows have been saved.
    outcome = cli.run(f"{line} train.checkpoint_every=2 out=all")
    assert outcome.code == 1 and "Every shard" in outcome.err
    cli.ok("train --resume all")
    assert len(rows("all/replay")) == 80


def test_finetuning_mixes_local_data_with_steps_from_the_shards(cli, batches, pretend_ray):
    cli.ok("collect env=pendulum collector.total_frames=50 out=d")
    cli.ok(f"train data=d {SMALL} train.steps=1 train.eval_every=0 sampler=prioritized out=a")
    options = "buffer.num_shards=2 buffer.address=127.0.0.1:1 buffer.remote_configs={num_cpus:1}"
    cli.ok(
        f"train mode=finetune init_from=a {WATCHED} train.eval_every=0 {options} "
        "collector.total_frames=5 out=b"
    )
    assert pretend_ray.addresses == ["127.0.0.1:1"]
    assert [one["num_cpus"] for one in pretend_ray.actor_options] == [1, 1]
    fresh = torch.isin(batches[-1]["action"], rows("b/replay")["action"])
    assert fresh.flatten().tolist() == [False] * 8 + [True] * 8


class Broken(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.nan, *rest


def test_nan_from_the_environment_is_named(cli, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Broken-v0", Broken, disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, "Broken-v0", spec)
    outcome = cli.run(f"{ONLINE} env.id=Broken-v0 collector.total_frames=60 out=r")
    assert outcome.code == 1 and "NaN or infinity in 'next.reward'" in outcome.err


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("train data=d buffer.num_shards=2", "buffer.num_shards is for mode=online or finetune"),
        ("collect buffer.address=auto", "buffer.address is for a remote buffer"),
        ("collect buffer.num_shards=0", "buffer.num_shards must be"),
        ("collect buffer.num_shards=2 storage=list", "ListStorage cannot be sharded"),
        (f"{ONLINE} env=cartpole writer=max_value storage.max_size=9", "top rows overall"),
    ],
)
def test_what_cannot_work_is_refused(cli, line, reason):
    assert reason in cli.refused(line)
