"""What TorchRL's `ReplayBuffer.dumps` writes, read and written as JSON and raw bytes alone.

The reader comes first: it renames TorchRL's entries to the step layout and undoes multi-step
transforms. The writer follows. `torchrl_storage` finds the tensors and the valid rows.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data.damage import MalformedError
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.episodes import EpisodeTracker
from rbtool.data.files import require_all_inside
from rbtool.data.metadata import Metadata
from rbtool.data.statistics import as_numbers
from rbtool.data.steps import (
    ACTION,
    ACTION_MASK,
    DONE,
    END_KEYS,
    EPISODE_ID,
    EPISODE_ID_KEYS,
    MISSING,
    NEXT_ACTION,
    OBSERVATION,
    REWARD,
    TERMINATED,
    Array,
    Key,
    Layout,
    Steps,
    count_rows,
    dotted,
    is_under,
    needs_successor,
    take_rows,
)
from rbtool.data.values import dtype_name, named_dtype
from rbtool.errors import InputError, one_line
from rbtool.formats.chunks import complete_flags, even_chunks, paired_chunks, rows_differ
from rbtool.formats.columns import as_flags
from rbtool.formats.export import Export
from rbtool.formats.files import DataFiles, damaged, read_json_object
from rbtool.formats.notes import WRAPPED_RING, ends_not_told_apart, origin, skipped_fields
from rbtool.formats.torchrl_storage import (
    DTYPES,
    STORAGE_FILE,
    TENSORDICT_FILE,
    DumpedStorage,
    file_name,
    other_checkpointer,
)
from rbtool.wording import counted, quoted_list

_BUFFER_FILE = "buffer_metadata.json"
_WRITER_FILE = "writer/metadata.json"
_METADATA_KEY = "rbtool"
"""The key under which the buffer's file holds spaces and provenance. TorchRL ignores it."""

_NOT_PADDING: Key = ("collector", "mask")
_SINGLE_TENSOR: Key = ("_-single-tensor-_",)
_PIXELS = "pixels"
_NEVER_OBSERVED = {
    *ACTION,
    *ACTION_MASK,
    *(key[-1] for key in END_KEYS),
    *("collector", "episode_reward", "is_init", "reward", "state_value", "step_count"),
    *("recurrent_state", "recurrent_state_c", "recurrent_state_h", "traj_count"),
}

_SPAN: Key = ("steps_to_next_obs",)
"""In multi-step rows, how many steps later the values under `next` are from."""
_OWN_REWARD: Key = ("next", "original_reward")
_LATER = "multi-step successor"
"""The root that the stored successors have while the true ones are found."""

_TENSORDICT = "<class 'tensordict._td.TensorDict'>"
_TENSORDICT_NAMES = {"shape", "device", "_type", "_tensordict", TENSORDICT_FILE, STORAGE_FILE}

_UNKNOWN_CURSOR = Problem(
    "wrapped_ring",
    "warning",
    "The storage is full and was saved without its writer, so its oldest row is unknown. If it "
    "had wrapped, two episodes are joined at that row. Give the whole buffer's dump.",
)


