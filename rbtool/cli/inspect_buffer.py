"""`rbtool inspect-buffer`."""

from typing import TYPE_CHECKING, Annotated

import typer

from rbtool.cli.display import describe_spread, number, print_facts, print_json, print_table
from rbtool.cli.messages import FAILED, printable

if TYPE_CHECKING:
    from rbtool.analysis.summary import Summary

EPILOG = """\b
Examples:
  rbtool inspect-buffer data/cartpole --strict
  rbtool inspect-buffer pendulum.h5 --json
"""


def inspect_buffer(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A saved buffer or a dataset file.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Verify checksums; exit 1 on a warning or an error.")
    ] = False,
) -> None:
    """Summarise and check a buffer or dataset."""
    from rbtool.analysis.summary import summarize
    from rbtool.jobs.sources import open_source

    summary = summarize(open_source(path), checksums=strict)
    if as_json:
        print_json(summary.to_json())
    else:
        _print_summary(summary)
    if strict and any(problem.severity != "info" for problem in summary.problems):
        raise typer.Exit(FAILED)


def _print_summary(summary: "Summary") -> None:
    from rbtool.data.spaces import describe_space

    report, metadata = summary.to_json(), summary.metadata
    spaces = {"Observations": metadata.observation_space, "Actions": metadata.action_space}
    print_facts(
        f"{summary.source} ({summary.format})",
        {
            "Steps": "{steps:,}, of which {transitions:,} are transitions".format_map(report),
            "Episodes": "{episodes:,} finished ({terminated:,} terminated, {truncated:,} "
            "truncated), {unfinished_episodes:,} unfinished".format_map(report),
            "Return": describe_spread(report["return"]),
            "Length": describe_spread(report["length"]),
            "Environment": metadata.env or "not recorded",
            **{
                label: "space not recorded" if space is None else describe_space(space)
                for label, space in spaces.items()
            },
        },
    )
    figures = ("mean", "std", "min", "max")
    rows = [
        (key, str(field["shape"]), field["dtype"], *(number(field[name]) for name in figures))
        for key, field in report["fields"].items()
    ]
    if rows:
        print()
        print_table([("Field", "shape", "dtype", *figures), *rows], right_from=3)
    print()
    for problem in summary.problems:
        print(printable(f"{problem.severity.capitalize()}: {problem.message}"))
    if all(problem.severity == "info" for problem in summary.problems):
        print("No problems found.")
    for check in summary.skipped_checks:
        print(f"Not checked: {check}.")
