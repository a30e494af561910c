"""`rbtool evaluate`: score policies, in an environment or on logged data.

After the command comes the printing of returns, and then that of estimates from data.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import typer

from rbtool.cli.flags import (
    AllowPickle,
    AsJson,
    SchemaFile,
    Trust,
    WhichPolicy,
    option,
)
from rbtool.cli.output import (
    keep_output_clean,
    print_facts,
    print_groups,
    print_json,
    print_table,
    print_wrapped,
)
from rbtool.wording import counted, describe_spread, number

EPILOG = """\b
Examples:
  rbtool evaluate runs/cql
  rbtool evaluate runs/cql --episodes 100 --env CartPole-v1 --json
  rbtool evaluate runs/cql --checkpoint best --video episode.gif
  rbtool evaluate runs/sweep
  rbtool evaluate runs/cql --data logs/
"""

_MOST_ACTIONS = 6
_METHODS = {
    "model": "simulators learned from the data",
    "fqe": "fitted Q evaluation",
    "dr": "a doubly robust estimate",
}


def evaluate(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", hidden=True)],
    episodes: Annotated[
        int | None,
        option("N", "How many episodes to run; by default 20. Episode i is reset with seed i."),
    ] = None,
    env: Annotated[
        str | None, option("ID", "The Gymnasium id to run in; by default the run's own.")
    ] = None,
    checkpoint: WhichPolicy = None,
    video: Annotated[
        str | None, option("FILE", "Record the first episode as .gif or .mp4.")
    ] = None,
    trust: Trust = False,
    data: Annotated[
        list[str] | None,
        option("PATH", "Judge on this data, with no environment. Repeatable."),
    ] = None,
    schema: SchemaFile = None,
    allow_pickle: AllowPickle = False,
    part: Annotated[
        Literal["all", "holdout"] | None,
        typer.Option(
            help="Which steps to judge on; by default those that the runs held out, if any."
        ),
    ] = None,
    starts: Annotated[
        Literal["episodes", "all"] | None,
        typer.Option(
            help="Whether values count from episodes' starts or from all steps; by default all "
            "if episodes are few and long."
        ),
    ] = None,
    method: Annotated[
        Literal["model", "fqe", "dr"] | None,
        typer.Option(
            help="How to judge; by default doubly robust (dr) for one-step or tabular choices, "
            "else with a learned model where one fits, and else with fitted Q evaluation."
        ),
    ] = None,
    gamma: Annotated[
        float | None,
        option("G", "The discount of values; by default the run's."),
    ] = None,
    seed: Annotated[int | None, option("N", "The seed of judging on data; by default 0.")] = None,
    as_json: AsJson = False,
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
            _print_estimate(report)


def _print_run(report: dict[str, Any], video: str | None) -> None:
    from rbtool.data.metadata import EnvRecipe

    env = EnvRecipe.from_json(report["env"])
    which, episodes = report["checkpoint"].capitalize(), counted(report["episodes"], "episode")
    print_facts(
        f"{which} policy of {report['run']}, over {episodes} of {env}",
        {
            "Updates": _describe_updates(report),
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
        _print_ranking(runs)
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
        rows.append(
            [run["run"], run["checkpoint"], _describe_updates(run) or "-", *map(number, scores)]
        )
    normalised = any("normalized_return" in run for run in runs)
    print_table([row if normalised else row[:-1] for row in rows], right_from=2)


def _label(settings: dict[str, Any]) -> list[str]:
    """Return a group's first few settings, classes and the mode first. `--json` has them all."""
    ordered = sorted(settings, key=lambda key: not key.endswith(("._target_", "mode")))
    parts = [
        f"{key.removesuffix('._target_')}={str(settings[key]).removeprefix('rbtool.')}"
        for key in ordered
        if settings[key] is not None
    ]
    return parts if len(parts) <= 4 else [*parts[:3], "..."]


def _describe_updates(report: dict[str, Any]) -> str | None:
    if report["updates"] is None:
        return None
    return f"{report['updates']:,}" + ("" if report["finished"] else ", stopped early")


