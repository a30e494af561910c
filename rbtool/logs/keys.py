"""Checking each key of a schema. From a file, numbers arrive as text."""

import codecs
import math
import re
import reprlib
import zoneinfo
from collections.abc import Callable, Mapping
from datetime import timedelta
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn

from rbtool.errors import InputError, nearest
from rbtool.formats.common.names import label_key, listed
from rbtool.logs.schema import Action, Long, Names, Schema, Time

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_UNIT_WORDS = {"sec": "s", "second": "s", "m": "min", "minute": "min", "hr": "h", "hour": "h"}
_UNIT_WORDS |= {"day": "d", "millisecond": "ms"}
_AMOUNT = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]+)\s*")

Parser = Callable[[str, Any], Any]


def parse_schema(entries: Any, path: Path | None) -> Schema:
    try:
        schema = Schema(**_section("", entries, _KEYS), path=path)
        if schema.terminated is False and (schema.ends == "terminal" or schema.time_limit):
            other = "time_limit" if schema.time_limit else "ends: terminal"
            raise InputError(f"`terminated: false` leaves `{other}` nothing to do. Remove one.")
        if schema.time and schema.time.rewards and not schema.holds_readings:
            raise InputError("`time.rewards` needs `long` or a period as `time.every`. Remove it.")
        for key in ("step", "next_observation", "shift_flags", "reset_rows"):
            if schema.holds_readings and getattr(schema, key):
                other = "long" if schema.long else "time.every"
                raise InputError(
                    f"`{key}` is for rows that are steps, and `{other}` makes new steps from the "
                    "rows. Remove one."
                )
    except InputError as error:
        raise InputError(f"In the schema{f' {path}' if path else ''}, {error}") from None
    return schema


def _section(name: str, entries: Any, parsers: Mapping[str, Parser]) -> dict[str, Any]:
    if not isinstance(entries, Mapping):
        _refuse(name or "the content", entries, f"keys with values, from {listed(parsers, 4)}")
    prefix = f"{name}." if name else ""
    for key in entries:
        if key not in parsers:
            raise InputError(f"'{prefix}{key}' is not a key. {nearest(str(key), parsers)}")
    given = {key: value for key, value in entries.items() if value is not None}
    return {key: parsers[key](prefix + key, value) for key, value in given.items()}


def _refuse(key: str, value: Any, expected: str) -> NoReturn:
    raise InputError(f"{key} is {reprlib.repr(value)}. Give {expected}.")


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or type(value).__name__ == "ListConfig"


def _text(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | Real) or not str(value).strip():
        _refuse(key, value, "a name or other text")
    return str(value).strip()


def _names(key: str, value: Any) -> Names:
    names = tuple(_text(key, one) for one in (value if _is_list(value) else [value]))
    if not names or len(set(names)) < len(names):
        _refuse(key, value, "a column, or a list that names each column once")
    return names


def _number(key: str, value: Any, expected: str = "a finite number") -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        _refuse(key, value, expected)
    return number


def _whole(expected: str, is_allowed: Callable[[float], bool]) -> Parser:
    def parse(key: str, value: Any) -> int:
        number = _number(key, value, expected)
        if not number.is_integer() or not is_allowed(number):
            _refuse(key, value, expected)
        return int(number)

    return parse


def _choice(*options: str) -> Parser:
    def parse(key: str, value: Any) -> str:
        if (word := _text(key, value).lower()) not in options:
            raise InputError(f"{key} cannot be '{value}'. {nearest(word, options)}")
        return word

    return parse


def _boolean(key: str, value: Any) -> bool:
    return value if isinstance(value, bool) else _refuse(key, value, "true or false")


def _duration(key: str, value: Any) -> float:
    expected = "a duration above 0, such as 90s, 15min or 1h30min"
    text = value.strip().lower() if isinstance(value, str) else ""
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif clock := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        seconds = 3600 * int(clock[1]) + 60 * int(clock[2]) + int(clock[3])
    elif text and not _AMOUNT.sub("", text):
        seconds = sum(float(amount) * _seconds_in(unit) for amount, unit in _AMOUNT.findall(text))
    else:
        seconds = _number(key, value, expected)
    return seconds if 0 < seconds < math.inf else _refuse(key, value, expected)


def duration_text(seconds: float) -> str:
    """A duration as a schema spells it, such as 15min."""
    unit = next((unit for unit in ("d", "h", "min") if seconds % SECONDS[unit] == 0), "s")
    return f"{seconds / SECONDS[unit]:.12g}{unit}"


def _seconds_in(unit: str) -> float:
    singular = unit if unit in SECONDS else unit.removesuffix("s")
    return SECONDS.get(_UNIT_WORDS.get(singular, singular), math.nan)


def _zone(key: str, value: Any) -> str:
    name = _text(key, value)
    try:
        zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        fix = nearest(name, zoneinfo.available_timezones(), "Give one such as Europe/Berlin.")
        raise InputError(f"{key} '{name}' is not a time zone. {fix}") from None
    return name


