"""Gymnasium spaces: how they map to the fields of a step, and how they are saved.

A Dict or Tuple space is a tree, and each of its leaves is stored as one field. The functions that
walk that tree come first, and the JSON form, which docs/formats.md specifies, comes after them.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from gymnasium import spaces
from typing_extensions import TypedDict

from rbtool.data.damage import (
    MalformedError,
    SavedCount,
    SavedCountOrZero,
    SavedShape,
    decoding,
    expect,
)
from rbtool.data.limits import MOST_SPACE_VALUES
from rbtool.data.steps import ACTION_MASK, OBSERVATION, Array, Key, fields_under
from rbtool.errors import InputError
from rbtool.options import Range

Space: TypeAlias = spaces.Space[Any]


def subspaces(space: Space) -> dict[str, Space] | None:
    """Return the members of a Dict, or of a Tuple under "0", "1" and so on, or else None."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    if isinstance(space, spaces.Tuple):
        return {str(position): member for position, member in enumerate(space.spaces)}
    return None


def leaf_spaces(space: Space, prefix: Key = ()) -> dict[Key, Space]:
    """Return each array-valued part of a space, under the key of the field that stores it."""
    members = subspaces(space)
    if members is None:
        return {prefix: space}
    return {
        key: leaf
        for name, member in members.items()
        for key, leaf in leaf_spaces(member, (*prefix, name)).items()
    }


def space_of_leaves(leaves: Mapping[Key, Space], is_sorted: bool = True) -> Space:
    """Return the space that has these leaves. This is the reverse of `leaf_spaces`.

    Args:
        is_sorted: Whether a Dict has its keys in alphabetical order, or else in that of `leaves`.
    """
    if () in leaves:
        return leaves[()]
    names = list(dict.fromkeys(key[0] for key in leaves))
    members = [space_of_leaves(fields_under(leaves, (name,)), is_sorted) for name in names]
    if names == [str(position) for position in range(len(names))]:
        return spaces.Tuple(members)
    pairs = list(zip(names, members, strict=True))
    return spaces.Dict(dict(pairs) if is_sorted else pairs)


def unstacked(space: Space) -> Space:
    """Return the space of one frame, given that of a stack of frames."""

    def frame(leaf: Space) -> Space:
        if isinstance(leaf, spaces.MultiDiscrete):
            return leaf[0]
        assert isinstance(leaf, spaces.Box)
        return spaces.Box(leaf.low[0], leaf.high[0], leaf.shape[1:], leaf.dtype.type)

    return space_of_leaves({key: frame(leaf) for key, leaf in leaf_spaces(space).items()})


def leaf_value(value: Any, key: Key) -> Any:
    """Return the part of a nested value that a key from `leaf_spaces` leads to."""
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
    """Return the key of the action mask that a Dict observation holds, if it holds one."""
    leaf = leaf_spaces(observation_space).get(ACTION_MASK)
    if leaf is None or not leaf.shape or not isinstance(action_space, spaces.Discrete):
        return None
    return OBSERVATION + ACTION_MASK if leaf.shape[-1] == action_space.n else None


def lenient_bounds(box: spaces.Box) -> tuple[Array, Array]:
    """Return a Box's bounds, widened by what rounding can add."""
    width = box.high.astype(np.float64) - box.low
    # Gymnasium also marks an open side with the largest float32.
    slack = np.where(width < 1e30, 1e-4 * width, 1e-4)
    return box.low - slack, box.high + slack


def value_bounds(leaf: Space) -> tuple[Array, Array]:
    """Return the lowest and the highest values of a leaf. Those of a Box are lenient."""
    if isinstance(leaf, spaces.Box):
        return lenient_bounds(leaf)
    start = np.asarray(getattr(leaf, "start", 0))
    counts = getattr(leaf, "nvec", leaf.n if isinstance(leaf, spaces.Discrete) else 2)
    return start, start + counts - 1


def describe_space(space: Space) -> str:
    """Describe a space in a few words, where `repr` would print every bound."""
    members = subspaces(space)
    if members is not None:
        parts = ", ".join(f"{name}: {describe_space(member)}" for name, member in members.items())
        return f"{type(space).__name__}({parts})"
    if isinstance(space, spaces.Box):
        low, high = (space.low.min(), space.high.max()) if space.low.size else (0, 0)
        return f"Box({list(space.shape)} {space.dtype}, from {low:.4g} to {high:.4g})"
    return f"Text(up to {space.max_length})" if isinstance(space, spaces.Text) else repr(space)


# The JSON form


class _SpaceEntry(TypedDict):
    type: Literal[
        "Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text", "Sequence", "Dict", "Tuple"
    ]


class _BoxEntry(TypedDict):
    dtype: str
    shape: SavedShape


class _DiscreteEntry(TypedDict):
    dtype: str
    n: Annotated[int, Range(1, 2**64)]
    start: Annotated[int, Range(-(2**63), 2**64)]


class _TextEntry(TypedDict):
    charset: str
    min_length: SavedCountOrZero
    max_length: Annotated[int, Range(0, 2**63)]


