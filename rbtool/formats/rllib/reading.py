"""RLlib's offline data: JSON Lines or Parquet, in shards that may cut through episodes."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from gymnasium import spaces

from rbtool.data import limits
from rbtool.data.dataset import Dataset, Problem
from rbtool.data.metadata import Metadata
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import (
    ACTION,
    DONE,
    END_KEYS,
    EPISODE_ID,
    NEXT_OBSERVATION,
    OBSERVATION,
    REWARD,
    Array,
    Key,
    Steps,
    dotted,
)
from rbtool.errors import InputError
from rbtool.formats.common import notes
from rbtool.formats.common.columns import Layout, as_flags, complete_flags, gathered, one_per_step
from rbtool.formats.common.successors import paired_chunks, rows_differ
from rbtool.formats.files import in_number_order
from rbtool.formats.rllib.shards import END_FLAGS, ESSENTIAL, POLICY, Batch, is_shard, read_shard
from rbtool.wording import quoted_list

_FIELDS = {"obs": OBSERVATION, "new_obs": NEXT_OBSERVATION, "actions": ACTION, "rewards": REWARD}
_FLAGS = dict(zip(END_FLAGS, END_KEYS, strict=True))
_LABELS: tuple[Key, ...] = (("eps_id",), ("agent_index",), ("agent_id",), POLICY)
"""What tells one agent's episode from all others."""
_NOT_FIELDS = {*_LABELS, ("module_id",), ("type",)}
_RESERVED = {OBSERVATION[0], ACTION[0], REWARD[0], EPISODE_ID[0]}
_FILES_TRIED = 8
_FOLDER_DEPTH = 3
_ROUNDING = 1e-5
_MOST_N_STEP, _FEWEST_N_STEP_ROWS = 10, 10


def open_rllib(source: Path, paths: list[Path], allow_pickle: bool) -> Dataset | None:
    """`paths` are files, or folders of them."""
    if not any(map(is_shard, itertools.islice(_files(paths), _FILES_TRIED))):
        return None
    return Rllib(source, list(_files(paths)), allow_pickle)


