"""References such as `${oc.env:KEY}`, which are saved in place of what the environment gave."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Place: TypeAlias = tuple[Any, ...]
"""The keys and list positions that lead to a value in a config."""

READS_A_VARIABLE = "${oc.env:"


class Reference(str):
    """The text of an interpolation, as opposed to text that only looks like one."""


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield each value inside nested dicts and lists, with its place."""
    if not isinstance(value, Mapping | list | tuple):
        yield place, value
        return
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from leaves(inner, (*place, key))


def replaced(value: Any, replacements: Mapping[Place, Any], place: Place = ()) -> Any:
    """Copy nested dicts and lists, with other values at some places."""
    if place in replacements:
        return replacements[place]
    if isinstance(value, Mapping):
        return {key: replaced(inner, replacements, (*place, key)) for key, inner in value.items()}
    if type(value) in (list, tuple):
        members = (replaced(inner, replacements, (*place, at)) for at, inner in enumerate(value))
        return type(value)(members)
    return value


def key_at(place: Place) -> str:
    """The place as an override would name it, such as `env.wrappers.0.token`."""
    return ".".join(map(str, place))


def variables_in(reference: str) -> list[str]:
    return re.findall(r"\$\{oc\.env:['\"]?([^'\",}]+)", reference)
