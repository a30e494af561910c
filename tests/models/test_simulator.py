import copy

import pytest
import torch
from pytest import approx

from rbtool.models.simulator import Simulator, SystemSteps

MEMBERS, ROWS = 4, 2000


def tank_steps():
    """A level near 500 moves by ten times the action, and a lamp lights if the action is positive.

    The reward is the action. An episode terminates above 540.
    """
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(3, ROWS, generator=generator, dtype=torch.float64) * 2 - 1
    level, action = 500 + 50 * draws[0], draws[1]
    noise = torch.randn(ROWS, generator=generator)
    state = torch.stack([level, 7.0 * (draws[2] > 0)], dim=1)
    successor = torch.stack([level + 10 * action + noise, 7.0 * (action > 0)], dim=1)
    return SystemSteps(state, action[:, None].float(), action, successor, level > 540)


@pytest.fixture(scope="module")
def simulator():
    learned = Simulator(tank_steps(), torch.ones(MEMBERS, ROWS), torch.Generator().manual_seed(0))
    learned.learn(400)
    return learned


def step(simulator, level, action):
    state = torch.tensor([level, 0.0], dtype=torch.float64).expand(MEMBERS, 500, 2)
    actions = torch.full((MEMBERS, 500, 1), action)
    return simulator.step(state, actions, torch.Generator().manual_seed(0))


def test_a_step_has_the_logged_effect_and_noise_in_the_logs_own_units(simulator):
    predicted = step(simulator, 465.0, 0.5)
    level, lamp = predicted.successor.unbind(dim=2)
    assert (level.mean(), level.std()) == approx((470, 1), abs=0.3)
    assert set(lamp.unique().tolist()) <= {0, 7} and lamp.mean() > 6.9
    assert predicted.reward.mean() == approx(0.5, abs=0.05)
    assert predicted.ending.max() < 0.05 and not predicted.overshoot.any()


def test_an_episode_ends_where_the_logged_ones_did(simulator):
    assert step(simulator, 548.0, 0.0).ending.min() > 0.9


def test_a_state_is_held_at_the_edge_of_the_log(simulator):
    predicted = step(simulator, 451.0, -0.9)
    assert predicted.successor[..., 0].min() == tank_steps().state[:, 0].min()
    assert predicted.overshoot[..., 0].mean() == approx(0.08, abs=0.01)


def test_doubt_grows_away_from_the_log(simulator):
    states = torch.tensor([[465.0, 0.0], [300.0, 0.0]], dtype=torch.float64)
    inside, outside = simulator.doubt(states, torch.zeros(2, 1))
    assert outside > 3 * inside


def test_a_copy_keeps_its_predictions_while_the_original_learns():
    learning = Simulator(tank_steps(), torch.ones(MEMBERS, ROWS), torch.Generator())
    learning.learn(5)
    snapshot, before = copy.copy(learning), step(learning, 465.0, 0.5).successor
    learning.learn(5)
    assert torch.equal(step(snapshot, 465.0, 0.5).successor, before)
    assert not torch.equal(step(learning, 465.0, 0.5).successor, before)
