"""Making one sample of several members' rows, and taking its priorities back to them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rbtool.buffers.items import concatenate_batches
from rbtool.buffers.leaves import to_host
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.samples import annotate, priority_update
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError
from rbtool.transforms.nested import child

# What the rows of a uniform member get, beside those of a prioritized one.
_UNPRIORITIZED = {"priority_weight": 1.0, "write_id": -1}


def draw_from(
    members: Sequence[ReplayBuffer], owners: list[int], rows: int
) -> tuple[list[Any], dict[Any, Any]]:
    """A batch of `rows` rows from each of `owners`, and the info of them all."""
    batches, infos = zip(*(_from_member(members[n], n, rows) for n in owners), strict=True)
    if any("priority_weight" in info for info in infos):
        for batch, info in zip(batches, infos, strict=True):
            shape = info["index"].shape
            absent = {k: torch.full(shape, v) for k, v in _UNPRIORITIZED.items() if k not in info}
            info |= absent
            annotate(batch, absent)
    shared = [key for key in infos[0] if all(key in info for info in infos)]
    if len({info["index"].shape for info in infos}) > 1:
        raise InputError("The members' samplers give batches of different shapes. Make them alike.")
    info = {key: torch.stack([one[key] for one in infos]) for key in shared}
    ids = torch.tensor(owners).reshape(-1, *(1,) * (info["index"].ndim - 1))
    ids = ids.expand_as(info["index"]).clone()
    info["index"] = TensorDict({"buffer_ids": ids, "index": info["index"]}, ids.shape)
    for batch, row in zip(batches, info["index"].unbind(0), strict=True):
        if isinstance(batch, TensorDictBase):
            batch.pop("index", None)
            annotate(batch, {("index", name): value for name, value in row.items()})
    return list(batches), info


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
            _, new, ids = priority_update(index, priority, write_id, key or member.priority_key)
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


def _from_member(member: ReplayBuffer, position: int, rows: int) -> tuple[Any, dict[Any, Any]]:
    """Exactly `rows` rows, where a sampler without replacement may run into its next pass."""
    parts = []
    if not len(member):
        raise InputError(f"Member {position} is empty. Write to it, or give it a p of 0.")
    while rows > 0:
        batch, info = member.sample(rows, return_info=True)
        parts.append((batch, {key: torch.as_tensor(value) for key, value in info.items()}))
        rows -= parts[-1][1]["index"].numel() if getattr(member.sampler, "ran_out", False) else rows
    if len(parts) == 1:
        return parts[0]
    batches, infos = zip(*parts, strict=True)
    return concatenate_batches(batches), {k: torch.cat([i[k] for i in infos]) for k in infos[0]}
