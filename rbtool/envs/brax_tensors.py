"""Brax's reset and step on torch tensors, which share their memory with JAX by DLPack."""

from typing import Any

import jax
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.autograd.function import once_differentiable

from rbtool.data.steps import Array, Key, dotted
from rbtool.envs.brax_dynamics import Dynamics, Outcome, differentiable_part
from rbtool.envs.brax_packing import Packed
from rbtool.errors import InputError

STATE = ("state",)
_ALIGNMENT = 64  # XLA cannot compute on a buffer that starts anywhere else.


def to_jax(tensor: Tensor) -> Any:
    flat = tensor.detach().contiguous().view(-1)  # Also mends the strides of dimensions of size 1.
    if flat.data_ptr() % _ALIGNMENT or flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device_of(flat):
        return jax.dlpack.from_dlpack(flat.view(tensor.shape))


def to_torch(array: Any) -> Tensor:
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


class TensorDynamics:
    """Gives a step's fields by key, each with this batch shape in front."""

    def __init__(self, dynamics: Dynamics, batch: torch.Size) -> None:
        self.dynamics, self._batch = dynamics, batch

    def start(self, seeds: Array, episodes: Array) -> dict[Key, Tensor]:
        outputs = differentiable_part(*self.dynamics.start(seeds, episodes))
        fields = self._fields(*jax.tree.map(to_torch, outputs))
        del fields["reward",]
        return fields

    def step(self, tensordict: TensorDictBase, action: Tensor) -> dict[Key, Tensor]:
        """Differentiable, where torch's gradients are enabled."""
        states = self._packed(tensordict)
        actions = action.to(self.dynamics.device, torch.float32).reshape(self._batch.numel(), -1)
        structure, *leaves = _Step.apply(self.dynamics, list(states), actions, *states.values())
        return self._fields(*structure.unflatten(leaves))

    def _packed(self, tensordict: TensorDictBase) -> Packed:
        packed = {}
        for dtype, slots in self.dynamics.packing.slots.items():
            parts = []
            for slot in slots:
                value, shape = tensordict.get(STATE + slot.key, None), (*self._batch, *slot.shape)
                if value is None or value.shape != shape:
                    raise InputError(
                        f"step needs '{dotted(STATE + slot.key)}' of shape {list(shape)}. Pass "
                        "what reset gave, or the 'next' of a step."
                    )
                parts.append(value.reshape(self._batch.numel(), -1))
            packed[dtype] = torch.cat(parts, 1).to(self.dynamics.device, getattr(torch, dtype))
        return packed

    def _fields(self, states: Packed, outcome: Outcome) -> dict[Key, Tensor]:
        batch, fields = self._batch, {}
        for path, rows in jax.tree_util.tree_flatten_with_path(outcome.observation)[0]:
            key = ("observation", *(entry.key for entry in path))
            fields[key] = rows.view(batch + rows.shape[1:])
        for name in ("reward", "terminated", "truncated"):
            fields[name,] = getattr(outcome, name).view(*batch, 1)
        fields["done",] = fields["terminated",] | fields["truncated",]
        for dtype, slots in self.dynamics.packing.slots.items():
            for slot in slots:
                fields[STATE + slot.key] = states[dtype][:, slot.columns].view(
                    (*batch, *slot.shape)
                )
        return fields


class _Step(torch.autograd.Function):
    """Gives the structure of the step's outputs, and then their leaves."""

    @staticmethod
    def forward(
        ctx: Any, dynamics: Dynamics, dtypes: list[str], actions: Tensor, *rows: Tensor
    ) -> Any:
        states = dict(zip(dtypes, map(to_jax, rows), strict=True))
        outputs = differentiable_part(*dynamics.step(states, to_jax(actions)))
        leaves, structure = jax.tree.flatten(outputs)
        tensors = [to_torch(leaf) for leaf in leaves]
        ctx.dynamics, ctx.dtypes = dynamics, dtypes
        ctx.are_floats = [tensor.is_floating_point() for tensor in tensors]
        ctx.save_for_backward(actions, *rows)
        return structure, *tensors

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, *gradients: Tensor) -> Any:
        actions, *rows = map(to_jax, ctx.saved_tensors)
        floats = [to_jax(one) for one, kept in zip(gradients, ctx.are_floats, strict=True) if kept]
        states = dict(zip(ctx.dtypes, rows, strict=True))
        of_states, of_actions = jax.tree.map(
            to_torch, ctx.dynamics.pull_back(states, actions, floats)
        )
        return None, None, of_actions, *map(of_states.get, ctx.dtypes)
