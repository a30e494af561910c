"""AWAC, EDAC, and discrete SAC and IQL on one step from s=1 to s'=2 with r=3, worked by hand."""

from math import exp, log, sqrt, tanh

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from pytest import approx

from rbtool import AWAC, EDAC, IQL, SAC, InputError
from rbtool.agents.edac import alignment
from tests.agents.support import FixedRandomness, make_batch, make_task, set_affine
from tests.agents.test_baseline_losses import (
    FROZEN,
    GAUSSIAN,
    STEP,
    metrics_of,
    set_critics,
    td_loss,
)

THREE = Discrete(3)
CHOICE = make_batch([1], [1], [3], [2])


def masked(now, later):
    batch = CHOICE.clone()
    batch["action_mask"], batch["next", "action_mask"] = torch.tensor([now]), torch.tensor([later])
    return batch


def awac(noise, **options):
    """The actor's mean is tanh(s / 2), and its deviation 0.1."""
    agent = AWAC(make_task(), **FROZEN, **options)
    set_critics(agent.critic)
    set_affine(agent.actor, 0, [[0.5]], [0])
    agent.log_std.detach().fill_(log(0.1))
    agent.random = FixedRandomness(normal=[noise], uniform=[])
    return agent


@pytest.mark.parametrize(
    ("noise", "now", "later"), [(-1.0, tanh(0.5) - 0.1, tanh(1) - 0.1), (9.0, 1, 1)]
)
def test_awac(noise, now, later):
    metrics = metrics_of(awac(noise, advantage_weight=2))
    assert metrics["td_loss"] == approx(td_loss(3 + 0.9 * (12 + later)), rel=1e-5)
    advantage = min(1.5, 1.75) - min(1 + 2 * now, 2 - now)
    log_density = GAUSSIAN - log(0.1) - 0.5 * ((0.25 - tanh(0.5)) / 0.1) ** 2
    assert metrics["actor_loss"] == approx(-exp(2 * advantage) * log_density, rel=1e-4)


@pytest.mark.parametrize(("options", "weight"), [({}, exp(1)), ({"advantage_weight": 50}, 100)])
def test_awac_limits_a_steps_weight(options, weight):
    cloning = metrics_of(awac(9.0, advantage_weight=0))["actor_loss"]
    assert metrics_of(awac(9.0, **options))["actor_loss"] == approx(weight * cloning)


def one_hot_critics(agent_class, **options):
    """Q1 = s + [0, 4, 1] and Q2 = s + [1, 2, 5]. The targets are 10 more. pi is [1, 2, 5] / 8."""
    task = make_task(actions=THREE, takes_mask=True)
    agent = agent_class(task, **FROZEN | {"hidden_sizes": [4]}, **options)
    for network, more in ((agent.critic.network, 0), (agent.critic.target, 10)):
        set_affine(network, 0, [[1, 0, 4, 1]], [more])
        set_affine(network, 1, [[1, 1, 2, 5]], [more])
    set_affine(agent.actor, 0, [[0]] * 3, [0, log(2), log(5)])
    return agent


def test_discrete_awac_draws_only_allowed_actions():
    agent = one_hot_critics(AWAC, advantage_weight=1)
    agent.random = FixedRandomness(normal=[0.0], uniform=[])  # So it draws the likeliest.
    metrics = metrics_of(agent, masked([0, 1, 1], [1, 0, 0]))
    target = 3 + 0.9 * (12 + 0)
    assert metrics["td_loss"] == approx(((5 - target) ** 2 + (3 - target) ** 2) / 2)
    assert metrics["actor_loss"] == approx(-exp(3 - 2) * log(2 / 7), rel=1e-5)


@pytest.mark.parametrize(("value", "share"), [(12, 0.7), (15, 0.3)])
@pytest.mark.parametrize(("mask", "chance"), [([1, 1, 1], 2 / 8), ([1, 1, 0], 2 / 3)])
def test_discrete_iql(value, share, mask, chance):
    agent = one_hot_critics(IQL, advantage_weight=0.5)
    set_affine(agent.value, 0, [[2]], [value - 2])
    metrics, advantage = metrics_of(agent, masked(mask, [0, 0, 0])), 13 - value
    target = 3 + 0.9 * (value + 2)
    assert metrics["value_loss"] == approx(share * advantage**2)
    assert metrics["td_loss"] == approx(((5 - target) ** 2 + (3 - target) ** 2) / 2)
    assert metrics["actor_loss"] == approx(-exp(0.5 * advantage) * log(chance), rel=1e-5)


def discrete_sac(**options):
    """The same critics and actor as `one_hot_critics` has, and alpha is 0.5."""
    agent = SAC(make_task(actions=THREE, takes_mask=True), **FROZEN, **options)
    for network, more in ((agent.core.critic.network, 0), (agent.core.critic.target, 10)):
        set_affine(network, 0, [[1]] * 3, [more, more + 4, more + 1])
        set_affine(network, 1, [[1]] * 3, [more + 1, more + 2, more + 5])
    set_affine(agent.core.actor, 0, [[0]] * 3, [0, log(2), log(5)])
    agent.core.alpha.log_value.fill_(log(0.5))
    agent.refresh_policy()
    return agent


def soft_value(chances, values):
    return sum(p * (q - 0.5 * log(p)) for p, q in zip(chances, values, strict=True))