def open_torchrl(files: DataFiles) -> Dataset | None:
    """Open the dump of a buffer, or that of its storage."""
    path = files.path
    if (path / "storage" / STORAGE_FILE).is_file():
        return TorchRLDump(path, path / "storage")
    if (path / STORAGE_FILE).is_file():
        return TorchRLDump(path, path)
    if not ((path / _BUFFER_FILE).is_file() and (path / "storage").is_dir()):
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
        super().__init__(path, _read_metadata(root / _BUFFER_FILE) if is_buffer else None)
        has_writer = is_buffer and (root / _WRITER_FILE).is_file()
        writer = read_json_object(root / _WRITER_FILE) if has_writer else {}
        self._storage = storage = DumpedStorage(folder, writer)
        self._layout = storage.layout()
        self._keys = _step_keys(self._layout, self.note)
        self._flags = [key for key in END_KEYS if self._is_scalar(key)]
        self.episodic = "rank_key" not in writer or storage.width > 1
        self._is_multi_step = self._undo_multi_step()
        self._one_hot = [key for key in self._find_one_hot_actions() if key in self._keys]
        self.metadata.provenance.append(origin(self.format, path, shape=list(storage.batch)))

        if storage.skipped:
            names = map(dotted, storage.skipped)
            self.note(skipped_fields(names, "Python objects or ragged tensors"))
        if (root / "sampler" / "sumtree.memmap").is_file():
            self.note(Problem("skipped_priorities", "info", "The priorities were not read."))
        if storage.has_wrapped:
            self.note(WRAPPED_RING if writer else _UNKNOWN_CURSOR)
        if self._flags == [DONE]:
            self.note(ends_not_told_apart(dotted(DONE)))

    def chunks(self) -> Iterator[Steps]:
        keys, width = self._keys.values(), self._storage.width
        observed = [key for key in keys if is_under(key, OBSERVATION)]
        is_paired = any(("next", *key) in keys for key in observed)
        if not observed or not self._has_episodes or is_paired:
            return even_chunks(self._steps([None]))
        streams: list[int | None] = [*range(width)] if self._side_by_side else [None]
        if self._is_multi_step:
            return _single_steps(self.path, even_chunks(self._steps(streams)))
        message = "The buffer stores no successors, so each was taken from the following step."
        self.note(Problem("inferred_successors", "info", message))
        return paired_chunks(even_chunks(self._steps(streams)))

    @property
    def _has_episodes(self) -> bool:
        return self.episodic and (bool(self._flags) or EPISODE_ID in self._keys.values())

    def _undo_multi_step(self) -> bool:
        """Tell whether the rows span several steps, and if so choose the entries to undo that."""
        if self._is_scalar(_SPAN):
            if not any((block[_SPAN] > 1).any() for block in self._storage.blocks([_SPAN])):
                return False
        elif _OWN_REWARD in self._layout and ("gamma",) in self._layout:
            raise _cannot_undo(self.path, f"it lacks '{dotted(_SPAN)}'")
        else:
            return False
        if _OWN_REWARD not in self._layout:
            raise _cannot_undo(self.path, f"it lacks '{dotted(_OWN_REWARD)}'")
        if not self._has_episodes:
            raise _cannot_undo(self.path, "its rows form no episodes")
        if not any(is_under(key, OBSERVATION) for key in self._keys.values()):
            raise _cannot_undo(self.path, "it has no observations")
        single = _single_step_keys(self._keys)
        message = (
            "The rows span several steps, as TorchRL's MultiStep and MultiStepTransform write "
            "them. Single steps were restored, without "
            f"{quoted_list(dotted(key) for key in self._keys if key not in single)}."
        )
        self.note(Problem("multi_step_undone", "info", message))
        self._keys = single
        return True

    def _steps(self, streams: list[int | None]) -> Iterator[Steps]:
        """Yield the steps of each stream in turn. A stream is an environment, or None for all."""
        row = first_id = 0
        for stream in streams:
            episodes = EpisodeTracker()
            for block in self._storage.blocks(self._keys, stream):
                steps = self._converted(block, row)
                row += count_rows(steps)
                if self._flags and self.episodic and EPISODE_ID not in steps:
                    width = self._storage.width if stream is None else 1
                    ends = steps[DONE].reshape(-1, width)
                    steps[EPISODE_ID] = first_id + self._number_episodes(ends, episodes)
                if self._is_scalar(_NOT_PADDING):
                    steps = take_rows(steps, np.flatnonzero(steps.pop(_NOT_PADDING)))
                yield steps
            first_id += episodes.episodes

    def _converted(self, block: Steps, first_row: int) -> Steps:
        steps = {self._keys[key]: rows for key, rows in block.items()}
        for key in self._one_hot:
            steps[key] = steps[key].argmax(1).astype(np.int64)
        flags = {
            key: as_flags(self.path, dotted(key), as_numbers(steps[key]), first_row)
            for key in self._flags
        }
        if flags:
            if self._is_multi_step:  # Only a row's own step ends it, whichever flags were shifted.
                is_own = steps[_SPAN].reshape(-1) <= 1
                flags = {key: flag & is_own for key, flag in flags.items()}
            steps |= complete_flags(flags)
        for key in filter(self._is_scalar, steps.keys() & {REWARD, MISSING}):
            steps[key] = steps[key].reshape(-1, 1)
        if EPISODE_ID in steps and steps[EPISODE_ID].size == count_rows(steps):
            steps[EPISODE_ID] = steps[EPISODE_ID].reshape(-1).astype(np.int64)
        return steps

    def _number_episodes(self, ends: Array, episodes: EpisodeTracker) -> Array:
        """Return ids for steps that were stored without. `ends` has a row for each slot."""
        if self._side_by_side:
            return episodes.split_side_by_side(ends).reshape(-1)
        ends = ends.copy()
        ends[:, -1] = True  # Nothing says that a trajectory goes on in the next slot.
        return episodes.split(None, ends.reshape(-1)).episode_of_each_row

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


