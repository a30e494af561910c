"""A learned simulator of the logged system, and of the controller that ran it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.evaluation.judge.estimator import MEMBERS, evenly_drawn
from rbtool.evaluation.judge.modes import Modes

STAGES = (1000, 2000, 4000, 8000)
"""The updates of each. A stage goes on from the one before, and ends with its rate at 0."""
BATCH_SIZE, LEARNING_RATE = 128, 1e-2
_COMPONENTS, _SURPRISES, _POOL = 4, 2048, 1 << 19
_PRIOR_ROWS = 500


@dataclass(frozen=True)
class Experience:
    """Standardised steps."""

    state: Tensor
    action: Tensor
    """One-hot, or in [-1, 1]."""
    era: Tensor
    """When the step was logged. The controller may have changed, as in a learner's replay."""
    outcome: Tensor
    """The change of state, and then the reward."""
    terminal: Tensor
    weights: Tensor
    """[MEMBERS, rows]."""
    is_discrete: bool
    modes: Modes | None
    next_state: Tensor


class Step(NamedTuple):
    change: Tensor
    """Drawn, as is `mode`."""
    mode: Tensor | None
    reward: Tensor
    """Expected."""
    ending: Tensor
    """The chance of termination."""


@dataclass(frozen=True)
class World:
    """Tensors are [MEMBERS, rows, ...]."""

    dynamics: list[Tensor]
    controller: list[Tensor]
    surprises: Tensor
    """Logged outcomes' errors, in predicted deviations. They keep the noise's true shape."""
    is_discrete: bool
    modes: Modes | None

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> Step:
        mean, log_std, logit, switches = _outcomes(self.dynamics, state, action)
        draws = torch.randint(self.surprises.shape[1], state.shape[1:2], generator=generator)
        drawn = torch.addcmul(mean, log_std.exp(), self.surprises[:, draws])
        mode = None
        if self.modes:
            mode = _pick(switches + self.modes.log_chances[self.modes.number(state)], generator)
        return Step(drawn[..., :-1], mode, mean[..., -1], logit.sigmoid())

    def act(self, state: Tensor, era: Tensor, generator: torch.Generator) -> Tensor:
        """As the logged controller would."""
        outputs = _forward(self.controller, torch.cat([state, era], dim=2))
        if self.is_discrete:
            return functional.one_hot(_pick(outputs, generator), outputs.shape[2]).float()
        logits, means, log_stds = _mixture(outputs)
        picked = _pick(logits, generator)[..., None, None]
        mean, log_std = (one.take_along_dim(picked, 2).squeeze(2) for one in (means, log_stds))
        return (mean + log_std.exp() * torch.randn(mean.shape, generator=generator)).clamp(-1, 1)


def learn(steps: Experience, seed: int, on_updates: Callable[[int, int], None]) -> Iterator[World]:
    """The world after each stage."""
    generator = torch.Generator().manual_seed(seed)
    states, actions = steps.state.shape[1], steps.action.shape[1]
    width = 64 if states <= 8 else 128
    outputs = 2 * states + 3 + (len(steps.modes.values) if steps.modes else 0)
    dynamics = _layers([states + actions, width, width, outputs], generator)
    choices = actions if steps.is_discrete else _COMPONENTS * (1 + 2 * actions)
    controller = _layers([states + steps.era.shape[1], width, width, choices], generator)
    decay = min(1.0, _PRIOR_ROWS / len(steps.state))
    optimizers = [
        torch.optim.AdamW(layers, weight_decay=decay, fused=True)
        for layers in (dynamics, controller)
    ]
    pool = evenly_drawn(steps.weights, _POOL)
    for updates in STAGES:
        for done in range(updates):
            rows = pool.gather(1, torch.randint(_POOL, (MEMBERS, BATCH_SIZE), generator=generator))
            rate = LEARNING_RATE * min((done + 1) / 50, 1 - done / updates)
            with torch.enable_grad():
                _descend(optimizers[0], _dynamics_loss(dynamics, steps, rows), rate)
                if done % 2:
                    _descend(optimizers[1], _controller_loss(controller, steps, rows), rate)
            on_updates(done + 1, updates)
        frozen = ([one.detach().clone() for one in layers] for layers in (dynamics, controller))
        own = next(frozen)
        surprises = _surprises(own, steps, generator)
        yield World(own, next(frozen), surprises, steps.is_discrete, steps.modes)


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor, rate: float) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.param_groups[0]["lr"] = rate
    optimizer.step()


