"""Actions that follow the observation alone or something outside it, and sound logs beside them."""

from functools import partial
from itertools import islice, product

import numpy as np
import pandas as pd
import pytest

import rbtool
from rbtool.analysis.inspection import summarize
from rbtool.data.steps import ACTION, EPISODE_ID, OBSERVATION, take_rows
from tests.analysis.support import Chunked


def cases(quick, every):
    """Give every case, marking all but the quick ones for the campaigns."""
    return [
        pytest.param(*case, marks=() if case in quick else pytest.mark.campaign) for case in every
    ]


def record(system, episodes=1, length=4000, seed=0):
    """Run a system's episodes side by side, so that their rows are interleaved."""
    running = system(np.random.default_rng(seed), episodes)
    observations, actions = map(np.concatenate, zip(*islice(running, length), strict=True))
    ids = np.tile(np.arange(episodes), length)
    return {OBSERVATION: observations.reshape(len(ids), -1), ACTION: actions, EPISODE_ID: ids}


def finding(steps, rows=1500):
    problems = summarize(Chunked(steps, rows)).problems
    return next((one for one in problems if one.kind == "unobserved_cause"), None)


def tank(random, count, control):
    """A level that answers its valve three steps late, under a slowly changing demand."""
    level, demand, total, is_open = np.zeros((4, count))
    on_the_way = [level] * 3
    while True:
        reading = level + random.normal(0, 0.05, count)
        total, is_open = total - reading, np.where(np.abs(reading) > 0.5, reading < 0, is_open)
        valve = {
            "integrator": 0.05 * total - reading,
            "slow integrator": 0.002 * total - reading,
            "jittery integrator": 0.05 * total - reading + random.normal(0, 0.1, count),
            "hysteresis": is_open.astype(int),
            "fresh noise": random.normal(-reading, 0.3),
        }[control]
        yield reading, valve
        on_the_way.append(4 * valve - 2 if control == "hysteresis" else valve)
        level = 0.95 * level + 0.1 * (on_the_way.pop(0) - demand)
        demand = 0.98 * demand + random.normal(0, 0.15, count)


def greenhouse(random, count, persistence=0.9, logs_sun=False):
    """The operator opens the vent for sunshine, but never far enough."""
    warmth, sun = np.zeros(count), random.normal(size=count)
    while True:
        vent = sun + 0.3 * warmth + random.normal(0, 0.2, count)
        yield np.c_[warmth, sun] if logs_sun else warmth, vent
        warmth = 0.8 * warmth + 0.7 * sun - 0.5 * vent + random.normal(0, 0.05, count)
        sun = persistence * sun + random.normal(0, np.sqrt(1 - persistence**2), count)


def glide(random, count, policy):
    """Three values that move smoothly. `policy` is also given a number for each episode."""
    state, trait = random.normal(size=(count, 3)), random.normal(size=count)
    while True:
        curve = np.tanh(2 * state[:, 0] * np.cos(state[:, 1]) + state[:, 2])
        yield state, policy(curve, trait, random.normal(size=count))
        state = 0.98 * state + random.normal(0, 0.2, state.shape)