def _read_metadata(file: Path) -> Metadata | None:
    """Return the spaces and provenance, which only a dump that rbtool wrote has."""
    entry = read_json_object(file).get(_METADATA_KEY) if file.is_file() else None
    try:
        return None if entry is None else Metadata.from_json(entry)
    except MalformedError as error:
        raise damaged(file, f"its spaces cannot be read ({one_line(error)})") from error


def _step_keys(layout: Layout, note: Callable[[Problem], None]) -> dict[Key, Key]:
    """Return the key in the step layout of each entry that is kept."""
    bookkeeping: list[Key] = [("index",), ("index_generation",)]
    if any(key in layout for key in END_KEYS):
        # These describe the state before acting, and are normally all false.
        bookkeeping += [key[1:] for key in END_KEYS]
    if dropped := [dotted(key) for key in bookkeeping if key in layout]:
        note(skipped_fields(dropped, "TorchRL's own bookkeeping", "skipped_bookkeeping"))

    keys = {key: key for key in layout if key not in bookkeeping} | _observation_keys(layout, note)
    if _SINGLE_TENSOR in keys:
        keys[_SINGLE_TENSOR] = ("data",)
    for key in EPISODE_ID_KEYS:
        if key in layout and layout[key][0].kind in "iu" and layout[key][1] in ((), (1,)):
            return keys | {key: EPISODE_ID}
    return keys


def _observation_keys(layout: Layout, note: Callable[[Problem], None]) -> dict[Key, Key]:
    """Return new keys for the entries that form the observation, if none has that name.

    TorchRL spreads what an environment observes over the root, and repeats it under `next`.
    """
    repeated = (key[0] for key in layout if ("next", *key) in layout)
    names = [name for name in dict.fromkeys(repeated) if name not in _NEVER_OBSERVED]
    if any(is_under(key, OBSERVATION) for key in layout):
        if others := [name for name in names if (name,) != OBSERVATION]:
            message = (
                f"The environment may also have observed {quoted_list(others)}. They were kept as "
                "fields of their own, which a policy does not see."
            )
            note(Problem("inferred_observation", "info", message))
        return {}

    if not names and any(key[0] == _PIXELS for key in layout):
        names = [_PIXELS]
    if names:
        message = f"There is no 'observation', so it was taken from {quoted_list(names)}."
        note(Problem("inferred_observation", "info", message))
    moved = {
        key: OBSERVATION + (key if len(names) > 1 else key[1:]) for key in layout if key[0] in names
    }
    return moved | {
        ("next", *old): ("next", *new) for old, new in moved.items() if ("next", *old) in layout
    }


def _single_step_keys(keys: dict[Key, Key]) -> dict[Key, Key]:
    """Return the entries' keys for undoing a multi-step transform.

    `MultiStep` and `MultiStepTransform` replace each reward by a discounted sum, and keep the
    step's own under another name. They replace everything else under `next`, except the end
    flags, by its value several steps later. Those entries are left out.
    """
    kept = {}
    for old, new in keys.items():
        if new == _OWN_REWARD:
            kept[old] = REWARD
        elif new[0] == "next" and needs_successor(new[1:]):
            kept[old] = (_LATER, *new[1:])
        elif new in END_KEYS or not (new[0] == "next" or new in (("gamma",), ("nonterminal",))):
            kept[old] = new
    return kept


def _single_steps(path: Path, chunks: Iterable[Steps]) -> Iterator[Steps]:
    """Give each row the following observation, or its stored successor if that is one step on."""
    for steps in paired_chunks(chunks):
        spans = steps.pop(_SPAN).reshape(-1)
        later = {("next", *key[1:]): steps.pop(key) for key in [*steps] if key[0] == _LATER}
        later = {key: rows for key, rows in later.items() if key in steps}
        _require_order(path, steps, later, spans)
        is_own = (spans == 1) & bool(later)
        for key, rows in later.items():
            steps[key][is_own] = rows[is_own]
        steps[MISSING] = steps[MISSING] & ~is_own[:, None]
        yield steps


def _cannot_undo(path: Path, cause: str) -> InputError:
    return InputError(
        f"{path} holds multi-step transitions from TorchRL's MultiStep or MultiStepTransform, and "
        f"{cause}, so its single steps cannot be restored. Collect the data without that "
        "transform, and train with buffer.n_step for the same effect."
    )


