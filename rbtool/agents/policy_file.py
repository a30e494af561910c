"""A policy as one safetensors file. docs/cql.md describes the format."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from gymnasium import spaces
from torch import Tensor

from rbtool.agents.policy import Policy
from rbtool.data.files import replace_file
from rbtool.data.spaces import space_from_json, space_to_json
from rbtool.errors import InputError, one_line

FINAL_POLICY_FILE = "policy-final.safetensors"
FORMAT = "rbtool-policy"
VERSION = 1


class _NewerPolicyError(InputError):
    """A sound file that only a later rbtool can read."""


def save_policy(policy: Policy, path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
    """Replace `path` atomically. `metadata` must be strict JSON."""
    tensors = {name: value.cpu().contiguous() for name, value in policy.state_dict().items()}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "architecture": _architecture(policy),
        "metadata": metadata,
    }
    try:
        text = json.dumps(header, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"A policy's metadata must be strict JSON: {one_line(error)}.") from error
    entries = {"rbtool": text, "sha256": _checksum(text, tensors)}
    replace_file(Path(path), safetensors.torch.save(tensors, entries))


def load_policy(path: str | os.PathLike[str]) -> Policy:
    """Read a policy file, or a run folder's final policy, onto the CPU. No code is run from it."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= FINAL_POLICY_FILE
    if not file.is_file():
        raise InputError(f"There is no policy at {file}. Give a policy file or a finished run.")
    try:
        return _read(file)
    except _NewerPolicyError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {file}: {one_line(error)}.") from error
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{file} is damaged or is not an rbtool policy ({one_line(error)}). "
            "Use another copy, or train again."
        ) from error


def _read(file: Path) -> Policy:
    with safetensors.safe_open(file, framework="pt") as opened:
        entries = opened.metadata() or {}
        if "rbtool" not in entries:
            raise ValueError("it has no rbtool header")
        tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
    header = json.loads(entries["rbtool"])
    if header["format"] != FORMAT:
        raise ValueError(f"its format is {header['format']!r}")
    if header["version"] > VERSION:
        raise _NewerPolicyError(
            f"{file} is a policy of format version {header['version']}, and this rbtool reads up "
            f"to version {VERSION}. Upgrade rbtool."
        )
    if entries["sha256"] != _checksum(entries["rbtool"], tensors):
        raise ValueError("its checksum does not match")
    policy = Policy(
        space_from_json(header["observation_space"]),
        space_from_json(header["action_space"]),
        header["architecture"]["hidden_sizes"],
    )
    if header["architecture"] != _architecture(policy):
        raise _NewerPolicyError(
            f"{file} holds a kind of network that this rbtool lacks. Upgrade rbtool."
        )
    policy.load_state_dict(tensors)
    policy.metadata = header["metadata"]
    return policy


def _architecture(policy: Policy) -> dict[str, Any]:
    return {
        "type": "mlp",
        "hidden_sizes": list(policy.hidden_sizes),
        "activation": "relu",
        "output": "argmax" if isinstance(policy.action_space, spaces.Discrete) else "tanh",
    }


def _checksum(header: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        values = tensors[name].numpy()
        digest.update(values.astype(values.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()
