"""A simulator that is learned from logged steps.

`Simulator` is an ensemble of small networks. Given a state and an action, each member predicts

- the change of each measurement, and the reward, as a mean and a deviation;
- the chance that the episode terminates;
- the next *mode*, which is the part of the state that jumps between a few values.

A state is a flat float64 vector in the observation's own units. An action is one-hot, or scaled to
about [-1, 1].
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.bootstrap import EnsembleFit, OnUpdate, Scaling, draw_category, squashed
from rbtool.models.networks import MLP

MOST_FEATURES = 64
MOST_MODES = 64
"""The simulator is made for states of up to this many features, and this many modes."""

_FEW_VALUES = 24
_KEPT_ERRORS = 2048


class SystemSteps(NamedTuple):
    """The steps that a simulator learns from, with one row each."""

    state: Tensor
    action: Tensor
    reward: Tensor
    successor: Tensor
    """This is ignored where the step is `terminated`."""
    terminated: Tensor


class Prediction(NamedTuple):
    """One simulated step, in tensors of [members, rows, ...]."""

    successor: Tensor
    """A draw of the next state. It is held inside the logged range, where alone a fit is valid."""
    reward: Tensor
    """The expected reward."""
    ending: Tensor
    """The chance that the episode terminates."""
    overshoot: Tensor
    """How far each feature would have gone beyond its logged range, as a share of that range."""


class _Outputs(NamedTuple):
    """A network's outputs. An *outcome* is the standardised change of state and then the reward."""

    mean: Tensor
    log_std: Tensor
    ending_logit: Tensor
    mode_logits: Tensor


class Simulator:
    """Learns a system from its steps. Call `learn` at least once before `step` or `doubt`.

    `copy.copy` gives a snapshot, whose predictions later learning does not change.

    Args:
        weights: For each member, how much each step counts, as [members, rows].
    """

    def __init__(self, steps: SystemSteps, weights: Tensor, generator: torch.Generator) -> None:
        self.scaling = Scaling.of(steps.state)
        self._low, self._high = steps.state.aminmax(dim=0)
        self.reward_scaling, self._reward_range = Scaling.of(steps.reward), steps.reward.aminmax()
        self._states, self._actions = self.scaling(steps.state), steps.action
        self._terminal, continues = steps.terminated.float(), ~steps.terminated
        self._always_ends, self._never_ends = not continues.any(), bool(continues.all())

        stepped = stepped_columns(steps.state)
        changes = (self.scaling(steps.successor) - self._states) * continues[:, None]
        changes[:, stepped] = 0
        self._moves = (changes != 0).any(dim=0)
        self._change_scaling = Scaling.of(changes if self._always_ends else changes[continues])
        rewards = self.reward_scaling(steps.reward)[:, None]
        self._outcomes = torch.cat([self._change_scaling(changes), rewards], dim=1)

        self._modes = None
        if stepped and not self._always_ends:
            self._modes = _Modes.of(steps.state[continues], steps.successor[continues], stepped)
            self._logged_modes = self._modes.number(steps.state)
            self._logged_next_modes = self._modes.number(steps.successor)

        features = steps.state.shape[1]
        self.width = 64 if features <= 8 else 128
        inputs = features + steps.action.shape[1]
        outputs = 2 * (features + 1) + 1 + (len(self._modes.values) if self._modes else 0)
        self._fit = EnsembleFit(inputs, self.width, outputs, weights, generator)
        self._generator = generator

    def learn(self, updates: int, on_update: OnUpdate = lambda done, total: None) -> None:
        """Train for so many more updates."""
        self._network = self._fit.train(self._loss, updates, on_update)
        self._errors = self._draw_errors()

    @torch.no_grad()
    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> Prediction:
        """Advance each member's own [members, rows, ...] states. All meet the same disturbances."""
        outputs = _predict(self._network, self.scaling(state), action)
        draws = torch.randint(_KEPT_ERRORS, state.shape[1:2], generator=generator)
        outcome = torch.addcmul(outputs.mean, outputs.log_std.exp(), self._errors[:, draws])
        change = self._change_scaling.undo(outcome[..., :-1]) * self._moves
        moved = state + change * self.scaling.std
        successor = moved.clamp(self._low, self._high)
        overshoot = (moved - successor).abs() / (self._high - self._low).clamp(min=1e-200)
        if modes := self._modes:
            logits = outputs.mode_logits + modes.log_chances[modes.number(state)]
            successor[..., modes.columns] = modes.values[draw_category(logits, generator)]

        reward = self.reward_scaling.undo(outputs.mean[..., -1].double())
        ending = outputs.ending_logit.sigmoid()
        if self._always_ends or self._never_ends:  # A sigmoid never quite reaches 0 or 1.
            ending.fill_(self._always_ends)
        return Prediction(successor, reward.clamp(*self._reward_range), ending, overshoot)

    @torch.no_grad()
    def doubt(self, state: Tensor, action: Tensor) -> Tensor:
        """Return how far the members disagree on the outcome of each of these [rows, ...] steps.

        The unit is the deviation of the logged outcomes. Doubt grows where the log has few steps.
        """
        means = _predict(self._network, self.scaling(state), action).mean
        return means.var(dim=0).mean(dim=1).sqrt()

    def _loss(self, network: MLP, rows: Tensor) -> Tensor:
        outputs = _predict(network, self._states[rows], self._actions[rows])
        std, terminal = outputs.log_std.exp(), self._terminal[rows]
        misses = (outputs.mean - self._outcomes[rows]) / std
        # Weighting by the deviation keeps a network from calling what is hard to fit noise.
        surprise = (misses.square() / 2 + outputs.log_std) * std.detach()
        of_state, of_reward = surprise[..., :-1].mean(dim=2), surprise[..., -1]
        if self._modes:
            logits = outputs.mode_logits + self._modes.log_chances[self._logged_modes[rows]]
            next_modes = self._logged_next_modes[rows]
            of_state = of_state + functional.cross_entropy(logits.mT, next_modes, reduction="none")
        of_ending = functional.binary_cross_entropy_with_logits(outputs.ending_logit, terminal)
        return (of_state * (1 - terminal)).mean() + of_reward.mean() / 2 + of_ending

    @torch.no_grad()
    def _draw_errors(self) -> Tensor:
        """Return each member's errors on some logged steps, in its predicted deviations.

        Simulated noise is drawn from these, so it keeps its true shape and need not be Gaussian.
        """
        chances = 1.001 - self._terminal
        rows = chances.multinomial(_KEPT_ERRORS, replacement=True, generator=self._generator)
        outputs = _predict(self._network, self._states[rows], self._actions[rows])
        errors = ((self._outcomes[rows] - outputs.mean) / outputs.log_std.exp()).clamp(-20, 20)
        return errors - errors.mean(dim=1, keepdim=True)


