"""The configs of earlier runs: reading them, comparing them, and resuming with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf.errors import OmegaConfBaseException

from rbtool.config.defaults import built_in_options, read_yaml
from rbtool.config.overrides import key_of, spelled, values_given
from rbtool.data.expecting import DECODING_ERRORS
from rbtool.data.files import CONFIG_FILE
from rbtool.errors import InputError, one_line
from rbtool.formats.schema.yaml_files import require_bounded

# Changing any other key would be ignored, or would make it another run.
_RESUMABLE = (
    *("train", "agent.", "collector", "device", "logger", "data", "allow_pickle"),
    *("buffer.num_shards", "buffer.address", "buffer.remote_configs"),
    *("buffer.prefetch", "storage.scratch_dir", "hydra"),
)
_SETTLED = (
    *("agent._target_", "agent.orthogonal_init", "train.updates_per_frame"),
    *("collector.init_random_frames", "collector.info_keys"),
)


def saved_config(run: Path) -> dict[str, Any]:
    """Read as plain values. Nothing in it is imported or interpolated."""
    try:
        require_bounded((run / CONFIG_FILE).read_bytes())
        return read_yaml(run / CONFIG_FILE)
    except (FileNotFoundError, NotADirectoryError):
        fix = f"one job of the sweep, such as {run / '0'}" if (run / "0").is_dir() else "its folder"
        raise InputError(f"{run} is not a run: it has no {CONFIG_FILE}. Name {fix}.") from None
    except (OSError, yaml.YAMLError, OmegaConfBaseException, *DECODING_ERRORS) as error:
        raise InputError(f"Cannot read {run / CONFIG_FILE}: {one_line(error)}") from error


def lineage(run: Path, depth: int = 8) -> dict[str, Any]:
    """A run's config without its seed and folder, and likewise that of the run it started from."""
    config = {k: v for k, v in saved_config(run).items() if k not in ("seed", "out")}
    parent = Path(str(config.get("init_from")))
    if config.get("init_from") and depth and (parent / CONFIG_FILE).is_file():
        config["init_from"] = lineage(parent, depth - 1)
        data = config.get("data")
        paths = data if isinstance(data, list) else [data]
        config["data"] = [one for one in paths if one and not Path(str(one)).is_relative_to(parent)]
    return config


def resuming(run: Path, overrides: Sequence[str]) -> list[str]:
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
    groups = ("collector", "device", "logger")  # A saved config has no choices left to replace.
    given = [f"+{one}" if one.partition("=")[0] in groups else one for one in overrides]
    options = built_in_options("collector")
    for chosen in values_given(overrides, "collector"):
        others = {key for one in options.values() for key in one} - set(options.get(chosen, ()))
        for key in others & set(config.get("collector", ())):
            if config["collector"][key] is None:  # Hydra takes a null key for an absent one.
                given.append(f"collector.{key}=0")
            given.append(f"~collector.{key}")
    return [*given, f"out={spelled(run)}"]
