"""Running totals over an episode: its steps and its rewards."""

from typing import Literal, get_args

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rbtool.data.steps import DONE, EPISODE_ID, Key, dotted, to_key
from rbtool.errors import InputError, require_count, require_number
from rbtool.transforms.arguments import require_choice, require_dim
from rbtool.transforms.base import Transform
from rbtool.transforms.batch import (
    FLAGS,
    NEXT,
    EditableBatch,
    Keys,
    NestedKey,
    Pair,
    private_key,
    spelled,
    without_next,
)


class StepCounter(Transform):
    """Adds "step_count", of shape [..., 1], which is 0 after a reset.

    At `max_steps` it sets `truncated_key` and, with `update_done`, "done".
    """

    def __init__(
        self,
        max_steps: int | None = None,
        truncated_key: NestedKey = "truncated",
        step_count_key: NestedKey = "step_count",
        update_done: bool = True,
    ) -> None:
        super().__init__()
        if max_steps is not None:
            require_count("max_steps", max_steps)
        self.max_steps, self.update_done = max_steps, update_done
        self.truncated_key = without_next(to_key("truncated_key", truncated_key))
        self.step_count_key = without_next(to_key("step_count_key", step_count_key))
        self._count = (private_key("steps"),)

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        batch = EditableBatch(root, self._name, "reset")
        count = torch.zeros(*root.batch_size, 1, dtype=torch.int64)
        self._keep(batch, count)
        if self.max_steps is not None and dotted(self.truncated_key) not in FLAGS:
            batch.set(self.truncated_key, count.bool())
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        batch = EditableBatch(next, self._name, "step")
        count = EditableBatch(root, self._name).tensor(self._count) + 1
        self._keep(batch, count)
        self._truncate(batch, (), count)
        return batch.data

    def _keep(self, batch: EditableBatch, count: Tensor) -> None:
        batch.set(self._count, count)
        batch.set(self.step_count_key, count.clone())

    def _transform(self, batch: EditableBatch) -> None:
        timeline = BatchEpisodes(batch)
        count = timeline.unsort(timeline.position - timeline.first).unsqueeze(-1)
        if self.max_steps is not None and self.update_done:
            count %= self.max_steps  # The limit ends an episode, so the count starts again.
        batch.set(self.step_count_key, count)
        batch.set(NEXT + self.step_count_key, count + 1)
        self._truncate(batch, NEXT, count + 1)

    def _truncate(self, batch: EditableBatch, level: Key, count: Tensor) -> None:
        if self.max_steps is None:
            return
        flags = [self.truncated_key, ("done",)] if self.update_done else [self.truncated_key]
        for key in (level + flag for flag in flags):
            reached = count >= self.max_steps
            if key in batch:
                flag = batch.tensor(key)
                reached = flag.bool() | reached.to(flag.device).reshape(flag.shape)
            batch.set(key, reached)