def _dynamics_loss(layers: list[Tensor], steps: Experience, rows: Tensor) -> Tensor:
    state = steps.state[rows]
    mean, log_std, logit, switches = _outcomes(layers, state, steps.action[rows])
    std, terminal = log_std.exp(), steps.terminal[rows]
    # Weighting by the deviation keeps a network from calling what is hard to fit noise.
    surprise = (((mean - steps.outcome[rows]) / std).square() / 2 + log_std) * std.detach()
    of_state = surprise[..., :-1].mean(dim=2)
    if modes := steps.modes:
        logits = switches + modes.log_chances[modes.number(state)]
        after = modes.number(steps.next_state[rows])
        of_state = of_state + functional.cross_entropy(logits.mT, after, reduction="none")
    ending = functional.binary_cross_entropy_with_logits(logit, terminal)
    return (of_state * (1 - terminal)).mean() + surprise[..., -1].mean() / 2 + ending


def _controller_loss(layers: list[Tensor], steps: Experience, rows: Tensor) -> Tensor:
    inputs = torch.cat([steps.state[rows], steps.era[rows]], dim=2)
    outputs, action = _forward(layers, inputs), steps.action[rows]
    if steps.is_discrete:
        return -(outputs.log_softmax(dim=2) * action).sum(dim=2).mean()
    logits, means, log_stds = _mixture(outputs)
    misses = ((action.unsqueeze(2) - means) / log_stds.exp()).square() / 2 + log_stds
    return -(logits.log_softmax(dim=2) - misses.sum(dim=3)).logsumexp(dim=2).mean()


def _surprises(layers: list[Tensor], steps: Experience, generator: torch.Generator) -> Tensor:
    rows = (1.001 - steps.terminal).multinomial(_SURPRISES, True, generator=generator)
    rows = rows.expand(MEMBERS, -1)
    mean, log_std, *_ = _outcomes(layers, steps.state[rows], steps.action[rows])
    surprises = ((steps.outcome[rows] - mean) / log_std.exp()).clamp(-20, 20)
    return surprises - surprises.mean(dim=1, keepdim=True)


def _outcomes(layers: list[Tensor], state: Tensor, action: Tensor) -> tuple[Tensor, ...]:
    """The outcome's mean and log-deviation, and the logits of ending and of each next mode."""
    outputs, size = _forward(layers, torch.cat([state, 2 * action], dim=2)), state.shape[2] + 1
    mean, log_std, logit, switches = outputs.tensor_split([size, 2 * size, 2 * size + 1], dim=2)
    return mean, _bounded(log_std, -6, 2), logit.squeeze(2), switches


def _mixture(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of Gaussians: their logits, and their [..., components, actions] means and log-deviations."""
    parts = outputs.unflatten(2, (_COMPONENTS, -1))
    means, log_stds = parts[..., 1:].chunk(2, dim=3)
    return parts[..., 0], means, _bounded(log_stds, -4, 1)


def _bounded(values: Tensor, low: float, high: float) -> Tensor:
    """0 stays 0."""
    return low + (high - low) * (values + math.log(-low / high)).sigmoid()


def _pick(logits: Tensor, generator: torch.Generator) -> Tensor:
    edges = logits.softmax(dim=2)[..., :-1].cumsum(dim=2)
    return (edges < torch.rand(*logits.shape[:2], 1, generator=generator)).sum(dim=2)


def _layers(sizes: list[int], generator: torch.Generator) -> list[Tensor]:
    """Weights and biases in turn."""
    layers = []
    for inputs, outputs in pairwise(sizes):
        weight = torch.randn(MEMBERS, inputs, outputs, generator=generator) / math.sqrt(inputs)
        layers += [weight, torch.zeros(MEMBERS, 1, outputs)]
    layers[-2] *= 0.1
    return [layer.requires_grad_() for layer in layers]


def _forward(layers: list[Tensor], values: Tensor) -> Tensor:
    for depth in range(0, len(layers), 2):
        values = functional.silu(values) if depth else values
        values = torch.baddbmm(layers[depth + 1], values, layers[depth])
    return values
