"""Sampling from several replay buffers at once."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import numpy as np
from tensordict import TensorDictBase

from rbtool.buffers.ensemble_parts import (
    SamplerEnsemble,
    StorageEnsemble,
    WriterEnsemble,
    merged_choice,
    one_each,
    pick_members,
)
from rbtool.buffers.ensemble_priorities import update_members
from rbtool.buffers.ensemble_samples import draw_from
from rbtool.buffers.ensemble_saving import dump_ensemble, open_ensemble
from rbtool.buffers.items import stack_items
from rbtool.buffers.loading import Load, construct, warn_of_missing_code
from rbtool.buffers.prefetching import Draw, Rewind
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.sampling import Sampling
from rbtool.buffers.saving import restore_saved, saved_options, saved_parts
from rbtool.buffers.snapshots import all_or_nothing
from rbtool.data.steps import to_dotted_key
from rbtool.errors import InputError, require_count
from rbtool.transforms.base import without_learning
from rbtool.transforms.compose import Chains, Function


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
        priority_key: Where a sample holds its new priorities; by default each member's own key.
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
        self.collate_fn, self.priority_key = collate_fn, key
        choice = {
            "p": p,
            "num_buffer_sampled": num_buffer_sampled,
            "sample_from_all": sample_from_all,
        }
        if isinstance(samplers, SamplerEnsemble):
            choice = merged_choice(samplers.options(), choice)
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

    def update_priority(self, index: Any, priority: Any = None, write_id: Any = None) -> None:
        """Pass priorities on to the members, for a sample or for the "index" that it carries."""
        update_members(self.members, index, priority, write_id, self.priority_key)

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
        with self._paused():
            self._seed(seed, everyone=True)

    def empty(self) -> None:
        with self._paused():
            for member in self.members:
                member.empty()
            self.transform.forget()

    def state_dict(self) -> dict[str, Any]:
        with self._paused():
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
        with self._paused():
            dump_ensemble(
                path, self.members, self._parts(), self._options(), self._code(), allow_pickle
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
                member._warn_of_unused(saved_parts(own))
                member._load_saved(own, types)
            self._warn_of_unused(saved_parts(saved))
            restore_saved(self._parts(), saved)

    @Load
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
            buffers.append(ReplayBuffer._from_saved(saves[position], types, given or {}))
        warn_of_missing_code(saved, options)
        recorded = saved_options(saved)
        choice = merged_choice(saved_parts(saved)["ensemble"]["options"], options)
        ensemble = construct(cls, ReplayBufferEnsemble, *buffers, **recorded | choice | options)
        restore_saved(ensemble._parts(), saved)
        if options.get("seed") is not None:
            ensemble.set_seed(options["seed"])
        return ensemble

    def draw(self, batch_size: int) -> Draw:
        require_count("batch_size", batch_size)
        owners = self.sampler.choose()
        if batch_size % len(owners):
            raise InputError(
                f"batch_size must be a multiple of the {len(owners)} members drawn, "
                f"not {batch_size}."
            )
        batches, info = draw_from(self.members, owners, batch_size // len(owners))
        return Draw(self._stack(batches), info, ends_pass=False)

    def _stack(self, batches: list[Any]) -> Any:
        if self.collate_fn is not None:
            return self.collate_fn(batches)
        stacked = stack_items(batches, (len(batches),))
        if isinstance(stacked, TensorDictBase) and "time" in batches[0].names:
            stacked.names = [None, *batches[0].names]
        return stacked

    def _resets(self) -> object:
        return [storage.resets for storage in self.storage]

    def _bookmark(self) -> Rewind:
        rng, random_state, rewinds = self.sampler.rng, self.sampler.rng.bit_generator.state, []
        for member in self.members:
            with member._paused():
                rewinds.append(member._bookmark())

        def rewind() -> None:
            rng.bit_generator.state = random_state
            for member, own in zip(self.members, rewinds, strict=True):
                with member._paused():
                    own()

        return rewind

    def _seed(self, seed: int, everyone: bool) -> None:
        require_count("seed", seed, minimum=0)
        self.sampler.rng = np.random.default_rng(seed)
        seeds = np.random.SeedSequence(seed).spawn(1)[0].generate_state(len(self.members))
        for member, own in zip(self.members, seeds.tolist(), strict=True):
            if everyone or not member._has_own_seed:
                member.set_seed(own)
                member._has_own_seed = False

    def _options(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "priority_key": self.priority_key}

    def _parts(self) -> dict[str, Any]:
        return {"ensemble": self.sampler} | self._transform_part()

    @contextmanager
    def _loading(self, count: int, source: str) -> Iterator[None]:
        """Should a load of `count` members fail, all are put back as they were."""
        if count != len(self.members):
            raise InputError(
                f"{source} has {count} members, and this ensemble has {len(self.members)}."
            )
        with ExitStack() as stack:
            for one in (self, *self.members):
                stack.enter_context(one._paused())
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
