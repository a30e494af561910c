"""What a training run's config starts from: the defaults, or an earlier run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from rbtool.config.building import base_option
from rbtool.config.earlier_runs import resuming
from rbtool.config.inheriting import agent_choice
from rbtool.config.overrides import key_of, values_given
from rbtool.errors import InputError

Folder: TypeAlias = str | os.PathLike[str] | None


class Start(NamedTuple):
    overrides: list[str]
    config_dir: str | None
    config_name: str | None


def training_start(
    overrides: Sequence[str],
    resume: Folder,
    config_dir: Folder,
    config_name: str | None,
    trust: bool = False,
) -> Start:
    if resume is None:
        agent = [] if config_name else agent_choice(overrides) or _recipe_choice(overrides)
        return Start([*agent, *overrides], os.fspath(config_dir or "") or None, config_name)
    if config_dir or config_name:
        raise InputError(
            "A resumed run uses its own config. Remove --config-dir and --config-name."
        )
    run = Path(resume).expanduser()
    return Start(resuming(run, overrides, trust), str(run), "config")


def _recipe_choice(overrides: Sequence[str]) -> list[str]:
    """The override that makes a preset give a subclass the recipe of its base."""
    keys = set(map(key_of, overrides))
    if "agent" in keys or "preset" not in keys:
        return []
    bases = {base_option("agent", name) for name in values_given(overrides, "agent._target_")}
    return [f"agent={base}" for base in bases if base and len(bases) == 1]
