"""`rbtool evaluate`."""

from typing import Annotated, Any, Literal

import typer

from rbtool.cli.display import keep_output_clean, print_facts, print_groups, print_json, print_table
from rbtool.wording import counted, describe_spread, number

EPILOG = """\b
Examples:
  rbtool evaluate runs/cql
  rbtool evaluate runs/cql --episodes 100 --env CartPole-v1 --json
  rbtool evaluate runs/cql --checkpoint best --video episode.gif
  rbtool evaluate runs/sweep
"""


def evaluate(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="Folders of runs or of sweeps, or policy files."),
    ],
    episodes: Annotated[int, typer.Option(help="Episode i is reset with seed i.")] = 20,
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="A Gymnasium id; by default the run's own.")
    ] = None,
    checkpoint: Annotated[
        Literal["final", "best"] | None,
        typer.Option(help="Which policy; by default the final one."),
    ] = None,
    video: Annotated[
        str | None, typer.Option(metavar="FILE", help="Record the first episode as .gif or .mp4.")
    ] = None,
    trust: Annotated[
        bool, typer.Option("--trust", help="Import the environment's code that the run names.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score the policies of runs, acting deterministically."""
    from rbtool.jobs.evaluate import evaluate

    with keep_output_clean():
        report = evaluate(
            runs, episodes=episodes, env=env, checkpoint=checkpoint, video=video, trust=trust
        )
    if as_json:
        print_json(report)
    elif "runs" in report:
        _print_runs(report)
    else:
        _print_run(report, video)


def _print_run(report: dict[str, Any], video: str | None) -> None:
    from rbtool.data.metadata import EnvRecipe

    env = EnvRecipe.from_json(report["env"])
    which, episodes = report["checkpoint"].capitalize(), counted(report["episodes"], "episode")
    print_facts(
        f"{which} policy of {report['run']}, over {episodes} of {env}",
        {
            "Updates": _updates(report),
            "Policy's return": describe_spread(report["return"]),
            "Normalised": describe_spread(report.get("normalized_return")),
            "Data's return": describe_spread(report["data_return"]),
            "Video": video,
        },
    )


def _print_runs(report: dict[str, Any]) -> None:
    runs = report["runs"]
    print(f"{counted(len(runs), 'run')}, over {counted(runs[0]['episodes'], 'episode')} each")
    rows = [["Run", "Policy", "Updates", "Return", "Std", "Normalised"]]
    for run in runs:
        scores = (
            run["return"]["mean"],
            run["return"]["std"],
            run.get("normalized_return", {}).get("mean"),
        )
        rows.append([run["run"], run["checkpoint"], _updates(run) or "-", *map(number, scores)])
    normalised = any("normalized_return" in run for run in runs)
    print_table([row if normalised else row[:-1] for row in rows], right_from=2)
    print_groups("Return", [(_label(group["settings"]), group) for group in report["groups"]])


def _label(settings: dict[str, Any]) -> list[str]:
    """The first few settings, with classes and the mode ahead of the rest. --json has them all."""
    ordered = sorted(settings, key=lambda key: not key.endswith(("._target_", "mode")))
    parts = [
        f"{key.removesuffix('._target_')}={str(settings[key]).removeprefix('rbtool.')}"
        for key in ordered
        if settings[key] is not None
    ]
    return parts if len(parts) <= 4 else [*parts[:3], "..."]


def _updates(report: dict[str, Any]) -> str | None:
    if report["updates"] is None:
        return None
    return f"{report['updates']:,}" + ("" if report["finished"] else ", stopped early")
