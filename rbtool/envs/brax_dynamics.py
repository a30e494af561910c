"""A Brax environment's compiled functions, over a flat batch of packed states."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces

from rbtool.data.spaces import Space
from rbtool.data.steps import Array
from rbtool.envs.brax_packing import Packed, Packing, is_float
from rbtool.errors import InputError, one_line


class Outcome(NamedTuple):
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    metrics: dict[str, Any]


class Dynamics:
    """Each function is compiled at its first call with a batch size, and runs where its state is.

    Args:
        env: Unbatched, with an `EpisodeWrapper` and without an auto-reset.
    """

    def __init__(self, env: Any, device: torch.device) -> None:
        self._env, self.device, self._jax_device = env, device, jax_device(device)
        self.episode_length: int = env.episode_length
        self.action_size: int = env.action_size
        # Not `observation_size`, which runs a reset uncompiled, and that takes seconds.
        like = jax.eval_shape(self._first_state, np.uint32(0), np.uint32(0))
        self.packing = Packing(like)
        self.observation_space = _space_of(like.obs)
        self.action_space: Space = spaces.Box(-1, 1, (self.action_size,), np.float32)

        self._start = jax.jit(jax.vmap(self._start_one))
        self.step = jax.jit(jax.vmap(self._step_one))
        """From states and actions to the next states and their `Outcome`."""
        self.restart_and_step = jax.jit(jax.vmap(self._restart_and_step_one))
        """The same, from `starts` in place of `states` where `restarts` is true."""
        self.pull_back = jax.jit(self._pull_back)
        """From the gradients of `step`'s float outputs to those of its float inputs."""

    def start(self, seeds: Array, episodes: Array) -> tuple[Packed, Outcome]:
        """The first state of each environment's numbered episode."""
        numbers = seeds.astype(np.uint32), episodes.astype(np.uint32)
        return self._start(*jax.device_put(numbers, self._jax_device))

    def _first_state(self, seed: Any, episode: Any) -> Any:
        state = self._env.reset(jax.random.fold_in(jax.random.PRNGKey(seed), episode))
        return state.replace(reward=jnp.asarray(state.reward, float))

    def _start_one(self, seed: Any, episode: Any) -> tuple[Packed, Outcome]:
        state = self._first_state(seed, episode)
        return self.packing.pack(state), _outcome(state)

    def _step_one(self, state: Packed, action: Any) -> tuple[Packed, Outcome]:
        successor = self._env.step(self.packing.unpack(state), action)
        return self.packing.pack(successor), _outcome(successor)

    def _restart_and_step_one(
        self, states: Packed, starts: Packed, restarts: Any, action: Any
    ) -> tuple[Packed, Outcome]:
        chosen = {dtype: jnp.where(restarts, starts[dtype], row) for dtype, row in states.items()}
        return self._step_one(chosen, action)

    def _pull_back(self, states: Packed, actions: Any, gradients: list[Any]) -> tuple[Packed, Any]:
        """The step is made again, so that a graph holds only states and no intermediate values."""

        def float_outputs(floats: Packed, actions: Any) -> list[Any]:
            outputs = differentiable_part(*jax.vmap(self._step_one)(states | floats, actions))
            return [leaf for leaf in jax.tree.leaves(outputs) if is_float(leaf.dtype)]

        floats = {dtype: rows for dtype, rows in states.items() if is_float(dtype)}
        return jax.vjp(float_outputs, floats, actions)[1](gradients)


def differentiable_part(states: Packed, outcome: Outcome) -> tuple[Packed, Outcome]:
    """The metrics are in the state too, and get their gradients there."""
    return states, outcome._replace(metrics={})


def jax_device(device: torch.device) -> Any:
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"Brax cannot run on the device '{device}'. Use cpu or cuda.")
    try:
        return jax.devices(device.type)[device.index or 0]
    except (RuntimeError, IndexError) as error:
        fix = (
            'Install JAX\'s CUDA build, as in pip install "jax[cuda13]", or use the CPU.'
            if device.type == "cuda"
            else "Add cpu to JAX_PLATFORMS."
        )
        raise InputError(f"JAX has no '{device}': {one_line(error).rstrip('.')}. {fix}") from error


def _outcome(state: Any) -> Outcome:
    """Brax sets `done` at any end, and `truncation` where only the time limit caused it."""
    done, truncated = state.done != 0, state.info["truncation"] != 0
    return Outcome(state.obs, state.reward, done & ~truncated, done & truncated, state.metrics)


def _space_of(like: Any) -> Space:
    if isinstance(like, Mapping):
        return spaces.Dict({name: _space_of(part) for name, part in like.items()})
    if not hasattr(like, "dtype"):
        raise InputError(
            f"The Brax environment observes a {type(like).__name__}. Return an array, or a dict of "
            "arrays."
        )
    dtype = like.dtype
    if dtype.kind == "b":
        return spaces.Box(0, 1, like.shape, dtype)
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, like.shape, dtype)
    return spaces.Box(-np.inf, np.inf, like.shape, dtype)
