"""Resolving a config, while noting which of its values came from environment variables.

A resolved config holds the real values. Under `REFERENCES` it also lists what to save in place of
each one that read a variable: an interpolation that needs nothing but the environment.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rbtool.config.overrides import escaped
from rbtool.data.metadata import READS_A_VARIABLE, Place, key_at, leaves, replaced, variables_in
from rbtool.data.values import Reference
from rbtool.errors import InputError

REFERENCES = "_references_"
_SHORTEST_SECRET = 4  # Hiding every "1" would only garble a message.
_variables_read: set[str] = set()
"""Every variable that this process has read, for a config or for a trusted file."""

_OPENING = r"(?<!\\)(?P<before>(?:\\\\)*)\$\{\s*"  # A "${" that no backslash escapes.
_JOB_FACT = r"now:[^${}]*|hydra:(?:job\.num|runtime\.cwd|runtime\.choices\.\w+)"
_INLINED = re.compile(rf"{_OPENING}(?:(?P<key>[^${{}}:\s]+)|{_JOB_FACT})\s*\}}")
_VARIABLE = re.compile(
    rf"{_OPENING}oc\.env\s*:\s*['\"]?(?P<name>[\w.-]+)['\"]?\s*(?=[,}}])"
    r"(?P<default>,(?:[^{}]|\{[^{}]*\})*(?=\}))?"
)
# A key, a resolver or a variable whose name is computed could be anything.
_COMPUTED_NAME = re.compile(rf"{_OPENING}(?!\s|(?!oc\.env\b)[\w.-]+\s*:|oc\.env:[\w.-]+[,}}])")
# These resolvers read other keys, and so does oc.decode when its text holds an interpolation.
_READS_KEYS = re.compile(
    rf"{_OPENING}(oc\.(select|dict|deprecated)|hydra\s*:|oc\.(decode|create).*\\\$\{{)", re.DOTALL
)


class Source(NamedTuple):
    reference: Reference
    value: Any


def resolved(config: DictConfig) -> dict[str, Any]:
    """Resolve a config. Refuse it if a variable's value could not be kept out of saved files."""
    values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    values = cast(dict[str, Any], values)
    sources = dict(_sources(config, values))
    values.pop(REFERENCES, None)
    for place in sources:
        is_wrapper = place[:2] == ("env", "wrappers") and len(place) <= 3
        if is_wrapper or place in (("env",), ("env", "kwargs")):
            raise InputError(
                f"All of {key_at(place)} comes from an environment variable, so its keys could not "
                "be recorded. Give the keys one by one, as in KEY=${oc.env:NAME}."
            )
    return values | {REFERENCES: sources} if sources else values


def sources_of(config: Mapping[str, Any]) -> dict[Place, Source]:
    return dict(config.get(REFERENCES, {}))


def read(reference: str, key: str) -> Any:
    """The value of a saved reference. Call this only for a file that the user trusts."""
    _variables_read.update(variables_in(reference))
    try:
        holder = OmegaConf.create({"value": reference})
        return cast(dict[str, Any], OmegaConf.to_container(holder, resolve=True))["value"]
    except OmegaConfBaseException as error:
        if unset := [name for name in variables_in(reference) if name not in os.environ]:
            raise InputError(describe_unset(key, unset[0])) from None
        raise InputError(f"Bad value for '{key}': {str(error).splitlines()[0]}.") from error


def describe_unset(key: str, variable: str) -> str:
    return f"{key} comes from the environment variable {variable}, which is not set. Set it."


def concealed(text: str) -> str:
    """Make text such as an error safe to save, by replacing variables' values with references."""
    return without_values(text, _variables_read)


def without_values(text: str, variables: Iterable[str]) -> str:
    secrets = {os.environ.get(name, ""): f"{READS_A_VARIABLE}{name}}}" for name in variables}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in (secret, repr(secret)[1:-1]):
                text = text.replace(spelling, secrets[secret])
    return text


def _sources(config: DictConfig, values: Mapping[str, Any]) -> Iterator[tuple[Place, Source]]:
    """Yield the place and the reference of each value that an environment variable gave."""
    raw = cast(dict[str, Any], OmegaConf.to_container(config))
    inlined = _inlined(raw, (), raw, config)
    hydra: Any = HydraConfig.get() if HydraConfig.initialized() else None
    has_variables = "oc.env" in f"{inlined}{hydra}" or bool(hydra and hydra.job.env_copy)
    for place, text in leaves(inlined):
        if not isinstance(text, str):
            continue
        text = _VARIABLE.sub(_without_unused_default, text)
        if _COMPUTED_NAME.search(text) or (has_variables and _READS_KEYS.search(text)):
            raise _untraceable(place)
        value = reduce(getitem, place, values)
        if any(name in os.environ for name in variables_in(text)):
            if repr(read(text, key_at(place))) != repr(value):
                raise _untraceable(place)
            yield place, Source(Reference(text), value)
        elif isinstance(value, str) and READS_A_VARIABLE in value:  # This is literal text.
            yield place, Source(Reference(escaped(value)), value)


def _without_unused_default(match: re.Match[str]) -> str:
    """Drop the default of a variable that is set, or it would stand in unnoticed later on."""
    default = "" if match["name"] in os.environ else match["default"] or ""
    default = _VARIABLE.sub(_without_unused_default, default)
    return f"{match['before']}{READS_A_VARIABLE}{match['name']}{default}"


def _untraceable(place: Place) -> InputError:
    return InputError(
        f"{key_at(place)} may read an environment variable in a way that cannot be saved. Write "
        "its value with plain ${KEY}, ${oc.env:NAME} or ${oc.decode:${oc.env:NAME}}."
    )


def _inlined(value: Any, place: Place, root: Mapping[str, Any], config: DictConfig) -> Any:
    """Replace each `${key}` in an unresolved value with the unresolved value of that key."""

    def inline(match: re.Match[str]) -> str:
        if match["key"]:
            return match["before"] + str(_value_of(match["key"], place, root, config))
        holder = OmegaConf.create({"value": match[0]})
        OmegaConf.copy_cache(config, holder)  # So that ${now:...} gives the same time again.
        return escaped(str(holder.value))

    if not isinstance(value, str):
        inner = (leaf for leaf in leaves(value) if isinstance(leaf[1], str))
        texts = {at: _inlined(text, (*place, *at), root, config) for at, text in inner}
        return replaced(value, texts)
    if (whole := _INLINED.fullmatch(value)) and whole["key"] and not whole["before"]:
        return _value_of(whole["key"], place, root, config)
    text = _INLINED.sub(inline, value)
    return text if text == value else _inlined(text, place, root, config)


def _value_of(key: str, origin: Place, root: Mapping[str, Any], config: DictConfig) -> Any:
    """Look up a key, which may be relative to `origin`, and return its value inlined."""
    dots = len(key) - len(key.lstrip("."))
    node: Any = root
    place: Place = ()
    for name in (*(origin[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", key)):
        node = _inlined(node, place, root, config) if isinstance(node, str) else node
        if not isinstance(node, dict | list):
            break  # A resolver makes this container, so its call stands for all that is inside.
        members = node.items() if isinstance(node, dict) else enumerate(node)
        node, place = {str(at): one for at, one in members}.get(str(name)), (*place, name)
    return _inlined(node, place, root, config)
