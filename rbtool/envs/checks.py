"""Refusing what an environment gives where storing it would change it without a word."""

from typing import Any

import numpy as np

from rbtool.data.spaces import Space, describe_space
from rbtool.data.steps import Array
from rbtool.errors import InputError

NUMBER_TYPES = frozenset({float, int, bool, np.float64, np.float32, np.int64, np.int32, np.bool_})


def holds(space: Space, value: Array) -> bool:
    """Whether the space's dtype keeps these values. A narrower float counts as keeping them."""
    dtype = np.dtype(space.dtype)
    if value.dtype == dtype or dtype.kind == "f":
        return True
    with np.errstate(invalid="ignore"):
        return value.dtype.kind in "biuf" and bool((value.astype(dtype) == value).all())


def require_held(env: object, space: Space, value: Array, any_shape: bool = False) -> None:
    fits = any_shape or value.shape == space.shape
    if fits and holds(space, value):
        return
    varying = (
        " If its shape varies, collect into a list storage, and where there is a transform also "
        "declare the space a Sequence."
    )
    raise InputError(
        f"{env} gave an observation, {value.dtype} of shape {list(value.shape)}, that "
        f"{describe_space(space)} cannot hold. Correct its observation_space."
        f"{'' if fits else varying}"
    )


def as_reward(env: object, reward: Any) -> float:
    value = np.asarray(reward)
    try:
        if reward is not None and value.size == 1 and value.dtype.kind in "biufO":
            return float(value.item())
    except (TypeError, ValueError):
        pass
    raise reward_refusal(env, reward)


def reward_refusal(env: object, reward: Any) -> InputError:
    return InputError(
        f"{env} gave the reward {reward!r}, and a step's reward must be one number. Make it one "
        "in a wrapper. Its parts can go into info, and be stored with info_keys."
    )


def refuse_old_step(env: object, error: ValueError) -> None:
    """The unpacking that fails may be a wrapper's, so only the message tells."""
    if "(expected 5, got 4)" in str(error):
        raise InputError(
            f"{env} gave 4 values from step, as in the old Gym. Return observation, reward, "
            "terminated, truncated and info."
        ) from error
