"""Recognising damaged or forged files, so that the code behind a reader can rely on what it gets.

A reader describes what it saved as a type annotation, usually a `TypedDict`, and passes what it
has read to `expect`. Whatever is wrong raises `MalformedError`, which says only what is wrong.
`blaming`, further out, adds the file's name and the fix.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn, TypeAlias

from rbtool.errors import InputError, one_line
from rbtool.options import OptionError, Range, Wanted, check, wrong_value

MOST_NESTING = 100
"""The deepest nesting in a saved value. Python's copying and printing fail at a few hundred."""
DECODING_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    AssertionError,
    OverflowError,
    RecursionError,
)
"""How `json`, NumPy and Gymnasium refuse a value. Catch these only around decoding."""
LARGEST_COUNT = 2**62
"""The largest count that a file may hold, which leaves room to go on counting in int64."""

SavedCount: TypeAlias = Annotated[int, Range(1, LARGEST_COUNT), Wanted("a whole number from 1 on")]
SavedCountOrZero: TypeAlias = Annotated[
    int, Range(0, LARGEST_COUNT), Wanted("a whole number from 0 on")
]
EpisodeCounter: TypeAlias = Annotated[int, Range(0, 2**65)]
"""The next unused episode id. Ids may be 64-bit hashes, and more are reserved above the highest."""
SavedShape: TypeAlias = Annotated[
    Sequence[SavedCountOrZero], Wanted("a shape", lambda sizes: len(sizes) <= 64)
]


class MalformedError(InputError):
    """Saved content that rbtool would not have written."""


def expect(value: Any, annotation: Any, name: str) -> None:
    """Raise `MalformedError` unless a saved value has exactly the annotated type.

    Nothing is converted, so 2.0 is no count and a tuple is no `list`. A `Sequence` takes a list or
    a tuple. Keys that a `TypedDict` does not name are allowed.

    Args:
        name: What to call the value in the error, or "" for a file's whole content.
    """
    try:
        check(name, dict(value) if isinstance(value, Mapping) else value, annotation, exact=True)
    except OptionError as error:
        raise _malformed(error) from None


def refuse(name: str, value: Any, wanted: str) -> NoReturn:
    """Raise `MalformedError` for a saved value that breaks a rule which no annotation can state."""
    raise _malformed(wrong_value(name, value, wanted))


def expect_shallow(entry: Any) -> None:
    """Raise `MalformedError` if JSON's lists and dicts are nested more than `MOST_NESTING` deep."""
    level = [entry] if type(entry) in (dict, list) else []
    for _ in range(MOST_NESTING):
        level = [
            member
            for container in level
            for member in (container.values() if type(container) is dict else container)
            if type(member) is dict or type(member) is list
        ]
        if not level:
            return
    raise MalformedError(f"it is nested more than {MOST_NESTING} deep")


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Raise `MalformedError` if a block that only turns saved values into objects fails."""
    try:
        yield
    except MalformedError:
        raise
    except DECODING_ERRORS as error:
        raise MalformedError(f"{what} cannot be read ({cause_of(error):.200})") from error


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Turn a `MalformedError` into an error that names the damaged file and the fix."""
    try:
        yield
    except MalformedError as error:
        raise damaged(source, error) from error


@contextmanager
def before_saving(what: str) -> Iterator[None]:
    """Run a reader's checks on what is about to be written, so that every save opens again."""
    try:
        yield
    except MalformedError as error:
        raise InputError(f"{what} cannot be saved: {error}. Change that first.") from error


def damaged(source: object, cause: object) -> InputError:
    """Return the error that tells the user of a damaged file."""
    return InputError(f"{source} is damaged: {cause}. Restore it from a copy.")


def cause_of(error: Exception) -> str:
    """Word one of the `DECODING_ERRORS` as part of a sentence."""
    return f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)


def _malformed(error: OptionError) -> MalformedError:
    if error.complaint == "is required.":
        return MalformedError(f"it lacks {error.name}")
    return MalformedError(f"{error.name or 'its content'} {error.complaint.removesuffix('.')}")
