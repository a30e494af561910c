"""`export`: writing a trained policy as a program that runs without rbtool."""

import os
from pathlib import Path
from typing import Any

from rbtool.config.preprocessing import require_exportable
from rbtool.data.files import require_apart, require_free, write_output
from rbtool.errors import InputError
from rbtool.evaluation.export import interface, to_onnx, to_torch_export
from rbtool.models.policy import Policy
from rbtool.models.policy_file import Which
from rbtool.models.saved_module import UntrustedError
from rbtool.options import Flag, PathArgument, entry_point
from rbtool.training.run import Run

_FORMATS = {".onnx": ("onnx", to_onnx), ".pt2": ("torch.export", to_torch_export)}


@entry_point
def export(
    run: PathArgument,
    target: PathArgument,
    *,
    checkpoint: Which | None = None,
    overwrite: Flag = False,
    familiar: Flag | None = None,
) -> dict[str, Any]:
    """Export a policy, and return what `rbtool export --json` prints.

    Args:
        run: A run's folder, or a policy file.
        target: A file whose name ends in .onnx, or in .pt2 for a `torch.export` program.
        familiar: Whether the program gives that flag. By default it does, except that a .pt2 of
            a policy without a memory returns only its action, and no tuple.
    """
    file = Path(target).expanduser()
    if file.suffix.lower() not in _FORMATS:
        raise InputError(f"{file} must end in .onnx, or in .pt2 for a torch.export program.")
    require_free(file, overwrite)
    source = Run(Path(run).expanduser())
    if source.path.is_file():
        require_apart(file, [source.path])
    format, encode = _FORMATS[file.suffix.lower()]
    policy = _traceable_policy(source, checkpoint)
    require_exportable(policy, source.path)
    if familiar is None:
        familiar = format == "onnx" or policy.has_memory
    write_output(file, encode(policy, familiar))
    origin = {"run": os.fspath(run), "checkpoint": policy.metadata.get("checkpoint", "final")}
    return {"path": str(file), "format": format, **origin, **interface(policy, familiar)}


def _traceable_policy(source: Run, checkpoint: Which | None) -> Policy:
    try:
        policy = source.policy(checkpoint)
    except UntrustedError as error:
        raise InputError(
            f"{source} cannot be exported, since its network cannot be traced: {error.cause}. "
            "Write it with tensor operations, such as torch.where in place of `if`. Or use the "
            "policy through rbtool.load_policy, with trust=True."
        ) from None
    if policy.is_random:
        raise InputError(
            f"{source} cannot be exported, since its network draws random numbers when it acts, "
            "and no export could be checked against it. Draw them only `if self.training`, or keep "
            "fixed noise in a buffer."
        )
    return policy
