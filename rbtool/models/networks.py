"""The one multi-layer perceptron, tuned so that updates need no tuning of their own.

- `MLP` is an ensemble of perceptrons that run side by side, as batched matrix products.
- `Network` is an `MLP` that reads a policy's observations, images included. Agents train these.
- `run_layers` is the forward pass, which a policy also calls on its own weights.

The last functions choose a precision, and refuse networks that would not fit in memory.
"""

import copy
import math
from collections.abc import Callable, Sequence
from itertools import chain, pairwise
from typing import Annotated, Any, Self, TypeAlias

import pydantic
import torch
from torch import Tensor
from torch.nn import functional

from rbtool.data.limits import format_bytes, free_memory
from rbtool.errors import InputError
from rbtool.models.own_encoder import OwnEncoder
from rbtool.models.products import product
from rbtool.models.signature import Precision, Signature
from rbtool.models.state import Stateful
from rbtool.options import Count, Wanted, checked

HiddenSizes: TypeAlias = Annotated[
    Sequence[Count], pydantic.Field(min_length=1), Wanted("a list of widths, such as [256,256]")
]
Layer: TypeAlias = tuple[Tensor, ...]
"""A weight [outputs, inputs] and a bias [outputs]. In an ensemble, the weight is
[members, outputs, inputs] and the bias [members, 1, outputs]. All the weights of a user's encoder
count as one layer."""
Activation: TypeAlias = Callable[[Tensor], Tensor]
Trace: TypeAlias = list[tuple[Tensor, Tensor]]
"""Each layer's input and weight in a forward pass."""

CPU = torch.device("cpu")
_FEWEST_CHUNK_ROWS = 256
# Below this many hidden-to-hidden products for each state, casts cost about what bfloat16 saves.
_FEWEST_PRODUCTS_FOR_BFLOAT16 = 200_000
# A low estimate of the rows that an update holds at each hidden layer, for each copy of a network.
_ROWS_PER_COPY = 128


def relu(values: Tensor) -> Tensor:
    return values.relu_()


def normalised_relu(values: Tensor) -> Tensor:
    """Apply a ReLU and then a layer norm without weights. The next layer can learn any scale."""
    return functional.layer_norm(values.relu_(), values.shape[-1:])


