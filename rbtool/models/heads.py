"""Action heads: all that depends on the kind of action space.

An action is made of *choices*, which each pick one of several options, and of *amounts*, which are
continuous. A Discrete action is one choice, a Box holds only amounts, and all others are *mixed*.

An action has three forms. The environment has its own units and dtype. Losses work on the
*encoded* action, which is an index from 0 for a Discrete, and otherwise a flat vector: each choice
one-hot, and then the amounts in [-1, 1]. A network gives *outputs*, in that same order, from which
the head chooses or samples an encoded action.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from rbtool.data.action_parts import options_of
from rbtool.data.spaces import Space, leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import Key
from rbtool.errors import InputError

_LEAF_KINDS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
ACTION_SPACES: tuple[type, ...] = (*_LEAF_KINDS, spaces.Dict, spaces.Tuple)
"""Every kind of space that has a head."""
LOG_STD_RANGE = (-5.0, 2.0)
# atanh is infinite at the bounds, where logged actions often lie.
_LARGEST_ACTION = 0.999
# Smaller absolute errors count as squares, so that the loss has no kink to bounce in.
_ROUNDING = 0.1


class ActionHead(nn.Module, ABC):
    """One kind of action. A `mask` is [B, size] flags of the allowed actions, or None for all.

    Args:
        options: The number of options in each choice.
        amounts: The number of amounts.
    """

    def __init__(self, options: Sequence[int], amounts: int) -> None:
        super().__init__()
        self.size = sum(options) + amounts
        """The number of outputs that `choose` takes."""
        self.distribution_size = self.size + amounts
        """The number of outputs that `sample` and `log_prob` take. They begin with `choose`'s."""
        self.choices = [slice(*ends) for ends in pairwise(accumulate(options, initial=0))]
        """Where each choice lies among the outputs, and among an action's `features`."""
        self.amounts = slice(sum(options), self.size)
        """Where the amounts lie there."""
        self.amount_count = amounts
        self.keys: list[Key] = [()]
        """The leaf of the space that each of the `parts` belongs to."""
        self.log_volume = sum(map(math.log, options)) + amounts * math.log(2)
        """Minus the log-density of an encoded action that is drawn uniformly."""

    @property
    def parts(self) -> "Sequence[ActionHead]":
        """A head for each choice, and then one for each Box. A plain head is its own only part."""
        return [self]

    def split(self, values: Tensor) -> Sequence[Tensor]:
        """Return each part's piece of [..., size] outputs or features."""
        return [values]

    def forward(self, outputs: Tensor, mask: Tensor | None = None) -> Any:
        """Return the environment's form of the actions that a network's outputs choose."""
        return self.decode(self.choose(outputs, mask))

    @abstractmethod
    def encode(self, actions: Any) -> Tensor:
        """Convert a batch of the environment's actions to the form that losses work on."""

    @abstractmethod
    def decode(self, encoded: Tensor) -> Any:
        """Convert encoded actions to the environment's units, shape and dtype, within bounds.

        A batch from a Dict or a Tuple space is a dict or a tuple of batches.
        """

    def features(self, encoded: Tensor) -> Tensor:
        """Return encoded actions as [..., size] inputs for a network, with each choice one-hot."""
        return encoded

    def nearest(self, features: Tensor) -> Tensor:
        """Return the encoded actions whose `features` are nearest to these values in [-1, 1]."""
        return features

    def log_prob_of_choices(
        self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Return the part of `log_prob` that leaves out the amounts, from `size` outputs."""
        return outputs.new_zeros(outputs.shape[:-1])

    @abstractmethod
    def choose(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the encoded actions of a deterministic policy."""

    @abstractmethod
    def sample(
        self, outputs: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return encoded actions and their log-probabilities, from [..., B, size] normal noise."""

    @abstractmethod
    def sample_around(
        self, outputs: Tensor, std: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Return encoded actions from `size` outputs, and normal noise of the same shape.

        Choices are drawn as `sample` draws them. Amounts are those of `choose`, plus noise with the
        deviations `std`, clipped to their bounds.
        """

    @abstractmethod
    def log_prob(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the [B] log-probabilities with which `sample` gives these actions."""

    def log_prob_of_draw(self, outputs: Tensor, drawn_from: Tensor, noise: Tensor) -> Tensor:
        """Return `log_prob` of what `sample` drew from other outputs and this noise."""
        return self.log_prob(outputs, self.sample(drawn_from, noise)[0])

    @abstractmethod
    def cloning_loss(
        self,
        outputs: Tensor,
        encoded: Tensor,
        mask: Tensor | None = None,
        *,
        absolute: bool = False,
    ) -> Tensor:
        """Return the mean loss whose minimum makes `choose` give these actions.

        Args:
            absolute: Whether amounts count by their absolute error, and not by its square.
        """

    @abstractmethod
    def departure(self, outputs: Tensor, others: Tensor) -> Tensor:
        """Return how unlike two networks' choices are in each row, in `cloning_loss`'s units."""


class DiscreteHead(ActionHead):
    """A choice among `size` actions. The outputs are their scores, which serve as logits too."""

    def __init__(self, options: range, dtype: torch.dtype) -> None:
        super().__init__([options.stop - options.start], amounts=0)
        self.start, self.dtype = options.start, dtype

    def encode(self, actions: Tensor) -> Tensor:
        return actions.reshape(-1).long() - self.start

    def decode(self, encoded: Tensor) -> Tensor:
        return (encoded + self.start).to(self.dtype)

    def features(self, encoded: Tensor) -> Tensor:
        return (encoded.unsqueeze(-1) == torch.arange(self.size, device=encoded.device)).float()

    def nearest(self, features: Tensor) -> Tensor:
        return features.argmax(dim=-1)

    def log_prob_of_choices(
        self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return self.log_prob(outputs, encoded, mask)

    def choose(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return _only_allowed(outputs, mask).argmax(dim=-1)

    def sample(
        self, outputs: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        encoded = self.choose(outputs + _gumbel(noise), mask)
        return encoded, self.log_prob(outputs.expand_as(noise), encoded, mask)

    def sample_around(
        self, outputs: Tensor, std: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return self.choose(outputs + _gumbel(noise), mask)

    def log_prob(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        of_each = _only_allowed(outputs, mask).log_softmax(dim=-1)
        return of_each.gather(-1, encoded.unsqueeze(-1)).squeeze(-1)

    def cloning_loss(
        self,
        outputs: Tensor,
        encoded: Tensor,
        mask: Tensor | None = None,
        *,
        absolute: bool = False,
    ) -> Tensor:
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
        super().__init__([], amounts=space.low.size)
        if not space.is_bounded() or space.low.size == 0:
            raise InputError(
                f"Actions need finite bounds, but the action space is {space}. "
                "Give it a finite low and high."
            )
        self.space, self.shape, self.dtype = space, space.shape, dtype_of(space)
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

    def sample_around(
        self, outputs: Tensor, std: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return torch.addcmul(self.choose(outputs), std, noise).clamp(-1, 1)

    def log_prob(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        mean, log_std = _gaussian(outputs)
        before_tanh = encoded.clamp(-_LARGEST_ACTION, _LARGEST_ACTION).atanh()
        return _squashed_log_density(before_tanh, (before_tanh - mean) / log_std.exp(), log_std)

    def log_prob_of_draw(self, outputs: Tensor, drawn_from: Tensor, noise: Tensor) -> Tensor:
        # An action at a bound no longer shows where it was before the tanh.
        (mean, log_std), (old_mean, old_log_std) = _gaussian(outputs), _gaussian(drawn_from)
        before_tanh = torch.addcmul(old_mean, old_log_std.exp(), noise)
        return _squashed_log_density(before_tanh, (before_tanh - mean) / log_std.exp(), log_std)

    def cloning_loss(
        self,
        outputs: Tensor,
        encoded: Tensor,
        mask: Tensor | None = None,
        *,
        absolute: bool = False,
    ) -> Tensor:
        if absolute:
            return functional.smooth_l1_loss(self.choose(outputs), encoded, beta=_ROUNDING)
        return functional.mse_loss(self.choose(outputs), encoded)

    def departure(self, outputs: Tensor, others: Tensor) -> Tensor:
        return (self.choose(outputs) - self.choose(others)).square().mean(dim=-1)


class MixedHead(ActionHead):
    """A list of heads, which act side by side: each is drawn without regard to the others.

    It serves MultiDiscrete and MultiBinary spaces, which have a choice in each cell, and any Dict
    or Tuple. It keeps to no mask.
    """

    def __init__(self, space: Space) -> None:
        leaves = leaf_spaces(space)
        heads = [(key, head) for key, leaf in leaves.items() for head in _heads_of(leaf)]
        heads.sort(key=lambda pair: isinstance(pair[1], BoxHead))
        options = [head.size for _, head in heads if head.choices]
        super().__init__(options, sum(head.amount_count for _, head in heads))
        self.space, self._leaves = space, leaves
        self.keys = [key for key, _ in heads]
        self._parts = nn.ModuleList(head for _, head in heads)
        self._sizes = [head.size for _, head in heads]

    @property
    def parts(self) -> Sequence[ActionHead]:
        return cast("Sequence[ActionHead]", self._parts)

    def encode(self, actions: Any) -> Tensor:
        given: list[Tensor] = []
        for key in dict.fromkeys(self.keys):
            leaf, count = leaf_value(actions, key), self.keys.count(key)
            given += leaf.reshape(-1, count).unbind(dim=1) if count > 1 else [leaf]
        return self._joined([part.encode(one) for part, one in zip(self.parts, given, strict=True)])

    def decode(self, encoded: Tensor) -> Any:
        values: dict[Key, list[Tensor]] = {key: [] for key in self._leaves}
        for key, part, own in zip(self.keys, self.parts, self._encoded(encoded), strict=True):
            values[key].append(part.decode(own))
        leaves = {
            key: torch.stack(values[key], dim=-1).reshape(-1, *leaf.shape or ())
            for key, leaf in self._leaves.items()
        }
        return nest_value(self.space, leaves)

    def nearest(self, features: Tensor) -> Tensor:
        return self._joined(self._encoded(features))

    def choose(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._joined([part.choose(own) for part, own in self._each(self.split(outputs))])

    def sample(
        self, outputs: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        each = self._each(self._distributions(outputs), self.split(noise))
        encoded, log_probs = zip(*(part.sample(*own) for part, *own in each), strict=True)
        return self._joined(encoded), _total(log_probs)

    def sample_around(
        self, outputs: Tensor, std: Tensor, noise: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        stds = std.split_with_sizes([part.amount_count for part in self.parts])
        each = self._each(self.split(outputs), stds, self.split(noise))
        return self._joined([part.sample_around(*own) for part, *own in each])

    def log_prob(self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None) -> Tensor:
        each = self._each(self._distributions(outputs), self._encoded(encoded))
        return _total([part.log_prob(*own) for part, *own in each])

    def log_prob_of_choices(
        self, outputs: Tensor, encoded: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        each = self._each(self.split(outputs), self._encoded(encoded))
        return _total([part.log_prob_of_choices(*own) for part, *own in each])

    def log_prob_of_draw(self, outputs: Tensor, drawn_from: Tensor, noise: Tensor) -> Tensor:
        each = self._each(*map(self._distributions, (outputs, drawn_from)), self.split(noise))
        return _total([part.log_prob_of_draw(*own) for part, *own in each])

    def cloning_loss(
        self,
        outputs: Tensor,
        encoded: Tensor,
        mask: Tensor | None = None,
        *,
        absolute: bool = False,
    ) -> Tensor:
        each = self._each(self.split(outputs), self._encoded(encoded))
        return self._mean([part.cloning_loss(*own, absolute=absolute) for part, *own in each])

    def departure(self, outputs: Tensor, others: Tensor) -> Tensor:
        each = self._each(self.split(outputs), self.split(others))
        return self._mean([part.departure(*own) for part, *own in each])

    def _each(self, *pieces: Sequence[Tensor]) -> Iterator[Any]:
        """Yield each part, followed by its own piece out of each of these."""
        return zip(self.parts, *pieces, strict=True)

    def split(self, values: Tensor) -> Sequence[Tensor]:
        return values.split_with_sizes(self._sizes, dim=-1)

    def _distributions(self, outputs: Tensor) -> list[Tensor]:
        """Return each part's outputs to sample from. All the log-deviations come last."""
        counts = [part.amount_count for part in self.parts]
        centres, spreads = outputs[..., : self.size], outputs[..., self.size :]
        pairs = zip(self.split(centres), spreads.split_with_sizes(counts, dim=-1), strict=True)
        return [torch.cat(pair, dim=-1) for pair in pairs]

    def _encoded(self, features: Tensor) -> list[Tensor]:
        """Return each part's own encoded action."""
        return [part.nearest(own) for part, own in self._each(self.split(features))]

    def _joined(self, encoded: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.features(own) for part, own in self._each(encoded)], dim=-1)

    def _mean(self, of_parts: Sequence[Tensor]) -> Tensor:
        """Average the parts' values, so that each choice and each amount counts once."""
        weighted = [(part.amount_count or 1) * own for part, own in self._each(of_parts)]
        return _total(weighted) / (len(self.choices) + self.amount_count)


def action_head(space: Space) -> ActionHead:
    """Return the head for an action space, or raise if no agent can act in it."""
    if isinstance(space, spaces.Discrete | spaces.Box):
        return _heads_of(space)[0]
    if not leaf_spaces(space):
        raise InputError(f"An agent cannot act in {space}, which is empty.")
    return MixedHead(space)


def _heads_of(leaf: Space) -> list[ActionHead]:
    """Return the head of a Box, or one for each choice that another leaf holds."""
    if not isinstance(leaf, _LEAF_KINDS):
        raise InputError(
            f"An agent cannot act in a {type(leaf).__name__} space. Wrap the environment so that "
            "its actions are Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of "
            "those."
        )
    if isinstance(leaf, spaces.Box):
        return [BoxHead(leaf)]
    return [DiscreteHead(options, dtype_of(leaf)) for options in options_of(leaf)]


def dtype_of(leaf: Space) -> torch.dtype:
    return torch.from_numpy(np.empty(0, leaf.dtype)).dtype


def _total(values: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(values)).sum(dim=0)


def _only_allowed(scores: Tensor, mask: Tensor | None) -> Tensor:
    return scores if mask is None else scores.where(mask, -torch.inf)


def _gumbel(noise: Tensor) -> Tensor:
    """Turn normal noise into Gumbel's. The largest logit plus that is a draw from their softmax."""
    return -torch.special.log_ndtr(noise).neg().log()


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
