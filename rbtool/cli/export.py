"""`rbtool export`."""

from typing import Annotated, Any, Literal

import typer

from rbtool.cli.display import keep_output_clean, print_facts, print_json
from rbtool.wording import listed

EPILOG = """\b
Examples:
  rbtool export runs/cql policy.onnx
  rbtool export runs/cql policy.pt2 --checkpoint best
"""


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", hidden=True)],
    target: Annotated[str, typer.Argument(metavar="FILE", hidden=True)],
    checkpoint: Annotated[
        Literal["final", "best"] | None,
        typer.Option(help="Which policy; by default the final one."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Write a policy as a program that runs without rbtool.

    RUN is a run's folder or a policy file. FILE ends in .onnx, or in .pt2 for torch.export.
    """
    from rbtool.jobs.export import export

    with keep_output_clean():
        report = export(run, target, checkpoint=checkpoint, overwrite=overwrite)
    if as_json:
        print_json(report)
        return
    low, high = report["action_low"], report["action_high"]
    print_facts(
        f"Exported the {report['checkpoint']} policy of {run} to {target} ({report['format']})",
        {
            "Inputs": _tensors(report["inputs"]),
            "Columns": _names(report["observation_names"]),
            "Changed by": report["preprocessing"],
            "Output": _tensors(report["outputs"]),
            "Actions": _names(report["action_names"]),
            "Labels": _names(report["action_labels"]),
            "Bounds": None if low is None else f"{low} to {high}",
        },
    )


def _tensors(described: dict[str, Any]) -> str:
    return "; ".join(
        f"{name}: {one['dtype']} [{', '.join(map(str, ['batch', *one['shape']]))}]"
        for name, one in described.items()
    )


def _names(names: list[str] | None) -> str | None:
    return listed(names, 20) if names else None
