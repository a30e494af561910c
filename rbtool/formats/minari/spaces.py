"""Gymnasium spaces in Minari's JSON."""

from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data import limits
from rbtool.data.spaces import Space, space_from_json, space_to_json
from rbtool.errors import InputError


def read_space(entry: Any, source: object) -> Space:
    """Raises KeyError, TypeError, ValueError or AssertionError where the entry is malformed."""
    count = 0

    def read(entry: Any, depth: int) -> Space:
        nonlocal count
        limits.require_depth(source, depth)
        limits.require_field_count(source, count := count + 1)
        match entry["type"]:
            case "Dict":
                # Pairs keep the file's order, which is the environment's.
                members = dict(entry["subspaces"]).items()
                return spaces.Dict([(name, read(member, depth + 1)) for name, member in members])
            case "Tuple":
                return spaces.Tuple([read(member, depth + 1) for member in entry["subspaces"]])
            case "Box":
                return _read_box(entry, source)
            case "Discrete":
                return space_from_json({"dtype": "int64", "start": 0} | entry)
            case "MultiDiscrete":
                return space_from_json({"dtype": "int64", "start": None} | entry)
            case "MultiBinary" | "Text":
                return space_from_json(entry)
        raise ValueError(f"Minari has no space of type {entry['type']!r}")

    return read(entry, 0)


def write_space(space: Space) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            members = {name: write_space(member) for name, member in space.spaces.items()}
            return {"type": "Dict", "subspaces": members}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [write_space(member) for member in space]}
        case spaces.Box():
            return space_to_json(space) | {"low": space.low.tolist(), "high": space.high.tolist()}
        case spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary() | spaces.Text():
            return space_to_json(space)
    raise InputError(
        f"Minari cannot hold a {type(space).__name__} space. Drop that field, or convert to an "
        "rbtool buffer."
    )


def may_be_jpeg(space: Space | None) -> bool:
    """Whether Minari stores a space's values as JPEG, unless the metadata says not to."""
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and len(space.shape) in (2, 3)
        and min(space.shape[:2]) >= 32
        and bool((space.low == 0).all() and (space.high == 255).all())
    )


def _read_box(entry: Any, source: object) -> Space:
    shape, dtype = tuple(entry["shape"]), np.dtype(entry["dtype"])
    limits.require_size(source, "a Box space", (1, *shape), dtype.itemsize)
    low, high = (np.broadcast_to(np.array(entry[end], dtype), shape) for end in ("low", "high"))
    return spaces.Box(low.copy(), high.copy(), shape, dtype.type)
