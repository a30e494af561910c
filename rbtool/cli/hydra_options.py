"""The options and help that the commands with Hydra configs share."""

from typing import Annotated, Literal, TypeAlias

import typer

from rbtool.cli.display import hanging
from rbtool.config.groups import TRAIN_ONLY_ENVS, group_options

Overrides: TypeAlias = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", hidden=True),
]
Out: TypeAlias = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="Sets out, for a path with any characters.")
]
Multirun: TypeAlias = Annotated[
    bool, typer.Option("--multirun", "-m", help="Run a job for each combination, as in seed=0,1.")
]
ConfigDir: TypeAlias = Annotated[
    str | None, typer.Option(metavar="FOLDER", help="A folder of your own configs and options.")
]
ConfigName: TypeAlias = Annotated[
    str | None, typer.Option(metavar="NAME", help="The config to start from.")
]
Cfg: TypeAlias = Annotated[
    Literal["job", "hydra", "all"] | None,
    typer.Option(help="Print the config, with every key, instead of running."),
]


def groups_help(*commands: str) -> str:
    groups: dict[str, list[str]] = {}
    for command in commands:
        groups = group_options(command) | groups
    if commands[0] == "collect":
        groups["env"] = [option for option in groups["env"] if option not in TRAIN_ONLY_ENVS]
    lines = [hanging(f"  {group:<10} ", ", ".join(names), 78) for group, names in groups.items()]
    return "\n".join(["\b", "Config groups, the default first:", *lines])
