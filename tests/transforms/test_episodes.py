"""The transforms that follow an episode."""

import pytest
import torch
from tensordict import TensorDict

from rbtool.errors import InputError
from rbtool.transforms import CatFrames, Compose, RenameTransform, RewardSum, StepCounter
from tests.transforms.steps import column, following_root, reset, step


def steps(observations, done=None, ids=None):
    """Each successor is its observation plus one, and each reward is its observation."""
    observation = column(observations)
    shape = observation.shape[:-1]
    outcome = {"observation": observation + 1, "reward": observation}
    outcome["done"] = column(done, torch.bool) if done else torch.zeros_like(observation).bool()
    names = [None] * (len(shape) - 1) + ["time"]
    data = TensorDict({"observation": observation, "next": outcome}, shape, names=names)
    return data.set(("collector", "traj_ids"), torch.tensor(ids)) if ids else data


def test_frames_restart_after_done():
    result = CatFrames(3, -1)(steps([1, 2, 3, 7], done=[0, 0, 1, 0]))
    assert result["observation"].tolist() == [[1, 1, 1], [1, 1, 2], [1, 2, 3], [7, 7, 7]]
    assert result["next", "observation"].tolist() == [[1, 1, 2], [1, 2, 3], [2, 3, 4], [7, 7, 8]]


def test_constant_padding_in_each_slice():
    result = CatFrames(3, -1, padding="constant", padding_value=9)(steps([[1, 2], [5, 6]]))
    assert result["observation"].tolist() == [[[9, 9, 1], [9, 1, 2]], [[9, 9, 5], [9, 5, 6]]]
    assert result["next", "observation"][1].tolist() == [[9, 5, 6], [5, 6, 7]]


def test_future_frames_stop_at_a_slices_padding():
    data = steps([1, 2, 0]).set("mask", torch.tensor([True, True, False]))
    result = CatFrames(2, -1, "observation", future=True, mask_key="padded")(data)
    assert result["observation"][:2].tolist() == [[1, 2], [2, 2]]
    assert result["padded"][:2].tolist() == [[False, False], [False, True]]
    with pytest.raises(InputError, match="not in a collector"):
        reset(CatFrames(2, -1, future=True), column([1]))


def test_frames_as_an_inverse():
    transform = CatFrames(2, -1, as_inverse=True)
    assert transform.inv(steps([1, 2]))["observation"].tolist() == [[1, 1], [1, 2]]
    assert transform(steps([1, 2]))["observation"].tolist() == [[1], [2]]
    assert transform.inv(TensorDict(action=1))["action"] == 1


def test_frames_need_the_dimension():
    with pytest.raises(InputError, match="UnsqueezeTransform"):
        CatFrames(2, -2)(steps([1, 2]))


@pytest.mark.parametrize(("dim", "padding"), [(-3, "same"), (-2, "constant"), (-1, "same")])
def test_a_collector_and_a_batch_stack_images_alike(dim, padding):
    transform, frames = CatFrames(3, dim, padding=padding), torch.rand(2, 5, 2, 3, 4)
    data = {"observation": frames[:, :-1], "next": {"observation": frames[:, 1:]}}
    batch = transform(TensorDict(data, [2, 4], names=[None, "time"]))
    root = reset(transform, frames[:, 0])
    for time in range(4):
        assert root["observation"].equal(batch["observation"][:, time])
        root = following_root(step(transform, root, frames[:, time + 1]))
        assert root["observation"].equal(batch["next", "observation"][:, time])


def test_interleaved_episodes_are_followed_by_id():
    chain = Compose(RewardSum(), StepCounter(), CatFrames(2, -1))
    result = chain(steps([1, 10, 2, 11, 5], ids=[4, 3, 4, 3, 5]))
    assert result["observation"].tolist() == [[1, 1], [10, 10], [1, 2], [10, 11], [5, 5]]
    assert result["next", "episode_reward"].flatten().tolist() == [1, 10, 3, 21, 5]
    assert result["episode_reward"].flatten().tolist() == [0, 0, 1, 10, 0]
    assert result["step_count"].flatten().tolist() == [0, 0, 1, 1, 0]


def test_a_step_limit_on_a_batch():
    result = StepCounter(2)(steps([0] * 5, done=[1, 0, 0, 0, 0]))
    assert result["next", "step_count"].flatten().tolist() == [1, 1, 2, 1, 2]
    assert result["next", "truncated"].flatten().tolist() == [0, 0, 1, 0, 1]
    assert result["next", "done"].flatten().tolist() == [1, 0, 1, 0, 1]


@pytest.mark.parametrize("update_done", [True, False])
def test_a_step_limit_in_a_collector(update_done):
    transform = StepCounter(2, update_done=update_done)
    first = step(transform, reset(transform, column([0])), column([0]))
    second = step(transform, following_root(first), column([0]))
    assert not first["truncated"] and second["truncated"]
    assert second["done"] == update_done and not second["terminated"]


@pytest.mark.parametrize("transform", [CatFrames(2, -1), RewardSum(), StepCounter()])
def test_a_batch_without_time_is_refused(transform):
    for data in (steps([1, 2]).rename(None), steps([1, 2])[0], steps([1, 2]).to_dict()):
        with pytest.raises(InputError, match=r"slice sampler.*collector's transform"):
            transform(data)


def test_episode_state_survives_later_transforms_and_partial_resets():
    visible = ["observation", "step_count", "episode_reward"]

    def rescale_in_place(data):
        for key in visible:
            data[key].mul_(10)

    rename = RenameTransform(visible, ["frames", "count", "total"])
    chain = Compose(CatFrames(2, -1), StepCounter(), RewardSum(), rescale_in_place, rename)
    root = following_root(step(chain, reset(chain, column([1, 1])), column([2, 2])))
    root[1:] = reset(chain, column([7]))
    next = step(chain, root, column([3, 8]), reward=2.0)
    assert next["frames"].tolist() == [[20, 30], [70, 80]]
    assert next["count"].tolist() == [[20], [10]]
    assert next["total"].tolist() == [[30], [20]]


def test_two_stacks_of_one_key_keep_their_own_history():
    chain = Compose(CatFrames(2, -1, out_keys="short"), CatFrames(3, -1, out_keys="long"))
    next = step(chain, reset(chain, column([1])), column([2]))
    assert (next["short"].tolist(), next["long"].tolist()) == ([[1, 2]], [[1, 1, 2]])
