"""ReLU networks for training: one flat tensor and one autograd node for a whole ensemble."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from rbtool.agents import kernels
from rbtool.agents.randomness import Randomness

Layer: TypeAlias = tuple[Tensor, Tensor]
"""A weight of shape [outputs, inputs] and its bias."""

# Without gradients, the CPU takes a block of rows through the first layer and chunks of it through
# the rest. Chunks stay in the cache. One large temporary with small ones beside it is also a
# pattern that malloc reuses, where equal temporaries are paged in afresh on every update.
BLOCK_ROWS = 8192
CHUNK_ROWS = 2048
# Unlike oneDNN, the plain operators can fill work arrays, so they need no temporaries at all.
WORK_ROWS = 1024


class MLP:
    """`members` independent networks. Hidden layers run in `dtype`, the last one in float32.

    All weights are in `flat`, so that an optimiser step or a Polyak average is a single call;
    `layers` holds each member's views of it. The backward pass is written out, and cannot be
    differentiated a second time. `flat` ends in `spare` more weights, for a subclass's use.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        members: int,
        dtype: torch.dtype,
        random: Randomness,
        spare: int = 0,
    ) -> None:
        self.sizes = tuple(sizes)
        self.members = members
        self.dtype = dtype
        self.spare = spare
        self._lengths = [n for a, b in pairwise(sizes) for n in (a * b, b)] * members + [spare]
        self.weights = self._initial_weights(random).to(random.device)
        self.flat = self.weights.detach().requires_grad_()
        self.layers = self.split(self.weights)
        self._cast_weights = self.weights.to(dtype)
        pairs = zip(self.split(self._cast_weights), self.layers, strict=True)
        self._cast_layers = [[*cast[:-1], exact[-1]] for cast, exact in pairs]
        self._head_inputs = self.weights.new_empty(CHUNK_ROWS, sizes[-2])
        self._work = [self._cast_weights.new_empty(WORK_ROWS, size) for size in sizes[1:-1]]

    def __call__(self, inputs: Tensor, *, frozen: bool = False) -> Tensor:
        """[members, rows, outputs] from [rows, inputs], or from [members, rows, inputs].

        With `frozen`, gradients reach the inputs but not the weights.
        """
        flat = self.weights if frozen else self.flat
        if torch.is_grad_enabled() and (flat.requires_grad or inputs.requires_grad):
            outputs: Tensor = _Differentiable.apply(self, flat, inputs)
            return outputs
        return self._infer(inputs)

    def forward_pass(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The outputs, and the trace that `backward_pass` needs. Call both without autograd."""
        members = [_forward(*pair) for pair in self._pair_with_members(inputs)]
        outputs = torch.stack([values.pop() for values in members])
        return outputs, [tensor for values in members for tensor in values]

    def backward_pass(
        self,
        trace: Sequence[Tensor],
        gradient: Tensor,
        *,
        for_weights: bool = True,
        for_inputs: bool = False,
    ) -> tuple[Tensor | None, Tensor | None]:
        """From the gradient at the outputs to those at `flat` and at each member's inputs."""
        allocate = torch.zeros_like if self.spare else torch.empty_like
        flat_gradient = allocate(self.weights) if for_weights else None
        targets = [None] * self.members if flat_gradient is None else self.split(flat_gradient)
        saved, at_inputs = iter(trace), []
        at_outputs = gradient.contiguous().unbind()
        for layers, rows, target in zip(self._cast_layers, at_outputs, targets, strict=True):
            first = _backward(layers, [next(saved) for _ in layers], rows, target)
            if for_inputs:
                at_inputs.append(kernels.input_gradient(first, layers[0][0]))
        return flat_gradient, torch.stack(at_inputs).float() if for_inputs else None

    def first_member(self) -> Self:
        """A view for frozen calls, which does not compute the other members."""
        view = copy.copy(self)
        view.members, view._cast_layers = 1, self._cast_layers[:1]
        return view

    def split(self, flat: Tensor) -> list[list[Layer]]:
        """Each member's layers, as views of a tensor that is laid out like `self.flat`."""
        parts = iter(flat.split_with_sizes(self._lengths))
        return [
            [(next(parts).view(b, a), next(parts)) for a, b in pairwise(self.sizes)]
            for _ in range(self.members)
        ]

    def _initial_weights(self, random: Randomness) -> Tensor:
        flat = torch.empty(sum(self._lengths), dtype=torch.float32)
        for layers in self.split(flat):
            for layer in layers:
                random.initialise(*layer)
        return flat

    def _pair_with_members(self, inputs: Tensor) -> list[tuple[list[Layer], Tensor]]:
        if self._cast_weights is not self.weights:
            self._cast_weights.copy_(self.weights)
        inputs = inputs.to(self.dtype).contiguous()
        each = inputs.unbind() if inputs.dim() == 3 else [inputs] * self.members
        return list(zip(self._cast_layers, each, strict=True))

    def _infer(self, inputs: Tensor) -> Tensor:
        outputs = []
        for layers, rows in self._pair_with_members(inputs):
            if not rows.is_cpu or len(rows) <= CHUNK_ROWS:
                outputs.append(_forward(layers, rows)[-1])
            elif kernels.has_onednn(self.dtype):
                for block in _divide(rows, BLOCK_ROWS):
                    outputs += self._infer_in_chunks(layers, block)
            else:
                outputs += [self._infer_in_place(layers, one) for one in _divide(rows, WORK_ROWS)]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return joined.view(self.members, -1, self.sizes[-1])

    def _infer_in_chunks(self, layers: Sequence[Layer], block: Tensor) -> list[Tensor]:
        first, *middle, head = layers
        outputs = []
        for values in _divide(kernels.linear_relu(block, *first), CHUNK_ROWS):
            for layer in middle:
                values = kernels.linear_relu(values, *layer)
            if values.dtype != torch.float32:
                values = self._head_inputs[: len(values)].copy_(values)
            outputs.append(kernels.linear(values, *head))
        return outputs

    def _infer_in_place(self, layers: Sequence[Layer], values: Tensor) -> Tensor:
        for (weight, bias), work in zip(layers, self._work, strict=False):
            values = torch.addmm(bias, values, weight.t(), out=work[: len(values)]).relu_()
        return kernels.linear(values.float(), *layers[-1])


def _divide(rows: Tensor, limit: int) -> Sequence[Tensor]:
    """Nearly equal parts of at most `limit` rows."""
    return rows.chunk(-(-len(rows) // limit))


def _forward(layers: Sequence[Layer], inputs: Tensor) -> list[Tensor]:
    """What each layer was given, and then the network's output."""
    values = [inputs]
    for layer in layers[:-1]:
        values.append(kernels.linear_relu(values[-1], *layer))
    values[-1] = values[-1].float()
    return [*values, kernels.linear(values[-1], *layers[-1])]


def _backward(
    layers: Sequence[Layer],
    layer_inputs: Sequence[Tensor],
    gradient: Tensor,
    layer_gradients: Sequence[Layer] | None,
) -> Tensor:
    """Fill `layer_gradients`, and return the gradient at the first layer's linear output."""
    hidden_dtype = layer_inputs[0].dtype
    for depth in reversed(range(len(layers))):
        inputs = layer_inputs[depth]
        if layer_gradients is not None:
            weight_gradient, bias_gradient = layer_gradients[depth]
            kernels.weight_gradient(gradient, inputs, out=weight_gradient)
            bias_gradient.copy_(gradient.sum(dim=0))
        if depth > 0:
            gradient = kernels.input_gradient(gradient, layers[depth][0])
            gradient = kernels.relu_gradient_(gradient, inputs).to(hidden_dtype)
    return gradient


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, network: MLP, flat: Tensor, inputs: Tensor) -> Tensor:
        outputs, trace = network.forward_pass(inputs)
        ctx.network, ctx.shares_inputs = network, inputs.dim() == 2
        ctx.save_for_backward(*trace)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        _, for_weights, for_inputs = ctx.needs_input_grad
        flat_gradient, input_gradient = ctx.network.backward_pass(
            ctx.saved_tensors, gradient, for_weights=for_weights, for_inputs=for_inputs
        )
        if for_inputs and ctx.shares_inputs:
            input_gradient = input_gradient.sum(dim=0)
        return None, flat_gradient, input_gradient
