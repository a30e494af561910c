"""An agent's own random stream."""

import numpy as np
import torch
from torch import Tensor

from rbtool.agents.state import Stateful
from rbtool.errors import require_count


class Randomness(Stateful):
    """Draws on one device from seeded generators, so that torch's global state is never used."""

    STATE = ("generator",)

    def __init__(self, seed: int, device: torch.device) -> None:
        require_count("seed", seed, 0)
        weight_seed, noise_seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        self.device = device
        # Weights are drawn on the CPU, so that a seed starts alike on every device.
        self.weight_generator = torch.Generator().manual_seed(weight_seed)
        noise_device = "cpu" if device.type == "meta" else device
        self.generator = torch.Generator(noise_device).manual_seed(noise_seed)

    def initialise(self, weight: Tensor, bias: Tensor) -> None:
        """Fill a layer on the CPU as `nn.Linear` would."""
        bound = weight[0].numel() ** -0.5
        weight.uniform_(-bound, bound, generator=self.weight_generator)
        bias.uniform_(-bound, bound, generator=self.weight_generator)

    def normal(self, *shape: int) -> Tensor:
        return self._empty(shape).normal_(generator=self.generator)

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> Tensor:
        return self._empty(shape).uniform_(low, high, generator=self.generator)

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)