def corridor(random, count):
    """Shuffled cell numbers, and a policy that keeps its direction over runs of cells."""
    names, cell = random.permutation(200), random.integers(200, size=count)
    while True:
        forward = (cell // 25 % 2 == 0) ^ (random.random(count) < 0.1)
        yield names[cell], forward.astype(int)
        cell = (cell + 2 * forward - 1) % 200


SUSPECT = {
    "integrator": partial(tank, control="integrator"),
    "jittery integrator": partial(tank, control="jittery integrator"),
    "hysteresis": partial(tank, control="hysteresis"),
    "slow weather": greenhouse,
    "quick weather": partial(greenhouse, persistence=0.7),
}
SLOW_CAUSES = {
    "integrator": partial(tank, control="slow integrator"),
    "weather": partial(greenhouse, persistence=0.95),
}
POLICIES = {
    "random": lambda curve, trait, noise: noise,
    "curved": lambda curve, trait, noise: curve,
    "curved with noise": lambda curve, trait, noise: curve + 0.1 * noise,
    "threshold": lambda curve, trait, noise: (curve + 0.1 * noise > 0).astype(int),
    "an offset for each episode": lambda curve, trait, noise: curve + trait + 0.1 * noise,
    "a gain for each episode": lambda curve, trait, noise: curve * trait + 0.1 * noise,
    "expert or random": lambda curve, trait, noise: np.where(trait > 0, curve, noise),
    "a habit for each episode": lambda curve, trait, noise: (2 * trait + noise > 0).astype(int),
}


@pytest.mark.parametrize(
    ("name", "episodes"),
    cases([("jittery integrator", 1), ("quick weather", 80)], product(SUSPECT, [1, 80])),
)
@pytest.mark.slow
def test_actions_that_the_previous_row_predicts_are_reported(name, episodes):
    problem = finding(record(SUSPECT[name], episodes, 4000 // episodes, seed=episodes))
    assert (problem.severity, problem.field) == ("warning", "action")


def spells(random, count, values):
    """A test that holds each setting for a while, whatever the level is."""
    level, setting = np.zeros(count), random.choice(values, count)
    while True:
        yield level, setting
        level = 0.9 * level + 0.1 * setting + random.normal(0, 0.3, count)
        setting = np.where(random.random(count) < 0.08, random.choice(values, count), setting)


@pytest.mark.parametrize(
    ("system", "severity"),
    [
        (partial(spells, values=[0, 1]), "info"),
        (partial(spells, values=np.linspace(0, 1, 50)), "info"),
        (SUSPECT["hysteresis"], "warning"),
    ],
    ids=["switch", "setpoint", "thermostat"],
)
@pytest.mark.slow
def test_an_action_that_merely_stays_put_is_only_noted(system, severity):
    assert finding(record(system)).severity == severity


@pytest.mark.slow
def test_a_held_setpoint_does_not_hide_the_cause_of_another_action():
    steps, held = record(greenhouse), record(partial(spells, values=[0.0, 0.5]))[ACTION]
    problem = finding(steps | {ACTION: np.c_[held, steps[ACTION]]})
    assert problem.severity == "warning" and "1" in problem.message.split(" far better")[0]


def cut(steps, length):
    return steps | {EPISODE_ID: np.arange(len(steps[ACTION])) // length}


@pytest.mark.parametrize(
    ("name", "length"), cases([("integrator", 100)], product(SLOW_CAUSES, [3, 24, 60, 100]))
)
@pytest.mark.slow
def test_short_episodes_do_not_hide_a_slow_cause(name, length):
    assert finding(cut(record(SLOW_CAUSES[name]), length)) is not None


@pytest.mark.slow
def test_splitting_at_blank_cells_does_not_hide_a_slow_cause():
    steps = record(partial(tank, control="slow integrator"))
    log = pd.DataFrame({"level": steps[OBSERVATION][:, 0], "valve": steps[ACTION]})
    log.loc[np.random.default_rng(0).random(len(log)) < 0.05, "level"] = np.nan
    schema = {"observation": ["level"], "action": ["valve"], "reward": "-abs(next.level)"}
    problems = rbtool.inspect_buffer(log, schema=schema | {"missing": "split"})["problems"]
    assert "unobserved_cause" in [one["kind"] for one in problems]


@pytest.mark.parametrize(
    ("name", "length"),
    cases(
        [("curved", 24)], product(["random", "curved", "curved with noise", "threshold"], [3, 24])
    ),
)
@pytest.mark.slow
def test_short_episodes_of_one_policy_without_memory_are_not_reported(name, length):
    assert finding(cut(record(partial(glide, policy=POLICIES[name])), length)) is None


@pytest.mark.slow
def test_short_episodes_of_two_policies_are_reported_and_those_of_one_are_not():
    system = partial(glide, policy=lambda curve, trait, noise: curve + 5 * (trait > 0) + noise / 5)
    steps = record(system, 300, 20)
    assert "one policy's episodes" in finding(steps).message
    assert finding(take_rows(steps, np.flatnonzero(steps[ACTION] > 2.5))) is None


@pytest.mark.parametrize(
    "name", cases([("curved with noise",), ("a gain for each episode",)], product(POLICIES))
)
@pytest.mark.slow
def test_policies_without_memory_are_not_reported(name):
    assert finding(record(partial(glide, policy=POLICIES[name]), 40, 150)) is None


@pytest.mark.slow
def test_hysteresis_is_named_though_the_observation_decides_most_actions():
    reading, is_on = 4 * np.sin(np.arange(6000) / 9.7), [0]
    for value in reading:
        is_on.append(int(value < 0) if abs(value) > 0.4 else is_on[-1])
    steps = {OBSERVATION: reading, ACTION: np.array(is_on[1:]), EPISODE_ID: np.zeros(6000, int)}
    assert finding(steps) is not None


def test_a_policy_over_numbered_states_is_not_reported():
    assert finding(record(corridor, 200, 30)) is None


@pytest.mark.slow
def test_each_advised_way_of_logging_clears_the_report():
    assert finding(record(partial(greenhouse, logs_sun=True))) is None
    assert finding(record(partial(tank, control="fresh noise"))) is None


@pytest.mark.slow
def test_the_action_at_fault_is_named_among_sound_ones():
    steps = record(greenhouse)
    others = np.random.default_rng(1).normal(size=(4000, 2))
    steps[ACTION] = np.column_stack([others, steps[ACTION]])
    assert "'action'[2]" in finding(steps).message


@pytest.mark.slow
def test_units_stray_cells_and_gaps_do_not_hide_the_cause():
    steps = record(greenhouse)
    message = finding(steps).message
    assert finding(steps | {OBSERVATION: 1e6 + 1e3 * steps[OBSERVATION]}).message == message
    steps[OBSERVATION][[70, 900]], steps[ACTION][2000] = [[-9999], [np.nan]], -9999
    assert finding(steps) is not None


@pytest.mark.slow
def test_a_log_larger_than_the_sample_gives_one_answer_in_any_chunks():
    steps = record(greenhouse, 20, 1500)
    assert finding(steps, 700).message == finding(steps, 30_000).message


def test_a_stray_cell_does_not_hide_determined_actions():
    steps = record(partial(glide, policy=lambda curve, *_: curve), 40, 150)
    steps[ACTION] = np.tanh(steps[OBSERVATION].sum(axis=1))
    steps[OBSERVATION][5, 0] = -9999
    assert "deterministic_actions" in [one.kind for one in summarize(Chunked(steps, 999)).problems]


@pytest.mark.parametrize("name", ["cartpole_v1.1.0.h5", "pendulum_v1.1.0.h5"])
@pytest.mark.slow
def test_the_replay_of_a_learning_agent_is_not_reported(name, datasets):
    problems = rbtool.inspect_buffer(datasets / "d3rlpy" / name)["problems"]
    assert "unobserved_cause" not in [one["kind"] for one in problems]


@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("is_varied", [False, True])
def test_actions_that_the_observation_determines(discrete, is_varied):
    random = np.random.default_rng(0)
    states = random.normal(size=(5000, 4))
    actions = np.tanh(states[:, 0] + 0.5 * np.sin(states[:, 1]) - 0.3 * states[:, 3]) / 2
    if discrete:
        actions = ((actions > 0) ^ (is_varied & (random.random(5000) < 0.03))).astype(int)
    else:
        actions += is_varied * random.normal(0, 0.03, 5000)
    problems = summarize(Chunked({OBSERVATION: states, ACTION: actions}, 1000)).problems
    assert [one.kind for one in problems] == ["deterministic_actions"] * (not is_varied)
