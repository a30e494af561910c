"""What a training run's config starts from: the defaults, or an earlier run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from rbtool.config.earlier_runs import resuming
from rbtool.config.inheriting import agent_choice
from rbtool.errors import InputError

Folder: TypeAlias = str | os.PathLike[str] | None


class Start(NamedTuple):
    overrides: list[str]
    config_dir: str | None
    config_name: str | None


def training_start(
    overrides: Sequence[str], resume: Folder, config_dir: Folder, config_name: str | None
) -> Start:
    if resume is None:
        agent = [] if config_name else agent_choice(overrides)
        return Start([*agent, *overrides], os.fspath(config_dir or "") or None, config_name)
    if config_dir or config_name:
        raise InputError(
            "A resumed run uses its own config. Remove --config-dir and --config-name."
        )
    run = Path(resume).expanduser()
    return Start(resuming(run, overrides), str(run), "config")
