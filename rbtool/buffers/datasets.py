"""Getting a dataset into a replay buffer."""

import logging

from rbtool.buffers.episode_ids import FINAL_IDS, marked
from rbtool.buffers.registry import storage_like
from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.saving import open_saved, saved_parts
from rbtool.buffers.snapshots import Snapshot, restore, warn_of_dropped_rows
from rbtool.buffers.storages.list import ListStorage
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.data.damage import blaming
from rbtool.data.dataset import Dataset
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.steps import count_rows

logger = logging.getLogger(__name__)


def to_buffer(dataset: Dataset, *, allow_pickle: bool = False) -> ReplayBuffer:
    """Return a new buffer that holds a dataset's rows, and samples them uniformly."""
    if isinstance(dataset, SavedBuffer):
        # Only the rows are wanted, so the parts that they were saved with do not matter.
        saved = open_saved(dataset.path, allow_pickle=allow_pickle)
        storage = saved_parts(saved).get("storage", {"state": {}})
        irregular = not storage["state"].get("regular", True)
        buffer = ReplayBuffer(storage=ListStorage() if irregular else storage_like(saved))
        with blaming(saved.path):
            restore(buffer.parts, Snapshot({"storage": storage}, saved.columns, saved.verify))
        buffer.metadata = saved.metadata
        return buffer
    buffer = ReplayBuffer(storage=LazyTensorStorage())
    fill_buffer(buffer, dataset)
    dataset.require_true_steps()
    for note in dataset.notes:
        logger.log(logging.INFO if note.severity == "info" else logging.WARNING, note.message)
    return buffer


def fill_buffer(buffer: ReplayBuffer, dataset: Dataset) -> None:
    """Add a dataset's rows to a buffer as TensorDicts, without a saved buffer's other state."""
    if isinstance(dataset, SavedBuffer):
        restore(buffer.parts, Snapshot({}, dataset.columns, dataset.verify))
    else:
        rows = 0
        for steps in dataset.chunks():
            if count_rows(steps):
                buffer.extend(marked(steps_to_tensordict(steps), FINAL_IDS))
                rows += count_rows(steps)
        warn_of_dropped_rows(buffer.storage, rows)
    buffer.storage.episodic &= dataset.episodic
    buffer.metadata = dataset.metadata
