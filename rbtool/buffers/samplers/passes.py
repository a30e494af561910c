"""Sampling without replacement, in passes over the data."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.samplers.base import Sampler, flat_numbers
from rbtool.buffers.storages.base import Storage
from rbtool.data.steps import Array
from rbtool.errors import InputError


class PassSampler(Sampler):
    """The base of samplers that go through the data in passes.

    A pass covers what the storage held when it began. Later rows wait for the next one.
    """

    exclusive = True
    entry = "slots.pending"
    """The name under which the rest of the pass is saved."""
    _progress: ClassVar[tuple[str, ...]] = ("pending", "ran_out")

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle
        self.pending: Array = np.zeros(0, np.int64)
        """The slots that this pass has yet to give, in order."""

    @abstractmethod
    def candidates(self, storage: Storage, batch_size: int) -> Array:
        """Return the slots that a pass would cover if it began now, oldest first."""

    def line_up(self, storage: Storage, slots: Array, batch_size: int, began: int) -> Array:
        """Take over a shard's part of a remote pass, and return which slots can still be drawn.

        Args:
            began: How many rows had been appended when that pass began.
        """
        usable = slots < len(storage)
        self.pending = slots[usable]
        return usable

    def needs_new_pass(self, count: int) -> bool:
        """Return whether too little of the pass is left for a batch of `count`."""
        return len(self.pending) < (count if self.drop_last else 1)

    def start_pass(self, slots: Array, count: int) -> None:
        if self.drop_last and count > len(slots):
            unit = "episodes" if self.needs_episodes else "rows"
            raise InputError(
                f"A batch takes {count:,} {unit} and there are {len(slots):,}, so drop_last would "
                "drop them all. Lower the batch size, or set drop_last to false."
            )
        self.pending = self.rng.permutation(slots) if self.shuffle else slots

    def take(self, count: int) -> Array:
        """Remove up to `count` slots from the pass, and return them."""
        taken, self.pending = self.pending[:count].copy(), self.pending[count:]
        # The buffer reads these slots unchecked. Seen as unsigned, a negative one is too high.
        if self.storage is not None and (taken.view(np.uint64) >= self.storage.ring.length).any():
            self.on_reset()
            raise InputError(
                "The loaded pass covers rows that this storage lacks, and has been dropped. "
                "Load the storage that it was saved with."
            )
        return taken

    def end_batch(self, count: int) -> None:
        """End the pass if no further batch of `count` can come from it."""
        self.ran_out = self.needs_new_pass(count)
        if self.ran_out:
            self.pending = np.zeros(0, np.int64)

    def on_reset(self) -> None:
        self.pending, self.ran_out = np.zeros(0, np.int64), False

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {self.entry: torch.tensor(self.pending)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        pending = flat_numbers(state_dict.get(self.entry, np.zeros(0, np.int64)), "iu", self.entry)
        super().load_state_dict(state_dict)
        self.pending = pending.astype(np.int64)


class SamplerWithoutReplacement(PassSampler):
    """Draws each row once in a pass. Iterating over the buffer ends with the pass.

    Args:
        drop_last: Leave out a pass's last batch if it is short.
        shuffle: With False, rows come oldest first.
    """

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        self.begin(storage, batch_size)
        if self.needs_new_pass(batch_size):
            self.start_pass(self.candidates(storage, batch_size), batch_size)
        slots = self.take(batch_size)
        self.end_batch(batch_size)
        return torch.from_numpy(slots), {}

    def candidates(self, storage: Storage, batch_size: int) -> Array:
        return storage.ring.slots_by_age()
