"""Opening a saved buffer."""

import math
from collections.abc import Iterator
from pathlib import Path

from rbtool.data.dataset import Dataset, rows_per_chunk
from rbtool.data.disk.logs import MappedLog
from rbtool.data.disk.manifest import MANIFEST_FILE, Column, Manifest, read_manifest
from rbtool.data.disk.objects import ObjectColumn
from rbtool.data.frames.reading import FrameColumn
from rbtool.data.links import require_inside
from rbtool.data.steps import Array, Steps
from rbtool.errors import InputError


class SavedBuffer(Dataset):
    """One commit of a saved buffer, mapped read-only. Later commits do not disturb it."""

    format = "rbtool"

    def __init__(self, path: Path, *, allow_pickle: bool = False) -> None:
        self.manifest, self._logs = _map_last_commit(path)
        super().__init__(path, self.manifest.metadata)
        self._verified: set[str] = set()
        self.episodic = self.manifest.episodic
        self._frames = {
            c.frames: c.frames.open(self._logs) for c in self.manifest.columns if c.frames
        }
        self.columns = {
            column.key: self._live_rows(column, allow_pickle) for column in self.manifest.columns
        }
        self.arrays = {
            name: self._logs[log.file].array for name, log in self.manifest.arrays.items()
        }

    def __len__(self) -> int:
        return len(self.manifest.live)

    def chunks(self) -> Iterator[Steps]:
        columns = self.manifest.columns
        objects = sum(column.data.end for column in columns if column.ends)
        arrays = sum(
            dtype.itemsize * math.prod(shape) for dtype, shape in self.manifest.layout.values()
        )
        size = rows_per_chunk(arrays + objects // max(1, self.manifest.live.stop))
        for start in range(0, len(self), size):
            yield {key: column[start : start + size] for key, column in self.columns.items()}

    def damage(self) -> list[str]:
        found = {file: log.damage() for file, log in self._logs.items()}
        self._verified = {file for file, message in found.items() if message is None}
        return [message for message in found.values() if message]

    def verify(self, rows: bool = True) -> None:
        """Raise on damage. Copying damaged bytes would give them valid checksums of their own."""
        for log in self.manifest.logs if rows else self.manifest.arrays.values():
            if log.file not in self._verified:
                if message := self._logs[log.file].damage():
                    raise InputError(message)
                self._verified.add(log.file)

    def _live_rows(self, column: Column, allow_pickle: bool) -> Array | ObjectColumn | FrameColumn:
        live, data = self.manifest.live, self._logs[column.data.file].array
        if column.frames is not None:
            return FrameColumn(data[live.start : live.stop], self._frames[column.frames])
        if column.ends is None:
            return data[live.start : live.stop]
        path, ends = self.path / column.data.file, self._logs[column.ends.file].array
        return ObjectColumn(
            path, data, ends, live, pickled=column.pickled, allow_pickle=allow_pickle
        )


def _map_last_commit(folder: Path) -> tuple[Manifest, dict[str, MappedLog]]:
    require_inside(folder, folder / MANIFEST_FILE)
    manifest = read_manifest(folder)
    while True:
        try:
            return manifest, {log.file: MappedLog(folder, log) for log in manifest.logs}
        except FileNotFoundError as error:
            # A writer may have committed since, and deleted what the older commit needed.
            latest = read_manifest(folder)
            if latest.commit == manifest.commit:
                raise InputError(
                    f"{error.filename} is missing from the saved buffer. Restore it from a copy."
                ) from error
            manifest = latest