class RewardSum(Transform):
    """Adds the episode's reward so far as float32, by default under "episode_" and the key's name.

    The total under "next" includes the step's reward, and the one at the root does not.
    """

    default_keys = ("reward",)

    def __init__(self, in_keys: Keys | None = None, out_keys: Keys | None = None) -> None:
        super().__init__(in_keys, out_keys)
        if out_keys is None:
            self.out_keys = [(*key[:-1], f"episode_{key[-1]}") for key in self.in_keys]
        self._totals = private_key("totals")

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        batch = EditableBatch(root, self._name, "reset")
        for source, target in self._step_pairs():
            shape = batch.tensor(source).shape if source in batch else (*root.batch_size, 1)
            self._keep(batch, source, target, torch.zeros(shape, dtype=torch.float64))
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        before, batch = EditableBatch(root, self._name), EditableBatch(next, self._name, "step")
        for source, target in self._step_pairs():
            reward, total = batch.tensor(source), before.tensor(self._total_key(source))
            if reward.numel() != total.numel():
                raise InputError(
                    f"RewardSum began the episode with totals of shape {list(total.shape)}, "
                    f"but {spelled(source)} has the shape {list(reward.shape)}."
                )
            total = total.to(reward.device) + reward.reshape(total.shape)
            self._keep(batch, source, target, total)
        return batch.data

    def _step_pairs(self) -> list[Pair]:
        pairs = zip(map(without_next, self.in_keys), map(without_next, self.out_keys), strict=True)
        return list(dict.fromkeys(pairs))

    def _keep(self, batch: EditableBatch, source: Key, target: Key, total: Tensor) -> None:
        batch.set(self._total_key(source), total)
        batch.set(target, total.float())

    def _total_key(self, source: Key) -> Key:
        return (f"{self._totals}_{dotted(source)}",)

    def _transform(self, batch: EditableBatch) -> None:
        timeline = BatchEpisodes(batch)
        for source, target in self._leaf_pairs(batch):
            rewards = timeline.sort(batch.tensor(source)).double()
            # One sum for each episode, so that a NaN or a huge reward stays in its own.
            sums = [episode.cumsum(0) for episode in rewards.split(timeline.lengths.tolist())]
            totals = torch.cat(sums or [rewards]).float()
            batch.set(target, timeline.unsort(totals))
            if target != without_next(target):
                earlier = totals.roll(1, 0)
                earlier[timeline.position == timeline.first] = 0
                batch.set(without_next(target), timeline.unsort(earlier))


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
        batch = EditableBatch(root, self._name, "reset")
        for source, target, frame in self._frames(batch):
            filler = frame if self.padding == "same" else torch.full_like(frame, self.padding_value)
            self._keep(batch, source, target, [filler] * (self.N - 1) + [frame])
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        before, batch = EditableBatch(root, self._name), EditableBatch(next, self._name, "step")
        for source, target, frame in self._frames(batch):
            history = before.tensor(self._history_key(source))
            self._keep(batch, source, target, [history, frame])
        return batch.data

    def _keep(self, batch: EditableBatch, source: Key, target: Key, frames: list[Tensor]) -> None:
        stack, size = torch.cat(frames, self.dim), frames[-1].shape[self.dim]
        batch.set(target, stack)
        # A copy, since a later transform may change the stack in place.
        history = stack.narrow(self.dim, size, size * (self.N - 1)).clone()
        batch.set(self._history_key(source), history)

    def _history_key(self, source: Key) -> Key:
        return (f"{self._history}_{dotted(source)}",)

    def _follows_step(self, key: Key) -> bool:
        return False  # The first stack needs a first frame.

    def _frames(self, batch: EditableBatch) -> list[tuple[Key, Key, Tensor]]:
        frames = [(a, b, batch.tensor(a)) for a, b in self._leaf_pairs(batch)]
        for source, _, frame in frames:
            if frame.ndim + self.dim < batch.ndim:
                raise InputError(
                    f"CatFrames' dim={self.dim} is outside one frame of {spelled(source)}, of "
                    f"shape {list(frame.shape[batch.ndim :])}. Add it with UnsqueezeTransform."
                )
        return frames

    def _transform(self, batch: EditableBatch) -> None:
        if not self.as_inverse:
            self._stack(batch)

    def _invert(self, batch: EditableBatch) -> None:
        # Before a step, a collector passes only the action.
        if any(source in batch for source, _ in self._pairs(batch)):
            self._stack(batch)

    def _stack(self, batch: EditableBatch) -> None:
        done_key = self.done_key and NEXT + self.done_key
        timeline = BatchEpisodes(batch, done_key, ", or set the buffer's frame_stack")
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

    def _continues(self, batch: EditableBatch, root: Key, successors: Tensor) -> bool:
        return not self.future and root in batch and batch.tensor(root).shape == successors.shape


class BatchEpisodes:
    """The episodes along a batch's last dimension, which must be named "time".

    Steps are held flat and sorted, so that each episode is one run however the batch interleaves
    them. `sort` puts values in that order, and `unsort` puts results back.
    """

    def __init__(self, batch: EditableBatch, done_key: Key | None = None, advice: str = "") -> None:
        if not batch.shape or batch.data.names[-1] != "time":
            raise InputError(
                f"{batch.user} needs consecutive steps, along a last batch dimension named "
                f'"time". Use a slice sampler, or make it the collector\'s transform{advice}.'
            )
        self._batch, self._shape = batch, batch.shape
        count, length = self._shape.numel(), max(self._shape[-1], 1)
        position = torch.arange(count)
        self._order = position
        starts = position % length == 0
        if EPISODE_ID in batch:
            ids = self._per_step(EPISODE_ID)
            within_rows = ids.reshape(-1, length).argsort(stable=True).flatten()
            self._order = within_rows + position - position % length
            starts[1:] |= ids[self._order].diff() != 0
        if done_key or DONE in batch:
            starts[1:] |= self._per_step(done_key or DONE).bool()[self._order][:-1]
        if (real := batch.real_rows()) is not None:
            starts |= ~real.flatten().cpu()[self._order]
        episode = starts.cumsum(0) - 1
        self._rank = torch.empty_like(position).scatter_(0, self._order, position)
        self.position = position
        self.lengths = episode.bincount()
        self.first = position[starts][episode]
        """For each step, the position of its episode's first step in the batch."""
        self.last = self.first + self.lengths[episode] - 1

    def sort(self, value: Tensor) -> Tensor:
        return value.flatten(0, len(self._shape) - 1)[self._order]

    def unsort(self, value: Tensor) -> Tensor:
        return value[self._rank].reshape(*self._shape, *value.shape[1:])

    def _per_step(self, key: Key) -> Tensor:
        value = self._batch.tensor(key)
        if value.numel() != self._shape.numel():
            raise InputError(
                f"{self._batch.user} needs one {spelled(key)} for each step of a batch of shape "
                f"{list(self._shape)}, not the shape {list(value.shape)}."
            )
        return value.flatten().cpu()
