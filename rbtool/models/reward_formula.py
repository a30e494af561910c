"""The schema's reward formula, as a function of simulated steps. Limits read steps alike."""

from contextlib import suppress

import torch
from torch import Tensor

from rbtool.data.episodes import NO_ROW
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.formula import Formula, Term
from rbtool.logs.names import Header
from rbtool.models.logged_steps import LoggedSteps

_TOLERANCE = 0.01
"""The formula must give the logged rewards to within this share of their deviation."""


class SimulatedFormula:
    """Computes rewards from [..., columns] states, action features, successors and pasts."""

    def __init__(self, text: str, steps: LoggedSteps) -> None:
        self._steps, self._measurements = steps, dict.fromkeys(steps.source_names)
        self._lowest = steps.reward.min().item()
        self._actions = {part.name: column for column, part in enumerate(steps.parts)}
        for name, column in list(self._actions.items()):  # Steps call such a part action.NAME.
            if steps.parts[column].key and not name.startswith("action."):
                self._actions[f"action.{name}"] = column
        self.formula = Formula(text, Header("the log", [*self._measurements, *self._actions]))
        terms = [term for term in self.formula.terms if term.is_previous]
        self.recalled = sorted({column for term in terms for column in self._columns_of(term)})

    def __call__(
        self, state: Tensor, action: Tensor, successor: Tensor, previous: Tensor
    ) -> Tensor:
        values, shape = self.read(state, action, successor, previous), successor.shape[:-1]
        rewards = torch.from_numpy(self.formula.evaluate(values, shape.numel()))
        # Beyond the log, a root or a logarithm may have no value.
        return rewards.where(rewards.isfinite(), self._lowest).view(shape)

    def read(
        self, state: Tensor, action: Tensor, successor: Tensor, previous: Tensor
    ) -> dict[Term, Array]:
        """Return a flat array for each of the formula's terms."""
        state, action, flat_successor = (one.flatten(0, -2) for one in (state, action, successor))
        old_state, old_action = state, action
        if self.recalled:  # An episode's first step stands in for the one before it.
            past = previous.flatten(0, -2)
            past = past.where(~past.isnan(), torch.cat([state, action], dim=1))
            old_state, old_action = past[:, : state.shape[1]], past[:, state.shape[1] :].to(action)
        return {
            term: self._read(term, old_state, old_action)
            if term.is_previous
            else self._read(term, flat_successor if term.is_next else state, action)
            for term in self.formula.terms
        }

    def _columns_of(self, term: Term) -> range:
        """Return where a term's column lies in a state that is followed by an action's features."""
        if term.column in self._measurements:
            return self._steps.columns_of(term.column)
        start = len(self._steps.source_names)
        return range(start, start + self._steps.signature.actions.size)

    def _read(self, term: Term, state: Tensor, action: Tensor) -> Array:
        if term.column in self._measurements:
            return self._steps.read_term(term, state)
        column = self._actions[term.column]
        if not (labels := self._steps.parts[column].labels):
            if term.equals is not None:
                raise InputError(f"The action {term.column} has no labels to compare with a word.")
            return term.pick(self._steps.action_values(action)[:, [column]].numpy())
        return term.of_codes(action[:, self._steps.places[column]].argmax(dim=1).numpy(), labels)


def simulated_formula(text: str | None, steps: LoggedSteps) -> SimulatedFormula | None:
    """Return the formula, if the measurements and actions are enough to give the logged rewards."""
    rows, rewards = steps.rows[steps.continues.numpy()], steps.reward[steps.continues]
    if text is None or not len(rows):
        return None
    with suppress(InputError):  # It reads some other column, such as a logged reward.
        formula = SimulatedFormula(text, steps)
        earlier = steps.links.previous[rows]
        previous = torch.cat([steps.measurements(earlier), steps.actions(earlier)], dim=1)
        after = steps.measurements(rows, successors=True)
        computed = formula(steps.measurements(rows), steps.actions(rows), after, previous)
        misses = (computed - rewards).abs()
        if formula.recalled:  # A first step may have had a past, before a part was held out.
            misses[earlier == NO_ROW] = 0
        rounding = torch.finfo(torch.float32).eps * rewards.abs()
        if (misses <= _TOLERANCE * rewards.std() + rounding).double().mean() > 0.99:
            return formula
    return None