def space_to_json(space: Space) -> dict[str, Any]:
    dtype = str(space.dtype)
    match space:
        case spaces.Box():
            bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
            return {"type": "Box", "dtype": dtype, "shape": list(space.shape), **bounds}
        case spaces.Discrete():
            values = {"n": int(space.n), "start": int(space.start)}
            return {"type": "Discrete", "dtype": dtype, **values}
        case spaces.MultiDiscrete():
            values = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
            return {"type": "MultiDiscrete", "dtype": dtype, **values}
        case spaces.MultiBinary():
            return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", "charset": space.characters, **lengths}
        case spaces.Sequence():
            features = space_to_json(space.feature_space)
            return {"type": "Sequence", "feature_space": features, "stack": space.stack}
        case spaces.Dict():
            if not all(isinstance(name, str) for name in space.spaces):
                raise InputError(f"The keys of {space} must be strings. Wrap the environment.")
            # Pairs, because their order is that of a policy's inputs, and JSON keeps none.
            members = [[name, space_to_json(member)] for name, member in space.spaces.items()]
            return {"type": "Dict", "subspaces": members}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [space_to_json(member) for member in space]}
    raise InputError(
        f"A {type(space).__name__} space cannot be stored. Wrap the environment so that it uses "
        "Box, Discrete, MultiDiscrete, MultiBinary, Text, Sequence, Dict or Tuple."
    )


def space_from_json(entry: Mapping[str, Any]) -> Space:
    """Return the space that a saved entry describes, or raise `MalformedError`."""
    with decoding("a space"):
        expect_space(entry)
        return _decoded(entry)


def expect_space(entry: Mapping[str, Any]) -> None:
    """Raise `MalformedError` for an entry that is unsound, or whose space is too large.

    A Box's bounds take memory that its entry does not, so the size is checked before decoding.
    """
    if _declared_values(entry) > MOST_SPACE_VALUES:
        raise MalformedError(f"a space has more than {MOST_SPACE_VALUES:,} values")


def _declared_values(entry: Any) -> int:
    """Check an entry's types, and return how many values its space would hold."""
    expect(entry, _SpaceEntry, "space")
    match entry["type"]:
        case "Box":
            expect(entry, _BoxEntry, "Box")
            return math.prod(filter(None, entry["shape"]))
        case "Discrete":
            expect(entry, _DiscreteEntry, "Discrete")
        case "MultiDiscrete":
            expect(entry["dtype"], str, "MultiDiscrete.dtype")
        case "MultiBinary":
            expect(entry["n"], SavedCount | SavedShape, "MultiBinary.n")
            return math.prod(entry["n"]) if isinstance(entry["n"], list) else entry["n"]
        case "Text":
            expect(entry, _TextEntry, "Text")
        case "Sequence":
            expect(entry["stack"], bool, "Sequence.stack")
            return _declared_values(entry["feature_space"])
        case "Dict":
            expect(entry["subspaces"], list, "Dict.subspaces")
            return sum(_declared_values(member) for _, member in entry["subspaces"])
        case "Tuple":
            expect(entry["subspaces"], list, "Tuple.subspaces")
            return sum(map(_declared_values, entry["subspaces"]))
    return 1


def _decoded(entry: Mapping[str, Any]) -> Space:
    match entry["type"]:
        case "Box":
            shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
            low, high = (_bound_from_json(entry[end], shape, dtype) for end in ("low", "high"))
            return spaces.Box(low, high, shape, dtype.type)
        case "Discrete":
            # Early Gymnasium 1.x has no dtype argument, and only int64.
            dtype_argument = {} if entry["dtype"] == "int64" else {"dtype": entry["dtype"]}
            return spaces.Discrete(entry["n"], start=entry["start"], **dtype_argument)
        case "MultiDiscrete":
            return spaces.MultiDiscrete(entry["nvec"], entry["dtype"], start=entry["start"])
        case "MultiBinary":
            return spaces.MultiBinary(entry["n"])
        case "Text":
            return spaces.Text(
                entry["max_length"], min_length=entry["min_length"], charset=entry["charset"]
            )
        case "Sequence":
            return spaces.Sequence(_decoded(entry["feature_space"]), stack=entry["stack"])
        case "Dict":
            # A list of pairs keeps the order; Gymnasium would sort a dict.
            members = entry["subspaces"]
            expect([name for name, _ in members], list[str], "the names in a Dict")
            return spaces.Dict([(name, _decoded(member)) for name, member in members])
    return spaces.Tuple([_decoded(member) for member in entry["subspaces"]])


def _bound_to_json(bound: Array) -> Any:
    """Return one value if all agree, and else a flat list. An infinity becomes text."""
    flat = bound.ravel()
    uniform = flat.size > 0 and bool((flat == flat[0]).all())
    kept = flat[:1] if uniform else flat
    values = [value if np.isfinite(value) else str(value) for value in kept.tolist()]
    return values[0] if uniform else values


def _bound_from_json(bound: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if isinstance(bound, list):
        return np.array([dtype.type(value) for value in bound], dtype).reshape(shape)
    return np.full(shape, dtype.type(bound), dtype)
