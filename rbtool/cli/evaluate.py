"""`rbtool evaluate`."""

from typing import Annotated, Any, Literal

import typer

from rbtool.cli import data_options
from rbtool.cli.display import keep_output_clean, print_facts, print_groups, print_json, print_table
from rbtool.cli.estimates import print_estimate, print_ranking
from rbtool.wording import counted, describe_spread, number

EPILOG = """\b
Examples:
  rbtool evaluate runs/cql
  rbtool evaluate runs/cql --episodes 100 --env CartPole-v1 --json
  rbtool evaluate runs/cql --checkpoint best --video episode.gif
  rbtool evaluate runs/sweep
  rbtool evaluate runs/cql --data logs/
"""


def evaluate(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", hidden=True)],
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="By default 20. Episode i is reset with seed i.")
    ] = None,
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
        bool,
        typer.Option("--trust", help="Import the code and read the variables that a run names."),
    ] = False,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="Judge on this data, with no environment. Repeatable."),
    ] = None,
    schema: data_options.Schema = None,
    allow_pickle: data_options.AllowPickle = False,
    part: Annotated[
        Literal["all", "holdout"] | None,
        typer.Option(help="Of the data; by default what the runs held out, where there is some."),
    ] = None,
    starts: Annotated[
        Literal["episodes", "all"] | None,
        typer.Option(help="The states to value; by default all if episodes are few and long."),
    ] = None,
    method: Annotated[
        Literal["model", "fqe"] | None,
        typer.Option(help="By default a learned model where one fits, else fitted Q evaluation."),
    ] = None,
    gamma: Annotated[
        float | None,
        typer.Option(metavar="G", help="The discount of values; by default the run's."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Of the resampling; by default 0.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Score policies, in an environment or on logged data.

    Each RUN is the folder of a run or of a sweep, or a policy file.
    """
    from rbtool.jobs.evaluate import evaluate

    with keep_output_clean():
        report = evaluate(
            runs,
            episodes=episodes,
            env=env,
            checkpoint=checkpoint,
            video=video,
            trust=trust,
            data=data or None,
            schema=schema,
            allow_pickle=allow_pickle,
            part=part,
            starts=starts,
            method=method,
            gamma=gamma,
            seed=seed,
        )
    if as_json:
        print_json(report)
    elif "runs" in report:
        _print_runs(report)
    else:
        if "return" in report:
            _print_run(report, video)
        if "estimate" in report:
            print_estimate(report)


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
    if "return" in runs[0]:
        _print_returns(runs)
    if "estimate" in runs[0]:
        print_ranking(runs)
    if "return" not in runs[0] and len(report["groups"]) == len(runs):
        return
    groups = [(_label(group["settings"]), group) for group in report["groups"]]
    print_groups("Return" if "return" in runs[0] else "Estimated value", groups)


def _print_returns(runs: list[dict[str, Any]]) -> None:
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
