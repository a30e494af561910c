"""Action masks: finding one among a step's fields, and choosing among the actions it allows."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.data.spaces import Space, observed_mask
from rbtool.data.steps import ACTION_MASK, Array, Key, Steps, dotted
from rbtool.envs.base import Environments
from rbtool.envs.ragged import declared_space
from rbtool.errors import InputError

MaskAt: TypeAlias = Callable[[int], Array]
"""From a block's step number to that step's flags."""


class MaskReader:
    def __init__(self, simulator: Environments, action_space: Space) -> None:
        self._batch_shape = simulator.batch_shape
        self._keys: list[Key] = []
        if isinstance(action_space, spaces.Discrete):
            self._count = int(action_space.n)
            observed = observed_mask(declared_space(simulator.observation_space), action_space)
            self._keys = [ACTION_MASK] if observed is None else [ACTION_MASK, observed]

    def finds_mask(self, fields: Steps) -> bool:
        return any(key in fields for key in self._keys)

    def flags(self, fields: Steps) -> Array:
        """Booleans of shape [*batch, actions]. Of a stack of frames, the latest's."""
        key = next((key for key in self._keys if key in fields), None)
        if key is None:
            raise InputError(
                "The policy takes an action mask, and there is none. It needs Discrete actions, "
                "and 'action_mask' in the environment's info or observation, or from a transform."
            )
        mask = np.array(fields[key].tolist()) if fields[key].dtype.hasobject else fields[key]
        shape = mask.shape[len(self._batch_shape) :]
        if shape[-1:] != (self._count,):
            raise InputError(
                f"'{dotted(key)}' has shape {list(shape)}, and there are {self._count} actions. "
                "Give one flag for each, at resets as well as steps."
            )
        return mask.reshape(*self._batch_shape, -1)[..., -self._count :] != 0


def pick_allowed(flags: Array, uniform: Array) -> Array:
    """The position of a true flag, by a draw from [0, 1). With none true, of any flag."""
    # A final observation's mask is often empty, and a vector environment still wants an action.
    passed = (flags | ~flags.any(-1, keepdims=True)).cumsum(-1)
    return (passed > (uniform * passed[..., -1])[..., None]).argmax(-1)
