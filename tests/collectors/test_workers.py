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
from gymnasium.vector import AutoresetMode
from torch import nn

from rbtool import (
    Collector,
    GaussianNoise,
    InputError,
    MultiAsyncCollector,
    MultiSyncCollector,
    PrioritizedSampler,
    ReplayBuffer,
    WorkerError,
)
from rbtool.transforms import StepCounter
from tests.collectors.support import (
    Chatty,
    Constant,
    FailsOnce,
    Growing,
    Troubled,
    assert_counts_up,
    collect,
    episodes,
    tensor_buffer,
    vector,
    wait_until,
)
from tests.helpers import Counter, assert_same, child_environment

slow = pytest.mark.slow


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


def test_sync_gives_the_data_of_single():
    torch.manual_seed(0)
    options = {"batch": 7, "init_random_frames": 12, "exploration": GaussianNoise(1, 0.1, 40)}
    policy = lambda observation: observation[..., :1] * 2  # noqa: E731
    joint = collect(
        "Pendulum-v1", 61, policy, kind=MultiSyncCollector, num_workers=2, num_envs=2,
        cat_results=0, max_frames_per_traj=6, **options,
    )  # fmt: skip
    alone = collect("Pendulum-v1", 61, policy, num_envs=4, max_frames_per_traj=6, **options)
    found = [
        sorted(
            (e.exclude("collector") for e in episodes(steps)),
            key=lambda e: e["action"][0].item() + e["observation"][0, 0].item(),
        )
        for steps in (joint, alone)
    ]
    assert len(found[0]) == len(found[1]) == 12
    for pair in zip(*found, strict=True):
        assert_same(*pair)


@slow
def test_sync_stacks_exact_batches_of_any_environments():
    sources = [vector(mode) for mode in AutoresetMode]
    with MultiSyncCollector(sources, frames_per_batch=7, total_frames=25) as collector:
        batches = list(collector)
    assert [int(batch["collector", "mask"].sum()) for batch in batches] == [7, 7, 7, 4]
    assert (len(collector), len(batches[0]), batches[0].names) == (4, 3, [None, "time"])
    assert_counts_up(torch.cat([batch[batch["collector", "mask"]] for batch in batches]))


@pytest.mark.parametrize(
    ("kind", "use_buffers"),
    [pytest.param(MultiSyncCollector, False, marks=slow), (MultiAsyncCollector, True)],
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


@slow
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


@slow
def test_async_workers_go_on_in_the_background_with_changing_shapes():
    buffer = ReplayBuffer()
    options = {"frames_per_batch": 5, "total_frames": 23, "reset_at_each_iter": True}
    with MultiAsyncCollector(
        Growing(), num_workers=2, replay_buffer=buffer, **options
    ) as collector:
        collector.start()
        assert collector.wait(60)
    sizes = [len(buffer[row]["observation"]) for row in range(len(buffer))]
    assert sizes == [1, 2, 3, 1, 2] * 4 + [1, 2, 3]


@slow
def test_a_slow_worker_is_cut_short():
    sources = [Troubled, partial(Troubled, pause=0.05)]
    with MultiSyncCollector(sources, frames_per_batch=4000, preemptive_threshold=0.5) as collector:
        batches = [batch for batch, _ in zip(collector, range(2), strict=False)]
    for fast, slow in (batch["collector", "mask"].sum(1).tolist() for batch in batches):
        assert (fast, slow < 1000) == (2000, True)
    assert_counts_up(torch.cat([batch[batch["collector", "mask"]] for batch in batches]))


@slow
def test_large_batches_are_never_overwritten_and_a_break_leaves_nothing():
    collector = MultiAsyncCollector(["CartPole-v1"], frames_per_batch=3000, seed=0)
    batches = [batch for batch, _ in zip(collector, range(4), strict=False)]
    collector.shutdown()
    collector.shutdown()
    assert_same(torch.cat(batches), collect("CartPole-v1", 12_000, batch=3000, kind=Collector))


@slow
@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ("raises", r"(?s)Worker 1 raised RuntimeError: the motor is on fire.*in raises"),
        ("quits", "Worker 1 raised SystemExit"),
        ("exits", "Worker 1 exited with code 3"),
        ("hangs", r"(?s)Worker 1 hung.*in hangs"),
    ],
)
def test_a_failure_names_the_worker_and_keeps_the_rows(trouble, message):
    buffer, sources = tensor_buffer(), [Counter, partial(Troubled, trouble)]
    options = {"frames_per_batch": 2000, "replay_buffer": buffer, "worker_timeout": 1.5}
    with pytest.raises(WorkerError, match=message), MultiSyncCollector(sources, **options) as one:
        list(iter(one))
    own = buffer["collector", "traj_ids"].flip(0).unique_consecutive(return_counts=True)[1]
    assert own[:17].tolist() == [2] + [3] * 16  # The failed worker's 50 steps come last.
    assert_counts_up(buffer[:])


