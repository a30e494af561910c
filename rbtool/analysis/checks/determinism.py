"""Checks on what decided the actions: the observation alone, or something that it lacks.

Both spoil a log. If the observation determines the action, the log never shows what another action
would have done. If something unobserved drove the actions, its effects pass for theirs.

The check comes first. Then come its three methods, `are_determined`, `_gain_from_past` and
`_fault_of_jitter`, each with its thresholds and helpers.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rbtool.analysis.checks.base import (
    Check,
    CheckSkipped,
    FaultyRows,
    name_dimensions,
    warning_unless_collected,
)
from rbtool.analysis.episodes import Chunk
from rbtool.analysis.regression import BLOCKS, predict, predict_linearly, time_blocks
from rbtool.analysis.sample import MOST_VALUES, Reservoir, as_vectors
from rbtool.analysis.summary import Summary, is_discrete
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    INPUTS,
    OBSERVATION,
    PLANNED_ACTION,
    PROPENSITY,
    UNOBSERVED,
    Array,
    Key,
    Steps,
    fields_under,
)
from rbtool.data.strays import usual_range
from rbtool.logs.categories import MOST_FLAGS, categories_of, with_flags

CONTRADICTED_PLAN = "contradicted_plan"
SETTLING_A_CAUSE = (
    "Log that cause, or randomise the actions afresh at each step and name the `planned_action` "
    "or, for choices, the `propensity` in the schema."
)
"""The advice in a warning of a hidden cause."""
_BEYOND_PROPENSITIES = "The `propensity` corrects a lasting cause only in part, so log that too."

FEWEST_ROWS = 100
"""The fewest rows to which a model is fitted."""
_MOST_CHOICES = 256
_MOST_COLUMNS = 120
_MAIN_DIRECTIONS = 40
"""More than `_MOST_COLUMNS` are reduced to this many principal components."""
_STRETCH_ROWS = 1000
"""A stretch is up to this many consecutive steps of one episode."""
_LONG_STRETCH = 100
"""The rows that a stretch needs to tell an episode's own policy from a slow hidden cause."""