def _require_order(path: Path, steps: Steps, later: Steps, spans: Array) -> None:
    """Refuse shuffled rows, which do not reach their stored successors in the stated steps."""
    rows = np.flatnonzero((spans > 1) & (np.arange(len(spans)) + spans < len(spans)))
    targets, ids = rows + spans[rows], steps[EPISODE_ID]
    is_checked = (ids[rows] == ids[targets]) & ~steps[MISSING][targets - 1, 0]
    rows, targets = rows[is_checked], targets[is_checked]
    for key, successors in later.items():
        if 2 * rows_differ(successors[rows], steps[key[1:]][targets]).sum() > len(rows):
            raise _cannot_undo(path, "its rows are not in the order of their steps")


def write_torchrl(export: Export, path: Path) -> list[str]:
    """Write a dump whose storage is exactly full, with the episodes one after another."""
    steps, storage = int(export.lengths.sum()), path / "storage"
    not_tensors = [
        key for key, field in export.fields.items() if dtype_name(field[0]) not in DTYPES
    ]
    misnamed = [key for key in export.fields if _TENSORDICT_NAMES.intersection(key)]
    keys = [key for key in export.fields if key not in not_tensors and key not in misnamed]

    for prefix, entries in _tensordict_entries(export, keys, steps).items():
        _write_json(storage.joinpath(*map(file_name, prefix), TENSORDICT_FILE), entries)
    files = {key: Path(f"{storage.joinpath(*map(file_name, key))}.memmap") for key in keys}
    lost = 0
    for chunk in export.data.chunks():
        lost += _count_lost_successors(chunk)
        # Opened anew each time, since there may be more fields than a process can hold open.
        for key, file in files.items():
            dtype = named_dtype(dtype_name(export.fields[key][0]))
            rows = np.ascontiguousarray(chunk[key], dtype)
            with file.open("ab") as stream:
                stream.write(rows.reshape(-1).view(np.uint8).data)

    _write_json(storage / STORAGE_FILE, {"metadata": {}, "is_pytree": False, "len": steps})
    _write_json(path / _WRITER_FILE, {"cursor": 0, "write_count": steps})
    metadata = export.data.metadata.to_json()
    _write_json(path / _BUFFER_FILE, {"batch_size": None, _METADATA_KEY: metadata})

    losses = [
        f"TorchRL loads the dump only into a storage of exactly {counted(steps, 'step')}, such as "
        f"LazyMemmapStorage({steps}). Loading clears the buffer's batch size, so pass one to "
        "sample()."
    ]
    if not_tensors:
        losses.append(
            f"No tensor holds {quoted_list(map(dotted, not_tensors))}, so it was left out."
        )
    if misnamed:
        losses.append(
            f"TensorDict reserves a name in {quoted_list(map(dotted, misnamed))}, so it was "
            "left out. Rename it to keep it."
        )
    if lost:
        losses.append(
            f"TorchRL's losses ignore 'next.missing', so they would take the observation as its "
            f"own successor in {counted(lost, 'step')}. Leave those rows out of value updates."
        )
    if isinstance(export.action_space, spaces.Discrete):
        losses.append(
            "Actions are integers, where TorchRL defaults to one-hot vectors. Use "
            "categorical_action_encoding=True in GymEnv, and action_space='categorical' in losses."
        )
    return losses


def _tensordict_entries(export: Export, keys: list[Key], steps: int) -> dict[Key, dict[str, Any]]:
    """Return the JSON entries of the storage, and of each TensorDict that is nested in it."""
    folders: dict[Key, dict[str, Any]] = {(): {}}
    for key in keys:
        for depth in range(1, len(key)):
            folders[key[: depth - 1]][key[depth - 1]] = {"type": "TensorDict"}
            folders.setdefault(key[:depth], {})
        dtype, shape = export.fields[key]
        folders[key[:-1]][key[-1]] = {
            "device": "cpu",
            "shape": [steps, *shape],
            "dtype": f"torch.{dtype_name(dtype)}",
            "is_nested": False,
        }
    own = {"shape": [steps], "device": "cpu", "_type": _TENSORDICT}
    return {prefix: entries | own for prefix, entries in folders.items()}


def _count_lost_successors(steps: Steps) -> int:
    if MISSING not in steps:
        return 0
    return int(np.count_nonzero(steps[MISSING] > steps.get(TERMINATED, False)))


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
