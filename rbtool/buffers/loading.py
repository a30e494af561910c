"""What `load` needs, for a buffer and an ensemble: the object that a save describes."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, TypeVar

from rbtool.buffers.registry import rebuild
from rbtool.buffers.saving import saved_notes, saved_options, saved_parts
from rbtool.buffers.storages.base import Storage
from rbtool.buffers.storages.compressed import CompressedStorage
from rbtool.buffers.storages.tensor import LazyTensorStorage
from rbtool.data.disk.saved_buffer import SavedBuffer
from rbtool.data.frames import Framing
from rbtool.errors import InputError

Loaded = TypeVar("Loaded")


class Load:
    """Makes `load` a class method that, on an instance, fills it as TorchRL's does."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build, self.__doc__ = build, build.__doc__

    def __get__(self, instance: Any, owner: type[Loaded]) -> Callable[..., Loaded]:
        if instance is None:
            return self._build.__get__(owner)

        @wraps(instance.loads)
        def fill(
            path: str | os.PathLike[str],
            *,
            types: Iterable[type] = (),
            allow_pickle: bool = False,
            **options: Any,
        ) -> Any:
            if options:
                raise InputError(
                    f"load fills this buffer, so it cannot take {', '.join(options)}. "
                    f"To build a new one, call {owner.__name__}.load."
                )
            instance.loads(path, types=types, allow_pickle=allow_pickle)
            return instance

        return fill


def buffer_options(saved: SavedBuffer, given: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments: those given, and else those saved."""
    recorded = saved_options(saved)
    if "n_step" in given:
        recorded["gamma"] = given["n_step"] and recorded.get("gamma")
    options, parts = recorded | dict(given), saved_parts(saved)
    if given.get("storage") is not None and "sampler" in parts:
        parts["sampler"]["options"].pop("max_capacity", None)  # It was the other storage's.
    if options.get("storage") is None:
        options["storage"] = _storage_for(saved, parts.get("storage"))
    for role in ("writer", "sampler"):
        if role in parts and options.get(role) is None:
            options[role] = rebuild(role, parts[role])
    return options


def storage_like(saved: SavedBuffer, max_size: int | None = None) -> Storage:
    """One in memory that keeps the rows as compact as the save has them."""
    if level := saved.manifest.compression_level:
        return CompressedStorage(max_size, compression_level=level)
    return LazyTensorStorage(max_size)


def _storage_for(saved: SavedBuffer, part: Mapping[str, Any] | None) -> Storage:
    """`convert` names no storage, and appending with the default one keeps a save compressed."""
    storage = LazyTensorStorage() if part is None else rebuild("storage", part)
    is_default = type(storage) is LazyTensorStorage and storage.framing == Framing()
    return storage_like(saved, storage.max_size) if is_default else storage


def construct(cls: Any, base: Any, *members: Any, **options: Any) -> Any:
    """An instance of `cls`, which is `base` or a subclass."""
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


def warn_of_missing_code(saved: SavedBuffer, given: Mapping[str, Any], where: str = "") -> None:
    for option, names in saved_notes(saved).get("code", {}).items():
        if option not in given:
            warnings.warn(
                f"{saved.path} was saved with a {option} ({', '.join(names)}), which is code and "
                f"so not in the save. Pass {option}=...{where}, or {option}=None to go without.",
                stacklevel=3,
            )
