"""Putting what a sampler says about its rows into the sample."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.buffers.trees import CPU


def annotate(batch: Any, info: Mapping[Any, Any]) -> None:
    """Set each per-row value in a TensorDict. Other kinds of batch have no room for them."""
    if not isinstance(batch, TensorDict):
        return
    shape, device = batch.batch_size, batch.device
    for key, value in info.items():
        if type(value) is not Tensor:
            value = torch.as_tensor(value)
        if value.shape == shape and device is CPU and type(key) is str:
            batch._tensordict[key] = value  # `set` would check it all again.
            continue
        if value.ndim < len(shape):  # Each item is a trajectory, whose steps share the value.
            value = value.reshape(*value.shape, *(1,) * (len(shape) - value.ndim)).expand(shape)
        batch.set(key, value.clone(memory_format=torch.contiguous_format))
