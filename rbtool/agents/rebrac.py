"""ReBRAC (Tarasov et al., 2023): TD3 whose actor and target are both drawn to the data.

y      = r + gamma * (min Qt(s', a') - critic_penalty * |a' - next stored action|^2)
critic = (Q(s, a) - y)^2
actor  = -min Q(s, pi(s)) / mean|Q| + actor_penalty * |pi(s) - a|^2

That is the paper's actor, which `actor_penalty` asks for. By default, `tether` weighs its terms.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import BaseAgent
from rbtool.agents.td3_bc import TD3Options, TwinDelayed
from rbtool.agents.tether import tethered_loss
from rbtool.data.steps import HAS_NEXT_ACTION, NEXT_ACTION
from rbtool.models.networks import Layer, normalised_relu, relu
from rbtool.models.signature import Task
from rbtool.options import PositiveOrZero


@dataclass(frozen=True, kw_only=True)
class ReBRACOptions(TD3Options):
    actor_penalty: PositiveOrZero | None = None
    """The paper's fixed weight on the actor's squared distance from the stored action. If set, it
    takes the place of `reach`."""
    critic_penalty: PositiveOrZero = 0.01
    """The weight on the squared distance from the stored next action, in the TD target."""
    layer_norm: bool = True
    """Whether the critics normalise their hidden layers."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_no_reach_beside("actor_penalty")


class ReBRAC(BaseAgent):
    """TD3 with a penalty for leaving the data's actions, both now and at the next step."""

    options_class = ReBRACOptions
    options: ReBRACOptions
    needs = ("reward", "next_action")

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        activation = normalised_relu if self.options.layer_norm else relu
        self.core = TwinDelayed(self, self.options, critic_activation=activation)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        batch, core, options = self.transitions(steps), self.core, self.options
        next_action, next_q = core.look_ahead(batch, options)
        stored = self.policy.actions.encode(steps[NEXT_ACTION])
        # An episode's last step has no next action to stay near.
        squared = (next_action - stored).square().sum(dim=1) * steps[HAS_NEXT_ACTION].view(-1)
        target = batch.target(next_q - options.critic_penalty * squared)
        metrics = core.improve_critic(batch, target)

        if self.updates % options.actor_every == 0:
            action = core.actor.network.at(batch.observation).tanh()
            q = core.critic.network.q(batch.observation, action, frozen=True).min(dim=0).values
            if options.actor_penalty is None:
                loss = tethered_loss(q, action, batch.action, options.reach)
            else:
                squared = (action - batch.action).square().sum(dim=1)
                loss = (options.actor_penalty * squared - core.normalise(q)).mean()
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