def _print_estimate(report: Mapping[str, Any]) -> None:
    estimate = report["estimate"]
    which = report["checkpoint"].capitalize()
    print_facts(
        f"{which} policy of {report['run']}, judged on {_describe_data(report)}",
        {
            "Policy's value": _describe_interval(estimate),
            "Data's value": _describe_interval(estimate["data_value"]),
            "Improvement": _describe_interval(estimate["improvement"]),
            **_describe_risks(estimate["risk"]),
            "Method": _describe_method(estimate),
        },
    )
    _print_meaning(estimate)
    for warning in estimate["warnings"]:
        print_wrapped(warning)
    print_wrapped(f"Verdict: {estimate['sentence'][0].lower()}{estimate['sentence'][1:]}")


def _print_ranking(runs: Sequence[Mapping[str, Any]]) -> None:
    ranked = sorted(runs, key=lambda run: run["rank"])
    warnings = [(run["rank"], text) for run in ranked for text in run["estimate"]["warnings"]]
    print_facts(
        f"{len(runs)} runs, ranked on {_describe_data(runs[0])}",
        {
            "Data's value": _describe_interval(runs[0]["estimate"]["data_value"]),
            "Data's risk": _describe_risks(runs[0]["estimate"]["risk"])["Data's risk"],
            "Method": _METHODS[runs[0]["estimate"]["method"]],
        },
    )
    rows = [
        ("Rank", "Run", "Policy", "Value", "Improvement", "Terminates", "Worst tenth", "Verdict")
    ]
    for run in ranked:
        estimate = run["estimate"]
        figures = (
            _describe_interval(estimate),
            _describe_interval(estimate["improvement"]),
            f"{risk['termination']:.1%}" if (risk := estimate["risk"]["policy"]) else "-",
            number(risk["worst_tenth"]) if risk else "-",
            estimate["verdict"],
        )
        rows.append((str(run["rank"]), run["run"], run["checkpoint"], *figures))
    print_table(rows)
    _print_meaning(runs[0]["estimate"])
    for text in dict.fromkeys(text for _, text in warnings):
        ranks = ", ".join(str(rank) for rank, own in warnings if own == text)
        print_wrapped(f"Rank {ranks}: {text}")
    condition = runs[0]["estimate"]["condition"]
    if condition and any(run["estimate"]["verdict"] != "cannot tell" for run in runs):
        print_wrapped(condition)


def _describe_data(report: Mapping[str, Any]) -> str:
    held = "held-out " if report["part"] == "holdout" else ""
    return f"{report['estimate']['steps']:,} {held}steps of {report['data']}"


def _describe_method(estimate: Mapping[str, Any]) -> str:
    return f"{_METHODS[estimate['method']]}, {'' if estimate['converged'] else 'not '}converged"


def _describe_risks(risk: Mapping[str, Any]) -> dict[str, str | None]:
    def describe(figures: Mapping[str, float]) -> str:
        worst = f"the worst tenth earn {number(figures['worst_tenth'])}"
        if not figures["termination"]:
            return f"no run terminates, and {worst}"
        return f"{figures['termination']:.1%} of runs terminate, and {worst}"

    return {
        "Policy's risk": describe(risk["policy"]) if risk["policy"] else "unknown to this method",
        "Data's risk": describe(risk["data"]),
    }


def _describe_interval(figures: Mapping[str, float]) -> str:
    """Format a value and its interval, with only the digits that the interval makes meaningful."""
    width = figures["high"] - figures["low"]
    places = max(0, 1 - math.floor(math.log10(width))) if width > 0 else 2
    value, low, high = (f"{figures[name]:z,.{places}f}" for name in ("value", "low", "high"))
    return f"{value} ({low} to {high})"


def _print_meaning(estimate: Mapping[str, Any]) -> None:
    starts = "any logged step" if estimate["starts"] == "all" else "an episode's start"
    blocks = "blocks of time" if estimate["resampled"] == "time" else "episodes"
    print()
    print_wrapped(
        f"A value is the sum of rewards from {starts}, discounted by {estimate['gamma']} a step "
        f"and not cut off at time limits. In brackets is a {estimate['level']:.0%} interval, from "
        f"resampling the {estimate['blocks']:,} {blocks}, widened by what checks of the method "
        f"showed. Risk is that of runs of up to {counted(estimate['risk']['steps'], 'step')}."
    )
    print()
    learned = estimate["learned"]
    rest = " --json lists the other actions." if len(learned) > _MOST_ACTIONS else ""
    print_wrapped(
        f"Learned from the log: {' '.join(learned[:_MOST_ACTIONS])}{rest} If you know otherwise, "
        "say so in the schema's `effects`."
    )
    if estimate["findings"]:
        print_wrapped(" ".join(estimate["findings"]))
    print()
