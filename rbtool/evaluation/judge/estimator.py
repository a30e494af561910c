"""What every way of valuing a policy gives to the judge."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from rbtool.data.steps import Array
from rbtool.models.policy import Policy

Method: TypeAlias = Literal["model", "fqe", "dr"]

OnProgress: TypeAlias = Callable[[str, int, int], None]
"""A function that is told what is being done, how much is finished, and how much is expected."""


class Valuation(NamedTuple):
    """The value of one way of acting."""

    refits: Array
    """The value that was fitted on each resample of the log."""
    shared_error: float = 0.0
    """What is known of an error that all the fits share, which their spread cannot show."""


class Risk(NamedTuple):
    """How badly a run of `JudgedSteps.risk_steps` steps from a start state can go."""

    termination: float
    """The chance that it terminates."""
    worst_tenth: float
    """The mean of the worst tenth of the discounted returns."""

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
    outside_share: float | None = None
    """The share of the policy's discounted time that it spends beyond the logged states, if the
    method can see that."""
    unsupported_share: float | None = None
    """The share of that time in which nothing like its action was tried, if the method follows it."""
    risk: Risk | None = None
    """The policy's risk, if the method can tell it."""
    reproduces_log: bool = True
    """False if the method was tried on the logged behaviour, and missed the logged returns."""


class Estimator(Protocol):
    """A way of valuing policies on one log."""

    method: Method

    def estimate(self, policy: Policy, name: str) -> Estimate:
        """Value a policy. Its name is only for showing progress."""
