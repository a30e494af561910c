"""A batch of steps in the form that losses work on."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.masks import allowed_with
from rbtool.agents.policy import Policy
from rbtool.agents.rewards import RewardScaling
from rbtool.data.steps import (
    ACTION,
    DISCOUNT,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    TERMINATED,
)

PRIORITY_WEIGHT = "priority_weight"


@dataclass(frozen=True)
class Transitions:
    observation: Tensor
    """[B, features], standardised. Likewise `next_observation`."""
    next_observation: Tensor
    action: Tensor
    """[B] indices from 0, or [B, dimensions] in [-1, 1]."""
    reward: Tensor
    """[B], in the units that the agent learns in."""
    discount: Tensor
    """[B]: gamma, gamma**k where the row spans k steps, or 0 on termination."""
    usable: Tensor
    """[B]: 1, or 0 where a missing successor leaves the row out of a critic loss."""
    weight: Tensor
    """[B]: each row's share of a critic loss, times its priority weight."""
    metric_weight: Tensor
    """[B]: `weight`, scaled so that it sums to 1 unless it is all 0."""
    mask: Tensor | None
    """[B, actions]: the discrete actions that were allowed. Likewise `next_mask`."""
    next_mask: Tensor | None
    steps: TensorDict
    """The batch as it was given."""

    def target(self, next_value: Tensor) -> Tensor:
        """r + gamma * next_value, or r alone on termination."""
        return torch.addcmul(self.reward, self.discount, next_value)

    def average(self, values: Tensor) -> Tensor:
        """Reduce [..., B] values over the batch for a critic loss."""
        return (values * self.weight).sum(dim=-1)

    def metric(self, values: Tensor) -> Tensor:
        """The mean of [..., B] values for logging. The size of priority weights cancels out."""
        return (values.detach() @ self.metric_weight).mean()

    def critic_metrics(self, q: Tensor, target: Tensor, td_loss: Tensor) -> dict[str, Tensor]:
        """What every agent reports of its [critics, B] values of the stored actions."""
        td_error = (q.detach() - target).abs().mean(dim=0) * self.usable
        return {"td_loss": self.metric(td_loss), "q": self.metric(q), "td_error": td_error}


@dataclass(frozen=True)
class TransitionReader:
    policy: Policy
    """Supplies the scaling, so that training and the saved policy cannot disagree."""
    gamma: float
    rewards: RewardScaling

    def __call__(self, steps: TensorDict) -> Transitions:
        encoder = self.policy.encoder
        leaves = [
            torch.cat([steps.get(OBSERVATION + key), steps.get(NEXT_OBSERVATION + key)])
            for key in encoder.shapes
        ]
        observation, next_observation = encoder(leaves).chunk(2)
        continues = steps.get(TERMINATED).reshape(-1).logical_not()
        missing = steps.get(MISSING, None)
        if missing is None:
            usable = torch.ones_like(continues, dtype=torch.float32)
            weight = usable / len(usable)
        else:
            usable = continues.logical_and(missing.reshape(-1)).logical_not().float()
            weight = usable / usable.sum().clamp(min=1)
        metric_weight = weight
        if (priority := steps.get(PRIORITY_WEIGHT, None)) is not None:
            weight = weight * priority.reshape(-1).float()
            metric_weight = weight / weight.sum().clamp(min=torch.finfo(weight.dtype).tiny)
        discount = steps.get(DISCOUNT, None)
        action = self.policy.actions.encode(steps.get(ACTION))
        return Transitions(
            observation=observation,
            next_observation=next_observation,
            action=action,
            reward=self.rewards.learned_rewards(steps),
            discount=(continues * self.gamma if discount is None else discount.reshape(-1)).float(),
            usable=usable,
            weight=weight,
            metric_weight=metric_weight,
            mask=allowed_with(action, self.policy.mask_in(steps)),
            next_mask=self.policy.mask_in(steps, ("next",)),
            steps=steps,
        )
