"""Reading pickles of NumPy arrays and plain containers, without running anything they name."""

import io
import pickle
import re
from typing import Any

import numpy as np

from rbtool.data import limits
from rbtool.data.steps import Array

_MOST_MEMBERS = 10**7


class NotPlainPickleError(Exception):
    """The pickle names a class or function that only a full load could use."""


def load_plain(content: bytes) -> Any:
    """Raises ValueError if the pickle is damaged."""
    try:
        return _Builder().build(_Unpickler(io.BytesIO(content)).load())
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
        known = {"_frombuffer", "_reconstruct", "dtype", "ndarray", "scalar"}
        if module.partition(".")[0] == "numpy" and name in known:
            return type(name, (_Call,), {"name": name})
        raise NotPlainPickleError(f"{module}.{name}")


class _Builder:
    """Counts what it builds, since a short pickle can refer to one list many times over."""

    def __init__(self) -> None:
        self._members = 0

    def build(self, value: Any, depth: int = 0) -> Any:
        self._members += 1
        if depth > limits.MOST_DEPTH or self._members > _MOST_MEMBERS:
            raise ValueError("it is nested too deeply")
        if isinstance(value, dict):
            return {name: self.build(member, depth + 1) for name, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.build(member, depth + 1) for member in value]
        if not isinstance(value, _Call):
            return value
        if value.name == "scalar":
            dtype, content = value.arguments
            return _array(content, dtype, (), "C")
        if value.name == "_frombuffer":
            return _array(*value.arguments)
        _, shape, dtype, by_column, content = value.state
        if isinstance(content, list):  # An array of objects.
            return self.build(content, depth + 1)
        return _array(content, dtype, shape, "F" if by_column else "C")


def _array(content: bytes, dtype: _Call, shape: tuple[int, ...], order: Any) -> Array:
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if not re.fullmatch(r"[<>|=][biufU][0-9]+", byte_order + code):
        raise NotPlainPickleError(f"an array of dtype {code}")
    return np.frombuffer(content, byte_order + code).reshape(shape, order=order)
