"""Implicit Q-learning (Kostrikov et al., 2022), which values only the data's own actions."""

import math
from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.gaussian import LOG_STD_RANGE
from rbtool.agents.learner import Learner
from rbtool.agents.mlp import Layer
from rbtool.agents.optimizer import Adam
from rbtool.agents.settings import RewardScale
from rbtool.agents.task import Task
from rbtool.agents.transitions import Transitions
from rbtool.errors import InputError


class IQL(BaseAgent):
    def __init__(
        self,
        task: Task,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        gamma: float = 0.99,
        actor_lr: float = 3e-4,
        critic_lr: float = 3e-4,
        polyak_rate: float = 0.005,
        expectile: float = 0.7,
        advantage_weight: float = 3.0,
        max_weight: float = 100.0,
        actor_decay_steps: int | None = None,
        reward_scale: RewardScale = "auto",
        reward_shift: float = 0.0,
    ) -> None:
        super().__init__(task, locals(), rows_per_state=15)
        self.critic = Learner(self.network(1, members=2, takes_action=True), critic_lr, polyak_rate)
        self.value = self.network(1)
        self.value_optimizer = Adam(self.value.flat, critic_lr)
        self.actor = self.network(self.policy.actions.size)
        self.log_std = torch.zeros(self.policy.actions.size, device=task.device, requires_grad=True)
        self.actor_optimizer = Adam(self.actor.flat, actor_lr)
        self.std_optimizer = Adam(self.log_std, actor_lr)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, settings = self.transitions(steps), self.settings
        observation, action = batch.observation, batch.action.unsqueeze(0)
        with torch.no_grad():
            target = batch.target(self.value.at(batch.next_observation).view(-1))
            stored_q = self.critic.target.q(observation, action).amin(dim=0).view(-1)

        advantage = stored_q - self.value.at(observation).view(-1)
        side = (settings["expectile"] - (advantage < 0).float()).abs()
        value_loss = batch.average(side * advantage.square())
        self.value_optimizer.minimise(value_loss)

        q = self.critic.network.q(observation, action).squeeze(1)
        td_loss = (q - target).square()
        self.critic.minimise(batch.average(td_loss).sum())

        weight = (settings["advantage_weight"] * advantage.detach()).exp()
        actor_loss = -(weight.clamp(max=settings["max_weight"]) * self.log_density(batch)).mean()
        self._step_actor(actor_loss)

        losses = {"value_loss": value_loss, "actor_loss": actor_loss}
        return batch.critic_metrics(q, target, td_loss) | losses

    def log_density(self, batch: Transitions) -> Tensor:
        """Of the stored actions, under a Gaussian around the policy's with one spread for all s."""
        mean, log_std = self.actor.at(batch.observation)[0].tanh(), self.log_std
        noise = (batch.action - mean) / log_std.exp()
        return -(0.5 * noise.square() + log_std + 0.5 * math.log(2 * math.pi)).sum(dim=1)

    def policy_layers(self) -> Sequence[Layer]:
        return self.actor.policy_layers()

    def check_plan(self, updates: int) -> None:
        length, planned = self.settings["actor_decay_steps"], self.updates + updates
        if length is not None and planned > length:
            raise InputError(
                f"The actor would stop learning after agent.actor_decay_steps={length}, and the "
                f"run goes on to update {planned:,}. Raise that, or set it to null."
            )

    def set_rates(self) -> None:
        if (length := self.settings["actor_decay_steps"]) is not None:
            share = (1 + math.cos(math.pi * min(self.updates / length, 1))) / 2
            for optimizer in (self.actor_optimizer, self.std_optimizer):
                optimizer.set_rate(share * self.settings["actor_lr"])

    def _step_actor(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, (self.actor.flat, self.log_std))
        optimizers = self.actor_optimizer, self.std_optimizer
        for optimizer, gradient in zip(optimizers, gradients, strict=True):
            optimizer.step(gradient)
        self.log_std.detach().clamp_(*LOG_STD_RANGE)
