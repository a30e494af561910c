"""From the name of a device to the device."""

import torch

from rbtool.buffers.trees import CPU
from rbtool.errors import InputError


def resolve_device(device: str | torch.device) -> torch.device:
    """The device that a name stands for, once it is known to exist. "auto" prefers CUDA."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        resolved = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda or cuda:N.") from error
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"The device '{device}' was asked for, but torch {torch.__version__} finds "
            f"{torch.cuda.device_count() or 'no'} CUDA GPU here. Use device=cpu."
        )
    if resolved.type not in ("cpu", "cuda", "meta"):
        raise InputError(
            f"rbtool runs on the CPU and on CUDA GPUs, and not on '{device}'. Use cpu, or cuda "
            "with an NVIDIA GPU."
        )
    return resolved


def canonical_device(device: torch.device) -> torch.device:
    """One spelling for each device, so that equal ones compare equal."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return CPU if device.type == "cpu" else device
