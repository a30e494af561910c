"""`rbtool export`: write a policy as a program that runs without rbtool."""

from typing import Annotated, Any

import typer

from rbtool.cli.flags import AsJson, WhichPolicy
from rbtool.cli.output import keep_output_clean, print_facts, print_json
from rbtool.wording import counted, listed

EPILOG = """\b
Examples:
  rbtool export runs/cql policy.onnx
  rbtool export runs/cql policy.pt2 --checkpoint best
"""


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", hidden=True)],
    target: Annotated[str, typer.Argument(metavar="FILE", hidden=True)],
    checkpoint: WhichPolicy = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace FILE if it already exists.")
    ] = False,
    familiar: Annotated[
        bool | None,
        typer.Option(
            "--familiar/--no-familiar",
            help="Also give the flag `familiar`. It is on, but for a .pt2 without a memory.",
            show_default=False,
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a policy as a program that runs without rbtool.

    RUN is a run's folder or a policy file. FILE ends in .onnx, or in .pt2 for torch.export.
    """
    from rbtool.data.action_parts import describe_labels
    from rbtool.jobs.export import export

    with keep_output_clean():
        report = export(run, target, checkpoint=checkpoint, overwrite=overwrite, familiar=familiar)
    if as_json:
        print_json(report)
        return
    low, high = report["action_low"], report["action_high"]
    print_facts(
        f"Exported the {report['checkpoint']} policy of {run} to {target} ({report['format']})",
        {
            "Inputs": _describe_tensors(report["inputs"]),
            "Columns": _listed_names(report["observation_names"]),
            "Categories": _describe_categories(report["observation_labels"] or {}),
            "Clock": report["clock"]
            and f"local time, in {report['clock']['zone'] or 'the zone of the log'}",
            "Changed by": report["preprocessing"],
            "Outputs": _describe_tensors(report["outputs"]),
            "Actions": _listed_names(report["action_names"]),
            "Labels": _listed_names(describe_labels(report["action_labels"])),
            "Bounds": None if low is None else _describe_bounds(low, high),
            "Max change": report["max_change"]
            and _describe_changes(report["max_change"], report["action_names"]),
            "Memory": report["memory_layout"] and _describe_memory(report),
            "Step": report["sample_period"] and f"{report['sample_period']:g} s",
        },
    )


def _describe_tensors(described: dict[str, Any]) -> str:
    return "; ".join(
        f"{name}: {one['dtype']} [{', '.join(map(str, ['batch', *one['shape']]))}]"
        for name, one in described.items()
    )


def _describe_categories(labels: dict[str, list[str]]) -> str | None:
    return "; ".join(f"{name}: {listed(own, 20)}" for name, own in labels.items()) or None


def _describe_bounds(low: Any, high: Any) -> str:
    if isinstance(low, dict):
        return "; ".join(f"{part}: {low[part]} to {high[part]}" for part in low)
    return f"{low} to {high}"


def _describe_changes(changes: list[float | None], names: list[str] | None) -> str:
    sizes = ["any" if change is None else f"{change:g}" for change in changes]
    if names and len(names) == len(sizes):
        sizes = [f"{name}: {size}" for name, size in zip(names, sizes, strict=True)]
    return listed(sizes, 20)


def _describe_memory(report: dict[str, Any]) -> str:
    held = "the network's own" if "network" in report["memory_layout"] else "the last action"
    held = counted(report["history"], "step") if report["history"] else held
    return f"{held}; pass zeros to begin an episode, and after that the last next_memory"


def _listed_names(names: list[str] | None) -> str | None:
    return listed(names, 20) if names else None
