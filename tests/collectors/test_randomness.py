import numpy as np
import torch

from rbtool import (
    Collector,
)
from rbtool.collectors.randomness import RandomStreams
from tests.collectors.support import (
    collect,
)
from tests.helpers import Counter, assert_same


def test_a_seed_repeats_and_neighbouring_seeds_share_no_stream():
    runs = [collect("CartPole-v1", 40, seed=seed, num_envs=4) for seed in (0, 0, 1)]
    assert_same(runs[0], runs[1])
    assert len(torch.cat([run["observation"][:4] for run in runs[1:]]).unique(dim=0)) == 8


def test_no_two_environments_get_one_seed():
    seeds = np.concatenate(
        [
            np.arange(found.start, found.stop)
            for seed in range(5)
            for restarts in (0, 1)
            for places in (range(8000), range(8000, 16_000))
            for found in [
                RandomStreams(seed, range(1), places, 16_000, restarts=restarts).env_seeds()
            ]
        ]
    )
    assert len(np.unique(seeds)) == len(seeds) == 5 * 2 * 16_000
    assert seeds.max() < 2**31
    starts = sorted(
        RandomStreams(seed, range(1), range(1), 1).env_seeds()[0] for seed in range(1000)
    )
    assert np.diff(starts).min() > 400_000


def test_the_data_does_not_depend_on_how_it_is_cut_into_batches():
    assert_same(*(collect("Pendulum-v1", 300, batch=batch, num_envs=2) for batch in (7, 300)))


def test_a_large_batch_draws_ahead_the_same_actions_as_a_small_one():
    def actions(count, steps_per_batch):
        steps = collect("Pendulum-v1", count * 300, batch=count * steps_per_batch, num_envs=count)
        return steps["action"].reshape(300, count)

    assert torch.equal(actions(16, 7)[:, :2], actions(2, 300))


def test_a_stochastic_policy_repeats_and_leaves_torch_s_generator_alone():
    before = torch.get_rng_state()
    runs = [collect(Counter, 40, lambda _: torch.randint(2, ()), batch) for batch in (3, 40)]
    assert_same(*runs)
    assert torch.equal(before, torch.get_rng_state())


def test_set_seed_gives_a_new_collector_s_data():
    collector = Collector("Pendulum-v1", frames_per_batch=7, seed=1)
    batches = iter(collector)
    next(batches)
    assert collector.set_seed(0) == 0
    assert_same(*(b.exclude("collector") for b in (next(batches), collect("Pendulum-v1", 7))))
