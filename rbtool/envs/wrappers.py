"""Finding wrappers that keep running statistics, which no policy file or recipe holds."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward

from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import Array
from rbtool.envs.recipes import Env

Scaled: TypeAlias = Literal["observations", "rewards"]
Wrapper: TypeAlias = gymnasium.Wrapper[Any, Any, Any, Any]

_NORMALIZERS: dict[type, Scaled] = {
    NormalizeObservation: "observations",
    NormalizeReward: "rewards",
}
_EPISODE_STEPS = 30


def named_normalizer(recipe: EnvRecipe | None, scaled: Scaled) -> dict[str, Any] | None:
    """The entry of Gymnasium's own normaliser among a recipe's wrappers. It imports nothing."""
    names = [kind.__name__ for kind, own in _NORMALIZERS.items() if own == scaled]
    for wrapper in recipe.wrappers if recipe else ():
        path = str(wrapper.get("_target_")).replace(":", ".").split(".")
        if path[0] == "gymnasium" and path[-1] in names:
            return wrapper
    return None


def with_true_rewards(recipe: EnvRecipe) -> EnvRecipe:
    """A saved policy's recipe without NormalizeReward, which has no bearing on its actions."""
    while scaler := named_normalizer(recipe, "rewards"):
        recipe = replace(recipe, wrappers=[one for one in recipe.wrappers if one is not scaler])
    return recipe


def running_wrapper(env: Env) -> tuple[str, Scaled] | None:
    """The name of a wrapper whose output depends on earlier episodes, and what it changes."""
    for wrapper in _wrappers(env):
        kind = type(wrapper)
        if kind.__module__.startswith("gymnasium."):
            scaled = _NORMALIZERS.get(kind)
        else:
            scaled = _changed_by_history(wrapper)
        if scaled:
            return kind.__name__, scaled
    return None


def _wrappers(env: Env) -> Iterator[Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _changed_by_history(wrapper: Wrapper) -> Scaled | None:
    """Copies of the wrapper are shown the same episode after different ones.

    Two of them have the same history, so that plain noise is not mistaken for statistics.
    """
    try:
        first, again, other = (_last_step(wrapper, history) for history in (1, 1, 10))
    except Exception:  # It cannot be copied, or needs the real environment. Only its class tells.
        return next((own for kind, own in _NORMALIZERS.items() if isinstance(wrapper, kind)), None)
    for scaled, values in first.items():
        is_repeatable = np.array_equal(values, again[scaled], equal_nan=True)
        if is_repeatable and not np.allclose(values, other[scaled], rtol=0.01, equal_nan=True):
            return scaled
    return None


def _last_step(wrapper: Wrapper, history: int) -> dict[Scaled, Array]:
    """What a copy gives at the end of a fixed episode, which follows one that `history` picks."""
    inner = _MadeUp(wrapper.env)
    shared = {id(env): env for env in (*_wrappers(wrapper.env), wrapper.unwrapped)}
    trial = copy.deepcopy(wrapper, shared | {id(wrapper.env): inner})
    actions = copy.deepcopy(wrapper.action_space)
    actions.seed(0)
    for seed, inner.scale in ((history, history / 10), (0, 0.1)):
        trial.reset(seed=seed)
        for _ in range(_EPISODE_STEPS):
            observation, reward, *_ = trial.step(actions.sample())
    leaves = [np.ravel(leaf_value(observation, k)) for k in leaf_spaces(wrapper.observation_space)]
    return {"observations": np.concatenate(leaves, dtype=float), "rewards": np.array(reward, float)}


class _MadeUp(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives random steps in place of an environment's, which is never reset or stepped."""

    scale = 1.0

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.observation_space = copy.deepcopy(env.observation_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.observation_space.seed(seed)
        self._random = np.random.default_rng(seed)
        return self._observation(), {}

    def step(self, action: Any) -> Any:
        return self._observation(), self.scale * self._random.normal(), False, False, {}

    def close(self) -> None:
        """The real environment is still in use."""

    def _observation(self) -> Any:
        space, sample = self.observation_space, self.observation_space.sample()
        leaves = {key: leaf_value(sample, key) for key in leaf_spaces(space)}
        for key, leaf in leaves.items():
            if np.asarray(leaf).dtype.kind == "f":  # A Box may span all of float32's range.
                leaves[key] = self.scale * np.clip(leaf, -10, 10)
        return nest_value(space, leaves)
