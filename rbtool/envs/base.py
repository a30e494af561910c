"""The one interface behind which every kind of environment is stepped."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value, subspaces
from rbtool.data.steps import Array, Key

Info: TypeAlias = Mapping[str, Any]
Seeds: TypeAlias = Sequence[int]
"""Consecutive, and one for each environment: a native vector one counts on from the first."""


class ResetError(Exception):
    """A step ended an episode, and the reset after it raised `cause`. The step itself is sound.

    `outcome` is what `step` would have returned, with the successor as the next observation.
    """

    def __init__(self, cause: BaseException, outcome: tuple[Any, ...]) -> None:
        super().__init__(cause)
        self.cause, self.outcome = cause, outcome


class Environments(Protocol):
    """One environment or a batch of them, which reset themselves when an episode ends."""

    observation_space: Space
    """Of one environment. Likewise `action_space`."""
    action_space: Space
    batch_shape: tuple[int, ...]
    """What leads the shape of every value: () for one environment."""
    idles_after_end: bool
    """Whether the step after an episode's end only resets, and so is not a step at all."""

    def reset(self, seeds: Seeds | None) -> Any:
        """Start new episodes everywhere, and return their observations."""

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        """The true successor, reward, terminated, truncated, and the observation to act on next.

        The values may be overwritten by the next call. It may raise `ResetError`.
        """

    def reset_where(self, mask: Array) -> Any:
        """Cut some episodes short, and return every environment's observation to act on next.

        With `idles_after_end`, those environments idle for a step, as after any other end.
        """

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        """Each environment's info from the last step, and that of its observation to act on."""

    def close(self) -> None: ...


class BatchedEnv(ABC):
    """An environment that is not Gymnasium's, and has its own batch and device."""

    @abstractmethod
    def _simulator(self, step_limit: int | None) -> Environments:
        """A simulator of the same task that shares no state with it. It has a `device`."""


class SpaceArray:
    """An array of a Dict or Tuple space's values, kept as one NumPy array for each leaf."""

    def __init__(self, space: Space, leaves: dict[Key, Array]) -> None:
        self.space, self.leaves = space, leaves

    def __getitem__(self, index: Any) -> Any:
        return nest_value(self.space, {key: rows[index] for key, rows in self.leaves.items()})

    def __setitem__(self, index: Any, value: Any) -> None:
        for key, rows in self.leaves.items():
            rows[index] = leaf_value(value, key)


def empty_leaves(space: Space, shape: tuple[int, ...]) -> dict[Key, Array]:
    """For each leaf of the space, room for `shape` values. What has no shape is held as objects."""
    return {
        key: np.empty(shape, object)
        if leaf.shape is None
        else np.empty(shape + leaf.shape, leaf.dtype)
        for key, leaf in leaf_spaces(space).items()
    }


def as_space_array(space: Space, leaves: dict[Key, Array]) -> Any:
    """Leaves as one thing to index. A plain space gets its bare array, which costs nothing."""
    return leaves[()] if subspaces(space) is None else SpaceArray(space, leaves)


def leaves_of(space: Space, value: Any, shape: tuple[int, ...]) -> dict[Key, Array]:
    """A copy of a value of this space, or of a batch of them, in the space's dtypes."""
    leaves = empty_leaves(space, shape)
    for key, rows in leaves.items():
        rows[... if shape else ()] = leaf_value(value, key)
    return leaves


def value_of(space: Space, leaves: dict[Key, Array]) -> Any:
    """Leaves as the value that an environment takes: nested, and with scalars as scalars."""
    return nest_value(space, {key: leaf[()] for key, leaf in leaves.items()})
