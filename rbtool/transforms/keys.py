"""The keys that transforms take, and how messages spell them."""

import difflib
import uuid
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from rbtool.data.steps import Key, dotted, to_key
from rbtool.errors import InputError

NestedKey: TypeAlias = str | Sequence[str]
Keys: TypeAlias = str | Sequence[NestedKey]
Pair: TypeAlias = tuple[Key, Key]
"""The key to read and the key to write."""

NEXT: Key = ("next",)
COLLECTOR_MASK: Key = ("collector", "mask")
"""False on the padding of a collector's stacked batch."""
FLAGS = ("terminated", "truncated", "done")


def as_keys(name: str, keys: object) -> list[Key]:
    if isinstance(keys, str):
        return [to_key(name, keys)]
    if not isinstance(keys, Sequence):
        raise InputError(f"{name} must be a key or a list of keys, not {keys!r}.")
    return [to_key(name, key) for key in keys]


def matching_keys(name: str, keys: object, others_name: str, others: list[Key]) -> list[Key]:
    """One key for each of `others`, which are also the default."""
    parsed = list(others) if keys is None else as_keys(name, keys)
    if len(parsed) != len(others):
        raise InputError(
            f"{name} must have one key for each of the {len(others)} in {others_name}, "
            f"not {len(parsed)}. Put a nested key in a list of its own: [['next', 'reward']]."
        )
    return parsed


def without_next(key: Key) -> Key:
    return key[1:] if len(key) > 1 and key[0] == "next" else key


def is_outcome(key: Key) -> bool:
    """Whether the name is that of a reward or an end flag, which no reset has."""
    return key[-1] in FLAGS or any("reward" in part for part in key)


def private_key(purpose: str) -> str:
    """A new name for state that a collector carries from step to step and never stores."""
    return f"_{purpose}_{uuid.uuid4().hex[:12]}"


def spelled(key: Key) -> str:
    """The key as a caller would type it."""
    return repr(key[0] if len(key) == 1 else key)


def nearest_key(key: Key, known: Iterable[Key]) -> str:
    by_name = {dotted(option): option for option in known}
    if dotted(NEXT + key) in by_name:
        return f"Did you mean {spelled(NEXT + key)}?"
    close = difflib.get_close_matches(dotted(key), by_name, n=1)
    if close:
        return f"Did you mean {spelled(by_name[close[0]])}?"
    return f"It has: {', '.join(map(spelled, by_name.values())) or 'no keys'}."
