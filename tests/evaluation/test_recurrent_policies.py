"""Judging a policy whose network has a memory of its own."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import rbtool
from rbtool.evaluation.judge.judge import Candidate, Judge
from rbtool.evaluation.judge.simulated_runs import policy_driver
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.logs.schema import Schema
from rbtool.models.module_policy import ModulePolicy
from rbtool.sources import open_source
from tests.agents.support import LINE, UNIT, make_task
from tests.evaluation.support import GAMMA, advance, as_steps, drift_log
from tests.own_networks import Tally, tallies


def test_the_memory_at_a_logged_state_is_what_its_episode_built():
    log, policy = drift_log(episodes=4, length=8), ModulePolicy.around(Tally(), make_task())
    steps = JudgedSteps([open_source(log)], policy.signature, gamma=GAMMA)
    columns = log["observation"], log["action"], log["next"]["reward"]
    wanted = np.ravel([*map(tallies, *(one.reshape(4, 8) for one in columns))])
    rows = np.array([29, 0, 8, 13, 6])
    found = policy.run_network(steps.seen_by(policy, rows))
    assert found[:, 0].tolist() == pytest.approx(wanted[rows], abs=1e-5)
    later = policy.run_network(steps.seen_by(policy, rows, successors=True))
    assert later[:, 0].tolist() == pytest.approx(wanted[rows + 1], abs=1e-5)

    asked = []
    drive = policy_driver(policy, steps, torch.tensor([[9, 9]]), on_action=asked.append)
    drive(torch.zeros(1, 2, 1), None)
    drive(torch.full((1, 2, 1), -wanted[9]), torch.full((1, 2), 20.0))
    assert asked[1][0].item() == pytest.approx(0.1 * np.clip(wanted[9], -1, 1) + 0.2, abs=1e-5)


class Sated(nn.Module):
    """Pushes less, the more it has earned of late."""

    memory_size = 1

    def forward(self, observation, memory, last_reward):
        memory = 0.5 * memory + last_reward
        return 0.6 - 0.4 * memory, memory


def value_of_sated(starts):
    random, total, memory = np.random.default_rng(1), 0.0, np.zeros(20_000)
    position = np.resize(starts, 20_000)
    for step in range(60):
        position, _ = advance(position, (0.6 - 0.4 * memory).clip(-1, 1), random)
        total, memory = total + GAMMA**step * position.mean(), 0.5 * memory + position
    return total


@pytest.mark.slow
@pytest.mark.parametrize("method", ["model", "fqe"])
def test_a_policy_that_reads_its_rewards_gets_its_true_value(method, tmp_path):
    log, page = drift_log(), tmp_path / "page.html"
    log["next"]["reward"] = log["next"]["observation"]
    path = rbtool.save_policy(Sated(), tmp_path / "p", observation_space=LINE, action_space=UNIT)
    report = rbtool.evaluate(path, data=log, method=method, gamma=GAMMA, html=page)
    truth = value_of_sated(log["observation"][::20, 0])
    assert report["estimate"]["value"] == pytest.approx(truth, abs=0.1)
    assert "How the policy responds" in page.read_text()


class Alternating(nn.Module):
    """Takes the other action than its last. With `drift`, its memory never repeats."""

    memory_size = 1

    def __init__(self, drift):
        super().__init__()
        self.drift = drift

    def forward(self, observation, memory, last_action):
        return -last_action, (0.7 * memory + last_action[:, :1]) * self.drift


@pytest.mark.parametrize(("drift", "method"), [(0, "dr"), (1, "fqe")])
def test_a_table_serves_only_a_memory_with_few_values(drift, method, hasty_judging):
    """A switch pays 1 for each change. The judge is one that was chosen for plain policies."""
    actions = np.random.default_rng(0).integers(2, size=(60, 30))
    states = np.pad(actions[:, :-1], ((0, 0), (1, 0)), constant_values=1).ravel()
    ends = np.tile(np.arange(30) == 29, 60)[:, None]
    rewards = np.float32(states != actions.ravel())[:, None]
    log = as_steps(states, actions.ravel(), rewards, actions.ravel(), ends & False, ends)
    task = make_task(spaces.Discrete(2), spaces.Discrete(2))
    plain, policy = rbtool.Policy.for_task(task, [1]), ModulePolicy.around(Alternating(drift), task)
    steps = JudgedSteps([open_source(log)], plain.signature, gamma=0.5)
    options = {"schema": Schema(), "method": "dr", "trace": None, "is_collected": True}
    judge = Judge(steps, [plain], on_progress=lambda *_: None, **options)
    found = judge.verdict(Candidate(policy, "own")).to_json()
    assert found["method"] == method
    assert found["value"] == pytest.approx(2, abs=0.4 if drift else 0.01)
