"""An ensemble's folder: its members in a subfolder that one manifest names, and so commits."""

import os
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.saved_patterns import expect_part_options
from rbtool.buffers.saving import (
    commit_parts,
    open_saved,
    require_replaceable,
    saved_notes,
    saved_parts,
)
from rbtool.buffers.snapshots import Parts
from rbtool.data.damage import blaming
from rbtool.data.disk.array_file import FILE_NAME
from rbtool.data.disk.manifest import MANIFEST_FILE, read_manifest
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.files import PARTIAL_SUFFIX, require_inside, sync_folder
from rbtool.data.locks import LOCK_FILE
from rbtool.errors import InputError

_SUBFOLDER = re.compile(r"members-[0-9a-f]{16}")


def dump_ensemble(
    path: str | os.PathLike[str],
    members: Sequence[ReplayBuffer],
    parts: Parts,
    options: Mapping[str, Any],
    code: Mapping[str, Any],
    allow_pickle: bool,
) -> None:
    with FolderWriter(Path(path).expanduser()) as folder:
        require_replaceable(parts, folder)
        subfolder = folder.folder / f"members-{uuid.uuid4().hex[:16]}"
        try:
            for position, member in enumerate(members):
                member.dumps(subfolder / str(position), allow_pickle=allow_pickle)
            sync_folder(subfolder)
            notes = {"members": {"folder": subfolder.name, "count": len(members)}, "code": code}
            commit_parts(parts, folder, buffer_options=options, notes=notes)
        finally:
            with suppress(OSError, InputError):  # What fails waits for the next save.
                _remove_uncommitted(folder)


def open_ensemble(
    path: str | os.PathLike[str], allow_pickle: bool
) -> tuple[SavedBuffer, list[SavedBuffer]]:
    """One commit of the ensemble, and its members."""
    while True:
        saved = open_saved(path, allow_pickle=False)
        if "ensemble" not in (parts := saved_parts(saved)):
            raise InputError(f"{saved.path} holds a single buffer. Open it with ReplayBuffer.load.")
        root, members = Path(path).expanduser(), saved_notes(saved).get("members", {})
        with blaming(root):
            expect_part_options("ensemble", parts["ensemble"]["options"])
        if not _SUBFOLDER.fullmatch(str(members.get("folder"))):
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
    last = folder.last_commit()
    members = last and last.buffer.get("members")
    committed = members.get("folder") if isinstance(members, dict) else None
    for path in _real_folders(folder.folder):
        if _SUBFOLDER.fullmatch(path.name) and path.name != committed:
            _delete_members(path)


def _delete_members(subfolder: Path) -> None:
    """Whatever else someone has put there stays, and so do the folders that hold it."""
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
