"""Writing a trained policy as a program that runs without rbtool."""

import logging
import os
from pathlib import Path
from typing import Any

from rbtool.agents.policy_file import Which, load_policy
from rbtool.data.files import write_output
from rbtool.errors import InputError
from rbtool.evaluation.export import interface, is_blurred_by_float32, to_onnx, to_torch_export

logger = logging.getLogger(__name__)

_FORMATS = {".onnx": ("onnx", to_onnx), ".pt2": ("torch.export", to_torch_export)}


def export(
    run: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    checkpoint: Which | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """What `rbtool export --json` does and prints.

    Args:
        run: A run's folder, or a policy file.
        target: A file whose name ends in .onnx, or in .pt2 for a `torch.export` program.
    """
    file = Path(target).expanduser()
    if file.suffix.lower() not in _FORMATS:
        raise InputError(f"{file} must end in .onnx, or in .pt2 for a torch.export program.")
    if file.is_dir() or (file.exists() and not overwrite):
        fix = "" if file.is_dir() else ", or pass --overwrite"
        raise InputError(f"{file} already exists. Use another name{fix}.")
    format, encode = _FORMATS[file.suffix.lower()]
    policy = load_policy(run, checkpoint)
    write_output(file, encode(policy))
    if is_blurred_by_float32(policy):
        logger.warning(
            "An observation varies too little for its size to survive float32, so the program's "
            "actions will differ from the policy's. Subtract that column's offset, and train again."
        )
    source = {"run": os.fspath(run), "checkpoint": policy.metadata.get("checkpoint", "final")}
    return {"path": str(file), "format": format, **source, **interface(policy)}
