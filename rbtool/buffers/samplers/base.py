"""The base class of samplers, and the default sampler."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.parts import StorageListener
from rbtool.buffers.random_stream import RandomStream
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.tensors import to_host
from rbtool.data.damage import refuse
from rbtool.data.steps import Array
from rbtool.errors import SamplingError
from rbtool.options import Count, check


class Mass(NamedTuple):
    """The weight of all that a sampler could draw, by which a sample is shared among shards."""

    total: float
    lowest: float = 1.0
    """The smallest weight above 0."""


class Sampler(RandomStream, StorageListener):
    """Picks which rows come out. A subclass implements `sample`, drawing from `self.rng`."""

    role = "sampler"
    storage: Storage | None
    needs_episodes: ClassVar[bool] = False
    """Whether it draws consecutive steps, and so needs a writer that keeps episodes whole."""
    ran_out = False
    """Whether the last sample ended a pass. Iterating over the buffer stops there."""
    _progress: ClassVar[tuple[str, ...]] = ()
    """The attributes that a draw assigns to, which `bookmark` therefore restores."""

    @abstractmethod
    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        """Return the slots to read, as int64 [batch_size], and a dict of fields for the sample.

        Call `begin` first, and draw only slots below the length that it returns. Slots are not
        in order of age, which `storage.ring` knows. Each field has one value for each slot.
        """

    def copy_attributes(self) -> dict[str, Any]:
        self.detach()
        return super().copy_attributes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._keep_state()

    def bookmark(self) -> Callable[[], None]:
        """Return a function that takes back the draws made from now on, but no write or update."""
        rng, random_state = self.rng, self.rng.bit_generator.state
        progress = {name: getattr(self, name) for name in self._progress}

        def rewind() -> None:
            rng.bit_generator.state = random_state
            vars(self).update(progress)

        return rewind

    def begin(self, storage: Storage, batch_size: int) -> int:
        """Check that there is something to draw from `storage`, and return its length."""
        if storage is not self.storage:
            self.register_storage(storage)
        if type(batch_size) is not int or batch_size < 1:
            check("batch_size", batch_size, Count)
        length = storage.ring.length
        if not length:
            raise nothing_to_sample()
        self.follow_torch()
        return length


class RandomSampler(Sampler):
    """Draws each row with equal probability, with replacement."""

    shareable = True

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        length = self.begin(storage, batch_size)
        # This takes half the time of `rng.integers`, and its bias is below length / 2**53.
        return torch.from_numpy((self.rng.random(batch_size) * length).astype(np.int64)), {}

    def mass(self, storage: Storage, batch_size: int) -> Mass:
        return Mass(len(storage))


def nothing_to_sample() -> SamplingError:
    return SamplingError("The buffer is empty. Write to it before sampling.")


def flat_numbers(value: Any, kinds: str, name: str) -> Array:
    """Return an entry of a saved state, which must be a flat array of one of these dtype kinds."""
    array = to_host(value) if isinstance(value, Tensor | np.ndarray) else None
    if array is None or array.ndim != 1 or array.dtype.kind not in kinds:
        refuse(f"the sampler's {name}", value, "a flat array of its numbers")
    return array
