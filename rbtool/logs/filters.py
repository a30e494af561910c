"""The schema's `where`: conditions that leave out steps, or that tell good readings from bad.

Each part that `and` joins is a condition of its own, and the columns that it reads say what it is
about. One that reads a reading's own row, such as its quality, is about that reading. Any other is
about a step, and sees the latest value of each column.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.cells import (
    SCALAR,
    as_text,
    distinct_texts,
    equals_label,
    matches,
    parse_numbers,
)
from rbtool.logs.episodes import unused_key
from rbtool.logs.formula import Formula, Term
from rbtool.logs.names import Header, bare_key
from rbtool.logs.schema import Schema
from rbtool.logs.table import Table, TableColumn
from rbtool.wording import quoted_list, shown

_SHOWN_WORDS = 8
_WORD_FIX = 'To compare it with a word in `where`, put the word in quotes, as in == "Good".'


class Judgement(NamedTuple):
    """What a filter says of a batch's rows, before their other cells are read."""

    left_out: Array
    is_bad: Array
    values: dict[Term, Array]
    """What the conditions read."""


@dataclass
class RowFilter:
    """The conditions on one source's rows, and those on the log's steps."""

    of_steps: list[Formula] = field(default_factory=list)
    """A step that fails one of these is dropped."""
    of_rows: list[Formula] = field(default_factory=list)
    """A row that fails one of these is not read."""
    of_readings: list[Formula] = field(default_factory=list)
    """A reading that fails one of these is bad, and its signal unknown until the next one."""
    _others: dict[Term, dict[str, None]] = field(default_factory=dict)
    """For each word that has not been found yet, some that its column holds instead."""
    _found: set[Term] = field(default_factory=set)

    @classmethod
    def of_log(cls, schema: Schema, table: Table, joined: Collection[str]) -> Self:
        """Sort the conditions of a log, which has the table's columns and the joined ones."""
        header = Header(table.source, [*table.full_header().columns, *joined])
        conditions = _conditions(schema.where, header)
        if not schema.holds_readings:
            own = [one for one in conditions if columns_of([one]).isdisjoint(joined)]
            return cls(of_steps=conditions, of_rows=own)
        of_row = set(table.full_header().columns) - set(table.signals)
        of_row = of_row if schema.long else set(filter(_is_quality, of_row))
        made, of_sources = cls(), {*table.signals, *joined}
        for condition in conditions:
            columns = columns_of([condition])
            if columns & of_row and (others := columns & of_sources):
                raise InputError(
                    f"The schema's `where` has a condition on both {shown(min(columns & of_row))}, "
                    f"which belongs to a single reading, and {shown(min(others))}, which is held "
                    "from step to step. Write a condition for each, and join them with `and`."
                )
            (made.of_readings if columns & of_row else made.of_steps).append(condition)
        return made

    def for_source(self, schema: Schema, table: Table) -> Self:
        """Return the filter of a joined source, whose own `where` picks its rows."""
        made = type(self)(self.of_steps, _others=self._others, _found=self._found)
        for condition in _conditions(schema.where, table.full_header()):
            columns = columns_of([condition])
            if signals := columns.intersection(table.signals):
                raise InputError(
                    f"The `where` of {table.source} picks its rows, and {shown(min(signals))} "
                    "is a signal. Move that condition to the schema's own `where`."
                )
            (made.of_readings if any(map(_is_quality, columns)) else made.of_rows).append(condition)
        return made

    @property
    def terms(self) -> list[Term]:
        """What the conditions on steps read, in the order in which `fails` takes it."""
        return list(dict.fromkeys(term for condition in self.of_steps for term in condition.terms))

    @property
    def row_columns(self) -> set[str]:
        """The columns that `judge` reads, as the source's own table names them."""
        return columns_of(self.of_rows + self.of_readings)

    def fails(self, values: Array, conditions: Sequence[Formula] | None = None) -> Array:
        """Mark the steps that fail a condition, or one of these, given each step's `terms`."""
        by_term, failed = dict(zip(self.terms, values.T, strict=True)), np.zeros(len(values), bool)
        for condition in self.of_steps if conditions is None else conditions:
            failed |= condition.fails(by_term, len(values))
        return failed

    def judge(self, columns: Mapping[str, TableColumn], rows: int, schema: Schema) -> Judgement:
        """Apply the conditions on rows and on readings to the columns of a batch."""
        judged = Judgement(np.zeros(rows, bool), np.zeros(rows, bool), {})
        holds_words = schema.holds_values and not schema.holds_readings
        conditions = [(one, judged.left_out) for one in self.of_rows]
        conditions += [(one, judged.is_bad) for one in self.of_readings]
        # Words come first, since a row that they rule out may hold anything in place of a number.
        for condition, failed in sorted(conditions, key=lambda pair: _reads_numbers(pair[0])):
            for term in (term for term in condition.terms if term not in judged.values):
                column = columns[term.column]
                if term.equals is None:
                    column = column.only(~(judged.left_out | judged.is_bad))
                    values = _numbers(term, column, rows, schema.decimal)
                else:
                    values = self.compare(term, column)
                    values = values if holds_words else np.nan_to_num(values)
                judged.values[term] = values
            failed |= condition.fails(judged.values, rows)
        return judged

    def compare(self, term: Term, column: TableColumn) -> Array:
        """Compare a column with a term's word, and remember whether that was ever found."""
        assert term.equals is not None
        values = equals_label(column, term.equals)
        if (values == 1).any():
            self._found.add(term)
        elif len(others := self._others.setdefault(term, {})) < _SHOWN_WORDS:
            others |= dict.fromkeys(filter(None, distinct_texts(column)[0][:_SHOWN_WORDS]))
        return values

    def warnings(self) -> Iterator[Problem]:
        """Yield a warning for each word that its column never holds, since it may be misspelled."""
        for term, others in self._others.items():
            if term not in self._found:
                yield unused_key(
                    f"`where` compares {shown(term.column)} with {shown(term.equals)}, which it "
                    f"never holds. It has {quoted_list(others) or 'no words'}. Check the spelling."
                )


def columns_of(conditions: Sequence[Formula]) -> set[str]:
    return {term.column for condition in conditions for term in condition.terms}


def _conditions(text: str | None, header: Header) -> list[Formula]:
    conditions = Formula(text, header, "`where`").conditions() if text else []
    for condition in conditions:
        if not condition.terms:
            raise InputError(
                f"A part of the schema's `where` {shown(text)} reads no column. Remove it."
            )
        if any(term.is_next or term.is_previous for term in condition.terms):
            raise InputError(
                f"The schema's `where` {shown(text)} reads `next.` or `prev.`, and a filter sees "
                "one row at a time. Remove that."
            )
    return conditions


def _numbers(term: Term, column: TableColumn, rows: int, decimal: str | None) -> Array:
    """Return a term's value in each row of the batch, or NaN where the column has none."""
    if column.name == column.table.value_column:  # It holds other signals' words too.
        column = column.only(matches(as_text(column), SCALAR))
    if not len(column.rows):
        return np.full(rows, np.nan)
    return column.spread(term.pick(parse_numbers(column, decimal, _WORD_FIX)), rows)


def _reads_numbers(condition: Formula) -> bool:
    return any(term.equals is None for term in condition.terms)


def _is_quality(column: str) -> bool:
    return bare_key(column) == "quality"
