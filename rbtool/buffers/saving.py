"""A saved buffer: a snapshot of its parts in a folder.

`data.disk` owns the files and makes each commit crash-safe. This file decides what goes in them:
the rows as columns, each part's arrays beside those, and the rest under the manifest's "buffer".
Its sections cover saving, opening, an ensemble's folder, and what a save may say.
"""

import os
import re
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NotRequired, TypeAlias

import numpy as np
from pydantic import InstanceOf
from typing_extensions import TypedDict

from rbtool.buffers.snapshots import Parts, Snapshot, describe_parts, locked, restore
from rbtool.data import values
from rbtool.data.damage import (
    EpisodeCounter,
    MalformedError,
    SavedCount,
    SavedCountOrZero,
    before_saving,
    blaming,
    decoding,
    expect,
    refuse,
)
from rbtool.data.disk.array_file import FILE_NAME
from rbtool.data.disk.manifest import MANIFEST_FILE, Manifest, read_manifest
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.files import PARTIAL_SUFFIX, require_inside, sync_folder
from rbtool.data.limits import MOST_FIELDS, MOST_ROWS
from rbtool.data.locks import LOCK_FILE
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Array, dotted
from rbtool.errors import InputError
from rbtool.options import Finite, Fraction, Range, as_path

_MEMBERS_FOLDER = re.compile(r"members-[0-9a-f]{16}")
_MOST_STEPS = 100_000


def dump_parts(
    parts: Parts,
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    metadata: Metadata | None = None,
    notes: Mapping[str, Any] | None = None,
    **commit_options: Any,
) -> None:
    """Save a buffer's parts to a folder, as `dumps` does. Other options go to `commit_parts`."""
    with FolderWriter(as_path("path", path)) as folder:
        notes = {**(notes or {}), **prepare_dump(parts, folder, metadata, overwrite)}
        commit_parts(parts, folder, metadata=metadata, notes=notes, **commit_options)


def prepare_dump(
    parts: Parts, folder: FolderWriter, metadata: Metadata | None, overwrite: bool
) -> dict[str, Any]:
    """Refuse to replace a command's data unasked, and return the notes that the save must keep."""
    _require_replaceable(parts, folder)
    last = folder.last_commit()
    if last is None or not last.metadata.provenance:
        return {}
    # Release 0.1.0 did not record this, but only its `dumps` wrote "code".
    if not last.buffer.get("from_command", "code" not in last.buffer):
        return {}
    # A buffer that was loaded from this save has taken over its provenance.
    theirs, ours = (one.to_json()["provenance"] for one in (last.metadata, metadata or Metadata()))
    if ours[: len(theirs)] == theirs:
        return {"from_command": True}
    if not overwrite:
        raise InputError(
            f"{folder.folder} holds data that an rbtool command saved, and this buffer was not "
            "loaded from that data. Use another folder, or pass overwrite=True to replace it."
        )
    folder.replaces_dataset = True
    return {}


def _require_replaceable(parts: Parts, folder: FolderWriter) -> None:
    """Refuse a save that would delete a part, as a sampler's would in a whole buffer's folder."""
    last = folder.last_commit()
    if last is None:
        return
    saved = [*last.buffer.get("parts", ()), *(["storage"] if last.columns else [])]
    if lost := [role for role in saved if role not in (*parts, "transform")]:
        held = "an ensemble" if lost[0] == "ensemble" else f"a {lost[0]}"
        raise InputError(
            f"{folder.folder} also holds {held}, which this save would delete. "
            "Save the whole buffer there, or use another folder."
        )


