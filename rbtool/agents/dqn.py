"""Double DQN (van Hasselt et al., 2016), for learning online with discrete actions."""

from collections.abc import Sequence

from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.double_q import DoubleQ
from rbtool.agents.mlp import Layer
from rbtool.agents.settings import RewardScale
from rbtool.agents.task import Task


class DQN(BaseAgent):
    acts_in = (spaces.Discrete,)

    def __init__(
        self,
        task: Task,
        *,
        hidden_sizes: Sequence[int] = (128, 128),
        gamma: float = 0.99,
        critic_lr: float = 1e-3,
        polyak_rate: float = 0.005,
        huber_delta: float = 100.0,
        reward_scale: RewardScale = "auto",
        reward_shift: float = 0.0,
    ) -> None:
        super().__init__(task, locals(), rows_per_state=5)
        self.core = DoubleQ(self)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core = self.transitions(steps), self.core
        target = core.td_target(batch)
        q = core.q(batch.observation).gather(1, batch.action.view(1, 1, -1)).squeeze(1)
        td_loss = core.td_loss(q, target)
        core.critic.minimise(batch.average(td_loss).sum())
        return batch.critic_metrics(q, target, td_loss)

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()
