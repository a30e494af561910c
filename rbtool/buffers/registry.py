"""The built-in parts by name, and building those that a save names.

A built-in part is any concrete class in the package of its role, such as `buffers/samplers/`, so a
new one needs no entry here. Saves hold its class name, which therefore must never change. No other
class is ever built or imported on a save's word.
"""

import inspect
import pkgutil
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import Any

from rbtool.buffers.saving import expect_part_options, saved_options, saved_parts
from rbtool.buffers.snapshots import is_built_in
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.tensor import CompressedStorage, LazyTensorStorage, TensorStorage
from rbtool.data.damage import blaming
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.frames import Framing
from rbtool.errors import InputError, one_line

_STORAGE_OPTIONS = ("max_size", "store_once", "compression_level")
"""What a save may pass to its storage. It has no say in which folder or device is used."""


@cache
def built_in_parts(role: str) -> dict[str, Any]:
    """Return the classes of the built-in storages, writers or samplers, by name."""
    package = import_module(f"{__package__}.{role}s")
    found = {}
    for entry in pkgutil.iter_modules(package.__path__):
        module = import_module(f"{package.__name__}.{entry.name}")
        for cls in vars(module).values():
            if getattr(cls, "role", None) == role and is_built_in(cls):
                found[cls.__name__] = cls
    return found


def buffer_options(saved: SavedBuffer, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of a buffer's constructor: those given, and else those saved."""
    recorded = saved_options(saved)
    if "n_step" in given:
        recorded["gamma"] = given["n_step"] and recorded.get("gamma")
    if given.get("hindsight") is None:
        recorded.pop("hindsight_share", None)
    options, parts = recorded | dict(given), saved_parts(saved)
    if given.get("storage") is None:
        options["storage"] = _storage_for(saved, parts.get("storage"))
    elif "sampler" in parts:
        parts["sampler"]["options"].pop("max_capacity", None)  # It fitted the saved storage.
    for role in ("writer", "sampler"):
        if role in parts and options.get(role) is None:
            options[role] = _rebuild(role, parts[role])
    return options


def storage_like(saved: SavedBuffer, max_size: int | None = None) -> Storage:
    """Return an empty storage in memory that keeps rows as compact as the save has them."""
    if level := saved.manifest.compression_level:
        return CompressedStorage(max_size, compression_level=level)
    return LazyTensorStorage(max_size)


def _storage_for(saved: SavedBuffer, part: Mapping[str, Any] | None) -> Storage:
    storage = LazyTensorStorage() if part is None else _rebuild("storage", part)
    # `convert` names no storage, and appending with the default one keeps a save compressed.
    is_default = type(storage) is LazyTensorStorage and storage.framing == Framing()
    return storage_like(saved, storage.max_size) if is_default else storage


def _rebuild(role: str, saved: Mapping[str, Any]) -> Any:
    cls, options = built_in_parts(role).get(saved["type"]), saved["options"]
    if cls is None:
        raise InputError(
            f"The buffer was saved with the {role} {saved['type']}, which is not built in. "
            f"Pass one to load, as {role}=..."
        )
    with blaming(f"The saved {role}"):
        expect_part_options(role, options)
    if cls is TensorStorage:
        cls = LazyTensorStorage  # The data that it wrapped is not there to wrap again.
    if role == "storage":
        options = {name: options[name] for name in options if name in _STORAGE_OPTIONS}
    try:
        return cls(**options)
    except TypeError as error:
        raise InputError(
            f"The saved options of the {role} are not this rbtool's: {one_line(error)}. "
            f"Upgrade rbtool, or pass {role}=..."
        ) from error


def construct(cls: Any, base: Any, *members: Any, **options: Any) -> Any:
    """Build a `cls`, which is the buffer class `base` or a subclass, from a save's options."""
    # The constructors in compat only choose parts, and the save has done that.
    only_chooses = cls.__module__ == "rbtool.compat"
    try:
        inspect.signature(base if only_chooses else cls).bind(*members, **options)
    except TypeError as error:
        raise InputError(
            f"load cannot build a {cls.__name__}: {error}. Correct the options, or build one "
            "yourself and call its loads."
        ) from error
    if not only_chooses:
        return cls(*members, **options)
    built = object.__new__(cls)
    base.__init__(built, *members, **options)
    return built
