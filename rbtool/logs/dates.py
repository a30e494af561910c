"""Text as dates, in seconds since 1970 on the clock that they were written by."""

import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rbtool.data.steps import Array
from rbtool.errors import InputError, one_line
from rbtool.logs.numbers import matches

_DAY_AND_MONTH = (
    r"^(?P<a>\d{1,2})(?:[./]\s?|-)(?P<b>\d{1,2})(?:(?:[./]\s?|-)(?P<year>\d{4})|[./](?P<yy>\d\d))"
    r"(?:[,T\s]+(?P<rest>.*))?$"
)
# CST, IST and BST are left out, since each has several meanings.
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2}
_ZONE_HOURS |= {"EEST": 3, "JST": 9, "EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6}
_ZONE_HOURS |= {"PST": -8, "PDT": -7}
_WITH_OFFSET = (
    r"^(?P<wall>.*\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?:\s?[AaPp][Mm])?)\s*"
    rf"(?P<zone>{'|'.join(_ZONE_HOURS)})?\s*"
    r"(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?:\s*\[.*\])?$"
)
_MOST_SPELLINGS = 8


def seconds_of(stamps: pa.Array) -> Array:
    """Of timestamps or durations. NaN for an empty cell."""
    per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[stamps.type.unit]
    whole, rest = np.divmod(np.asarray(pc.fill_null(stamps.cast(pa.int64()), 0)), per_second)
    return np.where(np.asarray(stamps.is_null()), np.nan, whole + rest / per_second)


def parse_dates(texts: pa.Array, pattern: str | None = None) -> tuple[Array, Array, Array]:
    """The times with the day first, those with the month first, and which have no offset.

    A time is in UTC if it has an offset, and NaN where that reading is impossible.
    """
    if pattern is not None:
        seconds = _parse(texts, pattern)
        return seconds, seconds, np.full(len(texts), "%z" not in pattern.lower())
    for zone in (None, "UTC"):
        if (iso := _parse_iso(texts, zone)) is not None:
            return iso, iso, np.full(len(texts), zone is None)

    texts, offsets = _split_offsets(texts)
    texts = pc.replace_substring_regex(texts, r"(:\d\d),(\d)", r"\1.\2")
    day_first, month_first = np.full((2, len(texts)), np.nan)
    if (numeric := matches(texts, _DAY_AND_MONTH)).any():
        day_first[numeric], month_first[numeric] = _parse_both_ways(texts.filter(numeric))
    # Without a full year, a parser would guess which number is which, or take today's date.
    if (spelled := ~numeric & matches(texts, r"\d{4}|\d[- ][A-Za-z]{3}[- ]\d\d")).any():
        day_first[spelled] = month_first[spelled] = _parse_spelled(texts.filter(spelled))
    shift = np.nan_to_num(offsets)
    return day_first - shift, month_first - shift, np.isnan(offsets)


def _parse_iso(texts: pa.Array, zone: str | None) -> Array | None:
    try:
        texts[:64].cast(pa.timestamp("us", zone))  # A cast is slow to fail on many cells.
        return seconds_of(texts.cast(pa.timestamp("us", zone)))
    except pa.ArrowInvalid:
        return None


def _split_offsets(texts: pa.Array) -> tuple[pa.Array, Array]:
    """The texts without their offsets from UTC, and those in seconds, or NaN."""
    parts = pc.extract_regex(texts, _WITH_OFFSET)
    wall, zone, sign, hours, minutes = (pc.fill_null(part, "") for part in parts.flatten())
    known = pc.index_in(zone, pa.array(list(_ZONE_HOURS)))
    named = np.array([*_ZONE_HOURS.values(), np.nan])[np.asarray(pc.fill_null(known, -1))]
    size = 3600.0 * _integers(hours) + 60 * _integers(minutes)
    signed = np.where(matches(sign, "-"), -size, size)
    offsets = np.where(matches(sign, "."), signed, 3600 * named)
    return pc.if_else(parts.is_valid(), wall, texts), offsets


def _integers(digits: pa.Array) -> Array:
    return np.asarray(pc.utf8_lpad(digits, 1, "0").cast(pa.int64()))


def _parse_both_ways(texts: pa.Array) -> tuple[Array, Array]:
    *numbers, rest = pc.extract_regex(texts, _DAY_AND_MONTH).flatten()
    a, b, year, short_year = map(_integers, numbers)
    year = np.where(year > 0, year, short_year + np.where(short_year < 69, 2000, 1900))
    clocks = rest.dictionary_encode()
    on_first_day = pc.binary_join_element_wise("1970-01-01", clocks.dictionary, " ")
    clock = _parse_spelled(pc.utf8_trim_whitespace(on_first_day))[np.asarray(clocks.indices)]
    return _midnight(year, b, a) + clock, _midnight(year, a, b) + clock


def _midnight(year: Array, month: Array, day: Array) -> Array:
    months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    exists = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(exists, 86400.0 * days.astype(np.int64), np.nan)


def _parse_spelled(texts: pa.Array) -> Array:
    """Dates in which the month is a word or follows the year."""
    if (seconds := _parse_iso(texts, None)) is not None:
        return seconds
    from pandas.tseries.api import guess_datetime_format

    seconds = _parse(texts, "ISO8601")
    for _ in range(_MOST_SPELLINGS):
        left = np.flatnonzero(np.isnan(seconds))
        if not len(left):
            break
        first = texts[int(left[0])].as_py()
        with warnings.catch_warnings(action="ignore"):
            pattern = guess_datetime_format(first) or "mixed"
        if _is_unsafe(first, pattern):
            break
        seconds[left] = _parse(texts.take(left), pattern)
        if np.isnan(seconds[left[0]]):
            break
    return seconds


def _is_unsafe(text: str, pattern: str) -> bool:
    """Whether pandas would take a zone that it cannot know, or swap a month that is too high."""
    from dateutil import parser

    try:
        with warnings.catch_warnings(action="error"):
            has_zone = parser.parse(text).tzinfo is not None
    except (ValueError, OverflowError, Warning):
        return True
    return has_zone or ("%m" in pattern and "%d" in pattern.partition("%m")[0])


def _parse(texts: pa.Array, pattern: str) -> Array:
    import pandas as pd

    try:
        with warnings.catch_warnings(action="ignore"):
            stamps = pd.to_datetime(texts.to_pandas(), format=pattern, errors="coerce", utc=True)
    except (ValueError, re.error) as error:
        raise InputError(
            f"Times cannot be read as '{pattern}': {one_line(error)}. Correct time.format."
        ) from error
    return seconds_of(pa.array(stamps))
