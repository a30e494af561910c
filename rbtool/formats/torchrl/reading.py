"""What TorchRL's `ReplayBuffer.dumps` writes, read through its JSON and raw bytes alone."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.data.damage import MalformedError
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.files import require_all_inside
from rbtool.data.metadata import Metadata
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    ACTION,
    DONE,
    END_KEYS,
    EPISODE_ID,
    MISSING,
    NEXT_ACTION,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    Steps,
    count_rows,
    dotted,
    is_under,
    take_rows,
)
from rbtool.errors import InputError, one_line
from rbtool.formats.common import notes
from rbtool.formats.common.columns import StreamEpisodes, as_flags, complete_flags, gathered
from rbtool.formats.common.successors import episode_ids, paired_chunks
from rbtool.formats.files import damaged, read_json_object
from rbtool.formats.torchrl.files import BUFFER_FILE, METADATA_KEY, STORAGE_FILE, WRITER_FILE
from rbtool.formats.torchrl.keys import step_keys
from rbtool.formats.torchrl.multi_step import (
    OWN_REWARD,
    SPAN,
    cannot_undo,
    single_step_keys,
    single_steps,
)
from rbtool.formats.torchrl.storage import DumpedStorage, other_checkpointer
from rbtool.wording import quoted_list

_NOT_PADDING: Key = ("collector", "mask")


def open_torchrl(path: Path) -> Dataset | None:
    """`path` is a buffer's dump, or that of its storage."""
    if (path / "storage" / STORAGE_FILE).is_file():
        return TorchRLDump(path, path / "storage")
    if (path / STORAGE_FILE).is_file():
        return TorchRLDump(path, path)
    if not ((path / BUFFER_FILE).is_file() and (path / "storage").is_dir()):
        return None
    if (path / "storage" / "0").is_dir():
        raise InputError(
            f"{path} is an ensemble of TorchRL buffers. Give one member's storage, such as "
            f"{path / 'storage' / '0'}."
        )
    if (path / "storage" / "data_indices.json").is_file():
        raise other_checkpointer(path, "compressed list")
    if any((path / "storage").glob("*.h5")):
        raise other_checkpointer(path, "H5")
    raise damaged(path, f"it has no storage/{STORAGE_FILE}")


