"""A model of the controller that made the log: how it acted, and how much of that was chance."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.bootstrap import (
    EnsembleFit,
    Folds,
    OnUpdate,
    Recipe,
    Scaling,
    draw_category,
    solve_ridge,
    squashed,
)
from rbtool.models.heads import ActionHead, DiscreteHead
from rbtool.models.networks import MLP, relu
from rbtool.models.structure import HeldOutErrors, choose_memory, long_memory
from rbtool.models.system import NO_MEMORY, Memory, SystemSteps

Driver: TypeAlias = Callable[[Tensor, Tensor | None], Tensor]
"""Acts in some runs, and returns the features of its actions. It is given their [members, runs,
columns] states, step after step, and from the second step on the rewards of the step before."""

_COMPONENTS = 4
_TESTED_ROWS = 32_000
_REFITS, _EXACT, _AT_LIMIT = 5, 0.01, 0.999
_ECHO_OF_CYCLES = 20
"""Feedback can echo a surprise too, as when it shifts a thermostat's cycle, so that counts less."""
_HOLDS_STILL = 0.5
"""An action is held, as a switch or a setpoint is, if it stays put in over this share of steps."""
_WINDOWS = ((1, 1), (2, 4), (5, 16), (17, 64))
"""The first and the last step of each stretch after an action, over which an echo is averaged."""


class Surprises(NamedTuple):
    """The part of the logged actions that neither the state nor the past predicts."""

    share: float
    """Its share of the actions' variance, in the column where that is largest."""
    echo: float
    """How much of a surprise comes again in all the later actions together."""
    column: int
    """The action's column with the largest echo."""


