"""What a policy takes and gives.

A `Task` describes a problem to an agent. The `Signature` that is made from it then stays with the
policy. Training, saving, export, the judge and a user's own calls all read their inputs through
it, so they cannot disagree. The helpers at the end read a table's columns by name.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.data.dataset import Dataset
from rbtool.data.history import History
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, observed_mask, value_bounds
from rbtool.data.steps import ACTION_MASK, OBSERVATION, Array, Key, dotted
from rbtool.errors import InputError
from rbtool.logs.schema import Schema
from rbtool.models.encoder import ObservationEncoder, ObservationStats
from rbtool.models.heads import action_head
from rbtool.wording import listed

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


class GivenObservations(NamedTuple):
    """What a caller passed to a policy, once it has been checked."""

    leaves: list[Tensor]
    is_single: bool
    """Whether it was one observation, and not a batch."""
    has_tensors: bool


class Signature:
    """A policy's spaces, scaling, column names, labels and history."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        observation_stats: ObservationStats | None = None,
        *,
        takes_mask: bool = False,
    ) -> None:
        self.observation_space = observation_space
        """The space of the policy's input, which is a whole stack where it has a `history`."""
        self.action_space = action_space
        self.encoder = ObservationEncoder(observation_space, observation_stats or {})
        self.actions = action_head(action_space)
        self.takes_mask = takes_mask
        """Whether the policy must be given an action mask beside each observation."""
        self.metadata: dict[str, Any] = {}
        """The run's facts, as the policy's file holds them. Names and history are among them."""
        if takes_mask:
            self._mask_key: Key | None = ACTION_MASK
            self._mask_size = self.actions.size
        else:
            self._mask_key = observed_mask(observation_space, action_space)
            self._mask_size = math.prod(self.encoder.shapes.get(ACTION_MASK, ()))

    @property
    def observation_names(self) -> list[str] | None:
        return self.metadata.get("observation_names")

    @property
    def action_names(self) -> list[str] | None:
        return self.metadata.get("action_names")

    @property
    def action_labels(self) -> list[str] | None:
        """The words for the discrete actions, where the log had words."""
        return self.metadata.get("action_labels")

    @property
    def history(self) -> History | None:
        """The stack of recent observations that the policy takes, or None if it takes one."""
        length = self.metadata.get("frame_stack")
        return History(length) if length else None

    @property
    def is_masked(self) -> bool:
        """Whether the policy keeps to a mask, given beside the observation or inside it."""
        return self._mask_key is not None

    def leaves_in(self, steps: Any, prefix: Key = ()) -> list[Tensor]:
        """Return a batch's observation leaves. The prefix ("next",) gives its successors'."""
        return [steps.get(prefix + OBSERVATION + key) for key in self.encoder.shapes]

    def leaves_at(self, states: Tensor, earlier: Sequence[Tensor]) -> list[Tensor]:
        """Return the leaves that show flat states, whose first columns are the observed ones.

        Args:
            earlier: The leaves of the step before. Only a `history` needs them.
        """
        history = self.history
        frames = [shape[1:] if history else shape for shape in self.encoder.shapes.values()]
        sizes = [math.prod(frame) for frame in frames]
        parts = zip(states[:, : sum(sizes)].split(sizes, dim=1), frames, strict=True)
        leaves = [part.reshape(-1, *frame) for part, frame in parts]
        return list(map(history.push, earlier, leaves)) if history else leaves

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

    def read_observations(self, observation: Any) -> GivenObservations:
        """Check one observation or a batch, in any form that a user may pass to a policy."""
        if self.observation_names and () in self.encoder.shapes:
            observation = _in_column_order(observation, self.observation_names)
        given = {key: self._read_leaf(observation, key) for key in self.encoder.shapes}
        is_single = not self._batch_shape(given)
        arrays = {key: leaf for key, leaf in given.items() if not isinstance(leaf, Tensor)}
        for key, array in arrays.items():
            self.encoder.require_valid(key, array)
        device = self.encoder.mean.device
        leaves = [torch.as_tensor(leaf, device=device) for leaf in given.values()]
        return GivenObservations(leaves, is_single, has_tensors=len(arrays) < len(given))

    def read_mask(self, mask: Any, rows: int) -> Tensor | None:
        """Check the action mask that a user passed beside so many observations."""
        if mask is None and not self.takes_mask:
            return None
        if not isinstance(self.action_space, spaces.Discrete):
            raise InputError("action_mask applies only to discrete actions. Leave it out.")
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
                values = values.reshape(shape)
                if dtype.kind != "f":
                    values = values.round().clip(space.low, space.high)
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

    def _latest_mask(self, masks: Tensor) -> Tensor:
        """Return the newest mask of each row, since a stack of frames has one for each frame."""
        return masks.reshape(-1, self._mask_size)[:, -self.actions.size :] != 0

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

    def _batch_shape(self, leaves: Mapping[Key, Tensor | Array]) -> tuple[int, ...]:
        """Return () for one observation, and (B,) for a batch."""
        batch_shapes = set()
        for key, shape in self.encoder.shapes.items():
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


