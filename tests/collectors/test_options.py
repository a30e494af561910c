import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from tensordict import TensorDict
from torch import nn

from rbtool import (
    Collector,
    EpsilonGreedy,
    GaussianNoise,
    InputError,
    MaxValueWriter,
    MultiAsyncCollector,
    MultiSyncCollector,
    ReplayBuffer,
    compat,
)
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.transforms import VecNorm
from tests.collectors.support import (
    Constant,
    collect,
    episodes,
    tensor_buffer,
    vector,
)
from tests.helpers import Counter, assert_same

WIDE = {"list": {"create_env_fn": partial(Counter, 9), "num_envs": 2}} | {
    mode.value: {"create_env_fn": vector(mode, length=9)} for mode in AutoresetMode
}


@pytest.mark.parametrize("source", WIDE)
def test_a_step_limit_truncates(source):
    options = {"frames_per_batch": 5, "total_frames": 12, "max_frames_per_traj": 2}
    steps = torch.cat(list(Collector(**WIDE[source], **options)))
    assert set(steps.keys()) == {"observation", "action", "next", "collector"}
    assert len(episodes(steps)) == 6
    for episode in episodes(steps):
        assert episode["next", "observation"].flatten().tolist() == [1, 2]
        assert episode["next", "truncated"].flatten().tolist() == [False, True]
        assert not episode["next", "terminated"].any()


@pytest.mark.parametrize("transform", [None, lambda step: step])
@pytest.mark.parametrize("source", WIDE)
def test_reset_restarts_the_chosen_environments(source, transform):
    collector = Collector(**WIDE[source], frames_per_batch=5, transform=transform)
    batches = iter(collector)
    first = next(batches)
    collector.reset(index=[1])
    found = episodes(torch.cat([first, next(batches)]))
    assert [episode["observation"].flatten().tolist()[:4] for episode in found[:2]] == [
        [0, 1, 2, 3],
        [0, 1],
    ]
    assert found[2]["observation"].flatten().tolist()[:2] == [0, 1]
    collector.reset()
    assert next(batches)["observation"].flatten().tolist() == [0, 0, 1, 1, 2]
    with pytest.raises(InputError, match="below 2"):
        collector.reset(2)


def test_reset_at_each_iter_starts_every_batch_anew():
    steps = collect(Counter, 6, batch=2, reset_at_each_iter=True)
    assert steps["observation"].flatten().tolist() == [0, 1] * 3
    assert steps["collector", "traj_ids"].tolist() == [0, 0, 1, 1, 2, 2]


def test_split_trajs_pads_and_masks():
    batch = next(iter(Collector(Counter, frames_per_batch=8, num_envs=2, split_trajs=True)))
    assert batch.names == [None, "time"]
    assert batch["collector", "mask"].sum(1).tolist() == [3, 3, 1, 1]
    assert batch["next", "observation"][..., 0].tolist() == [[1, 2, 3]] * 2 + [[1, 0, 0]] * 2
    assert len(tensor_buffer().extend(batch)) == 8


def test_postproc_runs_before_the_write():
    def postproc(batch):
        batch["_scratch"] = batch["twice"] = batch["observation"] * 2
        batch["observation"] += 1

    buffer = tensor_buffer()
    list(
        Collector(
            Counter, frames_per_batch=2, total_frames=3, postproc=postproc, replay_buffer=buffer
        )
    )
    assert buffer["twice"].flatten().tolist() == [0, 2, 4]
    assert "_scratch" not in buffer[:]
    assert buffer.metadata.observation_space is None


def test_total_episodes_stops_at_the_last_one_s_end():
    collector = Collector(Counter, frames_per_batch=5, total_episodes=4)
    assert [len(batch) for batch in collector] == [5, 5, 2]
    assert (collector.frames, collector.episodes) == (12, 4)


def test_whole_floats_count_frames():
    options = {"init_random_frames": 1e0, "max_frames_per_traj": 2.0}
    noise = EpsilonGreedy(1.0, 0.0, 1e3)
    assert len(collect(Counter, 1e1, Constant(), 4.0, exploration=noise, **options)) == 10


def test_next_gives_one_batch_and_none_at_the_end():
    collector = Collector(Counter, frames_per_batch=3, total_frames=4)
    assert (len(collector.next()), len(collector.next()), collector.next()) == (3, 1, None)


@pytest.mark.parametrize("name", ["policy", "replay_buffer"])
def test_parts_cannot_be_swapped(name):
    with pytest.raises(AttributeError):
        setattr(Collector(Counter, frames_per_batch=1), name, None)


def test_a_state_of_another_kind_is_refused():
    with pytest.raises(InputError, match="no 'frames'"):
        Collector(Counter, frames_per_batch=1).load_state_dict({})


def test_a_state_of_more_workers_is_refused_before_its_weights_are_taken():
    state = Collector(Counter, Constant(1), frames_per_batch=2).state_dict()
    state["transforms"] = [{"0.frozen": True}] * 2
    collector = Collector(Counter, Constant(0), frames_per_batch=2)
    with pytest.raises(InputError, match="transforms of 2 workers, not 1"):
        collector.load_state_dict(state)
    assert collector.next()["action"].tolist() == [0, 0]


