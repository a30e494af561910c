"""Gymnasium spaces as the fields of a step."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.data.steps import ACTION_MASK, OBSERVATION, Array, Key, fields_under

Space: TypeAlias = spaces.Space[Any]


def subspaces(space: Space) -> dict[str, Space] | None:
    """The members of a Dict, or of a Tuple under "0", "1" and so on. None for other spaces."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return {str(position): member for position, member in enumerate(space.spaces)}
    return None


def leaf_spaces(space: Space, prefix: Key = ()) -> dict[Key, Space]:
    """Each array-valued part of a space, by the key of the field that stores it."""
    members = subspaces(space)
    if members is None:
        return {prefix: space}
    return {
        key: leaf
        for name, member in members.items()
        for key, leaf in leaf_spaces(member, (*prefix, name)).items()
    }


def space_of_leaves(leaves: Mapping[Key, Space]) -> Space:
    """The reverse of `leaf_spaces`."""
    if () in leaves:
        return leaves[()]
    names = list(dict.fromkeys(key[0] for key in leaves))
    members = [space_of_leaves(fields_under(leaves, (name,))) for name in names]
    if names == [str(position) for position in range(len(names))]:
        return spaces.Tuple(members)
    return spaces.Dict(dict(zip(names, members, strict=True)))


def unstacked(space: Space) -> Space:
    """The space of one frame of a stack."""

    def frame(leaf: Space) -> Space:
        if isinstance(leaf, spaces.MultiDiscrete):
            return leaf[0]
        assert isinstance(leaf, spaces.Box)
        return spaces.Box(leaf.low[0], leaf.high[0], leaf.shape[1:], leaf.dtype.type)

    return space_of_leaves({key: frame(leaf) for key, leaf in leaf_spaces(space).items()})


def leaf_value(value: Any, key: Key) -> Any:
    """The part of a nested value at a key from `leaf_spaces`."""
    for name in key:
        value = value[int(name)] if isinstance(value, tuple | list) else value[name]
    return value


def nest_value(space: Space, leaves: Mapping[Key, Any], prefix: Key = ()) -> Any:
    """Put leaves together as the dict or tuple that the space holds."""
    members = subspaces(space)
    if members is None:
        return leaves[prefix]
    values = {name: nest_value(member, leaves, (*prefix, name)) for name, member in members.items()}
    return tuple(values.values()) if isinstance(space, spaces.Tuple) else values


def observed_mask(observation_space: Space, action_space: Space) -> Key | None:
    """The field of a Dict observation that says which discrete actions may be taken, if any."""
    leaf = leaf_spaces(observation_space).get(ACTION_MASK)
    if leaf is None or not leaf.shape or not isinstance(action_space, spaces.Discrete):
        return None
    return OBSERVATION + ACTION_MASK if leaf.shape[-1] == action_space.n else None


def lenient_bounds(box: spaces.Box) -> tuple[Array, Array]:
    """A Box's bounds, widened by what rounding can add."""
    width = box.high.astype(np.float64) - box.low
    # Gymnasium also marks an open side with the largest float32.
    slack = np.where(width < 1e30, 1e-4 * width, 1e-4)
    return box.low - slack, box.high + slack


def value_bounds(leaf: Space) -> tuple[Array, Array]:
    """The lowest and highest values of an array-valued space, lenient for a Box."""
    if isinstance(leaf, spaces.Box):
        return lenient_bounds(leaf)
    start = np.asarray(getattr(leaf, "start", 0))
    counts = getattr(leaf, "nvec", leaf.n if isinstance(leaf, spaces.Discrete) else 2)
    return start, start + counts - 1


def describe_space(space: Space) -> str:
    """A space in a few words, where `repr` would print every bound."""
    members = subspaces(space)
    if members is not None:
        parts = ", ".join(f"{name}: {describe_space(member)}" for name, member in members.items())
        return f"{type(space).__name__}({parts})"
    if isinstance(space, spaces.Box):
        low, high = (space.low.min(), space.high.max()) if space.low.size else (0, 0)
        return f"Box({list(space.shape)} {space.dtype}, from {low:.4g} to {high:.4g})"
    return f"Text(up to {space.max_length})" if isinstance(space, spaces.Text) else repr(space)
