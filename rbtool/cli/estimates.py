"""Estimates from data, and their verdicts, in the terminal."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rbtool.cli.display import print_facts, print_table, print_wrapped

_MOST_ACTIONS = 6
_METHODS = {"model": "simulators learned from the data", "fqe": "fitted Q evaluation"}
_VERDICTS = {
    "better": "the policy is better than the behaviour in the data.",
    "worse": "the policy is worse than the behaviour in the data.",
    "cannot tell": "this data cannot tell whether the policy is better or worse.",
}


def print_estimate(report: Mapping[str, Any]) -> None:
    estimate = report["estimate"]
    print_facts(
        f"{report['checkpoint'].capitalize()} policy of {report['run']}, judged on {_data(report)}",
        {
            "Policy's value": _interval(estimate),
            "Data's value": _interval(estimate["data_value"]),
            "Improvement": _interval(estimate["improvement"]),
            "Method": _method(estimate),
        },
    )
    _print_meaning(estimate)
    for warning in estimate["warnings"]:
        print_wrapped(warning)
    is_close = estimate["verdict"] == "cannot tell" and not estimate["warnings"]
    reason = " The improvement's interval includes 0, and more data would narrow it." * is_close
    condition = f" {estimate['condition']}" * (estimate["verdict"] != "cannot tell")
    print_wrapped(f"Verdict: {_VERDICTS[estimate['verdict']]}{reason}{condition}")


def print_ranking(runs: Sequence[Mapping[str, Any]]) -> None:
    ranked = sorted(runs, key=lambda run: run["rank"])
    warnings = [(run["rank"], text) for run in ranked for text in run["estimate"]["warnings"]]
    print_facts(
        f"{len(runs)} runs, ranked on {_data(runs[0])}",
        {
            "Data's value": _interval(runs[0]["estimate"]["data_value"]),
            "Method": _METHODS[runs[0]["estimate"]["method"]],
        },
    )
    rows = [("Rank", "Run", "Policy", "Value", "Improvement", "Verdict")]
    for run in ranked:
        estimate = run["estimate"]
        figures = _interval(estimate), _interval(estimate["improvement"]), estimate["verdict"]
        rows.append((str(run["rank"]), run["run"], run["checkpoint"], *figures))
    print_table(rows)
    _print_meaning(runs[0]["estimate"])
    for text in dict.fromkeys(text for _, text in warnings):
        ranks = ", ".join(str(rank) for rank, own in warnings if own == text)
        print_wrapped(f"Rank {ranks}: {text}")
    if any(run["estimate"]["verdict"] != "cannot tell" for run in runs):
        print_wrapped(runs[0]["estimate"]["condition"])


def _data(report: Mapping[str, Any]) -> str:
    held = "held-out " * (report["part"] == "holdout")
    return f"{report['estimate']['steps']:,} {held}steps of {report['data']}"


def _method(estimate: Mapping[str, Any]) -> str:
    return f"{_METHODS[estimate['method']]}, {'' if estimate['converged'] else 'not '}converged"


def _interval(figures: Mapping[str, float]) -> str:
    # The digits end where the interval makes them meaningless.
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
        f"fitting anew on resamples of the {estimate['blocks']:,} {blocks}. It "
        "covers the luck of the data and of the fit, but not what the log leaves out."
    )
    if estimate["method"] == "fqe":
        print_wrapped(
            "Fitted Q evaluation cannot see whether a policy leads beyond the logged states. If "
            "it does, its value may be far off."
        )
    print()
    learned = estimate["learned"]
    rest = " --json lists the other actions." * (len(learned) > _MOST_ACTIONS)
    print_wrapped(
        f"Learned from the log: {' '.join(learned[:_MOST_ACTIONS])}{rest} If you know otherwise, "
        "say so in the schema's `effects`."
    )
    print()
