"""Cloning, IQL and CQL on mixed actions: losses worked out by hand, and a task that they learn."""

from math import exp, log, pi, sqrt, tanh

import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from pytest import approx
from tensordict import TensorDict

import rbtool
from rbtool.agents.tether import SHARPNESS, tethered_choice_loss
from tests.agents.support import (
    FOUR,
    MIXED,
    FixedRandomness,
    make_batch,
    make_task,
    random_batch,
    set_affine,
)

# The features of an action are (idle, run, level), so this one has (0, 1, 0.5).
STEP = make_batch([1], [0], [3], [2]).set(
    "action", TensorDict({"level": torch.tensor([82.5]), "pump": torch.tensor([1])}, [1])
)


@pytest.mark.parametrize(("loss", "of_level"), [(None, 0.5 - 0.05), ("likelihood", 0.25)])
def test_cloning_averages_the_cross_entropy_and_the_error(loss, of_level):
    agent = rbtool.BC(make_task(actions=MIXED), hidden_sizes=[1], loss=loss)
    set_affine(agent.actor, 0, [[0], [log(3)], [0]], [0, 0, 0])
    assert agent.update(STEP)["actor_loss"].item() == approx((log(4 / 3) + of_level) / 2, abs=1e-5)


def iql(actions, q_slopes, actor_slopes, **task):
    """V(s) = s, and the critics and their targets all have the given slopes."""
    options = {"hidden_sizes": [5], "gamma": 0.9, "advantage_weight": 0.5}
    agent = rbtool.IQL(make_task(actions=actions, **task), **options)
    for member in range(2):
        set_affine(agent.critic.network, member, [q_slopes], [0])
        set_affine(agent.critic.target, member, [q_slopes], [0])
    set_affine(agent.value, 0, [[1]], [0])
    set_affine(agent.actor, 0, actor_slopes, [0] * len(actor_slopes))
    return agent


def test_iql_weighs_the_chance_of_the_choice_times_the_density_of_the_amount():
    metrics = iql(MIXED, [1, 5, 1, 2], [[0], [log(3)], [0]]).update(STEP)
    # Q = 1 + 1 + 2 * 0.5, which is 2 above V.
    assert metrics["value_loss"].item() == approx(0.7 * 2**2, abs=1e-4)
    assert metrics["td_loss"].item() == approx((3 - (3 + 0.9 * 2)) ** 2, abs=1e-4)
    log_density = log(0.75) - 0.5**2 / 2 - log(2 * pi) / 2
    assert metrics["actor_loss"].item() == approx(-exp(0.5 * 2) * log_density, abs=1e-4)


def test_iql_takes_a_plain_choice_among_the_allowed_actions():
    agent = iql(FOUR, [1, 0, 0, 4, 0], [[0], [9], [log(3)], [0]], takes_mask=True)
    allowed = torch.tensor([[True, False, True, False]])
    step = make_batch([1], [2], [3], [2]).update(
        {"action_mask": allowed, "next": {"action_mask": allowed}}
    )
    metrics = agent.update(step)
    assert metrics["q"].item() == approx(5, abs=1e-4)
    assert metrics["actor_loss"].item() == approx(-exp(0.5 * 4) * log(0.75), abs=1e-4)


def cql(**options):
    """Q1 = s + 2 run + level, Q2 = Q1 + 1, and the targets are s + 10 run + level.

    The actor idles with the chance 3/4. Before the tanh, its level has mean s / 2 and deviation 1.
    Its noise is 0, so it draws idle, and the uniform action is (idle, 0.5).
    """
    fixed = {"gamma": 0.9, "action_samples": 1, "conservative_weight": 1, "hidden_sizes": [4]}
    agent = rbtool.CQL(make_task(actions=MIXED), **fixed, **options)
    for member in range(2):
        set_affine(agent.core.critic.network, member, [[1, 0, 2, 1]], [member])
        set_affine(agent.core.critic.target, member, [[1, 0, 10, 1]], [0])
    set_affine(agent.core.actor, 0, [[0], [0], [0.5], [0]], [log(3), 0, 0, 0])
    agent.core.random = FixedRandomness(normal=[0.0], uniform=[0.5])
    return agent


def density_of_mean(mean):
    return 1 / sqrt(2 * pi) / (1 - tanh(mean) ** 2)


@pytest.mark.parametrize("gradient", ["sampled", "exact"])
def test_cql_penalises_candidates_by_the_density_of_the_whole_action(gradient):
    agent = cql(penalty_gradient=gradient)
    metrics = agent.critic_loss(agent.transitions(STEP)).metrics
    from_actor = sum(exp(1 + tanh(mean)) / (0.75 * density_of_mean(mean)) for mean in (0.5, 1))
    assert metrics["penalty"].item() == approx(log(exp(1.5) * 4 + from_actor) - 3.5, abs=1e-4)
    target = 3 + 0.9 * (2 + tanh(1))
    td_loss = ((3.5 - target) ** 2 + (4.5 - target) ** 2) / 2
    assert metrics["td_loss"].item() == approx(td_loss, abs=1e-4)


