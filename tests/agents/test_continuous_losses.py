"""Continuous CQL against values worked out by hand. support.continuous_agent gives the networks."""

from math import atanh, exp, log, pi, tanh

import pytest
import torch
from gymnasium.spaces import Box
from pytest import approx

from rbtool.agents.cql import CQL, systematic_draws
from rbtool.models.state import Randomness
from tests.agents.support import (
    continuous_agent,
    critic_gradient,
    critic_loss,
    make_batch,
    make_task,
    random_batch,
    scalars,
    set_affine,
    td_targets,
)

# From s = 1 to s' = 2, where the actor's means before the tanh are 0.5 and 1.
STEP = make_batch([1], [0.25], [3], [2])
TARGET = 3 + 0.9 * (2 + tanh(1) + 10)
CRITICS = (lambda a: 1 + 2 * a, lambda a: 2 - a)
both_gradients = pytest.mark.parametrize("gradient", ["sampled", "exact"])


def close(expected):
    return approx(expected, rel=1e-5, abs=1e-5)


def log_pi(mean, noise=0.0):
    return -(noise**2) / 2 - log(2 * pi) / 2 - log(1 - tanh(mean + noise) ** 2)


def gap(q, temperature=1.0):
    proposals = [(0.5, -log(2)), (tanh(0.5), log_pi(0.5)), (tanh(1), log_pi(1))]
    terms = [exp(q(action) / temperature - log_density) for action, log_density in proposals]
    return temperature * log(sum(terms)) - q(0.25)


def test_target_takes_the_lower_critic_and_bootstraps_through_truncation():
    batch = make_batch(
        [1, 1], [0.0, 0.0], [3, 3], [2, 2], terminated=[False, True], truncated=[True, False]
    )
    assert td_targets(continuous_agent(), batch) == close([TARGET, 3])


def test_entropy_backup():
    agent = continuous_agent(entropy_backup=True)
    agent.core.alpha.log_value.fill_(log(2))
    assert td_targets(agent, STEP) == close([TARGET - 0.9 * 2 * log_pi(1)])


def test_max_q_backup_takes_the_best_next_action_and_its_entropy():
    def target(**options):
        return td_targets(continuous_agent(action_samples=2, **options), STEP)

    best = 3 + 0.9 * (2 + tanh(2) + 10)
    assert target() == close([TARGET])
    assert target(max_q_backup=True) == close([best])
    assert target(max_q_backup=True, entropy_backup=True) == close([best - 0.9 * log_pi(1, 1)])


@both_gradients
def test_critic_loss(gradient):
    loss = critic_loss(continuous_agent(conservative_weight=5, penalty_gradient=gradient), STEP)
    td_loss = sum((q(0.25) - TARGET) ** 2 for q in CRITICS)
    gaps = sum(gap(q) for q in CRITICS)
    assert loss.total.item() == close(td_loss + 5 * gaps)
    assert loss.metrics.pop("td_error").tolist() == close([TARGET - (1.5 + 1.75) / 2])
    metrics = {name: value.item() for name, value in loss.metrics.items()}
    assert metrics == close({"td_loss": td_loss / 2, "penalty": gaps / 2, "q": (1.5 + 1.75) / 2})


@both_gradients
def test_temperature_divides_values_but_not_densities(gradient):
    metrics = continuous_agent(temperature=0.25, penalty_gradient=gradient).update(STEP)
    assert metrics["penalty"].item() == close(sum(gap(q, 0.25) for q in CRITICS) / 2)


def test_lagrange_threshold_applies_to_each_critic():
    agent = continuous_agent(lagrange_threshold=1, conservative_weight=5)
    agent.lagrange.log_value.fill_(log(2))
    expected = sum((q(0.25) - TARGET) ** 2 + 2 * 5 * (gap(q) - 1) for q in CRITICS)
    assert critic_loss(agent, STEP).total.item() == close(expected)


def test_uniform_density_counts_every_dimension():
    task = make_task(actions=Box(0, 5, (3, 2)))
    agent = CQL(task, hidden_sizes=[4], action_samples=10)
    values = agent.action_values(agent.transitions(random_batch(task, rows=1)))
    assert values.candidates.shape == (2, 30, 1)
    assert values.log_density[:10, 0].tolist() == close([-6 * log(2)] * 10)


