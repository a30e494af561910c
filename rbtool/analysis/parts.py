"""What a saved buffer says of its storage, writer and sampler."""

from typing import Any

from rbtool.data.dataset import Dataset
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.statistics import spread

_PRIORITIES = "sampler.rows.priority"


def describe_parts(dataset: Dataset) -> dict[str, Any] | None:
    """Each part's `type` and `options`, and the spread of a sampler's `priorities`."""
    if not isinstance(dataset, SavedBuffer):
        return None
    parts = {
        role: {"type": part.get("type"), "options": part.get("options", {})}
        for role, part in dataset.manifest.buffer.get("parts", {}).items()
    }
    if _PRIORITIES in dataset.arrays and "sampler" in parts:
        parts["sampler"]["priorities"] = spread(dataset.arrays[_PRIORITIES][: len(dataset)])
    return parts or None
