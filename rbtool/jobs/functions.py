"""`rbtool.collect` and `rbtool.train`: the two commands that take overrides, for Python."""

import difflib
import inspect
import pickle
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from rbtool.config.compose import ConfigRequest, resolve
from rbtool.config.groups import CONF, built_in_file, group_options
from rbtool.config.objects import Arguments, Overrides
from rbtool.config.overrides import key_of
from rbtool.config.schemas import CollectConfig, JobConfig, TrainConfig
from rbtool.data.given import Given, short_name
from rbtool.errors import InputError, one_line
from rbtool.interrupts import stop_on_signals
from rbtool.jobs.auto import run_auto
from rbtool.jobs.collect import CollectResult, run_collect
from rbtool.jobs.train import TrainResult, run_train
from rbtool.options import Flag, PathArgument, Text, as_list, checked
from rbtool.sources import is_path


@checked
def collect(
    *overrides: Overrides,
    config_dir: PathArgument | None = None,
    config_name: Text | None = None,
    **keys: Any,
) -> CollectResult:
    """Save an environment's steps as a buffer, as `rbtool collect` does.

    After Ctrl-C it saves the steps so far, and then raises `KeyboardInterrupt`.

    Args:
        overrides: As on the command line, or dicts such as `{"collector.total_frames": 1000}`.
        keys: More overrides, such as `env="pendulum"` and `out=path`. `env` may also be an
            environment or its factory, `policy` a policy, and any other part a class.
    """
    _require_known_keywords(collect, CollectConfig, keys)
    given = Arguments.of("collect", [*overrides, _with_plain_names(keys, config_dir)])
    config = resolve(
        ConfigRequest(
            CollectConfig, given.overrides, config_dir, config_name, objects=given.objects
        )
    )
    with stop_on_signals():
        result = run_collect(config)
    if result.interrupted:
        raise KeyboardInterrupt(f"The steps so far are saved in {result.out}.")
    return result


@checked
def train(
    *overrides: Overrides,
    data: Any = None,
    schema: Any = None,
    resume: PathArgument | None = None,
    trust: Flag = False,
    config_dir: PathArgument | None = None,
    config_name: Text | None = None,
    **keys: Any,
) -> TrainResult:
    """Train an agent, as `rbtool train` does. Overrides and Ctrl-C work as in `collect`.

    Args:
        data: A path, a `ReplayBuffer`, a TensorDict or a dict of arrays; or a list of them. A
            buffer is sampled with its own sampler, transform and options.
        schema: A schema file, or its content as a dict.
        resume: The folder of a run to go on with.
        trust: Import the code, and read the environment variables, that the resumed run, the run
            in `init_from` or the data names.
        keys: More overrides. `agent` may also be a class, `env` an environment or its factory, and
            `sampler` and `logger` a class or an instance.
    """
    started = time.monotonic()
    _require_known_keywords(train, TrainConfig, keys)
    keys = _with_plain_names(keys, config_dir)
    others, schemas = _without_schemas(
        [*overrides, keys | ({} if schema is None else {"schema": schema})]
    )
    arguments = Arguments.of("train", others)
    given, objects = arguments.overrides, arguments.objects
    if len(schemas) > 1 or (schemas and "schema" in map(key_of, given)):
        raise InputError("schema is given twice. Keep one.")
    if schemas:
        given.append("schema=null")  # This keeps an earlier run's schema from being inherited.
    in_memory = []
    if data is not None:
        sources = as_list(data)
        in_memory = [] if all(map(is_path, sources)) else sources
        if "data" in map(key_of, given):
            raise InputError("data is given twice. Keep one.")
        given += Arguments.of("train", [{"data": None if in_memory else data}]).overrides

    config = resolve(
        ConfigRequest(TrainConfig, given, config_dir, config_name, resume, trust, objects)
    )
    if config.is_auto:
        _require_portable(objects)
    if schemas:
        config = config.with_keys({"schema": schemas[0]})
    with stop_on_signals():
        result = (run_auto if config.is_auto else run_train)(config, in_memory, started)
    if result.interrupted:
        raise KeyboardInterrupt(f"The run is saved in {result.out}, and can be resumed.")
    return result


def _with_plain_names(keys: dict[str, Any], config_dir: PathArgument | None) -> dict[str, Any]:
    """Read `env` as a Gymnasium id and `policy` as a path, where no group's option is meant."""
    folders = [CONF] if config_dir is None else [CONF, Path(config_dir).expanduser()]

    def is_other_text(group: str) -> bool:
        return isinstance(name := keys.get(group), str) and not any(
            Path(f"{folder}/{group}/{name}.yaml").is_file() for folder in folders
        )

    if is_other_text("env") and re.search(r"-v\d+$", keys["env"]):
        keys = keys | {"env": {"id": keys["env"]}}
    if is_other_text("policy") and (path := Path(keys["policy"]).expanduser()).exists():
        keys = keys | {"policy": path}
    return keys


def _without_schemas(given: Sequence[Overrides]) -> tuple[list[Overrides], list[Any]]:
    """Separate schema dicts from the overrides, since Hydra cannot parse every column name."""
    others: list[Overrides] = []
    schemas = []
    for one in given:
        if isinstance(one, list | tuple):
            one, inner = _without_schemas(one)  # type: ignore[assignment]
            schemas += inner
        elif isinstance(one, Mapping) and isinstance(one.get("schema"), Mapping):
            schemas.append(_plain(one["schema"]))
            one = {key: value for key, value in one.items() if key != "schema"}
        others.append(one)
    return others, schemas


def _plain(value: Any) -> Any:
    """Convert a value to the plain types that YAML can hold."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {_plain(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _require_known_keywords(
    function: Callable[..., Any], kind: type[JobConfig], keys: Mapping[str, Any]
) -> None:
    """Refuse a misspelt argument of the function's own. Composing explains a misspelt key."""
    parameters = inspect.signature(function).parameters.values()
    arguments = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
    known = [*arguments, *group_options(kind.command), *built_in_file(kind.command)]
    if kind is TrainConfig and "policy" in keys:
        raise InputError(
            "train makes its own policy. Start from an earlier run with init_from=, or give a "
            "network of yours to an agent class; see docs/new-methods.md."
        )
    for key in keys.keys() - set(known):
        close = difflib.get_close_matches(key, known, n=1)
        # An object would be refused before composing, as a value that its key cannot take.
        is_misplaced = key.isidentifier() and callable(keys[key])
        if is_misplaced or (close and close[0] in arguments):
            fix = f"Did you mean '{close[0]}'?" if close else f"Pass {{'GROUP.{key}': ...}}."
            raise InputError(f"{kind.command} has no argument '{key}'. {fix}")


def _require_portable(objects: Mapping[str, Given]) -> None:
    """Refuse an object that the workers of `agent=auto` need, and that cannot be sent to them."""
    for key, name in objects.items():
        if not key.startswith(("env.", "logger.")):
            try:
                cloudpickle.dumps(name)
            except (TypeError, pickle.PicklingError) as error:
                raise InputError(
                    f"agent=auto trains in other processes, and {short_name(name)} cannot be sent "
                    f"there: {one_line(error)}. Have it make that value itself."
                ) from error
