"""What a log's observation holds besides measurements: the codes of categories, and the clock."""

from collections.abc import Sequence

import numpy as np

from rbtool.data.dataset import Problem
from rbtool.data.metadata import Clock
from rbtool.data.statistics import MOST_DISTINCT
from rbtool.data.steps import Array
from rbtool.errors import InputError, nearest
from rbtool.logs.actions import Labels
from rbtool.logs.categories import NO_LABEL, Category
from rbtool.logs.clock_columns import clock_names
from rbtool.logs.clocks import ZONE_FIX
from rbtool.logs.episodes import unused_key
from rbtool.logs.names import as_amounts
from rbtool.logs.records import Records
from rbtool.logs.row_arrays import blocks
from rbtool.wording import counted, quoted_list, shown

_EPOCH_UNITS = (None, "s", "ms", "us", "ns")


def settle_categories(records: Records) -> dict[str, list[str]]:
    """Put each category's final codes in the records, and return its labels."""
    columns, found = records.columns, {}
    slots = [one for one in records.slots() if one.array in ("observation", "next_observation")]
    for name in columns.roles.observation:
        if name not in records.words and name not in columns.categories:
            continue
        if records.shapes[name]:
            raise InputError(
                f"A cell of {shown(name)} in {records.source} has the shape "
                f"{list(records.shapes[name])}, and a category is one value. Take it out of "
                "`categories`."
            )
        own = [one for one in slots if columns.observed_as(one.column) == name]
        cells = [one.of(records.arrays)[:, 0] for one in own]
        if words := records.words.get(name):
            _refuse_words_among_numbers(words, name, records.source)
            positions, labels = words.sort(), words.names
            parsed = np.arange(len(labels))
        else:
            parsed = _distinct_numbers(cells, name, records.source)
            positions, labels = np.arange(len(parsed)), list(map(_number_label, parsed.tolist()))
        category = Category(name, own[0].span.start, labels)
        _warn_of_absent_words(records, category)
        codes = category.codes[positions]
        for values in cells:
            for part in (values[block] for block in blocks(len(values))):
                is_filled = np.isfinite(part)
                part[is_filled] = codes[np.searchsorted(parsed, part[is_filled])]
        found[name] = labels
    if guessed := [name for name in found if name not in columns.categories]:
        parts = "; ".join(f"{shown(name)}: {quoted_list(found[name])}" for name in guessed)
        message = (
            f"The observation's columns of words are categories, numbered from 0 in alphabetical "
            f"order. {parts}. A schema's `categories` sets the order."
        )
        records.notes.append(Problem("inferred_categories", "info", message))
    return found


def _warn_of_absent_words(records: Records, category: Category) -> None:
    formula = records.columns.formula
    terms = [one for one in formula.terms if one.column == category.name] if formula else []
    for word in dict.fromkeys(term.equals for term in terms):
        if word and category.position_of(word) == NO_LABEL:
            records.notes.append(
                unused_key(
                    f"The reward compares {shown(category.name)} with {shown(word)}, which it "
                    f"never holds. {nearest(word, category.labels, 'Check the spelling.')}"
                )
            )


def _refuse_words_among_numbers(words: Labels, name: str, source: object) -> None:
    others = [one for one in words.names if not as_amounts([one.replace(",", ".")])]
    if not words.are_given and 0 < len(others) < len(words.names):
        raise InputError(
            f"The category {shown(name)} in {source} has numbers, and words such as "
            f"{shown(others[0])}. Empty those cells if they are faults, or else list all its "
            "labels under `categories`."
        )


def _distinct_numbers(cells: Sequence[Array], name: str, source: object) -> Array:
    distinct = np.zeros(0)
    for part in (values[block] for values in cells for block in blocks(len(values))):
        distinct = np.union1d(distinct, part[np.isfinite(part)])
        if len(distinct) > MOST_DISTINCT:
            raise InputError(
                f"{shown(name)} in {source} has over {counted(MOST_DISTINCT, 'different value')}, "
                "too many for a category. Take it out of `categories`."
            )
    return distinct


def _number_label(value: float) -> str:
    """Spell a number without the digits that only its time in float32 gave it."""
    if value.is_integer():
        return str(int(value))
    return str(np.float32(value)) if float(np.float32(value)) == value else repr(value)


def settle_clock(records: Records, names: Sequence[str] | None) -> Clock | None:
    """Return the clock that the schema asks for, or refuse it if the local time is unknown.

    Args:
        names: The observation's other columns.
    """
    if not (parts := records.columns.schema.clock):
        return None
    times, source, columns = records.times, records.source, records.columns.roles.time
    if records.seconds is None:
        raise InputError(f"`clock` needs the time of {source}. Name its column as `time`.")
    has_dates = times.is_dated and times.keys.unit in _EPOCH_UNITS
    if not (has_dates or (times.is_time_of_day and parts == ("hour",))):
        raise InputError(
            f"The times of {source}, such as {times.example}, are no dates, which `clock` needs. "
            "Give a column of dates and times. A time of day alone serves only for `hour`."
        )
    if has_dates and times.has_absolute and not times.keys.zone:
        raise InputError(
            f"`clock` goes by the local time, and the times of {source}, such as {times.example}, "
            f"are read in UTC. {ZONE_FIX}, or `zone: UTC`."
        )
    if "hour" in parts and not times.has_clock and not records.columns.schema.time_keys.period:
        raise InputError(f"Every time in {source} is a midnight. Take `hour` out of `clock`.")
    if names is None:
        raise InputError(f"`clock` adds to a flat observation, and that of {source} is not.")
    keys = times.keys
    clock = Clock(
        parts=list(parts),
        columns=list(columns),
        zone=keys.zone,
        format=keys.format,
        day_first=keys.day_first,
    )
    if taken := [name for name in clock_names(clock) if name in names]:
        raise InputError(
            f"`clock` adds {quoted_list(taken)}, which the observation of {source} has already. "
            "Leave out one or the other."
        )
    return clock
