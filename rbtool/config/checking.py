"""Checking a config node against the signature that will receive it.

Schemas, built-in parts and a user's own classes are all typed by their annotations.
"""

import inspect
import os
import types
import typing
from collections import abc
from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rbtool.errors import InputError, nearest

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class Parameter(NamedTuple):
    annotation: Any
    required: bool
    default: Any
    """`inspect.Parameter.empty` where it has none."""
    is_forwarded: bool
    """Whether it reaches a base class through `**kwargs`, which the subclass may change."""
    is_built_in: bool
    """Whether one of rbtool's own classes declares it."""


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, Parameter], bool]:
    """A callable's named parameters, and whether it takes any others.

    A constructor's `**kwargs` are taken to go on to its base class, and from the last one to
    the dataclass that is its `options_class`.
    """
    functions = [target]
    if isinstance(target, type):
        bases = (base for base in target.__mro__[:-1] if "__init__" in vars(base))
        functions = [base.__init__ for base in bases]  # type: ignore[misc]
        if isinstance(options := getattr(target, "options_class", None), type):
            functions.append(options.__init__)  # type: ignore[misc]
    found: dict[str, Parameter] = {}
    for function in functions:
        declared = list(inspect.signature(function).parameters.values())
        declared = declared[1:] if isinstance(target, type) else declared
        for one in declared:
            if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
                is_forwarded = function is not functions[0]
                parameter = Parameter(
                    _annotation(one, function),
                    required=one.default is one.empty and not is_forwarded,
                    default=one.default,
                    is_forwarded=is_forwarded,
                    is_built_in=str(getattr(function, "__module__", "")).startswith("rbtool."),
                )
                found.setdefault(one.name, parameter)
        if not any(one.kind is one.VAR_KEYWORD for one in declared):
            return found, False
    return found, bool(functions)


def _annotation(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Resolve one parameter's annotation. One that names an unimported type becomes `Any`."""
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return typing.get_type_hints(holder, getattr(function, "__globals__", {}))["it"]
    except (NameError, TypeError):
        return Any


def checked_arguments(
    target: Callable[..., Any], node: Any, path: str, supplied: Collection[str] = ()
) -> dict[str, Any]:
    """The node as keyword arguments. `supplied` names those that the job adds itself."""
    if not isinstance(node, Mapping):
        raise InputError(f"{path} must hold keys, not {node!r}. Set {path}.KEY=VALUE.")
    prefix = f"{path}." if path else ""
    parameters, open_ended = parameters_of(target)
    allowed = [name for name in parameters if name not in supplied]
    arguments = {}
    for name, value in node.items():
        if name in allowed and _is_default(value, parameters[name].default):
            arguments[name] = parameters[name].default  # A default need not fit its annotation.
        elif name in allowed:
            arguments[name] = _checked(value, parameters[name].annotation, prefix + name)
        elif open_ended and name not in supplied:
            arguments[name] = value
        else:
            advice = nearest(prefix + str(name), [prefix + known for known in allowed])
            raise InputError(f"Unknown config key '{prefix}{name}'. {advice}")
    for name in allowed:
        if parameters[name].required and name not in arguments:
            raise InputError(f"{prefix}{name} is required. Add +{prefix}{name}=VALUE.")
    return arguments


def as_config_value(default: Any) -> Any:
    """Convert a default to a config value. Return `inspect.Parameter.empty` if it has none."""
    if type(default) in (list, tuple):
        members = [as_config_value(member) for member in default]
        is_plain = not any(member is inspect.Parameter.empty for member in members)
        return members if is_plain else inspect.Parameter.empty
    is_plain = default is None or type(default) in (bool, int, float, str)
    return default if is_plain else inspect.Parameter.empty


def _is_default(value: Any, default: Any) -> bool:
    return repr(value) == repr(as_config_value(default))  # == would take 1 for 1.0 or True.


def _checked(value: Any, annotation: Any, path: str) -> Any:
    has_target = isinstance(value, Mapping) and "_target_" in value
    if isinstance(annotation, type) and is_dataclass(annotation):
        is_section = annotation.__module__.startswith("rbtool.config.")  # No class can replace one.
        if is_section or not has_target:
            supplied = getattr(annotation, "NOT_KEYS", ())
            return annotation(**checked_arguments(annotation, value, path, supplied))
    try:
        return _convert(value, annotation)
    except TypeError:
        shown = "null" if value is None else repr(value)
        raise InputError(f"{path} must be {_describe(annotation)}, not {shown}.") from None


def _convert(value: Any, annotation: Any) -> Any:
    """The value as that type. Raises TypeError if it is none."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        if type(value) in arguments:
            return value
        for option in arguments:
            try:
                return _convert(value, option)
            except TypeError:
                continue
    elif origin is Literal:
        if value in arguments:
            return value
    elif origin in (list, abc.Sequence):
        if isinstance(value, list):
            return [_convert(element, arguments[0]) for element in value] if arguments else value
    elif dict in (origin, annotation) or origin is abc.Mapping:
        if isinstance(value, dict):
            return value
    elif annotation in (Path, str) or origin is os.PathLike:
        if type(value) in (str, int) and value != "":  # Hydra reads out=2024 as a number.
            return Path(str(value)).expanduser() if annotation is Path else str(value)
    elif annotation in (int, float):
        if type(value) is int or (type(value) is float and (annotation is float or value % 1 == 0)):
            return annotation(value)
    elif annotation in (bool, type(None)):
        if type(value) is annotation:
            return value
    else:
        return value  # Any other type is for its receiver to check.
    raise TypeError


def _describe(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(dict.fromkeys(_describe(option) for option in arguments))
    if origin is Literal:
        return "one of " + ", ".join(map(str, arguments))
    if origin in (list, abc.Sequence):
        return f"a list in which each is {_describe(arguments[0])}"
    if annotation is Path or origin is os.PathLike:
        return "a path"
    return "null" if annotation is type(None) else _NAMES.get(annotation, "a set of keys")
