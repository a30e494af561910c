"""The one interface behind which every kind of environment is stepped.

Below the interface are the helpers that hold a space's values as NumPy arrays, one for each leaf.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value, subspaces
from rbtool.data.steps import Array, Key

Info: TypeAlias = Mapping[str, Any]
Seeds: TypeAlias = Sequence[int]
"""One seed for each environment. They are consecutive, as a native vector's must be."""
StepResult: TypeAlias = tuple[Any, Any, Any, Any, Any]
"""The true successor, the reward, terminated, truncated, and the observation to act on next."""


class Environments(Protocol):
    """One environment or a batch of them, which reset themselves when an episode ends.

    Attributes:
        observation_space, action_space: The spaces of one environment.
        batch_shape: The leading shape of every value, which is () for one environment.
        idles_after_end: Whether the step after an episode's end only resets the environment.
            Such an idle step is never stored.
    """

    observation_space: Space
    action_space: Space
    batch_shape: tuple[int, ...]
    idles_after_end: bool

    def reset(self, seeds: Seeds | None) -> Any:
        """Start new episodes everywhere, and return their observations."""

    def step(self, action: Any) -> StepResult:
        """Take one step, or raise `ResetError`. The next call may overwrite the result's arrays."""

    def reset_where(self, mask: Array) -> Any:
        """Cut some episodes short, and return every environment's observation to act on next.

        With `idles_after_end`, those environments idle for a step, as after any other end.
        """

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        """Return the infos of the last step, and those of the observations to act on next."""

    def close(self) -> None: ...


class ResetError(Exception):
    """A step ended an episode, and the reset after it raised `cause`. The step itself is sound.

    `result` is what `step` would have returned, with the successor as the next observation.
    """

    def __init__(self, cause: BaseException, result: StepResult) -> None:
        super().__init__(cause)
        self.cause, self.result = cause, result


class BatchedEnv(ABC):
    """An environment that is not Gymnasium's, and has its own batch and device."""

    @abstractmethod
    def environments(self, step_limit: int | None) -> Environments:
        """Return environments of the same task that have a `device`, and a state of their own."""


class SpaceArray:
    """An array of a Dict or Tuple space's values, kept as one NumPy array for each leaf."""

    def __init__(self, space: Space, leaves: dict[Key, Array]) -> None:
        self.space, self.leaves = space, leaves

    def __getitem__(self, index: Any) -> Any:
        return nest_value(self.space, {key: rows[index] for key, rows in self.leaves.items()})

    def __setitem__(self, index: Any, value: Any) -> None:
        for key, rows in self.leaves.items():
            rows[index] = leaf_value(value, key)


def as_space_array(space: Space, leaves: dict[Key, Array]) -> Any:
    """Return the leaves as one thing to index. A plain space gets its bare array, for speed."""
    return leaves[()] if subspaces(space) is None else SpaceArray(space, leaves)


def empty_leaves(space: Space, shape: tuple[int, ...]) -> dict[Key, Array]:
    """Allocate room for `shape` values of the space. A leaf with no shape is held as objects."""
    return {
        key: np.empty(shape, object)
        if leaf.shape is None
        else np.empty(shape + leaf.shape, leaf.dtype)
        for key, leaf in leaf_spaces(space).items()
    }


def leaves_of(space: Space, value: Any, shape: tuple[int, ...]) -> dict[Key, Array]:
    """Copy a value of this space, or a batch of them, into leaves of the space's dtypes."""
    leaves = empty_leaves(space, shape)
    for key, rows in leaves.items():
        rows[... if shape else ()] = leaf_value(value, key)
    return leaves


def value_of(space: Space, leaves: dict[Key, Array]) -> Any:
    """Return leaves as the value that an environment takes: nested, with scalars as scalars."""
    return nest_value(space, {key: leaf[()] for key, leaf in leaves.items()})


def dtype_holds(space: Space, value: Array) -> bool:
    """Return whether the space's dtype keeps these values. Rounding a float counts as keeping."""
    dtype = np.dtype(space.dtype)
    if value.dtype == dtype or dtype.kind == "f":
        return True
    with np.errstate(invalid="ignore"):
        return value.dtype.kind in "biuf" and bool((value.astype(dtype) == value).all())