class DeterminedActions(Check):
    """Finds actions that the observation decides alone, or that something outside it drives.

    Args:
        reads_plan: Whether a planned action counts, if the data has one.
    """

    name = "determined actions"
    is_costly = True

    def __init__(self, dataset: Dataset, *, reads_plan: bool = True) -> None:
        super().__init__(dataset)
        self._stretches, self._reads_plan = Reservoir(), reads_plan
        # A wider category keeps its codes, which at least tell its states apart.
        self._categories = [
            one for one in categories_of(dataset.metadata) if len(one.labels) <= MOST_FLAGS
        ]

    def update(self, chunk: Chunk) -> None:
        """Sample whole stretches, since the summary's sample has no consecutive steps."""
        if (links := chunk.links) is None:
            return
        stretches = (links.episodes << 32) + links.positions // _STRETCH_ROWS
        rows = self._stretches.candidates(stretches)
        roots = OBSERVATION, ACTION, ACTION_MASK, INPUTS, UNOBSERVED
        seen, actions, *beside = (as_vectors(chunk.steps, root, rows) for root in roots)
        if actions is None:
            return
        steps = {ACTION: actions}
        plan = as_vectors(chunk.steps, PLANNED_ACTION, rows) if self._reads_plan else None
        if plan is not None and plan.shape == actions.shape:
            steps[PLANNED_ACTION] = plan
        elif seen is None:
            return
        seen = None if seen is None else with_flags(seen, self._categories)
        known = (seen, *beside, steps.get(PLANNED_ACTION))
        steps[OBSERVATION] = np.hstack([one for one in known if one is not None])
        row_bytes = stretches.itemsize + sum(one[:1].nbytes for one in steps.values())
        self._stretches.add(stretches[rows], steps, row_bytes)

    def problems(self, summary: Summary) -> Iterator[Problem]:
        sample = summary.sample
        observations, actions = (as_vectors(sample.steps, root) for root in (OBSERVATION, ACTION))
        if observations is None or actions is None:
            raise CheckSkipped("the observations and actions are not both vectors of numbers")
        if len(actions) < FEWEST_ROWS:
            raise CheckSkipped(f"the data has fewer than {FEWEST_ROWS} steps")
        observations = with_flags(observations, self._categories)
        # A thermostat passes for determined too, but its memory is the more exact cause.
        held = self._held_columns()
        if problem := self.unobserved_cause(summary, held) or self._lasting_actions(summary, held):
            yield problem
        elif are_parts_determined(observations, actions, sample.rows, _are_choices(summary)):
            message = (
                "The observation all but fully determines the action, so the data never shows "
                "what another action would have done. It can be cloned, but hardly improved on or "
                "used to judge another policy. Log some steps with varied actions."
            )
            severity, rows = warning_unless_collected(summary), FaultyRows.of(sample.rows).first
            yield Problem("deterministic_actions", severity, message, rows, "action")

    def unobserved_cause(self, summary: Summary, spared: Collection[int] = ()) -> Problem | None:
        """Return the problem, if the previous row predicts the action far better.

        Where a plan is logged, any cause is taken to act through it, unless the log refutes that.

        Args:
            spared: The action's columns that are not tested.
        """
        stretches, steps = self._stretches.sample()
        if PLANNED_ACTION in steps and not any(_are_choices(summary)):
            return _contradicted_plan(steps, stretches, summary)
        if not (gain := self._first_gain(summary, lambda column: column not in spared)):
            return None
        name = _action_name(summary, gain.column)
        advice = settling_a_cause(_are_choices(summary))
        advice = _BEYOND_PROPENSITIES if PROPENSITY in summary.fields else advice
        message = (
            f"The previous row predicts {name} far better than the observation does: it explains "
            f"{gain.share:.0%} of what is left. So something outside the observation drove the "
            "actions, such as a controller's integrator or hysteresis, or a disturbance that an "
            f"operator saw, and its effects can be mistaken for theirs. {advice} "
            "Episodes from different policies look the same if they have under "
            f"{_LONG_STRETCH} steps or little noise. In that case, use one policy's episodes."
        )
        return Problem("unobserved_cause", warning_unless_collected(summary), message, (), "action")

    def _held_columns(self) -> list[int]:
        """Return the action's columns that stay put, whatever set them."""
        stretches, steps = self._stretches.sample()
        if not steps or PLANNED_ACTION in steps:
            return []
        columns = enumerate(steps[ACTION].T[:_MOST_COLUMNS])
        return [place for place, own in columns if _is_held(steps[OBSERVATION], own, stretches)]

    def _lasting_actions(self, summary: Summary, held: Collection[int]) -> Problem | None:
        """Return a note, if the previous row predicts one of these columns far better."""
        if not (gain := self._first_gain(summary, lambda column: column in held)):
            return None
        message = (
            f"The previous row predicts {_action_name(summary, gain.column)} far better than the "
            "observation does, but it would do so for any switch or setpoint that stays put. So "
            "this check cannot tell whether something outside the observation set it. If an "
            "operator or a controller went by something else, log that. The judge looks closer."
        )
        return Problem("unobserved_cause", "info", message, (), "action")

    def _first_gain(self, summary: Summary, is_tested: Callable[[int], bool]) -> "_PastGain | None":
        """Return the first tested column that the previous row predicts far better."""
        stretches, steps = self._stretches.sample()
        sizes = [field.mean.size for field in summary.fields_under(OBSERVATION).values()]
        # A picture is left out of the vectors, and may well be what the actions followed.
        if not steps or max(sizes) > MOST_VALUES:
            return None
        for group, discrete in _groups(_are_choices(summary)):
            if columns := list(filter(is_tested, group)):
                actions = steps[ACTION][:, columns]
                if gain := _gain_from_past(steps[OBSERVATION], actions, stretches, discrete):
                    return gain._replace(column=columns[0 if discrete else gain.column])
        return None


def settling_a_cause(are_choices: Sequence[bool]) -> str:
    """Return the advice on a hidden cause. A mixed action takes no plan and no propensity."""
    return "Log that cause." if any(are_choices) and len(are_choices) > 1 else SETTLING_A_CAUSE


def _contradicted_plan(steps: Steps, stretches: Array, summary: Summary) -> Problem | None:
    sound = _are_sound(steps[OBSERVATION], steps[ACTION], discrete=False)
    states, actions, plans = (steps[key][sound] for key in (OBSERVATION, ACTION, PLANNED_ACTION))
    states = _standardize(states)
    for column, (taken, planned) in enumerate(zip(actions.T, plans.T, strict=True)):
        if fault := _fault_of_jitter(states, taken, planned, stretches[sound]):
            message = (
                f"The difference between {_action_name(summary, column)} and its `planned_action` "
                f"{fault}. So it is no random jitter, and rules out no hidden cause. Log the plan "
                "in the action's units and order, and add only noise that is drawn afresh at each "
                "step. Otherwise, remove `planned_action`."
            )
            return Problem(CONTRADICTED_PLAN, "warning", message, (), "action")
    return None


