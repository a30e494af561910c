"""Transforms that serve a policy: its discrete actions, and its exploration noise."""

from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import one_hot

from rbtool.data.steps import to_key
from rbtool.errors import InputError
from rbtool.options import Count, checked
from rbtool.transforms.base import NestedKey, Transform
from rbtool.transforms.batch import EditableBatch

_NOISE_KEY = ("_eps_gSDE",)


class DiscreteActionProjection(Transform):
    """Lets a policy with `max_actions` choices drive a task with `num_actions_effective`.

    The inverse replaces an action that the task lacks with a random one that it has. Actions are
    integers or one-hot. With `include_forward`, a batch's one-hot actions are widened again.
    """

    @checked
    def __init__(
        self,
        num_actions_effective: Count,
        max_actions: Count,
        action_key: NestedKey = "action",
        include_forward: bool = True,
    ) -> None:
        keys = [to_key("action_key", action_key)]
        super().__init__(keys if include_forward else [], in_keys_inv=keys)
        if max_actions < num_actions_effective:
            raise InputError(
                f"max_actions must be at least num_actions_effective ({num_actions_effective}), "
                f"not {max_actions}."
            )
        self.num_actions_effective, self.max_actions = num_actions_effective, max_actions

    def _transform(self, batch: EditableBatch) -> None:
        if batch.phase == "batch":
            batch.apply(partial(self._widen, batch=batch), self._pairs(batch))

    def _invert(self, batch: EditableBatch) -> None:
        batch.apply(partial(self._narrow, batch=batch), self._inverse_pairs(batch))

    def _widen(self, action: Tensor, batch: EditableBatch) -> Tensor:
        if not _is_one_hot(action, batch):
            return action
        return one_hot(_chosen(action), self.max_actions)

    def _narrow(self, action: Tensor, batch: EditableBatch) -> Tensor:
        if not _is_one_hot(action, batch):
            if action.is_floating_point() or ((action < 0) | (action >= self.max_actions)).any():
                raise InputError(f"actions must be integers from 0 to {self.max_actions - 1}.")
            return self._replace_missing(action)
        if action.shape[-1] != self.max_actions:
            raise InputError(f"a one-hot action must have max_actions={self.max_actions} entries.")
        return one_hot(self._replace_missing(_chosen(action)), self.num_actions_effective)

    def _replace_missing(self, action: Tensor) -> Tensor:
        count = self.num_actions_effective
        return torch.where(action < count, action, torch.randint_like(action, count))


class gSDENoise(Transform):
    """Adds "_eps_gSDE", the [action_dim, state_dim] normal noise of state-dependent exploration.

    A collector draws it once for each episode, and a batch gets a draw for each row. Without the
    sizes it is one zero, which tells TorchRL's gSDE modules to draw their own.
    """

    @checked
    def __init__(self, state_dim: Count | None = None, action_dim: Count | None = None) -> None:
        super().__init__()
        if (state_dim is None) != (action_dim is None):
            raise InputError("Give gSDENoise both state_dim and action_dim, or neither.")
        self.state_dim, self.action_dim = state_dim, action_dim

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        batch = EditableBatch(next, self._name, "step")
        batch.set(_NOISE_KEY, EditableBatch(root, self._name).tensor(_NOISE_KEY))
        return batch.data

    def _transform(self, batch: EditableBatch) -> None:
        if batch.shape is None:
            raise InputError("gSDENoise needs a batch shape, which a dict lacks. Use a TensorDict.")
        if self.state_dim is None or self.action_dim is None:
            batch.set(_NOISE_KEY, torch.zeros(*batch.shape, 1))
        else:
            batch.set(_NOISE_KEY, torch.randn(*batch.shape, self.action_dim, self.state_dim))


def _is_one_hot(action: Tensor, batch: EditableBatch) -> bool:
    return action.ndim > batch.ndim and action.shape[-1] > 1


def _chosen(action: Tensor) -> Tensor:
    return (action.byte() if action.dtype == torch.bool else action).argmax(-1)
