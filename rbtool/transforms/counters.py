"""Running totals over an episode: its steps and its rewards."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rbtool.data.steps import Key, dotted, to_key
from rbtool.errors import InputError, require_count
from rbtool.transforms.base import Transform
from rbtool.transforms.batch import Batch
from rbtool.transforms.keys import (
    FLAGS,
    NEXT,
    Keys,
    NestedKey,
    Pair,
    private_key,
    spelled,
    without_next,
)
from rbtool.transforms.timeline import Timeline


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
        batch = Batch(root, self._name, "reset")
        count = torch.zeros(*root.batch_size, 1, dtype=torch.int64)
        self._keep(batch, count)
        if self.max_steps is not None and dotted(self.truncated_key) not in FLAGS:
            batch.set(self.truncated_key, count.bool())
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        batch = Batch(next, self._name, "step")
        count = Batch(root, self._name).tensor(self._count) + 1
        self._keep(batch, count)
        self._truncate(batch, (), count)
        return batch.data

    def _keep(self, batch: Batch, count: Tensor) -> None:
        batch.set(self._count, count)
        batch.set(self.step_count_key, count.clone())

    def _transform(self, batch: Batch) -> None:
        timeline = Timeline(batch)
        count = timeline.unsort(timeline.position - timeline.first).unsqueeze(-1)
        if self.max_steps is not None and self.update_done:
            count %= self.max_steps  # The limit ends an episode, so the count starts again.
        batch.set(self.step_count_key, count)
        batch.set(NEXT + self.step_count_key, count + 1)
        self._truncate(batch, NEXT, count + 1)

    def _truncate(self, batch: Batch, level: Key, count: Tensor) -> None:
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
        batch = Batch(root, self._name, "reset")
        for source, target in self._step_pairs():
            shape = batch.tensor(source).shape if source in batch else (*root.batch_size, 1)
            self._keep(batch, source, target, torch.zeros(shape, dtype=torch.float64))
        return batch.data

    def on_step(self, root: TensorDictBase, next: TensorDictBase) -> TensorDictBase:
        before, batch = Batch(root, self._name), Batch(next, self._name, "step")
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

    def _keep(self, batch: Batch, source: Key, target: Key, total: Tensor) -> None:
        batch.set(self._total_key(source), total)
        batch.set(target, total.float())

    def _total_key(self, source: Key) -> Key:
        return (f"{self._totals}_{dotted(source)}",)

    def _transform(self, batch: Batch) -> None:
        timeline = Timeline(batch)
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
