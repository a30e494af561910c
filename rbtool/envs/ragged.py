"""Observations whose shape changes, held one array to a cell."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value
from rbtool.envs.checks import require_held
from rbtool.errors import InputError


class Cell(spaces.Space[Any]):
    """Stands in for a space whose values have no fixed shape."""

    def __init__(self, declared: Space) -> None:
        super().__init__()
        self.declared = declared

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cell) and other.declared == self.declared

    def array(self, env: object, value: Any) -> Any:
        is_sequence = isinstance(self.declared, spaces.Sequence)
        features = getattr(self.declared, "feature_space", self.declared)
        require_held(env, features, np.asarray(value), any_shape=True)
        array = np.array(value, features.dtype)
        return array.reshape(len(value), *features.shape or ()) if is_sequence else array


class Ragged(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Gives each Sequence, and with `boxes` each Box, as a new array of whatever shape it has."""

    def __init__(self, env: gymnasium.Env[Any, Any], boxes: bool) -> None:
        super().__init__(env)
        self.observation_space = _with_cells(env.observation_space, boxes)
        self._leaves = leaf_spaces(self.observation_space)

    def observation(self, observation: Any) -> Any:
        values = {key: leaf_value(observation, key) for key in self._leaves}
        for key, leaf in self._leaves.items():
            if isinstance(leaf, Cell):
                values[key] = leaf.array(self.env, values[key])
        return nest_value(self.observation_space, values)


def has_sequence(space: Space) -> bool:
    return any(isinstance(leaf, spaces.Sequence) for leaf in leaf_spaces(space).values())


def declared_space(space: Space) -> Space:
    """The environment's own space, from one in which cells stand in."""
    return _mapped(space, lambda leaf: leaf.declared if isinstance(leaf, Cell) else leaf)


def _with_cells(space: Space, boxes: bool) -> Space:
    def replace(leaf: Space) -> Space:
        if isinstance(leaf, spaces.Sequence) and leaf.feature_space.shape is None:
            raise InputError(
                f"A Sequence of {type(leaf.feature_space).__name__} cannot be stored. Wrap the "
                "environment so that it gives a Dict of Sequences of arrays."
            )
        varies = isinstance(leaf, spaces.Sequence) or (boxes and isinstance(leaf, spaces.Box))
        return Cell(leaf) if varies else leaf

    return _mapped(space, replace)


def _mapped(space: Space, function: Any) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(name, _mapped(member, function)) for name, member in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_mapped(member, function) for member in space])
    return function(space)
