"""A simulator that is learned from logged steps.

`Simulator` is an ensemble. Given a situation and an action, each member predicts the change of each
measurement, the reward, and the chance that the episode terminates. Its `Structure` says what it
reads besides the present state, and its `Coverage` what it does beyond the logged states.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.models.bootstrap import Folds, OnUpdate, Recipe, Resamples, Scaling, evenly_drawn
from rbtool.models.coverage import Coverage
from rbtool.models.forecaster import Forecaster, Guess, Logits
from rbtool.models.jumps import Ending, Modes, Outlook
from rbtool.models.reward_model import RewardModel, Rewards
from rbtool.models.structure import HeldOutErrors, Structure, differs_by_episode, find_structure
from rbtool.models.system import SystemSteps

MOST_FEATURES = 64
"""The simulator is made for states of up to this many features."""

STAGES = (500, 1000, 2000, 4000, 8000)
"""The updates in each stage of learning. Whoever uses a simulator stops once it is good enough."""

GREAT_DOUBT = 0.04
"""Networks that disagree so much on a typical step also share errors, which add up over a run."""

_LEAST_DOUBT = 1e-3
_OWN_FAULT = 0.4
"""Members that disagree by so large a share of what they miss have more to learn than noise."""
_TESTED_ROWS = 32_000
_DOUBTED_ROWS = 2048
_FORECASTS = 1024
_FEW_YOUNG_STEPS = 0.01


class Situation(NamedTuple):
    """All that the simulator knows of some runs, in tensors of [members, runs, ...]."""

    state: Tensor
    previous: Tensor
    """The state and the action of the step before, or NaN where an episode begins."""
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
    overreach: Tensor
    """How near it comes to the log's end on a side where the reward rises. See `Coverage`."""
    ending: Tensor
    """The chance that the episode terminates."""
    rewards: Rewards
    features: Tensor
    """What the step was predicted from."""

    @property
    def reward(self) -> Tensor:
        """The expected reward."""
        return torch.lerp(self.rewards.going_on, self.rewards.at_end, self.ending)

    @property
    def reward_going_on(self) -> Tensor:
        """A draw of the reward if the episode goes on, which a policy may read at its next step."""
        return self.rewards.going_on + self.rewards.luck

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return a draw of the reward, and of whether the episode terminates."""
        ends = torch.rand(self.ending.shape, generator=generator) < self.ending
        return self.rewards.at_end.where(ends, self.rewards.going_on) + self.rewards.luck, ends


class Sureness(NamedTuple):
    """How sure a simulator is of the logged steps."""

    typical_doubt: float
    rare_doubt: float
    """The doubt that only one step in a hundred exceeds."""
    own_fault: float
    """It is 1 if the errors are the simulator's own, and falls toward 0 as the system's noise
    outweighs the doubt. Such members have learned what the log can tell."""
    roughness: float
    """The networks' typical doubt, as far as it is their own fault, in units of `GREAT_DOUBT`."""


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
        is_stepped = steps.has_few_values & self._changes.is_inexact
        # However well a fit predicts a category, only a draw gives exactly one of its labels.
        flags = [one for own in steps.categories for one in own if one not in self._inputs]
        is_stepped[flags] = self._change_units[flags] > 0
        self._modes = Modes.of_columns(steps, is_stepped.nonzero()[:, 0].tolist())
        self._logit_counts = [1, *(len(one.values) for one in self._modes)]
        if self._modes or self._ending.is_uncertain:
            self._changes.logits = Logits(sum(self._logit_counts), self._loss_of_jumps)
        self._rewards = RewardModel(steps, self._changes, weight, folds, forecaster)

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
            structure = find_structure(steps, simulator.held_out_errors(), inputs, influenced)
            if structure != simulator.structure:
                simulator = cls(steps, structure, folds, generator)
                simulator.learn(updates, on_update)
        return simulator

    @property
    def uses_network(self) -> bool:
        """Whether it is more than linear fits, which further learning does not change."""
        return self._changes.uses_network or self._rewards.forecaster.uses_network

    @property
    def is_linear(self) -> bool:
        """Whether no network predicts the changes of the state better than a linear fit does."""
        return not self._changes.trust.any()

    @property
    def is_improving(self) -> bool:
        """Whether the last stage took much off an error that still matters."""
        return self._changes.is_improving or self._rewards.forecaster.is_improving

    def episodes_differ(self) -> bool:
        """Return whether the episodes seem to come from unlike systems, which it would average."""
        return not self._always_ends and differs_by_episode(self.steps, self.held_out_errors())

    def learn(self, updates: int, on_update: OnUpdate = lambda done, total: None) -> None:
        """Train for so many more updates. A copy that was made before stays as it is."""
        self._changes = self._changes.learned(updates, on_update)
        self._rewards = self._rewards.learned(updates // 2, on_update)
        self._coverage = Coverage(self.steps, self._changes.trust == 0, self._angles.flatten())

        # Simulated noise is drawn from these errors, so it keeps its true shape.
        rows = self._tested
        errors = torch.cat([self._changes.noise, self._rewards.forecaster.noise], dim=2)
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
        previous, time = steps.previous(rows), steps.time[rows]
        return Situation(state, previous, memory, age, rows, time, held_back=torch.zeros(()))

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
        state, held_back, is_outside, is_lost, overreach = self._coverage.place(
            moved, now.held_back
        )
        if self._ending.is_uncertain:
            outlook = self._outlook(now.state, features, change)
            ending = self._ending.chance(self._ending_rule, outlook)
        else:
            ending = torch.full_like(state[..., 0], self._always_ends)

        rewards = self._rewards(
            features,
            now.state,
            action,
            state,
            previous=now.previous,
            noise=errors[..., -1:],
            limits=self._coverage.reward_range,
            may_end=bool(ending.any()),
        )
        after = self.after(now, action, state)._replace(held_back=held_back)
        return Prediction(
            after, is_outside, is_lost, overreach, ending.maximum(is_lost), rewards, features
        )

    @torch.no_grad()
    def doubt(self, features: Tensor) -> Tensor:
        """Return how far two members disagree on each step's change, in units of a usual change.

        Where every episode is one step, it is how far they disagree on the reward, in deviations.

        Args:
            features: Those of a `Prediction`. Each member's steps are also put to the next member.
        """
        one_step = partial(self._rewards.forecast, terminated=True)
        predict = one_step if self._always_ends else self._changes
        gaps = predict(features).mean - predict(features.roll(1, 0)).mean.roll(-1, 0)
        if not self._always_ends:
            gaps[..., self._inputs] = 0
        distances: Tensor = gaps.norm(dim=-1)
        return distances

    def sureness(self, generator: torch.Generator) -> Sureness:
        """Measure its `doubt` about a sample of the logged steps, beside its held-out errors."""
        weights = self.steps.weight.expand(len(self._tested), -1)
        rows = Resamples(weights).draw(_DOUBTED_ROWS, generator)
        step = self.step(self.start(rows), self.steps.action[rows], generator)
        doubts = self.doubt(step.features).clamp(min=_LEAST_DOUBT)
        typical = doubts.median().item()
        own_fault = min(typical / max(self._typical_miss(), _LEAST_DOUBT) / _OWN_FAULT, 1) ** 4
        roughness = 0.0 if self.is_linear else own_fault * typical / GREAT_DOUBT
        return Sureness(typical, doubts.quantile(0.99).item(), own_fault, roughness)

    @torch.no_grad()
    def held_out_errors(self) -> HeldOutErrors:
        """Return the errors in each column's change, and last in the reward if that is learned."""
        rows = self._folds.held_out(self.steps.weight * self.steps.continues, _TESTED_ROWS)
        rewards = self._rewards.forecaster
        parts = [self._changes, rewards] if rewards.is_inexact else [self._changes]

        def predict(rows: Tensor) -> Tensor:
            return torch.cat([one(one.features[rows]).mean for one in parts], dim=2)

        found = HeldOutErrors.of(predict, torch.cat([one.targets for one in parts], dim=1), rows)
        # While the networks improve, the past stands in for what they have yet to learn.
        unlearned = (2 * torch.cat([one.progress for one in parts])).clamp(max=0.5)
        return found._replace(slack=found.slack.maximum(unlearned * found.errors.square().mean(0)))

    def after(self, now: Situation, action: Tensor, state: Tensor) -> Situation:
        """Return the situations once these actions have led to these states."""
        memory = self.structure.memory.push(self.steps, now.memory, now.state, action, state)
        previous, row = torch.cat([now.state, action], dim=-1), self._following[now.row]
        return now._replace(state=state, previous=previous, memory=memory, age=now.age + 1, row=row)

    def features(self, now: Situation, action: Tensor) -> Tensor:
        """Return all that is known before a step, standardised. The state and action come first."""
        features, formula = self._causes(now, action), self.steps.formula
        if not (formula and formula.recalled):
            return features
        # What a reward reads of the step before moves no state, but it does change a value.
        state, taken = now.previous.tensor_split([now.state.shape[-1]], dim=-1)
        previous = torch.cat([self.steps.scaling(state), 2 * taken.float()], dim=-1)
        return torch.cat([features, previous[..., formula.recalled].nan_to_num()], dim=-1)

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

    @torch.no_grad()
    def _typical_miss(self) -> float:
        """Return its median error on held-out steps, noise included, in the units of `doubt`."""
        rows, changes = self._tested, self._changes
        misses = changes.targets[rows] - changes(changes.features[rows]).mean
        misses[..., self._inputs] = 0
        sizes = misses.norm(dim=-1)[self.steps.continues[rows]]
        return float(sizes.median()) if len(sizes) else 0.0

    def _causes(self, now: Situation, action: Tensor) -> Tensor:
        """Return those `features` on which the next state may depend."""
        parts = [self.steps.scaling(now.state), 2 * action]
        if self._memory_scaling:
            parts += [self._memory_scaling(now.memory.flatten(-2)), 4 / (1 + now.age.unsqueeze(-1))]
        if self.structure.drifts:
            parts.append(now.time.unsqueeze(-1))
        return torch.cat(parts, dim=-1)

    def _describe(self, now: Situation, action: Tensor, input_changes: Tensor) -> Tensor:
        """Return what a step is predicted from. That includes where the outside inputs go."""
        if not self._inputs:
            return self._causes(now, action)
        changes = (input_changes / self.steps.usual_change[self._inputs]).float()
        return torch.cat([self._causes(now, action), changes], dim=-1)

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
