"""What every way of valuing a policy gives to the judge."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeAlias

from rbtool.data.steps import Array
from rbtool.models.policy import Policy

Method: TypeAlias = Literal["model", "fqe"]

OnProgress: TypeAlias = Callable[[str, int, int], None]
"""A function that is told what is being done, how much is finished, and how much is expected."""


class Valuation(NamedTuple):
    """The value of one way of acting."""

    refits: Array
    """The value that was fitted on each resample of the log."""
    shared_error: float = 0.0
    """What is known of an error that all the fits share, which their spread cannot show."""


class Estimate(NamedTuple):
    """The values of a policy and of the logged behaviour, from the same resamples."""

    policy: Valuation
    data: Valuation
    converged: bool
    outside_share: float | None = None
    """The share of the policy's discounted time that it spends beyond the logged states, if the
    method can see that."""
    reproduces_log: bool = True
    """False if the method was tried on the logged behaviour, and missed the logged returns."""


class Estimator(Protocol):
    """A way of valuing policies on one log."""

    method: Method

    def estimate(self, policy: Policy, name: str) -> Estimate:
        """Value a policy. Its name is only for showing progress."""
