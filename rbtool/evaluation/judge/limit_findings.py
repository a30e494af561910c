"""Whether a policy breaks a limit more often than the log did, given the rates of both.

The log's own count corrects a simulated rate, and only ever against the policy.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from rbtool.data.steps import Array
from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.phrases import percentage
from rbtool.evaluation.statistics import prediction_radius
from rbtool.wording import shown

Outcome: TypeAlias = Literal["kept", "broken", "uncertain", "unchecked"]

BROKEN_LIMIT = "broken_limit"
LIMIT_KINDS = (BROKEN_LIMIT, "uncertain_limit", "unchecked_limit")
"""The kinds of doubt that rule out "better", and say nothing against the estimated values."""

_LEAST_EXPLAINED = 0.25
"""The simulated controller must show this share of the log's own breaks."""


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
            f"log did in {percentage(self.data)}. Of the agents, only model_based learns to "
            "keep limits.",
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
