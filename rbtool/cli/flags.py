"""The flags that several commands share, and the help on the config's groups."""

from typing import Annotated, Any, Literal, TypeAlias

import typer

from rbtool.cli.output import hanging
from rbtool.config.groups import TRAIN_ONLY_ENVS, group_options


def option(metavar: str, text: str) -> Any:
    """Declare a flag that takes a value. Its help text says what the default is."""
    return typer.Option(metavar=metavar, help=text, show_default=False)


AsJson: TypeAlias = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
SchemaFile: TypeAlias = Annotated[
    str | None, option("FILE", "A YAML file that says how to read the data.")
]
AllowPickle: TypeAlias = Annotated[
    bool, typer.Option("--allow-pickle", help="Read pickles, which can run any code.")
]
Trust: TypeAlias = Annotated[
    bool,
    typer.Option(
        "--trust", help="Let a run or its data import code and read environment variables."
    ),
]
WhichPolicy: TypeAlias = Annotated[
    Literal["final", "best"] | None,
    typer.Option(help="Which of the run's policies to use; by default the final one."),
]

# These belong to the commands that compose a config.
OverrideList: TypeAlias = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", hidden=True)
]
Out: TypeAlias = Annotated[
    str | None, option("FOLDER", "The same as out=FOLDER, for a path with any characters.")
]
Multirun: TypeAlias = Annotated[
    bool,
    typer.Option("--multirun", "-m", help="Run a job for each value of overrides like seed=0,1."),
]
ConfigDir: TypeAlias = Annotated[
    str | None, option("FOLDER", "A folder of your own configs and options.")
]
ConfigName: TypeAlias = Annotated[
    str | None, option("NAME", "The file in --config-dir to start from.")
]
Cfg: TypeAlias = Annotated[
    Literal["job", "hydra", "all"] | None,
    typer.Option(help="Print the config, with every key, instead of running."),
]


def groups_help(*commands: str) -> str:
    """List the config groups of some commands. The first command's defaults come first."""
    groups: dict[str, list[str]] = {}
    for command in commands:
        groups = group_options(command) | groups
    if commands[0] == "collect":
        groups["env"] = [name for name in groups["env"] if name not in TRAIN_ONLY_ENVS]
    lines = [hanging(f"  {group:<10} ", ", ".join(names), 78) for group, names in groups.items()]
    return "\n".join(["\b", "Config groups, the default first:", *lines])
