"""Sampling from several replay buffers at once."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rbtool.buffers.ensemble_parts import (
    SamplerEnsemble,
    StorageEnsemble,
    WriterEnsemble,
    one_each,
    pick_members,
)
from rbtool.buffers.items import concatenate_batches, stack_items
from rbtool.buffers.leaves import to_host
from rbtool.buffers.prefetching import Draw
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.samples import annotate, priority_update
from rbtool.buffers.sampling import Function, Sampling
from rbtool.buffers.saving import dump_parts, open_saved, restore_saved, saved_parts
from rbtool.data import values
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import to_key
from rbtool.errors import InputError, require_count

# What the rows of a uniform member get, beside those of a prioritized one.
_UNPRIORITIZED = {"priority_weight": 1.0, "write_id": -1}


class ReplayBufferEnsemble(Sampling):
    """Draws members, and then rows from each: a sample has shape [members drawn, rows each].

    Under "index", a sample carries `buffer_ids` and each row's own `index`. Write to a member,
    as in `ensemble[0].extend(rows)`.

    Args:
        rbs: The members. Or give their parts as `storages`, `samplers`, `writers` and
            `collate_fns`, of which only the first is needed.
        p, num_buffer_sampled, sample_from_all: As for `SamplerEnsemble`.
        batch_size: The rows in a sample, over all members.
        transform: Runs on the whole sample, after each member's own transforms.
        collate_fn: Makes a batch of the list of the members' batches, in place of stacking.
        seed: Seeds the choice of members, and the members that are built from parts.
    """

    def __init__(
        self,
        *rbs: ReplayBuffer,
        storages: Sequence[Any] | StorageEnsemble | None = None,
        samplers: Sequence[Any] | SamplerEnsemble | None = None,
        writers: Sequence[Any] | WriterEnsemble | None = None,
        collate_fns: Sequence[Function | None] | None = None,
        p: Sequence[float] | None = None,
        num_buffer_sampled: int | None = None,
        sample_from_all: bool = False,
        batch_size: int | None = None,
        transform: Function | Sequence[Function] | None = None,
        collate_fn: Function | None = None,
        prefetch: int | None = None,
        pin_memory: bool = False,
        priority_key: str | Sequence[str] = "td_error",
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, transform, prefetch, pin_memory)
        self.collate_fn, self.priority_key = collate_fn, to_key("priority_key", priority_key)
        choice = {
            "p": p,
            "num_buffer_sampled": num_buffer_sampled,
            "sample_from_all": sample_from_all,
        }
        if isinstance(samplers, SamplerEnsemble):
            given = {name: v for name, v in choice.items() if v is not None and v is not False}
            choice = samplers.options() | given
        if seed is not None:
            require_count("seed", seed, minimum=0)
        parts = (storages, samplers, writers, collate_fns)
        if rbs and any(part is not None for part in parts):
            raise InputError("Give an ensemble its buffers or their parts, not both.")
        self.members = list(rbs) or self._build_members(*parts, batch_size, seed)
        for member in self.members:
            if not isinstance(member, ReplayBuffer):
                raise InputError(f"Each member must be a ReplayBuffer of its own, not {member!r}.")
        self.storage = StorageEnsemble(
            *(member.storage for member in self.members),
            transforms=[member.transform for member in self.members],
        )
        self.writer = WriterEnsemble(*(member.writer for member in self.members))
        self.sampler = SamplerEnsemble(*(member.sampler for member in self.members), **choice)  # type: ignore[arg-type]
        if seed is not None:
            self.sampler.rng = np.random.default_rng(seed)

    def __len__(self) -> int:
        """The rows of all members."""
        return sum(map(len, self.members))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.members))})"

    def __getitem__(self, index: Any) -> Any:
        """A member, an ensemble of some members, or with `[members, rows]` their rows."""
        index, *rows = index if isinstance(index, tuple) else (index,)
        picked = pick_members(index, len(self.members))
        if isinstance(picked, int):
            return self.members[picked][tuple(rows)] if rows else self.members[picked]
        if rows:
            return self.transform(self._stack([self.members[n][tuple(rows)] for n in picked]))
        if picked == list(range(len(self.members))):
            return self
        return ReplayBufferEnsemble(
            *(self.members[position] for position in picked),
            **self.sampler[picked].options() | self._options(),
            transform=self.transform,
            collate_fn=self.collate_fn,
            pin_memory=self.pin_memory,
        )

    def add(self, item: Any) -> None:
        raise InputError("An ensemble cannot tell whose rows these are. Write to ensemble[i].")

    extend = add

    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None:
        """Pass priorities on to the members, for a sample or for the "index" that it carries."""
        if not (isinstance(index, TensorDictBase) and "buffer_ids" in index):
            index, priority, write_id = priority_update(
                index, priority, write_id, self.priority_key
            )
        if not (isinstance(index, TensorDictBase) and "buffer_ids" in index) or priority is None:
            raise InputError("Pass an ensemble's sample, or its 'index' and the priorities.")
        owners, slots, new = (to_host(v) for v in (index["buffer_ids"], index["index"], priority))
        # The steps of a trajectory or a slice stay together.
        owners = owners.reshape(*owners.shape[:2], -1)[..., 0]
        new = np.broadcast_to(new, owners.shape) if new.ndim == 0 else as_numbers(new)
        if new.shape[: owners.ndim] != owners.shape:
            raise InputError(
                f"The priorities have shape {list(new.shape)}, and the index has "
                f"{list(slots.shape)}. Give one for each row."
            )
        if not (np.isfinite(new) & (new >= 0)).all():
            raise InputError("Priorities must be finite and not negative. No member was changed.")
        for owner in np.unique(owners).tolist():
            own = owners == owner
            ids = None if write_id is None else to_host(write_id)[own]
            self.members[owner].update_priority(slots[own], new[own], ids)

    def update_tensordict_priority(self, sample: Any) -> None:
        self.update_priority(sample)

    def empty(self) -> None:
        self._forget_prefetched()
        for member in self.members:
            member.empty()

    def state_dict(self) -> dict[str, Any]:
        own = {role: part.state_dict() for role, part in self._parts().items()}
        return own | {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._require_members(len(state.get("members", ())), "The state")
        self._forget_prefetched()
        for member, member_state in zip(self.members, state["members"], strict=True):
            member.load_state_dict(member_state)
        for role, part in self._parts().items():
            part.load_state_dict(state.get(role, {}))

    def dumps(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Save member i to the subfolder i. Each is crash-safe, and an ordinary saved buffer."""
        for position, member in enumerate(self.members):
            member.dumps(Path(path, str(position)), allow_pickle=allow_pickle)
        options = self._options() | {"members": len(self.members)}
        dump_parts(self._parts(), path, buffer_options=options)

    def loads(
        self,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        saved, options = _open(path)
        self._require_members(options["members"], str(path))
        self._forget_prefetched()
        for position, member in enumerate(self.members):
            member.loads(Path(path, str(position)), types=types, allow_pickle=allow_pickle)
        restore_saved(self._parts(), saved)

    @staticmethod
    def load(
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        **options: Any,
    ) -> "ReplayBufferEnsemble":
        """Open a save with the options it had, except for those given in `options`."""
        saved, recorded = _open(path)
        members = [
            ReplayBuffer.load(Path(path, str(position)), types=types, allow_pickle=allow_pickle)
            for position in range(recorded.pop("members"))
        ]
        choice = saved_parts(saved)["ensemble"]["options"]
        ensemble = ReplayBufferEnsemble(*members, **recorded | choice | options)
        seeded = ensemble.sampler.state_dict()
        restore_saved(ensemble._parts(), saved)
        if options.get("seed") is not None:
            ensemble.sampler.load_state_dict(seeded)
        return ensemble

    def _build_members(
        self,
        storages: Any,
        samplers: Any,
        writers: Any,
        collate_fns: Any,
        batch_size: int | None,
        seed: int | None,
    ) -> list[ReplayBuffer]:
        if not storages:
            raise InputError("An ensemble needs at least one buffer, or a list of storages.")
        count = len(storages)
        columns: dict[str, list[Any]] = {
            "storage": list(storages),
            "sampler": one_each("samplers", samplers, count),
            "writer": one_each("writers", writers, count),
            "collate_fn": one_each("collate_fns", collate_fns, count),
            "transform": getattr(storages, "transforms", [None] * count),
            "seed": [None] * count
            if seed is None
            else np.random.SeedSequence(seed).generate_state(count).tolist(),
        }
        return [
            ReplayBuffer(
                **{name: column[n] for name, column in columns.items()},
                batch_size=batch_size,
                priority_key=self.priority_key,
            )
            for n in range(count)
        ]

    def draw(self, batch_size: int) -> Draw:
        require_count("batch_size", batch_size)
        owners = self.sampler.choose()
        if batch_size % len(owners):
            raise InputError(
                f"batch_size must be a multiple of the {len(owners)} members drawn, "
                f"not {batch_size}."
            )
        batches, infos = zip(
            *(self._from_member(n, batch_size // len(owners)) for n in owners), strict=True
        )
        if any("priority_weight" in info for info in infos):
            for batch, info in zip(batches, infos, strict=True):
                shape = info["index"].shape
                absent = {
                    k: torch.full(shape, v) for k, v in _UNPRIORITIZED.items() if k not in info
                }
                info |= absent
                annotate(batch, absent)
        shared = [key for key in infos[0] if all(key in info for info in infos)]
        if len({info["index"].shape for info in infos}) > 1:
            raise InputError(
                "The members' samplers give batches of different shapes. Make them alike."
            )
        info = {key: torch.stack([one[key] for one in infos]) for key in shared}
        ids = torch.tensor(owners).reshape(-1, *(1,) * (info["index"].ndim - 1))
        ids = ids.expand_as(info["index"]).clone()
        info["index"] = TensorDict({"buffer_ids": ids, "index": info["index"]}, ids.shape)
        for batch, row in zip(batches, info["index"].unbind(0), strict=True):
            if isinstance(batch, TensorDictBase):
                batch.pop("index", None)
                annotate(batch, {("index", name): value for name, value in row.items()})
        return Draw(self._stack(list(batches)), info, ends_pass=False)

    def _from_member(self, position: int, rows: int) -> tuple[Any, dict[Any, Any]]:
        """Exactly `rows` rows, where a sampler without replacement may run into its next pass."""
        member, parts = self.members[position], []
        if not len(member):
            raise InputError(f"Member {position} is empty. Write to it, or give it a p of 0.")
        while rows > 0:
            batch, info = member.sample(rows, return_info=True)
            parts.append((batch, {key: torch.as_tensor(value) for key, value in info.items()}))
            rows -= (
                parts[-1][1]["index"].numel() if getattr(member.sampler, "ran_out", False) else rows
            )
        if len(parts) == 1:
            return parts[0]
        batches, infos = zip(*parts, strict=True)
        return concatenate_batches(batches), {k: torch.cat([i[k] for i in infos]) for k in infos[0]}

    def _stack(self, batches: list[Any]) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(batches)
        stacked = stack_items(batches, (len(batches),))
        if isinstance(stacked, TensorDictBase) and "time" in batches[0].names:
            stacked.names = [None, *batches[0].names]
        return stacked

    def _resets(self) -> object:
        return [storage.resets for storage in self.storage]

    def _options(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "priority_key": self.priority_key}

    def _parts(self) -> dict[str, Any]:
        return {"ensemble": self.sampler} | (
            {"transform": self.transform} if len(self.transform) else {}
        )

    def _require_members(self, count: int, source: str) -> None:
        if count != len(self.members):
            raise InputError(
                f"{source} has {count} members, and this ensemble has {len(self.members)}."
            )


def _open(path: str | os.PathLike[str]) -> tuple[Any, dict[str, Any]]:
    saved = open_saved(path, allow_pickle=False)
    if "ensemble" not in saved_parts(saved):
        raise InputError(f"{saved.path} holds a single buffer. Open it with ReplayBuffer.load.")
    return saved, values.from_json(saved.manifest.buffer["options"])