def test_cqls_actor_scores_each_option_and_follows_the_slope_of_the_amount():
    agent, idled = cql(reach=0.5), STEP.clone().set(("action", "pump"), torch.tensor([0]))
    loss = agent.actor_loss(agent.transitions(idled))
    # Idling was logged and has a regret of 2, so the scores are 1 - 0.5 and 0.
    wanted = 0.25 * SHARPNESS
    of_pump = 2 / 0.5 * ((log(3) - wanted) ** 2 + wanted**2) / (2 * SHARPNESS)
    of_level = 1 / 0.5 * sqrt((tanh(0.5) - 0.5) ** 2 + 0.1**2) - (1 + tanh(0.5))
    entropy = -log(density_of_mean(0.5))
    assert loss.metrics["entropy"].item() == approx(entropy, abs=1e-4)
    assert loss.total.item() == approx(of_pump + of_level - entropy, abs=1e-4)


@pytest.mark.parametrize("gain", [0.01, 100])
@pytest.mark.parametrize(
    ("share", "reach", "switches"), [(0.2, 0.5, False), (0.3, 0.5, True), (0, 1, True)]
)
def test_a_tethered_choice_takes_a_better_option_that_the_log_took_often_enough(
    gain, share, reach, switches
):
    stored = torch.eye(2)[(torch.arange(100) < 100 * share).long()]
    logits, q = torch.zeros(2, requires_grad=True), torch.tensor([0.0, gain]).expand(100, 2)
    tethered_choice_loss(q, logits.expand(100, 2), stored, reach).backward()
    assert (logits.grad[1] < logits.grad[0]) == switches


@pytest.mark.parametrize(
    ("actions", "option", "message"),
    [
        (MIXED, {"huber_delta": 1}, "only to discrete actions, and these are mixed"),
        (MultiBinary(2), {"alpha_lr": 0.1}, "only to continuous actions, and these are discrete"),
    ],
)
def test_cql_refuses_options_that_would_have_no_effect(actions, option, message):
    with pytest.raises(rbtool.InputError, match=message):
        rbtool.CQL(make_task(actions=actions), **option)


@pytest.mark.parametrize("name", ["BC", "IQL", "AWAC", "CQL"])
@pytest.mark.parametrize(
    "actions", [MultiDiscrete([2, 3]), Tuple([MultiBinary(2), MIXED]), Dict(only=Box(0, 1, (2,)))]
)
def test_every_layout_is_learned_from(name, actions):
    task = make_task(actions=actions)
    agent, batch = getattr(rbtool, name)(task, hidden_sizes=[8]), random_batch(task)
    before = agent.policy.layers[-1].bias.clone()
    assert all(value.isfinite().all() for value in agent.update(batch).values())
    assert (agent.policy.layers[-1].bias != before).all()


def switch_and_setpoint(state, pump, level):
    """The pump pays where the state is above 0, and the best level follows the state."""
    return pump * state.sign() - 4 * ((level - 75) / 15 - state / 3).square()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_expert"), [("BC", True), ("IQL", False), ("AWAC", False), ("CQL", False)]
)
def test_a_switch_and_a_setpoint_are_learned(name, is_expert):
    task = make_task(Box(-1, 1, (1,)), Dict(level=Box(60, 90, (1,)), pump=Discrete(2)))
    agent = getattr(rbtool, name)(task, hidden_sizes=[32, 32])
    for seed in range(800):
        state, level, coin = torch.rand(3, 128, 1, generator=torch.Generator().manual_seed(seed))
        state = 2 * state - 1
        level = 72 + 5 * state + 6 * level if is_expert else 60 + 30 * level
        pump = (state > 0) ^ (coin < 0.2) if is_expert else coin < 0.5
        reward = switch_and_setpoint(state, pump, level)
        outcome = {"observation": state, "reward": reward, "terminated": torch.ones_like(pump)}
        action = {"level": level, "pump": pump.long().view(-1)}
        agent.update(TensorDict({"observation": state, "action": action, "next": outcome}, [128]))

    state = torch.tensor([[-0.9], [-0.3], [0.3], [0.9]])
    action = agent.policy(state)
    assert action["pump"].tolist() == [0, 0, 1, 1]
    slack = 2.5 if name == "AWAC" else 2  # Its advantages are noisier, so it keeps nearer the data.
    assert action["level"].view(-1).tolist() == approx([70.5, 73.5, 76.5, 79.5], abs=slack)
