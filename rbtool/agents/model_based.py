"""The model-based agent, which learns a simulator from the log and a policy inside that.

It begins as a clone of the logged behaviour. Each update then runs the policy in the simulator, and
improves it on those runs by proximal policy optimisation (Schulman et al., 2017). The critic reads
the simulator's memory, and the policy only what it observes. docs/model-based.md has the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Annotated, Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import AveragingOptions, BaseAgent
from rbtool.agents.practice import Practice, Runs
from rbtool.models.bootstrap import whitening
from rbtool.models.heads import ACTION_SPACES
from rbtool.models.networks import CPU, MLP, HiddenSizes, Layer, Network
from rbtool.models.optimizers import Adam
from rbtool.models.signature import Task
from rbtool.models.simulator import STAGES
from rbtool.options import Count, Fraction, Positive, PositiveOrZero, Range

CLONING_STEPS = 2000
_CLONING_ROWS, _CLONING_RATE = 256, 3e-3
_MEASURED_ROWS = 8192
_MOST_CLONED_FEATURES = 1 << 26
"""With a long history, cloning goes round fewer batches, so that they fit in memory."""
_LEAST_LOSS = 1e-4
_LEAST_CLONING = 0.1
"""The share of the cloning that the actor gets even where the simulator is exact."""
_FIRST_NOISE, _LEAST_NOISE, _UPDATES_TO_SETTLE = 0.5, 0.15, 30
_EPOCHS, _ACTOR_BATCHES, _CRITIC_BATCHES = 2, 8, 32
_CLIP, _STEP_SHRINKAGE = 0.2, 0.8
_FIRST_RATE, _LOWEST_RATE, _HIGHEST_RATE = 3e-4, 1e-5, 3e-3


@dataclass(frozen=True, kw_only=True)
class ModelBasedOptions(AveragingOptions):
    hidden_sizes: HiddenSizes = (128, 128)
    gamma: Annotated[float, Range(0, 0.9999)] = 0.99
    caution: PositiveOrZero = 1.0
    """A factor on all that holds the policy back. With 0, it trusts the simulator everywhere."""
    run_steps: Count = 64
    """The length of the simulated runs. A batch's size is their number."""
    simulator_updates: Annotated[int, Range(STAGES[0], sum(STAGES))] = sum(STAGES)
    """The most updates that the simulator may take. It stops sooner once it no longer improves."""
    policy_step: Positive = 0.05
    """The KL divergence by which an update should move the policy, if the simulator is sure."""
    critic_lr: Positive = 3e-3
    gae_lambda: Fraction = 0.9
    entropy_weight: PositiveOrZero = 0.005


class Lesson(NamedTuple):
    """Simulated steps, as rows, with what the actor is to learn from each."""

    observation: Tensor
    outputs: Tensor
    noise: Tensor
    """The action was sampled from those outputs of the actor, with this noise."""
    log_prob: Tensor
    advantage: Tensor
    cloned: Tensor
    """The clone's outputs."""
    anchor: Tensor
    """What departing from the clone costs, in the advantage's units."""


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, decay: float) -> Tensor:
    """Return the [steps, runs] lambda-returns. `values` has one more step than the others."""
    later, returns = values[-1], []
    for step in reversed(range(len(rewards))):
        later = rewards[step] + discounts[step] * values[step + 1].lerp(later, decay)
        returns.append(later)
    return torch.stack(returns[::-1])


