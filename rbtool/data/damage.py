"""Checking what a file holds against a pattern, so that the code behind can rely on it.

A pattern is a type, None, a `Rule`, a tuple of alternatives, `[pattern]` for a list, a dict of
patterns for the keys that must be there, or `Each(pattern)` for a dict with any names.
"""

import reprlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from rbtool.errors import InputError, one_line

MOST_NESTING = 100
"""Python's own copying and printing are recursive, and fail at a few hundred."""
DECODING_ERRORS = (
    *(ValueError, LookupError, TypeError, AttributeError, AssertionError),
    *(OverflowError, RecursionError),
)
"""How `json`, NumPy and Gymnasium refuse a value. Catch these only around decoding."""


class MalformedError(InputError):
    """Saved content that rbtool would not have written. `blaming` adds the file and the fix."""


@dataclass(frozen=True)
class Rule:
    wanted: str
    holds: Callable[[Any], object]


@dataclass(frozen=True)
class Each:
    pattern: Any


@dataclass(frozen=True)
class IfPresent:
    """The pattern of a key that may be absent."""

    pattern: Any


def whole(low: int, high: int = 2**62) -> Rule:
    """By default there is room to count on in int64."""
    wanted = f"a whole number from {low:,}" + (f" to {high:,}" if high < 2**62 else " on")
    return Rule(wanted, lambda value: type(value) is int and low <= value <= high)


def one_of(*options: str) -> Rule:
    return Rule(" or ".join(options), lambda value: type(value) is str and value in options)


COUNT = whole(0)
EPISODE_COUNTER = whole(0, 2**65)
"""Ids may be 64-bit hashes, and more are reserved above the highest."""
FINITE = Rule(
    "a finite number", lambda value: isinstance(value, int | float) and abs(value) < 1e308
)
SHAPE = Rule(
    "a shape",
    lambda sizes: (
        type(sizes) in (list, tuple) and len(sizes) <= 64 and all(map(COUNT.holds, sizes))
    ),
)
_NOUNS = {str: "text", bool: "true or false", float: "a number", dict: "a dict", list: "a list"}


def expect(value: Any, pattern: Any, name: str) -> None:
    """Raise `MalformedError` unless the value fits. `name` is its dotted path, if it has one."""
    if isinstance(pattern, tuple):
        pattern = next((one for one in pattern if _fits_outside(value, one)), pattern[0])
    if not _fits_outside(value, pattern):
        refuse(name, value, _wanted(pattern))
    prefix = name and f"{name}."
    if isinstance(pattern, list):
        for position, member in enumerate(value):
            expect(member, pattern[0], f"{prefix}{position}")
    elif isinstance(pattern, Each):
        for key, member in value.items():
            expect(key, str, f"a key of {name}")
            expect(member, pattern.pattern, prefix + key)
    elif isinstance(pattern, dict):
        for key, own in pattern.items():
            if key in value:
                expect(value[key], own.pattern if isinstance(own, IfPresent) else own, prefix + key)
            elif not isinstance(own, IfPresent):
                raise MalformedError(f"it lacks {prefix}{key}")


def refuse(name: str, value: Any, wanted: str) -> NoReturn:
    is_array = hasattr(value, "dtype") and hasattr(value, "shape")
    shown = f"{value.dtype} {list(value.shape)}" if is_array else reprlib.repr(value)
    raise MalformedError(f"{name or 'its content'} is {shown}, not {wanted}")


def expect_shallow(entry: Any) -> None:
    """For what `json` has read."""
    level = [entry]
    for _ in range(MOST_NESTING):
        level = [
            member
            for one in level
            for member in (one.values() if type(one) is dict else one if type(one) is list else ())
            if type(member) is dict or type(member) is list
        ]
        if not level:
            return
    raise MalformedError(f"it is nested more than {MOST_NESTING} deep")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """For a block that only turns a file's values into objects."""
    try:
        yield
    except MalformedError:
        raise
    except DECODING_ERRORS as error:
        raise MalformedError(f"{what} cannot be read ({cause_of(error):.200})") from error


@contextmanager
def blaming(source: object) -> Iterator[None]:
    try:
        yield
    except MalformedError as error:
        raise InputError(f"{source} is damaged: {error}. Restore it from a copy.") from error


@contextmanager
def before_saving(what: str) -> Iterator[None]:
    """For a reader's checks on what is about to be written, so that every save opens again."""
    try:
        yield
    except MalformedError as error:
        raise InputError(f"{what} cannot be saved: {error}. Change that first.") from error


def cause_of(error: Exception) -> str:
    return f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)


def _fits_outside(value: Any, pattern: Any) -> bool:
    """Whether the value is of the right kind, whatever its members are."""
    if isinstance(pattern, type):
        return isinstance(value, pattern)
    if isinstance(pattern, Rule):
        return bool(pattern.holds(value))
    if isinstance(pattern, list):
        return isinstance(value, list | tuple)
    return value is None if pattern is None else isinstance(value, Mapping)


def _wanted(pattern: Any) -> str:
    if isinstance(pattern, Rule):
        return pattern.wanted
    if isinstance(pattern, type):
        return _NOUNS.get(pattern, f"of type {pattern.__name__}")
    return "null" if pattern is None else "a list" if isinstance(pattern, list) else "a dict"
