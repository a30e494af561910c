"""The configs of earlier runs: reading them, comparing them, and resuming with them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from rbtool import transforms
from rbtool.config.building import locate
from rbtool.config.checking import parameters_of
from rbtool.config.defaults import (
    built_in_keys,
    built_in_options,
    option_of,
    read_yaml,
    training_collector,
)
from rbtool.config.groups import CLASS_GROUPS
from rbtool.config.overrides import as_read, key_of, spelled, values_given
from rbtool.config.variables import read
from rbtool.data.damage import DECODING_ERRORS
from rbtool.data.files import CONFIG_FILE
from rbtool.data.metadata import EnvRecipe, Place, key_at, leaves, variables_in
from rbtool.data.values import Reference
from rbtool.envs.recipes import unvetted_part
from rbtool.errors import InputError, one_line
from rbtool.logs.yaml_files import require_bounded

NEVER_IMPORTED = "code that a file names is never imported unasked"
NEVER_READ = "a file never reads your environment variables unasked"

# Changing any other key would be ignored, or would make it another run.
_RESUMABLE = (
    *("train", "agent.", "collector", "device", "logger", "data", "schema", "allow_pickle"),
    *("buffer.num_shards", "buffer.address", "buffer.remote_configs"),
    *("buffer.prefetch", "storage.scratch_dir", "hydra"),
)
_SETTLED = (
    *("agent._target_", "agent.orthogonal_init", "train.updates_per_frame"),
    *("collector.init_random_frames", "collector.info_keys"),
)


def saved_config(run: Path) -> dict[str, Any]:
    """Read as plain values. Nothing is imported, and each interpolation stays a `Reference`."""
    try:
        require_bounded((run / CONFIG_FILE).read_bytes())
        return dict(as_read(read_yaml(run / CONFIG_FILE)))
    except (FileNotFoundError, NotADirectoryError):
        fix = f"one job of the sweep, such as {run / '0'}" if (run / "0").is_dir() else "its folder"
        raise InputError(f"{run} is not a run: it has no {CONFIG_FILE}. Name {fix}.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException, *DECODING_ERRORS) as error:
        raise InputError(f"Cannot read {run / CONFIG_FILE}: {one_line(error)}") from error


def saved_data(run: Path, trust: bool, needed: bool = True) -> list[Any]:
    """The paths of the data that a run was trained on.

    Args:
        needed: With False, a path that is behind a variable is left out if it cannot be read.
    """
    data = saved_config(run).get("data") if (run / CONFIG_FILE).is_file() else None
    paths = []
    for _, path in leaves(data):
        if not isinstance(path, Reference):
            paths += [] if path is None else [path]
        elif trust and (needed or set(variables_in(path)) <= set(os.environ)):
            paths += [one for _, one in leaves(read(path, "data"))]
        elif needed:
            raise InputError(
                f"{run} takes its data from {path}, and {NEVER_READ}. If you trust it, pass "
                "--trust, or name the data with --data PATH."
            )
    return paths


def lineage(run: Path, depth: int = 8) -> dict[str, Any]:
    """Return what runs must share to count as seeds of one config, with any `init_from` run's."""
    config = {k: v for k, v in saved_config(run).items() if k not in ("seed", "out")}
    settings = [config.get(section) for section in ("agent", "train", "buffer", "sampler")]
    if any(isinstance(value, Reference) for _, value in leaves(settings)):
        config["run"] = str(run)  # The variable may have had another value in each run.
    parent = Path(str(config.get("init_from")))
    if config.get("init_from") and depth and (parent / CONFIG_FILE).is_file():
        config["init_from"] = lineage(parent, depth - 1)
        data = config.get("data")
        paths = data if isinstance(data, list) else [data]
        config["data"] = [one for one in paths if one and not Path(str(one)).is_relative_to(parent)]
    return config


