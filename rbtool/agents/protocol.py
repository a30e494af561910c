"""What the training loop needs from an agent."""

from typing import Protocol, runtime_checkable

from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.policy import Policy


@runtime_checkable
class Agent(Protocol):
    policy: Policy
    """What gets evaluated and saved. It is current after every update."""

    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        """Learn from a batch of steps, leaving it untouched.

        Returns named, detached scalars on the agent's device, which later updates do not change.
        """
        ...