class Rllib(Dataset):
    """RLlib records a policy's own output, and not the action that the environment was given.

    With `normalize_actions=True`, its default, it maps [-1, 1] to the action space's bounds and
    clips. Otherwise the output is in the environment's units. A file holds neither that setting
    nor the bounds.
    """

    format = "rllib"

    def __init__(self, source: Path, files: list[Path], allow_pickle: bool) -> None:
        self._shards, self._allow_pickle = list(filter(is_shard, files)), allow_pickle
        entry = notes.origin(self.format, source, files=len(self._shards))
        super().__init__(source, Metadata(provenance=[entry]))
        self._action_spaces: dict[Key, Space] | None = None
        self._normalized: bool | None = None
        self._largest_actions: dict[Key, float] = {}
        """The magnitude that each part of the action reaches, found with the layout."""
        if others := sorted(set(files) - set(self._shards)):
            message = f"Skipped {quoted_list(file.name for file in others)}: not RLlib data."
            suffixes = {shard.suffix for shard in self._shards}
            may_be_damaged = any(file.suffix in suffixes for file in others)
            self.note(Problem("skipped_files", "warning" if may_be_damaged else "info", message))

    def use_action_space(self, space: Space) -> None:
        self._action_spaces = leaf_spaces(space, ACTION)

    def declare_normalized_actions(self, normalized: bool) -> None:
        self._normalized = normalized

    def chunks(self) -> Iterator[Steps]:
        chunks = gathered(self._steps())
        has_successors = any(key[0] == "new_obs" for key in self._layout)
        return chunks if has_successors else paired_chunks(chunks)

    def _steps(self) -> Iterator[Steps]:
        episodes, row, boxes = _EpisodeNumbers(), 0, self._action_boxes()
        for shard, batch in self._batches():
            columns = {key: rows for key, rows in batch.items() if rows is not None}
            steps = {
                _FIELDS.get(key[0], key[:1]) + key[1:]: columns[key].astype(dtype, copy=False)
                for key, (dtype, _) in self._layout.items()
            }
            for key, box in boxes.items():
                steps[key] = _as_taken(steps[key], box)
            if REWARD in steps:
                rewards = one_per_step(shard, "rewards", steps[REWARD])[:, None]
                steps[REWARD] = rewards if rewards.dtype.kind == "f" else rewards.astype(float)
            flags = {
                key: as_flags(self.path, name, columns[name,], row)
                for name, key in _FLAGS.items()
                if (name,) in columns
            }
            if list(flags) == [DONE]:
                self.note(notes.ends_not_told_apart("dones"))
            steps |= complete_flags(flags)
            labels = [
                one_per_step(shard, key[0], columns[key]) for key in _LABELS if key in columns
            ]
            steps[EPISODE_ID] = episodes.ids(labels, steps[DONE][:, 0])
            row += len(steps[DONE])
            yield steps

    def _action_boxes(self) -> dict[Key, spaces.Box]:
        """The spaces to map the continuous actions into. A note says if that cannot be done."""
        self.notes = [note for note in self.notes if note.field != dotted(ACTION)]
        continuous = {
            ACTION + key[1:]: (math.prod(shape), self._largest_actions[key])
            for key, (dtype, shape) in self._layout.items()
            if key[0] == "actions" and dtype.kind == "f"
        }
        if self._action_spaces is None:
            if continuous and self._normalized is not False:
                self.note(_UNKNOWN_BOUNDS)
            return {}
        boxes = {}
        for key, (size, largest) in continuous.items():
            box = self._action_spaces.get(key)
            # Whoever gave a space that does not fit the actions reports that.
            if not (isinstance(box, spaces.Box) and box.low.size == size):
                continue
            if self._normalized is False or not box.is_bounded():
                continue
            is_scaled = ((box.low != -1) | (box.high != 1)).any()
            if is_scaled and self._normalized is None and largest > 1 + _ROUNDING:
                self.note(_unknown_units(largest))
                return {}
            if is_scaled:
                self.note(_RESCALED)
            boxes[key] = box
        return boxes

    def _batches(self) -> Iterator[tuple[Path, Batch]]:
        for shard in self._shards:
            for batch in read_shard(shard, self._allow_pickle):
                yield shard, batch

    @cached_property
    def _layout(self) -> Layout:
        """The fields that every batch has. JSON declares none, so this reads all of it once."""
        shared: Layout | None = None
        seen: dict[Key, None] = {}
        for shard, batch in self._batches():
            layout = _fields_of(shard, batch)
            for key, rows in batch.items():
                if key[0] == "actions" and rows is not None:
                    before = self._largest_actions.get(key, 0.0)
                    self._largest_actions[key] = np.nanmax(
                        np.abs(rows, dtype=float), initial=before
                    )
            if shared is None and (n_step := _n_step_of(batch)) > 1:
                self.note(_rewritten_steps(n_step))
            seen |= dict.fromkeys(key for key in batch if key[0] not in ESSENTIAL)
            limits.require_field_count(self.path, len(seen))
            shared = layout if shared is None else _common_fields(shard, shared, layout)
        shared = shared or {}
        if skipped := [dotted(key) for key in seen if key not in shared and key not in _NOT_FIELDS]:
            self.note(notes.skipped_fields(skipped, "not numbers of one shape in every step"))
        return shared


_UNKNOWN_BOUNDS = Problem(
    "unknown_action_units",
    "error",
    "RLlib stores continuous actions scaled to [-1, 1], and does not record their bounds. Give "
    "the environment's bounds in a schema, as in `action: {low: -2, high: 2}`, or train with "
    "env.id=ID. If the actions are in the environment's units already, put "
    "`normalized_actions: false` in a schema.",
    field=dotted(ACTION),
)
_RESCALED = Problem(
    "rescaled_actions",
    "info",
    "RLlib stores actions scaled to [-1, 1], so they were scaled back to the action space's "
    "bounds and clipped, as RLlib does.",
    field=dotted(ACTION),
)


def _unknown_units(largest: float) -> Problem:
    message = (
        f"RLlib stores continuous actions scaled to [-1, 1], but these reach {largest:.3g}, and "
        "the file does not say why. If they are unclipped samples, as PPO records by default, put "
        "`normalized_actions: true` in a schema. If they are in the environment's units, because "
        "they were written by hand or with normalize_actions=False, put "
        "`normalized_actions: false`."
    )
    return Problem("unknown_action_units", "error", message, field=dotted(ACTION))


