"""Plain Python and NumPy values as strict JSON, with their types kept.

What JSON lacks, such as a tuple, NaN or an array, becomes an object with one key that starts with
"$". docs/formats.md lists those keys.
"""

import base64
import json
import math
from typing import Any

import numpy as np

from rbtool.data.damage import MOST_NESTING, MalformedError, expect_shallow

BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""NumPy has no bfloat16, so its bits travel under this dtype."""


class NotPlainError(TypeError):
    """Raised for a value that only pickle could store."""


class Reference(str):
    """The text of a config's interpolation, as opposed to text that only looks like one."""


def to_json(value: Any) -> Any:
    """Return a value in a form that `json` can write, or raise `NotPlainError`."""
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is Reference:
        return str(value)
    if kind is float:
        return value if math.isfinite(value) else {"$float": str(value)}
    if kind is list:
        return [to_json(element) for element in value]
    if kind is tuple:
        return {"$tuple": [to_json(element) for element in value]}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind is dict:
        if all(type(name) is str and not name.startswith("$") for name in value):
            return {name: to_json(element) for name, element in value.items()}
        return {"$dict": [[to_json(name), to_json(element)] for name, element in value.items()]}
    if kind is np.ndarray or isinstance(value, np.generic):
        return {"$array" if kind is np.ndarray else "$scalar": _array_to_json(np.asarray(value))}
    raise NotPlainError(f"a value of type {kind.__name__}")


def from_json(entry: Any) -> Any:
    """Return the value that `to_json` encoded."""
    match entry:
        case list():
            return [from_json(element) for element in entry]
        case {"$float": text}:
            return float(text)
        case {"$tuple": elements}:
            return tuple(from_json(element) for element in elements)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$dict": pairs}:
            return {from_json(name): from_json(element) for name, element in pairs}
        case {"$array": array}:
            return _array_from_json(*array)
        case {"$scalar": array}:
            return _array_from_json(*array)[()]
        case dict():
            return {name: from_json(element) for name, element in entry.items()}
    return entry


def to_text(value: Any) -> str:
    """Return a value as JSON text, or raise `NotPlainError` if it could not be read back."""
    try:
        text = json.dumps(entry := to_json(value))
        _expect_shallow(text, entry)
    except (RecursionError, MalformedError):
        raise NotPlainError(f"a value that is nested more than {MOST_NESTING} deep") from None
    return text


def from_text(text: str) -> Any:
    entry = json.loads(text)
    _expect_shallow(text, entry)
    return from_json(entry)


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def named_dtype(name: str) -> np.dtype[Any]:
    """Return the dtype of a saved name, or raise ValueError if rbtool saves no such dtype."""
    if name == "bfloat16":
        return BFLOAT16
    dtype = np.dtype(name)
    if dtype.kind not in "biufcmMO" or not dtype.isnative:
        raise ValueError(f"unsupported dtype {name!r}")
    return dtype


def _expect_shallow(text: str, entry: Any) -> None:
    if text.count("[") + text.count("{") > MOST_NESTING:  # Quicker than walking it.
        expect_shallow(entry)


def _array_to_json(array: np.ndarray[Any, Any]) -> list[Any]:
    if array.dtype.kind in "OU":
        return ["object", list(array.shape), to_json(array.ravel().tolist())]
    if array.dtype.kind not in "biufcmM" and array.dtype != BFLOAT16:
        raise NotPlainError(f"an array of dtype {array.dtype}")
    name = dtype_name(array.dtype)
    return [name, list(array.shape), to_json(array.astype(named_dtype(name)).tobytes())]


def _array_from_json(name: str, shape: list[int], content: Any) -> np.ndarray[Any, Any]:
    if name == "object":
        return np.fromiter(from_json(content), object).reshape(shape)
    return np.frombuffer(from_json(content), named_dtype(name)).reshape(shape).copy()
