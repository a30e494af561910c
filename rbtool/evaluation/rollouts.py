"""Scoring a policy by running it in an environment."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from rbtool.data.steps import ACTION_MASK, Array
from rbtool.envs.gymnasium_envs import Env
from rbtool.models.controller import Controller
from rbtool.models.policy import Policy

logger = logging.getLogger(__name__)

TRAINING_SEEDS_START = 10_000
"""The first seed of training's evaluations. Those of `evaluate` start at 0, and so differ."""
STEP_LIMIT = 30_000
"""The limit in an environment that has none, where a deterministic policy can loop for ever."""


def episode_returns(
    policy: Callable[..., Any],
    env: Env,
    seeds: Iterable[int],
    on_episode: Callable[[int], None] = lambda done: None,
) -> Array:
    """Return the undiscounted return of one episode for each seed."""
    returns, cut = [], 0
    for seed in seeds:
        rewards, ended = zip(*episode_steps(policy, env, seed), strict=True)
        returns.append(sum(rewards))
        cut += not ended[-1]
        on_episode(len(returns))
    if cut:
        logger.warning(
            f"{cut} episodes were cut off after {_step_limit(env):,} steps. "
            "To choose a limit, train with env.kwargs.max_episode_steps."
        )
    return np.array(returns)


def episode_steps(policy: Any, env: Env, seed: int) -> Iterator[tuple[float, bool]]:
    """Yield the reward and whether the episode has ended, after the reset and after each step."""
    observation, info = env.reset(seed=seed)
    yield 0.0, False
    takes_mask = getattr(policy, "takes_mask", False)
    # A controller goes on at a category's value that the log lacked, which a plain call refuses.
    if isinstance(policy, Policy) and (
        policy.has_memory or policy.frame_stack or policy.categories
    ):
        policy = Controller(policy.signature, policy.act, is_strict=True)
    for _ in range(_step_limit(env)):
        masks = [info.get(ACTION_MASK[0])] if takes_mask else []
        observation, reward, terminated, truncated, info = env.step(policy(observation, *masks))
        yield float(reward), terminated or truncated
        if terminated or truncated:
            return


def _step_limit(env: Env) -> int:
    return (env.spec and env.spec.max_episode_steps) or STEP_LIMIT
