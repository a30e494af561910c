"""The tanh-squashed Gaussian over actions in [-1, 1]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

LOG_STD_RANGE = (-5.0, 2.0)
# atanh is infinite at the bounds, where logged actions often lie.
LARGEST_ACTION = 0.999


@dataclass(frozen=True)
class SquashedGaussian:
    """`mean` and `log_std` are [B, dimensions], before the tanh."""

    mean: Tensor
    log_std: Tensor

    @classmethod
    def from_outputs(cls, outputs: Tensor) -> "SquashedGaussian":
        mean, log_std = outputs.chunk(2, dim=-1)
        return cls(mean.contiguous(), log_std.clamp(*LOG_STD_RANGE))

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Reparameterised actions and their log-densities, from [..., B, dimensions] noise."""
        raw = torch.addcmul(self.mean, self.log_std.exp(), noise)
        return raw.tanh(), self._log_density(raw, noise)

    def log_prob(self, actions: Tensor) -> Tensor:
        raw = actions.clamp(-LARGEST_ACTION, LARGEST_ACTION).atanh()
        return self._log_density(raw, (raw - self.mean) / self.log_std.exp())

    def _log_density(self, raw: Tensor, noise: Tensor) -> Tensor:
        # log(1 - tanh(x)^2) = 2 * (log 2 + x - softplus(2x)), which stays finite for large x.
        varying = torch.addcmul(self.log_std, noise, noise, value=0.5)
        varying = varying.add(raw - functional.softplus(2 * raw), alpha=2)
        constant = raw.shape[-1] * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
        return -constant - varying.sum(dim=-1)
