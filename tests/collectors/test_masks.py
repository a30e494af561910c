from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from rbtool import Collector, EpsilonGreedy, InputError, ReplayBuffer
from tests.collectors.support import collect, vector
from tests.helpers import Counter, assert_same

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
MASKS = np.array([[1, 0, 1, 1], [0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0]], np.int8)


class Choosy(Counter):
    """Its actions are 5 to 8, and each step allows other ones."""

    action_space = spaces.Discrete(4, start=5)

    def __init__(self, place="info"):
        super().__init__()
        self.place = place
        if place == "observation":
            mask = spaces.Box(0, 1, (4,), np.int8)
            self.observation_space = spaces.Dict(count=Counter.observation_space, action_mask=mask)

    def reset(self, **arguments):
        return self._masked(super().reset(**arguments)[0])

    def step(self, action):
        count, *outcome, _ = super().step(action)
        observation, info = self._masked(count)
        return observation, *outcome, info

    def _masked(self, count):
        mask = MASKS[int(count[0])]
        if self.place == "observation":
            return {"count": count, "action_mask": mask}, {}
        return count, {"action_mask": mask.tolist()} if self.place == "info" else {}


def add_mask(step):
    step["action_mask"] = torch.from_numpy(MASKS)[step["observation"][:, 0].long()].bool()


PLACES = {
    "info": {"env": Choosy, "info_keys": ["action_mask"]},
    "observation": {"env": partial(Choosy, "observation"), "num_envs": 3},
    "transform": {"env": partial(Choosy, None), "transform": add_mask, "num_envs": 3},
    "vector": {"env": vector(AutoresetMode.NEXT_STEP, Choosy, place="observation")},
}


def always_five(observation):
    count = observation["count"] if isinstance(observation, dict) else observation
    return torch.full(count.shape[:-1], 5)


def masks_of(steps):
    return steps["action_mask" if "action_mask" in steps else ("observation", "action_mask")].bool()


@pytest.mark.parametrize(
    "drawing",
    [
        {},
        {"policy": always_five, "init_random_frames": 9000},
        {"policy": always_five, "exploration": EpsilonGreedy(1.0)},
    ],
)
@pytest.mark.parametrize("place", PLACES)
def test_drawn_actions_are_uniform_over_the_allowed_ones(place, drawing):
    steps = collect(frames=900, batch=100, **PLACES[place], **drawing)
    masks, chosen = masks_of(steps), torch.eye(4)[steps["action"] - 5]
    assert not chosen[~masks].any()
    for mask in torch.from_numpy(MASKS[:3]):
        shares = chosen[(masks == mask).all(1)].mean(0)
        torch.testing.assert_close(shares, mask / mask.sum(), atol=0.1, rtol=0)


def test_taxi_takes_only_allowed_actions_however_it_is_cut_into_batches():
    options = {"info_keys": ["action_mask"], "num_envs": 2}
    steps, again = (collect(TAXI, 500, batch=batch, **options) for batch in (7, 500))
    assert steps["action_mask"].gather(1, steps["action"][:, None]).all()
    assert_same(steps, again)


def test_a_mask_holds_on_the_way_to_a_list_storage():
    buffer, options = ReplayBuffer(), {"frames_per_batch": 30, "total_frames": 30}
    list(Collector(Choosy("observation"), replay_buffer=buffer, **options))
    assert {int(buffer[row]["action"]) for row in range(1, 30, 3)} == {6}


def test_a_policy_s_own_choice_is_kept():
    steps = collect(frames=9, policy=always_five, exploration=EpsilonGreedy(0.0), **PLACES["info"])
    assert steps["action"].tolist() == [5] * 9


class FirstAllowed:
    takes_mask = True

    def __call__(self, observation, action_mask):
        assert action_mask.dtype == torch.bool
        return 5 + action_mask.long().argmax(-1)


@pytest.mark.parametrize("place", PLACES)
def test_a_policy_can_ask_for_the_mask(place):
    steps = collect(frames=18, policy=FirstAllowed(), **PLACES[place] | {"info_keys": None})
    assert torch.equal(steps["action"], 5 + masks_of(steps).long().argmax(-1))


def test_a_missing_or_misshapen_mask_is_refused():
    with pytest.raises(InputError, match="there is none"):
        collect(Counter, 3, FirstAllowed())
    with pytest.raises(InputError, match="there are 2 actions"):
        collect(Counter, 3, transform=add_mask)
