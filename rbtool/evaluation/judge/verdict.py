"""The verdict on whether a policy is better than the behaviour in a log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

from rbtool.evaluation.judge.doubts import Doubt, leaves_log
from rbtool.evaluation.judge.effects import Effects
from rbtool.evaluation.judge.estimator import Estimate, Risk, Valuation
from rbtool.evaluation.judge.grounds import Grounds
from rbtool.evaluation.judge.limit_findings import LIMIT_KINDS, LimitFinding
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.statistics import LEVEL, prediction_radius

Answer: TypeAlias = Literal["better", "worse", "cannot tell"]

_SENTENCES: dict[Answer, str] = {
    "better": "The policy is better than the behaviour in the data.",
    "worse": "The policy is worse than the behaviour in the data.",
    "cannot tell": "This data cannot tell whether the policy is better or worse.",
}
_BARRED_BY_LIMIT = "The policy seems to earn more than the data, but it cannot be called better."
_ANY_VALUE = -math.inf, math.inf


class Interval(NamedTuple):
    """An estimated value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, found: Valuation, possible: tuple[float, float] = _ANY_VALUE) -> Self:
        """Return where one more refit would fall, widened by the error that the fits share.

        The truth is taken to lie about as far from the fits as another fit would.
        """
        mean = float(found.refits.mean())
        radius = math.hypot(prediction_radius(found.refits), 2 * found.shared_error)
        lowest, highest = possible
        return cls(
            *(min(max(end, lowest), highest) for end in (mean, mean - radius, mean + radius))
        )


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What the judge found for one policy. docs/judging.md explains each entry of its JSON."""

    steps: JudgedSteps
    estimate: Estimate
    doubts: Sequence[Doubt]
    effects: Effects
    grounds: Grounds
    logged_risk: Risk
    limits: Sequence[LimitFinding]

    @property
    def value(self) -> Interval:
        return Interval.of(self.estimate.policy, self._possible)

    @property
    def data_value(self) -> Interval:
        return Interval.of(self.estimate.data, self.steps.possible_values)

    @property
    def improvement(self) -> Interval:
        own, data = self.estimate.policy, self.estimate.data
        shared_error = max(own.shared_error, data.shared_error)
        return Interval.of(Valuation(own.refits - data.refits, shared_error))

    @property
    def rounding(self) -> float:
        """The largest improvement that rounding alone could give."""
        steps = self.steps
        # Without terminals, a constant added to the rewards changes nothing, so it must not count.
        level = abs(steps.reward.mean().item()) * (1e-5 if steps.can_end else 1e-12)
        return (level + 1e-5 * steps.reward.std().item()) * steps.horizon

    @property
    def answer(self) -> Answer:
        """The answer by value, except that no policy is better unless it keeps the limits."""
        answer = self._answer_by_value
        return "cannot tell" if answer == "better" and self.doubts else answer

    @property
    def _answer_by_value(self) -> Answer:
        """Say on which side of 0 the improvement lies, by more than rounding could move it."""
        if any(doubt.kind not in LIMIT_KINDS for doubt in self.doubts):
            return "cannot tell"
        improvement, rounding = self.improvement, self.rounding
        if improvement.low > rounding:
            return "better"
        return "worse" if improvement.high < -rounding else "cannot tell"

    @property
    def sentence(self) -> str:
        """The answer in plain words, with all that a reader must know to act on it."""
        parts, answer, risk = [_SENTENCES[self.answer]], self.answer, self.estimate.risk
        if answer != self._answer_by_value:
            parts = [_BARRED_BY_LIMIT]
        parts += [one.sentence for one in self.limits]
        if answer == "cannot tell" and not self.doubts:
            parts.append("The improvement's interval includes 0, and more data would narrow it.")
        if answer == "better" and risk and risk.ends_more_often(self.logged_risk):
            own, logged = risk.termination, self.logged_risk.termination
            parts.append(f"It terminates more often, in {own:.0%} of runs against {logged:.0%}.")
        if answer != "cannot tell" and self.grounds.condition:
            parts.append(self.grounds.condition)
        return " ".join(parts)

    @property
    def _possible(self) -> tuple[float, float]:
        """The range of values. A simulator may give rewards beyond the logged ones."""
        goes_beyond = self.grounds.method == "model" and not self.steps.can_end
        return (
            _ANY_VALUE if goes_beyond or self.grounds.uses_formula else self.steps.possible_values
        )

    def to_json(self) -> dict[str, Any]:
        steps, estimate = self.steps, self.estimate
        checks = {"log": estimate.log_check, "second_method": estimate.second_opinion}
        return {
            **self.value._asdict(),
            "gamma": steps.gamma,
            "data_value": self.data_value._asdict(),
            "improvement": self.improvement._asdict(),
            "risk": {
                "steps": steps.runs.risk_steps,
                "policy": estimate.risk and estimate.risk._asdict(),
                "data": self.logged_risk._asdict(),
            },
            "limits": [one.to_json() for one in self.limits],
            "verdict": self.answer,
            "sentence": self.sentence,
            "effects": self.effects.directions,
            "learned": self.effects.sentences(),
            **self.grounds.to_json(),
            "converged": estimate.converged,
            "warnings": [doubt.message for doubt in self.doubts],
            "warning_kinds": [doubt.kind for doubt in self.doubts],
            "checks": {name: found and found._asdict() for name, found in checks.items()},
            "level": LEVEL,
            "unsupported_share": estimate.unsupported_share,
            "outside_share": estimate.outside_share,
            "starts": steps.starts,
            "resampled": "episodes" if steps.blocks == steps.episodes else "time",
            "blocks": steps.blocks,
            "steps": steps.count,
        }


def ranks(verdicts: Sequence[Verdict]) -> list[int]:
    """Return each verdict's rank from 1.

    A value with a doubt may be far too high, so it goes after the others. Last of all go the
    policies that break a limit, and those that leave the logged states, where anything may happen.
    """
    keys = [
        (
            leaves_log(one.estimate),
            any(limit.outcome == "broken" for limit in one.limits),
            bool(one.doubts),
            -one.value.value,
        )
        for one in verdicts
    ]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [order.index(position) + 1 for position in range(len(keys))]
