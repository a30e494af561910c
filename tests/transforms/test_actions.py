"""Transforms that serve a policy."""

import pytest
import torch
from tensordict import TensorDict

from rbtool import transforms as T
from rbtool.errors import InputError
from tests.transforms.steps import column, reset, step


def test_actions_that_the_task_lacks_are_redrawn():
    torch.manual_seed(0)
    transform = T.DiscreteActionProjection(2, 4)
    actions = torch.tensor([0, 1] + [3] * 50)
    projected = transform.inv(TensorDict({"action": actions}, [52]))["action"]
    assert projected[:2].tolist() == [0, 1] and set(projected[2:].tolist()) == {0, 1}
    with pytest.raises(InputError, match="from 0 to 3"):
        transform.inv(TensorDict(action=4))


def test_one_hot_actions_are_narrowed_and_widened():
    transform = T.DiscreteActionProjection(2, 4)
    narrow = transform.inv(TensorDict(action=torch.tensor([False, True, False, False])))
    assert narrow["action"].tolist() == [0, 1]
    assert transform(narrow)["action"].tolist() == [0, 1, 0, 0]
    with pytest.raises(InputError, match="max_actions=4"):
        transform.inv(narrow)


def test_gsde_noise_lasts_for_an_episode():
    transform = T.gSDENoise(state_dim=3, action_dim=2)
    torch.manual_seed(0)
    expected = torch.randn(1, 2, 3)
    torch.manual_seed(0)
    root = reset(transform, column([0]))
    assert step(transform, root, column([0]))["_eps_gSDE"].equal(expected)
    assert not reset(transform, column([0]))["_eps_gSDE"].equal(expected)
    assert reset(T.gSDENoise(), column([0]))["_eps_gSDE"].tolist() == [[0]]