def commit_parts(
    parts: Parts,
    folder: FolderWriter,
    *,
    metadata: Metadata | None = None,
    buffer_options: Mapping[str, Any] | None = None,
    notes: Mapping[str, Any] | None = None,
    allow_pickle: bool = False,
    stream_onto: Manifest | None = None,
    streaming: bool = False,
) -> Manifest:
    """Make the folder hold exactly these parts.

    Args:
        notes: Further JSON for the manifest's "buffer".
        streaming: Keep the rows of the commit `stream_onto` too, ahead of the storage's. The parts'
            state is then left out, since it covers only the rows at hand.
    """
    with locked(parts):
        described = describe_parts(parts)
        if streaming:
            for part in described.values():
                part["state"] = {k: v for k, v in part["state"].items() if k in ("tree", "regular")}
        storage = parts.get("storage")
        with before_saving("The buffer"):
            _expect_rows_state(described, 0 if storage is None else len(storage))
        buffer, arrays = encode_parts(described, buffer_options)
        state: dict[str, Any] = {
            "metadata": metadata or Metadata(),
            "buffer": buffer | dict(notes or {}),
            "arrays": arrays,
        }
        if storage is None:
            return folder.commit([], **state)
        onto, new_rows = (stream_onto, len(storage)) if streaming else _rows_since(storage, folder)
        manifest = folder.commit(
            storage.chunks(len(storage) - new_rows),
            onto=onto,
            keep_last=None if streaming else len(storage),
            episodic=storage.episodic and (onto is None or onto.episodic),
            next_episode_id=storage.ring.next_episode_id,
            allow_pickle=allow_pickle,
            framing=storage.framing,
            **state,
        )
        if not streaming:
            _mark_saved(storage, manifest)
        return manifest


@dataclass(frozen=True)
class SaveMark:
    """How far a storage had come at a commit, so that the next can add just the new rows."""

    commit: str
    revision: int
    appended: int


def _rows_since(storage: Any, folder: FolderWriter) -> tuple[Manifest | None, int]:
    """Return the commit that can be added to, if any, and how many rows must be written."""
    mark, ring, last = storage.save_mark, storage.ring, folder.last_commit()
    if mark and last and (mark.commit, mark.revision) == (last.commit, ring.revision):
        new_rows = ring.appended - mark.appended
        dead_rows = last.live.stop + new_rows - len(storage)
        is_worthwhile = max(new_rows, dead_rows) <= len(storage)
        if is_worthwhile and last.is_framed_as(storage.framing) and folder.can_add_to(last):
            return last, new_rows
    return None, len(storage)


def _mark_saved(storage: Any, manifest: Manifest) -> None:
    if storage.sees_all_changes:
        storage.save_mark = SaveMark(manifest.commit, storage.ring.revision, storage.ring.appended)


def encode_parts(
    parts: dict[str, dict[str, Any]], buffer_options: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Array]]:
    """Split the parts' state into what goes in the manifest and what goes in files."""
    arrays = {}
    for role, part in parts.items():
        part["options"] = _plain(part["options"])
        for name, value in list(part["state"].items()):
            if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind not in "OU":
                arrays[f"{role}.{name}"] = part["state"].pop(name)
    options = _plain(buffer_options or {})
    notes = {"options": options, "parts": parts}
    with before_saving("The buffer"):
        expect(notes, _SavedNotes, "buffer")
        expect(options, _SavedOptions, "buffer.options")
        for role, part in parts.items():
            expect_part_options(role, part["options"])
    try:
        return values.to_json(notes), arrays
    except values.NotPlainError as error:
        raise InputError(
            f"A part's state_dict holds {error}. Keep it to tensors, arrays and plain values."
        ) from error


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with Python's numbers in place of NumPy's."""
    return {k: v.item() if isinstance(v, np.generic) else v for k, v in options.items()}


# Opening a save


def open_saved(path: str | os.PathLike[str], allow_pickle: bool) -> SavedBuffer:
    """Map a saved folder, and refuse pickled objects in it unless they are allowed."""
    saved = SavedBuffer(as_path("path", path), allow_pickle=allow_pickle)
    pickled = next((column.key for column in saved.manifest.columns if column.pickled), None)
    if pickled is not None and not allow_pickle:
        raise InputError(
            f"'{dotted(pickled) or 'item'}' in {saved.path} holds pickled objects, and loading "
            "those can run any code. If you trust it, load it from Python with allow_pickle=True."
        )
    return saved


def restore_saved(parts: Parts, saved: SavedBuffer, types: Iterable[type] = ()) -> None:
    """Replace the parts' state with a save's, which must hold the first of them."""
    require_role(saved, next(iter(parts)))
    snapshot = Snapshot(saved_parts(saved), saved.columns, saved.verify)
    saved.verify(rows=False)
    with locked(parts), blaming(saved.path):
        restore(parts, snapshot, types)
        if (storage := parts.get("storage")) is not None:
            ring = storage.ring
            ring.next_episode_id = max(ring.next_episode_id, saved.manifest.next_episode_id)
            if storage.columns.borrowed:
                _mark_saved(storage, saved.manifest)


def require_role(saved: SavedBuffer, role: str) -> None:
    roles = saved.manifest.buffer.get("parts", {})
    if role not in roles and not (role == "storage" and saved.columns):
        advice = (
            "Open it with ReplayBufferEnsemble.load" if "ensemble" in roles else "Check the path"
        )
        raise InputError(f"{saved.path} holds no {role}. {advice}.")


def saved_parts(saved: SavedBuffer) -> dict[str, dict[str, Any]]:
    """Return each saved part's type, options and state, with its arrays mapped from their files."""
    parts: dict[str, dict[str, Any]] = saved_notes(saved).get("parts", {})
    with blaming(saved.path):
        for name, array in saved.arrays.items():
            role, _, entry = name.partition(".")
            if role not in parts:
                raise MalformedError(f"the array {name!r} belongs to no part")
            parts[role]["state"][entry] = array
        _expect_rows_state(parts, len(saved))
    return parts


