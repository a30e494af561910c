"""An ensemble's folder: its members in a subfolder that one manifest names, and so commits."""

import os
import re
import shutil
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.saving import commit_parts, open_saved, require_replaceable, saved_parts
from rbtool.buffers.snapshots import Parts
from rbtool.data.disk.manifest import read_manifest
from rbtool.data.disk.reader import SavedBuffer
from rbtool.data.disk.writer import FolderWriter
from rbtool.data.files import sync_folder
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
        if "ensemble" not in saved_parts(saved):
            raise InputError(f"{saved.path} holds a single buffer. Open it with ReplayBuffer.load.")
        root, members = Path(path).expanduser(), saved.manifest.buffer.get("members", {})
        if not _SUBFOLDER.fullmatch(str(members.get("folder"))):
            raise InputError(f"{root} names no folder of members. Restore it from a copy.")
        try:
            folders = (root / members["folder"] / str(n) for n in range(members["count"]))
            return saved, [open_saved(folder, allow_pickle) for folder in folders]
        except (InputError, FileNotFoundError):
            # A writer may have committed since, and deleted these members.
            if read_manifest(root).commit == saved.manifest.commit:
                raise


def _remove_uncommitted(folder: FolderWriter) -> None:
    last = folder.last_commit()
    committed = last and last.buffer.get("members", {}).get("folder")
    for path in folder.folder.iterdir():
        if _SUBFOLDER.fullmatch(path.name) and path.name != committed:
            shutil.rmtree(path, ignore_errors=True)
