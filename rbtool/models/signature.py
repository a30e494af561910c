"""What a policy takes and gives.

A `Task` describes a problem to an agent. The `Signature` that is made from it then stays with the
policy. Training, saving, export, the judge and a user's own calls all read their inputs through
it, so they cannot disagree.

A policy acts on *leaves*, each a batch. First comes each array of the observation, as a stack if
the policy reads several. With `agent.history`, the vectors of its last actions follow. For a user's
network, any memory of its own follows, and then any last reward. With a `max_change` or a `Recall`,
the last leaf is the last action in its own units, or NaN where there was none.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.data.action_parts import ActionLabels
from rbtool.data.dataset import Dataset
from rbtool.data.history import History
from rbtool.data.spaces import (
    Space,
    leaf_spaces,
    leaf_value,
    nest_value,
    observed_mask,
    subspaces,
    value_bounds,
)
from rbtool.data.steps import (
    ACTION_MASK,
    HAS_PAST_ACTIONS,
    OBSERVATION,
    PAST_ACTIONS,
    Array,
    Key,
    dotted,
)
from rbtool.errors import InputError
from rbtool.logs.schema import Schema
from rbtool.models.action_columns import ActionColumns
from rbtool.models.change_limit import ChangeLimit, MaxChange
from rbtool.models.encoder import ObservationEncoder, ObservationStats
from rbtool.models.heads import action_head
from rbtool.models.history_encoder import HistoryEncoder
from rbtool.models.named_columns import in_column_order
from rbtool.models.one_hot import CategoryCodes
from rbtool.models.scalers import ActionScaler, Standardiser
from rbtool.models.vocabulary import Vocabulary

Precision: TypeAlias = Literal["auto", "float32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class Task:
    """What an agent is told about the problem before it sees a batch."""

    observation_space: Space
    action_space: Space
    observation_stats: ObservationStats
    """The data's (mean, std) for each Box leaf. A leaf that is absent stays unscaled."""
    device: torch.device
    precision: Precision
    """The dtype of hidden layers in training. Weights, outputs and losses are always float32."""
    seed: int
    takes_mask: bool = False
    """Whether steps carry `action_mask` beside the observation, which the policy then needs too."""
    return_range: float | None = None
    """The data's best return minus its worst."""
    from_scratch: bool = False
    """Whether all the data will come from the agent's own collecting."""
    datasets: Sequence[Dataset] = ()
    """The steps to train on, for an agent that needs more of them than a batch shows."""
    schema: Schema = field(default_factory=Schema)
    """What the user knows of those steps, such as the reward's formula."""
    max_change: MaxChange | None = None
    """The schema's limit on each of the action's values, which the task's policies keep to."""
    categories: CategoryCodes | None = None
    """The codes of those of the observation's values that are categories."""

    def observation_encoder(self) -> Standardiser:
        """Return a module that turns raw observations into `size` standardised features."""
        given = self.observation_space, self.observation_stats, self.categories
        return Standardiser(*given).to(self.device)

    def action_scaler(self) -> ActionScaler:
        """Return a module that maps `size` values in [-1, 1] onto the bounds of a Box action."""
        return ActionScaler(self.action_space).to(self.device)


@dataclass(frozen=True)
class Recall:
    """What a user's network takes of its episode, besides the newest observation."""

    memory_size: int = 0
    """The width of a memory that it writes itself, and that is zeros when an episode begins."""
    last_action: bool = False
    last_reward: bool = False

    def __bool__(self) -> bool:
        return bool(self.memory_size or self.last_action or self.last_reward)


