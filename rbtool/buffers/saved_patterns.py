"""What a save may say about its buffer. Each part checks its own options and state further."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rbtool.data.damage import (
    COUNT,
    EPISODE_COUNTER,
    FINITE,
    Each,
    IfPresent,
    Rule,
    expect,
    refuse,
    whole,
)
from rbtool.data.limits import MOST_FIELDS, MOST_ROWS
from rbtool.errors import InputError

_PART = {"type": str, "options": Each(object), "state": Each(object), "bases": IfPresent([str])}
_NOTES = {
    "options": IfPresent(Each(object)),
    "parts": IfPresent(Each(_PART)),
    "code": IfPresent(Each([str])),
    "members": IfPresent({"folder": str, "count": whole(1)}),
    "num_shards": IfPresent(whole(1, MOST_FIELDS)),
}
_MOST_STEPS = 100_000
# The constructors take more, such as a cluster's address. A file has no say in those.
_OPTIONS = {
    "batch_size": (whole(1, MOST_ROWS), None),
    "priority_key": object,
    "n_step": (whole(1, _MOST_STEPS), None),
    "gamma": object,
    "frame_stack": (whole(1, _MOST_STEPS), None),
}
_PART_OPTIONS = Each((whole(0, 2**64), float, bool, str, [str], None))
_ENSEMBLE_OPTIONS = {
    "p": ([FINITE], None),
    "num_buffer_sampled": (whole(1, 10**6), None),
    "sample_from_all": (bool, int),
}


def expect_notes(notes: Mapping[str, Any]) -> None:
    """A manifest's "buffer", decoded."""
    expect(notes, _NOTES, "buffer")


def require_known_options(options: Mapping[str, Any], source: object) -> None:
    for name in options:
        if name not in _OPTIONS:
            raise InputError(
                f"{source} sets the option {name!r}, which this rbtool takes from no save. "
                "Upgrade rbtool, or build a buffer and call its loads."
            )


def expect_options(options: Mapping[str, Any]) -> None:
    expect(options, {name: IfPresent(own) for name, own in _OPTIONS.items()}, "buffer.options")


def expect_part_options(role: str, options: Mapping[str, Any]) -> None:
    expect(options, _ENSEMBLE_OPTIONS if role == "ensemble" else _PART_OPTIONS, f"{role}.options")


def expect_rows_state(parts: Mapping[str, Any], count: int) -> None:
    """The state that must agree with the number of saved rows."""
    if "storage" not in parts and not count:  # A part that was saved alone.
        return
    ids = Rule(
        f"int64 [{count}]",
        lambda ids: isinstance(ids, np.ndarray) and (ids.dtype, ids.shape) == ("int64", (count,)),
    )
    ring = {"max_size": (whole(count), None), "appended": whole(count), "id_offset": COUNT}
    flags = dict.fromkeys(("episodic", "needs_ids", "regular"), bool)
    entries = {**ring, **flags, "next_episode_id": EPISODE_COUNTER, "write_ids": ids}
    state = parts.get("storage", {}).get("state", {})
    expect(state, {name: IfPresent(own) for name, own in entries.items()}, "storage")
    for role, part in parts.items():
        for name, value in part["state"].items():
            has_rows = isinstance(value, np.ndarray) and value.ndim and len(value) >= count
            if str(name).startswith("rows.") and not has_rows:
                refuse(f"{role}.{name}", value, f"a value for each of {count:,} rows")
