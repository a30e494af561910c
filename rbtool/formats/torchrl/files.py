"""The files of a TorchRL storage: which tensors it has, and where their bytes are."""

import math
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array, Key, dotted
from rbtool.data.values import named_dtype
from rbtool.errors import InputError
from rbtool.formats.files import damaged, read_json_object
from rbtool.wording import counted

BUFFER_FILE = "buffer_metadata.json"
STORAGE_FILE = "storage_metadata.json"
WRITER_FILE = "writer/metadata.json"
TENSORDICT_FILE = "meta.json"
METADATA_KEY = "rbtool"
"""Where the buffer's file holds spaces and provenance. TorchRL ignores it."""
DTYPES = frozenset(
    {"bool", "bfloat16", "complex64", "complex128", "float16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)

_UNSAFE_IN_FILE_NAMES = re.compile(r'[\x00-\x20\x7f/<>:"|?*\\%]')


def file_name(name: str) -> str:
    """Part of a key, percent-encoded as tensordict does it."""
    if name in ("", ".", ".."):
        return "%2E" * len(name) or "%"
    return _UNSAFE_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def mapped(self) -> Array:
        """Map it anew for each read, so that the pages that were read do not add up."""
        if not math.prod(self.shape):
            return np.zeros(self.shape, self.dtype)
        return np.memmap(self.path, self.dtype, "r", shape=self.shape)


@dataclass
class StoredTensors:
    batch: tuple[int, ...] | None = None
    """The dimensions that all tensors start with. A pytree does not record them."""
    tensors: dict[Key, StoredTensor] = field(default_factory=dict)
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
        self.tensors[key] = StoredTensor(path, dtype, shape)


def _shape(source: Path, name: str, declared: object, itemsize: int) -> tuple[int, ...]:
    if not isinstance(declared, list) or not declared:
        raise InputError(f"{source} declares no rows for '{name}'. Dump the buffer again.")
    limits.require_depth(source, len(declared))
    limits.require_size(source, name, declared, itemsize)
    return tuple(declared)


def _entry_path(folder: Path, name: str, suffix: str) -> Path:
    """Earlier versions did not encode names. One of those counts if it is in this very folder."""
    encoded = folder / (file_name(name) + suffix)
    if not encoded.exists() and name + suffix in os.listdir(folder):  # noqa: PTH208
        return folder / (name + suffix)
    return encoded
