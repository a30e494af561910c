"""A simulator whose resets and steps gain info fields, and pass through a transform."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rbtool.buffers.altered import changed_roots
from rbtool.buffers.rows import batch_rows
from rbtool.buffers.tensors import CPU, to_host
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.collectors.fields import require_alike
from rbtool.collectors.infos import InfoReader
from rbtool.data.steps import (
    ACTION,
    OBSERVATION,
    Array,
    Key,
    Steps,
    dotted,
    outcome_fields,
    take_rows,
)
from rbtool.envs.base import Environments, Info, ResetError, Seeds, leaves_of, value_of
from rbtool.errors import InputError
from rbtool.transforms.compose import Compose

_OUTCOMES: list[Key] = [("reward",), ("terminated",), ("truncated",), ("done",)]


class Transformed:
    """In place of an observation it gives all of a step's fields, by key, as `FieldArray` takes.

    Args:
        device: Where the transform gets its tensors.
    """

    def __init__(
        self,
        simulator: Environments,
        transform: Compose,
        info_reader: InfoReader | None,
        device: torch.device,
    ) -> None:
        self.inner, self.transform = simulator, transform
        self._info_reader, self._device = info_reader, device
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space
        self.batch_shape, self.idles_after_end = simulator.batch_shape, simulator.idles_after_end
        self._last_step: Steps = {}
        self.altered: set[Key] = {ACTION} if transform.has_inverse else set()
        """Which of observations and actions the transform has changed so far."""

    def reset(self, seeds: Seeds | None) -> Any:
        self._idle = np.zeros(int(np.prod(self.batch_shape)), bool)
        raw = self._at_reset(self.inner.reset(seeds), ~self._idle)
        self._root = self._run(self.transform.on_reset, raw)
        self._note_changes(raw, self._root)
        return self._shaped(self._root)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        actions = self._fields(ACTION, self.action_space, action)
        if self.transform.has_inverse:
            inverted = self._shaped(self._run(self.transform.inv, actions))
            action = value_of(self.action_space, {key[1:]: v for key, v in inverted.items()})
        failure = None
        try:
            successor, reward, terminated, truncated, upcoming = self.inner.step(action)
        except ResetError as error:
            successor, reward, terminated, truncated, upcoming = error.outcome
            failure = error.cause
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
        flags = [rows.reshape(self.batch_shape) for rows in (reward, terminated, truncated)]
        if failure is None:
            try:
                self._restart_ended(fields, upcoming, terminated | truncated, had_ended)
            except BaseException as error:
                failure = error
        root = self._root if failure is None else {key: fields[key] for key in self._root}
        step: Any = self._shaped(fields), *flags, self._shaped(root)
        if failure is not None:
            raise ResetError(failure, step)
        return step

    def reset_where(self, mask: Array) -> Any:
        upcoming = self.inner.reset_where(mask)
        if self.idles_after_end:
            self._idle = self._idle | mask
        else:
            self._carry_on(self._root, upcoming, mask)
        return self._shaped(self._root)

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        return self.inner.infos()

    def close(self) -> None:
        self.inner.close()

    def _at_reset(self, observations: Any, chosen: Array) -> Steps:
        raw = take_rows(self._fields(OBSERVATION, self.observation_space, observations), chosen)
        if self._info_reader is None:
            return raw
        infos = self.infos()[1]
        return raw | self._info_reader.at_reset([infos[n] for n in np.flatnonzero(chosen).tolist()])

    def _on_step(self, root: Steps, raw: Steps) -> Steps:
        """An environment that only resets in this step is kept from the transform."""
        active = np.flatnonzero(~self._idle)
        if not len(active):
            return {**self._last_step}
        some_idle = len(active) < len(self._idle)
        if some_idle:
            root, raw = take_rows(root, active), take_rows(raw, active)
        if self._info_reader is not None:
            infos = self.infos()[0]
            raw |= self._info_reader.at_step([infos[n] for n in active.tolist()])
        fields = self._run(self.transform.on_step, root, raw)
        self._note_changes(raw, fields)
        if lost := [key for key in (*_OUTCOMES, *self._root) if key not in fields]:
            raise InputError(
                f"The transform's step has no '{dotted(lost[0])}'. It must keep the reward and "
                "the end flags, and give at each step what it gives at a reset."
            )
        if some_idle:  # They get another's row, which the rollout then drops.
            fields = take_rows(fields, np.maximum(np.cumsum(~self._idle) - 1, 0))
        self._last_step = fields
        return {**fields}

    def _note_changes(self, raw: Steps, transformed: Steps) -> None:
        if len(self.transform) and OBSERVATION not in self.altered:
            self.altered |= changed_roots(raw, transformed.get)

    def _restart_ended(self, fields: Steps, upcoming: Any, ended: Array, had_ended: Array) -> None:
        if (cut_short := ended & ~had_ended).any():
            upcoming = self.inner.reset_where(cut_short)
        restarting, self._idle = (
            (self._idle, ended) if self.idles_after_end else (ended, self._idle)
        )
        self._carry_on(fields, upcoming, restarting)

    def _carry_on(self, fields: Steps, upcoming: Any, restarting: Array) -> None:
        self._root = {key: fields[key].copy() for key in self._root}
        if restarting.any():
            fresh = self._run(self.transform.on_reset, self._at_reset(upcoming, restarting))
            require_alike(fresh, self._root, "transform")
            for key, rows in self._root.items():
                rows[restarting] = fresh[key]

    def _run(self, method: Any, *arguments: Steps) -> Steps:
        if not len(self.transform):
            return arguments[-1]
        # On copies, since a function may work in place.
        copies = ({key: rows.copy() for key, rows in fields.items()} for fields in arguments)
        batches = map(steps_to_tensordict, copies)
        if self._device != CPU:
            batches = (batch.to(self._device) for batch in batches)  # type: ignore[assignment]
        columns = batch_rows(method(*batches), {}).columns
        return {key: to_host(rows) for key, rows in columns.items()}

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


def altered_roots(simulator: Environments) -> set[Key]:
    """Which of observations and actions a transform keeps from being the environment's own."""
    return set(getattr(simulator, "altered", ()))
