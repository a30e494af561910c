"""A system's logged steps in time order, and the memory that a model keeps of them.

A state is a flat float64 vector in the observation's own units, with a flag for each label of a
category. An action is one-hot, or scaled to about [-1, 1]. A *move* is what a step adds to the
past: the change of the state, and the action.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from rbtool.models.bootstrap import Scaling, rarity

_FEW_VALUES = 24
_SPANS_FORGOTTEN = 10
"""After so many times its span, a move no longer counts in an average."""


class RewardFormula(Protocol):
    """A function from steps to their rewards."""

    recalled: list[int]
    """The columns of `previous` that it reads."""

    def __call__(
        self, state: Tensor, action: Tensor, successor: Tensor, previous: Tensor
    ) -> Tensor:
        """Return the rewards. `previous` is laid out as `SystemSteps.previous` gives it."""


@dataclass(frozen=True, kw_only=True)
class SystemSteps:
    """Stretches of consecutive steps, laid end to end, with one row for each step."""

    state: Tensor
    action: Tensor
    reward: Tensor
    successor: Tensor
    """This is ignored where the step is `terminated`."""
    terminated: Tensor
    is_first: Tensor
    """Whether the row begins a stretch, so that nothing is known of its past."""
    weight: Tensor
    """How much the step counts in a fit. With 0, it serves only as the past of later steps."""
    time: Tensor
    """When the step was logged, from -1 at the start of the log to 1 at its end."""
    may_drift: bool = True
    """Whether `time` is known to be real, and not just the order of some episodes in a file."""
    formula: RewardFormula | None = None
    """The reward of a step that does not terminate, if that need not be learned."""
    categories: Sequence[range] = ()
    """The columns of each category, of which exactly one is 1."""

    def __len__(self) -> int:
        return len(self.state)

    @cached_property
    def scaling(self) -> Scaling:
        return Scaling.of(self.state)

    @cached_property
    def continues(self) -> Tensor:
        """Whether the step counts in a fit, and has a successor."""
        return (self.weight > 0) & ~self.terminated

    @cached_property
    def usual_change(self) -> Tensor:
        """The size of each column's change in a step."""
        changes = (self.successor - self.state)[self.continues]
        return Scaling.of(torch.cat([changes, -changes])).std if len(changes) else self.scaling.std

    @cached_property
    def changes(self) -> Tensor:
        """Each step's change of the state, in units of `usual_change`."""
        return (self.successor - self.state) / self.usual_change

    @cached_property
    def distinct_values(self) -> Tensor:
        return torch.tensor([len(column.unique()) for column in self.state.T])

    @property
    def has_few_values(self) -> Tensor:
        """Which columns jump between a few values, as a flag or the hour does."""
        return (self.distinct_values > 1) & (self.distinct_values <= _FEW_VALUES)

    @cached_property
    def attention(self) -> Tensor:
        """How often a network should meet each step. Thinly logged states come up more often."""
        return 1 + 2 * rarity(self.scaling(self.state), torch.Generator().manual_seed(0))

    @cached_property
    def age(self) -> Tensor:
        """How many rows of its stretch come before each row."""
        rows = torch.arange(len(self))
        return rows - (rows * self.is_first).cummax(dim=0).values

    @cached_property
    def steps_left(self) -> Tensor:
        """How many rows of its stretch come after each row."""
        stretch = self.is_first.cumsum(dim=0)
        return stretch.bincount()[stretch] - self.age - 1

    @cached_property
    def last_moves(self) -> Tensor:
        """The move that led to each row, which is 0 at the start of a stretch."""
        moves = self.move(self.state.roll(1, 0), self.action.roll(1, 0), self.state)
        return moves * ~self.is_first[:, None]

    def previous(self, rows: Tensor) -> Tensor:
        """Return the state and then the action before each row, or NaN at a stretch's start."""
        before = torch.cat([self.state[rows - 1], self.action[rows - 1]], dim=-1)
        return before.masked_fill(self.is_first[rows].unsqueeze(-1), torch.nan)

    def move(self, state: Tensor, action: Tensor, successor: Tensor) -> Tensor:
        change = ((successor - state) / self.usual_change).float()
        return torch.cat([change, action - self._mean_action], dim=-1)

    @cached_property
    def _mean_action(self) -> Tensor:
        return self.action.mean(dim=0)


@dataclass(frozen=True)
class Memory:
    """How much of the past a model reads. What it holds is [..., slots, size of a move].

    The latest moves show dead time, and they average out a sensor's noise. Running averages of the
    moves show what is slow, such as an integrator or a disturbance that is not logged.
    """

    lags: int = 0
    """How many of the latest moves it holds."""
    spans: tuple[int, ...] = ()
    """About how many steps each running average covers."""

    def __len__(self) -> int:
        return self.lags + len(self.spans)

    def of_log(self, steps: SystemSteps) -> Tensor:
        """Return what it holds at each logged row."""
        moves = steps.last_moves
        held = moves.new_empty(len(steps), len(self), moves.shape[1])
        for lag in range(self.lags):
            held[:, lag] = moves.roll(lag, 0) * (steps.age >= lag)[:, None]
        for slot, span in enumerate(self.spans, start=self.lags):
            # Each pass doubles the number of moves that the averages hold.
            average, reach = moves / span, 1
            while reach < _SPANS_FORGOTTEN * span:
                kept = (1 - 1 / span) ** reach * (steps.age >= reach)[:, None]
                average, reach = average + kept * average.roll(reach, 0), 2 * reach
            held[:, slot] = average
        return held

    def push(
        self, steps: SystemSteps, held: Tensor, state: Tensor, action: Tensor, successor: Tensor
    ) -> Tensor:
        """Return what it holds after one more step of this system."""
        if not self:
            return held
        latest, averages = held.split([self.lags, len(self.spans)], dim=-2)
        move = steps.move(state, action, successor).unsqueeze(-2)
        latest = torch.cat([move, latest], dim=-2)[..., : self.lags, :]
        return torch.cat([latest, averages.lerp(move, self._rates)], dim=-2)

    def slots_of(self, other: "Memory") -> list[int]:
        """Return the slots in which it holds what a smaller memory does."""
        return [*range(other.lags), *(self.lags + self.spans.index(one) for one in other.spans)]

    @cached_property
    def _rates(self) -> Tensor:
        return 1 / torch.tensor(self.spans, dtype=torch.float32)[:, None]


NO_MEMORY = Memory()
