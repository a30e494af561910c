"""Workers as real processes. Each takes seconds to start, so rarer cases are campaigns."""

import os
import signal
import subprocess
import sys
import threading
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
    MultiAsyncCollector,
    MultiSyncCollector,
    PrioritizedSampler,
    WorkerError,
)
from rbtool.transforms import StepCounter
from tests.collectors.support import (
    AsyncInThreads,
    Chatty,
    Constant,
    SyncInThreads,
    Troubled,
    assert_counts_up,
    collect,
    episodes,
    tensor_buffer,
    wait_until,
)
from tests.helpers import Counter, assert_same, child_environment

pytestmark = pytest.mark.slow
campaign = pytest.mark.campaign


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


@pytest.fixture(autouse=True)
def nothing_is_left():
    def held():
        children = Path(f"/proc/self/task/{os.getpid()}/children")
        files = [os.path.realpath(file) for file in Path("/proc/self/fd").glob("*")]
        return (
            set(children.read_text().split() if children.exists() else ()),
            [file for file in files if "memfd:rbtool" in file],
        )

    before = held()
    yield
    assert held() == before


@pytest.mark.parametrize(
    ("kind", "use_buffers"),
    [pytest.param(MultiSyncCollector, False, marks=campaign), (MultiAsyncCollector, True)],
)
def test_workers_fill_a_buffer_with_every_kind_of_field(kind, use_buffers):
    name = f"Late{kind.__name__}-v0"
    gymnasium.register(name, lambda: Chatty(), disable_env_checker=True)
    buffer, threads = tensor_buffer(sampler=PrioritizedSampler()), torch.get_num_threads()
    options = {"info_keys": ["note", "threads", "pid"], "transform": StepCounter()}
    with kind(
        [name, lambda: gymnasium.make(name)], frames_per_batch=7, total_frames=25,
        replay_buffer=buffer, use_buffers=use_buffers, **options,
    ) as collector:  # fmt: skip
        assert [(batch, len(buffer)) for batch in collector] == [(None, n) for n in (7, 14, 21, 25)]
    steps = buffer[:]
    assert_counts_up(steps)
    assert steps["note"] == [
        f"step {n}" if n else "start" for n in steps["step_count"][:, 0].tolist()
    ]
    assert (set(steps["threads"].tolist()), torch.get_num_threads()) == ({1}, threads)
    assert len(set(steps["pid"].tolist()) - {os.getpid()}) == 2
    assert buffer.metadata.action_space == Counter.action_space


@pytest.mark.parametrize(
    ("kind", "use_buffers", "lag"),
    [(MultiSyncCollector, True, 0), (MultiAsyncCollector, False, 2)],
)
def test_weights_resets_seeds_and_state_reach_the_workers(kind, use_buffers, lag):
    policy = Constant(0)
    options = {"frames_per_batch": 4, "use_buffers": use_buffers, "info_keys": ["pid"]}
    with kind([Chatty] * 2, policy, **options) as collector:
        batches = (batch.reshape(-1) for batch in collector)
        policy.action.data.fill_(1)
        assert not next(batches)["action"].any()
        collector.update_policy_weights_()
        by_worker = {}
        while len(by_worker) < 2 or min(map(len, by_worker.values())) <= lag:
            batch = next(batches)
            for pid in batch["pid"].unique().tolist():
                by_worker.setdefault(pid, []).append(batch["action"][batch["pid"] == pid])
        assert all(torch.cat(actions[lag:]).all() for actions in by_worker.values())

        state = collector.state_dict()
        collector.update_policy_weights_(Constant(0))
        for restart in (collector.reset, partial(collector.set_seed, 1)):
            restart()
            batch = next(batches)
            assert_counts_up(batch)
            assert not batch["action"].any()
        collector.load_state_dict(state)
        assert next(batches)["action"].all()
        assert collector.frames == state["frames"] + 4


def test_large_batches_are_never_overwritten_and_a_break_leaves_nothing():
    collector = MultiAsyncCollector(["CartPole-v1"], frames_per_batch=3000, seed=0)
    batches = [batch for batch, _ in zip(collector, range(4), strict=False)]
    collector.shutdown()
    collector.shutdown()
    assert_same(torch.cat(batches), collect("CartPole-v1", 12_000, batch=3000, kind=Collector))


@pytest.mark.parametrize(
    ("kind", "trouble", "message"),
    [
        (
            SyncInThreads,
            "raises",
            r"(?s)Worker 1 raised RuntimeError: the motor is on fire.*in raises",
        ),
        (SyncInThreads, "quits", "Worker 1 raised SystemExit"),
        (MultiSyncCollector, "exits", "Worker 1 exited with code 3"),
        (MultiSyncCollector, "hangs", r"(?s)Worker 1 hung.*in hangs"),
    ],
)
def test_a_failure_names_the_worker_and_keeps_the_rows(kind, trouble, message):
    buffer, sources = tensor_buffer(), [Counter, partial(Troubled, trouble)]
    options = {"frames_per_batch": 2000, "replay_buffer": buffer, "worker_timeout": 1.5}
    with pytest.raises(WorkerError, match=message), kind(sources, **options) as one:
        list(iter(one))
    own = buffer["collector", "traj_ids"].flip(0).unique_consecutive(return_counts=True)[1]
    assert own[:17].tolist() == [2] + [3] * 16  # The failed worker's 50 steps come last.
    assert_counts_up(buffer[:])


