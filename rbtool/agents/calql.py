"""Cal-QL (Nakamoto et al., 2023): CQL whose penalty stops at the return that the data earned."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rbtool.agents.cql import CQL
from rbtool.agents.task import Task
from rbtool.agents.transitions import Transitions
from rbtool.data.steps import HORIZON, RETURN_TO_GO
from rbtool.errors import InputError


class CalQL(CQL):
    """Its values keep the scale of real returns, so fine-tuning does not begin by unlearning."""

    needs = ("reward", "return_to_go")
    acts_in = (spaces.Box,)

    def __init__(self, task: Task, **options: Any) -> None:
        super().__init__(task, **options)
        if self.settings["gamma"] == 1:
            raise InputError("gamma must be below 1, or a cut episode's return has no limit.")

    def candidate_floor(self, batch: Transitions) -> Tensor:
        """Q of the policy's actions counts as max(Q, G). That of uniform ones stays as it is."""
        earned = self.reward_scaling.learned_values(batch.steps[RETURN_TO_GO], batch.steps[HORIZON])
        for_policy = earned.view(1, -1).expand(self.settings["action_samples"], -1)
        return torch.cat([torch.full_like(for_policy, -torch.inf), for_policy, for_policy])
