"""What the built-in agents share: their settings, their policy and the frame of an update."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.actions import action_codec
from rbtool.agents.graphs import Graphs
from rbtool.agents.memory import require_room
from rbtool.agents.mlp import Layer
from rbtool.agents.network import Network
from rbtool.agents.observations import ObservationEncoder
from rbtool.agents.policy import Policy
from rbtool.agents.precision import hidden_dtype
from rbtool.agents.randomness import Randomness
from rbtool.agents.rewards import UNSCALED, RewardScaling
from rbtool.agents.settings import checked_settings
from rbtool.agents.state import Stateful
from rbtool.agents.task import Task
from rbtool.agents.transitions import TransitionReader
from rbtool.data.spaces import describe_space
from rbtool.errors import InputError


class BaseAgent(Stateful, ABC):
    """A subclass makes its networks, calls `refresh_policy`, and implements `learn`.

    Args:
        options: The subclass's `locals()`.
        rows_per_state: About how many rows an update runs through a network for each state.
    """

    needs: ClassVar[tuple[str, ...]] = ("reward",)
    acts_in: ClassVar[tuple[type, ...]] = (spaces.Box,)
    cuda_graphs: ClassVar[bool | None] = None
    """Whether a GPU replays recorded updates. With None, only if all of the agent is built in."""

    def __init__(self, task: Task, options: Mapping[str, Any], rows_per_state: int) -> None:
        actions = action_codec(task.action_space)
        if not isinstance(task.action_space, self.acts_in):
            others = "cql, dqn or bc" if spaces.Box in self.acts_in else "sac"
            raise InputError(
                f"{type(self).__name__} cannot act in {describe_space(task.action_space)}. "
                f"Use agent={others}."
            )
        settings = self.settings = checked_settings(task, options)
        features = ObservationEncoder(task.observation_space, {}).vision.size
        # Each network has its weights, their gradient, two Adam moments and a target or a policy.
        copies = 6 if isinstance(task.action_space, spaces.Discrete) else 15
        require_room(features, settings["hidden_sizes"], actions.size, task.device, copies)
        self.policy = Policy.blank(task, settings["hidden_sizes"])
        if "reward" in self.needs:
            scaling = (settings[name] for name in ("gamma", "reward_scale", "reward_shift"))
            self.reward_scaling = RewardScaling(*scaling)
            self.transitions = TransitionReader(self.policy, settings["gamma"], self.reward_scaling)
        self.dtype = hidden_dtype(task, self.policy.hidden_sizes, rows_per_state)
        self.precision = str(self.dtype).removeprefix("torch.")
        self.random = Randomness(task.seed, task.device)
        self.graphs = Graphs(task.device) if task.device.type == "cuda" else None
        self.updates = 0

    @torch.enable_grad()
    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        """One step for each network. Returns the metrics. The batch may be on the host."""
        self.set_rates()
        metrics = self.run_update(batch) if self.graphs is None else self.graphs.step(self, batch)
        self.updates += 1
        return metrics

    def run_update(self, batch: TensorDict) -> dict[str, Tensor]:
        """The part of an update that a CUDA graph records."""
        metrics = self.learn(batch)
        self.refresh_policy()
        return {name: value.detach() for name, value in metrics.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """A state of format version 1 has no reward scaling, and goes on without any."""
        super().load_state_dict({"reward_scaling": UNSCALED, **state_dict})

    def set_rates(self) -> None:
        """Before each update, for an agent whose learning rates follow a schedule."""

    def graph_phase(self) -> Hashable:
        """All that `learn` makes of `updates`. Each phase gets a CUDA graph of its own."""
        return None

    @abstractmethod
    def learn(self, steps: TensorDict) -> dict[str, Tensor]: ...

    @abstractmethod
    def policy_layers(self) -> Sequence[Layer]: ...

    def refresh_policy(self) -> None:
        self.policy.load_layers(self.policy_layers())

    def network(self, outputs: int, **options: Any) -> Network:
        return Network(self.policy, outputs, self.dtype, self.random, **options)
