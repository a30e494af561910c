"""Hindsight replay (Andrychowicz et al., 2017): learning from the goals that were in fact reached.

A share of each sample's steps gets, as its goal, what a step from there on in its episode achieved.
The environment then says what the steps would have earned. The stored rows never change.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import Tensor

from rbtool.buffers.storages.base import Storage
from rbtool.buffers.tensors import Leaf, to_host, to_tensor
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    DONE,
    END_KEYS,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Array,
    Key,
    dotted,
)
from rbtool.errors import InputError, one_line
from rbtool.options import Fraction, check, wrong_value

if TYPE_CHECKING:
    from rbtool.data.episode_index import EpisodeIndex

DEFAULT_SHARE = 0.8
"""The paper's four new goals for each real one."""
GOAL: Key = (*OBSERVATION, "desired_goal")
NEXT_GOAL: Key = (*NEXT_OBSERVATION, "desired_goal")
NEXT_ACHIEVED: Key = (*NEXT_OBSERVATION, "achieved_goal")

_NOT_INFO = (NEXT_OBSERVATION, REWARD, MISSING, *END_KEYS)
_CHECKED_ROWS = 500
_TELLING_ROWS = 10
_MOST_DIFFERING = 0.02
"""The share of the stored rewards that may differ, as where rounding crosses a threshold."""


class Relabelling(NamedTuple):
    """New goals for some of a sample's rows, and what the steps from each row on then give."""

    rows: Array
    goals: Array
    rewards: Array
    """The rewards, as [rows, steps]."""
    terminated: Array | None
    """Which of those steps end at the new goal, or None if the environment does not say."""

    def write_outcomes(self, leaves: dict[Key, Leaf]) -> None:
        """Give the rows the rewards and the ends of their first steps."""
        self.write_ends(leaves)
        if REWARD in leaves:
            if isinstance(stored := leaves[REWARD], np.ndarray) and stored.dtype.kind in "biu":
                leaves[REWARD] = stored.astype(np.float32)
            _put(leaves, REWARD, self.rows, self.rewards[:, 0])

    def write_ends(self, leaves: dict[Key, Leaf], steps: Array | None = None) -> None:
        """Flag each row that ends at its goal, in the last of its `steps`. Other ends stay."""
        if self.terminated is not None:
            last = np.s_[:, 0] if steps is None else (np.arange(len(steps)), steps - 1)
            ended = self.rows[self.terminated[last]]
            for key in (TERMINATED, DONE):
                if key in leaves:
                    leaves[key][ended] = True

    def write_goals(self, leaves: dict[Key, Leaf], is_stacked: bool = False) -> None:
        goals = self.goals[:, None] if is_stacked else self.goals
        for key in (GOAL, NEXT_GOAL):
            if key in leaves:
                _put(leaves, key, self.rows, goals)


