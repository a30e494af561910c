"""What a save may say about its buffer. Each part checks its own options and state further."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NotRequired, TypeAlias

import numpy as np
from pydantic import InstanceOf
from typing_extensions import TypedDict

from rbtool.data.damage import EpisodeCounter, SavedCount, SavedCountOrZero, expect, refuse
from rbtool.data.limits import MOST_FIELDS, MOST_ROWS
from rbtool.errors import InputError
from rbtool.options import Finite, Range

_MOST_STEPS = 100_000
_PartOption: TypeAlias = (
    Annotated[int, Range(0, 2**64)] | InstanceOf[float] | bool | str | Sequence[str] | None
)


class _SavedPart(TypedDict):
    type: str
    options: dict[str, Any]
    state: dict[str, Any]
    bases: NotRequired[Sequence[str]]


class _SavedMembers(TypedDict):
    folder: str
    count: SavedCount


class _SavedNotes(TypedDict, total=False):
    options: dict[str, Any]
    parts: dict[str, _SavedPart]
    code: dict[str, Sequence[str]]
    members: _SavedMembers
    num_shards: Annotated[int, Range(1, MOST_FIELDS)]


class _SavedOptions(TypedDict, total=False):
    """The constructors take more options, such as a cluster's address. No file may set those."""

    batch_size: Annotated[int, Range(1, MOST_ROWS)] | None
    priority_key: Any
    n_step: Annotated[int, Range(1, _MOST_STEPS)] | None
    gamma: Any
    frame_stack: Annotated[int, Range(1, _MOST_STEPS)] | None


class _SavedEnsembleOptions(TypedDict):
    p: Sequence[Finite] | None
    num_buffer_sampled: Annotated[int, Range(1, 10**6)] | None
    sample_from_all: bool | int


class _SavedStorageState(TypedDict, total=False):
    max_size: SavedCountOrZero | None
    appended: SavedCountOrZero
    id_offset: SavedCountOrZero
    episodic: bool
    needs_ids: bool
    regular: bool
    next_episode_id: EpisodeCounter
    write_ids: np.ndarray


def expect_notes(notes: Mapping[str, Any]) -> None:
    """A manifest's "buffer", decoded."""
    expect(notes, _SavedNotes, "buffer")


def require_known_options(options: Mapping[str, Any], source: object) -> None:
    for name in options:
        if name not in _SavedOptions.__annotations__:
            raise InputError(
                f"{source} sets the option {name!r}, which this rbtool takes from no save. "
                "Upgrade rbtool, or build a buffer and call its loads."
            )


def expect_options(options: Mapping[str, Any]) -> None:
    expect(options, _SavedOptions, "buffer.options")


def expect_part_options(role: str, options: Mapping[str, Any]) -> None:
    annotation = _SavedEnsembleOptions if role == "ensemble" else dict[str, _PartOption]
    expect(options, annotation, f"{role}.options")


def expect_rows_state(parts: Mapping[str, Any], count: int) -> None:
    """The state that must agree with the number of saved rows."""
    if "storage" not in parts and not count:  # A part that was saved alone.
        return
    state = parts.get("storage", {}).get("state", {})
    expect(state, _SavedStorageState, "storage")
    for name in ("max_size", "appended"):
        if state.get(name) is not None and state[name] < count:
            refuse(f"storage.{name}", state[name], f"a whole number from {count:,} on")
    ids = state.get("write_ids")
    if ids is not None and (ids.dtype, ids.shape) != ("int64", (count,)):
        refuse("storage.write_ids", ids, f"int64 [{count}]")
    for role, part in parts.items():
        for name, value in part["state"].items():
            has_rows = isinstance(value, np.ndarray) and value.ndim and len(value) >= count
            if str(name).startswith("rows.") and not has_rows:
                refuse(f"{role}.{name}", value, f"a value for each of {count:,} rows")
