import gymnasium
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import FrameStackObservation, TimeAwareObservation

from rbtool.envs.gymnasium_envs import stack_frames


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make("CartPole-v1"),
        lambda: gymnasium.make("Blackjack-v1"),
        lambda: TimeAwareObservation(gymnasium.make("CartPole-v1"), flatten=False),
    ],
    ids=["box", "tuple", "dict"],
)
def test_a_policy_sees_the_stacks_that_gymnasium_makes(make):
    ours, theirs = stack_frames(make(), 3), FrameStackObservation(make(), 3, padding_type="reset")
    assert ours.observation_space == theirs.observation_space
    for seed in (0, 1):
        seen = [[env.reset(seed=seed), *map(env.step, [1] * 4)] for env in (ours, theirs)]
        assert data_equivalence(*seen, exact=True)
