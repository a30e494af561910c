"""From a buffer's samples to an agent's batches, and TD errors back to the buffer."""

import logging

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.data.steps import (
    ACTION,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    dotted,
    to_key,
)
from rbtool.errors import InputError, JobError

logger = logging.getLogger(__name__)

TD_ERROR = "td_error"
"""The entry of an update's result that has a value for each row, rather than a metric."""


class Batches:
    """Construction draws the first batch, so that what cannot be sampled fails before any work."""

    def __init__(self, buffer: ReplayBuffer, device: torch.device) -> None:
        self.buffer, self.device = buffer, device
        self._prioritized = buffer.is_prioritized
        if len(buffer.transform):
            self._check_transforms()
        try:
            self._first: TensorDict | None = self._draw()
        except MemoryError as error:
            raise InputError(
                f"A batch of {buffer.batch_size:,} does not fit in memory. Lower train.batch_size."
            ) from error

    def next(self) -> TensorDict:
        """A flat batch of steps on the agent's device."""
        batch, self._first = self._first, None
        return self._draw() if batch is None else batch

    def feed_back(self, batch: TensorDict, td_error: Tensor | None) -> None:
        if not self._prioritized:
            return
        if td_error is None:
            raise InputError(
                f"A prioritized sampler needs '{TD_ERROR}' from the agent's update, and this agent "
                "gives none. Use another sampler."
            )
        if not td_error.isfinite().all():
            raise JobError(
                "Training diverged: a TD error is no longer finite. Lower the agent's learning "
                "rates or its reward_scale."
            )
        self.buffer.update_priority(batch, td_error)

    def _draw(self) -> TensorDict:
        batch = self.buffer.sample()
        if batch.ndim > 1:  # Slices, whose steps an agent learns from one by one.
            batch = batch[batch["mask"]] if "mask" in batch else batch.reshape(-1)
        return batch.to(self.device)

    def _check_transforms(self) -> None:
        """The saved policy sees the environment's own values, whatever training saw."""
        raw = self.buffer.draw(self.buffer.batch_size or 1).batch
        transformed = self.buffer.transform(raw.clone())
        fields = [to_key("key", name) for name in raw.keys(True, True)]
        for root in (OBSERVATION, NEXT_OBSERVATION, ACTION, REWARD, TERMINATED):
            keys = [key for key in fields if key[: len(root)] == root]
            for key in keys:
                value = (
                    transformed.get(key, None) if isinstance(transformed, TensorDictBase) else None
                )
                if not isinstance(value, Tensor) or value.shape != raw[key].shape:
                    raise InputError(
                        f"buffer.transforms drops or reshapes '{dotted(key)}', which the agent "
                        "needs as the data has it. Transform the data when collecting it."
                    )
                changed = not torch.allclose(value.cpu().double(), raw[key].cpu().double())
                if changed and root in (OBSERVATION, ACTION):
                    logger.warning(
                        f"buffer.transforms changes '{dotted(key)}'. The saved policy does not "
                        "include that transform, and is evaluated without it."
                    )
