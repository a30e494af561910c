"""Brax's physics as compiled functions. This is the only module that imports JAX.

`BraxDynamics` holds a task's compiled reset and step, over states that `StatePacking` has packed.
`BraxEnvironments` steps it on arrays for the collectors, and `_DifferentiableStep` on tensors for
`BraxEnv`. The last part makes the dynamics from a name or a Brax environment.
"""

import math
import re
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from typing import Annotated, Any, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
from brax import envs
from brax.envs.wrappers import training
from gymnasium import spaces
from torch import Tensor
from torch.autograd.function import once_differentiable

from rbtool.data.spaces import Space
from rbtool.data.steps import Array, Key, dotted
from rbtool.envs.base import Info, Seeds, StepResult
from rbtool.envs.vector_envs import member_info
from rbtool.errors import InputError, nearest, one_line
from rbtool.options import Count, Range, check

Packed: TypeAlias = dict[str, Any]
"""A state as one row of numbers for each dtype, by the dtype's name."""

_ALIGNMENT = 64  # XLA cannot compute on a buffer that starts anywhere else.
_EPISODE_DEFAULTS = {"episode_length": 1000, "action_repeat": 1}  # Those of `envs.create`.
_EpisodeLength = Annotated[int, Range(1, 2**24 - 1)]  # Brax counts steps in a float32.
_BACKENDS_IN_ERROR = re.compile(r"backend should be in dict_keys\((.*)\)")  # Brax's only list.
_REPLACED_WRAPPERS = (training.AutoResetWrapper, training.VmapWrapper)


class BraxOutcome(NamedTuple):
    observation: Any
    reward: Any
    terminated: Any
    truncated: Any
    metrics: dict[str, Any]


class BraxDynamics:
    """A task's functions over a flat batch of packed states.

    Each is compiled at its first call with a batch size, and runs where its states are.

    Args:
        env: An unbatched Brax environment that has an `EpisodeWrapper` and never resets itself.
    """

    def __init__(self, env: Any, device: torch.device) -> None:
        self._env, self.device, self._jax_device = env, device, _find_jax_device(device)
        self.episode_length: int = env.episode_length
        self.action_size: int = env.action_size
        # Brax's `observation_size` would run a reset uncompiled, which takes seconds.
        like = jax.eval_shape(self._first_state, np.uint32(0), np.uint32(0))
        self.packing = StatePacking(like)
        self.observation_space = _space_of(like.obs)
        self.action_space: Space = spaces.Box(-1, 1, (self.action_size,), np.float32)

        self._start = jax.jit(jax.vmap(self._start_one))
        self.step = jax.jit(jax.vmap(self._step_one))
        """Maps states and actions to the next states and their `BraxOutcome`."""
        self.restart_and_step = jax.jit(jax.vmap(self._restart_and_step_one))
        """Does the same, but from `starts` in place of `states` where `restarts` is true."""
        self.pull_back = jax.jit(self._pull_back)
        """Maps the gradients of `step`'s float outputs to those of its float inputs."""

    def start(self, seeds: Array, episodes: Array) -> tuple[Packed, BraxOutcome]:
        """Return the first state of each environment's numbered episode."""
        numbers = seeds.astype(np.uint32), episodes.astype(np.uint32)
        return self._start(*jax.device_put(numbers, self._jax_device))

    def start_tensors(self, seeds: Array, episodes: Array) -> tuple[Packed, BraxOutcome]:
        return jax.tree.map(to_torch, _differentiable_part(*self.start(seeds, episodes)))

    def step_tensors(self, states: Packed, actions: Tensor) -> tuple[Packed, BraxOutcome]:
        """Run `step` on tensors. It is differentiable where torch's gradients are enabled."""
        rows = states.values()
        structure, *leaves = _DifferentiableStep.apply(self, list(states), actions, *rows)
        return structure.unflatten(leaves)

    def environments(self, shape: tuple[int, ...], step_limit: int | None) -> "BraxEnvironments":
        return BraxEnvironments(self, shape, step_limit)

    def _first_state(self, seed: Any, episode: Any) -> Any:
        state = self._env.reset(jax.random.fold_in(jax.random.PRNGKey(seed), episode))
        return state.replace(reward=jnp.asarray(state.reward, float))

    def _start_one(self, seed: Any, episode: Any) -> tuple[Packed, BraxOutcome]:
        state = self._first_state(seed, episode)
        return self.packing.pack(state), _outcome(state)

    def _step_one(self, state: Packed, action: Any) -> tuple[Packed, BraxOutcome]:
        successor = self._env.step(self.packing.unpack(state), action)
        return self.packing.pack(successor), _outcome(successor)

    def _restart_and_step_one(
        self, states: Packed, starts: Packed, restarts: Any, action: Any
    ) -> tuple[Packed, BraxOutcome]:
        chosen = {dtype: jnp.where(restarts, starts[dtype], row) for dtype, row in states.items()}
        return self._step_one(chosen, action)

    def _pull_back(self, states: Packed, actions: Any, gradients: list[Any]) -> tuple[Packed, Any]:
        """Make the step again, so that a graph holds only states and no intermediate values."""

        def float_outputs(floats: Packed, actions: Any) -> list[Any]:
            outputs = _differentiable_part(*jax.vmap(self._step_one)(states | floats, actions))
            return [leaf for leaf in jax.tree.leaves(outputs) if _is_float(leaf.dtype)]

        floats = {dtype: rows for dtype, rows in states.items() if _is_float(dtype)}
        return jax.vjp(float_outputs, floats, actions)[1](gradients)


