"""Choosing the number format of hidden layers."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from rbtool.agents.task import Task
from rbtool.errors import InputError

# Below this many hidden-to-hidden products per state, the casts cost about what bfloat16 saves.
MIN_PRODUCTS_FOR_BFLOAT16 = 200_000


def hidden_dtype(task: Task, hidden_sizes: Sequence[int], rows_per_state: int) -> torch.dtype:
    """Resolve `task.precision` for an update that runs each state through so many rows."""
    if task.precision == "float32":
        return torch.float32
    if task.precision == "bfloat16":
        return torch.bfloat16
    if task.precision != "auto":
        raise InputError(f"precision must be auto, float32 or bfloat16, not {task.precision!r}.")
    products = rows_per_state * sum(a * b for a, b in pairwise(hidden_sizes))
    pays = products >= MIN_PRODUCTS_FOR_BFLOAT16 and has_bfloat16(task.device)
    return torch.bfloat16 if pays else torch.float32


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False
