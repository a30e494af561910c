"""Where `convert` writes: in which format, and so that nothing is half written or lost."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from rbtool.analysis.summary import Summary, infer_action_space, infer_observation_space
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.files import PARTIAL_SUFFIX, exchange, sync_file, sync_folder
from rbtool.data.frames import DEFAULT_LEVEL, Framing, require_zstd
from rbtool.data.locks import LOCK_FILE, FolderLock
from rbtool.data.steps import ACTION, EPISODE_ID, OBSERVATION, dotted
from rbtool.errors import InputError, nearest
from rbtool.formats.writing import Export, Write
from rbtool.interrupts import uninterrupted
from rbtool.jobs.converting.rows import Arranged
from rbtool.jobs.outputs import require_unused

# The module in rbtool.formats that has write_<format>.
_WRITERS = {
    "minari": "minari.writing",
    "d4rl": "d4rl.writing",
    "d3rlpy": "d3rlpy.writing",
    "torchrl": "torchrl.writing",
    "parquet": "parquet_writing",
}
FORMATS = ("rbtool", *_WRITERS)
_FOLDERS = ("rbtool", "minari", "torchrl")
_UNWRITTEN_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".npz", ".pkl", ".pt")
_SET_ASIDE = "replaced"
"""In the scratch folder: the old target, between the two renames that replace it."""


def choose_format(target: Path, asked: str | None) -> str:
    suffix = target.suffix.lower()
    if asked is not None:
        if asked not in FORMATS:
            raise InputError(f"rbtool does not write '{asked}'. {nearest(asked, FORMATS)}")
        return asked
    if suffix in (".h5", ".hdf5"):
        raise InputError(f"{target} could be either of two formats. Pass --to d4rl or --to d3rlpy.")
    if suffix in _UNWRITTEN_SUFFIXES:
        raise InputError(
            f"rbtool writes no {suffix} files. Choose --to from: {', '.join(FORMATS)}."
        )
    return "parquet" if suffix in (".parquet", ".pq") else "rbtool"


class Target:
    """`write` does the work that may fail, and `publish` then puts it in place."""

    def __init__(self, path: Path, format: str, overwrite: bool, compress: bool) -> None:
        # Replacing a link would leave what it leads to as it was.
        self.path = path.resolve() if path.is_symlink() and format != "rbtool" else path
        self.format, self._overwrite = format, overwrite
        self._compress = compress
        if compress:
            if format != "rbtool":
                raise InputError(f"--compress is for rbtool's own format, not {format}. Remove it.")
            require_zstd("--compress")
        self._written: Path | None = None
        self._require_free()
        whole = path.absolute()
        self.scratch = whole.parent / f".{whole.name}.rbtool{PARTIAL_SUFFIX}"
        """On the target's disk. Its name is fixed, so a killed run's is cleared."""

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Keep other conversions from the target, with an empty `scratch`."""
        if self.scratch.is_symlink():
            raise InputError(
                f"{self.scratch} is a link, and rbtool needs that name for scratch. Remove it."
            )
        self._require_writable_parent()
        with FolderLock(self.scratch):
            self._clear_scratch()
            try:
                self._require_free()  # Again, since another may have finished meanwhile.
                yield
            finally:
                self._clear_scratch()
        with suppress(OSError):
            self.scratch.rmdir()

    def write(self, data: Arranged, summary: Summary, allow_pickle: bool) -> list[str]:
        """Gives what the format could not hold. `summary` describes the fields."""
        if self.format == "rbtool":
            level = data.compression_level or self._compress * DEFAULT_LEVEL
            with FolderWriter(self.path) as folder:
                self._require_unused(folder)
                folder.replaces_dataset = True
                folder.commit(
                    data.chunks(),
                    metadata=data.metadata,
                    buffer={"from_command": True},
                    episodic=data.episodic,
                    framing=Framing(True, level) if level else Framing(),
                    allow_pickle=allow_pickle,
                )
            return []
        self._written = self.scratch / "target" / self.path.name
        self._written.parent.mkdir()
        module = import_module(f"rbtool.formats.{_WRITERS[self.format]}")
        write: Write = getattr(module, f"write_{self.format}")
        losses = write(self._export(data, summary), self._written)
        files = _files(self._written).values()
        for file in files:
            sync_file(file)
        for parent in {file.parent for file in files}:
            sync_folder(parent)
        if self.path.is_dir() and (
            others := _files(self.path).keys() - _files(self._written).keys()
        ):
            raise InputError(
                f"{self.path} holds {min(others)}, which is no part of this {self.format} data, so "
                "it is left as it is, even with --overwrite. Use another name."
            )
        return losses

    def publish(self) -> None:
        if self._written is None:
            return
        if self.path.exists():
            shutil.copymode(self.path, self._written)
        with uninterrupted():
            if not self.path.is_dir():
                self._written.replace(self.path)
            elif not exchange(self._written, self.path):
                self.path.rename(self.scratch / _SET_ASIDE)
                self._written.replace(self.path)
        sync_folder(self.path.parent)

    def _clear_scratch(self) -> None:
        """A target that was set aside, and then not replaced, goes back first."""
        aside, new = self.scratch / _SET_ASIDE, self.scratch / "target" / self.path.name
        if aside.is_dir() and new.exists() and not self.path.exists():
            aside.rename(self.path)
        for entry in self.scratch.iterdir():
            if entry.is_symlink():
                entry.unlink()
            elif entry.name != LOCK_FILE:
                shutil.rmtree(entry, ignore_errors=True)

    def _require_writable_parent(self) -> None:
        """Otherwise the refusal would name `scratch`, which the user has never heard of."""
        parent = self.scratch.parent
        if parent.is_dir() and not os.access(parent, os.W_OK):
            try:
                tempfile.TemporaryFile(dir=parent).close()  # `access` does not say why.
            except OSError as error:
                raise InputError(
                    f"Cannot write {self.path} in {parent}: {error.strerror}. Use another folder."
                ) from error

    def _require_free(self) -> None:
        path, format = self.path, self.format
        if not path.exists():
            return
        if path.is_dir() != (format in _FOLDERS):
            kind, needed = ("folder", "file") if path.is_dir() else ("file", "folder")
            raise InputError(
                f"{path} is a {kind}, and {format} data is a {needed}. Use another name."
            )
        if format == "rbtool":
            self._require_unused(FolderWriter(path))
        elif Path.cwd().is_relative_to(path.resolve()):
            raise InputError(f"{format} data would replace the working folder. Name one inside it.")
        elif not self._overwrite and (path.is_file() or any(path.iterdir())):
            raise InputError(f"{path} already exists. Use another name, or pass --overwrite.")

    def _require_unused(self, folder: FolderWriter) -> None:
        require_unused(
            self.path,
            is_own=folder.holds_save(),
            may_replace=self._overwrite,
            what="buffer",
            fix="--overwrite",
        )

    def _export(self, data: Arranged, summary: Summary) -> Export:
        for root in (OBSERVATION, ACTION):
            if not summary.fields_under(root):
                raise InputError(
                    f"{self.format} data needs '{dotted(root)}', and there is none. Name it with "
                    f"--rename FIELD={dotted(root)}."
                )
        if EPISODE_ID not in data.layout or not data.episodic:
            raise InputError(
                f"The rows form no episodes, which {self.format} data needs. Use --to rbtool."
            )
        observations, actions = data.metadata.observation_space, data.metadata.action_space
        summary = replace(summary, metadata=data.metadata)
        return Export(
            data,
            self.path.name,
            data.layout,
            data.lengths,
            infer_observation_space(summary) if observations is None else observations,
            infer_action_space(summary) if actions is None else actions,
        )


def _files(path: Path) -> dict[Path, Path]:
    found = path.rglob("*") if path.is_dir() else [path]
    return {
        file.relative_to(path): file for file in found if not file.is_dir() or file.is_symlink()
    }
