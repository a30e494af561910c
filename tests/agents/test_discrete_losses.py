"""Discrete CQL against values worked out by hand. support.discrete_agent gives the networks."""

from math import exp, log

import pytest
import torch
from gymnasium.spaces import Discrete
from pytest import approx

from rbtool.agents.cql import CQL
from tests.agents.support import (
    FOUR,
    critic_gradient,
    critic_loss,
    discrete_agent,
    make_batch,
    make_task,
    random_batch,
    scalars,
    set_affine,
    td_targets,
)

LOGSUMEXP = log(1 + exp(1) + exp(2) + exp(3))
STEP = make_batch([0], [1], [2], [1])


def test_target_values_the_online_networks_choice():
    # The online network picks action 3, which the target network values at 1 + 10.
    assert td_targets(discrete_agent(), STEP) == approx([2 + 0.9 * 11])


def test_only_termination_stops_bootstrapping():
    batch = make_batch(
        [0, 0], [1, 1], [2, 2], [0, 0], terminated=[True, False], truncated=[False, True]
    )
    assert td_targets(discrete_agent(), batch) == approx([2, 2 + 9])


def test_rewards_are_scaled_and_then_shifted():
    agent = discrete_agent(reward_scale=10, reward_shift=-5)
    assert td_targets(agent, STEP) == approx([15 + 0.9 * 11])


def test_loss_is_huber_plus_weighted_penalty():
    # The errors are 10.9, in Huber's linear part, and 0.5, in its quadratic part.
    batch = make_batch([0, 0], [1, 3], [2, 2.5], [1, 1], terminated=[False, True])
    loss = critic_loss(discrete_agent(conservative_weight=3, huber_delta=1), batch)
    td_loss, penalty = (10.4 + 0.125) / 2, LOGSUMEXP - 2
    assert loss.total.item() == approx(td_loss + 3 * penalty)
    assert loss.metrics.pop("td_error").tolist() == approx([10.9, 0.5])
    metrics = {name: value.item() for name, value in loss.metrics.items()}
    assert metrics == approx({"td_loss": td_loss, "penalty": penalty, "q": 2})


def test_penalty_of_four_equal_values_is_ln_4():
    agent = discrete_agent()
    set_affine(agent.core.critic.network, 0, [[0]] * 4, [0] * 4)
    assert agent.update(STEP)["penalty"].item() == approx(log(4))


def test_temperature():
    penalty = discrete_agent(temperature=2).update(STEP)["penalty"]
    assert penalty.item() == approx(2 * log(1 + exp(0.5) + exp(1) + exp(1.5)) - 1)


def test_actions_count_from_the_spaces_start():
    agent = discrete_agent(actions=Discrete(4, start=-2))
    assert agent.update(make_batch([0], [1], [0], [0]))["q"].item() == approx(3)
    assert agent.policy([0.0]) == -2


def test_missing_successor_leaves_the_loss_unless_terminal():
    kept = make_batch([0, 1], [1, 2], [2, 3], [1, 1], terminated=[False, True])
    whole = make_batch(
        [0, 1, 5],
        [1, 2, 0],
        [2, 3, 99],
        [1, 1, 5],
        terminated=[False, True, False],
        missing=[False, True, True],
    )
    agent = discrete_agent()
    torch.testing.assert_close(scalars(agent, whole), scalars(agent, kept))
    torch.testing.assert_close(critic_gradient(agent, whole), critic_gradient(agent, kept))


def test_batch_without_a_usable_row_teaches_nothing():
    agent = discrete_agent(lagrange_threshold=5)
    before = agent.core.critic.network.weights.clone()
    agent.update(make_batch([0], [1], [2], [0], missing=[True]))
    assert torch.equal(agent.core.critic.network.weights, before)
    assert agent.lagrange.value.item() == 1


@pytest.mark.parametrize(("threshold", "direction"), [(1, 1), (5, -1)])
def test_lagrange_multiplier_rises_while_the_gap_exceeds_the_threshold(threshold, direction):
    agent = discrete_agent(lagrange_threshold=threshold, critic_lr=0.1)
    assert agent.update(STEP)["lagrange"].item() == 1
    # Adam's first step is the learning rate.
    assert agent.update(STEP)["lagrange"].item() == approx(exp(0.1 * direction))


def test_lagrange_multiplier_scales_the_penalty():
    agent = discrete_agent(lagrange_threshold=0.5, conservative_weight=3, huber_delta=1)
    agent.lagrange.log_value.fill_(log(2))
    assert critic_loss(agent, STEP).total.item() == approx(10.4 + 2 * 3 * (LOGSUMEXP - 1 - 0.5))


def test_lagrange_multiplier_stops_at_a_million():
    agent = discrete_agent(lagrange_threshold=-1, critic_lr=20.0)
    agent.update(STEP)
    assert agent.lagrange.value.item() == approx(1e6, rel=1e-5)


def test_target_follows_at_the_polyak_rate():
    agent = discrete_agent(polyak_rate=0.25)
    critic = agent.core.critic
    before = critic.target.weights.clone()
    agent.update(STEP)
    torch.testing.assert_close(critic.target.weights, 0.75 * before + 0.25 * critic.network.weights)


@pytest.mark.parametrize(("weight", "temperature"), [(2, 1), (0.3, 0.25)])
def test_closed_form_gradient_matches_autograd(weight, temperature):
    task = make_task(actions=FOUR)
    agent = CQL(task, hidden_sizes=[16, 16], conservative_weight=weight, temperature=temperature)
    batch = random_batch(task, rows=64)
    gradient, expected = critic_gradient(agent, batch), critic_loss(agent, batch).metrics
    metrics = agent.update(batch)
    # After one step, Adam's first moment is a tenth of the gradient.
    torch.testing.assert_close(10 * agent.core.critic.optimizer.first_moment, gradient)
    torch.testing.assert_close(metrics, expected)
    assert not any(value.is_inference() for value in metrics.values())
