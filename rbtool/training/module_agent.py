"""An agent whose `policy` is a plain `torch.nn.Module`, as training sees it.

The user's agent keeps its module, and calls it as it likes. `ModuleAgent` stands in front of that
agent, and shows the rest of rbtool a `Policy` that acts through the same module.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from rbtool.agents.base import Agent
from rbtool.data.steps import OBSERVATION, dotted
from rbtool.errors import InputError
from rbtool.models.encoder import ObservationEncoder, float32_blurs
from rbtool.models.module_policy import ModulePolicy
from rbtool.models.policy import Policy
from rbtool.models.scalers import Standardiser
from rbtool.models.signature import Task
from rbtool.models.state import Attributes


class ModuleAgent:
    """Passes everything on to a user's agent, but for its policy, its explorer and its state."""

    def __init__(self, agent: Any, task: Task) -> None:
        self.agent, self._task = agent, task
        self._policies: dict[str, ModulePolicy] = {}
        for key, (mean, scale) in self.policy.encoder.leaf_scalings().items():
            if float32_blurs(mean, scale):
                raise InputError(
                    f"'{dotted(OBSERVATION + key)}' has a value that varies too little for its "
                    "size to be held in float32, in which a network of your own gets it. Subtract "
                    "an offset from it, or leave it out."
                )
        # An agent that is a module itself inherits a `state_dict` that lacks its optimisers.
        inherited = None, nn.Module.state_dict
        is_own = getattr(type(agent), "state_dict", None) not in inherited
        self._state = agent if is_own else Attributes(agent)

    @property
    def policy(self) -> Policy:
        return self._policy_of("policy", self.agent.policy)

    def explorer(self) -> Policy | None:
        module = getattr(self.agent, "explorer", lambda: None)()
        if module is None or isinstance(module, Policy):
            return module
        if module is self.agent.policy:
            return self.policy
        if not isinstance(module, nn.Module):
            raise InputError(f"explorer() must return a torch.nn.Module or None, not {module!r}.")
        policy = self._policy_of("explorer", module)
        policy.metadata = self.policy.metadata
        return policy

    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        return self.agent.update(batch)

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "agent":  # Copying asks before there is an agent.
            raise AttributeError(name)
        return getattr(self.agent, name)

    def _policy_of(self, role: str, module: nn.Module) -> ModulePolicy:
        if role not in self._policies:
            self._policies[role] = ModulePolicy.around(module, self._task)
        network = self._policies[role].network
        if network.module is not module:  # The agent has put a newer one in its place.
            network.module = module
        return self._policies[role]


def unwrapped(agent: Agent) -> Any:
    """Return the object that the user's class made."""
    return agent.agent if isinstance(agent, ModuleAgent) else agent


def encoders_of(agent: Agent) -> list[ObservationEncoder]:
    """Return the policy's encoder, and each that the agent has from `task.observation_encoder`."""
    own = _standardisers_in(getattr(unwrapped(agent), "__dict__", {}))
    return [agent.policy.encoder, *dict.fromkeys(one.encoder for one in own)]


def _standardisers_in(value: Any) -> Iterator[Standardiser]:
    if isinstance(value, nn.Module):
        yield from (part for part in value.modules() if isinstance(part, Standardiser))
    elif isinstance(value, list | tuple | dict):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _standardisers_in(member)
