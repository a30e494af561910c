"""A trained policy, which takes raw observations and gives the environment's actions."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self, cast

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import Space
from rbtool.models.encoder import ObservationStats
from rbtool.models.networks import (
    CPU,
    HiddenSizes,
    Layer,
    initialise_layer,
    require_memory,
    run_layers,
)
from rbtool.models.signature import Signature, Task
from rbtool.models.state import Randomness
from rbtool.options import checked


class Policy(nn.Module):
    """A deterministic policy. Call it on one observation, or on a batch of them.

    Actions come in the environment's units, shape and dtype, inside its bounds. They are tensors
    on the policy's device if the observation was made of tensors, and otherwise NumPy values.
    A DataFrame, a Series or a dict of columns is read by name, where the run knew the names.
    Values are checked against the space, except in tensors, which are never read back.

    `for_task` makes a policy to train. The constructor makes a frozen one with weights of 0,
    for `load_layers` to fill.
    """

    takes_any_dtype = True
    """Tells a collector to pass float64 observations as they are."""

    @checked
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden_sizes: HiddenSizes,
        observation_stats: ObservationStats | None = None,
        *,
        takes_mask: bool = False,
    ) -> None:
        super().__init__()
        self.observation_space, self.action_space = observation_space, action_space
        self.hidden_sizes, self.takes_mask = tuple(hidden_sizes), takes_mask
        self._adopt(
            Signature(observation_space, action_space, observation_stats, takes_mask=takes_mask)
        )
        require_memory(self.signature, hidden_sizes, CPU, copies=1)
        sizes = (self.encoder.vision.size, *hidden_sizes, self.actions.size)
        self.vision = nn.ModuleList(map(LayerWeights, self.encoder.vision.weight_shapes()))
        self.layers = nn.ModuleList(LayerWeights((b, a)) for a, b in pairwise(sizes))

    @classmethod
    def blank(cls, task: Task, hidden_sizes: Sequence[int]) -> Self:
        """Return a frozen policy on the task's device, with its scaling and weights of 0."""
        given = task.observation_space, task.action_space, hidden_sizes, task.observation_stats
        return cls(*given, takes_mask=task.takes_mask).to(task.device)

    @classmethod
    def for_task(cls, task: Task, hidden_sizes: Sequence[int] = (256, 256)) -> Self:
        """Return a trainable policy on the task's device, with its scaling and seeded weights."""
        policy = cls.blank(task, hidden_sizes)
        generator = Randomness(task.seed, CPU).weight_generator
        for layer in _pairs(*policy.vision, *policy.layers):
            initialise_layer(layer, generator)
        return policy.requires_grad_()

    @property
    def metadata(self) -> dict[str, Any]:
        """The facts of the run that trained the policy, such as the names of its columns."""
        return self.signature.metadata

    @metadata.setter
    def metadata(self, facts: dict[str, Any]) -> None:
        self.signature.metadata = facts

    @property
    def frame_stack(self) -> int | None:
        """How many of the latest observations it takes at once, if it was trained on stacks."""
        history = self.signature.history
        return history.length if history else None

    def forward(self, observation: Any, action_mask: Any = None) -> Any:
        leaves, is_single, has_tensors = self.signature.read_observations(observation)
        mask = self.signature.read_mask(action_mask, rows=1 if is_single else len(leaves[0]))
        actions = self.act(leaves, mask)
        if has_tensors:
            return actions[0] if is_single else actions
        arrays = actions.numpy(force=True)
        if not is_single:
            return arrays
        # A discrete action is a scalar, since environments use it as a dictionary key.
        return arrays[0] if isinstance(self.action_space, spaces.Discrete) else arrays[0, ...]

    def outputs(self, observation: Any) -> Tensor:
        """Return the last layer's [B, outputs]: each action's score, or actions before the tanh."""
        return self._run_network(self.signature.read_observations(observation).leaves)

    def act(self, leaves: Sequence[Tensor], action_mask: Tensor | None = None) -> Tensor:
        """Return the actions for a batch of each observation leaf, without checking them."""
        if action_mask is None:
            action_mask = self.signature.mask_among(leaves)
        return self.actions(self._run_network(leaves), action_mask)

    def features(self, leaves: Sequence[Tensor]) -> Tensor:
        """Return what the dense layers are given: standardised values and each image's features."""
        return self.encoder.vision.embed(self.encoder(leaves), _pairs(*self.vision))

    @torch.no_grad()
    def load_layers(self, layers: Sequence[Layer]) -> None:
        """Copy in a (weight, bias) pair for each layer, those for images first."""
        own = _pairs(*self.vision, *self.layers)
        for (weight, bias), (new_weight, new_bias) in zip(own, layers, strict=True):
            weight.copy_(new_weight)
            bias.copy_(new_bias)

    def _adopt(self, signature: Signature) -> None:
        """Take on a signature. Its tensors become submodules, so that they are moved and saved."""
        self.signature = signature
        self.encoder, self.actions = signature.encoder, signature.actions

    def _run_network(self, leaves: Sequence[Tensor]) -> Tensor:
        return run_layers(_pairs(*self.layers), self.features(leaves))[-1]


class LayerWeights(nn.Module):
    """A frozen weight and bias of 0. `nn.Linear` would draw them from the global generator."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        zeros = torch.zeros(shape, dtype=torch.float32)
        self.weight = nn.Parameter(zeros, requires_grad=False)
        self.bias = nn.Parameter(zeros.new_zeros(shape[0]), requires_grad=False)


def _pairs(*layers: nn.Module) -> list[Layer]:
    return [(layer.weight, layer.bias) for layer in cast("Sequence[LayerWeights]", layers)]
