"""An ensemble that predicts some columns and the noise around them, and is as simple as it may be.

Each member is a linear fit and a small network. The network counts only as far as it predicts
held-out rows better. So what is linear is predicted as exactly as the data allows, even a little
beyond it, and a network cannot add noise of its own.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.bootstrap import EnsembleFit, Folds, OnUpdate, Recipe, squashed
from rbtool.models.networks import MLP, Activation

_EXACT = 1e-3
"""A linear fit that misses a column by under this share of its size needs no network."""
_CLEAR_ERRORS = 3
_FULL_TRUST = 0.8
"""A network counts in full once held-out rows bear out this share of what it adds."""
_WORTH_VARYING = 0.01
"""The noise varies in size if that makes held-out rows more likely by so many nats."""
_LARGEST_ERROR = 50
_GOOD_ENOUGH, _MUCH_PROGRESS = 0.03, 0.1
_CLOSE_FIT, _PROGRESS_TO_COME = 0.1, 8
"""Where a fit misses under the first share of a variance, and still improves, what it misses is
no noise. Training on would remove about so many times as much as its last stage did."""


class Guess(NamedTuple):
    """What the members predict, as [members, rows, ...]."""

    mean: Tensor
    std: Tensor
    logits: Tensor | None
    """The network's further outputs, if it has any."""


class Logits(NamedTuple):
    """Further outputs of the networks, which share what those learn."""

    size: int
    loss: Callable[[Tensor, Tensor], Tensor]
    """A function of those outputs and of their row numbers."""


