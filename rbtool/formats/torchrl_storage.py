"""The storage in a TorchRL dump: where its tensors' bytes are, and which rows are valid."""

import math
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.dataset import rows_per_chunk
from rbtool.data.steps import Array, Key, Layout, Steps, dotted
from rbtool.data.values import named_dtype
from rbtool.errors import InputError
from rbtool.formats.chunks import row_bytes
from rbtool.formats.columns import equal_length
from rbtool.formats.files import damaged, read_json_object
from rbtool.wording import counted

STORAGE_FILE = "storage_metadata.json"
TENSORDICT_FILE = "meta.json"
DTYPES = frozenset(
    {"bool", "bfloat16", "complex64", "complex128", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)

_UNSAFE_IN_FILE_NAMES = re.compile(r'[\x00-\x20\x7f/<>:"|?*\\%]')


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
        equal_length(folder, {name: shape[0] for name, shape in shapes.items()})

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
        """Yield the slots as flat steps, oldest first. With `stream`, only that step of each."""
        layout = self.layout()
        step_bytes = sum(row_bytes(*layout[key]) for key in keys)
        size = rows_per_chunk(step_bytes * (self.width if stream is None else 1))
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


def _find_tensors(folder: Path, summary: dict[str, Any]) -> "_DumpedTensors":
    stored = _DumpedTensors()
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
    """Return the leading dimensions that all shapes have in common."""
    shortest = min(shapes, key=len)
    while any(shape[: len(shortest)] != shortest for shape in shapes):
        shortest = shortest[:-1]
    return shortest


def _count_dimensions(batch: tuple[int, ...], length: int, cursor: int, written: int) -> int:
    """Work out the storage's `ndim`, which is not saved, from its counters.

    `length` and `written` count cells, while `cursor` counts slots.
    """
    for dimensions in range(2, len(batch) + 1):
        width = math.prod(batch[1:dimensions])
        is_filling = length == cursor * width and written <= length
        if width > 1 and (is_filling or length == batch[0] * width):
            return dimensions
    return 1


def file_name(name: str) -> str:
    """Return a part of a key, percent-encoded as tensordict does it."""
    if name in ("", ".", ".."):
        return "%2E" * len(name) or "%"
    return _UNSAFE_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name)


@dataclass(frozen=True)
class _DumpedTensor:
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def mapped(self) -> Array:
        """Map the file anew, so that the pages of earlier reads do not add up in memory."""
        if not math.prod(self.shape):
            return np.zeros(self.shape, self.dtype)
        return np.memmap(self.path, self.dtype, "r", shape=self.shape)


@dataclass
class _DumpedTensors:
    batch: tuple[int, ...] | None = None
    """The dimensions that all tensors start with. A pytree does not record them."""
    tensors: dict[Key, _DumpedTensor] = field(default_factory=dict)
    skipped: list[Key] = field(default_factory=list)
    _folders: int = 0

    def add_tensordict(self, folder: Path, prefix: Key = ()) -> None:
        self._folders += 1
        limits.require_depth(folder, len(prefix))
        limits.require_field_count(folder, self._folders + len(self.tensors) + len(self.skipped))
        if (folder / "_tensordict" / TENSORDICT_FILE).is_file():  # A tensorclass.
            folder /= "_tensordict"
        entries = read_json_object(folder / TENSORDICT_FILE)
        if not isinstance(entries.get("shape"), list):  # A lazy stack, or Python objects.
            self.skipped.append(prefix)
            return
        if not prefix:
            self.batch = _shape(folder, "the storage", entries["shape"], 0)
        limits.require_field_count(folder, len(self.tensors) + len(entries))
        for name, entry in entries.items():
            if not isinstance(entry, dict):
                continue
            key = (*prefix, name)
            if "type" not in entry:
                self._add_tensor(key, _entry_path(folder, name, ".memmap"), entry)
            elif "NonTensor" in str(entry["type"]):
                self.skipped.append(key)
            else:
                self.add_tensordict(_entry_path(folder, name, ""), key)

    def add_pytree(self, folder: Path, entries: object) -> None:
        if not isinstance(entries, dict):
            raise damaged(folder / STORAGE_FILE, "it lists no tensors")
        limits.require_field_count(folder, len(entries))
        # An entry's dots may nest or be part of a name. Only the files tell which.
        files = {
            file.relative_to(folder).with_suffix(""): file for file in folder.rglob("*.memmap")
        }
        keys = {dotted(name.parts): name for name in files}
        for name, entry in entries.items():
            if name not in keys or not isinstance(entry, dict):
                raise damaged(folder, f"it has no file for '{name}'")
            limits.require_depth(folder, len(keys[name].parts))
            self._add_tensor(keys[name].parts, files[keys[name]], entry)

    def _add_tensor(self, key: Key, path: Path, entry: dict[str, Any]) -> None:
        dtype_name = str(entry.get("dtype")).removeprefix("torch.")
        if entry.get("is_nested") or dtype_name not in DTYPES:
            self.skipped.append(key)
            return
        dtype = named_dtype(dtype_name)
        shape = _shape(path.parent, dotted(key), entry.get("shape"), dtype.itemsize)
        needed = dtype.itemsize * math.prod(shape)
        if needed and (size := path.stat().st_size) < needed:
            rows = size // (needed // shape[0])
            raise damaged(
                path, f"'{dotted(key)}' has {counted(rows, 'row')} of the {shape[0]:,} declared"
            )
        self.tensors[key] = _DumpedTensor(path, dtype, shape)


def _shape(source: Path, name: str, declared: object, itemsize: int) -> tuple[int, ...]:
    if not isinstance(declared, list) or not declared:
        raise InputError(f"{source} declares no rows for '{name}'. Dump the buffer again.")
    limits.require_depth(source, len(declared))
    limits.require_size(source, name, declared, itemsize)
    return tuple(declared)


def _entry_path(folder: Path, name: str, suffix: str) -> Path:
    """Return an entry's path. Earlier versions did not encode names, so both forms are tried."""
    encoded = folder / (file_name(name) + suffix)
    if not encoded.exists() and name + suffix in os.listdir(folder):  # noqa: PTH208
        return folder / (name + suffix)
    return encoded
