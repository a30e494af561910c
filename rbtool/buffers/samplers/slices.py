"""Samplers that draw slices, which are consecutive steps of one episode.

The three samplers differ only in how they choose where a slice starts. `Slicing`, at the end, has
what they share: the options, the possible starts, and the cutting of slices from there.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.rows import Reduction, Rows
from rbtool.buffers.samplers.base import Mass, Sampler
from rbtool.buffers.samplers.passes import PassSampler
from rbtool.buffers.samplers.prioritized import PrioritizedSampler
from rbtool.buffers.storages.base import Storage
from rbtool.data.damage import SavedCountOrZero, expect
from rbtool.data.limits import capacity_for
from rbtool.data.steps import TRUNCATED, Array, to_dotted_key
from rbtool.errors import InputError, SamplingError
from rbtool.options import Count, checked

if TYPE_CHECKING:
    from rbtool.buffers.kernels import SliceStarts, SumTree
    from rbtool.data.episode_index import EpisodeIndex

KeyName: TypeAlias = str | Sequence[str] | None
DEFAULT_SLICE_LEN = 8


def _option(name: str) -> Any:
    """Return a property that reads and sets one option of a sampler's `Slicing`."""

    def change(sampler: "_SliceAttributes", value: Any) -> None:
        options = sampler.slicing.options()
        if name in ("slice_len", "num_slices") and value is not None:
            options |= {"slice_len": None, "num_slices": None}
        sampler.slicing, sampler._tree = Slicing(**options | {name: value}), None

    return property(lambda sampler: getattr(sampler.slicing, name), change)


class _SliceAttributes:
    """Offers a slice sampler's options as attributes. A change applies from the next draw."""

    slicing: "Slicing"
    _tree: Any
    slice_len, num_slices = _option("slice_len"), _option("num_slices")
    traj_key, end_key = _option("traj_key"), _option("end_key")
    strict_length, flatten = _option("strict_length"), _option("flatten")
    min_length = _option("min_length")


class SliceSampler(_SliceAttributes, Sampler):
    """Draws slices with replacement, every possible slice with equal probability.

    A sample has shape [slices, slice_len] and a `mask`. `batch_size` counts steps. A slice's last
    step is marked truncated, in the sample alone.

    Args:
        slice_len: The steps in a slice. Give this or `num_slices`; with neither it is 8.
        num_slices: The slices in a sample.
        traj_key: The episode id; by default `collector.traj_ids`, `traj_ids` or `episode`.
            Where the rows have no id, end flags alone divide them.
        end_key: The end flag; by default `next.done`, `next.terminated` or `next.truncated`.
        strict_length: With False, an episode shorter than a slice is drawn whole, and padded
            with its last step, where `mask` is false.
        flatten: Give flat samples without padding, as TorchRL does.
        min_length: Let a slice start so near its episode's end that it has only this many steps,
            and pad the rest. With 1, a slice may start at any step.
    """

    needs_episodes = True
    _derived = ("_tree",)

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: KeyName = None,
        end_key: KeyName = None,
        strict_length: bool = True,
        flatten: bool = False,
        min_length: int | None = None,
    ) -> None:
        self.slicing = Slicing(
            slice_len, num_slices, traj_key, end_key, strict_length, flatten, min_length
        )
        self._tree: SumTree | None = None

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        count, length = self.slicing.shape(batch_size)
        tree = self._starts_tree(storage, length)
        if not tree.total:
            raise self.slicing.too_short(length)
        starts, _ = tree.draw(self.rng.random(count))
        return self.slicing.cut(storage, starts, length)

    def mass(self, storage: Storage, batch_size: int) -> Mass:
        return Mass(self._starts_tree(storage, self.slicing.shape(batch_size)[1]).total)

    def on_write(self, slots: Array, rows: Rows) -> None:
        assert self.storage is not None
        changed = self.slicing.update_starts(self.storage, slots)
        if changed is None or self._tree is None or self._tree.capacity < len(self.storage):
            self._tree = None
        else:
            self._tree.set(changed, self.slicing.allowed(changed))

    def options(self) -> dict[str, Any]:
        return self.slicing.options()

    def _starts_tree(self, storage: Storage, length: int) -> "SumTree":
        """Return a tree in which each possible start has the weight 1."""
        if self.slicing.find_starts(storage, length) or self._tree is None:
            from rbtool.buffers.kernels import SumTree

            weights = self.slicing.allowed(slice(len(storage)))
            self._tree = SumTree(weights, capacity_for(len(storage), storage.max_size))
        return self._tree


