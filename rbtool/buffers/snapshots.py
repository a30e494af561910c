"""A buffer's whole state as rows, named arrays and plain values, and the way back.

State dicts and saved folders are two spellings of a snapshot.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
from torch import Tensor

from rbtool.buffers.leaves import to_host, to_tensor
from rbtool.buffers.packing import is_numeric, pack, pack_rows, unpack, unpack_rows
from rbtool.buffers.refilling import lineage, restore_rows, type_name
from rbtool.data.steps import Array, Key
from rbtool.errors import InputError

ROLES = ("storage", "writer", "sampler", "transform")
_EXTRA = "extra."
"""Marks the entries that a subclass of a storage adds to its state dict."""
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
            rows = parts["storage"].copy_rows() if "storage" in parts else {}
            return cls(describe_parts(parts), rows)

    def to_state_dict(self) -> dict[str, Any]:
        """Only tensors and plain containers, which `torch.load` accepts by default."""
        state: dict[str, Any] = {
            role: {**part, "state": {name: pack(value) for name, value in part["state"].items()}}
            for role, part in self.parts.items()
        }
        return state | {"rows": pack_rows(self.columns)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        if "rows" not in state or "storage" not in state:
            raise InputError(
                f"This is not an rbtool buffer's state dict: its keys are {list(state)}. "
                "Pass what state_dict() returned."
            )
        parts = {
            role: {**part, "state": {name: unpack(value) for name, value in part["state"].items()}}
            for role in ROLES
            if (part := state.get(role))
        }
        return cls(parts, unpack_rows(state["rows"]))


def locked(parts: Parts) -> AbstractContextManager[Any]:
    return parts["storage"].lock if "storage" in parts else nullcontext()


def describe_parts(parts: Parts) -> dict[str, dict[str, Any]]:
    described: dict[str, dict[str, Any]] = {}
    for role, part in parts.items():
        state = _storage_state(part) if role == "storage" else getattr(part, "state_dict", dict)()
        name, *bases = lineage(part)
        described[role] = {
            "type": name,
            "options": {} if "." in name else getattr(part, "options", dict)(),
            "state": {k: to_host(v) if isinstance(v, Tensor) else v for k, v in state.items()},
        } | ({"bases": bases} if bases else {})
    return described


def restore(parts: Parts, snapshot: Snapshot, types: Iterable[type] = ()) -> None:
    """Replace the parts' state. They need not be of the kinds or sizes that were saved."""
    with all_or_nothing(parts):
        origins = restore_rows(parts, snapshot, list(types)) if "storage" in parts else None
        for role, part in parts.items():
            if not (saved := snapshot.parts.get(role)):
                continue
            state = saved["state"]
            if role == "storage":
                state = {k[len(_EXTRA) :]: v for k, v in state.items() if k.startswith(_EXTRA)}
                if state and _understands(part, saved) and "." in type_name(part):
                    with part.only_extras():
                        part.load_state_dict(_part_state(state, origins))
                    continue
            elif _understands(part, saved):
                warn_of_dropped_priorities(part, state)
                part.load_state_dict(_part_state(state, origins))
                continue
            if skipped := [name for name in state if name != "rng"]:
                warnings.warn(
                    f"The saved {role}'s state ({', '.join(skipped)}) was not loaded: it is that "
                    f"of a {saved['type']}, not a {type_name(part)}. Use that class to keep it.",
                    stacklevel=2,
                )


def warn_of_dropped_priorities(part: Any, state: Mapping[str, Any]) -> None:
    """Built-in parts skip the state that they have no use for, but these took training to learn."""
    if len(state.get("rows.priority", ())) and not hasattr(part, "update_priority"):
        warnings.warn(
            f"The saved priorities were not loaded, since a {type(part).__name__} has none. Use a "
            "prioritized sampler to keep them.",
            stacklevel=2,
        )


@contextmanager
def all_or_nothing(parts: Parts) -> Iterator[None]:
    """Put the parts back as they were, should what is loaded into them fail."""
    with locked(parts), ExitStack() as undo:
        listeners = []
        if (storage := parts.get("storage")) is not None:
            if storage.is_shared:
                raise InputError(
                    "A shared buffer cannot be loaded into. Load it, and then share it."
                )
            undo.callback(storage.checkpoint())
            listeners = storage.listeners()
        for part in parts.values():
            covered = any(part is one for one in (storage, *listeners))
            if not covered and hasattr(part, "load_state_dict") and hasattr(part, "state_dict"):
                undo.callback(part.load_state_dict, part.state_dict())
        yield
        undo.pop_all()


def _understands(part: Any, saved: Mapping[str, Any]) -> bool:
    """Built-in parts agree on what each name means, and so do a class and its subclasses."""
    if not hasattr(part, "load_state_dict"):
        return False
    ours, theirs = lineage(part), [saved["type"], *saved.get("bases", ())]
    if "." not in ours[0] + theirs[-1] or "." not in ours[-1] + theirs[0]:
        return True
    # A user's class may have changed its module.
    ours, theirs = ([name.rpartition(".")[2] for name in names] for names in (ours, theirs))
    return ours[0] in theirs or theirs[0] in ours


def _storage_state(storage: Any) -> dict[str, Any]:
    return storage.state() | {_EXTRA + k: v for k, v in _storage_extras(storage).items()}


def _storage_extras(storage: Any) -> dict[str, Any]:
    with storage.only_extras():
        return storage.state_dict()


def _part_state(state: Mapping[str, Any], origins: Array | None) -> dict[str, Any]:
    if origins is not None:
        state = {
            name: value[origins] if name.startswith("rows.") else value
            for name, value in state.items()
            if not name.startswith("slots.")
        }
    return {k: to_tensor(np.array(v)) if is_numeric(v) else v for k, v in state.items()}
