"""Layers for a user's own network, which scale observations and actions as rbtool's networks do.

A `Task` makes them. Both take any leading dimensions, such as [batch] or [batch, time].
"""

from typing import Any

from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import Space, describe_space, leaf_value
from rbtool.errors import InputError
from rbtool.models.encoder import ObservationEncoder, ObservationStats
from rbtool.models.heads import BoxHead
from rbtool.models.one_hot import CategoryCodes


class Standardiser(nn.Module):
    """Turns raw observations into [..., size] float32 features. It has no weights to learn.

    Measurements are standardised, pixels are divided by 255, and discrete values and categories
    become flags. Online, training measures the first steps, and updates each of an agent's copies.
    """

    def __init__(
        self, space: Space, stats: ObservationStats, categories: CategoryCodes | None
    ) -> None:
        super().__init__()
        self.encoder = ObservationEncoder(space, stats, categories)
        self.size = self.encoder.size

    def forward(self, observation: Any) -> Tensor:
        shapes = self.encoder.shapes
        leaves = [leaf_value(observation, key) for key in shapes]
        first, shape = leaves[0], next(iter(shapes.values()))
        leading = first.shape[: first.ndim - len(shape)]
        if first.shape[len(leading) :] != shape:
            raise InputError(
                f"The observation encoder takes the shape [..., {', '.join(map(str, shape))}], and "
                f"got {list(first.shape)}. Give it raw observations."
            )
        return self.encoder(leaves).reshape(*leading, self.size)


class ActionScaler(nn.Module):
    """Maps [..., size] values in [-1, 1], as from a tanh, onto a Box's bounds and its shape."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        if not isinstance(space, spaces.Box):
            raise InputError(
                f"action_scaler needs a Box, and the actions are {describe_space(space)}. For a "
                "choice, return a score for each option."
            )
        self._head = BoxHead(space)
        self.size = self._head.size

    def forward(self, values: Tensor) -> Tensor:
        head = self._head
        actions = head.centre.float() + head.radius.float() * values
        return actions.reshape(*values.shape[:-1], *head.shape)

    def inverse(self, actions: Tensor) -> Tensor:
        """Return the environment's actions as [..., size] values in [-1, 1]."""
        leading = actions.shape[: actions.ndim - len(self._head.shape)]
        return self._head.encode(actions).reshape(*leading, self.size)
