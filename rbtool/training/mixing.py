"""Making one batch of the rows of several buffers."""

from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from rbtool.data.steps import MISSING
from rbtool.errors import InputError


def divide(batch_size: int, shares: Sequence[float], unit: int) -> list[int]:
    """Each buffer's rows in a batch: a multiple of `unit`, and at least one."""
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
    """One after another, with the tensors that all of them have."""
    if len(batches) == 1:
        return batches[0]
    columns = [dict(batch.items(True, True)) for batch in batches]
    if any(MISSING in fields for fields in columns):
        for batch, fields in zip(batches, columns, strict=True):
            none = torch.zeros(len(batch), 1, dtype=torch.bool, device=batch.device)
            fields.setdefault(MISSING, none)
    joined = {}
    for key, first in columns[0].items():
        parts = [fields.get(key) for fields in columns]
        if all(isinstance(one, Tensor) and one[0].numel() == first[0].numel() for one in parts):
            joined[key] = torch.cat([one.reshape(-1, *first.shape[1:]) for one in parts])  # type: ignore[union-attr]
    return TensorDict(joined, [sum(map(len, batches))], device=batches[0].device)
