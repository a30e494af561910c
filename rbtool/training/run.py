"""A training run's folder: its config, policies, metrics and checkpoint.

`Run` reads such a folder, and `RunWriter` writes one. A run that is to replace an earlier one
works in a subfolder until it has finished, so a failure costs nothing that was there. The functions
at the end delete and move a run's own files, and never anything else.
"""

import json
import logging
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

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
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError, JobError, one_line
from rbtool.interrupts import uninterrupted
from rbtool.models.policy import Policy
from rbtool.models.policy_file import POLICY_FILES, Which, load_policy, policy_metadata, save_policy
from rbtool.models.run_facts import RunFacts
from rbtool.training.checkpoint import CHECKPOINT_FILE, Checkpoint
from rbtool.training.loggers import (
    CURVES_FILE,
    METRICS_FILE,
    TENSORBOARD_FOLDER,
    WANDB_ID_FILE,
    CsvLogger,
    draw_curves,
    read_metrics,
)
from rbtool.wording import resuming

logger = logging.getLogger(__name__)

Status: TypeAlias = Literal["running", "finished", "interrupted", "failed"]

FORMAT = "rbtool-run"
VERSION = 1
SELECTION_FILE = "selection.json"
CANDIDATES_FOLDER = "candidates"
_FILES = (
    *(CHECKPOINT_FILE, *POLICY_FILES.values(), METRICS_FILE, CURVES_FILE, WANDB_ID_FILE),
    *(SELECTION_FILE, CONFIG_FILE, RUN_FILE),
)


@dataclass(frozen=True)
class Run:
    """What a run has saved. It also serves as its own path.

    Its policies and its checkpoint hold its facts. Reading its config takes OmegaConf, so that is
    done by `run_config` in `rbtool.config.earlier_runs`.
    """

    path: Path
    """The run's folder, or one policy file."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path.is_file() else self.path

    @property
    def replay(self) -> Path:
        """The saved buffer of the steps that the run has collected."""
        return self.folder / REPLAY_FOLDER

    @property
    def replacement(self) -> "Run":
        """Where a run that is to replace this one works until it has finished."""
        return Run(self.folder / REPLACEMENT_FOLDER)

    @property
    def destination(self) -> "Run":
        """Where this run will be once it has finished."""
        parent = Run(self.folder.parent)
        return parent if self.folder.name == REPLACEMENT_FOLDER and parent.exists() else self

    @property
    def selection_file(self) -> Path:
        """The record of how `agent=auto` chose."""
        return self.folder / SELECTION_FILE

    def candidate(self, name: str) -> "Run":
        """Return the run of one of the candidates of `agent=auto`."""
        return Run(self.folder / CANDIDATES_FOLDER / name)

    @property
    def candidates(self) -> list["Run"]:
        """The runs that `agent=auto` has begun in this one. A link leads to none of its own."""
        parent = self.folder / CANDIDATES_FOLDER
        if not self.selection_file.is_file() or parent.is_symlink():
            return []
        return [
            Run(one) for one in sorted(parent.glob("*")) if one.is_dir() and not one.is_symlink()
        ]

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / CHECKPOINT_FILE).is_file()

    @property
    def has_config(self) -> bool:
        return (self.folder / CONFIG_FILE).is_file()

    @property
    def has_learned(self) -> bool:
        """Whether the run got as far as saving a checkpoint or a policy."""
        names = CHECKPOINT_FILE, POLICY_FILES["final"]
        return any((self.folder / name).exists() for name in names)

    def exists(self) -> bool:
        """Return whether the folder holds a run. One in a newer format is refused."""
        file = self.folder / RUN_FILE
        try:
            record = json.loads(file.read_bytes())
            is_run, is_newer = record["format"] == FORMAT, record["version"] > VERSION
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return False
        if is_run and is_newer:
            raise InputError(
                f"{file} has format version {record['version']}, and this rbtool reads up to "
                f"version {VERSION}. Upgrade rbtool."
            )
        return bool(is_run)

    def has_policy(self, which: Which = "final") -> bool:
        return (self.folder / POLICY_FILES[which]).is_file()

    def policy(self, which: Which | None = None, *, trust: bool = False) -> Policy:
        return load_policy(self.path, which, trust=trust)

    def checkpoint(self) -> Checkpoint:
        if self.candidates:
            raise InputError(
                f"{self} chose among several agents, and has no checkpoint of its own. Name one of "
                f"them, such as {self.candidates[0]}."
            )
        return Checkpoint.load(self.path)

    def delete(self) -> None:
        """Delete the run's own files, and nothing else."""
        _delete_run(self.folder)

    def metrics(self) -> list[dict[str, str]]:
        """Return the logged rows. A cell is empty where its step has no such metric."""
        return read_metrics(self.folder / METRICS_FILE)


