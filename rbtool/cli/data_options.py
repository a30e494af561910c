"""The options of every command that reads data."""

from typing import Annotated, TypeAlias

import typer

Schema: TypeAlias = Annotated[
    str | None, typer.Option(metavar="FILE", help="A YAML file that says how to read the data.")
]
AllowPickle: TypeAlias = Annotated[
    bool, typer.Option("--allow-pickle", help="Read pickles, which can run any code.")
]
