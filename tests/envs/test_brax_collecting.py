"""Brax under the collectors and the commands."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rbtool import (
    BraxEnv,
    Collector,
    InputError,
    MultiAsyncCollector,
    MultiSyncCollector,
    ReplayBuffer,
    load_dataset,
)
from rbtool.transforms import StepCounter
from tests.collectors.support import collect, episodes, tensor_buffer
from tests.helpers import QUICK_TRAINING, assert_same, child_environment, faults, run_python

pytestmark = [pytest.mark.brax, pytest.mark.slow]
pytest.importorskip("brax.envs")

from tests.envs.brax_support import WALK, assert_walks  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WALKS = f"env=brax env.id={WALK} env.kwargs.episode_length=4"


def walk(batch_size=(5,), **options):
    return BraxEnv("walk", batch_size=batch_size, episode_length=4, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch", [(), (5,), (5, 4)])
def test_a_collector_stores_true_steps(batch, device):
    steps = collect(walk(batch, device=device), 203)
    assert steps.shape == (203,)
    assert_walks(steps, limit=4)


@pytest.mark.parametrize(("batch", "seen"), [((), (2,)), ((5, 4), (20, 2))])
def test_a_policy_sees_one_flat_batch(batch, seen):
    def policy(observation):
        assert observation.shape == seen
        return 3 * observation[..., :1]

    steps = collect(walk(batch), 100, policy)
    assert torch.equal(steps["action"][:, 0], 3 * steps["observation"][:, 0])


def test_the_collector_s_seed_decides():
    first, again, other = (collect(walk, 100, seed=seed) for seed in (0, 0, 1))
    assert_same(first, again)
    assert not torch.isin(other["observation"][:, 0], first["observation"]).any()


@pytest.mark.parametrize("batch", [(), (5,)])
@pytest.mark.parametrize("limit", [{"max_frames_per_traj": 3}, {"transform": StepCounter(3)}])
def test_a_collector_can_cut_episodes_short(batch, limit):
    steps = collect(walk(batch), 200, **limit)
    # Where a limit of the collector's meets a termination, both flags are set.
    steps["next", "truncated"] &= ~steps["next", "terminated"]
    assert_walks(steps, limit=3)


def test_some_environments_are_reset():
    with Collector(walk, lambda seen: 0 * seen[:, :1], frames_per_batch=5) as collector:
        collector.next()
        collector.reset([1, 3])
        collector.reset([3])
        batch = collector.next()
    assert batch["observation"][:, 1].tolist() == [1, 0, 1, 0, 1]
    assert batch["next", "observation"][:, 1].tolist() == [2, 1, 2, 1, 2]


def test_metrics_are_the_info():
    steps = collect(walk, 100, info_keys=["push"])
    assert torch.equal(steps["next", "push"], steps["action"][:, 0])
    for episode in episodes(steps):
        assert episode["push"].tolist() == [0, *episode["next", "push"][:-1].tolist()]


def test_a_dict_observation_is_collected():
    steps = collect(walk(as_dict=True), 100)
    seen, after = steps["observation"], steps["next", "observation"]
    assert torch.equal(after["x"], seen["x"] + steps["action"][:, 0])
    assert (seen["t"].dtype, seen["t"].max()) == (torch.int32, 3)


@pytest.mark.parametrize(
    "kind", [pytest.param(MultiSyncCollector, marks=pytest.mark.campaign), MultiAsyncCollector]
)
def test_workers_take_an_environment_or_a_factory(kind):
    def make():
        return BraxEnv(WALK, batch_size=(5, 4), episode_length=4)

    buffer = tensor_buffer()
    with kind(
        [walk(), make], frames_per_batch=100, total_frames=400, replay_buffer=buffer, seed=0
    ) as collector:
        list(collector)
    assert len(buffer) == 400
    assert_walks(buffer[:], limit=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_envs": 2}, "its own batch_size"), ({"env_device": "meta"}, "runs on the CPU")],
)
def test_the_environment_has_the_batch_and_the_device(options, message):
    with pytest.raises(InputError, match=message):
        collect(walk, 5, **options)


@pytest.mark.parametrize("device", DEVICES)
def test_collecting_appending_and_collecting_again(cli, device):
    line = f"collect {WALKS} env.num_envs=5 device.env={device} collector.total_frames=100 out=d"
    cli.ok(line)
    cli.ok("collect --config-dir d --config-name config out=again")
    assert_same(load_dataset("d")[:], load_dataset("again")[:])
    cli.ok(f"{line} append=true")
    buffer = ReplayBuffer.load("d")
    assert (len(buffer), buffer.metadata.env.vector) == (200, "brax")
    assert_walks(buffer[:], limit=4)
    assert "Pass the same env" in cli.refused(f"{line} append=true env.kwargs.edge=2")


@pytest.mark.gpu
def test_device_env_is_where_the_state_is(cli, monkeypatch):
    from rbtool.envs.brax_dynamics import BraxEnvironments

    platforms = []

    def close(simulator):
        platforms.extend(rows.device.platform for rows in simulator._states.values())

    monkeypatch.setattr(BraxEnvironments, "close", close)
    cli.ok(f"collect {WALKS} env.num_envs=5 device.env=cuda collector.total_frames=20 out=d")
    assert set(platforms) == {"gpu"}


@pytest.mark.campaign
def test_workers_give_the_episodes_of_one_process(cli):
    line = f"collect {WALKS} collector.total_frames=200 collector.frames_per_batch=40"
    cli.ok(f"{line} env.num_envs=20 out=single")
    cli.ok(f"{line} env.num_envs=10 collector=sync collector.num_workers=2 out=sync")
    single, sync = (load_dataset(out)[:]["next", "observation"] for out in ("single", "sync"))
    assert sorted(single.tolist()) == sorted(sync.tolist())


@pytest.mark.parametrize("device", DEVICES)
def test_training_online_and_collecting_with_the_result(cli, device):
    online = "mode=online agent=sac collector.init_random_frames=20 collector.frames_per_batch=10"
    cli.ok(f"train {WALKS} env.num_envs=5 device.env={device} {online} {QUICK_TRAINING} out=r")
    assert "--trust" in cli.refused("evaluate r")
    assert cli.json("evaluate r --trust --episodes 2")["episodes"] == 2
    cli.ok(f"collect {WALKS} policy=checkpoint policy.path=r collector.total_frames=20 out=d")
    assert len(load_dataset("d")) == 20


@pytest.mark.campaign
def test_a_real_task_from_collecting_to_a_score_with_clean_output(cli):
    task = "env=brax env.kwargs.backend=spring env.kwargs.episode_length=20"
    cli.ok(f"collect {task} collector.total_frames=300 out=d")
    assert faults(cli.json("inspect-buffer d")) == []
    cli.ok(f"train data=d {QUICK_TRAINING} out=r")
    report = cli.json("evaluate r --episodes 3")
    assert report["env"]["kwargs"] == {"backend": "spring", "episode_length": 20}
    assert 1 <= report["return"]["min"] <= report["return"]["max"] <= 20

    # Only a new process imports Brax, which is when it prints.
    command = [sys.executable, "-m", "rbtool", "evaluate", "r", "--episodes", "3", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env=child_environment())
    assert json.loads(done.stdout) == report
    assert "Warning" not in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("collect env=brax env.id=hoper", "Did you mean 'hopper'"),
        (
            "collect env=brax env.kwargs.backend=sprung",
            "no backend 'sprung'. Did you mean 'spring'?",
        ),
        ("collect env=brax env.kwargs.max_episode_steps=5", "episode_length"),
        ("collect env=brax env.wrappers=[{_target_:gymnasium.wrappers.ClipAction}]", "no wrappers"),
        ("train env=brax data=d device.env=cuda", "device.env is for mode=online"),
    ],
)
def test_a_bad_config_gets_one_line(cli, line, message):
    assert message in cli.refused(line)


@pytest.mark.campaign
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads by their names in /proc")
def test_jax_in_a_worker_has_one_thread(monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", "4")

    def make():
        env = BraxEnv(WALK)
        env.reset()
        names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
        assert sum("XLAEigen" in name for name in names) == 1, names
        return env

    assert len(collect([make], 7, kind=MultiAsyncCollector)) == 7


@pytest.mark.gpu
def test_jax_leaves_the_gpu_s_memory_to_torch(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    code = f"""
import torch
from rbtool import BraxEnv
before, total = torch.cuda.mem_get_info()
BraxEnv("{WALK}", batch_size=5, device="cuda").rollout(2)
print((before - torch.cuda.mem_get_info()[0]) / total)
"""
    assert float(run_python(code)) < 0.2
