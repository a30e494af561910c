"""One stored episode, whichever way Minari stored it, and its steps."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from rbtool.data.dataset import Dataset, Problem
from rbtool.data.spaces import Space, leaf_spaces
from rbtool.data.steps import ACTION, OBSERVATION, Array, Key, Steps, dotted, outcome_fields
from rbtool.errors import InputError, one_line
from rbtool.formats.common.extras import INFO, SUCCESSOR_MISSING, Extra
from rbtool.formats.common.stored_columns import (
    Column,
    Columns,
    Content,
    block_size,
    blocks,
    common_length,
    read_flags,
    read_rewards,
    require_column,
    require_members,
)
from rbtool.formats.common.successors import with_missing
from rbtool.formats.minari.spaces import may_be_jpeg
from rbtool.wording import counted

ROOTS = {"observations": OBSERVATION, "actions": ACTION}
OUTCOMES = ("rewards", "terminations", "truncations")


class Episode(NamedTuple):
    number: int
    place: object
    """Where it is, for messages."""
    columns: Columns
    """By their paths. A Tuple's members are named "0", "1" and so on."""
    declared_steps: Callable[[], int | None]


class StepReader:
    """Turns episodes into steps, with their values shaped as the dataset's spaces say."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._leaves: dict[Key, Space] = {}
        metadata = dataset.metadata
        self._spaces = {OBSERVATION: metadata.observation_space, ACTION: metadata.action_space}
        for root, space in self._spaces.items():
            self._leaves |= {} if space is None else leaf_spaces(space, root)
        self._images = {key for key, leaf in self._leaves.items() if may_be_jpeg(leaf)}
        self._compared = False

    def steps(self, episode: Episode, extras: dict[Key, Extra]) -> Iterator[Steps]:
        columns, place = episode.columns, episode.place
        observations, actions = (
            self._members(episode, "observations"),
            self._members(episode, "actions"),
        )
        rewards, terminations, truncations = (require_column(columns, n, place) for n in OUTCOMES)
        length = common_length([rewards, terminations, truncations])
        common_length([rewards, *actions.values()], allow_text=True)
        if (rows := common_length(observations.values(), allow_text=True)) != length + 1:
            raise InputError(
                f"{place} has {counted(rows, 'observation')} for {counted(length, 'action')}, and "
                "Minari stores one more, the final observation. Export the dataset again."
            )
        if not self._compared:
            self._compare_with_spaces(observations | actions)
        size = block_size(
            [*observations.values(), *actions.values(), *map(columns.__getitem__, extras)]
        )
        for start, stop in blocks(length, size):
            steps: Steps = {}
            for key, column in observations.items():
                values = self._fitted(key, column.read(start, stop + 1))
                steps[key], steps["next", *key] = values[:-1], values[1:]
            for key, column in actions.items():
                steps[key] = self._fitted(key, column.read(start, stop))
            steps |= outcome_fields(
                read_rewards(rewards, start, stop),
                read_flags(terminations, start, stop),
                read_flags(truncations, start, stop),
            )
            for path, extra in extras.items():
                steps = _with_extra(steps, path, extra, columns[path], start, stop)
            yield steps

    def _members(self, episode: Episode, name: str) -> Columns:
        members: Columns = {}
        for path, column in require_members(episode.columns, name, episode.place).items():
            key = ROOTS[name] + path
            # The metadata's flag is newer than the encoding, so only the stored shape can tell.
            is_byte_matrix = len(column.shape) == 2 and column.dtype == np.uint8
            if key in self._images and (column.content == "bytes" or is_byte_matrix):
                column = _Frames(column, self._leaves[key].shape or ())
                message = "Images are stored as JPEG, so they differ slightly from what was seen."
                self._dataset.note(Problem("lossy_images", "info", message, field=dotted(key)))
            members[key] = column
        return members

    def _fitted(self, key: Key, rows: Array) -> Array:
        """In the space's shape, and in its dtype where that loses nothing."""
        leaf = self._leaves.get(key)
        if leaf is None or leaf.shape is None or leaf.dtype is None or rows.dtype.hasobject:
            return rows
        if rows.shape[1:] != leaf.shape and math.prod(rows.shape[1:]) == math.prod(leaf.shape):
            rows = rows.reshape(len(rows), *leaf.shape)
        if rows.dtype != leaf.dtype:
            is_whole = rows.dtype.kind != "f" and leaf.dtype.kind == "f"
            rows = rows.astype(leaf.dtype if is_whole else np.promote_types(rows.dtype, leaf.dtype))
        return rows

    def _compare_with_spaces(self, members: Columns) -> None:
        self._compared = True
        for key in members.keys() | self._leaves.keys():
            leaf, column = self._leaves.get(key), members.get(key)
            if leaf is None:
                if self._spaces[key[:1]] is None:
                    continue
                cause = "is stored, but is not in the declared space"
            elif column is None:
                cause = "is in the declared space, but is not stored"
            elif math.prod(column.shape[1:]) != math.prod(leaf.shape or ()):
                shapes = list(column.shape[1:]), list(leaf.shape or ())
                cause = f"has the shape {shapes[0]}, and its space declares {shapes[1]}"
            else:
                continue
            message = f"'{dotted(key)}' {cause}. Correct the space in the dataset's metadata."
            self._dataset.note(Problem("metadata_mismatch", "warning", message, field=dotted(key)))


class _Frames:
    """A `Column` of JPEG images, decoded as they are read."""

    dtype: np.dtype[Any] = np.dtype(np.uint8)
    content: Content = "numbers"

    def __init__(self, encoded: Column, shape: tuple[int, ...]) -> None:
        self._encoded = encoded
        self.source, self.name = encoded.source, encoded.name
        self.shape = (*encoded.shape[:1], *shape)

    def read(self, start: int, stop: int) -> Array:
        from PIL import Image, UnidentifiedImageError

        encoded = self._encoded.read(start, stop)
        frames = np.empty((len(encoded), *self.shape[1:]), np.uint8)
        for row, data in enumerate(encoded):
            try:
                with Image.open(io.BytesIO(bytes(data)), formats=["JPEG"]) as image:
                    if (image.height, image.width) != self.shape[1:3]:
                        raise ValueError(f"it is {image.height} by {image.width}")
                    frames[row] = np.asarray(image).reshape(self.shape[1:])
            except (OSError, ValueError, Image.DecompressionBombError) as error:
                is_unknown = isinstance(error, UnidentifiedImageError)
                cause = "" if is_unknown else f": {one_line(error)}"
                raise InputError(
                    f"Row {start + row} of '{self.name}' in {self.source} is not a JPEG image of "
                    f"shape {list(self.shape[1:])}{cause}. Copy or download the dataset again."
                ) from error
        return frames


def _with_extra(
    steps: Steps, path: Key, extra: Extra, column: Column, start: int, stop: int
) -> Steps:
    """An info comes with an observation. One with no row for the reset describes successors."""
    if path[1:] == SUCCESSOR_MISSING and extra.surplus:
        return with_missing(steps, read_flags(column, start + 1, stop + 1))
    rows = column.read(start, stop + extra.surplus).astype(extra.dtype, copy=False)
    key = INFO + path[1:]
    if extra.surplus:
        return steps | {key: rows[:-1], ("next", *key): rows[1:]}
    return steps | {("next", *key): rows}
