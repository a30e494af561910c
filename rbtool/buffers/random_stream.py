"""A sampler's random numbers, which follow torch's generator unless they were given a seed.

An unseeded stream takes a new seed from torch for each sample, so `torch.manual_seed` repeats one.
A save must also know the next samples, and so must a thread that draws ahead. Either one therefore
detaches the stream, which then runs on by itself until torch is seeded again.
"""

import json
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from rbtool.buffers.tensors import draw_seed
from rbtool.data.damage import decoding

PREFETCH_THREAD = "rbtool-prefetch"
"""The name of the threads that draw ahead. They never touch torch's generator."""
_ANY_STATE = np.random.PCG64(0).state
_SEED = np.zeros((), np.int64)
with torch.inference_mode(False):
    _SEED_TENSOR = torch.from_numpy(_SEED)
    """Torch draws each sample's seed into this. A new tensor would add half to a sample's time."""


class RandomStream:
    """Gives a sampler its `rng`, and the saving of that."""

    follows_torch = True
    """Whether it has no seed of its own. Assigning to `rng` gives it one."""
    _rng: np.random.Generator | None = None
    _detached_under: int | None = None
    """The seed that torch had when the stream was detached."""

    @property
    def rng(self) -> np.random.Generator:
        if self._rng is None:
            self._rng = np.random.default_rng(draw_seed())
        return self._rng

    @rng.setter
    def rng(self, rng: np.random.Generator) -> None:
        self._rng, self.follows_torch = rng, False

    def set_seed(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def drop_seed(self) -> None:
        """Follow torch's generator from the next sample on."""
        self.follows_torch, self._detached_under = True, None

    def is_due_for_seed(self) -> bool:
        """Return whether the next sample must take its seed from torch."""
        if not self.follows_torch or threading.current_thread().name.startswith(PREFETCH_THREAD):
            return False
        return self._detached_under != torch.initial_seed() or _was_just_seeded()

    def follow_torch(self) -> None:
        """Take a seed from torch if one is due. This comes before each sample."""
        if self.follows_torch and self.is_due_for_seed():
            self.reseed()

    def reseed(self) -> None:
        """Start again from a seed of torch's. Setting the state is faster than a new generator."""
        _SEED_TENSOR.random_()
        state = _ANY_STATE | {"state": _ANY_STATE["state"] | {"state": _SEED.item()}}
        self._rng = self._rng or np.random.default_rng(0)
        self._rng.bit_generator.state, self._detached_under = state, None

    def detach(self) -> None:
        """Run on from the present state, until torch is seeded again."""
        if self.follows_torch and _was_just_seeded():
            self.follow_torch()
        self._keep_state()

    def _keep_state(self) -> None:
        """Detach a stream whose state was just loaded, whatever torch's own may be."""
        if self.follows_torch:
            if _was_just_seeded():
                draw_seed()  # Otherwise this seeding could not be told from the next.
            self._detached_under = torch.initial_seed()

    def state_dict(self) -> dict[str, Any]:
        self.detach()
        # It is text, since many JSON readers cannot hold 128-bit integers.
        state = {"rng": json.dumps(self.rng.bit_generator.state)}
        return state | ({"follows_torch": True} if self.follows_torch else {})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if "rng" in state_dict:
            self.follows_torch &= state_dict.get("follows_torch") is True
            self._keep_state()
            with decoding("the sampler's random state"):
                self.rng.bit_generator.state = json.loads(state_dict["rng"])


def _was_just_seeded() -> bool:
    """Return whether nothing has drawn from torch's generator since it was seeded."""
    return torch.equal(torch.get_rng_state(), _state_after(torch.initial_seed()))


@lru_cache(maxsize=1)
def _state_after(seed: int) -> torch.Tensor:
    return torch.Generator().manual_seed(seed).get_state()
