"""Hydra's overrides, such as `train.steps=100`: reading them, writing them and easing their rules.

OmegaConf takes any `${` in a value for an interpolation. Inside rbtool only a `Reference` is one,
and all other text is literal, so text is escaped on its way to OmegaConf and unescaped from it.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from rbtool.config.groups import CLASS_GROUPS
from rbtool.data.metadata import leaves, replaced
from rbtool.data.values import Reference
from rbtool.errors import InputError
from rbtool.wording import as_typed

_PATH_KEYS = r"out|data|schema|init_from|storage\.scratch_dir|policy\.path"
_FREE_FORM_KEYS = (
    r"env\.kwargs[.=]|collector\.(exploration|postproc)\.|(buffer|collector)\.remote_configs[.=]"
)
_NESTED_INTERPOLATION = re.compile(r"(?<=[=,:\[])\$\{[\w.]+:\$\{[^{}]*\}\}(?=[,\]}]|$)")


def key_of(override: str) -> str:
    """Return the key that an override sets, adds or deletes."""
    return override.partition("=")[0].lstrip("+~")


def values_given(overrides: Iterable[str], key: str) -> list[Any]:
    """Return what the last override of a key sets it to: no value, one, or a sweep's several."""
    for override in reversed([one for one in overrides if key_of(one) == key]):
        try:
            parsed = OverridesParser.create().parse_override(_eased(override))
        except HydraException:
            break  # Composing the config will explain what is wrong.
        if not parsed.is_sweep_override():
            return [parsed.value()]
        if parsed.is_discrete_sweep():
            return [getattr(one, "text", one) for one in parsed.sweep_iterator()]
    return []


def spelled(value: Any) -> str:
    """Write a Python value as it would stand to the right of an override's `=`."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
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


def for_hydra(overrides: Sequence[str], has_own_files: bool) -> Iterator[str]:
    """Rewrite a user's overrides so that Hydra takes them as they were meant.

    Hydra wants a plus before a new key, and refuses one before a known key. Users cannot know
    which of a class's arguments the config has, so those are accepted both ways.

    Args:
        has_own_files: Whether config files of the user's take part, which may name any class.
    """
    keys = set(map(key_of, overrides))
    for override in overrides:
        group, _, argument = key_of(override).partition(".")
        if argument and group in CLASS_GROUPS and not override.startswith(("~", "++")):
            may_be_own_class = has_own_files or f"{group}._target_" in keys
            if override.startswith("+") or (may_be_own_class and argument != "_target_"):
                override = "++" + _eased(override.removeprefix("+")).removeprefix("++")
        if override.lstrip("+").startswith("collector.remote_configs=["):
            yield "++collector.remote_configs=null"  # Hydra cannot put a list in a dict's place.
        yield _eased(override)


def _eased(override: str) -> str:
    """Add the quotes and pluses that Hydra's grammar needs, and that users would leave out."""
    if "=" not in override and not override.startswith("~"):
        guide = as_typed("--help", "docs/configuration.md")
        raise InputError(f"'{override}' is not an override. Write KEY=VALUE; see {guide}.")
    # A path is text, even where it looks like a number or begins with a tilde.
    if path := re.fullmatch(rf"({_PATH_KEYS})=(?!null$)([\w.+-]+|~[\w/.+-]*)", override):
        return f"{path[1]}={spelled(path[2])}"
    if not {"'", '"'} & set(override):
        override = _NESTED_INTERPOLATION.sub(r"'\g<0>'", override)
    return f"++{override}" if re.match(_FREE_FORM_KEYS, override) else override


def escaped(text: str) -> str:
    """Escape text so that OmegaConf takes none of it for an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def to_omegaconf(config: Any) -> Any:
    """Escape all of a config's text, so that only each `Reference` is interpolated."""
    return replace_text(config, lambda one: str(one) if type(one) is Reference else escaped(one))


def from_omegaconf(config: Any) -> Any:
    """Undo `to_omegaconf`. Each interpolation stays unresolved, as a `Reference`."""

    def unescaped(text: str) -> str:
        if re.search(r"(?<!\\)(\\\\)*\$\{", text):
            return Reference(text)
        return re.sub(r"(\\*)\1\\\$\{", r"\1${", text)

    return replace_text(config, unescaped)


def replace_text(config: Any, change: Callable[[str], str]) -> Any:
    """Copy nested dicts and lists, with `change` applied to each text in them."""
    texts = {place: change(text) for place, text in leaves(config) if isinstance(text, str)}
    return replaced(config, texts)
