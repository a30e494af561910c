"""A saved buffer's folder: `SavedBuffer` reads it, and `FolderWriter` commits to it.

A commit appends rows to the column files, syncs them, and then replaces the manifest. So a crash at
any point leaves the last commit whole, and readers need no lock.
"""

import math
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.disk.array_file import (
    FILE_NAME,
    ArrayFile,
    ArrayFileAppender,
    MappedArrayFile,
    settle,
)
from rbtool.data.disk.columns import (
    ColumnAppender,
    FrameFiles,
    NewerFormatError,
    ObjectColumn,
    SavedColumn,
    new_columns,
)
from rbtool.data.disk.manifest import MANIFEST_FILE, Manifest, read_manifest
from rbtool.data.episodes import id_after
from rbtool.data.files import (
    CONFIG_FILE,
    REPLACEMENT_FOLDER,
    link_or_copy,
    partial_of,
    replace_file,
    require_inside,
    sync_folder,
)
from rbtool.data.frames import FrameColumn, FrameStore, Framing
from rbtool.data.locks import LOCK_FILE, FolderLock
from rbtool.data.metadata import Metadata
from rbtool.data.steps import EPISODE_ID, Array, Steps, count_rows
from rbtool.data.values import dtype_name
from rbtool.errors import InputError

_CONFIG_HEADING = b"# rbtool collect "


