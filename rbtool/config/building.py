"""Building the object that a config node names with `_target_`."""

import sys
from collections.abc import Callable, Collection, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from rbtool.config.checking import as_config_value, checked_arguments, parameters_of
from rbtool.config.defaults import built_in_options, option_of
from rbtool.config.overrides import as_written
from rbtool.data.metadata import leaves
from rbtool.errors import InputError, one_line

_SUPPLIED = {
    "agent": ("task",),
    "storage": ("device",),
    "logger": ("folder", "start"),
    "policy": ("observation_space", "action_space"),
    "collector": (
        *("create_env_fn", "create_env_kwargs", "num_envs", "transform", "policy", "replay_buffer"),
        *("device", "policy_device", "env_device", "storing_device", "seed"),
    ),
}
"""The arguments that a job gives each group's class, and that a config therefore cannot."""


class Blueprint:
    """A node that has been checked, and can be built once the job has what it supplies."""

    def __init__(self, group: str, node: Mapping[str, Any], supplied: Collection[str] = ()) -> None:
        self.group = group
        self.target = locate(node.get("_target_"), f"{group}._target_")
        self._parameters, _ = parameters_of(self.target)
        given = {name: value for name, value in node.items() if name != "_target_"}
        supplied = (*supplied, *_SUPPLIED.get(group, ()))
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
        except TypeError as error:
            forwarded = {name for name, one in self._parameters.items() if one.is_forwarded}
            if forwarded.isdisjoint(self.arguments):
                raise
            raise InputError(
                f"Cannot build the {self.group}: {one_line(error)}. If its class sets an option "
                "itself, leave that key out, and with init_from pass inherit=false."
            ) from error


def with_class_defaults(group: str, node: Mapping[str, Any]) -> dict[str, Any]:
    """Add the defaults that a user's class declares, where they are safe to record."""
    if option_of(group, node.get("_target_")):
        return dict(node)
    parameters, _ = parameters_of(locate(node.get("_target_"), f"{group}._target_"))
    return dict(node) | {
        name: as_config_value(one.default)
        for name, one in parameters.items()
        if is_safe_to_record(one.default)
        and not (one.is_forwarded or name in node or name in _SUPPLIED.get(group, ()))
    }


def is_safe_to_record(value: Any) -> bool:
    """Whether a value from a user's class holds only numbers, flags and None.

    Text is never recorded, since the class may have built it from an environment variable.
    """
    members = (member for _, member in leaves(as_config_value(value)))
    return all(member is None or type(member) in (bool, int, float) for member in members)


def base_option(group: str, name: str) -> str | None:
    """The built-in option whose class is the nearest base of the class with this name."""
    options = built_in_options(group).items()
    classes = {get_object(one["_target_"]): option for option, one in options}
    bases = getattr(locate(name, f"{group}._target_"), "__mro__", ())
    return next((classes[base] for base in bases if base in classes), None)


def allow_import_from_here(name: str) -> None:
    """Let a module in the working folder be found, as it would be by `python` itself."""
    module, here = name.partition(".")[0], Path.cwd()
    is_here = (here / f"{module}.py").is_file() or (here / module).is_dir()
    if module.isidentifier() and is_here and find_spec(module) is None:
        sys.path.append(str(here))


def locate(name: Any, path: str) -> Callable[..., Any]:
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
    locate(value["_target_"], f"{path}._target_")
    try:
        return instantiate(as_written(value), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot build {path}: {one_line(error.__cause__ or error)}.") from error
