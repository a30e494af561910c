import os
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
from torch import nn

from rbtool import (
    Collector,
    InputError,
    LazyTensorStorage,
    MultiSyncCollector,
    RayCollector,
    RemoteReplayBuffer,
    ReplayBuffer,
    WorkerError,
)
from rbtool.transforms import StepCounter
from tests.collectors.support import (
    Chatty,
    Constant,
    Troubled,
    assert_counts_up,
    collect,
    episodes,
    tensor_buffer,
    wait_until,
)
from tests.helpers import Counter, assert_same
from tests.jobs.support import SMALL

pytestmark = [pytest.mark.ray, pytest.mark.slow]


@pytest.fixture(autouse=True)
def no_actor_is_left(local_ray):
    yield
    total = local_ray.cluster_resources()["CPU"]
    wait_until(lambda: local_ray.available_resources().get("CPU") == total)


@pytest.fixture
def remote_buffer(local_ray):
    with RemoteReplayBuffer(storage=LazyTensorStorage(), batch_size=4) as buffer:
        yield buffer


class Steady(nn.Module):
    def forward(self, observation):
        return torch.zeros(*observation.shape[:-1], 1)


class Noisy(nn.Module):
    def forward(self, observation):
        return torch.randn(*observation.shape[:-1], 1)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.campaign)])
def test_sync_gives_the_batches_of_local_workers(workers):
    # Large enough for the object store.
    options = {"batch": 12_001, "num_workers": workers, "num_envs": 8, "cat_results": 0}
    work = ("Pendulum-v1", 24_010, Noisy())
    on_ray = collect(*work, kind=RayCollector, sync=True, **options)
    assert_same(on_ray, collect(*work, kind=MultiSyncCollector, **options))


def test_weights_resets_and_state_reach_async_workers():
    gymnasium.register("LateOnRay-v0", lambda: Chatty(), disable_env_checker=True)
    policy = Constant(0)
    options = {"frames_per_batch": 4, "info_keys": ["pid", "threads"], "transform": StepCounter()}
    with RayCollector("LateOnRay-v0", policy, num_collectors=2, **options) as collector:
        policy.action.data.fill_(1)
        seen = [collector.next()]
        assert not seen[0]["action"].any()
        collector.update_policy_weights_()
        by_worker = {}
        while len(by_worker) < 2 or min(map(len, by_worker.values())) <= 2:
            seen.append(collector.next())
            by_worker.setdefault(seen[-1]["pid"][0].item(), []).append(seen[-1]["action"])
        assert all(torch.cat(actions[2:]).all() for actions in by_worker.values())
        assert_counts_up(torch.cat(seen))
        assert (torch.cat(seen)["threads"] == 1).all()

        state = collector.state_dict()
        collector.update_policy_weights_(Constant(0))
        collector.reset()
        assert not collector.next()["action"].any()
        collector.load_state_dict(state)
        assert collector.next()["action"].all()
        assert collector.frames == state["frames"] + 4


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("raises", r"(?s)Worker 0 raised RuntimeError: the motor is on fire.*in raises"),
        ("hangs", r"(?s)Worker 0 hung.*in hangs"),
    ],
)
def test_a_failure_names_the_worker_and_keeps_the_rows(trouble, message):
    buffer = tensor_buffer()
    options = {"frames_per_batch": 99, "worker_timeout": 2, "max_restarts": 0}
    collector = RayCollector([partial(Troubled, trouble)], replay_buffer=buffer, **options)
    with collector, pytest.raises(WorkerError, match=message):
        collector.next()
    assert len(buffer) == 50
    assert_counts_up(buffer[:])


@pytest.mark.campaign
def test_a_lost_actor_is_replaced_and_gets_the_weights():
    options = {"frames_per_batch": 40, "total_frames": 90}
    with RayCollector([partial(Troubled, "exits")], Constant(0), **options) as collector:
        collector.update_policy_weights_(Constant(1))
        batches = list(collector)
    steps = torch.cat(batches)
    assert ([len(batch) for batch in batches], collector.restarts) == ([40, 40, 10], 1)
    assert_counts_up(steps)
    assert steps["action"].all()


class DiesBeforeItsReport:
    """A write handle whose process ends right after its second write."""

    def __init__(self, handle):
        self.handle, self.writes = handle, 0

    def reserve_episode_ids(self, count):
        return self.handle.reserve_episode_ids(count)

    def retire(self):
        return self.handle.retire()

    def write(self, steps):
        self.handle.write(steps)
        self.writes += 1
        if self.writes == 2:
            os._exit(1)


