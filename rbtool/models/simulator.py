"""A simulator that is learned from logged steps.

`Simulator` is an ensemble. Given a situation and an action, each member predicts the change of each
measurement, the reward, and the chance that the episode terminates. Two `Forecaster`s do that, one
for the state and one for the reward, since a network that learns both smooths the reward's peaks.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.bootstrap import Folds, OnUpdate, Recipe, Scaling, evenly_drawn
from rbtool.models.coverage import Coverage
from rbtool.models.forecaster import Forecaster, Guess, Logits
from rbtool.models.jumps import Ending, Modes, Outlook
from rbtool.models.networks import relu
from rbtool.models.structure import HeldOutErrors, Structure, find_structure
from rbtool.models.system import SystemSteps

MOST_FEATURES = 64
"""The simulator is made for states of up to this many features."""

_TESTED_ROWS = 32_000
_FORECASTS = 1024
_REWARD_RECIPE = Recipe((64, 64))
_FEW_YOUNG_STEPS = 0.01
_EXACT_REWARD = 0.01
_MOST_STRETCH = 10


class Situation(NamedTuple):
    """All that the simulator knows of some runs, in tensors of [members, runs, ...]."""

    state: Tensor
    memory: Tensor
    age: Tensor
    """How many steps the memory has seen."""
    row: Tensor
    """The logged row whose outside inputs the state has."""
    time: Tensor
    """The point of the log at which the system is simulated."""
    held_back: Tensor
    """What `Coverage` has kept the state from doing."""


class Prediction(NamedTuple):
    """One simulated step, in tensors of [members, runs, ...]."""

    situation: Situation
    """A draw of what follows."""
    is_outside: Tensor
    """Whether that lies beyond the states that the log covers."""
    is_lost: Tensor
    """Whether it lies so far beyond that the run is taken to terminate."""
    ending: Tensor
    """The chance that the episode terminates."""
    reward_going_on: Tensor
    reward_at_end: Tensor
    luck: Tensor
    """A draw of how far the reward would lie from the expected one."""

    @property
    def reward(self) -> Tensor:
        """The expected reward."""
        return torch.lerp(self.reward_going_on, self.reward_at_end, self.ending)


class Forecast(NamedTuple):
    """Simulated states beside the logged ones, as [1 + steps ahead, stretches, columns]."""

    simulated: Tensor
    logged: Tensor


class Simulator:
    """Learns a system from its steps. `of` makes one, and `learn` makes it more exact."""

    def __init__(
        self, steps: SystemSteps, structure: Structure, folds: Folds, generator: torch.Generator
    ) -> None:
        self.steps, self.structure, self._folds = steps, structure, folds
        self.reward_scaling = Scaling.of(steps.reward[steps.weight > 0])
        self._inputs, self._angles = list(structure.inputs), _angles(steps.state)
        self._following = _rows_to_replay(steps, self._inputs)
        self._memories = structure.memory.of_log(steps)
        self._memory_scaling = Scaling.of(self._memories.flatten(1)) if structure.memory else None
        self._ending = Ending(steps, folds)
        self._always_ends = not steps.continues.any()
        self._tested = folds.held_out(self._ending.attention, _TESTED_ROWS)

        # A terminal step has no successor. Inputs that held still there would give its end away.
        rows = torch.arange(len(steps))
        lenders = (steps.continues + 1e-9).multinomial(len(rows), True, generator=generator)
        changes = (steps.successor - steps.state)[rows.where(steps.continues, lenders)]
        self._change_units = steps.usual_change * changes[steps.continues].any(dim=0)
        features = self._describe(self.start(rows), steps.action, changes[:, self._inputs])
        # In long episodes, the few first steps would only blur the fit with their unknown past.
        is_young = steps.age < structure.memory.lags
        weight = steps.weight * ~(is_young & (is_young.float().mean() < _FEW_YOUNG_STEPS))
        forecaster = partial(
            Forecaster,
            attention=self._ending.attention * steps.attention,
            folds=folds,
            tested=self._tested,
            generator=generator,
            varies_with=features.shape[1] - len(self._inputs) - 1 if structure.drifts else None,
        )
        self._changes = forecaster(
            features,
            (changes / steps.usual_change).float(),
            weight=weight * steps.continues,
            recipe=Recipe.for_system(changes.shape[1]),
            activation=functional.silu,
            keeps_outliers=False,
            is_wanted=torch.tensor([one not in self._inputs for one in range(changes.shape[1])]),
        )
        stepped = (steps.has_few_values & self._changes.is_inexact).nonzero()[:, 0].tolist()
        self._modes = Modes.of_columns(steps, stepped)
        self._logit_counts = [1, *(len(one.values) for one in self._modes)]
        if self._modes or self._ending.is_uncertain:
            self._changes.logits = Logits(sum(self._logit_counts), self._loss_of_jumps)

        self._accounting = (
            None if steps.formula else self._find_accounting(weight * steps.continues)
        )
        self._whitening = _whitening(features[:, : steps.state.shape[1] + steps.action.shape[1]])
        self._rewards = forecaster(
            self._describe_reward(features, steps.terminated.float()),
            self.reward_scaling(steps.reward)[:, None],
            weight=weight,
            recipe=_REWARD_RECIPE,
            activation=relu,
            keeps_outliers=True,
            is_wanted=torch.tensor([not steps.formula and self._accounting is None]),
        )

    @classmethod
    def of(
        cls,
        steps: SystemSteps,
        folds: Folds,
        generator: torch.Generator,
        *,
        updates: int,
        inputs: Sequence[int] = (),
        influenced: Sequence[int] = (),
        on_update: OnUpdate = lambda done, total: None,
    ) -> Self:
        """Return a simulator with the structure that the steps show, trained for so many updates.

        Args:
            inputs: Columns that are known to be outside inputs. It looks for others too.
            influenced: Columns that it must not take for inputs.
        """
        simulator = cls(steps, Structure(), folds, generator)
        for stage in (updates // 3, updates - updates // 3):  # Two stages show its progress.
            simulator.learn(stage, on_update)
        if steps.continues.any():
            structure = find_structure(steps, simulator._held_out_errors(), inputs, influenced)
            if structure != simulator.structure:
                simulator = cls(steps, structure, folds, generator)
                simulator.learn(updates, on_update)
        return simulator

    @property
    def uses_network(self) -> bool:
        """Whether it is more than linear fits, which further learning does not change."""
        return self._changes.uses_network or self._rewards.uses_network

    @property
    def is_linear(self) -> bool:
        """Whether no network predicts the changes of the state better than a linear fit does."""
        return not self._changes.trust.any()

    def learn(self, updates: int, on_update: OnUpdate = lambda done, total: None) -> None:
        """Train for so many more updates. A copy that was made before stays as it is."""
        self._changes, self._rewards = copy.copy(self._changes), copy.copy(self._rewards)
        self._changes.learn(updates, on_update)
        self._rewards.learn(updates // 2, on_update)
        self._coverage = Coverage(self.steps, is_linear=self._changes.trust == 0)

        # Simulated noise is drawn from these errors, so it keeps its true shape.
        rows, errors = self._tested, torch.cat([self._changes.noise, self._rewards.noise], dim=2)
        goes_on = self.steps.continues[rows]
        errors = errors[goes_on] if goes_on.any() else errors.flatten(0, 1)
        self._errors = errors - errors.mean(dim=0)
        self._noise_sizes = self._errors[:, :-1].square().mean(dim=0).sqrt()
        if self._ending.is_uncertain:
            features = self._changes.features[rows]
            with torch.no_grad():
                outlook = self._outlook(self.steps.state[rows], features, self._changes(features))
            self._ending_rule = self._ending.choose_rule(outlook, rows)

    def start(self, rows: Tensor) -> Situation:
        """Return the situations at these logged rows."""
        steps = self.steps
        state, memory, age = steps.state[rows], self._memories[rows], steps.age[rows]
        return Situation(state, memory, age, rows, steps.time[rows], held_back=torch.zeros(()))

    @torch.no_grad()
    def step(self, now: Situation, action: Tensor, generator: torch.Generator) -> Prediction:
        """Advance each member's own runs by a step."""
        inputs = self._inputs
        replayed = self.steps.state[self._following[now.row]][..., inputs]
        features = self._describe(now, action, replayed - now.state[..., inputs])
        errors = self._errors[torch.randint(len(self._errors), now.row.shape, generator=generator)]
        change = self._changes(features)
        moved = now.state + change.mean.addcmul(change.std, errors[..., :-1]) * self._change_units
        for modes, logits in zip(self._modes, self._split(change.logits)[1:], strict=True):
            moved[..., modes.columns] = modes.draw(now.state, logits, generator)
        if len(self._angles):  # Or else small errors would add up, and lead off the circle.
            moved[..., self._angles] = functional.normalize(moved[..., self._angles], dim=-1)
        moved[..., inputs] = replayed
        state, held_back, is_outside, is_lost = self._coverage.place(moved, now.held_back)
        if self._ending.is_uncertain:
            outlook = self._outlook(now.state, features, change)
            ending = self._ending.chance(self._ending_rule, outlook)
        else:
            ending = torch.full_like(state[..., 0], self._always_ends)

        luck = torch.zeros_like(ending)
        if formula := self.steps.formula:
            going_on = formula(now.state, action, state)
        elif self._accounting is not None:
            made = ((state - now.state) / self.steps.usual_change).float()
            entries = functional.pad(torch.cat([features, made], dim=2), (1, 0), value=1)
            going_on = self.reward_scaling.undo((entries @ self._accounting)[..., 0].double())
            going_on = going_on.clamp(*self._coverage.reward_range)
        else:
            going_on, spread = self._expect_reward(features, terminated=False)
            luck = (going_on + spread * errors[..., -1]).clamp(
                *self._coverage.reward_range
            ) - going_on
        at_end = self._expect_reward(features, terminated=True)[0] if ending.any() else going_on
        after = self.after(now, action, state)._replace(held_back=held_back)
        return Prediction(
            after, is_outside, is_lost, ending.maximum(is_lost), going_on, at_end, luck
        )

    def after(self, now: Situation, action: Tensor, state: Tensor) -> Situation:
        """Return the situations once these actions have led to these states."""
        memory = self.structure.memory.push(self.steps, now.memory, now.state, action, state)
        return now._replace(
            state=state, memory=memory, age=now.age + 1, row=self._following[now.row]
        )

    def features(self, now: Situation, action: Tensor) -> Tensor:
        """Return all that is known before a step, standardised. The state and action come first."""
        parts = [self.steps.scaling(now.state), 2 * action]
        if self._memory_scaling:
            parts += [self._memory_scaling(now.memory.flatten(-2)), 4 / (1 + now.age.unsqueeze(-1))]
        if self.structure.drifts:
            parts.append(now.time.unsqueeze(-1))
        return torch.cat(parts, dim=-1)

    def forecast(self, length: int) -> Forecast:
        """Simulate held-out stretches under their logged actions, for up to so many steps."""
        steps, disturbances = self.steps, torch.Generator().manual_seed(0)
        is_whole = steps.continues
        for ahead in range(1, length):
            longer = is_whole & (steps.steps_left >= ahead) & steps.continues.roll(-ahead)
            if longer.sum() < steps.continues.sum() / 2:
                length = ahead
                break
            is_whole = longer
        rows = self._folds.held_out(is_whole.float(), _FORECASTS)
        now, simulated, logged = self.start(rows), [steps.state[rows]], [steps.state[rows]]
        for ahead in range(length):
            now = self.step(now, steps.action[rows + ahead], disturbances).situation
            simulated.append(now.state)
            logged.append(steps.successor[rows + ahead])
        return Forecast(*(torch.stack(one).flatten(1, 2) for one in (simulated, logged)))

    def _describe(self, now: Situation, action: Tensor, input_changes: Tensor) -> Tensor:
        """Return what a step is predicted from. That includes where the outside inputs go."""
        if not self._inputs:
            return self.features(now, action)
        changes = (input_changes / self.steps.usual_change[self._inputs]).float()
        return torch.cat([self.features(now, action), changes], dim=-1)

    def _find_accounting(self, weight: Tensor) -> Tensor | None:
        """Return the coefficients of a reward that is exactly linear once the successor is known.

        Many are, such as sales less the cost of the stock, though what to expect of them is curved.
        """
        entries = torch.cat([self._changes.features, self._changes.targets], dim=1)
        entries = functional.pad(entries, (1, 0), value=1)
        rewards = self.reward_scaling(self.steps.reward)[:, None]
        coefficients = self._folds.fit_linearly(entries, rewards, weight).float()
        misses = (entries @ coefficients.mean(dim=0) - rewards)[weight > 0]
        is_exact = len(misses) > 10 * entries.shape[1] and misses.abs().max() < _EXACT_REWARD
        return coefficients if is_exact else None

    def _describe_reward(self, features: Tensor, terminated: Tensor) -> Tensor:
        present, others = features.tensor_split([len(self._whitening.mean)], dim=-1)
        whitened = (present - self._whitening.mean) @ self._whitening.matrix
        return torch.cat([whitened, others, terminated.unsqueeze(-1)], dim=-1)

    def _expect_reward(self, features: Tensor, *, terminated: bool) -> tuple[Tensor, Tensor]:
        """Return the mean and the deviation of the reward."""
        flags = features.new_full(features.shape[:2], terminated)
        mean, std, _ = self._rewards(self._describe_reward(features, flags))
        reward = self.reward_scaling.undo(mean[..., 0].double()).clamp(*self._coverage.reward_range)
        return reward, std[..., 0] * self.reward_scaling.std

    def _outlook(self, state: Tensor, features: Tensor, change: Guess) -> Outlook:
        successor = state + change.mean * self._change_units
        spread = change.std * self._noise_sizes * self._change_units
        return Outlook(features, self._split(change.logits)[0].squeeze(2), successor, spread)

    def _split(self, logits: Tensor | None) -> Sequence[Tensor]:
        """Return the logit of terminating, and those of each group of modes."""
        return [torch.empty(0)] if logits is None else logits.split(self._logit_counts, dim=2)

    def _loss_of_jumps(self, logits: Tensor, rows: Tensor) -> Tensor:
        ending_logits, *mode_logits = self._split(logits)
        loss = self._ending.loss(ending_logits.squeeze(2), rows) * self._ending.is_uncertain
        for modes, own in zip(self._modes, mode_logits, strict=True):
            loss = loss + (modes.surprise(own, rows) * self.steps.continues[rows]).mean()
        return loss

    @torch.no_grad()
    def _held_out_errors(self) -> HeldOutErrors:
        """Return the errors in each column's change, and last in the reward if that is learned."""
        rows = self._folds.held_out(self.steps.weight * self.steps.continues, _TESTED_ROWS)
        parts = [self._changes, self._rewards][: 1 + bool(self._rewards.is_inexact)]

        def predict(rows: Tensor) -> Tensor:
            return torch.cat([one(one.features[rows]).mean for one in parts], dim=2)

        found = HeldOutErrors.of(predict, torch.cat([one.targets for one in parts], dim=1), rows)
        # While the networks improve, the past stands in for what they have yet to learn.
        unlearned = (2 * torch.cat([one.progress for one in parts])).clamp(max=0.5)
        return found._replace(slack=found.slack.maximum(unlearned * found.errors.square().mean(0)))