def _action_name(summary: Summary, column: int) -> str:
    key, cell = _action_cells(summary)[column]
    return name_dimensions(summary, {key: [cell]})


def _action_cells(summary: Summary) -> list[tuple[Key, int]]:
    """Return the field and the cell of each column that `as_vectors` gives of the action."""
    first = {
        ACTION + key: rows[:1] for key, rows in fields_under(summary.sample.steps, ACTION).items()
    }
    vectors = {key: as_vectors(first, key) for key in first}
    return [
        (key, cell) for key, row in vectors.items() if row is not None for cell in range(row.size)
    ]


def _are_choices(summary: Summary) -> list[bool]:
    return [is_discrete(summary, key) for key, _ in _action_cells(summary)]


def _groups(are_choices: Sequence[bool]) -> Iterator[tuple[list[int], bool]]:
    """Yield the columns that are tested together, and whether they are a choice or amounts."""
    if amounts := [column for column, is_choice in enumerate(are_choices) if not is_choice]:
        yield amounts, False
    for column in np.flatnonzero(are_choices)[:_MOST_COLUMNS].tolist():
        yield [column], True


# Whether the observation determines the action

_QUICK_QUERIES = 100
_QUERIES = 1000
_QUERIES_AT_ONCE = 100
_CLEARLY_VARIED = 0.7
"""Actions are varied if the nearest neighbour leaves this share of their variance unexplained."""
_MOST_MEDIAN_MISS = 0.02
_MOST_LARGE_MISS = 0.15
"""These bound the median and the ninth decile of the misses, in standard deviations."""
_MOST_WRONG_CHOICES = 0.08
_NEARBY_ROWS = 25
"""Steps this close in time are alike even where actions are random, so they are no neighbours."""
_MOST_QUADRATIC_COLUMNS = 6


def are_parts_determined(
    observations: Array, actions: Array, rows: Array, are_choices: Sequence[bool]
) -> bool:
    """Return whether every part of the actions follows from the state, as `are_determined` tells.

    Args:
        are_choices: Whether each column of the actions numbers the options of a choice.
    """
    groups = _groups(are_choices)
    return all(are_determined(observations, actions[:, own], rows, kind) for own, kind in groups)


def are_determined(observations: Array, actions: Array, rows: Array, discrete: bool) -> bool:
    """Return whether each action can be told from those taken in like states. In doubt, say no.

    The arrays are a sample in random order, and `rows` has its row numbers. A first look at the
    nearest neighbours of a few rows clears most logs. Otherwise, the actions of more rows are
    predicted by a polynomial through their neighbours, and nearly all must be met.
    """
    sound = _are_sound(observations, actions, discrete)
    states, actions, rows = _standardize(observations[sound]), actions[sound], rows[sound]
    if len(states) < FEWEST_ROWS:
        return False
    if discrete:
        choices = np.unique(actions)
        if len(choices) > _MOST_CHOICES:
            return False
        actions = (actions == choices).astype(np.float64)
    else:
        actions = _standardize(actions)
    if not actions.size or not actions.std(axis=0).any():
        return True
    if not states.size:
        return False

    nearest = _find_neighbours(states, rows, np.arange(_QUICK_QUERIES), 1)[:, 0]
    # The difference of two independent draws has twice their variance.
    unexplained = np.square(actions[nearest] - actions[:_QUICK_QUERIES]).mean() / 2
    if unexplained > _CLEARLY_VARIED * actions.var(axis=0).mean():
        return False

    queries = np.arange(min(_QUERIES, len(states)))
    batches = np.split(queries, range(_QUERIES_AT_ONCE, len(queries), _QUERIES_AT_ONCE))
    predicted = np.concatenate([_fit_locally(states, actions, rows, one) for one in batches])
    taken = actions[queries]
    if not discrete:
        median_miss, large_miss = np.quantile(np.abs(predicted - taken).max(axis=1), [0.5, 0.9])
        return bool(median_miss < _MOST_MEDIAN_MISS and large_miss < _MOST_LARGE_MISS)
    # A fixed rule is missed only near its borders. Random choices strike where the fit is sure too.
    is_wrong, confidence = predicted.argmax(axis=1) != taken.argmax(axis=1), predicted.max(axis=1)
    is_sure = confidence >= np.median(confidence)
    return bool(is_wrong.mean() < _MOST_WRONG_CHOICES and not is_wrong[is_sure].any())


