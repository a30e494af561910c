"""`rbtool evaluate`: score policies, in an environment or on logged data.

After the command comes the printing of returns and comparisons, and then of estimates from data.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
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
    say,
)
from rbtool.evaluation.phrases import (
    METHODS,
    describe_data,
    describe_interval,
    describe_method,
    describe_risk,
    describe_updates,
    explain_risk,
    explain_values,
    limit_figures,
    risk_figures,
)
from rbtool.evaluation.tables import tables_of
from rbtool.wording import counted, describe_spread, number, printable

EPILOG = """\b
Examples:
  rbtool evaluate runs/cql
  rbtool evaluate runs/cql --episodes 100 --env CartPole-v1 --json
  rbtool evaluate runs/cql --checkpoint best --video episode.gif
  rbtool evaluate runs/sweep --figures paper
  rbtool evaluate runs/cql --data logs/ --html verdict.html
"""

_MOST_ACTIONS = 6
_MOST_PAIRS = 15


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
    html: Annotated[
        str | None, option("FILE", "Also write the verdict and its evidence as a web page.")
    ] = None,
    figures: Annotated[
        str | None,
        option("FOLDER", "Also write learning curves, and the tables as CSV, Markdown and LaTeX."),
    ] = None,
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
            html=html,
            figures=figures,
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
    if html:
        say(f"Wrote {html}")
    if figures is not None:
        say(f"Wrote the figures in {Path(figures)}")


def _print_run(report: dict[str, Any], video: str | None) -> None:
    from rbtool.data.metadata import EnvRecipe

    env = EnvRecipe.from_json(report["env"])
    which, episodes = report["checkpoint"].capitalize(), counted(report["episodes"], "episode")
    print_facts(
        f"{which} policy of {report['run']}, over {episodes} of {env}",
        {
            "Updates": describe_updates(report),
            "Policy's return": describe_spread(report["return"]),
            "Normalised": describe_spread(report.get("normalized_return")),
            "Success rate": _success_rate(report),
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
    has_seeds = len(report["groups"]) < len(runs)
    if "return" not in runs[0] and not has_seeds:
        return
    groups = [(_label(group["settings"]), group) for group in report["groups"]]
    print_groups("Return" if "return" in runs[0] else "Estimated value", groups)
    if has_seeds or len(report["tasks"]) > 1:
        _print_comparison(report)


def _print_comparison(report: dict[str, Any]) -> None:
    for table in tables_of(report):
        print()
        print_wrapped(table.caption)
        header, *body = table.rows
        shown = body[:_MOST_PAIRS] if table.name == "improvements" else body
        print_table([header, *shown], right_from=table.name_columns)
        if len(shown) < len(body):
            print(f"  --json and --figures have all {len(body):,} pairs.")


def _success_rate(run: Mapping[str, Any]) -> str | None:
    return f"{run['success_rate']:.1%}" if "success_rate" in run else None


def _print_returns(runs: list[dict[str, Any]]) -> None:
    print(f"{counted(len(runs), 'run')}, over {counted(runs[0]['episodes'], 'episode')} each")
    rows = [["Run", "Policy", "Updates", "Return", "Std", "Normalised", "Success"]]
    for run in runs:
        scores = (
            run["return"]["mean"],
            run["return"]["std"],
            run.get("normalized_return", {}).get("mean"),
        )
        names = run["run"], run["checkpoint"], describe_updates(run) or "-"
        rows.append([*names, *map(number, scores), _success_rate(run) or "-"])
    always = len(rows[0]) - 2
    columns = list(zip(*rows, strict=True))
    filled = [column for column in columns[always:] if set(column[1:]) != {"-"}]
    print_table(zip(*columns[:always], *filled, strict=True), right_from=2)


def _label(settings: dict[str, Any]) -> list[str]:
    """Return a group's first few settings, classes and the mode first. `--json` has them all."""
    ordered = sorted(settings, key=lambda key: not key.endswith(("._target_", "mode")))
    parts = [
        f"{key.removesuffix('._target_')}={str(settings[key]).removeprefix('rbtool.')}"
        for key in ordered
        if settings[key] is not None
    ]
    return parts if len(parts) <= 4 else [*parts[:3], "..."]


def _print_estimate(report: Mapping[str, Any]) -> None:
    estimate = report["estimate"]
    which = report["checkpoint"].capitalize()
    print_facts(
        f"{which} policy of {report['run']}, judged on {describe_data(report)}",
        {
            "Policy's value": describe_interval(estimate),
            "Data's value": describe_interval(estimate["data_value"]),
            "Improvement": describe_interval(estimate["improvement"]),
            "Policy's risk": describe_risk(estimate, "policy"),
            "Data's risk": describe_risk(estimate, "data"),
            "Method": describe_method(estimate),
        },
    )
    _print_limits([("", estimate)])
    _print_meaning(estimate)
    for warning in estimate["warnings"]:
        print_wrapped(warning)
    print_wrapped(f"Verdict: {estimate['sentence'][0].lower()}{estimate['sentence'][1:]}")


def _print_ranking(runs: Sequence[Mapping[str, Any]]) -> None:
    ranked = sorted(runs, key=lambda run: run["rank"])
    warnings = [(run["rank"], text) for run in ranked for text in run["estimate"]["warnings"]]
    print_facts(
        f"{len(runs)} runs, ranked on {describe_data(runs[0])}",
        {
            "Data's value": describe_interval(runs[0]["estimate"]["data_value"]),
            "Data's risk": describe_risk(runs[0]["estimate"], "data"),
            "Method": METHODS[runs[0]["estimate"]["method"]],
        },
    )
    rows = [
        ("Rank", "Run", "Policy", "Value", "Improvement", "Terminates", "Worst tenth", "Verdict")
    ]
    for run in ranked:
        estimate = run["estimate"]
        figures = (
            describe_interval(estimate),
            describe_interval(estimate["improvement"]),
            *risk_figures(estimate["risk"]["policy"]),
            estimate["verdict"],
        )
        rows.append((str(run["rank"]), run["run"], run["checkpoint"], *figures))
    print_table(rows)
    _print_limits([(str(run["rank"]), run["estimate"]) for run in ranked])
    _print_meaning(runs[0]["estimate"])
    for text in dict.fromkeys(text for _, text in warnings):
        ranks = ", ".join(str(rank) for rank, own in warnings if own == text)
        print_wrapped(f"Rank {ranks}: {text}")
    condition = runs[0]["estimate"]["condition"]
    if condition and any(run["estimate"]["verdict"] != "cannot tell" for run in runs):
        print_wrapped(condition)


def _print_limits(estimates: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
    """Tabulate the limits, given each estimate with its rank if there are several."""
    rows = [
        (rank, printable(one["limit"]), *limit_figures(one), one["outcome"])
        for rank, estimate in estimates
        for one in estimate["limits"]
    ]
    if rows:
        print("\nShare of steps that break a limit")
        header = ("Rank", "Limit", "Policy", "Data", "Outcome")
        print_table([row if estimates[0][0] else row[1:] for row in (header, *rows)])


def _print_meaning(estimate: Mapping[str, Any]) -> None:
    print()
    print_wrapped(f"{explain_values(estimate)} {explain_risk(estimate)}")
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
