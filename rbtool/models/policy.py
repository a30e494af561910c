"""A trained policy, which takes raw observations and gives the environment's actions.

A policy is a signature and a network. Most of `Policy` needs only the signature. Its last methods
are those of rbtool's own network, which `ModulePolicy` replaces by a module of the user's.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from rbtool.data.spaces import Space, leaf_value
from rbtool.errors import InputError
from rbtool.models.change_limit import MaxChange
from rbtool.models.controller import Controller
from rbtool.models.encoder import ObservationStats
from rbtool.models.familiarity import Familiarity
from rbtool.models.history_encoder import HistoryEncoder, HistoryLength
from rbtool.models.networks import (
    CPU,
    HiddenSizes,
    Layer,
    copy_layers,
    initialise_layer,
    require_memory,
    run_layers,
)
from rbtool.models.one_hot import CategoryCodes
from rbtool.models.own_encoder import OwnEncoder
from rbtool.models.signature import GivenObservations, Signature, Task
from rbtool.models.state import Randomness
from rbtool.options import checked


class Policy(nn.Module):
    """A deterministic policy. Call it on one observation, or on a batch of them.

    Actions come in the environment's units, shape and dtype, inside its bounds. They are tensors
    on the policy's device if the observation was made of tensors, and otherwise NumPy values.
    A DataFrame, a Series or a dict of columns is read by name, where the run knew the names.
    It may hold a category's words, and the time for a clock. An array holds their numbers.
    Values are checked against the space, except in tensors, which are never read back.
    A policy with a memory or a `max_change` acts only through `start`.

    `for_task` makes a policy to train. The constructor makes a frozen one with weights of 0,
    for `load_layers` to fill.
    """

    takes_any_dtype = True
    """Tells a collector to pass float64 observations as they are."""
    is_random = False
    """Whether its network draws random numbers when it acts, as a user's may."""

    @checked
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        hidden_sizes: HiddenSizes,
        observation_stats: ObservationStats | None = None,
        *,
        takes_mask: bool = False,
        history: HistoryLength | None = None,
        max_change: MaxChange | None = None,
        categories: CategoryCodes | None = None,
    ) -> None:
        super().__init__()
        self.hidden_sizes = tuple(hidden_sizes)
        given = observation_space, action_space, observation_stats
        self._adopt(
            Signature(
                *given,
                takes_mask=takes_mask,
                history=history,
                max_change=max_change,
                categories=categories,
            )
        )
        require_memory(self.signature, hidden_sizes, CPU, copies=1)
        sizes = (self.encoder.vision.size, *hidden_sizes, self.actions.size)
        self.vision = nn.ModuleList(map(LayerWeights, self.encoder.vision.weight_shapes()))
        self.layers = nn.ModuleList(LayerWeights((b, a)) for a, b in pairwise(sizes))

    @classmethod
    def blank(cls, task: Task, hidden_sizes: Sequence[int], history: int | None = None) -> Self:
        """Return a frozen policy on the task's device, with its scaling and weights of 0."""
        given = task.observation_space, task.action_space, hidden_sizes, task.observation_stats
        return cls(
            *given,
            takes_mask=task.takes_mask,
            history=history,
            max_change=task.max_change,
            categories=task.categories,
        ).to(task.device)

    @classmethod
    def for_task(
        cls, task: Task, hidden_sizes: Sequence[int] = (256, 256), history: int | None = None
    ) -> Self:
        """Return a trainable policy on the task's device, with its scaling and seeded weights."""
        policy = cls.blank(task, hidden_sizes, history)
        generator = Randomness(task.seed, CPU).weight_generator
        for layer in _pairs(*policy.vision, *policy.layers):
            initialise_layer(layer, generator)
        return policy.requires_grad_()

    @property
    def metadata(self) -> dict[str, Any]:
        """The facts of the run that trained the policy, such as the names of its columns."""
        return self.signature.metadata

    @metadata.setter
    def metadata(self, facts: dict[str, Any]) -> None:
        self.signature.metadata = facts

    @property
    def frame_stack(self) -> int | None:
        """How many of the latest observations it takes at once, if it was trained on stacks."""
        return self.metadata.get("frame_stack") or None

    @property
    def history(self) -> int | None:
        """How many observations and actions it remembers, if it was trained with a history."""
        return self.encoder.length if isinstance(self.encoder, HistoryEncoder) else None

    @property
    def max_change(self) -> list[float | None] | None:
        """The most by which each of the action's values changes in a step, if any is limited."""
        return None if self.change_limit is None else self.change_limit.max_change

    @property
    def categories(self) -> list[list[float] | None] | None:
        """The codes of each of the input's values that is a category, if it has any."""
        return None if self.encoder.one_hot is None else self.encoder.one_hot.categories

    @property
    def has_memory(self) -> bool:
        """Whether it needs more of the past than a caller can pass to it."""
        return self.signature.past_actions is not None

    def forward(self, observation: Any, action_mask: Any = None) -> Any:
        self._require_no_memory(self.has_memory)
        given = self.signature.read_observations(observation)
        actions = self.act(given.leaves, self.signature.read_mask(action_mask, given.rows))
        return given.actions_as_given(self.action_space, actions)

    def start(self, action: Any = None) -> Controller:
        """Begin an episode, and return a function to call on each of its observations in turn.

        Args:
            action: Where the actuators stand. They are taken to have stood there for long.
        """
        return Controller(self.signature, self.decide, action)

    def familiar(self, observation: Any) -> Any:
        """Return whether an observation, or each of a batch, is valid and like the logged ones."""
        given = self.signature.read_observations(observation, may_be_invalid=True)
        *_, flags = Familiarity(self.signature, torch.float64)(given.batches())
        return given.as_given(flags)

    def outputs(self, observation: Any) -> Tensor:
        """Return the network's [B, outputs]: each action's score, or actions before the tanh.

        A user's network gives its amounts in the environment's units.
        """
        self._require_no_memory(bool(self.history or self.signature.recall))
        return self.run_network(self.signature.read_observations(observation).leaves)

    def act_after(
        self,
        observation: Any,
        actions: Any,
        is_known: Tensor,
        memory: Tensor | None,
        reward: Tensor | None,
        action_mask: Any = None,
    ) -> tuple[Any, Tensor | None]:
        """Act for a collector, which keeps the past itself, and also return the network's memory.

        Args:
            is_known: Which of the actions their episodes have, as [steps] or [B, steps].
        """
        leaves = [leaf_value(observation, key) for key in self.encoder.shapes]
        given = GivenObservations(leaves, is_single=is_known.ndim == 1, has_tensors=True)
        is_known = torch.atleast_2d(is_known)
        memory = None if memory is None else memory.where(is_known[:, -1:], 0)
        past = self.signature.leaves_of_past(actions, is_known, memory, reward)
        mask = self.signature.read_mask(action_mask, given.rows)
        chosen, memory = self.decide([*given.batches(), *past], mask)
        return given.actions_as_given(self.action_space, chosen), memory

    def _adopt(self, signature: Signature) -> None:
        """Take on a signature. Its tensors become submodules, so that they are moved and saved."""
        self.signature, self.takes_mask = signature, signature.takes_mask
        self.observation_space = signature.observation_space
        self.action_space = signature.action_space
        self.encoder, self.actions = signature.encoder, signature.actions
        self.change_limit = signature.change_limit
        self.own_encoder: OwnEncoder | None = None

    def _viewer(self) -> "Policy":
        """Return an untrained policy without a memory, which scales observations as this one."""
        given = self.observation_space, self.action_space, [1]
        plain = Policy(*given, takes_mask=self.takes_mask, categories=self.categories)
        plain.metadata = self.metadata
        plain.encoder.load_state_dict(self.encoder.state_dict(), strict=False)
        generator = torch.Generator().manual_seed(0)
        for layer in _pairs(*plain.vision):
            initialise_layer(layer, generator)
        return plain

    def _require_no_memory(self, is_refused: bool) -> None:
        if is_refused:
            cause = "has a memory" if self.signature.recall else "keeps to a max_change"
            cause = f"has a history of {self.history}" if self.history else cause
            raise InputError(
                f"This policy {cause}, so it must know what came before an observation. Begin each "
                "episode with act = policy.start(), and call act(observation) at each step."
            )

    # What depends on the network

    @property
    def view(self) -> Hashable:
        """What is equal for policies whose `features` tell the same states apart."""
        return self.frame_stack, self.history

    @property
    def widest_layer(self) -> int:
        """The most values that a row takes up at once in the network, by which to size batches."""
        return max(self.encoder.size, *self.hidden_sizes)

    def without_memory(self) -> "Policy":
        """Return a policy that sees one observation as this one does, and whose actions are moot.

        The judge checks a log through it, so that what it finds does not depend on a history.
        """
        return self._viewer() if self.history else self

    def act(self, leaves: Sequence[Tensor], action_mask: Tensor | None = None) -> Any:
        """Return the actions for a batch of each of the signature's leaves, without checks."""
        if action_mask is None:
            action_mask = self.signature.mask_among(leaves)
        return self.signature.limited(self.actions(self.run_network(leaves), action_mask), leaves)

    def decide(
        self, leaves: Sequence[Tensor], action_mask: Tensor | None = None
    ) -> tuple[Any, Tensor | None]:
        """Return what `act` does, and the network's next memory, if it has one of its own."""
        return self.act(leaves, action_mask), None

    def run_network(self, leaves: Sequence[Tensor]) -> Tensor:
        return run_layers(_pairs(*self.layers), self._embed(self.encoder(leaves)))[-1]

    def features(self, leaves: Sequence[Tensor]) -> Tensor:
        """Return the standardised values, with what the network sees in place of any images."""
        features = self.encoder(leaves)
        return self._embed(features) if self.encoder.vision.images else features

    def learned_layers(self) -> list[Layer]:
        """Return the weights that an agent trains, those for images or of its encoder first."""
        own = self.own_encoder.layers() if self.own_encoder else []
        return [*own, *_pairs(*self.vision, *self.layers)]

    def load_layers(self, layers: Sequence[Layer]) -> None:
        """Copy in a (weight, bias) pair for each layer, those for images first."""
        copy_layers(layers, self.learned_layers())

    def use_encoder(self, encoder: OwnEncoder | None) -> None:
        """Put any encoder of the user's before the dense layers, in place of the convolutions."""
        if encoder is not None:
            self.own_encoder, self.vision = encoder, nn.ModuleList()
            self.layers[0] = LayerWeights((self.hidden_sizes[0], encoder.size))
            self.to(self.encoder.mean.device)

    def _embed(self, features: Tensor) -> Tensor:
        if self.own_encoder:
            return self.own_encoder(features)
        return self.encoder.vision.embed(features, _pairs(*self.vision))


class LayerWeights(nn.Module):
    """A frozen weight and bias of 0. `nn.Linear` would draw them from the global generator."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        zeros = torch.zeros(shape, dtype=torch.float32)
        self.weight = nn.Parameter(zeros, requires_grad=False)
        self.bias = nn.Parameter(zeros.new_zeros(shape[0]), requires_grad=False)


def _pairs(*layers: nn.Module) -> list[Layer]:
    return [(layer.weight, layer.bias) for layer in cast("Sequence[LayerWeights]", layers)]
