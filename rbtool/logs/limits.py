"""The schema's `limits`: conditions that every step should meet.

A limit must also be computable for a simulated step. So it reads the steps, and not the table that
they came from: their observation, their action and their outside inputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rbtool.data.action_parts import labels_of, value_names
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import (
    ACTION,
    INPUTS,
    MISSING,
    OBSERVATION,
    Array,
    Key,
    Steps,
    count_rows,
    fields_under,
    is_under,
)
from rbtool.errors import InputError, nearest
from rbtool.logs.categories import NO_LABEL, Category, categories_of
from rbtool.logs.causes import column_names
from rbtool.logs.formula import Formula, Term
from rbtool.logs.names import Header, as_amounts, label_key
from rbtool.wording import shown


class _Column(NamedTuple):
    """One named value of a step."""

    key: Key
    place: int
    labels: Sequence[str] | None = None
    first_code: int = 0
    category: Category | None = None


class Limits:
    """A schema's limits, checked against what the steps hold.

    Args:
        first: Any chunk of the steps.
    """

    def __init__(
        self, texts: Sequence[str], first: Steps, metadata: Metadata, source: object
    ) -> None:
        self._columns = _named_columns(first, metadata)
        header = Header(f"a step of {source}", list(self._columns))
        self.formulas = [_parse(text, header) for text in texts]
        for formula in self.formulas:
            for term in formula.terms:
                self._require_readable(term, formula.text, first)
        self.terms = list(dict.fromkeys(term for one in self.formulas for term in one.terms))

    def read(self, steps: Steps) -> Array:
        """Return [rows, terms] values. A term with `prev.` gets that of the step itself.

        A term with `next.` is NaN where the successor is missing.
        """
        return np.stack([self._read(term, steps) for term in self.terms], axis=1)

    def are_broken(self, values: Array, before: Array) -> Array:
        """Return [rows, limits] flags, given what `read` gave for each step and the one before."""
        by_term = {
            term: (before if term.is_previous else values)[:, place]
            for place, term in enumerate(self.terms)
        }
        return np.stack([one.fails(by_term, len(values)) for one in self.formulas], axis=1)

    def unknown_words(self) -> list[str]:
        """Say which words their categories lack. Another log may have them, so none is refused."""
        return [
            f"A limit compares {shown(term.column)} with {shown(term.equals)}, which it never "
            f"holds. {nearest(term.equals, category.labels, 'Check the spelling.')}"
            for term in self.terms
            if term.equals is not None and (category := self._columns[term.column].category)
            if category.position_of(term.equals) == NO_LABEL
        ]

    def _read(self, term: Term, steps: Steps) -> Array:
        key, place, labels, first_code, category = self._columns[term.column]
        rows = steps[("next", *key) if term.is_next else key]
        values = rows.reshape(count_rows(steps), -1)[:, place]
        values = as_typed(values) if values.dtype == np.float32 else values.astype(np.float64)
        if labels:
            positions = category.positions(values) if category else values - first_code
            values = term.of_codes(positions, labels)
        if term.is_next and MISSING in steps:
            values[steps[MISSING].reshape(-1) != 0] = np.nan
        return values

    def _require_readable(self, term: Term, text: str, first: Steps) -> None:
        key, _, labels, _, category = self._columns[term.column]
        name, cause = shown(term.column), None
        if term.index:
            cause = f"gives an index to {name}, which is one value. Remove it."
        elif term.is_next and not (is_under(key, OBSERVATION) and ("next", *key) in first):
            cause = f"reads `next.` of {name}, and only an observation has one. Remove `next.`."
        elif term.equals is None:
            if term.is_amount and labels and not as_amounts(labels):
                cause = f'reads {name} as a number. Compare it with a word, as in == "{labels[0]}".'
        elif not labels:
            cause = f"compares {name} with a word, and it holds numbers. Compare with a number."
        elif not category and label_key(term.equals) not in map(label_key, labels):
            fix = nearest(term.equals, labels)
            cause = f"compares {name} with {shown(term.equals)}, which it never holds. {fix}"
        if cause:
            raise InputError(f"The schema's limit {shown(text)} {cause}")


def as_typed(values: Array, width: float = 0.0) -> Array:
    """Round to the seven digits that float32 holds, so that its 85.3 is not over 85.3.

    Args:
        width: The range by which the values were scaled, if they were. Their error is then a share
            of that, even at 0. However large they are, a thousandth of it is still told apart.
    """
    wide = values.astype(np.float64)
    sizes = np.abs(np.nan_to_num(wide, posinf=0, neginf=0)).clip(10 * width, 1e3 * width or None)
    scale = 10 ** (6 - np.floor(np.log10(np.where(sizes > 0, sizes, 1)))).clip(0)
    return np.asarray(np.round(wide * scale) / scale)


def _parse(text: str, header: Header) -> Formula:
    try:
        formula = Formula(text, header, "limit")
    except InputError as error:
        if "does not have" not in str(error):
            raise
        raise InputError(
            f"{error} A limit reads only the columns of `observation`, `action` and `inputs`."
        ) from None
    if not (formula.is_condition and formula.terms):
        raise InputError(
            f"The schema's limit {shown(text)} is no condition on a column. Write what should "
            "hold, such as temp <= 85."
        )
    return formula


def _named_columns(first: Steps, metadata: Metadata) -> dict[str, _Column]:
    columns: dict[str, _Column] = {}
    numeric = {key: rows for key, rows in first.items() if rows.dtype.kind in "biuf"}
    for key, rows in numeric.items():
        if is_under(key, OBSERVATION) or is_under(key, INPUTS):
            own = key[1:] if is_under(key, INPUTS) else key
            names = column_names(own, rows.shape[1:], metadata.observation_names)
            columns |= {name: _Column(key, place) for place, name in enumerate(names)}
    for one in categories_of(metadata):
        columns[one.name] = _Column(OBSERVATION, one.place, one.labels, category=one)
    leaves = leaf_spaces(metadata.action_space) if metadata.action_space else {}
    for part, rows in fields_under(numeric, ACTION).items():
        labels = labels_of(metadata.action_labels, part)
        first_code = getattr(leaves.get(part), "start", 0) if labels else 0
        for place, name in enumerate(value_names(part, rows[0].size, metadata.action_names)):
            columns[name] = _Column(ACTION + part, place, labels, first_code)
    return columns
