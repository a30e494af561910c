"""The overrides that make a config go on from an earlier run's."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from rbtool.config.defaults import built_in_options, read_yaml
from rbtool.config.overrides import key_of, spelled, values_given
from rbtool.data.files import CONFIG_FILE
from rbtool.errors import InputError, one_line

# Changing any other key would be ignored, or would make it another run.
_RESUMABLE = (
    *("train", "agent.", "collector", "device", "logger", "data"),
    *("buffer.prefetch", "storage.scratch_dir", "hydra"),
)


def saved_config(run: Path) -> dict[str, Any]:
    """Read as plain values. Nothing in it is imported or interpolated."""
    try:
        return read_yaml(run / CONFIG_FILE)
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{run} is not a run: it has no {CONFIG_FILE}. Name a run's folder."
        ) from None
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {run / CONFIG_FILE}: {one_line(error)}") from error


def resuming(run: Path, overrides: Sequence[str]) -> list[str]:
    """The overrides for the run's own saved config."""
    if "agent" not in saved_config(run):
        raise InputError(
            f"{run} is not a training run. To add to a buffer, collect with append=true."
        )
    for key in map(key_of, overrides):
        if not key.startswith(_RESUMABLE) or key == "agent._target_":
            raise InputError(
                f"A resumed run cannot change {key}. To start another run from its agent, pass "
                f"init_from={run} in place of --resume."
            )
    groups = ("collector", "device", "logger")  # A saved config has no choices left to replace.
    given = [f"+{one}" if one.partition("=")[0] in groups else one for one in overrides]
    return [*given, f"out={spelled(run)}"]


def inheriting(overrides: Sequence[str]) -> list[str]:
    """With `init_from`, the earlier run's agent, data and buffer options stand for the defaults."""
    runs = [Path(str(one)).expanduser() for one in values_given(overrides, "init_from") if one]
    given = set(map(key_of, overrides))
    each = [[one for one in _inherited(run, overrides) if key_of(one) not in given] for run in runs]
    if any(one != each[0] for one in each):
        differing = sorted({key_of(one) for own in each for one in set(own) ^ set(each[0])})
        raise InputError(
            f"The runs in init_from differ in {differing[0]}. Set it, or sweep them apart."
        )
    return [*(each[0] if each else ()), *overrides]


def _inherited(run: Path, overrides: Sequence[str]) -> Iterator[str]:
    config = saved_config(run)
    agent, buffer = config.get("agent"), config.get("buffer")
    if not isinstance(agent, Mapping) or not isinstance(buffer, Mapping):
        raise InputError(f"init_from must name a training run, and {run} is none.")
    yield from _agent_overrides(run, agent, overrides)
    for key in ("n_step", "frame_stack"):
        yield f"buffer.{key}={spelled(buffer.get(key))}"
    if "online" not in values_given(overrides, "mode") and not values_given(overrides, "data"):
        online = config.get("mode") == "online"
        yield f"data={spelled(run / 'replay' if online else config.get('data'))}"
        yield f"train.data_weights={spelled(config.get('train', {}).get('data_weights'))}"


def _agent_overrides(
    run: Path, agent: Mapping[str, Any], overrides: Sequence[str]
) -> Iterator[str]:
    options = built_in_options("agent")
    earlier = [name for name, one in options.items() if one["_target_"] == agent.get("_target_")]
    chosen = values_given(overrides, "agent") or earlier
    if not chosen and not values_given(overrides, "agent._target_"):
        raise InputError(
            f"{run} was trained with {agent.get('_target_')}, and code that a file names is never "
            "imported unasked. If you trust it, pass it as agent._target_."
        )
    if earlier:
        yield f"agent={earlier[0]}"
    if not values_given(overrides, "preset"):
        for key, value in agent.items():
            if key != "_target_" and all(key in options.get(one, ()) for one in chosen or ["cql"]):
                yield f"agent.{key}={spelled(value)}"
