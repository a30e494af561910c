"""The replay buffers of a training run, local and remote.

Their samples carry what an agent `needs` from the rest of an episode: the next action, the
return-to-go, or the actions of a history. They also show training their newest rows, and save how
far their samplers have got.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from rbtool.buffers.base import BatchSource, Draw
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.tensors import to_host, to_tensor
from rbtool.data.damage import MalformedError
from rbtool.data.history import History
from rbtool.data.steps import (
    ACTION,
    HAS_NEXT_ACTION,
    HAS_PAST_ACTIONS,
    HORIZON,
    NEXT_ACTION,
    PAST_ACTIONS,
    RETURN_TO_GO,
    STEPS_TO_NEXT,
    Array,
    Key,
    Steps,
    concatenate,
    is_under,
    to_key,
)
from rbtool.distributed.buffer import RemoteReplayBuffer

NEEDS = ("reward", "next_action", "return_to_go", "sequences", "log")
_ROWS_AT_ONCE = 4096


def needs_of(agent: object) -> tuple[str, ...]:
    """Return which of `NEEDS` an agent, or its class, wants to be given."""
    declared = getattr(agent, "needs", ("reward",))
    needs = (declared,) if isinstance(declared, str) else tuple(declared)
    return (*needs, "reward") if "return_to_go" in needs and "reward" not in needs else needs


class _Resumable(BatchSource):
    """Lets a checkpoint hold a buffer's sampler and transforms, without its rows."""

    _is_from_command = True

    def sampling_state(self) -> dict[str, Any]:
        """Return all that decides the next samples, besides the rows."""
        with self.paused():
            return {role: part.state_dict() for role, part in self._sampling_parts().items()}

    def load_sampling_state(self, state: dict[str, Any]) -> None:
        with self.paused():
            for role, part in self._sampling_parts().items():
                if role not in state:
                    raise MalformedError(f"it lacks the sampling state of the {role}")
                part.load_state_dict(state[role])

    def _sampling_parts(self) -> dict[str, Any]:
        parts = {"sampler": self.sampler} | self._transform_part()
        return {role: part for role, part in parts.items() if hasattr(part, "load_state_dict")}


