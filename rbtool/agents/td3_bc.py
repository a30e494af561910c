"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor is also drawn to the data's actions."""

from collections.abc import Sequence

from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.mlp import Layer
from rbtool.agents.settings import RewardScale
from rbtool.agents.task import Task
from rbtool.agents.twin_delayed import TwinDelayed


class TD3BC(BaseAgent):
    def __init__(
        self,
        task: Task,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        gamma: float = 0.99,
        actor_lr: float = 3e-4,
        critic_lr: float = 3e-4,
        polyak_rate: float = 0.005,
        q_weight: float = 2.5,
        target_noise: float = 0.2,
        noise_clip: float = 0.5,
        actor_every: int = 2,
        reward_scale: RewardScale = "auto",
        reward_shift: float = 0.0,
    ) -> None:
        super().__init__(task, locals(), rows_per_state=12)
        self.core = TwinDelayed(self)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core = self.transitions(steps), self.core
        _, next_q = core.look_ahead(batch)
        metrics = core.improve_critic(batch, batch.target(next_q))

        if self.updates % self.settings["actor_every"] == 0:
            action, q = core.act(batch, core.critic.network.first_member())
            cloning = (action - batch.action).square().mean()
            loss = cloning - self.settings["q_weight"] * core.relative(q).mean()
            metrics |= core.improve_actor(loss)
        return metrics

    def graph_phase(self) -> bool:
        return self.updates % self.settings["actor_every"] == 0

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.actor.network.policy_layers()
