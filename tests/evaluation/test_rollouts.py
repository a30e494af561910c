import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FrameStackObservation, TimeAwareObservation, TransformObservation

import rbtool
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.envs.compatibility import describe_mismatch
from rbtool.evaluation.rollouts import episode_returns
from tests.agents.support import make_task


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.make("CartPole-v1"),
        lambda: gymnasium.make("Blackjack-v1"),
        lambda: TimeAwareObservation(gymnasium.make("CartPole-v1"), flatten=False),
    ],
    ids=["box", "tuple", "dict"],
)
def test_a_policy_sees_the_stacks_that_gymnasium_makes(make, monkeypatch):
    theirs = FrameStackObservation(make(), 3, padding_type="reset")
    policy = rbtool.Policy.for_task(make_task(theirs.observation_space, theirs.action_space), [1])
    policy.metadata["frame_stack"], seen = 3, []
    assert describe_mismatch(policy, make()) is None
    monkeypatch.setattr(
        policy, "act", lambda leaves, mask: seen.append(leaves) or torch.ones(1).long()
    )
    episode_returns(policy, make(), [0, 1])

    expected = []
    for seed in (0, 1):
        stack, ends = theirs.reset(seed=seed)[0], [False]
        while not any(ends):
            expected.append(
                [leaf_value(stack, key) for key in leaf_spaces(policy.observation_space)]
            )
            stack, _, *ends, _ = theirs.step(1)
    for ours, stacks in zip(seen, expected, strict=True):
        assert [leaf[0].tolist() for leaf in ours] == [stack.tolist() for stack in stacks]


def test_an_environment_that_gives_nan_gets_no_score():
    env = gymnasium.make("CartPole-v1")
    broken = TransformObservation(env, lambda values: values * np.nan, env.observation_space)
    policy = rbtool.Policy.for_task(make_task(env.observation_space, env.action_space), [1], 2)
    with pytest.raises(rbtool.InputError, match="'observation' holds nan"):
        episode_returns(policy, broken, [0])