def _fit_locally(states: Array, actions: Array, rows: Array, queries: Array) -> Array:
    """Predict the action at each query by a low polynomial through its neighbours' actions."""
    columns = states.shape[1]
    first, second = np.triu_indices(columns if columns <= _MOST_QUADRATIC_COLUMNS else 0)
    count = min(2 * (columns + len(first)) + 20, len(states) // 2)  # Over twice the terms.
    near = _find_neighbours(states, rows, queries, count)
    offsets = states[near] - states[queries, None]
    terms = [np.ones((*near.shape, 1)), offsets, offsets[..., first] * offsets[..., second]]
    design = np.concatenate(terms, axis=2)
    ridge = np.diag([0] + [1e-9 * count] * (design.shape[2] - 1))
    coefficients = np.linalg.solve(design.mT @ design + ridge, design.mT @ actions[near])
    # The polynomial is centred on the query, so its constant term is the prediction.
    has_twin = np.all(offsets[:, 0] == 0, axis=1, keepdims=True)
    return np.where(has_twin, actions[near[:, 0]], coefficients[:, 0])


def _find_neighbours(states: Array, rows: Array, queries: Array, count: int) -> Array:
    """Return the states nearest to each query but not close to it in time, as [queries, count]."""
    points = states.astype(np.float32)
    # These are the squared distances less the query's own square, which changes no ranking.
    distances = points[queries] @ (-2 * points.T)
    distances += np.square(points).sum(axis=1)
    by_time, apart = np.argsort(rows), min(_NEARBY_ROWS, len(rows) // 50)
    starts = np.searchsorted(rows[by_time], rows[queries] - apart)
    stops = np.searchsorted(rows[by_time], rows[queries] + apart + 1)
    for own, start, stop in zip(distances, starts, stops, strict=True):
        own[by_time[start:stop]] = np.inf
    if count == 1:
        return distances.argmin(axis=1)[:, None]
    nearest = np.argpartition(distances, count)[:, :count]
    ranking = np.take_along_axis(distances, nearest, axis=1).argsort(axis=1)
    return np.take_along_axis(nearest, ranking, axis=1)


# Whether something outside the observation drove the action

_FAR_BETTER = 0.15
"""The share of an action's unexplained variance that the previous row must explain."""
_WORTH_A_NETWORK = _FAR_BETTER / 3
"""The share that it must explain in a linear fit, for networks to be trained at all."""
_MOST_SUSPECTS = 8
_FEWEST_TIMES_CHOSEN = 20
_DRIFT_RATIO = 0.2
"""If the past cuts the error to this share, what looked like an episode's habits was a drift."""
_MISSED_CURVATURE_PER_COLUMN = 0.015
_MISSED_HABITS = 0.05
"""These are the shares of what the fits gained that they are assumed to have missed."""
_HABIT_DIRECTIONS = 12
_BOLD_RIDGE, _CAUTIOUS_RIDGE = 0.01, 3
_MOSTLY_LASTING = 0.6
"""An action is held if over this share of its steps, and of those after a move, change nothing."""


class _PastGain(NamedTuple):
    column: int
    """The action's column that the previous row helps most to predict."""
    share: float
    """How much of that column's unexplained variance it explains."""


def _is_held(observations: Array, action: Array, stretches: Array) -> bool:
    """Return whether one column stays put between moves that follow no fixed rule.

    A valve that rests at its bound moves in runs, and a thermostat switches by a rule.
    """
    later = 1 + np.flatnonzero(stretches[1:] == stretches[:-1])
    stays = action[later] == action[later - 1]
    after_moves = stays[1:][~stays[:-1]]
    if not len(after_moves) or min(stays.mean(), after_moves.mean()) <= _MOSTLY_LASTING:
        return False
    rows = np.random.default_rng(0).permutation(later)
    states = np.column_stack([observations[rows], action[rows - 1]])
    return not are_determined(states, action[rows, None], rows, discrete=True)


def _gain_from_past(
    observations: Array, actions: Array, stretches: Array, discrete: bool
) -> _PastGain | None:
    """Return by how much the previous row predicts an action better, if it does so by far.

    The rows are stretches laid end to end, and `stretches` labels them. If the actions follow only
    the observation and fresh noise, the previous row adds nothing. So the errors of ever richer
    predictions are compared, for each column of the action:

    - `linear` is that of a linear fit to the observation.
    - `curved` is that of a network on the observation.
    - `present` also knows how the stretch's earlier actions followed from their observations, so
      that long episodes which each come from another policy are not suspected.
    - `with_past` also knows the previous observation and action.
    """
    sound = np.flatnonzero(_are_sound(observations, actions, discrete))
    observations, actions, stretches = observations[sound], actions[sound], stretches[sound]
    # Only the rows that directly follow another can be compared.
    later = 1 + np.flatnonzero((stretches[1:] == stretches[:-1]) & (np.diff(sound) == 1))
    if len(later) < FEWEST_ROWS:
        return None
    if discrete:
        choices, counts = np.unique(actions, return_counts=True)
        common = choices[counts >= _FEWEST_TIMES_CHOSEN][:_MOST_CHOICES]
        actions = (actions == common).astype(np.float64)
    columns = np.flatnonzero(np.ptp(actions, axis=0))[:_MOST_COLUMNS]
    states, actions = _standardize(observations), _standardize(actions[:, columns])
    past, taken = np.column_stack([states, actions])[later - 1], actions[later]

    # Linear fits are quick. They clear most logs, and pick the suspect columns of the others.
    linear = _error(predict_linearly(states[later], taken), taken)
    with_past = _error(predict_linearly(np.column_stack([states[later], past]), taken), taken)
    if not (with_past < (1 - _WORTH_A_NETWORK) * linear).any():
        return None
    suspects = np.argsort(with_past / linear)[:_MOST_SUSPECTS]
    columns, actions, linear = columns[suspects], actions[:, suspects], linear[suspects]
    taken = actions[later]

    usual = predict(np.column_stack([states, _mean_in_equal_states(states, actions)]), actions)
    curved = np.minimum(linear, _error(usual[later], taken))
    known = np.column_stack([states, usual])
    known = np.column_stack([known, _predict_habits(known, actions - usual, stretches)])[later]
    with_past = _error(predict(np.column_stack([known, past, usual[later - 1]]), taken), taken)

    def shares_explained(present: Array) -> Array:
        # Where states move smoothly, the previous action also reveals what the fits missed of a
        # curved or changing policy. That grows with what they did find, and with the columns.
        missed = _MISSED_CURVATURE_PER_COLUMN * (1 + states.shape[1]) * (linear - present)
        missed += _MISSED_HABITS * (curved - present)
        return np.where(present - with_past > missed + 1e-4, 1 - with_past / present, 0)

    # `present` is at most `curved` and can only lower the shares, so its network is often spared.
    if shares_explained(curved).max() < _FAR_BETTER:
        return None
    present = np.minimum(curved, _error(predict(known, taken), taken))
    shares = shares_explained(np.where(with_past < _DRIFT_RATIO * present, curved, present))
    best = shares.argmax()
    if shares[best] >= _FAR_BETTER:
        return _PastGain(int(columns[best]), float(shares[best]))
    return None


def _error(predictions: Array, actions: Array) -> Array:
    """Return each column's mean squared error, which is kept above 0 so that it can divide."""
    return np.square(predictions - actions).mean(axis=0) + 1e-12


def _mean_in_equal_states(states: Array, actions: Array) -> Array:
    """Return the mean action of the other time blocks' rows with the very same state, or else 0.

    No smooth fit can learn a policy over numbered states, such as the cells of a maze.
    """
    _, state = np.unique(states, axis=0, return_inverse=True)
    _, visit = np.unique(state * BLOCKS + time_blocks(len(states)), return_inverse=True)

    def sum_elsewhere(values: Array) -> Array:
        return np.bincount(state, values)[state] - np.bincount(visit, values)[visit]

    counts = sum_elsewhere(np.ones(len(states))).clip(min=1)
    return np.column_stack([sum_elsewhere(column) / counts for column in actions.T])


def _predict_habits(known: Array, surprises: Array, stretches: Array) -> Array:
    """Predict how each action departs from the usual one, from the earlier rows of its stretch.

    Each row gets two ridge regressions on the rows before it: a bold one for exact policies, and a
    cautious one for noisy ones. Running sums give them all at once. A short stretch predicts 0.
    """
    design = np.column_stack([np.ones(len(known)), _main_directions(known, _HABIT_DIRECTIONS)])
    ridges = np.multiply.outer([_BOLD_RIDGE, _CAUTIOUS_RIDGE], np.eye(design.shape[1]))
    habits = np.zeros((len(known), len(ridges), surprises.shape[1]))
    borders = 1 + np.flatnonzero(stretches[1:] != stretches[:-1])
    for rows in np.split(np.arange(len(known)), borders):
        if len(rows) < _LONG_STRETCH:
            continue
        earlier = design[rows[:-1], None, :, None]  # [rows, ridges, terms, 1]
        grams = np.cumsum(earlier * earlier.mT, axis=0)
        moments = np.cumsum(earlier * surprises[rows[:-1], None, None], axis=0)
        weights = np.linalg.solve(grams + ridges, moments)
        habits[rows[1:]] = (design[rows[1:], None, :, None] * weights).sum(axis=2)
    return habits.reshape(len(known), -1)


# Whether an action is its plan and random jitter

_ROUNDING = 1e-4
"""A jitter below this share of the action's range is none."""
_MOST_PREDICTABLE = 0.02
_LUCKY_ROWS = 15
"""By luck, a fit may explain as much of a jitter's variance as this many rows have."""
_JITTER_SPANS = (1, 2, 4, 16, 64)
"""The numbers of earlier steps whose summed jitter may predict the next."""


def _fault_of_jitter(states: Array, taken: Array, planned: Array, stretches: Array) -> str | None:
    """Say why one column of the actions is not its plan plus fresh noise, if the log shows that.

    Clipping at a bound makes honest jitter predictable from the plan. So every jitter is clipped
    alike, to a `reach` for which most plans leave room. Plans that lie on a bound are compared only
    with each other, and any others that lack the room are left out.
    """
    if not len(taken) or (low := taken.min()) == (high := taken.max()):
        return None
    jitter, rounding = taken - planned.clip(low, high), _ROUNDING * (high - low)
    if not (is_jittered := np.abs(jitter) > rounding).any():
        return "is always 0"
    room = np.minimum(planned - low, high - planned)
    reach = np.quantile(np.abs(jitter[is_jittered]), 0.95)
    if (room > rounding).any():
        reach = min(reach, np.quantile(room[room > rounding], 0.2))
    rows = np.flatnonzero((room >= reach) | (room == 0))
    if len(rows) < FEWEST_ROWS:
        return None
    jitter = jitter.clip(-reach, reach) / reach
    group = np.unique(((planned == high) - 1 * (planned == low))[rows], return_inverse=True)[1]
    target = jitter[rows] - (np.bincount(group, jitter[rows]) / np.bincount(group))[group]
    if target.std() * reach <= rounding / 10:
        return "is the same in nearly every step"

    numbers, totals = np.arange(len(taken)), np.append(0, jitter.cumsum())
    firsts = np.maximum.accumulate(numbers * np.append(True, stretches[1:] != stretches[:-1]))
    sums = [totals[rows] - totals[np.maximum(rows - span, firsts[rows])] for span in _JITTER_SPANS]
    past = np.column_stack([states[np.maximum(rows - 1, firsts[rows])], *sums])
    target = _standardize(target[:, None])

    def share_predicted(*known: Array) -> float:
        return 1 - float(_error(predict(_standardize(np.hstack(known)), target), target)[0])

    by_present = share_predicted(states[rows])
    share = max(by_present, share_predicted(states[rows], past))
    if share <= _MOST_PREDICTABLE + _LUCKY_ROWS / len(rows):
        return None
    source = "the state and the plan" if by_present > share / 2 else "the past"
    return f"can be predicted from {source}, by {share:.0%} of its variance"


# Preparing the rows, for all methods


def _are_sound(observations: Array, actions: Array, discrete: bool) -> Array:
    """Return whether each row is finite and free of stray cells."""
    sound: Array = np.isfinite(np.column_stack([observations, actions])).all(axis=1)
    if sound.any():
        values = (observations if discrete else np.column_stack([observations, actions]))[sound]
        low, high = usual_range(values)
        sound[sound] = ((low <= values) & (values <= high)).all(axis=1)
    return sound


def _standardize(values: Array) -> Array:
    """Scale the columns that vary to mean 0 and deviation 1, and reduce them if there are many."""
    if len(values):
        values = values[:, values.max(axis=0) > values.min(axis=0)]
        values = values / np.abs(values).max(axis=0)  # Squares of huge values would overflow.
        values = (values - values.mean(axis=0)) / values.std(axis=0)
    return _main_directions(values, _MAIN_DIRECTIONS) if values.shape[1] > _MOST_COLUMNS else values


def _main_directions(values: Array, count: int) -> Array:
    """Project the rows onto their first principal components."""
    return values @ np.linalg.eigh(values.T @ values).eigenvectors[:, -count:]