class Forecaster:
    """Predicts standardised targets from standardised features.

    Args:
        weight: How much each row counts. Where that is 0, its targets mean nothing.
        attention: How often the networks meet each row.
        tested: The [members, count] rows on which each member is tested.
        is_wanted: Which targets are worth a network.
        keeps_outliers: Whether rare, far targets keep their whole weight in the mean, as a crash
            must among rewards. Otherwise the networks dwell on what they can predict closely.
        varies_with: A feature with which each linear coefficient may change.
    """

    def __init__(
        self,
        features: Tensor,
        targets: Tensor,
        *,
        weight: Tensor,
        attention: Tensor,
        folds: Folds,
        tested: Tensor,
        generator: torch.Generator,
        recipe: Recipe,
        activation: Activation,
        is_wanted: Tensor,
        keeps_outliers: bool,
        varies_with: int | None,
    ) -> None:
        self.features, self.targets = features, targets
        self._tested, self._varies_with = tested, varies_with
        self._is_known = (weight > 0)[:, None]
        design = self._design(features)
        self._linear = folds.fit_linearly(design, targets, weight).float()
        self._average = self._linear.mean(dim=0)
        left = (targets - design @ self._average) * self._is_known
        self._unit = (left.square().sum(dim=0) / self._is_known.sum().clamp(min=1)).sqrt() + 1e-12
        self._left = left / self._unit
        self.is_inexact = is_wanted & (self._unit > _EXACT)
        """Which targets the networks learn."""
        self._shares = self.is_inexact / self.is_inexact.sum().clamp(min=1)
        self.logits: Logits | None = None
        """Set this before it first learns."""
        self._keeps_outliers, self._row_weights = keeps_outliers, self._is_known.float()
        if keeps_outliers:
            # Adam would clip an outlier's rare gradient. Drawn often, it needs only a small one.
            boost = 1 + self._left.square().mean(dim=1)
            attention, self._row_weights = attention * boost, self._row_weights / boost[:, None]
        self._fit: EnsembleFit | None = None
        self._error: Tensor | None = None
        self._new_fit = partial(
            EnsembleFit,
            features.shape[1],
            recipe=recipe,
            weights=folds.weights * attention,
            generator=generator,
            activation=activation,
        )

    def learned(self, updates: int, on_update: OnUpdate) -> Self:
        """Return a forecaster that has trained for so many more updates. This one is unchanged."""
        return copy.copy(self)._learn(updates, on_update)

    def _learn(self, updates: int, on_update: OnUpdate) -> Self:
        self._network = None
        if self.is_inexact.any() or self.logits:
            outputs = 2 * len(self._unit) + (self.logits.size if self.logits else 0)
            self._fit = self._fit or self._new_fit(outputs)
            self._network = self._fit.train(self._loss, updates, on_update)
        self._test()
        return self

    def __call__(self, features: Tensor) -> Guess:
        mean = self._design(features) @ self._trusted_linear
        if self._network is None:
            return Guess(mean, self._unit, None)
        added, log_std, logits = self._run(self._network, features)
        mean = torch.addcmul(mean, added, self.trust * self._unit)
        std = self._unit * (log_std * self._noise_varies).exp()
        return Guess(mean, std, logits if self.logits else None)

    @property
    def uses_network(self) -> bool:
        return self._network is not None

    @property
    def is_improving(self) -> bool:
        """Whether the last stage took much off some target's error, and that is not yet tiny."""
        if self._error is None:
            return False
        matters = self._error.sqrt() * self._unit > _GOOD_ENOUGH
        return bool((matters & (self.progress > _MUCH_PROGRESS)).any())

    def _design(self, features: Tensor) -> Tensor:
        if self._varies_with is not None:
            features = torch.cat([features, features * features[..., [self._varies_with]]], dim=-1)
        return functional.pad(features, (1, 0), value=1)

    def _run(self, network: MLP, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = len(self._unit)
        mean, log_std, logits = network(features).tensor_split([size, 2 * size], dim=2)
        return mean, squashed(log_std, -6, 2), logits

    def _loss(self, network: MLP, rows: Tensor) -> Tensor:
        mean, log_std, logits = self._run(network, self.features[rows])
        std, missed = log_std.exp(), mean - self._left[rows]
        # Weighting by the deviation keeps a network from calling what is hard to fit noise.
        scaled = (missed.detach() if self._keeps_outliers else missed) / std
        losses = (scaled.square() / 2 + log_std) * std.detach()
        if self._keeps_outliers:  # The plain error then fits the mean, and comes first.
            losses = missed.square() + losses / 10
        loss = (losses * self._row_weights[rows] * self._shares).sum() / rows.numel()
        return loss + self.logits.loss(logits, rows) if self.logits else loss

    @torch.no_grad()
    def _test(self) -> None:
        """Find on held-out rows how far to trust the networks, and what the noise is like."""
        rows = self._tested
        features, is_known = self.features[rows], self._is_known[rows]
        design = self._design(features)
        missed = (self.targets[rows] - design @ self._linear) / self._unit * is_known
        self.trust = self._noise_varies = torch.zeros_like(self._unit)
        """For each target, the share of the network in the prediction."""
        self.progress, noise_share = torch.zeros_like(self._unit), torch.ones_like(self._unit)
        """What the last stage took off each target's squared error, as a share of what is left."""
        if self._network is not None:
            added, log_std, _ = self._run(self._network, features)
            added = (added + design @ (self._average - self._linear) / self._unit) * is_known
            self.trust = self._trust_in(added, missed, log_std)
            missed -= self.trust * added

            count = is_known.sum().clamp(min=1)
            error, earlier = _total(missed.square()) / count, self._error
            self._error = error
            if earlier is not None:
                self.progress = (earlier / (error + 1e-12) - 1).clamp(min=0) * (self.trust > 0)
            is_close = error * self._unit.square() < _CLOSE_FIT
            noise_share = 1 - (_PROGRESS_TO_COME * self.progress * is_close).clamp(max=1)

            scaled = _total((missed / log_std.exp()).square()) / count
            gain = (error / scaled).nan_to_num(1).log() / 2 - _total(log_std * is_known) / count
            self._noise_varies = (gain > _WORTH_VARYING) & self.is_inexact
            missed /= (log_std * self._noise_varies).exp()
            if not (self.trust.any() or self._noise_varies.any() or self.logits):
                self._network = None
        self._trusted_linear = self._linear.lerp(self._average, self.trust)
        self.noise = missed.clamp(-_LARGEST_ERROR, _LARGEST_ERROR) * noise_share.sqrt()
        """The errors on the tested rows, in predicted deviations, as far as they are noise."""

    def _trust_in(self, added: Tensor, missed: Tensor, log_std: Tensor) -> Tensor:
        """Return the share of what the networks add that the linear fits' misses bear out."""
        precision = 1 if self._keeps_outliers else 1 / log_std.exp().square()
        agreements = missed * added * precision
        # Rows that were drawn several times are no more evidence than once.
        drawn, distinct = (
            self._is_known[one].sum() for one in (self._tested, self._tested.unique())
        )
        chance = (_total(agreements.square()) * drawn / distinct.clamp(min=1)).sqrt()
        slope = _total(agreements) / _total(added.square() * precision)
        trust = (
            (slope / _FULL_TRUST).clamp(max=1).where(_total(agreements) > _CLEAR_ERRORS * chance, 0)
        )
        # A network that takes most of the error away counts in full, whatever a few rows say.
        trust[_total((missed - added).square()) < _total(missed.square()) / 2] = 1
        return trust * self.is_inexact


def _total(values: Tensor) -> Tensor:
    """Sum [members, rows, targets] values for each target."""
    return values.sum(dim=(0, 1))
