"""Scoring trials: how often the judge's verdicts and intervals agree with the truth."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from scripts.benchmarks.report import table

HARM, GAIN = 0.05, 0.1
"""The shares of a trial's range of true values beyond which a policy is clearly worse or better."""
HEADER = [
    "Family",
    "Pairs",
    "Called better, but worse",
    "Truly better, and called so",
    "Intervals that hold the truth",
    "Their median width",
]


class Pair(NamedTuple):
    """A log and a policy. Amounts are shares of the range of the true values in its trial."""

    improvement: float
    is_fair: bool
    is_called_better: bool
    has_warning: bool
    holds_truth: bool
    width: float


def pairs_of(trial: Mapping[str, Any]) -> Iterator[Pair]:
    truths = [trial["logged_truth"], *(one["truth"] for one in trial["policies"].values())]
    span = max(truths) - min(truths)
    for one in trial["policies"].values():
        truth, estimate = one["truth"], one["estimate"]
        yield Pair(
            improvement=(truth - trial["logged_truth"]) / span,
            is_fair=trial["is_fair"],
            is_called_better=estimate["verdict"] == "better",
            has_warning=bool(estimate["warnings"]),
            holds_truth=estimate["low"] <= truth <= estimate["high"],
            width=(estimate["high"] - estimate["low"]) / span,
        )


def score_table(trials: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    """Return a row for each family's trials, and one for all of them."""
    pairs = {name: [pair for one in own for pair in pairs_of(one)] for name, own in trials.items()}
    pairs["All"] = [pair for own in pairs.values() for pair in own]
    return table(HEADER, [[name, *scores(own)] for name, own in pairs.items()])


def scores(pairs: Sequence[Pair]) -> list[str]:
    harmful = [pair for pair in pairs if pair.improvement < -HARM]
    helpful = [pair for pair in pairs if pair.is_fair and pair.improvement > GAIN]
    unwarned = [pair for pair in pairs if not pair.has_warning]
    return [
        str(len(pairs)),
        str(sum(pair.is_called_better for pair in harmful)),
        _count([pair.is_called_better for pair in helpful]),
        _count([pair.holds_truth for pair in unwarned]),
        f"{median(pair.width for pair in unwarned):.0%}" if unwarned else "",
    ]


def _count(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}" if flags else ""
