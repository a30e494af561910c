"""Which steps of a batch follow which, within one episode."""

import torch
from torch import Tensor

from rbtool.data.steps import DONE, EPISODE_ID, Key
from rbtool.errors import InputError
from rbtool.transforms.batch import Batch
from rbtool.transforms.keys import spelled


class Timeline:
    """The episodes along a batch's last dimension, which must be named "time".

    Steps are held flat and sorted, so that each episode is one run however the batch interleaves
    them. `sort` puts values in that order, and `unsort` puts results back.
    """

    def __init__(self, batch: Batch, done_key: Key | None = None, advice: str = "") -> None:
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
