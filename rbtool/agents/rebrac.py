"""ReBRAC (Tarasov et al., 2023): TD3 whose actor and target are both drawn to the data."""

from collections.abc import Sequence

from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.mlp import Layer
from rbtool.agents.settings import RewardScale
from rbtool.agents.task import Task
from rbtool.agents.twin_delayed import TwinDelayed
from rbtool.data.steps import HAS_NEXT_ACTION, NEXT_ACTION


class ReBRAC(BaseAgent):
    needs = ("reward", "next_action")

    def __init__(
        self,
        task: Task,
        *,
        hidden_sizes: Sequence[int] = (256, 256),
        gamma: float = 0.99,
        actor_lr: float = 1e-3,
        critic_lr: float = 1e-3,
        polyak_rate: float = 0.005,
        actor_penalty: float = 0.05,
        critic_penalty: float = 0.01,
        layer_norm: bool = True,
        target_noise: float = 0.2,
        noise_clip: float = 0.5,
        actor_every: int = 2,
        reward_scale: RewardScale = "auto",
        reward_shift: float = 0.0,
    ) -> None:
        super().__init__(task, locals(), rows_per_state=12)
        self.core = TwinDelayed(self, layer_norm=layer_norm)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core, settings = self.transitions(steps), self.core, self.settings
        next_action, next_q = core.look_ahead(batch)
        stored = self.policy.actions.encode(steps[NEXT_ACTION])
        # An episode's last step has no next action to stay near.
        distance = (next_action - stored).square().sum(dim=1) * steps[HAS_NEXT_ACTION].view(-1)
        target = batch.target(next_q - settings["critic_penalty"] * distance)
        metrics = core.improve_critic(batch, target)

        if self.updates % settings["actor_every"] == 0:
            action, q = core.act(batch, core.critic.network)
            distance = (action - batch.action).square().sum(dim=1)
            loss = settings["actor_penalty"] * distance - core.relative(q.min(dim=0).values)
            metrics |= core.improve_actor(loss.mean())
        return metrics

    def graph_phase(self) -> bool:
        return self.updates % self.settings["actor_every"] == 0

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.actor.network.policy_layers()
