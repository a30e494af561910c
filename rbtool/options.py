"""Checking options against their type annotations, with pydantic.

Arguments, config keys and a schema's keys are all checked here, so every refusal reads alike:
"gamma must be a number from 0 to 1, not 1.5." There are three ways in:

- `check` takes one value.
- `@checked` checks a function's arguments, and `@entry_point` also their names and number.
- `Options` is the base of a frozen dataclass that checks its own fields.
"""

import functools
import inspect
import os
import reprlib
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, Self, TypeAlias, TypeVar

import numpy as np
import pydantic
from pydantic_core import CoreSchema, ErrorDetails, core_schema
from typing_extensions import TypeAliasType

from rbtool.errors import InputError, nearest

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class OptionError(InputError):
    """An option that is missing, unknown or has a bad value. `name` is its dotted path."""

    def __init__(self, name: str, complaint: str) -> None:
        super().__init__(name, complaint)
        self.name, self.complaint = name, complaint

    def __str__(self) -> str:
        return f"{self.name or 'The content'} {self.complaint}"

    def under(self, section: str) -> "OptionError":
        """Return the same error, for an option that lies inside `section`."""
        return OptionError(".".join(filter(None, [section, self.name])), self.complaint)


@dataclass(frozen=True)
class Wanted:
    """An annotation that says in words what a type allows, as in `Wanted("a duration")`.

    It replaces the message of any failure in the annotations before it. A value that passes those
    must also meet the `condition`, if there is one.
    """

    description: str
    condition: Callable[[Any], object] | None = None

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        schema = handler(source)
        if self.condition is not None:
            schema = core_schema.no_info_after_validator_function(self._require_condition, schema)
        return core_schema.custom_error_schema(
            schema, "wanted", custom_error_message=self.description
        )

    def _require_condition(self, value: Any) -> Any:
        if self.condition is not None and not self.condition(value):
            raise ValueError
        return value


@dataclass(frozen=True)
class Range:
    """An annotation that bounds an `int` or a `float`, as in `Annotated[int, Range(1, 10)]`.

    The number must be finite. A whole float such as 1e6 counts as an `int`, but text and
    booleans count as neither.
    """

    low: float | None = None
    high: float | None = None
    excludes_low: bool = False

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        bounds = {"gt" if self.excludes_low else "ge": self.low, "le": self.high}
        limits = pydantic.Field(**bounds, allow_inf_nan=None if source is int else False)  # type: ignore[call-overload]
        wanted = Wanted(self._description(source))
        return handler.generate_schema(Annotated[source, limits, _ONLY_NUMBERS, wanted])

    def _description(self, kind: type) -> str:
        noun = "a whole number" if kind is int else "a number"
        if self.low is None and self.high is None:
            return noun if kind is int else "a finite number"
        if self.low is None:
            return f"{noun} of at most {self.high:,}"
        if self.excludes_low:
            top = "" if self.high is None else f" and at most {self.high:,}"
            return f"{noun} above {self.low:,}{top}"
        if self.high is None:
            return f"{noun} of at least {self.low:,}"
        return f"{noun} from {self.low:,} to {self.high:,}"


def _only_numbers(value: Any, info: pydantic.ValidationInfo) -> Any:
    """Keep pydantic from reading True as 1, "3" as 3, or in an exact check an array as a float."""
    if isinstance(value, bool | np.bool_ | str | bytes):
        raise ValueError
    if info.context == _EXACT and not isinstance(value, int | float):
        raise ValueError
    return value


