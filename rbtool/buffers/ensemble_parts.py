"""An ensemble's storage, writer and sampler, each of which is a sequence of its members' own."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

import numpy as np

from rbtool.buffers.random_stream import RandomStream
from rbtool.buffers.samplers.base import Sampler
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.tensors import draw_seed, to_host
from rbtool.buffers.writers.base import Writer
from rbtool.errors import InputError
from rbtool.options import Count, PositiveOrZero, check, checked
from rbtool.transforms.compose import Function

Member = TypeVar("Member")


class _MemberSequence(Generic[Member]):
    """Indexing this by an integer gives a member, and by anything else a shorter sequence."""

    def __init__(self, *members: Member) -> None:
        if not members:
            raise InputError(f"A {type(self).__name__} needs at least one member.")
        self.members = list(members)

    def __len__(self) -> int:
        return len(self.members)

    def __iter__(self) -> Iterator[Member]:
        return iter(self.members)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise IndexError(f"A {type(self).__name__} has no rows to index, only members.")
        picked = pick_members(index, len(self))
        if isinstance(picked, int):
            return self.members[picked]
        return self if picked == list(range(len(self))) else self._subset(picked)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.members))})"

    def _subset(self, picked: list[int]) -> Self:
        return type(self)(*(self.members[position] for position in picked))


class WriterEnsemble(_MemberSequence[Writer]):
    """The members' writers."""


class StorageEnsemble(_MemberSequence[Storage]):
    """The members' storages. `[members, rows]` gives a list with each member's rows.

    Args:
        transforms: For each storage, None or what to run on the rows that are sampled from it.
    """

    def __init__(
        self, *storages: Storage, transforms: Sequence[Function | None] | None = None
    ) -> None:
        super().__init__(*storages)
        self.transforms = one_each("transforms", transforms, len(storages))

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, tuple):
            return super().__getitem__(index)
        chosen = self[index[0]]
        if isinstance(chosen, StorageEnsemble):
            return [storage[index[1:]] for storage in chosen]
        return chosen[index[1:]]

    def _subset(self, picked: list[int]) -> Self:
        transforms = [self.transforms[position] for position in picked]
        return type(self)(*(self.members[position] for position in picked), transforms=transforms)


class SamplerEnsemble(_MemberSequence[Sampler], RandomStream):
    """The members' samplers, and the choice of which members a sample comes from.

    Args:
        p: Each member's weight. By default all are equal.
        num_buffer_sampled: How many members to draw, with replacement. The default is the
            number of members.
        sample_from_all: Take from each member once, in order, instead of drawing.
    """

    @checked
    def __init__(
        self,
        *samplers: Sampler,
        p: Sequence[float] | None = None,
        num_buffer_sampled: Count | None = None,
        sample_from_all: bool = False,
    ) -> None:
        super().__init__(*samplers)
        if sample_from_all and (p is not None or num_buffer_sampled is not None):
            raise InputError(
                "sample_from_all draws nothing, so leave out p and num_buffer_sampled."
            )
        self.p: list[float] | None = None
        if p is not None:
            self.p = check("p", one_each("p", to_host(p).tolist(), len(self)), list[PositiveOrZero])
            if not any(self.p):
                raise InputError("p must give some member a weight above 0.")
        self.num_buffer_sampled, self.sample_from_all = num_buffer_sampled, sample_from_all
        self._rng = np.random.default_rng(draw_seed())

    def choose(self) -> list[int]:
        """Return the positions of the members that the next sample comes from."""
        if self.sample_from_all:
            return list(range(len(self)))
        self.follow_torch()
        p = None if self.p is None else np.divide(self.p, sum(self.p))
        return self.rng.choice(len(self), self.num_buffer_sampled or len(self), p=p).tolist()

    def require_stackable(self) -> None:
        """Refuse a sampler whose batches vary in length, where several make one sample."""
        for position, sampler in enumerate(self):
            pads = getattr(sampler, "min_length", None) or not getattr(sampler, "strict_length", 1)
            if (
                pads
                and getattr(sampler, "flatten", False)
                and (self.num_buffer_sampled or len(self)) > 1
            ):
                raise InputError(
                    f"Member {position} has flatten=True and strict_length=False or a min_length, "
                    "so its batches vary in length and cannot be stacked. Use flatten=False, which "
                    "pads them."
                )

    def options(self) -> dict[str, Any]:
        names = ("p", "num_buffer_sampled", "sample_from_all")
        return {name: getattr(self, name) for name in names}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({"rng": None, **state_dict})  # One without it is damaged.

    def __getstate__(self) -> dict[str, Any]:
        self.detach()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._keep_state()

    def _subset(self, picked: list[int]) -> Self:
        p = self.p and [self.p[position] for position in picked]
        options: dict[str, Any] = self.options() | {"p": p}
        return type(self)(*(self.members[position] for position in picked), **options)


def pick_members(index: Any, count: int) -> int | list[int]:
    """Return the position that an integer means, or the list of those that another index does."""
    positions = np.arange(count)
    if isinstance(index, slice) or index is Ellipsis:
        return positions[index].tolist()
    chosen = to_host(index)
    if chosen.dtype.kind not in "iub" or chosen.ndim > 1:
        raise IndexError(
            f"Members are picked by an integer, a slice or a flat list, not {index!r}."
        )
    if chosen.dtype.kind != "b" and not ((-count <= chosen) & (chosen < count)).all():
        raise IndexError(f"Member {index} is out of range: the ensemble has {count}.")
    return positions[chosen].tolist()


def merge_choices(earlier: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `SamplerEnsemble`'s options: those given, and the earlier ones that still fit."""
    given = {name: given[name] for name in earlier if given.get(name) is not None}
    if given.pop("sample_from_all", False):
        return given | {"sample_from_all": True}
    return {**earlier, "sample_from_all": False, **given} if given else dict(earlier)


def one_each(name: str, values: Sequence[Any] | None, count: int) -> list[Any]:
    """Return a list with one value for each member, which is None if none were given."""
    if values is None:
        return [None] * count
    if not hasattr(values, "__len__") or len(values) != count:
        raise InputError(f"{name} must have one entry for each of the {count} members.")
    return list(values)
