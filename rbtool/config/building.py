"""Building the object that a config node names with `_target_`."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from rbtool.config.checking import checked_arguments, parameters_of
from rbtool.config.defaults import built_in_options
from rbtool.errors import InputError, one_line


class Blueprint:
    """A node that has been checked, and can be built once the job has what it supplies."""

    def __init__(self, group: str, node: Mapping[str, Any], supplied: Collection[str] = ()) -> None:
        self.group = group
        self.target = _locate(node.get("_target_"), f"{group}._target_")
        self._parameters, open_ended = parameters_of(self.target)
        given = {name: value for name, value in node.items() if name != "_target_"}
        if not (open_ended or node["_target_"].startswith("rbtool.")):
            # Setting `_target_` alone leaves the defaults of a built-in option behind.
            leftovers = [
                pair for pair in _built_in_defaults(group) if pair[0] not in self._parameters
            ]
            given = {name: value for name, value in given.items() if (name, value) not in leftovers}
        self.arguments = checked_arguments(self.target, given, group, supplied)

    def takes(self, name: str) -> bool:
        return name in self._parameters

    def build(self, *positional: Any, **offered: Any) -> Any:
        """Call the target with the node's values, and those of `offered` that it takes."""
        arguments = {
            name: build_nested(value, f"{self.group}.{name}")
            for name, value in self.arguments.items()
        }
        arguments |= {name: value for name, value in offered.items() if self.takes(name)}
        try:
            return self.target(*positional, **arguments)
        except InputError as error:
            if str(error).partition(" ")[0] in self.arguments:
                raise InputError(f"{self.group}.{error}") from error
            raise


def allow_import_from_here(name: str) -> None:
    """Let a module in the working folder be found, as it would be by `python` itself."""
    module, here = name.partition(".")[0], Path.cwd()
    is_here = (here / f"{module}.py").is_file() or (here / module).is_dir()
    if module.isidentifier() and is_here and find_spec(module) is None:
        sys.path.append(str(here))


def _built_in_defaults(group: str) -> list[tuple[str, Any]]:
    return [pair for option in built_in_options(group).values() for pair in option.items()]


def _locate(name: Any, path: str) -> Callable[..., Any]:
    if not isinstance(name, str) or "." not in name.strip("."):
        raise InputError(f"{path} must name a class, as package.module.Class, not {name!r}.")
    allow_import_from_here(name)
    try:
        target = get_object(name)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{path}={name} cannot be imported: {one_line(error.__cause__ or error)}. "
            "Check the name, and that its module is installed or on PYTHONPATH."
        ) from error
    if not callable(target):
        raise InputError(f"{path}={name} is not a class or a function. Name one.")
    return target


def build_nested(value: Any, path: str) -> Any:
    """A config value, with each `_target_` in it built."""
    if isinstance(value, list):
        return [build_nested(item, f"{path}.{number}") for number, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if "_target_" not in value:
        return {name: build_nested(item, f"{path}.{name}") for name, item in value.items()}
    if not value.get("_partial_") and "_args_" not in value:
        return Blueprint(path, value).build()
    _locate(value["_target_"], f"{path}._target_")
    try:
        return instantiate(value, _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot build {path}: {one_line(error.__cause__ or error)}.") from error
