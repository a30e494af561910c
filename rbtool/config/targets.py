"""Config nodes that name a class with `_target_`, and give its arguments as their other keys.

Built-in classes and a user's own are treated alike: the constructor's signature says which keys
there are, and its annotations say what each may hold. `Blueprint` comes first, then what a class
declares, and last the checking of a node against that.
"""

import inspect
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import pydantic
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from rbtool.config.groups import option_of, option_targets
from rbtool.config.overrides import to_omegaconf
from rbtool.data.given import Given, is_missing, short_name
from rbtool.data.metadata import leaves, replaced
from rbtool.errors import InputError, one_line
from rbtool.options import OptionError, Wanted, check, require_known
from rbtool.wording import listed

_SUPPLIED_BY_JOBS = {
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


def _as_text(value: Any) -> str:
    """Accept text that is not empty, or a whole number, since Hydra reads `out=2024` as one."""
    if isinstance(value, Path) or (type(value) in (str, Given, int) and value != ""):
        return str(value)
    raise ValueError


Node: TypeAlias = dict[str, Any]
ConfigText: TypeAlias = Annotated[str, pydantic.BeforeValidator(_as_text), Wanted("text")]
ConfigPath: TypeAlias = Annotated[
    Path,
    pydantic.BeforeValidator(_as_text),
    pydantic.AfterValidator(lambda path: path.expanduser()),
    Wanted("a path"),
]


@dataclass(frozen=True, eq=False, repr=False)
class Ready:
    """The target of a node that stands for a finished object, which stays its owner's."""

    value: Any

    def __call__(self) -> Any:
        return self.value


class Blueprint:
    """A node whose keys have been checked, so that a job can refuse it early and build it later."""

    def __init__(self, key: str, node: Mapping[str, Any]) -> None:
        """Check the node that stands at `key` in the config, such as `agent`."""
        self.key, self.node = key, dict(node)
        self.target = locate(node.get("_target_"), key)
        self.parameters, _ = parameters_of(self.target)
        keys = {name: value for name, value in node.items() if name != "_target_"}
        self.arguments = _checked_arguments(self.target, keys, key, _supplied(key, self.target))

    def takes(self, name: str) -> bool:
        return name in self.parameters

    def build(self, *positional: Any, **offered: Any) -> Any:
        """Call the target with the node's values, and with those of `offered` that it takes."""
        arguments = build_nested(self.arguments, self.key)
        arguments |= {name: value for name, value in offered.items() if self.takes(name)}
        try:
            return self.target(*positional, **arguments)
        except InputError as error:
            # A message that begins with an argument's name should begin with its config key.
            if re.split(r"[ .]", str(error))[0] in self.arguments:
                raise InputError(f"{self.key}.{error}") from error
            raise
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next is None:  # The call itself.
                raise InputError(
                    f"Cannot build the {self.key}: {one_line(error)}. See docs/extending.md for "
                    "what its class must take."
                ) from error
            forwarded = {name for name, one in self.parameters.items() if one.is_forwarded}
            if forwarded.isdisjoint(self.arguments):
                raise
            raise InputError(
                f"Cannot build the {self.key}: {one_line(error)}. If its class sets an option "
                "itself, leave that key out, and with init_from pass inherit=false."
            ) from error


def _supplied(key: str, target: Callable[..., Any]) -> tuple[str, ...]:
    """Return the arguments that a job gives. An agent's first is the task, whatever its name."""
    parameters, _ = parameters_of(target)
    if key == "agent" and "task" not in parameters:
        first = list(parameters.items())[:1]
        return ("task", *(name for name, one in first if one.is_required and not one.is_built_in))
    return _SUPPLIED_BY_JOBS.get(key, ())


def build_nested(value: Any, key: str) -> Any:
    """Return the config's value at `key`, with each node in it that has a `_target_` built."""
    if type(value) in (list, tuple):
        return type(value)(build_nested(one, f"{key}.{at}") for at, one in enumerate(value))
    if not isinstance(value, Mapping):
        return value
    if "_target_" not in value:
        return {name: build_nested(one, f"{key}.{name}") for name, one in value.items()}
    if not value.get("_partial_") and "_args_" not in value:
        return Blueprint(key, value).build()
    target = locate(value["_target_"], key)
    if isinstance(value["_target_"], Given):  # Hydra would try to import it by its name.
        own = {name: one for name, one in value.items() if name not in ("_target_", "_partial_")}
        keywords = build_nested(own, key)
        call = partial(target, *keywords.pop("_args_", ()), **keywords)
        return call if value.get("_partial_") else call()
    try:
        return instantiate(to_omegaconf(value), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot build {key}: {one_line(error.__cause__ or error)}.") from error


def locate(name: Any, key: str) -> Callable[..., Any]:
    """Return the class or function that is the `_target_` of the node at `key`."""
    key = f"{key}._target_"
    if isinstance(name, Given):
        return name.target
    if is_missing(name):
        raise missing_objects("The earlier job", {key: name})
    if not isinstance(name, str) or "." not in name.strip("."):
        raise InputError(f"{key} must name a class, as package.module.Class, not {name!r}.")
    allow_import_from_here(name)
    try:
        target = get_object(name)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{key}={name} cannot be imported: {one_line(error.__cause__ or error)}. "
            "Check the name, and that its module is installed or on PYTHONPATH."
        ) from error
    if not callable(target):
        raise InputError(f"{key}={name} is not a class or a function. Name one.")
    return target


def missing_objects(owner: str, names: Mapping[str, str]) -> InputError:
    """Return the error that asks again for objects, whose stand-ins are given by their keys."""
    arguments, overrides = [], []
    for key in names:
        argument = re.sub(r"(\.\d+)?\._target_$|\.id$", "", key)
        arguments.append(f"{{'{argument}': ...}}" if "." in argument else f"{argument}=...")
        overrides.append(f"{key}={'ID' if key == 'env.id' else 'MODULE.CLASS'}")
    return InputError(
        f"{owner} had {listed([short_name(one) for one in names.values()])} from Python, and no "
        f"file holds code. In Python, pass {listed(list(dict.fromkeys(arguments)))} again. On the "
        f"command line, pass {' '.join(overrides)}."
    )


def allow_import_from_here(name: str) -> None:
    """Let a module in the working folder be found, as it would be by `python` itself."""
    module, here = name.partition(".")[0], Path.cwd()
    is_here = (here / f"{module}.py").is_file() or (here / module).is_dir()
    if module.isidentifier() and is_here and find_spec(module) is None:
        sys.path.append(str(here))


def base_option(group: str, name: str) -> str | None:
    """Return the built-in option whose class is the nearest base of the class with this name."""
    options = {get_object(target): option for option, target in option_targets(group).items()}
    bases = getattr(locate(name, group), "__mro__", ())
    return next((options[base] for base in bases if base in options), None)


class TargetParameter(NamedTuple):
    """One named parameter of a class or a function."""

    annotation: Any
    default: Any
    """`inspect.Parameter.empty` if it has no default."""
    is_forwarded: bool
    """Whether it is reached through `**kwargs`, so that a subclass may set it on the way."""
    is_built_in: bool
    """Whether one of rbtool's own classes declares it."""

    @property
    def is_required(self) -> bool:
        return self.default is inspect.Parameter.empty and not self.is_forwarded


def parameters_of(target: Callable[..., Any]) -> tuple[dict[str, TargetParameter], bool]:
    """Return a callable's named parameters, and whether it takes any others.

    A constructor's `**kwargs` are taken to go on to its base class, and from the last one to
    the dataclass that is its `options_class`.
    """
    functions = [target]
    direct = []  # The functions whose parameters no subclass can set on the way.
    if isinstance(target, type):
        bases = (base for base in target.__mro__[:-1] if "__init__" in vars(base))
        functions = [base.__init__ for base in bases]  # type: ignore[misc]
        if isinstance(options := getattr(target, "options_class", None), type):
            if all(map(_is_built_in, functions)):  # Those pass all options on as they are.
                direct.append(options.__init__)  # type: ignore[misc]
            functions.append(options.__init__)  # type: ignore[misc]
    found: dict[str, TargetParameter] = {}
    for function in functions:
        try:
            declared = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some compiled functions do not say what they take.
            return found, True
        if isinstance(target, type):
            del declared[:1]  # This is `self`.
        is_forwarded = function not in (functions[0], *direct)
        is_built_in = _is_built_in(function)
        for one in declared:
            if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY) and one.name not in found:
                hint = _resolved_annotation(one, function, keep_rules=is_built_in)
                found[one.name] = TargetParameter(hint, one.default, is_forwarded, is_built_in)
        if not any(one.kind is one.VAR_KEYWORD for one in declared):
            return found, False
    return found, bool(functions)


