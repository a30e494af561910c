"""Snapshots to and from saved folders."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.buffers.snapshots import Parts, Snapshot, describe_parts, locked, restore
from rbtool.data import values
from rbtool.data.disk.manifest import Manifest
from rbtool.data.disk.reader import SavedBuffer
from rbtool.data.disk.writer import FolderWriter
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, dotted
from rbtool.errors import InputError


@dataclass(frozen=True)
class SaveMark:
    """How far a storage had come at a commit, so that the next can add just the new rows."""

    commit: str
    revision: object
    appended: int


def dump_parts(parts: Parts, path: str | os.PathLike[str], **commit_options: Any) -> None:
    with FolderWriter(Path(path).expanduser()) as folder:
        commit_parts(parts, folder, **commit_options)


def commit_parts(
    parts: Parts,
    folder: FolderWriter,
    *,
    metadata: Metadata | None = None,
    buffer_options: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
) -> None:
    """Make the folder hold exactly these parts."""
    with locked(parts):
        described, arrays = _encode(describe_parts(parts), buffer_options)
        common: dict[str, Any] = {"metadata": metadata or Metadata(), "allow_pickle": allow_pickle}
        if "storage" not in parts:
            folder.commit([], buffer=described, arrays=arrays, **common)
            return
        storage, last = parts["storage"], folder.last_commit()
        new_rows = _rows_since(storage, last)
        manifest = folder.commit(
            storage.chunks(0 if new_rows is None else len(storage) - new_rows),
            onto=None if new_rows is None else last,
            keep_last=len(storage),
            episodic=storage.episodic,
            buffer=described,
            arrays=arrays,
            **common,
        )
        storage.save_mark = SaveMark(manifest.commit, storage.ring.revision, storage.ring.appended)


def append_parts(
    parts: Parts,
    folder: FolderWriter,
    onto: Manifest | None,
    *,
    metadata: Metadata,
    buffer_options: Mapping[str, Any],
) -> Manifest:
    """Add all the storage's rows to those in the folder, which then opens with no size limit.

    The parts' state is left out, since it covers only the rows at hand.
    """
    storage, described = parts["storage"], describe_parts(parts)
    for part in described.values():
        part["state"] = {name: value for name, value in part["state"].items() if name == "tree"}
    return folder.commit(
        storage.chunks(), onto=onto, metadata=metadata, buffer=_encode(described, buffer_options)[0]
    )


def open_saved(path: str | os.PathLike[str], allow_pickle: bool) -> SavedBuffer:
    saved = SavedBuffer(Path(path).expanduser(), allow_pickle=allow_pickle)
    pickled = next((column.key for column in saved.manifest.columns if column.pickled), None)
    if pickled is not None and not allow_pickle:
        raise InputError(
            f"'{dotted(pickled) or 'item'}' in {saved.path} holds pickled objects, and loading "
            "those can run any code. If you trust it, load it from Python with allow_pickle=True."
        )
    return saved


def saved_parts(saved: SavedBuffer) -> dict[str, dict[str, Any]]:
    """Each part's type, options and state, with its arrays mapped."""
    parts: dict[str, dict[str, Any]] = values.from_json(saved.manifest.buffer.get("parts", {}))
    for name, array in saved.arrays.items():
        role, _, entry = name.partition(".")
        parts[role]["state"][entry] = array
    return parts


def restore_saved(parts: Parts, saved: SavedBuffer, types: Iterable[type] = ()) -> None:
    snapshot = Snapshot(saved_parts(saved), saved.columns)
    if not (saved.columns if "storage" in parts else False) and not parts.keys() & snapshot.parts:
        raise InputError(f"{saved.path} holds no {next(iter(parts))}. Check the path.")
    with locked(parts):
        restore(parts, snapshot, types)
        storage = parts.get("storage")
        if storage is not None and storage.columns.borrowed:
            ring = storage.ring
            storage.save_mark = SaveMark(saved.manifest.commit, ring.revision, ring.appended)


def load_parts(
    parts: Parts, path: str | os.PathLike[str], *, types: Iterable[type], allow_pickle: bool
) -> None:
    restore_saved(parts, open_saved(path, allow_pickle), types)


def _rows_since(storage: Any, last: Manifest | None) -> int | None:
    """How many rows the folder's last commit lacks. None if all must be written anew."""
    mark, ring = storage.save_mark, storage.ring
    if not (mark and last and mark.commit == last.commit and mark.revision is ring.revision):
        return None
    new_rows: int = ring.appended - mark.appended
    dead_rows = last.live.stop + new_rows - len(storage)
    return new_rows if new_rows <= len(storage) and dead_rows <= len(storage) else None


def _encode(
    parts: dict[str, dict[str, Any]], buffer_options: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Split the parts' state into what goes in the manifest and what goes in files."""
    arrays = {}
    for role, part in parts.items():
        for name, value in list(part["state"].items()):
            if isinstance(value, np.ndarray) and value.ndim and not value.dtype.hasobject:
                arrays[f"{role}.{name}"] = part["state"].pop(name)
    try:
        return values.to_json({"options": dict(buffer_options or {}), "parts": parts}), arrays
    except values.NotPlainError as error:
        raise InputError(
            f"A part's state_dict holds {error}. Keep it to tensors, arrays and plain values."
        ) from error