@slow
@pytest.mark.parametrize("use_buffers", [True, False])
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


@slow
def test_workers_that_wait_for_a_slow_learner_are_not_hung():
    sources = [partial(Troubled, pause=0.002)] * 2
    options = {"frames_per_batch": 50, "total_frames": 500, "worker_timeout": 1}
    with MultiAsyncCollector(sources, **options) as collector:
        for number, _ in enumerate(collector):
            time.sleep(1.5 if number in (0, 4) else 0)
    assert collector.frames == 500


@slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (MultiSyncCollector, {"preemptive_threshold": 0.5, "cat_results": 0}),
        (MultiSyncCollector, {"reset_at_each_iter": True, "num_envs": 4, "cat_results": 0}),
        (MultiAsyncCollector, {}),
    ],
)
def test_random_frames_are_counted_over_all_workers(kind, options):
    sources = [Troubled, partial(Troubled, pause=0.01)]
    policy = lambda seen: {"action": seen[..., 0] * 0, "acted": 1}  # noqa: E731
    steps = collect(sources, 300, policy, 25, kind=kind, init_random_frames=200, **options)
    assert steps["acted"].sum() == 100
    assert kind is MultiAsyncCollector or steps["acted"][200:].all()


@slow
def test_each_sync_batch_gets_new_weights_and_new_episodes():
    policy, options = Constant(0), {"update_at_each_batch": True, "reset_at_each_iter": True}
    lengths = [{"length": 2}, {"length": 9}]
    with MultiSyncCollector(
        [Counter] * 2, policy, frames_per_batch=6, create_env_kwargs=lengths, **options
    ) as collector:
        for action in (0, 1, 0):
            policy.action.data.fill_(action)
            batch = collector.next()
            assert (batch["action"] == action).all()
            assert batch["observation"][..., 0].tolist() == [[0, 1, 0], [0, 1, 2]]


@slow
def test_the_background_refuses_to_push_weights_by_itself():
    options = {
        "frames_per_batch": 5,
        "replay_buffer": tensor_buffer(),
        "update_at_each_batch": True,
    }
    collector = MultiSyncCollector([Counter], Constant(), **options)
    with collector, pytest.raises(InputError, match="update_policy_weights_"):
        collector.start()


@slow
def test_a_worker_has_the_command_line_and_all_the_time_given_to_close(tmp_path):
    class SlowToClose(Counter):
        def close(self):
            time.sleep(4)
            (tmp_path / "argv").write_text(repr(sys.argv))

    MultiSyncCollector([SlowToClose], frames_per_batch=5).shutdown(timeout=30)
    assert (tmp_path / "argv").read_text() == repr(sys.argv)


@slow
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


@slow
def test_a_failed_postproc_ends_the_workers_episodes():
    options = {"frames_per_batch": 4, "postproc": FailsOnce(), "replay_buffer": tensor_buffer()}
    with MultiAsyncCollector([Counter], **options) as collector:
        collector.next()
        with pytest.raises(ValueError, match="once"):
            collector.next()
        collector.next()
    assert_counts_up(collector.replay_buffer[:])


@slow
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


@slow
@pytest.mark.skipif(not hasattr(signal, "SIGRTMIN"), reason="needs real-time signals")
def test_a_death_by_a_signal_with_no_name_is_a_worker_error():
    number = signal.SIGRTMIN + 1
    with pytest.raises(WorkerError, match=f"was killed by signal {number}"):
        MultiAsyncCollector([partial(signal.raise_signal, number)], frames_per_batch=1)


@slow
def test_bad_input_in_a_worker_stays_bad_input():
    with pytest.raises(InputError, match="Did you mean 'CartPole-v1'"):
        MultiAsyncCollector(["CartPol-v1"], frames_per_batch=1, max_restarts=3)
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


@slow
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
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
