"""Keeping a saved folder up to date with a buffer that a collector is filling."""

import copy
import time
from collections.abc import Callable
from typing import Any

from rbtool.buffers.replay_buffer import ReplayBuffer
from rbtool.buffers.rows import layout_of
from rbtool.buffers.saving import commit_parts, saved_parts
from rbtool.buffers.snapshots import type_name
from rbtool.buffers.trees import steps_to_tensordict
from rbtool.collectors.collector import limit_batch_seconds
from rbtool.data.disk.manifest import MANIFEST_FILE, Manifest
from rbtool.data.disk.saved_buffer import FolderWriter, SavedBuffer
from rbtool.data.files import REPLACEMENT_FOLDER
from rbtool.data.limits import require_disk
from rbtool.distributed.buffer import RemoteReplayBuffer
from rbtool.errors import InputError, JobError, describe_failure, one_line
from rbtool.interrupts import uninterrupted

_MOST_UNSAVED_BYTES = 32 << 20
_NOTES = {"from_command": True}


class Recording:
    """With no `max_size`, each commit moves the buffer's rows to the folder, so memory is flat.

    Args:
        earlier: The save to add to. With None, the first commit replaces any that is there.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        folder: FolderWriter,
        earlier: SavedBuffer | None,
        commit_seconds: float,
        on_first_commit: Callable[[], None],
    ) -> None:
        self._local, self.folder = buffer, folder
        self.frames = 0
        """How many of the collector's steps have been committed."""
        self._commit_seconds, self._on_first_commit = commit_seconds, on_first_commit
        self._onto = None if earlier is None else earlier.manifest
        # State such as priorities covers every row, so keeping it takes the rows as well.
        needs_rows = self._onto and (
            self._onto.arrays
            or not folder.can_add_to(self._onto)
            or not self._onto.is_framed_as(buffer.storage.framing)
        )
        self._streams = buffer.storage.max_size is None and not needs_rows
        if earlier is not None:
            _require_continuable(buffer, earlier)
            if self._streams:
                self.buffer.metadata = copy.deepcopy(earlier.metadata)
                buffer.storage.ring.next_episode_id = earlier.manifest.next_episode_id
            else:
                earlier.verify()
                self.buffer.loads(earlier.path)

    @property
    def buffer(self) -> ReplayBuffer | RemoteReplayBuffer:
        """The one that the collector fills."""
        return self._local

    def run(self, collector: Any, check: Callable[[], None], on_batch: Callable[[], None]) -> bool:
        """Collect to the end and save the steps, even after a failure. True if interrupted.

        `check` runs after each batch. If it raises an error, nothing more is saved.
        """
        # So that a slow environment still moves the progress bar, and is saved in time.
        limit_batch_seconds(collector, min(max(self._commit_seconds / 2, 0.05), 0.5))
        batches, committed_at = iter(collector), time.monotonic()
        try:
            while self._advance(batches, collector):
                check()
                if not self.frames:
                    self._require_room(collector)
                waited = time.monotonic() - committed_at
                if waited >= self._commit_seconds or self._unsaved_bytes() >= _MOST_UNSAVED_BYTES:
                    self._commit(collector)
                    committed_at = time.monotonic()
                on_batch()
            self._commit(collector)
        except KeyboardInterrupt:
            self._commit(collector)
            if not self.frames:
                raise
            return True
        return False

    def _advance(self, batches: Any, collector: Any) -> bool:
        try:
            return next(batches, False) is not False
        except (Exception, SystemExit) as error:
            self._commit(collector)
            if isinstance(error, InputError) and not self.frames:
                raise
            raise JobError(f"{describe_failure(error)} {self._what_is_kept()}") from error

    def _commit(self, collector: Any) -> None:
        if collector.frames == self.frames:
            return
        with uninterrupted():
            try:
                self._onto = self._save()
                first, self.frames = not self.frames, collector.frames
                if first:
                    self._on_first_commit()
            except OSError as error:
                raise JobError(
                    f"Saving failed: {one_line(error)}. {self._what_is_kept()}"
                ) from error

    def _save(self) -> Manifest:
        local = self._local
        if self._streams and self._onto and local.storage.holds_items:
            self._stop_streaming_if_shapes_differ()
        manifest = commit_parts(
            _saved_parts(local),
            self.folder,
            metadata=self.buffer.metadata,
            buffer_options=local.options(),
            notes=_NOTES,
            streaming=self._streams,
            stream_onto=self._onto,
        )
        if self._streams:
            local.storage.empty()
        return manifest

    def _stop_streaming_if_shapes_differ(self) -> None:
        """A saved column has one shape, so the earlier rows must be written again with these."""
        buffer, saved = self._local, SavedBuffer(self.folder.folder)
        new, old = layout_of(next(buffer.storage.chunks())), layout_of(saved.columns)
        if new.keys() == old.keys() and new != old:
            items = buffer.storage[:]
            buffer.storage.loads(saved.path)
            buffer.writer.extend(items)
            self._streams = False

    def _unsaved_bytes(self) -> int:
        return len(self.buffer) * self.buffer.storage.row_bytes() if self._streams else 0

    def _require_room(self, collector: Any) -> None:
        if collector.total_episodes is not None:  # Nobody knows how many rows those make.
            return
        rows = min(collector.total_frames, self.buffer.storage.max_size or collector.total_frames)
        require_disk(
            self.folder.folder,
            rows * self.buffer.storage.row_bytes(),
            "Lower collector.total_frames, set storage.max_size, or use an out with more room.",
        )

    def _what_is_kept(self) -> str:
        folder = self.folder.folder
        kept = "No steps were saved."
        if self.frames:
            kept = f"This run's first {self.frames:,} steps are saved in {folder}."
        if folder.name == REPLACEMENT_FOLDER and (folder.parent / MANIFEST_FILE).exists():
            kept += f" The earlier buffer in {folder.parent} is unchanged."
        return kept


