"""A simulator whose resets and steps pass through a transform."""

from typing import Any

import numpy as np

from rbtool.buffers.leaves import to_host
from rbtool.buffers.rows import batch_rows, describe_difference, layout_of
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps, outcome_fields, take_rows
from rbtool.envs.base import Simulator, leaves_of, value_of
from rbtool.errors import InputError
from rbtool.transforms.base import Transform

_OUTCOMES: list[Key] = [("reward",), ("terminated",), ("truncated",), ("done",)]


class Transformed:
    """In place of an observation it gives all of a step's fields, by key, as `FieldArray` takes."""

    def __init__(self, simulator: Simulator, transform: Transform) -> None:
        self.inner, self.transform = simulator, transform
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space
        self.batch_shape, self.idles_after_end = simulator.batch_shape, simulator.idles_after_end
        self._last_step: Steps = {}
        self.first_reset: tuple[Steps, Steps] = ({}, {})
        """The first observations, before and after the transform."""

    def reset(self, seeds: np.random.SeedSequence | None) -> Any:
        raw = self._fields(OBSERVATION, self.observation_space, self.inner.reset(seeds))
        self._root = _run(self.transform.on_reset, raw)
        self._idle = np.zeros(int(np.prod(self.batch_shape)), bool)
        self.first_reset = self.first_reset if self.first_reset[0] else (raw, self._root)
        return self._shaped(self._root)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        actions = self._fields(ACTION, self.action_space, action)
        if self.transform.has_inverse:
            inverted = self._shaped(_run(self.transform.inv, actions))
            action = value_of(self.action_space, {key[1:]: v for key, v in inverted.items()})
        successor, reward, terminated, truncated, upcoming = self.inner.step(action)
        outcome = outcome_fields(
            np.array(reward, np.float32), np.array(terminated, bool), np.array(truncated, bool)
        )
        raw = self._fields(OBSERVATION, self.observation_space, successor)
        raw |= {key[1:]: rows for key, rows in outcome.items()}
        had_ended = raw["done",][:, 0].copy()

        fields = self._on_step(self._root | actions, raw)
        reward, terminated, truncated, done = (fields.pop(key).reshape(-1) for key in _OUTCOMES)
        terminated = terminated.astype(bool) & ~self._idle
        truncated = (
            truncated.astype(bool) | ((done.astype(bool) | had_ended) & ~terminated)
        ) & ~self._idle
        ended = terminated | truncated
        if (cut_short := ended & ~had_ended).any():
            upcoming = self.inner.reset_where(cut_short)
        restarting, self._idle = (
            (self._idle, ended) if self.idles_after_end else (ended, self._idle)
        )
        self._carry_on(fields, upcoming, restarting)
        flags = (rows.reshape(self.batch_shape) for rows in (reward, terminated, truncated))
        return (self._shaped(fields), *flags, self._shaped(self._root))  # type: ignore[return-value]

    def reset_where(self, mask: Array) -> Any:
        self._carry_on(self._root, self.inner.reset_where(mask), mask)
        return self._shaped(self._root)

    def close(self) -> None:
        self.inner.close()

    def _on_step(self, root: Steps, raw: Steps) -> Steps:
        """An environment that only resets in this step is kept from the transform."""
        active = np.flatnonzero(~self._idle)
        if not len(active):
            return {**self._last_step}
        fields = _run(self.transform.on_step, take_rows(root, active), take_rows(raw, active))
        if lost := [key for key in (*_OUTCOMES, *self._root) if key not in fields]:
            raise InputError(
                f"The transform's step has no '{'.'.join(lost[0])}'. It must keep the reward and "
                "the end flags, and give at each step what it gives at a reset."
            )
        # Idle environments get another's row, which the rollout then drops.
        self._last_step = take_rows(fields, np.maximum(np.cumsum(~self._idle) - 1, 0))
        return {**self._last_step}

    def _carry_on(self, fields: Steps, upcoming: Any, restarting: Array) -> None:
        self._root = {key: fields[key].copy() for key in self._root}
        if restarting.any():
            raw = self._fields(OBSERVATION, self.observation_space, upcoming)
            fresh = _run(self.transform.on_reset, take_rows(raw, restarting))
            _require_alike(fresh, self._root)
            for key, rows in self._root.items():
                rows[restarting] = fresh[key]

    def _fields(self, prefix: Key, space: Any, value: Any) -> Steps:
        """Transforms see one flat batch of environments, even of one."""
        leading = len(self.batch_shape)
        leaves = leaves_of(space, value, self.batch_shape)
        return {
            prefix + key: rows.reshape(-1, *rows.shape[leading:]) for key, rows in leaves.items()
        }

    def _shaped(self, fields: Steps) -> Steps:
        return {
            key: rows.reshape(self.batch_shape + rows.shape[1:]) for key, rows in fields.items()
        }


class FieldArray:
    """An array of a transformed simulator's values, allocated once the first shows their fields."""

    def __init__(self, length: int, leaves: dict[Key, Array]) -> None:
        self._length, self.leaves = length, leaves

    def __setitem__(self, t: int, fields: Steps) -> None:
        if not self.leaves:
            for key, value in fields.items():
                self.leaves[key] = np.empty((self._length, *value.shape), value.dtype)
        _require_alike({key: value[None] for key, value in fields.items()}, self.leaves)
        for key, rows in self.leaves.items():
            rows[t, ...] = fields[key]


def _run(method: Any, *arguments: Steps) -> Steps:
    # On copies, since a function may work in place.
    copies = ({key: rows.copy() for key, rows in fields.items()} for fields in arguments)
    result = method(*map(steps_to_tensordict, copies))
    return {key: to_host(rows) for key, rows in batch_rows(result, {}).columns.items()}


def _require_alike(new: Steps, known: Steps) -> None:
    if difference := describe_difference(layout_of(new), layout_of(known), "an earlier step"):
        raise InputError(f"The transform's output changed: {difference}. Keep it the same.")
