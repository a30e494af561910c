"""A log's steps, as a simulator and the judge see them.

`LoggedSteps` picks the transitions to fit on, and leaves out steps with stray cells. It gives any
rows as tensors, in the form that a policy or a simulator takes them.
"""

import logging
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.analysis.episodes import walk
from rbtool.analysis.sample import MOST_VALUES
from rbtool.data.action_parts import ActionPart, action_parts
from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.episodes import NO_ROW, EpisodeLinks
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import leaf_spaces
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    INPUTS,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    PLANNED_ACTION,
    PROPENSITY,
    REWARD,
    TERMINATED,
    TIMESTAMP,
    UNOBSERVED,
    Array,
    Key,
    concatenate,
    is_under,
)
from rbtool.data.strays import stray_bounds, usual_range
from rbtool.errors import InputError
from rbtool.logs.categories import MOST_FLAGS, categories_of, computed_places, with_flags
from rbtool.logs.causes import (
    as_propensities,
    column_names,
    mixed_actions_error,
    require_fitting_plan,
)
from rbtool.logs.clock_columns import clock_names
from rbtool.logs.formula import Term
from rbtool.models.bootstrap import Folds, Scaling
from rbtool.models.encoder import is_image
from rbtool.models.heads import ActionHead, BoxHead, DiscreteHead
from rbtool.models.signature import Signature
from rbtool.models.system import RewardFormula, SystemSteps
from rbtool.wording import counted

logger = logging.getLogger(__name__)

ENOUGH_BLOCKS = 40
"""So many episodes, or stretches of time, show how another such log would differ."""

_MOST_TRANSITIONS = 300_000
"""The most transitions to fit on. More would cost time, and add little for such small networks."""
_STRETCH_ROWS = 1000
"""A larger log is sampled in stretches of so many steps, which keep each step's past."""
_MOST_CORRECTION = 50
_FEWEST_TRANSITIONS = 20
_ACTION_MARGIN = 0.1
_SAMPLED_ROWS = 20_000
_UNOBSERVED_FIELDS = (INPUTS, UNOBSERVED, PLANNED_ACTION)
_USED_FIELDS = (
    OBSERVATION,
    ACTION,
    ACTION_MASK,
    PROPENSITY,
    TIMESTAMP,
    *_UNOBSERVED_FIELDS,
    ("next",),
)


