"""Brax behind TorchRL's environment methods."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rbtool.buffers.tensors import canonical_device, draw_seed, resolve_device
from rbtool.data.steps import EPISODE_ID, Key
from rbtool.envs.base import BatchedEnv, Environments
from rbtool.envs.brax_loading import import_brax, limit_jax
from rbtool.errors import InputError, require_count

# Already here, since the user may make a Brax environment, and so start JAX, before a BraxEnv.
limit_jax()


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
        for size in sizes:
            require_count("Each of batch_size", size)
        self.batch_size = torch.Size(map(int, sizes))
        # JAX has no current device, so "cuda" must say which.
        self.device = canonical_device(resolve_device("cpu" if device is None else device))
        self.requires_grad = bool(requires_grad)
        import_brax()
        from rbtool.envs.brax_tasks import resolve_task

        self._task, self._kwargs = resolve_task(env), kwargs
        self._load()
        self._next_episode_id = 0
        self.set_seed(draw_seed() if seed is None else seed)

    def set_seed(self, seed: int) -> int:
        """Later resets and random actions are those of a new environment. Returns the seed."""
        require_count("seed", seed, minimum=0)
        self._rng = np.random.default_rng(seed)
        # They count up, since drawn seeds would collide in a large batch.
        self._seeds = self._rng.integers(2**31) + np.arange(self.batch_size.numel())
        self._episodes = np.full(self.batch_size.numel(), -1)
        return seed

    def reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Start new episodes: everywhere, or where `tensordict` has a true "_reset"."""
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if tensordict is None or mask is None:
            self._episodes += 1
            return self._wrapped(self._tensors.start(self._seeds, self._episodes))
        if mask.dtype != torch.bool or mask.shape not in (self.batch_size, (*self.batch_size, 1)):
            raise InputError(
                f"'_reset' must be bool of shape {[*self.batch_size, 1]}, not {mask.dtype} of "
                f"shape {list(mask.shape)}."
            )
        self._episodes += mask.reshape(-1).cpu().numpy()
        mask, fields = mask.to(self.device), self._tensors.start(self._seeds, self._episodes)
        for key, fresh in fields.items():
            if (kept := tensordict.get(key, None)) is None:
                raise InputError(f"reset needs '{key[0]}' beside '_reset'. Pass a step's 'next'.")
            ones = [1] * (fresh.ndim - len(self.batch_size))
            fields[key] = fresh.where(mask.reshape((*self.batch_size, *ones)), kept.to(self.device))
        return self._wrapped(fields)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """From its "state" and "action", write its "next", and return it."""
        shape = self._action_shape
        if not isinstance(tensordict, TensorDictBase) or "action" not in tensordict:
            raise InputError("step takes the TensorDict that reset gave, with an 'action' set.")
        action = tensordict.get("action")
        if action.shape != shape:
            raise InputError(f"'action' must have shape {list(shape)}, not {list(action.shape)}.")
        with self._gradients():
            return tensordict.set("next", self._wrapped(self._tensors.step(tensordict, action)))

    def rollout(
        self,
        max_steps: int,
        policy: Callable[..., Any] | None = None,
        *,
        break_when_any_done: bool = True,
        auto_reset: bool = True,
        tensordict: TensorDictBase | None = None,
    ) -> TensorDictBase:
        """Steps of shape `[*batch_size, time]`.

        Args:
            policy: As for a collector. None acts at random.
            break_when_any_done: Stop at the first end of an episode. Otherwise, those that end
                are reset.
            auto_reset: Begin with a reset. Otherwise, go on from `tensordict`.
        """
        require_count("max_steps", max_steps)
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
                steps.append(self.step(self._acted(current, policy)).set(EPISODE_ID, ids))
                current = steps[-1].get("next")
                if break_when_any_done and current.get("done").any():
                    break
            stacked: Any = torch.stack(steps, len(self.batch_size))
        return stacked.refine_names(..., "time")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tensors"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        import_brax()
        self._load()

    def _simulator(self, step_limit: int | None) -> Environments:
        from rbtool.envs.brax_simulator import BraxEnvironments

        shape = (self.batch_size.numel(),) if self.batch_size else ()
        return BraxEnvironments(self._tensors.dynamics, shape, step_limit).compiled()

    def _load(self) -> None:
        from rbtool.envs.brax_tasks import dynamics_of
        from rbtool.envs.brax_tensors import TensorDynamics

        dynamics = dynamics_of(self._task, self._kwargs, self.device)
        self._tensors = TensorDynamics(dynamics, self.batch_size)
        self.observation_space = dynamics.observation_space
        """Of one environment. Likewise `action_space`."""
        self.action_space = dynamics.action_space
        self._action_shape = (*self.batch_size, dynamics.action_size)

    def _gradients(self) -> Any:
        return torch.set_grad_enabled(self.requires_grad and torch.is_grad_enabled())

    def _wrapped(self, fields: Mapping[Key, Tensor]) -> TensorDictBase:
        return TensorDict(fields, self.batch_size, device=self.device)

    def _acted(self, current: TensorDictBase, policy: Callable[..., Any] | None) -> TensorDictBase:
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
        first = self._next_episode_id
        self._next_episode_id += int(mask.sum())
        return ids.masked_scatter(mask, torch.arange(first, self._next_episode_id).to(ids.device))