def _only_flags(value: Any) -> Any:
    """Keep pydantic from reading 1 or "yes" as True."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError
    return value


def _fits_int64(value: int) -> int:
    if value >= 2**63:
        raise ValueError("a whole number below 2**63")
    return value


_EXACT = "exact"
_ONLY_NUMBERS = pydantic.BeforeValidator(_only_numbers)

Whole: TypeAlias = Annotated[int, Range()]
Count: TypeAlias = Annotated[int, Range(1), pydantic.AfterValidator(_fits_int64)]
CountOrZero: TypeAlias = Annotated[int, Range(0)]
Finite: TypeAlias = Annotated[float, Range()]
Positive: TypeAlias = Annotated[float, Range(0, excludes_low=True)]
PositiveOrZero: TypeAlias = Annotated[float, Range(0)]
Fraction: TypeAlias = Annotated[float, Range(0, 1)]
Flag: TypeAlias = Annotated[bool, pydantic.BeforeValidator(_only_flags), Wanted("true or false")]
_A_PATH = Wanted("a path", lambda value: isinstance(value, str | os.PathLike))
PathArgument: TypeAlias = Annotated[
    str | os.PathLike[str], pydantic.PlainValidator(lambda path: path), _A_PATH
]
"""Text, or anything that serves as a path, such as a job's result. It is passed on as it is."""
FunctionOrNone: TypeAlias = Annotated[Callable[..., Any] | None, Wanted("a function")]
Text: TypeAlias = Annotated[str, pydantic.Strict(), Wanted("text")]

_WITHOUT_CONVERSIONS = {
    int: Whole,
    float: Annotated[float, _ONLY_NUMBERS, Wanted("a number")],
    bool: Flag,
}
_UNIONS = (types.UnionType, typing.Union)
_CONTAINERS = (list, tuple, dict, Sequence, Mapping)
# The first word of each of pydantic's kinds of error says which type it wanted.
_TYPE_IN_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text",
    "path": "a path",
    "none": "null",
    **dict.fromkeys(["list", "tuple", "sequence"], "a list"),
    **dict.fromkeys(["dict", "mapping", "dataclass"], "a set of keys"),
}


def check(name: str, value: Any, annotation: Any, *, exact: bool = False) -> Any:
    """Return the value as the annotated type, or raise an `OptionError` that uses its name.

    With `exact`, as for saved content, the value must have that type already: 2.0 is no `int`.
    """
    validator = _validator(annotation, repr(annotation))
    try:
        if exact:
            return validator.validate_python(value, strict=True, context=_EXACT)
        return validator.validate_python(value)
    except pydantic.ValidationError as error:
        raise _explained(value, error.errors()).under(name) from None


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make a function check the arguments whose annotation has a `Literal` or an `Annotated`.

    The types above, such as `Count`, are all `Annotated`. Other arguments pass as they are.
    """
    parameters = inspect.signature(function).parameters
    positional = [name for name, one in parameters.items() if one.kind <= one.POSITIONAL_OR_KEYWORD]
    rules = {name: one.annotation for name, one in parameters.items() if _has_rule(one.annotation)}

    def accepted(name: str, value: Any) -> Any:
        return check(name, value, rules[name]) if name in rules else value

    @functools.wraps(function)
    def checking(*arguments: Any, **keywords: Any) -> Any:
        leading = [*map(accepted, positional, arguments), *arguments[len(positional) :]]
        named = {name: accepted(name, value) for name, value in keywords.items()}
        return function(*leading, **named)

    return checking


def entry_point(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Do as `checked` does, and also answer an unknown or missing argument with an `InputError`."""
    signature, checking = inspect.signature(function), checked(function)
    parameters = signature.parameters.values()
    known = [one.name for one in parameters if one.kind is not one.VAR_POSITIONAL]
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)

    @functools.wraps(function)
    def entering(*arguments: Any, **keywords: Any) -> Any:
        name = function.__name__
        for keyword in () if takes_any else keywords:
            if keyword not in known:
                raise InputError(f"{name} has no argument '{keyword}'. {nearest(keyword, known)}")
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise InputError(f"Cannot call {name}: {error}. See help(rbtool.{name}).") from None
        return checking(*arguments, **keywords)

    return entering


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of a frozen dataclass whose fields are checked against their annotations.

    A subclass that has rules across its fields extends `__post_init__`.
    """

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not field.default:
                object.__setattr__(self, field.name, check(field.name, value, field.type))

    @classmethod
    def from_keys(cls, keys: Any) -> Self:
        """Make the options from a mapping, such as a config's section or a call's keywords."""
        if isinstance(keys, cls):
            return keys
        keys = check("", keys, dict[Any, Any])
        require_known(keys, [field.name for field in fields(cls)])
        for field in fields(cls):
            has_default = field.default is not MISSING or field.default_factory is not MISSING
            if field.name not in keys and not has_default:
                raise OptionError(field.name, "is required.")
        return cls(**keys)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.from_keys)


def require_known(names: Collection[Any], known: Collection[str]) -> None:
    """Refuse the first name that is not among the known ones, and offer the nearest."""
    for name in names:
        if name not in known:
            raise OptionError(str(name), f"is not a known key. {nearest(str(name), known)}")


def as_path(name: str, given: Any) -> Path:
    """Return an argument that names a file or a folder as a path, with any `~` expanded."""
    return Path(check(name, given, PathArgument)).expanduser()


def as_list(given: Any) -> list[Any]:
    """Return an argument that may be one value, or a list or tuple of them, as a list."""
    return list(given) if isinstance(given, list | tuple) else [given]


def wrong_value(name: str, value: Any, wanted: str) -> OptionError:
    """Return the error for a value that is not what `wanted` says in words."""
    return OptionError(name, f"must be {wanted}, not {'null' if value is None else _shown(value)}.")


@functools.cache
def _validator(annotation: Any, spelling: str) -> pydantic.TypeAdapter[Any]:
    """Build a type's validator. `spelling` keeps apart the types that Python calls equal."""
    # Pydantic refuses a config for a bare TypedDict or dataclass, but takes one for an alias.
    alias: Any = TypeAliasType("alias", _without_conversions(annotation))
    return pydantic.TypeAdapter(alias, config=pydantic.ConfigDict(arbitrary_types_allowed=True))


