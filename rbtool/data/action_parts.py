"""The values that an action is made of, with their names and labels.

Each value is a *choice* among options or a continuous *amount*. The values of a flat action go by
its recorded names, such as a log's columns. Those of a Dict go by its keys.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from gymnasium import spaces

from rbtool.data.spaces import Space, leaf_spaces, value_bounds
from rbtool.data.steps import ACTION, Key, dotted

ActionLabels: TypeAlias = list[str] | dict[str, list[str]]
"""The words for a Discrete action's options, or for those of each Discrete part, by its key."""


class ActionPart(NamedTuple):
    """One value of an action."""

    name: str
    key: Key
    """The leaf of the space that holds it."""
    options: range | None
    """The values that a choice can take, or None for an amount."""
    labels: list[str] | None


def action_parts(
    space: Space, names: Sequence[str] | None, labels: ActionLabels | None
) -> list[ActionPart]:
    """Describe each value of an action, leaf after leaf in the order of its space."""
    parts = []
    for key, leaf in leaf_spaces(space).items():
        own_names = value_names(key, math.prod(leaf.shape or ()), names)
        options = [None] * len(own_names) if isinstance(leaf, spaces.Box) else options_of(leaf)
        for name, own in zip(own_names, options, strict=True):
            parts.append(ActionPart(name, key, own, labels_of(labels, key)))
    return parts


def options_of(leaf: Space) -> list[range]:
    """Return the values that each cell of a discrete leaf can take."""
    ends = (np.broadcast_to(end, leaf.shape or ()).ravel().tolist() for end in value_bounds(leaf))
    return [range(first, last + 1) for first, last in zip(*ends, strict=True)]


def value_names(key: Key, width: int, recorded: Sequence[str] | None) -> list[str]:
    """Name the values of one leaf of an action, such as `pump`, `flow[1]` or `action.0`."""
    if not key and recorded and len(recorded) == width:
        return list(recorded)
    name = dotted(key if key and not key[0].isdigit() else ACTION + key)
    return [name] if width == 1 else [f"{name}[{cell}]" for cell in range(width)]


def labels_of(labels: ActionLabels | None, key: Key) -> list[str] | None:
    """Return the labels of one leaf of an action, if it has any."""
    if isinstance(labels, Mapping):
        return labels.get(dotted(key))
    return None if key else labels


def describe_labels(labels: ActionLabels | None) -> list[str]:
    """Return the labels to list for a user, or for each part a phrase like "pump (idle, run)"."""
    if isinstance(labels, Mapping):
        return [f"{name} ({', '.join(own)})" for name, own in labels.items()]
    return labels or []
