"""Brax as a simulator, for the collectors and for evaluation."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np

from rbtool.data.steps import Array
from rbtool.envs.base import Info, Seeds
from rbtool.envs.brax_dynamics import Dynamics
from rbtool.envs.brax_packing import Packed


class BraxEnvironments:
    """States stay on the device, and each step is one call to it.

    Brax can only reset a whole batch, for up to a third of a step's cost, and in a large batch some
    episode ends at almost every step. So each environment's next start is made ahead, and all are
    made again only when one is needed that is not there. A start depends on the environment's seed
    and the episode's number alone.

    Args:
        batch_shape: () or (n,).
        step_limit: Truncates episodes, besides the environment's own time limit.
    """

    idles_after_end = False

    def __init__(
        self, dynamics: Dynamics, batch_shape: tuple[int, ...], step_limit: int | None = None
    ) -> None:
        self._dynamics, self.batch_shape, self._step_limit = dynamics, batch_shape, step_limit
        self.observation_space = dynamics.observation_space
        self.action_space = dynamics.action_space
        self.device, self.episode_length = dynamics.device, dynamics.episode_length
        self._width = batch_shape[0] if batch_shape else 1
        self._states: Packed = {}
        self._starts: Packed = {}
        self._restarts: Array
        """Where the next step goes on from `_starts`."""
        self._metrics: dict[str, Any] = {}
        self._seed(range(self._width))

    def compiled(self) -> Self:
        """Now, since a worker that compiled in its first step would be taken for hung."""
        self.reset(None)
        self.step(np.zeros((self._width, self._dynamics.action_size)))
        return self

    def reset(self, seeds: Seeds | None) -> Any:
        if seeds is not None:
            self._seed(seeds)
        return self.reset_where(np.ones(self._width, bool))

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        actions = np.asarray(action, np.float32).reshape(self._width, -1)
        self._states, outcome = self._dynamics.restart_and_step(
            self._states, self._starts, self._restarts, actions
        )
        successors, rewards, terminated, truncated = self._fetched(outcome[:4])
        self._observations, self._metrics = successors, outcome.metrics
        self._restarts = np.zeros(self._width, bool)
        if self._step_limit is not None:
            self._ages += 1
            truncated = truncated | (self._ages >= self._step_limit)
        if (ended := terminated | truncated).any():
            self._restart(ended)
        return self._shaped((successors, rewards, terminated, truncated, self._observations))

    def reset_where(self, mask: Array) -> Any:
        self._restart(mask.reshape(-1))
        return self._shaped(self._observations)

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        stepped, started = self._fetched((self._metrics, self._start_metrics))
        steps = [_member(stepped, number) for number in range(self._width)]
        upcoming = list(steps)
        for number in np.flatnonzero(self._restarts).tolist():
            upcoming[number] = _member(started, number)
        return steps, upcoming

    def close(self) -> None:
        self._states = self._starts = {}  # Frees the device's memory.

    def _seed(self, seeds: Seeds) -> None:
        self._seeds = np.array(seeds)
        self._episodes = np.full(self._width, -1)
        self._episodes_of_starts = np.full(self._width, -1)
        self._ages = np.zeros(self._width, int)
        self._restarts = np.zeros(self._width, bool)

    def _restart(self, mask: Array) -> None:
        self._episodes += mask
        self._restarts = self._restarts | mask
        self._ages[mask] = 0
        if (mask & (self._episodes_of_starts != self._episodes)).any():
            self._episodes_of_starts = self._episodes + ~self._restarts
            self._starts, first = self._dynamics.start(self._seeds, self._episodes_of_starts)
            self._start_observations = self._fetched(first.observation)
            self._start_metrics = first.metrics
        if mask.all():
            self._states, self._observations = self._starts, self._start_observations
            return

        def chosen(first: Array, latest: Array) -> Array:
            return np.where(mask.reshape(-1, *[1] * (first.ndim - 1)), first, latest)

        self._observations = jax.tree.map(chosen, self._start_observations, self._observations)

    def _fetched(self, arrays: Any) -> Any:
        """`device_get` overlaps a GPU's copies. On the CPU there are none, and it is only slow."""
        is_here = self.device.type == "cpu"
        return jax.tree.map(np.asarray, arrays) if is_here else jax.device_get(arrays)

    def _shaped(self, values: Any) -> Any:
        return values if self.batch_shape else jax.tree.map(lambda rows: rows[0], values)


def _member(metrics: dict[str, Any], number: int) -> Info:
    return {
        name: _member(rows, number) if isinstance(rows, dict) else rows[number]
        for name, rows in metrics.items()
    }
