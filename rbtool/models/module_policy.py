"""A policy whose network is any `torch.nn.Module` of the user's.

docs/new-methods.md gives the convention, in short:

    outputs = module(observation)
    outputs, memory = module(observation, memory=..., last_action=..., last_reward=...)

A module gets those of the last three that its `forward` names. Observations are raw, and outputs
are scores for a choice, and amounts in the environment's units. `FlatCall` holds that convention,
and is what gets saved. `ModulePolicy` adds what every policy does: masks, bounds and `max_change`.
"""

import inspect
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rbtool.data.spaces import Space, describe_space, leaf_spaces, leaf_value, nest_value
from rbtool.data.steps import ACTION, Key, dotted
from rbtool.errors import InputError, one_line
from rbtool.models.heads import BoxHead
from rbtool.models.policy import Policy
from rbtool.models.saved_module import (
    Trials,
    are_alike,
    frozen_copy,
    refuse_torchscript,
    results_of,
)
from rbtool.models.signature import Recall, Signature, Task
from rbtool.models.state import seeded
from rbtool.options import Count, check

_TRIAL_ROWS, _TRIAL_STEPS = 64, 3
_GUESSED_GROWTH = 8
"""How many times wider than its inputs a user's network is taken to be."""
_SEE_DOCS = "docs/new-methods.md says what a policy's network takes and gives."


