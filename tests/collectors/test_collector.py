from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from tensordict.nn import TensorDictModule

from rbtool import Collector, InputError, LazyTensorStorage, ReplayBuffer
from tests.collectors.support import collect, episodes, vector
from tests.helpers import Counter, assert_same

SOURCES = {
    "one": (Counter, 1),
    "one, reusing its array": (partial(Counter, reuse_array=True), 1),
    "several": (Counter, 4),
    "several, reusing their arrays": (partial(Counter, reuse_array=True), 4),
    "copies of one object": (Counter(), 2),
    **{mode.value: (vector(mode), 1) for mode in AutoresetMode},
    "NextStep, reusing": (vector(AutoresetMode.NEXT_STEP, reuse_array=True), 1),
    "Disabled, reusing": (vector(AutoresetMode.DISABLED, reuse_array=True), 1),
    "SameStep, reusing": (vector(AutoresetMode.SAME_STEP, reuse_array=True), 1),
}


@pytest.mark.parametrize("batch", [1, 7, 100])
@pytest.mark.parametrize("source", SOURCES)
def test_only_true_transitions_are_stored(source, batch):
    env, num_envs = SOURCES[source]
    found = episodes(collect(env, 60, batch=batch, num_envs=num_envs))
    assert len(found) == 20
    for episode in found:
        assert episode["observation"].flatten().tolist() == [0, 1, 2]
        assert episode["next", "observation"].flatten().tolist() == [1, 2, 3]
        assert episode["next", "terminated"].flatten().tolist() == [False, False, True]
        assert episode["next", "reward"].sum() == 3


def test_a_time_limit_is_no_terminal():
    steps = collect("Pendulum-v1", 400, batch=150)
    assert not steps["next", "terminated"].any()
    assert steps["next", "truncated"].flatten().nonzero().flatten().tolist() == [199, 399]
    assert steps["next", "done"].shape == steps["next", "reward"].shape == (400, 1)
    assert 1.9 < steps["action"].abs().max() <= 2


def test_batches_are_exact_named_and_never_overwritten():
    with Collector("CartPole-v1", frames_per_batch=7, total_frames=25, num_envs=3) as collector:
        pairs = [(batch, batch.clone()) for batch in collector]
    assert [len(batch) for batch, _ in pairs] == [7, 7, 7, 4]
    assert len(collector) == 4
    for batch, copy in pairs:
        assert batch.names == ["time"]
        assert_same(batch, copy)


def test_collecting_again_starts_fresh_episodes(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    for _ in range(2):
        with Collector(Counter, frames_per_batch=5, total_frames=5, replay_buffer=buffer) as one:
            assert list(one) == [None]
        buffer.dumps(tmp_path)
        buffer = ReplayBuffer.load(tmp_path)
    assert buffer["collector", "traj_ids"].tolist() == [0, 0, 0, 1, 1, 2, 2, 2, 3, 3]
    assert buffer["next", "done"].flatten().nonzero().flatten().tolist() == [2, 7]
    assert buffer.metadata.action_space == spaces.Discrete(2)
    with pytest.raises(InputError, match="observation_space"):
        Collector("Pendulum-v1", frames_per_batch=1, replay_buffer=buffer)


def test_an_error_keeps_the_steps_before_it():
    buffer, env = ReplayBuffer(storage=LazyTensorStorage()), Counter(fail_at=50)
    collector = Collector(env, frames_per_batch=40, replay_buffer=buffer)
    with pytest.raises(RuntimeError, match="on fire"), collector:
        list(iter(collector))
    assert (len(buffer), env.closed) == (50, True)


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("kind", ["function", "tensordict module"])
def test_the_policy_acts_on_the_stored_observation(kind, num_envs):
    def policy(observation):
        assert not torch.is_grad_enabled()
        return (observation[..., 0] == 1).long()

    if kind == "tensordict module":
        policy = TensorDictModule(policy, in_keys=["observation"], out_keys=["action"])
    steps = collect(Counter, 18, policy, num_envs=num_envs)
    assert steps["action"].tolist() == (steps["observation"][:, 0] == 1).tolist()


@pytest.mark.parametrize(
    ("action", "message"), [(torch.zeros(2), r"shape \[2\]"), (torch.tensor(0.5), "whole numbers")]
)
def test_an_action_that_does_not_fit_is_refused(action, message):
    with pytest.raises(InputError, match=message):
        collect(Counter, 3, lambda _: action)


class Echo(gymnasium.Env):
    """Observes its last action, and then spoils the array that it was given."""

    action_space = observation_space = spaces.Dict(
        move=spaces.Box(-1, 1, (2,), np.float64),
        pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    )

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert action in self.action_space
        observation = {**action, "move": action["move"].copy()}
        action["move"][:] = 9
        return observation, 0.0, False, False, {}


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("policy", [None, lambda observation: observation])
def test_nested_spaces_keep_their_dtypes(policy, num_envs):
    steps = collect(Echo, 20, policy, num_envs=num_envs)
    assert_same(steps["action"], steps["next", "observation"])
    assert steps["action", "move"].dtype == torch.float64
    assert steps["action", "pair", "1"].dtype == torch.int8
