"""Each agent's losses on one step, s=1, a=0.25, r=3, s'=2, against values worked out by hand."""

from math import exp, log, pi, tanh

import pytest
import torch
from pytest import approx

from rbtool import BC, DQN, IQL, SAC, TD3BC, CalQL, ReBRAC
from tests.agents.support import (
    FOUR,
    FixedRandomness,
    continuous_agent,
    critic_gradient,
    discrete_agent,
    make_batch,
    make_task,
    scalars,
    set_affine,
)

STEP = make_batch([1], [0.25], [3], [2])
# So that the actor's loss meets the critics as they were set.
FROZEN = {"hidden_sizes": [2], "gamma": 0.9, "critic_lr": 1e-12}
GAUSSIAN = -0.5 * log(2 * pi)


def set_critics(critic):
    """Q1 = s + 2a and Q2 = s - a + 1; the targets are s + a + 10 and s + a + 12."""
    set_affine(critic.network, 0, [[1, 2]], [0])
    set_affine(critic.network, 1, [[1, -1]], [1])
    set_affine(critic.target, 0, [[1, 1]], [10])
    set_affine(critic.target, 1, [[1, 1]], [12])


def td_loss(target):
    return ((1.5 - target) ** 2 + (1.75 - target) ** 2) / 2


def metrics_of(agent, batch=STEP):
    return {name: value.item() for name, value in agent.update(batch).items()}


def test_sac():
    agent = SAC(make_task(), **FROZEN)
    set_critics(agent.core.critic)
    set_affine(agent.core.actor, 0, [[0.5], [0]], [0, 0])
    agent.core.random = FixedRandomness(normal=[0.0], uniform=[])
    log_next, log_now = (GAUSSIAN - log(1 - tanh(mean) ** 2) for mean in (1, 0.5))
    metrics = metrics_of(agent)
    assert metrics["td_loss"] == approx(td_loss(3 + 0.9 * (12 + tanh(1) - log_next)), rel=1e-5)
    assert metrics["actor_loss"] == approx(log_now - (2 - tanh(0.5)), rel=1e-5)


def test_dqn_picks_with_one_network_and_values_with_the_other():
    metrics = metrics_of(discrete_agent(DQN, huber_delta=1), make_batch([1], [2], [3], [2]))
    # y = 3 + 0.9 * (2 + 10), and Q = 3.
    assert metrics == approx({"td_loss": 10.8 - 0.5, "q": 3, "td_error": 10.8})


@pytest.mark.parametrize(
    ("value_at_1", "value_loss", "weight"),
    [(11, 0.7 * 0.25**2, exp(0.75)), (12, 0.3 * 0.75**2, exp(-2.25)), (1, 0.7 * 10.25**2, 100)],
)
def test_iql(value_at_1, value_loss, weight):
    agent = IQL(make_task(), **FROZEN, advantage_weight=3)
    set_critics(agent.critic)
    set_affine(agent.value, 0, [[1]], [value_at_1 - 1])
    set_affine(agent.actor, 0, [[0.5]], [0])
    metrics = metrics_of(agent)
    assert metrics["value_loss"] == approx(value_loss, rel=1e-5)
    assert metrics["td_loss"] == approx(td_loss(3 + 0.9 * (value_at_1 + 1)), rel=1e-5)
    log_density = GAUSSIAN - 0.5 * (0.25 - tanh(0.5)) ** 2
    assert metrics["actor_loss"] == approx(-weight * log_density, rel=1e-5)


def test_iql_actor_rate_follows_a_cosine():
    agent, rates = IQL(make_task(), hidden_sizes=[2], actor_lr=1, actor_decay_steps=3), []
    for _ in range(5):
        agent.update(STEP)
        rates.append(agent.actor_optimizer.lr.item())
    assert rates == approx([1, 0.75, 0.25, 0, 0])


def twin_delayed(agent, noise):
    """The actor gives tanh(s / 2), and its target tanh(s / 10)."""
    set_critics(agent.core.critic)
    set_affine(agent.core.actor.network, 0, [[0.5]], [0])
    set_affine(agent.core.actor.target, 0, [[0.1]], [0])
    agent.core.random = FixedRandomness(normal=[noise], uniform=[])
    return agent