@pytest.mark.parametrize("use_buffers", [True, pytest.param(False, marks=campaign)])
def test_a_batch_handed_over_in_parts_is_the_same_batch(use_buffers):
    def make(pause):
        def enlarge(observation):
            time.sleep(pause)
            return observation.repeat(500)

        space = gymnasium.spaces.Box(-9, 9, (2000,))
        return gymnasium.wrappers.TransformObservation(
            gymnasium.make("CartPole-v1"), enlarge, space
        )

    options = {"batch": 101, "num_envs": 2, "transform": StepCounter(), "use_buffers": use_buffers}
    parts = collect(
        [make], 404, kind=MultiAsyncCollector, create_env_kwargs={"pause": 0.004}, **options
    )
    assert_same(parts, collect(make, 404, create_env_kwargs={"pause": 0}, **options))


@campaign
def test_a_worker_has_the_command_line_and_all_the_time_given_to_close(tmp_path):
    class SlowToClose(Counter):
        def close(self):
            time.sleep(4)
            (tmp_path / "argv").write_text(repr(sys.argv))

    MultiSyncCollector([SlowToClose], frames_per_batch=5).shutdown(timeout=30)
    assert (tmp_path / "argv").read_text() == repr(sys.argv)


def test_a_shutdown_does_not_wait_for_a_hung_worker(tmp_path):
    class TellsOfItsHang(Troubled):
        def hangs(self):
            (tmp_path / "hung").touch()
            super().hangs()

    buffer, sources = tensor_buffer(), [partial(TellsOfItsHang, "hangs")]
    collector = MultiAsyncCollector(sources, frames_per_batch=40, replay_buffer=buffer)
    collector.start()
    # A worker that had yet to hang would hand over its steps at the shutdown.
    wait_until(lambda: len(buffer) and (tmp_path / "hung").exists())
    collector.shutdown(timeout=0.3)
    assert (collector.wait(10), len(buffer)) == (True, 40)


def test_a_failed_worker_is_replaced():
    policy, options = Constant(0), {"frames_per_batch": 40, "total_frames": 90, "max_restarts": 1}
    with MultiAsyncCollector([partial(Troubled, "raises")], policy, **options) as collector:
        collector.update_policy_weights_(Constant(1))
        batches = list(collector)
    steps = torch.cat(batches)
    assert ([len(batch) for batch in batches], collector.restarts) == ([40, 40, 10], 1)
    assert_counts_up(steps)
    assert [len(episode) for episode in episodes(steps)] == [3] * 16 + [2] + [3] * 13 + [1]
    assert steps["action"].all()


@campaign
@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_death_by_a_signal_with_no_name_is_a_worker_error():
    number = signal.SIGRTMIN + 1
    with pytest.raises(WorkerError, match=f"was killed by signal {number}"):
        MultiAsyncCollector([partial(signal.raise_signal, number)], frames_per_batch=1)


def test_bad_input_in_a_worker_stays_bad_input():
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        AsyncInThreads(["CartPol-v1"], frames_per_batch=1, max_restarts=3)
    with pytest.raises(InputError, match="cannot be sent to a worker"):
        MultiSyncCollector([partial(Counter, threading.Lock())], frames_per_batch=1)
    with pytest.raises(InputError, match="num_workers"):
        MultiSyncCollector(Counter, frames_per_batch=1)


SCRIPT = """
import os, time, gymnasium, rbtool

class Stuck(gymnasium.Wrapper):
    def step(self, action):
        print(os.getpid(), flush=True)
        time.sleep(600)

make = lambda: Stuck(gymnasium.make("CartPole-v1"))
list(rbtool.MultiAsyncCollector([make], frames_per_batch=1, total_frames=1))
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=campaign)])
def test_workers_end_with_their_parent(how):
    command = [sys.executable, "-c", SCRIPT]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=child_environment()) as parent:
        worker = int(parent.stderr.readline())
        parent.send_signal(how)
        parent.wait(30)
        wait_until(lambda: not is_alive(worker))
    assert not is_alive(worker)


@pytest.mark.gpu
def test_workers_can_act_on_a_gpu():
    policy = nn.Linear(3, 1).cuda()
    steps = collect(["Pendulum-v1"], 9, policy, kind=MultiAsyncCollector, device="cuda")
    torch.testing.assert_close(steps["action"], policy(steps["observation"]).detach())
