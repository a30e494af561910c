"""Writing changed files under valid checksums, so that a change reaches the code behind them.

It follows docs/formats.md, and shares no code with the readers.
"""

import hashlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from scripts.fuzzing.changes import to_text


def read_manifest(folder: Path) -> dict[str, Any]:
    content = json.loads((folder / "manifest.json").read_text())
    del content["crc32"]
    return content


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    checksum = zlib.crc32(to_text(content, sort_keys=True).encode())
    (folder / "manifest.json").write_text(to_text(content | {"crc32": checksum}))


def file_entries(value: Any) -> Iterator[dict[str, Any]]:
    """Yield the parts of a manifest that describe a file."""
    if isinstance(value, dict) and "file" in value:
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from file_entries(member)


def write_array(folder: Path, name: str, array: np.ndarray) -> None:
    """Replace one of a save's files with an array that fits in one checksum block."""

    def describe(rows: int) -> str:
        shape = (rows, *array.shape[1:])
        return repr({"descr": array.dtype.str, "fortran_order": False, "shape": shape})

    size = -(-(11 + len(describe(2**63))) // 64) * 64 - 10
    header = size.to_bytes(2, "little") + f"{describe(len(array)):{size - 1}}\n".encode()
    (folder / name).write_bytes(b"\x93NUMPY\x01\x00" + header + array.tobytes())
    content = read_manifest(folder)
    for entry in file_entries(content):
        if entry["file"] == name:
            entry |= {"dtype": array.dtype.name, "shape": array.shape[1:], "rows": len(array)}
            entry["crc32"] = [zlib.crc32(array.tobytes())] if array.size else []
    write_manifest(folder, content)


def read_tensor_file(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["rbtool"])
    return header, dict(sorted(safetensors.numpy.load(path.read_bytes()).items()))


def write_tensor_file(path: Path, header: dict[str, Any], tensors: dict[str, np.ndarray]) -> None:
    text = to_text(header)
    content = text.encode() + b"".join(tensors[name].tobytes() for name in sorted(tensors))
    entries = {"rbtool": text, "sha256": hashlib.sha256(content).hexdigest()}
    path.write_bytes(safetensors.numpy.save(tensors, entries))
