"""What the training loop needs from an agent."""

from typing import Protocol, runtime_checkable

from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.policy import Policy


@runtime_checkable
class Agent(Protocol):
    """A class that is built from a `Task` and its own options.

    docs/agents.md describes the optional members: `state_dict` and `load_state_dict`, `explorer`,
    `needs`, `settings` and `precision`.
    """

    policy: Policy
    """What gets evaluated and saved. It is current after every update. See `Policy.for_task`."""

    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        """Learn from a batch of steps, leaving it untouched.

        Returns named, detached scalars on the agent's device, which later updates do not change.
        The one entry that is no scalar is `td_error`, [B]: each row's absolute TD error, which
        prioritized replay takes as its new priority. An agent that has none leaves it out.

        Where the batch has `priority_weight`, that multiplies each row's share of the critic loss.
        Where it has `next.discount` and `next.steps`, each row spans that many steps.
        """
        ...