def _in_column_order(observation: Any, names: Sequence[str]) -> Any:
    """Return named columns as an array with `names` along its last axis, and other input as is."""
    if isinstance(observation, list | tuple) and observation and _labels(observation[0], names):
        return [_in_column_order(row, names) for row in observation]
    if not (labels := _labels(observation, names)):
        return observation
    # The names of a column that holds vectors are "pos[0]", "pos[1]" and so on.
    sources = {name: name if name in labels else re.sub(r"\[\d+\]$", "", name) for name in names}
    if missing := [name for name, source in sources.items() if source not in labels]:
        raise InputError(
            f"The observation lacks {listed(missing)}. The policy takes the columns "
            f"{listed(names, 20)}, and was given {listed(list(labels), 20)}."
        )
    given = {}
    for source in dict.fromkeys(sources.values()):
        if len(labels[source]) > 1:
            raise InputError(f"The observation has several columns named {source}. Keep one.")
        given[source] = _column_numbers(observation[labels[source][0]], source)
    try:
        columns = []
        for name, source in sources.items():
            position = name.removeprefix(source).strip("[]")
            columns.append(given[source][..., int(position)] if position else given[source])
        are_tensors = all(isinstance(column, Tensor) for column in columns)
        return torch.stack(columns, -1) if are_tensors else np.stack(columns, -1)
    except (IndexError, ValueError, RuntimeError):
        shapes = [f"{name} {list(values.shape)}" for name, values in given.items()]
        raise InputError(
            f"The columns have the shapes {listed(shapes)}. Give each of {listed(names)} one value "
            "for each observation."
        ) from None


def _labels(observation: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    """Return the labels of a table, a Series, a dict or a structured array, by their text."""
    if isinstance(observation, Tensor):
        return {}
    if isinstance(observation, np.ndarray | np.void):
        found = list(observation.dtype.names or ())
    elif hasattr(observation, "keys"):
        found = list(observation.keys())
    else:  # The tables of pyarrow and polars have no `keys`.
        found = list(getattr(observation, "column_names", getattr(observation, "columns", ())))
    labels: dict[str, list[Any]] = {}
    for label in found:
        labels.setdefault(str(label), []).append(label)
    # pandas numbers the columns of a plain array, which then has only its order to go by.
    is_numbered = found == list(range(len(found))) and not labels.keys() >= set(names)
    return {} if is_numbered else labels


def _column_numbers(column: Any, name: str) -> Any:
    if isinstance(column, Tensor):
        return column
    with suppress(ValueError):
        values = np.asarray(column)
        values = np.array(values.tolist()) if values.dtype.hasobject else values
        if values.dtype.kind in "biuf":
            return values
    raise InputError(
        f"The column {name} holds something other than numbers. Fill any gaps, and give 1 for "
        "true, yes or on, and 0 for their opposites."
    )