class SliceSamplerWithoutReplacement(_SliceAttributes, PassSampler):
    """Draws one slice, at a random place, from each episode in a pass.

    It takes the arguments of `SliceSampler` and of `SamplerWithoutReplacement`.
    """

    needs_episodes = True
    entry = "slots.pending_episodes"
    _progress = (*PassSampler._progress, "_pass_began")

    def __init__(
        self,
        *,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: KeyName = None,
        end_key: KeyName = None,
        strict_length: bool = True,
        flatten: bool = False,
        min_length: int | None = None,
        drop_last: bool = False,
        shuffle: bool = True,
    ) -> None:
        super().__init__(drop_last, shuffle)
        self.slicing = Slicing(
            slice_len, num_slices, traj_key, end_key, strict_length, flatten, min_length
        )
        self._pass_began = 0  # How many rows had been appended when the pass began.

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        count, length = self.slicing.shape(batch_size)
        starts = self._next_starts(storage, count, length)
        if len(starts) < (count if self.drop_last else 1):
            self._begin_pass(storage, batch_size)
            starts = self._next_starts(storage, count, length)
        self.end_batch(count)
        return self.slicing.cut(storage, starts, length)

    def options(self) -> dict[str, Any]:
        return super().options() | self.slicing.options()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"pass_began": self._pass_began}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        expect(state_dict.get("pass_began", 0), SavedCountOrZero, "sampler.pass_began")
        super().load_state_dict(state_dict)
        self._pass_began = state_dict.get("pass_began", 0)

    def candidates(self, storage: Storage, batch_size: int) -> Array:
        """Return each episode's newest row, which stands for it since it is overwritten last."""
        episodes = self.slicing.episodes(storage)
        newest = episodes.last_rows(len(storage))
        if self.slicing.strict_length:
            fewest = self.slicing.fewest_steps(self.slicing.shape(batch_size)[1])
            newest = newest[episodes.count_back(newest, fewest) == fewest]
        return newest[np.argsort(storage.ring.numbers(newest))]

    def line_up(self, storage: Storage, slots: Array, batch_size: int, began: int) -> Array:
        usable = (slots < len(storage)) & (storage.ring.numbers(slots) < began)
        if self.slicing.strict_length:
            episodes = self.slicing.episodes(storage)
            fewest = self.slicing.fewest_steps(self.slicing.shape(batch_size)[1])
            _, rows = episodes.random_starts(slots[usable], fewest, np.zeros(usable.sum()))
            usable[np.flatnonzero(usable)[rows < fewest]] = False
        self.pending, self._pass_began = slots[usable], began
        return usable

    def _begin_pass(self, storage: Storage, batch_size: int) -> None:
        count, length = self.slicing.shape(batch_size)
        if not len(newest := self.candidates(storage, batch_size)):
            raise self.slicing.too_short(length)
        self.start_pass(newest, count)
        self._pass_began = storage.ring.appended

    def _next_starts(self, storage: Storage, count: int, length: int) -> Array:
        """Return a start in each of the next episodes, but those that writes have cut short."""
        episodes, starts = self.slicing.episodes(storage), np.zeros(0, np.int64)
        fewest = self.slicing.fewest_steps(length)
        while len(starts) < count and len(slots := self.take(count - len(starts))):
            slots = slots[storage.ring.numbers(slots) < self._pass_began]
            found, rows = episodes.random_starts(slots, fewest, self.rng.random(len(slots)))
            if self.slicing.strict_length:
                found = found[rows >= fewest]
            starts = np.append(starts, found)
        return starts


class PrioritizedSliceSampler(_SliceAttributes, PrioritizedSampler):
    """Draws slices by the priority of their first step, whose weight all their steps carry.

    It takes the arguments of `PrioritizedSampler` and of `SliceSampler`.
    """

    needs_episodes = True

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        *,
        eps: float = 1e-8,
        reduction: Reduction = "max",
        beta_end: float | None = None,
        beta_steps: int | None = None,
        slice_len: int | None = None,
        num_slices: int | None = None,
        traj_key: KeyName = None,
        end_key: KeyName = None,
        strict_length: bool = True,
        flatten: bool = False,
        min_length: int | None = None,
    ) -> None:
        super().__init__(
            max_capacity,
            alpha,
            beta,
            eps=eps,
            reduction=reduction,
            beta_end=beta_end,
            beta_steps=beta_steps,
        )
        self.slicing = Slicing(
            slice_len, num_slices, traj_key, end_key, strict_length, flatten, min_length
        )

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        count, length = self.slicing.shape(batch_size)
        if self.slicing.find_starts(storage, length):
            self._tree = None
        if not (self._tree and self._tree.total) and not self.slicing.allowed(slice(None)).any():
            raise self.slicing.too_short(length)
        starts, weights = self._draw(count)
        index, info = self.slicing.cut(storage, starts, length, {"priority_weight": weights})
        ids = storage.ring.write_ids(index.numpy())
        if "mask" in info:
            ids[~info["mask"].numpy()] = -1  # So that an update leaves the padding out.
        return index, info | {"write_id": torch.from_numpy(ids)}

    def mass(self, storage: Storage, batch_size: int) -> Mass:
        if self.slicing.find_starts(storage, self.slicing.shape(batch_size)[1]):
            self._tree = None
        return super().mass(storage, batch_size)

    def on_write(self, slots: Array, rows: Rows) -> None:
        changed = self.slicing.update_starts(self._registered_storage(), slots)
        if changed is None:
            self._tree = None
        super().on_write(slots, rows)
        if self._tree is not None and changed is not None:
            self._tree.set(changed, self._weights(changed, self._slot_priorities()[changed]))

    def options(self) -> dict[str, Any]:
        return super().options() | self.slicing.options()

    def _weights(self, slots: Array, priorities: Array) -> Array:
        return super()._weights(slots, priorities) * self.slicing.allowed(slots)


