"""A checkpoint: all that a run needs to go on, as one file. docs/formats.md has the format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NotRequired, Protocol, Self, TypeGuard

import torch
from pydantic import InstanceOf
from torch import Tensor
from typing_extensions import TypedDict

from rbtool.agents.base import Agent, BaseAgent
from rbtool.data import values
from rbtool.data.damage import LARGEST_COUNT, MalformedError, SavedCount, SavedCountOrZero, expect
from rbtool.data.metadata import Metadata
from rbtool.errors import DivergenceError, InputError, one_line
from rbtool.models.policy_file import expect_backed, load_weights
from rbtool.models.run_facts import RunFacts, expect_checkpoint_facts
from rbtool.models.state import random_state_kept, set_plain_random_state
from rbtool.models.tensor_file import TensorFormat
from rbtool.options import Finite, Range, Wanted
from rbtool.training.module_agent import ModuleAgent, unwrapped

CHECKPOINT_FILE = "checkpoint.safetensors"
CHECKPOINT = TensorFormat("checkpoint", version=2)
_RUINED = 1e10  # No learning rate brings a network back from weights of this size.
_TENSOR = "$tensor"


class _SavedLoop(TypedDict):
    step: SavedCountOrZero
    logged_at: Annotated[int, Range(-1, LARGEST_COUNT)]
    evaluated_at: Annotated[int, Range(-1, LARGEST_COUNT)]
    latest: dict[str, InstanceOf[float]]
    sums: dict[str, Annotated[tuple[Finite, SavedCount], Wanted("a sum and a count")]]
    torch: Tensor
    random: NotRequired[tuple[Any, Any]]


class _SavedCollector(TypedDict):
    frames: SavedCountOrZero
    episodes: SavedCountOrZero
    next_episode_id: SavedCountOrZero
    seed: Annotated[int, Range(0, 2**64)]
    policy: Annotated[dict[Any, Any], Wanted("empty", lambda weights: not weights)]


class _SavedRun(TypedDict):
    agent: dict[Any, Any]
    policy: dict[str, Tensor]
    loop: _SavedLoop
    samplers: Sequence[dict[str, dict[str, Any]]]
    collector: _SavedCollector | None


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint file."""

    path: Path
    problem: Metadata
    """The spaces, before any frame stack, and the environment."""
    facts: RunFacts
    state: dict[str, Any]
    """The states of the agent, its policy, the loop, the samplers and any collector."""
    version: int = CHECKPOINT.version

    @property
    def step(self) -> int:
        """How many updates the run had made."""
        return int(self.state["loop"]["step"])

    def save(self) -> None:
        tensors: dict[str, Tensor] = {}
        try:
            state = values.to_json(_without_tensors(self.state, "", tensors))
        except values.NotPlainError as error:
            raise InputError(
                f"A state_dict holds {error}. Keep it to tensors, arrays and plain values."
            ) from error
        if _is_ruined(tensors):
            raise DivergenceError("a weight is huge or NaN")
        header = {"problem": self.problem.to_json(), "facts": self.facts, "state": state}
        CHECKPOINT.write(self.path, header, tensors)

    @classmethod
    def load(cls, run: Path) -> Self:
        """Read and check the checkpoint in a run's folder."""
        path = run / CHECKPOINT_FILE
        if not path.is_file():
            raise InputError(
                f"{run} holds no {CHECKPOINT_FILE}. Name the folder of a run that saved one; an "
                "agent of your own needs state_dict and load_state_dict for that."
            )
        with CHECKPOINT.reading(path) as (header, tensors):
            state = _with_tensors(values.from_json(header["state"]), tensors)
            problem = Metadata.from_json(header["problem"])
            expect_checkpoint_facts(header["facts"])
            expect(state, _SavedRun, "state")
            if problem.observation_space is None or problem.action_space is None:
                raise MalformedError("it lacks a space")
            expect_backed(problem.observation_space, problem.action_space, (), state["policy"])
            torch.Generator().set_state(state["loop"]["torch"])
            if "random" in state["loop"]:
                with random_state_kept():
                    set_plain_random_state(state["loop"]["random"])
            if _is_ruined(tensors):
                raise MalformedError("a weight is huge or NaN")
        return cls(path, problem, header["facts"], state, header["version"])

    def restore(self, agent: Agent, *, as_new_run: bool) -> None:
        """Give an agent the saved weights and state.

        Args:
            as_new_run: Start a new run, in which the agent goes on with the random stream of its
                own seed, and learns on from the saved policy.
        """
        if not is_resumable(agent):
            raise InputError(f"{type(agent).__name__} has no load_state_dict. Give it one.")
        state, own = dict(self.state["agent"]), agent.state_dict()
        own.pop("reward_scaling", None)  # Loaded weights must never meet a fresh scaling.
        if state.keys() - {"reward_scaling"} <= own.keys():
            state = own | state  # What a new option or a subclass adds starts fresh.
        if as_new_run and "random" in own:
            state["random"] = own["random"]
        try:
            if isinstance(agent, ModuleAgent):
                state = agent.to_go_on_from(state, as_new_run)
            agent.load_state_dict(state)
            load_weights(agent.policy, self.state["policy"])
        except (ValueError, LookupError, RuntimeError, TypeError) as error:
            cause = one_line(error) if isinstance(error, InputError) else "its networks differ"
            fix = "Use the agent, hidden_sizes, history and frame_stack that made it."
            if agent.policy.own_encoder:
                fix += " Its encoder must have the same layers, with the same ones frozen."
            raise InputError(
                f"{self.path}, of {self.facts['agent']}, does not fit this "
                f"{type(unwrapped(agent)).__name__}: {cause}. {fix}"
            ) from error
        if as_new_run and isinstance(agent, BaseAgent):
            agent.start_from_policy()


class ResumableAgent(Agent, Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


def is_resumable(agent: Agent) -> TypeGuard[ResumableAgent]:
    return hasattr(agent, "state_dict") and hasattr(agent, "load_state_dict")


def _is_ruined(tensors: Mapping[str, Tensor]) -> bool:
    return any(
        not (tensor.abs() < _RUINED).all() if name.endswith("weights") else tensor.isnan().any()
        for name, tensor in tensors.items()
        if name.startswith("agent")
    )


def _without_tensors(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move a state's tensors into `tensors`, and return it with their names in their places."""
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
    """Return a saved state with its tensors back in the places of their names."""
    if isinstance(value, dict):
        if value.keys() == {_TENSOR}:
            return tensors[value[_TENSOR]].clone()
        return {key: _with_tensors(member, tensors) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(member, tensors) for member in value)
    return value
