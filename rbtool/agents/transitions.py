"""A batch of steps in the form that losses work on."""

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.policy import Policy
from rbtool.data.steps import ACTION, MISSING, NEXT_OBSERVATION, OBSERVATION, REWARD, TERMINATED


@dataclass(frozen=True)
class Transitions:
    observation: Tensor
    """[B, features], standardised. Likewise `next_observation`."""
    next_observation: Tensor
    action: Tensor
    """[B] indices from 0, or [B, dimensions] in [-1, 1]."""
    reward: Tensor
    """[B], scaled and shifted."""
    discount: Tensor
    """[B]: gamma, or 0 on termination."""
    weight: Tensor
    """[B]: each row's share of a critic loss. It is 0 where the successor is missing."""
    steps: TensorDict
    """The batch as it was given."""

    def average(self, values: Tensor) -> Tensor:
        """The weighted mean of [..., B] values over the batch."""
        return (values * self.weight).sum(dim=-1)


@dataclass(frozen=True)
class TransitionReader:
    policy: Policy
    """Supplies the scaling, so that training and the saved policy cannot disagree."""
    gamma: float
    reward_scale: float
    reward_shift: float

    def __call__(self, steps: TensorDict) -> Transitions:
        encoder = self.policy.encoder
        leaves = [
            torch.cat([steps.get(OBSERVATION + key), steps.get(NEXT_OBSERVATION + key)])
            for key in encoder.shapes
        ]
        observation, next_observation = encoder(leaves).chunk(2)
        reward = steps.get(REWARD).reshape(-1).float()
        continues = steps.get(TERMINATED).reshape(-1).logical_not()
        missing = steps.get(MISSING, None)
        if missing is None:
            weight = torch.full_like(reward, 1 / len(reward))
        else:
            usable = continues.logical_and(missing.reshape(-1)).logical_not().float()
            weight = usable / usable.sum().clamp(min=1)
        return Transitions(
            observation=observation,
            next_observation=next_observation,
            action=self.policy.actions.encode(steps.get(ACTION)),
            reward=reward * self.reward_scale + self.reward_shift,
            discount=continues.float() * self.gamma,
            weight=weight,
            steps=steps,
        )
