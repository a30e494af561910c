"""An agent whose `policy` is a plain `torch.nn.Module`, as training sees it.

The user's agent keeps its module, and calls it as it likes. `ModuleAgent` stands in front of that
agent, and shows the rest of rbtool a `Policy` that acts through the same module.
"""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from rbtool.agents.base import Agent
from rbtool.data.spaces import leaf_spaces
from rbtool.data.steps import NEXT_OBSERVATION, OBSERVATION, dotted
from rbtool.errors import InputError
from rbtool.models.encoder import ObservationEncoder, float32_blurs
from rbtool.models.module_policy import ModulePolicy, given_dtype
from rbtool.models.policy import Policy
from rbtool.models.scalers import Standardiser
from rbtool.models.signature import Task
from rbtool.training.attributes import Attributes

logger = logging.getLogger(__name__)


class ModuleAgent:
    """Passes everything on to a user's agent, but for its policy, its explorer and its state.

    Args:
        trains: Whether it is built to train, perhaps with other options than its checkpoint had.
    """

    def __init__(self, agent: Any, task: Task, trains: bool = False) -> None:
        self.agent, self._task, self._trains = agent, task, trains
        self._policies: dict[str, ModulePolicy] = {}
        self._first_numbers: dict[str, Any] = {}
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
        if isinstance(module, Policy):
            return module
        if module is None or module is self.agent.policy:
            self._warn_of_changed_numbers(self.agent.policy)
            return None if module is None else self.policy
        if not isinstance(module, nn.Module):
            raise InputError(f"explorer() must return a torch.nn.Module or None, not {module!r}.")
        is_new, policy = "explorer" not in self._policies, self._policy_of("explorer", module)
        if is_new and not policy.is_random and policy.draws_in_training_mode():
            logger.warning(
                f"{type(module).__name__} draws random numbers only in training mode, and an "
                "explorer acts in evaluation mode, with no noise added. Make it sample there too."
            )
        self._warn_of_changed_numbers(module)
        policy.metadata = self.policy.metadata
        return policy

    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        """Update on observations of the dtypes that the module acts on, whatever the data's are."""
        for root in (OBSERVATION, NEXT_OBSERVATION):
            for key, leaf in leaf_spaces(self._task.observation_space, root).items():
                if (values := batch.get(key, None)) is not None:
                    batch.set(key, values.to(given_dtype(leaf)))
        return self.agent.update(batch)

    def to_go_on_from(self, saved: dict[str, Any], as_new_run: bool) -> dict[str, Any]:
        """Return a checkpoint's state, less what would undo this run's options."""
        if self._trains and isinstance(self._state, Attributes):
            return self._state.to_go_on_from(saved, as_new_run)
        return saved

    def state_dict(self) -> dict[str, Any]:
        return self._state.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._state.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "agent":  # Copying asks before there is an agent.
            raise AttributeError(name)
        return getattr(self.agent, name)

    def _warn_of_changed_numbers(self, module: nn.Module) -> None:
        """Warn once of a number, such as a decaying epsilon, that the collector's copy misses."""
        for path, part in module.named_modules(prefix=type(module).__name__):
            for name, value in vars(part).items():
                if name == "training" or not isinstance(value, int | float):
                    continue
                if self._first_numbers.setdefault(key := f"{path}.{name}", value) in (value, None):
                    continue
                self._first_numbers[key] = None
                logger.warning(
                    f"{key} has changed, and the collector and checkpoints get only a module's "
                    "weights and buffers. Keep it in a tensor, with register_buffer."
                )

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
