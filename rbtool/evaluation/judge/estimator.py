"""What every way of valuing a policy gives to the judge."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from rbtool.data.steps import Array
from rbtool.models.policy import Policy

Method: TypeAlias = Literal["model", "fqe", "dr"]

OnProgress: TypeAlias = Callable[[str, int, int], None]
"""A function that is told what is being done, how much is finished, and how much is expected."""

_NOTABLY_MORE_OFTEN = 0.02


@dataclass
class Deadline:
    """A moment of `time.monotonic`, by which an estimator stops improving its fits."""

    moment: float = math.inf
    was_reached: bool = False
    """Whether it has ever kept an estimator from going on."""

    def allows(self, seconds: float) -> bool:
        """Return whether work of about this length may begin."""
        is_in_time = time.monotonic() + seconds < self.moment
        self.was_reached |= not is_in_time
        return is_in_time


class Valuation(NamedTuple):
    """The value of one way of acting."""

    refits: Array
    """The value that was fitted on each resample of the log."""
    shared_error: float = 0.0
    """What is known of an error that all the fits share, which their spread cannot show."""

    def widened(self, *errors: float) -> Self:
        return self._replace(shared_error=math.hypot(self.shared_error, *errors))


class Disagreement(NamedTuple):
    """By how much a check puts a value above the estimate."""

    amount: float = 0.0
    standard_error: float = 0.0

    @classmethod
    def of_mean(cls, gaps: Array, blocks: Array, weights: Array | None = None) -> Self:
        """Average some gaps, of which those in one block are not independent."""
        weights = np.ones(len(gaps)) if weights is None else weights
        if not weights.any():
            return cls()
        mean = np.average(gaps, weights=weights)
        by_block = np.bincount(blocks, weights * (gaps - mean))
        return cls(float(mean), float(np.linalg.norm(by_block) / weights.sum()))

    def beyond(self, errors: float) -> float:
        """Return the size of what chance, of so many standard errors, leaves unexplained."""
        return math.sqrt(max(0.0, self.amount**2 - (errors * self.standard_error) ** 2))


class Risk(NamedTuple):
    """How badly a run of `LoggedRuns.risk_steps` steps from a start state can go."""

    termination: float
    """The chance that it terminates."""
    worst_tenth: float
    """The mean of the worst tenth of the discounted returns."""

    def ends_more_often(self, other: "Risk") -> bool:
        return self.termination > other.termination + _NOTABLY_MORE_OFTEN

    @classmethod
    def of(cls, terminated: Array, returns: Array, weights: Array | None = None) -> Self:
        """Summarise runs, which count by their weights if they have any."""
        weights = np.ones(len(returns)) if weights is None else weights
        order = np.argsort(returns)
        shares = np.diff((weights[order].cumsum() / weights.sum()).clip(max=0.1), prepend=0)
        return cls(
            float(np.average(terminated, weights=weights)), float(10 * shares @ returns[order])
        )


class Estimate(NamedTuple):
    """The values of a policy and of the logged behaviour, from the same resamples."""

    policy: Valuation
    data: Valuation
    converged: bool
    outside_share: float
    """The share of the policy's discounted time that it spends beyond the logged states."""
    unsupported_share: float
    """The share of that time in which nothing like its action was tried."""
    extreme_share: float | None = None
    """The share of that time in which it acts beyond the logged range, if the method can tell."""
    overreach: float = 0.0
    """How much harder than the log it presses on an end of the log where the reward rises."""
    risk: Risk | None = None
    """The policy's risk, if the method can tell it."""
    log_check: Disagreement | None = None
    """How far the log's own returns are from those that the method predicts for it."""
    second_opinion: Disagreement | None = None
    """How far a second method is from the policy's value."""
    reproduces_log: bool = True
    """False if the method was tried on the logged behaviour, and missed the logged returns."""


class Estimator(Protocol):
    """A way of valuing policies on one log."""

    method: Method

    def estimate(self, policy: Policy, name: str, was_trained_on: bool = False) -> Estimate:
        """Value a policy. Its name is only for showing progress.

        Args:
            was_trained_on: Whether the policy learned from these very steps, and from their noise.
        """
