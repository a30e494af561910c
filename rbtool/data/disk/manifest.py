"""The manifest: the one file that says what a saved buffer holds.

Replacing it is what commits a save. The `TypedDict`s give the types of its JSON.
"""

import json
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from typing_extensions import TypedDict

from rbtool.data.damage import (
    DECODING_ERRORS,
    EpisodeCounter,
    MalformedError,
    SavedCountOrZero,
    before_saving,
    cause_of,
    expect,
    expect_shallow,
)
from rbtool.data.disk.array_file import ArrayFile
from rbtool.data.disk.columns import NewerFormatError, SavedColumn
from rbtool.data.frames import Framing
from rbtool.data.metadata import Metadata
from rbtool.data.steps import Key, require_distinct
from rbtool.data.values import named_dtype
from rbtool.errors import InputError

MANIFEST_FILE = "manifest.json"
FORMAT = "rbtool-buffer"
VERSION = 1


class _ColumnEntry(TypedDict):
    key: list[str]
    encoding: str
    pickled: bool


class _PartEntry(TypedDict):
    type: str
    options: dict[str, Any]
    state: dict[str, Any]


class _BufferEntry(TypedDict, total=False):
    parts: dict[str, _PartEntry]


class _ManifestEntry(TypedDict):
    commit: str
    generation: SavedCountOrZero
    sequence: SavedCountOrZero
    live: list[SavedCountOrZero]
    columns: list[_ColumnEntry]
    episodic: bool
    next_episode_id: EpisodeCounter
    buffer: _BufferEntry
    arrays: dict[str, Any]


@dataclass(frozen=True)
class Manifest:
    """One commit of a saved buffer."""

    commit: str
    """A random id for this commit."""
    generation: int
    """The number of the set of files in use. Rewriting the rows starts a new one."""
    sequence: int
    """How many commits this generation has had."""
    live: range
    """The rows of the column files that the buffer holds. Earlier ones have left its ring."""
    columns: list[SavedColumn]
    episodic: bool
    next_episode_id: int
    metadata: Metadata
    buffer: dict[str, Any]
    """The buffer's parts, their options and their scalar state, which this layer only stores."""
    arrays: dict[str, ArrayFile]
    """The parts' named arrays, written whole at each commit."""

    @property
    def files(self) -> list[ArrayFile]:
        of_columns = (file for column in self.columns for file in column.files)
        return [*dict.fromkeys(of_columns), *self.arrays.values()]

    @property
    def layout(self) -> dict[Key, tuple[np.dtype[Any], tuple[int, ...]]]:
        return {column.key: (named_dtype(column.dtype), column.shape) for column in self.columns}

    @property
    def compression_level(self) -> int | None:
        return next((column.frames.level for column in self.columns if column.frames), None)

    def is_framed_as(self, framing: Framing) -> bool:
        """Return whether adding to these columns honours a framing, as any do the default one."""
        wanted = {key: framing.level for keys in framing.groups(self.layout) for key in keys}
        found = {column.key: column.frames.level for column in self.columns if column.frames}
        return framing == Framing() or wanted == found

    def encode(self) -> bytes:
        """Return the file's content, and refuse a manifest that would not open again."""
        content = {
            "format": FORMAT,
            "version": VERSION,
            "commit": self.commit,
            "generation": self.generation,
            "sequence": self.sequence,
            "live": [self.live.start, self.live.stop],
            "columns": [column.to_json() for column in self.columns],
            "episodic": self.episodic,
            "next_episode_id": self.next_episode_id,
            "metadata": self.metadata.to_json(),
            "buffer": self.buffer,
            "arrays": {name: asdict(file) for name, file in self.arrays.items()},
        }
        text = json.dumps({**content, "crc32": _checksum(content)}, indent=1)
        with before_saving("The buffer"):
            self.from_json(json.loads(text))
        return text.encode()

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> Self:
        if content.pop("crc32") != _checksum(content):
            raise MalformedError("it fails its checksum")
        expect_shallow(content)
        expect(content, _ManifestEntry, "")
        start, stop = content["live"]
        columns = [SavedColumn.from_json(entry) for entry in content["columns"]]
        row_counts = {(column.ends or column.data).rows for column in columns} or {0}
        if start > stop or row_counts != {stop}:
            raise MalformedError("its row counts disagree")
        manifest = cls(
            commit=content["commit"],
            generation=content["generation"],
            sequence=content["sequence"],
            live=range(start, stop),
            columns=columns,
            episodic=content["episodic"],
            next_episode_id=content["next_episode_id"],
            metadata=Metadata.from_json(content["metadata"]),
            buffer=content["buffer"],
            arrays={name: ArrayFile.from_json(entry) for name, entry in content["arrays"].items()},
        )
        manifest._require_distinct()
        return manifest

    def _require_distinct(self) -> None:
        """Refuse a file or a key that has two uses, since appending would ruin both."""
        own = [file for column in self.columns for file in (column.data, column.ends) if file]
        shared = {column.frames for column in self.columns if column.frames}
        files = [*own, *(file for frames in shared for file in frames.files), *self.arrays.values()]
        if len({saved.file for saved in files}) < len(files):
            raise MalformedError("it names a file twice")
        require_distinct([column.key for column in self.columns])


def read_manifest(folder: Path) -> Manifest:
    """Read a folder's last commit, and refuse one that is missing, damaged or too new."""
    path = folder / MANIFEST_FILE
    if not path.is_file():
        reason = f"it has no {MANIFEST_FILE}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a saved buffer: {reason}. Check the path.")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}, not {FORMAT!r}")
        if content["version"] > VERSION:
            raise NewerFormatError(
                f"{path} has format version {content['version']}, and this rbtool reads up to "
                f"version {VERSION}. Upgrade rbtool."
            )
        return Manifest.from_json(content)
    except NewerFormatError:
        raise
    except DECODING_ERRORS as error:
        raise InputError(
            f"{path} is damaged or is not rbtool's: {cause_of(error)}. Restore it from a copy."
        ) from error


def _checksum(content: dict[str, Any]) -> int:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return zlib.crc32(canonical.encode())
