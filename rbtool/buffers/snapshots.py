"""A buffer's whole state as rows, named arrays and plain values, and the way back.

State dicts and saved folders are two spellings of a snapshot.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from torch import Tensor

from rbtool.buffers.copies import copy_objects
from rbtool.buffers.leaves import to_host, to_tensor
from rbtool.buffers.refilling import restore_rows, type_name
from rbtool.data import values
from rbtool.data.steps import Array, Key, concatenate
from rbtool.errors import InputError

ROLES = ("storage", "writer", "sampler", "transform")
Parts: TypeAlias = Mapping[str, Any]
"""Some or all of a buffer's parts, by role."""


@dataclass
class Snapshot:
    parts: dict[str, dict[str, Any]]
    """For each role, the part's "type", "options" and "state"."""
    columns: Mapping[Key, Any] = field(default_factory=dict)
    """The rows, oldest first."""
    verify: Callable[[], None] = lambda: None
    """Raises if the rows' source is damaged. It reads them all, so call it only to copy them."""

    @classmethod
    def take(cls, parts: Parts) -> Self:
        with locked(parts):
            chunks = list(parts["storage"].chunks()) if "storage" in parts else []
            return cls(describe_parts(parts), concatenate(chunks) if chunks else {})

    def to_state_dict(self) -> dict[str, Any]:
        """Only tensors and plain containers, which `torch.load` accepts by default."""
        state: dict[str, Any] = {
            role: {**part, "state": {name: _pack(value) for name, value in part["state"].items()}}
            for role, part in self.parts.items()
        }
        return state | {"rows": {key: _pack(rows) for key, rows in self.columns.items()}}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        if "rows" not in state or "storage" not in state:
            raise InputError(
                f"This is not an rbtool buffer's state dict: its keys are {list(state)}. "
                "Pass what state_dict() returned."
            )
        parts = {
            role: {**part, "state": {name: _unpack(value) for name, value in part["state"].items()}}
            for role in ROLES
            if (part := state.get(role))
        }
        return cls(parts, {key: _unpack(rows) for key, rows in state["rows"].items()})


def locked(parts: Parts) -> AbstractContextManager[Any]:
    return parts["storage"].lock if "storage" in parts else nullcontext()


def describe_parts(parts: Parts) -> dict[str, dict[str, Any]]:
    described = {}
    for role, part in parts.items():
        state = part.state() if role == "storage" else getattr(part, "state_dict", dict)()
        name = type_name(part)
        described[role] = {
            "type": name,
            "options": {} if "." in name else getattr(part, "options", dict)(),
            "state": {k: to_host(v) if isinstance(v, Tensor) else v for k, v in state.items()},
        }
    return described


def restore(parts: Parts, snapshot: Snapshot, types: Iterable[type] = ()) -> None:
    """Replace the parts' state. They need not be of the kinds or sizes that were saved."""
    with locked(parts):
        origins = restore_rows(parts, snapshot, list(types)) if "storage" in parts else None
        for role, part in parts.items():
            saved = snapshot.parts.get(role)
            if role == "storage" or not saved or not hasattr(part, "load_state_dict"):
                continue
            # Built-in parts agree on what each name means. A user's class may change its module.
            names = {saved["type"], type_name(part)}
            if len({name.rpartition(".")[2] for name in names}) == 1 or "." not in "".join(names):
                part.load_state_dict(_part_state(saved["state"], origins))


def _part_state(state: Mapping[str, Any], origins: Array | None) -> dict[str, Any]:
    if origins is not None:
        state = {
            name: value[origins] if name.startswith("rows.") else value
            for name, value in state.items()
            if not name.startswith("slots.")
        }
    return {k: to_tensor(np.array(v)) if _is_numeric(v) else v for k, v in state.items()}


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        value.dtype.kind in "biufc" or value.dtype == values.BFLOAT16
    )


def _pack(value: Any) -> Any:
    if _is_numeric(value):
        return to_tensor(value)
    if isinstance(value, np.ndarray):
        cells = [_pack_cell(cell) for cell in value.ravel().tolist()]
        return {"$cells": cells, "shape": value.shape, "dtype": value.dtype.name}
    return value


def _unpack(value: Any) -> Any:
    if isinstance(value, Tensor):
        return to_host(value).copy()
    if isinstance(value, dict) and "$cells" in value:
        cells = copy_objects(np.fromiter(map(_unpack_cell, value["$cells"]), object))
        return cells.astype(value["dtype"]).reshape(value["shape"])
    return value


def _pack_cell(cell: Any) -> Any:
    """A cell may hold NumPy arrays, which `torch.load` would refuse."""
    try:
        return values.to_json(cell)
    except values.NotPlainError:
        return (cell,)


def _unpack_cell(packed: Any) -> Any:
    return packed[0] if isinstance(packed, tuple) else values.from_json(packed)