class MLP(Stateful):
    """`members` independent perceptrons, whose weights start at 0.

    All weights lie in one float32 vector, so that an optimiser's step or a Polyak average is a
    single call. Take gradients with respect to `flat`, and write to `weights` or `layers`, which
    are the same memory.

    Args:
        sizes: The widths of the input, of each hidden layer and of the output.
        dtype: The dtype in which hidden layers run. The last layer always runs in float32.
        spare: The number of further weights at the end of the vector, for a subclass to use.
    """

    STATE = ("weights",)
    # Without gradients, a CPU runs chunks of rows whose values take about so many bytes in a layer.
    # Those stay in its cache, and their memory is reused where a larger block's is paged in anew.
    _CHUNK_BYTES = 2**19

    def __init__(
        self,
        sizes: Sequence[int],
        members: int = 1,
        *,
        activation: Activation = relu,
        dtype: torch.dtype = torch.float32,
        device: torch.device = CPU,
        spare: int = 0,
    ) -> None:
        self.sizes, self.members = tuple(sizes), members
        self.activation, self.dtype, self.spare = activation, dtype, spare
        self._lengths = [length for a, b in pairwise(sizes) for length in (a * b, b)]
        length = members * sum(self._lengths) + spare
        self.weights = torch.zeros(length, dtype=torch.float32, device=device)
        self.flat = self.weights.detach().requires_grad_()
        self.layers = self.split(self.weights)

    def __call__(self, inputs: Tensor, *, frozen: bool = False) -> Tensor:
        """Return [members, rows, outputs], from [rows, inputs] or [members, rows, inputs].

        Args:
            frozen: Whether gradients reach only the inputs, and not the weights.
        """
        if not torch.is_grad_enabled():
            return self._infer(inputs)
        if self.activation is relu and not (frozen or inputs.requires_grad or self.spare):
            outputs: Tensor = _WholeNetwork.apply(self, self.flat, inputs)
            return outputs
        layers = self._cast(self.layers if frozen else self.split(self.flat))
        return run_layers(layers, self._for_each_member(inputs), self.activation)[-1]

    def initialise(self, generator: torch.Generator) -> None:
        """Draw the weights as `nn.Linear` would."""
        for member in range(self.members):
            for layer in self.member_layers(member):
                initialise_layer(layer, generator)

    def initialise_orthogonal(self, generator: torch.Generator) -> None:
        """Draw orthogonal weights, with outputs that start near 0."""
        for member in range(self.members):
            for depth, (weight, bias) in enumerate(self.member_layers(member), start=1):
                gain = 0.01 if depth == len(self.layers) else math.sqrt(2)
                weight.copy_(torch.nn.init.orthogonal_(torch.empty(weight.shape), gain, generator))
                bias.zero_()

    def member_layers(self, member: int) -> list[Layer]:
        return [(weight[member], bias[member, 0]) for weight, bias in self.layers]

    def first_member(self) -> Self:
        """Return a view for frozen calls, which does not compute the other members."""
        view = copy.copy(self)
        view.members, view.layers = 1, [(weight[:1], bias[:1]) for weight, bias in self.layers]
        return view

    def split(self, flat: Tensor) -> list[Layer]:
        """Return the layers as views of a vector that is laid out like `weights`."""
        dense = flat[: -self.spare] if self.spare else flat
        parts = iter(dense.view(self.members, -1).split_with_sizes(self._lengths, dim=1))
        return [
            (next(parts).view(-1, outputs, inputs), next(parts).unsqueeze(1))
            for inputs, outputs in pairwise(self.sizes)
        ]

    def forward_pass(self, inputs: Tensor) -> tuple[Tensor, Trace]:
        """Return the outputs without gradients, and the trace that `backward_pass` needs.

        This pair is a ReLU network's faster way to the gradient at its weights. Autograd uses it,
        and a loss whose own gradient has a closed form can call it and skip autograd altogether.
        """
        assert self.activation is relu and not self.spare
        layers = self._cast(self.layers)
        *seen, outputs = run_layers(layers, self._for_each_member(inputs))
        return outputs, [(given, weight) for given, (weight, _) in zip(seen, layers, strict=True)]

    def backward_pass(self, trace: Trace, at_outputs: Tensor) -> Tensor:
        """Return the gradient at `flat`, from the [members, rows, outputs] one at the outputs."""
        gradient = at_outputs.contiguous()
        parts: list[Tensor] = []
        for depth, (given, weight) in reversed(list(enumerate(trace))):
            at_weight, at_bias = product(gradient.mT, given), gradient.sum(dim=1)
            parts = [at_weight.float().flatten(1), at_bias.float(), *parts]
            if depth:
                gradient = gradient * weight if weight.shape[1] == 1 else product(gradient, weight)
                # This is ReLU's own backward pass, which gives 0 wherever its output was 0.
                gradient = torch.ops.aten.threshold_backward(gradient, given, 0).to(self.dtype)
        return torch.cat(parts, dim=1).view(-1)

    def _infer(self, inputs: Tensor) -> Tensor:
        layers, inputs = self._cast(self.layers), self._for_each_member(inputs)
        row_bytes = self.members * max(self.sizes[1:]) * self.dtype.itemsize
        rows = max(self._CHUNK_BYTES // row_bytes, _FEWEST_CHUNK_ROWS)
        chunks = math.ceil(inputs.shape[1] / rows)
        if chunks <= 1 or not inputs.is_cpu:
            return run_layers(layers, inputs, self.activation)[-1]
        parts = inputs.chunk(chunks, dim=1)
        return torch.cat([run_layers(layers, part, self.activation)[-1] for part in parts], dim=1)

    def _for_each_member(self, inputs: Tensor) -> Tensor:
        return inputs if inputs.dim() == 3 else inputs.expand(self.members, -1, -1)

    def _cast(self, layers: list[Layer]) -> list[Layer]:
        """Return the layers with the hidden ones in `dtype`."""
        if self.dtype == torch.float32:
            return layers
        hidden = [(weight.to(self.dtype), bias.to(self.dtype)) for weight, bias in layers[:-1]]
        return [*hidden, layers[-1]]


class _WholeNetwork(torch.autograd.Function):
    """An MLP as one node of autograd's graph, with a gradient at its weights alone."""

    @staticmethod
    def forward(context: Any, network: MLP, flat: Tensor, inputs: Tensor) -> Tensor:
        outputs, trace = network.forward_pass(inputs)
        context.network = network
        context.save_for_backward(*chain.from_iterable(trace))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, at_outputs: Tensor) -> tuple[None, Tensor, None]:
        saved = context.saved_tensors
        trace = list(zip(saved[::2], saved[1::2], strict=True))
        return None, context.network.backward_pass(trace, at_outputs), None


