"""A dataset as the tensors that judging a policy needs."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rbtool.analysis.sample import MOST_VALUES
from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.spaces import leaf_spaces
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Array,
    Key,
    concatenate,
    is_under,
)
from rbtool.data.strays import stray_bounds, usual_range
from rbtool.errors import InputError
from rbtool.evaluation.judge.estimator import MEMBERS
from rbtool.evaluation.judge.layout import FEWEST_BLOCKS, Layout
from rbtool.models.encoder import is_image
from rbtool.models.policy import Policy
from rbtool.wording import counted

logger = logging.getLogger(__name__)

Starts: TypeAlias = Literal["episodes", "all"]

MOST_ROWS = 300_000
"""More add time and memory, and little that the small critics could use."""
FEWEST_TRANSITIONS = 20
_SAMPLED_ROWS = 20_000
_USED = (OBSERVATION, ACTION, ACTION_MASK, ("next",))


@dataclass(frozen=True)
class Choices:
    """States as features, with what was logged there and what the policy would do."""

    state: Tensor
    logged: Tensor
    """As `Log.action_features` gives them. Likewise `chosen`."""
    chosen: Tensor


class _Limits(NamedTuple):
    """The usual range of a field's columns, and the bounds beyond which a cell is stray."""

    low: Array
    high: Array
    floor: Array
    ceiling: Array

    def rows_beyond(self, field: Array) -> Array:
        """Return whether each row has a stray cell. A field on disk is read in parts."""
        size = rows_per_chunk(8 * len(self.low))
        parts = (as_numbers(field[n : n + size]) for n in range(0, len(field), size))
        return np.concatenate([self._are_stray(part).any(axis=1) for part in parts])

    def tamed(self, values: Array) -> Array:
        """Return the values, with each stray cell at the nearer end of its usual range."""
        flat = values.reshape(-1, len(self.low))
        tamed = np.where(self._are_stray(flat), flat.clip(self.low, self.high), flat)
        return tamed.astype(values.dtype).reshape(values.shape)

    def _are_stray(self, values: Array) -> Array:
        flat = values.reshape(-1, len(self.low))
        return (flat < self.floor) | (flat > self.ceiling)


