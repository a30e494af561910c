"""A batch of steps in the form that losses work on."""

from dataclasses import dataclass
from typing import Self

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.rewards import RewardUnits
from rbtool.data.steps import ACTION, DISCOUNT, MISSING, TERMINATED
from rbtool.models.signature import Signature

PRIORITY_WEIGHT = "priority_weight"


@dataclass(frozen=True)
class Transitions:
    """B transitions (s, a, r, s'), with the share that each has in a critic's loss."""

    observation: Tensor
    """The standardised observations, [B, features]."""
    next_observation: Tensor
    action: Tensor
    """The encoded actions: [B] indices from 0, or [B, dimensions] in [-1, 1]. A mixed action is
    [B, size], with each discrete part one-hot, and then the continuous ones."""
    reward: Tensor
    """The rewards, [B], in the units that the agent learns in."""
    discount: Tensor
    """Each row's discount, [B]: gamma, gamma**k where it spans k steps, or 0 on termination."""
    usable: Tensor
    """1 for each row, [B], or 0 where a missing successor leaves it out of a critic's loss."""
    weight: Tensor
    """Each row's share of a critic's loss, [B], times its priority weight."""
    metric_weight: Tensor
    """The same weights, scaled so that they sum to 1 unless they are all 0."""
    mask: Tensor | None
    """The discrete actions that were allowed, [B, actions], or None if all were."""
    next_mask: Tensor | None
    steps: TensorDict
    """The batch as it was given."""

    @classmethod
    def from_steps(cls, steps: TensorDict, signature: Signature, rewards: RewardUnits) -> Self:
        pairs = zip(signature.leaves_in(steps), signature.leaves_in(steps, ("next",)), strict=True)
        both_observations = signature.encoder([torch.cat(pair) for pair in pairs])
        observation, next_observation = both_observations.chunk(2)
        action = signature.actions.encode(steps.get(ACTION))

        continues = steps.get(TERMINATED).reshape(-1).logical_not()
        discount = steps.get(DISCOUNT, None)
        discount = continues * rewards.gamma if discount is None else discount.reshape(-1)

        if (missing := steps.get(MISSING, None)) is None:
            usable = torch.ones_like(continues, dtype=torch.float32)
            weight = usable / len(usable)
        else:
            usable = continues.logical_and(missing.reshape(-1)).logical_not().float()
            weight = usable / usable.sum().clamp(min=1)
        metric_weight = weight
        if (priority := steps.get(PRIORITY_WEIGHT, None)) is not None:
            weight = weight * priority.reshape(-1).float()
            metric_weight = weight / weight.sum().clamp(min=torch.finfo(weight.dtype).tiny)

        return cls(
            observation=observation,
            next_observation=next_observation,
            action=action,
            reward=rewards.learned_rewards(steps),
            discount=discount.float(),
            usable=usable,
            weight=weight,
            metric_weight=metric_weight,
            mask=signature.mask_in(steps, chosen=action),
            next_mask=signature.mask_in(steps, ("next",)),
            steps=steps,
        )

    def target(self, next_value: Tensor) -> Tensor:
        """Return the TD target: r + gamma * next_value, or r alone on termination."""
        return torch.addcmul(self.reward, self.discount, next_value)

    def average(self, values: Tensor) -> Tensor:
        """Average [..., B] values over the batch, for a critic's loss."""
        return (values * self.weight).sum(dim=-1)

    def metric(self, values: Tensor) -> Tensor:
        """Average [..., B] values to one number to log. The priority weights' size cancels out."""
        return (values.detach() @ self.metric_weight).mean()

    def critic_metrics(self, q: Tensor, target: Tensor, td_loss: Tensor) -> dict[str, Tensor]:
        """Return what every agent reports of its [critics, B] values of the stored actions."""
        td_error = (q.detach() - target).abs().mean(dim=0) * self.usable
        return {"td_loss": self.metric(td_loss), "q": self.metric(q), "td_error": td_error}
