"""Which frames sync and async workers make, with the workers in threads."""

import time
from functools import partial

import pytest
import torch
from gymnasium.vector import AutoresetMode

from rbtool import (
    GaussianNoise,
    InputError,
    ReplayBuffer,
)
from tests.collectors.support import (
    AsyncInThreads,
    Constant,
    FailsOnce,
    Growing,
    SyncInThreads,
    Troubled,
    assert_counts_up,
    collect,
    episodes,
    tensor_buffer,
    vector,
)
from tests.helpers import Counter, assert_same


def test_sync_gives_the_data_of_single():
    torch.manual_seed(0)
    options = {"batch": 7, "init_random_frames": 12, "exploration": GaussianNoise(1, 0.1, 40)}
    policy = lambda observation: observation[..., :1] * 2  # noqa: E731
    joint = collect(
        "Pendulum-v1", 61, policy, kind=SyncInThreads, num_workers=2, num_envs=2,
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


def test_sync_stacks_exact_batches_of_any_environments():
    sources = [vector(mode) for mode in AutoresetMode]
    with SyncInThreads(sources, frames_per_batch=7, total_frames=25) as collector:
        batches = list(collector)
    assert [int(batch["collector", "mask"].sum()) for batch in batches] == [7, 7, 7, 4]
    assert (len(collector), len(batches[0]), batches[0].names) == (4, 3, [None, "time"])
    assert_counts_up(torch.cat([batch[batch["collector", "mask"]] for batch in batches]))


def test_async_workers_go_on_in_the_background_with_changing_shapes():
    buffer = ReplayBuffer()
    options = {"frames_per_batch": 5, "total_frames": 23, "reset_at_each_iter": True}
    with AsyncInThreads(Growing(), num_workers=2, replay_buffer=buffer, **options) as collector:
        collector.start()
        assert collector.wait(60)
    sizes = [len(buffer[row]["observation"]) for row in range(len(buffer))]
    assert sizes == [1, 2, 3, 1, 2] * 4 + [1, 2, 3]


def test_a_slow_worker_is_cut_short():
    sources = [Troubled, partial(Troubled, pause=0.05)]
    with SyncInThreads(sources, frames_per_batch=4000, preemptive_threshold=0.5) as collector:
        batches = [batch for batch, _ in zip(collector, range(2), strict=False)]
    for fast, slow in (batch["collector", "mask"].sum(1).tolist() for batch in batches):
        assert (fast, slow < 1000) == (2000, True)
    assert_counts_up(torch.cat([batch[batch["collector", "mask"]] for batch in batches]))


@pytest.mark.slow
def test_workers_that_wait_for_a_slow_learner_are_not_hung():
    sources = [partial(Troubled, pause=0.002)] * 2
    options = {"frames_per_batch": 50, "total_frames": 500, "worker_timeout": 1}
    with AsyncInThreads(sources, **options) as collector:
        for number, _ in enumerate(collector):
            time.sleep(1.5 if number == 4 else 0)
    assert collector.frames == 500


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (SyncInThreads, {"preemptive_threshold": 0.5, "cat_results": 0}),
        (SyncInThreads, {"reset_at_each_iter": True, "num_envs": 4, "cat_results": 0}),
        (AsyncInThreads, {}),
    ],
)
def test_random_frames_are_counted_over_all_workers(kind, options):
    sources = [Troubled, partial(Troubled, pause=0.01)]
    policy = lambda seen: {"action": seen[..., 0] * 0, "acted": 1}  # noqa: E731
    steps = collect(sources, 300, policy, 25, kind=kind, init_random_frames=200, **options)
    assert steps["acted"].sum() == 100
    assert kind is AsyncInThreads or steps["acted"][200:].all()


def test_each_sync_batch_gets_new_weights_and_new_episodes():
    policy, options = Constant(0), {"update_at_each_batch": True, "reset_at_each_iter": True}
    lengths = [{"length": 2}, {"length": 9}]
    with SyncInThreads(
        [Counter] * 2, policy, frames_per_batch=6, create_env_kwargs=lengths, **options
    ) as collector:
        for action in (0, 1, 0):
            policy.action.data.fill_(action)
            batch = collector.next()
            assert (batch["action"] == action).all()
            assert batch["observation"][..., 0].tolist() == [[0, 1, 0], [0, 1, 2]]


def test_the_background_refuses_to_push_weights_by_itself():
    options = {
        "frames_per_batch": 5,
        "replay_buffer": tensor_buffer(),
        "update_at_each_batch": True,
    }
    collector = SyncInThreads([Counter], Constant(), **options)
    with collector, pytest.raises(InputError, match="update_policy_weights_"):
        collector.start()


def test_a_failed_postproc_ends_the_workers_episodes():
    options = {"frames_per_batch": 4, "postproc": FailsOnce(), "replay_buffer": tensor_buffer()}
    with AsyncInThreads([Counter], **options) as collector:
        collector.next()
        with pytest.raises(ValueError, match="once"):
            collector.next()
        collector.next()
    assert_counts_up(collector.replay_buffer[:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cat_results": 1}, "cat_results must be"),
        ({"cat_results": False}, "cat_results must be"),
        ({"preemptive_threshold": 2}, "from 0 to 1"),
        ({"max_restarts": -1}, "max_restarts must be"),
        ({"worker_timeout": 0}, "worker_timeout must be"),
        ({"num_workers": 3}, "lists 2 environments"),
        ({"create_env_kwargs": [{}]}, "lists 1 for 2 workers"),
        ({"create_env_fn": [Counter, "CartPole-v1"]}, "Worker 1's observation_space"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        SyncInThreads(**{"create_env_fn": [Counter] * 2, "frames_per_batch": 1, **options})
