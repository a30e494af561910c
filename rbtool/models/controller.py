"""Running a policy step after step, with its memory and its check on the readings.

`ControlStep` is one step, as a function of an observation and a flat memory. An export is a trace
of it, and the `Controller` that `policy.start()` returns calls it, so the two cannot disagree.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from rbtool.data.steps import OBSERVATION, Array, Key, dotted
from rbtool.errors import InputError
from rbtool.models.familiarity import Familiarity
from rbtool.models.signature import Signature

Decide: TypeAlias = Callable[[Sequence[Tensor], Tensor | None], tuple[Any, Tensor | None]]
"""A policy's `decide`."""


class MemoryLayout:
    """The named parts of a flat memory, in their order. docs/deploying.md describes each.

    Args:
        keeps_frames: Whether it holds the earlier observations. A caller may stack those itself.
    """

    def __init__(self, signature: Signature, keeps_frames: bool) -> None:
        head, history = signature.actions, signature.history
        self.shapes: dict[str, tuple[int, ...]] = {}
        if signature.past_actions:
            self.shapes |= {"action": (signature.action_columns.width,), "has_action": (1,)}
        if (history and keeps_frames) or signature.recall.last_reward:
            self.shapes["has_begun"] = (1,)
        if history and keeps_frames:
            self.shapes["unfamiliar_steps"] = (1,)
            for key, shape in signature.frame_shapes.items():
                self.shapes[dotted(OBSERVATION + key)] = (history.length, *shape)
            if not signature.takes_stacks:
                self.shapes["earlier_actions"] = (history.length, head.size)
        if signature.recall.memory_size:
            self.shapes["network"] = (signature.recall.memory_size,)
        *starts, self.size = accumulate(map(math.prod, self.shapes.values()), initial=0)
        self.places = {
            name: slice(start, start + math.prod(shape))
            for start, (name, shape) in zip(starts, self.shapes.items(), strict=True)
        }

    def split(self, memory: Tensor) -> dict[str, Tensor]:
        return {
            name: memory[:, place].reshape(-1, *self.shapes[name])
            for name, place in self.places.items()
        }

    def join(self, parts: Mapping[str, Tensor], dtype: torch.dtype) -> Tensor:
        return torch.cat([parts[name].flatten(1).to(dtype) for name in self.shapes], dim=1)

    def to_json(self) -> dict[str, Any]:
        return {name: {"start": at.start, "stop": at.stop} for name, at in self.places.items()}


class StepOutcome(NamedTuple):
    action: Any
    familiar: Tensor
    next_memory: Tensor | None


