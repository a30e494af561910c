"""What a sample holds besides its stored rows.

`annotate` adds what the sampler says about the rows, such as their index and weight. `Neighbours`
adds what comes from other rows of their episodes: n-step returns, frame stacks and the goals of
hindsight.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rbtool.buffers.hindsight import Hindsight, Relabelling
from rbtool.buffers.rows import SAMPLE_KEYS
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.tensors import CPU, Leaf, send, to_host, to_tensor
from rbtool.containers import child, entries, find
from rbtool.data.frames import read_frames
from rbtool.data.history import History
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    DISCOUNT,
    DONE,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    STEPS_TO_NEXT,
    TERMINATED,
    TRUNCATED,
    Array,
    Key,
    dotted,
)
from rbtool.errors import InputError
from rbtool.options import Count, Fraction, checked

if TYPE_CHECKING:
    from rbtool.data.episode_index import EpisodeIndex


def annotate(batch: Any, info: Mapping[Any, Any]) -> None:
    """Put a sampler's info into a TensorDict. Other batches take only what goes under "next"."""
    is_plain = type(batch) is TensorDict and batch.device is CPU
    plain_shape = batch.batch_size if is_plain else None
    # Rows that were once a sample, rbtool's or TorchRL's, have stale values under these keys.
    stale = () if child(batch, "index") is None else SAMPLE_KEYS
    for key, value in info.items():
        if type(key) is str and type(value) is Tensor and value.shape == plain_shape:
            members = entries(batch)  # `set` would check the value all over again.
            if key in members:
                _require_replaceable(batch, (key,), stale)
            members[key] = value
        elif key == TRUNCATED:
            _mark_slice_ends(batch, value)
        elif isinstance(batch, TensorDictBase):
            _require_replaceable(batch, (key,) if isinstance(key, str) else key, stale)
            batch.set(key, _per_step(torch.as_tensor(value), batch))
        elif isinstance(key, tuple) and isinstance(following := child(batch, key[0]), dict):
            _require_replaceable(batch, key, stale)
            like_numpy = isinstance(following.get("reward"), np.ndarray)
            following[key[1]] = value.numpy() if like_numpy else value


def _require_replaceable(batch: Any, key: Key, stale: Sequence[Key]) -> None:
    if find(batch, key) is not None and key not in stale:
        raise InputError(
            f"The rows have a field '{dotted(key)}', which this sampler or n_step would overwrite "
            "in each sample. Store that field under another name."
        )


def _per_step(value: Tensor, batch: TensorDictBase) -> Tensor:
    """Return a copy on the batch's device, repeated over the steps of items that are trajectories.

    `set` would move it too, but only after waiting for the GPU to finish the last update.
    """
    shape = batch.batch_size
    if value.ndim < len(shape):
        value = value.reshape(*value.shape, *(1,) * (len(shape) - value.ndim)).expand(shape)
    return send(value.clone(memory_format=torch.contiguous_format), batch.device)


def _mark_slice_ends(batch: Any, ends: Tensor) -> None:
    """Set the truncated and done flags of each slice's last step."""
    if isinstance(batch, TensorDictBase) and child(batch, "next") is None:
        batch.set("next", {})
    following = child(batch, "next")
    for name in (TRUNCATED[1], DONE[1]):
        flags = child(following, name)
        if flags is None:
            if isinstance(following, TensorDictBase):
                following.set(name, _per_step(ends, following))
        elif type(following) is TensorDict and flags.is_cpu and flags.shape == ends.shape:
            flags = flags.numpy()
            np.logical_or(flags, ends.numpy(), out=flags)
        elif isinstance(flags, Tensor | np.ndarray):
            rows = ends[..., 0]
            flags[rows.to(flags.device) if isinstance(flags, Tensor) else rows.numpy()] = True
            if isinstance(following, TensorDictBase):  # A lazy stack gave a copy.
                following.set(name, flags)


