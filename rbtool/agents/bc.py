"""Behaviour cloning, which takes the data's actions as labels and reads no rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.base import AgentOptions, AveragingOptions, BaseAgent
from rbtool.errors import InputError
from rbtool.models.heads import ACTION_SPACES, action_head
from rbtool.models.networks import HiddenSizes, Layer
from rbtool.models.optimizers import Adam
from rbtool.models.sampling_policy import draw_around
from rbtool.models.signature import Task
from rbtool.options import Positive


@dataclass(frozen=True, kw_only=True)
class BCOptions(AveragingOptions):
    hidden_sizes: HiddenSizes = (128, 128)
    actor_lr: Positive = 2e-3
    loss: Literal["absolute", "likelihood"] | None = None
    """The likelihood is the cross-entropy of discrete actions, or the squared error of continuous
    ones. Those default to "absolute", which finds their median: where the data mixes behaviours,
    the mean may be an action that none of them takes."""


class BC(BaseAgent):
    """Minimises the absolute error of continuous parts, and the cross-entropy of discrete ones."""

    options_class = BCOptions
    options: BCOptions
    needs = ()
    acts_in = ACTION_SPACES

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        self.actor = self.network(self.policy.actions.size)
        self.optimizer = Adam(self.actor.flat, self.options.actor_lr)
        self.refresh_policy()

    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        signature = self.policy.signature
        observation, action = self.encoded(steps)
        mask = signature.mask_in(steps, chosen=action)

        outputs, absolute = self.actor.at(observation), self.options.loss == "absolute"
        loss = signature.actions.cloning_loss(outputs, action, mask, absolute=absolute)
        self.optimizer.minimise(loss)
        return {"actor_loss": loss}

    def policy_layers(self) -> Sequence[Layer]:
        return self.actor.policy_layers()

    def draw_actions(self, steps: TensorDict) -> Any:
        """Draw each choice as often as the data made it. The amounts have no spread."""
        no_spread = self.actor.weights.new_zeros(self.policy.actions.amount_count)
        return draw_around(self.policy, steps, no_spread)

    def rows_per_state(self) -> int:
        return 3

    def _options_for(self, task: Task, given: BCOptions) -> AgentOptions:
        has_amounts = action_head(task.action_space).amount_count > 0
        if given.loss == "absolute" and not has_amounts:
            raise InputError(
                "loss=absolute applies only to continuous actions, and these are discrete. "
                "Leave it out."
            )
        return replace(given, loss=given.loss or ("absolute" if has_amounts else "likelihood"))
