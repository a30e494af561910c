"""A policy as one safetensors file. docs/formats.md describes the format."""

import os
from pathlib import Path
from typing import Any, Literal, TypeAlias

from gymnasium import spaces

from rbtool.agents.policy import Policy
from rbtool.agents.tensor_file import NewerFileError, TensorFormat
from rbtool.data.spaces import space_from_json, space_to_json
from rbtool.errors import InputError

Which: TypeAlias = Literal["final", "best"]
POLICY_FILES = {"final": "policy-final.safetensors", "best": "policy-best.safetensors"}
POLICY = TensorFormat("policy", version=1)


def save_policy(policy: Policy, path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
    """Replace `path` atomically. `metadata` must be strict JSON."""
    header = {
        "observation_space": space_to_json(policy.observation_space),
        "action_space": space_to_json(policy.action_space),
        "architecture": _architecture(policy),
        "metadata": metadata,
    }
    POLICY.write(Path(path), header, policy.state_dict())


def load_policy(path: str | os.PathLike[str], checkpoint: Which | None = None) -> Policy:
    """Read a policy file, or a run's policy, onto the CPU. No code is run from it.

    Args:
        checkpoint: Which of a run's policies; by default the final one.
    """
    file = _locate(Path(path).expanduser(), checkpoint)
    with POLICY.reading(file) as (header, tensors):
        policy = Policy(
            space_from_json(header["observation_space"]),
            space_from_json(header["action_space"]),
            header["architecture"]["hidden_sizes"],
            takes_mask=header["architecture"]["takes_mask"],
        )
        if header["architecture"] != _architecture(policy):
            raise NewerFileError(
                f"{file} holds a kind of network that this rbtool lacks. Upgrade rbtool."
            )
        policy.load_state_dict(tensors)
        policy.metadata = dict(header["metadata"])
    if checkpoint not in (None, held := policy.metadata.get("checkpoint", "final")):
        raise InputError(f"{file} holds a {held} policy. For the {checkpoint} one, name its run.")
    return policy


def _locate(path: Path, checkpoint: Which | None) -> Path:
    if checkpoint not in (None, *POLICY_FILES):
        raise InputError(f"checkpoint must be final or best, not {checkpoint!r}.")
    file = path / POLICY_FILES[checkpoint or "final"] if path.is_dir() else path
    if file.is_file():
        return file
    if (path / POLICY_FILES["final"]).is_file():
        raise InputError(
            f"{path} has no best policy, since it was never evaluated in an environment. "
            "Use the final one."
        )
    if job := min(path.glob(f"*/{POLICY_FILES['final']}"), default=None):
        raise InputError(f"{path} holds runs, and is none itself. Name one, such as {job.parent}.")
    raise InputError(f"There is no policy at {file}. Give a policy file or a finished run.")


def _architecture(policy: Policy) -> dict[str, Any]:
    return {
        "type": "mlp",
        "images": [image.to_json() for image in policy.encoder.vision.images],
        "hidden_sizes": list(policy.hidden_sizes),
        "activation": "relu",
        "output": "argmax" if isinstance(policy.action_space, spaces.Discrete) else "tanh",
        "takes_mask": policy.takes_mask,
    }
