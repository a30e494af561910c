from functools import partial

import gymnasium
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from tensordict import NonTensorStack
from tensordict.nn import TensorDictModule

from rbtool import Collector, InputError, LazyTensorStorage, ReplayBuffer
from rbtool.transforms import (
    CatFrames,
    DiscreteActionProjection,
    ObservationNorm,
    RewardScaling,
    RewardSum,
    StepCounter,
    gSDENoise,
)
from tests.helpers import Counter

SOURCES = {
    "one": (partial(Counter, reuse_array=True), 1),
    "several": (partial(Counter, reuse_array=True), 2),
    **{
        mode.value: (partial(SyncVectorEnv, [Counter] * 2, autoreset_mode=mode), 1)
        for mode in AutoresetMode
    },
}


def episodes(source, transform, policy=None, frames=12):
    env, num_envs = SOURCES[source]
    options = {"frames_per_batch": 5, "total_frames": frames, "num_envs": num_envs}
    steps = torch.cat(list(Collector(env, policy, transform=transform, **options)))
    ids = steps["collector", "traj_ids"]
    return [steps[ids == episode] for episode in ids.unique()]


@pytest.mark.parametrize("source", SOURCES)
def test_state_restarts_with_each_episode(source):
    chain = [StepCounter(), RewardScaling(0, 10), RewardSum(), CatFrames(2, -1, ["observation"])]
    found = episodes(source, chain)
    assert len(found) == 4
    for episode in found:
        assert episode["step_count"].flatten().tolist() == [0, 1, 2]
        assert episode["next", "episode_reward"].flatten().tolist() == [10, 20, 30]
        assert episode["observation"].tolist() == [[0, 0], [0, 1], [1, 2]]
        assert episode["next", "observation"].tolist() == [[0, 1], [1, 2], [2, 3]]
        assert not any(key.startswith("_") for key in (*episode.keys(), *episode["next"].keys()))


@pytest.mark.parametrize("source", SOURCES)
def test_a_transform_can_end_an_episode(source):
    found = episodes(source, StepCounter(max_steps=2))
    assert len(found) == 6
    for episode in found:
        assert episode["next", "observation"].flatten().tolist() == [1, 2]
        assert episode["next", "truncated"].flatten().tolist() == [False, True]


def test_an_environment_that_cannot_be_reset_early_says_so():
    native = gymnasium.make_vec("CartPole-v1", 2)
    with pytest.raises(InputError, match="num_envs"):
        list(Collector(native, frames_per_batch=9, total_frames=9, transform=StepCounter(2)))


@pytest.mark.parametrize("source", ["one", "several"])
def test_the_policy_sees_what_the_transform_gives(source):
    def label(step):
        step["label"] = NonTensorStack(
            *(f"step {count}" for count in step["step_count"][:, 0].tolist())
        )

    def policy(count, noise):
        assert noise.shape[-2:] == (3, 4)
        return count[..., 0] % 2

    module = TensorDictModule(policy, in_keys=["step_count", "_eps_gSDE"], out_keys=["action"])
    episode = episodes(source, [StepCounter(), label, gSDENoise(4, 3)], module)[-1]
    assert episode["action"].tolist() == [0, 1, 0]
    assert episode["label"] == ["step 0", "step 1", "step 2"]
    assert episode["next", "label"] == ["step 1", "step 2", "step 3"]
    shifted = episodes(source, ObservationNorm(-1.0, 1.0), lambda x: (x[..., 0] < 0).long())[-1]
    assert shifted["action"].tolist() == [1, 0, 0]


def test_the_environment_gets_the_inverse_of_the_stored_action():
    policy, transform = lambda _: torch.tensor(4), DiscreteActionProjection(2, 5)
    steps = next(iter(Collector("CartPole-v1", policy, frames_per_batch=5, transform=transform)))
    assert steps["action"].tolist() == [4] * 5


@pytest.mark.parametrize("on_write", [False, True])
@pytest.mark.parametrize(
    ("transform", "kept"), [(RewardScaling(0, 2), True), (ObservationNorm(1.0, 2.0), False)]
)
def test_changed_observations_no_longer_claim_their_environment(transform, kept, on_write):
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    if on_write:
        buffer.append_transform(transform, invert=True)
    options = {"replay_buffer": buffer, "transform": None if on_write else transform}
    list(Collector("CartPole-v1", frames_per_batch=5, total_frames=10, **options))
    metadata = buffer.metadata
    assert (metadata.env is not None, metadata.observation_space is not None) == (kept, kept)
    assert metadata.action_space is not None


@pytest.mark.parametrize("source", SOURCES)
def test_a_policy_with_a_frame_stack_sees_the_transformed_history(source):
    def policy(stack):
        return {"action": stack[..., 0, 0].long() * 0, "seen": stack[..., 0]}

    policy.frame_stack = 3
    for episode in episodes(source, ObservationNorm(1.0, 1.0), policy):
        assert episode["seen"].tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3]]
        assert episode["observation"].flatten().tolist() == [1, 2, 3]
