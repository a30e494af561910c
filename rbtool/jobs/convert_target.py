"""Where `convert` writes: in which format, and so that nothing is ever half written or lost."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rbtool.data.dataset import Dataset
from rbtool.data.disk.saved_buffer import FolderWriter
from rbtool.data.files import PARTIAL_SUFFIX, exchange, sync_file, sync_folder
from rbtool.data.frames import DEFAULT_LEVEL, Framing, require_zstd
from rbtool.data.locks import LOCK_FILE, FolderLock
from rbtool.errors import InputError, nearest
from rbtool.formats.catalog import FORMATS, writable_formats
from rbtool.formats.export import Export
from rbtool.interrupts import uninterrupted
from rbtool.jobs.outputs import require_unused

OWN_FORMAT = "rbtool"
_UNWRITTEN_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".npz", ".pkl", ".pt")
_SET_ASIDE = "replaced"
"""The old target's name in the scratch folder, between the two renames that replace it."""


class ConvertTarget:
    """A file or folder to create. Writing may fail, and only `publish` then puts it in place."""

    def __init__(self, path: Path, asked: str | None, *, overwrite: bool, compress: bool) -> None:
        format = _choose_format(path, asked)
        # Replacing a link would leave what it leads to as it was.
        self.path = path.resolve() if path.is_symlink() and format != OWN_FORMAT else path
        self.format, self._overwrite = format, overwrite
        self._compress = compress
        if compress:
            if format != OWN_FORMAT:
                raise InputError(f"--compress is for rbtool's own format, not {format}. Remove it.")
            require_zstd("--compress")
        self._written: Path | None = None
        self._require_free()
        whole = path.absolute()
        self.scratch = whole.parent / f".{whole.name}.rbtool{PARTIAL_SUFFIX}"
        """A folder on the target's disk. Its fixed name lets a run clear a killed run's."""

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Lock the target against other conversions, and provide an empty `scratch`."""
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

    def write_buffer(self, data: Dataset, compression_level: int, allow_pickle: bool) -> None:
        """Save the steps in rbtool's format, which commits them whole and needs no `publish`."""
        level = compression_level or self._compress * DEFAULT_LEVEL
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

    def write_foreign(self, export: Export) -> list[str]:
        """Write the steps into `scratch`, and return what the format could not hold."""
        self._written = self.scratch / "target" / self.path.name
        self._written.parent.mkdir()
        losses = FORMATS[self.format].write(export, self._written)
        files = _files(self._written)
        for file in files.values():
            sync_file(file)
        for parent in {file.parent for file in files.values()}:
            sync_folder(parent)
        if self.path.is_dir() and (others := _files(self.path).keys() - files.keys()):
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
        """Empty `scratch`, after putting back a target that was set aside and never replaced."""
        aside, new = self.scratch / _SET_ASIDE, self.scratch / "target" / self.path.name
        if aside.is_dir() and new.exists() and not self.path.exists():
            aside.rename(self.path)
        for entry in self.scratch.iterdir():
            if entry.is_symlink():
                entry.unlink()
            elif entry.name != LOCK_FILE:
                shutil.rmtree(entry, ignore_errors=True)

    def _require_writable_parent(self) -> None:
        """Refuse by the target's name, since the user has never heard of `scratch`."""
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
        if path.is_dir() != (format == OWN_FORMAT or FORMATS[format].writes_folder):
            kind, needed = ("folder", "file") if path.is_dir() else ("file", "folder")
            raise InputError(
                f"{path} is a {kind}, and {format} data is a {needed}. Use another name."
            )
        if format == OWN_FORMAT:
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


def _choose_format(target: Path, asked: str | None) -> str:
    """Return the format that was asked for, or else the one that the target's suffix implies."""
    choices, suffix = [OWN_FORMAT, *writable_formats()], target.suffix.lower()
    if asked is not None:
        if asked not in choices:
            raise InputError(f"rbtool does not write '{asked}'. {nearest(asked, choices)}")
        return asked
    implied = [name for name in writable_formats() if suffix in FORMATS[name].suffixes]
    if len(implied) > 1:
        options = " or ".join(f"--to {name}" for name in implied)
        raise InputError(f"{target} could be in more than one format. Pass {options}.")
    if not implied and suffix in _UNWRITTEN_SUFFIXES:
        raise InputError(
            f"rbtool writes no {suffix} files. Choose --to from: {', '.join(choices)}."
        )
    return implied[0] if implied else OWN_FORMAT


def _files(path: Path) -> dict[Path, Path]:
    """Return the files and links at or under a path, keyed by their paths relative to it."""
    found = path.rglob("*") if path.is_dir() else [path]
    return {
        file.relative_to(path): file for file in found if not file.is_dir() or file.is_symlink()
    }
