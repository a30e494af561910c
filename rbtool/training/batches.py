"""From buffers' samples to an agent's batches, and TD errors back to the buffers."""

import logging
from collections.abc import Sequence

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rbtool.data.steps import (
    ACTION,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    dotted,
    to_key,
)
from rbtool.errors import InputError
from rbtool.training.buffer import AnyTrainingBuffer
from rbtool.training.health import DivergenceError
from rbtool.training.mixing import join

logger = logging.getLogger(__name__)

TD_ERROR = "td_error"
"""The entry of an update's result that has a value for each row, rather than a metric."""


class Batches:
    """Each batch has a sample of each buffer, of that buffer's `batch_size`."""

    def __init__(self, buffers: Sequence[AnyTrainingBuffer], device: torch.device) -> None:
        self.buffers, self.device = buffers, device
        self._prioritized = buffers[0].is_prioritized
        self._samples: list[TensorDict] = []

    def next(self, move: bool = True) -> TensorDict:
        """A flat batch of steps on the agent's device, or without `move` on the storage's."""
        self._samples = [_flat(buffer.sample()) for buffer in self.buffers]
        return join(self._samples).to(self.device) if move else join(self._samples)

    def feed_back(self, td_error: Tensor | None) -> None:
        """Give the rows of the last batch their new priorities."""
        if not self._prioritized:
            return
        if td_error is None:
            raise InputError(
                f"A prioritized sampler needs '{TD_ERROR}' from the agent's update, and this agent "
                "gives none. Use another sampler."
            )
        td_error = td_error.cpu()  # One wait for a GPU, rather than one for each use.
        if not td_error.isfinite().all():
            raise DivergenceError("a TD error is no longer finite")
        errors = td_error.split([len(sample) for sample in self._samples])
        for buffer, sample, own in zip(self.buffers, self._samples, errors, strict=True):
            buffer.update_priority(sample, own)


def try_sampling(buffer: AnyTrainingBuffer) -> None:
    """Refuse what cannot be sampled before any work, and leave the buffer as it was."""
    state = buffer.sampling_state()
    try:
        raw = buffer.draw(buffer.batch_size or 1).batch
    except MemoryError as error:
        raise InputError(
            f"A batch of {buffer.batch_size:,} does not fit in memory. Lower train.batch_size."
        ) from error
    if len(buffer.transform):
        _check_transforms(buffer, raw)
    buffer.load_sampling_state(state)


def _flat(batch: TensorDict) -> TensorDict:
    if batch.ndim == 1:
        return batch
    return batch[batch["mask"]] if "mask" in batch else batch.reshape(-1)  # Slices, step by step.


def _check_transforms(buffer: AnyTrainingBuffer, raw: TensorDict) -> None:
    """The saved policy sees the environment's own values, whatever training saw."""
    if (rewards := raw.get(REWARD, None)) is not None:  # A clip may leave one batch's as they are.
        raw[REWARD] = torch.linspace(-1e3, 2e3, rewards.numel()).view_as(rewards).to(rewards)
    transformed = buffer.transform(raw.clone())
    fields = [to_key("key", name) for name in raw.keys(True, True)]
    for root in (OBSERVATION, NEXT_OBSERVATION, ACTION, REWARD, TERMINATED):
        for key in [key for key in fields if key[: len(root)] == root]:
            value = transformed.get(key, None) if isinstance(transformed, TensorDictBase) else None
            if not isinstance(value, Tensor) or value.shape != raw[key].shape:
                raise InputError(
                    f"buffer.transforms drops or reshapes '{dotted(key)}', which the agent "
                    "needs as the data has it. Transform the data when collecting it."
                )
            if torch.allclose(value.cpu().double(), raw[key].cpu().double()):
                continue
            if {REWARD: "return_to_go", ACTION: "next_action"}.get(root) in buffer.needs:
                raise InputError(
                    f"buffer.transforms changes '{dotted(key)}', which this agent also reads, "
                    "unchanged, from later steps. Use agent.reward_scale, or transform the data "
                    "when collecting it."
                )
            if root == REWARD and (buffer.options().get("n_step") or 1) > 1:
                raise InputError(
                    "buffer.transforms would change the sum of buffer.n_step rewards, not each "
                    "one. Use agent.reward_scale or env.wrappers, or set buffer.n_step=1."
                )
            if root in (OBSERVATION, ACTION):
                logger.warning(
                    f"buffer.transforms changes '{dotted(key)}'. The saved policy does not "
                    "include that transform, and is evaluated without it."
                )
