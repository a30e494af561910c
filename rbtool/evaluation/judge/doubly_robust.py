"""Valuing a policy by a doubly robust estimate, for discrete actions.

That works where decisions are `one_step`, and where the states are `tabular`. This file says when
the method applies, and turns what either kind finds into an estimate.
"""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from rbtool.data.spaces import leaf_spaces
from rbtool.evaluation.judge.estimator import Estimate, Method, OnProgress, Valuation
from rbtool.evaluation.judge.influence import LinearBootstrap
from rbtool.evaluation.judge.one_step import OneStepDecisions
from rbtool.evaluation.judge.steps import JudgedSteps
from rbtool.evaluation.judge.tabular import FEWEST_VISITS, MOST_STATES, TransitionTable, is_tabular
from rbtool.models.policy import Policy

_SAMPLED_ROWS = 2000


def why_not_doubly_robust(steps: JudgedSteps, policies: Sequence[Policy]) -> str | None:
    """Return the reason why the method cannot value these policies, if there is one."""
    if not steps.is_discrete:
        return "the actions are not discrete, with a single choice"
    if not steps.is_one_step and any(one.is_random for one in policies):
        return "the policy acts at random, and a table holds one action for each state"
    if steps.is_one_step or all(is_tabular(steps, one) for one in _one_of_each_view(policies)):
        return None
    return (
        "episodes have several steps, gamma is above 0, and the observations make no table, which "
        f"has up to {MOST_STATES:,} states with {FEWEST_VISITS} steps each on average"
    )


def prefers_doubly_robust(steps: JudgedSteps, policies: Sequence[Policy]) -> bool:
    """Return whether it is the default. Measurements that take few values are still no table."""
    if not steps.is_discrete:
        return False
    views = _one_of_each_view(policies)
    return steps.is_one_step or all(_has_numbered_states(steps, one) for one in views)


class DoublyRobustEstimator:
    """Values policies on one log. Those that see it alike share its models, or its table."""

    method: Method = "dr"

    def __init__(self, steps: JudgedSteps, on_progress: OnProgress) -> None:
        self._steps, self._on_progress = steps, on_progress
        self._bootstrap = LinearBootstrap(steps)
        self._by_view: dict[object, OneStepDecisions | TransitionTable] = {}

    def estimate(self, policy: Policy, name: str, was_trained_on: bool = False) -> Estimate:
        """Value a policy, and widen its interval by what a second method says against it.

        Args:
            was_trained_on: Whether the policy learned from these steps, and so may have fitted
                their noise. Whatever it gains over the second method is then taken off its value,
                and its interval is widened by as much.
        """
        decisions = self.decisions(policy)
        self._on_progress(f"Valuing {name}", 0, 1)
        found = decisions.findings(policy)
        own = found.policy
        gap = own.value - found.second.value
        if was_trained_on and gap > 0:
            own = own._replace(value=found.second.value)
        else:
            variance = np.square(own.influence - found.second.influence).sum() + own.unseen_variance
            gap = max(0.0, abs(gap) - 2 * math.sqrt(variance))
        refits, data_refits = self._bootstrap.refits(own, found.data)
        return Estimate(
            # An interval reaches two errors to each side.
            policy=Valuation(refits, math.hypot(gap / 2, found.blind_error)),
            data=Valuation(data_refits),
            converged=True,
            outside_share=found.outside_share,
            unsupported_share=found.unsupported_share,
            risk=found.risk,
        )

    def suits(self, policy: Policy) -> bool:
        """Return whether it can value a policy that may be unlike those it was chosen for."""
        return _view(policy) in self._by_view or not why_not_doubly_robust(self._steps, [policy])

    def decisions(self, policy: Policy) -> OneStepDecisions | TransitionTable:
        """Return the log as this policy sees it."""
        if (view := _view(policy)) not in self._by_view:
            self._by_view[view] = self._prepare(policy)
        return self._by_view[view]

    def _prepare(self, policy: Policy) -> OneStepDecisions | TransitionTable:
        steps = self._steps
        # Networks learn the chances in numbered states badly, but need not if they are logged.
        if steps.is_one_step and (
            steps.has_propensities or not _has_numbered_states(steps, policy)
        ):
            return OneStepDecisions(steps, policy, self._bootstrap, self._on_progress)
        return TransitionTable(steps, policy, self._bootstrap)


def _view(policy: Policy) -> object:
    """Return what is equal for policies that tell the same states apart."""
    return policy if policy.takes_mask else policy.view


def _one_of_each_view(policies: Sequence[Policy]) -> list[Policy]:
    return list({_view(policy): policy for policy in policies}.values())


def _has_numbered_states(steps: JudgedSteps, policy: Policy) -> bool:
    """Return whether the states are tabular, and any Box in them is one whole number.

    Categories may stand beside that number, or in its place.
    """
    if policy.categories:
        rows = steps.rows[:: 1 + len(steps.rows) // _SAMPLED_ROWS]
        cells = steps.observed(policy.signature, rows)[0].reshape(-1, len(policy.categories))
        numbers = cells[:, [codes is None for codes in policy.categories]]
        is_numbered = numbers.shape[1] <= 1 and bool((numbers == numbers.round()).all())
        return is_numbered and is_tabular(steps, policy)
    leaves = leaf_spaces(policy.signature.observation_space)
    boxes = [key for key, leaf in leaves.items() if isinstance(leaf, spaces.Box)]
    scalings = policy.encoder.leaf_scalings()
    if sum(len(scalings[key][0]) for key in boxes) > 1:
        return False
    if boxes:
        earlier = list(scalings)[: list(scalings).index(boxes[0])]
        # A history has all the frames of each leaf in turn, and the newest last.
        column = (policy.history or 1) * (1 + sum(len(scalings[key][0]) for key in earlier)) - 1
        rows = steps.rows[:: 1 + len(steps.rows) // _SAMPLED_ROWS]
        mean, scale = scalings[boxes[0]]
        values = mean + scale * steps.choices(policy, rows).state[:, column].numpy()
        if np.abs(values - values.round()).max() > 1e-5 * np.abs(values).max():
            return False
    return is_tabular(steps, policy)