class Log:
    """The transitions and start states to fit and judge on.

    `policy` only says how observations and actions are laid out. `computes_reward` is whether a
    formula made the rewards from the observations or actions, so a stray cell spoils those too.
    """

    def __init__(
        self,
        datasets: Sequence[Dataset],
        policy: Policy,
        starts: Starts | None,
        gamma: float,
        seed: int,
        *,
        computes_reward: bool,
    ) -> None:
        self._columns, self.layout = _columns(datasets), Layout.of(datasets)
        layout, random = self.layout, np.random.default_rng(0)
        self.steps, self.episodes = len(layout.episode), int(layout.episode.max()) + 1
        self.gamma, horizon = gamma, 1 / (1 - gamma)
        self.block = layout.blocks(horizon)
        self.blocks = int(self.block.max()) + 1
        are_few = self.episodes < FEWEST_BLOCKS and self.steps > 2 * horizon * self.episodes
        self.starts: Starts = starts or ("all" if are_few or self.episodes < 5 else "episodes")

        def some(flags: Array, most: int) -> Array:
            rows = np.flatnonzero(flags)
            return np.sort(random.choice(rows, most, replace=False)) if len(rows) > most else rows

        self.measured = self._measured(policy)
        """The observation's fields that hold measurements, and how many each has."""
        self._limits: dict[Key, _Limits] = {}
        self._is_spoiled = self._find_spoiled(policy, computes_reward)
        terminated, is_sound = self._flags(TERMINATED), ~self._is_spoiled
        self.rows = some(is_sound & (terminated | ~self._flags(MISSING)), MOST_ROWS)
        is_start = (layout.position == 0) | (self.starts == "all")
        self.start_rows = some(
            is_start & is_sound if is_sound[is_start].any() else is_start, 10_000
        )
        self.reward = torch.tensor(as_numbers(self._columns[REWARD][self.rows]).ravel()).double()
        self.continues = torch.from_numpy(~terminated[self.rows])
        self.has_next_action = torch.from_numpy(layout.following[self.rows] != self.rows)
        if (known := int((self.has_next_action | ~self.continues).sum())) < FEWEST_TRANSITIONS:
            raise InputError(
                f"Judging needs {FEWEST_TRANSITIONS} steps that are terminal or are followed by "
                f"another, and the data has {known}. Give more data."
            )
        actions = self._tensor(ACTION, self.rows).reshape(len(self.rows), -1).double()
        self._action_range = actions.aminmax(dim=0)
        self.can_end = not self.continues.all()
        # The Bayesian bootstrap, in which no resample loses a rare stretch altogether.
        draws = np.random.default_rng(seed).exponential(size=(MEMBERS, self.blocks))
        self._resamples = torch.from_numpy(draws).float()

    @property
    def possible(self) -> tuple[float, float]:
        """The lowest and highest value that the rewards allow."""
        limits = [end.item() for end in self.reward.aminmax()]
        endless = [end / (1 - self.gamma) for end in limits] if self.continues.any() else []
        return min(values := endless + limits * self.can_end), max(values)

    def resampled(self, rows: Array) -> Tensor:
        """[MEMBERS, rows] weights."""
        return self._resamples[:, self.block[rows]]

    def eras(self, rows: Array) -> Tensor:
        """When rows were logged, as two features. One dwells on the start, where a learner changes
        fastest."""
        share = torch.from_numpy(rows / self.steps).float()
        return torch.stack([2 * share - 1, (share + 0.01).log() + 1], dim=-1)

    def opening_returns(self) -> tuple[int, Array]:
        """A number of steps that the log has after most starts, and their discounted rewards.

        That is NaN for a start after which the log stops sooner, without a terminal.
        """
        layout, terminated = self.layout, self._flags(TERMINATED)
        rewards = as_numbers(self._columns[REWARD]).reshape(-1).astype(np.float64)
        rewards[self._is_spoiled] = self.reward.mean().item()
        episodes = layout.episode[self.start_rows]
        left = np.bincount(layout.episode)[episodes] - layout.position[self.start_rows]
        is_cut = np.bincount(layout.episode, terminated)[episodes] == 0
        steps = int(
            min(1 / (1 - self.gamma) + 0.5, np.median(left[is_cut]) if is_cut.any() else 1e9)
        )
        returns, rows = np.zeros(len(left)), self.start_rows
        for step in range(steps):
            returns += self.gamma**step * rewards[rows] * (step < left)
            rows = layout.following[rows]
        return steps, np.where(is_cut & (left < steps), np.nan, returns)

    def vectors(self, policy: Policy, rows: Array, *, successors: bool = False) -> Tensor:
        """Observations in their own units, flat and in float64."""
        leaves = self._leaves(policy, rows, successors)
        return torch.cat([leaf.reshape(len(rows), -1).double() for leaf in leaves], dim=1)

    def measurements(self, rows: Array, *, successors: bool = False) -> Tensor:
        """Return the `measured` fields of single frames, flat and in float64."""
        fields = (self._tensor(("next",) * successors + key, rows) for key in self.measured)
        return torch.cat([field.reshape(len(rows), -1).double() for field in fields], dim=1)

    def action_features(self, policy: Policy, actions: Tensor) -> Tensor:
        """One-hot, or with the logged range as [-1, 1]: the same scale for any policy's bounds."""
        if isinstance(policy.action_space, spaces.Discrete):
            return functional.one_hot(policy.actions.encode(actions), policy.actions.size).float()
        low, high = self._action_range
        centre, radius = (high + low) / 2, (high - low) / 2
        radius = radius.where(radius > 0, 1e-3 * (1 + centre.abs()))
        return ((actions.reshape(len(actions), -1) - centre) / radius).clamp(-3, 3).float()

    def choices(self, policy: Policy, rows: Array, *, successors: bool = False) -> Choices:
        """With `successors`, `logged` means something only where `has_next_action`."""
        row_bytes = 4 * max(policy.encoder.size, *policy.hidden_sizes)
        parts = np.array_split(rows, math.ceil(len(rows) / rows_per_chunk(row_bytes)))
        found = [self._choices(policy, part, successors) for part in parts]
        return Choices(*(torch.cat(column) for column in zip(*found, strict=True)))

    def _measured(self, policy: Policy) -> dict[Key, int]:
        widths = {
            OBSERVATION + key: self._columns[OBSERVATION + key][0].size
            for key, leaf in leaf_spaces(policy.observation_space).items()
            if isinstance(leaf, spaces.Box) and not is_image(leaf)
        }
        return {key: width for key, width in widths.items() if width <= MOST_VALUES}

    def _find_spoiled(self, policy: Policy, computes_reward: bool) -> Array:
        """Set the limits on stray cells, and return which steps to leave out for holding one."""
        terminated, is_touched = self._flags(TERMINATED), np.zeros(self.steps, bool)
        has_successor = ~terminated & ~self._flags(MISSING)
        sample = np.sort(np.random.default_rng(0).permutation(self.steps)[:_SAMPLED_ROWS])
        for key in [*self.measured, *[ACTION] * isinstance(policy.action_space, spaces.Box)]:
            usual = usual_range(as_numbers(self._columns[key][sample]).reshape(len(sample), -1))
            limits = _Limits(*usual, *stray_bounds(*usual))
            fields = {key: True} if key == ACTION else {key: True, ("next", *key): has_successor}
            for field, counts in fields.items():
                if (has_strays := limits.rows_beyond(self._columns[field])).any():
                    self._limits[field] = limits
                    is_touched |= has_strays & counts
        if not computes_reward and 0 < is_touched.sum() < self.steps:
            # A real disaster can throw an observation far out too, and its cost must count.
            rewards = as_numbers(self._columns[REWARD]).reshape(-1).astype(np.float64)
            low, high = np.quantile(rewards[~is_touched], [0.01, 0.99])
            is_touched &= ~terminated & (low <= rewards) & (rewards <= high)
        if count := int(is_touched.sum()):
            logger.info(f"Judging leaves out {counted(count, 'step')} with stray values.")
        return is_touched

    def _flags(self, key: Key) -> Array:
        column = self._columns.get(key)
        return np.zeros(self.steps, bool) if column is None else column.reshape(-1) != 0

    @torch.no_grad()
    def _choices(self, policy: Policy, rows: Array, successors: bool) -> tuple[Tensor, ...]:
        leaves = list(self._leaves(policy, rows, successors))
        mask = (
            self._tensor(("next",) * successors + ACTION_MASK, rows) if policy.takes_mask else None
        )
        chosen = policy.act(leaves, None if mask is None else mask != 0)
        logged = self._tensor(ACTION, self.layout.following[rows] if successors else rows)
        actions = (self.action_features(policy, one) for one in (logged, chosen))
        return policy.features(leaves), *actions

    def _leaves(self, policy: Policy, rows: Array, successors: bool) -> Iterator[Tensor]:
        history = [rows]
        for _ in range((policy.frame_stack or 1) - 1):
            history.insert(0, self.layout.previous[history[0]])
        for key, leaf in leaf_spaces(policy.observation_space).items():
            frames = [self._tensor(OBSERVATION + key, one) for one in history[successors:]]
            frames += [self._tensor(NEXT_OBSERVATION + key, rows)] if successors else []
            yield torch.stack(frames, dim=1).reshape(len(rows), *(leaf.shape or ()))

    def _tensor(self, key: Key, rows: Array) -> Tensor:
        values = as_numbers(self._columns[key][rows])
        return torch.from_numpy(self._limits[key].tamed(values) if key in self._limits else values)


def _columns(datasets: Sequence[Dataset]) -> dict[Key, Any]:
    """A saved buffer's stay on disk."""
    if len(datasets) == 1 and isinstance(datasets[0], SavedBuffer):
        return {k: v for k, v in datasets[0].columns.items() if not v.dtype.hasobject}
    chunks = [
        {key: chunk[key] for key in chunk if any(is_under(key, root) for root in _USED)}
        for dataset in datasets
        for chunk in dataset.chunks()
    ]
    for chunk in chunks:
        chunk.setdefault(MISSING, np.zeros_like(chunk[TERMINATED]))
    shared = [key for key in chunks[0] if all(key in chunk for chunk in chunks)]
    return concatenate(
        [{k: chunk[k].reshape(len(chunk[k]), -1) for k in shared} for chunk in chunks]
    )
