"""Writing and reading Hydra's overrides."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rbtool.config.groups import CLASS_GROUPS
from rbtool.data.metadata import leaves, replaced
from rbtool.data.values import Reference
from rbtool.errors import InputError

_PATH_KEYS = r"out|data|schema|init_from|storage\.scratch_dir|policy\.path"
_OPEN_KEYS = (
    r"env\.kwargs[.=]|collector\.(exploration|postproc)\.|(buffer|collector)\.remote_configs[.=]"
)
# Hydra's grammar takes an interpolation inside another only in quotes.
_NESTED = re.compile(r"(?<=[=,:\[])\$\{[\w.]+:\$\{[^{}]*\}\}(?=[,\]}]|$)")


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def values_given(overrides: Iterable[str], key: str) -> list[Any]:
    """What the last override of a key sets it to: no value, one, or a sweep's several."""
    for override in reversed([one for one in overrides if key_of(one) == key]):
        try:
            parsed = OverridesParser.create().parse_override(as_meant(override))
        except HydraException:
            break  # Composing will explain it.
        if not parsed.is_sweep_override():
            return [parsed.value()]
        if parsed.is_discrete_sweep():
            return [getattr(one, "text", one) for one in parsed.sweep_iterator()]
    return []


def spelled(value: Any) -> str:
    """A Python value as an override's."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, Real):
        return str(int(value)) if isinstance(value, Integral) else repr(float(value))
    if isinstance(value, Reference):
        return QuotedString(str(value), Quote.single).with_quotes()
    if isinstance(value, str | os.PathLike):
        return QuotedString(escaped(os.fspath(value)), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{spelled(one)}" for name, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(spelled, value)) + "]"
    raise InputError(
        f"A config holds only plain values, not {value!r}. Name a class with its _target_."
    )


def escaped(text: str) -> str:
    """So that OmegaConf takes none of it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def as_written(config: Any) -> Any:
    """Escape a config's text for OmegaConf, so that only each `Reference` is interpolated."""
    texts = ((place, text) for place, text in leaves(config) if isinstance(text, str))
    return replaced(
        config,
        {at: str(text) if isinstance(text, Reference) else escaped(text) for at, text in texts},
    )


def as_read(config: Any) -> Any:
    """The reverse of `as_written`. Each interpolation stays unresolved, as a `Reference`."""

    def read(text: str) -> str:
        if re.search(r"(?<!\\)(\\\\)*\$\{", text):
            return Reference(text)
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)

    texts = ((place, text) for place, text in leaves(config) if isinstance(text, str))
    return replaced(config, {place: read(text) for place, text in texts})


def as_meant(override: str) -> str:
    """Free-form keys need no plus, and a path is text even where it looks like a number."""
    if "=" not in override and not override.startswith("~"):
        raise InputError(f"'{override}' is not an override. Write KEY=VALUE; see --help.")
    if path := re.fullmatch(rf"({_PATH_KEYS})=(?!null$)([\w.+-]+|~[\w/.+-]*)", override):
        return f"{path[1]}={spelled(path[2])}"
    if not {"'", '"'} & set(override):
        override = _NESTED.sub(r"'\g<0>'", override)
    return f"++{override}" if re.match(_OPEN_KEYS, override) else override


def all_as_meant(overrides: Sequence[str], has_own_files: bool = False) -> Iterator[str]:
    """Rewrite overrides so that a class's argument can be set with or without a plus.

    Args:
        has_own_files: Whether config files of the user's take part, which may name any class.
    """
    keys = set(map(key_of, overrides))
    for override in overrides:
        group, dot, _ = key_of(override).partition(".")
        if dot and group in CLASS_GROUPS and not override.startswith(("~", "++")):
            may_be_own = has_own_files or f"{group}._target_" in keys
            is_known = key_of(override) == f"{group}._target_"
            if override.startswith("+") or (may_be_own and not is_known):
                override = "++" + as_meant(override.removeprefix("+")).removeprefix("++")
        if override.lstrip("+").startswith("collector.remote_configs=["):
            yield "++collector.remote_configs=null"  # Hydra cannot put a list in a dict's place.
        yield as_meant(override)