class TorchRLDump(Dataset):
    format = "torchrl"

    def __init__(self, path: Path, folder: Path) -> None:
        require_all_inside(path, folder)
        root = folder.resolve().parent if path == folder else path
        is_buffer = folder.resolve() == (root / "storage").resolve()
        super().__init__(path, _read_metadata(root / BUFFER_FILE) if is_buffer else None)
        has_writer = is_buffer and (root / WRITER_FILE).is_file()
        writer = read_json_object(root / WRITER_FILE) if has_writer else {}
        self._storage = storage = DumpedStorage(folder, writer)
        self._layout = storage.layout()
        self._keys = step_keys(self._layout, self.note)
        self._flags = [key for key in END_KEYS if self._is_scalar(key)]
        self.episodic = "rank_key" not in writer or storage.width > 1
        self._is_multi_step = self._undo_multi_step()
        self._one_hot = [key for key in self._find_one_hot_actions() if key in self._keys]
        self.metadata.provenance.append(notes.origin(self.format, path, shape=list(storage.batch)))

        if storage.skipped:
            names = map(dotted, storage.skipped)
            self.note(notes.skipped_fields(names, "Python objects or ragged tensors"))
        if (root / "sampler" / "sumtree.memmap").is_file():
            self.note(Problem("skipped_priorities", "info", "The priorities were not read."))
        if storage.has_wrapped:
            self.note(notes.WRAPPED_RING if writer else _UNKNOWN_CURSOR)
        if self._flags == [DONE]:
            self.note(notes.ends_not_told_apart(dotted(DONE)))

    def chunks(self) -> Iterator[Steps]:
        keys, width = self._keys.values(), self._storage.width
        observed = [key for key in keys if is_under(key, OBSERVATION)]
        is_paired = any(("next", *key) in keys for key in observed)
        if not observed or not self._has_episodes or is_paired:
            return gathered(self._steps([None]))
        streams: list[int | None] = [*range(width)] if self._side_by_side else [None]
        if self._is_multi_step:
            return single_steps(self.path, gathered(self._steps(streams)))
        message = "The buffer stores no successors, so each was taken from the following step."
        self.note(Problem("inferred_successors", "info", message))
        return paired_chunks(gathered(self._steps(streams)))

    @property
    def _has_episodes(self) -> bool:
        return self.episodic and (bool(self._flags) or EPISODE_ID in self._keys.values())

    def _undo_multi_step(self) -> bool:
        """If the rows span several steps, choose the entries that single steps are made from."""
        if self._is_scalar(SPAN):
            if not any((block[SPAN] > 1).any() for block in self._storage.blocks([SPAN])):
                return False
        elif OWN_REWARD in self._layout and ("gamma",) in self._layout:
            raise cannot_undo(self.path, f"it lacks '{dotted(SPAN)}'")
        else:
            return False
        if OWN_REWARD not in self._layout:
            raise cannot_undo(self.path, f"it lacks '{dotted(OWN_REWARD)}'")
        if not self._has_episodes:
            raise cannot_undo(self.path, "its rows form no episodes")
        if not any(is_under(key, OBSERVATION) for key in self._keys.values()):
            raise cannot_undo(self.path, "it has no observations")
        single = single_step_keys(self._keys)
        message = (
            "The rows span several steps, as TorchRL's MultiStep and MultiStepTransform write "
            "them. Single steps were restored, without "
            f"{quoted_list(dotted(key) for key in self._keys if key not in single)}."
        )
        self.note(Problem("multi_step_undone", "info", message))
        self._keys = single
        return True

    def _steps(self, streams: list[int | None]) -> Iterator[Steps]:
        """Each of `streams` in turn: one environment's steps, or with None all of them."""
        row = next_id = 0
        for stream in streams:
            episodes = StreamEpisodes(next_id)
            for block in self._storage.blocks(self._keys, stream):
                steps = self._converted(block, row)
                row += count_rows(steps)
                if self._flags and self.episodic and EPISODE_ID not in steps:
                    width = self._storage.width if stream is None else 1
                    steps[EPISODE_ID] = self._number(steps[DONE].reshape(-1, width), episodes)
                if self._is_scalar(_NOT_PADDING):
                    steps = take_rows(steps, np.flatnonzero(steps.pop(_NOT_PADDING)))
                yield steps
            next_id = episodes.next_id

    def _converted(self, block: Steps, first_row: int) -> Steps:
        steps = {self._keys[key]: rows for key, rows in block.items()}
        for key in self._one_hot:
            steps[key] = steps[key].argmax(1).astype(np.int64)
        if flags := {
            key: as_flags(self.path, dotted(key), as_numbers(steps[key]), first_row)
            for key in self._flags
        }:
            if self._is_multi_step:  # Only a row's own step ends it, whichever flags were shifted.
                is_own = steps[SPAN].reshape(-1) <= 1
                flags = {key: flag & is_own for key, flag in flags.items()}
            steps |= complete_flags(flags)
        for key in filter(self._is_scalar, steps.keys() & {REWARD, MISSING}):
            steps[key] = steps[key].reshape(-1, 1)
        if EPISODE_ID in steps and steps[EPISODE_ID].size == count_rows(steps):
            steps[EPISODE_ID] = steps[EPISODE_ID].reshape(-1).astype(np.int64)
        return steps

    def _number(self, ends: Array, episodes: StreamEpisodes) -> Array:
        """Ids for steps that were stored without. `ends` has a row for each slot."""
        if self._side_by_side:
            return episodes.ids(ends).reshape(-1)
        ends = ends.copy()
        ends[:, -1] = True  # Nothing says that a trajectory goes on in the next slot.
        ids = episode_ids(ends.reshape(-1), episodes.next_id)
        episodes.next_id = int(ids[-1]) + 1
        return ids

    @cached_property
    def _side_by_side(self) -> bool:
        """Whether a step is followed in the next slot, rather than by the next step of its own."""
        storage = self._storage
        if storage.side_by_side or storage.width == 1:
            return True
        observed = (old for old, new in self._keys.items() if is_under(new, OBSERVATION))
        key = next((key for key in observed if ("next", *key) in self._keys), None)
        if key is None or self._is_multi_step:  # That transform works along a slot's steps.
            return False
        seen, after = storage.read([key, ("next", *key)], slice(min(storage.slots, 4))).values()
        within, across = (sum(map(np.array_equal, after, seen[gap:])) for gap in (1, storage.width))
        return across > within

    def _find_one_hot_actions(self) -> list[Key]:
        if self.metadata.action_space is not None:
            return []
        keys = [key for key in self._keys if is_under(key, ACTION) and self._is_one_hot(key)]
        if keys:
            message = (
                f"Each row of {quoted_list(map(dotted, keys))} is one-hot, so it was read as the "
                "number of a discrete action."
            )
            self.note(Problem("one_hot_actions", "info", message))
        if keys == [ACTION]:
            self.metadata.action_space = spaces.Discrete(self._layout[ACTION][1][0])
            if self._layout.get(NEXT_ACTION) == self._layout[ACTION]:
                keys.append(NEXT_ACTION)
        return keys

    def _is_one_hot(self, key: Key) -> bool:
        dtype, shape = self._layout[key]
        if dtype.kind not in "biu" or len(shape) != 1 or shape[0] < 2:
            return False
        masks = [_NOT_PADDING] if self._is_scalar(_NOT_PADDING) else []
        for block in self._storage.blocks([key, *masks]):
            rows = block[key][np.flatnonzero(block[_NOT_PADDING])] if masks else block[key]
            if not ((np.count_nonzero(rows, axis=1) == 1) & (rows.max(1) == 1)).all():
                return False
        return True

    def _is_scalar(self, key: Key) -> bool:
        return key in self._layout and self._layout[key][1] in ((), (1,))


_UNKNOWN_CURSOR = Problem(
    "wrapped_ring",
    "warning",
    "The storage is full and was saved without its writer, so its oldest row is unknown. If it "
    "had wrapped, two episodes are joined at that row. Give the whole buffer's dump.",
)


def _read_metadata(file: Path) -> Metadata | None:
    """Only a dump that rbtool wrote has any."""
    entry = read_json_object(file).get(METADATA_KEY) if file.is_file() else None
    try:
        return None if entry is None else Metadata.from_json(entry)
    except MalformedError as error:
        raise damaged(file, f"its spaces cannot be read ({one_line(error)})") from error