class TrainingBuffer(ReplayBuffer, _Resumable):
    """A replay buffer that adds to its samples what an agent needs.

    Args:
        needs: Some of `NEEDS`.
        return_gamma: The discount of returns-to-go.
        is_growing: Whether a collector is still adding to its episodes.
        past_actions: How many of the actions before each step to add.
        options: Those of `ReplayBuffer`.
    """

    def __init__(
        self,
        *,
        needs: Collection[str],
        return_gamma: float,
        is_growing: bool = False,
        past_actions: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.needs, self._returns = needs, None
        self._past_actions = History(past_actions) if past_actions else None
        if "return_to_go" in needs:
            from rbtool.training.returns import ReturnsToGo

            self._returns = ReturnsToGo(self.storage, return_gamma, is_growing)

    def draw(self, batch_size: int) -> Draw:
        with self.storage.lock:
            draw = super().draw(batch_size)
            if "next_action" in self.needs:
                self._add_next_action(draw.batch, to_host(draw.info["index"]))
            if self._past_actions:
                self._add_past_actions(draw.batch, to_host(draw.info["index"]), self._past_actions)
            if self._returns is not None:
                found = self._returns.at(to_host(draw.info["index"]))
                for key, values in zip((RETURN_TO_GO, HORIZON), found, strict=True):
                    if "mask" in draw.info:  # Padding must not repeat an open episode's -inf.
                        values[~to_host(draw.info["mask"])] = 0
                    draw.batch.set(key, torch.from_numpy(values))
        return draw

    def first_non_finite(self, keys: Sequence[Key], newest: int) -> Key | None:
        """Return the first of these fields that has NaN or infinity in the `newest` rows."""
        storage = self.storage
        for start in range(max(0, len(storage) - newest), len(storage), _ROWS_AT_ONCE):
            slots = storage.ring.slots_by_age(start, start + _ROWS_AT_ONCE)
            for key in keys:
                rows = storage.field(key, slots)
                if rows is not None and rows.dtype.kind == "f" and not np.isfinite(rows).all():
                    return key
        return None

    def newest_rows(self, keys: Sequence[Key], count: int | None) -> Steps:
        """Return those of these fields that the rows have. A `count` of None reads every row.

        With hindsight, the newest rows come again with the goals that they achieved. The rewards
        and the goals then cover what samples will hold, even if no episode has yet succeeded.
        """
        with self.storage.lock:
            slots = self.storage.ring.slots_by_age(max(0, len(self) - (count or len(self))))
            fields = self._fields(keys, slots)
            if not (fields and self._neighbours and self._neighbours.hindsight):
                return fields
            slots = slots[-_ROWS_AT_ONCE:]
            goals = self._neighbours.hindsight.at_own_goals(self.storage, slots)
            again: Any = self._fields(keys, slots)
            goals.write_outcomes(again)
            goals.write_goals(again)
            return concatenate([fields, again])

    def _fields(self, keys: Sequence[Key], slots: Array) -> Steps:
        fields = {key: self.storage.field(key, slots) for key in keys if len(slots)}
        return {key: rows for key, rows in fields.items() if rows is not None}

    def _add_next_action(self, batch: Any, slots: Array) -> None:
        """Add the action taken in `next.observation`, which with n-step returns is further on."""
        spans = _spans(batch, slots)
        window, lengths = self.storage.episodes.index().forward(slots.ravel(), spans.max() + 1)
        following = window[np.arange(slots.size), spans].reshape(slots.shape)
        batch.set(NEXT_ACTION, to_tensor(to_host(self.storage.take(ACTION, following))))
        batch.set(HAS_NEXT_ACTION, torch.from_numpy(lengths > spans).view(*slots.shape, 1))

    def _add_past_actions(self, batch: Any, slots: Array, history: History) -> None:
        """Add the actions that came before `observation`, and those before `next.observation`."""
        episodes, spans = self._episode_index(), _spans(batch, slots)
        window, _ = episodes.forward(slots.ravel(), spans.max())
        ends: dict[Key, Array] = {
            (): slots.ravel(),
            ("next",): window[np.arange(slots.size), spans - 1],
        }
        fields = (to_key("key", name) for name in batch.keys(True, True))
        keys = [key for key in fields if is_under(key, ACTION)]
        for prefix, newest in ends.items():
            found = history.action_rows(episodes.previous, newest, after=bool(prefix))
            rows, is_known = (one.reshape(*slots.shape, -1) for one in found)
            for key in keys:
                taken = to_tensor(to_host(self.storage.take(key, rows)))
                batch.set(prefix + PAST_ACTIONS + key[1:], taken)
            batch.set(prefix + HAS_PAST_ACTIONS, torch.from_numpy(is_known))


def _spans(batch: Any, slots: Array) -> Array:
    """Return how many steps each row of a sample spans."""
    spans = batch.get(STEPS_TO_NEXT, None)
    return np.ones(slots.size, np.int64) if spans is None else to_host(spans).ravel()


class _TrainingShard(TrainingBuffer):
    _checked = 0

    def first_new_non_finite(self, keys: Sequence[Key]) -> Key | None:
        newest, self._checked = self.write_count - self._checked, self.write_count
        return self.first_non_finite(keys, newest)


class RemoteTrainingBuffer(RemoteReplayBuffer, _Resumable):
    """A remote buffer whose shards are `TrainingBuffer`s, as each holds whole episodes."""

    def __init__(
        self,
        *,
        needs: Collection[str],
        return_gamma: float,
        is_growing: bool = False,
        past_actions: int | None = None,
        **options: Any,
    ) -> None:
        self.needs = needs
        self._shard_options: dict[str, Any] = {
            "return_gamma": return_gamma,
            "is_growing": is_growing,
            "past_actions": past_actions,
        }
        super().__init__(**options)

    def first_non_finite(self, keys: Sequence[Key], newest: int) -> Key | None:
        """Ask each shard about its new rows, since only it knows how many it was given."""
        found = self._shards.ask_all("on_buffer", "first_new_non_finite", keys)
        return next(filter(None, found.values()), None)

    def newest_rows(self, keys: Sequence[Key], count: int | None) -> Steps:
        """Return the `count` newest rows of each shard."""
        found = self._shards.ask_all("on_buffer", "newest_rows", keys, count)
        return concatenate([rows for rows in found.values() if rows])

    def _shard_class(self) -> Callable[..., ReplayBuffer]:
        return partial(_TrainingShard, needs=self.needs, **self._shard_options)


AnyTrainingBuffer: TypeAlias = TrainingBuffer | RemoteTrainingBuffer
