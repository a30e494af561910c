"""Double DQN (van Hasselt et al., 2016), for learning online with discrete actions.

    y      = r + gamma * Qt(s', argmax Q(s', .))
    critic = huber(Q(s, a) - y)

`DoubleQ` holds the network and these formulas, which discrete CQL builds on too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor
from torch.nn import functional

from rbtool.agents.base import BaseAgent, CriticOptions
from rbtool.agents.transitions import Transitions
from rbtool.models.networks import HiddenSizes, Layer
from rbtool.models.optimizers import Learner
from rbtool.models.signature import Task
from rbtool.models.state import Stateful
from rbtool.options import Positive


@dataclass(frozen=True, kw_only=True)
class DQNOptions(CriticOptions):
    hidden_sizes: HiddenSizes = (128, 128)
    critic_lr: Positive = 1e-3
    huber_delta: Positive = 100.0
    """The TD error beyond which its loss is linear. It is wide, since a narrow Huber loss would
    take a rare crash for an outlier and ignore it."""


class DQN(BaseAgent):
    """Q-learning that chooses the next action with one network, and values it with another."""

    options_class = DQNOptions
    options: DQNOptions
    acts_in = (spaces.Discrete,)

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.core = DoubleQ(self, self.options)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core = self.transitions(steps), self.core
        _, next_value = core.look_ahead(batch)
        target = batch.target(next_value)
        q = core.values(batch.observation, batch.action)
        td_loss = core.td_loss(q, target)
        core.critic.minimise(batch.average(td_loss).sum())
        return batch.critic_metrics(q, target, td_loss)

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.policy_layers()

    def values_of(self, steps: TensorDict) -> Tensor:
        return self.core.values(*self.encoded(steps)).mean(dim=0)

    def rows_per_state(self) -> int:
        return 5


class DoubleQ(Stateful):
    """One critic that gives the value of every action, and its target."""

    STATE = ("critic",)

    def __init__(self, agent: BaseAgent, options: DQNOptions) -> None:
        self.head = agent.policy.actions
        self.critic = Learner(agent.network(self.head.size), options.critic_lr, options.polyak_rate)
        self.huber_delta = options.huber_delta

    def q(self, observation: Tensor) -> Tensor:
        """Return Q(s, .) as [1, actions, B]. The first axis counts critics, as it does in SAC."""
        return self.critic.network.at(observation).t().unsqueeze(0).contiguous()

    def values(self, observation: Tensor, action: Tensor) -> Tensor:
        """Return Q(s, a) of these encoded actions, as [1, B]."""
        return self.q(observation).gather(1, action.view(1, 1, -1)).squeeze(1)

    @torch.no_grad()
    def look_ahead(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """Return Qt(s', .) as [B, actions], and its entry at the allowed argmax of Q(s', .)."""
        best = self.head.choose(self.critic.network.at(batch.next_observation), batch.next_mask)
        next_q = self.critic.target.at(batch.next_observation)
        return next_q, next_q.gather(1, best.unsqueeze(1)).squeeze(1)

    def td_loss(self, q: Tensor, target: Tensor) -> Tensor:
        return functional.huber_loss(
            q, target.expand_as(q), reduction="none", delta=self.huber_delta
        )

    def policy_layers(self) -> Sequence[Layer]:
        """Return the target's weights, whose greedy action is far steadier than the critic's."""
        return self.critic.target.policy_layers()


def of_stored_action(q: Tensor, batch: Transitions) -> Tensor:
    """Pick the [1, B] values of the batch's actions out of the [1, actions, B] values of all."""
    return q.gather(1, batch.action.view(1, 1, -1)).squeeze(1)