def test_steps_that_a_lost_actor_wrote_and_never_reported_are_counted(remote_buffer, monkeypatch):
    handles = [remote_buffer.write_handle(0), DiesBeforeItsReport(remote_buffer.write_handle(0))]
    monkeypatch.setattr(remote_buffer, "write_handle", lambda number: handles.pop())
    monkeypatch.delattr(type(remote_buffer), "extend")
    options = {"frames_per_batch": 7, "total_frames": 40, "replay_buffer": remote_buffer}
    with RayCollector([Counter], **options) as collector:
        assert list(collector) == [None] * 6
    steps = remote_buffer[:]
    assert (len(steps), collector.frames, collector.restarts) == (40, 40, 1)
    assert collector.episodes == steps["next", "done"].sum()
    assert_counts_up(steps)
    assert remote_buffer.metadata.action_space == Counter.action_space


def test_steps_written_ahead_are_counted_and_keep_within_the_lead(remote_buffer):
    with RayCollector([Counter], frames_per_batch=5, replay_buffer=remote_buffer) as collector:
        collector.next()
        wait_until(lambda: len(remote_buffer) == 10)
        collector.reset()
        assert collector.frames == 10
        collector.start(max_lead=10, frames_per_sample=5)
        wait_until(lambda: collector.frames == 20)
        remote_buffer.sample()
        wait_until(lambda: collector.frames == 25)
        time.sleep(0.3)
    assert (len(remote_buffer), collector.frames) == (25, 25)
    assert_counts_up(remote_buffer[:])


@pytest.mark.campaign
def test_a_limit_on_episodes_holds_with_a_remote_buffer(remote_buffer):
    options = {"frames_per_batch": 7, "total_episodes": 4, "replay_buffer": remote_buffer}
    with RayCollector([Counter], **options) as collector:
        list(iter(collector))
    assert [len(episode) for episode in episodes(remote_buffer[:])] == [3] * 4


@pytest.mark.campaign
@pytest.mark.parametrize("sync", [False, True])
def test_direct_writes_keep_the_warm_up_and_another_collectors_episodes(sync):
    options = {"frames_per_batch": 7, "total_frames": 70, "init_random_frames": 20, "seed": 0}
    with (
        RemoteReplayBuffer(num_shards=2) as buffer,
        RayCollector(
            "Pendulum-v1", Steady(), num_workers=2, sync=sync, replay_buffer=buffer, **options
        ) as on_ray,
        Collector("Pendulum-v1", Steady(), num_envs=2, frames_per_batch=6, seed=9) as local,
    ):
        buffer.extend(local.next())
        list(iter(on_ray))
        steps = buffer[:]
    assert (len(steps), (steps["action"] != 0).sum(), len(episodes(steps))) == (76, 20, 4)
    for episode in episodes(steps):
        assert torch.equal(episode["observation"][1:], episode["next", "observation"][:-1])


OWN_MODULE = """
import os
from pathlib import Path
import gymnasium

class Noting(gymnasium.Wrapper):
    def close(self):
        Path(f"seen-by-{os.getpid()}").write_text(f"{Path.home()} {os.environ['MOTOR']}")
"""


def test_collect_finds_the_working_folder_and_the_environment_variables(cli, monkeypatch):
    Path("own_on_ray.py").write_text(OWN_MODULE)
    monkeypatch.setenv("MOTOR", "on")
    cli.ok(
        "collect collector=ray collector.num_workers=1 collector.total_frames=2500 out=d "
        "env.wrappers=[{_target_:own_on_ray.Noting}] collector.remote_configs.num_cpus=0.5"
    )
    assert len(ReplayBuffer.load("d")) == 2500
    notes = [file.read_text() for file in Path().glob("seen-by-*")]
    assert notes == [f"{Path.home()} on"] * 2  # The command's own environment, and the worker's.
    assert sys.modules.pop("own_on_ray")


@pytest.mark.campaign
def test_online_training_collects_on_ray(cli):
    cli.ok(
        f"train mode=online agent=dqn env=cartpole {SMALL} collector=ray collector.num_workers=1 "
        "collector.sync=true collector.init_random_frames=40 collector.frames_per_batch=10 "
        "collector.total_frames=80 out=run"
    )
    assert len(ReplayBuffer.load("run/replay")) == 80


def test_what_cannot_run_is_refused_at_once():
    with pytest.raises(InputError, match="asks for 200 CPU over all workers"):
        RayCollector([Counter] * 2, frames_per_batch=1, remote_configs={"num_cpus": 100})
    with pytest.raises(InputError, match="refused by Ray"):
        RayCollector([Counter], frames_per_batch=1, remote_configs={"scheduling_strategy": "near"})
    with pytest.raises(InputError, match="already connected"):
        RayCollector([Counter], frames_per_batch=1, address="127.0.0.1:1")
