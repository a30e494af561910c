"""Uniform sampling with replacement."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rbtool.buffers.samplers.base import Mass, Sampler
from rbtool.buffers.storages.base import Storage


class RandomSampler(Sampler):
    """Draws each row with equal probability, with replacement."""

    shareable = True

    def sample(self, storage: Storage, batch_size: int) -> tuple[Tensor, dict[Any, Any]]:
        length = self.begin(storage, batch_size)
        # Half the time of `rng.integers`, with a bias below length / 2**53.
        return torch.from_numpy((self.rng.random(batch_size) * length).astype(np.int64)), {}

    def mass(self, storage: Storage, batch_size: int) -> Mass:
        return Mass(len(storage))
