"""An ensemble: several replay buffers that are sampled as one.

`ensemble_parts` has the sequences that stand for its storage, writer and sampler, and `saving` has
the layout of its folder.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rbtool.buffers.base import BatchSource, Draw, Rewind, load_method
from rbtool.buffers.ensemble_parts import (
    SamplerEnsemble,
    StorageEnsemble,
    WriterEnsemble,
    merge_choices,
    one_each,
    pick_members,
)
from rbtool.buffers.registry import construct
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.rows import concatenate_batches, stack_items
from rbtool.buffers.samplers.prioritized import read_update
from rbtool.buffers.samples import annotate
from rbtool.buffers.saving import (
    dump_ensemble,
    open_ensemble,
    restore_saved,
    saved_options,
    saved_parts,
    warn_of_missing_code,
)
from rbtool.buffers.snapshots import all_or_nothing
from rbtool.buffers.tensors import to_host
from rbtool.containers import child
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import Array, to_dotted_key
from rbtool.errors import InputError, SamplingError
from rbtool.options import Count, CountOrZero, FunctionOrNone, check
from rbtool.transforms.base import without_learning
from rbtool.transforms.compose import Chains, Function

_UNPRIORITIZED = {"priority_weight": 1.0, "write_id": -1}
"""What a uniform member's rows get when they are sampled with a prioritized member's."""


class ReplayBufferEnsemble(BatchSource):
    """Draws members, and then rows from each: a sample has shape [members drawn, rows each].

    Under "index", a sample carries `buffer_ids` and each row's own `index`. Write to a member,
    as in `ensemble[0].extend(rows)`.

    Args:
        rbs: The members. Or give their parts as `storages`, `samplers`, `writers` and
            `collate_fns`, of which only the first is needed.
        p, num_buffer_sampled, sample_from_all: How members are chosen; see `SamplerEnsemble`.
        batch_size: The rows in a sample, over all members.
        transform: Runs on the whole sample, after each member's own transforms.
        collate_fn: Makes a batch of the list of the members' batches, in place of stacking.
        priority_key: Where a sample holds its new priorities. The default is each member's key.
        seed: Seeds the choice of members, and the members that have no seed of their own.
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
        priority_key: str | Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(batch_size, transform, prefetch, pin_memory)
        key = None if priority_key is None else to_dotted_key("priority_key", priority_key)
        self.collate_fn, self.priority_key = check("collate_fn", collate_fn, FunctionOrNone), key
        choice = {
            "p": p,
            "num_buffer_sampled": num_buffer_sampled,
            "sample_from_all": sample_from_all,
        }
        if isinstance(samplers, SamplerEnsemble):
            choice = merge_choices(samplers.options(), choice)
        parts = (storages, samplers, writers, collate_fns)
        if rbs and any(part is not None for part in parts):
            raise InputError("Give an ensemble its buffers or their parts, not both.")
        self.members = list(rbs) or _build_members(
            *parts, batch_size=batch_size, priority_key=key or "td_error"
        )
        for member in self.members:
            if not isinstance(member, ReplayBuffer):
                raise InputError(f"Each member must be a ReplayBuffer of its own, not {member!r}.")
        self.storage = StorageEnsemble(
            *(member.storage for member in self.members),
            transforms=[member.transform for member in self.members],
        )
        self.writer = WriterEnsemble(*(member.writer for member in self.members))
        self.sampler = SamplerEnsemble(*(member.sampler for member in self.members), **choice)  # type: ignore[arg-type]
        self.sampler.require_stackable()
        if seed is not None:
            self._seed(seed, everyone=False)

    def __len__(self) -> int:
        """Return how many rows all members hold together."""
        return sum(map(len, self.members))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.members))})"

    def __getitem__(self, index: Any) -> Any:
        """Return a member, an ensemble of some members, or for `[members, rows]` their rows."""
        index, *rows = index if isinstance(index, tuple) else (index,)
        picked = pick_members(index, len(self.members))
        if isinstance(picked, int):
            return self.members[picked][tuple(rows)] if rows else self.members[picked]
        if rows:
            with without_learning():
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

    def add(self, data: Any) -> None:
        raise InputError("An ensemble cannot tell whose rows these are. Write to ensemble[i].")

    extend = add

    # Sampling

    def draw(self, batch_size: int) -> Draw:
        if type(batch_size) is not int or batch_size < 1:
            batch_size = check("batch_size", batch_size, Count)
        owners = self.sampler.choose()
        if batch_size % len(owners):
            raise SamplingError(
                f"batch_size must be a multiple of the {len(owners)} members drawn, "
                f"not {batch_size}."
            )
        rows = batch_size // len(owners)
        batches, infos = zip(
            *(_sample_member(self.members[n], n, rows) for n in owners), strict=True
        )
        info = _join_infos(batches, infos, owners)
        return Draw(self._stack(list(batches)), info, ends_pass=False)

    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None:
        """Pass priorities on to the members, for a sample or for the "index" that it carries.

        All priorities are checked before any member changes.
        """
        if not self.is_prioritized:
            return
        origin = index if _is_index(index) else child(index, "index")
        if not _is_index(origin) or (origin is index and priority is None):
            raise InputError("Pass an ensemble's sample, or its 'index' and the priorities.")
        owners, slots = to_host(origin["buffer_ids"]), to_host(origin["index"])
        # The steps of a trajectory or a slice stay together.
        owners = owners.reshape(*owners.shape[:2], -1)[..., 0]
        updates = []
        for position, member in enumerate(self.members):
            own = owners == position
            if not (member.is_prioritized and own.any()):
                continue
            new, ids = priority, write_id
            if origin is not index:
                key = self.priority_key or member.priority_key
                _, new, ids = read_update(index, priority, write_id, key)
            new = _priority_for_each_row(to_host(new), own.shape, slots.shape)[own]
            if not (np.isfinite(new) & (new >= 0)).all():
                raise InputError(
                    "Priorities must be finite and not negative. No member was changed."
                )
            updates.append((member, slots[own], new, None if ids is None else to_host(ids)[own]))
        for member, *update in updates:
            member.update_priority(*update)

    @property
    def is_prioritized(self) -> bool:
        """Whether priority updates have any effect."""
        return any(member.is_prioritized for member in self.members)

    def insert_transform(self, index: int, transform: Function, *, invert: bool = False) -> Self:
        if invert:
            raise InputError(
                "Nothing is written through an ensemble, so invert would never run. "
                "Add the transform to ensemble[i]."
            )
        return super().insert_transform(index, transform)

    def set_seed(self, seed: int) -> None:
        """Seed the choice of members, and every member."""
        with self.paused():
            self._seed(seed, everyone=True)

    def empty(self) -> None:
        with self.paused():
            for member in self.members:
                member.empty()
            self.transform.forget()

    @property
    def resets(self) -> object:
        return [storage.resets for storage in self.storage]

    def bookmark(self) -> Rewind:
        rng, random_state, rewinds = self.sampler.rng, self.sampler.rng.bit_generator.state, []
        for member in self.members:
            with member.paused():
                rewinds.append(member.bookmark())

        def rewind() -> None:
            rng.bit_generator.state = random_state
            for member, own in zip(self.members, rewinds, strict=True):
                with member.paused():
                    own()

        return rewind

    def _samplers(self) -> list[Any]:
        return [self.sampler, *self.sampler]

    def _seed(self, seed: int, everyone: bool) -> None:
        """Seed the choice of members, and `everyone` or only those without a seed of their own."""
        seed = check("seed", seed, CountOrZero)
        self.sampler.set_seed(seed)
        seeds = np.random.SeedSequence(seed).spawn(1)[0].generate_state(len(self.members))
        for member, own in zip(self.members, seeds.tolist(), strict=True):
            if everyone or not member.has_own_seed:
                member.set_seed(own)
                member.has_own_seed = False

    def _stack(self, batches: list[Any]) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(batches)
        stacked = stack_items(batches, (len(batches),))
        if isinstance(stacked, TensorDictBase) and "time" in batches[0].names:
            stacked.names = [None, *batches[0].names]
        return stacked

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        with self.paused():
            own = {role: part.state_dict() for role, part in self._parts().items()}
            return own | {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        with self._loading(len(state_dict.get("members", ())), "The state"):
            Chains(self.transform).warn_of_unused(state_dict.get("transform", {}))
            for member, member_state in zip(self.members, state_dict["members"], strict=True):
                member.load_state_dict(member_state)
            for role, part in self._parts().items():
                part.load_state_dict(state_dict.get(role, {}))

    def dumps(self, path: str | os.PathLike[str], *, allow_pickle: bool = False) -> None:
        """Save to a folder. A save that fails or is killed leaves the previous one whole."""
        with self.paused():
            dump_ensemble(
                path, self.members, self._parts(), self._options(), self._code_names(), allow_pickle
            )

    save = dump = dumps

    def loads(
        self,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
    ) -> None:
        """Replace every member's rows and state with a save's, or if that fails, none."""
        (saved, members), types = open_ensemble(path, allow_pickle), list(types)
        with self._loading(len(members), str(path)):
            for member, own in zip(self.members, members, strict=True):
                member.load_saved(own, types)
            self._warn_of_unused(saved_parts(saved))
            restore_saved(self._parts(), saved)

    @load_method
    def load(
        cls: Any,
        path: str | os.PathLike[str],
        *,
        types: Iterable[type] = (),
        allow_pickle: bool = False,
        members: Sequence[Mapping[str, Any] | None] | None = None,
        **options: Any,
    ) -> "ReplayBufferEnsemble":
        """Open a save with the options it had, except for those given. On an instance, `loads`.

        Args:
            members: For each member, None or the options that `ReplayBuffer.load` would take.
        """
        (saved, saves), types = open_ensemble(path, allow_pickle), list(types)
        buffers = []
        for position, given in enumerate(one_each("members", members, len(saves))):
            warn_of_missing_code(saves[position], given or {}, f" in members[{position}], a dict")
            buffers.append(ReplayBuffer.from_saved(saves[position], types, given or {}))
        warn_of_missing_code(saved, options)
        recorded = saved_options(saved)
        choice = merge_choices(saved_parts(saved)["ensemble"]["options"], options)
        ensemble = construct(cls, ReplayBufferEnsemble, *buffers, **recorded | choice | options)
        restore_saved(ensemble._parts(), saved)
        if options.get("seed") is not None:
            ensemble.set_seed(options["seed"])
        return ensemble

    def _options(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "priority_key": self.priority_key}

    def _parts(self) -> dict[str, Any]:
        return {"ensemble": self.sampler} | self._transform_part()

    @contextmanager
    def _loading(self, count: int, source: str) -> Iterator[None]:
        """Put all members back as they were if the load of `count` members in this block fails."""
        if count != len(self.members):
            raise InputError(
                f"{source} has {count} members, and this ensemble has {len(self.members)}."
            )
        with ExitStack() as stack:
            for one in (self, *self.members):
                stack.enter_context(one.paused())
            for parts in (self._parts(), *(member.parts for member in self.members)):
                stack.enter_context(all_or_nothing(parts))
            metadata = [member.metadata for member in self.members]
            try:
                yield
            except BaseException:
                for member, own in zip(self.members, metadata, strict=True):
                    member.metadata = own
                raise


def _build_members(
    storages: Any, samplers: Any, writers: Any, collate_fns: Any, **options: Any
) -> list[ReplayBuffer]:
    """Return a buffer for each storage, with the sampler and writer at the same position."""
    if not storages:
        raise InputError("An ensemble needs at least one buffer, or a list of storages.")
    count = len(storages)
    columns: dict[str, list[Any]] = {
        "storage": list(storages),
        "sampler": one_each("samplers", samplers, count),
        "writer": one_each("writers", writers, count),
        "collate_fn": one_each("collate_fns", collate_fns, count),
        "transform": getattr(storages, "transforms", [None] * count),
    }
    return [
        ReplayBuffer(**{name: column[n] for name, column in columns.items()}, **options)
        for n in range(count)
    ]


def _sample_member(member: ReplayBuffer, position: int, rows: int) -> tuple[Any, dict[Any, Any]]:
    """Return exactly `rows` rows and their info, running on into the next pass if one ends."""
    parts = []
    if not len(member):
        raise SamplingError(f"Member {position} is empty. Write to it, or give it a p of 0.")
    while rows > 0:
        batch, info = member.sample(rows, return_info=True)
        info = {key: torch.as_tensor(value) for key, value in info.items()}
        parts.append((batch, info))
        if not getattr(member.sampler, "ran_out", False):
            break
        rows -= info["index"].numel()
    if len(parts) == 1:
        return parts[0]
    batches, infos = zip(*parts, strict=True)
    return concatenate_batches(batches), {k: torch.cat([i[k] for i in infos]) for k in infos[0]}


def _join_infos(
    batches: Sequence[Any], infos: Sequence[dict[Any, Any]], owners: list[int]
) -> dict[Any, Any]:
    """Stack the members' infos, and record in each batch which member it came from."""
    if any("priority_weight" in info for info in infos):
        for batch, info in zip(batches, infos, strict=True):
            shape = info["index"].shape
            absent = {k: torch.full(shape, v) for k, v in _UNPRIORITIZED.items() if k not in info}
            info |= absent
            annotate(batch, absent)
    if len({info["index"].shape for info in infos}) > 1:
        raise InputError("The members' samplers give batches of different shapes. Make them alike.")
    shared = [key for key in infos[0] if all(key in info for info in infos)]
    joined: dict[Any, Any] = {key: torch.stack([info[key] for info in infos]) for key in shared}

    slots = joined["index"]
    ids = torch.tensor(owners).reshape(-1, *(1,) * (slots.ndim - 1)).expand_as(slots).clone()
    joined["index"] = TensorDict({"buffer_ids": ids, "index": slots}, ids.shape)
    for batch, origin in zip(batches, joined["index"].unbind(0), strict=True):
        if isinstance(batch, TensorDictBase):
            batch.pop("index", None)
            annotate(batch, {("index", name): value for name, value in origin.items()})
    return joined


def _is_index(value: Any) -> bool:
    """Return whether this is what an ensemble's sample holds under "index"."""
    return isinstance(value, TensorDictBase) and "buffer_ids" in value


def _priority_for_each_row(
    priorities: Array, rows: tuple[int, ...], index: tuple[int, ...]
) -> Array:
    if priorities.ndim == 0:
        return np.broadcast_to(priorities, rows)
    if priorities.shape[: len(rows)] != rows:
        raise InputError(
            f"The priorities have shape {list(priorities.shape)}, and the index has "
            f"{list(index)}. Give one for each row."
        )
    return as_numbers(priorities)