def _differentiable_part(states: Packed, outcome: BraxOutcome) -> tuple[Packed, BraxOutcome]:
    """Leave out the metrics, which are in the state too and get their gradients there."""
    return states, outcome._replace(metrics={})


def _outcome(state: Any) -> BraxOutcome:
    # Brax sets `done` at any end, and `truncation` where only the time limit caused it.
    done, truncated = state.done != 0, state.info["truncation"] != 0
    return BraxOutcome(state.obs, state.reward, done & ~truncated, done & truncated, state.metrics)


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


@dataclass(frozen=True)
class StateSlot:
    """Where one array of a state lies in its row."""

    key: Key
    shape: tuple[int, ...]
    columns: slice


class StatePacking:
    """Packs a state into one row for each dtype. `slots` says what each row holds.

    A state has dozens of arrays, and each would cost a call to JAX or DLPack more than its values
    do. `pack` and `unpack` take one state, under `jax.vmap`.
    """

    def __init__(self, like: Any) -> None:
        paths, self._structure = jax.tree_util.tree_flatten_with_path(like)
        self.slots: dict[str, list[StateSlot]] = {}
        self._leaves: list[tuple[Any, str, StateSlot]] = []
        for path, leaf in paths:
            plain = jax.eval_shape(_for_torch, leaf)
            dtype, size = plain.dtype.name, math.prod(plain.shape)
            start = self.slots[dtype][-1].columns.stop if dtype in self.slots else 0
            slot = StateSlot(tuple(map(_entry_name, path)), plain.shape, slice(start, start + size))
            self._leaves.append((leaf, dtype, slot))
            if size:
                self.slots.setdefault(dtype, []).append(slot)

    def pack(self, state: Any) -> Packed:
        rows: dict[str, list[Any]] = {dtype: [] for dtype in self.slots}
        values = self._structure.flatten_up_to(state)
        for value, (_, dtype, slot) in zip(values, self._leaves, strict=True):
            value = _for_torch(jnp.asarray(value))
            if _is_float(value.dtype) and not _is_float(dtype):
                raise InputError(
                    f"The Brax state's '{dotted(slot.key)}' is {dtype} after a reset, and "
                    f"{value.dtype} after a step. Give it one dtype."
                )
            if value.size:
                rows[dtype].append(value.astype(dtype).ravel())
        return {dtype: jnp.concatenate(parts) for dtype, parts in rows.items()}

    def unpack(self, packed: Packed) -> Any:
        values = []
        for leaf, dtype, slot in self._leaves:
            if not math.prod(slot.shape):
                values.append(jnp.zeros(leaf.shape, leaf.dtype))
                continue
            value = packed[dtype][slot.columns].reshape(slot.shape)
            if _is_key(leaf):
                values.append(jax.random.wrap_key_data(value.astype(jnp.uint32)))
            else:
                values.append(value.astype(leaf.dtype))
        return self._structure.unflatten(values)


def _is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(jnp.dtype(dtype), jnp.floating))


def _for_torch(value: Any) -> Any:
    """Turn random keys and uint32 into int32, since torch can do little with either."""
    value = jax.random.key_data(value) if _is_key(value) else value
    return value.astype(jnp.int32) if value.dtype == jnp.uint32 else value