class BestEvaluation(NamedTuple):
    mean_return: float
    update: int


class RunWriter:
    """Saves a run as it trains. Making one clears what an earlier attempt left in the way.

    Args:
        out: Where the run is to end up.
        problem: The spaces, before any frame stack, and the environment.
        save_config: Writes the run's config into the folder that it is given.
        resumed: The run to go on with, which is `out` or its replacement.
    """

    def __init__(
        self,
        out: Run,
        facts: RunFacts,
        problem: Metadata,
        save_config: Callable[[Path], None],
        resumed: Run | None = None,
    ) -> None:
        self.out, self.facts, self.problem = out, facts, problem
        self.working = resumed or (out.replacement if out.has_learned else out)
        """Where the files are written for now."""
        self.status: Status = "running"
        self.best: BestEvaluation | None = None
        self.draws_curves = True
        self._save_config, self._is_resumed = save_config, resumed is not None
        self._checkpoint_step: int | None = None

        _require_own_folders(out.path)
        self.discard()
        if resumed == out and not out.replacement.has_config:
            _delete_replacement(out.path)
        _delete(self.working.path, _half_written_files(self.working.path))
        self.working.path.mkdir(parents=True, exist_ok=True)

    def resume(self, checkpoint: Checkpoint | None) -> None:
        """Go on from a checkpoint. With None, the run had saved no update and starts over."""
        if checkpoint is None:
            (self.working.path / POLICY_FILES["best"]).unlink(missing_ok=True)
            return
        self._checkpoint_step = checkpoint.step
        if self.working.has_policy("best"):
            saved = policy_metadata(self.working.path / POLICY_FILES["best"])
            self.best = BestEvaluation(saved["eval_return"], saved["updates"])

    def start(self, step: int, first_row: int) -> None:
        """Mark the run as running, and drop any metrics from the step `first_row` on."""
        with self.saving():
            self._record("running", step)
            if self._checkpoint_step is None:
                self._save_config(self.working.path)
            self._table = CsvLogger(self.working.path, first_row)

    def log(self, step: int, metrics: Mapping[str, float], policy: Policy) -> None:
        """Write a row of metrics, and keep the policy if it has the best return so far."""
        mean_return = metrics.get("eval_return", math.nan)
        is_best = self.best is None or mean_return >= self.best.mean_return
        with self.saving():
            if math.isfinite(mean_return) and is_best:
                self._save_policy(policy, "best", step, eval_return=mean_return)
                self.best = BestEvaluation(mean_return, step)
            self._table.log(step, metrics)

    def save(self, status: Status, step: int, policy: Policy, state: dict[str, Any] | None) -> None:
        """Write the final policy, and a checkpoint if there is a `state` to resume from."""
        folder = self.working.path
        with self.saving():
            if state is not None:
                Checkpoint(folder / CHECKPOINT_FILE, self.problem, self.facts, state).save()
                # The keys that a resumed run changed count only once they have made sound updates.
                if self._checkpoint_step not in (None, step):
                    self._save_config(folder)
                self._checkpoint_step = step
            self._save_policy(policy, "final", step, finished=status == "finished")
            self._record(status, step)
        self.status = status
        if status != "running":
            self._draw_curves()

    def mark_failed(self, step: int) -> None:
        """Record a failure, and leave the last checkpoint and policy as they are."""
        self._record("failed", step)
        self._draw_curves()

    def mark_interrupted(self) -> None:
        """Record an interrupt that came before there was a policy to save."""
        self._record("interrupted", 0)

    def discard(self) -> None:
        """Delete what a new run has written, and nothing else."""
        if self._is_resumed:
            return
        if self.working == self.out:
            _delete_run(self.out.path)
        else:
            _delete_replacement(self.out.path)

    def close(self) -> None:
        """Let a finished run take the place of the earlier one. Close its loggers first."""
        if self.status == "finished" and self.working != self.out:
            with uninterrupted(), self.saving():
                promote(self.working.path, self.out.path)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Turn a failure to write into an error that says what is left of the run."""
        try:
            yield
        except OSError as error:
            raise JobError(f"Saving failed: {one_line(error)}. {self.way_to_go_on()}") from error

    def way_to_go_on(self) -> str:
        if self._checkpoint_step is None:
            return f"The metrics so far are in {self.working}."
        return f"{resuming(self.working)} goes on from update {self._checkpoint_step:,}."

    def _record(self, status: Status, updates: int) -> None:
        record = {"format": FORMAT, "version": VERSION, "status": status, "updates": updates}
        content = json.dumps({**record, **self.facts}, indent=1)
        replace_file(self.working.path / RUN_FILE, content.encode())

    def _save_policy(self, policy: Policy, which: Which, step: int, **more: object) -> None:
        metadata = {**self.facts, "checkpoint": which, "updates": step, **more}
        save_policy(policy, self.working.path / POLICY_FILES[which], metadata)

    def _draw_curves(self) -> None:
        if not self.draws_curves:
            return
        returns = self.facts["data_return"]
        try:
            draw_curves(self.working.path, returns["mean"] if returns else None)
        except OSError as error:  # The run is saved, and is worth more than its picture.
            logger.warning(f"The curves were not drawn: {one_line(error)}.")


def _require_own_folders(out: Path) -> None:
    """Refuse links, through which this run would replace or delete what another wrote."""
    for folder in (out, out / REPLACEMENT_FOLDER):
        for name in (REPLACEMENT_FOLDER, REPLAY_FOLDER, TENSORBOARD_FOLDER):
            require_inside(folder, folder / name)
        if Run(folder).selection_file.is_file():
            candidates = folder / CANDIDATES_FOLDER
            for path in (candidates, *candidates.glob("*")):
                require_inside(folder, path)
        for path in (folder / name for name in _FILES):
            if path.is_dir():
                raise InputError(f"{path} is a folder, where a run keeps a file. Move it away.")


def promote(working: Path, out: Path) -> None:
    """Put a finished run's files in the place of the earlier run's.

    They are linked, so `working` stays whole until `out` is. If this is cut short, resuming
    `working` does it again. Once `working` has lost its config, `out` is complete.
    """
    # With a policy and no checkpoint, `out` can be used meanwhile, and cannot be resumed.
    _delete_run(out, keep=(RUN_FILE, CONFIG_FILE, POLICY_FILES["final"]))
    own = [path for path in reversed(_own_files(working)) if path.exists()]
    _move_others(working, out, set(own))
    for path in own:
        link_into_place(path, out / path.relative_to(working))
    for folder in {out / path.parent.relative_to(working) for path in own}:
        sync_folder(folder)
    (working / CONFIG_FILE).unlink()
    with suppress(OSError):  # The next run in this folder deletes what is left.
        _delete_replacement(out)


def _own_files(folder: Path) -> list[Path]:
    """List a run's files in the order to delete them, each ahead of those that it needs."""
    replay = folder / REPLAY_FOLDER
    return [
        *(path for run in Run(folder).candidates for path in _own_files(run.path)),
        *(folder / name for name in _FILES),
        replay / MANIFEST_FILE,
        *(path for path in replay.glob("*") if FILE_NAME.fullmatch(path.name)),
        *(folder / TENSORBOARD_FOLDER).glob("events.out.tfevents.*"),
    ]


def _half_written_files(folder: Path) -> list[Path]:
    """List the files that a killed run may have left behind."""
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
    for run in Run(folder).candidates:
        run.delete()
        with suppress(OSError):
            run.path.rmdir()
            run.path.parent.rmdir()
    files = [*_own_files(folder), *_half_written_files(folder), folder / REPLAY_FOLDER / LOCK_FILE]
    _delete(folder, (path for path in files if path.name not in keep))
    for name in (REPLAY_FOLDER, TENSORBOARD_FOLDER):
        with suppress(OSError):
            (folder / name).rmdir()


def _delete_replacement(out: Path) -> None:
    folder = out / REPLACEMENT_FOLDER
    if folder.is_dir() and not folder.is_symlink():
        # The config goes first, so that what a kill leaves is not taken for a run.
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
