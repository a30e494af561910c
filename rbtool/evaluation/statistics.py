"""Putting returns on a common scale, and the intervals around the scores of few runs.

Student's intervals come first. The rest follows Agarwal et al. (2021), "Deep Reinforcement Learning
at the Edge of the Statistical Precipice", whose bootstrap resamples the runs within each task.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbtool.data.steps import Array

LEVEL = 0.95
"""The confidence level of every interval."""
RESAMPLES = 10_000


def normalized(returns: Array, reference: Sequence[float]) -> Array:
    """Scale returns so that the lower reference score is 0 and the higher is 100."""
    low, high = reference
    return 100 * (returns - low) / (high - low)


def mean_interval(values: Sequence[float]) -> dict[str, Any]:
    """Return the mean, and Student's interval for it. A single value has no interval."""
    count, mean = len(values), float(np.mean(values))
    if count < 2:
        return {"n": count, "mean": mean, "low": None, "high": None}
    radius = float(_t_quantile(count - 1) * np.std(values, ddof=1) / np.sqrt(count))
    return {"n": count, "mean": mean, "low": mean - radius, "high": mean + radius}


def prediction_radius(values: Array) -> float:
    """Return how far from the mean of these values one more of them may fall."""
    count = len(values)
    return float(_t_quantile(count - 1) * values.std(ddof=1) * np.sqrt(1 + 1 / count))


def _t_quantile(freedom: int) -> float:
    """Return the half-width of Student's interval, in standard errors."""
    # With t = sqrt(freedom) * tan(angle), the density of the angle is cos^(freedom - 1).
    edges = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return float(np.sqrt(freedom) * np.tan(np.interp(LEVEL * mass[-1], mass, edges[1:])))


def interquartile_mean(tasks: Sequence[Array]) -> dict[str, Any]:
    """Return the mean of the middle half of all runs' scores, with its bootstrap interval.

    Each task counts as much as any other, however many runs it has.

    Args:
        tasks: The scores of each task's runs, all on one scale.
    """
    strata = sorted(sorted(scores) for scores in tasks)  # Then the runs' order changes nothing.
    scores = np.concatenate(strata)
    order = scores.argsort(kind="stable")
    shares = np.hstack(_run_shares([len(one) for one in strata])) / len(strata)
    return _with_interval(_mean_of_middle_half(scores[order], shares[:, order]))


def interquartile_band(curves: Array) -> tuple[Array, Array | None, Array | None]:
    """Return the interquartile mean of [run, step] scores at each step, and its interval's ends."""
    (shares,) = _run_shares([len(curves)])
    means = _mean_of_middle_half(np.sort(curves, axis=0), shares)
    return means[0], *_interval(means[1:])


def probability_of_improvement(own: Sequence[Array], rival: Sequence[Array]) -> dict[str, Any]:
    """Return the chance that an agent's run beats its rival's on a random task, with its interval.

    A tie counts as half a win. Scores are compared only within a task, so they need no one scale.

    Args:
        own: The scores of the agent's runs on each task.
        rival: Those of the other agent's runs, on the same tasks.
    """
    tasks = sorted((sorted(ours), sorted(theirs)) for ours, theirs in zip(own, rival, strict=True))
    shares = _run_shares([len(scores) for task in tasks for scores in task])
    chances = []
    for task, own_shares, rival_shares in zip(tasks, shares[::2], shares[1::2], strict=True):
        wins = (np.sign(np.subtract.outer(*task)) + 1) / 2
        chances.append(((own_shares @ wins) * rival_shares).sum(axis=1))
    # Shares such as thirds do not add up exactly, and a sure win must be 1.
    return _with_interval(np.mean(chances, axis=0).round(12))


def _run_shares(counts: Sequence[int]) -> list[Array]:
    """Return each run's share of its stratum: as it is in the first row, and then in each resample.

    A stratum of one run shows nothing of how runs vary, so with one there are no resamples.
    """
    generator = np.random.default_rng(0)
    resamples = RESAMPLES if min(counts) > 1 else 0
    shares = []
    for count in counts:
        drawn = generator.multinomial(count, np.full(count, 1 / count), size=resamples)
        shares.append(np.vstack([np.ones(count), drawn]) / count)
    return shares


def _mean_of_middle_half(scores: Array, shares: Array) -> Array:
    """Return the interquartile mean of sorted scores, for each row of their shares.

    As in `scipy.stats.trim_mean`, a quarter of the runs, rounded down, is cut from each end.
    """
    count = len(scores)
    cut = count // 4 / count
    ends = shares.cumsum(axis=1).clip(cut, 1 - cut)
    weights = np.diff(ends, axis=1, prepend=cut) / (1 - 2 * cut)
    middle = scores[count // 2]  # Counting from here, equal scores have exactly that mean.
    return middle + weights @ (scores - middle)


def _with_interval(estimates: Array) -> dict[str, Any]:
    """Describe a statistic, given its value and then its value in each resample."""
    figures = zip(("value", "low", "high"), (estimates[0], *_interval(estimates[1:])), strict=True)
    return {name: None if one is None else float(one) for name, one in figures}


def _interval(resampled: Array) -> tuple[Array, Array] | tuple[None, None]:
    if not len(resampled):
        return None, None
    low, high = np.quantile(resampled, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=0)
    return low, high
