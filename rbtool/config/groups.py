"""The built-in config groups in conf/, such as `agent`, and their options, such as `cql`.

`--help` lists the groups, so importing this module must not import Hydra or OmegaConf.
"""

import copy
import re
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

CONF = Path(str(import_module("rbtool.conf").__file__)).parent
TRAIN_ONLY_ENVS = ("none",)
AUTO = "auto"
"""The option of `agent` that is no agent, but chooses among several."""
CLASS_GROUPS = ("agent", "collector", "logger", "policy", "sampler", "storage", "writer")
"""The groups whose `_target_` names a class, and whose other keys are its arguments."""


def group_options(command: str) -> dict[str, list[str]]:
    """Return each group that a command composes, with its options, the default first."""
    defaults = re.findall(r"^  - (\w+): (\w+)$", (CONF / f"{command}.yaml").read_text(), re.M)
    groups = {}
    for group, default in defaults:
        others = {file.stem for file in (CONF / group).glob("*.yaml")} - {default}
        groups[group] = [default, *sorted(others)]
    return groups


@cache
def option_targets(group: str) -> dict[str, str]:
    """Return the `_target_` of each of a group's options. Every job asks, so no YAML is parsed."""
    return {
        file.stem: target
        for file in sorted((CONF / group).glob("*.yaml"))
        for target in re.findall(r"^_target_: (\S+)", file.read_text(), re.M)
    }


def option_of(group: str, target: object) -> str | None:
    """Return the built-in option that has this `_target_`, if there is one."""
    return next((name for name, own in option_targets(group).items() if own == target), None)


def built_in_options(group: str) -> dict[str, dict[str, Any]]:
    """Return the keys of each of a group's options, with those of any option that it extends."""
    names = sorted(file.stem for file in (CONF / group).glob("*.yaml"))
    files = {name: built_in_file(f"{group}/{name}") for name in names}
    options = {}
    for name, own in files.items():
        bases = (files[base] for base in own.pop("defaults", ()) if base in files)
        options[name] = {key: value for base in bases for key, value in base.items()} | own
    return options


def built_in_keys(group: str) -> set[str]:
    """Return every key that one of a group's built-in options has."""
    return {key for option in built_in_options(group).values() for key in option}


def default_training_collector() -> dict[str, Any]:
    """Return the `collector` of a training config that sets none of its keys."""
    shared, training = built_in_file("shared/collector"), built_in_file("train")["collector"]
    return shared | training | built_in_file("collector/single")


def built_in_file(name: str) -> dict[str, Any]:
    """Return the content of a file in conf/, which is named without `.yaml`."""
    return copy.deepcopy(_read_once(CONF / f"{name}.yaml"))


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a config file as Hydra would, but leave its interpolations unresolved."""
    from omegaconf import OmegaConf

    content = OmegaConf.to_container(OmegaConf.load(path))
    return {str(key): one for key, one in content.items()} if isinstance(content, dict) else {}


_read_once = cache(read_yaml)
