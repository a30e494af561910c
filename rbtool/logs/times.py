"""Reading a time column as seconds.

A column has one spelling, which its first cells show: numbers, times of day, or dates. Its dates
all have one format, which is the only one of `_DATE_FORMATS` that reads every one of them. No cell
is ever guessed at on its own, so a column that is ambiguous or mixed is refused.
"""

import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.steps import Array
from rbtool.errors import InputError, one_line
from rbtool.logs.cells import SCALAR, as_text, is_in, matches, parse_numbers
from rbtool.logs.names import EMPTY_WORDS
from rbtool.logs.row_arrays import Spool, blocks
from rbtool.logs.schema import SECONDS, TimeSchema
from rbtool.logs.table import TableColumn

_DAY_FIRST = ["%d/%m/%Y", "%d.%m.%Y", "%d. %m. %Y", "%d-%m-%Y", "%d/%m/%y", "%d.%m.%y"]
_MONTH_FIRST = ["%m/%d/%Y", "%m.%d.%Y", "%m. %d. %Y", "%m-%d-%Y", "%m/%d/%y", "%m.%d.%y"]
_DATE_FORMATS = [
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y%m%d", "%Y-%b-%d", *_DAY_FIRST, *_MONTH_FIRST),
    *("%d %b %Y", "%d-%b-%Y", "%d/%b/%Y", "%d %b %y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y"),
    *("%d %B %Y", "%d-%B-%Y", "%B %d, %Y", "%B %d %Y", "%d. %b %Y", "%d. %B %Y"),
    *("%b-%d-%Y", "%d%b%Y", "%Y. %m. %d.", "%Y-%m", "%b %Y", "%B %Y"),
]
_RESPELLINGS = {
    r"[^\P{Zs} ]": " ",  # Every kind of space but the ordinary one.
    r"(?i)([ap])\. ?m\.": r"\1m",
    r"(?i)\bsept\b": "Sep",
    r"(?i)(^| )(\d\d?) ?([ap]m)\b": r"\1\2:00 \3",
    r"^(\d{8})[T _-](\d\d)(\d\d)(\d\d)": r"\1 \2:\3:\4",
    r"^(\d{8})[T _-](\d\d)(\d\d)\b": r"\1 \2:\3",
}
"""Ways to write a time that no format can describe, such as "10 p.m.", with their plain forms."""
_COMPACT = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
_WHOLE_CELL_FORMATS = {
    rf"{_COMPACT}$": "%Y%m%d",
    rf"{_COMPACT}\d{{4}}$": "%Y%m%d%H%M",
    rf"{_COMPACT}\d{{6}}$": "%Y%m%d%H%M%S",
    r"^\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}$": "%a %b %d %H:%M:%S %Y",
}
"""The spellings that are not a date followed by a time of day, each with its format."""

# CST, IST and BST are left out, since each has several meanings.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2}
_ZONE_HOURS |= {"EEST": 3, "JST": 9, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6}
_ZONE_HOURS |= {"PST": -8, "PDT": -7}
_CLOCK = r"(?P<h>\d+):(?P<m>[0-5]?\d)(?::(?P<s>[0-6]?\d(?:[.,]\d+)?))?\s?(?P<half>[AaPp][Mm])?"
_OFFSET = (
    rf"(?P<zone>{'|'.join(_ZONE_HOURS)})?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?:\s*\[.*\])?"
)
_WEEKDAY = r"(?i:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,?\s+)?"
_DATE_AND_CLOCK = rf"^{_WEEKDAY}(?P<date>.*?)(?:[,T\s]+(?P<clock>\d\d?:\d.*))?$"
_DATE_DIRECTIVE = re.compile("%[-#]?[dmyYbBjxcsFDUWGV]|^[^%]*$")
_EPOCH_FLOORS = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e8}
"""A number of at least this size is taken to count that unit since 1970."""
_FIX = "Correct the cell, give its spelling in a schema as time.format, or `ignore` the column."


class _BatchTimes(NamedTuple):
    seconds: Array
    is_local: Array | bool = False
    """Whether a time is a date on a local clock, with no offset from UTC."""
    dates: Array | int = 0
    """Each row's date as a code, or 0. Its seconds are added once the dates' format is settled."""