class LoggedSteps:
    """The rows of some datasets, counted through, with all that a model needs of them.

    Args:
        signature: Says how the observations and actions are laid out.
        computes_reward: Whether a formula made the rewards from the observations or actions, so
            that a stray cell spoils the reward too.
        reads_previous: Whether that formula has `prev.`, so that it also spoils the next reward.
    """

    purpose = "Learning a simulator"
    """What a message says that the steps are for."""

    def __init__(
        self,
        datasets: Sequence[Dataset],
        signature: Signature,
        *,
        gamma: float,
        computes_reward: bool = False,
        reads_previous: bool = False,
    ) -> None:
        self.signature, self.gamma, self.reads_previous = signature, gamma, reads_previous
        self._recorded = datasets[0].metadata
        self._named = (
            Metadata.of_names(signature.metadata) if signature.observation_names else self._recorded
        )
        self.categories = categories_of(self._named) if signature.encoder.one_hot else []
        """Each of these is measured as a flag for each label, unless it is too wide."""
        self._flagged = {one.name: one for one in self.categories if len(one.labels) <= MOST_FLAGS}
        self.is_discrete = isinstance(signature.actions, DiscreteHead)
        """Whether the action is a single choice, which some methods need."""
        names = signature.action_names or self._recorded.action_names
        labels = signature.action_labels or self._recorded.action_labels
        self.parts = action_parts(signature.action_space, names, labels)
        """What each of the action's columns is."""
        self.places = _feature_places(signature.actions, self.parts)
        """Where each of those lies among `action_features`."""
        self._amounts = [column for column, part in enumerate(self.parts) if part.options is None]
        self._columns, self.links = _read_columns(datasets), _find_episodes(datasets)
        self.count, self.episodes = len(self.links.episode), len(self.links.lengths)
        self._terminated = self._flags(TERMINATED)
        self._rewards = as_numbers(self._columns[REWARD]).reshape(-1).astype(np.float64)

        self.unobserved = [key for key in self._columns if key[:1] in (UNOBSERVED, INPUTS)]
        """The fields that the log measures besides the policy's observation. A plan comes last."""
        if PLANNED_ACTION in self._columns:
            if not isinstance(signature.actions, BoxHead | DiscreteHead):
                raise mixed_actions_error("planned_action", datasets[0].path)
            planned, taken = (self._columns[key][0].size for key in (PLANNED_ACTION, ACTION))
            require_fitting_plan(planned, taken, datasets[0].path, is_discrete=self.is_discrete)
            self.unobserved.append(PLANNED_ACTION)
        self.measured = self._measured_fields()
        """The fields that hold measurements, the observed ones first, and how many each has."""
        self._stray_limits: dict[Key, _StrayLimits] = {}
        self._is_spoiled = self._find_spoiled(computes_reward, reads_previous)

        self.sequence = _sample_stretches(self.links, np.random.default_rng(0))
        """The rows that are used, in stretches of consecutive steps."""
        is_used = np.isin(np.arange(self.count), self.sequence)
        is_transition = ~self._is_spoiled & (self._terminated | ~self._flags(MISSING))
        self.rows = np.flatnonzero(is_used & is_transition)
        """The transitions to fit on. The next three tensors have an entry for each."""
        self.reward = torch.from_numpy(self._rewards[self.rows])
        self.continues = torch.from_numpy(~self._terminated[self.rows])
        self.has_next_action = torch.from_numpy(self.links.following[self.rows] != NO_ROW)
        self._require_enough_transitions()
        self.can_end = not self.continues.all()
        low, high = self._action_columns(self.rows)[:, self._amounts].aminmax(dim=0)
        centre, radius = (high + low) / 2, (high - low) / 2
        self._action_scaling = Scaling(centre, radius.where(radius > 0, 1e-3 * (1 + centre.abs())))

        if (chances := self.propensities(self.rows)) is not None:
            as_propensities(chances.numpy(), lambda n: f"{datasets[0].path}, step {self.rows[n]}")

        self.block = _blocks(self.links, self.horizon)
        """The episode, or the stretch of time, with which each row is resampled."""
        self.blocks = int(self.block.max()) + 1

    @property
    def horizon(self) -> float:
        return 1 / (1 - self.gamma)

    @property
    def measurement_names(self) -> list[str]:
        return [*self.system_names, *(f"planned {name}" for name in self.planned_names)]

    @property
    def system_names(self) -> list[str]:
        """The names of the measurements, without those of the plan, which follow them."""
        return [name for name, _ in self._names_and_sources]

    @property
    def source_names(self) -> list[str]:
        """For each measurement, the log's column that it is from. A category has several."""
        sources = [source for _, source in self._names_and_sources]
        return [*sources, *self.measurement_names[len(sources) :]]

    @property
    def clock_columns(self) -> list[int]:
        """The measurements that were computed from the time."""
        names = {*clock_names(self._named.clock), *clock_names(self._recorded.clock)}
        return [column for column, name in enumerate(self.system_names) if name in names]

    def columns_of(self, source: str) -> range:
        """Return the measurements that are made from one of `source_names`."""
        start, category = self._first_columns[source], self._flagged.get(source)
        return range(start, start + (len(category.labels) if category else 1))

    def read_term(self, term: Term, states: Tensor) -> Array:
        """Return what a formula's term reads in each of these [rows, measurements] states."""
        values = states[:, self.columns_of(term.column)].numpy()
        if category := self._flagged.get(term.column):
            return term.of_codes(values.argmax(axis=1), category.labels)
        return term.pick(values)

    @cached_property
    def _first_columns(self) -> dict[str, int]:
        return {name: column for column, name in reversed(list(enumerate(self.source_names)))}

    @cached_property
    def _names_and_sources(self) -> list[tuple[str, str]]:
        own = {one.name: one.flag_names * (one.name in self._flagged) for one in self.categories}
        return [
            (name, source)
            for key in self.measured
            if key != PLANNED_ACTION
            for source in column_names(
                key[1:] if key in self.unobserved else key,
                [self._columns[key][0].size],
                self._named.observation_names,
            )
            for name in own.get(source, [source])
        ]

    @property
    def planned_names(self) -> list[str]:
        """The actions whose plan is logged, which are all of them or none."""
        return self.action_names if PLANNED_ACTION in self.measured else []

    @property
    def action_names(self) -> list[str]:
        """The name of each of the action's columns. A discrete action has one."""
        return [part.name for part in self.parts]

    @property
    def is_dated(self) -> bool:
        return TIMESTAMP in self._columns

    def times(self, rows: Array) -> Tensor:
        """Return where these rows come in the log, from -1 to 1, by any timestamps."""
        if self.is_dated:
            stamps = np.asarray(self._columns[TIMESTAMP]).reshape(-1)
            rows = np.searchsorted(np.sort(stamps), stamps[rows])
        return torch.from_numpy(2 * rows / self.count - 1).float()

    @property
    def has_propensities(self) -> bool:
        return self.is_discrete and PROPENSITY in self._columns

    def propensities(self, rows: Array) -> Tensor | None:
        """Return the chance that each logged action had, if the log records that."""
        if not self.has_propensities:
            return None
        return self._vectors(PROPENSITY, rows)[:, 0].double()

    def randomising_weights(self, rows: Array) -> Tensor:
        """Return weights under which the logged actions follow nothing, not even a hidden cause.

        That takes logged propensities. Without them, all weights are 1.
        """
        if (propensities := self.propensities(rows)) is None:
            return torch.ones(len(rows))
        actions = self.actions(rows)
        return (actions @ actions.mean(dim=0) / propensities).clamp(max=_MOST_CORRECTION).float()

    def folds(self, members: int, generator: torch.Generator) -> Folds:
        """Draw each member's resample of the rows of `sequence`, block by block."""
        return Folds.draw(torch.from_numpy(self.block[self.sequence]), members, generator)

    def as_system(self, formula: RewardFormula | None) -> SystemSteps:
        """Return the rows of `sequence` as a simulator takes them."""
        rows = self.sequence
        is_fitted = np.isin(rows, self.rows)
        if not all(("next", *key) in self._columns for key in self.unobserved):
            is_fitted &= self._terminated[rows] | (self.links.following[rows] != NO_ROW)
        return SystemSteps(
            state=self.measurements(rows),
            action=self.actions(rows),
            reward=torch.from_numpy(self._rewards[rows]),
            successor=self.measurements(rows, successors=True),
            terminated=torch.from_numpy(self._terminated[rows]),
            is_first=torch.from_numpy(self.links.previous[rows] != np.roll(rows, 1)),
            weight=self.randomising_weights(rows) * torch.from_numpy(is_fitted),
            time=self.times(rows),
            may_drift=self.is_dated or self.episodes == 1,
            formula=formula,
            categories=[self.columns_of(name) for name in self._flagged],
        )

    def measurements(self, rows: Array, *, successors: bool = False) -> Tensor:
        """Return the `measured` fields of single frames, flat and in float64."""
        return torch.cat([self._measure(key, rows, successors) for key in self.measured], dim=1)

    def actions(self, rows: Array) -> Tensor:
        """Return the features of the logged actions."""
        return self.action_features(self._action_columns(rows))

    def action_features(self, actions: Any) -> Tensor:
        """Return actions with each choice one-hot, and then the amounts, with the log's in [-1, 1].

        Unlike a head's own encoding, that is one scale for policies with different bounds, and it
        shows an action that lies beyond the log.

        Args:
            actions: A batch of an environment's actions, or their [rows, columns] values.
        """
        if not isinstance(actions, Tensor):
            actions = self.signature.action_columns.join(actions, torch.float64)
        columns = actions.reshape(len(actions), -1)
        choices = [
            (columns[:, [column]] == torch.arange(options.start, options.stop)).float()
            for column, part in enumerate(self.parts)
            if (options := part.options)
        ]
        amounts = self._action_scaling(columns[:, self._amounts]).clamp(-3, 3)
        return torch.cat([*choices, amounts], dim=1)

    def action_values(self, features: Tensor) -> Tensor:
        """Undo `action_features`, giving [..., columns] in the log's own units."""
        values = features.new_empty((*features.shape[:-1], len(self.parts)), dtype=torch.float64)
        amounts = features[..., self.signature.actions.amounts]
        values[..., self._amounts] = self._action_scaling.undo(amounts).double()
        for column, (part, place) in enumerate(zip(self.parts, self.places, strict=True)):
            if part.options:
                values[..., column] = part.options.start + features[..., place].argmax(dim=-1)
        return values

    def as_actions(self, features: Tensor) -> Any:
        """Return [rows, features] as a batch of an environment's actions, but in float64."""
        return self.signature.action_columns.split(self.action_values(features))

    def observed(
        self,
        signature: Signature,
        rows: Array,
        *,
        successors: bool = False,
        memory: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the leaves that a policy acts on at these rows, or at their successors.

        Args:
            memory: What a recurrent network holds there, which the log cannot tell.
        """
        stack = (signature.history.length,) if signature.history else ()
        leaves = [
            self._observed(key, rows, signature, successors).reshape(len(rows), *stack, *shape)
            for key, shape in signature.frame_shapes.items()
        ]
        return leaves + self.past(signature, rows, successors, memory)

    def rewards(self, rows: Array) -> Tensor:
        """Return the logged rewards of any rows, with 0 for one that is no number."""
        return torch.from_numpy(self._rewards[rows]).nan_to_num(0, 0, 0)

    def past(
        self,
        signature: Signature,
        rows: Array,
        successors: bool = False,
        memory: Tensor | None = None,
    ) -> list[Tensor]:
        """Return those of the `observed` leaves that follow the observation's."""
        if (history := signature.past_actions) is None:
            return []
        earlier, is_known = history.action_rows(self.links.previous, rows, after=successors)
        actions = self.signature.action_columns.split(self._action_columns(earlier.ravel()))
        known = torch.from_numpy(is_known)
        reward = self.rewards(earlier[:, -1]) * known[:, -1]
        return signature.leaves_of_past(actions, known, memory, reward)

    def _action_columns(self, rows: Array) -> Tensor:
        keys = self.signature.action_columns.leaves
        return torch.cat([self._vectors(ACTION + key, rows).double() for key in keys], dim=1)

    def _measure(self, key: Key, rows: Array, successors: bool) -> Tensor:
        if successors and ("next", *key) in self._columns:
            values = self._vectors(("next", *key), rows)
        else:
            values = self._vectors(key, self.links.next_rows(rows) if successors else rows)
        if key == OBSERVATION and self.categories:
            values = torch.from_numpy(with_flags(values.numpy(), self.categories))
        return values.double()

    def _observed(self, key: Key, rows: Array, signature: Signature, successors: bool) -> Tensor:
        """Return one leaf of the observations, as stacks if the signature has a history."""
        if (history := signature.history) is None:
            return self._vectors((NEXT_OBSERVATION if successors else OBSERVATION) + key, rows)
        stacked = history.rows(self.links.previous, rows)
        stacks = self._vectors(OBSERVATION + key, stacked.ravel()).unflatten(0, stacked.shape)
        if successors:
            return history.push(stacks, self._vectors(NEXT_OBSERVATION + key, rows))
        return stacks

    def _vectors(self, key: Key, rows: Array) -> Tensor:
        """Return a field as [rows, columns], with any stray cells tamed."""
        values = as_numbers(self._columns[key][rows]).reshape(len(rows), -1)
        limits = self._stray_limits.get(key)
        return torch.from_numpy(limits.tamed(values) if limits else values)

    def _flags(self, key: Key) -> Array:
        column = self._columns.get(key)
        return np.zeros(self.count, bool) if column is None else column.reshape(-1) != 0

    def _measured_fields(self) -> dict[Key, int]:
        widths = {
            OBSERVATION + key: self._columns[OBSERVATION + key][0].size
            for key, leaf in leaf_spaces(self.signature.observation_space).items()
            if isinstance(leaf, spaces.Box) and not is_image(leaf)
        }
        if self.categories:
            flags = sum(len(one.labels) for one in self._flagged.values())
            widths[OBSERVATION] += flags - len(self.categories)
        widths |= {key: self._columns[key][0].size for key in self.unobserved}
        return {key: width for key, width in widths.items() if 0 < width <= MOST_VALUES}

    def _find_spoiled(self, computes_reward: bool, reads_previous: bool) -> Array:
        """Set the limits on stray cells, and return which steps to leave out for holding one."""
        has_successor = ~self._terminated & ~self._flags(MISSING)
        sample = np.sort(np.random.default_rng(0).permutation(self.count)[:_SAMPLED_ROWS])
        is_spoiled = np.zeros(self.count, bool)
        amounts = dict.fromkeys(ACTION + self.parts[column].key for column in self._amounts)
        for key in [*self.measured, *amounts]:
            usual = usual_range(self._vectors(key, sample).numpy())
            limits = _StrayLimits(*usual, *stray_bounds(*usual))
            exempt = computed_places(self._named) if key == OBSERVATION else []
            limits.floor[exempt], limits.ceiling[exempt] = -np.inf, np.inf
            fields: dict[Key, Any] = {key: True}
            if key not in amounts and ("next", *key) in self._columns:
                fields["next", *key] = has_successor
            for field, is_used in fields.items():
                if (has_strays := limits.rows_beyond(self._columns[field])).any():
                    self._stray_limits[field] = limits
                    is_spoiled |= has_strays & is_used
                    if reads_previous and field == key:  # `prev.` reads no stored successor.
                        is_spoiled[self.links.next_rows(np.flatnonzero(has_strays))] = True
        if not computes_reward and 0 < is_spoiled.sum() < self.count:
            # A real disaster can throw an observation far out too, and its cost must count.
            low, high = np.quantile(self._rewards[~is_spoiled], [0.01, 0.99])
            is_spoiled &= ~self._terminated & (low <= self._rewards) & (self._rewards <= high)
        if count := int(is_spoiled.sum()):
            logger.info(f"{self.purpose} leaves out {counted(count, 'step')} with stray values.")
        return is_spoiled

    def _require_enough_transitions(self) -> None:
        if (count := int((self.has_next_action | ~self.continues).sum())) < _FEWEST_TRANSITIONS:
            raise InputError(
                f"{self.purpose} needs {_FEWEST_TRANSITIONS} steps that are terminal or are "
                f"followed by another, and the data has {count}. Give more data."
            )


def _feature_places(head: ActionHead, parts: Sequence[ActionPart]) -> list[slice]:
    choices = iter(head.choices)
    amounts = (slice(place, place + 1) for place in range(head.amounts.start, head.size))
    return [next(choices if part.options else amounts) for part in parts]


def is_beyond_log(actions: Tensor) -> Tensor:
    """Return which of these `action_features` lie clearly beyond the range that the log tried."""
    return actions.abs().amax(dim=-1) > 1 + _ACTION_MARGIN


class _StrayLimits(NamedTuple):
    """The usual range of a field's columns, and the bounds beyond which a cell is stray."""

    low: Array
    high: Array
    floor: Array
    ceiling: Array

    def rows_beyond(self, field: Array) -> Array:
        """Return whether each row has a stray cell. A field on disk is read in parts."""
        size = rows_per_chunk(8 * len(self.low))
        parts = (as_numbers(field[start : start + size]) for start in range(0, len(field), size))
        return np.concatenate([self._are_stray(part).any(axis=1) for part in parts])

    def tamed(self, values: Array) -> Array:
        """Return [rows, columns] values, with each stray cell at the nearer end of its range."""
        tamed = np.where(self._are_stray(values), values.clip(self.low, self.high), values)
        return tamed.astype(values.dtype)

    def _are_stray(self, values: Array) -> Array:
        flat = values.reshape(-1, len(self.low))
        return (flat < self.floor) | (flat > self.ceiling)


def _read_columns(datasets: Sequence[Dataset]) -> dict[Key, Any]:
    """Return each field as one column. Those of a single saved buffer stay on disk."""
    if len(datasets) == 1 and isinstance(datasets[0], SavedBuffer):
        return {key: one for key, one in datasets[0].columns.items() if not one.dtype.hasobject}
    chunks = [
        {key: chunk[key] for key in chunk if any(is_under(key, root) for root in _USED_FIELDS)}
        for dataset in datasets
        for chunk in dataset.chunks()
    ]
    for chunk in chunks:
        chunk.setdefault(MISSING, np.zeros_like(chunk[TERMINATED]))
    shared = [key for key in chunks[0] if all(key in chunk for chunk in chunks)]
    return concatenate(
        [{key: chunk[key].reshape(len(chunk[key]), -1) for key in shared} for chunk in chunks]
    )


def _find_episodes(datasets: Sequence[Dataset]) -> EpisodeLinks:
    """Number the episodes through all the datasets. None goes on from one into the next."""
    numbers, earlier_episodes = [], 0
    for dataset in datasets:
        own = np.concatenate([chunk.links.episodes for chunk in walk(dataset) if chunk.links])
        numbers.append(earlier_episodes + own)
        earlier_episodes += int(own.max()) + 1
    return EpisodeLinks(np.concatenate(numbers))


def _blocks(links: EpisodeLinks, horizon: float) -> Array:
    """Return the block that each row is resampled with.

    That is its episode, or a stretch of it where episodes are few or long.
    """
    episode = links.episode
    block_length = max(horizon, len(episode) / (2 * ENOUGH_BLOCKS))
    pieces = np.maximum(1, links.lengths // block_length).astype(np.int64)
    if len(pieces) >= ENOUGH_BLOCKS and pieces.max() <= 4:
        return episode
    first_blocks = np.cumsum(pieces) - pieces
    progress = links.position / links.lengths[episode]
    return first_blocks[episode] + (progress * pieces[episode]).astype(np.int64)


def _sample_stretches(links: EpisodeLinks, random: np.random.Generator) -> Array:
    """Return all rows episode after episode, or random stretches of them if they are too many."""
    rows = links.order
    if len(rows) <= _MOST_TRANSITIONS:
        return rows
    position = links.position[rows]
    opens = position % _STRETCH_ROWS == 0
    turn = random.random(int(opens.sum()))
    # Some episodes' first states must be among them, however long the episodes are.
    turn[random.permutation(np.flatnonzero(position[opens] == 0))[:ENOUGH_BLOCKS]] = -1
    stretch, order = opens.cumsum() - 1, np.argsort(turn)
    kept = order[np.bincount(stretch)[order].cumsum() <= _MOST_TRANSITIONS]
    return rows[np.isin(stretch, kept)]
