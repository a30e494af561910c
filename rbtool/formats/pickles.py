"""Reading pickles of NumPy arrays and plain containers, without running anything they name."""

import io
import math
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array
from rbtool.formats.files import first_bytes

_MOST_MEMBERS = 10**7
_NUMPY_NAMES = ("_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar")
# Older protocols spell these values as calls.
_BUILTIN_NAMES = ("bytearray", "bytes", "complex", "frozenset", "set")


class NotPlainPickleError(Exception):
    """The pickle names a class or function that only a full load could use."""


def is_pickle(path: Path) -> bool:
    return first_bytes(path, 1) == pickle.PROTO


def load_plain(content: bytes) -> Any:
    """Load a pickle of plain values, or raise `ValueError` if it is damaged.

    Tuples become lists, except in keys and sets.
    """
    try:
        return _PlainBuilder().build(_PlainUnpickler(io.BytesIO(content), encoding="latin1").load())
    except NotPlainPickleError:
        raise
    except Exception as error:  # The unpickler passes on whatever bad input causes.
        raise ValueError(f"a pickle cannot be read ({error or type(error).__name__})") from error


class _RecordedCall:
    """Stands in for a call that a pickle makes, so that NumPy never sees unchecked arguments."""

    name: str

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if (
            (module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES)
            or (module in ("builtins", "__builtin__") and name in _BUILTIN_NAMES)
            or (module, name) == ("_codecs", "encode")
        ):
            return type(name, (_RecordedCall,), {"name": name})
        raise NotPlainPickleError(f"{module}.{name}")


class _PlainBuilder:
    """Turns recorded calls into values.

    It counts what it builds, since a short pickle can refer to one list many times over.
    """

    def __init__(self) -> None:
        self._members = 0
        self._encoded: dict[str, bytes] = {}

    def build(self, value: Any, depth: int = 0, *, is_key: bool = False) -> Any:
        self._count(1, depth)
        depth += 1
        if isinstance(value, dict):
            return {
                self.build(name, depth, is_key=True): self.build(member, depth)
                for name, member in value.items()
            }
        if isinstance(value, list | tuple):
            members = [self.build(member, depth, is_key=is_key) for member in value]
            return tuple(members) if is_key else members
        if isinstance(value, set | frozenset):
            return type(value)(self.build(member, depth, is_key=True) for member in value)
        if isinstance(value, type):
            raise NotPlainPickleError(f"the class {value.__name__}")
        return self._call(value, depth) if isinstance(value, _RecordedCall) else value

    def _count(self, members: int, depth: int) -> None:
        self._members += members
        if depth > limits.MOST_DEPTH or self._members > _MOST_MEMBERS:
            raise ValueError("it is nested too deeply")

    def _call(self, call: _RecordedCall, depth: int) -> Any:
        match call.name, call.arguments:
            case (("set" | "frozenset"), [members]):
                kind = set if call.name == "set" else frozenset
                return kind(self.build(member, depth, is_key=True) for member in members)
            case "complex", [float(real), float(imaginary)]:
                return complex(real, imaginary)
            case (("bytes" | "bytearray" | "encode"), _):
                return self._bytes(call)
            case "scalar", [dtype, content]:
                return _array(self._bytes(content), dtype, (), "C")[()]
            case "_frombuffer", [content, dtype, shape, "K", axes]:
                return _array(self._bytes(content), dtype, shape, "C").transpose(axes)
            case "_frombuffer", [content, dtype, shape, order, *_]:
                return _array(self._bytes(content), dtype, shape, order)
            case "_reconstruct", _:
                _, shape, dtype, by_column, content = call.state
                if dtype.arguments[0] in ("O4", "O8"):
                    return self._objects(content, shape, depth)
                return _array(self._bytes(content), dtype, shape, "F" if by_column else "C")
        raise NotPlainPickleError(call.name)

    def _objects(self, members: list[Any], shape: tuple[int, ...], depth: int) -> Array:
        """Build an array of objects. A pickle always lists their members in C order."""
        if not members:  # Its other axes still cost memory as lists.
            self._count(math.prod(filter(None, shape)), depth)
        built = (self.build(member, depth) for member in members)
        return np.fromiter(built, object, len(members)).reshape(shape)

    def _bytes(self, content: Any) -> Any:
        """Return bytes, which pickles before protocol 3 store as Latin-1 text."""
        if isinstance(content, _RecordedCall):
            match content.name, content.arguments:
                case (("bytes" | "bytearray"), []):
                    return b""
                case ("encode", [str(text), "latin1"]) | ("bytearray", [text]):
                    return self._bytes(text)
            raise NotPlainPickleError(content.name)
        if isinstance(content, str):
            if content not in self._encoded:
                self._encoded[content] = content.encode("latin1")
            return self._encoded[content]
        return content


def _array(content: bytes, dtype: _RecordedCall, shape: tuple[int, ...], order: Any) -> Array:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not re.fullmatch(r"[<>|=][biufcSU][0-9]+", byte_order + code):
        raise NotPlainPickleError(f"an array of dtype {code}")
    if code in ("S0", "U0") and shape == ():  # Empty text has no bytes to view.
        return np.zeros((), code)
    return np.frombuffer(content, byte_order + code).reshape(shape, order=order)
