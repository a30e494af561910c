"""Episode ends that a reader finds in the data itself, whatever the file's flags say."""

from typing import Protocol, runtime_checkable

import numpy as np

from rbtool.data.dataset import Dataset
from rbtool.data.steps import Array


@runtime_checkable
class InfersEnds(Protocol):
    inferred_ends: list[int]
    """Their rows, once the chunks have been read. A truncation there is the reader's own."""


def inferred_ends(dataset: Dataset) -> Array:
    return np.array(dataset.inferred_ends if isinstance(dataset, InfersEnds) else [], np.int64)
