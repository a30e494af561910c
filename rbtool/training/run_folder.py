"""A training run's folder."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, TypeAlias

from rbtool.agents.policy_file import POLICY_FILES
from rbtool.data.disk.logs import FILE_NAME
from rbtool.data.disk.manifest import MANIFEST_FILE
from rbtool.data.files import CONFIG_FILE, PARTIAL_SUFFIX, replace_file
from rbtool.data.links import require_inside
from rbtool.errors import InputError
from rbtool.training.checkpoint import CHECKPOINT_FILE
from rbtool.training.curves import CURVES_FILE
from rbtool.training.loggers import METRICS_FILE, TENSORBOARD_FOLDER

Status: TypeAlias = Literal["running", "finished", "interrupted", "failed"]

RUN_FILE = "run.json"
REPLAY_FOLDER = "replay"
REPLACEMENT_FOLDER = f"new{PARTIAL_SUFFIX}"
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
        self.working.mkdir(exist_ok=True)

    def _require_own_folders(self) -> None:
        """Through a link, this run would replace or delete what another wrote."""
        for folder in (self.out, self.working):
            for name in (REPLACEMENT_FOLDER, REPLAY_FOLDER, TENSORBOARD_FOLDER):
                require_inside(folder, folder / name)
            for path in (folder / name for name in _FILES if (folder / name).is_dir()):
                raise InputError(f"{path} is a folder, where a run keeps a file. Move it away.")

    def record(self, status: Status, updates: int) -> None:
        record = {"format": FORMAT, "version": VERSION, "status": status, "updates": updates}
        replace_file(self.working / RUN_FILE, json.dumps(record | self.facts, indent=1).encode())

    def promote(self) -> None:
        """Let this run's files take the place of the earlier run's."""
        if self.working != self.out:
            _delete_run(self.out, keep=RUN_FILE)
            _move_into(self.working, self.out)

    def discard(self) -> None:
        """Delete what a new run wrote in the working folder, and nothing else."""
        if not self._resuming:
            _delete_run(self.working)
            if self.working != self.out:
                with suppress(OSError):
                    self.working.rmdir()


def _own_files(folder: Path) -> Iterator[Path]:
    replay = folder / REPLAY_FOLDER
    yield replay / MANIFEST_FILE
    yield from (path for path in replay.glob("*") if FILE_NAME.fullmatch(path.name))
    yield from (folder / TENSORBOARD_FOLDER).glob("events.out.tfevents.*")


def _delete_run(folder: Path, keep: str | None = None) -> None:
    for path in [*(folder / name for name in _FILES if name != keep), *_own_files(folder)]:
        if not path.parent.is_symlink() or path.parent == folder:
            path.unlink(missing_ok=True)
    for name in (REPLAY_FOLDER, TENSORBOARD_FOLDER):
        with suppress(OSError):
            (folder / name).rmdir()


def _move_into(source: Path, target: Path) -> None:
    for path in sorted(source.iterdir(), key=lambda path: path.name == CHECKPOINT_FILE):
        if path.is_dir() and (target / path.name).is_dir():
            _move_into(path, target / path.name)
        else:
            path.replace(target / path.name)
    source.rmdir()
