"""The schema's `limits`, as a function of logged steps and of simulated ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.formula import Term
from rbtool.logs.limits import as_typed
from rbtool.models.logged_steps import LoggedSteps
from rbtool.models.reward_formula import SimulatedFormula
from rbtool.models.simulator import Situation
from rbtool.wording import shown

UNREADABLE = "limits need observations that are measurements, with all the columns that they read"


class SimulatedLimits:
    """Says which steps break each limit, as [..., limits] flags.

    With `margins`, which has a size for each measurement, a step also counts if it would break the
    limit were one measurement off by so much. A category is never off by a little.
    """

    def __init__(self, texts: Sequence[str], log: LoggedSteps) -> None:
        self.texts, self._names = list(texts), log.source_names
        self._categories = {one.name for one in log.categories}
        self._readers = [_reader(text, log) for text in texts]
        self.steps = steps = log.as_system(None)
        previous = steps.previous(torch.arange(len(steps)))
        self._logged = steps.state, steps.action, steps.successor, previous
        low, high = steps.state.aminmax(dim=0)
        self._centre, self._range = (low + high) / 2, high - low
        self._widths = {
            term: float(np.ptp(np.nan_to_num(values)))
            for reader in self._readers
            for term, values in reader.read(*self._logged).items()
        }

    @property
    def are_immediate(self) -> list[bool]:
        """Whether a step's own action bears on each limit, and not just the earlier ones."""
        return [
            any(term.is_next or term.column not in self._names for term in reader.formula.terms)
            for reader in self._readers
        ]

    def bounds(self, column: str) -> list[float]:
        """Return the numbers that the limits compare one column with, as 85 in `temp <= 85`."""
        pairs = (pair for reader in self._readers for pair in reader.formula.bounds())
        return [number for term, number in pairs if term.column == column]

    def why_unforeseeable(self, number: int) -> str | None:
        """Return the reason why no model of this log can tell what breaks a limit, if any."""
        reads_next = any(term.is_next for term in self._readers[number].formula.terms)
        if reads_next and not self.steps.continues.any():
            return "it reads `next.`, and what follows an episode's only step is not simulated"
        return None

    def in_log(self, margins: Tensor | None = None, *, actions: Tensor | None = None) -> Tensor:
        """Return the flags for each row of `steps`, or for other actions in those states."""
        state, logged, successor, previous = self._logged
        action = logged if actions is None else actions
        return self._broken(state, action, successor, previous, margins)

    def in_rows(self, rows: Tensor, action: Tensor, previous: Tensor) -> Tensor:
        """Return the flags for some rows of `steps`, with these actions and steps before."""
        steps = self.steps
        return self._broken(steps.state[rows], action, steps.successor[rows], previous, None)

    def in_step(
        self, now: Situation, action: Tensor, after: Situation, margins: Tensor | None = None
    ) -> Tensor:
        return self._broken(self._unheld(now), action, self._unheld(after), now.previous, margins)

    def _unheld(self, now: Situation) -> Tensor:
        """Return where the state would be, if the simulator did not hold it near the log."""
        return now.state + (now.state - self._centre).sign() * now.held_back * self._range

    def _broken(
        self,
        state: Tensor,
        action: Tensor,
        successor: Tensor,
        previous: Tensor,
        margins: Tensor | None,
    ) -> Tensor:
        sizes = {} if margins is None else dict(zip(self._names, margins.tolist(), strict=True))
        sizes = {name: size for name, size in sizes.items() if name not in self._categories}
        rows, flags = state.shape[:-1].numel(), []
        for reader in self._readers:
            read = reader.read(state, action, successor, previous)
            values = {term: as_typed(own, self._widths[term]) for term, own in read.items()}
            variants = [values, *_shifted(values, sizes)]
            flags.append(np.any([reader.formula.fails(one, rows) for one in variants], axis=0))
        return torch.from_numpy(np.stack(flags, axis=1)).unflatten(0, state.shape[:-1])


def _reader(text: str, log: LoggedSteps) -> SimulatedFormula:
    with suppress(InputError):
        if log.measured:
            return SimulatedFormula(text, log)
    raise InputError(f"The schema's limit {shown(text)} cannot be kept, since {UNREADABLE}.")


def _shifted(values: Mapping[Term, Array], sizes: Mapping[str, float]) -> list[dict[Term, Array]]:
    """Return the values with each column in turn raised by its size, and lowered by it."""
    return [
        {term: own + shift * (term.column == column) for term, own in values.items()}
        for column in {term.column for term in values}
        if (size := sizes.get(column))
        for shift in (size, -size)
    ]
