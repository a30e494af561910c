"""Taking the priorities of an ensemble's sample back to the members that it came from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tensordict import TensorDictBase

from rbtool.buffers.leaves import to_host
from rbtool.buffers.priority_updates import read_update
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError
from rbtool.transforms.batch import child


def update_members(
    members: Sequence[ReplayBuffer], index: Any, priority: Any, write_id: Any, key: Key | None
) -> None:
    """With no `key`, each member's priorities are under its own. All are checked first."""
    updates = []
    for position, member in enumerate(members):
        if not member.is_prioritized:
            continue
        origin = index if _is_index(index) else child(index, "index")
        if not _is_index(origin) or (origin is index and priority is None):
            raise InputError("Pass an ensemble's sample, or its 'index' and the priorities.")
        owners, slots = to_host(origin["buffer_ids"]), to_host(origin["index"])
        # The steps of a trajectory or a slice stay together.
        own = owners.reshape(*owners.shape[:2], -1)[..., 0] == position
        if not own.any():
            continue
        new, ids = priority, write_id
        if origin is not index:
            _, new, ids = read_update(index, priority, write_id, key or member.priority_key)
        new = _one_for_each(to_host(new), own.shape, slots.shape)[own]
        if not (np.isfinite(new) & (new >= 0)).all():
            raise InputError("Priorities must be finite and not negative. No member was changed.")
        updates.append((member, slots[own], new, None if ids is None else to_host(ids)[own]))
    for member, *update in updates:
        member.update_priority(*update)


def _is_index(value: Any) -> bool:
    return isinstance(value, TensorDictBase) and "buffer_ids" in value


def _one_for_each(priorities: Array, rows: tuple[int, ...], index: tuple[int, ...]) -> Array:
    if priorities.ndim == 0:
        return np.broadcast_to(priorities, rows)
    if priorities.shape[: len(rows)] != rows:
        raise InputError(
            f"The priorities have shape {list(priorities.shape)}, and the index has "
            f"{list(index)}. Give one for each row."
        )
    return as_numbers(priorities)