def clipped_gain(ratio: Tensor, advantage: Tensor) -> Tensor:
    """Return PPO's objective, which pays nothing for changing an action's chance by much."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantage)


class ModelBased(BaseAgent):
    """Trains a policy in a learned simulator, and holds it back where that is unsure."""

    options_class = ModelBasedOptions
    options: ModelBasedOptions
    needs = ("reward", "log")
    acts_in = ACTION_SPACES
    default_updates = 120
    keeps_limits = True
    cuda_graphs = False  # Its updates differ from one to the next.

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(replace(task, device=CPU), **options)
        self.practice = Practice(task, self.policy.signature, self.options.gamma)
        self.limit_costs = self.practice.limit_costs
        """As the agent's own attribute, they are part of its checkpoint."""
        head = self.policy.actions
        self.actor, self.clone = (self.network(head.size) for _ in range(2))
        self.clone.weights.copy_(self.actor.weights)
        self.actor_optimizer = Adam(self.actor.flat, _FIRST_RATE, beta2=0.95)
        self.actor_rate, self.clone_loss = _FIRST_RATE, 0.0
        """The clone's loss is 0 until it has been fitted to this run's log."""
        self.part_losses = torch.ones(len(head.parts)) if len(head.parts) > 1 else None
        """The clone's loss in each part of an action that has several."""
        self.logged_spread = torch.ones(head.amount_count)
        """The share of its range that each continuous action covers in the log."""
        self.whitening = torch.eye(self.policy.encoder.size)
        """The actor and the clone read observations times this."""

        situations = self.practice.situations(_MEASURED_ROWS, self.random.weight_generator)
        self.critic_whitening = whitening(situations)
        sizes = [situations.shape[1], *self.options.hidden_sizes, 1]
        self.critic = MLP(sizes, dtype=self.dtype)
        self.critic.initialise(self.random.weight_generator)
        self.critic.layers[-1][0].mul_(0.1)
        self.critic_optimizer = Adam(self.critic.flat, self.options.critic_lr, beta2=0.99)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        # A stage comes before each of the first updates, so that none of them takes very long.
        self.practice.learn_up_to(self.updates + 2, self.options.simulator_updates)
        if not self.clone_loss:
            self._learn_to_clone()
        runs = self._run(len(steps))
        lesson, returns = self._assess(runs)
        self._improve_actor(lesson)
        self._fit_critic(runs.situation[:-1].flatten(0, 1), returns)
        metrics = {
            "simulated_reward": runs.reward.mean(),
            "simulated_ends": runs.ends.float().mean(),
            "risk": runs.risk.mean(),
            "departure": self._departure(lesson.outputs, lesson.cloned).mean(),
        }
        if self.limit_costs:
            # The policy that is shipped has no noise, and it is the one that must keep the limits.
            trial = self._run(len(steps), explores=False)
            assert trial.limit_flags is not None
            metrics["limit_breaks"] = self.limit_costs.adapt(trial.limit_flags, trial.ends)
        return metrics

    def policy_layers(self) -> Sequence[Layer]:
        if self.policy.own_encoder:
            return self.actor.policy_layers()
        (weight, bias), *others = self.actor.policy_layers()
        return [(weight @ self.whitening.T, bias), *others]

    def start_from_policy(self) -> None:
        super().start_from_policy()  # That cannot reach the first weights, which are whitened.
        if not self.policy.own_encoder:
            first = next(self.policy.parameters())
            self.actor.member_layers(0)[0][0].copy_(first @ self.whitening.T.inverse())
        self.clone_loss = 0.0

    def rows_per_state(self) -> int:
        return 3

    def _run(self, count: int, *, explores: bool = True) -> Runs:
        return self.practice.run(
            lambda observation: self._distribution(observation @ self.whitening),
            count,
            self.options.run_steps,
            self.random.generator,
            explores=explores,
        )

    def _learn_to_clone(self) -> None:
        """Fit the clone to the logged actions, and start a new actor near it."""
        head, generator = self.policy.actions, self.random.generator
        rows = min(CLONING_STEPS * _CLONING_ROWS, _MOST_CLONED_FEATURES // self.policy.encoder.size)
        observations, actions = self.practice.examples(rows, generator)
        if head.amount_count:
            low, high = actions[:, head.amounts].aminmax(dim=0)
            self.logged_spread = ((high - low) / 2).clamp(min=0.01)
        if not (self.updates or self.policy.own_encoder):
            # A controller often answers a small difference of two columns, as from a setpoint.
            # An encoder, though, is written for the columns as they are.
            self.whitening = whitening(observations)
        whitened = (observations @ self.whitening).split(_CLONING_ROWS)
        batches = list(zip(whitened, actions.split(_CLONING_ROWS), strict=True))

        def fit(network: Network, share: float) -> float:
            """Take a share of the cloning's steps, and return the loss in their last tenth."""
            optimizer, losses = Adam(network.flat, _CLONING_RATE, beta2=0.95), []
            count = math.ceil(share * CLONING_STEPS)
            for done, (observation, action) in enumerate(islice(cycle(batches), count)):
                optimizer.set_rate(_CLONING_RATE * min(1, 2 - 2 * done / count))
                optimizer.minimise(loss := head.cloning_loss(network.at(observation), action))
                losses.append(loss.detach())
            return torch.stack(losses[-count // 10 :]).mean().item()

        self.clone_loss = max(fit(self.clone, 1), _LEAST_LOSS)
        if self.part_losses is not None:
            self._measure_parts(observations[:_MEASURED_ROWS], actions[:_MEASURED_ROWS])
        # The actor would be slow to unlearn the log's finer quirks, so it learns them only if it
        # has to keep to them.
        if not self.updates:
            fit(self.actor, max(self.practice.unsureness, _LEAST_CLONING))

    @torch.no_grad()
    def _measure_parts(self, observations: Tensor, actions: Tensor) -> None:
        """Take each part's own loss, so that a random switch does not loosen a steady setpoint."""
        head, outputs = self.policy.actions, self.clone.at(observations @ self.whitening)
        each = zip(head.parts, head.split(outputs), head.split(actions), strict=True)
        losses = [part.cloning_loss(own, part.nearest(taken)) for part, own, taken in each]
        self.part_losses = torch.stack(losses).clamp(min=_LEAST_LOSS)

    def _distribution(self, whitened: Tensor) -> Tensor:
        """Return the outputs to sample from.

        The noise on continuous actions fades. It lasts if the simulator is unsure, since a policy
        that copes with noise also copes with some of the simulator's errors.
        """
        share = max(math.exp(-self.updates / _UPDATES_TO_SETTLE), self.practice.unsureness)
        std = self.logged_spread * (_LEAST_NOISE + share * (_FIRST_NOISE - _LEAST_NOISE))
        return torch.cat([self.actor.at(whitened), std.log().expand(len(whitened), -1)], dim=1)

    def _departure(self, outputs: Tensor, cloned: Tensor) -> Tensor:
        """Return how far the actor is from the clone, as a multiple of how far the log was."""
        head = self.policy.actions
        losses = [self.clone_loss] if self.part_losses is None else self.part_losses.tolist()
        each = zip(head.parts, head.split(outputs[:, : head.size]), head.split(cloned), strict=True)
        departures = zip((part.departure(*pair) for part, *pair in each), losses, strict=True)
        return torch.stack([departure / loss for departure, loss in departures]).mean(dim=0)

    def _value(self, situation: Tensor) -> Tensor:
        outputs = self.critic(situation @ self.critic_whitening).view(-1)
        return self.practice.logged_value + self._value_unit * outputs

    @property
    def _value_unit(self) -> float:
        return 2 / math.sqrt(1 - self.options.gamma)

    @torch.no_grad()
    def _assess(self, runs: Runs) -> tuple[Lesson, Tensor]:
        """Return what the actor is to learn from some runs, and the critic's targets."""
        options = self.options
        observation = runs.observation.flatten(0, 1) @ self.whitening
        outputs, noise = runs.outputs.flatten(0, 1), runs.noise.flatten(0, 1)
        cloned, anchor = self.clone.at(observation), options.caution * runs.anchor.flatten()

        rewards = self.practice.in_typical_rewards(runs.reward) - options.caution * runs.risk
        if self.limit_costs and runs.limit_flags is not None:
            rewards = rewards - self.limit_costs.of(runs.limit_flags)
        values = self._value(runs.situation.flatten(0, 1)).view(-1, runs.reward.shape[1])
        returns = lambda_returns(rewards, options.gamma * ~runs.ends, values, options.gae_lambda)
        advantage = (returns - values[:-1]).flatten()
        spread = advantage.std(correction=0).clamp(min=1e-6)
        _, log_prob = self.policy.actions.sample(outputs, noise)
        advantage = advantage / spread - options.entropy_weight * log_prob
        weighing = advantage - advantage.mean(), cloned, anchor / spread
        return Lesson(observation, outputs, noise, log_prob, *weighing), returns.flatten()

    def _improve_actor(self, lesson: Lesson) -> None:
        """Climb the clipped objective, and adapt the rate to how far the policy has moved."""
        head = self.policy.actions
        self.actor_optimizer.set_rate(self.actor_rate)
        for _ in range(_EPOCHS):
            for rows in self._shuffled(len(lesson.noise), _ACTOR_BATCHES):
                part = Lesson(*(column[rows] for column in lesson))
                outputs = self._distribution(part.observation)
                log_prob = head.log_prob_of_draw(outputs, part.outputs, part.noise)
                ratio = (log_prob - part.log_prob).clamp(-5, 5).exp()
                cost = part.anchor * self._departure(outputs, part.cloned)
                self.actor_optimizer.minimise((cost - clipped_gain(ratio, part.advantage)).mean())
        divergence = (ratio - 1 - ratio.log()).mean().item()
        # Large steps jitter, which matters where the policy has to keep near the clone.
        wanted = self.options.policy_step * (1 - _STEP_SHRINKAGE * self.practice.unsureness)
        rate = self.actor_rate * (1.2 if divergence < wanted else 1 / 1.5)
        self.actor_rate = min(max(rate, _LOWEST_RATE), _HIGHEST_RATE)

    def _fit_critic(self, situation: Tensor, returns: Tensor) -> None:
        for rows in self._shuffled(len(returns), _CRITIC_BATCHES):
            misses = (self._value(situation[rows]) - returns[rows]) / self._value_unit
            self.critic_optimizer.minimise(misses.square().mean())

    def _shuffled(self, count: int, batches: int) -> Sequence[Tensor]:
        return torch.randperm(count, generator=self.random.generator).chunk(batches)