def _n_step_of(batch: Batch) -> int:
    """How many rows of the same episode each successor is ahead of its observation."""
    seen, successors = batch.get(("obs",)), batch.get(("new_obs",))
    if seen is None or successors is None or seen.shape != successors.shape:
        return 1
    labels = [rows for key in _LABELS if (rows := batch.get(key)) is not None]
    starts = np.zeros(len(seen), bool)
    for rows in labels:
        starts[1:] |= rows_differ(rows[:-1], rows[1:])
    runs = np.cumsum(starts)
    for ahead in range(1, _MOST_N_STEP + 1):
        inside = runs[:-ahead] == runs[ahead:]
        matches = inside & ~rows_differ(successors[:-ahead], seen[ahead:])
        if inside.sum() >= _FEWEST_N_STEP_ROWS and 2 * matches.sum() > inside.sum():
            return ahead
    return 1


def _rewritten_steps(n_step: int) -> Problem:
    message = (
        f"Each 'new_obs' is {n_step} steps ahead, as RLlib records with n_step={n_step}. It also "
        "sums the rewards, so the single steps are lost. Record the data with n_step=1, or train "
        "on this with agent=bc."
    )
    return Problem("multi_step_rows", "error", message, field=dotted(NEXT_OBSERVATION))


def _as_taken(stored: Array, box: spaces.Box) -> Array:
    """The actions that the environment was given, as RLlib's `unsquash_action` computes them."""
    low, high = (bound.astype(float).reshape(stored.shape[1:]) for bound in (box.low, box.high))
    taken = np.clip(low + (stored + 1.0) * (high - low) / 2, low, high)
    return np.asarray(taken, box.dtype if box.low.dtype.kind == "f" else stored.dtype)


class _EpisodeNumbers:
    """RLlib's ids are random numbers or text. These count from 0, in the order of first steps."""

    def __init__(self) -> None:
        self._unfinished: dict[tuple[object, ...], int] = {}
        self._numbers = itertools.count()

    def ids(self, labels: list[Array], ends: Array) -> Array:
        closes_run = ends.copy()
        for label in labels:
            closes_run[:-1] |= label[:-1] != label[1:]
        closes_run[-1] = True
        lasts = np.flatnonzero(closes_run)
        numbers = []
        columns = [column[lasts].tolist() for column in (ends, *labels)]
        for ended, *parts in zip(*columns, strict=True):
            name = tuple(map(str, parts))
            numbers.append(self._unfinished.pop(name, -1))
            if numbers[-1] < 0:
                numbers[-1] = next(self._numbers)
            if not ended:
                self._unfinished[name] = numbers[-1]
        return np.repeat(np.array(numbers, np.int64), np.diff(lasts, prepend=-1))


def _files(paths: list[Path], depth: int = 0) -> Iterator[Path]:
    """Lazily, so that a large folder of something else costs little."""
    for path in sorted(paths, key=in_number_order):
        if depth and path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and depth <= _FOLDER_DEPTH:
            yield from _files(list(path.iterdir()), depth + 1)


def _fields_of(shard: Path, batch: Batch) -> Layout:
    names = {key[0] for key in batch}
    for needed in (("obs",), ("actions",), END_FLAGS):
        if names.isdisjoint(needed):
            raise InputError(f"{shard} has steps without '{needed[0]}'. Record the data again.")
    layout = {}
    for key, rows in batch.items():
        is_numeric = rows is not None and rows.dtype.kind in "biuf"
        if key[0] in ESSENTIAL and not (is_numeric or (key == ("eps_id",) and rows is not None)):
            raise InputError(
                f"'{dotted(key)}' in {shard} has empty values, text, or rows of several shapes. "
                "Give it numbers of one shape in every step."
            )
        if key in _NOT_FIELDS or key[0] in _RESERVED or key[0] in _FLAGS:
            continue
        if rows is not None and is_numeric:
            limits.require_size(shard, dotted(key), rows.shape, rows.itemsize)
            layout[key] = rows.dtype.newbyteorder("="), rows.shape[1:]
    return layout


def _common_fields(shard: Path, earlier: Layout, later: Layout) -> Layout:
    common = {}
    for key in earlier | later:
        before, now = (one[key][1] if key in one else None for one in (earlier, later))
        if before == now:
            common[key] = np.result_type(earlier[key][0], later[key][0]), later[key][1]
        elif key[0] in ESSENTIAL:
            was, is_now = ("absent" if s is None else f"of shape {list(s)}" for s in (before, now))
            raise InputError(
                f"'{dotted(key)}' is {is_now} in {shard}, and {was} in earlier steps. Give data "
                "from one environment at a time."
            )
    return common
