"""What keeps an offline agent's final policy steady, and near its data."""

from math import e, log

import numpy as np
import pytest
import torch
from pytest import approx
from torch.nn.utils import parameters_to_vector

from rbtool import BC, CQL, EDAC, IQL, TD3BC, InputError, ReBRAC
from rbtool.agents.tether import tethered_loss
from tests.agents.support import (
    FOUR,
    discrete_agent,
    make_batch,
    make_task,
    random_batch,
    set_affine,
    td_targets,
)


@pytest.mark.parametrize(("slope", "width"), [(1e-3, 1), (1e3, 1), (-1, 10)])
def test_a_tethered_actor_rests_at_a_quantile_whatever_the_size_of_q(slope, width):
    stored = width * torch.linspace(-1, 1, 401).view(-1, 1)

    def gradient_at(place):
        action = torch.full_like(stored, place, requires_grad=True)
        loss = tethered_loss(slope * action[:, 0], action, stored, reach=0.4)
        return torch.autograd.grad(loss, action)[0].sum()

    rest = 0.4 * width * np.sign(slope)
    assert gradient_at(rest - 0.02 * width) < 0 < gradient_at(rest + 0.02 * width)


def test_no_state_pulls_harder_than_the_batch():
    action = torch.zeros(4, 1, requires_grad=True)
    q = torch.tensor([1.0, 1, 7, -7]) * action[:, 0]
    tethered_loss(q, action, torch.zeros(4, 1), reach=0.5).backward()
    assert (-4 * action.grad[:, 0]).tolist() == approx([1, 1, 5, -5])


@pytest.mark.parametrize("agent_class", [CQL, EDAC, TD3BC, ReBRAC])
def test_a_critic_that_overrates_unlogged_actions_cannot_lead_the_actor_off(agent_class):
    batch = make_batch([0] * 8, np.linspace(-0.6, -0.4, 8).tolist(), [0] * 8, [0] * 8)
    batch["next"].update({"action": batch["action"], "has_action": torch.ones(8, 1).bool()})

    def learned_action(**options):
        options |= {"layer_norm": False} if agent_class is ReBRAC else {}
        agent = agent_class(make_task(), hidden_sizes=[2], critic_lr=1e-12, actor_lr=0.1, **options)
        for member in range(agent.core.critic.network.members):
            set_affine(agent.core.critic.network, member, [[0, 50]], [0])
        for _ in range(80):
            agent.update(batch)
        return agent.policy([0.0]).item()

    assert -0.55 < learned_action() < -0.25
    assert learned_action(reach=1) > 0.7


@pytest.mark.parametrize(("reach", "expected"), [(1, 10), (0.25, 0.25 * 10 + 0.75 * 32.5)])
def test_a_discrete_target_leaves_some_choices_to_the_data(reach, expected):
    agent = discrete_agent(reach=reach)
    if reach < 1:
        set_affine(agent.behaviour.network, 0, [[0]] * 4, [log(5), 0, 0, 0])
    assert td_targets(agent, make_batch([0], [0], [0], [0])) == approx([0.9 * expected])


def test_discrete_cql_learns_how_often_the_data_takes_each_action():
    agent = CQL(make_task(actions=FOUR), hidden_sizes=[4], critic_lr=0.05)
    batch = make_batch([0] * 4, [1, 1, 1, 3], [0] * 4, [0] * 4)
    for _ in range(100):
        agent.update(batch)
    chances = agent.behaviour.next_chances(agent.transitions(batch))[:, 0]
    assert chances.tolist() == approx([0, 0.75, 0, 0.25], abs=0.02)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_iql_weighs_steps_alike_whatever_the_size_of_its_advantages(scale):
    agent = IQL(make_task(), hidden_sizes=[2])
    for member in range(2):
        set_affine(agent.critic.target, member, [[scale, 0]], [0])
    agent.value.weights.zero_()
    agent.actor.weights.zero_()
    # These advantages have a root mean square of 5.
    metrics = agent.update(make_batch([1, 1, 7, -7], [0.0] * 4, [0] * 4, [0] * 4))
    mean_weight = (2 * e**0.2 + e + 1 / e) / 4
    assert metrics["actor_loss"].item() == approx(mean_weight * log(2 * np.pi) / 2, rel=1e-3)


@pytest.mark.parametrize(("loss", "expected"), [(None, 0.5), ("likelihood", 0.24)])
def test_a_clone_follows_the_majority_of_mixed_behaviours(loss, expected):
    agent = BC(make_task(), hidden_sizes=[4], actor_lr=0.02, loss=loss)
    batch = make_batch([0] * 5, [0.5, 0.5, 0.5, 0.5, -0.8], [0] * 5, [0] * 5)
    for _ in range(150):
        agent.update(batch)
    assert agent.policy([0.0]).item() == approx(expected, abs=0.04)


@pytest.mark.parametrize(
    ("average_steps", "shares"), [(1, [1, 1, 1]), (1000, [1, 9 / 10, 9 / 11]), (2, [0.5] * 3)]
)
def test_the_policy_is_a_running_average(average_steps, shares):
    task = make_task()
    agent = BC(task, hidden_sizes=[4], actor_lr=0.1, average_steps=average_steps)
    if average_steps == 2:
        agent.averaged_updates.fill_(100)
    for share in shares:
        before = parameters_to_vector(agent.policy.parameters())
        agent.update(random_batch(task))
        after = parameters_to_vector(agent.policy.parameters())
        torch.testing.assert_close(after, before.lerp(agent.actor.weights, share))


@pytest.mark.parametrize("task", [{}, {"actions": FOUR}], ids=["continuous", "discrete"])
def test_cql_from_scratch_is_held_to_no_behaviour(task):
    settings = CQL(make_task(from_scratch=True, **task)).settings
    assert (settings["reach"], settings["average_steps"]) == (1, 1)


@pytest.mark.parametrize(
    ("agent_class", "task", "options", "cause"),
    [
        (TD3BC, {}, {"q_weight": 1, "reach": 0.9}, "reach has no effect where q_weight"),
        (ReBRAC, {}, {"actor_penalty": 1, "reach": 0.9}, "reach has no effect where actor_penalty"),
        (CQL, {}, {"reach": 0}, "reach"),
        (BC, {"actions": FOUR}, {"loss": "absolute"}, "only to continuous"),
    ],
)
def test_an_option_that_could_not_take_effect_is_refused(agent_class, task, options, cause):
    with pytest.raises(InputError, match=cause):
        agent_class(make_task(**task), **options)
