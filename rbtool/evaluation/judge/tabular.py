"""Valuing a policy where the states are few, by solving the table of the logged transitions.

In each state, the policy is followed by the transitions that took its action there, weighted by
their inverse propensities. That is the marginalised doubly robust estimate, whose correction sums
to 0. The terms of that correction are the steps' influences, so one solution serves all resamples.

The file has the numbering of the states, and then the table.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.episodes import NO_ROW
from rbtool.data.steps import Array
from rbtool.evaluation.judge.estimator import Risk
from rbtool.evaluation.judge.influence import (
    Findings,
    LinearBootstrap,
    LinearValue,
    situations,
    surprise_variance,
)
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.logs.row_arrays import fingerprints
from rbtool.models.policy import Policy

MOST_STATES = 2000
FEWEST_VISITS = 5
"""The log barely has a state that it visits less often. A table needs as many on average."""

_SPLITS = 4
_RISK_RUNS = 4000


def is_tabular(steps: JudgedSteps, policy: Policy) -> bool:
    """Return whether the policy sees so few distinct observations that they make a table."""
    if policy.is_random:  # A table holds one action for each state.
        return False
    most = min(MOST_STATES, len(steps.rows) // FEWEST_VISITS)
    seen = np.zeros(0, np.uint64)
    for rows in _in_parts(steps.rows, policy):
        if len(seen := np.union1d(seen, _state_keys(steps, policy, rows))) > most:
            return False
    return True


def _in_parts(rows: Array, policy: Policy) -> list[Array]:
    size = min(4 * MOST_STATES, rows_per_chunk(4 * policy.encoder.size))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _state_keys(steps: JudgedSteps, policy: Policy, rows: Array, successors: bool = False) -> Array:
    """Return a number for each row, which is the same where the policy sees the same."""
    parts = (steps.choices(policy, part, successors=successors) for part in _in_parts(rows, policy))
    # Adding 0 makes one state of 0.0 and -0.0.
    keys = [fingerprints(situations(part, policy).numpy() + 0.0) for part in parts]
    return np.concatenate([np.zeros(0, np.uint64), *keys])


class _States(NamedTuple):
    """The log's states by number. One number beyond them stands for all that it never acted in."""

    examples: Array
    """A row for each state."""
    before: Array
    after: Array
    """These two have an entry for each judged transition."""
    starts: Array
    cut_off: Array
    """For each state, how many steps went on from it, but to a successor that was not logged."""

    @classmethod
    def of(cls, steps: JudgedSteps, policy: Policy) -> Self:
        keys = _state_keys(steps, policy, steps.rows)
        known, firsts, before = np.unique(keys, return_index=True, return_inverse=True)

        def numbers(rows: Array, successors: bool = False) -> Array:
            keys = _state_keys(steps, policy, rows, successors)
            places = np.searchsorted(known, keys) % len(known)
            return np.where(known[places] == keys, places, len(known))

        after, continues = np.full_like(before, len(known)), steps.continues.numpy()
        after[continues] = numbers(steps.rows[continues], successors=True)

        # A last row that is no transition was cut off, unless only a share of the rows is judged.
        is_last = steps.links.following == NO_ROW
        is_judged_last = is_last[steps.rows]
        judged_share = (~is_judged_last).sum() / max(1, (~is_last).sum())
        others = np.setdiff1d(np.flatnonzero(is_last), steps.rows)
        judged, unjudged = (
            np.bincount(states, minlength=len(known) + 1)[:-1]
            for states in (before[is_judged_last], numbers(others))
        )
        cut_off = (judged_share * (judged + unjudged) - judged).clip(0)
        return cls(steps.rows[firsts], before, after, numbers(steps.start_rows), cut_off)


class _TableSolution(NamedTuple):
    """The values of acting in one way."""

    value: LinearValue
    shares: Array
    """The chance of each transition, given its state."""
    outcomes: Array
    """Each transition's reward, with the discounted value of its successor."""
    visits: Array
    """The discounted number of visits to each state, and last to the unknown ones."""
    state_values: Array


class _Shrinkage(NamedTuple):
    """How far to believe that an action differs from the logged behaviour in its state.

    With n tries it is believed by n / (n + k), and each side has its own k.
    """

    if_better: float
    if_worse: float
    spread: float
    """By how much the actions in a state truly differ."""


