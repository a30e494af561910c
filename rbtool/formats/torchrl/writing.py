"""Writing a dump that a TorchRL `ReplayBuffer` with a tensor or memmap storage `loads`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rbtool.data.steps import MISSING, TERMINATED, Key, Steps, dotted
from rbtool.data.values import dtype_name, named_dtype
from rbtool.formats.torchrl.files import (
    BUFFER_FILE,
    DTYPES,
    METADATA_KEY,
    STORAGE_FILE,
    TENSORDICT_FILE,
    WRITER_FILE,
    file_name,
)
from rbtool.formats.writing import Export
from rbtool.wording import counted, quoted_list

_TENSORDICT = "<class 'tensordict._td.TensorDict'>"
_RESERVED_NAMES = {"shape", "device", "_type", "_tensordict", TENSORDICT_FILE, STORAGE_FILE}


def write_torchrl(export: Export, path: Path) -> list[str]:
    """The storage is exactly full, with the episodes one after another."""
    steps, storage = int(export.lengths.sum()), path / "storage"
    not_tensors = [
        key for key, field in export.fields.items() if dtype_name(field[0]) not in DTYPES
    ]
    misnamed = [key for key in export.fields if _RESERVED_NAMES.intersection(key)]
    keys = [key for key in export.fields if key not in not_tensors and key not in misnamed]

    for prefix, entries in _describe(export, keys, steps).items():
        _write_json(storage.joinpath(*map(file_name, prefix), TENSORDICT_FILE), entries)
    files = {key: Path(f"{storage.joinpath(*map(file_name, key))}.memmap") for key in keys}
    lost = 0
    for chunk in export.data.chunks():
        lost += _count_lost_successors(chunk)
        # Opened anew each time, since there may be more fields than a process can hold open.
        for key, file in files.items():
            dtype = named_dtype(dtype_name(export.fields[key][0]))
            with file.open("ab") as stream:
                stream.write(
                    np.ascontiguousarray(chunk[key], dtype).reshape(-1).view(np.uint8).data
                )

    _write_json(storage / STORAGE_FILE, {"metadata": {}, "is_pytree": False, "len": steps})
    _write_json(path / WRITER_FILE, {"cursor": 0, "write_count": steps})
    metadata = export.data.metadata.to_json()
    _write_json(path / BUFFER_FILE, {"batch_size": None, METADATA_KEY: metadata})

    sentences = [
        f"TorchRL loads the dump only into a storage of exactly {counted(steps, 'step')}, such as "
        f"LazyMemmapStorage({steps}). Loading clears the buffer's batch size, so pass one to "
        "sample()."
    ]
    if not_tensors:
        sentences.append(
            f"No tensor holds {quoted_list(map(dotted, not_tensors))}, so it was left out."
        )
    if misnamed:
        sentences.append(
            f"TensorDict reserves a name in {quoted_list(map(dotted, misnamed))}, so it was "
            "left out. Rename it to keep it."
        )
    if lost:
        sentences.append(
            f"TorchRL's losses ignore 'next.missing', so they would take the observation as its "
            f"own successor in {counted(lost, 'step')}. Leave those rows out of value updates."
        )
    if isinstance(export.action_space, spaces.Discrete):
        sentences.append(
            "Actions are integers, where TorchRL defaults to one-hot vectors. Use "
            "categorical_action_encoding=True in GymEnv, and action_space='categorical' in losses."
        )
    return sentences


def _describe(export: Export, keys: list[Key], steps: int) -> dict[Key, dict[str, Any]]:
    """What the JSON of the storage, and of each TensorDict nested in it, holds."""
    folders: dict[Key, dict[str, Any]] = {(): {}}
    for key in keys:
        for depth in range(1, len(key)):
            folders[key[: depth - 1]][key[depth - 1]] = {"type": "TensorDict"}
            folders.setdefault(key[:depth], {})
        dtype, shape = export.fields[key]
        folders[key[:-1]][key[-1]] = {
            "device": "cpu",
            "shape": [steps, *shape],
            "dtype": f"torch.{dtype_name(dtype)}",
            "is_nested": False,
        }
    own = {"shape": [steps], "device": "cpu", "_type": _TENSORDICT}
    return {prefix: entries | own for prefix, entries in folders.items()}


def _count_lost_successors(steps: Steps) -> int:
    if MISSING not in steps:
        return 0
    return int(np.count_nonzero(steps[MISSING] > steps.get(TERMINATED, False)))


def _write_json(file: Path, content: dict[str, Any]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content))
