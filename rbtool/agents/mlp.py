"""ReLU networks for training: one flat parameter and one autograd node for a whole ensemble."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rbtool.agents import kernels
from rbtool.agents.randomness import Randomness

Layer: TypeAlias = tuple[Tensor, Tensor]
"""A weight of shape [outputs, inputs] and its bias."""

CPU_CHUNK_ROWS = 2048


class MLP(nn.Module):
    """`members` independent networks. Hidden layers run in `dtype`, the last one in float32.

    All weights are in `flat`, so that an optimiser step or a Polyak average is a single call.
    The backward pass is written out, and cannot be differentiated a second time.
    """

    def __init__(
        self, sizes: Sequence[int], members: int, dtype: torch.dtype, random: Randomness
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.members = members
        self.dtype = dtype
        self._lengths = [n for a, b in pairwise(sizes) for n in (a * b, b)] * members
        flat = torch.empty(sum(self._lengths), dtype=torch.float32)
        for layers in self.split(flat):
            for weight, bias in layers:
                bound = weight.shape[1] ** -0.5
                weight.uniform_(-bound, bound, generator=random.weight_generator)
                bias.uniform_(-bound, bound, generator=random.weight_generator)
        self.flat = nn.Parameter(flat.to(random.device))

    def forward(self, inputs: Tensor, *, frozen: bool = False) -> Tensor:
        """[members, rows, outputs] from [rows, inputs], or from [members, rows, inputs].

        With `frozen`, gradients reach the inputs but not the weights.
        """
        flat = self.flat.detach() if frozen else self.flat
        if torch.is_grad_enabled() and (flat.requires_grad or inputs.requires_grad):
            outputs: Tensor = _Differentiable.apply(self, flat, inputs)
            return outputs
        return self._infer(inputs)

    def split(self, flat: Tensor) -> list[list[Layer]]:
        """Each member's layers, as views of a tensor that is laid out like `self.flat`."""
        parts = iter(flat.split_with_sizes(self._lengths))
        return [
            [(next(parts).view(b, a), next(parts)) for a, b in pairwise(self.sizes)]
            for _ in range(self.members)
        ]

    def layers(self) -> list[list[Layer]]:
        return self.split(self.flat.detach())

    def _working_layers(self) -> list[list[Layer]]:
        exact = self.layers()
        if self.dtype == torch.float32:
            return exact
        reduced = self.split(self.flat.detach().to(self.dtype))
        return [[*hidden, last[-1]] for (*hidden, _), last in zip(reduced, exact, strict=True)]

    def _per_member(self, inputs: Tensor) -> Sequence[Tensor]:
        inputs = inputs.to(self.dtype)
        return inputs.unbind() if inputs.dim() == 3 else [inputs] * self.members

    def _infer(self, inputs: Tensor) -> Tensor:
        outputs = []
        for layers, rows in zip(self._working_layers(), self._per_member(inputs), strict=True):
            # Chunks keep the activations in the CPU's cache.
            chunks = rows.chunk(-(-len(rows) // CPU_CHUNK_ROWS)) if rows.is_cpu else [rows]
            outputs += [_forward(layers, chunk)[-1] for chunk in chunks]
        return torch.cat(outputs).view(self.members, -1, self.sizes[-1])


def _forward(layers: Sequence[Layer], inputs: Tensor) -> list[Tensor]:
    """What each layer was given, and then the network's output."""
    values = [inputs]
    for weight, bias in layers[:-1]:
        values.append(kernels.linear_relu(values[-1], weight, bias))
    values[-1] = values[-1].float()
    return [*values, nn.functional.linear(values[-1], *layers[-1])]


def _backward(
    layers: Sequence[Layer],
    layer_inputs: Sequence[Tensor],
    gradient: Tensor,
    layer_gradients: Sequence[Layer] | None,
) -> Tensor:
    """Fill `layer_gradients`, and return the gradient at the first layer's linear output."""
    for depth in reversed(range(len(layers))):
        inputs = layer_inputs[depth]
        if layer_gradients is not None:
            weight_gradient, bias_gradient = layer_gradients[depth]
            weight_gradient.copy_(kernels.weight_gradient(gradient, inputs))
            bias_gradient.copy_(gradient.sum(dim=0))
        if depth > 0:
            gradient = kernels.input_gradient(gradient, layers[depth][0])
            gradient = kernels.relu_gradient_(gradient, inputs).to(layers[0][0].dtype)
    return gradient


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: MLP, flat: Tensor, inputs: Tensor) -> Tensor:
        ctx.network, ctx.shares_inputs = network, inputs.dim() == 2
        ctx.layers = network._working_layers()
        members = zip(ctx.layers, network._per_member(inputs), strict=True)
        ctx.values = [_forward(layers, rows) for layers, rows in members]
        return torch.stack([values.pop() for values in ctx.values])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        network = ctx.network
        _, for_weights, for_inputs = ctx.needs_input_grad
        flat_gradient = torch.empty_like(network.flat) if for_weights else None
        targets = network.split(flat_gradient) if for_weights else [None] * network.members
        members = zip(ctx.layers, ctx.values, gradient.contiguous(), targets, strict=True)
        firsts = [_backward(*member) for member in members]
        if not for_inputs:
            return None, flat_gradient, None
        pairs = zip(firsts, ctx.layers, strict=True)
        stacked = torch.stack([kernels.input_gradient(g, layers[0][0]) for g, layers in pairs])
        return None, flat_gradient, stacked.float().sum(0) if ctx.shares_inputs else stacked.float()
