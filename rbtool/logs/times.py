"""A time column as seconds. What one row leaves open, the whole column may settle."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.steps import Array
from rbtool.errors import InputError
from rbtool.logs.dates import parse_dates, seconds_of
from rbtool.logs.files import Column
from rbtool.logs.keys import SECONDS
from rbtool.logs.labels import as_text
from rbtool.logs.numbers import EMPTY_WORDS, SCALAR, is_in, matches
from rbtool.logs.row_arrays import Spool
from rbtool.logs.schema import Time
from rbtool.logs.vectors import parse_numbers

_COMPACT = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COMPACT_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?$"
_CLOCK = r"^(?P<h>\d+):(?P<m>\d\d)(?::(?P<s>\d\d(?:\.\d+)?))?\s?(?P<half>[AaPp][Mm])?$"
_DATE_DIRECTIVE = re.compile("%[-#]?[dmyYbBjxcsFDUWGV]|^[^%]*$")
_EPOCH_FLOORS = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e8}
_FIX = "Correct the cell, give its spelling in a schema as time.format, or `ignore` the column."


class TimeReader:
    def __init__(self, rules: Time, decimal: str | None) -> None:
        self.rules, self._decimal = rules, decimal
        """With `unit` and `day_first` filled in, once the cells have shown them."""
        self.is_dated = self.has_local = self.has_absolute = False
        self.is_clock = False
        """Whether the cells are hours and minutes, with no date."""
        self.example = ""
        """The first cell."""
        self._given = rules
        self._readings = {True: Spool(), False: Spool()}  # By whether the day is first.
        self._local = Spool()
        self._refuted: dict[bool, tuple[Column, int]] = {}
        self._swappable: tuple[Column, int] | None = None
        self._first: tuple[Column, int] | None = None
        self._rows = self._first_row = 0

    def read(self, columns: list[Column]) -> Array:
        """Takes in a batch, and gives which of its rows have no time."""
        column = _joined(columns)
        day_first, month_first, local, empty = self._parse(column)
        readings = {True: day_first, False: month_first}
        if self.rules.day_first is not None:
            readings[not self.rules.day_first] = readings[self.rules.day_first]
        if (wrong := ~np.isfinite(readings[True]) & ~np.isfinite(readings[False]) & ~empty).any():
            column.refuse(row := int(wrong.argmax()), f"{column.cell(row)} is not a time. {_FIX}")
        for order, seconds in readings.items():
            self._readings[order].append(seconds)
            if order not in self._refuted and (wrong := np.isnan(seconds) & ~empty).any():
                self._refuted[order] = column, int(wrong.argmax())
        if self._swappable is None and (differs := (day_first != month_first) & ~empty).any():
            self._swappable = column, int(differs.argmax())
        if self._first is None and not empty.all():
            self._first = column, int(empty.argmin())
            self._first_row = self._rows + self._first[1]
        self._rows += len(empty)
        self._local.append(local & ~empty)
        self.has_local |= bool((local & ~empty).any())
        self.has_absolute |= bool((~local & ~empty).any())
        return empty

    def finish(self) -> tuple[Array, Array]:
        """All times, and which of them are on a local clock."""
        if len(self._refuted) == 2:
            (column, row), (other, other_row) = self._refuted[True], self._refuted[False]
            column.refuse(
                row,
                f"{column.cell(row)} has the month first, and {other.cell(other_row)} in "
                f"{other.table.source} has the day first. Write all dates one way.",
            )
        if self._swappable and self.rules.day_first is None:
            if not self._refuted:
                self._refuse_swappable(*self._swappable)
            self.rules = replace(self.rules, day_first=False in self._refuted)
        seconds = self._readings[self.rules.day_first is not False].finish()
        if self._first is not None:
            self._check_keys(self._first[0])
            self.example = self._first[0].cell(self._first[1])
        return seconds, self._local.finish()

    def describe(self, seconds: Array) -> str:
        """How the first time was read."""
        first = float(seconds[self._first_row])
        if not self.is_dated or not 0 < first < _EPOCH_FLOORS["ms"]:
            return f"{self.example} as {first:g} s on the log's own clock"
        zone = " UTC" if self.rules.zone or not self.has_local else ", with no time zone"
        return f"{self.example} as {datetime.fromtimestamp(first, UTC):%d %B %Y %H:%M:%S}{zone}"

    def _refuse_swappable(self, column: Column, row: int) -> NoReturn:
        column.refuse(
            row,
            f"the day and month of {column.cell(row)} could be swapped, and no other row settles "
            "it. In a schema, put `day_first: true` or `day_first: false` under `time`.",
        )

    def _check_keys(self, column: Column) -> None:
        if self._given.zone and not self.has_local:
            raise InputError(
                f"time.zone is for dates with no offset from UTC, and '{column.name}' in "
                f"{column.table.source} has none. Remove it from the schema."
            )

    def _parse(self, column: Column) -> tuple[Array, Array, Array, Array]:
        """As `parse_dates`, and which cells are empty."""
        kind = None if isinstance(column.cells, np.ndarray) else column.cells.type
        if kind is not None and pa.types.is_date(kind):
            kind = pa.timestamp("ms")
        if kind is not None and (pa.types.is_timestamp(kind) or pa.types.is_duration(kind)):
            self._require_only(column, None)
            self.is_dated |= pa.types.is_timestamp(kind)
            is_local = pa.types.is_timestamp(kind) and kind.tz is None
            return _one_reading(seconds_of(pc.cast(column.cells, kind)), is_local)

        texts = as_text(column)
        empty = is_in(pc.utf8_lower(texts), (*EMPTY_WORDS, "none", "-"))
        if empty.all():
            return _one_reading(np.full(len(texts), np.nan), False)
        texts = pc.if_else(empty, None, texts)
        sample, pattern = texts.drop_null()[:101], self.rules.format
        if not pattern and not self.rules.unit and matches(sample, _COMPACT_DATE).all():
            pattern = _COMPACT[len(sample[0].as_py())]
        elif not pattern and matches(sample, SCALAR).mean() > 0.5:
            self._require_only(column, "unit")
            return _one_reading(self._scaled(parse_numbers(column, self._decimal, _FIX)), False)
        elif not pattern and matches(sample, _CLOCK).mean() > 0.5:
            self._require_only(column, None)
            return self._as_clock(_parse_clock(texts), empty)
        self._require_only(column, "format", "day_first")
        if pattern and not _DATE_DIRECTIVE.search(pattern):
            return self._as_clock(parse_dates(texts, pattern)[0] % SECONDS["d"], empty)
        self.is_dated = True
        return *parse_dates(texts, pattern), empty

    def _as_clock(self, seconds: Array, empty: Array) -> tuple[Array, Array, Array, Array]:
        self.is_clock = True
        return seconds, seconds, np.zeros(len(seconds), bool), empty

    def _require_only(self, column: Column, *allowed: str | None) -> None:
        for key in ("format", "day_first", "unit"):
            if key not in allowed and getattr(self._given, key) is not None:
                column.refuse(0, f"time.{key} does not apply to {column.cell(0)}. Remove the key.")

    def _scaled(self, numbers: Array) -> Array:
        numbers = numbers.reshape(-1).astype(np.float64)
        size = float(np.nanmedian(numbers))
        if self.rules.unit is None:
            unit = next((unit for unit, floor in _EPOCH_FLOORS.items() if size >= floor), "s")
            self.rules = replace(self.rules, unit=unit)
        seconds = SECONDS[self.rules.unit or "s"]
        self.is_dated |= size * seconds >= _EPOCH_FLOORS["s"]
        return numbers * seconds if seconds >= 1 else numbers / round(1 / seconds)


def _one_reading(seconds: Array, is_local: bool) -> tuple[Array, Array, Array, Array]:
    return seconds, seconds, np.full(len(seconds), is_local), np.isnan(seconds)


def _parse_clock(texts: pa.Array) -> Array:
    *parts, half = pc.extract_regex(texts, _CLOCK).flatten()
    hours, minutes, seconds = (
        pc.utf8_lpad(part, 1, "0").cast(pa.float64()).to_numpy(zero_copy_only=False)
        for part in parts
    )
    hours = np.where(matches(half, "."), hours % 12 + 12 * matches(half, "[Pp]"), hours)
    return np.asarray(3600 * hours + 60 * minutes + seconds)


def _joined(columns: list[Column]) -> Column:
    """A date and a time of day as one column."""
    if len(columns) == 1:
        return columns[0]
    date, clock = map(as_text, columns)
    date = pc.replace_substring_regex(date, r" 00:00:00(\.0+)?$", "")
    both = pc.binary_join_element_wise(date, clock, " ")
    return replace(columns[0], cells=pc.if_else(matches(date, ".") & matches(clock, "."), both, ""))
