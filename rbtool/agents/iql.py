"""Implicit Q-learning (Kostrikov et al., 2022), which values only the data's own actions.

u      = min Qt(s, a) - V(s)
value  = |expectile - 1[u < 0]| * u^2
critic = (Q(s, a) - r - gamma * V(s'))^2
actor  = -min(exp(advantage_weight * u), max_weight) * log pi(a|s)

That is the paper's actor, which `advantage_weight` asks for. By default u is measured against its
own root mean square instead, and counts as at most that much either way.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import AveragingOptions, BaseAgent, CriticOptions, PositiveFraction
from rbtool.agents.transitions import Transitions
from rbtool.errors import InputError
from rbtool.models.heads import ACTION_SPACES, LOG_STD_RANGE
from rbtool.models.networks import HiddenSizes, Layer
from rbtool.models.optimizers import Adam, Learner
from rbtool.models.signature import Task
from rbtool.options import Count, Positive, PositiveOrZero


@dataclass(frozen=True, kw_only=True)
class IQLOptions(CriticOptions, AveragingOptions):
    hidden_sizes: HiddenSizes = (128, 128)
    critic_lr: Positive = 5e-3
    polyak_rate: PositiveFraction = 0.05
    actor_lr: Positive = 2e-3
    expectile: PositiveFraction = 0.7
    """The expectile of Q that V learns. 0.5 is the mean, and 1 is the maximum."""
    advantage_weight: PositiveOrZero | None = None
    """How strongly the actor prefers the better of the data's actions. With 0 it clones them.
    Without one, the advantages are measured against each other."""
    max_weight: Positive = 100.0
    actor_decay_steps: Count | None = None
    """The number of updates over which `actor_lr` falls to 0 along a cosine, if it does."""


class IQL(BaseAgent):
    """Learns an upper expectile of Q, and clones the data's actions weighted by their advantage."""

    options_class = IQLOptions
    options: IQLOptions
    acts_in = ACTION_SPACES

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        critic_lr, actor_lr = self.options.critic_lr, self.options.actor_lr
        head = self.policy.actions
        twins = self.network(1, members=2, takes_action=True)
        self.critic = Learner(twins, critic_lr, self.options.polyak_rate)
        self.value = self.network(1)
        self.value_optimizer = Adam(self.value.flat, critic_lr)
        self.actor = self.network(head.size)
        self.actor_optimizer = Adam(self.actor.flat, actor_lr)
        self.log_std = torch.zeros(head.amount_count, device=task.device, requires_grad=True)
        self.std_optimizer = Adam(self.log_std, actor_lr)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, options = self.transitions(steps), self.options
        action = self.policy.actions.features(batch.action)
        with torch.no_grad():
            target = batch.target(self.value.at(batch.next_observation).view(-1))
            stored_q = self.critic.target.q(batch.observation, action).amin(dim=0)

        advantage = stored_q - self.value.at(batch.observation).view(-1)
        asymmetry = (options.expectile - (advantage < 0).float()).abs()
        value_loss = batch.average(asymmetry * advantage.square())
        self.value_optimizer.minimise(value_loss)

        q = self.critic.network.q(batch.observation, action)
        td_loss = (q - target).square()
        self.critic.minimise(batch.average(td_loss).sum())

        weight = self._preference(advantage.detach()).exp().clamp(max=options.max_weight)
        actor_loss = -(weight * self._log_density(batch)).mean()
        self._improve_actor(actor_loss)

        losses = {"value_loss": value_loss, "actor_loss": actor_loss}
        return batch.critic_metrics(q, target, td_loss) | losses

    def policy_layers(self) -> Sequence[Layer]:
        return self.actor.policy_layers()

    def check_plan(self, updates: int) -> None:
        """Raise if the actor's learning rate would reach 0 before so many more updates."""
        length, planned = self.options.actor_decay_steps, self.updates + updates
        if length is not None and planned > length:
            raise InputError(
                f"The actor would stop learning after agent.actor_decay_steps={length}, and the "
                f"run goes on to update {planned:,}. Raise that, or set it to null."
            )

    def set_rates(self) -> None:
        if (length := self.options.actor_decay_steps) is not None:
            share = (1 + math.cos(math.pi * min(self.updates / length, 1))) / 2
            for optimizer in (self.actor_optimizer, self.std_optimizer):
                optimizer.set_rate(share * self.options.actor_lr)

    def _preference(self, advantage: Tensor) -> Tensor:
        """Return the logarithm of each row's weight in the actor's loss."""
        if self.options.advantage_weight is not None:
            return self.options.advantage_weight * advantage
        # The largest advantages lie where the critics are still most wrong.
        usual = advantage.square().mean().sqrt().clamp(min=1e-8)
        return (advantage / usual).clamp(-1, 1)

    def _log_density(self, batch: Transitions) -> Tensor:
        """Return log pi(a|s). Choices have a softmax, and amounts a Gaussian of shared spread."""
        head, outputs = self.policy.actions, self.actor.at(batch.observation)
        misses = head.features(batch.action)[:, head.amounts] - outputs[:, head.amounts].tanh()
        noise = misses / self.log_std.exp()
        surprise = (0.5 * noise.square() + self.log_std + 0.5 * math.log(2 * math.pi)).sum(dim=1)
        return head.log_prob_of_choices(outputs, batch.action, batch.mask) - surprise

    def _improve_actor(self, loss: Tensor) -> None:
        at_actor, at_log_std = torch.autograd.grad(loss, (self.actor.flat, self.log_std))
        self.actor_optimizer.step(at_actor)
        self.std_optimizer.step(at_log_std)
        self.log_std.detach().clamp_(*LOG_STD_RANGE)
