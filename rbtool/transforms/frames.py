"""Stacking consecutive frames."""

from typing import Literal, get_args

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rbtool.data.steps import Key, dotted, to_key
from rbtool.errors import InputError, require_count, require_number
from rbtool.transforms.arguments import require_choice, require_dim
from rbtool.transforms.base import Transform
from rbtool.transforms.batch import Batch
from rbtool.transforms.keys import NEXT, Keys, NestedKey, private_key, spelled, without_next
from rbtool.transforms.timeline import Timeline

Padding = Literal["same", "constant"]


class CatFrames(Transform):
    """Concatenates an episode's last `N` frames along `dim`, oldest first.

    Frames from before the episode, or before the batch, repeat the first one, or with
    padding="constant" hold `padding_value`. `as_inverse` stacks on writing instead of on sampling.
    On batches only: `future` takes each step's frame and those after it, and `mask_key` gets a
    [..., N] mask that is true where a frame is padding.
    """

    default_keys = ("pixels",)
    fallback_key = "observation"

    def __init__(
        self,
        N: int,
        dim: int,
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        padding: Padding = "same",
        padding_value: float = 0,
        as_inverse: bool = False,
        *,
        done_key: NestedKey | None = None,
        future: bool = False,
        mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        require_count("N", N)
        require_dim("dim", dim, allow_positive=False)
        require_choice("padding", padding, get_args(Padding))
        require_number("padding_value", padding_value)
        self.N, self.dim, self.padding, self.padding_value = N, dim, padding, padding_value
        self.as_inverse, self.future = as_inverse, future
        self.done_key = None if done_key is None else without_next(to_key("done_key", done_key))
        self.mask_key = None if mask_key is None else to_key("mask_key", mask_key)
        self._history = private_key("frames")

    @property
    def has_inverse(self) -> bool:
        return self.as_inverse

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        if self.future or self.mask_key:
            raise InputError("CatFrames' future and mask_key work on batches, not in a collector.")
        batch = Batch(root, self._name, "reset")
        for source, target, frame in self._frames(batch):
            filler = frame if self.padding == "same" else torch.full_like(frame, self.padding_value)
            self._keep(batch, source, target, [filler] * (self.N - 1) + [frame])
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        before, batch = Batch(root, self._name), Batch(next, self._name, "step")
        for source, target, frame in self._frames(batch):
            history = before.tensor(self._history_key(source))
            self._keep(batch, source, target, [history, frame])
        return batch.data

    def _keep(self, batch: Batch, source: Key, target: Key, frames: list[Tensor]) -> None:
        stack, size = torch.cat(frames, self.dim), frames[-1].shape[self.dim]
        batch.set(target, stack)
        # A copy, since a later transform may change the stack in place.
        history = stack.narrow(self.dim, size, size * (self.N - 1)).clone()
        batch.set(self._history_key(source), history)

    def _history_key(self, source: Key) -> Key:
        return (f"{self._history}_{dotted(source)}",)

    def _follows_step(self, key: Key) -> bool:
        return False  # The first stack needs a first frame.

    def _frames(self, batch: Batch) -> list[tuple[Key, Key, Tensor]]:
        frames = [(a, b, batch.tensor(a)) for a, b in self._leaf_pairs(batch)]
        for source, _, frame in frames:
            if frame.ndim + self.dim < batch.ndim:
                raise InputError(
                    f"CatFrames' dim={self.dim} is outside one frame of {spelled(source)}, of "
                    f"shape {list(frame.shape[batch.ndim :])}. Add it with UnsqueezeTransform."
                )
        return frames

    def _transform(self, batch: Batch) -> None:
        if not self.as_inverse:
            self._stack(batch)

    def _invert(self, batch: Batch) -> None:
        # Before a step, a collector passes only the action.
        if any(source in batch for source, _ in self._pairs(batch)):
            self._stack(batch)

    def _stack(self, batch: Batch) -> None:
        done_key = self.done_key and NEXT + self.done_key
        timeline = Timeline(batch, done_key, ", or set the buffer's frame_stack")
        offsets = torch.arange(self.N) - (0 if self.future else self.N - 1)
        wanted = timeline.position[:, None] + offsets
        nearest = wanted.clamp(timeline.first[:, None], timeline.last[:, None])
        stacks = {}
        for source, target, frames in self._frames(batch):
            windows, padded = timeline.sort(frames)[nearest], wanted != nearest
            root = without_next(source)
            if root != source and self._continues(batch, root, frames):
                # An episode's first frame is nobody's successor, so it is only at the root.
                openings = timeline.sort(batch.tensor(root))
                windows[padded] = openings[nearest[padded]].to(windows.dtype)
                padded = wanted < nearest - 1
            if self.padding == "constant":
                windows[padded] = self.padding_value
            joined = windows.movedim(1, self.dim - 1).flatten(self.dim - 1, self.dim)
            stacks[target] = timeline.unsort(joined)
        for target, stack in stacks.items():
            batch.set(target, stack)
        if self.mask_key:
            batch.set(self.mask_key, timeline.unsort(wanted != nearest))

    def _continues(self, batch: Batch, root: Key, successors: Tensor) -> bool:
        return not self.future and root in batch and batch.tensor(root).shape == successors.shape