class TimeReader:
    """Takes in a time column a batch at a time, and gives its seconds at the end."""

    def __init__(self, keys: TimeSchema, decimal: str | None) -> None:
        self.keys = keys
        """The schema's keys, with `unit` and `day_first` filled in once the cells show them."""
        self.is_dated = self.is_time_of_day = self.has_local = self.has_absolute = False
        self.has_clock = False
        """Whether any time is more than a date."""
        self.example = ""
        """The first cell that is not empty."""
        self._given, self._decimal = keys, decimal
        self._spelling = keys.format
        self._dates = _DateFormats(keys.day_first)
        self._seconds, self._is_local, self._date_codes = Spool(), Spool(), Spool()

    def read(self, columns: list[TableColumn]) -> Array:
        """Take in a batch of one column, or of a date and a time of day. Mark its empty rows."""
        column = columns[0] if len(columns) == 1 else _join_date_and_clock(*columns)
        if _has_time_type(column):
            times = self._read_typed(column)
            empty = np.isnan(times.seconds)
        else:
            texts = as_text(column)
            empty = is_in(pc.utf8_lower(texts), (*EMPTY_WORDS, "none", "-"))
            times = self._read_text(column, pc.if_else(empty, None, texts))
        column.refuse_any(~np.isfinite(times.seconds) & ~empty, f"is not a time. {_FIX}")
        is_local = times.is_local & ~empty
        self._seconds.append(np.where(empty, np.nan, times.seconds))
        self._is_local.append(is_local)
        self._date_codes.append(np.broadcast_to(times.dates, len(empty)).astype(np.int32))
        self.has_clock |= bool((times.seconds[~empty] % SECONDS["d"]).any())
        self.has_local |= bool(is_local.any())
        self.has_absolute |= bool((~is_local & ~empty).any())
        if not self.example and not empty.all():
            self.example = column.cell(int(empty.argmin()))
        return empty

    def finish(self) -> tuple[Array, Array]:
        """Return all times in seconds, and which of them are on a local clock."""
        seconds, codes = self._seconds.finish(), self._date_codes.finish()
        midnights, day_first = self._dates.settle()
        self._seconds = self._date_codes = Spool()  # This frees the parts that they were made of.
        if day_first is not None:
            self.keys = replace(self.keys, day_first=day_first)
        for block in blocks(len(seconds)) if len(midnights) > 1 else ():
            seconds[block] += midnights[codes[block]]
        return seconds, self._is_local.finish()

    def describe(self, first: float) -> str:
        """Say how the example was read, given its final value in seconds."""
        if not self.is_dated or not 0 < first < _EPOCH_FLOORS["ms"]:
            return f"{self.example} as {first:g} s on the log's own clock"
        zone = " UTC" if self.keys.zone or not self.has_local else ", with no time zone"
        return f"{self.example} as {datetime.fromtimestamp(first, UTC):%d %B %Y %H:%M:%S}{zone}"

    def _read_typed(self, column: TableColumn) -> _BatchTimes:
        self._allow_only(column)
        stamps = pa.array(column.cells)
        if pa.types.is_duration(stamps.type):
            return _BatchTimes(seconds_of(stamps))
        if pa.types.is_date(stamps.type):
            stamps = stamps.cast(pa.timestamp("ms"))
        self.is_dated = True
        return _BatchTimes(seconds_of(stamps), stamps.type.tz is None)

    def _read_text(self, column: TableColumn, texts: pa.Array) -> _BatchTimes:
        """Read a batch whose empty cells are null in `texts`."""
        if texts.null_count == len(texts):
            return _BatchTimes(np.full(len(texts), np.nan))
        self._spelling = self._spelling or self._find_spelling(texts.drop_null()[:101])
        if self._spelling == "numbers":
            self._allow_only(column, "unit")
            return _BatchTimes(self._scale(parse_numbers(column, self._decimal, _FIX)))
        if self._spelling == "times of day":
            self._allow_only(column)
            self.is_time_of_day = True
            return _BatchTimes(_clock_seconds(pc.extract_regex(_plain(texts), f"^{_CLOCK}$")))
        self._allow_only(column, "format", "day_first")
        if self._spelling == "dates":
            self.is_dated = True
            return self._read_dates(column, texts)
        seconds = _parse_format(texts, self._spelling)
        if not _DATE_DIRECTIVE.search(self._spelling):
            self.is_time_of_day = True
            return _BatchTimes(seconds % SECONDS["d"])
        self.is_dated = True
        return _BatchTimes(seconds, "%z" not in self._spelling.lower())

    def _find_spelling(self, sample: pa.Array) -> str:
        """Return "numbers", "times of day", "dates", or a format for the whole cell."""
        for pattern, spelling in _WHOLE_CELL_FORMATS.items():
            if not self.keys.unit and matches(sample, pattern).all():
                return spelling
        if matches(sample, SCALAR).mean() > 0.5:
            return "numbers"
        return "times of day" if matches(_plain(sample), f"^{_CLOCK}$").mean() > 0.5 else "dates"

    def _read_dates(self, column: TableColumn, texts: pa.Array) -> _BatchTimes:
        if (times := _parse_iso(texts)) is not None:
            # One date tells the formats that this column is ISO 8601, in case later ones are not.
            first = int(np.asarray(texts.is_valid()).argmax())
            self._dates.add(texts[first].as_py()[:10], column, first)
            return times
        dates, clocks = pc.extract_regex(_plain(texts), _DATE_AND_CLOCK).flatten()
        # A log has far fewer different dates and times of day than rows, so each is parsed once.
        dates, clocks = dates.dictionary_encode(), pc.fill_null(clocks, "").dictionary_encode()
        date_indices = np.asarray(pc.fill_null(dates.indices, -1))
        found, firsts = np.unique(date_indices, return_index=True)
        codes = np.zeros(len(dates.dictionary) + 1, np.int32)
        for index, first in zip(found[found >= 0], firsts[found >= 0], strict=True):
            codes[index] = self._dates.add(dates.dictionary[index].as_py(), column, first)
        seconds, is_local = _parse_clocks_with_offsets(clocks.dictionary)
        seconds, is_local = (values[np.asarray(clocks.indices)] for values in (seconds, is_local))
        return _BatchTimes(
            np.where(date_indices < 0, np.nan, seconds), is_local, codes[date_indices]
        )

    def _allow_only(self, column: TableColumn, *allowed: str) -> None:
        for key in ("format", "day_first", "unit"):
            if key not in allowed and getattr(self._given, key) is not None:
                column.refuse(0, f"time.{key} does not apply to {column.cell(0)}. Remove the key.")

    def _scale(self, numbers: Array) -> Array:
        """Convert numbers to seconds. Without a `unit`, the size of the first ones tells it."""
        numbers = numbers.reshape(-1).astype(np.float64)
        size = float(np.nanmedian(numbers))
        if self.keys.unit is None:
            unit = next((unit for unit, floor in _EPOCH_FLOORS.items() if size >= floor), "s")
            self.keys = replace(self.keys, unit=unit)  # type: ignore[arg-type]
        seconds = SECONDS[self.keys.unit or "s"]
        self.is_dated |= size * seconds >= _EPOCH_FLOORS["s"]
        return numbers * seconds if seconds >= 1 else numbers / round(1 / seconds)