class TransitionTable:
    """The logged transitions between numbered states.

    A state that the log never acted in is never left, and earns and ends as the average step does.
    """

    def __init__(self, steps: JudgedSteps, policy: Policy, bootstrap: LinearBootstrap) -> None:
        self._steps, self._bootstrap = steps, bootstrap
        self._states = states = _States.of(steps, policy)
        self._count, self._state = len(states.examples), states.before
        self._taken = steps.actions(steps.rows).argmax(dim=1).numpy()
        self._rewards, self._continues = steps.reward.numpy(), steps.continues.numpy()
        _, firsts, self._pair = np.unique(
            self._taken * self._count + self._state, return_index=True, return_inverse=True
        )
        self._state_of_pair = self._state[firsts]

        # Steps that went on stand in for those that were cut off, or ending would be overstated.
        went_on = self._per_state(self._continues).clip(1)
        self._logged_weights = 1 + self._continues * (states.cut_off / went_on)[self._state]
        propensities = steps.propensities(steps.rows)
        self._weights = self._logged_weights / (1 if propensities is None else propensities.numpy())
        self._logged_shares = self._as_shares(self._logged_weights)

        self._data = self._solve(np.zeros_like(self._weights), np.zeros(self._count))
        self._shrinkage = self._learn_shrinkage()

    def findings(self, policy: Policy) -> Findings:
        """Value the policy. Where its action was never tried, the logged behaviour stands in."""
        own = self._shares_under(policy)
        is_tried = self._per_state(own) > 0
        plain = self._solve(own, is_tried)

        gains = self._per_state((own - self._logged_shares) * plain.outcomes)
        doubt = np.where(gains > 0, self._shrinkage.if_better, self._shrinkage.if_worse)
        shrunk = self._solve(own, is_tried / (1 + doubt * self._per_state(np.square(own))))

        visits, untried = plain.visits, plain.visits[:-1] @ ~is_tried
        arrivals = visits[-1] * (1 - self._steps.gamma * self._continues.mean())
        unknown = arrivals * plain.state_values[self._state].std()
        return Findings(
            policy=plain.value,
            data=self._data.value,
            second=shrunk.value,
            blind_error=float(untried * self._shrinkage.spread + unknown),
            unsupported_share=float(untried / visits.sum()),
            outside_share=max(0.0, self._outside_share(plain) - self._outside_share(self._data)),
            risk=self._risk(plain.shares),
        )

    def weights(self, policy: Policy) -> Array:
        """Return how much each transition would count, had the policy acted in its state."""
        return np.asarray(self._shares_under(policy) * np.bincount(self._state)[self._state])

    def runs(
        self, policy: Policy | None, resample: Array, firsts: Array, length: int
    ) -> Iterator[tuple[Array, Array]]:
        """Yield for each step which runs are in a known state, and the transition that each draws.

        Args:
            policy: None stands for the logged behaviour.
            resample: How much each transition counts.
            firsts: The transitions in whose states the runs begin.
        """
        shares = self._as_shares(self._logged_weights * resample)
        if policy is not None:
            own = self._shares_under(policy, resample)
            shares = np.where(self._per_state(own)[self._state] > 0, own, shares)
        random = np.random.default_rng(self._steps.seed)
        for running, rows, is_known, _ in self._walk(shares, self._state[firsts], length, random):
            yield running[is_known], rows[is_known]

    def _shares_under(self, policy: Policy, resample: Array | float = 1.0) -> Array:
        """Return each transition's chance in its state, among those with the policy's action."""
        chosen = self._steps.choices(policy, self._states.examples).chosen.argmax(dim=1).numpy()
        return self._as_shares(self._weights * resample * (self._taken == chosen[self._state]))

    def _per_state(self, values: Array) -> Array:
        return np.bincount(self._state, values, self._count)

    def _as_shares(self, weights: Array) -> Array:
        """Scale the weights so that each state's sum to 1, unless they are all 0."""
        sums = self._per_state(weights)
        return np.asarray(weights / np.where(sums > 0, sums, 1)[self._state])

    def _equations(self, shares: Array) -> tuple[Array, Array]:
        """Return the matrix and the rewards of Bellman's equations, for transitions so chosen."""
        size, gamma = self._count + 1, self._steps.gamma
        moves = np.bincount(
            self._state * size + self._states.after, shares * self._continues, size * size
        )
        moves[-1] = self._continues.mean()
        rewards = np.append(self._per_state(shares * self._rewards), self._rewards.mean())
        return np.eye(size) - gamma * moves.reshape(size, size), rewards

    def _outcomes(self, state_values: Array) -> Array:
        later = self._continues * state_values[self._states.after]
        return np.asarray(self._rewards + self._steps.gamma * later)

    def _solve(self, own: Array, trust: Array) -> _TableSolution:
        """Follow each state's `own` shares with the chance `trust`, and else the logged ones."""
        state, starts, bootstrap = self._state, self._states.starts, self._bootstrap
        shares = own * trust[state] + self._logged_shares * (1 - trust[state])
        matrix, rewards = self._equations(shares)
        state_values = np.linalg.solve(matrix, rewards)
        start_shares = np.bincount(starts, minlength=len(matrix)) / len(starts)
        visits = np.linalg.solve(matrix.T, start_shares).clip(0)
        value, outcomes = float(state_values[starts].mean()), self._outcomes(state_values)

        luck_of_starts = (state_values[starts] - value) / len(starts)
        influence = bootstrap.gathered(luck_of_starts, bootstrap.start_groups)
        for part, chance in ((own, trust), (self._logged_shares, 1 - trust)):
            errors = outcomes - self._per_state(part * outcomes)[state]
            influence += bootstrap.gathered((visits[:-1] * chance)[state] * part * errors)
        unseen = self._unseen_variance(shares, outcomes, visits[:-1])
        return _TableSolution(
            LinearValue(value, influence, unseen), shares, outcomes, visits, state_values
        )

    def _unseen_variance(self, shares: Array, outcomes: Array, visits: Array) -> float:
        """Return the variance that few tries hide, going by the other tries in their state."""
        tries = np.bincount(self._pair)
        residuals = outcomes - (np.bincount(self._pair, outcomes) / tries)[self._pair]
        squares = self._per_state(np.square(residuals))
        repeats = np.bincount(self._state_of_pair, tries - 1)
        variances = (squares + squares.sum() / max(1, repeats.sum())) / (repeats + 1)
        hidden = np.square(visits * self._per_state(np.square(shares))) @ variances
        return float(hidden) + surprise_variance(visits[self._state] * shares, residuals)

    def _learn_shrinkage(self) -> _Shrinkage:
        """Find how well the actions' advantages in half of the log foretell those in the rest.

        The sides are kept apart, since a few ruinous actions say nothing for the lucky ones.
        """
        random, bootstrap = np.random.default_rng(self._steps.seed), self._bootstrap
        halves = []
        for _ in range(_SPLITS):
            is_first = (random.permutation(bootstrap.groups) % 2 == 0)[bootstrap.row_groups]
            first, second = self._advantages(is_first), self._advantages(~is_first)
            halves += [np.vstack([first, second]), np.vstack([second, first])]
        found = np.hstack(halves)
        seen, tries, later, later_tries = found[:, (found[1] > 0) & (found[3] > 0)]

        def doubt(side: Array) -> float:
            candidates = np.geomspace(10 * len(self._state), 0.01, 60)
            misses = (later - seen * tries / (tries + k) for k in candidates)
            return float(candidates[np.argmin([side * later_tries @ one**2 for one in misses])])

        spread = math.sqrt(max(0.0, seen @ later / max(1, len(seen))))
        return _Shrinkage(doubt(seen > 0), doubt(seen < 0), spread)

    def _advantages(self, is_used: Array) -> Array:
        """Return each pair's gain over the logged behaviour, and its tries, in some steps."""
        # The other steps serve only where these lack a state.
        shares = self._as_shares(self._logged_weights * (is_used + 1e-9))
        state_values = np.linalg.solve(*self._equations(shares))
        gains = self._outcomes(state_values) - state_values[self._state]
        weights = self._weights * is_used
        own = weights / np.bincount(self._pair, weights).clip(1e-30)[self._pair]
        squares = np.bincount(self._pair, np.square(own))
        tries = np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)
        return np.stack([np.bincount(self._pair, own * gains), tries])

    def _outside_share(self, solution: _TableSolution) -> float:
        is_rare = np.bincount(self._state, minlength=self._count + 1) < FEWEST_VISITS
        return float(solution.visits @ is_rare / solution.visits.sum())

    def _risk(self, shares: Array) -> Risk:
        """Run from the start states, by drawing logged transitions with these chances."""
        steps, random = self._steps, np.random.default_rng(self._steps.seed)
        states, mean_reward = random.choice(self._states.starts, _RISK_RUNS), self._rewards.mean()
        returns, terminated = np.zeros(_RISK_RUNS), np.zeros(_RISK_RUNS, bool)
        walk = self._walk(shares, states, steps.runs.risk_steps, random)
        for step, (running, rows, is_known, goes_on) in enumerate(walk):
            rewards = np.where(is_known, self._rewards[rows], mean_reward)
            returns[running] += steps.gamma**step * rewards
            terminated[running] = ~goes_on
        return Risk.of(terminated, returns)

    def _walk(
        self, shares: Array, states: Array, length: int, random: np.random.Generator
    ) -> Iterator[tuple[Array, Array, Array, Array]]:
        """Draw transitions with these chances, from each of the states on.

        Yields:
            The runs that have a step, and for each its transition, whether its state is known, and
            whether it goes on. In an unknown state, the transition means nothing.
        """
        order = np.flatnonzero(shares)
        order = order[np.argsort(self._state[order], kind="stable")]
        edges = np.cumsum(shares[order])  # State s has those from s up to s + 1.
        running, mean_continues = np.arange(len(states)), self._continues.mean()
        for _ in range(length):
            luck, is_known = random.random(len(running)), states < self._count
            rows = order[np.searchsorted(edges, states + luck).clip(max=len(order) - 1)]
            goes_on = np.where(is_known, self._continues[rows], luck < mean_continues)
            yield running, rows, is_known, goes_on
            states = np.where(is_known, self._states.after[rows], states)[goes_on]
            if not len(running := running[goes_on]):
                return
