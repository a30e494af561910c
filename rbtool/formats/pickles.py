"""Reading pickles of NumPy arrays and plain containers, without running anything they name."""

import io
import math
import pickle
import re
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array

_MOST_MEMBERS = 10**7
_NUMPY_NAMES = ("_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar")
# Older protocols spell these values as calls.
_BUILTIN_NAMES = ("bytearray", "bytes", "complex", "frozenset", "set")


class NotPlainPickleError(Exception):
    """The pickle names a class or function that only a full load could use."""


def load_plain(content: bytes) -> Any:
    """Tuples become lists, except in keys and sets. Raises ValueError for a damaged pickle."""
    try:
        return _Builder().build(_Unpickler(io.BytesIO(content), encoding="latin1").load())
    except NotPlainPickleError:
        raise
    except Exception as error:  # The unpickler passes on whatever bad input causes.
        raise ValueError(f"a pickle cannot be read ({error or type(error).__name__})") from error


class _Call:
    """Only records its arguments and state, so NumPy never sees them unchecked."""

    name: str

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return dict
        if (
            (module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES)
            or (module in ("builtins", "__builtin__") and name in _BUILTIN_NAMES)
            or (module, name) == ("_codecs", "encode")
        ):
            return type(name, (_Call,), {"name": name})
        raise NotPlainPickleError(f"{module}.{name}")


class _Builder:
    """Counts what it builds, since a short pickle can refer to one list many times over."""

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
        return self._call(value, depth) if isinstance(value, _Call) else value

    def _count(self, members: int, depth: int) -> None:
        self._members += members
        if depth > limits.MOST_DEPTH or self._members > _MOST_MEMBERS:
            raise ValueError("it is nested too deeply")

    def _call(self, call: _Call, depth: int) -> Any:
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
        """They are listed in C order, however the array lay in memory."""
        if not members:  # Its other axes still cost memory as lists.
            self._count(math.prod(filter(None, shape)), depth)
        built = (self.build(member, depth) for member in members)
        return np.fromiter(built, object, len(members)).reshape(shape)

    def _bytes(self, content: Any) -> Any:
        """Before protocol 3, bytes are stored as Latin-1 text."""
        if isinstance(content, _Call):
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


def _array(content: bytes, dtype: _Call, shape: tuple[int, ...], order: Any) -> Array:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not re.fullmatch(r"[<>|=][biufcSU][0-9]+", byte_order + code):
        raise NotPlainPickleError(f"an array of dtype {code}")
    if code in ("S0", "U0") and shape == ():  # Empty text has no bytes to view.
        return np.zeros((), code)
    return np.frombuffer(content, byte_order + code).reshape(shape, order=order)
