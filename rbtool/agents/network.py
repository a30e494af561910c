"""The networks that agents train: convolutions for any images, and then dense layers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.agents.mlp import MLP, Layer
from rbtool.agents.policy import Policy
from rbtool.agents.randomness import Randomness
from rbtool.agents.state import Stateful


class Network(MLP, Stateful):
    """`members` networks with a policy's inputs and hidden sizes. They share the convolutions.

    Args:
        takes_action: Whether a continuous action joins the observation's features.
        layer_norm: Normalise each hidden layer's output. The next layer learns any scale.
    """

    STATE = ("weights",)

    def __init__(
        self,
        policy: Policy,
        outputs: int,
        dtype: torch.dtype,
        random: Randomness,
        *,
        members: int = 1,
        takes_action: bool = False,
        layer_norm: bool = False,
    ) -> None:
        self.vision, self.layer_norm = policy.encoder.vision, layer_norm
        self._shapes = self.vision.weight_shapes()
        self._vision_lengths = [n for shape in self._shapes for n in (math.prod(shape), shape[0])]
        inputs = self.vision.size + takes_action * policy.actions.size
        sizes = (inputs, *policy.hidden_sizes, outputs)
        super().__init__(sizes, members, dtype, random, spare=sum(self._vision_lengths))
        for weight, bias in self._vision_layers(self.weights):
            fresh = torch.empty(weight.shape), torch.empty(bias.shape)
            random.initialise(*fresh)
            weight.copy_(fresh[0])
            bias.copy_(fresh[1])

    def at(self, observation: Tensor) -> Tensor:
        """[members, B, outputs], from [B, features]."""
        return self._dense(self._embed(observation, frozen=False), frozen=False)

    def q(self, observation: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """Q(s, a) as [members, K, B], from [B, features] and K continuous actions for each state.

        `actions` is [K, B, dimensions], or [members, K, B, dimensions] to give each its own.
        With `frozen`, gradients reach the actions but not the weights.
        """
        states = self._embed(observation, frozen).to(self.dtype).expand(*actions.shape[:-1], -1)
        rows = torch.cat([states, actions.to(self.dtype)], dim=-1).flatten(-3, -2)
        return self._dense(rows, frozen).view(self.members, -1, len(observation))

    def policy_layers(self, outputs: int | None = None) -> Sequence[Layer]:
        """The first member, with its first `outputs`, as `Policy.load_layers` takes it."""
        *hidden, (weight, bias) = self.layers[0]
        return [*self._vision_layers(self.weights), *hidden, (weight[:outputs], bias[:outputs])]

    def make_orthogonal(self, random: Randomness) -> None:
        """Start anew with orthogonal dense layers, and outputs near 0."""
        for layers in self.layers:
            for depth, (weight, bias) in enumerate(layers, start=1):
                gain = 0.01 if depth == len(layers) else math.sqrt(2)
                fresh = torch.empty(weight.shape)
                weight.copy_(torch.nn.init.orthogonal_(fresh, gain, random.weight_generator))
                bias.zero_()

    def _vision_layers(self, flat: Tensor) -> list[Layer]:
        if not self._shapes:
            return []
        parts = iter(flat[-self.spare :].split_with_sizes(self._vision_lengths))
        return [(next(parts).view(shape), next(parts)) for shape in self._shapes]

    def _embed(self, observation: Tensor, frozen: bool) -> Tensor:
        layers = self._vision_layers(self.weights if frozen else self.flat)
        return self.vision.embed(observation, layers)

    def _dense(self, inputs: Tensor, frozen: bool) -> Tensor:
        if not self.layer_norm:
            return self(inputs, frozen=frozen)
        outputs = []
        for member, (*hidden, head) in enumerate(self.split(self.weights if frozen else self.flat)):
            values = (inputs[member] if inputs.dim() == 3 else inputs).to(self.dtype)
            for weight, bias in hidden:
                values = functional.linear(values, weight.to(self.dtype), bias.to(self.dtype))
                values = functional.layer_norm(values.relu(), bias.shape)
            outputs.append(functional.linear(values.float(), *head))
        return torch.stack(outputs)
