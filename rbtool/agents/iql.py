"""Implicit Q-learning (Kostrikov et al., 2022), which values only the data's own actions.

    u      = min Qt(s, a) - V(s)
    value  = |expectile - 1[u < 0]| * u^2
    critic = (Q(s, a) - r - gamma * V(s'))^2
    actor  = -min(exp(advantage_weight * u), max_weight) * log pi(a|s)

The formulas are the same for discrete actions, which the critics read one-hot. It departs from the
paper in two ways:

- By default u is measured against the batch's other advantages, as `weighted_cloning` describes.
- All three losses take V as it was before the update, so V's step need not come first.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import PositiveFraction
from rbtool.agents.weighted_cloning import WeightedCloning, WeightedCloningOptions
from rbtool.errors import InputError
from rbtool.models.optimizers import Adam
from rbtool.models.signature import Task
from rbtool.options import Count


@dataclass(frozen=True, kw_only=True)
class IQLOptions(WeightedCloningOptions):
    expectile: PositiveFraction = 0.7
    """The expectile of Q that V learns. 0.5 is the mean, and 1 is the maximum."""
    actor_decay_steps: Count | None = None
    """The number of updates over which `actor_lr` falls to 0 along a cosine, if it does."""


class IQL(WeightedCloning):
    """Learns an upper expectile of Q, and clones the data's actions weighted by their advantage."""

    options_class = IQLOptions
    options: IQLOptions

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.make_critics()
        self.value = self.network(1)
        self.value_optimizer = Adam(self.value.flat, self.options.critic_lr)
        self.make_actor()
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch = self.transitions(steps)
        with torch.no_grad():
            target = batch.target(self.value.at(batch.next_observation).view(-1))
            action = self.policy.actions.features(batch.action)
            stored_q = self.critic.target.q(batch.observation, action).amin(dim=0)

        advantage = stored_q - self.value.at(batch.observation).view(-1)
        asymmetry = (self.options.expectile - (advantage < 0).float()).abs()
        value_loss = batch.average(asymmetry * advantage.square())
        self.value_optimizer.minimise(value_loss)

        metrics = self.improve_critics(batch, target) | {"value_loss": value_loss}
        return metrics | self.improve_actor(batch, advantage)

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