class ModulePolicy(Policy):
    """A `Policy` that acts through a user's module, which it shares and does not copy.

    Args:
        network: A `FlatCall`, or a save of one.
        is_random: Whether the network draws random numbers when it acts.
    """

    def __init__(self, signature: Signature, network: nn.Module, is_random: bool = False) -> None:
        nn.Module.__init__(self)  # It has none of the layers of rbtool's own network.
        self._adopt(signature)
        self.network, self.is_random = network, is_random

    @classmethod
    def around(cls, module: nn.Module, task: Task) -> Self:
        """Return the policy of a module, or raise if the module does not fit the task."""
        refuse_torchscript(module)
        signature = Signature(
            task.observation_space,
            task.action_space,
            task.observation_stats,
            takes_mask=task.takes_mask,
            max_change=task.max_change,
            categories=task.categories,
            recall=_recall_of(module),
        )
        policy = cls(signature, nn.Identity())
        policy.to(next((one.device for one in module.parameters()), task.device))
        policy.network = FlatCall(module, signature)
        try:
            inputs = policy.trials(task.seed)[0]  # This also gives any lazy layers their weights.
            policy.is_random = _draws(frozen_copy(policy.network), inputs)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{type(module).__name__} fails on a batch of observations from "
                f"{describe_space(task.observation_space)}, with {type(error).__name__}: "
                f"{one_line(error).rstrip('.'):.300}. {_SEE_DOCS}"
            ) from error
        return policy

    @property
    def view(self) -> Hashable:
        is_unique = self.signature.recall or self.encoder.vision.images or self.is_random
        return self if is_unique else super().view

    @property
    def widest_layer(self) -> int:
        return _GUESSED_GROWTH * (self.encoder.size + self.signature.recall.memory_size + 256)

    def act(self, leaves: Sequence[Tensor], action_mask: Tensor | None = None) -> Any:
        return self.decide(leaves, action_mask)[0]

    def decide(
        self, leaves: Sequence[Tensor], action_mask: Tensor | None = None
    ) -> tuple[Any, Tensor | None]:
        head, (outputs, memory) = self.actions, self._run(self._inputs(leaves))
        if action_mask is None:
            action_mask = self.signature.mask_among(leaves)
        amounts = {
            key: _within_bounds(own, part)
            for key, part, own in zip(head.keys, head.parts, head.split(outputs), strict=True)
            if isinstance(part, BoxHead)
        }
        chosen = head(outputs, action_mask) if head.choices else None
        actions = {
            key: amounts[key] if key in amounts else leaf_value(chosen, key)
            for key in self.signature.action_columns.leaves
        }
        return self.signature.limited(nest_value(self.action_space, actions), leaves), memory

    def run_network(self, leaves: Sequence[Tensor]) -> Tensor:
        return self._run(self._inputs(leaves))[0]

    def features(self, leaves: Sequence[Tensor]) -> Tensor:
        """Return the standardised observation, and all else that the network is given.

        Pixels are too many to serve as they are. Their features come from untrained layers, and
        the network's outputs are added, as what it has learned to see in them.
        """
        others = self._inputs(leaves)[len(self.encoder.shapes) :]
        if not self.encoder.vision.images:
            seen = self.encoder(leaves)
        else:
            seen, others = self._viewer().features(leaves), [*others, self.run_network(leaves)]
        return torch.cat([seen, *(one.reshape(len(seen), -1) for one in others)], dim=1)

    def without_memory(self) -> Policy:
        return self._viewer()

    @torch.no_grad()
    def trials(self, seed: int = 0) -> Trials:
        """Return the network's inputs in the first steps of some episodes, and then for one row."""
        signature, trials = self.signature, list[list[Tensor]]()
        inputs, mask = signature.trial_inputs()
        observed = [leaf[:_TRIAL_ROWS] for leaf in inputs.values()]
        leaves = signature.leaves_at_start(observed)
        reward = torch.linspace(-1, 1, len(observed[0]), device=observed[0].device)
        for _ in range(_TRIAL_STEPS if signature.recall else 1):
            trials.append([one.cpu() for one in self._inputs(leaves)])
            with seeded(seed):
                actions, memory = self.decide(leaves, None if mask is None else mask[:_TRIAL_ROWS])
            is_known = torch.ones_like(reward[:, None], dtype=torch.bool)
            observed = [leaf.roll(1, 0) for leaf in observed]
            leaves = [*observed, *signature.leaves_of_past(actions, is_known, memory, reward)]
        return [*trials, [one[:1] for one in trials[-1]]]

    def draws_in_training_mode(self) -> bool:
        return _draws(frozen_copy(self.network).train(), self.trials()[0])

    def require_plain_function(self, trials: Trials) -> None:
        """Refuse a network whose outputs for a row depend on more than that row's inputs."""
        network = frozen_copy(self.network)
        first, again = (results_of(network, trials[-2]) for _ in range(2))
        if not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(first, again, strict=True)):
            raise InputError(
                "The policy's network gives other outputs each time for the same inputs. Pass its "
                "past through `memory`, and draw any noise from torch's global generator. "
                f"{_SEE_DOCS}"
            )
        backwards = results_of(network, [one.flip(0) for one in trials[-2]])
        alone = results_of(network, trials[-1])
        each_alone = [torch.cat([a, b[1:]]) for a, b in zip(alone, first, strict=True)]
        is_alike = are_alike(first, each_alone) and are_alike(first, [b.flip(0) for b in backwards])
        if not (is_alike or self.is_random):
            raise InputError(
                "The outputs of the policy's network for one observation depend on the others in "
                "its batch. A recurrent or attention layer may be reading the batch as time: give "
                f"it a time axis of its own. {_SEE_DOCS}"
            )

    def _inputs(self, leaves: Sequence[Tensor]) -> list[Tensor]:
        """Return what the network takes. These are copies, which it may change."""
        observed, recall = leaf_spaces(self.observation_space), self.signature.recall
        inputs = [
            leaf.reshape(-1, *shape).to(given_dtype(observed[key]), copy=True).contiguous()
            for (key, shape), leaf in zip(self.encoder.shapes.items(), leaves, strict=False)
        ]
        if recall:
            inputs += [leaf.to(torch.float32, copy=True) for leaf in leaves[len(observed) : -1]]
        return inputs + (self._last_actions(leaves[-1]) if recall.last_action else [])

    def _last_actions(self, columns: Tensor) -> list[Tensor]:
        """Return each leaf of the last action with its choices one-hot, or zeros if it had none."""
        head, is_unknown = self.actions, columns[:, :1].isnan()
        actions = self.signature.action_columns.split(columns.masked_fill(is_unknown, 0))
        flags = head.split(self.signature.action_vectors(actions).masked_fill(is_unknown, 0))
        return [
            torch.cat([own for at, own in zip(head.keys, flags, strict=True) if at == key], dim=1)
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
            else leaf_value(actions, key).float().contiguous()
            for key, space in self.signature.action_columns.leaves.items()
        ]

    def _run(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        with _acting(self.network):
            outputs, *memory = self.network(*inputs)
        return outputs, memory[0] if self.signature.recall.memory_size else None


class FlatCall(nn.Module):
    """Calls a user's module by the convention, on a flat list of tensors.

    It takes each leaf of the observation, and then any memory, last reward and last action.
    It gives [B, size] outputs in the order of the action's head, and then any memory.
    """

    def __init__(self, module: nn.Module, signature: Signature) -> None:
        super().__init__()
        self.module, self._recall = module, signature.recall
        self._observation_space = signature.observation_space
        self._action_space = signature.action_space
        self._widths = dict.fromkeys(signature.actions.keys, 0)
        for key, part in zip(signature.actions.keys, signature.actions.parts, strict=True):
            self._widths[key] += part.size

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rest, recall, rows = iter(inputs), self._recall, inputs[0].shape[0]
        observation, past = _nested(self._observation_space, rest), {}
        if recall.memory_size:
            past["memory"] = next(rest)
        if recall.last_reward:
            past["last_reward"] = next(rest)
        if recall.last_action:
            past["last_action"] = _nested(self._action_space, rest)
        outputs, memory = self.module(observation, **past), []
        if recall.memory_size:
            if not (isinstance(outputs, tuple | list) and len(outputs) == 2):
                raise self._refusal("takes a memory, so it must return (outputs, memory)")
            memory = [self._rows_of(outputs[1], "its memory", rows, recall.memory_size)]
            outputs = outputs[0]
        return torch.cat([self._part(outputs, key, rows) for key in self._widths], dim=1), *memory

    def _part(self, outputs: Any, key: Key, rows: int) -> Tensor:
        space, width = leaf_spaces(self._action_space)[key], self._widths[key]
        try:
            given = leaf_value(outputs, key)
        except (LookupError, TypeError):
            given = None
        kind = "amounts" if isinstance(space, spaces.Box) else "scores"
        what = f"the {kind} of '{dotted(ACTION + key)}', in {describe_space(space)}"
        if not isinstance(space, spaces.MultiBinary):
            return self._rows_of(given, what, rows, width)
        logits = self._rows_of(given, what, rows, width // 2)
        return torch.stack([torch.zeros_like(logits), logits], dim=2).flatten(1)

    def _rows_of(self, given: Any, what: str, rows: int, width: int) -> Tensor:
        wanted = f"must return {what}, as floats of the shape [batch, {width}]"
        if not isinstance(given, Tensor):
            raise self._refusal(f"{wanted}, and not a {type(given).__name__}")
        # An axis of size 1 may come or go, as `nn.GRU` and `squeeze` make it.
        first = next((size for size in given.shape if size != 1), 1)
        is_batch = given.numel() == rows * width and (rows == 1 or first == rows)
        if not (is_batch and given.is_floating_point()):
            found = f"{str(given.dtype).removeprefix('torch.')} of {list(given.shape)}"
            raise self._refusal(f"{wanted}. For a batch of {rows} it gave {found}")
        return given.reshape(-1, width).float()

    def _refusal(self, fault: str) -> InputError:
        return InputError(f"{type(self.module).__name__} {fault}. {_SEE_DOCS}")


def _recall_of(module: nn.Module) -> Recall:
    """Return what a module's `forward` asks for, by the names of its arguments."""
    name, parameters = type(module).__name__, inspect.signature(module.forward).parameters
    if ("memory" in parameters) != hasattr(module, "memory_size"):
        raise InputError(
            f"{name} needs both or neither of the attribute `memory_size` and the argument "
            f"`memory` of its forward. {_SEE_DOCS}"
        )
    size = check(f"{name}.memory_size", module.memory_size, Count) if "memory" in parameters else 0
    return Recall(size, "last_action" in parameters, "last_reward" in parameters)


def _draws(network: nn.Module, inputs: Sequence[Tensor]) -> bool:
    """Return whether a call takes random numbers from torch's global generator."""
    with seeded(0):
        before = torch.get_rng_state()
        network(*inputs)
        return not before.equal(torch.get_rng_state())


def _nested(space: Space, leaves: Iterator[Tensor]) -> Any:
    return nest_value(space, {key: next(leaves) for key in leaf_spaces(space)})


def given_dtype(leaf: Space) -> torch.dtype:
    """Return the dtype in which a user's module gets a leaf of the observation."""
    is_index = isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
    return torch.int64 if is_index else torch.float32


def _within_bounds(amounts: Tensor, head: BoxHead) -> Tensor:
    actions = amounts.to(head.low.dtype).clamp(head.low, head.high)
    actions = actions if head.dtype.is_floating_point else actions.round()
    return actions.to(head.dtype).reshape(-1, *head.shape)


@contextmanager
def _acting(module: nn.Module) -> Iterator[None]:
    """Turn dropout and batch norm off, and then give each part back the mode that it had."""
    modes = [(part, part.training) for part in module.modules()]
    if not any(is_training for _, is_training in modes):
        yield
        return
    module.eval()
    try:
        yield
    finally:
        for part, is_training in modes:  # A parent sets its parts, and so comes before them.
            if part.training != is_training:
                part.train(is_training)
