"""An agent's batches: each joins a sample of every buffer, and sends TD errors back to them.

The second half of the file tries a buffer out before training. It refuses transforms that the saved
policy, which runs without them, could not do without.
"""

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rbtool.containers import name_time
from rbtool.data.steps import (
    ACTION,
    MISSING,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Array,
    Key,
    dotted,
    is_under,
    to_key,
)
from rbtool.errors import DivergenceError, InputError
from rbtool.training.buffers import AnyTrainingBuffer

TD_ERROR = "td_error"
"""The entry of an update's result that has a value for each row, rather than a metric."""
_MOST_REWARD_BATCHES = 64
_AUGMENTATION_DRAWS = 32


class Batches:
    """Makes batches from a sample of each buffer, of that buffer's own `batch_size`."""

    def __init__(self, buffers: Sequence[AnyTrainingBuffer], device: torch.device) -> None:
        if len({buffer.is_prioritized for buffer in buffers}) > 1:
            raise InputError(
                "Only some of the buffers are prioritized, so a batch's rows cannot be weighted "
                "alike. Choose one sampler for all, such as sampler=prioritized or sampler=random."
            )
        self.buffers, self.device = buffers, device
        self._prioritized = buffers[0].is_prioritized
        self._in_form = as_sequences if "sequences" in buffers[0].needs else flat
        self._samples: list[TensorDict] = []

    def next(self, move: bool = True) -> TensorDict:
        """Return steps or sequences on the agent's device, or else left on the storage's."""
        self._samples = [self._in_form(buffer.sample()) for buffer in self.buffers]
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
        if self._in_form is as_sequences:
            td_error = _without_padding(td_error, torch.cat([one["mask"] for one in self._samples]))
        if not td_error.isfinite().all():
            raise DivergenceError("a TD error is no longer finite")
        errors = td_error.split([len(sample) for sample in self._samples])
        for buffer, sample, own in zip(self.buffers, self._samples, errors, strict=True):
            buffer.update_priority(sample, own)


def flat(batch: TensorDict) -> TensorDict:
    """Return a batch of slices as single steps, without their padding."""
    if batch.ndim == 1:
        return batch
    return batch[batch["mask"]] if "mask" in batch else batch.reshape(-1)


def as_sequences(batch: TensorDict) -> TensorDict:
    """Return a batch of slices as [batch, time] steps with a mask, and refuse any other batch."""
    if batch.ndim != 2:
        raise InputError(
            f"The agent needs sequences, and the sampler gave the shape {list(batch.shape)}. "
            "Use sampler=slice, or a sampler whose indices have the shape [batch, time]."
        )
    if "mask" not in batch:
        batch["mask"] = torch.ones(batch.shape, dtype=torch.bool, device=batch.device)
    return batch


def _without_padding(td_error: Tensor, mask: Tensor) -> Tensor:
    """Return the errors of sequences as [batch, time], with 0 for whatever padding gave."""
    if td_error.shape not in (mask.shape, (*mask.shape, 1), mask.shape[:1]):
        raise InputError(
            f"'{TD_ERROR}' has shape {list(td_error.shape)}, and the batch has {list(mask.shape)}. "
            "Give one error for each step, or one for each sequence."
        )
    return td_error.reshape(len(mask), -1).where(mask.cpu(), 0)


def divide(batch_size: int, shares: Sequence[float], unit: int) -> list[int]:
    """Return each buffer's rows in a batch. Each gets a multiple of `unit`, and none gets 0."""
    if len(shares) == 1:
        return [batch_size]
    units, rest = divmod(batch_size, unit)
    if rest or units < len(shares):
        raise InputError(
            f"train.batch_size={batch_size} cannot be divided among {len(shares)} buffers in "
            f"multiples of {unit}. Raise it, to a multiple of that."
        )
    wanted, counts = units * np.array(shares) / sum(shares), np.ones(len(shares), int)
    for _ in range(units - len(shares)):
        counts[np.argmax(wanted - counts)] += 1
    return (counts * unit).tolist()


def join(batches: Sequence[TensorDict]) -> TensorDict:
    """Concatenate batches, keeping the tensors that all of them have."""
    if len(batches) == 1:
        return batches[0]
    time = batches[0].shape[1:]
    if any(batch.shape[1:] != time for batch in batches):
        raise InputError(
            "The buffers give sequences of different lengths. Give all one sampler, as with "
            "sampler=slice sampler.slice_len=N."
        )
    columns = [dict(batch.items(True, True)) for batch in batches]
    if any(MISSING in fields for fields in columns):
        for batch, fields in zip(batches, columns, strict=True):
            none = torch.zeros(*batch.shape, 1, dtype=torch.bool, device=batch.device)
            fields.setdefault(MISSING, none)
    joined = {}
    for key, first in columns[0].items():
        parts = [fields.get(key) for fields in columns]
        if all(isinstance(one, Tensor) and one[0].numel() == first[0].numel() for one in parts):
            joined[key] = torch.cat([one.reshape(-1, *first.shape[1:]) for one in parts])  # type: ignore[union-attr]
    batch = TensorDict(joined, [sum(map(len, batches)), *time], device=batches[0].device)
    if time:
        name_time(batch)
    return batch


