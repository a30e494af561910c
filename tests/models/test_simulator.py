import copy

import numpy as np
import pytest
import torch
from pytest import approx

from rbtool.models.bootstrap import Folds
from rbtool.models.coverage import Coverage
from rbtool.models.simulator import Simulator
from rbtool.models.system import Memory, SystemSteps

MEMBERS, ROWS = 4, 3000
NOT_LINEAR_NOR_ANGLES = torch.tensor([False]), torch.empty(0, dtype=torch.long)


def as_steps(state, action, reward, successor, terminated=None, is_first=None):
    state, action, reward, successor = (
        torch.as_tensor(np.asarray(one, np.float64)) for one in (state, action, reward, successor)
    )
    rows = torch.arange(len(state))
    return SystemSteps(
        state=state.reshape(len(rows), -1),
        action=action.float()[:, None],
        reward=reward,
        successor=successor.reshape(len(rows), -1),
        terminated=rows < 0 if terminated is None else torch.as_tensor(terminated),
        is_first=rows == 0 if is_first is None else torch.as_tensor(is_first),
        weight=torch.ones(len(rows)),
        time=torch.linspace(-1, 1, len(rows)),
    )


def learn(steps, updates=60, **known):
    generator = torch.Generator().manual_seed(0)
    folds = Folds.draw(torch.arange(len(steps)) // 75, MEMBERS, generator)
    return Simulator.of(steps, folds, generator, updates=updates, **known)


def tank_steps():
    """A level near 500 moves by ten times the action, and a lamp lights if the action is positive.

    The reward is 1 more than the action. An episode terminates above 540.
    """
    random = np.random.default_rng(0)
    level, action = random.uniform(450, 550, ROWS), random.uniform(-1, 1, ROWS)
    state = np.column_stack([level, 7 * random.integers(2, size=ROWS)])
    successor = np.column_stack([level + 10 * action + random.normal(size=ROWS), 7 * (action > 0)])
    return as_steps(state, action, 1 + action, successor, level > 540, np.ones(ROWS, bool))


def room_steps(delay=0, final_gain=1.0):
    """Heat and the weather warm a room. The state is its warmth, the weather and a setpoint."""
    random, state, states = np.random.default_rng(0), np.zeros(3), []
    heat, gains = random.uniform(-1, 1, ROWS), np.linspace(1, final_gain, ROWS)
    for row in range(ROWS):
        states.append(state)
        warmth, weather, setpoint = state
        warmth += 0.2 * (gains[row] * heat[row - delay] + weather - warmth) + random.normal(0, 0.02)
        setpoint = random.uniform(-1, 1) if random.random() < 0.02 else setpoint
        state = np.array([warmth, 0.95 * weather + random.normal(0, 0.1), setpoint])
    states = np.array([*states, state])
    return as_steps(states[:-1], heat, states[1:, 0], states[1:])


@pytest.fixture(scope="module")
def tank():
    return learn(tank_steps(), 400)


def step(simulator, state, action, row=0):
    now = simulator.start(torch.full((MEMBERS, 500), row))
    now = now._replace(state=torch.tensor(state, dtype=torch.float64).expand(MEMBERS, 500, -1))
    return simulator.step(now, torch.full((MEMBERS, 500, 1), action), torch.Generator())


def test_a_step_has_the_logged_effect_and_noise_in_the_logs_own_units(tank):
    predicted = step(tank, [465, 0], 0.5)
    level, lamp = predicted.situation.state.unbind(dim=2)
    assert (level.mean(), level.std()) == approx((470, 1), abs=0.2)
    assert set(lamp.unique().tolist()) <= {0, 7} and lamp.mean() > 6.9
    assert predicted.reward.mean() == approx(1.5, abs=0.01)
    assert predicted.ending.max() < 0.05 and not predicted.is_outside.any()


def test_an_episode_ends_where_the_logged_ones_did(tank):
    assert step(tank, [548, 0], 0.0).ending.min() > 0.9


def test_a_single_terminal_makes_ending_likelier_toward_its_state():
    random = np.random.default_rng(0)
    state, action = random.normal(size=(ROWS, 2)), random.uniform(-1, 1, ROWS)
    state[0] = 2.2, 2.2  # This is at the end of neither column's range.
    steps = as_steps(state, action, action, 0.9 * state, np.arange(ROWS) == 0, np.ones(ROWS, bool))
    simulator = learn(steps)
    near, far = (step(simulator, [one, one], 0.0).ending.mean() for one in (2.2, -2.2))
    assert near > 0.01 > 100 * far


def test_a_run_that_pushes_beyond_a_log_with_terminals_is_held_and_then_lost(tank):
    now, flags = tank.start(tank.steps.state[:, 0].argmin().expand(MEMBERS, 50)), []
    for _ in range(7):
        predicted = tank.step(now, torch.full((MEMBERS, 50, 1), -1.0), torch.Generator())
        now = predicted.situation
        flags.append((predicted.is_outside.all(), predicted.ending.min() == 1))
    assert now.state[..., 0].min() == tank.steps.successor[:, 0].min()
    assert (True, False) in flags
    assert (flags[0], flags[-1]) == ((False, False), (True, True))


def test_a_copy_keeps_its_predictions_while_the_original_learns():
    learning = learn(tank_steps(), 9)
    snapshot, before = copy.copy(learning), step(learning, [465, 0], 0.1).situation.state
    learning.learn(50)
    assert torch.equal(step(snapshot, [465, 0], 0.1).situation.state, before)
    assert not torch.equal(step(learning, [465, 0], 0.1).situation.state, before)


def test_a_plain_system_gets_no_memory_and_its_inputs_are_replayed():
    room = learn(room_steps())
    assert (len(room.structure.memory), room.structure.drifts) == (0, False)
    assert room.structure.inputs == (1, 2)
    simulated, logged = room.forecast(20)
    assert torch.equal(simulated[..., 1:], logged[..., 1:])
    assert (simulated - logged)[-1, :, 0].std() < 0.06


def test_what_is_known_of_inputs_overrules_the_search():
    assert learn(room_steps(), influenced=[1]).structure.inputs == (2,)
    assert learn(room_steps(), inputs=[0]).structure.inputs == (0,)


def test_dead_time_is_remembered():
    room = learn(room_steps(delay=5))
    simulated, logged = room.forecast(20)
    assert room.structure.memory.lags in (6, 8)
    assert (simulated - logged)[-1, :, 0].std() < 0.06


def test_a_drifting_system_is_simulated_as_it_was_at_the_start_of_a_run():
    room = learn(room_steps(final_gain=3.0))
    moves = [step(room, [0, 0, 0], 1.0, row).situation.state[..., 0].mean() for row in (0, -2)]
    assert room.structure.drifts and moves == approx([0.2, 0.6], abs=0.02)


def test_a_memory_that_is_pushed_equals_the_one_that_is_read_from_the_log():
    steps, memory = room_steps(), Memory(lags=3, spans=(4, 16))
    held = memory.of_log(steps)
    pushed = memory.push(steps, held, steps.state, steps.action, steps.successor)
    assert not held[0].any() and pushed[:-1] == approx(held[1:], abs=1e-4)


def test_the_sine_and_cosine_of_an_angle_stay_on_their_circle():
    random = np.random.default_rng(0)
    angle, turn = random.uniform(-4, 4, ROWS), random.uniform(-1, 1, ROWS)
    before, after = (np.column_stack([np.sin(a), np.cos(a)]) for a in (angle, angle + 0.3 * turn))
    wheel = learn(as_steps(before, turn, turn, after, is_first=np.ones(ROWS, bool)))
    assert step(wheel, [0.6, 0.8], 1.0).situation.state.norm(dim=2) == approx(1)


@pytest.mark.parametrize("is_wall", [True, False])
def test_the_end_of_a_range_is_a_wall_if_steps_lead_to_it_but_not_if_they_start_there(is_wall):
    random = np.random.default_rng(0)
    inner = random.uniform(1, 2, (2, ROWS))
    inner[int(is_wall), :20] = 0
    coverage = Coverage(as_steps(inner[0], inner[0], inner[0], inner[1]), *NOT_LINEAR_NOR_ANGLES)
    placed = coverage.place(torch.tensor([[[-0.5]]]).double(), torch.zeros(()))
    assert (placed.state.item(), placed.is_outside.item()) == (
        (0, False) if is_wall else (-0.5, True)
    )


@pytest.mark.parametrize(
    ("slope", "expected"), [(1, [0, 0, 1, 4]), (-1, [1, 0, 0, 0]), (0, [0] * 4)]
)
def test_only_the_end_where_the_reward_rises_can_be_overreached(slope, expected):
    level, noise = np.random.default_rng(0).normal(size=(2, ROWS))
    steps = as_steps(level, noise, slope * level + 0.1 * noise, level)
    moved = torch.tensor([[[level.min()], [2.0], [level.max()], [10.0]]], dtype=torch.float64)
    placed = Coverage(steps, *NOT_LINEAR_NOR_ANGLES).place(moved, torch.zeros(()))
    assert placed.overreach[0].tolist() == approx(expected)


def test_the_members_disagree_more_about_an_action_beyond_the_log():
    simulator = learn(room_steps())
    now, generator = simulator.start(torch.arange(40).view(MEMBERS, -1)), torch.Generator()
    usual, far = (
        simulator.doubt(simulator.step(now, torch.full((MEMBERS, 10, 1), heat), generator).features)
        for heat in (0.0, 30.0)
    )
    assert 0 < 3 * usual.mean() < far.mean()
