"""What an agent is, and what the built-in ones share.

To add an agent, write one file like `bc.py` or `iql.py`, and name its class as the `_target_` of a
file in conf/agent/. docs/extending.md has a whole example. The agent's file holds:

1. A frozen dataclass of options, which extends `AgentOptions` or `CriticOptions`.
2. A subclass of `BaseAgent` that names that dataclass as its `options_class`, makes its networks
   with `self.network`, and implements `learn` and `policy_layers`.

Checking the options, precision, checkpoints and graphs then need no further code. A graph replays
`learn` without Python, so that must draw from `self.random`, and may depend on `self.updates` only
as `graph_phase` says. For `rbtool.load_agent`, add `values_of` if the agent has critics, and
`draw_actions` if its actor is random.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, Protocol, TypeAlias, runtime_checkable

import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.graphs import Graphs
from rbtool.agents.rewards import UNSCALED, RewardUnits
from rbtool.agents.transitions import Transitions
from rbtool.data.spaces import describe_space
from rbtool.data.steps import ACTION
from rbtool.errors import InputError
from rbtool.models.heads import action_head
from rbtool.models.history_encoder import HistoryLength
from rbtool.models.networks import CPU, HiddenSizes, Layer, Network, hidden_dtype, require_memory
from rbtool.models.own_encoder import EncoderOption, OwnEncoder
from rbtool.models.policy import Policy
from rbtool.models.signature import Signature, Task
from rbtool.models.state import Randomness, Stateful, state_names
from rbtool.options import Count, Finite, Fraction, Options, Positive, Range

PositiveFraction: TypeAlias = Annotated[float, Range(0, 1, excludes_low=True)]
# A policy that is an average looks back over about one part in so many of the run.
_AVERAGED_PART = 9


@runtime_checkable
class Agent(Protocol):
    """What the training loop needs: a class that is built from a `Task` and its own options.

    docs/extending.md describes the optional members, such as `state_dict` and `needs`.
    """

    policy: Policy
    """The policy that is evaluated and saved. It is current after every update. A user's agent may
    have any `torch.nn.Module` here, as docs/new-methods.md describes."""

    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        """Learn from a batch of steps, leaving it untouched.

        Returns named, detached scalars on the agent's device, which later updates do not change.
        The one entry that is no scalar is `td_error`, [B]: each row's absolute TD error, which
        prioritized replay takes as its new priority. An agent that has none leaves it out.

        Where the batch has `priority_weight`, that multiplies each row's share of the critic loss.
        Where it has `next.discount` and `next.steps`, each row spans that many steps.
        """
        ...


@dataclass(frozen=True)
class Loss:
    """What a loss function returns."""

    total: Tensor
    """The scalar that is minimised."""
    metrics: dict[str, Tensor] = field(default_factory=dict)
    """Scalars to log, by name. A critic loss may add `td_error`, [B], for prioritized replay."""


@dataclass(frozen=True, kw_only=True)
class AgentOptions(Options):
    hidden_sizes: HiddenSizes = (256, 256)
    """The widths of the hidden layers, in each of the agent's networks."""
    history: HistoryLength | None = None
    """How many of the latest observations and actions the policy remembers."""
    encoder: EncoderOption | None = None
    """A module that comes before the hidden layers. Each network trains its own copy."""


@dataclass(frozen=True, kw_only=True)
class AveragingOptions(AgentOptions):
    """The options of an agent whose policy is a running average of the weights that it learns."""

    average_steps: Count = 1000
    """The most updates that the average looks back over. With 1, it is the latest weights."""


@dataclass(frozen=True, kw_only=True)
class CriticOptions(AgentOptions):
    """The options of every agent that learns values from rewards."""

    gamma: Fraction = 0.99
    critic_lr: Positive = 3e-4
    polyak_rate: PositiveFraction = 0.005
    """How far a target network moves towards its network at each update."""
    reward_scale: Positive | Literal["auto", "return_range"] = "auto"
    """A factor on the rewards. With "auto", training measures them. "return_range" is the factor
    that puts the data's best and worst returns 1,000 apart."""
    reward_shift: Finite = 0.0


