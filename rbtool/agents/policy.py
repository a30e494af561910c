"""A trained policy: raw observations in, deterministic actions out."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rbtool.agents.actions import action_codec
from rbtool.agents.memory import require_room
from rbtool.agents.observations import ObservationEncoder
from rbtool.agents.randomness import Randomness
from rbtool.agents.task import Task
from rbtool.data.spaces import Space, leaf_value
from rbtool.data.steps import OBSERVATION, Array, Key, dotted
from rbtool.errors import InputError, require_count


def require_hidden_sizes(sizes: object) -> None:
    if isinstance(sizes, str) or not isinstance(sizes, Sequence) or not sizes:
        raise InputError(f"hidden_sizes must list layer widths, as in [256,256], not {sizes!r}.")
    for size in sizes:
        require_count("Each of hidden_sizes", size)


class Dense(nn.Module):
    """A linear layer that starts at zero, where `nn.Linear` would draw from the global stream."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        zeros = torch.zeros(outputs, inputs, dtype=torch.float32)
        self.weight = nn.Parameter(zeros, requires_grad=False)
        self.bias = nn.Parameter(zeros.new_zeros(outputs), requires_grad=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.weight, self.bias)


class Policy(nn.Module):
    """Call it on one observation, as the environment gives it, or on a batch of them.

    Actions come in the environment's units, shape and dtype, inside its bounds: as tensors on the
    policy's device where the observation was made of tensors, and otherwise as NumPy values.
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
    ) -> None:
        super().__init__()
        require_hidden_sizes(hidden_sizes)
        self.observation_space = observation_space
        self.action_space = action_space
        self.hidden_sizes = tuple(map(int, hidden_sizes))
        self.metadata: dict[str, Any] = {}
        self.encoder = ObservationEncoder(observation_space, observation_stats or {})
        self.actions = action_codec(action_space)
        inputs, outputs = self.encoder.size, self.actions.size
        require_room(inputs, self.hidden_sizes, outputs, torch.device("cpu"), copies=1)
        sizes = (inputs, *self.hidden_sizes, outputs)
        self.layers = nn.ModuleList(Dense(*pair) for pair in pairwise(sizes))

    @classmethod
    def for_task(cls, task: Task, hidden_sizes: Sequence[int] = (256, 256)) -> Self:
        """A trainable policy on the task's device, with its scaling and weights from its seed."""
        policy = cls(
            task.observation_space, task.action_space, hidden_sizes, task.observation_stats
        )
        random = Randomness(task.seed, task.device)
        for layer in cast("Sequence[Dense]", policy.layers):
            random.initialise(layer.weight, layer.bias)
        return policy.to(task.device).requires_grad_()

    @property
    def frame_stack(self) -> int | None:
        """How many of the latest observations it takes at once, if it was trained on stacks."""
        return self.metadata.get("frame_stack")

    def outputs(self, observation: Any) -> Tensor:
        """[B, outputs] of the last layer: each action's score, or actions before the tanh."""
        return self._network(self._read(observation)[0])

    def act(self, leaves: Sequence[Tensor]) -> Tensor:
        """The unchecked tensor program: a batch of each observation leaf in, actions out."""
        return self.actions(self._network(leaves))

    def forward(self, observation: Any) -> Any:
        leaves, is_single, has_tensors = self._read(observation)
        actions = self.act(leaves)
        if has_tensors:
            return actions[0] if is_single else actions
        arrays = actions.numpy(force=True)
        if not is_single:
            return arrays
        # A discrete action is a scalar, since environments use it as a dictionary key.
        return arrays[0] if isinstance(self.action_space, spaces.Discrete) else arrays[0, ...]

    def load_layers(self, layers: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Copy in a (weight, bias) pair for each layer."""
        sources = [tensor for pair in layers for tensor in pair]
        own = cast("Sequence[Dense]", self.layers)
        targets: list[Tensor] = [tensor for layer in own for tensor in (layer.weight, layer.bias)]
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)

    def _network(self, leaves: Sequence[Tensor]) -> Tensor:
        values = self.encoder(leaves)
        *hidden_layers, head = self.layers
        for layer in hidden_layers:
            values = layer(values).relu()
        return head(values)

    def _read(self, observation: Any) -> tuple[list[Tensor], bool, bool]:
        """The checked leaves, whether they are one observation, and whether any was a tensor."""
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
