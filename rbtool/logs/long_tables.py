"""Long tables, which have a row for each reading of each signal, as a historian exports them."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from rbtool.data.limits import require_field_count
from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.cells import as_text, distinct_texts, matches
from rbtool.logs.columns import yaml_name
from rbtool.logs.names import Header, bare_key, natural_key
from rbtool.logs.schema import LongSchema, Schema
from rbtool.logs.table import Table, TableBatch, TableColumn
from rbtool.wording import quoted_list

_NAME = re.compile(
    r"(tag|signal|sensor|variable|metric|channel|point|field|parameter|item)_?(name|id|path)?"
    r"|name|key"
)
_VALUE = re.compile(r"(tag_?)?val(ue)?|reading")
_BAD_QUALITY = r"(?i)^bad"
# In the quality codes of OPC DA, 192 is good, and those of bad readings are small.
_OPC_GOOD, _OPC_BAD = "^192$", r"^[1-5]?\d$"


def pivot(tables: Sequence[Table], long: LongSchema, ignored: Sequence[str]) -> list[Table]:
    """Give every one of some long tables a column for each signal that any of them has."""
    parts = [_PivotedTable(table, long, ignored) for table in tables]
    signals = sorted({signal for part in parts for signal in part.signals}, key=natural_key)
    if not signals:
        raise InputError(f"No row of {tables[0].source} names a signal. Give a log with readings.")
    for part in parts:
        part.signals, part.header = set(signals), Header(part.source, part.header.columns + signals)
        part.hidden = [name for name in part.hidden if name not in part.signals]
    return list(parts)


def guess_long(header: Header) -> LongSchema | None:
    """Return the key `long`, if two columns are named as if the table needs it."""
    names, values = (
        [column for column in header.columns if pattern.fullmatch(bare_key(column))]
        for pattern in (_NAME, _VALUE)
    )
    return LongSchema(name=names[0], value=values[0]) if names and values else None


def refuse_long_table(tables: Sequence[Table], schema: Schema) -> None:
    """Advise the key `long`, if the tables look as if they need it."""
    if schema.long or not (long := guess_long(tables[0].header)):
        return
    header = pivot(tables[:1], long, ())[0].header
    raise InputError(
        f"{header.source} looks like a long table, with a row for each reading of a signal. In a "
        f"schema, put `long: {{name: {yaml_name(long.name)}, value: {yaml_name(long.value)}}}`, "
        "the time between steps as in `time: {every: 1min}`, and the signals that are the "
        f"`action` and the `observation`. It then has {quoted_list(header.columns, 20)}."
    )


class _PivotedTable(Table):
    """A long table, row for row. A signal's column has cells in that signal's rows only."""

    def __init__(self, table: Table, long: LongSchema, ignored: Sequence[str]) -> None:
        self._table, header = table, table.header
        self._name, self._value = header.require("long", [long.name, long.value])
        self._quality = header.find("quality")
        if any(self._quality in header.matching(pattern) for pattern in ignored):
            self._quality = None
        self._own = self.hidden = [self._name, self._value, *filter(None, [self._quality])]
        super().__init__(table.source, [name for name in header.columns if name not in self._own])
        self.format, self.is_typed, self.oddities = table.format, table.is_typed, table.oddities
        self.decimal, self.delimiter, self.sheet = table.decimal, table.delimiter, table.sheet
        self.has_checksums, self.value_column = table.has_checksums, self._value

        signals: set[str] = set()
        self._bad_quality = _BAD_QUALITY
        for batch in table.batches([self._name, *filter(None, [self._quality])]):
            signals.update(
                filter(None, as_text(self._column(batch, self._name)).unique().to_pylist())
            )
            require_field_count(table.source, len(signals))
            if self._quality and self._has_quality(batch, _OPC_GOOD).any():
                self._bad_quality = f"{_BAD_QUALITY}|{_OPC_BAD}"
        self.signals = signals

    def batches(self, columns: Sequence[str]) -> Iterator[TableBatch]:
        shared = [name for name in columns if name not in self.signals]
        for batch in self._table.batches(list(dict.fromkeys(self._own + shared))):
            names, indices = distinct_texts(self._column(batch, self._name))
            codes, values = (
                {name: code for code, name in enumerate(names)},
                batch.cells[self._value],
            )
            places = {
                name: np.flatnonzero(indices == codes.get(name, -1))
                for name in self.signals
                if name in columns
            }
            cells = {name: batch.cells[name] for name in shared}
            cells |= {
                name: values.take(own) if isinstance(values, pa.Array) else values[own]
                for name, own in places.items()
            }
            is_bad = self._has_quality(batch, self._bad_quality) if self._quality else None
            yield TableBatch(cells, batch.rows, places, is_bad)
        self.skipped = self._table.skipped

    def _has_quality(self, batch: TableBatch, pattern: str) -> Array:
        assert self._quality is not None
        texts, indices = distinct_texts(self._column(batch, self._quality))
        return matches(pa.array(texts, pa.string()), pattern)[indices]

    def _column(self, batch: TableBatch, name: str) -> TableColumn:
        return TableColumn(self._table, name, batch.cells[name], batch.rows)