class BaseAgent(Stateful, ABC):
    """The frame of a built-in agent: its options, its policy, its state and its update."""

    options_class: ClassVar[type[AgentOptions]] = AgentOptions
    needs: ClassVar[tuple[str, ...]] = ("reward",)
    """What batches must hold, out of "reward", "next_action" and "return_to_go". With "log", the
    agent reads the task's datasets itself, and takes only its size from a batch."""
    acts_in: ClassVar[tuple[type, ...]] = (spaces.Box,)
    cuda_graphs: ClassVar[bool | None] = None
    """Whether updates are recorded and replayed, on a CPU too. With None, they are if the agent is
    all built in."""

    def __init__(self, task: Task, **options: Any) -> None:
        action_head(task.action_space)  # This refuses a space in which no agent can act.
        self._require_action_space(task)
        self.options = self._options_for(task, self.options_class.from_keys(options))
        hidden_sizes, history = self.options.hidden_sizes, self.options.history
        signature = Signature(
            task.observation_space, task.action_space, history=history, categories=task.categories
        )

        # Each network has its weights, their gradient, two Adam moments and a target or a policy.
        copies = 6 if isinstance(task.action_space, spaces.Discrete) else 15
        require_memory(signature, hidden_sizes, task.device, copies)
        self.policy = Policy.blank(task, hidden_sizes, history)
        if (encoder := self.options.encoder) is not None:
            self.policy.use_encoder(OwnEncoder.of(encoder, self.policy.signature, task.seed))
        if isinstance(self.options, CriticOptions):
            self.reward_scaling = _reward_units(self.options)
        self.dtype = hidden_dtype(task.precision, task.device, hidden_sizes, self.rows_per_state())
        self.precision = str(self.dtype).removeprefix("torch.")
        self.random = Randomness(task.seed, task.device)
        # On a CPU, a graph would save nothing beside the convolutions, and would hold their memory.
        is_worth_it = task.device.type == "cuda" or (
            task.device == CPU and not signature.encoder.vision.images
        )
        may_record = encoder is None or self.cuda_graphs
        self.graphs = Graphs(task.device) if is_worth_it and may_record else None
        self.updates = 0
        if isinstance(self.options, AveragingOptions):
            # This count is on the device, where a graph can advance it.
            self.averaged_updates = torch.zeros((), dtype=torch.float32, device=task.device)

    @property
    def options(self) -> Any:
        """The options in force, as an instance of `options_class`."""
        return self._checked_options

    @options.setter
    def options(self, options: Any) -> None:
        if not isinstance(options, self.options_class):
            raise InputError(
                f"{type(self).__name__} keeps its {self.options_class.__name__} in `options`. "
                "Give your own attribute another name."
            )
        self._checked_options = options

    @property
    def settings(self) -> Mapping[str, Any]:
        """A read-only view of the options as plain values, which the run records."""
        plain = vars(self.options) | {"hidden_sizes": list(self.options.hidden_sizes)}
        del plain["encoder"]  # The config has what names it.
        return MappingProxyType(plain)

    @abstractmethod
    def learn(self, steps: TensorDict) -> dict[str, Tensor]:
        """Take one step for each network, and return the metrics."""

    @abstractmethod
    def policy_layers(self) -> Sequence[Layer]:
        """Return the layers that the policy should have now, with `policy.actions.size` outputs."""

    def rows_per_state(self) -> int:
        """Estimate the rows that an update runs through a network for each state in the batch.

        This decides whether `precision=auto` finds bfloat16 worth its casts.
        """
        return 15

    def set_rates(self) -> None:
        """Set the learning rates before an update, in an agent that has a schedule for them."""

    def graph_phase(self) -> Hashable:
        """If `learn` branches on `self.updates`, return a key for the branch that it takes next.

        Each branch gets a graph of its own.
        """
        return None

    @torch.enable_grad()
    def update(self, batch: TensorDict) -> dict[str, Tensor]:
        """Learn from a batch, which may be on the host, and return the metrics."""
        self.set_rates()
        metrics = self.run_update(batch) if self.graphs is None else self.graphs.step(self, batch)
        self.updates += 1
        return metrics

    def run_update(self, batch: TensorDict) -> dict[str, Tensor]:
        """Run the part of an update that a graph records."""
        metrics = self.learn(batch)
        if isinstance(self.options, AveragingOptions) and self.options.average_steps > 1:
            self._average_policy()
        else:
            self.refresh_policy()
        return {name: value.detach() for name, value in metrics.items()}

    def network(self, outputs: int, **options: Any) -> Network:
        """Return a new network with the agent's hidden sizes, precision and seed."""
        network = Network(
            self.policy.signature,
            self.options.hidden_sizes,
            outputs,
            own_encoder=self.policy.own_encoder,
            dtype=self.dtype,
            device=self.random.device,
            **options,
        )
        network.initialise(self.random.weight_generator)
        return network

    def transitions(self, steps: TensorDict) -> Transitions:
        return Transitions.from_steps(steps, self.policy.signature, self.reward_scaling)

    def encoded(self, steps: TensorDict) -> tuple[Tensor, Tensor]:
        """Return a batch's observations and actions as `transitions` would, without successors."""
        signature = self.policy.signature
        observation = signature.encoder(signature.leaves_in(steps))
        return observation, signature.actions.encode(steps.get(ACTION))

    def refresh_policy(self) -> None:
        """Copy the learned weights into the policy. A constructor ends by calling this."""
        self.policy.load_layers(self.policy_layers())

    @torch.no_grad()
    def start_from_policy(self) -> None:
        """Begin a new run at the loaded policy, which may be an average of earlier weights."""
        if isinstance(self.options, AveragingOptions):
            for average, latest in self._policy_and_learned():
                latest.copy_(average)
            self.averaged_updates.zero_()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        # A state of format version 1 has no reward scaling, and goes on without any.
        super().load_state_dict({"reward_scaling": UNSCALED, **state_dict})

    @torch.no_grad()
    def _average_policy(self) -> None:
        """Move the policy towards the learned weights, by a share that shrinks as a run goes on.

        That steadies it as a decaying rate would, and need not know how long the run will be.
        """
        share = _AVERAGED_PART / (self.averaged_updates + _AVERAGED_PART)
        share = share.clamp(min=1 / self.options.average_steps)
        for average, latest in self._policy_and_learned():
            average.lerp_(latest, share)
        self.averaged_updates.add_(1)

    def _policy_and_learned(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair each of the policy's tensors with the one that the agent learns."""
        return zip(chain(*self.policy.learned_layers()), chain(*self.policy_layers()), strict=True)

    def _state_names(self) -> Iterator[str]:
        """Name every attribute that can hold state, so that a subclass's own are saved too."""
        return state_names(self, vars(self.options))

    def _options_for(self, task: Task, given: Any) -> AgentOptions:
        """Return the options with a value for each that was left to the task."""
        if getattr(given, "reward_scale", None) != "return_range":
            return given
        if not task.return_range:
            raise InputError(
                "reward_scale=return_range needs data whose finished episodes differ in return. "
                "Give a number."
            )
        return replace(given, reward_scale=1000 / task.return_range)

    def _require_action_space(self, task: Task) -> None:
        if not isinstance(task.action_space, self.acts_in):
            others = {spaces.Discrete: ", dqn, sac", spaces.Box: ", sac"}
            own = others.get(type(task.action_space), "")
            raise InputError(
                f"{type(self).__name__} cannot act in {describe_space(task.action_space)}. "
                f"Use agent=cql, iql, awac, model_based{own} or bc."
            )


def _reward_units(options: CriticOptions) -> RewardUnits:
    assert options.reward_scale != "return_range"  # The task has turned that into a number.
    return RewardUnits(options.gamma, options.reward_scale, options.reward_shift)
