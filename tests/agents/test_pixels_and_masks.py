from math import exp, log

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pytest import approx
from tensordict import TensorDict

from rbtool import BC, CQL, InputError, Policy
from tests.agents.support import FOUR, LINE, make_batch, make_task, set_affine


@pytest.mark.parametrize(
    ("shape", "first_kernel"),
    [
        ((84, 84), (32, 1, 8, 8)),
        ((4, 84, 84), (32, 4, 8, 8)),
        ((40, 60, 3), (32, 3, 8, 8)),
        ((2, 16, 16, 3), (32, 6, 4, 4)),
        ((8, 8), None),
        ((128,), None),
    ],
)
def test_which_bytes_are_images(shape, first_kernel):
    space = spaces.Box(0, 255, shape, np.uint8)
    policy = Policy.for_task(make_task(space, FOUR), [4])
    assert next((layer.weight.shape for layer in policy.vision), None) == first_kernel
    assert policy(np.stack([space.sample()] * 3)).shape == (3,)


def test_learns_from_where_a_dot_is():
    images, sides = torch.zeros(12, 16, 16, dtype=torch.uint8), torch.arange(12) % 2
    images[torch.arange(12), torch.arange(12), 2 + 9 * sides] = 255
    task = make_task(spaces.Box(0, 255, (16, 16), np.uint8), spaces.Discrete(2))
    agent = BC(task, hidden_sizes=[16])
    for _ in range(60):
        agent.update(TensorDict({"observation": images, "action": sides}, [12]))
    assert agent.policy(images).tolist() == sides.tolist()


def test_masks_limit_the_target_the_penalty_and_the_choice():
    agent = CQL(make_task(actions=FOUR, takes_mask=True), hidden_sizes=[1], gamma=0.9)
    set_affine(agent.core.critic.network, 0, [[1]] * 4, [0, 1, 2, 3])
    set_affine(agent.core.critic.target, 0, [[1]] * 4, [40, 30, 20, 10])
    set_affine(agent.behaviour.network, 0, [[0]] * 4, [0, 0, 5, 5])
    batch = make_batch([0], [0], [0], [0])
    batch["action_mask"] = torch.tensor([[1, 0, 1, 0]])
    batch["next", "action_mask"] = torch.tensor([[1, 1, 0, 0]])
    metrics = agent.update(batch)
    assert metrics["td_error"].item() == approx(0.9 * (30 + (40 + 30) / 2) / 2)
    assert metrics["penalty"].item() == approx(log(1 + exp(2)))
    assert agent.policy([0.0], [0, 0, 1, 1]) == 2
    with pytest.raises(InputError, match="needs an action_mask of 4"):
        agent.policy([0.0])

    batch["action_mask"][:] = batch["next", "action_mask"][:] = 0
    assert all(value.isfinite().all() for value in agent.update(batch).values())
    assert agent.core.critic.network.weights.isfinite().all()


def test_a_mask_in_the_observation_needs_no_argument():
    space = spaces.Dict(action_mask=spaces.MultiBinary(4), x=LINE)
    policy = Policy.for_task(make_task(space, FOUR))
    observations = {"action_mask": np.eye(4, dtype=np.int8), "x": np.zeros((4, 1))}
    assert policy(observations).tolist() == [0, 1, 2, 3]
