import numpy as np
import pytest
import torch
from pytest import approx

from rbtool import CQL
from rbtool.agents.rewards import RewardUnits
from tests.agents.support import make_batch, make_task


def measured(rewards, has_terminal=False, explores=False):
    scaling = RewardUnits(0.5, "auto", 0.0)
    scaling.measure(np.array(rewards), has_terminal, explores)
    return scaling


def learned(scaling, rewards, spans=None, **flags):
    zeros = [0] * len(rewards)
    batch = make_batch(zeros, zeros, rewards, zeros, **flags)
    if spans:
        batch["next", "steps"] = torch.tensor(spans).view(-1, 1)
    return scaling.learned_rewards(batch).tolist()


def test_with_terminals_rewards_keep_their_sign():
    assert learned(measured([10, 20, 30], has_terminal=True), [10, -40]) == [0.5, -2]


@pytest.mark.parametrize(("explores", "expected"), [(False, [0, 2]), (True, [-1, 1])])
def test_without_terminals_rewards_count_from_their_median(explores, expected):
    assert (
        learned(measured([1e9, 1e9 + 3, 1e9 + 6], False, explores), [1e9 + 3, 1e9 + 7]) == expected
    )


def test_a_later_terminal_is_still_worth_nothing_from_then_on():
    """One step of 13 and the end, two steps of it and the end, and 13 for ever."""
    scaling = measured([10, 13, 16], explores=True)
    once, twice, each = learned(scaling, [13, 19.5, 13], [1, 2, 1], terminated=[True, True, False])
    values = map(scaling.reported_value, (once, twice, each / (1 - 0.5)))
    assert list(values) == approx([13, 19.5, 26])


def test_a_rare_penalty_keeps_its_ratio_to_the_other_rewards():
    gain, crash = learned(measured([1] * 9999 + [-5000], has_terminal=True), [1, -5000])
    assert (crash, crash / gain) == approx((-100, -5000))


def test_returns_are_converted_as_their_rewards_are():
    scaling = measured([10, 13, 16], explores=True)
    values = scaling.learned_values(torch.tensor([26, -torch.inf]), torch.tensor([2.0, 0]))
    assert values.tolist() == [-2, -torch.inf]


def test_an_agent_that_was_saved_without_a_scaling_never_gains_one():
    state = CQL(make_task(), hidden_sizes=[2]).state_dict()
    del state["reward_scaling"]
    for _ in range(2):
        agent = CQL(make_task(), hidden_sizes=[2])
        agent.load_state_dict(state)
        state = agent.state_dict()
    assert agent.reward_scaling.is_fixed
    assert learned(agent.reward_scaling, [5000]) == [5000]
