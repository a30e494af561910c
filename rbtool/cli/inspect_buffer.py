"""`rbtool inspect-buffer`: summarise and check data. `inspection` prints what it finds."""

from typing import Annotated

import typer

from rbtool.cli.flags import (
    AllowPickle,
    AsJson,
    SchemaFile,
    option,
)
from rbtool.cli.output import FAILED, print_json, say
from rbtool.errors import InputError

EPILOG = """\b
Examples:
  rbtool inspect-buffer data/cartpole --strict
  rbtool inspect-buffer pendulum.h5 --html report.html
  rbtool inspect-buffer log.csv --write-schema schema.yaml
  rbtool inspect-buffer "logs/*.csv" --schema schema.yaml --episode 0
"""


def inspect_buffer(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", hidden=True)],
    schema: SchemaFile = None,
    allow_pickle: AllowPickle = False,
    as_json: AsJson = False,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict", help="Verify checksums too, and exit with 1 on a warning or an error."
        ),
    ] = False,
    html: Annotated[str | None, option("FILE", "Also write a web page with plots.")] = None,
    write_schema: Annotated[
        str | None,
        option("FILE", "Write how a log was read as a schema, or a draft if it needs one."),
    ] = None,
    episode: Annotated[
        int | None, option("N", "Print only the steps of episode N, counted from 0.")
    ] = None,
) -> None:
    """Summarise and check a buffer, a dataset or a log.

    A log may be several files, a folder or a quoted glob.
    """
    from rbtool.cli.inspection import print_episode, print_summary
    from rbtool.jobs.inspect_buffer import open_one, run_inspection

    if episode is not None and (strict or html or write_schema):
        raise InputError(
            "--episode only prints steps. Remove it, or --strict, --html and --write-schema."
        )
    if episode is not None:
        print_episode(open_one(paths, schema, allow_pickle), episode, as_json)
        return
    summary = run_inspection(paths, schema, allow_pickle, strict, html, write_schema)
    if as_json:
        print_json(summary.to_json())
    else:
        print_summary(summary)
    for file in filter(None, (html, write_schema)):
        say(f"Wrote {file}")
    if strict and any(problem.severity != "info" for problem in summary.problems):
        raise typer.Exit(FAILED)
