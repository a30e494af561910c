"""Whether a policy or a dataset belongs with an environment.

Their spaces must match. And no wrapper may scale the steps by running statistics, since neither a
policy file nor a recipe holds those.
"""

import copy
import random
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import Space, describe_space, leaf_spaces, lenient_bounds
from rbtool.envs.given_envs import Borrowed
from rbtool.envs.gymnasium_envs import Env, Wrapper

Scaled: TypeAlias = Literal["observations", "rewards"]

_NORMALIZERS: dict[type, Scaled] = {
    NormalizeObservation: "observations",
    NormalizeReward: "rewards",
}
_STATISTICS: dict[Scaled, str] = {"observations": "obs_rms", "rewards": "return_rms"}
_GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_ENV_PARTS = gymnasium.Env, gymnasium.Space
_NUMBERS = float, np.floating, np.ndarray


def describe_mismatch(owner: Any, env: Any) -> str | None:
    """Say how the spaces of a policy or a dataset differ from an environment's, if they do.

    The bounds of observations do not matter, and those of actions may be narrower.
    """
    observations = env.observation_space
    if frames := getattr(owner, "frame_stack", None):
        observations = batch_space(observations, frames)
    pairs = {
        "observations": (owner.observation_space, observations),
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


def named_normalizer(recipe: EnvRecipe | None, scaled: Scaled) -> dict[str, Any] | None:
    """Find Gymnasium's own normaliser among a recipe's wrappers, without importing any."""
    names = [kind.__name__ for kind, own in _NORMALIZERS.items() if own == scaled]
    for wrapper in recipe.wrappers if recipe else ():
        path = str(wrapper.get("_target_")).replace(":", ".").split(".")
        if path[0] == "gymnasium" and path[-1] in names:
            return wrapper
    return None


def with_true_rewards(recipe: EnvRecipe) -> EnvRecipe:
    """Return a policy's recipe without NormalizeReward, which has no bearing on its actions."""
    while scaler := named_normalizer(recipe, "rewards"):
        recipe = replace(recipe, wrappers=[one for one in recipe.wrappers if one is not scaler])
    return recipe


def running_wrapper(env: Env) -> tuple[str, Scaled] | None:
    """Return the name of a wrapper that keeps running statistics, and what it scales by them.

    A wrapper of the user's own may be reset a few times, but no action is ever taken.
    """
    while isinstance(env, gymnasium.Wrapper):
        name = type(env).__name__
        is_updating = getattr(env, "update_running_mean", True)
        for kind, scaled in _NORMALIZERS.items():
            if is_updating and (isinstance(env, kind) or hasattr(env, _STATISTICS[scaled])):
                return name, scaled
        is_known = type(env).__module__.startswith("gymnasium.") or isinstance(env, Borrowed)
        if not is_known and _learns_from_resets(env):
            return name, "observations"
        env = env.env
    return None


def _learns_from_resets(wrapper: Wrapper) -> bool:
    """Return whether other resets change both the wrapper's numbers and what one seed gives."""
    if any(isinstance(one, _GENERATORS) for one in vars(wrapper).values()):
        return False  # It draws noise that the seed does not fix.
    first, numbers = copy.deepcopy(wrapper.reset(seed=0)[0]), _floats(wrapper)
    if not numbers:
        return False
    for seed in (1, 2):
        wrapper.reset(seed=seed)
    if data_equivalence(first, wrapper.reset(seed=0)[0]) or _floats(wrapper) == numbers:
        return False
    # A real plant gives another observation each time, whatever the wrapper does.
    inner = copy.deepcopy(wrapper.env.reset(seed=0)[0])
    return data_equivalence(inner, wrapper.env.reset(seed=0)[0])


def _floats(wrapper: Wrapper) -> list[bytes]:
    """Return the floating-point values that a wrapper holds, itself or in a helper object."""
    own = [one for one in vars(wrapper).values() if not isinstance(one, _ENV_PARTS)]
    nested = [value for one in own for value in getattr(one, "__dict__", {}).values()]
    arrays = [np.asarray(one) for one in own + nested if isinstance(one, _NUMBERS)]
    return [array.tobytes() for array in arrays if array.dtype.kind == "f"]