class Network(MLP):
    """An MLP that reads encoded observations. Its members share any convolutions or encoder.

    Args:
        takes_action: Whether an action's features join the observation's, as in Q(s, a).
        own_encoder: A user's, which takes the place of the convolutions for images.
    """

    # A recorded update keeps its memory, so it gains from longer products.
    _CHUNK_BYTES = 2**21

    def __init__(
        self,
        signature: Signature,
        hidden_sizes: Sequence[int],
        outputs: int,
        *,
        takes_action: bool = False,
        own_encoder: OwnEncoder | None = None,
        **options: Any,
    ) -> None:
        self.vision = own_encoder or signature.encoder.vision
        self._vision_shapes = self.vision.layer_shapes()
        self._vision_lengths = list(map(math.prod, chain.from_iterable(self._vision_shapes)))
        inputs = self.vision.size + (signature.actions.size if takes_action else 0)
        sizes = (inputs, *hidden_sizes, outputs)
        super().__init__(sizes, spare=sum(self._vision_lengths), **options)
        self._policy_layers = [*self._vision_layers(self.weights), *self.member_layers(0)]

    def initialise(self, generator: torch.Generator) -> None:
        super().initialise(generator)
        layers = self._vision_layers(self.weights)
        if isinstance(self.vision, OwnEncoder):  # It may come with weights that were trained.
            copy_layers(self.vision.layers(), layers)
        else:
            for layer in layers:
                initialise_layer(layer, generator)

    def at(self, observation: Tensor) -> Tensor:
        """Return the [B, outputs] of a network with one member, from [B, features]."""
        return self(self._embed(observation, frozen=False)).squeeze(0)

    def q(self, observation: Tensor, actions: Tensor, *, frozen: bool = False) -> Tensor:
        """Return each member's Q(s, a), for the features of one action or of K in each state.

        Args:
            actions: [B, size], which gives [members, B]. Or [K, B, size], which gives
                [members, K, B], as does [members, K, B, size] with each member's own actions.
            frozen: Whether gradients reach only the actions, and not the weights.
        """
        states = self._embed(observation, frozen).to(self.dtype).expand(*actions.shape[:-1], -1)
        rows = torch.cat([states, actions.to(self.dtype)], dim=-1)
        if actions.dim() == 2:
            return self(rows, frozen=frozen).squeeze(2)
        return self(rows.flatten(-3, -2), frozen=frozen).view(self.members, -1, len(observation))

    def policy_layers(self, outputs: int | None = None) -> Sequence[Layer]:
        """Return the first member's layers, as `Policy.load_layers` takes them.

        With `outputs`, only so many output units are kept, as to drop a Gaussian's deviations.
        """
        if outputs is None:
            return self._policy_layers
        *hidden, (weight, bias) = self._policy_layers
        return [*hidden, (weight[:outputs], bias[:outputs])]

    def _embed(self, observation: Tensor, frozen: bool) -> Tensor:
        layers = self._vision_layers(self.weights if frozen else self.flat)
        return self.vision.embed(observation, layers)

    def _vision_layers(self, flat: Tensor) -> list[Layer]:
        if not self.spare:
            return []
        parts = iter(flat[-self.spare :].split_with_sizes(self._vision_lengths))
        return [tuple(next(parts).view(shape) for shape in layer) for layer in self._vision_shapes]


def run_layers(
    layers: Sequence[Layer], inputs: Tensor, activation: Activation = relu
) -> list[Tensor]:
    """Run one network or an ensemble. Return what each layer was given, and then the outputs."""
    seen: list[Tensor] = []
    values = inputs
    for weight, bias in layers:
        if seen:
            values = activation(values)
        if values.dtype != weight.dtype:
            values = values.to(weight.dtype)
        seen.append(values)
        if weight.dim() == 2:
            values = functional.linear(values, weight, bias)
        else:
            values = product(values, weight.mT, bias)
    return [*seen, values]


@torch.no_grad()
def copy_layers(source: Sequence[Layer], target: Sequence[Layer]) -> None:
    for new, own in zip(chain(*source), chain(*target), strict=True):
        own.copy_(new)


def initialise_layer(layer: Layer, generator: torch.Generator) -> None:
    """Fill one network's layer as `nn.Linear` would, from a generator on the CPU."""
    bound = layer[0][0].numel() ** -0.5
    for tensor in layer:
        fresh = torch.empty(tensor.shape, dtype=torch.float32, device=CPU)
        tensor.copy_(fresh.uniform_(-bound, bound, generator=generator))


@checked
def hidden_dtype(
    precision: Precision, device: torch.device, hidden_sizes: Sequence[int], rows_per_state: int
) -> torch.dtype:
    """Return the dtype for hidden layers, in an update that runs so many rows for each state."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else torch.float32
    products = rows_per_state * sum(a * b for a, b in pairwise(hidden_sizes))
    pays = products >= _FEWEST_PRODUCTS_FOR_BFLOAT16 and has_bfloat16(device)
    return torch.bfloat16 if pays else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    onednn = torch.backends.mkldnn  # Torch reaches a CPU's bfloat16 instructions only through it.
    if device.type == "cpu" and onednn.is_available() and onednn.enabled:
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


def require_memory(
    signature: Signature, hidden_sizes: Sequence[int], device: torch.device, copies: int
) -> None:
    """Raise unless so many copies of a network fit, with the values that pass through them."""
    inputs, outputs = signature.encoder.vision.size, signature.actions.size
    weights = sum((a + 1) * b for a, b in pairwise((inputs, *hidden_sizes, outputs)))
    needed = 4 * copies * (weights + _ROWS_PER_COPY * sum(hidden_sizes))
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    if free is not None and needed > free:
        raise InputError(
            f"hidden_sizes={list(hidden_sizes)} with {inputs:,} inputs needs about "
            f"{format_bytes(needed)} of memory on {device}, and {format_bytes(free)} is free. "
            "Use narrower layers."
        )
