"""A training run's folder."""

import json
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rbtool.data.disk.array_file import FILE_NAME
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import (
    CONFIG_FILE,
    PARTIAL_SUFFIX,
    REPLACEMENT_FOLDER,
    REPLAY_FOLDER,
    RUN_FILE,
    link_into_place,
    partial_of,
    replace_file,
    require_inside,
    sync_folder,
)
from rbtool.data.locks import LOCK_FILE
from rbtool.errors import InputError
from rbtool.models.policy_file import POLICY_FILES
from rbtool.training.checkpoint import CHECKPOINT_FILE
from rbtool.training.curves import CURVES_FILE
from rbtool.training.loggers import METRICS_FILE, TENSORBOARD_FOLDER

Status: TypeAlias = Literal["running", "finished", "interrupted", "failed"]

FORMAT = "rbtool-run"
VERSION = 1
_FILES = (CHECKPOINT_FILE, *POLICY_FILES.values(), METRICS_FILE, CURVES_FILE, CONFIG_FILE, RUN_FILE)


def holds_run(folder: Path) -> bool:
    try:
        record = json.loads((folder / RUN_FILE).read_bytes())
        is_run, is_newer = record["format"] == FORMAT, record["version"] > VERSION
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return False
    if is_run and is_newer:
        raise InputError(
            f"{folder / RUN_FILE} has format version {record['version']}, and this rbtool reads up "
            f"to version {VERSION}. Upgrade rbtool."
        )
    return is_run


def is_unstarted(folder: Path) -> bool:
    """Whether a run ended before it had saved anything that it learned."""
    return not any((folder / name).exists() for name in (CHECKPOINT_FILE, POLICY_FILES["final"]))


def destination(run: Path) -> Path:
    """Where a run will be once it has finished."""
    return run.parent if run.name == REPLACEMENT_FOLDER and holds_run(run.parent) else run


def stopped_replacement(out: Path) -> Path | None:
    """The folder of a run that was to replace this one, if it can be resumed."""
    folder = out / REPLACEMENT_FOLDER
    return folder if (folder / CONFIG_FILE).exists() else None


class RunFolder:
    """A run that replaces an earlier policy works in a subfolder until it has finished.

    Args:
        resumed: The folder of the run to go on with, which may be such a subfolder.
    """

    def __init__(self, out: Path, facts: dict[str, Any], resumed: Path | None) -> None:
        self.out, self.facts, self._resuming = out, facts, resumed is not None
        self.working = resumed or (out if is_unstarted(out) else out / REPLACEMENT_FOLDER)
        self._require_own_folders()
        self.discard()
        if resumed == out and not stopped_replacement(out):
            _delete_replacement(out)
        _delete(self.working, _leftovers(self.working))
        self.working.mkdir(exist_ok=True)

    def _require_own_folders(self) -> None:
        """Through a link, this run would replace or delete what another wrote."""
        for folder in (self.out, self.out / REPLACEMENT_FOLDER):
            for name in (REPLACEMENT_FOLDER, REPLAY_FOLDER, TENSORBOARD_FOLDER):
                require_inside(folder, folder / name)
            for path in (folder / name for name in _FILES if (folder / name).is_dir()):
                raise InputError(f"{path} is a folder, where a run keeps a file. Move it away.")

    def record(self, status: Status, updates: int) -> None:
        record = {"format": FORMAT, "version": VERSION, "status": status, "updates": updates}
        replace_file(self.working / RUN_FILE, json.dumps(record | self.facts, indent=1).encode())

    def promote(self) -> None:
        """Let this run's files take the place of the earlier run's.

        They are linked, so this run stays whole until `out` is. Wherever it stops, resuming the
        subfolder does it again, or, once that has lost its config, `out` is complete.
        """
        out, working = self.out, self.working
        if working == out:
            return
        # With a policy and no checkpoint, `out` can be used meanwhile, and cannot be resumed.
        _delete_run(out, keep=(RUN_FILE, CONFIG_FILE, POLICY_FILES["final"]))
        own = [path for path in reversed(_own_files(working)) if path.exists()]
        _move_others(working, out, set(own))
        for path in own:
            link_into_place(path, out / path.relative_to(working))
        for folder in {out / path.parent.relative_to(working) for path in own}:
            sync_folder(folder)
        (working / CONFIG_FILE).unlink()
        with suppress(OSError):  # It waits for the next run here.
            _delete_replacement(out)

    def discard(self) -> None:
        """Delete what a new run wrote in the working folder, and nothing else."""
        if self._resuming:
            return
        if self.working == self.out:
            _delete_run(self.out)
        else:
            _delete_replacement(self.out)


def _own_files(folder: Path) -> list[Path]:
    """Each is ahead of those that it needs, so they are deleted in this order."""
    replay = folder / REPLAY_FOLDER
    return [
        *(folder / name for name in _FILES),
        replay / MANIFEST_FILE,
        *(path for path in replay.glob("*") if FILE_NAME.fullmatch(path.name)),
        *(folder / TENSORBOARD_FOLDER).glob("events.out.tfevents.*"),
    ]


def _leftovers(folder: Path) -> list[Path]:
    """Files that a kill has left half written."""
    replay = folder / REPLAY_FOLDER
    columns = (path for path in replay.glob(f"*{PARTIAL_SUFFIX}") if FILE_NAME.fullmatch(path.stem))
    return [
        *(partial_of(folder / name) for name in _FILES),
        partial_of(replay / MANIFEST_FILE),
        *columns,
        *(folder / TENSORBOARD_FOLDER).glob(f"events.out.tfevents.*{PARTIAL_SUFFIX}"),
    ]


def _delete(folder: Path, files: Iterable[Path]) -> None:
    for path in files:
        if os.path.lexists(path) and (path.parent == folder or not path.parent.is_symlink()):
            path.unlink()


def _delete_run(folder: Path, keep: Collection[str] = ()) -> None:
    files = [*_own_files(folder), *_leftovers(folder), folder / REPLAY_FOLDER / LOCK_FILE]
    _delete(folder, (path for path in files if path.name not in keep))
    for name in (REPLAY_FOLDER, TENSORBOARD_FOLDER):
        with suppress(OSError):
            (folder / name).rmdir()


def _delete_replacement(out: Path) -> None:
    """The config goes first, so that what a kill leaves is not taken for a run."""
    folder = out / REPLACEMENT_FOLDER
    if folder.is_dir() and not folder.is_symlink():
        _delete(folder, [folder / CONFIG_FILE])
        _delete_run(folder)
        with suppress(OSError):
            folder.rmdir()


def _move_others(source: Path, target: Path, own: Collection[Path]) -> None:
    """Move what a user's logger wrote, and make the folders for the run's own files."""
    for path in list(source.iterdir()):
        moved = target / path.name
        if path.is_dir() and not path.is_symlink():
            moved.mkdir(exist_ok=True)
            _move_others(path, moved, own)
            with suppress(OSError):
                path.rmdir()
        elif path not in own:
            path.replace(moved)
