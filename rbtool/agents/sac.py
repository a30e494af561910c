"""Soft actor-critic (Haarnoja et al., 2018), for learning online with continuous actions."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.mlp import Layer
from rbtool.agents.policy import Policy
from rbtool.agents.settings import RewardScale
from rbtool.agents.soft_actor_critic import SoftActorCritic
from rbtool.agents.task import Task


class SAC(BaseAgent):
    def __init__(
        self,
        task: Task,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        gamma: float = 0.99,
        actor_lr: float = 3e-4,
        critic_lr: float = 1e-3,
        alpha_lr: float = 1e-3,
        polyak_rate: float = 0.005,
        reward_scale: RewardScale = "auto",
        reward_shift: float = 0.0,
    ) -> None:
        super().__init__(task, locals(), rows_per_state=16)
        self.core = SoftActorCritic(self, backup_samples=1, entropy_backup=True)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core = self.transitions(steps), self.core
        with torch.no_grad():
            target = core.td_target(batch, *core.sample(batch.next_observation, 1))
        q = core.q(batch.observation, batch.action.unsqueeze(0)).squeeze(1)
        td_loss = core.td_loss(q, target)
        core.critic.minimise(batch.average(td_loss).sum())

        actor_metrics = core.improve_actor(core.actor_loss(batch, clone=False))
        return batch.critic_metrics(q, target, td_loss) | actor_metrics

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()

    def explorer(self) -> Policy:
        return self.core.explorer(self.policy)
