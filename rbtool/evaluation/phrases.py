"""The judge's figures in words, as both the terminal and the page give them.

These functions read the JSON of `evaluate`, and need neither torch nor NumPy.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rbtool.wording import counted, number

METHODS = {
    "model": "simulators learned from the data",
    "fqe": "fitted Q evaluation",
    "dr": "a doubly robust estimate",
}

_SMALL, _LARGE = 1e-4, 1e12
"""Numbers beyond these sizes are written with a power of ten."""
_MOST_DIGITS = 12


def numbers_to(step: float, values: Sequence[float]) -> list[str]:
    """Format values alike, down to the decimal place of the first digit of `step`."""
    largest = max(map(abs, values), default=0)
    if not (step > 0 and math.isfinite(step + largest)):
        return [number(value) for value in values]
    first, last = (math.floor(math.log10(size) + 1e-9) for size in (largest or step, step))
    last = max(last, first + 1 - _MOST_DIGITS)
    if _SMALL <= max(largest, step) < _LARGE:
        return [f"{value:z,.{max(0, -last)}f}" for value in values]
    places = max(0, first - last)
    return [f"{value / 10.0**first:z.{places}f}e{first}" if value else "0" for value in values]


def describe_interval(figures: Mapping[str, float]) -> str:
    """Format a value and its interval, with only the digits that the interval makes meaningful."""
    step = (figures["high"] - figures["low"]) / 10 or 0.01
    value, low, high = numbers_to(step, [figures[name] for name in ("value", "low", "high")])
    return f"{value} ({low} to {high})"


def risk_figures(risk: Mapping[str, float] | None) -> tuple[str, str]:
    """Return the share of runs that terminate, and what the worst tenth earn."""
    return (f"{risk['termination']:.1%}", number(risk["worst_tenth"])) if risk else ("-", "-")


def describe_risk(estimate: Mapping[str, Any], whose: str) -> str:
    """Describe the risk of the "policy" or of the "data"."""
    if not (risk := estimate["risk"][whose]):
        return "unknown to this method"
    share, worst = risk_figures(risk)
    if _is_one_step(estimate):
        return f"the worst tenth of decisions earn {worst}"
    ending = f"{share} of runs terminate" if risk["termination"] else "no run terminates"
    return f"{ending}, and the worst tenth earn {worst}"


def percentage(share: float | None) -> str:
    """Format a share of steps, so that a rare event does not show as none."""
    if share is None:
        return "unknown"
    return f"{numbers_to(min(10 * share, 1), [100 * share])[0]}%"


def limit_figures(finding: Mapping[str, Any]) -> tuple[str, str]:
    """Return the shares of the policy's steps and of the data's that break a limit."""
    own, logged = finding["policy"], percentage(finding["data"])
    if own is None:
        return "unknown", logged
    value, low, high = (percentage(own[name]) for name in ("value", "low", "high"))
    return value if low == high else f"{value} ({low} to {high})", logged


def describe_data(report: Mapping[str, Any]) -> str:
    held = "held-out " if report["part"] == "holdout" else ""
    return f"{report['estimate']['steps']:,} {held}steps of {report['data']}"


def describe_method(estimate: Mapping[str, Any]) -> str:
    return f"{METHODS[estimate['method']]}, {'' if estimate['converged'] else 'not '}converged"


def describe_updates(report: Mapping[str, Any]) -> str | None:
    if report["updates"] is None:
        return None
    return f"{report['updates']:,}" + ("" if report["finished"] else ", stopped early")


def describe_starts(estimate: Mapping[str, Any]) -> str:
    return "any logged step" if estimate["starts"] == "all" else "an episode's start"


def explain_values(estimate: Mapping[str, Any]) -> str:
    blocks = "blocks of time" if estimate["resampled"] == "time" else "episodes"
    meaning = (
        f"the sum of rewards from {describe_starts(estimate)}, discounted by {estimate['gamma']} a "
        "step and not cut off at time limits"
    )
    return (
        f"A value is {'the mean reward of a decision' if _is_one_step(estimate) else meaning}. "
        "In brackets is a "
        f"{estimate['level']:.0%} interval, from resampling the {estimate['blocks']:,} {blocks}, "
        "widened by what checks of the method showed."
    )


def explain_risk(estimate: Mapping[str, Any]) -> str:
    return f"Risk is that of runs of up to {counted(estimate['risk']['steps'], 'step')}."


def _is_one_step(estimate: Mapping[str, Any]) -> bool:
    risk = estimate["risk"]
    return bool(risk["steps"] == 1 and risk["data"]["termination"] == 1)