def _predict(network: MLP, standard_state: Tensor, action: Tensor) -> _Outputs:
    outputs = network(torch.cat([standard_state, 2 * action], dim=-1))
    size = standard_state.shape[-1] + 1
    mean, log_std, ending, modes = outputs.tensor_split([size, 2 * size, 2 * size + 1], dim=2)
    return _Outputs(mean, squashed(log_std, -6, 2), ending.squeeze(2), modes)


def stepped_columns(states: Tensor) -> list[int]:
    """Return the columns that jump between a few values, such as flags or the hour."""
    counts = (len(column.unique()) for column in states.t())
    return [number for number, count in enumerate(counts) if 1 < count <= _FEW_VALUES]


@dataclass(frozen=True)
class _Modes:
    """The logged combinations of the stepped columns. No other is ever simulated."""

    columns: list[int]
    values: Tensor
    """The columns' values in each mode, as [modes, columns]."""
    log_chances: Tensor
    """The [modes, modes] log-chance of each switch in the whole log, which the network adjusts."""

    @classmethod
    def of(cls, before: Tensor, after: Tensor, columns: list[int]) -> Self:
        values, numbers = torch.cat([before, after])[:, columns].unique(dim=0, return_inverse=True)
        counts = 1e-3 * torch.eye(len(values)) + 1e-6
        counts.index_put_(numbers.chunk(2), torch.ones(()), accumulate=True)
        return cls(columns, values, (counts / counts.sum(dim=1, keepdim=True)).log())

    def number(self, states: Tensor) -> Tensor:
        """Return the mode that is nearest to each state."""
        scaling = Scaling.of(self.values)
        return torch.cdist(scaling(states[..., self.columns]), scaling(self.values)).argmin(dim=-1)
