"""Transforms that follow an episode: stacks of frames, step counts and reward sums.

Each works in two ways. In a collector, it keeps its running state in the data, under a private
key that the collector carries from step to step. On a batch, it finds the episodes along the time
dimension.
"""

import uuid
from typing import Annotated, Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rbtool.data.episodes import EpisodeLinks
from rbtool.data.history import History
from rbtool.data.steps import DONE, EPISODE_ID, Array, Key, dotted, to_key, without_next
from rbtool.errors import InputError
from rbtool.options import Count, Finite, Range, Wanted, checked
from rbtool.transforms.base import END_FLAG_NAMES, Keys, NestedKey, Transform
from rbtool.transforms.batch import NEXT, EditableBatch, spelled


class CatFrames(Transform):
    """Concatenates an episode's last `N` frames along `dim`, oldest first.

    Args:
        padding: What stands for the frames from before the episode or the batch. "same" repeats
            the first frame, and "constant" fills them with `padding_value`.
        as_inverse: Stack rows as they are written, and not as they are sampled.
        future: Take each step's frame and those after it. This works only on batches.
        mask_key: Where to write a [..., N] mask that is true for each frame that is padding. This
            works only on batches.
    """

    default_keys = ("pixels",)
    fallback_key = "observation"

    @checked
    def __init__(
        self,
        N: Count,
        dim: Annotated[int, Range(high=-1), Wanted("negative, so that it suits any batch shape")],
        in_keys: Keys | None = None,
        out_keys: Keys | None = None,
        padding: Literal["same", "constant"] = "same",
        padding_value: Finite = 0,
        as_inverse: bool = False,
        *,
        done_key: NestedKey | None = None,
        future: bool = False,
        mask_key: NestedKey | None = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.N, self.dim, self.padding, self.padding_value = N, dim, padding, padding_value
        self.as_inverse, self.future = as_inverse, future
        self.done_key = None if done_key is None else without_next(to_key("done_key", done_key))
        self.mask_key = None if mask_key is None else to_key("mask_key", mask_key)
        self._history = History(N)
        self._stacks = _PrivateKeys("frames")

    @property
    def has_inverse(self) -> bool:
        return self.as_inverse

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        if self.future or self.mask_key:
            raise InputError("CatFrames' future and mask_key work on batches, not in a collector.")
        batch = EditableBatch(root, self._name, "reset")
        for source, target, frames in self._frames(batch):
            stacks = self._history.start(frames)
            if self.padding == "constant":
                stacks[:, :-1] = self.padding_value
            self._keep(batch, source, target, stacks)
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        before, batch = EditableBatch(root, self._name), EditableBatch(next, self._name, "step")
        for source, target, frames in self._frames(batch):
            stacks = _flat(before, self._stacks.of(source))
            self._keep(batch, source, target, self._history.push(stacks, frames))
        return batch.data

    def _keep(self, batch: EditableBatch, source: Key, target: Key, stacks: Tensor) -> None:
        _set_flat(batch, self._stacks.of(source), stacks)
        # A copy, since a later transform may change the result in place.
        _set_flat(batch, target, torch.cat(stacks.unbind(1), self.dim))

    def _transform(self, batch: EditableBatch) -> None:
        if not self.as_inverse:
            self._stack(batch)

    def _invert(self, batch: EditableBatch) -> None:
        # Before a step, a collector passes only the action.
        if any(source in batch for source, _ in self._pairs(batch)):
            self._stack(batch)

    def _stack(self, batch: EditableBatch) -> None:
        done_key = self.done_key and NEXT + self.done_key
        links = _find_episodes(batch, done_key, ", or set the buffer's frame_stack")
        neighbours = links.following if self.future else links.previous
        found = self._history.rows(neighbours, np.arange(len(neighbours)))
        rows, is_padding = map(torch.from_numpy, (found, self._history.is_padding(found)))
        if self.future:
            rows, is_padding = rows.flip(1), is_padding.flip(1)

        results = {}
        for source, target, frames in self._frames(batch):
            stacks, to_fill = frames[rows], is_padding
            if (at_root := self._root_frames(batch, source, frames)) is not None:
                # An episode's first frame is no step's successor, so only the root has it. It is a
                # real frame in the last place that would otherwise be padding.
                stacks[is_padding] = at_root[rows[is_padding]].to(stacks.dtype)
                to_fill = is_padding & is_padding.roll(-1, 1)
            if self.padding == "constant":
                stacks[to_fill] = self.padding_value
            results[target] = stacks.movedim(1, self.dim - 1).flatten(self.dim - 1, self.dim)
        if self.mask_key:
            results[self.mask_key] = is_padding
        for target, result in results.items():
            _set_flat(batch, target, result)

    def _frames(self, batch: EditableBatch) -> list[tuple[Key, Key, Tensor]]:
        """Return the keys to read and write, each pair with its frames as [steps, ...]."""
        found = [
            (source, target, _flat(batch, source)) for source, target in self._leaf_pairs(batch)
        ]
        for source, _, frames in found:
            if frames.ndim + self.dim < 1:
                raise InputError(
                    f"CatFrames' dim={self.dim} is outside one frame of {spelled(source)}, of "
                    f"shape {list(frames.shape[1:])}. Add it with UnsqueezeTransform."
                )
        return found

    def _root_frames(self, batch: EditableBatch, source: Key, frames: Tensor) -> Tensor | None:
        """Return the frames that the successors in `source` follow, or None if it holds none.

        It is also None where the stacks reach into the future.
        """
        root = without_next(source)
        if self.future or root == source or root not in batch:
            return None
        at_root = _flat(batch, root)
        return at_root if at_root.shape == frames.shape else None

    def _comes_with_a_step(self, key: Key) -> bool:
        return False  # The first stack needs a first frame.


class StepCounter(Transform):
    """Adds "step_count", of shape [..., 1], which is 0 after a reset.

    At `max_steps` it sets `truncated_key` and, with `update_done`, "done".
    """

    @checked
    def __init__(
        self,
        max_steps: Count | None = None,
        truncated_key: NestedKey = "truncated",
        step_count_key: NestedKey = "step_count",
        update_done: bool = True,
    ) -> None:
        super().__init__()
        self.max_steps, self.update_done = max_steps, update_done
        self.truncated_key = without_next(to_key("truncated_key", truncated_key))
        self.step_count_key = without_next(to_key("step_count_key", step_count_key))
        self._count_key = _PrivateKeys("steps").of(self.step_count_key)

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        batch = EditableBatch(root, self._name, "reset")
        count = torch.zeros(*root.batch_size, 1, dtype=torch.int64)
        self._keep(batch, count)
        if self.max_steps is not None and dotted(self.truncated_key) not in END_FLAG_NAMES:
            batch.set(self.truncated_key, count.bool())
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        batch = EditableBatch(next, self._name, "step")
        count = EditableBatch(root, self._name).tensor(self._count_key) + 1
        self._keep(batch, count)
        self._truncate(batch, (), count)
        return batch.data

    def _keep(self, batch: EditableBatch, count: Tensor) -> None:
        batch.set(self._count_key, count)
        batch.set(self.step_count_key, count.clone())

    def _transform(self, batch: EditableBatch) -> None:
        count = torch.from_numpy(_find_episodes(batch).position).reshape(*batch.data.shape, 1)
        if self.max_steps is not None and self.update_done:
            count %= self.max_steps  # The limit ends an episode, so the count starts again.
        batch.set(self.step_count_key, count)
        batch.set(NEXT + self.step_count_key, count + 1)
        self._truncate(batch, NEXT, count + 1)

    def _truncate(self, batch: EditableBatch, prefix: Key, count: Tensor) -> None:
        """Set the end flags under `prefix` wherever the count has reached the limit."""
        if self.max_steps is None:
            return
        flags = [self.truncated_key, ("done",)] if self.update_done else [self.truncated_key]
        for key in (prefix + flag for flag in flags):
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
        self._totals = _PrivateKeys("totals")

    def on_reset(self, root: TensorDictBase) -> TensorDictBase:
        batch = EditableBatch(root, self._name, "reset")
        for source, target in self._collector_pairs():
            shape = batch.tensor(source).shape if source in batch else (*root.batch_size, 1)
            self._keep(batch, source, target, torch.zeros(shape, dtype=torch.float64))
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        before, batch = EditableBatch(root, self._name), EditableBatch(next, self._name, "step")
        for source, target in self._collector_pairs():
            reward, total = batch.tensor(source), before.tensor(self._totals.of(source))
            if reward.numel() != total.numel():
                raise InputError(
                    f"RewardSum began the episode with totals of shape {list(total.shape)}, "
                    f"but {spelled(source)} has the shape {list(reward.shape)}."
                )
            total = total.to(reward.device) + reward.reshape(total.shape)
            self._keep(batch, source, target, total)
        return batch.data

    def _keep(self, batch: EditableBatch, source: Key, target: Key, total: Tensor) -> None:
        batch.set(self._totals.of(source), total)
        batch.set(target, total.float())

    def _transform(self, batch: EditableBatch) -> None:
        links = _find_episodes(batch)
        order, previous = torch.from_numpy(links.order), torch.from_numpy(links.previous)
        for source, target in self._leaf_pairs(batch):
            rewards = _flat(batch, source)[order].double()
            # One sum for each episode, so that a NaN or a huge reward stays in its own.
            sums = [episode.cumsum(0) for episode in rewards.split(links.lengths.tolist())]
            totals = torch.empty_like(rewards, dtype=torch.float32)
            totals[order] = torch.cat(sums or [rewards]).float()
            _set_flat(batch, target, totals)
            if target != without_next(target):
                earlier = totals[previous]
                earlier[torch.from_numpy(links.position == 0)] = 0
                _set_flat(batch, without_next(target), earlier)


class _PrivateKeys:
    """Names the state that one transform keeps in a collector's data, which is never stored.

    The names are random, so that two transforms of one kind keep their states apart.
    """

    def __init__(self, purpose: str) -> None:
        self._prefix = f"_{purpose}_{uuid.uuid4().hex[:12]}"

    def of(self, source: Key) -> Key:
        return (f"{self._prefix}_{dotted(source)}",)


def _find_episodes(
    batch: EditableBatch, done_key: Key | None = None, advice: str = ""
) -> EpisodeLinks:
    """Link the steps of a batch, as `_flat` orders them, within their episodes.

    The last batch dimension must be named "time". No episode goes on from one sequence along that
    dimension to the next, and each step of padding is an episode of its own.
    """
    if not batch.shape or batch.data.names[-1] != "time":
        raise InputError(
            f"{batch.user} needs consecutive steps, along a last batch dimension named "
            f'"time". Use a slice sampler, or make it the collector\'s transform{advice}.'
        )
    count = batch.shape.numel()
    ids = np.arange(count) // max(batch.shape[-1], 1)
    if EPISODE_ID in batch:
        ids = ids * count + np.unique(_one_per_step(batch, EPISODE_ID), return_inverse=True)[1]
    ends = np.zeros(count, bool)
    if done_key or DONE in batch:
        ends = _one_per_step(batch, done_key or DONE) != 0
    if (real := batch.real_rows()) is not None:
        is_padding = ~real.flatten().numpy(force=True)
        ids[is_padding], ends[is_padding] = -1, True
    return EpisodeLinks.find(ids, ends)


def _one_per_step(batch: EditableBatch, key: Key) -> Array:
    value = batch.tensor(key)
    if value.numel() != batch.data.shape.numel():
        raise InputError(
            f"{batch.user} needs one {spelled(key)} for each step of a batch of shape "
            f"{list(batch.data.shape)}, not the shape {list(value.shape)}."
        )
    if value.is_floating_point():
        value = value.cpu().double()  # NumPy has no bfloat16.
    return value.flatten().numpy(force=True)


def _flat(batch: EditableBatch, key: Key) -> Tensor:
    """Return an entry with its batch dimensions merged into one."""
    value = batch.tensor(key)
    return value.flatten(0, batch.ndim - 1) if batch.ndim else value[None]


def _set_flat(batch: EditableBatch, key: Key, value: Tensor) -> None:
    """Write a value whose first dimension stands for all the batch dimensions."""
    if batch.ndim != 1:
        value = value.reshape((*batch.data.shape, *value.shape[1:]))
    batch.set(key, value)