class LoggedController:
    """Learns to act as the log did: by a softmax, or by a mixture of Gaussians.

    For a mixed action, each of the mixture's components also has a softmax for each choice. That
    lets it learn which parts went together.

    It also knows when a step was logged, since a controller may change, as in a learner's replay.
    """

    def __init__(
        self,
        steps: SystemSteps,
        head: ActionHead,
        folds: Folds,
        generator: torch.Generator,
        memory: Memory = NO_MEMORY,
    ) -> None:
        self._steps, self._head, self._folds = steps, head, folds
        self._is_discrete = isinstance(head, DiscreteHead)
        self._generator, self.memory, self._forgetful = generator, memory, self
        self._memories = memory.of_log(steps)
        self._memory_scaling = Scaling.of(self._memories.flatten(1)) if memory else None
        self._inputs = self._features(steps.state, self._memories, steps.time)
        self._is_sound = (steps.weight > 0).float()
        outputs = head.size if self._is_discrete else _COMPONENTS * (1 + head.distribution_size)
        weights = folds.weights * self._is_sound * steps.attention
        recipe = Recipe.for_system(steps.state.shape[1])
        # Unlike most systems, controllers switch and saturate, which a ReLU learns sooner.
        self._fit = EnsembleFit(self._inputs.shape[1], outputs, recipe, weights, generator, relu)

    def learn(self, updates: int, on_update: OnUpdate) -> None:
        self._network = self._fit.train(self._loss, updates, on_update)

    def with_memory(self) -> "LoggedController":
        """Return an untrained controller with a memory if one would help, and otherwise this."""
        known = functional.pad(self._inputs, (1, 0), value=1)
        memory = choose_memory(self._steps, known, self._held_out_errors())
        if not memory:
            return self
        given = self._steps, self._head, self._folds, self._generator
        remembering = LoggedController(*given, memory)
        remembering._forgetful = self
        return remembering

    def driver(self, rows: Tensor, generator: torch.Generator) -> Driver:
        """Return a driver that goes on from these logged rows, as the controller of that time."""
        steps, network, held = self._steps, self._network, self._memories[rows]
        time, last = steps.time[rows], list[Tensor]()

        def drive(state: Tensor, reward: Tensor | None = None) -> Tensor:
            nonlocal held, last
            if last:
                held = self.memory.push(steps, held, last[0], last[1], state)
            last = [state, self._draw(network(self._features(state, held, time)), generator)]
            return last[1]

        return drive

    @torch.no_grad()
    def surprises(self) -> Surprises:
        """Measure the random part of the actions, and whether later actions repeat it.

        A controller ignores its own noise, or counteracts it. An action that answers a lasting
        cause, which the log leaves out, is followed by more of the same. Feedback can mask that, so
        the later actions are also taken without all that the observations explain.

        An action that is held repeats itself, whatever set it. So its surprise counts only as far
        as it foretells more than the next action does, as it would if a drifting cause had set it.
        """
        steps, found = self._steps, self._held_out_errors()
        rows, action = found.rows, steps.action[found.rows]
        # A network's small errors would pass for surprises, so what is predictable goes once more.
        past = long_memory(steps).of_log(steps)
        known = torch.cat([self._inputs[rows], past[rows].flatten(1), action - found.errors], dim=1)
        surprise = _unexplained(action, known)
        changes = past[..., : steps.state.shape[1]].flatten(1)
        observed = torch.cat([self._forgetful._usual_actions(), changes], dim=1)
        plain, without_feedback = (
            self._echo(surprise, rows, known, later)
            for later in (steps.action, _unexplained(steps.action, observed))
        )
        echo = without_feedback.maximum(plain / _ECHO_OF_CYCLES)
        if (is_held := self._are_held(rows)).any():
            known = torch.cat([known, steps.action.roll(-1, 0)[rows][:, is_held]], dim=1)
            lasting = self._echo(_unexplained(action, known), rows, known, steps.action)
            echo = echo.minimum(lasting.where(is_held, echo))
        shares = surprise.var(dim=0) / action.var(dim=0).clamp(min=1e-12)
        share = 0.0 if self._is_linear_when_moving(rows) else shares.max().item()
        return Surprises(share, echo.max().item(), int(echo.argmax()))

    def _echo(self, surprise: Tensor, rows: Tensor, known: Tensor, later: Tensor) -> Tensor:
        """Sum the clear, positive slopes of later values on the surprises at these rows."""
        totals, echo = later.double().cumsum(dim=0), torch.zeros(later.shape[1])
        for first, last in _WINDOWS:
            start, end = ((rows + step).clamp(max=len(later) - 1) for step in (first - 1, last))
            after = _unexplained((totals[end] - totals[start]) / (last - first + 1), known)
            counted = surprise * (self._steps.steps_left[rows, None] >= last)
            products, size = counted * after, counted.square().sum(dim=0).clamp(min=1e-12)
            slope = (products.sum(dim=0) - 2 * products.norm(dim=0)) / size
            echo += (last - first + 1) * slope.clamp(min=0)
        return echo

    def _are_held(self, rows: Tensor) -> Tensor:
        """Return which of the action's features belong to a part that mostly stays put."""
        stays = self._steps.action[rows] == self._steps.action[rows - 1]
        for place in self._head.choices:  # Most flags stay at 0 even if the choice changes.
            stays[:, place] = stays[:, place].all(dim=1, keepdim=True)
        return stays.float().mean(dim=0) > _HOLDS_STILL

    def _is_linear_when_moving(self, rows: Tensor) -> bool:
        """Return whether the actions are exactly linear in the past, except around their limits."""
        action = self._steps.action
        now, before = action[rows], action[rows - 1]
        is_free = (now != before) & (now.abs().maximum(before.abs()) < _AT_LIMIT)
        rows = rows[is_free.all(dim=1)]
        size = self._inputs.shape[1] + 1
        if len(rows) < 10 * size:
            return False
        values = functional.pad(
            torch.cat([self._inputs, action], 1)[rows], (1, 0), value=1
        ).double()
        fitting = values
        for _ in range(_REFITS):
            fitted = values[:, :size] @ solve_ridge(fitting.T @ fitting, size)
            misses = ((values[:, size:] - fitted) / action.std(dim=0)).abs().amax(dim=1)
            fitting = values[misses <= misses.quantile(0.75)]
        return bool(misses.quantile(0.75) < _EXACT)

    def _features(self, state: Tensor, held: Tensor, time: Tensor) -> Tensor:
        time = time.unsqueeze(-1)
        # The logarithm dwells on the start of the log, where a learner changes fastest.
        parts = [self._steps.scaling(state), time, (time / 2 + 0.51).log() + 1]
        if self._memory_scaling:
            parts.append(self._memory_scaling(held.flatten(-2)))
        return torch.cat(parts, dim=-1)

    def _draw(self, outputs: Tensor, generator: torch.Generator) -> Tensor:
        if self._is_discrete:
            return _draw_option(outputs, generator)
        logits, *components = self._mixture(outputs)
        picked = draw_category(logits, generator)[..., None, None]
        mean, log_std, log_chances = (_of_component(one, picked) for one in components)
        amounts = (mean + log_std.exp() * torch.randn(mean.shape, generator=generator)).clamp(-1, 1)
        choices = [_draw_option(log_chances[..., at], generator) for at in self._head.choices]
        return torch.cat([*choices, amounts], dim=2)

    def _usual_actions(self) -> Tensor:
        """Return what it reads at each logged row, beside the action that it expects there."""
        outputs = self._network.first_member()(self._inputs)
        return torch.cat([self._inputs, self._expect(outputs)[0]], dim=1)

    def _expect(self, outputs: Tensor) -> Tensor:
        if self._is_discrete:
            return outputs.softmax(dim=2)
        logits, means, _, log_chances = self._mixture(outputs)
        expected = torch.cat([log_chances.exp(), means.clamp(-1, 1)], dim=3)
        return (logits.softmax(dim=2).unsqueeze(3) * expected).sum(dim=2)

    @torch.no_grad()
    def _held_out_errors(self) -> HeldOutErrors:
        rows = self._folds.held_out(self._is_sound, _TESTED_ROWS)
        return HeldOutErrors.of(
            lambda own: self._expect(self._network(self._inputs[own])), self._steps.action, rows
        )

    def _loss(self, network: MLP, rows: Tensor) -> Tensor:
        outputs, action = network(self._inputs[rows]), self._steps.action[rows]
        if self._is_discrete:
            return -(outputs.log_softmax(dim=2) * action).sum(dim=2).mean()
        logits, means, log_stds, log_chances = self._mixture(outputs)
        chosen, amounts = action.unsqueeze(2).tensor_split([self._head.amounts.start], dim=3)
        misses = ((amounts - means) / log_stds.exp()).square() / 2 + log_stds
        surprises = misses.sum(dim=3) - (log_chances * chosen).sum(dim=3)
        return -(logits.log_softmax(dim=2) - surprises).logsumexp(dim=2).mean()

    def _mixture(self, outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the components' logits, means, log-stds and the log-chances of their options."""
        parts, count = outputs.unflatten(2, (_COMPONENTS, -1)), self._head.amount_count
        means, log_stds, scores = parts[..., 1:].tensor_split([count, 2 * count], dim=3)
        log_chances = [scores[..., place].log_softmax(dim=3) for place in self._head.choices]
        joined = torch.cat(log_chances, dim=3) if log_chances else scores
        return parts[..., 0], means, squashed(log_stds, -4, 1), joined


def _unexplained(targets: Tensor, known: Tensor) -> Tensor:
    """Return what a linear fit to the known columns leaves of the targets."""
    values = functional.pad(torch.cat([known, targets], dim=1), (1, 0), value=1).double()
    size = 1 + known.shape[1]
    return values[:, size:] - values[:, :size] @ solve_ridge(values.T @ values, size)


def _of_component(values: Tensor, picked: Tensor) -> Tensor:
    return values.gather(2, picked.expand(-1, -1, 1, values.shape[3])).squeeze(2)


def _draw_option(logits: Tensor, generator: torch.Generator) -> Tensor:
    return functional.one_hot(draw_category(logits, generator), logits.shape[2]).float()