class Slicing:
    """A slice sampler's options, and the rows at which they let a slice start."""

    @checked
    def __init__(
        self,
        slice_len: Count | None,
        num_slices: Count | None,
        traj_key: KeyName,
        end_key: KeyName,
        strict_length: bool,
        flatten: bool,
        min_length: Count | None,
    ) -> None:
        if slice_len and num_slices:
            raise InputError("slice_len and num_slices are both given. Leave one out.")
        self.slice_len = None if num_slices else slice_len or DEFAULT_SLICE_LEN
        self.num_slices = num_slices
        self.traj_key = None if traj_key is None else to_dotted_key("traj_key", traj_key)
        self.end_key = None if end_key is None else to_dotted_key("end_key", end_key)
        self.strict_length, self.flatten = bool(strict_length), bool(flatten)
        self.min_length = min_length
        self._starts: SliceStarts | None = None

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_starts"}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_starts": None}

    def shape(self, batch_size: int) -> tuple[int, int]:
        """Return how many slices make a batch, and how long they are."""
        given = self.slice_len or self.num_slices or 1
        if batch_size % given:
            name = "slice_len" if self.slice_len else "num_slices"
            raise SamplingError(
                f"batch_size counts steps, so {batch_size} must be a multiple of {name}, {given}."
            )
        length = self.slice_len or batch_size // given
        if self.fewest_steps(length) > length:
            raise InputError(
                f"min_length is {self.min_length}, and a slice has only {length} steps. Lower it."
            )
        return batch_size // length, length

    def fewest_steps(self, length: int) -> int:
        """Return how many steps an episode must have from the start of a slice of `length` on."""
        return self.min_length or length

    def episodes(self, storage: Storage) -> "EpisodeIndex":
        return storage.episodes.index(self.traj_key, self.end_key)

    def find_starts(self, storage: Storage, length: int) -> bool:
        """Make sure that the starts are known, and return whether they had to be found anew."""
        episodes, starts = self.episodes(storage), self._starts
        fewest = self.fewest_steps(length)
        if starts is not None and starts.episodes is episodes and starts.length == fewest:
            return False
        from rbtool.buffers.kernels import SliceStarts

        self._starts = SliceStarts(episodes, len(storage), fewest, self.strict_length)
        return True

    def update_starts(self, storage: Storage, written: Array) -> Array | None:
        """Follow a write, and return the slots that it affects, or None if it affects them all."""
        if self._starts is not None and storage.episodes.was_kept(self._starts.episodes):
            return written if storage.episodes.was_in_place else self._starts.update(written)
        self._starts = None
        return None

    def allowed(self, slots: Array | slice) -> Array:
        """Return 1.0 for each slot at which a slice may start, and 0.0 for the others."""
        assert self._starts is not None
        return self._starts.allowed[slots].astype(np.float64)

    def too_short(self, length: int) -> SamplingError:
        return SamplingError(
            f"No episode in the buffer has {self.fewest_steps(length)} steps. Write more, ask for "
            "shorter slices, or set strict_length to false."
        )

    def cut(
        self,
        storage: Storage,
        starts: Array,
        length: int,
        per_slice: Mapping[str, Array] | None = None,
    ) -> tuple[Tensor, dict[Any, Any]]:
        """Return the slots and info of slices. A value in `per_slice` goes to all of its steps."""
        slots, lengths = self.episodes(storage).forward(starts, length)
        steps_left = lengths[:, None] - np.arange(1, length + 1)
        mask = steps_left >= 0
        info: dict[Any, Array] = {TRUNCATED: (steps_left <= 0)[..., None]}
        for name, values in (per_slice or {}).items():
            info[name] = values[:, None].repeat(length, 1)
        if self.flatten:
            slots, info = slots[mask], {key: values[mask] for key, values in info.items()}
        else:
            info["mask"] = mask
        return torch.from_numpy(slots), {key: torch.from_numpy(v) for key, v in info.items()}