class _DateFormats:
    """The formats that read every date of a column so far, and what each makes of those dates."""

    def __init__(self, day_first: bool | None) -> None:
        ruled_out = [] if day_first is None else _MONTH_FIRST if day_first else _DAY_FIRST
        self._midnights = {one: [0.0] for one in _DATE_FORMATS if one not in ruled_out}
        self._codes: dict[str, int] = {}
        self._unlike = f"`day_first: {str(day_first).lower()}` says"
        """What last ruled out a format, for the refusal of a date that needs that format."""
        self._doubt = ""
        """The start of the refusal of a column whose day and month no date tells apart."""

    def add(self, date: str, column: TableColumn, row: int) -> int:
        """Return the code of a date from this row, and drop the formats that cannot read it."""
        if date in self._codes:
            return self._codes[date]
        readings = _midnights_of(date, list(self._midnights))
        if not readings and _midnights_of(date, _DATE_FORMATS):
            column.refuse(
                row,
                f"{column.cell(row)} is not written as {self._unlike}. Write all dates one way, or "
                "correct `day_first` or `time.format` in the schema.",
            )
        if not readings:
            column.refuse(row, f"{column.cell(row)} is not a time. {_FIX}")
        if len(readings) < len(self._midnights):
            self._unlike = f"{column.cell(row)} in {column.table.place(int(column.rows[row]))} is"
            self._midnights = {one: self._midnights[one] for one in readings}
        if not self._doubt and len(set(readings.values())) > 1:
            self._doubt = f"{column.place(row)}: the day and month of {column.cell(row)}"
        for one, midnight in readings.items():
            self._midnights[one].append(midnight)
        self._codes[date] = len(self._codes) + 1
        return self._codes[date]

    def settle(self) -> tuple[Array, bool | None]:
        """Return the midnight of each code, and `day_first` if the dates showed it."""
        (chosen, midnights), *others = self._midnights.items()
        if any(other != midnights for _, other in others):
            raise InputError(
                f"{self._doubt} could be swapped, and no other row settles it. In a schema, put "
                "`day_first: true` or `day_first: false` under `time`."
            )
        is_shown = not others and chosen in _DAY_FIRST + _MONTH_FIRST
        return np.array(midnights), chosen in _DAY_FIRST if is_shown else None


