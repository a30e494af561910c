"""`collect` and `train` as Python functions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from rbtool.config.composing import compose
from rbtool.config.groups import group_options
from rbtool.config.inheriting import inherited
from rbtool.config.overrides import key_of, spelled
from rbtool.config.starting import Folder, training_start
from rbtool.errors import InputError
from rbtool.interrupts import stop_on_signals
from rbtool.jobs.collect import CollectResult, run_collect
from rbtool.jobs.sources import is_path
from rbtool.jobs.train import TrainResult, run_train

Overrides: TypeAlias = str | Sequence[str] | Mapping[str, Any]


def collect(
    *overrides: Overrides, config_dir: Folder = None, config_name: str | None = None, **keys: Any
) -> CollectResult:
    """What `rbtool collect` does. After Ctrl-C it saves, and then raises `KeyboardInterrupt`.

    Args:
        overrides: As on the command line, or dicts such as `{"collector.total_frames": 1000}`.
        keys: More overrides, such as `env="pendulum"` and `out=path`.
    """
    given = list(_as_overrides("collect", [*overrides, keys]))
    with stop_on_signals():
        result = run_collect(compose("collect", given, config_dir, config_name))
    if result.interrupted:
        raise KeyboardInterrupt(f"The steps so far are saved in {result.out}.")
    return result


def train(
    *overrides: Overrides,
    data: Any = None,
    resume: Folder = None,
    config_dir: Folder = None,
    config_name: str | None = None,
    **keys: Any,
) -> TrainResult:
    """What `rbtool train` does, with overrides and Ctrl-C as for `collect`.

    Args:
        data: A path, a `ReplayBuffer`, a TensorDict or a dict of arrays; or a list of them.
        resume: The folder of a run to go on with.
    """
    given = list(_as_overrides("train", [*overrides, keys]))
    sources = list(data) if isinstance(data, list | tuple) else [] if data is None else [data]
    in_memory = [] if all(map(is_path, sources)) else sources
    if data is not None:
        if "data" in map(key_of, given):
            raise InputError("data is given twice. Keep one.")
        given.append(f"data={spelled(None if in_memory else data)}")
    start = training_start(given, resume, config_dir, config_name)
    config = inherited(compose("train", *start), start.overrides)
    with stop_on_signals():
        result = run_train(config, in_memory=in_memory, resuming=resume is not None)
    if result.interrupted:
        raise KeyboardInterrupt(f"The run is saved in {result.out}, and can be resumed.")
    return result


def _as_overrides(command: str, given: Sequence[Overrides]) -> Iterator[str]:
    groups = group_options(command)
    for one in given:
        if isinstance(one, Mapping):
            for key, value in one.items():
                if isinstance(value, Mapping) and "." not in key:
                    yield from _as_overrides(command, [{f"{key}.{k}": v for k, v in value.items()}])
                else:
                    is_option = key in groups and isinstance(value, str)
                    yield f"{key}={value if is_option else spelled(value)}"
        elif isinstance(one, str):
            yield one
        elif isinstance(one, list | tuple):
            yield from _as_overrides(command, one)
        else:
            raise InputError(
                f"An override is text such as 'seed=1', not {one!r}. Pass data as data=."
            )
