"""Whether a policy or a dataset belongs with an environment."""

from typing import Any

from gymnasium import spaces

from rbtool.data.spaces import Space, describe_space, leaf_spaces, lenient_bounds


def describe_mismatch(owner: Any, env: Any) -> str | None:
    """How the spaces that a policy or dataset records differ from an environment's, if they do.

    The bounds of observations do not matter, and those of actions may be narrower.
    """
    pairs = {
        "observations": (owner.observation_space, env.observation_space),
        "actions": (owner.action_space, env.action_space),
    }
    for name, (recorded, actual) in pairs.items():
        if recorded is None or actual is None:
            continue
        if not _alike(recorded, actual, bounds=name == "actions"):
            ours, theirs = describe_space(recorded), describe_space(actual)
            return f"its {name} are {ours}, and the environment's are {theirs}"
    return None


def _alike(first: Space, second: Space, bounds: bool) -> bool:
    ours, theirs = leaf_spaces(first), leaf_spaces(second)
    if ours.keys() != theirs.keys():
        return False
    for key, one in ours.items():
        other = theirs[key]
        if not (isinstance(one, spaces.Box) and isinstance(other, spaces.Box)):
            same = one == other
        else:
            same = one.shape == other.shape and (not bounds or _within(one, other))
        if not same:
            return False
    return True


def _within(inner: spaces.Box, outer: spaces.Box) -> bool:
    low, high = lenient_bounds(outer)
    return bool((inner.low >= low).all() and (inner.high <= high).all())
