"""Action heads: all that depends on the kind of action space.

An action has three forms. The environment has its own units and dtype. Losses work on the
*encoded* action, which is an index from 0 or a flat vector in [-1, 1]. A network gives *outputs*,
from which the head chooses or samples an encoded action.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rbtool.data.spaces import Space
from rbtool.errors import InputError

LOG_STD_RANGE = (-5.0, 2.0)
# atanh is infinite at the bounds, where logged actions often lie.
_LARGEST_ACTION = 0.999


class ActionHead(nn.Module, ABC):
    """One kind of action. A `mask` is [B, size] flags of the allowed actions, or None for all."""

    size: int
    """The number of outputs that `choose` takes."""
    distribution_size: int
    """The number of outputs that `sample` and `log_prob` take. They begin with `choose`'s."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.shape = tuple(space.shape or ())
        self.dtype = torch.from_numpy(np.empty(0, space.dtype)).dtype

    def forward(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the environment's form of the actions that a network's outputs choose."""
        return self.decode(self.choose(outputs, mask))

    @abstractmethod
    def encode(self, actions: Tensor) -> Tensor:
        """Convert a batch of the environment's actions to the form that losses work on."""

    @abstractmethod
    def decode(self, encoded: Tensor) -> Tensor:
        """Convert encoded actions to the environment's units, shape and dtype, within bounds."""

    @abstractmethod
    def choose(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the encoded actions of a deterministic policy."""

    @abstractmethod
    def sample(
        self, outputs: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return encoded actions and their log-probabilities, from [..., B, size] normal noise."""

    @abstractmethod
    def log_prob(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the [B] log-probabilities with which `sample` gives these actions."""

    def log_prob_of_draw(self, outputs: Tensor, drawn_from: Tensor, noise: Tensor) -> Tensor:
        """Return `log_prob` of what `sample` drew from other outputs and this noise."""
        return self.log_prob(outputs, self.sample(drawn_from, noise)[0])

    @abstractmethod
    def cloning_loss(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the mean loss whose minimum makes `choose` give these actions."""

    @abstractmethod
    def departure(self, outputs: Tensor, others: Tensor) -> Tensor:
        """Return how unlike two networks' choices are in each row, in `cloning_loss`'s units."""


class DiscreteHead(ActionHead):
    """A choice among `size` actions. The outputs are their scores, which serve as logits too."""

    def __init__(self, space: "spaces.Discrete[Any]") -> None:
        super().__init__(space)
        self.size = self.distribution_size = int(space.n)
        self.start = int(space.start)

    def encode(self, actions: Tensor) -> Tensor:
        return actions.reshape(-1).long() - self.start

    def decode(self, encoded: Tensor) -> Tensor:
        return (encoded + self.start).to(self.dtype)

    def choose(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return _only_allowed(outputs, mask).argmax(dim=-1)

    def sample(
        self, outputs: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        # The largest of the logits plus Gumbel noise is a draw from their softmax.
        gumbel = -torch.special.log_ndtr(noise).neg().log()
        encoded = self.choose(outputs + gumbel, mask)
        return encoded, self.log_prob(outputs.expand_as(noise), encoded, mask)

    def log_prob(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        of_each = _only_allowed(outputs, mask).log_softmax(dim=-1)
        return of_each.gather(-1, encoded.unsqueeze(-1)).squeeze(-1)

    def cloning_loss(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.cross_entropy(_only_allowed(outputs, mask), encoded)

    def departure(self, outputs: Tensor, others: Tensor) -> Tensor:
        own, other = outputs.log_softmax(dim=-1), others.log_softmax(dim=-1)
        return (own.exp() * (own - other)).sum(dim=-1)


class BoxHead(ActionHead):
    """Bounded continuous actions, which are the tanh of the outputs.

    To sample, the outputs are the means and then the log-deviations of a Gaussian before the tanh.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        if not space.is_bounded() or space.low.size == 0:
            raise InputError(
                f"Actions need finite bounds, but the action space is {space}. "
                "Give it a finite low and high."
            )
        self.space = space
        self.size, self.distribution_size = space.low.size, 2 * space.low.size
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        # float32 could round another dtype's bounds outward.
        exact = torch.float32 if self.dtype == torch.float32 else torch.float64
        centre, radius = high / 2 + low / 2, high / 2 - low / 2
        for name, values in {"low": low, "high": high, "centre": centre, "radius": radius}.items():
            self.register_buffer(name, torch.tensor(values, dtype=exact), persistent=False)

    def encode(self, actions: Tensor) -> Tensor:
        unit = (actions.reshape(-1, self.size) - self.centre) / self.radius
        return unit.where(self.radius > 0, 0.0).clamp(-1, 1).float()

    def decode(self, encoded: Tensor) -> Tensor:
        actions = (self.centre + self.radius * encoded).clamp(self.low, self.high)
        if not self.dtype.is_floating_point:
            actions = actions.round()
        return actions.to(self.dtype).reshape(-1, *self.shape)

    def choose(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return outputs.tanh()

    def sample(
        self, outputs: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        mean, log_std = _gaussian(outputs)
        before_tanh = torch.addcmul(mean, log_std.exp(), noise)
        return before_tanh.tanh(), _squashed_log_density(before_tanh, noise, log_std)

    def log_prob(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        mean, log_std = _gaussian(outputs)
        before_tanh = encoded.clamp(-_LARGEST_ACTION, _LARGEST_ACTION).atanh()
        return _squashed_log_density(before_tanh, (before_tanh - mean) / log_std.exp(), log_std)

    def log_prob_of_draw(self, outputs: Tensor, drawn_from: Tensor, noise: Tensor) -> Tensor:
        # An action at a bound no longer shows where it was before the tanh.
        (mean, log_std), (old_mean, old_log_std) = _gaussian(outputs), _gaussian(drawn_from)
        before_tanh = torch.addcmul(old_mean, old_log_std.exp(), noise)
        return _squashed_log_density(before_tanh, (before_tanh - mean) / log_std.exp(), log_std)

    def cloning_loss(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.mse_loss(self.choose(outputs), encoded)

    def departure(self, outputs: Tensor, others: Tensor) -> Tensor:
        return (self.choose(outputs) - self.choose(others)).square().mean(dim=-1)


def action_head(space: Space) -> ActionHead:
    """Return the head for an action space, or raise if no agent can act in it."""
    if isinstance(space, spaces.Discrete):
        return DiscreteHead(space)
    if isinstance(space, spaces.Box):
        return BoxHead(space)
    raise InputError(
        f"An agent cannot act in a {type(space).__name__} space. Wrap the environment so that its "
        "action space is Discrete or Box."
    )


def _only_allowed(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else scores.where(mask, -torch.inf)


def _gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Split a network's outputs into means and bounded log-deviations."""
    mean, log_std = outputs.chunk(2, dim=-1)
    return mean.contiguous(), log_std.clamp(*LOG_STD_RANGE)


def _squashed_log_density(before_tanh: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """Return the log-density of tanh(x), where x lies `noise` deviations from its mean."""
    # log(1 - tanh(x)^2) = 2 * (log 2 + x - softplus(2x)), which stays finite for large x.
    varying = torch.addcmul(log_std, noise, noise, value=0.5)
    varying = varying.add(before_tanh - functional.softplus(2 * before_tanh), alpha=2)
    constant = noise.shape[-1] * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
    return -constant - varying.sum(dim=-1)
