"""Turning the words and the time that a user gives a policy into the numbers that it acts on."""

from collections.abc import Callable, Collection, Mapping
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array
from rbtool.errors import InputError, nearest
from rbtool.logs.categories import NO_LABEL, Category, categories_of
from rbtool.logs.clock_columns import clock_names, clock_values
from rbtool.logs.names import EMPTY_WORDS, FAULT_WORDS, as_amounts, label_key
from rbtool.wording import listed, quoted_list, shown

_FACTS = ("observation_names", "observation_labels", "unseen_labels", "clock")


class Vocabulary:
    """A policy's categories and clock.

    Args:
        facts: The run's facts, as the policy holds them.
    """

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._facts = names, labels, unseen, self.clock = [facts.get(name) for name in _FACTS]
        self.categories = categories_of(
            Metadata(observation_names=names, observation_labels=labels)
        )
        self._are_seen = {
            one.name: ~np.isin(one.labels, (unseen or {}).get(one.name, []))
            for one in self.categories
        }

    def is_from(self, facts: Mapping[str, Any]) -> bool:
        return all(facts.get(name) is own for name, own in zip(_FACTS, self._facts, strict=True))

    def are_seen(self, category: Category) -> Array:
        """Mark the labels that training saw. The schema or the held-out steps may have more."""
        return self._are_seen[category.name]

    def computed_columns(
        self, names: Collection[str], column: Callable[[str], Any], refusals: list[InputError]
    ) -> dict[str, Array]:
        """Return the codes of the categories, and the clock's columns if the time is given.

        Args:
            names: The columns that were given.
            column: Returns one of those.
            refusals: Gains an error for a word that training never saw.
        """
        computed = {}
        for category in (one for one in self.categories if one.name in names):
            if not isinstance(values := column(category.name), Tensor):
                computed[category.name] = self._codes(category, values, refusals)
        clock = self.clock
        if clock and all(name in names for name in clock["columns"]):
            from rbtool.logs.given_times import local_times  # It needs the `tables` extra.

            local = local_times({name: column(name) for name in clock["columns"]}, clock)
            waves = clock_values(clock["parts"], local.ravel()).T.reshape(-1, *local.shape)
            computed |= dict(zip(clock_names(clock), waves, strict=True))
        elif clock and (lacking := [name for name in clock_names(clock) if name not in names]):
            raise InputError(
                f"The observation lacks {' and '.join(clock['columns'])}, from which the policy "
                f"computes {listed(lacking)}. Give the time, or those columns themselves."
            )
        return computed

    def require_seen(self, rows: Array) -> None:
        """Refuse flat observations with a code that training never saw."""
        for category in self.categories:
            codes = rows[..., category.place].ravel()
            positions = category.positions(codes)
            if not (is_seen := np.append(self.are_seen(category), False)[positions]).all():
                first = is_seen.argmin()
                if positions[first] == NO_LABEL:
                    raise self._refusal(category, f"{codes[first]:.12g}")
                raise self._refusal(category, category.labels[positions[first]])

    def _codes(self, category: Category, values: Any, refusals: list[InputError]) -> Array:
        """Return each cell's code, or NaN if it is empty or has none."""
        cells = np.asarray(values, object)
        texts, indices = np.unique(list(map(_text, cells.ravel())), return_inverse=True)
        positions = np.array([_position(category, text) for text in texts], np.int64)
        for text in texts[~np.append(self.are_seen(category), False)[positions]].tolist():
            if label_key(text) not in (*EMPTY_WORDS, *FAULT_WORDS):
                refusals.append(self._refusal(category, text))
        return np.asarray(category.codes_at(positions)[indices].reshape(cells.shape))

    def _refusal(self, category: Category, word: str) -> InputError:
        known = list(compress(category.labels, self.are_seen(category)))
        fix = "policy.familiar(observation) says beforehand whether it can act."
        if not as_amounts(known):
            fix = nearest(word, known, fix)
        return InputError(
            f"The observation has {shown(word)} in {shown(category.name)}, which the policy never "
            f"saw in training. It knows {quoted_list(known)}. {fix}"
        )


def _text(cell: object) -> str:
    return "" if cell is None else str(cell)


def _position(category: Category, text: str) -> int:
    """Return the position of a label. Beside words alone, a number is taken as a code."""
    position = category.position_of(text)
    amounts = as_amounts([{"true": "1", "false": "0"}.get(text.lower(), text)])
    if position != NO_LABEL or not amounts:
        return position
    has_numbers = any(as_amounts([label]) for label in category.labels)
    is_code = category.has_own_codes or not (has_numbers or text.isalpha())
    return int(category.positions(np.array(amounts))[0]) if is_code else NO_LABEL
