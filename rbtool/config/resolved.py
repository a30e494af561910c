"""A resolved config: the real values that a job uses, and what may be saved of them.

A value that came from an environment variable may be a secret, so no file ever gets it. Files get
a reference in its place: an interpolation that needs nothing but the environment, such as
`user:${oc.env:TOKEN}`. `ResolvedConfig` comes first, then the reading and hiding of variables, and
last the tracing that finds each value's reference.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rbtool.config.groups import CLASS_GROUPS
from rbtool.config.overrides import escaped, key_of, to_omegaconf
from rbtool.config.targets import with_class_defaults
from rbtool.data.given import Given
from rbtool.data.metadata import READS_A_VARIABLE, Place, key_at, leaves, replaced, variables_in
from rbtool.data.values import Reference
from rbtool.errors import InputError

_SHORTEST_SECRET = 4  # Hiding every "1" would only garble a message.
_variables_read: set[str] = set()
"""Every variable that this process has read, for a config or for a trusted file."""

_OPENING = r"(?<!\\)(?P<before>(?:\\\\)*)\$\{\s*"  # A "${" that no backslash escapes.
_JOB_FACT = r"now:[^${}]*|hydra:(?:job\.num|runtime\.cwd|runtime\.choices\.\w+)"
_KEY_OR_JOB_FACT = re.compile(rf"{_OPENING}(?:(?P<key>[^${{}}:\s]+)|{_JOB_FACT})\s*\}}")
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


class FromVariable(NamedTuple):
    """A value that an environment variable gave, and the reference to save in its place."""

    reference: Reference
    value: Any


@dataclass(frozen=True, repr=False)
class ResolvedConfig:
    """A config's plain values, before their types are checked, and where they came from."""

    values: dict[str, Any]
    variables: dict[Place, FromVariable]
    overrides: Sequence[str] = ()

    @classmethod
    def of(cls, config: DictConfig, overrides: Sequence[str] = ()) -> Self:
        """Resolve a config, or refuse it if a variable's value could not be kept out of files."""
        values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        variables = dict(_trace_variables(config, values))
        for place in variables:
            is_wrapper = place[:2] == ("env", "wrappers") and len(place) <= 3
            if is_wrapper or place in (("env",), ("env", "kwargs")):
                raise InputError(
                    f"All of {key_at(place)} comes from an environment variable, so its keys could "
                    "not be recorded. Give the keys one by one, as in KEY=${oc.env:NAME}."
                )
        return cls(values, variables, overrides)

    @property
    def given(self) -> set[str]:
        """The dotted keys that the user has set, by an override or by an environment variable."""
        return {*map(key_of, self.overrides), *map(key_at, self.variables)}

    def with_keys(self, changes: Mapping[str, Any]) -> Self:
        """Return a copy in which some dotted keys have other values."""
        values = replaced(self.values, {})
        for key, value in changes.items():
            *sections, name = key.split(".")
            reduce(getitem, sections, values)[name] = value
        return replace(self, values=values)

    def with_objects(self, objects: Mapping[str, Given]) -> Self:
        """Return a copy in which the names that Hydra was given carry their objects again."""
        named = {
            place: objects[key_at(place)]
            for place, name in leaves(self.values)
            if isinstance(name, str) and objects.get(key_at(place)) == name
        }
        return replace(self, values=replaced(self.values, named))

    def to_save(self, out: Path) -> dict[str, Any]:
        """Return the config that repeats the job, with references in place of variables' values.

        `overwrite` and `append` are turned off, so that running it again leaves `out` alone.
        `inherit` is too, since the config now holds what it inherited.
        """
        saved: dict[str, Any] = self.values | {"out": str(out)}
        saved |= {one: with_class_defaults(one, saved[one]) for one in CLASS_GROUPS if one in saved}
        names = {place: str(one) for place, one in leaves(saved) if isinstance(one, Given)}
        saved = replaced(saved, names | self._references_for(saved))
        return saved | {key: False for key in ("overwrite", "append", "inherit") if key in saved}

    def _references_for(self, saved: Mapping[str, Any]) -> dict[Place, str]:
        """Return each variable's reference, adjusted where the job has since changed its value."""
        references: dict[Place, str] = {at: one.reference for at, one in self.variables.items()}
        for place, value in leaves(saved):
            variable = self.variables.get(place)
            if variable is None or value == variable.value:
                continue
            if place == ("seed",):  # Appending uses a derived seed, which is saved instead.
                del references[place]
            elif place[0] in ("out", "data", "init_from"):
                # The job has made the path absolute, or added a sweep's job number.
                before, found, after = str(value).rpartition(str(Path(str(variable.value))))
                if found:
                    text = escaped(before) + variable.reference + escaped(after)
                    references[place] = Reference(text)
        if (schema := self.variables.get(("schema",))) and isinstance(schema.value, str):
            del references["schema",]  # The run keeps the file's content, and not its path.
        return references


