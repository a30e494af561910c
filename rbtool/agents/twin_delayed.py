"""TD3's networks, for agents with a deterministic actor."""

import torch
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.learner import Learner
from rbtool.agents.network import Network
from rbtool.agents.state import Stateful
from rbtool.agents.transitions import Transitions


class TwinDelayed(Stateful):
    """Twin critics and an actor. Both targets move only when the actor does."""

    STATE = ("critic", "actor")

    def __init__(self, agent: BaseAgent, *, layer_norm: bool = False) -> None:
        settings = self.settings = agent.settings
        twins = agent.network(1, members=2, takes_action=True, layer_norm=layer_norm)
        self.critic = Learner(twins, settings["critic_lr"], settings["polyak_rate"])
        actor = agent.network(agent.policy.actions.size)
        self.actor = Learner(actor, settings["actor_lr"], settings["polyak_rate"])
        self.random, self.reward_scaling = agent.random, agent.reward_scaling

    @torch.no_grad()
    def look_ahead(self, batch: Transitions) -> tuple[Tensor, Tensor]:
        """The target actor's next action with clipped noise, and its lower target value."""
        clip = self.settings["noise_clip"]
        noise = self.random.normal(1, *batch.action.shape) * self.settings["target_noise"]
        action = self.actor.target.at(batch.next_observation).tanh() + noise.clamp(-clip, clip)
        action = action.clamp(-1, 1)
        return action[0], self.critic.target.q(batch.next_observation, action).amin(dim=0)[0]

    def improve_critic(self, batch: Transitions, target: Tensor) -> dict[str, Tensor]:
        q = self.critic.network.q(batch.observation, batch.action.unsqueeze(0)).squeeze(1)
        td_loss = (q - target).square()
        self.critic.optimizer.minimise(batch.average(td_loss).sum())
        return batch.critic_metrics(q, target, td_loss)

    def act(self, batch: Transitions, critics: Network) -> tuple[Tensor, Tensor]:
        """The actor's [B, dimensions] actions, and their [critics, B] values."""
        action = self.actor.network.at(batch.observation).tanh()
        return action[0], critics.q(batch.observation, action, frozen=True).squeeze(1)

    def improve_actor(self, loss: Tensor) -> dict[str, Tensor]:
        self.actor.minimise(loss)
        self.critic.follow()
        return {"actor_loss": loss}

    def relative(self, q: Tensor) -> Tensor:
        """Q over its mean size, so that it weighs the same against cloning in any task."""
        size = q.detach().abs().mean()
        return q / size.clamp(min=max(self.reward_scaling.least_value_size, 1e-8))
