"""A trained policy: raw observations in, deterministic actions out."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rbtool.agents.actions import action_codec
from rbtool.agents.masks import only_allowed
from rbtool.agents.memory import require_room
from rbtool.agents.observations import ObservationEncoder
from rbtool.agents.randomness import Randomness
from rbtool.agents.task import Task
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, observed_mask, value_bounds
from rbtool.data.steps import ACTION_MASK, OBSERVATION, Array, Key, dotted
from rbtool.errors import InputError, require_count
from rbtool.wording import listed

CPU = torch.device("cpu")


def require_hidden_sizes(sizes: object) -> None:
    if isinstance(sizes, str) or not isinstance(sizes, Sequence) or not sizes:
        raise InputError(f"hidden_sizes must list layer widths, as in [256,256], not {sizes!r}.")
    for size in sizes:
        require_count("Each of hidden_sizes", size)


class Dense(nn.Module):
    """A layer's weights, which start at zero: `nn.Linear` would draw from the global stream."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        zeros = torch.zeros(shape, dtype=torch.float32)
        self.weight = nn.Parameter(zeros, requires_grad=False)
        self.bias = nn.Parameter(zeros.new_zeros(shape[0]), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class Policy(nn.Module):
    """Call it on one observation, as the environment gives it, or on a batch of them.

    Actions come in the environment's units, shape and dtype, inside its bounds: as tensors on the
    policy's device where the observation was made of tensors, and otherwise as NumPy values.
    A DataFrame, a Series or a dict of columns is read by name, where the run knew the names.
    Values that are not tensors are checked against the space; tensors are never read back.

    `for_task` makes one to train. The constructor makes a frozen one, for `load_layers` to fill.
    """

    takes_any_dtype = True
    """So a collector passes float64 observations as they are."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden_sizes: Sequence[int],
        observation_stats: Mapping[Key, tuple[Array, Array]] | None = None,
        *,
        takes_mask: bool = False,
    ) -> None:
        super().__init__()
        require_hidden_sizes(hidden_sizes)
        self.observation_space = observation_space
        self.action_space = action_space
        self.hidden_sizes = tuple(map(int, hidden_sizes))
        self.metadata: dict[str, Any] = {}
        self.encoder = ObservationEncoder(observation_space, observation_stats or {})
        self.actions = action_codec(action_space)
        self.takes_mask = takes_mask
        """Whether it must be given an action mask beside each observation."""
        self._mask_key = (
            ACTION_MASK if takes_mask else observed_mask(observation_space, action_space)
        )
        observed = self.encoder.shapes.get(ACTION_MASK, ())
        self._mask_size = self.actions.size if takes_mask else math.prod(observed)
        inputs, outputs = self.encoder.vision.size, self.actions.size
        require_room(inputs, self.hidden_sizes, outputs, CPU, copies=1)
        sizes = (inputs, *self.hidden_sizes, outputs)
        self.vision = nn.ModuleList(map(Dense, self.encoder.vision.weight_shapes()))
        self.layers = nn.ModuleList(Dense((b, a)) for a, b in pairwise(sizes))

    @classmethod
    def blank(cls, task: Task, hidden_sizes: Sequence[int]) -> Self:
        """A frozen policy on the task's device, with its scaling."""
        given = task.observation_space, task.action_space, hidden_sizes, task.observation_stats
        return cls(*given, takes_mask=task.takes_mask).to(task.device)

    @classmethod
    def for_task(cls, task: Task, hidden_sizes: Sequence[int] = (256, 256)) -> Self:
        """A trainable policy on the task's device, with its scaling and weights from its seed."""
        policy = cls.blank(replace(task, device=CPU), hidden_sizes)
        random = Randomness(task.seed, CPU)
        for layer in policy._all_layers():
            random.initialise(layer.weight, layer.bias)
        return policy.to(task.device).requires_grad_()

    @property
    def frame_stack(self) -> int | None:
        """How many of the latest observations it takes at once, if it was trained on stacks."""
        return self.metadata.get("frame_stack")

    @property
    def is_masked(self) -> bool:
        """Whether it keeps to a mask, given beside the observation or inside it."""
        return self._mask_key is not None

    def outputs(self, observation: Any) -> Tensor:
        """[B, outputs] of the last layer: each action's score, or actions before the tanh."""
        return self._network(self._read(observation)[0])

    def act(self, leaves: Sequence[Tensor], action_mask: Tensor | None = None) -> Tensor:
        """The unchecked tensor program: a batch of each observation leaf in, actions out."""
        if action_mask is None and self._mask_key is not None:
            observed = leaves[list(self.encoder.shapes).index(ACTION_MASK)]
            action_mask = self._latest_mask(observed)
        return self.actions(only_allowed(self._network(leaves), action_mask))

    def features(self, leaves: Sequence[Tensor]) -> Tensor:
        """What the dense layers are given: standardised values, and each image's features."""
        for_images = cast("Sequence[Dense]", self.vision)
        return self.encoder.vision.embed(
            self.encoder(leaves), [(layer.weight, layer.bias) for layer in for_images]
        )

    def mask_in(self, steps: Any, prefix: Key = ()) -> Tensor | None:
        """The [B, actions] flags of a batch, or with the prefix ("next",) of its successors."""
        return None if self._mask_key is None else self._latest_mask(steps[prefix + self._mask_key])

    def forward(self, observation: Any, action_mask: Any = None) -> Any:
        leaves, is_single, has_tensors = self._read(observation)
        rows = 1 if is_single else len(leaves[0])
        actions = self.act(leaves, self._given_mask(action_mask, rows))
        if has_tensors:
            return actions[0] if is_single else actions
        arrays = actions.numpy(force=True)
        if not is_single:
            return arrays
        # A discrete action is a scalar, since environments use it as a dictionary key.
        return arrays[0] if isinstance(self.action_space, spaces.Discrete) else arrays[0, ...]

    def load_layers(self, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Copy in a (weight, bias) pair for each layer, those for images first."""
        sources = [tensor for pair in layers for tensor in pair]
        own = self._all_layers()
        targets: list[Tensor] = [tensor for layer in own for tensor in (layer.weight, layer.bias)]
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)

    def trial_inputs(self) -> tuple[dict[Key, Tensor], Tensor | None]:
        """A fixed batch of each observation leaf, and any action mask, to compare copies on.

        Values are spread as those in training were, and some lie several times further out.
        """
        random, rows = np.random.default_rng(0), 16 if self.encoder.vision.images else 256
        spreads = np.resize([1.0, 1.0, 0.3, 4.0], (rows, 1))
        leaves: dict[Key, Array] = {}
        for key, (mean, scale) in self.leaf_scalings().items():
            space = leaf_spaces(self.observation_space)[key]
            shape, dtype = (rows, *self.encoder.shapes[key]), np.dtype(space.dtype)
            if not isinstance(space, spaces.Box):
                values = random.integers(*value_bounds(space), shape, endpoint=True)
            else:
                values = mean + scale * spreads * random.normal(size=(rows, mean.size))
                values = values.reshape(shape)
                if dtype.kind != "f":
                    values = values.round().clip(space.low, space.high)
            leaves[key] = values.astype(dtype)
        masks = random.random((rows, self.actions.size)) < 0.7
        masks[~masks.any(axis=1)] = True
        if self.is_masked and not self.takes_mask:
            observed = leaves[ACTION_MASK].reshape(rows, -1)
            observed[:, -self.actions.size :] = masks
        device = self.encoder.mean.device
        tensors = {key: torch.as_tensor(leaf, device=device) for key, leaf in leaves.items()}
        return tensors, torch.as_tensor(masks, device=device) if self.takes_mask else None

    def leaf_scalings(self) -> dict[Key, tuple[Array, Array]]:
        """The mean and the scale of each observation leaf's features, as flat float64 arrays."""
        encoder = self.encoder
        sizes = [cast("int", leaf.size) for leaf in encoder.leaf_encoders]
        means, scales = (one.cpu().double().split(sizes) for one in (encoder.mean, encoder.scale))
        return {
            key: (mean.numpy(), scale.numpy())
            for key, mean, scale in zip(encoder.shapes, means, scales, strict=True)
        }

    def _all_layers(self) -> list[Dense]:
        return cast("list[Dense]", [*self.vision, *self.layers])

    def _latest_mask(self, masks: Tensor) -> Tensor:
        """A stack of frames has one for each."""
        return masks.reshape(-1, self._mask_size)[:, -self.actions.size :] != 0

    def _given_mask(self, mask: Any, rows: int) -> Tensor | None:
        if mask is None and not self.takes_mask:
            return None
        if not isinstance(self.action_space, spaces.Discrete):
            raise InputError("action_mask applies only to discrete actions. Leave it out.")
        if mask is not None:
            flags = mask if isinstance(mask, Tensor) else torch.tensor(np.array(mask))
            if flags.shape[-1:] == (self.actions.size,) and flags[..., 0].numel() in (1, rows):
                return flags.reshape(-1, self.actions.size).to(self.encoder.mean.device) != 0
        raise InputError(
            f"The policy needs an action_mask of {self.actions.size} flags for each observation. "
            "Call policy(observation, action_mask), or use an environment whose info has one."
        )

    def _network(self, leaves: Sequence[Tensor]) -> Tensor:
        values = self.features(leaves)
        *hidden_layers, head = self.layers
        for layer in hidden_layers:
            values = layer(values).relu()
        return head(values)

    def _read(self, observation: Any) -> tuple[list[Tensor], bool, bool]:
        """The checked leaves, whether they are one observation, and whether any was a tensor."""
        if (names := self.metadata.get("observation_names")) and () in self.encoder.shapes:
            observation = _in_column_order(observation, names)
        given = {key: self._leaf(observation, key) for key in self.encoder.shapes}
        is_single = not self._batch_shape(list(given.values()))
        arrays = {key: leaf for key, leaf in given.items() if not isinstance(leaf, Tensor)}
        for key, array in arrays.items():
            self.encoder.require_valid(key, array)
        device = self.encoder.mean.device
        leaves = [torch.as_tensor(leaf, device=device) for leaf in given.values()]
        return leaves, is_single, len(arrays) < len(given)

    def _leaf(self, observation: Any, key: Key) -> Tensor | Array:
        try:
            leaf = leaf_value(observation, key)
            if isinstance(leaf, Tensor):
                return leaf
            if isinstance(leaf, list | tuple) and leaf and isinstance(leaf[0], Tensor):
                return torch.stack(leaf)
            # A copy, because torch takes neither read-only nor reversed arrays.
            array = np.array(leaf)
            if array.dtype.kind in "biuf":
                return array
        except (LookupError, TypeError, ValueError, RuntimeError):
            pass
        raise InputError(
            f"'{dotted(OBSERVATION + key)}' is missing or is not an array of numbers. "
            f"The policy takes observations from {self.observation_space}."
        )

    def _batch_shape(self, leaves: Sequence[Tensor | Array]) -> tuple[int, ...]:
        """() for one observation and (B,) for a batch."""
        batch_shapes = set()
        for (key, shape), leaf in zip(self.encoder.shapes.items(), leaves, strict=True):
            given = tuple(leaf.shape)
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
    """Named columns as an array with `names` along its last axis. Other values stay as they are."""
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
        given[source] = _numbers(observation[labels[source][0]], source)
    try:
        columns = [
            given[source] if source == name else given[source][..., int(name[len(source) + 1 : -1])]
            for name, source in sources.items()
        ]
        are_tensors = all(isinstance(column, Tensor) for column in columns)
        return torch.stack(columns, -1) if are_tensors else np.stack(columns, -1)
    except (IndexError, ValueError, RuntimeError):
        shapes = [f"{name} {list(values.shape)}" for name, values in given.items()]
        raise InputError(
            f"The columns have the shapes {listed(shapes)}. Give each of {listed(names)} one value "
            "for each observation."
        ) from None


def _labels(observation: Any, names: Sequence[str]) -> dict[str, list[Any]]:
    """The labels of a table, a Series, a dict or a structured array, by their text."""
    if isinstance(observation, Tensor):
        return {}
    if isinstance(observation, np.ndarray | np.void):
        found = list(observation.dtype.names or ())
    elif hasattr(observation, "keys"):
        found = list(observation.keys())
    else:  # The tables of pyarrow and polars.
        found = list(getattr(observation, "column_names", getattr(observation, "columns", ())))
    labels: dict[str, list[Any]] = {}
    for label in found:
        labels.setdefault(str(label), []).append(label)
    # pandas numbers the columns of a plain array, which then has only its order to go by.
    is_numbered = found == list(range(len(found))) and not labels.keys() >= set(names)
    return {} if is_numbered else labels


def _numbers(column: Any, name: str) -> Any:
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