def test_torchrl_s_old_names_are_the_same_collectors():
    assert compat.SyncDataCollector is Collector
    assert compat.MultiSyncDataCollector is MultiSyncCollector
    assert compat.MultiaSyncDataCollector is MultiAsyncCollector


def test_create_env_kwargs_reach_an_id_or_a_function():
    assert len(episodes(collect(Counter, 8, create_env_kwargs={"length": 2}))) == 4
    assert len(episodes(collect("Pendulum-v1", 8, create_env_kwargs={"max_episode_steps": 4}))) == 2


def test_any_writer_can_be_filled():
    buffer = ReplayBuffer(storage=LazyTensorStorage(5), writer=MaxValueWriter())
    list(
        Collector("Pendulum-v1", frames_per_batch=20, total_frames=50, replay_buffer=buffer, seed=0)
    )
    best = collect("Pendulum-v1", 50)["next", "reward"].flatten().topk(5).values
    assert sorted(buffer["next", "reward"].flatten().tolist()) == sorted(best.tolist())


def test_a_state_carries_on_in_new_episodes():
    def make(action, seed):
        options = {"frames_per_batch": 5, "total_frames": 12, "seed": seed}
        return Collector("CartPole-v1", Constant(action), transform=VecNorm(), **options)

    first = make(1, seed=0)
    earlier, state = next(iter(first)), first.state_dict()
    twins = [make(0, seed) for seed in (1, 2)]
    for twin in twins:
        twin.load_state_dict(copy.deepcopy(state))
    rests = [torch.cat(list(twin)) for twin in twins]
    assert_same(*rests)
    assert rests[0]["action"].tolist() == [1] * 7
    assert rests[0]["collector", "traj_ids"].min() > earlier["collector", "traj_ids"].max()
    assert twins[0].policy.action == 0


@pytest.mark.parametrize("form", [lambda m: m, nn.Module.state_dict, TensorDict.from_module])
def test_given_weights_never_change_the_user_s_policy(form):
    policy = Constant(0)
    collector = Collector(Counter, policy, frames_per_batch=2)
    batches = iter(collector)
    collector.update_policy_weights_(form(Constant(1)))
    assert (next(batches)["action"].tolist(), policy.action) == ([1, 1], 0)
    collector.update_policy_weights_()
    assert next(batches)["action"].tolist() == [0, 0]
    with pytest.raises(InputError, match="do not fit"):
        collector.update_policy_weights_(nn.Linear(1, 1))


def test_each_device_gets_what_is_meant_for_it():
    class Watcher(nn.Linear):
        def forward(self, observation):
            assert observation.is_meta and self.weight.is_meta
            return 1

    policy = Watcher(1, 1)
    options = {"frames_per_batch": 3, "policy_device": "meta", "storing_device": "meta"}
    assert next(iter(Collector(Counter, policy, **options)))["action"].is_meta
    assert policy.weight.is_cpu
    assert collect(Counter, 3, policy, device="meta", storing_device="cpu")["action"].is_cpu


def test_a_float32_network_takes_float64_observations():
    space = gymnasium.spaces.Box(-9, 9, (3,), np.float64)
    env = gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), np.float64, space)
    assert collect(env, 3, nn.Linear(3, 1))["observation"].dtype == torch.float64


@pytest.mark.gpu
def test_everything_can_run_on_a_gpu():
    policy, seen = nn.Linear(3, 1), set()
    transform = lambda step: seen.add(step["observation"].device.type)  # noqa: E731
    steps = collect("Pendulum-v1", 9, policy, device="cuda", transform=transform)
    assert (steps["action"].is_cuda, policy.weight.is_cpu, seen) == (True, True, {"cuda"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_trajs": True, "replay_buffer": ReplayBuffer()}, "SliceSampler"),
        ({"replay_buffer": []}, "one rbtool buffer"),
        ({"exploration": EpsilonGreedy()}, "random already"),
        ({"policy": Constant(), "exploration": GaussianNoise()}, "EpsilonGreedy"),
        ({"policy": abs, "exploration": EpsilonGreedy(), "exploration_type": "mode"}, "forbids"),
        ({"exploration_type": "determinstic"}, "'deterministic'"),
        ({"env_device": "meta"}, "runs on the CPU"),
        ({"total_frames": 1.5}, "whole number"),
        ({"total_frame": 1}, "Collector has no option 'total_frame'. Did you mean 'total_frames'"),
        ({"policy": 3}, "policy must be callable"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"policy": abs, "exploration": 0.1}, "an EpsilonGreedy or a GaussianNoise"),
        ({"total_episodes": 0}, "total_episodes"),
        ({"info_keys": ["reward"]}, "taken"),
        ({"create_env_kwargs": {"x": 1}, "create_env_fn": Counter()}, "create_env_kwargs"),
    ],
)
def test_options_that_make_no_sense_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Collector(**{"create_env_fn": Counter, "frames_per_batch": 1, **options})
