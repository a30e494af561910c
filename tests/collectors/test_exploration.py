"""Noise follows its schedule, and a warm-up has exactly `init_random_frames` frames."""

import gymnasium
import pytest
import torch
from tensordict.nn import InteractionType, TensorDictModule, interaction_type

from rbtool import (
    Collector,
    EpsilonGreedy,
    GaussianNoise,
)
from tests.collectors.support import (
    AsyncInThreads,
    Constant,
    SyncInThreads,
    collect,
)
from tests.helpers import Counter, assert_same


def test_epsilon_follows_its_schedule():
    steps = collect(Counter, 6000, Constant(), 500, exploration=EpsilonGreedy(1.0, 0.0, 4000))
    shares = steps["action"].float().reshape(3, -1).mean(1)
    torch.testing.assert_close(shares, torch.tensor([0.375, 0.125, 0]), atol=0.04, rtol=0)
    assert shares[2] == 0


def test_gaussian_noise_is_scaled_to_the_bounds_and_clipped():
    still = lambda x: torch.zeros(*x.shape[:-1], 1)  # noqa: E731
    options = {"num_envs": 2, "exploration": GaussianNoise(0.1)}
    runs = [collect("Pendulum-v1", 2000, still, batch, **options) for batch in (7, 500)]
    assert_same(*runs)
    assert runs[0]["action"].std() == pytest.approx(0.2, abs=0.02)
    assert collect("Pendulum-v1", 50, still, exploration=GaussianNoise(9))["action"].max() == 2


@pytest.mark.parametrize("kind", ["random", "deterministic", InteractionType.MEAN])
def test_exploration_type_sets_the_interaction_type(kind):
    before, seen = interaction_type(), set()
    collect(Counter, 2, lambda _: seen.add(interaction_type()) or 0, exploration_type=kind)
    assert seen == {InteractionType(kind)}
    assert interaction_type() == before


def test_random_frames_come_first_and_have_blank_extras():
    policy = TensorDictModule(
        lambda x: (torch.tensor(0), x[0] - 9, x), ["observation"], ["action", "log_prob", "_hidden"]
    )
    steps = collect(Counter, 60, policy, init_random_frames=40)
    assert 5 < steps["action"][:40].sum() < 35
    assert not steps["action"][40:].any()
    assert not steps["log_prob"][:40].any()
    assert steps["log_prob"][40:].tolist() == (steps["observation"][40:, 0] - 9).tolist()
    assert "_hidden" not in steps


def test_steps_that_a_reset_drops_do_not_count_as_random_frames():
    policy = lambda seen: {"action": seen[..., 0] * 0, "acted": 1}  # noqa: E731
    options = {"num_envs": 4, "reset_at_each_iter": True, "init_random_frames": 20}
    assert collect(Counter, 25, policy, 5, **options)["acted"].tolist() == [0] * 20 + [1] * 5


def marking_policy(observation):
    return {"action": observation[..., :1] * 0, "acted": torch.ones(observation.shape[:-1])}


def warm_up(kind, random_frames, batch=7, **options):
    options |= {"frames_per_batch": batch, "total_frames": 42, "init_random_frames": random_frames}
    with kind("Pendulum-v1", marking_policy, seed=0, **options) as collector:
        return torch.cat(list(collector))


@pytest.mark.parametrize("num_envs", [1, 2, 3, 4])
@pytest.mark.parametrize("random_frames", [1, 5, 12])
def test_the_first_frames_of_several_environments_are_random(num_envs, random_frames):
    steps = warm_up(Collector, random_frames, num_envs=num_envs)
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


@pytest.mark.parametrize(
    ("kind", "random_frames", "options"),
    [
        (SyncInThreads, 5, {"cat_results": 0}),
        (SyncInThreads, 11, {"cat_results": 0, "preemptive_threshold": 0.5}),
        (SyncInThreads, 9, {"cat_results": 0, "num_envs": 2, "reset_at_each_iter": True}),
        (AsyncInThreads, 17, {"num_envs": 3}),
    ],
)
def test_workers_share_the_random_frames(kind, random_frames, options):
    steps = warm_up(kind, random_frames, num_workers=2, **options)
    assert (steps["action"] != 0).sum() == random_frames == (steps["acted"] == 0).sum()


def test_sync_and_single_agree_when_the_warm_up_ends_within_a_round():
    noise = {"exploration": GaussianNoise(1, 0.1, 40), "batch": 42}
    joint = warm_up(SyncInThreads, 8, num_workers=3, num_envs=2, cat_results=0, **noise)
    alone = warm_up(Collector, 8, num_envs=6, **noise)
    assert (joint["acted"] == 0).sum() == 8
    assert torch.equal(joint["action"].sort(0).values, alone["action"].sort(0).values)
