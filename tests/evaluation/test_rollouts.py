import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FrameStackObservation, TimeAwareObservation, TransformObservation

import rbtool
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.envs.compatibility import describe_mismatch
from rbtool.evaluation.rollouts import run_episodes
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
    run_episodes(policy, make(), [0, 1])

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
        run_episodes(policy, broken, [0])


class _Reports(gymnasium.Wrapper):
    """Gives each step the info that a function of the episode's seed and its end returns."""

    def __init__(self, info_of):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.info_of = info_of

    def reset(self, *, seed, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, self.info_of(self.seed, outcome[2])


@pytest.mark.parametrize(
    ("info_of", "successes"),
    [
        (lambda seed, ended: {"is_success": np.float32(seed == 1)}, [False, True]),
        (lambda seed, ended: {"success": not ended}, [False, False]),
        (lambda seed, ended: {"is_success": True} if seed == 0 else {}, [True, False]),
        (lambda seed, ended: {}, None),
    ],
)
def test_an_episode_succeeds_if_its_last_info_says_so(info_of, successes):
    found = run_episodes(lambda observation: 0, _Reports(info_of), [0, 1]).successes
    assert (found if found is None else found.tolist()) == successes
