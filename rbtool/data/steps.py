"""The step layout that collectors, buffers, readers and agents share.

A chunk of steps is a flat dict from keys to arrays. This module names the keys that have a
meaning, which docs/formats.md describes, and has the functions that work on keys and on chunks.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from rbtool.data.damage import MalformedError
from rbtool.errors import InputError

Array: TypeAlias = NDArray[Any]
Key: TypeAlias = tuple[str, ...]
"""A field's path, such as ("next", "reward"). A part may itself contain dots."""
Steps: TypeAlias = dict[Key, Array]
"""A chunk of rows: one array per field, all of the same length."""
Layout: TypeAlias = dict[Key, tuple[np.dtype[Any], tuple[int, ...]]]
"""Each field's dtype, and its shape in one row."""
Field = TypeVar("Field")

OBSERVATION: Key = ("observation",)
ACTION: Key = ("action",)
NEXT_OBSERVATION: Key = ("next", "observation")
REWARD: Key = ("next", "reward")
TERMINATED: Key = ("next", "terminated")
TRUNCATED: Key = ("next", "truncated")
DONE: Key = ("next", "done")
MISSING: Key = ("next", "missing")
"""True where a file lost the successor, so that the step has only a stand-in for it."""
DISCOUNT: Key = ("next", "discount")
STEPS_TO_NEXT: Key = ("next", "steps")
ACTION_MASK: Key = ("action_mask",)
"""True for each discrete action that may be taken. It may also be part of a Dict observation."""
PROPENSITY: Key = ("propensity",)
"""The chance with which the logged controller chose the discrete action that it took."""
PLANNED_ACTION: Key = ("planned_action",)
"""The continuous action that the logged controller wanted, before random jitter was added."""
INPUTS: Key = ("inputs",)
"""Holds, by name, each outside input that is logged but is not part of the observation."""
UNOBSERVED: Key = ("unobserved",)
"""Holds, by name, the other measurements that are logged, but that a policy does not observe."""
NEXT_ACTION: Key = ("next", "action")
HAS_NEXT_ACTION: Key = ("next", "has_action")
PAST_ACTIONS: Key = ("past_actions",)
"""A stack of the actions before this step, for a policy with a history. It is also under "next"."""
HAS_PAST_ACTIONS: Key = ("has_past_actions",)
"""False for each place in that stack which lies before the episode."""
RETURN_TO_GO: Key = ("return_to_go",)
HORIZON: Key = ("horizon",)
"""What `RETURN_TO_GO` would be if every reward were 1."""
TIMESTAMP: Key = ("timestamp",)
"""Seconds, as float64: since 1970 in UTC for a date, and otherwise on the data's own clock."""
EPISODE_ID: Key = ("collector", "traj_ids")
EPISODE_ID_KEYS: tuple[Key, ...] = (EPISODE_ID, ("traj_ids",), ("episode",))
"""The keys under which an episode id is looked for, in order."""
END_KEYS: tuple[Key, ...] = (DONE, TERMINATED, TRUNCATED)


def dotted(key: Key) -> str:
    return ".".join(key)


def is_under(key: Key, root: Key) -> bool:
    return key[: len(root)] == root


def without_next(key: Key) -> Key:
    """Return the key without a leading "next", if something follows that."""
    return key[1:] if len(key) > 1 and key[0] == "next" else key


def needs_successor(key: Key) -> bool:
    """Return whether a step also holds this field as it was afterwards, under "next"."""
    return is_under(key, OBSERVATION) or key == ACTION_MASK


def fields_under(fields: Mapping[Key, Field], root: Key) -> dict[Key, Field]:
    """Return the fields below `root`, each under the rest of its key."""
    return {key[len(root) :]: field for key, field in fields.items() if is_under(key, root)}


def one_per_row(steps: Steps, key: Key) -> Array | None:
    """Return a field as a flat array, or None unless it has a single value in each row."""
    rows = steps.get(key)
    return None if rows is None or rows.size != len(rows) else rows.reshape(-1)


def to_key(name: str, given: object) -> Key:
    """Parse a key that a user gave: a string, or for a nested key a tuple or list of strings."""
    parts = (given,) if isinstance(given, str) else given
    if isinstance(parts, Sequence) and parts and all(isinstance(p, str) and p for p in parts):
        return tuple(parts)
    raise InputError(
        f"{name} takes a string, or a list of strings for a nested key, not {given!r}."
    )


def to_dotted_key(name: str, given: object) -> Key:
    """Parse a key in which dots nest. A name that holds a dot must be given in a list."""
    return to_key(name, given.split(".") if isinstance(given, str) else given)


def require_distinct(keys: Sequence[Key]) -> None:
    """Raise `MalformedError` unless the keys can be the leaves of one tree."""
    for key, later in pairwise(sorted(keys)):
        if is_under(later, key):
            raise MalformedError(f"the fields '{dotted(key)}' and '{dotted(later)}' overlap")


def count_rows(steps: Steps) -> int:
    return len(next(iter(steps.values()), ()))


def take_rows(steps: Steps, index: Array | slice) -> Steps:
    return {key: column[index] for key, column in steps.items()}


def concatenate(chunks: Sequence[Steps]) -> Steps:
    if len(chunks) == 1:
        return chunks[0]
    return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}


def outcome_fields(reward: Array, terminated: Array, truncated: Array) -> Steps:
    """Return the reward and the three end flags, each with a last dimension of size 1."""
    terminated, truncated = terminated.reshape(-1, 1), truncated.reshape(-1, 1)
    return {
        REWARD: reward.reshape(-1, 1),
        TERMINATED: terminated,
        TRUNCATED: truncated,
        DONE: terminated | truncated,
    }