def try_sampling(buffer: AnyTrainingBuffer, resuming: bool = False) -> None:
    """Refuse what cannot be sampled before any work, and leave the buffer as it was.

    A resumed run keeps the transforms that it started with, whatever they do to observations.
    """
    state = buffer.sampling_state()
    try:
        raw = buffer.draw(buffer.batch_size or 1).batch
    except MemoryError as error:
        raise InputError(
            f"A batch of {buffer.batch_size:,} does not fit in memory. Lower train.batch_size."
        ) from error
    if "sequences" in buffer.needs:
        as_sequences(raw)
    if len(buffer.transform):
        with torch.random.fork_rng(()):
            _check_transforms(buffer, raw, resuming)
    buffer.load_sampling_state(state)


def transformed_rewards(buffer: AnyTrainingBuffer, rewards: Array) -> Array:
    """Return what the buffer's transforms make of these rewards, and leave the buffer as it was.

    Of very many rewards, it takes an even selection that includes the lowest and the highest.
    """
    if not (len(buffer.transform) and len(rewards)):
        return rewards
    state = buffer.sampling_state()
    raw = buffer.draw(buffer.batch_size or 1).batch
    size = raw[REWARD].numel()
    batches = min(-(-len(rewards) // size), _MOST_REWARD_BATCHES)
    chosen = np.sort(rewards)[np.linspace(0, len(rewards) - 1, batches * size).round().astype(int)]
    found = []
    with torch.random.fork_rng(()):
        # Each batch spans the whole range, for a transform that learns from what it sees.
        for part in chosen.reshape(size, batches).T:
            raw[REWARD] = torch.tensor(part).view_as(raw[REWARD]).to(raw[REWARD])
            found.append(buffer.transform(raw.clone())[REWARD].double().numpy(force=True).ravel())
    buffer.load_sampling_state(state)
    return np.concatenate(found)


def _check_transforms(buffer: AnyTrainingBuffer, raw: TensorDict, resuming: bool) -> None:
    """Refuse transforms that change what the policy sees, or that spoil an agent's targets."""
    if (rewards := raw.get(REWARD, None)) is not None:  # A clip may spare a batch's own rewards.
        raw[REWARD] = torch.linspace(-1e3, 2e3, rewards.numel()).view_as(rewards).to(rewards)
    transformed = buffer.transform(raw.clone())
    fields = [to_key("key", name) for name in raw.keys(True, True)]
    for root in (OBSERVATION, NEXT_OBSERVATION, ACTION, REWARD, TERMINATED):
        for key in [key for key in fields if is_under(key, root)]:
            value = transformed.get(key, None) if isinstance(transformed, TensorDictBase) else None
            if not isinstance(value, Tensor) or value.shape != raw[key].shape:
                raise InputError(
                    f"buffer.transforms drops or reshapes '{dotted(key)}', which the agent "
                    "needs as the data has it. Remove that transform, and use env.wrappers when "
                    "collecting."
                )
            if _is_unchanged(raw[key], value, raw.ndim):
                continue
            is_for_policy = root in (OBSERVATION, NEXT_OBSERVATION, ACTION)
            if is_for_policy and not (resuming or _only_augments(buffer, raw, key, value)):
                raise InputError(
                    f"buffer.transforms changes '{dotted(key)}', and the saved policy would act "
                    "without that change. Remove that transform, or pass buffer.transforms=[]: "
                    "rbtool standardises observations and scales actions itself."
                )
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


def _is_unchanged(raw: Tensor, transformed: Tensor, batch_dims: int) -> bool:
    """Return whether the values differ only by rounding that is small beside their spread."""
    before, after = (one.cpu().double().flatten(0, batch_dims - 1) for one in (raw, transformed))
    before, after = before.nan_to_num(), after.nan_to_num()
    spread = before.std(0, correction=0)
    tolerance = (1e-6 * before.abs().amax(0)).minimum(0.01 * spread.where(spread > 0, torch.inf))
    return bool(((after - before).abs() <= tolerance).all())


def _only_augments(buffer: AnyTrainingBuffer, raw: TensorDict, key: Key, first: Tensor) -> bool:
    """Return whether the transforms scatter a field at random around its raw values, as noise does.

    A policy that learns from such values also knows the raw ones. Any fixed or drifting map
    leaves the raw values outside the range of what it gives.
    """
    values, low, high = raw[key].to(first.device), first, first
    for _ in range(_AUGMENTATION_DRAWS):
        draw = buffer.transform(raw.clone())[key]
        low, high = low.minimum(draw), high.maximum(draw)
    if torch.equal(low, high):
        return False
    values = values.to(low.dtype) if low.is_floating_point() else values
    outside = ((values < low) | (values > high)).flatten(0, raw.ndim - 1).cpu()
    # One column of a vector can decide an action, but one pixel of an image cannot.
    is_image = raw[key].dtype == torch.uint8 and outside.ndim > 2
    shares = outside.double().mean(0)
    return bool((shares.mean() if is_image else shares.max()) < 0.25)
