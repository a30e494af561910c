"""Scoring a policy by running it in an environment."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from rbtool.data.steps import ACTION_MASK, Array
from rbtool.envs.gymnasium_envs import Env
from rbtool.models.controller import Controller
from rbtool.models.policy import Policy
from rbtool.models.state import seeded

logger = logging.getLogger(__name__)

TRAINING_SEEDS_START = 10_000
"""The first seed of training's evaluations. Those of `evaluate` start at 0, and so differ."""
STEP_LIMIT = 30_000
"""The limit in an environment that has none, where a deterministic policy can loop for ever."""
_SUCCESS_KEYS = ("is_success", "success")
"""Gymnasium-Robotics uses the first for its arms and hands, and the second for its mazes."""


class EpisodeOutcomes(NamedTuple):
    returns: Array
    """The undiscounted return of each episode."""
    successes: Array | None
    """Whether each ended in success, if the environment's info says so."""


def run_episodes(
    policy: Callable[..., Any],
    env: Env,
    seeds: Iterable[int],
    on_episode: Callable[[int], None] = lambda done: None,
) -> EpisodeOutcomes:
    """Run one episode for each seed."""
    returns, successes, cut = [], [], 0
    for seed in seeds:
        total = 0.0
        for step in episode_steps(policy, env, seed):
            total += step.reward
        returns.append(total)
        successes.append(next((step.info[key] for key in _SUCCESS_KEYS if key in step.info), None))
        cut += not step.has_ended
        on_episode(len(returns))
    if cut:
        logger.warning(
            f"{cut} episodes were cut off after {_step_limit(env):,} steps. "
            "To choose a limit, train with env.kwargs.max_episode_steps."
        )
    # Some environments mention success only when it happens.
    tells_success = any(one is not None for one in successes)
    return EpisodeOutcomes(
        np.array(returns), np.array([*map(bool, successes)]) if tells_success else None
    )


class _Step(NamedTuple):
    reward: float
    has_ended: bool
    info: dict[str, Any]


def episode_steps(policy: Any, env: Env, seed: int) -> Iterator[_Step]:
    """Yield what the environment gives after the reset, and after each step."""
    observation, info = env.reset(seed=seed)
    yield _Step(0.0, False, info)
    takes_mask, earned = getattr(policy, "takes_mask", False), dict[str, float]()
    is_random = isinstance(policy, Policy) and policy.is_random
    # A controller goes on at a category's value that the log lacked, which a plain call refuses.
    if isinstance(policy, Policy) and (
        policy.has_memory or policy.frame_stack or policy.categories
    ):
        policy = Controller(policy.signature, policy.decide, is_strict=True)
    with seeded(seed) if is_random else nullcontext():
        for _ in range(_step_limit(env)):
            masks = [info.get(ACTION_MASK[0])] if takes_mask else []
            action = policy(observation, *masks, **earned)
            observation, reward, terminated, truncated, info = env.step(action)
            if isinstance(policy, Controller):
                earned["reward"] = float(reward)
            yield _Step(float(reward), terminated or truncated, info)
            if terminated or truncated:
                return


def _step_limit(env: Env) -> int:
    return (env.spec and env.spec.max_episode_steps) or STEP_LIMIT