def saved_options(saved: SavedBuffer) -> dict[str, Any]:
    """Return the arguments that a save gives its buffer's constructor."""
    options: dict[str, Any] = saved_notes(saved).get("options", {})
    for name in options:
        if name not in _SavedOptions.__annotations__:
            raise InputError(
                f"{saved.path} sets the option {name!r}, which this rbtool takes from no save. "
                "Upgrade rbtool, or build a buffer and call its loads."
            )
    with blaming(saved.path):
        expect(options, _SavedOptions, "buffer.options")
    return options


def saved_notes(saved: SavedBuffer) -> dict[str, Any]:
    """Return a checked copy of all that the manifest says about the buffer."""
    with blaming(saved.path):
        with decoding("the buffer's state"):
            notes: dict[str, Any] = values.from_json(saved.manifest.buffer)
        expect(notes, _SavedNotes, "buffer")
    return notes


def warn_of_missing_code(saved: SavedBuffer, given: Mapping[str, Any], where: str = "") -> None:
    """Warn of each function or environment that the buffer had, and `given` lacks."""
    for option, names in saved_notes(saved).get("code", {}).items():
        if option not in given:
            warnings.warn(
                f"{saved.path} was saved with a {option} ({', '.join(names)}), which is code and "
                f"so not in the save. Pass {option}=...{where}, or {option}=None to go without.",
                stacklevel=3,
            )


# An ensemble's folder


def dump_ensemble(
    path: str | os.PathLike[str],
    members: Sequence[Any],
    parts: Parts,
    options: Mapping[str, Any],
    code: Mapping[str, Any],
    allow_pickle: bool,
) -> None:
    """Save the members in a new subfolder, and commit them all with a manifest that names it."""
    with FolderWriter(as_path("path", path)) as folder:
        _require_replaceable(parts, folder)
        subfolder = folder.folder / f"members-{uuid.uuid4().hex[:16]}"
        try:
            for position, member in enumerate(members):
                member.dumps(subfolder / str(position), allow_pickle=allow_pickle)
            sync_folder(subfolder)
            notes = {"members": {"folder": subfolder.name, "count": len(members)}, "code": code}
            commit_parts(parts, folder, buffer_options=options, notes=notes)
        finally:
            with suppress(OSError, InputError):  # The next save removes what is left.
                _remove_uncommitted(folder)


def open_ensemble(
    path: str | os.PathLike[str], allow_pickle: bool
) -> tuple[SavedBuffer, list[SavedBuffer]]:
    """Return the latest commit of an ensemble, and the saves of its members."""
    while True:
        saved = open_saved(path, allow_pickle=False)
        if "ensemble" not in (parts := saved_parts(saved)):
            raise InputError(f"{saved.path} holds a single buffer. Open it with ReplayBuffer.load.")
        root, members = as_path("path", path), saved_notes(saved).get("members", {})
        with blaming(root):
            expect_part_options("ensemble", parts["ensemble"]["options"])
        if not _MEMBERS_FOLDER.fullmatch(str(members.get("folder"))):
            raise InputError(f"{root} names no folder of members. Restore it from a copy.")
        try:
            folders = (root / members["folder"] / str(n) for n in range(members["count"]))
            return saved, [
                open_saved(require_inside(root, folder), allow_pickle) for folder in folders
            ]
        except (InputError, FileNotFoundError):
            # A writer may have committed since, and deleted these members.
            if read_manifest(root).commit == saved.manifest.commit:
                raise


