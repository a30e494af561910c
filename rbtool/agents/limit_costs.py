"""What the model-based agent pays for breaking the schema's `limits`.

Each limit has two Lagrange multipliers: the cost of breaking it, and that of coming nearer to it
than the simulator's error. Each grows while the policy does so more often than it is allowed to,
and shrinks otherwise. Flags are [steps, ..., 2, limits] throughout, with the breaks first.
"""

import math

import torch
from torch import Tensor

from rbtool.errors import InputError
from rbtool.models.simulated_limits import SimulatedLimits
from rbtool.models.simulator import Simulator, Situation
from rbtool.models.state import Stateful
from rbtool.wording import shown

_ALLOWED_SHARES = (0.25, 1.0)
"""The policy may break a limit, and come near it, at these shares of the log's own rates."""
_FIRST_COST, _LOWEST_COST, _HIGHEST_COST = 1.0, 0.2, 50.0
"""These are in typical rewards."""
_ADAPTATION = 0.2
_FORECAST_STEPS = 4


class LimitCosts(Stateful):
    """The costs of a log's limits. Call `measure` whenever the simulator has learned."""

    STATE = ("costs",)

    def __init__(self, limits: SimulatedLimits) -> None:
        self._limits = limits
        for number, text in enumerate(limits.texts):
            if reason := limits.why_unforeseeable(number):
                raise InputError(
                    f"The schema's limit {shown(text)} cannot be kept, since {reason}. Charge for "
                    "it in the reward."
                )
        self.costs = {text: torch.full((2,), _FIRST_COST) for text in limits.texts}
        """They go by the limits' texts, so that a run can start from one with other limits."""

    def measure(self, simulator: Simulator) -> None:
        """Set the margins by the simulator's error, and the allowed rates by the log."""
        steps = self._limits.steps
        self._margins = torch.zeros(steps.state.shape[1])
        if steps.continues.any():
            simulated, logged = simulator.forecast(_FORECAST_STEPS)
            # The difference holds the noise twice. A flag or a word is never nearly another.
            errors = (simulated[-1] - logged[-1]).square().mean(dim=0).sqrt() / math.sqrt(2)
            self._margins = errors * ~steps.has_few_values
        flags = torch.stack([self._limits.in_log(one) for one in (None, self._margins)], dim=-2)
        # A log that starts up beyond a limit gives no leave to break it later.
        counts = ~_inherited(flags, steps.is_first) & (steps.weight > 0)[:, None, None]
        self.allowed = torch.tensor(_ALLOWED_SHARES)[:, None] * _rate(flags, counts.float())

    def flags(self, now: Situation, action: Tensor, after: Situation) -> Tensor:
        """Return whether simulated steps break each limit, and whether they come near it."""
        each = [self._limits.in_step(now, action, after, one) for one in (None, self._margins)]
        return torch.stack(each, dim=-2)

    def of(self, flags: Tensor) -> Tensor:
        """Return what each step costs."""
        return (flags * self._table()).sum(dim=(-2, -1))

    def adapt(self, flags: Tensor, ends: Tensor) -> Tensor:
        """Adapt the costs to some runs, and return the highest rate at which they break a limit.

        Args:
            ends: Whether each of the [steps, runs] steps terminated.
        """
        is_first = torch.cat([torch.ones_like(ends[:1]), ends[:-1]])
        is_excused = _inherited(flags, is_first) & ~torch.tensor(self._limits.are_immediate)
        # A run's first steps still follow from the logged actions before it, so they count least.
        lateness = torch.arange(1.0, len(flags) + 1).view(-1, 1, 1, 1)
        rates = _rate(flags, lateness * ~is_excused)
        excess = (rates - self.allowed) / rates.maximum(self.allowed).clamp(min=1e-12)
        table = (self._table() * (_ADAPTATION * excess).exp()).clamp(_LOWEST_COST, _HIGHEST_COST)
        for text, own in zip(self._limits.texts, table.T, strict=True):
            self.costs[text].copy_(own)
        return rates[0].max()

    def _table(self) -> Tensor:
        return torch.stack([self.costs[text] for text in self._limits.texts], dim=1)


def _inherited(flags: Tensor, is_first: Tensor) -> Tensor:
    """Return which flags have been raised ever since their run began."""
    step = torch.arange(len(flags)).view(-1, *[1] * (flags.ndim - 1))
    began = (step * is_first[..., None, None]).cummax(dim=0).values
    return step.where(~flags, -1).cummax(dim=0).values < began


def _rate(flags: Tensor, weights: Tensor) -> Tensor:
    raised, total = ((weights * one).flatten(0, -3).sum(dim=0) for one in (flags, 1))
    return raised / total.clamp(min=1e-12)
