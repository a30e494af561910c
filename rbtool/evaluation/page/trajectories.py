"""Runs step by step: a policy's in the simulator, the log's from the same starts, and forecasts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.evaluation.judge.model_based import ModelEstimator
from rbtool.evaluation.judge.simulated_runs import policy_driver, simulate
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.page.actuators import BAND, Actuators, Curve, Usage
from rbtool.models.policy import Policy

_MOST_STEPS, _MOST_STEPS_AHEAD = 300, 100
_EVERY_NTH_START = 2
_LONG_RUN = _POOR_FORECAST = 0.9
_FEWEST_RUNS = 10


class Trajectories(NamedTuple):
    """Runs side by side, in arrays of [steps, runs, ...]."""

    measurements: Array
    actions: Array
    rewards: Array
    """These are NaN where a logged step was left out of the judging."""
    is_running: Array
    """Whether the run has this step. Where it does not, the other entries mean nothing."""
    terminates: Array

    @classmethod
    def logged(cls, model: ModelEstimator, steps: JudgedSteps, actuators: Actuators) -> Self:
        system, starts = model.system, _starts(model).flatten()
        ahead, left = torch.arange(_length(model, steps))[:, None], system.steps_left[starts]
        rows = starts + ahead.minimum(left)
        actions = actuators.logged(steps, steps.sequence[rows.flatten()])
        return cls(
            measured(system.state[rows], steps),
            actions.reshape(*rows.shape, -1),
            system.reward[rows].where(system.weight[rows] > 0, torch.nan).numpy(),
            (ahead <= left).numpy(),
            ((ahead <= left) & system.terminated[rows]).numpy(),
        )

    @classmethod
    def simulated(
        cls, model: ModelEstimator, steps: JudgedSteps, actuators: Actuators, policy: Policy
    ) -> Self:
        """Run a policy from the starts of the `logged` runs, with noise and endings drawn."""
        starts, fate = _starts(model), torch.Generator().manual_seed(steps.seed)
        # The driver's features would cut off an action that lies far beyond the log.
        asked: list[Any] = []
        drive = policy_driver(policy, steps, starts, on_action=asked.append)
        found, is_running = [], torch.ones(starts.shape) > 0
        for step in simulate(model.simulator, drive, starts, _length(model, steps), steps.seed):
            reward, ends = step.prediction.draw(fate)
            ends &= is_running
            state = measured(step.state.flatten(0, 1), steps)
            outcomes = (one.flatten().numpy() for one in (reward, is_running, ends))
            found.append((state, actuators.values(asked.pop()), *outcomes))
            if not (is_running := is_running & ~ends).any():
                break
        return cls(*map(np.stack, zip(*found, strict=True)))

    def usage(self) -> Usage:
        moves = np.abs(np.diff(self.actions, axis=0))
        return Usage(self.actions[self.is_running], moves[self.is_running[1:]])

    def bands(self) -> Array:
        """Return each measurement's `BAND` over all the steps, as [3, columns]."""
        return np.quantile(self.measurements[self.is_running], BAND, axis=0)

    def over_time(self, values: Array, summary: Callable[[Array], Array]) -> Curve:
        """Summarise [steps, runs] values at each step that enough of the runs have."""
        is_known = self.is_running & np.isfinite(values)
        counts = is_known.sum(axis=1)
        points = np.flatnonzero(counts >= min(_FEWEST_RUNS, counts.max()))
        return Curve(points, np.stack([summary(values[n, is_known[n]]) for n in points]))

    def terminated_share(self) -> Array:
        """Return the share of runs that have terminated after each step.

        A run that the log cuts off counts for as long as it lasts, as in Kaplan and Meier's curve.
        """
        hazards = self.terminates.sum(axis=1) / self.is_running.sum(axis=1).clip(1)
        return 1 - np.cumprod(1 - hazards)


def typical_and_worst(own: Trajectories, logged: Trajectories, gamma: float) -> tuple[int, int]:
    """Pick two of a policy's runs by their returns. The log is whole beside the first if it can."""
    returns = gamma ** np.arange(len(own.rewards)) @ (own.rewards * own.is_running)
    order = np.argsort(returns, kind="stable")
    is_whole = (logged.is_running[-1] | logged.terminates.any(axis=0))[order]
    distances = np.abs(np.arange(len(order)) - len(order) / 2) + len(order) / 10 * ~is_whole
    return int(order[distances.argmin()]), int(order[0])


def most_changed(own: Trajectories, logged: Trajectories) -> Array:
    """Order the measurements by how far the policy moves their band, in widths of the log's."""
    before, after = logged.bands(), own.bands()
    widths = before[-1] - before[0]
    widths = np.where(widths > 0, widths, np.ptp(logged.measurements, axis=(0, 1)))
    changes = np.abs(after - before).sum(axis=0) / np.where(widths > 0, widths, np.inf)
    return np.argsort(-changes, kind="stable")


class ForecastTrial(NamedTuple):
    """Held-out stretches of the log, simulated under their logged actions."""

    simulated: Array
    logged: Array
    """Both are [1 + steps ahead, stretches, columns]."""
    columns: list[int]
    """The measurements that are predicted, which leaves out the replayed and the constant ones."""

    @classmethod
    def of(cls, model: ModelEstimator, steps: JudgedSteps) -> Self:
        forecast = model.simulator.forecast(min(_MOST_STEPS_AHEAD, round(steps.horizon)))
        simulated, logged = measured(forecast.simulated, steps), measured(forecast.logged, steps)
        changing = np.flatnonzero((logged != logged[0]).any(axis=(0, 1))).tolist()
        columns = [one for one in changing if one not in model.structure.inputs]
        return cls(simulated, logged, columns)

    def errors(self) -> tuple[Array, Array]:
        """Return the [1 + steps ahead, columns] mean errors of the simulator and of "no change"."""
        own, plain = (np.abs(one - self.logged) for one in (self.simulated, self.logged[0]))
        return own.mean(axis=1), plain.mean(axis=1)

    def typical_and_poor(self, column: int) -> tuple[int, int]:
        """Return the stretch of median error, and the one that only a tenth are worse than."""
        order = np.argsort(np.abs(self.simulated - self.logged)[..., column].mean(axis=0))
        return int(order[len(order) // 2]), int(order[int(_POOR_FORECAST * len(order))])


def measured(states: Tensor, steps: JudgedSteps) -> Array:
    """Return a simulator's states without any logged plan, which means nothing under a policy."""
    return states[..., : len(steps.system_names)].numpy()


def _starts(model: ModelEstimator) -> Tensor:
    return model.starts[:, ::_EVERY_NTH_START]


def _length(model: ModelEstimator, steps: JudgedSteps) -> int:
    """Return for how long to show runs: as long as their risk is measured, or long logged ones."""
    logged = 1 + int(np.quantile(model.system.steps_left[_starts(model)].numpy(), _LONG_RUN))
    return min(_MOST_STEPS, round(3 * steps.horizon), max(steps.runs.risk_steps, logged))
