"""What every sampler does."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from rbtool.buffers.leaves import to_host
from rbtool.buffers.part import Listener
from rbtool.buffers.seeds import draw_seed, rng_from_text, rng_to_text
from rbtool.buffers.storages.base import Storage
from rbtool.data.damage import refuse
from rbtool.data.steps import Array
from rbtool.errors import InputError, require_count


class Mass(NamedTuple):
    """What a storage's possible draws weigh, for sharing a sample out among several storages."""

    total: float
    lowest: float = 1.0
    """The smallest weight above 0."""


class Sampler(Listener):
    """Picks which rows come out. A subclass implements `sample`, drawing from `self.rng`."""

    role = "sampler"
    needs_episodes: ClassVar[bool] = False
    ran_out = False
    """Whether the last sample ended a pass. Iterating over the buffer stops there."""
    _progress: ClassVar[tuple[str, ...]] = ()
    """The attributes that a draw moves on, by assigning to them."""

    @abstractmethod
    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        """The slots to read, and values of the same shape that go into the sample, by key."""

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(draw_seed())

    def set_seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def state_dict(self) -> dict[str, Any]:
        return {"rng": rng_to_text(self.rng)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "rng" in state_dict:
            rng_from_text(self.rng, state_dict["rng"])

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back the draws made from now on, but no write or update."""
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
            require_count("batch_size", batch_size)
        length = storage.ring.length
        if not length:
            raise nothing_to_sample()
        return length


def nothing_to_sample() -> InputError:
    return InputError("The buffer is empty. Write to it before sampling.")


def flat_numbers(value: Any, kinds: str, name: str) -> Array:
    """An array in a sampler's saved state, whose dtype must be of one of these NumPy kinds."""
    array = to_host(value) if isinstance(value, Tensor | np.ndarray) else None
    if array is None or array.ndim != 1 or array.dtype.kind not in kinds:
        refuse(f"the sampler's {name}", value, "a flat array of its numbers")
    return array
