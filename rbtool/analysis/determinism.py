"""What decided a log's actions: the observation alone, or something that it lacks."""

from typing import NamedTuple

import numpy as np

from rbtool.analysis.regression import BLOCKS, predict, predict_linearly, time_blocks
from rbtool.data.steps import Array
from rbtool.data.strays import usual_range

FEWEST_ROWS = 100
# Steps this close in time are alike even where actions are random.
_NEARBY_ROWS = 25
_QUERIES, _QUICK_QUERIES, _AT_ONCE = 1000, 100, 100
_MOST_FEATURES, _MOST_QUADRATIC = 40, 6
_MOST_CHOICES, _FEWEST_CHOSEN = 256, 20
_MOST_COMPARED, _MOST_DIRECTIONS = 8, 12
FAR_BETTER = 0.15
"""The share of an action's unexplained variance that the previous row must explain."""
LONG_STRETCH = 100
"""In fewer rows, a policy of the episode's own cannot be told from a slow hidden cause."""


class Stretches(NamedTuple):
    """Runs of consecutive steps, each from one episode, laid end to end."""

    number: Array
    """The same for all rows of a stretch."""
    observations: Array
    actions: Array


class PastGain(NamedTuple):
    column: int
    """The action's column that the previous row helps most to predict."""
    share: float
    """How much of that column's unexplained variance it explains."""


def are_determined(observations: Array, actions: Array, rows: Array, discrete: bool) -> bool:
    """Return whether each action can be told from those taken in like states. In doubt, say no.

    The arrays are a sample in random order, and `rows` has its row numbers.
    """
    sound = _are_sound(observations, actions, discrete)
    states, actions, rows = _standardised(observations[sound]), actions[sound], rows[sound]
    if len(states) < FEWEST_ROWS:
        return False
    if discrete:
        choices = np.unique(actions)
        if len(choices) > _MOST_CHOICES:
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


def gain_from_past(steps: Stretches, discrete: bool) -> PastGain | None:
    """Return by how much the previous row predicts an action better, if it does so by far.

    The prediction to beat knows the observation, and in a long stretch, how the earlier actions
    followed from theirs. So long episodes that each come from another policy are not suspected.
    """
    sound = np.flatnonzero(_are_sound(steps.observations, steps.actions, discrete))
    numbers, observations, actions = (one[sound] for one in steps)
    later = 1 + np.flatnonzero((numbers[1:] == numbers[:-1]) & (np.diff(sound) == 1))
    if len(later) < FEWEST_ROWS:
        return None
    if discrete:
        choices, counts = np.unique(actions, return_counts=True)
        actions = (actions == choices[counts >= _FEWEST_CHOSEN][:_MOST_CHOICES]).astype(np.float64)
    columns = np.flatnonzero(np.ptp(actions, axis=0))[: 3 * _MOST_FEATURES]
    states, actions = _standardised(observations), _standardised(actions[:, columns])
    past = np.column_stack([states, actions])[later - 1]

    # Linear fits are quick, and clear most logs.
    linear, with_past = (
        _error(predict_linearly(inputs, actions[later]), actions[later])
        for inputs in (states[later], np.column_stack([states[later], past]))
    )
    if not (with_past < (1 - FAR_BETTER / 3) * linear).any():
        return None
    suspects = np.argsort(with_past / linear)[:_MOST_COMPARED]
    columns, actions, linear = columns[suspects], actions[:, suspects], linear[suspects]

    usual = predict(np.column_stack([states, _in_equal_states(states, actions)]), actions)
    known = np.column_stack([states, usual])
    known = np.column_stack([known, _own_habits(known, actions - usual, numbers)])[later]
    taken, past = actions[later], np.column_stack([past, usual[later - 1]])
    curved = np.minimum(linear, _error(usual[later], taken))
    without = np.minimum(curved, _error(predict(known, taken), taken))
    with_past = _error(predict(np.column_stack([known, past]), taken), taken)
    # A slow drift also passes for an episode's own policy, but the previous row is far more exact.
    without = np.where(with_past < 0.2 * without, curved, without)
    # Where states move smoothly, the previous action also reveals what the fits missed of a curved
    # or changing policy. That grows with what they did find of it, and with the number of columns.
    missed = 0.015 * (1 + states.shape[1]) * (linear - without) + 0.05 * (curved - without) + 1e-4
    shares = np.where(without - with_past > missed, 1 - with_past / without, 0)
    best = shares.argmax()
    return PastGain(int(columns[best]), float(shares[best])) if shares[best] >= FAR_BETTER else None


def _error(predictions: Array, actions: Array) -> Array:
    return np.square(predictions - actions).mean(0) + 1e-12


def _in_equal_states(states: Array, actions: Array) -> Array:
    """Return the mean action of distant rows with the very same observation, or else 0.

    No smooth fit can learn a policy over numbered states, such as the cells of a maze.
    """
    _, state = np.unique(states, axis=0, return_inverse=True)
    block = time_blocks(len(states))
    _, visit = np.unique(state * BLOCKS + block, return_inverse=True)

    def elsewhere(values: Array) -> Array:
        return np.bincount(state, values)[state] - np.bincount(visit, values)[visit]

    counts = elsewhere(np.ones(len(states))).clip(min=1)
    return np.column_stack([elsewhere(column) / counts for column in actions.T])


def _own_habits(known: Array, surprises: Array, numbers: Array) -> Array:
    """Predict how each action departs from the usual one, from the earlier rows of its stretch.

    There are two linear fits: a bold one for exact policies, and a cautious one for noisy ones.
    Both predict 0 in a short stretch.
    """
    directions = np.linalg.eigh(known.T @ known)[1][:, -_MOST_DIRECTIONS:]
    design = np.column_stack([np.ones(len(known)), known @ directions])
    ridges = np.multiply.outer([0.01, 3], np.eye(design.shape[1]))
    habits = np.zeros((len(known), len(ridges), surprises.shape[1]))
    for rows in np.split(np.arange(len(known)), 1 + np.flatnonzero(numbers[1:] != numbers[:-1])):
        if len(rows) < LONG_STRETCH:
            continue
        earlier = design[rows[:-1], None, :, None]
        grams = np.cumsum(earlier * earlier.mT, axis=0)
        moments = np.cumsum(earlier * surprises[rows[:-1], None, None], axis=0)
        weights = np.linalg.solve(grams + ridges, moments)
        habits[rows[1:]] = (design[rows[1:], None, :, None] * weights).sum(2)
    return habits.reshape(len(known), -1)


def _are_sound(observations: Array, actions: Array, discrete: bool) -> Array:
    """Return whether each row is finite and free of stray cells."""
    sound: Array = np.isfinite(np.column_stack([observations, actions])).all(axis=1)
    if sound.any():
        values = (observations if discrete else np.column_stack([observations, actions]))[sound]
        low, high = usual_range(values)
        sound[sound] = ((low <= values) & (values <= high)).all(1)
    return sound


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