@both_gradients
def test_missing_successor_leaves_the_critic_loss(gradient):
    agent = continuous_agent(penalty_gradient=gradient)
    whole = make_batch([1, 4], [0.25, -0.5], [3, 99], [2, 4], missing=[False, True])
    torch.testing.assert_close(scalars(agent, whole), scalars(agent, STEP))
    torch.testing.assert_close(critic_gradient(agent, whole), critic_gradient(agent, STEP))


def test_actor_loss_and_its_gradient():
    agent = continuous_agent()
    agent.core.alpha.log_value.fill_(log(2))
    loss = agent.actor_loss(agent.transitions(STEP))
    action = tanh(0.5)
    assert loss.total.item() == close(2 * log_pi(0.5) - (2 - action))
    loss.total.backward()
    mean_bias = agent.core.actor.split(agent.core.actor.flat.grad)[-1][1][0, 0, 0]
    assert mean_bias.item() == close(2 * 2 * action + (1 - action**2))
    assert agent.core.critic.network.flat.grad is None


@both_gradients
def test_critic_loss_gives_the_actor_no_gradient(gradient):
    agent = continuous_agent(penalty_gradient=gradient, entropy_backup=True)
    critic_loss(agent, STEP).total.backward()
    assert agent.core.critic.network.flat.grad.any()
    assert agent.core.actor.flat.grad is None
    assert agent.core.critic.target.flat.grad is None


def test_warm_up_clones_the_stored_action_for_exactly_that_many_updates():
    agent = continuous_agent(bc_warmup_steps=2, actor_lr=1e-12, critic_lr=1e-12, alpha_lr=1e-12)
    losses = [agent.update(STEP)["actor_loss"].item() for _ in range(3)]
    cloning = log_pi(0.5) - log_pi(0.5, atanh(0.25) - 0.5)
    assert losses == close([cloning, cloning, log_pi(0.5) - (2 - tanh(0.5))])


@pytest.mark.parametrize(("log_std", "direction"), [(0, -1), (-3, 1)])
def test_alpha_rises_while_the_entropy_is_below_its_target(log_std, direction):
    agent = continuous_agent(alpha_lr=0.1)
    set_affine(agent.core.actor, 0, [[0], [0]], [0, log_std])
    metrics = agent.update(STEP)
    assert metrics["entropy"].item() == close(log(2 * pi) / 2 + log_std)
    assert metrics["alpha"].item() == 1
    assert agent.update(STEP)["alpha"].item() == close(exp(0.1 * direction))


class SameProposals(Randomness):
    """Repeats one set of proposals, and starts the draws from them at a chosen offset."""

    def __init__(self, offset):
        super().__init__(0, torch.device("cpu"))
        self.offset = offset

    def uniform(self, *shape, low=0.0):
        return torch.full(shape, self.offset) if low == 0 else super().uniform(*shape, low=low)


@pytest.mark.parametrize("temperature", [1.0, 0.2])
def test_the_sampled_gradient_is_the_exact_one_on_average(temperature):
    task = make_task(Box(-1, 1, (3,)), Box(-1, 1, (2,)))
    agent = CQL(task, hidden_sizes=[16, 16], action_samples=10, temperature=temperature)
    # Steep critics, so that the softmax is far from uniform.
    agent.core.critic.network.weights.mul_(3)
    batch = agent.transitions(random_batch(task, rows=8))

    def gradient(offset, sampled):
        agent.core.random = SameProposals(offset)
        values = agent.action_values(batch, sampled_gradient=sampled)
        gap = agent.penalty(batch, values).sum()
        return torch.autograd.grad(gap, agent.core.critic.network.flat)[0]

    exact = gradient(0.0, sampled=False)
    draws = torch.stack([gradient((i + 0.5) / 200, sampled=True) for i in range(200)])
    assert (draws[0] - exact).norm() > 0.1 * exact.norm()
    assert (draws.mean(dim=0) - exact).norm() < 0.01 * exact.norm()


def test_systematic_draws():
    shares = torch.tensor([0.0, 0.1, 0.6, 0.0, 0.3]).view(1, 5, 1).expand(1, 5, 3)
    offsets = torch.tensor([[[0.0, 0.5, 1 - 2**-24]]])
    assert systematic_draws(shares, offsets, 2).tolist() == [[[1, 2, 2], [2, 4, 4]]]
