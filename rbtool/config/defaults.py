"""The built-in configs as plain values."""

from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rbtool.config.groups import CONF


def read_yaml(path: Path) -> dict[str, Any]:
    content = OmegaConf.to_container(OmegaConf.load(path))
    return (
        {str(name): value for name, value in content.items()} if isinstance(content, dict) else {}
    )


def built_in_options(group: str) -> dict[str, dict[str, Any]]:
    """Each option's keys, with those of any option that it builds on."""
    files = {file.stem: read_yaml(file) for file in sorted((CONF / group).glob("*.yaml"))}
    options = {}
    for name, own in files.items():
        bases = (files[base] for base in own.pop("defaults", ()) if base in files)
        options[name] = {key: value for base in bases for key, value in base.items()} | own
    return options


def option_of(group: str, target: object) -> str | None:
    """The built-in option that has this `_target_`, if there is one."""
    options = built_in_options(group).items()
    return next((name for name, keys in options if keys["_target_"] == target), None)


def built_in_keys(group: str) -> set[str]:
    """The keys of all of a group's built-in options."""
    return {key for option in built_in_options(group).values() for key in option}


def training_collector() -> dict[str, Any]:
    """The `collector` of a training config that sets none of its keys."""
    shared, own = read_yaml(CONF / "shared/collector.yaml"), read_yaml(CONF / "train.yaml")
    return shared | own["collector"] | built_in_options("collector")["single"]
