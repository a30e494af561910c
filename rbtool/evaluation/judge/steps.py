"""The logged steps, as the judge sees them.

`JudgedSteps` adds to `LoggedSteps` the states to value, the resamples, and what a policy would do.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.episodes import NO_ROW
from rbtool.data.steps import ACTION_MASK, MISSING, Array
from rbtool.evaluation.judge.logged_runs import LoggedRuns
from rbtool.evaluation.judge.replay import ReplayedMemories
from rbtool.models.bootstrap import Scaling
from rbtool.models.logged_steps import ENOUGH_BLOCKS, LoggedSteps
from rbtool.models.policy import Policy
from rbtool.models.signature import Signature

Starts: TypeAlias = Literal["episodes", "all"]

RESAMPLES = 8
"""How many times an estimator is fitted, each time on another resample of the log."""

_MOST_STARTS = 10_000


class Choices(NamedTuple):
    """Some states as a policy's features, with the actions that were and would be taken there."""

    state: Tensor
    """The features are followed by whatever else the log measures."""
    logged: Tensor
    chosen: Tensor
    """The policy's action. Both actions are as `JudgedSteps.action_features` gives them."""
    recalled: Tensor
    """The action before, and a flag for having none. It has no columns unless the reward reads
    `prev.`, which makes a value depend on that action even if the policy does not."""


class JudgedSteps(LoggedSteps):
    """Logged steps, with all that the estimators need of them.

    Args:
        starts: Which states to value. By default, all of them if episodes are few and long.
        seed: The seed of the resamples, and of every fit to them.
        about_reward: The flags of `LoggedSteps` that say what the reward is computed from.
    """

    purpose = "Judging"

    def __init__(
        self,
        datasets: Sequence[Dataset],
        signature: Signature,
        *,
        gamma: float,
        starts: Starts | None = None,
        seed: int = 0,
        **about_reward: bool,
    ) -> None:
        super().__init__(datasets, signature, gamma=gamma, **about_reward)
        self.seed = seed
        self._unobserved_scalings = [
            Scaling.of(self._measure(key, self.rows, False)) for key in self.unobserved
        ]
        self.starts = starts or self._usual_starts()
        is_used = np.isin(np.arange(self.count), self.sequence)
        is_start = is_used & ((self.links.position == 0) | (self.starts == "all"))
        is_sound_start = is_start & ~self._is_spoiled
        candidates = is_sound_start if is_sound_start.any() else is_start
        self.start_rows = _at_most(_MOST_STARTS, candidates, np.random.default_rng(0))
        """The rows whose states are valued."""
        rewards = np.where(self._is_spoiled, self.reward.mean().item(), self._rewards)
        self.runs = LoggedRuns(self.links, rewards, self._terminated, gamma, self.start_rows)
        # This is the Bayesian bootstrap, in which no resample loses a rare stretch altogether.
        draws = np.random.default_rng(seed).exponential(size=(RESAMPLES, self.blocks))
        self._block_weights = torch.from_numpy(draws).float()
        self._memories = WeakKeyDictionary[Policy, ReplayedMemories]()

    @property
    def possible_values(self) -> tuple[float, float]:
        """The lowest and the highest value that the logged rewards allow."""
        rewards = [end.item() for end in self.reward.aminmax()]
        values = rewards.copy() if self.can_end else []
        if self.continues.any():
            values += [reward / (1 - self.gamma) for reward in rewards]
        return min(values), max(values)

    def weights(self, rows: Array) -> Tensor:
        """Return how much each of these rows counts in each resample, as [RESAMPLES, rows]."""
        return self._block_weights[:, self.block[rows]]

    def in_sequence(self, rows: Array) -> Array:
        """Return where these rows lie in `sequence`, which is how `as_system` numbers them."""
        order = np.argsort(self.sequence)
        return order[np.searchsorted(self.sequence[order], rows)]

    @property
    def is_one_step(self) -> bool:
        """Whether nothing after a step counts toward its value."""
        return self.gamma == 0 or not self.continues.any()

    @property
    def has_all_successors(self) -> bool:
        """Whether the log shows what followed each transition, even a terminal one."""
        return not self._flags(MISSING)[self.rows].any()

    def seen_by(self, policy: Policy, rows: Array, *, successors: bool = False) -> list[Tensor]:
        """Return a policy's leaves, with any memory that its logged episode would have built."""
        memory = self.memory_after(policy, rows if successors else self.links.previous[rows])
        return self.observed(policy.signature, rows, successors=successors, memory=memory)

    def memory_after(self, policy: Policy, rows: Array) -> Tensor | None:
        """Return what a recurrent policy holds once it has seen its episode up to each row."""
        if not policy.signature.recall.memory_size:
            return None
        if policy not in self._memories:
            self._memories[policy] = ReplayedMemories(self, policy.signature)
        return self._memories[policy].after(policy, rows)

    def choices(self, policy: Policy, rows: Array, *, successors: bool = False) -> Choices:
        """Ask a policy what it would do at these rows, or at their successors.

        At a successor, the logged action means something only where `has_next_action`.
        """
        row_bytes = 4 * policy.widest_layer
        parts = np.array_split(rows, math.ceil(len(rows) / rows_per_chunk(row_bytes)))
        found = [self._choices_at_once(policy, part, successors) for part in parts]
        return Choices(*map(torch.cat, zip(*found, strict=True)))

    @torch.no_grad()
    def _choices_at_once(self, policy: Policy, rows: Array, successors: bool) -> Choices:
        signature, mask = policy.signature, None
        leaves = self.seen_by(policy, rows, successors=successors)
        if signature.takes_mask:
            mask = self._vectors(("next", *ACTION_MASK) if successors else ACTION_MASK, rows) != 0
        logged = self.actions(self.links.next_rows(rows) if successors else rows)
        chosen = self.action_features(policy.act(leaves, mask))
        others = zip(self.unobserved, self._unobserved_scalings, strict=True)
        unobserved = [scale(self._measure(key, rows, successors)) for key, scale in others]
        state = torch.cat([policy.features(leaves), *unobserved], dim=1)
        return Choices(state, logged, chosen, self._recalled(rows, successors))

    def _recalled(self, rows: Array, successors: bool) -> Tensor:
        if not self.reads_previous:
            return torch.zeros(len(rows), 0)
        earlier = rows if successors else self.links.previous[rows]
        is_first = torch.from_numpy(earlier == NO_ROW)[:, None]
        return torch.cat([self.actions(earlier) * ~is_first, is_first], dim=1).float()

    def _usual_starts(self) -> Starts:
        enough = ENOUGH_BLOCKS if are_long(self.count, self.episodes, self.gamma) else 5
        return "all" if self.episodes < enough else "episodes"


def are_long(steps: int, episodes: int, gamma: float) -> bool:
    """Return whether most of a usual episode lies beyond the horizon of its first state."""
    return steps > round(2 / (1 - gamma)) * episodes


def _at_most(count: int, flags: Array, random: np.random.Generator) -> Array:
    """Return the flagged rows in order, or a random `count` of them if there are more."""
    rows = np.flatnonzero(flags)
    return np.sort(random.choice(rows, count, replace=False)) if len(rows) > count else rows
