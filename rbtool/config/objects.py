"""Python's arguments as overrides, with the objects among them.

Hydra takes only text. So each object is written as its `Given` name, in the `_target_` or the
`env.id` where a config would name it, and the composed config gets the objects back by their keys.
"""

import copy
import inspect
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from rbtool.buffers.parts import StorageListener
from rbtool.buffers.samplers.base import Sampler
from rbtool.buffers.writers.base import Writer
from rbtool.config.groups import CLASS_GROUPS, group_options, option_of
from rbtool.config.overrides import key_of, spelled
from rbtool.config.targets import Node, Ready, as_config_value
from rbtool.data.given import Given, stand_in
from rbtool.data.metadata import READS_A_VARIABLE, key_at, leaves
from rbtool.data.values import Reference
from rbtool.envs.given_envs import as_env_id
from rbtool.errors import InputError, one_line
from rbtool.options import wrong_value
from rbtool.training.loggers import Logger

Overrides: TypeAlias = str | Sequence[str] | Mapping[str, Any]

_TAKE_OBJECTS = (
    *(f"{group}." for group in CLASS_GROUPS),
    *("buffer.transforms.", "buffer.write_transforms.", "env.transforms."),
)
_INSTANCES: dict[str, type] = {"sampler": Sampler, "writer": Writer, "logger": Logger}
"""The groups that take a finished object as well as a class. `policy` takes any callable."""


@dataclass(frozen=True)
class Arguments:
    """Overrides as the command line would have them, and by its key each object that they name."""

    overrides: list[str]
    objects: dict[str, Given]

    @classmethod
    def of(cls, command: str, given: Sequence[Overrides]) -> "Arguments":
        """Read text, dicts and lists of those."""
        groups, arguments = group_options(command), cls([], {})
        for one in _flattened(given):
            if isinstance(one, str):
                arguments.overrides.append(one)
                continue
            for key, value in _settings(one, groups):
                is_option = key in groups and isinstance(value, str)
                arguments.overrides.append(f"{key}={value if is_option else spelled(value)}")
                for place, leaf in leaves(value, (key_of(key),)):
                    if isinstance(leaf, Given):
                        arguments.objects[key_at(place)] = leaf
        return arguments


def _flattened(given: Sequence[Any]) -> Iterator[str | Mapping[Any, Any]]:
    for one in given:
        if isinstance(one, list | tuple):
            yield from _flattened(one)
        elif isinstance(one, str | Mapping):
            yield one
        else:
            what = (
                f"the class {one.__name__}" if isinstance(one, type) else f"a {type(one).__name__}"
            )
            raise InputError(
                f"An override is text such as 'seed=1', or a dict, not {what}. "
                "Pass anything else by its keyword, as in agent=, data= or env=."
            )


