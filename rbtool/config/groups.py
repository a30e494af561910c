"""Listing the config groups without importing Hydra, which would slow down `--help`."""

import re
from importlib import import_module
from pathlib import Path

CONF = Path(str(import_module("rbtool.conf").__file__)).parent
TRAIN_ONLY_ENVS = ("none",)
CLASS_GROUPS = ("agent", "collector", "logger", "policy", "sampler", "storage", "writer")
"""The groups whose `_target_` names a class, and whose other keys are its arguments."""


def group_options(command: str) -> dict[str, list[str]]:
    """Each group that a command composes, with its options, the default first."""
    defaults = re.findall(r"^  - (\w+): (\w+)$", (CONF / f"{command}.yaml").read_text(), re.M)
    return {
        group: sorted(
            (file.stem for file in (CONF / group).glob("*.yaml")),
            key=lambda option: (option != default, option),
        )
        for group, default in defaults
    }
