"""A subclass's losses are used as written."""

import pytest
import torch
from pytest import approx

from rbtool.agents.cql import CQL
from rbtool.agents.loss import Loss
from rbtool.errors import InputError
from tests.agents.support import (
    continuous_agent,
    critic_gradient,
    discrete_agent,
    make_batch,
)

STEP = make_batch([1], [0.25], [3], [2])


class FirstCandidate(CQL):
    def penalty(self, batch, values):
        return values.candidates[:, 0] - values.data


def penalty_slopes(agent):
    """The penalty's gradient at each critic's weight for the action."""
    gradient = critic_gradient(agent, STEP)
    gradient -= critic_gradient(continuous_agent(conservative_weight=0), STEP)
    return [layers[-1][0][0, 1].item() for layers in agent.core.critic.network.split(gradient)]


def test_overridden_penalty_gets_the_exact_gradient():
    agent = continuous_agent(FirstCandidate)
    assert agent.settings["penalty_gradient"] == "exact"
    # The first candidate is the uniform action, 0.5, and the stored one is 0.25.
    assert penalty_slopes(agent) == approx([0.25, 0.25], abs=1e-3)
    assert agent.update(STEP)["penalty"].item() == approx((2 * 0.25 - 0.25) / 2)


def test_penalty_replaced_on_an_instance_gets_it_too():
    agent = continuous_agent()
    agent.penalty = lambda batch, values: values.candidates[:, 0] - values.data
    assert penalty_slopes(agent) == approx([0.25, 0.25], abs=1e-3)


def test_overridden_penalty_refuses_the_sampled_gradient():
    with pytest.raises(InputError, match="penalty_gradient=sampled"):
        continuous_agent(FirstCandidate, penalty_gradient="sampled")


def test_overridden_discrete_penalty():
    metrics = discrete_agent(FirstCandidate).update(make_batch([0], [2], [0], [0]))
    assert metrics["penalty"].item() == approx(-2)


def test_overridden_losses_drive_the_update_and_the_metrics():
    class Idle(CQL):
        def critic_loss(self, batch):
            return Loss(0 * super().critic_loss(batch).total, {"mine": batch.reward.mean()})

        def actor_loss(self, batch):
            return Loss(0 * super().actor_loss(batch).total)

    agent = continuous_agent(Idle)
    networks = agent.core.critic.network, agent.core.actor
    before = [network.weights.clone() for network in networks]
    metrics = {name: value.item() for name, value in agent.update(STEP).items()}
    assert metrics == {"mine": 3, "actor_loss": 0, "alpha": 1}
    assert all(map(torch.equal, before, (network.weights for network in networks)))


def test_actor_loss_override_is_refused_where_there_is_no_actor():
    class OwnActor(CQL):
        def actor_loss(self, batch):
            return super().actor_loss(batch)

    with pytest.raises(InputError, match="OwnActor overrides actor_loss"):
        discrete_agent(OwnActor)


def test_overridden_discrete_critic_loss():
    class Doubled(CQL):
        def critic_loss(self, batch):
            loss = super().critic_loss(batch)
            return Loss(2 * loss.total, {"doubled": 2 * loss.metrics["q"]})

    assert discrete_agent(Doubled).update(make_batch([0], [2], [0], [0])) == {"doubled": 4}


@pytest.mark.parametrize("make_agent", [discrete_agent, continuous_agent])
def test_replaced_td_loss_is_used(make_agent):
    agent = make_agent()
    agent.core.td_loss = lambda q, target: 0 * q + 7
    action = 1 if make_agent is discrete_agent else 0.25
    assert agent.update(make_batch([0], [action], [0], [0]))["td_loss"].item() == 7
