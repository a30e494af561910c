"""Resolving a config, while noting which of its values came from environment variables.

A resolved config holds the real values. Under `REFERENCES` it also lists what to save in place of
each one that read a variable: an interpolation that needs nothing but the environment.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from omegaconf import AnyNode, Container, DictConfig, OmegaConf, grammar_parser
from omegaconf._utils import split_key
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from rbtool.config.overrides import escaped, spelled
from rbtool.data.references import READS_A_VARIABLE, Place, Reference, key_at, variables_in
from rbtool.errors import InputError

REFERENCES = "_references_"
_SHORTEST_SECRET = 4  # Hiding every "1" would only garble a message.
_GRAMMAR: Any = grammar_parser.OmegaConfGrammarParser  # type: ignore[attr-defined]


class Source(NamedTuple):
    reference: Reference
    value: Any


def resolved(config: DictConfig) -> dict[str, Any]:
    values = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    values = cast(dict[str, Any], values)
    values.pop(REFERENCES, None)
    sources = dict(_sources(config, ()))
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
    try:
        holder = OmegaConf.create({"value": reference})
        return cast(dict[str, Any], OmegaConf.to_container(holder, resolve=True))["value"]
    except OmegaConfBaseException as error:
        if unset := [name for name in variables_in(reference) if name not in os.environ]:
            raise InputError(describe_unset(key, unset[0])) from None
        raise InputError(f"Bad value for '{key}': {str(error).splitlines()[0]}.") from error


def describe_unset(key: str, variable: str) -> str:
    return f"{key} comes from the environment variable {variable}, which is not set. Set it."


def concealed(text: str, config: Mapping[str, Any]) -> str:
    """Text that is safe to save, such as an error's, with references for the variables' values."""
    references = (source.reference for source in sources_of(config).values())
    return without_values(text, [name for one in references for name in variables_in(one)])


def without_values(text: str, variables: Sequence[str]) -> str:
    secrets = {os.environ.get(name, ""): f"{READS_A_VARIABLE}{name}}}" for name in variables}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in (secret, repr(secret)[1:-1]):
                text = text.replace(spelling, secrets[secret])
    return text


def _sources(node: Any, place: Place) -> Iterator[tuple[Place, Source]]:
    for key in node if isinstance(node, DictConfig) else range(len(node)):
        here = (*place, key)
        with watching() as variables:
            value = node[key]
        if variables:
            text = _standalone(node._get_node(key)._value(), node, here)
            yield here, Source(Reference(text), _plain(value))
        elif isinstance(value, Container):
            yield from _sources(value, here)
        elif isinstance(value, str) and READS_A_VARIABLE in value:  # It only looks like one.
            yield here, Source(Reference(escaped(value)), value)


def _standalone(text: str, parent: Container, place: Place) -> str:
    """Rewrite an interpolated string so that it depends on the environment alone."""

    def rewrite(tree: Any, is_argument: bool) -> str:
        written, position = "", tree.start.start
        for inner in _interpolations(tree):
            written += text[position : inner.start.start] + rewrite_one(inner, is_argument)
            position = inner.stop.stop + 1
        return written + text[position : tree.stop.stop + 1]

    def rewrite_one(tree: Any, is_argument: bool) -> str:
        own = text[tree.start.start : tree.stop.stop + 1]
        with watching() as variables:
            value = _evaluated(own, parent)
        if not variables:
            is_whole = is_argument and _is_whole_argument(tree)
            return spelled(_plain(value)) if is_whole else escaped(str(value))
        call = tree.interpolationResolver()
        name = call and call.resolverName().getText()
        if name == "oc.env" and (variable := _first_argument(call, parent)) in os.environ:
            # Without its default, which would stand in unnoticed once the variable is unset.
            return f"{READS_A_VARIABLE}{variable}}}"
        if call is None or name == "oc.select":
            key = _first_argument(call, parent) if call else _interpolated(own[2:-1], parent)
            if (target := _node_at(key.strip(), parent)) is not None:
                inlined = _standalone(target._value(), target._get_parent(), place)
                needs_quotes = is_argument and _is_whole_argument(tree) and not _is_one(inlined)
                return f"'{inlined}'" if needs_quotes else inlined
        elif READS_A_VARIABLE in (written := rewrite(call, is_argument=True)):
            return written
        raise InputError(
            f"{key_at(place)} reads the environment variable {variables[0]} through {own}, which "
            f"cannot be saved. Write {READS_A_VARIABLE}{variables[0]}}} in its place."
        )

    return rewrite(grammar_parser.parse(text).text(), is_argument=False)


def _interpolations(tree: Any) -> Iterator[Any]:
    """The outermost interpolations inside a part of OmegaConf's parse tree."""
    for child in getattr(tree, "children", None) or ():
        if isinstance(child, _GRAMMAR.InterpolationContext):
            yield child
        else:
            yield from _interpolations(child)


def _is_whole_argument(interpolation: Any) -> bool:
    around = interpolation.parentCtx
    return isinstance(around, _GRAMMAR.PrimitiveContext) and around.getChildCount() == 1


def _is_one(text: str) -> bool:
    return bool(grammar_parser.parse(text).text().getChildCount() == 1)


def _first_argument(call: Any, parent: Container) -> str:
    return _interpolated(call.sequence().element(0).getText().strip("'\""), parent)


def _interpolated(text: str, parent: Container) -> str:
    return str(_evaluated(text, parent))


def _evaluated(text: str, parent: Container) -> Any:
    node = AnyNode(text, key="_", parent=parent)._dereference_node()
    return node if isinstance(node, Container) else node._value()


def _node_at(key: str, parent: Container) -> Any:
    """The unresolved interpolation that a key names, or None if it names something else."""
    node: Any
    node, key = parent._resolve_key_and_root(key)
    for part in split_key(key):
        with watching() as variables:
            node = node and node._dereference_node()
        if variables or not isinstance(node, Container):
            return None
        node = node._get_node(part if isinstance(node, DictConfig) else int(part), False)
    return node if node is not None and node._is_interpolation() else None


def _plain(value: Any) -> Any:
    return OmegaConf.to_container(value, resolve=True) if isinstance(value, Container) else value


@contextmanager
def watching() -> Iterator[list[str]]:
    """Collect the names of the variables that OmegaConf reads. An unset one gives nothing away."""
    names: list[str] = []
    resolver: Any = BaseContainer._resolvers["oc.env"]

    def watched(config: Any, parent: Any, node: Any, arguments: Any, spellings: Any) -> Any:
        names.extend(name for name in arguments[:1] if name in os.environ)
        return resolver(config, parent, node, arguments, spellings)

    BaseContainer._resolvers["oc.env"] = watched
    try:
        yield names
    finally:
        BaseContainer._resolvers["oc.env"] = resolver
