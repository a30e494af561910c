"""Double Q-learning, for discrete actions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from rbtool.agents.base import BaseAgent
from rbtool.agents.learner import Learner
from rbtool.agents.masks import only_allowed
from rbtool.agents.mlp import Layer
from rbtool.agents.state import Stateful
from rbtool.agents.transitions import Transitions


class DoubleQ(Stateful):
    """One network that gives every action's value. Values are [1, ..., B], as for one critic."""

    STATE = ("critic",)

    def __init__(self, agent: BaseAgent) -> None:
        network, settings = agent.network(agent.policy.actions.size), agent.settings
        self.huber_delta: float = settings["huber_delta"]
        self.critic = Learner(network, settings["critic_lr"], settings["polyak_rate"])

    def q(self, observation: Tensor) -> Tensor:
        """[1, actions, B]."""
        return self.critic.network.at(observation).transpose(1, 2).contiguous()

    @torch.no_grad()
    def td_target(self, batch: Transitions) -> Tensor:
        """r + gamma * Qt(s', argmax Q(s', .)), among the actions that are allowed in s'."""
        choices = only_allowed(self.critic.network.at(batch.next_observation), batch.next_mask)
        best = choices.max(dim=2, keepdim=True).indices
        return batch.target(self.critic.target.at(batch.next_observation).gather(2, best).view(-1))

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return functional.huber_loss(
            q, target.expand_as(q), reduction="none", delta=self.huber_delta
        )

    def policy_layers(self) -> Sequence[Layer]:
        """The averaged weights, whose greedy action is far steadier than the latest weights'."""
        return self.critic.target.policy_layers()