@pytest.mark.parametrize(("noise", "added"), [(1.0, 0.2), (-9.0, -0.5)])
def test_td3_bc(noise, added):
    agent = twin_delayed(TD3BC(make_task(), **FROZEN, q_weight=2.5), noise)
    metrics = metrics_of(agent)
    assert metrics["td_loss"] == approx(td_loss(3 + 0.9 * (12 + tanh(0.2) + added)), rel=1e-5)
    assert metrics["actor_loss"] == approx(-2.5 + (tanh(0.5) - 0.25) ** 2, rel=1e-5)

    targets = agent.core.critic.target.weights.clone()
    assert "actor_loss" not in agent.update(STEP)
    assert torch.equal(agent.core.critic.target.weights, targets)


@pytest.mark.parametrize("has_next_action", [True, False])
def test_rebrac(has_next_action):
    options = {"actor_penalty": 2, "critic_penalty": 3, "layer_norm": False}
    agent = twin_delayed(ReBRAC(make_task(), **FROZEN, **options), noise=1.0)
    batch = STEP.clone()
    batch["next", "action"] = torch.tensor([[-0.5]])
    batch["next", "has_action"] = torch.tensor([[has_next_action]])
    action, metrics = tanh(0.2) + 0.2, metrics_of(agent, batch)
    next_value = 12 + action - has_next_action * 3 * (action + 0.5) ** 2
    assert metrics["td_loss"] == approx(td_loss(3 + 0.9 * next_value), rel=1e-5)
    assert metrics["actor_loss"] == approx(-1 + 2 * (tanh(0.5) - 0.25) ** 2, rel=1e-5)


def test_layer_norm_takes_the_size_out_of_the_hidden_layer():
    network = ReBRAC(make_task(), hidden_sizes=[2]).core.critic.network
    set_affine(network, 0, [[5, 1]], [48])
    # Any s above a gives the hidden values (1, -1).
    q = network.q(torch.tensor([[1.0], [7.0]]), torch.zeros(1, 2, 1))
    assert q[0, 0].tolist() == approx([4, 4], abs=1e-3)


def test_bc_needs_only_observations_and_actions():
    continuous = BC(make_task(), hidden_sizes=[1], loss="likelihood")
    discrete = BC(make_task(actions=FOUR), hidden_sizes=[1])
    set_affine(continuous.actor, 0, [[0.5]], [0])
    set_affine(discrete.actor, 0, [[0]] * 4, [0, 0, log(5), 0])
    loss = metrics_of(continuous, STEP.exclude("next"))
    assert loss == approx({"actor_loss": (tanh(0.5) - 0.25) ** 2}, rel=1e-5)
    loss = metrics_of(discrete, make_batch([1], [2], [0], [0]).exclude("next"))
    assert loss == approx({"actor_loss": -log(5 / 8)})


def with_return(earned, horizon=0.0):
    fields = {"return_to_go": torch.tensor([earned]), "horizon": torch.tensor([horizon])}
    return STEP.clone().update(fields)


@pytest.mark.parametrize("gradient", ["sampled", "exact"])
def test_calql_raises_only_the_policys_actions_to_the_return(gradient):
    agent = continuous_agent(CalQL, penalty_gradient=gradient, reward_scale=2, reward_shift=-1)
    over_density = [(1 - tanh(mean) ** 2) / exp(GAUSSIAN) for mean in (0.5, 1)]
    # G = 2 * 4 - 3. The uniform action, 0.5, has density 1/2 and the values 2 and 1.5.
    gaps = [
        log(2 * exp(q) + exp(5) * sum(over_density)) - data for q, data in ((2, 1.5), (1.5, 1.75))
    ]
    assert scalars(agent, with_return(4.0, 3.0))["penalty"].item() == approx(
        sum(gaps) / 2, rel=1e-5
    )


@pytest.mark.parametrize("gradient", ["sampled", "exact"])
def test_calql_pushes_nothing_down_below_the_return(gradient):
    def penalty_gradient(agent_class, batch):
        agent, plain = (
            continuous_agent(agent_class, penalty_gradient=gradient, conservative_weight=weight)
            for weight in (1, 0)
        )
        difference = critic_gradient(agent, batch) - critic_gradient(plain, batch)
        _, last_bias = agent.core.critic.network.split(difference)[-1]
        return last_bias.flatten().tolist()

    # At each critic's last bias: the stored action's -1, and the candidates' 1 unless floored.
    assert penalty_gradient(CalQL, with_return(50.0)) == approx([-1, -1], abs=1e-4)
    assert penalty_gradient(CalQL, with_return(-torch.inf)) == approx([0, 0], abs=1e-4)
