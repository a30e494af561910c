"""Behaviour cloning, which takes the data's actions as labels and reads no rewards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import AgentOptions, BaseAgent
from rbtool.data.steps import ACTION
from rbtool.models.networks import Layer
from rbtool.models.optimizers import Adam
from rbtool.models.signature import Task
from rbtool.options import Positive


@dataclass(frozen=True, kw_only=True)
class BCOptions(AgentOptions):
    actor_lr: Positive = 1e-3


class BC(BaseAgent):
    """Minimises the squared error of continuous actions, or the cross-entropy of discrete ones."""

    options_class = BCOptions
    options: BCOptions
    needs = ()
    acts_in = (spaces.Box, spaces.Discrete)

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.actor = self.network(self.policy.actions.size)
        self.optimizer = Adam(self.actor.flat, self.options.actor_lr)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        signature = self.policy.signature
        observation = signature.encoder(signature.leaves_in(steps))
        action = signature.actions.encode(steps.get(ACTION))
        mask = signature.mask_in(steps, chosen=action)

        loss = signature.actions.cloning_loss(self.actor.at(observation), action, mask)
        self.optimizer.minimise(loss)
        return {"actor_loss": loss}

    def policy_layers(self) -> Sequence[Layer]:
        return self.actor.policy_layers()

    def rows_per_state(self) -> int:
        return 3
