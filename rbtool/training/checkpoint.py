"""All that a run needs to go on, as one file. docs/formats.md describes the format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from rbtool.agents.protocol import Agent
from rbtool.agents.tensor_file import TensorFormat
from rbtool.data import values
from rbtool.data.metadata import Metadata
from rbtool.errors import InputError, one_line
from rbtool.training.health import DivergenceError

CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT = TensorFormat("checkpoint", version=1)
_RUINED = 1e10  # No learning rate brings a network back from weights of this size.
_TENSOR = "$tensor"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    problem: Metadata
    """The spaces, before any frame stack, and the environment."""
    facts: dict[str, Any]
    """What the run's policies hold as their metadata."""
    state: dict[str, Any]

    def save(self) -> None:
        tensors: dict[str, Tensor] = {}
        try:
            state = values.to_json(_without_tensors(self.state, "", tensors))
        except values.NotPlainError as error:
            raise InputError(
                f"A state_dict holds {error}. Keep it to tensors, arrays and plain values."
            ) from error
        for name, tensor in tensors.items():
            is_ruined = name.endswith("weights") and not (tensor.abs() < _RUINED).all()
            if name.startswith("agent") and (is_ruined or tensor.isnan().any()):
                raise DivergenceError("a weight is huge or NaN")
        header = {"problem": self.problem.to_json(), "facts": self.facts, "state": state}
        CHECKPOINT.write(self.path, header, tensors)

    @classmethod
    def load(cls, run: Path) -> Self:
        path = run / CHECKPOINT_FILE
        if not path.is_file():
            raise InputError(
                f"{run} holds no {CHECKPOINT_FILE}. Name the folder of a run that saved one; an "
                "agent of your own needs state_dict and load_state_dict for that."
            )
        with CHECKPOINT.reading(path) as (header, tensors):
            state = _with_tensors(values.from_json(header["state"]), tensors)
            return cls(path, Metadata.from_json(header["problem"]), header["facts"], state)

    def restore(self, agent: Agent, *, keep_random: bool) -> None:
        """With `keep_random`, the agent goes on with the stream of its own seed."""
        if not is_resumable(agent):
            raise InputError(f"{type(agent).__name__} has no load_state_dict. Give it one.")
        state, own = dict(self.state["agent"]), agent.state_dict()  # type: ignore[attr-defined]
        if state.keys() <= own.keys():  # What a new option or a subclass adds starts fresh.
            state = own | state
        if keep_random and "random" in own:
            state["random"] = own["random"]
        try:
            agent.load_state_dict(state)  # type: ignore[attr-defined]
            agent.policy.load_state_dict(self.state["policy"])
        except (ValueError, LookupError, RuntimeError) as error:
            cause = one_line(error) if isinstance(error, InputError) else "its networks differ"
            raise InputError(
                f"{self.path}, of {self.facts['agent']}, does not fit this {type(agent).__name__}: "
                f"{cause}. Use the agent, hidden_sizes and frame_stack that made it."
            ) from error


def is_resumable(agent: Agent) -> bool:
    return hasattr(agent, "state_dict") and hasattr(agent, "load_state_dict")


def _without_tensors(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value
        return {_TENSOR: name}
    prefix = name and f"{name}."
    if isinstance(value, Mapping):
        return {k: _without_tensors(v, f"{prefix}{k}", tensors) for k, v in value.items()}
    if type(value) in (list, tuple):
        return type(value)(
            _without_tensors(v, f"{prefix}{n}", tensors) for n, v in enumerate(value)
        )
    return value


def _with_tensors(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, dict):
        if value.keys() == {_TENSOR}:
            return tensors[value[_TENSOR]].clone()
        return {key: _with_tensors(member, tensors) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(member, tensors) for member in value)
    return value
