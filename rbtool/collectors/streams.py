"""A rollout's random streams, which depend on the seed and the environment's number alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

_ENV, ACTIONS, NOISE, ALLOWED = range(4)
"""What a stream is for."""
_ENV_SEED_BITS = 30
_GOLDEN_SHARE = 0x9E3779B97F4A7C15  # Of 2**64.


@dataclass(frozen=True)
class Streams:
    """So the same environments give the same data, however they are divided among workers."""

    seed: int
    members: range
    """The numbers of this rollout's `num_envs` environments, counted over all workers."""
    places: range
    """The same, counting each member of a vector environment."""
    all_places: int
    first_frame: int = 0
    """Where collecting resumed. With `restarts`, it keeps a stream from being used twice."""
    restarts: int = 0

    def of(self, purpose: int) -> list[np.random.SeedSequence]:
        key = (purpose, self.first_frame, self.restarts)
        return [np.random.SeedSequence(self.seed, spawn_key=(*key, n)) for n in self.members]

    def for_envs(self) -> range:
        """Some simulators take only 31 bits, in which drawn seeds would collide. So they count up.

        Steps of the golden ratio keep the starts of any thousand neighbouring seeds at least
        400,000 apart.
        """
        shift = np.random.SeedSequence([_ENV, self.first_frame]).generate_state(1, np.uint64).item()
        start = (self.seed * _GOLDEN_SHARE + shift) % 2**64 >> (64 - _ENV_SEED_BITS)
        start += self.restarts * self.all_places
        return range(start + self.places.start, start + self.places.stop)

    def global_seed(self) -> int:
        """For the generators that a policy or an environment may draw from unasked."""
        return 2**31 + self.for_envs()[0]


class TorchStream:
    """A policy's own share of torch's global generators, apart from the learner's draws."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            torch.cuda.init()
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generators.append(torch.cuda.default_generators[index])
        self._states = [
            torch.Generator(generator.device).manual_seed(seed).get_state()
            for generator in self._generators
        ]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for number, generator in enumerate(self._generators):
            before = generator.get_state()
            generator.set_state(self._states[number])
            self._states[number] = before
