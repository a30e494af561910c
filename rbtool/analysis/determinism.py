"""Whether an action can be told from its observation, by the actions taken in like states."""

import numpy as np

from rbtool.data.steps import Array

FEWEST_ROWS = 100
# Steps this close in time are alike even where actions are random.
_NEARBY_ROWS = 25
_QUERIES, _QUICK_QUERIES, _AT_ONCE = 1000, 100, 100
_MOST_FEATURES, _MOST_QUADRATIC = 40, 6


def are_determined(observations: Array, actions: Array, rows: Array, discrete: bool) -> bool:
    """From a sample in random order, and its row numbers. No is the answer in any doubt."""
    finite = np.isfinite(observations).all(1) & np.isfinite(actions).all(1)
    states, actions, rows = _standardised(observations[finite]), actions[finite], rows[finite]
    if len(states) < FEWEST_ROWS:
        return False
    if discrete:
        choices = np.unique(actions)
        if len(choices) > 256:
            return False
        actions = (actions == choices).astype(np.float64)
    actions = _standardised(actions) if not discrete else actions
    if not actions.size or not actions.std(0).any():
        return True
    if not states.size:
        return False

    nearest = _neighbours(states, rows, np.arange(_QUICK_QUERIES), 1)[:, 0]
    unexplained = np.square(actions[nearest] - actions[:_QUICK_QUERIES]).mean() / 2
    if unexplained > 0.7 * actions.var(0).mean():
        return False

    queries = np.arange(min(_QUERIES, len(states)))
    fits = [
        _fit(states, actions, rows, part) for part in np.split(queries, queries[::_AT_ONCE][1:])
    ]
    found, truth = np.concatenate(fits), actions[queries]
    if not discrete:
        typical, high = np.quantile(np.abs(found - truth).max(1), [0.5, 0.9])
        return bool(typical < 0.02 and high < 0.15)  # In standard deviations of the action.
    # A fixed rule is missed only near its borders. Random choices strike anywhere.
    wrong, top = found.argmax(1) != truth.argmax(1), found.max(1)
    return bool(wrong.mean() < 0.08 and not wrong[top >= np.median(top)].any())


def _standardised(values: Array) -> Array:
    """Without constant columns, and reduced to the main directions if there are many."""
    if len(values):
        values = values[:, values.max(0) > values.min(0)]
        values = values / np.abs(values).max(0)  # Squares of huge values would overflow.
        values = (values - values.mean(0)) / values.std(0)
    if values.shape[1] > 3 * _MOST_FEATURES:
        values = values @ np.linalg.eigh(values.T @ values)[1][:, -_MOST_FEATURES:]
    return values


def _neighbours(states: Array, rows: Array, queries: Array, count: int) -> Array:
    """[queries, count], the nearest first."""
    points = states.astype(np.float32)
    distances = points[queries] @ (-2 * points.T)
    distances += np.square(points).sum(1)
    by_time, apart = np.argsort(rows), min(_NEARBY_ROWS, len(rows) // 50)
    spans = (np.searchsorted(rows[by_time], rows[queries] + n) for n in (-apart, apart + 1))
    for own, start, stop in zip(distances, *spans, strict=True):
        own[by_time[start:stop]] = np.inf
    if count == 1:
        return distances.argmin(1)[:, None]
    nearest = np.argpartition(distances, count)[:, :count]
    return np.take_along_axis(nearest, np.take_along_axis(distances, nearest, 1).argsort(1), 1)


def _fit(states: Array, actions: Array, rows: Array, queries: Array) -> Array:
    """The action at each query, by a low polynomial through its neighbours' actions."""
    size = states.shape[1]
    first, second = np.triu_indices(size if size <= _MOST_QUADRATIC else 0)
    count = min(2 * (size + len(first)) + 20, len(states) // 2)
    near = _neighbours(states, rows, queries, count)
    offsets = states[near] - states[queries, None]
    terms = [np.ones((*near.shape, 1)), offsets, offsets[..., first] * offsets[..., second]]
    design = np.concatenate(terms, axis=2)
    ridge = np.diag([0, *[1e-9 * count] * (design.shape[2] - 1)])
    fits = np.linalg.solve(design.mT @ design + ridge, design.mT @ actions[near])
    seen_before = np.all(offsets[:, 0] == 0, axis=1, keepdims=True)
    return np.where(seen_before, actions[near[:, 0]], fits[:, 0])