def _plain(texts: pa.Array) -> pa.Array:
    """Apply the respellings. Most logs need none, and one search is far quicker than trying all."""
    if not matches(texts, "|".join(f"(?:{pattern})" for pattern in _RESPELLINGS)).any():
        return texts
    for pattern, replacement in _RESPELLINGS.items():
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def _midnights_of(date: str, formats: list[str]) -> dict[str, float]:
    """Return a date's first second since 1970, under each of the formats that can read it."""
    midnights = {}
    for one in formats:
        if one == "%Y%m%d" and len(date) != 8:  # strptime would read 130324 as the year 1303.
            continue
        try:
            midnights[one] = datetime.strptime(date, one).replace(tzinfo=UTC).timestamp()
        except ValueError:
            continue
    return midnights


def seconds_of(stamps: pa.Array) -> Array:
    """Convert Arrow's timestamps or durations to seconds, with NaN for an empty cell."""
    per_second = round(1 / SECONDS[stamps.type.unit])
    whole, rest = np.divmod(np.asarray(pc.fill_null(stamps.cast(pa.int64()), 0)), per_second)
    return np.where(np.asarray(stamps.is_null()), np.nan, whole + rest / per_second)


def _has_time_type(column: TableColumn) -> bool:
    tests = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_duration)
    return not isinstance(column.cells, np.ndarray) and any(f(column.cells.type) for f in tests)


def _parse_iso(texts: pa.Array) -> _BatchTimes | None:
    """Read a batch quickly, or return None unless all of it is ISO 8601 with or without offsets."""
    for zone in (None, "UTC"):
        try:
            texts[:64].cast(pa.timestamp("us", zone))  # A cast is slow to fail on many cells.
            return _BatchTimes(seconds_of(texts.cast(pa.timestamp("us", zone))), zone is None)
        except pa.ArrowInvalid:
            continue
    return None


def _parse_format(texts: pa.Array, spelling: str) -> Array:
    import pandas as pd

    try:
        stamps = pd.to_datetime(texts.to_pandas(), format=spelling, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(
            f"Times cannot be read as '{spelling}': {one_line(error)}. Correct time.format."
        ) from error
    return seconds_of(pa.array(stamps))


def _parse_clocks_with_offsets(clocks: pa.Array) -> tuple[Array, Array]:
    """Return the seconds that these times of day add to their dates, and which have no offset."""
    clocks = pc.if_else(pc.equal(clocks, ""), "0:00", clocks)  # Spreadsheets leave out midnight.
    parts = pc.extract_regex(clocks, rf"^{_CLOCK}\s*{_OFFSET}$")
    seconds = _clock_seconds(parts)
    seconds[seconds > SECONDS["d"]] = np.nan
    zone, sign, hours, minutes = parts.flatten()[-4:]
    known = np.asarray(pc.fill_null(pc.index_in(zone, pa.array(list(_ZONE_HOURS))), -1))
    named = 3600 * np.array([*_ZONE_HOURS.values(), np.nan])[known]
    size = 3600 * _to_numbers(hours) + 60 * _to_numbers(minutes)
    offsets = np.where(matches(sign, "-"), -size, np.where(matches(sign, r"\+"), size, named))
    return seconds - np.nan_to_num(offsets), np.isnan(offsets)


def _clock_seconds(parts: pa.StructArray) -> Array:
    """Return the seconds since midnight from the groups of `_CLOCK`, or NaN where it failed."""
    *numbers, half = parts.flatten()[:4]
    hours, minutes, seconds = map(_to_numbers, numbers)
    hours = np.where(matches(half, "."), hours % 12 + 12 * matches(half, "[Pp]"), hours)
    return 3600 * hours + 60 * minutes + seconds


def _to_numbers(group: pa.Array) -> Array:
    """Read a regular expression's group as numbers. One that matched nothing is 0."""
    digits = pc.utf8_lpad(pc.replace_substring(group, ",", "."), 1, "0")
    return digits.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _join_date_and_clock(dates: TableColumn, clocks: TableColumn) -> TableColumn:
    date = pc.replace_substring_regex(as_text(dates), r" 00:00:00(\.0+)?$", "")
    clock = as_text(clocks)
    both = pc.binary_join_element_wise(date, clock, " ")
    return replace(dates, cells=pc.if_else(matches(date, ".") & matches(clock, "."), both, ""))
