"""Digests of the objects that a run is given in Python, which tell apart those of one name.

A digest covers an object's code and the values that it holds or reads. It leaves out what differs
between the seeds of one thing: an agent's first weights, random generators, an environment's state,
and anything called `seed`. So it is the same for an object built afresh, or in another process.
"""

import dis
import hashlib
import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.utils import RecordConstructorArgs
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rbtool.buffers.parts import StorageListener
from rbtool.config.objects import import_path

_LENGTH = 8
# Beyond this many objects, what a function reaches is data, and would take seconds to read.
_MOST_OBJECTS = 50_000
_LEFT_OUT = (
    *(type(None), random.Random, np.random.Generator, np.random.RandomState, torch.Generator),
    RemovableHandle,  # A lazy layer has these, and they are numbered through the whole process.
)
_IN_EVERY_MODULE = frozenset(vars(nn.Module()))


def digest_of(given: object, *, is_trained: bool = False) -> str:
    """Return a few hexadecimal digits that stand for what an object does.

    Args:
        is_trained: Whether its trainable weights are only a starting point, as an encoder's are.
    """
    # Each entry keeps its object alive, so that no other takes its id.
    seen: dict[int, tuple[object, bytes]] = {}

    def digest(value: Any) -> bytes:
        if isinstance(value, _LEFT_OUT):
            return b"none"
        if isinstance(value, bytes):
            return hashlib.sha256(value).digest()
        if isinstance(value, str | int | float):
            return digest(ascii(value).encode())
        if id(value) not in seen:
            if len(seen) == _MOST_OBJECTS:
                return b"more"
            seen[id(value)] = value, b"itself"
            parts = []
            with suppress(Exception):  # What cannot be read, such as a lock, goes by its class.
                parts = [digest(part) for part in _parts_of(value, is_trained)]
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
            seen[id(value)] = value, digest(b"".join([type(value).__name__.encode(), *parts]))
        return seen[id(value)][1]

    return digest(given).hex()[:_LENGTH]


def _parts_of(value: Any, is_trained: bool) -> Iterable[Any]:
    """Return the values that make an object what it is."""
    match value:
        case type() | FunctionType() if path := import_path(value):
            return [path]
        case ModuleType():
            return [value.__name__]
        case type():
            members = vars(value).items()
            own = {name: one for name, one in members if name[:2] != "__" or callable(one)}
            return [value.__name__, value.__bases__, own]
        case FunctionType():
            parameters = inspect.signature(value, follow_wrapped=False).parameters.values()
            defaults = {one.name: one.default for one in parameters}
            return [value.__code__, defaults, dict(_variables_read(value, value.__code__))]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case nn.Module():
            own = {name: one for name, one in vars(value).items() if name not in _IN_EVERY_MODULE}
            tensors = [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
            return [type(value), own, tensors, list(value.named_children())]
        case Tensor() if is_trained and value.requires_grad:
            return [value.shape]
        case Tensor():
            cells = value.detach().cpu().contiguous().flatten()
            return [value.shape, cells.view(torch.uint8).numpy().tobytes()]
        case gymnasium.Wrapper() if isinstance(value, RecordConstructorArgs):
            return [type(value), value._saved_kwargs, value.env]
        case gymnasium.Env():
            return [type(value), _arguments_of(value), getattr(value.unwrapped.spec, "kwargs", {})]
        case StorageListener():
            return [type(value), _arguments_of(value)]
        case dict():
            return [entry for entry in value.items() if entry[0] != "seed"]
        case list() | tuple() | set() | frozenset():
            return value
        case Iterator():  # It is used up as it goes, and reading it here would do that too.
            return []
    reduced = value.__reduce_ex__(4)  # This is what `copy` and `pickle` go by.
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _arguments_of(stateful: object) -> dict[str, Any]:
    """Return the attributes that are named as in the constructor. Others may change with use."""
    names = inspect.signature(type(stateful)).parameters
    return {name: getattr(stateful, name, getattr(stateful, f"_{name}", None)) for name in names}


def _variables_read(function: FunctionType, code: CodeType) -> Iterator[tuple[Any, Any]]:
    """Yield the name and the value of each outer variable that a function's code reads.

    Of `args.width` or `config["width"]` it is only that entry, as others may differ for each run.
    """
    cells = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            cells[name] = cell.cell_contents
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_DEREF": cells}
    for load, following in pairwise(dis.get_instructions(code)):
        if isinstance(load.argval, CodeType):
            yield from _variables_read(function, load.argval)
        elif load.opname in scopes and load.argval in scopes[load.opname]:
            name, value = load.argval, scopes[load.opname][load.argval]
            entries = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            picks = following.opname in ("LOAD_ATTR", "LOAD_CONST") and following.argval in entries
            if picks and not isinstance(value, ModuleType):
                yield (name, following.argval), {following.argval: entries[following.argval]}
            else:
                yield name, value