class ControlStep(nn.Module):
    """One step of a batch of systems. Whatever it is given, the network gets finite values.

    Args:
        dtype: That in which observations are checked and remembered.
        offsets: As `Familiarity` takes them.
    """

    def __init__(
        self,
        signature: Signature,
        decide: Decide,
        *,
        keeps_frames: bool,
        dtype: torch.dtype = torch.float64,
        offsets: Mapping[Key, Array] | None = None,
    ) -> None:
        super().__init__()
        self._signature, self._decide = signature, decide
        self._history = signature.history if keeps_frames else None
        self.layout = MemoryLayout(signature, keeps_frames)
        self.familiarity = Familiarity(signature, dtype, offsets)

    def forward(
        self,
        observed: Sequence[Tensor],
        mask: Tensor | None,
        memory: Tensor | None,
        reward: Tensor | None = None,
    ) -> StepOutcome:
        """Act on a batch of each leaf. `memory` is None if the layout is empty.

        Args:
            reward: The last step's [B] rewards, for a network that takes them.
        """
        signature = self._signature
        leaves, valid_cells, familiar = self.familiarity(observed)
        held: dict[str, Tensor] = {}
        if memory is not None:
            # A memory that a caller has spoiled begins anew.
            is_sound = (memory.abs() <= torch.finfo(memory.dtype).max).all(dim=1)
            held = self.layout.split(memory.where(is_sound[:, None], 0))
            familiar = familiar & is_sound
        if self._history:
            leaves = self._stack_frames(held, leaves, valid_cells)
            # A strange reading counts for as long as the policy acts on it.
            steps_left = (held["unfamiliar_steps"] - 1).clamp(min=0)
            held["unfamiliar_steps"] = steps_left.where(familiar[:, None], self._history.length)
            familiar = held["unfamiliar_steps"][:, 0] == 0
        if reward is not None:
            reward = reward.where(held["has_begun"][:, 0] != 0, 0)
            is_valid = reward.abs() <= torch.finfo(torch.float32).max
            reward, familiar = reward.where(is_valid, 0), familiar & is_valid
        if signature.past_actions:
            leaves = [*leaves, *self._recall_past(held, reward)]

        action, network_memory = self._decide(leaves, mask)
        if network_memory is not None:
            held["network"] = network_memory
        if signature.is_raw:  # Only rbtool's own network is sure to give numbers.
            is_nan = signature.action_columns.join(action, torch.float32).isnan()
            familiar = familiar & ~is_nan.any(dim=1)
        allowed = signature.mask_among(leaves) if mask is None else mask
        if allowed is not None:
            familiar = familiar & allowed.any(dim=1)
        if signature.change_limit is not None:
            familiar = familiar & signature.change_limit.are_in_bounds(action)
        if memory is None:
            return StepOutcome(action, familiar, None)
        ones = torch.ones_like(memory[:, :1])
        last = signature.action_columns.join(action, memory.dtype)
        held |= {"action": last, "has_action": ones, "has_begun": ones}
        return StepOutcome(action, familiar, self.layout.join(held, memory.dtype))

    def _stack_frames(
        self, held: dict[str, Tensor], frames: Sequence[Tensor], valid_cells: Sequence[Tensor]
    ) -> list[Tensor]:
        """Add the frames to the stacks in `held`, with the last reading for an invalid one."""
        history, stacks = self._history, []
        assert history is not None
        names = (dotted(OBSERVATION + key) for key in self._signature.frame_shapes)
        for name, frame, is_valid in zip(names, frames, valid_cells, strict=True):
            earlier = held[name].to(frame.dtype)
            later = history.push(earlier, frame.where(is_valid, earlier[:, -1]))
            held[name] = _where_set(held["has_begun"], later, history.start(frame))
            stacks.append(held[name])
        return stacks

    def _recall_past(self, held: dict[str, Tensor], reward: Tensor | None) -> list[Tensor]:
        """Return the leaves that hold the past, and add the last action to those in `held`."""
        last = self._signature.action_columns.split(held["action"])
        is_known, memory = held["has_action"] != 0, held.get("network")
        leaves = self._signature.leaves_of_past(last, is_known, memory, reward)
        if "earlier_actions" in held:
            history, newest = self._history, leaves[0][:, 0]
            assert history is not None
            later = history.push(held["earlier_actions"].float(), newest)
            leaves[0] = _where_set(held["has_begun"], later, history.start(newest))
            held["earlier_actions"] = leaves[0]
        return leaves