class GivenObservations(NamedTuple):
    """What a caller passed to a policy, once it has been checked."""

    leaves: list[Tensor]
    is_single: bool
    """Whether it was one observation, and not a batch."""
    has_tensors: bool
    refusal: InputError | None = None
    """The error for a word that training never saw, where that was not raised at once."""

    @property
    def rows(self) -> int:
        return 1 if self.is_single else len(self.leaves[0])

    def batches(self) -> list[Tensor]:
        return [leaf[None] for leaf in self.leaves] if self.is_single else self.leaves

    def as_given(self, results: Tensor, is_scalar: bool = True) -> Any:
        """Return a batch of results as tensors or NumPy values, and as one if one was given."""
        if self.has_tensors:
            return results[0] if self.is_single else results
        arrays = results.numpy(force=True)
        if not self.is_single:
            return arrays
        return arrays[0] if is_scalar else arrays[0, ...]

    def actions_as_given(self, space: Space, actions: Any) -> Any:
        # A discrete action is a scalar, since environments use it as a dictionary key.
        leaves = {
            key: self.as_given(leaf_value(actions, key), isinstance(leaf, spaces.Discrete))
            for key, leaf in leaf_spaces(space).items()
        }
        return nest_value(space, leaves)


class Signature:
    """A policy's spaces, scaling, column names, labels and memory.

    Args:
        recall: None for rbtool's own network.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        observation_stats: ObservationStats | None = None,
        *,
        takes_mask: bool = False,
        history: int | None = None,
        max_change: MaxChange | None = None,
        categories: CategoryCodes | None = None,
        recall: Recall | None = None,
    ) -> None:
        self.observation_space = observation_space
        """The space of the policy's input, which is a whole stack if it `takes_stacks`."""
        self.action_space = action_space
        self.actions, stats = action_head(action_space), observation_stats or {}
        self.encoder = (
            HistoryEncoder(observation_space, stats, history, self.actions.size, categories)
            if history
            else ObservationEncoder(observation_space, stats, categories)
        )
        self.action_columns = ActionColumns(action_space)
        self.change_limit = ChangeLimit(action_space, max_change) if max_change else None
        self.past_actions = History(history or 1) if history or max_change or recall else None
        """The stack of its last actions that the policy needs, if it needs any."""
        self.recall = recall or Recall()
        self.is_raw = recall is not None
        """Whether the network reads raw observations, and not the encoder's features."""
        self.takes_mask = takes_mask
        """Whether the policy must be given an action mask beside each observation."""
        self.metadata: dict[str, Any] = {}
        """The run's facts, as the policy's file holds them. Names and ranges are among them."""
        self._vocabulary = Vocabulary({})
        if takes_mask:
            self._mask_key: Key | None = ACTION_MASK
            self._mask_size = self.actions.size
        else:
            self._mask_key = observed_mask(observation_space, action_space)
            self._mask_size = (history or 1) * math.prod(self.encoder.shapes.get(ACTION_MASK, ()))

    @property
    def observation_names(self) -> list[str] | None:
        return self.metadata.get("observation_names")

    @property
    def vocabulary(self) -> Vocabulary:
        """The labels of the observation's categories, and its clock."""
        if not self._vocabulary.is_from(self.metadata):  # A run adds its facts later.
            self._vocabulary = Vocabulary(self.metadata)
        return self._vocabulary

    @property
    def seen_codes(self) -> dict[int, Array]:
        """The codes that training saw of each category, by its place in a single observation."""
        if (one_hot := self.encoder.one_hot) is None:
            return {}
        frame = one_hot.categories[: math.prod(self.frame_shapes[()])]
        codes = {place: np.array(own, np.float32) for place, own in enumerate(frame) if own}
        words = self.vocabulary
        return codes | {one.place: one.codes[words.are_seen(one)] for one in words.categories}

    @property
    def action_names(self) -> list[str] | None:
        return self.metadata.get("action_names")

    @property
    def action_labels(self) -> ActionLabels | None:
        """The words for the discrete actions, where the log had words."""
        return self.metadata.get("action_labels")

    @property
    def history(self) -> History | None:
        """The stack of recent observations that the policy reads, or None if it reads one."""
        if isinstance(self.encoder, HistoryEncoder):
            return History(self.encoder.length)
        return History(self.metadata["frame_stack"]) if self.takes_stacks else None

    @property
    def takes_stacks(self) -> bool:
        """Whether the policy is called on whole stacks, as after `buffer.frame_stack`."""
        return bool(self.metadata.get("frame_stack"))

    @property
    def frame_shapes(self) -> dict[Key, tuple[int, ...]]:
        """The shape of each leaf in a single observation."""
        return {key: shape[self.takes_stacks :] for key, shape in self.encoder.shapes.items()}

    @property
    def is_masked(self) -> bool:
        """Whether the policy keeps to a mask, given beside the observation or inside it."""
        return self._mask_key is not None

    def leaves_in(self, steps: Any, prefix: Key = ()) -> list[Tensor]:
        """Return the leaves of a batch of steps. The prefix ("next",) gives its successors'."""
        leaves = [steps.get(prefix + OBSERVATION + key) for key in self.encoder.shapes]
        if not isinstance(self.encoder, HistoryEncoder):
            return self.leaves_at_start(leaves)  # Learning from a batch ignores `max_change`.
        past = [steps.get(prefix + key, None) for key in (PAST_ACTIONS, HAS_PAST_ACTIONS)]
        if past[0] is None:
            raise InputError(
                "An agent with a history needs batches that hold its past, as those of "
                "rbtool.train do. Train it with that, or leave history out."
            )
        return [*leaves, *self.leaves_of_past(*past)]

    def leaves_at_start(self, observed: Sequence[Tensor]) -> list[Tensor]:
        """Return the leaves for a batch of the policy's inputs, if nothing came before them."""
        leaves, encoder = list(observed), self.encoder
        if isinstance(encoder, HistoryEncoder):
            leaves.append(encoder.action_mean.expand(len(leaves[0]), -1))
            leaves = list(map(History(encoder.length).start, leaves))
        if self._keeps_last_action:
            shape, device = (len(leaves[0]), self.action_columns.width), encoder.mean.device
            unknown = torch.full(shape, torch.nan, dtype=self._last_action_dtype, device=device)
            leaves += [*self._recalled(unknown, None, None), unknown]
        return leaves

    def leaves_of_past(
        self,
        actions: Any,
        is_known: Tensor,
        memory: Tensor | None = None,
        reward: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the leaves that follow the observation's.

        Args:
            actions: The last actions as the environment takes them, one for each flag.
            is_known: The [B, steps] flags of those that their episodes have, oldest first.
            memory, reward: For a `Recall`, what the last step left. None stands for zeros.
        """
        leaves, steps = [], is_known.shape[1]
        if isinstance(self.encoder, HistoryEncoder):
            vectors = self.action_vectors(actions).reshape(-1, steps, self.actions.size)
            leaves.append(vectors.where(is_known.unsqueeze(-1), self.encoder.action_mean))
        if self._keeps_last_action:
            values = self.action_columns.join(actions, self._last_action_dtype)
            last = values.reshape(-1, steps, self.action_columns.width)[:, -1]
            leaves += [
                *self._recalled(last, memory, reward),
                last.where(is_known[:, -1:], torch.nan),
            ]
        return leaves

    def leaves_after(
        self,
        leaves: Sequence[Tensor],
        actions: Any,
        states: Tensor,
        memory: Tensor | None = None,
        reward: Tensor | None = None,
    ) -> list[Tensor]:
        """Return the leaves one step later, once these actions have led to these flat states."""
        later = self._frames_in(states)
        if self.past_actions:
            is_known = torch.ones(len(states), 1, dtype=torch.bool)
            later += self.leaves_of_past(actions, is_known, memory, reward)
        if history := self.history:
            stacks = len(self.encoder.shapes) + isinstance(self.encoder, HistoryEncoder)
            for place in range(stacks):
                newest = later[place].reshape(leaves[place][:, -1].shape)
                later[place] = history.push(leaves[place], newest)
        return later

    def action_vectors(self, actions: Any) -> Tensor:
        """Return a batch of actions as [B, size], with choices one-hot and amounts in [-1, 1]."""
        return self.actions.features(self.actions.encode(actions))

    def limited(self, actions: Any, leaves: Sequence[Tensor]) -> Any:
        """Return these actions within any `max_change` of the last ones, which the leaves hold."""
        return actions if self.change_limit is None else self.change_limit(actions, leaves[-1])

    def mask_in(self, steps: Any, prefix: Key = (), chosen: Tensor | None = None) -> Tensor | None:
        """Return a batch's [B, actions] mask, or None if the policy keeps to none.

        Args:
            chosen: Encoded actions to allow in any case. A loss would be infinite without them.
        """
        if self._mask_key is None:
            return None
        mask = self._latest_mask(steps[prefix + self._mask_key])
        return mask if chosen is None else mask.scatter(1, chosen.view(-1, 1), True)

    def mask_among(self, leaves: Sequence[Tensor]) -> Tensor | None:
        """Return the mask that is part of the observation, if there is one."""
        if self._mask_key is None:
            return None
        return self._latest_mask(leaves[list(self.encoder.shapes).index(ACTION_MASK)])

    def read_observations(
        self, observation: Any, *, may_be_invalid: bool = False
    ) -> GivenObservations:
        """Check one input or a batch, in any form that a user may pass to a policy."""
        return self._read(observation, self.encoder.shapes, may_be_invalid)

    def read_frames(self, observation: Any) -> GivenObservations:
        """Check the shape of one system's newest observation, or of a batch of those."""
        return self._read(observation, self.frame_shapes, may_be_invalid=True)

    def read_actions(self, actions: Any) -> Tensor:
        """Check one action or a batch that a user says was applied, and return [B, values]."""
        if self.action_names and subspaces(self.action_space) is None and not self.action_labels:
            refusals = list[InputError]()
            actions = in_column_order(actions, self.action_names, refusals, "action")
            if refusals:
                raise refusals[0]
        return self.action_columns.read(actions, self.action_labels).to(self.encoder.mean.device)

    def read_mask(self, mask: Any, rows: int) -> Tensor | None:
        """Check the action mask that a user passed beside so many observations."""
        if mask is None and not self.takes_mask:
            return None
        if not isinstance(self.action_space, spaces.Discrete):
            raise InputError(
                "action_mask applies only to discrete actions of one part. Leave it out."
            )
        size = self.actions.size
        if mask is not None:
            flags = mask if isinstance(mask, Tensor) else torch.tensor(np.array(mask))
            if flags.shape[-1:] == (size,) and flags[..., 0].numel() in (1, rows):
                return flags.reshape(-1, size).to(self.encoder.mean.device) != 0
        raise InputError(
            f"The policy needs an action_mask of {size} flags for each observation. "
            "Call policy(observation, action_mask), or use an environment whose info has one."
        )

    def trial_inputs(self) -> tuple[dict[Key, Tensor], Tensor | None]:
        """Return fixed observation leaves and any mask, on which to compare a policy's copies.

        Values are spread as those in training were, and some lie several times further out.
        """
        random, rows = np.random.default_rng(0), 16 if self.encoder.vision.images else 256
        spreads = np.resize([1.0, 1.0, 0.3, 4.0], (rows, 1))
        leaves: dict[Key, Array] = {}
        for key, (mean, scale) in self.encoder.leaf_scalings().items():
            space = leaf_spaces(self.observation_space)[key]
            shape, dtype = (rows, *self.encoder.shapes[key]), np.dtype(space.dtype)
            if isinstance(space, spaces.Box):
                values = mean + scale * spreads * random.normal(size=(rows, mean.size))
                one_hot = self.encoder.one_hot
                for cell, codes in enumerate(one_hot.categories if one_hot else ()):
                    values[:, cell] = random.choice(codes, rows) if codes else values[:, cell]
                values = values.reshape(shape)
                if dtype.kind != "f":
                    values = values.round().clip(space.low, space.high)
                elif self.is_raw:  # A user's code may rely on the bounds.
                    values = values.clip(space.low, space.high)
            else:
                values = random.integers(*value_bounds(space), shape, endpoint=True)
            leaves[key] = values.astype(dtype)
        masks = random.random((rows, self.actions.size)) < 0.7
        masks[~masks.any(axis=1)] = True
        if self.is_masked and not self.takes_mask:
            observed = leaves[ACTION_MASK].reshape(rows, -1)
            observed[:, -self.actions.size :] = masks
        device = self.encoder.mean.device
        tensors = {key: torch.as_tensor(leaf, device=device) for key, leaf in leaves.items()}
        return tensors, torch.as_tensor(masks, device=device) if self.takes_mask else None

    @property
    def _keeps_last_action(self) -> bool:
        return self.change_limit is not None or bool(self.recall)

    @property
    def _last_action_dtype(self) -> torch.dtype:
        return torch.float32 if self.change_limit is None else self.change_limit.largest.dtype

    def _recalled(self, like: Tensor, memory: Tensor | None, reward: Tensor | None) -> list[Tensor]:
        """Return the leaves for the memory and the reward, if the network takes those."""
        given = (memory, self.recall.memory_size), (reward, int(self.recall.last_reward))
        return [
            like.new_zeros(like.shape[0], width) if one is None else one.reshape(-1, width)
            for one, width in given
            if width
        ]

    def _frames_in(self, states: Tensor) -> list[Tensor]:
        """Return the observations in flat states, whose first columns are the observed ones."""
        shapes = self.frame_shapes.values()
        sizes = [math.prod(shape) for shape in shapes]
        if self.encoder.one_hot is not None:  # A simulator's state has the flags too.
            states = self.encoder.one_hot.undo(states, sum(sizes))
        parts = zip(states[:, : sum(sizes)].split(sizes, dim=1), shapes, strict=True)
        return [part.reshape(-1, *shape) for part, shape in parts]

    def _latest_mask(self, masks: Tensor) -> Tensor:
        """Return the newest mask of each row, since a stack of frames has one for each frame."""
        return masks.reshape(-1, self._mask_size)[:, -self.actions.size :] != 0

    def _read(
        self, observation: Any, shapes: Mapping[Key, tuple[int, ...]], may_be_invalid: bool
    ) -> GivenObservations:
        vocabulary, refusals = self.vocabulary, list[InputError]()
        if self.observation_names and () in shapes:
            compute = partial(vocabulary.computed_columns, refusals=refusals)
            observation = in_column_order(
                observation, self.observation_names, refusals, compute=compute
            )
        if refusals and not may_be_invalid:
            raise refusals[0]
        given = {key: self._read_leaf(observation, key) for key in shapes}
        is_single = not self._batch_shape(given, shapes)
        arrays = {key: leaf for key, leaf in given.items() if not isinstance(leaf, Tensor)}
        for key, array in () if may_be_invalid else arrays.items():
            self.encoder.require_valid(key, array)
            vocabulary.require_seen(array)
        device = self.encoder.mean.device
        leaves = [torch.as_tensor(leaf, device=device) for leaf in given.values()]
        has_tensors = len(arrays) < len(given)
        return GivenObservations(leaves, is_single, has_tensors, next(iter(refusals), None))

    def _read_leaf(self, observation: Any, key: Key) -> Tensor | Array:
        with suppress(LookupError, TypeError, ValueError, RuntimeError):
            leaf = leaf_value(observation, key)
            if isinstance(leaf, Tensor):
                return leaf
            if isinstance(leaf, list | tuple) and leaf and isinstance(leaf[0], Tensor):
                return torch.stack(leaf)
            # This copies, because torch takes neither read-only nor reversed arrays.
            array = np.array(leaf)
            if array.dtype.kind in "biuf":
                return array
        raise InputError(
            f"'{dotted(OBSERVATION + key)}' is missing or is not an array of numbers. "
            f"The policy takes observations from {self.observation_space}."
        )

    def _batch_shape(
        self, leaves: Mapping[Key, Tensor | Array], shapes: Mapping[Key, tuple[int, ...]]
    ) -> tuple[int, ...]:
        """Return () for one observation, and (B,) for a batch."""
        batch_shapes = set()
        for key, shape in shapes.items():
            given = tuple(leaves[key].shape)
            if shape not in (given, given[1:]):
                raise InputError(
                    f"'{dotted(OBSERVATION + key)}' has shape {given}, but the policy takes "
                    f"{shape}, or a batch of those along a new first axis."
                )
            batch_shapes.add(given[: len(given) - len(shape)])
        if len(batch_shapes) > 1:
            raise InputError(
                f"The parts of the observation have different batch shapes: {sorted(batch_shapes)}."
            )
        return batch_shapes.pop()