@pytest.mark.parametrize(
    ("now", "later", "actor", "next_value"),
    [
        (
            [1, 1, 1],
            [1, 1, 1],
            ([1 / 8, 2 / 8, 5 / 8], [1, 3, 2]),
            soft_value([1 / 8, 2 / 8, 5 / 8], [12, 14, 13]),
        ),
        ([1, 1, 0], [1, 0, 1], ([1 / 3, 2 / 3], [1, 3]), soft_value([1 / 6, 5 / 6], [12, 13])),
    ],
)
def test_discrete_sac(now, later, actor, next_value):
    metrics = metrics_of(discrete_sac(entropy_share=0.98), masked(now, later))
    target = 3 + 0.9 * next_value
    assert metrics["td_loss"] == approx(((5 - target) ** 2 + (3 - target) ** 2) / 2, rel=1e-5)
    assert metrics["actor_loss"] == approx(-soft_value(*actor), rel=1e-5)
    assert metrics["entropy"] == approx(-sum(p * log(p) for p in actor[0]), rel=1e-5)
    assert metrics["target_entropy"] == approx(0.98 * log(sum(now)))


@pytest.mark.parametrize(("share", "direction"), [(0.98, 1), (0.5, -1)])
def test_discrete_sac_moves_alpha_towards_its_target_entropy(share, direction):
    agent = discrete_sac(entropy_share=share, alpha_lr=0.1)  # Its entropy is 0.82 of log(3).
    agent.update(masked([1, 1, 1], [1, 1, 1]))
    assert agent.core.alpha.value.item() == approx(0.5 * exp(0.1 * direction))


def test_discrete_sac_learns_from_a_last_step_that_allows_no_action():
    agent, batch = discrete_sac(), masked([0, 0, 0], [0, 0, 0])
    batch["next", "terminated"][:] = True
    metrics = metrics_of(agent, batch)
    assert (metrics["td_loss"], metrics["entropy"], metrics["actor_loss"]) == approx((2, 0, -3))
    assert agent.core.actor.weights.isfinite().all()


def test_discrete_sac_explores_among_the_allowed_actions():
    torch.manual_seed(0)
    actions = discrete_sac().explorer()(torch.zeros(4000, 1), [1, 0, 1])
    assert (actions.bincount() / 4000).tolist() == approx([1 / 6, 0, 5 / 6], abs=0.02)


def test_continuous_sac_refuses_an_entropy_share():
    with pytest.raises(InputError, match="entropy_share applies only to discrete"):
        SAC(make_task(), entropy_share=0.5)


SLOPES = [(3.0, 4.0), (1.0, 0.0), (0.0, -2.0)]
PLANE_STEP = STEP.clone().set("action", torch.tensor([[0.25, 0.5]]))


def edac(**options):
    """Q_i = s + SLOPES[i] @ a, and the targets are s + a1 + [12, 11, 10]. pi's mean is s / 2."""
    options = FROZEN | {"hidden_sizes": [3], "critics": 3, "reach": 1} | options
    agent = EDAC(make_task(actions=Box(-1, 1, (2,))), **options)
    for member, slope in enumerate(SLOPES):
        set_affine(agent.core.critic.network, member, [[1, *slope]], [0])
        set_affine(agent.core.critic.target, member, [[1, 1, 0]], [12 - member])
    set_affine(agent.core.actor, 0, [[0.5], [0.5], [0], [0]], [0] * 4)
    agent.core.random = FixedRandomness(normal=[0.0], uniform=[])
    return agent


def test_edac():
    log_next, log_now = (2 * (GAUSSIAN - log(1 - tanh(mean) ** 2)) for mean in (1, 0.5))
    target, metrics = 3 + 0.9 * (12 + tanh(1) - log_next), metrics_of(edac(), PLANE_STEP)
    assert metrics["td_loss"] == approx(sum((q - target) ** 2 for q in (3.75, 1.25, 0)) / 3)
    # The cosines are 0.6, -0.8 and 0, and each pair counts twice.
    assert metrics["diversity"] == approx(2 * (0.6 - 0.8) / (3 - 1), rel=1e-5)
    assert metrics["actor_loss"] == approx(log_now - (1 - 2 * tanh(0.5)), rel=1e-5)


def test_edac_differentiates_the_slopes_again():
    def gradient(weight):
        agent = edac(diversity_weight=weight)
        agent.update(PLANE_STEP)
        return agent.core.critic.network.split(10 * agent.core.critic.optimizer.first_moment)

    # The last weights are the slopes g. With u = g / |g| and v the others' summed u, the gradient
    # at them is weight * 2 / (N - 1) * (v - (v @ u) * u) / |g|.
    at_slopes = (gradient(5)[-1][0] - gradient(0)[-1][0])[:, 0]
    by_hand = [[0, 1.12 / 5, -0.84 / 5], [0, 0, -0.2], [0, 1.6 / 2, 0]]
    torch.testing.assert_close(at_slopes, 5 * torch.tensor(by_hand), rtol=0, atol=1e-3)


def test_a_flat_critic_is_aligned_with_no_other():
    slopes = torch.tensor([[[0.0, 0.0]], [[1.0, 1.0]], [[2.0, 0.0]]], requires_grad=True)
    assert alignment(slopes).item() == approx(2 * sqrt(0.5) / 2)
    assert torch.autograd.grad(alignment(slopes), slopes)[0].isfinite().all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"critics": 1}, "critics must be"),
        ({"critics": 10_000, "hidden_sizes": [999] * 9}, "memory"),
    ],
)
def test_edac_refuses_too_few_critics_and_too_many(options, cause):
    with pytest.raises(InputError, match=cause):
        EDAC(make_task(), **options)
