"""What every sampler does."""

import json
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.part import Listener
from rbtool.buffers.storages.base import Storage
from rbtool.errors import InputError, require_count


class Sampler(Listener):
    """Picks which rows come out. A subclass implements `sample`, drawing from `self.rng`."""

    role = "sampler"
    needs_episodes: ClassVar[bool] = False
    ran_out = False
    """Whether the last sample ended a pass. Iterating over the buffer stops there."""

    @abstractmethod
    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        """The slots to read, and values of the same shape that go into the sample, by key."""

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(draw_seed())

    def set_seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def state_dict(self) -> dict[str, Any]:
        # As text, since many JSON readers cannot hold 128-bit integers.
        return {"rng": json.dumps(self.rng.bit_generator.state)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if "rng" in state:
            self.rng.bit_generator.state = json.loads(state["rng"])

    def begin(self, storage: Storage, batch_size: int) -> int:
        """Check that there is something to draw from `storage`, and return its length."""
        if storage is not self.storage:
            self.register_storage(storage)
        if type(batch_size) is not int or batch_size < 1:
            require_count("batch_size", batch_size)
        length = storage.ring.length
        if not length:
            raise InputError("The buffer is empty. Write to it before sampling.")
        return length


def draw_seed() -> int:
    """A seed from torch's generator, so that `torch.manual_seed` governs whatever has none."""
    return int(torch.randint(2**62, (), device="cpu"))
