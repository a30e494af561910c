"""Getting a dataset into a replay buffer."""

import logging
import os
import warnings

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.snapshots import Snapshot, restore
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.dataset import Dataset
from rbtool.data.disk.reader import SavedBuffer
from rbtool.data.steps import count_rows
from rbtool.formats.detection import open_dataset

logger = logging.getLogger(__name__)


def load_dataset(source: str | os.PathLike[str]) -> ReplayBuffer:
    """A saved buffer, or a file of any supported format, as a replay buffer."""
    dataset = open_dataset(source)
    if isinstance(dataset, SavedBuffer):
        return ReplayBuffer.load(dataset.path)
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    fill_buffer(buffer, dataset)
    for note in dataset.notes:
        logger.info(note.message)
    return buffer


def fill_buffer(buffer: ReplayBuffer, dataset: Dataset) -> None:
    """Give the buffer the dataset's rows as TensorDicts, and none of a save's other state."""
    if isinstance(dataset, SavedBuffer):
        restore(buffer.parts, Snapshot({}, dataset.columns))
    else:
        rows = 0
        for steps in dataset.chunks():
            if count_rows(steps):
                buffer.extend(steps_to_tensordict(steps))
                rows += count_rows(steps)
        if len(buffer) < rows:
            warnings.warn(
                f"The storage holds {len(buffer):,} of the {rows:,} rows in {dataset.path}.",
                stacklevel=2,
            )
    buffer.storage.episodic &= dataset.episodic
    buffer.metadata = dataset.metadata
