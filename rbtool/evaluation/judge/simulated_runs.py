"""Running a policy, or the logged controller, in a learned simulator."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import Risk
from rbtool.evaluation.judge.logged_controller import Driver
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.judge.support import QUERIES
from rbtool.models.bootstrap import OnUpdate
from rbtool.models.policy import Policy
from rbtool.models.simulator import Prediction, Simulator

_NEXT_TO_NONE = 1e-4
_WATCHED_RUNS = 4


class SimulatedStep(NamedTuple):
    """One step of [members, runs] runs."""

    state: Tensor
    action: Tensor
    prediction: Prediction
    survival: Tensor
    """The chance that the run has not terminated before this step."""


class RunSummary(NamedTuple):
    """What came of some runs."""

    values: Array
    """The mean discounted return in each member."""
    opening_value: float
    """The part of their mean that is earned in the first `LoggedRuns.risk_steps` steps."""
    outside_share: float
    overreach: float
    """The mean of `Prediction.overreach`, by discounted time."""
    risk: Risk
    states: Tensor
    actions: Tensor
    """These and `states` are a sample of the steps, by their discounted time."""


def simulate(
    simulator: Simulator, drive: Driver, rows: Tensor, length: int, seed: int
) -> Iterator[SimulatedStep]:
    """Yield so many steps from the logged rows, or fewer if all runs have as good as ended.

    With one seed, every driver meets the same disturbances, which sharpens their differences.
    """
    disturbances, now = torch.Generator().manual_seed(seed), simulator.start(rows)
    survival = torch.ones(rows.shape, dtype=torch.float64)
    reward = None
    for _ in range(length):
        with torch.no_grad():
            action = drive(now.state, reward)
        prediction = simulator.step(now, action, disturbances)
        yield SimulatedStep(now.state, action, prediction, survival)
        now, survival = prediction.situation, survival * (1 - prediction.ending)
        reward = prediction.reward_going_on
        if survival.mean() < _NEXT_TO_NONE:
            return


def summarise_runs(
    simulator: Simulator, drive: Driver, rows: Tensor, steps: JudgedSteps, on_step: OnUpdate
) -> RunSummary:
    """Run for three horizons. The rewards of the last one stand for all that would follow."""
    gamma, risk_steps, length = steps.gamma, steps.runs.risk_steps, round(3 * steps.horizon)
    fate = torch.Generator().manual_seed(steps.seed + 2)
    drawn_returns, terminated = torch.zeros(2, *rows.shape, dtype=torch.float64)
    is_running = torch.ones(rows.shape, dtype=torch.bool)
    outside = lost = overreach = 0.0
    rewards, weights, watched = [], [], []
    for number, step in enumerate(simulate(simulator, drive, rows, length, steps.seed)):
        prediction, weight = step.prediction, gamma**number * step.survival
        rewards.append((weight * prediction.reward).mean(dim=1))
        weights.append(weight.mean(dim=1))
        outside += (weight * prediction.is_outside).mean().item()
        overreach += (weight * prediction.overreach).mean().item()
        lost += (weight * prediction.is_lost).mean().item() * gamma * steps.horizon
        runs = torch.randint(rows.shape[1], (_WATCHED_RUNS,), generator=fate)
        watched.append([one[:, runs].flatten(0, 1) for one in (step.state, step.action, weight)])
        if number < risk_steps:  # A value averages over luck. The worst returns need it drawn.
            reward, ends = prediction.draw(fate)
            drawn_returns += gamma**number * is_running * reward
            is_running &= ~ends
            terminated += step.survival * prediction.ending
        on_step(number + 1, length)

    left = (gamma * weight * (1 - prediction.ending)).mean(dim=1)
    late = 2 * len(rewards) // 3
    spent = (weights[late] - left).clamp(min=1e-300)
    values = sum(rewards) + sum(rewards[late:]) / spent * left
    states, actions, chances = map(torch.cat, zip(*watched, strict=True))
    sample = chances.multinomial(QUERIES, replacement=True, generator=fate)
    time = torch.stack(weights).mean(dim=1).sum().item()
    return RunSummary(
        values=values.numpy(),
        opening_value=torch.stack(rewards[:risk_steps]).sum(dim=0).mean().item(),
        outside_share=(outside + lost) / (time + lost),
        overreach=overreach / time,
        risk=Risk.of(terminated.flatten().numpy(), drawn_returns.flatten().numpy()),
        states=states[sample],
        actions=actions[sample],
    )


def policy_driver(
    policy: Policy,
    steps: JudgedSteps,
    rows: Tensor,
    *,
    after: bool = False,
    on_action: Callable[[Any], None] = lambda action: None,
) -> Driver:
    """Return a driver for runs that begin at these rows of `steps.sequence`, or just after them.

    Args:
        on_action: Is given each batch of actions, in the environment's units.
    """
    signature, logged = policy.signature, steps.sequence[rows.flatten()]
    leaves = steps.seen_by(policy, logged)
    action = memory = None
    if after:
        action, memory = steps.as_actions(steps.actions(logged)), steps.memory_after(policy, logged)

    def drive(state: Tensor, reward: Tensor | None) -> Tensor:
        nonlocal leaves, action, memory
        if action is not None:
            leaves = signature.leaves_after(leaves, action, state.flatten(0, 1), memory, reward)
        action, memory = policy.decide(leaves)
        on_action(action)
        return steps.action_features(action).unflatten(0, state.shape[:2])

    return drive