def _is_built_in(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "__module__", "")).startswith("rbtool.")


def _resolved_annotation(
    parameter: inspect.Parameter, function: Callable[..., Any], keep_rules: bool
) -> Any:
    """Resolve one parameter's annotation. One that names an unimported type becomes `Any`."""
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    names = getattr(function, "__globals__", {})
    try:
        return typing.get_type_hints(holder, names, include_extras=keep_rules)["it"]
    except (NameError, TypeError):
        return Any


def with_class_defaults(group: str, node: Mapping[str, Any]) -> Node:
    """Add the defaults that a user's class declares, where they are safe to record."""
    if option_of(group, node.get("_target_")):
        return dict(node)
    parameters, _ = parameters_of(locate(node.get("_target_"), group))
    taken = {*node, *_SUPPLIED_BY_JOBS.get(group, ())}
    return dict(node) | {
        name: as_config_value(one.default)
        for name, one in parameters.items()
        if name not in taken and not one.is_forwarded and is_safe_to_record(one.default)
    }


def is_safe_to_record(value: Any) -> bool:
    """Return whether a value from a user's class holds only numbers, flags and None.

    Text is never recorded, since the class may have built it from an environment variable.
    """
    members = (member for _, member in leaves(as_config_value(value)))
    return all(member is None or type(member) in (bool, int, float) for member in members)


