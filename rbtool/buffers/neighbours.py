"""Samples that reach into neighbouring rows: n-step returns and frame stacks."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from rbtool.buffers.leaves import Leaf, to_host, to_tensor
from rbtool.buffers.storages.base import Storage
from rbtool.data.frames import read_frames
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    DISCOUNT,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    STEPS_TO_NEXT,
    TERMINATED,
    Array,
    Key,
    dotted,
)
from rbtool.errors import InputError, require_count, require_number


@dataclass(frozen=True)
class Neighbours:
    n_step: int | None
    gamma: float
    frame_stack: int | None

    @classmethod
    def from_options(
        cls, n_step: int | None, gamma: float | None, frame_stack: int | None
    ) -> Self | None:
        """None where neither is asked for."""
        for name, count in {"n_step": n_step, "frame_stack": frame_stack}.items():
            if count is not None:
                require_count(name, count)
        if gamma is not None:
            require_number("gamma", gamma, 0, 1)
            if n_step is None:
                raise InputError(
                    "gamma is the discount for n_step. Set n_step, or leave gamma out."
                )
        if n_step is None and frame_stack is None:
            return None
        discount = 0.99 if gamma is None else float(gamma)
        return cls(n_step and int(n_step), discount, frame_stack and int(frame_stack))

    def options(self) -> dict[str, Any]:
        gamma = self.n_step and self.gamma
        return {"n_step": self.n_step, "gamma": gamma, "frame_stack": self.frame_stack}

    def gather(self, storage: Storage, index: Array, sampler: Any) -> tuple[Any, dict[Any, Any]]:
        """The rows at `index`, and the fields that n-step returns add to them."""
        slicing = getattr(sampler, "slicing", None)  # Episodes must be the same ones as its.
        episodes = slicing.episodes(storage) if slicing else storage.episodes.index()
        slots = index.reshape(-1)
        # Frames are moved about as their numbers, and each is read once, at the end.
        columns, tree = storage.columns, storage.tree
        if columns.can_stack_numbers and tree is not None:
            leaves, take = columns.gather_stored(slots), columns.take_stored
        else:
            (tree, leaves), take = storage.leaves(slots), storage.take
        last, added = slots, dict[Key, Array]()
        if self.n_step is not None:
            _require(leaves, (REWARD, TERMINATED), "n_step")
            last, reward, added = self._look_ahead(storage, *episodes.forward(slots, self.n_step))
            leaves |= {key: take(key, last) for key in leaves if key[:1] == ("next",)}
            leaves[REWARD] = _like(reward, leaves[REWARD])
        if self.frame_stack is not None:
            frames = [key for key in leaves if key[:1] == OBSERVATION]
            _require(leaves, frames or [OBSERVATION], "frame_stack")
            history = episodes.backward(slots, self.frame_stack)[0][:, ::-1]
            # The successor's stack drops the oldest frame, and ends in the successor itself.
            later = np.roll(episodes.backward(last, self.frame_stack)[0][:, ::-1], -1, axis=1)
            for key in frames:
                leaves[key] = take(key, history)
                if (successor := leaves.get(NEXT_OBSERVATION + key[1:])) is not None:
                    stack = leaves[NEXT_OBSERVATION + key[1:]] = take(key, later)
                    stack[:, -1] = successor  # type: ignore[assignment]
        leaves = read_frames(leaves, columns.frames) if columns.can_stack_numbers else leaves
        leaves = {key: rows.reshape(*index.shape, *rows.shape[1:]) for key, rows in leaves.items()}
        # A last dimension that the reward lacks would make the target broadcast.
        shape = index.shape + (1,) * (leaves[REWARD].ndim - index.ndim) if added else ()
        fields = {key: torch.from_numpy(rows.reshape(shape)) for key, rows in added.items()}
        return tree.build(leaves, index.shape, storage.device), fields

    def _look_ahead(
        self, storage: Storage, window: Array, steps: Array
    ) -> tuple[Array, Array, dict[Key, Array]]:
        """Each window's last slot, its discounted reward, and what else a target needs."""
        rows = np.arange(len(window))
        terminated = _flags(storage, TERMINATED, window)
        stops = terminated.copy()
        missing = storage.field(MISSING, window.reshape(-1))
        if missing is not None:
            unusable = (missing.reshape(window.shape) != 0) & ~terminated
            stops[:, 0] |= unusable[:, 0]
            stops[:, :-1] |= unusable[:, 1:]
        steps = np.where(stops.any(1), np.minimum(steps, stops.argmax(1) + 1), steps)

        powers = np.arange(window.shape[1])
        rewards = as_numbers(to_host(storage.take(REWARD, window))).reshape(*window.shape, -1)
        rewards = np.where((powers < steps[:, None])[..., None], rewards, 0)
        discount = self.gamma**steps * ~terminated[rows, steps - 1]
        added = {DISCOUNT: discount.astype(np.float32), STEPS_TO_NEXT: steps}
        return window[rows, steps - 1], np.einsum("bnr,n->br", rewards, self.gamma**powers), added


def _flags(storage: Storage, key: Key, window: Array) -> Array:
    flags = to_host(storage.take(key, window))
    if flags.size != window.size:
        raise InputError(f"n_step needs one '{dotted(key)}' in each row. Write one step per row.")
    return flags.reshape(window.shape) != 0


def _like(values: Array, stored: Leaf) -> Leaf:
    """Values in a field's shape, and in its dtype unless that would round them."""
    values = values.reshape(stored.shape)
    if isinstance(stored, np.ndarray):
        return values.astype(stored.dtype if stored.dtype.kind == "f" else np.float32)
    return to_tensor(values).to(
        stored.device, stored.dtype if stored.is_floating_point() else torch.float32
    )


def _require(leaves: dict[Key, Leaf], keys: Any, option: str) -> None:
    for key in keys:
        if key not in leaves:
            raise InputError(f"{option} needs '{dotted(key)}', which the rows lack. Add it.")
