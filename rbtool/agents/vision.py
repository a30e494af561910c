"""The convolutions that turn the images of an observation into features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from rbtool.agents.mlp import Layer
from rbtool.data.spaces import Space

FEATURES = 256
SMALLEST_SIDE = 12
# Each convolution's channels, kernel and stride. The first set is DQN's, which needs 36 pixels.
_LARGE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((32, 4, 2), (64, 3, 2))


@dataclass(frozen=True)
class Image:
    """Where an image lies among an observation's features, and how it is laid out."""

    start: int
    shape: tuple[int, ...]
    channels_last: bool

    @classmethod
    def of(cls, space: Space, start: int) -> Self | None:
        """A uint8 Box of [..., height, width] or [..., height, width, up to 4 channels]."""
        if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) < 2:
            return None
        image = cls(start, space.shape, len(space.shape) > 2 and space.shape[-1] <= 4)
        return image if min(image.sides) >= SMALLEST_SIDE else None

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[-3:-1] if self.channels_last else self.shape[-2:]

    @property
    def convolutions(self) -> tuple[tuple[int, int, int], ...]:
        return _LARGE if min(self.sides) >= 36 else _SMALL

    def weight_shapes(self) -> list[tuple[int, ...]]:
        sides, shapes = self.sides, list[tuple[int, ...]]()
        inputs = math.prod(self.shape) // math.prod(sides)
        for channels, kernel, stride in self.convolutions:
            shapes.append((channels, inputs, kernel, kernel))
            inputs, sides = channels, tuple((side - kernel) // stride + 1 for side in sides)
        return [*shapes, (FEATURES, inputs * math.prod(sides))]

    def embed(self, features: Tensor, layers: Sequence[Layer]) -> Tensor:
        values = features[:, self.start : self.stop].unflatten(1, self.shape)
        values = values.movedim(-1, -3) if self.channels_last else values
        values = values.reshape(values.shape[0], -1, *self.sides)
        for layer, (_, _, stride) in zip(layers, self.convolutions, strict=False):
            values = functional.conv2d(values, *layer, stride=stride).relu()
        return functional.linear(values.flatten(1), *layers[-1]).relu()

    def to_json(self) -> dict[str, Any]:
        return {
            "start": self.start,
            "shape": list(self.shape),
            "channels_last": self.channels_last,
            "convolutions": [list(one) for one in self.convolutions],
        }


@dataclass(frozen=True)
class Vision:
    """Replaces each image among `inputs` features by `FEATURES` values. The rest pass through."""

    images: tuple[Image, ...]
    inputs: int

    @property
    def size(self) -> int:
        return self.inputs + sum(FEATURES - math.prod(image.shape) for image in self.images)

    def weight_shapes(self) -> list[tuple[int, ...]]:
        return [shape for image in self.images for shape in image.weight_shapes()]

    def embed(self, features: Tensor, layers: Sequence[Layer]) -> Tensor:
        if not self.images:
            return features
        parts, position, remaining = [], 0, iter(layers)
        for image in self.images:
            own = [next(remaining) for _ in image.weight_shapes()]
            parts += [features[:, position : image.start], image.embed(features, own)]
            position = image.stop
        return torch.cat([*parts, features[:, position:]], dim=1)