def as_config_value(value: Any) -> Any:
    """Return a value as a config would hold it, or `inspect.Parameter.empty` if none could."""
    if type(value) in (list, tuple):
        members = [as_config_value(member) for member in value]
        is_plain = not any(member is inspect.Parameter.empty for member in members)
        return members if is_plain else inspect.Parameter.empty
    is_plain = value is None or type(value) in (bool, int, float, str)
    return value if is_plain else inspect.Parameter.empty


def _checked_arguments(
    target: Callable[..., Any], node: Any, key: str, supplied: Collection[str] = ()
) -> Node:
    """Return a node's keys as keyword arguments. `supplied` names those that the job adds."""
    arguments: Node = check(key, node, dict[Any, Any])
    parameters, takes_others = parameters_of(target)
    settable = {name: one for name, one in parameters.items() if name not in supplied}
    to_know = [name for name in arguments if name in supplied or not takes_others]
    require_known([f"{key}.{name}" for name in to_know], [f"{key}.{name}" for name in settable])
    for name, parameter in settable.items():
        if name in arguments:
            arguments[name] = _checked_value(f"{key}.{name}", arguments[name], parameter)
        elif parameter.is_required:
            raise InputError(f"{key}.{name} is required. Add +{key}.{name}=VALUE.")
    return arguments


def _checked_value(key: str, value: Any, parameter: TargetParameter) -> Any:
    # A default need not fit its annotation. With ==, 1 would pass for 1.0 or True.
    if repr(value) == repr(as_config_value(parameter.default)):
        return parameter.default
    annotation = parameter.annotation
    has_target = isinstance(value, Mapping) and "_target_" in value
    if isinstance(annotation, type) and is_dataclass(annotation) and not has_target:
        return annotation(**_checked_arguments(annotation, value, key))
    wanted = _checkable_type(annotation)
    try:
        return check(key, value, wanted)
    except OptionError:
        # Hydra reads `name=2024` as a number, though the class may want text.
        texts = {place: str(one) for place, one in leaves(value) if type(one) is int}
        with suppress(OptionError):
            return check(key, replaced(value, texts), wanted)
        raise


def _checkable_type(annotation: Any) -> Any:
    """Reduce an annotation to what a config can hold. Other types become `Any`.

    The class checks those itself, once any `_target_` that stands for one has been built.
    """
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal or annotation in (bool, int, float, str, type(None), ...):
        return annotation
    if origin is Annotated:
        inner = _checkable_type(members[0])
        return annotation if inner == members[0] and inner is not Any else inner
    if origin in (types.UnionType, typing.Union):
        members = tuple(map(_checkable_type, members))
        return Any if Any in members else typing.Union[members]  # noqa: UP007
    if origin in (list, tuple, Sequence) and members:
        return origin[tuple(map(_checkable_type, members))]
    if origin in (dict, Mapping) or annotation is dict:
        return dict[Any, Any]
    if annotation is Path:
        return ConfigPath
    return str if origin is os.PathLike else Any