@dataclass(frozen=True)
class Neighbours:
    """A buffer's options that involve other rows of an episode, and the reading of those."""

    n_step: int | None
    gamma: float
    frame_stack: int | None
    hindsight: Hindsight | None

    @classmethod
    @checked
    def from_options(
        cls,
        n_step: Count | None,
        gamma: Fraction | None,
        frame_stack: Count | None,
        hindsight: Any,
        hindsight_share: float | None,
    ) -> Self | None:
        """Check a buffer's options, and return None if it asks for none."""
        if gamma is not None and n_step is None:
            raise InputError("gamma is the discount for n_step. Set n_step, or leave gamma out.")
        if hindsight_share is not None and hindsight is None:
            raise InputError("hindsight_share is for hindsight. Set that too, or leave it out.")
        if n_step is None and frame_stack is None and hindsight is None:
            return None
        goals = None if hindsight is None else Hindsight(hindsight, hindsight_share)
        return cls(n_step, 0.99 if gamma is None else gamma, frame_stack, goals)

    def __str__(self) -> str:
        """Name one of the options that are set, for a message."""
        if self.n_step or self.hindsight:
            return "n_step" if self.n_step else "hindsight"
        return "frame_stack or a history"

    def options(self) -> dict[str, Any]:
        gamma = self.n_step and self.gamma
        options = {"n_step": self.n_step, "gamma": gamma, "frame_stack": self.frame_stack}
        return options | ({"hindsight_share": self.hindsight.share} if self.hindsight else {})

    def gather(
        self, storage: Storage, episodes: "EpisodeIndex", index: Array, sampler: Any
    ) -> tuple[Any, dict[Any, Any]]:
        """Return the rows at `index`, and the fields that n-step returns add to them."""
        slots, columns, tree = index.reshape(-1), storage.columns, storage.tree
        if columns.can_stack_numbers and tree is not None:
            # Frames are moved about as their numbers, and each is read once, at the end.
            leaves, take = columns.gather_stored(slots), columns.take_stored
        else:
            (tree, leaves), take = storage.leaves(slots), storage.take

        window, last, added = slots[:, None], slots, dict[Key, Array]()
        if self.n_step is not None:
            window, steps = episodes.forward(slots, self.n_step)
        goals = None
        if self.hindsight is not None:
            goals = self.hindsight.draw(storage, episodes, window, sampler.rng)
        if self.n_step is not None:
            _require_fields(leaves, [REWARD, TERMINATED], "n_step")
            last, reward, added = self._look_ahead(storage, window, steps, goals)
            leaves |= {key: take(key, last) for key in leaves if key[:1] == ("next",)}
            leaves[REWARD] = _in_form_of(leaves[REWARD], reward)
            if goals:
                goals.write_ends(leaves, added[STEPS_TO_NEXT][goals.rows])
        elif goals:
            goals.write_outcomes(leaves)
        if self.frame_stack is not None:
            history = History(self.frame_stack)
            stacks = history.rows(episodes.previous, slots)
            last_stacks = stacks if last is slots else history.rows(episodes.previous, last)
            _stack_frames(leaves, take, stacks, history.push(last_stacks, last))

        if columns.can_stack_numbers:
            leaves = read_frames(leaves, columns.frames)
        if goals:
            goals.write_goals(leaves, is_stacked=self.frame_stack is not None)
        if index.ndim != 1:
            leaves = {key: one.reshape(*index.shape, *one.shape[1:]) for key, one in leaves.items()}
        # A last dimension that the reward lacks would make the target broadcast.
        shape = index.shape + (1,) * (leaves[REWARD].ndim - index.ndim) if added else ()
        fields = {key: torch.from_numpy(rows.reshape(shape)) for key, rows in added.items()}
        return tree.build(leaves, index.shape, storage.device), fields

    def _look_ahead(
        self, storage: Storage, window: Array, steps: Array, goals: Relabelling | None
    ) -> tuple[Array, Array, dict[Key, Array]]:
        """Return each window's last slot, its discounted reward, and its discount and length."""
        rows = np.arange(len(window))
        terminated = _flags(storage, TERMINATED, window)
        stops = terminated.copy()
        # A window also stops before a step that lacks its successor, unless that is a terminal.
        missing = storage.field(MISSING, window.reshape(-1))
        if missing is not None:
            unusable = (missing.reshape(window.shape) != 0) & ~terminated
            stops[:, 0] |= unusable[:, 0]
            stops[:, :-1] |= unusable[:, 1:]
        if goals and goals.terminated is not None:
            terminated[goals.rows] |= goals.terminated
            stops |= terminated
        steps = np.where(stops.any(1), np.minimum(steps, stops.argmax(1) + 1), steps)

        powers = np.arange(window.shape[1])
        rewards = as_numbers(to_host(storage.take(REWARD, window))).reshape(*window.shape, -1)
        if goals:
            rewards = rewards.astype(np.float64)
            rewards[goals.rows] = goals.rewards[..., None]
        rewards = np.where((powers < steps[:, None])[..., None], rewards, 0)
        discount = self.gamma**steps * ~terminated[rows, steps - 1]
        added = {DISCOUNT: discount.astype(np.float32), STEPS_TO_NEXT: steps}
        return window[rows, steps - 1], np.einsum("bnr,n->br", rewards, self.gamma**powers), added


def _stack_frames(
    leaves: dict[Key, Leaf], take: Callable[[Key, Array], Any], stacks: Array, later_stacks: Array
) -> None:
    """Replace the observations and their successors with stacks, given those stacks' slots."""
    keys = [key for key in leaves if key[:1] == OBSERVATION]
    _require_fields(leaves, keys or [OBSERVATION], "frame_stack")
    for key in keys:
        leaves[key] = take(key, stacks)
        next_key = NEXT_OBSERVATION + key[1:]
        if next_key in leaves:
            later = take(key, later_stacks)
            later[:, -1] = leaves[next_key]  # The newest frame may be no row's observation.
            leaves[next_key] = later


def _flags(storage: Storage, key: Key, window: Array) -> Array:
    flags = to_host(storage.take(key, window))
    if flags.size != window.size:
        raise InputError(f"n_step needs one '{dotted(key)}' in each row. Write one step per row.")
    return flags.reshape(window.shape) != 0


def _in_form_of(stored: Leaf, values: Array) -> Leaf:
    """Return values in a stored field's shape, and in its dtype if that is a float."""
    values = values.reshape(stored.shape)
    if isinstance(stored, np.ndarray):
        return values.astype(stored.dtype if stored.dtype.kind == "f" else np.float32)
    dtype = stored.dtype if stored.is_floating_point() else torch.float32
    return to_tensor(values).to(stored.device, dtype)


def _require_fields(leaves: dict[Key, Leaf], keys: list[Key], option: str) -> None:
    for key in keys:
        if key not in leaves:
            raise InputError(f"{option} needs '{dotted(key)}', which the rows lack. Add it.")
