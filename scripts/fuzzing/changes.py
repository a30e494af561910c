"""Random changes to bytes, to JSON-like values and to arrays. Each returns a description too."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

_NESTING = "$nested"
_NUMBERS = (0, 1, -1, 2, 7, 1000, 10**6, 2**31, 10**12, 2**63 - 1, 2**63, -(2**63), 10**400)
_FLOATS = (0.0, 0.5, -1.5, 3.0, 1e-320, 1e308, {"$float": "nan"}, {"$float": "inf"})
_TEXTS = (
    *("", "x", "1", "nan", "inf", "../x", "a\nb", "\0", "\ud800", "é" * 300, "{}", "${x}"),
    *("object", "float64", "bool", "bfloat16", "complex64", "datetime64[s]", "U3", "i4,i4", ">f4"),
    *("float128", "tensor", "tuple", "dict", "number", "array", "Box", "Dict", "Text", "Discrete"),
)
_OTHERS = (
    *(None, True, False, [], {}, [[]], [None], [1], [-1], ["x"], [0, 0], [1] * 70, {"x": 1}),
    *([10**5, 10**5], [2**31], [0, 2**62], [30_000, 5_000], {"$tuple": []}, {"$tuple": 1}),
    *(
        {"$bytes": "AA=="},
        {"$dict": [[1, 2]]},
        {"$dict": [[[], 2]]},
        {"$array": ["object", [1], []]},
    ),
    *({"$array": ["int64", [1], {"$bytes": "AQAAAAAAAAA="}]}, {"$scalar": ["f4", [], 10**12]}),
    *({_NESTING: 40}, {_NESTING: 400}, {_NESTING: 900}, {_NESTING: 100_000}),
)
_BYTES = (
    b"\0",
    b"\xff",
    b"\xfe",
    b"\n",
    b"\r",
    b'"',
    b",",
    b"-",
    b"9" * 30,
    b"[" * 3000,
    b"\xff" * 8,
)


def change_bytes(content: bytes, random: Random) -> tuple[bytes, str]:
    # Formats keep their structure at their ends.
    edge = int(random.expovariate(1 / 100))
    start = random.choice([random.randrange(len(content) + 1)] * 2 + [edge, len(content) - edge])
    start = max(0, min(start, len(content) - 1))
    old = content[start : start + random.choice([1, 1, 2, 4, 8, 64])]
    token = random.choice(_BYTES)
    kind, count, new = random.choice(
        [
            *[("flip a bit", 1, bytes(byte ^ 1 << random.randrange(8) for byte in old[:1]))] * 3,
            ("randomise", len(old), random.randbytes(len(old))),
            ("zero", len(old), bytes(len(old))),
            ("delete", len(old), b""),
            ("repeat", 0, old),
            ("cut", len(content), b""),
            (f"insert {token[:8]!r}", 0, token),
            (f"write {token[:8]!r}", len(token), token),
        ]
    )
    return content[:start] + new + content[start + count :], f"{kind} at byte {start}"


def change_file(path: Path, random: Random) -> str:
    """Change a file's bytes, or now and then delete it or put something else in its place."""
    content, description = change_bytes(path.read_bytes(), random)
    path.unlink()
    match random.randrange(30):
        case 0:
            description = "deleted"
        case 1:
            path.mkdir()
            description = "now a folder"
        case 2:
            path.symlink_to(path.name)
            description = "now a link to itself"
        case 3:
            path.touch()
            description = "emptied"
        case _:
            path.write_bytes(content)
    return f"{path.name}, {description}"


def change_value(root: Any, random: Random) -> str:
    """Change one entry at any depth, in place. The description starts with its path."""
    places = list(_places(root, ()))
    # Each kind of place is as likely as any other, however long the lists are.
    kinds: dict[tuple[Any, ...], list[Any]] = {}
    for place in places:
        kinds.setdefault(tuple(n for n in place[0] if isinstance(n, str)), []).append(place)
    kind = random.choice(list(kinds.values()))
    path, parent = random.choice(kind)
    key, name = path[-1], ".".join(map(str, path))
    old = parent[key]
    match random.randrange(10):
        case 0:
            del parent[key]
            return f"{name} is deleted"
        case 1 if isinstance(parent, list):
            parent.append(copy.deepcopy(old))
            return f"{name} is repeated"
        case 1:
            parent[renamed := random.choice(_TEXTS)] = parent.pop(key)
            return f"{name} is renamed {renamed!a:.40}"
        case 2 | 3:
            other, holder = random.choice(random.choice([kind, places]))
            new = holder[other[-1]]
        case 4 | 5 | 6 if type(old) is int:
            new = random.choice([old - 1, old + 1, old * 2, random.choice(_NUMBERS)])
        case 4 | 5 if isinstance(old, str):
            new = random.choice(_TEXTS)
        case _:
            new = random.choice(random.choice([_NUMBERS, _FLOATS, _TEXTS, _OTHERS, _OTHERS]))
    parent[key] = copy.deepcopy(new)
    return f"{name} = {new!a:.80}"


def to_text(value: Any, **options: Any) -> str:
    """Return the value as JSON, with the deep nesting that `json` itself would refuse to write."""
    text = json.dumps(value, separators=(",", ":"), **options)
    for depth in (40, 400, 900, 100_000):
        text = text.replace(f'{{"{_NESTING}":{depth}}}', "[" * depth + "]" * depth)
    return text


def change_array(array: np.ndarray, random: Random) -> tuple[np.ndarray, str]:
    """Return a copy of the array with one value, the shape or the dtype changed."""
    array = array.copy()
    match random.randrange(8):
        case 0:
            return array.reshape(-1)[1:], "is flat and shorter"
        case 1:
            return array[..., None], "has another axis"
        case 2:
            dtype = random.choice(["float64", "float16", "int64", "uint8", "bool", "complex64"])
            return array.astype(dtype), f"is {dtype}"
    if not array.size:
        return np.ones(3, array.dtype), "has three values"
    if array.dtype.kind == "f":
        value = random.choice([np.nan, np.inf, -np.inf, -1, 0, np.finfo(array.dtype).max])
    else:
        value = random.choice([0, 1, -1, -2, 34, 91, 255, 254, 10**6, 2**63 - 1, -(2**63)])
    position = random.choice([0, array.size - 1, random.randrange(array.size)])
    array.reshape(-1)[position] = np.array(value).astype(array.dtype)
    return array, f"has {value} at {position}"


def _places(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key), value
            yield from _places(member, (*path, key))
