"""Judging a policy by running it."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium.wrappers import FrameStackObservation

from rbtool.data.steps import Array
from rbtool.envs.recipes import Env

logger = logging.getLogger(__name__)

TRAINING_SEEDS_START = 10_000
"""Training evaluates on other episodes than `evaluate`, whose seeds start at 0."""
STEP_LIMIT = 30_000
"""For environments with no time limit, where a deterministic policy can loop for ever."""


def stack_frames(env: Env, frames: int | None) -> Env:
    """The environment as a policy sees it that was trained on a buffer's `frame_stack`."""
    return env if frames is None else FrameStackObservation(env, frames, padding_type="reset")


def episode_returns(
    policy: Callable[[Any], Any],
    env: Env,
    seeds: Iterable[int],
    on_episode: Callable[[int], None] = lambda done: None,
) -> Array:
    """The undiscounted return of one episode for each seed."""
    limit = (env.spec and env.spec.max_episode_steps) or STEP_LIMIT
    returns, cut = [], 0
    for seed in seeds:
        observation, _ = env.reset(seed=seed)
        returns.append(0.0)
        for _ in range(limit):
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            returns[-1] += float(reward)
            if terminated or truncated:
                break
        else:
            cut += 1
        on_episode(len(returns))
    if cut:
        logger.warning(
            f"{cut} episodes were cut off after {limit:,} steps. "
            "To choose a limit, train with env.kwargs.max_episode_steps."
        )
    return np.array(returns)
