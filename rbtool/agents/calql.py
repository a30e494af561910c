"""Cal-QL (Nakamoto et al., 2023): CQL whose penalty stops at the return that the data earned.

In CQL's penalty, the value of each action from the policy counts as max(Q, G), where G is the
step's discounted return-to-go.
"""

from dataclasses import dataclass

import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.agents.cql import CQL
from rbtool.agents.cql_options import CQLOptions
from rbtool.agents.transitions import Transitions
from rbtool.data.steps import HORIZON, RETURN_TO_GO
from rbtool.options import OptionError


@dataclass(frozen=True, kw_only=True)
class CalQLOptions(CQLOptions):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gamma == 1:
            raise OptionError("gamma", "must be below 1, or a cut episode's return has no limit.")


class CalQL(CQL):
    """Keeps values at the scale of real returns, so fine-tuning does not begin by unlearning."""

    options_class = CalQLOptions
    needs = ("reward", "return_to_go")
    acts_in = (spaces.Box,)

    def candidate_floor(self, batch: Transitions) -> Tensor:
        """Return G for the candidates from pi(s) and pi(s'), and no floor for the uniform ones."""
        earned = self.reward_scaling.learned_values(batch.steps[RETURN_TO_GO], batch.steps[HORIZON])
        for_policy = earned.view(1, -1).expand(self.options.action_samples, -1)
        return torch.cat([torch.full_like(for_policy, -torch.inf), for_policy, for_policy])
