"""Many small critics that are trained side by side, as one batched network."""

import math

import torch
from torch import Tensor

from rbtool.models.optimizers import Adam

WIDTH = 64
TARGET_RATE = 0.2
"""An update moves the targets this share of the way, so five make about one Bellman backup."""


class Critics:
    """Two hidden layers each, and outputs that start at 0. Inputs are [members, rows, features].

    The gradient is written out, since autograd would cost as much as networks of this size.
    """

    def __init__(self, features: int, decays: Tensor, generator: torch.Generator) -> None:
        """`decays` has each member's weight decay."""
        members = len(decays)
        sizes = [(features, WIDTH), (WIDTH, WIDTH), (WIDTH, 1)]
        self._shapes = [shape for a, b in sizes for shape in ((members, a, b), (members, 1, b))]
        self._flat = torch.zeros(sum(map(math.prod, self._shapes)))
        self._layers = self._split(self._flat)
        for weight, _ in self._layers[:-1]:
            weight.normal_(0, weight.shape[1] ** -0.5, generator=generator)
        self._layers[0][1].normal_(0, 0.5, generator=generator)
        self._flat_target, self._flat_gradient = self._flat.clone(), torch.empty_like(self._flat)
        self._targets, self._gradients = map(self._split, (self._flat_target, self._flat_gradient))
        self._optimizer, self._decay = Adam(self._flat, 0.0), decays[:, None, None]

    def target(self, inputs: Tensor) -> Tensor:
        """[members, rows]."""
        return _forward(self._targets, inputs)[-1].squeeze(2)

    def fit(self, inputs: Tensor, wanted: Tensor, rate: float) -> None:
        """One step down the squared error."""
        *seen, outputs = _forward(self._layers, inputs)
        gradient = outputs.sub_(wanted.unsqueeze(2))
        for depth in reversed(range(len(seen))):
            at_weight, at_bias = self._gradients[depth]
            torch.bmm(seen[depth].mT, gradient, out=at_weight)
            torch.sum(gradient, dim=1, keepdim=True, out=at_bias)
            if depth:
                back = self._layers[depth][0].mT
                gradient = gradient * back if gradient.shape[2] == 1 else gradient.bmm(back)
                gradient.mul_(seen[depth].sign())
        kept = 1 - rate * self._decay
        for weight, _ in self._layers:
            weight.mul_(kept)
        self._optimizer.lr = rate
        self._optimizer.step(self._flat_gradient)
        self._flat_target.lerp_(self._flat, TARGET_RATE)

    def _split(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        parts = flat.split_with_sizes([math.prod(shape) for shape in self._shapes])
        views = [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))


def _forward(layers: list[tuple[Tensor, Tensor]], inputs: Tensor) -> list[Tensor]:
    """What each layer was given, and then the outputs."""
    values = [inputs]
    for weight, bias in layers:
        outputs = torch.baddbmm(bias, values[-1], weight)
        values.append(outputs.relu_() if len(values) < len(layers) else outputs)
    return values
