"""Measuring how often a policy and the log break the schema's `limits`.

The policy and the logged controller run through the whole log in the same simulator, or the same
table of transitions. A `LimitFinding` then compares their rates.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.evaluation.judge.doubly_robust import DoublyRobustEstimator
from rbtool.evaluation.judge.estimator import Disagreement
from rbtool.evaluation.judge.limit_findings import LimitFinding, LoggedRate
from rbtool.evaluation.judge.logged_controller import Driver
from rbtool.evaluation.judge.model_based import ModelEstimator
from rbtool.evaluation.judge.simulated_runs import policy_driver, simulate
from rbtool.evaluation.judge.steps import RESAMPLES, JudgedSteps
from rbtool.evaluation.judge.tabular import TransitionTable
from rbtool.models.bootstrap import evenly_drawn
from rbtool.models.policy import Policy
from rbtool.models.simulated_limits import UNREADABLE, SimulatedLimits
from rbtool.models.system import SystemSteps

_RUN_STEPS = 300
"""A limit has no discount, so its runs are at least so long even where the horizon is short."""
_TABLE_STEPS, _FEWEST_TABLE_RUNS = 50_000, 128
"""About so many steps are drawn from each resample of a table, in at least so many runs."""


class LimitCheck:
    """Checks policies against the limits of one log.

    Args:
        model: Has the simulator to run them in, or else says why there is none to trust.
        doubly_robust: The estimator, if it is of this kind. It often needs no simulator.
    """

    def __init__(
        self,
        texts: Sequence[str],
        steps: JudgedSteps,
        model: ModelEstimator | str,
        doubly_robust: DoublyRobustEstimator | None = None,
    ) -> None:
        self._texts, self._steps = texts, steps
        self._model, self._doubly_robust = model, doubly_robust
        self._controller_rates: dict[object, Array] = {}
        """Those of the logged controller, by its table or by the simulator's number of stages."""
        try:
            self._limits = SimulatedLimits(texts, steps) if texts else None
        except InputError:
            self._limits = None
        if self._limits:
            self._is_counted = self._limits.steps.weight > 0
            flags = self._limits.in_log()[self._is_counted].double().numpy()
            blocks = steps.block[steps.sequence[self._is_counted]]
            self._logged = [
                LoggedRate(*Disagreement.of_mean(one, blocks), len(one)) for one in flags.T
            ]

    def findings(self, policy: Policy) -> list[LimitFinding]:
        if self._limits is None:
            return [LimitFinding(text, "unchecked", None, cause=UNREADABLE) for text in self._texts]
        rates, findings = self._rates(self._limits, policy), []
        for number, (text, logged) in enumerate(zip(self._texts, self._logged, strict=True)):
            if rates is None or np.isnan(rates[0][:, number]).any():
                cause = self._limits.why_unforeseeable(number) or str(self._model)
                findings.append(LimitFinding(text, "unchecked", logged.value, cause=cause))
            else:
                own, controller = (one[:, number] for one in rates)
                findings.append(LimitFinding.of(text, own, controller, logged))
        return findings

    def _rates(self, limits: SimulatedLimits, policy: Policy) -> tuple[Array, Array] | None:
        """Return the [members, limits] rates of the policy and of the logged behaviour."""
        if not limits.steps.continues.any():
            return self._rates_in_single_steps(limits, policy)
        robust = self._doubly_robust
        table = robust.decisions(policy) if robust and robust.suits(policy) else None
        if isinstance(table, TransitionTable):
            if table not in self._controller_rates:
                self._controller_rates[table] = self._run_in_table(limits, table, None)
            return self._run_in_table(limits, table, policy), self._controller_rates[table]
        if isinstance(model := self._model, str):
            return None
        rows, lengths = self._stretches(model.system, model.starts.shape[1])
        if model.structure.drifts:  # What counts is the system as it was lately.
            rows, lengths = model.starts, torch.full_like(model.starts, self._longest_run)
        if model.stages not in self._controller_rates:
            found = self._run(limits, model, model.controller_driver(rows), rows, lengths)
            self._controller_rates[model.stages] = found
        found = self._run(limits, model, policy_driver(policy, self._steps, rows), rows, lengths)
        return found, self._controller_rates[model.stages]

    def _rates_in_single_steps(
        self, limits: SimulatedLimits, policy: Policy
    ) -> tuple[Array, Array]:
        """Count on the logged states, which the policy would meet too. An unknown rate is NaN."""
        steps, logged = self._steps, limits.in_log()
        weights = (steps.weights(steps.sequence) * self._is_counted).double()
        chosen = steps.choices(policy, steps.sequence).chosen
        own = _mean_flags(limits.in_log(actions=chosen), weights)
        # Only the log can show what follows such a step, for the limits that read `next.`.
        ahead = [n for n in range(len(self._texts)) if limits.why_unforeseeable(n)]
        own[:, ahead] = np.nan
        if ahead and self._doubly_robust and steps.has_all_successors:
            # It is known from the steps that took the policy's action, as the reward is.
            alike = np.zeros(steps.count)
            alike[steps.rows] = self._doubly_robust.decisions(policy).weights(policy)
            own[:, ahead] = _mean_flags(
                logged[:, ahead], weights * torch.from_numpy(alike[steps.sequence])
            )
        return own, _mean_flags(logged, weights)

    @property
    def _longest_run(self) -> int:
        return max(_RUN_STEPS, round(3 * self._steps.horizon))

    def _stretches(self, system: SystemSteps, runs: int) -> tuple[Tensor, Tensor]:
        """Return the [members, runs] first rows and lengths of stretches that make up the log."""
        most = self._longest_run
        firsts = (system.age % most == 0).nonzero()[:, 0]
        drawn = evenly_drawn(torch.ones(1, len(firsts)), RESAMPLES * runs)
        rows = firsts[drawn].view(-1, RESAMPLES).T.contiguous()
        left = system.steps_left[rows]
        # Where the log terminated, a policy may well go on.
        return rows, (left + 1).masked_fill(system.terminated[rows + left], most).clamp(max=most)

    def _run_in_table(
        self, limits: SimulatedLimits, table: TransitionTable, policy: Policy | None
    ) -> Array:
        """Stitch logged transitions into runs of a policy, or of the logged behaviour."""
        steps, system = self._steps, limits.steps
        stretches = int((system.age % self._longest_run == 0).sum())
        runs = max(_FEWEST_TABLE_RUNS, _TABLE_STEPS * stretches // len(system))
        actions = steps.choices(policy, steps.rows).chosen if policy else steps.actions(steps.rows)
        places = torch.from_numpy(steps.in_sequence(steps.rows))  # The table has only these rows.
        rates, resamples = [], steps.weights(steps.rows).double().numpy()
        for resample, starts, lengths in zip(
            resamples, *self._stretches(system, runs), strict=True
        ):
            firsts = np.searchsorted(steps.rows, steps.sequence[starts]).clip(max=len(places) - 1)
            previous, drawn, pasts = system.previous(starts), [], []
            walk = table.runs(policy, resample, firsts, int(lengths.max()))
            for number, (running, rows) in enumerate(walk):
                is_counted = number < lengths.numpy()[running]
                running, rows = running[is_counted], rows[is_counted]
                drawn.append(rows)
                pasts.append(previous[running])
                previous[running] = torch.cat([system.state[places[rows]], actions[rows]], dim=1)
            rows = np.concatenate(drawn)
            flags = limits.in_rows(places[rows], actions[rows], torch.cat(pasts))
            rates.append(flags.double().mean(dim=0).numpy())
        return np.stack(rates)

    def _run(
        self,
        limits: SimulatedLimits,
        model: ModelEstimator,
        drive: Driver,
        rows: Tensor,
        lengths: Tensor,
    ) -> Array:
        now = model.simulator.start(rows)
        broken = torch.zeros(len(rows), len(self._texts), dtype=torch.float64)
        total = torch.zeros(len(rows), 1, dtype=torch.float64)
        runs = simulate(model.simulator, drive, rows, int(lengths.max()), self._steps.seed)
        for number, step in enumerate(runs):
            weight = (step.survival * (number < lengths)).unsqueeze(-1)
            after = step.prediction.situation
            broken += (weight * limits.in_step(now, step.action, after)).sum(dim=1)
            total, now = total + weight.sum(dim=1), after
        return (broken / total).numpy()


def _mean_flags(flags: Tensor, weights: Tensor) -> Array:
    """Average [rows, limits] flags with each member's weights, which gives NaN if it has none."""
    return ((weights / weights.sum(dim=1, keepdim=True)) @ flags.double()).numpy()
