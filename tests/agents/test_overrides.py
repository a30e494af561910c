"""A subclass's losses are used as written."""

from dataclasses import replace

import pytest
import torch
from pytest import approx

from rbtool.agents.base import Loss
from rbtool.agents.cql import CQL
from rbtool.errors import InputError
from tests.agents.support import (
    continuous_agent,
    critic_gradient,
    discrete_agent,
    make_batch,
    make_task,
)

STEP = make_batch([1], [0.25], [3], [2])
DISCRETE_STEP = make_batch([0], [2], [0], [0])


class FirstCandidate(CQL):
    def penalty(self, batch, values):
        return values.candidates[:, 0] - values.data


def penalty_slopes(agent):
    """The penalty's gradient at each critic's weight for the action."""
    gradient = critic_gradient(agent, STEP)
    gradient -= critic_gradient(continuous_agent(conservative_weight=0), STEP)
    last_weight, _ = agent.core.critic.network.split(gradient)[-1]
    return last_weight[:, 0, 1].tolist()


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
    metrics = discrete_agent(FirstCandidate).update(DISCRETE_STEP)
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

    assert discrete_agent(Doubled).update(DISCRETE_STEP) == {"doubled": 4}


def test_a_loss_may_hold_the_critics_slope_in_its_inputs():
    class SmoothCQL(CQL):
        def penalty(self, batch, values):
            (slope,) = torch.autograd.grad(values.data.sum(), batch.observation, create_graph=True)
            return slope.square().t()

        def critic_loss(self, batch):
            return super().critic_loss(
                replace(batch, observation=batch.observation.requires_grad_())
            )

    # Each critic has the slope 1 in s.
    assert continuous_agent(SmoothCQL).update(STEP)["penalty"].item() == approx(4)


def test_options_that_are_replaced_take_effect_and_are_recorded():
    agent = discrete_agent()
    with pytest.raises(TypeError):
        agent.settings["temperature"] = 2
    agent.options = replace(agent.options, temperature=2)
    assert agent.settings["temperature"] == 2
    assert (
        agent.update(DISCRETE_STEP)["penalty"]
        == discrete_agent(temperature=2).update(DISCRETE_STEP)["penalty"]
    )
    with pytest.raises(InputError, match="temperature"):
        replace(agent.options, temperature=0)


def test_a_subclass_cannot_lose_the_options_to_an_attribute_of_its_own():
    class Own(CQL):
        def __init__(self, task, **options):
            super().__init__(task, **options)
            self.options = options

    with pytest.raises(InputError, match="Give your own attribute another name"):
        Own(make_task())