class SavedBuffer(Dataset):
    """One commit of a saved buffer, mapped read-only. Later commits do not disturb it."""

    format = "rbtool"

    def __init__(self, path: Path, *, allow_pickle: bool = False) -> None:
        self._open(path, *_map_last_commit(path), allow_pickle)

    def __getstate__(self) -> tuple[Path, Manifest, bool]:
        """Let another process map the same commit, in place of copying its rows."""
        return self.path, self.manifest, self._allows_pickle

    def __setstate__(self, state: tuple[Path, Manifest, bool]) -> None:
        path, manifest, allow_pickle = state
        files = {one.file: MappedArrayFile(path, one) for one in manifest.files}
        self._open(path, manifest, files, allow_pickle)

    def _open(
        self, path: Path, manifest: Manifest, files: dict[str, MappedArrayFile], allow_pickle: bool
    ) -> None:
        self.manifest, self._files, self._allows_pickle = manifest, files, allow_pickle
        super().__init__(path, self.manifest.metadata)
        self._verified: set[str] = set()
        self.episodic = self.manifest.episodic
        columns = self.manifest.columns
        stores = {one.frames: one.frames.open(self._files) for one in columns if one.frames}
        self.columns = {one.key: self._live_rows(one, stores, allow_pickle) for one in columns}
        self.arrays = {
            name: self._files[saved.file].array for name, saved in self.manifest.arrays.items()
        }

    def __len__(self) -> int:
        return len(self.manifest.live)

    def chunks(self) -> Iterator[Steps]:
        manifest = self.manifest
        object_bytes = sum(column.data.end for column in manifest.columns if column.ends)
        row_bytes = sum(
            dtype.itemsize * math.prod(shape) for dtype, shape in manifest.layout.values()
        )
        size = rows_per_chunk(row_bytes + object_bytes // max(1, manifest.live.stop))
        for start in range(0, len(self), size):
            yield {key: column[start : start + size] for key, column in self.columns.items()}

    def damage(self) -> list[str]:
        self._verified, messages = set(), []
        for name, file in self._files.items():
            try:
                file.verify()
                self._verified.add(name)
            except InputError as error:
                messages.append(str(error))
        return messages

    def verify(self, rows: bool = True) -> None:
        """Raise an `InputError` if a file fails its checksum, and check no file twice.

        Call this before copying, which would give damaged bytes valid checksums of their own.

        Args:
            rows: Whether to check the columns too, or only the arrays of the buffer's parts.
        """
        for saved in self.manifest.files if rows else self.manifest.arrays.values():
            if saved.file not in self._verified:
                self._files[saved.file].verify()
                self._verified.add(saved.file)

    def _live_rows(
        self, column: SavedColumn, stores: Mapping[FrameFiles, FrameStore], allow_pickle: bool
    ) -> Array | ObjectColumn | FrameColumn:
        live, data = self.manifest.live, self._files[column.data.file]
        if column.ends is not None:
            ends = self._files[column.ends.file].array
            return ObjectColumn(data, ends, live, pickled=column.pickled, allow_pickle=allow_pickle)
        rows = data.array[live.start : live.stop]
        return rows if column.frames is None else FrameColumn(rows, stores[column.frames])


class FolderWriter(FolderLock):
    """The one writer of a saved buffer, from entering the context to leaving it."""

    replaces_dataset = False
    """Set this if the next commit has other data, which the folder's config does not describe."""
    _last_taken_generation = 0

    def holds_config(self) -> bool:
        """Return whether the folder has the config that `collect` leaves beside its data."""
        path = self.folder / CONFIG_FILE
        return path.is_file() and path.read_bytes().startswith(_CONFIG_HEADING)

    def holds_save(self) -> bool:
        """Return whether the folder has a save of rbtool's, even a damaged one."""
        has_manifest = (self.folder / MANIFEST_FILE).exists()
        return has_manifest and (self.last_commit() is not None or bool(self._data_files()))

    def last_commit(self) -> Manifest | None:
        """Return the manifest, or None if there is no save or a damaged one to be replaced."""
        if not (self.folder / MANIFEST_FILE).exists():
            return None
        try:
            return read_manifest(self.folder)
        except NewerFormatError:
            raise
        except InputError:
            if self._data_files():
                return None
            raise InputError(
                f"{self.folder / MANIFEST_FILE} is not rbtool's, and saving would replace it. "
                "Use another folder."
            ) from None

    def can_add_to(self, manifest: Manifest) -> bool:
        """Return whether a commit's files are all there, and are shared with no other save."""
        for saved in manifest.files:
            try:
                status = (self.folder / saved.file).lstat()
            except FileNotFoundError:
                return False
            if status.st_size < saved.end or status.st_nlink > 1 or stat.S_ISLNK(status.st_mode):
                return False
        return True

    def commit(
        self,
        chunks: Iterable[Steps],
        *,
        metadata: Metadata,
        onto: Manifest | None = None,
        keep_last: int | None = None,
        episodic: bool = True,
        next_episode_id: int = 0,
        buffer: Mapping[str, Any] | None = None,
        arrays: Mapping[str, Array] | None = None,
        allow_pickle: bool = False,
        framing: Framing | None = None,
    ) -> Manifest:
        """Save rows and a buffer's state, and return the new manifest.

        Args:
            onto: The folder's last commit, to add to its rows. None starts a new generation.
            keep_last: How many of the newest rows are live afterwards. By default none is dropped.
            framing: How a new generation keeps frames. By default large ones are stored once.
        """
        last = self.last_commit()
        generation = onto.generation if onto else self._unused_generation(last)
        sequence = onto.sequence + 1 if onto else 1
        live = onto.live if onto else range(0)
        columns = onto.columns if onto else []
        next_episode_id = max(next_episode_id, onto.next_episode_id if onto else 0)
        try:
            appender = None
            for steps in chunks:
                appender = appender or ColumnAppender(
                    self.folder,
                    columns or new_columns(generation, steps, framing or Framing()),
                    create=not columns,
                    allow_pickle=allow_pickle,
                )
                appender.append(steps)
                live = range(live.start, live.stop + count_rows(steps))
                next_episode_id = max(next_episode_id, id_after(steps.get(EPISODE_ID)))
            columns = appender.sync() if appender else columns
            manifest = Manifest(
                commit=uuid.uuid4().hex,
                generation=generation,
                sequence=sequence,
                live=live if keep_last is None else range(live.stop - keep_last, live.stop),
                columns=columns,
                episodic=episodic,
                next_episode_id=next_episode_id,
                metadata=metadata,
                buffer=dict(buffer or {}),
                arrays={
                    name: self._write_array(f"g{generation}-s{sequence}-{number}.npy", array)
                    for number, (name, array) in enumerate((arrays or {}).items())
                },
            )
            self._publish(manifest)
        except BaseException:
            # The manifest may or may not have been replaced, so the disk must say.
            with suppress(OSError, InputError):
                self._tidy(self.last_commit(), first_generation=generation)
            raise
        self._tidy(manifest)
        return manifest

    def replacement(self) -> "FolderWriter":
        """Return a writer for new data, in a subfolder. This save stays whole until `promote`."""
        folder = self.folder / REPLACEMENT_FOLDER
        if folder.is_symlink():
            raise InputError(f"{folder} is a link, and rbtool needs that name. Remove it.")
        writer = FolderWriter(folder)
        writer.replaces_dataset = True
        # A generation that is unused here lets its files come here under the names that they have.
        writer._last_taken_generation = self._unused_generation(self.last_commit()) - 1
        return writer

    def promote(self, replacement: "FolderWriter") -> None:
        """Make the replacement's last commit and config this folder's, and delete the subfolder.

        The files are linked, so the replacement stays whole until this folder is.
        """
        source, manifest = replacement.folder, read_manifest(replacement.folder)
        self.replaces_dataset = True
        try:
            for saved in manifest.files:
                link_or_copy(source / saved.file, self.folder / saved.file)
            self._publish(manifest)
            replace_file(self.folder / CONFIG_FILE, (source / CONFIG_FILE).read_bytes())
        finally:
            with suppress(OSError, InputError):
                self._tidy(self.last_commit(), first_generation=manifest.generation)
        self._tidy(manifest)
        with suppress(OSError):  # What fails waits for the next replacement.
            for name in (CONFIG_FILE, MANIFEST_FILE):
                (source / name).unlink()
                partial_of(source / name).unlink(missing_ok=True)
            replacement._tidy(None)
            (source / LOCK_FILE).unlink()  # This folder's lock covers the subfolder.
            source.rmdir()

    def _publish(self, manifest: Manifest) -> None:
        """Write the manifest, after moving away any config that describes the old data."""
        encoded = manifest.encode()
        config = self.folder / CONFIG_FILE
        aside = None
        if self.replaces_dataset and self.holds_config():
            aside = config.replace(partial_of(config))
        try:
            sync_folder(self.folder)
            replace_file(self.folder / MANIFEST_FILE, encoded)
            self.replaces_dataset = False
        finally:
            with suppress(OSError):
                # A failure may have come before or after the manifest was replaced.
                if aside and (self.folder / MANIFEST_FILE).read_bytes() == encoded:
                    aside.unlink()
                elif aside:
                    aside.replace(config)

    def _write_array(self, file: str, array: Array) -> ArrayFile:
        saved = ArrayFile(file, dtype_name(array.dtype), array.shape[1:])
        appender = ArrayFileAppender(self.folder, saved, create=True)
        appender.append(array)
        appender.sync()
        return appender.saved

    def _tidy(self, manifest: Manifest | None, first_generation: int = 0) -> None:
        """Bring the files in line with the manifest. What fails waits for the next commit.

        Files that it does not name are deleted, unless they are older than `first_generation`.
        """
        with suppress(OSError):
            committed = {saved.file: saved for saved in manifest.files} if manifest else {}
            for path, generation in self._data_files().items():
                with suppress(OSError):
                    if path.name in committed:
                        settle(self.folder, committed[path.name])
                    elif generation >= first_generation:
                        path.unlink()

    def _data_files(self) -> dict[Path, int]:
        """Return the files that rbtool wrote, each with its generation."""
        matches = {path: FILE_NAME.fullmatch(path.name) for path in self.folder.iterdir()}
        return {path: int(match[1]) for path, match in matches.items() if match}

    def _unused_generation(self, last: Manifest | None) -> int:
        used = [last.generation if last else 0, *self._data_files().values()]
        return max(self._last_taken_generation, *used) + 1


def _map_last_commit(folder: Path) -> tuple[Manifest, dict[str, MappedArrayFile]]:
    require_inside(folder, folder / MANIFEST_FILE)
    manifest = read_manifest(folder)
    while True:
        try:
            return manifest, {one.file: MappedArrayFile(folder, one) for one in manifest.files}
        except FileNotFoundError as error:
            # A writer may have committed since, and deleted what the older commit needed.
            latest = read_manifest(folder)
            if latest.commit == manifest.commit:
                raise InputError(
                    f"{error.filename} is missing from the saved buffer. Restore it from a copy."
                ) from error
            manifest = latest
