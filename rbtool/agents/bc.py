"""Behaviour cloning: the data's actions as labels. It reads no rewards and no successors."""

from collections.abc import Sequence

from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor
from torch.nn import functional

from rbtool.agents.base import BaseAgent
from rbtool.agents.masks import allowed_with, only_allowed
from rbtool.agents.mlp import Layer
from rbtool.agents.optimizer import Adam
from rbtool.agents.task import Task
from rbtool.data.steps import ACTION, OBSERVATION


class BC(BaseAgent):
    needs = ()
    acts_in = (spaces.Box, spaces.Discrete)

    def __init__(
        self, task: Task, *, hidden_sizes: Sequence[int] = (256, 256), actor_lr: float = 1e-3
    ) -> None:
        super().__init__(task, locals(), rows_per_state=3)
        self.actor = self.network(self.policy.actions.size)
        self.optimizer = Adam(self.actor.flat, actor_lr)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        policy = self.policy
        observation = policy.encoder([steps.get(OBSERVATION + k) for k in policy.encoder.shapes])
        action = policy.actions.encode(steps.get(ACTION))
        outputs = self.actor.at(observation).squeeze(0)
        if isinstance(policy.action_space, spaces.Discrete):
            scores = only_allowed(outputs, allowed_with(action, policy.mask_in(steps)))
            loss = functional.cross_entropy(scores, action)
        else:
            loss = functional.mse_loss(outputs.tanh(), action)
        self.optimizer.minimise(loss)
        return {"actor_loss": loss}

    def policy_layers(self) -> Sequence[Layer]:
        return self.actor.policy_layers()
