"""Transforms of rewards."""

import pytest
from tensordict import TensorDict

from rbtool import transforms as T
from tests.transforms.steps import column, reset, step


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.RewardScaling(1, 2), [-3, 1, 7]),
        (T.RewardScaling(1, 2, standard_normal=True), [-1.5, -0.5, 1]),
        (T.RewardClipping(-1, 1), [-1, 0, 1]),
        (T.RewardClipping(clamp_max=0.5), [-2, 0, 0.5]),
        (T.BinarizeReward(), [0, 0, 1]),
    ],
)
def test_rewards(transform, expected):
    data = TensorDict({"next": {"reward": column([-2, 0, 3])}}, [3])
    assert transform(data)["next", "reward"].flatten().tolist() == expected
    root = reset(transform, column([0]))
    assert step(transform, root, column([0]), reward=3.0)["reward"] == expected[2]
