"""Making one sample of several members' rows."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from rbtool.buffers.items import concatenate_batches
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.samples import annotate
from rbtool.errors import InputError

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
