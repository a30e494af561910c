"""Which rows of a TorchRL storage are valid, and in which order they were written."""

import math
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Key, Steps, dotted
from rbtool.errors import InputError
from rbtool.formats.common.columns import Layout, require_equal_lengths, row_bytes
from rbtool.formats.files import damaged, read_json_object
from rbtool.formats.torchrl.files import STORAGE_FILE, TENSORDICT_FILE, StoredTensors


class DumpedStorage:
    """A ring of slots. Each holds `width` steps: of as many environments, or of one trajectory."""

    def __init__(self, folder: Path, writer: dict[str, Any]) -> None:
        summary = read_json_object(folder / STORAGE_FILE)
        length, cursor = _count(folder, summary, "len"), _count(folder, writer, "cursor", 0)
        if not length:
            raise InputError(f"{folder} holds an empty TorchRL buffer. Dump one that has steps.")
        stored = _find_tensors(folder, summary)
        self.tensors, self.skipped = stored.tensors, stored.skipped
        shapes = {dotted(key): tensor.shape for key, tensor in self.tensors.items()}
        require_equal_lengths(folder, {name: shape[0] for name, shape in shapes.items()})

        batch = stored.batch or _shared_start(list(shapes.values()))
        written = _count(folder, writer, "write_count", length)
        dimensions = _count_dimensions(batch, length, cursor, written)
        self.side_by_side = dimensions > 1
        """Whether the storage itself says that a slot holds one step of each environment."""
        self.batch = stored.batch or batch[:dimensions]
        for name, shape in shapes.items():
            if shape[: len(self.batch)] != self.batch:
                cause = f"'{name}' has the shape {list(shape)}, in a storage of {list(self.batch)}"
                raise damaged(folder, cause)

        self.capacity, self.width = batch[0], math.prod(self.batch[1:])
        self.slots = length // max(1, math.prod(batch[1:dimensions]))
        if not self.width or max(self.slots, cursor) > self.capacity:
            cause = f"its length of {length:,} or its cursor is past its shape {list(self.batch)}"
            raise damaged(folder, cause)
        # A max-value writer replaces its lowest rows, wherever they are.
        is_full_ring = self.slots == self.capacity and "rank_key" not in writer
        self.oldest = cursor % self.capacity if is_full_ring else 0
        self.has_wrapped = is_full_ring and (self.oldest > 0 or written > length or not writer)

    def layout(self) -> Layout:
        dimensions = len(self.batch)
        return {key: (one.dtype, one.shape[dimensions:]) for key, one in self.tensors.items()}

    def blocks(self, keys: Collection[Key], stream: int | None = None) -> Iterator[Steps]:
        """Whole slots, oldest first, as flat steps. With `stream`, only that step of each slot."""
        layout = {key: field for key, field in self.layout().items() if key in keys}
        size = rows_per_chunk(row_bytes(layout) * (self.width if stream is None else 1))
        for first, last in [(self.oldest, self.slots), (0, self.oldest)]:
            for start in range(first, last, size):
                yield self.read(keys, slice(start, min(start + size, last)), stream)

    def read(self, keys: Collection[Key], slots: slice, stream: int | None = None) -> Steps:
        steps = {}
        for key in keys:
            shape = self.tensors[key].shape[len(self.batch) :]
            block = self.tensors[key].mapped().reshape(self.capacity, self.width, *shape)[slots]
            block = block if stream is None else block[:, stream : stream + 1]
            steps[key] = np.array(block, order="C").reshape(math.prod(block.shape[:2]), *shape)
        return steps


def _find_tensors(folder: Path, summary: dict[str, Any]) -> StoredTensors:
    stored = StoredTensors()
    if summary.get("is_pytree"):
        stored.add_pytree(folder, summary.get("metadata"))
    elif {"is_full", "shift"} <= read_json_object(folder / TENSORDICT_FILE).keys():
        raise other_checkpointer(folder, "flat or nested")
    else:
        stored.add_tensordict(folder)
    if not stored.tensors:
        raise InputError(
            f"{folder} holds no plain tensors. Dump a buffer whose storage is one TensorDict of "
            "tensors."
        )
    return stored


def other_checkpointer(path: Path, kind: str) -> InputError:
    return InputError(
        f"{path} was saved by TorchRL's {kind} checkpointer, whose layout rbtool does not read. "
        "Load it in TorchRL, and dump it from a tensor storage with TensorStorageCheckpointer."
    )


def _count(folder: Path, entries: dict[str, Any], name: str, default: int | None = None) -> int:
    count = entries.get(name, default)
    if not isinstance(count, int) or count < 0:
        raise damaged(folder, f"its '{name}' is {count!r}, not a count")
    return count


def _shared_start(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    shortest = min(shapes, key=len)
    while any(shape[: len(shortest)] != shortest for shape in shapes):
        shortest = shortest[:-1]
    return shortest


def _count_dimensions(batch: tuple[int, ...], length: int, cursor: int, written: int) -> int:
    """The storage's `ndim`, which is not saved. `length` counts cells and `cursor` counts slots."""
    for dimensions in range(2, len(batch) + 1):
        width = math.prod(batch[1:dimensions])
        is_filling = length == cursor * width and written <= length
        if width > 1 and (is_filling or length == batch[0] * width):
            return dimensions
    return 1
