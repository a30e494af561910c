"""Checking a policy's action against its space."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.buffers.tensors import to_host
from rbtool.data.spaces import Space, leaf_value
from rbtool.data.steps import ACTION, Array, Key, dotted
from rbtool.envs.checks import holds
from rbtool.errors import InputError


class ActionCheck:
    """Gives one leaf of the policy's action, as an array of the right shape."""

    def __init__(self, key: Key, space: Space, batch: tuple[int, ...], check_range: bool) -> None:
        self._key, self._space, self._shape = key, space, batch + (space.shape or ())
        self._whole = space.dtype is not None and space.dtype.kind in "biu"
        self._range: range | None = None
        if check_range and isinstance(space, spaces.Discrete):
            self._range = range(space.start, space.start + space.n)

    def __call__(self, output: Any) -> Array:
        try:
            action = to_host(leaf_value(output, self._key) if self._key else output)
        except (LookupError, TypeError, ValueError) as error:
            raise self._refusal(f"is missing from {output!r}", "Return it.") from error
        if action.shape != self._shape:
            if _squeezed(action.shape) != _squeezed(self._shape):
                raise self._refusal(
                    f"has shape {list(action.shape)}, and {self._space} needs {list(self._shape)}",
                    "Return one action for each environment.",
                )
            action = action.reshape(self._shape)
        kind = action.dtype.kind
        if kind not in "biuf":
            if self._space.shape is not None:
                raise self._refusal(f"is {action}", "Return numbers.")
        elif kind == "f" and np.count_nonzero(np.isnan(action)):
            raise self._refusal("holds NaN", "Check the policy's weights and its observations.")
        elif self._whole and not self._is_whole_and_in_range(action):
            raise self._refusal(
                f"is {action}, and {self._space} needs whole numbers in its range",
                "Return the chosen action, not its scores.",
            )
        return action

    def _is_whole_and_in_range(self, action: Array) -> bool:
        allowed = self._range
        if allowed is None:
            return holds(self._space, action)
        if not action.ndim:
            return action.item() in allowed
        return all(map(allowed.__contains__, action.ravel().tolist()))

    def _refusal(self, fault: str, fix: str) -> InputError:
        return InputError(f"The policy's '{dotted(ACTION + self._key)}' {fault}. {fix}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