def to_yaml(saved: Mapping[str, Any]) -> str:
    """Write a config from `to_save` as a file's text that composes to the same values."""
    return OmegaConf.to_yaml(to_omegaconf(saved))


def read_reference(reference: str, key: str) -> Any:
    """Return the value of a saved reference. Call this only for a file that the user trusts."""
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


def concealed(text: str, also: Iterable[str] = ()) -> str:
    """Make text such as an error safe to save, by replacing variables' values with references.

    Args:
        also: The names of variables to conceal besides those that rbtool knows it has read.
    """
    names = {*_variables_read, *also}
    secrets = {os.environ.get(name, ""): f"{READS_A_VARIABLE}{name}}}" for name in sorted(names)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in (secret, repr(secret)[1:-1]):
                text = text.replace(spelling, secrets[secret])
    return text


def _trace_variables(
    config: DictConfig, values: Mapping[str, Any]
) -> Iterator[tuple[Place, FromVariable]]:
    """Yield the place and the reference of each value that an environment variable gave."""
    unresolved = cast(dict[str, Any], OmegaConf.to_container(config))
    inlined = _inlined(unresolved, (), unresolved, config)
    for place, text in leaves(inlined):
        if not isinstance(text, str):
            continue
        text = _VARIABLE.sub(_without_unused_default, text)
        if _COMPUTED_NAME.search(text) or (_READS_KEYS.search(text) and _has_variables(inlined)):
            raise _untraceable(place)
        value = reduce(getitem, place, values)
        if any(name in os.environ for name in variables_in(text)):
            if repr(read_reference(text, key_at(place))) != repr(value):
                raise _untraceable(place)
            yield place, FromVariable(Reference(text), value)
        elif isinstance(value, str) and READS_A_VARIABLE in value:  # This is literal text.
            yield place, FromVariable(Reference(escaped(value)), value)


def _has_variables(unresolved: Any) -> bool:
    """Return whether a config, or Hydra's own settings for it, read any environment variable."""
    hydra: Any = HydraConfig.get() if HydraConfig.initialized() else None
    return "oc.env" in f"{unresolved}{hydra}" or bool(hydra and hydra.job.env_copy)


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
    """Replace each `${key}` in an unresolved value with the unresolved value of that key.

    Facts of the job, such as `${now:...}`, are replaced with their values.
    """

    def inline(match: re.Match[str]) -> str:
        if match["key"]:
            return match["before"] + str(_value_of(match["key"], place, root, config))
        holder = OmegaConf.create({"value": match[0]})
        OmegaConf.copy_cache(config, holder)  # This makes ${now:...} give the same time again.
        return escaped(str(holder.value))

    if not isinstance(value, str):
        inner = (leaf for leaf in leaves(value) if isinstance(leaf[1], str))
        texts = {at: _inlined(text, (*place, *at), root, config) for at, text in inner}
        return replaced(value, texts)
    if (whole := _KEY_OR_JOB_FACT.fullmatch(value)) and whole["key"] and not whole["before"]:
        return _value_of(whole["key"], place, root, config)
    text = _KEY_OR_JOB_FACT.sub(inline, value)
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
