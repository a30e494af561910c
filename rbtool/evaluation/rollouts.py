"""Scoring a policy by running it in an environment."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector.utils import batch_space

from rbtool.data.history import History
from rbtool.data.spaces import leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import ACTION_MASK, Array, Key
from rbtool.envs.gymnasium_envs import Env

logger = logging.getLogger(__name__)

TRAINING_SEEDS_START = 10_000
"""Training evaluates on other episodes than `evaluate`, whose seeds start at 0."""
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
    for _ in range(_step_limit(env)):
        masks = [info.get(ACTION_MASK[0])] if takes_mask else []
        observation, reward, terminated, truncated, info = env.step(policy(observation, *masks))
        yield float(reward), terminated or truncated
        if terminated or truncated:
            return


def stack_frames(env: Env, frames: int | None) -> Env:
    """Return the environment as a policy sees it that was trained on stacks of so many frames."""
    return env if frames is None else _WithHistory(env, History(frames))


class _WithHistory(gymnasium.Wrapper[Any, Any, Any, Any]):
    """An environment that gives a stack of its latest observations."""

    def __init__(self, env: Env, history: History) -> None:
        super().__init__(env)
        self.observation_space = batch_space(env.observation_space, history.length)
        self._history, self._leaves = history, leaf_spaces(env.observation_space)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        self._stacks = {key: self._history.start(one) for key, one in self._frames(observation)}
        return self._observation(), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(action)
        for key, frame in self._frames(observation):
            self._stacks[key] = self._history.push(self._stacks[key], frame)
        return self._observation(), *outcome

    def _frames(self, observation: Any) -> Iterator[tuple[Key, Array]]:
        """Yield each leaf of an observation, as a batch of one."""
        for key, leaf in self._leaves.items():
            yield key, np.asarray(leaf_value(observation, key), leaf.dtype)[None]

    def _observation(self) -> Any:
        stacks = {key: batch[0] for key, batch in self._stacks.items()}
        return nest_value(self.observation_space, stacks)


def _step_limit(env: Env) -> int:
    return (env.spec and env.spec.max_episode_steps) or STEP_LIMIT
