"""What the slice samplers share: their options, the possible starts, and the cutting."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.storages.base import Storage
from rbtool.data.steps import TRUNCATED, Array, to_dotted_key
from rbtool.errors import InputError, require_count

if TYPE_CHECKING:
    from rbtool.buffers.samplers.slice_starts import SliceStarts
    from rbtool.data.episode_index import EpisodeIndex

DEFAULT_SLICE_LEN = 8


class Slicing:
    def __init__(
        self,
        slice_len: int | None,
        num_slices: int | None,
        traj_key: str | Sequence[str] | None,
        end_key: str | Sequence[str] | None,
        strict_length: bool,
        flatten: bool,
    ) -> None:
        if slice_len is None and num_slices is None:
            slice_len = DEFAULT_SLICE_LEN
        if slice_len is not None and num_slices is not None:
            raise InputError("slice_len and num_slices are both given. Leave one out.")
        if slice_len is None:
            require_count("num_slices", num_slices)
        else:
            require_count("slice_len", slice_len)
        self.slice_len = slice_len and int(slice_len)
        self.num_slices = num_slices and int(num_slices)
        self.traj_key = None if traj_key is None else to_dotted_key("traj_key", traj_key)
        self.end_key = None if end_key is None else to_dotted_key("end_key", end_key)
        self.strict_length, self.flatten = bool(strict_length), bool(flatten)
        self._starts: SliceStarts | None = None

    def options(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_starts"}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_starts": None}

    def shape(self, batch_size: int) -> tuple[int, int]:
        """How many slices make a batch, and how long they are."""
        given = self.slice_len or self.num_slices or 1
        if batch_size % given:
            name = "slice_len" if self.slice_len else "num_slices"
            raise InputError(
                f"batch_size counts steps, so {batch_size} must be a multiple of {name}, {given}."
            )
        return (batch_size // given, given) if self.slice_len else (given, batch_size // given)

    def episodes(self, storage: Storage) -> "EpisodeIndex":
        return storage.episodes.index(self.traj_key, self.end_key)

    def find_starts(self, storage: Storage, length: int) -> bool:
        """Make sure that the starts are known. True if they had to be found anew."""
        episodes, starts = self.episodes(storage), self._starts
        if starts is not None and starts.episodes is episodes and starts.length == length:
            return False
        from rbtool.buffers.samplers.slice_starts import SliceStarts

        self._starts = SliceStarts(episodes, len(storage), length, self.strict_length)
        return True

    def update_starts(self, storage: Storage, written: Array) -> Array | None:
        """The slots whose standing a write may have changed. None if all must be found anew."""
        if self._starts is not None and storage.episodes.was_kept(self._starts.episodes):
            return written if storage.episodes.was_edit else self._starts.update(written)
        self._starts = None
        return None

    def allowed(self, slots: Array | slice) -> Array:
        """1.0 where a slice may start, and else 0.0."""
        assert self._starts is not None
        return self._starts.allowed[slots].astype(np.float64)

    def too_short(self, length: int) -> InputError:
        return InputError(
            f"No episode in the buffer has {length} steps. Write more, ask for shorter slices, "
            "or set strict_length to false."
        )

    def cut(
        self,
        storage: Storage,
        starts: Array,
        length: int,
        per_slice: Mapping[str, Array] | None = None,
    ) -> tuple[Tensor, dict[Any, Any]]:
        """The index and info of slices. Each value in `per_slice` goes to all its slice's steps."""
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


def _option(name: str) -> Any:
    def change(sampler: "SliceOptions", value: Any) -> None:
        options = sampler.slicing.options()
        if name in ("slice_len", "num_slices") and value is not None:
            options |= {"slice_len": None, "num_slices": None}
        sampler.slicing, sampler._tree = Slicing(**options | {name: value}), None

    return property(lambda sampler: getattr(sampler.slicing, name), change)


class SliceOptions:
    """A slice sampler's options as attributes. Setting one takes effect at the next draw."""

    slicing: Slicing
    _tree: Any
    slice_len, num_slices = _option("slice_len"), _option("num_slices")
    traj_key, end_key = _option("traj_key"), _option("end_key")
    strict_length, flatten = _option("strict_length"), _option("flatten")
