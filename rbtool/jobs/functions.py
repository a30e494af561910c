"""`rbtool.collect` and `rbtool.train`: the two commands that take overrides, for Python."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rbtool.config.compose import ConfigRequest, Folder, resolve
from rbtool.config.groups import group_options
from rbtool.config.overrides import key_of, replace_text, spelled
from rbtool.config.schemas import CollectConfig, TrainConfig
from rbtool.data.metadata import READS_A_VARIABLE
from rbtool.data.values import Reference
from rbtool.errors import InputError
from rbtool.interrupts import stop_on_signals
from rbtool.jobs.auto import run_auto
from rbtool.jobs.collect import CollectResult, run_collect
from rbtool.jobs.train import TrainResult, run_train
from rbtool.options import as_list
from rbtool.sources import is_path

Overrides: TypeAlias = str | Sequence[str] | Mapping[str, Any]


def collect(
    *overrides: Overrides, config_dir: Folder = None, config_name: str | None = None, **keys: Any
) -> CollectResult:
    """Save an environment's steps as a buffer, as `rbtool collect` does.

    After Ctrl-C it saves the steps so far, and then raises `KeyboardInterrupt`.

    Args:
        overrides: As on the command line, or dicts such as `{"collector.total_frames": 1000}`.
        keys: More overrides, such as `env="pendulum"` and `out=path`.
    """
    given = list(_as_overrides("collect", [*overrides, keys]))
    config = resolve(ConfigRequest(CollectConfig, given, config_dir, config_name))
    with stop_on_signals():
        result = run_collect(config)
    if result.interrupted:
        raise KeyboardInterrupt(f"The steps so far are saved in {result.out}.")
    return result


def train(
    *overrides: Overrides,
    data: Any = None,
    schema: Any = None,
    resume: Folder = None,
    trust: bool = False,
    config_dir: Folder = None,
    config_name: str | None = None,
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
    """
    started = time.monotonic()
    others, schemas = _without_schemas(
        [*overrides, keys | ({} if schema is None else {"schema": schema})]
    )
    given = list(_as_overrides("train", others))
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
        given.append(f"data={spelled(None if in_memory else _interpolated(data))}")

    config = resolve(ConfigRequest(TrainConfig, given, config_dir, config_name, resume, trust))
    if schemas:
        config = config.with_keys({"schema": schemas[0]})
    with stop_on_signals():
        result = (run_auto if config.is_auto else run_train)(config, in_memory, started)
    if result.interrupted:
        raise KeyboardInterrupt(f"The run is saved in {result.out}, and can be resumed.")
    return result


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


def _interpolated(value: Any) -> Any:
    """Mark text that holds `${oc.env:` as an interpolation. All other text stays literal."""
    return replace_text(value, lambda text: Reference(text) if READS_A_VARIABLE in text else text)


def _as_overrides(command: str, given: Sequence[Overrides]) -> Iterator[str]:
    """Yield overrides as the command line would have them, from text, dicts and lists of those."""
    groups = group_options(command)
    for one in given:
        if isinstance(one, Mapping):
            for key, value in one.items():
                if isinstance(value, Mapping) and "." not in key:
                    yield from _as_overrides(command, [{f"{key}.{k}": v for k, v in value.items()}])
                else:
                    is_option = key in groups and isinstance(value, str)
                    yield f"{key}={value if is_option else spelled(_interpolated(value))}"
        elif isinstance(one, str):
            yield one
        elif isinstance(one, list | tuple):
            yield from _as_overrides(command, one)
        else:
            raise InputError(
                f"An override is text such as 'seed=1', not {one!r}. Pass data as data=."
            )