def resuming(run: Path, overrides: Sequence[str], trust: bool) -> list[str]:
    """The overrides for the run's own saved config."""
    config = saved_config(run)
    if "agent" not in config:
        raise InputError(
            f"{run} is not a training run. To add to a buffer, collect with append=true."
        )
    for key in map(key_of, overrides):
        if not key.startswith(_RESUMABLE) or key in _SETTLED:
            raise InputError(
                f"A resumed run cannot change {key}. To start another run from its agent, pass "
                f"init_from={run} in place of --resume."
            )
    if not trust and (risk := untrusted_part(run, overrides)):
        raise InputError(f"{run} {risk}. If you trust it, pass --trust (in Python, trust=True).")
    groups = ("collector", "device", "logger")  # A saved config has no choices left to replace.
    given = [f"+{one}" if one.partition("=")[0] in groups else one for one in overrides]
    for group in CLASS_GROUPS:
        node = config[group] if isinstance(config.get(group), dict) else {}
        for key in _unused_keys(group, node, overrides):
            if not str(key).isidentifier():  # It must not be read as part of an override.
                raise InputError(f"Unknown config key '{group}.{key}' in {run}. Remove it.")
            if node[key] is None:  # Hydra takes a null key for an absent one.
                given.append(f"{group}.{key}=0")
            given.append(f"~{group}.{key}")
    return [*given, f"out={spelled(run)}"]


def _unused_keys(group: str, node: Mapping[str, Any], overrides: Sequence[str]) -> set[str]:
    """Find the keys of a saved node that belong to another class than the one to resume with."""
    shared = training_collector() if group == "collector" else {}
    if option := _option_chosen(group, overrides):
        return node.keys() - option.keys() - shared.keys()
    target = next(iter(values_given(overrides, f"{group}._target_")), node.get("_target_"))
    if not isinstance(target, str) or "${" in target or option_of(group, target):
        return set()
    # Release 0.1.0 saved the built-in option's keys even where the user's class took none of them.
    parameters, open_ended = parameters_of(locate(target, f"{group}._target_"))
    built_in = node.keys() & {*built_in_keys(group), *shared} - {"_target_", *parameters}
    given = set(map(key_of, overrides))
    return set() if open_ended else {key for key in built_in if f"{group}.{key}" not in given}


def _option_chosen(group: str, overrides: Sequence[str]) -> dict[str, Any] | None:
    """The keys of the built-in option that the overrides pick for a group."""
    chosen = next(iter(values_given(overrides, group)), None)
    return built_in_options(group).get(str(chosen))


def untrusted_part(run: Path, overrides: Sequence[str] = ()) -> str | None:
    """Describe what in a run's config needs --trust, or return None if nothing does."""
    config = saved_config(run)
    # A key that the user gives again needs no trust, unless it is a dict, which Hydra merges.
    given = {key_of(one) for one in overrides if not one.partition("=")[2].lstrip().startswith("{")}
    given |= {
        f"{one}._target_" for one in ("collector", "logger") if _option_chosen(one, overrides)
    }
    # Through these, Hydra would load other files, plugins or callbacks, or set variables.
    has_header = b"@package" in (run / CONFIG_FILE).read_bytes()
    if has_header or {"defaults", "hydra"} & set(config) or os.path.lexists(run / "hydra"):
        return f"has settings for Hydra itself, and {NEVER_IMPORTED}"
    for place, value in leaves(config):
        key = key_at(place)
        if any(key_at(place[:end]) in given for end in range(2, len(place) + 1)):
            continue
        if place[0] in ("out", *given & {"data", "allow_pickle"}):
            continue
        if isinstance(value, Reference):
            return f"takes {key} from {value}, and {NEVER_READ}"
        names_code = place[-1] == "_target_" and not is_built_in(place, value)
        if names_code or (key == "env.id" and ":" in str(value)):
            return f"was trained with {value}, and {NEVER_IMPORTED}"
        if key == "allow_pickle" and value:
            return "reads pickles, which can run any code"
        if place[0] in ("collector", "buffer") and value is not None:
            if place[1:] == ("address",) and value not in ("auto", "local"):
                return f"joins the Ray cluster at {value}, which can run any code here"
            if "runtime_env" in place:
                return f"sets {key}, with which Ray can run any code"
    return None


def is_built_in(place: Place, target: object) -> bool:
    """Whether the `_target_` at this place is one of the harmless classes that belong there."""
    if len(place) == 2 and place[0] in CLASS_GROUPS:
        return option_of(place[0], target) is not None
    if place[:2] == ("env", "wrappers"):
        return unvetted_part(EnvRecipe("", wrappers=[{"_target_": target}]), True) is None
    own = [f"rbtool.transforms.{name}" for name in transforms.__all__]
    return target in (*own, "rbtool.EpsilonGreedy", "rbtool.GaussianNoise")