def _is_key(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def _entry_name(entry: Any) -> str:
    return str(next(getattr(entry, one) for one in ("name", "key", "idx") if hasattr(entry, one)))


class BraxEnvironments:
    """Brax behind the `Environments` interface. States stay on the device between steps.

    Brax can only reset a whole batch, for up to a third of a step's cost, and in a large batch some
    episode ends at almost every step. So each environment's next start is made ahead, and all are
    made again only when one is needed that is not there. A start depends on the environment's seed
    and the episode's number alone.

    Args:
        batch_shape: Either () or (n,).
        step_limit: Truncates episodes, besides the environment's own time limit.
    """

    idles_after_end = False

    def __init__(
        self, dynamics: BraxDynamics, batch_shape: tuple[int, ...], step_limit: int | None = None
    ) -> None:
        self._dynamics, self.batch_shape, self._step_limit = dynamics, batch_shape, step_limit
        self.observation_space = dynamics.observation_space
        self.action_space = dynamics.action_space
        self.device, self.episode_length = dynamics.device, dynamics.episode_length
        self._width = batch_shape[0] if batch_shape else 1
        self._states: Packed = {}
        self._starts: Packed = {}
        self._restarts: Array
        """Which environments take their next step from `_starts`."""
        self._metrics: dict[str, Any] = {}
        self._seed(range(self._width))

    def compiled(self) -> Self:
        """Compile now, since a worker that compiled in its first step would be taken for hung."""
        self.reset(None)
        self.step(np.zeros((self._width, self._dynamics.action_size)))
        return self

    def reset(self, seeds: Seeds | None) -> Any:
        if seeds is not None:
            self._seed(seeds)
        return self.reset_where(np.ones(self._width, bool))

    def step(self, action: Any) -> StepResult:
        actions = np.asarray(action, np.float32).reshape(self._width, -1)
        self._states, outcome = self._dynamics.restart_and_step(
            self._states, self._starts, self._restarts, actions
        )
        successors, rewards, terminated, truncated = self._fetched(outcome[:4])
        self._observations, self._metrics = successors, outcome.metrics
        self._restarts = np.zeros(self._width, bool)
        if self._step_limit is not None:
            self._ages += 1
            truncated = truncated | (self._ages >= self._step_limit)
        if (ended := terminated | truncated).any():
            self._restart(ended)
        return self._shaped((successors, rewards, terminated, truncated, self._observations))

    def reset_where(self, mask: Array) -> Any:
        self._restart(mask.reshape(-1))
        return self._shaped(self._observations)

    def infos(self) -> tuple[Sequence[Info], Sequence[Info]]:
        stepped, started = self._fetched((self._metrics, self._start_metrics))
        steps = [member_info(stepped, number) for number in range(self._width)]
        upcoming = list(steps)
        for number in np.flatnonzero(self._restarts).tolist():
            upcoming[number] = member_info(started, number)
        return steps, upcoming

    def close(self) -> None:
        self._states = self._starts = {}  # Frees the device's memory.

    def _seed(self, seeds: Seeds) -> None:
        self._seeds = np.array(seeds)
        self._episodes = np.full(self._width, -1)
        self._episodes_of_starts = np.full(self._width, -1)
        self._ages = np.zeros(self._width, int)
        self._restarts = np.zeros(self._width, bool)

    def _restart(self, mask: Array) -> None:
        self._episodes += mask
        self._restarts = self._restarts | mask
        self._ages[mask] = 0
        if (mask & (self._episodes_of_starts != self._episodes)).any():
            self._episodes_of_starts = self._episodes + ~self._restarts
            self._starts, first = self._dynamics.start(self._seeds, self._episodes_of_starts)
            self._start_observations = self._fetched(first.observation)
            self._start_metrics = first.metrics
        if mask.all():
            self._states, self._observations = self._starts, self._start_observations
            return

        def chosen(first: Array, latest: Array) -> Array:
            return np.where(mask.reshape(-1, *[1] * (first.ndim - 1)), first, latest)

        self._observations = jax.tree.map(chosen, self._start_observations, self._observations)

    def _fetched(self, arrays: Any) -> Any:
        # `device_get` overlaps a GPU's copies. On the CPU there are none, and it is only slow.
        is_here = self.device.type == "cpu"
        return jax.tree.map(np.asarray, arrays) if is_here else jax.device_get(arrays)

    def _shaped(self, values: Any) -> Any:
        return values if self.batch_shape else jax.tree.map(lambda rows: rows[0], values)


class _DifferentiableStep(torch.autograd.Function):
    """A step with JAX's gradients. It returns the structure of its outputs, and their leaves."""

    @staticmethod
    def forward(
        ctx: Any, dynamics: BraxDynamics, dtypes: list[str], actions: Tensor, *rows: Tensor
    ) -> Any:
        states = dict(zip(dtypes, map(to_jax, rows), strict=True))
        outputs = _differentiable_part(*dynamics.step(states, to_jax(actions)))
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


def to_jax(tensor: Tensor) -> Any:
    """Share a tensor's memory with JAX by DLPack. Only an awkward layout is copied."""
    flat = tensor.detach().contiguous().view(-1)  # Also mends the strides of dimensions of size 1.
    if flat.data_ptr() % _ALIGNMENT or flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    with torch.cuda.device_of(flat):
        return jax.dlpack.from_dlpack(flat.view(tensor.shape))


def to_torch(array: Any) -> Tensor:
    return torch.from_dlpack(array)  # type: ignore[attr-defined]


def resolve_task(task: Any) -> Any:
    """Turn a task's name into its class, which a worker can make without knowing the name."""
    if isinstance(task, envs.Env):
        return task
    if not isinstance(task, str):
        raise InputError(f"{task!r} is no Brax environment. Give one, or a name such as 'ant'.")
    module, colon, name = task.rpartition(":")
    if colon:
        try:
            import_module(module)
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot make {task}: {one_line(error)}") from error
    if name not in envs._envs:  # Brax has no public list.
        raise InputError(f"Brax has no environment '{name}'. {nearest(name, envs._envs)}")
    return envs._envs[name]


def dynamics_of(task: Any, kwargs: Mapping[str, Any], device: torch.device) -> BraxDynamics:
    """Return the dynamics of a task that `resolve_task` gave."""
    if isinstance(task, envs.Env):
        return BraxDynamics(_with_time_limit(task, kwargs), device)
    is_plain = all(isinstance(value, str | int | float | None) for value in kwargs.values())
    return (_made_once if is_plain else _made)(task, device, **kwargs)


def _made(make: Any, device: torch.device, /, **kwargs: Hashable) -> BraxDynamics:
    episode = {name: kwargs.pop(name) for name in _EPISODE_DEFAULTS if name in kwargs}
    with jax.default_device(_find_jax_device(device)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System")  # Brax gives it at every model's loading.
        try:
            env = make(**kwargs)
        except (TypeError, ValueError) as error:
            if not kwargs:
                raise
            if backends := _BACKENDS_IN_ERROR.search(str(error)):
                asked, known = str(kwargs.get("backend")), re.findall(r"\w+", backends[1])
                raise InputError(
                    f"Brax has no backend '{asked}'. {nearest(asked, known)}"
                ) from error
            raise InputError(
                f"Brax cannot make its environment with {kwargs}: {one_line(error).rstrip('.')}. "
                "Pass backend, episode_length, action_repeat or the task's own arguments."
            ) from error
    return BraxDynamics(_with_time_limit(env, episode), device)


# Compiling takes seconds, and a sweep or an evaluation makes the same task many times.
_made_once = lru_cache(maxsize=8, typed=True)(_made)


def _with_time_limit(env: Any, options: Mapping[str, Any]) -> Any:
    """Return the environment with one time limit, and without Brax's batching and auto-reset.

    That auto-reset overwrites the final observation, and always returns to the same start.
    """
    if unknown := [name for name in options if name not in _EPISODE_DEFAULTS]:
        raise InputError(f"{unknown[0]} needs a task's name, not a finished Brax environment.")
    limit = None
    while type(env) in _REPLACED_WRAPPERS or (
        type(env) is training.EpisodeWrapper and limit is None
    ):
        if type(env) is training.EpisodeWrapper:
            limit = {name: getattr(env, name) for name in _EPISODE_DEFAULTS}
        env = env.env
    inner = _wrappers(env)
    for wrapper in inner:
        if isinstance(wrapper, (*_REPLACED_WRAPPERS, training.DomainRandomizationVmapWrapper)):
            raise InputError(
                f"BraxEnv batches and resets by itself, and cannot take {type(wrapper).__name__} "
                f"off this {type(env).__name__}. Give the environment without it."
            )
    has_inner_limit = any(isinstance(wrapper, training.EpisodeWrapper) for wrapper in inner)
    if options and (limit or has_inner_limit):
        raise InputError(
            f"The Brax environment has an EpisodeWrapper already. Leave {next(iter(options))} out."
        )
    if has_inner_limit and limit is None:
        return env
    limit = limit or {**_EPISODE_DEFAULTS, **options}
    length = check("episode_length", limit["episode_length"], _EpisodeLength)
    repeat = check("action_repeat", limit["action_repeat"], Count)
    return training.EpisodeWrapper(env, length, repeat)


def _wrappers(env: Any) -> list[Any]:
    return [env, *_wrappers(env.env)] if isinstance(env, envs.Wrapper) else []


def _find_jax_device(device: torch.device) -> Any:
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
