"""The container of policies and checkpoints: safetensors with a JSON header and a checksum."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from rbtool.data.damage import DECODING_ERRORS, before_saving, expect_shallow
from rbtool.data.files import replace_file
from rbtool.errors import InputError, one_line


class OtherKindError(InputError):
    """The file is sound, but of a newer version or another kind."""


@dataclass(frozen=True)
class TensorFormat:
    """One kind of such file, and the newest version of it that this release knows."""

    noun: str
    version: int

    def write(self, path: Path, header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Replace `path` atomically."""
        own = {"format": f"rbtool-{self.noun}", "version": self.version}
        try:
            text = json.dumps(own | dict(header), allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"A {self.noun}'s metadata must be strict JSON: {one_line(error)}."
            ) from error
        with before_saving(f"The {self.noun}"):
            expect_shallow(json.loads(text))
        # These are copies, since safetensors refuses tensors that share memory.
        copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()}
        entries = {"rbtool": text, "sha256": _checksum(text, copies)}
        replace_file(path, safetensors.torch.save(copies, entries))

    @contextmanager
    def reading(self, path: Path) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
        """Yield the header and the tensors. What goes wrong inside the block counts as damage."""
        try:
            yield self._read(path)
        except OtherKindError:
            raise
        except OSError as error:
            raise InputError(f"Cannot read {path}: {one_line(error)}.") from error
        except (safetensors.SafetensorError, RuntimeError, *DECODING_ERRORS) as error:
            raise InputError(
                f"{path} is damaged or is not an rbtool {self.noun} ({one_line(error)}). "
                "Use another copy, or train again."
            ) from error

    def _read(self, path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with safetensors.safe_open(path, framework="pt") as opened:
            entries = opened.metadata() or {}
            if "rbtool" not in entries:
                raise ValueError("it has no rbtool header")
            tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        header = json.loads(entries["rbtool"])
        if header["format"] != f"rbtool-{self.noun}":
            if header["format"] == "rbtool-checkpoint":
                raise OtherKindError(f"{path} is a checkpoint, not a policy. Name its folder.")
            raise ValueError(f"its format is {header['format']!r}")
        if header["version"] > self.version:
            raise OtherKindError(
                f"{path} is a {self.noun} of format version {header['version']}, and this rbtool "
                f"reads up to version {self.version}. Upgrade rbtool."
            )
        if entries["sha256"] != _checksum(entries["rbtool"], tensors):
            raise ValueError("its checksum does not match")
        expect_shallow(header)
        return header, tensors


def _as_bytes(tensor: Tensor) -> bytes:
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        digest.update(_as_bytes(tensors[name]))
    return digest.hexdigest()