def _without_conversions(annotation: Any) -> Any:
    """Replace `int`, `float` and `bool` in an annotation with types that take only those."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in _UNIONS:
        return typing.Union[tuple(map(_without_conversions, members))]  # noqa: UP007
    if origin in _CONTAINERS and members:
        return origin[tuple(map(_without_conversions, members))]
    return _WITHOUT_CONVERSIONS.get(annotation, annotation) if origin is None else annotation


def _has_rule(annotation: Any) -> bool:
    if typing.get_origin(annotation) in (Annotated, Literal):
        return True
    return any(map(_has_rule, typing.get_args(annotation)))


def _explained(value: Any, failures: list[ErrorDetails]) -> OptionError:
    """Word pydantic's failures as one error. A union fails once for each of its members."""
    places = [_place(value, failure) for failure in failures]
    deepest = max(places, key=len)
    name = ".".join(map(str, deepest))
    failures = [one for one, place in zip(failures, places, strict=True) if place == deepest]
    for failure in failures:
        if isinstance(own := failure.get("ctx", {}).get("error"), OptionError) and own.name:
            return own.under(name)
        if failure["type"] == "missing":
            return OptionError(name, "is required.")
    if len(failures) == 1 and isinstance(own, OptionError):
        return own.under(name)
    wanted = " or ".join(dict.fromkeys(map(_wanted, failures)))
    return wrong_value(name, failures[0]["input"], wanted)


def _place(value: Any, failure: ErrorDetails) -> list[Any]:
    """Find the keys and positions that lead to a failure, without the names of union members."""
    place = []
    for part in failure["loc"]:
        is_position = isinstance(value, list | tuple) and isinstance(part, int)
        if (is_position and int(part) < len(value)) or (
            isinstance(value, Mapping) and part in value
        ):
            place.append(part)
            value = value[part]
    return [*place, failure["loc"][-1]] if failure["type"] == "missing" else place


def _wanted(failure: ErrorDetails) -> str:
    kind, context = failure["type"], failure.get("ctx", {})
    if kind == "literal_error":
        return context["expected"].replace("'", "")
    if isinstance(context.get("error"), OptionError):
        return "a set of keys"
    if kind == "is_instance_of":
        return "a list" if context["class"] == "Sequence" else f"a {context['class']}"
    message = failure["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
    return _TYPE_IN_WORDS.get(kind.partition("_")[0], message)


def _shown(value: Any) -> str:
    if hasattr(value, "dtype") and getattr(value, "ndim", 0) > 0:
        return f"an array of {value.dtype} {list(value.shape)}"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 80
    return shortener.repr(value)
