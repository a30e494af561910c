"""Whether a policy breaks the schema's `limits` more often than the log did.

The policy and the logged controller run through the whole log in the same simulator, and the log's
own count corrects the result. The correction only ever counts against the policy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.estimator import Disagreement
from rbtool.evaluation.judge.logged_controller import Driver
from rbtool.evaluation.judge.model_based import ModelEstimator
from rbtool.evaluation.judge.simulated_runs import policy_driver, simulate
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.phrases import percentage
from rbtool.evaluation.statistics import prediction_radius
from rbtool.models.bootstrap import evenly_drawn
from rbtool.models.policy import Policy
from rbtool.models.simulated_limits import UNREADABLE, SimulatedLimits
from rbtool.wording import shown

Outcome: TypeAlias = Literal["kept", "broken", "uncertain", "unchecked"]

BROKEN_LIMIT = "broken_limit"
LIMIT_KINDS = (BROKEN_LIMIT, "uncertain_limit", "unchecked_limit")
"""The kinds of doubt that rule out "better", and say nothing against the estimated values."""

_RUN_STEPS = 300
"""A limit has no discount, so its runs are at least so long even where the horizon is short."""
_LEAST_EXPLAINED = 0.25


class LoggedRate(NamedTuple):
    """The share of the logged steps that break a limit."""

    value: float
    standard_error: float
    steps: int


@dataclass(frozen=True)
class LimitFinding:
    """How often a policy and the log break one limit, as shares of their steps."""

    limit: str
    outcome: Outcome
    data: float | None
    policy: dict[str, float] | None = None
    """The `value` of the policy's rate, and the `low` and `high` ends of its interval."""
    cause: str | None = None
    """Why the limit is unchecked."""

    @classmethod
    def of(cls, limit: str, own: Array, controller: Array, logged: LoggedRate) -> Self:
        """Compare the rates of the policy and of the logged controller in each member."""
        if controller.mean() < _LEAST_EXPLAINED * (logged.value - 2 * logged.standard_error):
            cause = "the simulator misses most of the log's own breaks"
            return cls(limit, "unchecked", logged.value, cause=cause)
        # A policy gets the breaks that the simulator misses, as far as it has those that it shows.
        likeness = np.divide(own, controller, out=np.ones(len(own)), where=own < controller)
        rates = own + likeness * (logged.value - controller).clip(min=0)
        # Where the actions make no difference at all, the log's count is the policy's too.
        rates[(own == controller) & (own < 1)] = logged.value
        value, radius = float(rates.mean()), prediction_radius(rates)
        low, high = max(0.0, value - radius), min(1.0, value + radius)

        allowed = logged.value + 0.5 / logged.steps  # The log could not have shown less.
        outcome: Outcome = "kept" if high <= allowed else "uncertain"
        if low > allowed + 2 * logged.standard_error and own.mean() > controller.mean():
            outcome = "broken"
        return cls(limit, outcome, logged.value, {"value": value, "low": low, "high": high})

    @property
    def objection(self) -> str | None:
        """What keeps the policy from being better, as a clause."""
        limit = shown(self.limit)
        return {
            "kept": None,
            "broken": f"it breaks {limit} more often than the log",
            "uncertain": f"it may break {limit} more often than the log",
            "unchecked": f"it is unknown how often it breaks {limit}",
        }[self.outcome]

    @property
    def doubt(self) -> Doubt | None:
        if self.outcome == "kept":
            return None
        limit, kind = shown(self.limit), f"{self.outcome}_limit"
        if self.policy is None:
            return Doubt(kind, f"The limit {limit} cannot be checked, since {self.cause}.")
        low, high = (percentage(self.policy[end]) for end in ("low", "high"))
        return Doubt(
            kind,
            f"The policy would break the limit {limit} in {low} to {high} of its steps, and the "
            f"log did in {percentage(self.data)}. agent=model_based and agent=auto look for a "
            "policy that keeps the limits.",
        )

    @property
    def sentence(self) -> str:
        if self.objection:
            return f"{self.objection[0].upper()}{self.objection[1:]}."
        assert self.policy is not None
        return (
            f"It breaks {shown(self.limit)} in {percentage(self.policy['value'])} of steps, "
            f"against the log's {percentage(self.data)}."
        )

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("limit", "outcome", "policy", "data")}


class LimitCheck:
    """Checks policies against the limits of one log.

    Args:
        model: Has the simulator to run them in, if there is one to trust.
        why_no_model: Says why there is none.
    """

    def __init__(
        self,
        texts: Sequence[str],
        steps: JudgedSteps,
        model: ModelEstimator | None,
        why_no_model: str,
    ) -> None:
        self._texts, self._steps = texts, steps
        self._model, self._why_no_model = model, why_no_model
        self._controller_rates: dict[int, Array] = {}
        """Those of the logged controller, by the number of stages that the simulator has had."""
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
            cause = self._limits.why_unforeseeable(number)
            if cause or rates is None:
                cause = cause or self._why_no_model
                findings.append(LimitFinding(text, "unchecked", logged.value, cause=cause))
            else:
                own, controller = (one[:, number] for one in rates)
                findings.append(LimitFinding.of(text, own, controller, logged))
        return findings

    def _rates(self, limits: SimulatedLimits, policy: Policy) -> tuple[Array, Array] | None:
        """Return the [members, limits] rates of the policy and of the logged behaviour."""
        steps, model = self._steps, self._model
        if not limits.steps.continues.any():  # The policy would meet the very states of the log.
            weights = (steps.weights(steps.sequence) * self._is_counted).double()
            shares = weights / weights.sum(dim=1, keepdim=True)
            own = limits.in_log(actions=steps.choices(policy, steps.sequence).chosen)
            return (shares @ own.double()).numpy(), (shares @ limits.in_log().double()).numpy()
        if model is None:
            return None
        rows, lengths = self._stretches(model)
        if model.stages not in self._controller_rates:
            found = self._run(limits, model, model.controller_driver(rows), rows, lengths)
            self._controller_rates[model.stages] = found
        found = self._run(limits, model, policy_driver(policy, steps, rows), rows, lengths)
        return found, self._controller_rates[model.stages]

    def _stretches(self, model: ModelEstimator) -> tuple[Tensor, Tensor]:
        """Return the [members, runs] first rows and lengths of stretches that make up the log."""
        system, most = model.system, max(_RUN_STEPS, round(3 * self._steps.horizon))
        if model.structure.drifts:  # What counts is the system as it was lately.
            rows = model.starts
        else:
            firsts = (system.age % most == 0).nonzero()[:, 0]
            drawn = evenly_drawn(torch.ones(1, len(firsts)), model.starts.numel())
            rows = firsts[drawn].view(-1, len(model.starts)).T.contiguous()
        left = system.steps_left[rows]
        # Where the log terminated, a policy may well go on.
        is_open = system.terminated[rows + left] | model.structure.drifts
        return rows, (left + 1).masked_fill(is_open, most).clamp(max=most)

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
