"""Sampling a policy's actions, as an agent does to explore.

It stands apart from `Policy` because it needs tensordict, which takes seconds to import. A program
that only loads a trained policy is spared that.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor

from rbtool.models.policy import LayerWeights, Policy


class SamplingPolicy(Policy):
    """A policy that samples its actions, for collecting. It draws from torch's global generator.

    It shares the signature of the policy that it is `like`, and so follows that one's scaling.
    """

    def __init__(self, like: Policy) -> None:
        given = like.observation_space, like.action_space, like.hidden_sizes
        super().__init__(
            *given, takes_mask=like.takes_mask, history=like.history, categories=like.categories
        )
        self._adopt(like.signature)
        self.use_encoder(copy.deepcopy(like.own_encoder))
        self.layers[-1] = LayerWeights((self.actions.distribution_size, self.hidden_sizes[-1]))
        self.to(like.encoder.mean.device)

    def act(self, leaves: Sequence[Tensor], action_mask: Tensor | None = None) -> Any:
        if action_mask is None:
            action_mask = self.signature.mask_among(leaves)
        head, outputs = self.actions, self.run_network(leaves)
        if interaction_type() in (None, InteractionType.RANDOM):
            noise = torch.randn(len(outputs), head.size, dtype=outputs.dtype, device=outputs.device)
            actions = head.decode(head.sample(outputs, noise, action_mask)[0])
        else:
            actions = head(outputs[:, : head.size], action_mask)
        return self.signature.limited(actions, leaves)


def draw_around(policy: Policy, steps: TensorDict, std: Tensor) -> Any:
    """Draw actions for a batch of steps as `sample_around` does, from torch's global generator."""
    signature, head = policy.signature, policy.actions
    outputs = policy.run_network(signature.leaves_in(steps))
    noise = torch.randn_like(outputs)
    return head.decode(head.sample_around(outputs, std, noise, signature.mask_in(steps)))