def _remove_uncommitted(folder: FolderWriter) -> None:
    """Delete the subfolders of earlier saves, and of those that failed."""
    last = folder.last_commit()
    members = last and last.buffer.get("members")
    committed = members.get("folder") if isinstance(members, dict) else None
    for path in _real_folders(folder.folder):
        if _MEMBERS_FOLDER.fullmatch(path.name) and path.name != committed:
            _delete_members(path)


def _delete_members(subfolder: Path) -> None:
    """Delete rbtool's own files. Anything else stays, and so do the folders that hold it."""
    own = (MANIFEST_FILE, MANIFEST_FILE + PARTIAL_SUFFIX, LOCK_FILE)
    for member in _real_folders(subfolder):
        for path in member.iterdir() if member.name.isdecimal() else ():
            if path.name in own or FILE_NAME.fullmatch(path.name):
                with suppress(OSError):
                    path.unlink()
        with suppress(OSError):
            member.rmdir()
    with suppress(OSError):
        subfolder.rmdir()


def _real_folders(parent: Path) -> list[Path]:
    return [path for path in parent.iterdir() if path.is_dir() and not path.is_symlink()]


# What a save may say. It is checked when written too, so that every save opens again.

_PartOption: TypeAlias = (
    Annotated[int, Range(0, 2**64)] | InstanceOf[float] | bool | str | Sequence[str] | None
)


class _SavedPart(TypedDict):
    type: str
    options: dict[str, Any]
    state: dict[str, Any]
    bases: NotRequired[Sequence[str]]


class _SavedMembers(TypedDict):
    folder: str
    count: SavedCount


class _SavedNotes(TypedDict, total=False):
    options: dict[str, Any]
    parts: dict[str, _SavedPart]
    code: dict[str, Sequence[str]]
    members: _SavedMembers
    num_shards: Annotated[int, Range(1, MOST_FIELDS)]


class _SavedOptions(TypedDict, total=False):
    """The constructors take more options, such as a cluster's address. No file may set those."""

    batch_size: Annotated[int, Range(1, MOST_ROWS)] | None
    priority_key: Any
    n_step: Annotated[int, Range(1, _MOST_STEPS)] | None
    gamma: Any
    frame_stack: Annotated[int, Range(1, _MOST_STEPS)] | None
    hindsight_share: Fraction


class _SavedEnsembleOptions(TypedDict):
    p: Sequence[Finite] | None
    num_buffer_sampled: Annotated[int, Range(1, 10**6)] | None
    sample_from_all: bool | int


class _SavedStorageState(TypedDict, total=False):
    max_size: SavedCountOrZero | None
    appended: SavedCountOrZero
    id_offset: SavedCountOrZero
    episodic: bool
    needs_ids: bool
    regular: bool
    next_episode_id: EpisodeCounter
    write_ids: np.ndarray


def expect_part_options(role: str, options: Mapping[str, Any]) -> None:
    annotation = _SavedEnsembleOptions if role == "ensemble" else dict[str, _PartOption]
    expect(options, annotation, f"{role}.options")


def _expect_rows_state(parts: Mapping[str, Any], count: int) -> None:
    """Raise `MalformedError` unless the parts' state agrees with the number of saved rows."""
    if "storage" not in parts and not count:  # A writer or a sampler was saved alone.
        return
    state = parts.get("storage", {}).get("state", {})
    expect(state, _SavedStorageState, "storage")
    for name in ("max_size", "appended"):
        if state.get(name) is not None and state[name] < count:
            refuse(f"storage.{name}", state[name], f"a whole number from {count:,} on")
    ids = state.get("write_ids")
    if ids is not None and (ids.dtype, ids.shape) != ("int64", (count,)):
        refuse("storage.write_ids", ids, f"int64 [{count}]")
    for role, part in parts.items():
        for name, value in part["state"].items():
            has_rows = isinstance(value, np.ndarray) and value.ndim and len(value) >= count
            if str(name).startswith("rows.") and not has_rows:
                refuse(f"{role}.{name}", value, f"a value for each of {count:,} rows")
