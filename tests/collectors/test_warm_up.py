"""A warm-up has exactly `init_random_frames` random frames."""

import gymnasium
import pytest
import torch

from rbtool import Collector, GaussianNoise, MultiAsyncCollector, MultiSyncCollector
from tests.helpers import Counter


def policy(observation):
    return {"action": observation[..., :1] * 0, "acted": torch.ones(observation.shape[:-1])}


def collect(kind, random_frames, batch=7, **options):
    options |= {"frames_per_batch": batch, "total_frames": 42, "init_random_frames": random_frames}
    with kind("Pendulum-v1", policy, seed=0, **options) as collector:
        return torch.cat(list(collector))


@pytest.mark.parametrize("num_envs", [1, 2, 3, 4])
@pytest.mark.parametrize("random_frames", [1, 5, 12])
def test_the_first_frames_of_several_environments_are_random(num_envs, random_frames):
    steps = collect(Collector, random_frames, num_envs=num_envs)
    expected = [True] * random_frames + [False] * (42 - random_frames)
    assert (steps["action"][:, 0] != 0).tolist() == expected == (steps["acted"] == 0).tolist()


@pytest.mark.parametrize("random_frames", range(1, 12))
def test_steps_that_only_reset_an_environment_do_not_count(random_frames):
    envs = gymnasium.vector.SyncVectorEnv([lambda n=n: Counter(n) for n in (1, 2, 3)])
    options = {"frames_per_batch": 20, "init_random_frames": random_frames}
    acting = lambda seen: {"action": seen[:, 0].long() * 0, "acted": torch.ones(3)}  # noqa: E731
    with Collector(envs, acting, **options) as collector:
        acted = collector.next()["acted"].tolist()
    assert acted == [0] * random_frames + [1] * (20 - random_frames)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "random_frames", "options"),
    [
        (MultiSyncCollector, 5, {"cat_results": 0}),
        (MultiSyncCollector, 11, {"cat_results": 0, "preemptive_threshold": 0.5}),
        (MultiSyncCollector, 9, {"cat_results": 0, "num_envs": 2, "reset_at_each_iter": True}),
        (MultiAsyncCollector, 17, {"num_envs": 3}),
    ],
)
def test_workers_share_the_random_frames(kind, random_frames, options):
    steps = collect(kind, random_frames, num_workers=2, **options)
    assert (steps["action"] != 0).sum() == random_frames == (steps["acted"] == 0).sum()


@pytest.mark.slow
def test_sync_and_single_agree_when_the_warm_up_ends_within_a_round():
    noise = {"exploration": GaussianNoise(1, 0.1, 40), "batch": 42}
    joint = collect(MultiSyncCollector, 8, num_workers=3, num_envs=2, cat_results=0, **noise)
    alone = collect(Collector, 8, num_envs=6, **noise)
    assert (joint["acted"] == 0).sum() == 8
    assert torch.equal(joint["action"].sort(0).values, alone["action"].sort(0).values)