def _time(key: str, value: Any) -> Time:
    if not isinstance(value, Mapping):
        value = {"column": value}
    time = Time(**_section(key, value, _TIME_KEYS))
    if len(time.column) > 2:
        _refuse(f"{key}.column", time.column, "one column, or a date and a time of day")
    if sum(one is not None for one in (time.format, time.day_first, time.unit)) > 1:
        raise InputError(f"{key} takes only one of format, day_first and unit. Remove the others.")
    if time.max_gap and time.every not in (None, "row") and time.max_gap < float(time.every or 0):
        raise InputError(f"{key}.max_gap is below {key}.every, so each step is a gap. Raise it.")
    return time


def _every(key: str, value: Any) -> float | str:
    return "row" if str(value).strip().lower() == "row" else _duration(key, value)


def _long(key: str, value: Any) -> Long:
    columns = _section(key, value, {"name": _text, "value": _text})
    if len(set(columns.values())) < 2:
        _refuse(key, dict(value), "two columns, as in {name: tag, value: value}")
    return Long(**columns)


def _effects(key: str, value: Any) -> dict[str, dict[str, str]]:
    if not isinstance(value, Mapping) or not all(isinstance(v, Mapping) for v in value.values()):
        _refuse(key, value, "what each action does, such as {heat: {temp: up}}")
    direction = _choice("up", "down")
    return {
        _text(key, action): {
            _text(f"{key}.{action}", name): direction(f"{key}.{action}.{name}", way)
            for name, way in known.items()
        }
        for action, known in value.items()
    }


def _encoding(key: str, value: Any) -> str:
    try:
        "".encode(name := _text(key, value))
    except (LookupError, ValueError):
        _refuse(key, value, "a text encoding, such as utf-8, cp1252 or shift_jis")
    return codecs.lookup(name).name


def _bounds(key: str, value: Any) -> tuple[float, ...]:
    return tuple(_number(key, one) for one in (value if _is_list(value) else [value]))


def _labels(key: str, value: Any) -> Names:
    if not _is_list(value) or not value:
        _refuse(key, value, "a list, such as [idle, low, high]")
    labels = tuple(str(one).lower() if isinstance(one, bool) else _text(key, one) for one in value)
    if len(set(map(label_key, labels))) < len(labels):
        _refuse(key, value, "each label once")
    return labels


def _action(key: str, column: str | None, entries: Any) -> Action:
    action = Action(column, **_section(key, {} if entries is None else entries, _ACTION_KEYS))
    low, high = action.low, action.high
    if bool(low) != bool(high) or (low and action.labels):
        _refuse(key, dict(entries), "both low and high, or else labels")
    width = max(len(low), len(high))
    if low and {len(low), len(high)} - {1, width}:
        _refuse(key, dict(entries), "as many values for low as for high")
    if any(low[i % len(low)] >= high[i % len(high)] for i in range(width)):
        _refuse(key, dict(entries), "a low that is below high")
    return action


def _actions(key: str, value: Any) -> tuple[Action, ...]:
    if not isinstance(value, Mapping):
        return tuple(map(Action, _names(key, value)))
    if any(name in _ACTION_KEYS and not isinstance(value[name], Mapping) for name in value):
        return (_action(key, None, value),)
    columns = zip(_names(key, list(value)), value.values(), strict=True)
    actions = tuple(_action(f"{key}.{name}", name, entries) for name, entries in columns)
    if len(actions) > 1 and any(action.labels for action in actions):
        raise InputError(f"{key} with labels is one column. Join the columns into one.")
    if len({bool(action.low) for action in actions}) > 1:
        raise InputError(f"{key} bounds only some columns. Give low and high for each.")
    return actions


_ACTION_KEYS: dict[str, Parser] = {"low": _bounds, "high": _bounds, "labels": _labels}
_TIME_KEYS: dict[str, Parser] = {
    "column": _names,
    "max_gap": _duration,
    "zone": _zone,
    "format": _text,
    "day_first": _boolean,
    "unit": _choice(*SECONDS),
    "every": _every,
    "rewards": _choice("sum", "hold"),
}
_KEYS: dict[str, Parser] = {
    "observation": _names,
    "next_observation": _names,
    "action": _actions,
    "normalized_actions": _boolean,
    "action_mask": _names,
    "next_action_mask": _names,
    "reward": _text,
    "episode": _names,
    "terminated": lambda key, value: value is not False and _names(key, value),
    "truncated": _names,
    "done": _names,
    "not_done": _names,
    "step": lambda key, value: (_text(key, value),),
    "time": _time,
    "missing": _choice("error", "split", "hold"),
    "time_limit": _whole("a whole number of at least 1", lambda steps: steps >= 1),
    "ends": _choice("truncated", "terminal"),
    "shift_flags": _whole("a whole number other than 0", bool),
    "reset_rows": _choice("drop"),
    "keep": _names,
    "ignore": _names,
    "decimal": _choice(".", ","),
    "encoding": _encoding,
    "long": _long,
    "axes": _choice("steps", "episodes_first", "time_first"),
    "effects": _effects,
}
