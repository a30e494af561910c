"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor is also drawn to the data's actions.

    y      = r + gamma * min Qt(s', a'),   a' = target actor(s') + clipped noise
    critic = (Q(s, a) - y)^2
    actor  = -q_weight * Q1(s, pi(s)) / mean|Q1| + mean (pi(s) - a)^2

That is the paper's actor, which `q_weight` asks for. By default, `tether` weighs the two terms.
`TwinDelayed` holds TD3's networks and steps, which ReBRAC builds on too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import AveragingOptions, BaseAgent, CriticOptions, PositiveFraction
from rbtool.agents.tether import tethered_loss
from rbtool.agents.transitions import Transitions
from rbtool.models.networks import Activation, HiddenSizes, Layer, relu
from rbtool.models.optimizers import Learner
from rbtool.models.signature import Task
from rbtool.models.state import Stateful
from rbtool.options import Count, OptionError, Positive, PositiveOrZero


@dataclass(frozen=True, kw_only=True)
class TD3Options(CriticOptions, AveragingOptions):
    hidden_sizes: HiddenSizes = (128, 128)
    critic_lr: Positive = 5e-3
    polyak_rate: PositiveFraction = 0.1
    actor_lr: Positive = 2e-3
    reach: PositiveFraction = 0.4
    """How far the actor may go among the data's actions, from their median at 0 to freely at 1."""
    target_noise: PositiveOrZero = 0.2
    """The deviation of the noise on the next action, as a share of half the action's range."""
    noise_clip: PositiveOrZero = 0.5
    actor_every: Count = 2
    """The number of the critics' updates for each of the actor's."""

    def require_no_reach_beside(self, weight: str) -> None:
        """Refuse a `reach` where the option that asks for the paper's own actor is set."""
        if getattr(self, weight) is not None and self.reach != TD3Options.reach:
            raise OptionError("reach", f"has no effect where {weight} is set. Leave one out.")


@dataclass(frozen=True, kw_only=True)
class TD3BCOptions(TD3Options):
    q_weight: Positive | None = None
    """The paper's fixed weight of Q against cloning. If set, it takes the place of `reach`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_no_reach_beside("q_weight")


class TD3BC(BaseAgent):
    """A deterministic actor that trades its value against its distance from the data."""

    options_class = TD3BCOptions
    options: TD3BCOptions

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.core = TwinDelayed(self, self.options)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core, options = self.transitions(steps), self.core, self.options
        _, next_q = core.look_ahead(batch, options)
        metrics = core.improve_critic(batch, batch.target(next_q))

        if self.updates % options.actor_every == 0:
            action = core.actor.network.at(batch.observation).tanh()
            q = core.critic.network.first_member().q(batch.observation, action, frozen=True)
            if options.q_weight is None:
                loss = tethered_loss(q, action, batch.action, options.reach)
            else:
                cloning = (action - batch.action).square().mean()
                loss = cloning - options.q_weight * core.normalise(q).mean()
            metrics |= core.improve_actor(loss)
        return metrics

    def policy_layers(self) -> Sequence[Layer]:
        return self.core.actor.network.policy_layers()

    def values_of(self, steps: TensorDict) -> Tensor:
        return self.core.critic.network.q(*self.encoded(steps)).mean(dim=0)

    def graph_phase(self) -> bool:
        return self.updates % self.options.actor_every == 0

    def rows_per_state(self) -> int:
        return 12


class TwinDelayed(Stateful):
    """Twin critics and a deterministic actor. Their targets move only when the actor does."""

    STATE = ("critic", "actor")

    def __init__(
        self, agent: BaseAgent, options: TD3Options, critic_activation: Activation = relu
    ) -> None:
        twins = agent.network(1, members=2, takes_action=True, activation=critic_activation)
        self.critic = Learner(twins, options.critic_lr, options.polyak_rate)
        actor = agent.network(agent.policy.actions.size)
        self.actor = Learner(actor, options.actor_lr, options.polyak_rate)
        self.random, self.reward_scaling = agent.random, agent.reward_scaling

    @torch.no_grad()
    def look_ahead(self, batch: Transitions, options: TD3Options) -> tuple[Tensor, Tensor]:
        """Return the target actor's next action with clipped noise, and its lower target value."""
        noise = self.random.normal(*batch.action.shape) * options.target_noise
        noise = noise.clamp(-options.noise_clip, options.noise_clip)
        action = (self.actor.target.at(batch.next_observation).tanh() + noise).clamp(-1, 1)
        return action, self.critic.target.q(batch.next_observation, action).amin(dim=0)

    def improve_critic(self, batch: Transitions, target: Tensor) -> dict[str, Tensor]:
        q = self.critic.network.q(batch.observation, batch.action)
        td_loss = (q - target).square()
        self.critic.optimizer.minimise(batch.average(td_loss).sum())
        return batch.critic_metrics(q, target, td_loss)

    def improve_actor(self, loss: Tensor) -> dict[str, Tensor]:
        self.actor.minimise(loss)
        self.critic.move_target()
        return {"actor_loss": loss}

    def normalise(self, q: Tensor) -> Tensor:
        """Divide Q by its mean size, so that it weighs the same against cloning in any task."""
        size = q.detach().abs().mean()
        return q / size.clamp(min=max(self.reward_scaling.least_value_size, 1e-8))
