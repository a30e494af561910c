"""Arrays as what a state dict may hold: tensors and plain containers."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from torch import Tensor

from rbtool.buffers.copies import copy_objects
from rbtool.buffers.leaves import to_host, to_tensor
from rbtool.data import values
from rbtool.data.frames import ArrayFrames, FrameColumn, Frames, PackedFrames
from rbtool.data.steps import Key


def pack_rows(columns: Mapping[Key, Any]) -> dict[Key, Any]:
    """Fields that share frames share one dict of them, which `torch.save` writes once."""
    shared = cache(_pack_frames)
    return {
        key: {"$frames": shared(rows.frames), "numbers": pack(rows.numbers)}
        if isinstance(rows, FrameColumn)
        else pack(rows)
        for key, rows in columns.items()
    }


def unpack_rows(packed: Mapping[Key, Any]) -> dict[Key, Any]:
    columns, shared = {}, dict[int, Frames]()
    for key, rows in packed.items():
        if isinstance(rows, dict) and (frames := rows.get("$frames")):
            if id(frames) not in shared:
                shared[id(frames)] = _unpack_frames(frames)
            columns[key] = FrameColumn(unpack(rows["numbers"]), shared[id(frames)])
        else:
            columns[key] = unpack(rows)
    return columns


def is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (
        value.dtype.kind in "biufc" or value.dtype == values.BFLOAT16
    )


def pack(value: Any) -> Any:
    if is_numeric(value):
        return to_tensor(value)
    if isinstance(value, np.ndarray):
        cells = [_pack_cell(cell) for cell in value.ravel().tolist()]
        return {"$cells": cells, "shape": value.shape, "dtype": value.dtype.name}
    return value


def unpack(value: Any) -> Any:
    if isinstance(value, Tensor):
        return to_host(value).copy()
    if isinstance(value, dict) and "$cells" in value:
        cells = copy_objects(np.fromiter(map(_unpack_cell, value["$cells"]), object))
        return cells.astype(value["dtype"]).reshape(value["shape"])
    return value


def _pack_cell(cell: Any) -> Any:
    """A cell may hold NumPy arrays, which `torch.load` would refuse."""
    try:
        return values.to_json(cell)
    except values.NotPlainError:
        return (cell,)


def _unpack_cell(packed: Any) -> Any:
    return packed[0] if isinstance(packed, tuple) else values.from_json(packed)


def _pack_frames(frames: Any) -> dict[str, Any]:
    if isinstance(frames, ArrayFrames):
        return {"array": pack(frames.array)}
    form = {"dtype": values.dtype_name(frames.dtype), "shape": frames.shape}
    return {**form, "zstd": pack(frames.content), "ends": pack(frames.ends)}


def _unpack_frames(packed: Mapping[str, Any]) -> Frames:
    if "array" in packed:
        return ArrayFrames(unpack(packed["array"]))
    dtype, shape = values.named_dtype(packed["dtype"]), tuple(packed["shape"])
    return PackedFrames(dtype, shape, unpack(packed["zstd"]), unpack(packed["ends"]))
