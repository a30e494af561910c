"""Asking a trained agent for its values, and for samples of its actions.

`LoadedAgent` reads a user's inputs as the policy does, and lays them out as a batch of steps. An
agent takes part through two optional methods on such a batch, `values_of` and `draw_actions`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.agents.rewards import RewardUnits
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    HAS_PAST_ACTIONS,
    OBSERVATION,
    PAST_ACTIONS,
    REWARD,
    Key,
)
from rbtool.errors import InputError
from rbtool.models.heads import dtype_of
from rbtool.models.module_policy import ModulePolicy, given_dtype
from rbtool.models.policy import Policy
from rbtool.models.signature import GivenObservations

Earlier: TypeAlias = Sequence[Sequence[Any]]
"""An episode's steps so far, oldest first. Each is an observation and an action, and also a reward
for a network that takes `last_reward`."""


class LoadedAgent:
    """A trained agent, as `rbtool.load_agent` returns it.

    Its methods take one observation or a batch, in any form that the policy takes. Tensors give
    tensors, and anything else gives NumPy values. Where the policy has a memory, `earlier` lists
    the episode's (observation, action) pairs so far, oldest first.

    Args:
        agent: The restored agent, or None if its class has neither optional method.
        name: What to call it in a refusal.
    """

    def __init__(self, policy: Policy, agent: Any, name: str) -> None:
        self.policy = policy
        """The run's final policy."""
        self._agent, self._name, self._signature = agent, name, policy.signature

    def __repr__(self) -> str:
        return f"LoadedAgent({self._name})"

    @torch.no_grad()
    def predict_value(
        self,
        observation: Any,
        action: Any,
        action_mask: Any = None,
        *,
        earlier: Earlier | None = None,
    ) -> Any:
        """Return Q(s, a) in the reward's own units, as a mean over the critics.

        One observation goes with each of a batch of actions, and one action with each of a batch
        of observations. An action that a mask rules out has the value minus infinity.
        """
        if not hasattr(self._agent, "values_of"):
            raise InputError(
                f"{self._name} has no critic that values an observation and an action. Use a run "
                "of an agent that has one, such as cql or iql, or give your own class `values_of`."
            )
        needs_past = bool(self.policy.history or self._signature.recall)
        given, steps = self._read(observation, earlier, needs_past)
        actions = self._signature.read_actions(action)
        if given.rows == 1 and len(actions) > 1:
            steps, given = steps.expand(len(actions)).clone(), given._replace(is_single=False)
        steps.update(self._action_fields(ACTION, _for_each(actions, len(steps), "actions")))
        mask = self._add_mask(steps, action_mask, is_optional=True)

        values = torch.as_tensor(self._agent.values_of(steps)).double()
        if values.numel() != len(steps):
            raise InputError(
                f"{self._name}.values_of gave the shape {list(values.shape)} for {len(steps)} "
                "steps. Return one value for each."
            )
        values = values.reshape(-1)
        if isinstance(units := getattr(self._agent, "reward_scaling", None), RewardUnits):
            values = units.original_values(values)
        if mask is not None:
            chosen = self._signature.actions.encode(steps.get(ACTION)).view(-1, 1)
            values = values.where(mask.gather(1, chosen).view(-1), -torch.inf)
        return given.as_given(values)

    @torch.no_grad()
    def sample_action(
        self, observation: Any, action_mask: Any = None, *, earlier: Earlier | None = None
    ) -> Any:
        """Draw an action in the environment's units, from torch's global generator.

        An agent whose actor is not random gives its policy's action.
        """
        signature = self._signature
        given, steps = self._read(observation, earlier, needs_past=self.policy.has_memory)
        mask = self._add_mask(steps, action_mask, is_optional=False)
        leaves = [steps.get(OBSERVATION + key) for key in signature.frame_shapes]
        if signature.past_actions:
            leaves += signature.leaves_of_past(steps.get(PAST_ACTIONS), steps.get(HAS_PAST_ACTIONS))
        if hasattr(self._agent, "draw_actions"):
            actions = signature.limited(self._agent.draw_actions(steps), leaves)
        elif signature.recall:
            return self._replayed(observation, action_mask, earlier or ())
        else:
            actions = self.policy.act(leaves, mask)
        return given.actions_as_given(signature.action_space, actions)

    def _replayed(self, observation: Any, action_mask: Any, earlier: Earlier) -> Any:
        """Return the action of a network with a memory of its own, once it has seen the episode."""
        act, outcome = self.policy.start(), dict[str, Any]()
        for seen, *rest in earlier:
            act(seen, action_mask, **outcome)
            outcome = dict(zip(("applied", "reward"), rest, strict=False))
        return act(observation, action_mask, **outcome)

    def _read(
        self, observation: Any, earlier: Earlier | None, needs_past: bool
    ) -> tuple[GivenObservations, TensorDict]:
        """Return the observation as it was given, and as steps with the past that a batch has."""
        signature = self._signature
        if earlier is None and needs_past:
            raise InputError(
                "This agent has a memory, so it must know what came before an observation. Pass "
                "the episode so far as earlier=[(observation, action), ...], or [] at its start."
            )
        if earlier is None:
            given = signature.read_observations(observation)
            return given, self._observed(given.batches())

        given, earlier = self._read_frames(observation), self._checked(earlier)
        leaves = given.batches()
        if history := signature.history:
            frames = [self._read_frames(one).batches() for one, *_ in earlier[-history.length :]]
            leaves = [
                _stack([*past, newest], history.length, given.rows)
                for *past, newest in zip(*frames, leaves, strict=True)
            ]
        steps = self._observed(leaves)
        if past_actions := signature.past_actions:
            length = past_actions.length
            taken = [self._signature.read_actions(one) for _, one, *_ in earlier[-length:]]
            unknown = torch.zeros(1, signature.action_columns.width, dtype=torch.float64)
            columns = _stack(taken or [unknown], length, given.rows)
            steps.update(self._action_fields(PAST_ACTIONS, columns))
            is_known = torch.arange(length) >= length - len(taken)
            steps.set(HAS_PAST_ACTIONS, is_known.expand(given.rows, -1))
        if signature.recall and earlier:
            steps.set(
                "earlier", torch.stack([self._step(one, given.rows) for one in earlier], dim=1)
            )
        return given, steps

    def _checked(self, earlier: Earlier) -> Earlier:
        recall = self._signature.recall
        parts = ["observation", "action", *(["reward"] if recall and recall.last_reward else [])]
        if isinstance(earlier, list | tuple) and all(
            isinstance(step, list | tuple) and len(step) == len(parts) for step in earlier
        ):
            return earlier
        raise InputError(f"earlier must be a list of ({', '.join(parts)}) tuples, oldest first.")

    def _step(self, step: Sequence[Any], rows: int) -> TensorDict:
        """Return one of the earlier steps, in each of so many episodes."""
        seen, action, *rewards = step
        steps = self._observed([_for_each(one, rows) for one in self._read_frames(seen).batches()])
        steps.update(
            self._action_fields(ACTION, _for_each(self._signature.read_actions(action), rows))
        )
        for reward in rewards:
            try:
                column = torch.as_tensor(reward, dtype=torch.float32).reshape(-1, 1)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(
                    f"An earlier step's reward is {reward!r}. Give a number."
                ) from None
            steps.set(REWARD, _for_each(column, rows))
        return steps

    def _read_frames(self, observation: Any) -> GivenObservations:
        """Read single observations, and refuse what a call of the policy would refuse."""
        signature = self._signature
        if not signature.takes_stacks:
            return signature.read_observations(observation)
        given = signature.read_frames(observation)
        if given.refusal:
            raise given.refusal
        for key, leaf in zip(signature.frame_shapes, given.leaves, strict=True):
            if not given.has_tensors:
                signature.encoder.require_valid(key, leaf.numpy())
        return given

    def _observed(self, leaves: Sequence[Tensor]) -> TensorDict:
        fields = dict(zip(self._signature.frame_shapes, leaves, strict=True))
        if isinstance(self.policy, ModulePolicy):  # Its agent's `update` gets these dtypes too.
            observed = leaf_spaces(self._signature.observation_space)
            fields = {key: leaf.to(given_dtype(observed[key])) for key, leaf in fields.items()}
        return TensorDict({OBSERVATION + k: leaf for k, leaf in fields.items()}, [len(leaves[0])])

    def _action_fields(self, root: Key, columns: Tensor) -> dict[Key, Tensor]:
        """Return [..., values] actions as a batch holds them, with each leaf in its own dtype."""
        actions = self._signature.action_columns.split(columns.flatten(0, -2))
        return {
            root + key: leaf_value(actions, key).unflatten(0, columns.shape[:-1]).to(dtype_of(leaf))
            for key, leaf in leaf_spaces(self._signature.action_space).items()
        }

    def _add_mask(self, steps: TensorDict, action_mask: Any, is_optional: bool) -> Tensor | None:
        """Put the user's mask among the steps, and return the one in force, [B, actions]."""
        signature = self._signature
        if action_mask is None and is_optional and signature.takes_mask:
            action_mask = torch.ones(signature.actions.size)
        if (mask := signature.read_mask(action_mask, len(steps))) is None:
            return signature.mask_in(steps)
        steps.set(ACTION_MASK, mask.expand(len(steps), -1))
        return steps.get(ACTION_MASK)


def _stack(batches: Sequence[Tensor], length: int, rows: int) -> Tensor:
    """Return the last batches as [rows, length, ...]. If there are too few, the first repeats."""
    padded = [batches[0]] * length + list(batches)
    return torch.stack([_for_each(one, rows) for one in padded[-length:]], dim=1)


def _for_each(batch: Tensor, rows: int, what: str = "earlier steps") -> Tensor:
    if len(batch) not in (1, rows):
        raise InputError(
            f"There are {len(batch)} {what} for {rows} observations. Give one, or one for each."
        )
    return batch.expand(rows, *batch.shape[1:])