class Hindsight:
    """A buffer's goal environment, and the share of its sampled steps that get a new goal."""

    def __init__(self, env: Any, share: float | None) -> None:
        if isinstance(env, str | bool | type | partial) or inspect.isroutine(env):
            raise wrong_value("hindsight", env, "a finished environment, as gymnasium.make gives")
        self.env = env
        self.share = DEFAULT_SHARE if share is None else check("hindsight_share", share, Fraction)
        self._compute = {
            name: _method(env, name) for name in ("compute_reward", "compute_terminated")
        }
        if self._compute["compute_reward"] is None:
            raise InputError(
                f"hindsight needs a goal environment, and {env!r} has no compute_reward. Give it "
                "compute_reward(achieved_goal, desired_goal, info)."
            )
        self._unbatched: set[str] = set()  # The functions that take one step at a time.
        self._info_keys: list[Key] = []
        self._checked_at: int | None = None  # How often the storage had been emptied or loaded.

    def draw(
        self, storage: Storage, episodes: "EpisodeIndex", window: Array, rng: np.random.Generator
    ) -> Relabelling | None:
        """Draw new goals for a sample, given as the [rows, steps] slots that its rows span."""
        self._require_fitting_rows(storage)
        draws = rng.random(len(window))
        (rows,) = (draws < self.share).nonzero()
        window = window.take(rows, 0)
        # Below the share, a draw is again uniform.
        later = episodes.random_later(window[:, 0], draws.take(rows) / self.share)
        if (missing := storage.field(MISSING, later)) is not None:
            # Nobody knows what a step achieved whose successor is only a stand-in.
            on_the_way = to_host(storage.take(MISSING, window.ravel())).reshape(window.shape)
            is_known = ~(missing.ravel().astype(bool) | on_the_way.any(1))
            rows, window, later = rows[is_known], window[is_known], later[is_known]
        return self._relabel(storage, rows, window, later) if len(rows) else None

    def at_own_goals(self, storage: Storage, slots: Array) -> Relabelling:
        """Give each of these steps the goal that it achieved itself."""
        self._require_fitting_rows(storage)
        return self._relabel(storage, np.arange(len(slots)), slots[:, None], slots)

    def _relabel(self, storage: Storage, rows: Array, window: Array, later: Array) -> Relabelling:
        goals = to_host(storage.take(NEXT_ACHIEVED, later))
        each_step = goals if window.shape[1] == 1 else goals.repeat(window.shape[1], 0)
        arguments = self._arguments(storage, window.ravel(), each_step)
        rewards = self._call("compute_reward", *arguments).reshape(window.shape)
        terminated = None
        if self._compute["compute_terminated"] is not None:
            terminated = self._call("compute_terminated", *arguments).reshape(window.shape) != 0
        return Relabelling(rows, goals, rewards, terminated)

    def _arguments(
        self, storage: Storage, slots: Array, goals: Array
    ) -> tuple[Array, Array, dict[str, Array]]:
        """Return what the steps achieved, their goals, and what is stored of their infos."""
        info = {key[1]: to_host(storage.take(key, slots)) for key in self._info_keys}
        return to_host(storage.take(NEXT_ACHIEVED, slots)), goals, info

    def _call(self, name: str, achieved: Array, goals: Array, info: dict[str, Array]) -> Array:
        """Return the value of one of the environment's functions for each step."""
        compute = self._compute[name]
        assert compute is not None
        try:
            if name not in self._unbatched:
                values = np.asarray(compute(achieved, goals, info))
                if values.size == len(goals):
                    return values
                # Gymnasium-Robotics' compute_terminated gives a single flag, whatever it is given.
                # Such a function's size may match a later batch's by chance.
                self._unbatched.add(name)
            infos = ({key: rows[step] for key, rows in info.items()} for step in range(len(goals)))
            return np.array(list(map(compute, achieved, goals, infos))).reshape(len(goals))
        except Exception as error:
            raise InputError(
                f"The environment's {name} failed on a batch of goals, with "
                f"{type(error).__name__}: {one_line(error).rstrip('.')}. Make it give one value "
                "for each row. Its info holds only what the collector's info_keys stored."
            ) from error

    def _require_fitting_rows(self, storage: Storage) -> None:
        """Refuse, at the first sample, rows that have no goals or were rewarded in another way."""
        if self._checked_at == storage.resets:
            return
        slots = storage.ring.slots_by_age(max(0, len(storage) - _CHECKED_ROWS))
        _, fields = storage.leaves(slots[:1])
        for key in (GOAL, NEXT_GOAL, NEXT_ACHIEVED, REWARD):
            if key not in fields:
                raise InputError(
                    f"hindsight needs the array '{dotted(key)}', which the rows lack. Collect from "
                    "an environment whose Dict observations have achieved_goal and desired_goal."
                )
        if fields[GOAL].shape != fields[NEXT_ACHIEVED].shape:
            raise InputError(
                "hindsight puts an achieved_goal in place of the desired_goal, and they differ in "
                "shape. Give both one space."
            )
        following = (key for key in fields if len(key) == 2 and key[0] == "next")
        self._info_keys = [key for key in following if key not in _NOT_INFO]
        if (missing := storage.field(MISSING, slots)) is not None:
            slots = slots[missing.ravel() == 0]
        if len(slots):
            self._require_same_rewards(storage, slots)
            self._warn_of_unread_goals(storage, slots)
            self._checked_at = storage.resets

    def _require_same_rewards(self, storage: Storage, slots: Array) -> None:
        arguments = self._arguments(storage, slots, to_host(storage.take(NEXT_GOAL, slots)))
        computed = self._call("compute_reward", *arguments).ravel()
        stored = as_numbers(to_host(storage.take(REWARD, slots))).ravel()
        differs = ~np.isclose(computed, stored, rtol=1e-3, atol=1e-4)
        if differs.mean() > _MOST_DIFFERING:
            raise InputError(
                f"A stored step has the reward {stored[differs][0]:g}, and compute_reward gives "
                f"{computed[differs][0]:g} for its own goal, so hindsight would mix two kinds of "
                "reward. Remove what changes the rewards or the goals before they are stored, or "
                "give that wrapper a compute_reward."
            )

    def _warn_of_unread_goals(self, storage: Storage, slots: Array) -> None:
        """Warn of a reward that reads the environment's own state in place of an argument.

        Nearly all sparse rewards are the same, so the stored ones cannot show that slip.
        """
        achieved, goals, info = self._arguments(
            storage, slots, to_host(storage.take(NEXT_GOAL, slots))
        )
        if len(slots) < _TELLING_ROWS or np.array_equal(achieved, goals):
            return
        rewards = self._call("compute_reward", achieved, goals, info)
        for name, both in (("desired_goal", achieved), ("achieved_goal", goals)):
            if np.array_equal(self._call("compute_reward", both, both, info), rewards):
                warnings.warn(
                    f"compute_reward gives the same rewards when its {name} equals the other "
                    "goal. Unless every step reached its goal, it ignores that argument, and "
                    "hindsight's rewards are wrong. Compute them from the arguments alone, and "
                    "not from the environment's state.",
                    stacklevel=2,
                )
                return


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    """Return the method of the outermost wrapper that has it, or of the environment itself."""
    if hasattr(env, "has_wrapper_attr"):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def _put(leaves: dict[Key, Leaf], key: Key, rows: Array, values: Array) -> None:
    """Write values into some rows of a field, which may have further dimensions of size 1."""
    leaf = leaves[key]
    if values.ndim < leaf.ndim:
        values = values.reshape(values.shape + (1,) * (leaf.ndim - values.ndim))
    if isinstance(leaf, Tensor):
        leaf[rows] = to_tensor(values).to(leaf)
    else:
        leaf[rows] = values
