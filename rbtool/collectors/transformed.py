"""Environments whose resets and steps gain info fields, pass a transform, and keep a history."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from rbtool.buffers.altered import changed_roots
from rbtool.buffers.rows import batch_rows, describe_difference, layout_of
from rbtool.buffers.tensors import CPU, to_host
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.history import History
from rbtool.data.spaces import Space
from rbtool.data.steps import (
    ACTION,
    OBSERVATION,
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
    fields_under,
    outcome_fields,
    take_rows,
)
from rbtool.envs.base import (
    Environments,
    Info,
    ResetError,
    Seeds,
    StepResult,
    empty_leaves,
    leaves_of,
    value_of,
)
from rbtool.envs.infos import InfoReader
from rbtool.errors import InputError
from rbtool.transforms.compose import Compose

HISTORY = "_history"
"""The key of the stacked observations. It is private, so each one is still stored only once."""
LAST_ACTIONS = "_last_actions"
HAS_LAST_ACTIONS = "_has_last_actions"
"""The keys of the stacked actions, and of the flags for those that their episodes have."""
LAST_REWARD = "_last_reward"

_OUTCOMES: list[Key] = [("reward",), ("terminated",), ("truncated",), ("done",)]


class Past(NamedTuple):
    """The stacks that a policy needs beside the newest observation."""

    observations: History | None
    actions: History | None
    has_reward: bool = False
    """Whether it also needs the last reward, as the environment gave it."""

    @classmethod
    def needed_by(cls, policy: Any) -> Self:
        if hasattr(policy, "act_after"):  # It is an `rbtool.Policy`.
            signature = policy.signature
            return cls(signature.history, signature.past_actions, signature.recall.last_reward)
        frames = getattr(policy, "frame_stack", None)
        return cls(History(frames) if frames else None, None)


class TransformedEnvs:
    """`Environments` that give all of a step's fields, by key, in place of an observation.

    As in TorchRL, the fields to act on are called the root. Inside this class, fields are one flat
    batch of environments, even of one.

    Args:
        past: The stacks to keep, of the transformed observations and of the recorded actions.
        device: Where the transform gets its tensors.
    """

    def __init__(
        self,
        envs: Environments,
        transform: Compose,
        info_reader: InfoReader | None,
        past: Past,
        device: torch.device,
    ) -> None:
        self._envs, self._transform, self._device = envs, transform, device
        self._info_reader, self._past = info_reader, past
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.batch_shape, self.idles_after_end = envs.batch_shape, envs.idles_after_end
        self._last_step: Steps = {}
        self.altered: set[Key] = {ACTION} if transform.has_inverse else set()
        """Which of observations and actions the transform has changed so far."""

    def reset(self, seeds: Seeds | None) -> Any:
        self._idle = np.zeros(math.prod(self.batch_shape), bool)
        raw = self._reset_fields(self._envs.reset(seeds), ~self._idle)
        self._root = self._on_reset(raw)
        self._note_changes(raw, self._root)
        return self._shaped(self._root)

    def step(self, action: Any) -> StepResult:
        actions = self._flat_fields(ACTION, self.action_space, action)
        if self._transform.has_inverse:
            inverted = self._shaped(self._run(self._transform.inv, actions))
            action = value_of(self.action_space, {key[1:]: v for key, v in inverted.items()})
        failure = None
        try:
            successor, reward, terminated, truncated, upcoming = self._envs.step(action)
        except ResetError as error:
            successor, reward, terminated, truncated, upcoming = error.result
            failure = error.cause
        outcome = outcome_fields(
            np.array(reward, np.float32), np.array(terminated, bool), np.array(truncated, bool)
        )
        raw = self._flat_fields(OBSERVATION, self.observation_space, successor)
        raw |= {key[1:]: rows for key, rows in outcome.items()}
        had_ended = raw["done",][:, 0].copy()

        fields = self._on_step(self._root | actions, raw)
        reward, terminated, truncated, done = (fields.pop(key).reshape(-1) for key in _OUTCOMES)
        # A transform may end an episode, but cannot undo an end. Any other end is a truncation.
        terminated = terminated.astype(bool) & ~self._idle
        other_end = (done.astype(bool) | had_ended) & ~terminated
        truncated = (truncated.astype(bool) | other_end) & ~self._idle
        if failure is None:
            try:
                self._restart_ended(fields, upcoming, terminated | truncated, had_ended)
            except BaseException as error:
                failure = error
        root = self._root if failure is None else {key: fields[key] for key in self._root}
        flags = [rows.reshape(self.batch_shape) for rows in (reward, terminated, truncated)]
        result: Any = self._shaped(fields), *flags, self._shaped(root)
        if failure is not None:
            raise ResetError(failure, result)
        return result

    def reset_where(self, mask: Array) -> Any:
        upcoming = self._envs.reset_where(mask)
        if self.idles_after_end:
            self._idle = self._idle | mask
        else:
            self._advance_root(self._root, upcoming, mask)
        return self._shaped(self._root)

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        return self._envs.infos()

    def close(self) -> None:
        self._envs.close()

    def _reset_fields(self, observations: Any, chosen: Array) -> Steps:
        """Return the raw fields with which the chosen environments start an episode."""
        raw = self._flat_fields(OBSERVATION, self.observation_space, observations)
        raw = take_rows(raw, chosen)
        if self._info_reader is None:
            return raw
        infos = self.infos()[1]
        return raw | self._info_reader.at_reset([infos[n] for n in np.flatnonzero(chosen).tolist()])

    def _on_reset(self, raw: Steps) -> Steps:
        root = self._run(self._transform.on_reset, raw)
        if history := self._past.observations:
            root = root | {key: history.start(rows) for key, rows in _frames(root).items()}
        if history := self._past.actions:
            shape = count_rows(raw), history.length
            stacks = {
                (LAST_ACTIONS, *key): np.zeros_like(rows)
                for key, rows in empty_leaves(self.action_space, shape).items()
            }
            root = root | stacks | {(HAS_LAST_ACTIONS,): np.zeros(shape, bool)}
        if self._past.has_reward:
            root = root | {(LAST_REWARD,): np.zeros((count_rows(raw), 1), np.float32)}
        return root

    def _on_step(self, root: Steps, raw: Steps) -> Steps:
        """Transform a step. An environment that is idle in it is kept from the transform."""
        active = np.flatnonzero(~self._idle)
        if not len(active):
            return {**self._last_step}
        some_idle = len(active) < len(self._idle)
        if some_idle:
            root, raw = take_rows(root, active), take_rows(raw, active)
        if self._info_reader is not None:
            infos = self.infos()[0]
            raw |= self._info_reader.at_step([infos[n] for n in active.tolist()])
        fields = self._run(self._transform.on_step, root, raw)
        self._note_changes(raw, fields)
        if history := self._past.observations:
            for key, newest in _frames(fields).items():
                fields[key] = history.push(root[key], newest)
        if history := self._past.actions:
            taken = {(LAST_ACTIONS, *key): rows for key, rows in fields_under(root, ACTION).items()}
            for key, newest in (taken | {(HAS_LAST_ACTIONS,): np.ones(len(active), bool)}).items():
                fields[key] = history.push(root[key], newest)
        if self._past.has_reward:
            fields[LAST_REWARD,] = raw["reward",].copy()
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
        if len(self._transform) and OBSERVATION not in self.altered:
            self.altered |= changed_roots(raw, transformed.get)

    def _restart_ended(self, fields: Steps, upcoming: Any, ended: Array, had_ended: Array) -> None:
        if (cut_short := ended & ~had_ended).any():
            upcoming = self._envs.reset_where(cut_short)
        restarting = ended
        if self.idles_after_end:  # Those that idled in this step restart, and the ended ones idle.
            restarting, self._idle = self._idle, ended
        self._advance_root(fields, upcoming, restarting)

    def _advance_root(self, fields: Steps, upcoming: Any, restarting: Array) -> None:
        """Make these fields the root, but for the environments that start a new episode."""
        self._root = {key: fields[key].copy() for key in self._root}
        if restarting.any():
            fresh = self._on_reset(self._reset_fields(upcoming, restarting))
            require_alike(fresh, self._root, "transform")
            for key, rows in self._root.items():
                rows[restarting] = fresh[key]

    def _run(self, method: Callable[..., Any], *arguments: Steps) -> Steps:
        """Call one of the transform's methods, on copies since it may work in place."""
        if not len(self._transform):
            return arguments[-1]
        copies = [{key: rows.copy() for key, rows in fields.items()} for fields in arguments]
        batches = [steps_to_tensordict(fields) for fields in copies]
        if self._device != CPU:
            batches = [batch.to(self._device) for batch in batches]
        columns = batch_rows(method(*batches), {}).columns
        return {key: to_host(rows) for key, rows in columns.items()}

    def _flat_fields(self, prefix: Key, space: Space, value: Any) -> Steps:
        leading = len(self.batch_shape)
        leaves = leaves_of(space, value, self.batch_shape)
        return {
            prefix + key: rows.reshape(-1, *rows.shape[leading:]) for key, rows in leaves.items()
        }

    def _shaped(self, fields: Steps) -> Steps:
        return {
            key: rows.reshape(self.batch_shape + rows.shape[1:]) for key, rows in fields.items()
        }


def require_alike(new: Steps, known: Steps, maker: str) -> None:
    """Refuse fields whose keys, shapes or dtypes have changed. `maker` names their source."""
    if difference := describe_difference(layout_of(new), layout_of(known), "an earlier step"):
        raise InputError(f"The {maker}'s output changed: {difference}. Keep it the same.")


def _frames(fields: Steps) -> Steps:
    """Return the observation's leaves, under the keys of their stacks."""
    return {(HISTORY, *key[1:]): rows for key, rows in fields.items() if key[:1] == OBSERVATION}