def _settings(keys: Mapping[Any, Any], groups: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each dotted key with its value as a config holds it."""
    for key, value in keys.items():
        if not isinstance(key, str):
            raise wrong_value("An override's key", key, "text such as 'train.steps'")
        if key in groups and value is None:
            continue
        if key in groups and not isinstance(value, str | Mapping):
            value = _group_node(key, value)
        if isinstance(value, Mapping) and "." not in key:
            yield from _settings({f"{key}.{name}": one for name, one in value.items()}, groups)
        elif key.lstrip("+").startswith("agent.candidates.") and key.endswith(".agent"):
            for name, one in _config_value(key.removesuffix(".agent"), {"agent": value}).items():
                yield key.removesuffix("agent") + name, one
        else:
            yield key, _config_value(key, value)


def _group_node(group: str, value: Any) -> Any:
    """Return the keys that an object stands for, where it is given in place of a group's option."""
    if group == "env":
        return {"id": value}
    if group == "device" and isinstance(value, torch.device):
        return {"policy": str(value)}
    if group not in CLASS_GROUPS:
        raise wrong_value(group, value, "the name of one of its options")
    if group == "policy" and isinstance(value, os.PathLike):
        return {"_target_": "rbtool.load_policy", "path": value}
    if group == "policy" and callable(value) and not isinstance(value, type):
        return {"_target_": Given.of(stand_in(value), Ready(value))}
    if group == "agent" and isinstance(value, partial) and not value.args:
        return {"_target_": value.func, **value.keywords}  # The run reads what the class declares.
    if isinstance(value, type | partial) or inspect.isroutine(value):
        return {"_target_": value}
    if group == "policy":
        raise wrong_value(group, value, "a run, or a function from an observation to an action")
    if group not in _INSTANCES:
        raise InputError(
            f"{group} must be a name or a class, not a {type(value).__name__}. Give options beside "
            f"the class, as in {group}={{'_target_': CLASS, 'OPTION': VALUE}}."
        )
    # Python's own logger has a `log` too, which would take the step for a level.
    if not isinstance(value, _INSTANCES[group]) or isinstance(value, logging.Logger):
        wanted = "an object with log(step, metrics)" if group == "logger" else f"a {group}"
        raise InputError(
            f"{group} must be a name, a class or {wanted}, not a "
            f"{type(value).__module__}.{type(value).__name__}."
        )
    if isinstance(value, StorageListener):
        fresh = Given.of(stand_in(value), partial(_unused_copy, value))
        return _built_in_node(value) or {"_target_": fresh}
    return {"_target_": Given.of(stand_in(value), Ready(value))}


def _config_value(key: str, value: Any) -> Any:
    """Return a value in plain types, with each object in it as a name that carries it."""
    key = key_of(key)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Given):
        return value
    if isinstance(value, str | torch.device):
        return Reference(value) if READS_A_VARIABLE in str(value) else str(value)
    if isinstance(value, Mapping):
        if key.startswith("agent.candidates.") and not isinstance(value.get("agent"), str | None):
            others = {name: one for name, one in value.items() if name != "agent"}
            value = _group_node("agent", value["agent"]) | others
        return {name: _config_value(f"{key}.{name}", one) for name, one in value.items()}
    if isinstance(value, list | tuple):
        return [_config_value(f"{key}.{at}", one) for at, one in enumerate(value)]
    if key == "env.id" and value is not None:
        return as_env_id(value)
    if value is None or isinstance(value, int | float | os.PathLike):
        return value
    if not key.startswith(_TAKE_OBJECTS):
        fix = " Pass a function that makes the environment as env." if key[:4] == "env." else ""
        raise InputError(f"{key} takes only plain values, not a {type(value).__name__}.{fix}")
    if not key.endswith("._target_"):
        return {"_target_": Given.of(stand_in(value), Ready(value))}
    if not callable(value):
        raise InputError(f"{key} must be a class or a function, not a {type(value).__name__}.")
    return Given.of(import_path(value) or stand_in(value), value)


def import_path(target: Callable[..., Any]) -> str | None:
    """Return the name by which another program could import a class or a function, if any."""
    module, name = str(getattr(target, "__module__", "")), getattr(target, "__qualname__", "")
    for home in ("rbtool", module) if module.startswith("rbtool.") else (module,):
        found: object = sys.modules.get(home)
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is target and home != "__main__":
            return f"{home}.{name}"
    return None


def _built_in_node(part: StorageListener) -> Node | None:
    """Return the keys that make one of rbtool's own samplers or writers, so a run records them."""
    path = import_path(type(part))
    if option_of(part.role, path) is None:
        return None
    options = {name: as_config_value(one) for name, one in part.options().items()}
    return None if inspect.Parameter.empty in options.values() else {"_target_": path, **options}


def _unused_copy(part: StorageListener) -> StorageListener:
    """Copy a sampler or a writer for one buffer, since each keeps state about its own rows."""
    try:
        fresh = copy.deepcopy(part, {id(part.storage): None})
    except TypeError as error:
        raise InputError(
            f"Each buffer needs a copy of the {part.role}, which cannot be copied: "
            f"{one_line(error)}. Pass its class, or a function that makes a new one."
        ) from error
    if part.storage is not None:
        fresh.on_reset()
    return fresh