def _where_set(flags: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(flags.reshape(-1, *[1] * (chosen.ndim - 1)) != 0, other)


class Controller:
    """One episode of a policy, in one system or in a batch of them. Call it at each step.

    A reading that is NaN or otherwise invalid is not refused, so that the memory misses no step.
    It makes `familiar` false, and the action is then only a guess. A word that training never saw
    does the same, and is then refused by name, once the step has been remembered.

    Args:
        action: The action that is in force at the start, if that is known.
        is_strict: Whether to refuse an invalid reading after all.
    """

    def __init__(
        self, signature: Signature, decide: Decide, action: Any = None, *, is_strict: bool = False
    ) -> None:
        self._signature, self._is_strict = signature, is_strict
        self._step = ControlStep(signature, decide, keeps_frames=True)
        self._first_action = None if action is None else signature.read_actions(action)
        self._memory: Tensor | None = None
        self.familiar: Any = None
        """Whether the last action rests on readings that the log covered, for each system."""

    @torch.no_grad()
    def __call__(
        self, observation: Any, action_mask: Any = None, *, applied: Any = None, reward: Any = None
    ) -> Any:
        """Return the action for the newest observation, and remember both.

        Args:
            applied: The action that was really applied since the last call, if it was another.
            reward: What that action earned, which a network that takes `last_reward` needs.
        """
        signature = self._signature
        self.familiar = False  # A call that is refused must not leave the last one's flag.
        given = signature.read_frames(observation)
        mask = signature.read_mask(action_mask, given.rows)
        last = self._first_action if applied is None else signature.read_actions(applied)
        memory = self._recall(given.rows, last)
        rewards = self._read_rewards(reward, memory) if signature.recall.last_reward else None
        held = memory if self._step.layout.size else None
        outcome = self._step(given.batches(), mask, held, rewards)
        if self._is_strict and not outcome.familiar.all():
            self._require_valid(given.batches())
        self._memory = memory if outcome.next_memory is None else outcome.next_memory
        self._first_action = None
        self.familiar = given.as_given(outcome.familiar)
        if given.refusal:
            if signature.past_actions:  # The caller gets no action, so the last one still stands.
                for place in map(self._step.layout.places.get, ("action", "has_action")):
                    self._memory[:, place] = memory[:, place]
            raise given.refusal
        return given.actions_as_given(signature.action_space, outcome.action)

    def restart(self, systems: Any) -> None:
        """Begin a new episode in some systems of a batch, given as flags or as their numbers."""
        if self._memory is not None and (chosen := torch.as_tensor(systems)).numel():
            try:
                self._memory[chosen] = 0
            except IndexError:
                raise InputError(
                    f"{systems!r} picks no systems of a batch of {len(self._memory)}. Give a flag "
                    "for each, or their numbers from 0."
                ) from None

    def _recall(self, rows: int, last: Tensor | None) -> Tensor:
        """Return the memory of so many systems, with the last actions if there are any."""
        layout, device = self._step.layout, self._signature.encoder.mean.device
        if self._memory is None:
            memory = torch.zeros(rows, layout.size, dtype=torch.float64, device=device)
        else:
            memory = self._memory.clone()
        if len(memory) != rows:
            raise InputError(
                f"The episode began with a batch of {len(memory)}, and this one has {rows}. Give "
                "every system's observation at each step, or call policy.start() for each."
            )
        if last is not None and len(last) not in (1, rows):
            raise InputError(f"There are {len(last)} actions for a batch of {rows}. Give one each.")
        if last is not None and self._signature.past_actions:
            memory[:, layout.places["action"]] = last
            memory[:, layout.places["has_action"]] = 1
        return memory

    def _read_rewards(self, reward: Any, memory: Tensor) -> Tensor:
        """Check the rewards that a user passed. An episode's first step needs none."""
        if reward is None and not memory[:, self._step.layout.places["has_begun"]].any():
            reward = 0.0
        try:
            rewards = torch.as_tensor(reward, dtype=memory.dtype, device=memory.device)
            return rewards.ravel().expand(len(memory))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"This policy needs the last step's reward, for each system, and got {reward!r}. "
                "Call act(observation, reward=...) after an episode's first step."
            ) from None

    def _require_valid(self, leaves: Sequence[Tensor]) -> None:
        _, valid_cells, _ = self._step.familiarity(leaves)
        for key, leaf, is_valid in zip(
            self._signature.frame_shapes, leaves, valid_cells, strict=True
        ):
            if not is_valid.all():
                raise InputError(
                    f"'{dotted(OBSERVATION + key)}' holds {leaf[~is_valid][0].item()}, but the "
                    "policy takes only finite values of its space there."
                )
