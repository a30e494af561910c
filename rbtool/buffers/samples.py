"""Putting what a sampler says about its rows into the sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rbtool.buffers.rows import SAMPLE_KEYS
from rbtool.buffers.trees import CPU, is_tensor_collection
from rbtool.data.steps import DONE, TRUNCATED, Key, dotted
from rbtool.errors import InputError
from rbtool.transforms.batch import child, find


def annotate(batch: Any, info: Mapping[Any, Any]) -> None:
    """Set each per-row value in a TensorDict. Other kinds of batch take only those under "next"."""
    dense_shape = batch._batch_size if type(batch) is TensorDict and batch._device is CPU else None
    # Rows that were stored from a sample, by us or by TorchRL, have stale values under these.
    stale = () if child(batch, "index") is None else SAMPLE_KEYS
    for key, value in info.items():
        if type(key) is str and type(value) is Tensor and value.shape == dense_shape:
            if key in batch._tensordict:
                _require_replaceable(batch, (key,), stale)
            batch._tensordict[key] = value  # `set` would check it all again.
        elif key == TRUNCATED:
            _mark_slice_ends(batch, value)
        elif isinstance(batch, TensorDictBase):
            _require_replaceable(batch, (key,) if isinstance(key, str) else key, stale)
            batch.set(key, _per_step(torch.as_tensor(value), batch.batch_size))
        elif isinstance(key, tuple) and isinstance(following := child(batch, key[0]), dict):
            _require_replaceable(batch, key, stale)
            like_numpy = isinstance(following.get("reward"), np.ndarray)
            following[key[1]] = value.numpy() if like_numpy else value


def name_time(batch: Any) -> None:
    """Name the second dimension of a sample of slices "time"."""
    if type(batch) is TensorDict:  # The `names` setter takes ten times as long.
        batch._td_dim_names = [None, "time"] + [None] * (len(batch.shape) - 2)
        for member in batch._tensordict.values():
            if type(member) is not Tensor and is_tensor_collection(member):
                name_time(member)
    elif is_tensor_collection(batch):
        batch.names = [None, "time"] + [None] * (batch.ndim - 2)


def pinned(batch: Any) -> Any:
    if isinstance(batch, Tensor) or is_tensor_collection(batch):
        return batch.pin_memory()
    return torch.utils._pytree.tree_map_only(Tensor, Tensor.pin_memory, batch)


def _require_replaceable(batch: Any, key: Key, stale: Sequence[Key]) -> None:
    if find(batch, key) is not None and key not in stale:
        raise InputError(
            f"The rows have a field '{dotted(key)}', which this sampler or n_step would overwrite "
            "in each sample. Store that field under another name."
        )


def _per_step(value: Tensor, shape: torch.Size) -> Tensor:
    """Where each item is a trajectory, its steps share the item's value."""
    if value.ndim < len(shape):
        value = value.reshape(*value.shape, *(1,) * (len(shape) - value.ndim)).expand(shape)
    return value.clone(memory_format=torch.contiguous_format)


def _mark_slice_ends(batch: Any, ends: Tensor) -> None:
    if isinstance(batch, TensorDictBase) and child(batch, "next") is None:
        batch.set("next", {})
    following = child(batch, "next")
    for name in (TRUNCATED[1], DONE[1]):
        flags = child(following, name)
        if flags is None:
            if isinstance(following, TensorDictBase):
                following.set(name, _per_step(ends, following.batch_size))
        elif type(following) is TensorDict and flags.is_cpu and flags.shape == ends.shape:
            flags = flags.numpy()
            np.logical_or(flags, ends.numpy(), out=flags)
        elif isinstance(flags, Tensor | np.ndarray):
            rows = ends[..., 0]
            flags[rows.to(flags.device) if isinstance(flags, Tensor) else rows.numpy()] = True
            if isinstance(following, TensorDictBase):  # A lazy stack gave a copy.
                following.set(name, flags)