class RemoteRecording(Recording):
    """The collector fills `remote`. Rows that move to the folder pass through the local buffer."""

    def __init__(self, remote: RemoteReplayBuffer, *arguments: Any, **options: Any) -> None:
        self._remote = remote
        super().__init__(*arguments, **options)
        self._drain = remote.drain(self._local.storage.ring.next_episode_id)

    @property
    def buffer(self) -> RemoteReplayBuffer:
        return self._remote

    def _save(self) -> Manifest:
        try:
            if not self._streams:
                return self._remote.commit(self.folder, _saved_parts(self._remote), _NOTES)
            if steps := self._drain.take():
                self._local.writer.extend(steps_to_tensordict(steps))  # Past the write transforms.
        except JobError as error:
            raise JobError(f"Every shard of the buffer is lost. {self._what_is_kept()}") from error
        return super()._save()

    def _unsaved_bytes(self) -> int:
        return self._drain.waiting_bytes() if self._streams else 0


def _saved_parts(buffer: ReplayBuffer | RemoteReplayBuffer) -> dict[str, Any]:
    """Write transforms have done their work, so loading has no need of them."""
    return {role: part for role, part in buffer.parts.items() if role != "transform"}


def _require_continuable(buffer: ReplayBuffer, earlier: SavedBuffer) -> None:
    """Refuse to append in a way that would drop saved rows or a part's state at once."""
    if len(earlier) > (buffer.storage.max_size or len(earlier)):
        raise InputError(
            f"{earlier.path} holds {len(earlier):,} rows, and storage.max_size would keep only "
            f"{buffer.storage.max_size:,}. Raise it, or leave it out."
        )
    for role, saved in saved_parts(earlier).items():
        if role in ("writer", "sampler") and saved["type"] != type_name(buffer.parts[role]):
            raise InputError(
                f"{earlier.path} was saved with the {role} {saved['type']}, which this run would "
                f"replace. Pass the same {role}."
            )