class _Whitening(NamedTuple):
    mean: Tensor
    matrix: Tensor


def _whitening(values: Tensor) -> _Whitening:
    """Stretch the directions in which the log is thin, such as the distance from a setpoint."""
    variances, directions = torch.linalg.eigh(values.T.cov())
    stretched = directions / (variances + _MOST_STRETCH**-2).sqrt()
    return _Whitening(values.mean(dim=0), stretched @ directions.T)


def _angles(states: Tensor) -> Tensor:
    """Return the [angles, 2] pairs of columns that are the sine and the cosine of an angle."""
    squares = states[:: 1 + len(states) // 500].square()
    misses = (squares[:, :, None] + squares[:, None] - 1).abs().amax(dim=0)
    return (misses < 1e-4).triu(diagonal=1).nonzero()


def _rows_to_replay(steps: SystemSteps, inputs: list[int]) -> Tensor:
    """Return the row whose inputs follow each row's.

    At the end of a stretch, they go on from the most alike row that has a future.
    """
    rows, is_last = torch.arange(len(steps)), steps.steps_left == 0
    following = rows.where(is_last, rows + 1)
    early = rows[steps.steps_left > steps.age]
    if inputs and len(early):
        early = early[evenly_drawn(torch.ones(1, len(early)), 4096)[0]]
        values = steps.scaling(steps.state)[:, inputs]
        parts = values[is_last].split(1024)
        alike = torch.cat([torch.cdist(part, values[early]).argmin(dim=1) for part in parts])
        following[is_last] = early[alike] + 1
    return following
