"""The verdict on whether a policy is better than the behaviour in a log, and how it is reached."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import torch

from rbtool.errors import InputError
from rbtool.evaluation.judge import doubts
from rbtool.evaluation.judge.doubly_robust import (
    DoublyRobustEstimator,
    prefers_doubly_robust,
    why_not_doubly_robust,
)
from rbtool.evaluation.judge.doubts import Doubt
from rbtool.evaluation.judge.effects import Directions, Effects, require_known_names
from rbtool.evaluation.judge.estimator import Estimate, Estimator, Method, OnProgress, Valuation
from rbtool.evaluation.judge.fitted_q import FittedQEstimator
from rbtool.evaluation.judge.model_based import ModelEstimator, why_no_model
from rbtool.evaluation.judge.steps import JudgedSteps, Starts
from rbtool.evaluation.statistics import LEVEL, prediction_radius
from rbtool.models.policy import Policy

logger = logging.getLogger(__name__)

Answer: TypeAlias = Literal["better", "worse", "cannot tell"]

CONDITION = "A verdict holds only if nothing that the log leaves out drove the actions."


class Interval(NamedTuple):
    """An estimated value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, found: Valuation, possible: tuple[float, float] = (-math.inf, math.inf)) -> Self:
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

    answer: Answer
    value: Interval
    data_value: Interval
    improvement: Interval
    doubts: Sequence[Doubt]
    effects: Effects

    method: Method
    converged: bool
    unsupported_share: float
    outside_share: float | None

    gamma: float
    starts: Starts
    resampled: Literal["episodes", "time"]
    blocks: int
    steps: int

    def to_json(self) -> dict[str, Any]:
        return {
            **self.value._asdict(),
            "gamma": self.gamma,
            "data_value": self.data_value._asdict(),
            "improvement": self.improvement._asdict(),
            "verdict": self.answer,
            "effects": self.effects.directions,
            "learned": self.effects.sentences(),
            "condition": CONDITION,
            "converged": self.converged,
            "warnings": [doubt.message for doubt in self.doubts],
            "warning_kinds": [doubt.kind for doubt in self.doubts],
            "method": self.method,
            "level": LEVEL,
            "unsupported_share": self.unsupported_share,
            "outside_share": self.outside_share,
            "starts": self.starts,
            "resampled": self.resampled,
            "blocks": self.blocks,
            "steps": self.steps,
        }


def judge(
    steps: JudgedSteps,
    policies: Mapping[str, Policy],
    *,
    method: Method | None,
    known_effects: Directions,
    hidden_cause: Doubt | None,
    on_progress: OnProgress,
) -> list[Verdict]:
    """Return a verdict on each of the named policies. All go by one method, on the same resamples.

    Args:
        method: By default a simulator is used if it fits, and otherwise fitted Q evaluation.
        known_effects: What the user says that the actions do.
        hidden_cause: What `doubts.unobserved_cause` found in the data that the steps are from.
    """
    require_known_names(known_effects, steps)
    first = next(iter(policies.values()))
    effects = Effects.learn(steps, first)
    # A controller with a memory may pass for determined too, but that is the more exact cause.
    determined = None if hidden_cause else doubts.determined_actions(steps, first)
    estimator = _choose_estimator(steps, list(policies.values()), method, on_progress)

    verdicts = []
    for name, policy in policies.items():
        estimate = estimator.estimate(policy, name)
        if (unsupported := estimate.unsupported_share) is None:
            generator = torch.Generator().manual_seed(steps.seed)
            unsupported = doubts.unsupported_share(steps.choices(policy, steps.rows), generator)
        checks = [
            doubts.unsupported_actions(unsupported),
            doubts.unseen_states(estimate),
            determined,
            doubts.few_episodes(steps),
            doubts.not_converged(estimate),
            doubts.poor_model(estimate),
            hidden_cause,
            doubts.contradicted_effects(effects, known_effects),
        ]
        raised = [doubt for doubt in checks if doubt]
        improvement = _improvement(estimate)
        verdicts.append(
            Verdict(
                answer="cannot tell" if raised else _answer(improvement, steps),
                value=Interval.of(estimate.policy, steps.possible_values),
                data_value=Interval.of(estimate.data, steps.possible_values),
                improvement=improvement,
                doubts=raised,
                effects=effects,
                method=estimator.method,
                converged=estimate.converged,
                unsupported_share=unsupported,
                outside_share=estimate.outside_share,
                gamma=steps.gamma,
                starts=steps.starts,
                resampled="episodes" if steps.blocks == steps.episodes else "time",
                blocks=steps.blocks,
                steps=steps.count,
            )
        )
    return verdicts


def ranks(verdicts: Sequence[Verdict]) -> list[int]:
    """Return each verdict's rank from 1. One with a doubt may be far too high, so it goes last."""
    keys = [(bool(verdict.doubts), -verdict.value.value) for verdict in verdicts]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return [order.index(position) + 1 for position in range(len(keys))]


def _choose_estimator(
    steps: JudgedSteps, policies: Sequence[Policy], method: Method | None, on_progress: OnProgress
) -> Estimator:
    if method == "fqe":
        return FittedQEstimator(steps, on_progress)
    if method == "dr" and (reason := why_not_doubly_robust(steps, policies)):
        raise InputError(f"--method dr cannot be used, since {reason}. Leave --method out.")
    if method == "dr" or (method is None and prefers_doubly_robust(steps, policies)):
        return DoublyRobustEstimator(steps, on_progress)
    reason = why_no_model(steps, policies)
    if reason is None:
        model = ModelEstimator(steps, on_progress)
        if method == "model" or model.reproduces_log():
            return model
    elif method == "model":
        raise InputError(f"--method model cannot be used, since {reason}. Use --method fqe.")
    logger.info(f"Fitted Q evaluation is used, since {reason or doubts.POOR_MODEL}.")
    return FittedQEstimator(steps, on_progress)


def _improvement(estimate: Estimate) -> Interval:
    own, data = estimate.policy, estimate.data
    shared_error = max(own.shared_error, data.shared_error)
    return Interval.of(Valuation(own.refits - data.refits, shared_error))


def _answer(improvement: Interval, steps: JudgedSteps) -> Answer:
    """Say on which side of 0 the interval lies, by more than rounding could move it."""
    # Without terminals, a constant added to the rewards changes nothing, so it must not count.
    level = abs(steps.reward.mean().item()) * (1e-5 if steps.can_end else 1e-12)
    rounding = (level + 1e-5 * steps.reward.std().item()) * steps.horizon
    if improvement.low > rounding:
        return "better"
    return "worse" if improvement.high < -rounding else "cannot tell"
