"""The schema's reward formula, as a function of simulated steps."""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.formula import Formula, Term
from rbtool.logs.names import Header, as_amounts, label_key
from rbtool.models.logged_steps import LoggedSteps

_TOLERANCE = 0.01
"""The formula must give the logged rewards to within this share of their deviation."""


class SimulatedFormula:
    """Computes rewards from [..., columns] states, action features and successors."""

    def __init__(self, text: str, steps: LoggedSteps) -> None:
        self._steps, self._measurements = steps, steps.measurement_names
        self._actions, self._lowest = steps.action_names, steps.reward.min().item()
        self._formula = Formula(text, Header("the log", [*self._measurements, *self._actions]))

    def __call__(self, state: Tensor, action: Tensor, successor: Tensor) -> Tensor:
        given = [one.flatten(0, -2) for one in (state, action, successor)]
        values = {term: self._read(term, *given) for term in self._formula.terms}
        rewards = torch.from_numpy(self._formula.evaluate(values, len(given[0])))
        # Beyond the log, a root or a logarithm may have no value.
        return rewards.where(rewards.isfinite(), self._lowest).view(state.shape[:-1])

    def _read(self, term: Term, state: Tensor, action: Tensor, successor: Tensor) -> Array:
        if term.column in self._measurements:
            column = self._measurements.index(term.column)
            return term.pick((successor if term.is_next else state)[:, [column]].numpy())
        if not (labels := self._steps.signature.action_labels):
            column = self._actions.index(term.column)
            return term.pick(self._steps.action_values(action)[:, [column]].numpy())
        if term.equals is None:
            of_label = np.array(as_amounts(labels) or range(len(labels)), np.float64)
        else:
            of_label = np.array([label_key(one) == label_key(term.equals) for one in labels], float)
        return of_label[action.argmax(dim=1).numpy()]


def simulated_formula(text: str | None, steps: LoggedSteps) -> SimulatedFormula | None:
    """Return the formula, if the measurements and actions are enough to give the logged rewards."""
    rows, rewards = steps.rows[steps.continues.numpy()], steps.reward[steps.continues]
    if text is None or not len(rows):
        return None
    with suppress(InputError):  # It reads some other column, such as a logged reward.
        formula = SimulatedFormula(text, steps)
        after = steps.measurements(rows, successors=True)
        misses = (formula(steps.measurements(rows), steps.actions(rows), after) - rewards).abs()
        rounding = torch.finfo(torch.float32).eps * rewards.abs()
        if (misses <= _TOLERANCE * rewards.std() + rounding).double().mean() > 0.99:
            return formula
    return None
