"""`BraxEnv`, which gives Brax the methods of a TorchRL environment, and the loading of Brax.

JAX is imported only once an environment is made, so this module works without the brax extra.
"""

import io
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rbtool.buffers.tensors import canonical_device, draw_seed, resolve_device
from rbtool.data.metadata import EnvRecipe
from rbtool.data.spaces import leaf_spaces, leaf_value
from rbtool.data.steps import EPISODE_ID, OBSERVATION, Key, dotted
from rbtool.envs.base import BatchedEnv, Environments
from rbtool.errors import InputError, missing_extra, one_line
from rbtool.options import Count, CountOrZero, check, checked

_STATE = ("state",)


class BraxEnv(BatchedEnv):
    """A batch of Brax environments on torch tensors. docs/brax.md has the keys.

    The physical state travels in the TensorDicts, under "state", so `step` depends on its argument
    alone and never resets.

    Args:
        env: A name in Brax's registry, or a Brax environment.
        batch_size: The shape of the batch.
        requires_grad: Whether steps are differentiable in their actions and states.
        kwargs: `episode_length` and `action_repeat`; with a name, also the task's own arguments,
            such as `backend`.
    """

    def __init__(
        self,
        env: Any,
        *,
        batch_size: int | Sequence[int] = (),
        device: str | torch.device | None = None,
        requires_grad: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        sizes = batch_size if isinstance(batch_size, Sequence) else [batch_size]
        self.batch_size = torch.Size(check("Each of batch_size", size, Count) for size in sizes)
        # JAX has no current device, so "cuda" must say which.
        self.device = canonical_device(resolve_device("cpu" if device is None else device))
        self.requires_grad = bool(requires_grad)
        self._task, self._kwargs = _import_dynamics().resolve_task(env), kwargs
        self._load()
        self._next_episode_id = 0
        self.set_seed(draw_seed() if seed is None else seed)

    @checked
    def set_seed(self, seed: CountOrZero) -> int:
        """Make later resets and random actions those of a new environment, and return the seed."""
        self._rng = np.random.default_rng(seed)
        # The seeds count up, since drawn ones would collide in a large batch.
        self._seeds = self._rng.integers(2**31) + np.arange(self.batch_size.numel())
        self._episodes = np.full(self.batch_size.numel(), -1)
        return seed

    def reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Start new episodes: everywhere, or where `tensordict` has a true "_reset"."""
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if tensordict is None or mask is None:
            self._episodes += 1
            return self._wrapped(self._starts())
        if mask.dtype != torch.bool or mask.shape not in (self.batch_size, (*self.batch_size, 1)):
            raise InputError(
                f"'_reset' must be bool of shape {[*self.batch_size, 1]}, not {mask.dtype} of "
                f"shape {list(mask.shape)}."
            )
        self._episodes += mask.reshape(-1).cpu().numpy()
        mask, fields = mask.to(self.device), self._starts()
        for key, fresh in fields.items():
            if (kept := tensordict.get(key, None)) is None:
                raise InputError(f"reset needs '{key[0]}' beside '_reset'. Pass a step's 'next'.")
            ones = [1] * (fresh.ndim - len(self.batch_size))
            fields[key] = fresh.where(mask.reshape((*self.batch_size, *ones)), kept.to(self.device))
        return self._wrapped(fields)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Step from the TensorDict's "state" and "action", write its "next", and return it."""
        shape = self._action_shape
        if not isinstance(tensordict, TensorDictBase) or "action" not in tensordict:
            raise InputError("step takes the TensorDict that reset gave, with an 'action' set.")
        action = tensordict.get("action")
        if action.shape != shape:
            raise InputError(f"'action' must have shape {list(shape)}, not {list(action.shape)}.")
        with self._gradients():
            actions = action.to(self.device, torch.float32).reshape(self.batch_size.numel(), -1)
            result = self._dynamics.step_tensors(self._packed(tensordict), actions)
            return tensordict.set("next", self._wrapped(self._fields(*result)))

    @checked
    def rollout(
        self,
        max_steps: Count,
        policy: Callable[..., Any] | None = None,
        *,
        break_when_any_done: bool = True,
        auto_reset: bool = True,
        tensordict: TensorDictBase | None = None,
    ) -> TensorDictBase:
        """Run a policy, and return its steps in the shape `[*batch_size, time]`.

        Args:
            policy: Any that a collector takes. With None, the actions are random.
            break_when_any_done: Stop at the first end of an episode. Otherwise, those that end
                are reset.
            auto_reset: Begin with a reset. Otherwise, go on from `tensordict`.
        """
        if auto_reset == (tensordict is not None):
            raise InputError(
                "rollout starts from a reset, or with auto_reset=False from tensordict. Pass both "
                "of those, or neither."
            )
        ids = torch.zeros(self.batch_size, dtype=torch.int64, device=self.device)
        ids = self._renumbered(ids, torch.ones_like(ids, dtype=torch.bool))
        steps = []
        with self._gradients():
            current = self.reset() if tensordict is None else tensordict
            for _ in range(max_steps):
                current = current.exclude("next", "reward", "_reset")
                if (done := current.get("done", None)) is not None and done.any():
                    current = self.reset(current.set("_reset", done))
                    ids = self._renumbered(ids, done.squeeze(-1))
                steps.append(self.step(self._with_action(current, policy)).set(EPISODE_ID, ids))
                current = steps[-1].get("next")
                if break_when_any_done and current.get("done").any():
                    break
            stacked: Any = torch.stack(steps, len(self.batch_size))
        return stacked.refine_names(..., "time")

    def environments(self, step_limit: int | None) -> Environments:
        shape = (self.batch_size.numel(),) if self.batch_size else ()
        return self._dynamics.environments(shape, step_limit).compiled()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dynamics"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load()

    def _load(self) -> None:
        self._dynamics = _load_dynamics(self._task, self._kwargs, self.device)
        self.observation_space = self._dynamics.observation_space
        self.action_space = self._dynamics.action_space
        self._action_shape = (*self.batch_size, self._dynamics.action_size)

    def _starts(self) -> dict[Key, Tensor]:
        """Return the fields with which each environment's present episode starts."""
        result = self._dynamics.start_tensors(self._seeds, self._episodes)
        return {key: value for key, value in self._fields(*result).items() if key != ("reward",)}

    def _packed(self, tensordict: TensorDictBase) -> dict[str, Tensor]:
        """Gather a TensorDict's state into one row for each environment and dtype."""
        batch, packed = self.batch_size, {}
        for dtype, slots in self._dynamics.packing.slots.items():
            parts = []
            for slot in slots:
                value, shape = tensordict.get(_STATE + slot.key, None), (*batch, *slot.shape)
                if value is None or value.shape != shape:
                    raise InputError(
                        f"step needs '{dotted(_STATE + slot.key)}' of shape {list(shape)}. Pass "
                        "what reset gave, or the 'next' of a step."
                    )
                parts.append(value.reshape(batch.numel(), -1))
            packed[dtype] = torch.cat(parts, 1).to(self.device, getattr(torch, dtype))
        return packed

    def _fields(self, states: dict[str, Tensor], outcome: Any) -> dict[Key, Tensor]:
        """Spread packed states and their outcome over keys, with the batch's shape in front."""
        batch, fields = self.batch_size, {}
        for key in leaf_spaces(self.observation_space):
            rows = leaf_value(outcome.observation, key)
            fields[OBSERVATION + key] = rows.view(batch + rows.shape[1:])
        for name in ("reward", "terminated", "truncated"):
            fields[name,] = getattr(outcome, name).view(*batch, 1)
        fields["done",] = fields["terminated",] | fields["truncated",]
        for dtype, slots in self._dynamics.packing.slots.items():
            for slot in slots:
                columns = states[dtype][:, slot.columns]
                fields[_STATE + slot.key] = columns.view((*batch, *slot.shape))
        return fields

    def _gradients(self) -> Any:
        return torch.set_grad_enabled(self.requires_grad and torch.is_grad_enabled())

    def _wrapped(self, fields: Mapping[Key, Tensor]) -> TensorDictBase:
        return TensorDict(fields, self.batch_size, device=self.device)

    def _with_action(
        self, current: TensorDictBase, policy: Callable[..., Any] | None
    ) -> TensorDictBase:
        if policy is None:
            drawn = self._rng.uniform(-1, 1, self._action_shape)
            return current.set("action", torch.from_numpy(drawn).float())
        if hasattr(policy, "in_keys") and hasattr(policy, "out_keys"):
            return policy(current)
        seen = current.get("observation")
        output = policy(seen.to_dict() if isinstance(seen, TensorDictBase) else seen)
        if isinstance(output, Mapping):
            return current.update(output)
        action = torch.as_tensor(output)
        if action.shape[: len(self.batch_size)] != self.batch_size:
            raise InputError(
                f"The policy's action has shape {list(action.shape)}, and the batch is "
                f"{list(self.batch_size)}. Return one action for each environment."
            )
        return current.set("action", action)

    def _renumbered(self, ids: Tensor, mask: Tensor) -> Tensor:
        """Return the episode ids, with new ones where the mask is true."""
        first = self._next_episode_id
        self._next_episode_id += int(mask.sum())
        return ids.masked_scatter(mask, torch.arange(first, self._next_episode_id).to(ids.device))


def brax_environments(recipe: EnvRecipe, num_envs: int, device: str, step_limit: int | None) -> Any:
    """Make the `BraxEnvironments` of a recipe."""
    task = _import_dynamics().resolve_task(recipe.id)
    dynamics = _load_dynamics(task, recipe.kwargs, torch.device(device))
    return dynamics.environments((num_envs,), step_limit)


def _load_dynamics(task: Any, kwargs: Mapping[str, Any], device: torch.device) -> Any:
    try:
        return _import_dynamics().dynamics_of(task, kwargs, device)
    except AttributeError as error:
        if import_module("mujoco").__version__.startswith("3."):
            raise
        raise _broken_install(error) from error  # A newer MuJoCo imports, but loads no model.


def _import_dynamics() -> Any:
    """Import Brax and JAX quietly, and return the module `brax_dynamics`, which needs them."""
    if find_spec("brax") is None:
        raise missing_extra("A Brax environment", "brax")
    _limit_jax()
    try:
        with redirect_stdout(io.StringIO()):  # MJX prints the optional packages that it lacks.
            import_module("brax.envs")
    except (ImportError, AttributeError) as error:
        raise _broken_install(error) from error
    return import_module("rbtool.envs.brax_dynamics")


def _broken_install(error: Exception) -> InputError:
    return InputError(
        f"Brax does not work with the installed packages: {one_line(error).rstrip('.')}. It needs "
        'mujoco<4. In a clone, run: pip install ".[brax]"'
    )


def _limit_jax() -> None:
    """Set the variables that make JAX share the machine. It reads them when it first computes."""
    # By default it takes three quarters of every GPU's memory, even to run on the CPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # XLA ignores the usual variable, by which workers are held to one thread.
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        os.environ["PJRT_NPROC"] = threads  # This replaces what a worker has inherited.


# The user may make a Brax environment, and so start JAX, before making a BraxEnv.
_limit_jax()
